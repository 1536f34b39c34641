"""The demo's federated training, which it uses when there are several source datasets."""

from collections.abc import Sequence
from pathlib import Path

from protocol.site.directory import Site
from protocol.transport.address import Address
from segbridge.demo.processes import CommandRunner


def run_federation(
    runner: CommandRunner,
    coordinator_directory: Path,
    datasets: Sequence[Path],
    target_card_path: Path,
    training_flags: Sequence[object],
) -> list[object]:
    """Train with one member site for each dataset, and return the `--approval` flags for `source release`."""
    datasets_by_member = {
        coordinator_directory.with_name(f"member-{number}"): dataset for number, dataset in enumerate(datasets, start=1)
    }
    member_flags: list[object] = []
    for member_directory in datasets_by_member:
        runner.run_command("source", "init", member_directory, "--name", member_directory.name)
        runner.run_command("trust", member_directory, coordinator_directory / "card.json")
        runner.run_command("trust", coordinator_directory, member_directory / "card.json")
        member_flags += ["--member", member_directory.name]

    address = Address.allocate_loopback()
    coordinator_flags = ("--coordinator", Site.open(coordinator_directory).card.name, "--at", address)
    commands = [
        ("federation", "coordinate", coordinator_directory, "--listen", address, *member_flags, *training_flags)
    ]
    for member_directory, dataset in datasets_by_member.items():
        commands.append(("federation", "join", member_directory, dataset, *coordinator_flags))
    runner.run_concurrently(commands, worker_count=len(datasets))

    approval_flags: list[object] = []
    for member_directory in datasets_by_member:
        approval_path = member_directory / "approval.json"
        approval_path.unlink(missing_ok=True)
        flags = ("--to", target_card_path, "--approved-by", "demo", "--out", approval_path)
        runner.run_command("federation", "approve", member_directory, *flags)
        approval_flags += ["--approval", approval_path]
    return approval_flags
