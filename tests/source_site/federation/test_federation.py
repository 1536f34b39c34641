"""A real coordinator and real members, over mutual TLS on loopback."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.pool import ThreadPool

import nibabel
import numpy as np
import pytest
from safetensors.numpy import load

import segbridge
from protocol.site.directory import Site
from protocol.transport.address import Address
from protocol.transport.federation_client import FederationClient
from protocol.transport.federation_server import FederationServicer
from segbridge import Coordinator, InputError, Member, PolicyError, Target, TrainingError, TransportError
from shared.networks.segmenter import Segmenter
from shared.training.supervised import Trainer
from source_site.federation import messages, serialization
from source_site.federation.member_app import MemberApp
from source_site.training.presets import PRESETS
from tests.helpers import save_nifti, wait_until


class Federation:
    def __init__(self, root, data, names=("north", "south")):
        self.data = dict.fromkeys(names, data)
        self.hub = Coordinator.init(root / "hub", name="hub")
        self.members = {name: Member.init(root / name, name=name) for name in names}
        for member in self.members.values():
            member.trust(self.hub.card_path)
            self.hub.trust(member.card_path)
        self.address = str(Address.allocate_loopback())

    def coordinate(self, **options):
        options = {"preset": "plain", "steps": 12, "round_steps": 4, "dimensions": 2} | options
        return self.hub.coordinate(self.address, members=list(self.members), **options)

    def join(self, name, timeout_seconds=20, **options):
        return self.members[name].join(
            self.data[name], coordinator="hub", at=self.address, patience=timeout_seconds, **options
        )

    def run(self, **options):
        """Raise the first error at once. The threads are daemons, because a coordinator waits for failed members."""
        calls = [partial(self.coordinate, **options), *(partial(self.join, name) for name in self.members)]
        with ThreadPool(len(calls)) as pool:
            outputs = dict(pool.imap_unordered(lambda index: (index, calls[index]()), range(len(calls))))
        result = outputs.pop(0)
        assert all(model.read_files() == result.model.read_files() for model in outputs.values())
        return result


@pytest.fixture
def sent_messages(monkeypatch):
    """Every reply that a member sends, as bytes."""
    replies = []
    send_reply = FederationClient.send_reply

    def record_and_send_reply(client, request_id, message):
        replies.append(message)
        send_reply(client, request_id, message)

    monkeypatch.setattr(FederationClient, "send_reply", record_and_send_reply)
    return replies


def test_federated_model_is_accurate_and_release_requires_all_approvals(ct_data, tmp_path, sent_messages):
    federation = Federation(tmp_path, ct_data)
    renumbered_data = shutil.copytree(ct_data, tmp_path / "renumbered")
    for path in (renumbered_data / "labelsTr").iterdir():
        label = nibabel.load(path)
        save_nifti(path, np.array([0, 40, 30, 20, 10], np.uint8)[label.dataobj], label.affine)
    labels = {f"label_{5 - index}": 10 * index for index in range(1, 5)}
    (renumbered_data / "dataset.json").write_text(json.dumps({"labels": labels}))
    federation.data["south"] = renumbered_data
    model = federation.run(steps=120, round_steps=20).model
    assert not any(b"PLANTED" in message or b"planted" in message for message in sent_messages)
    north, south = federation.members.values()
    assert [entry.details["what"] for entry in north.log().entries if entry.event == "sent"].count("train") == 6

    target = Target.init(tmp_path / "east", name="east")
    other_target = Target.init(tmp_path / "west", name="west")
    federation.hub.trust(target.card_path)
    target.trust(federation.hub.card_path)

    def release_model(*approvals):
        return federation.hub.release(to="east", approved_by="chair", approvals=approvals)

    north_approval = north.approve(to=target.card_path, approved_by="one", out=tmp_path / "north.json").path
    with pytest.raises(PolicyError, match="approval of south"):
        release_model(north_approval, north_approval)
    with pytest.raises(InputError, match="another site"):
        release_model(
            north_approval,
            south.approve(to=other_target.card_path, approved_by="two", out=tmp_path / "wrong.json").path,
        )
    south_approval = south.approve(to=target.card_path, approved_by="two", out=tmp_path / "south.json").path
    (tmp_path / "forged.json").write_text(south_approval.read_text().replace('\\"two\\"', '\\"six\\"'))
    with pytest.raises(InputError, match="changed after it was signed"):
        release_model(north_approval, tmp_path / "forged.json")
    north.trust(target.card_path)
    with pytest.raises(PolicyError, match="approval of south"):
        north.release(to="east", approved_by="one")

    with pytest.raises(PolicyError, match="do not cover an unencrypted"):
        federation.hub.release(
            to="east", approved_by="chair", approvals=[north_approval, south_approval], encrypt=False
        )
    target.renew(encryption_key=True)  # The approvals name the fingerprint, so they stay valid.
    federation.hub.trust(target.card_path)
    release = release_model(north_approval, south_approval)
    assert [approval.approver_name for approval in segbridge.inspect(release.path).terms.approvals] == [
        "chair",
        "one",
        "two",
    ]
    assert target.fetch(release.path).model.read_metadata().cohort.patient_count == 20
    target.predict(ct_data, tmp_path / "predictions")
    scores = segbridge.evaluate(tmp_path / "predictions", ct_data / "labelsTr").structures
    # South assigns these two labels in the opposite order.
    assert min(scores["label_1"].dice, scores["label_4"].dice) > 75
    assert model.provenance.method == "federated"


def test_fedprox_reduces_distance_from_initial_weights(ct_data, tmp_path):
    federation = Federation(tmp_path, ct_data)
    squared_distances = []
    for options in ({}, {"strategy": "fedprox", "mu": 100}):
        model = federation.run(round_steps=12, **options).model
        weights = load(model.read_files()["weights.safetensors"])
        initial_parameters = Segmenter(model.read_metadata().plan).named_parameters()
        differences = [weights[name] - parameter.detach().numpy() for name, parameter in initial_parameters]
        squared_distances.append(sum(np.square(difference).sum() for difference in differences))
    assert squared_distances[1] < squared_distances[0] / 2


def corrupt_member_updates(monkeypatch, name, corrupt):
    """Apply `corrupt` to the classifier bias in each training reply of the member `name`."""
    handle_message = MemberApp.handle_message

    def handle_and_corrupt_message(app, kind, content):
        result = handle_message(app, kind, content)
        if kind == messages.TRAIN and app._site.card.name == name:
            arrays = serialization.extract_arrays(result)
            arrays["classifier.bias"] = corrupt(arrays["classifier.bias"])
            result["arrays"] = serialization.to_array_record(arrays)
        return result

    monkeypatch.setattr(MemberApp, "handle_message", handle_and_corrupt_message)


def test_invalid_updates_are_excluded_from_aggregation(ct_data, tmp_path, monkeypatch, events):
    corruptions = iter([lambda bias: bias * np.nan, lambda bias: bias[:-1], lambda bias: bias + 1000])
    corrupt_member_updates(monkeypatch, "west", lambda bias: next(corruptions)(bias))
    Federation(tmp_path, ct_data, ("north", "south", "west")).run()
    expected_reasons = ["finite", "'classifier.bias' has shape", "'classifier.bias' changed by 1e+03"]
    for event, expected_reason in zip(events("answer-rejected"), expected_reasons, strict=True):
        assert event["member"] == "west"
        assert expected_reason in event["reason"]


def test_learning_rate_scales_with_square_root_of_member_count(ct_data, tmp_path, monkeypatch):
    learning_rates = set()
    train = Trainer.train

    def record_learning_rate(trainer, *arguments, **options):
        learning_rates.add(trainer.config.learning_rate)
        train(trainer, *arguments, **options)

    monkeypatch.setattr(Trainer, "train", record_learning_rate)
    Federation(tmp_path, ct_data).run()
    assert list(learning_rates) == [pytest.approx(PRESETS["default"].training_config.learning_rate * 2**0.5)]


def test_missing_quorum_stops_run_and_lower_quorum_resumes_it(ct_data, tmp_path, monkeypatch):
    corrupt_member_updates(monkeypatch, "south", lambda bias: bias * np.nan)
    federation = Federation(tmp_path, ct_data)
    with ThreadPoolExecutor() as executor:
        for name in federation.members:
            executor.submit(federation.join, name)
        with pytest.raises(TrainingError, match="none came from: south"):
            federation.coordinate()
        assert federation.coordinate(min_members=1).undelivered == ()


def test_run_completes_after_member_failure_timeout_and_coordinator_restart(ct_data, tmp_path, events, sent_messages):
    federation = Federation(tmp_path, ct_data, ("north", "south", "west"))
    progress_updates = []

    def fail_during_training(stage, completed, total):
        if (stage, completed) == ("Training", 6):
            raise OSError("cannot read PLANTED-ID-03")

    def block_until_timeout(stage, completed, total):
        if (stage, completed) == ("Training", 2):
            wait_until(lambda: events("member-late"))

    def fail_and_rejoin():
        with pytest.raises(OSError, match="PLANTED"):
            federation.join("south", progress=fail_during_training)
        return federation.join("south")

    def interrupt_after_two_rounds(stage, completed, total):
        if (stage, completed) == ("Federated rounds", 2):
            raise KeyboardInterrupt

    with ThreadPoolExecutor() as executor:
        member_futures = [
            executor.submit(federation.join, "north"),
            executor.submit(fail_and_rejoin),
            executor.submit(federation.join, "west", progress=block_until_timeout),
        ]
        with pytest.raises(KeyboardInterrupt):
            federation.coordinate(patience=0.5, progress=interrupt_after_two_rounds)
        result = federation.coordinate(progress=lambda stage, completed, _: progress_updates.append((stage, completed)))
        while result.undelivered:
            result = federation.coordinate()
    assert progress_updates[0] == ("Federated rounds", 2)
    assert all(future.result().read_files() == result.model.read_files() for future in member_futures)
    assert events("member-late")[0] == {"member": "west"}
    assert events("member-failed") == [{"member": "south"}]
    assert not any(b"PLANTED" in message for message in sent_messages)


def test_federation_server_rejects_unregistered_and_untrusted_members(ct_data, tmp_path):
    federation = Federation(tmp_path, ct_data, ("north", "unnamed", "unknown"))
    federation.hub.revoke("unknown")
    servicer = FederationServicer(Site.open(tmp_path / "hub"), [federation.members["north"].card])
    servicer.publish_messages({0: b"request"})

    def receive_message_as(name):
        return FederationClient(Site.open(tmp_path / name), "hub", address, 0).receive_message()[1]

    with servicer.run_server(Address.parse(federation.address)) as address:
        assert receive_message_as("north") == b"request"
        for name, message in (("unnamed", "has not named this site"), ("unknown", "does not trust this site")):
            with pytest.raises(TransportError, match=message):
                receive_message_as(name)


def test_member_rejects_server_other_than_its_coordinator(ct_data, tmp_path):
    federation = Federation(tmp_path, ct_data)
    north, south = federation.members.values()
    north.trust(south.card_path)
    south.trust(north.card_path)
    servicer = FederationServicer(Site.open(tmp_path / "south"), [north.card])
    with servicer.run_server(Address.parse(federation.address)), pytest.raises(TransportError, match="does not trust"):
        federation.join("north", timeout_seconds=0)


@pytest.mark.parametrize("kind", ["query.__import__", "system", "evaluate", "train", "query.deliver", "os.system"])
def test_member_rejects_unknown_message_kinds_and_pickled_payloads(ct_data, tmp_path, kind, sent_messages):
    federation = Federation(tmp_path, ct_data)
    marker_path = tmp_path / "ran"
    servicer = FederationServicer(Site.open(tmp_path / "hub"), [federation.members["north"].card])
    pickled = np.frombuffer(f"cos\nmkdir\n(V{marker_path}\ntR.".encode(), np.uint8)
    content = serialization.build_record_dict(arrays={"weights.safetensors": pickled})
    servicer.publish_messages({0: serialization.encode_message(kind, content)})
    with servicer.run_server(Address.parse(federation.address)), pytest.raises(TransportError, match="was rejected"):
        federation.join("north")
    assert sent_messages == [b""]
    assert not marker_path.exists()


def test_member_policy_rejects_small_cohort_and_short_round(ct_data, mr_data, tmp_path, sent_messages):
    federation = Federation(tmp_path, ct_data)
    federation.data["south"] = mr_data
    with pytest.raises(PolicyError, match="4 patient"):
        federation.join("south")
    assert not sent_messages

    federation.data["south"] = ct_data
    with ThreadPoolExecutor() as executor:
        member_futures = [executor.submit(federation.join, name) for name in federation.members]
        coordinator_future = executor.submit(federation.coordinate, steps=2, round_steps=2)
        for future in member_futures:
            with pytest.raises(PolicyError, match="only 16 patches"):
                future.result()
        for name in federation.members:
            settings_path = tmp_path / name / "site.toml"
            settings_path.write_text(settings_path.read_text().replace("min_patients = 10", "min_patients = 8"))
            executor.submit(federation.join, name)
    assert coordinator_future.result().undelivered == ()


def test_flower_telemetry_is_disabled_regardless_of_environment(monkeypatch):
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "1")
    script = "import source_site.federation.grid, flwr.supercore.telemetry as t; print(t.FLWR_TELEMETRY_ENABLED)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "0\n"
