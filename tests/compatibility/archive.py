"""Create and extract an archive of federation, service and interrupted-run state.

To add one for a new format: python -m tests.compatibility.archive tests/stored/state/NAME.tar.xz
"""

import hashlib
import json
import math
import os
import shutil
import sys
import tarfile
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from threading import Event
from unittest import mock

import numpy as np
import torch
from cryptography.hazmat.primitives.asymmetric import ec

import segbridge
from protocol.site.keys import encode_private_key
from protocol.transport.address import Address
from shared.config.network import PAPER_NETWORK_CONFIGS
from shared.models.format import ModelMetadata
from shared.networks.segmenter import Segmenter
from shared.training import loop
from source_site.federation import coordinator, member  # noqa: F401  (concurrent first imports of scipy fail)
from source_site.release import approvals
from tests.helpers import run_cli, save_nifti

SITE_CLASSES = {
    "hub": segbridge.Coordinator,
    "north": segbridge.Member,
    "south": segbridge.Member,
    "east": segbridge.Target,
    "west": segbridge.Target,
}
MEMBER_NAMES = ("north", "south")
TRAINING_ARGUMENTS = {"preset": "plain", "steps": 4, "settings": {"cells": 1, "components": 2}, "device": "cpu"}
ADAPTATION_ARGUMENTS = {
    "auto": {"steps": 3},
    "gmm-swd": {"steps": 3, "settings": {"trust": 0.5, "reach": 0.2, "points": 256}},
    "ddfp": {"steps": 3, "settings": {"keep": 0.5, "rate": 0.001, "layers": (0, 1)}},
}
RESUMED_FEDERATION_ARGUMENTS = {"steps": 8, "round_steps": 4, "strategy": "fedprox", "seed": 1}
JSON_COMMANDS = ("models east", "inspect hub/releases/0001/release.bundle")
_KEY_PURPOSES = ("signing", "authority", "encryption-1")
_WEIGHT_PERIOD = 10007


def derive_private_key(site_name, purpose):
    """Return a reproducible test key, so that the archive needs to hold none."""
    digest = hashlib.sha256(f"{site_name} {purpose}".encode()).digest()
    return ec.derive_private_key(int.from_bytes(digest[:31]), ec.SECP256R1())


def extract_archive(archive_path, directory):
    """Extract the archive, restore its private keys, and return its sites by name."""
    with tarfile.open(archive_path) as archive:
        archive.extractall(directory, filter="data")
    for name in SITE_CLASSES:
        (directory / name / "keys").mkdir()
        has_encryption_key = "encryption_key" in json.loads((directory / name / "card.json").read_bytes())
        for purpose in _KEY_PURPOSES if has_encryption_key else _KEY_PURPOSES[:2]:
            (directory / name / "keys" / f"{purpose}.pem").write_bytes(
                encode_private_key(derive_private_key(name, purpose))
            )
    return {name: site_class(directory / name) for name, site_class in SITE_CLASSES.items()}


def pair_with_hub(sites):
    """Renew each site's CA certificate, which would otherwise expire, and exchange cards with the hub."""
    sites["hub"].renew()
    for name in sites.keys() - {"hub"}:
        sites[name].renew()
        sites[name].trust(sites["hub"].card_path)
        sites["hub"].trust(sites[name].card_path)


def run_federation(sites, **arguments):
    """Run the coordinator and both members on loopback, on the working directory's data."""
    address = str(Address.allocate_loopback())
    with ThreadPoolExecutor() as executor:
        for name in MEMBER_NAMES:
            executor.submit(sites[name].join, "data", coordinator="hub", at=address, patience=20, device="cpu")
        return sites["hub"].coordinate(address, members=MEMBER_NAMES, preset="plain", **arguments)


class _StopAfterOneIteration(Event):
    def wait(self, timeout=None):
        self.set()
        return True


def run_service_iteration(sites):
    """Run one iteration of the target service of the site "west"."""
    with sites["hub"].serve("127.0.0.1:0") as address:
        stop = _StopAfterOneIteration()
        sites["west"].serve(
            address, inbox="inbox", outbox="outbox", stop=stop, method="bn", steps=2, settle_seconds=0, device="cpu"
        )


@contextmanager
def record_run(site_directory):
    """Yield a progress callback, and a dict that receives the run's seeds and its files in work/."""
    work_files = set()
    result = {}

    def record_work_files(stage, completed_count, total_count):
        for path in (site_directory / "work").rglob("*"):
            if path.suffix in (".safetensors", ".npy"):
                work_files.add(path.relative_to(site_directory).as_posix())

    with mock.patch.object(np.random, "default_rng", wraps=np.random.default_rng) as default_rng:
        yield record_work_files, result
    seeds = (call.args[0] for call in default_rng.call_args_list)
    result["seeds"] = sorted({str(seed) for seed in seeds if isinstance(seed, list) and len(seed) == 3})
    result["work_files"] = sorted(work_files)


def generate_weights(shapes):
    """Return periodic, variance-preserving weights that depend only on each tensor's key and shape."""
    weights = {}
    for key, shape in shapes.items():
        values = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(_WEIGHT_PERIOD)
        if len(shape) > 1:
            values = values / math.sqrt(math.prod(shape[1:]))
        elif key.endswith(("norm.weight", "running_var")):
            values = 1 + 0.1 * np.abs(values)
        else:
            values = 0.01 * values
        weights[key] = torch.from_numpy(np.resize(values.astype(np.float32), shape))
    return weights


def compute_reference_logits(plan, shapes):
    """Return a subsample of the logits of `generate_weights(shapes)` on a fixed image."""
    image = np.random.RandomState(0).random_sample((1, plan.input_channel_count, *plan.patch_size)).astype(np.float32)
    with torch.no_grad():
        logits = Segmenter.from_weights(plan, generate_weights(shapes))(torch.from_numpy(image))
    return logits.flatten()[::61].numpy()


def _write_dataset():
    for index in range(10):
        label_map = np.zeros((12, 12, 4), np.uint8)
        label_map[2 + index % 3 : 9, 3:8] = 1
        image = np.random.default_rng(index).normal(100 + 80 * label_map, 9).astype(np.int16)
        save_nifti(Path(f"data/images/{index}.nii.gz"), image)
        save_nifti(Path(f"data/labels/{index}.nii.gz"), label_map)
    Path("inbox").mkdir()
    Path("inbox-labels").mkdir()
    for index in range(2):
        shutil.copy(f"data/labels/{index}.nii.gz", "inbox-labels")
        path = shutil.copy(f"data/images/{index}.nii.gz", "inbox")
        os.utime(path, (1e9, 1e9))  # The service hashes the modification time, and tar rounds fractions.


def _create_sites():
    sites = {}
    for name, site_class in SITE_CLASSES.items():
        keys = [derive_private_key(name, purpose) for purpose in _KEY_PURPOSES]
        with mock.patch.object(ec, "generate_private_key", side_effect=keys):
            sites[name] = site_class.init(name, name=name)
    pair_with_hub(sites)
    return sites


def _release_federated_model(sites):
    run_federation(sites, steps=150, round_steps=50)
    with mock.patch.object(approvals, "timedelta", return_value=timedelta(days=365_000)):
        for target in ("east", "west"):
            paths = [f"{name}-to-{target}.json" for name in MEMBER_NAMES]
            for name, path in zip(MEMBER_NAMES, paths, strict=True):
                sites[name].approve(to=sites[target].card_path, approved_by=f"{name} officer", out=path)
            sites["hub"].release(to=target, approved_by="chair", approvals=paths)


def _create_interrupter(stage_name, unit_count):
    def interrupt(stage, completed_count, total_count):
        if stage == stage_name and completed_count == unit_count:
            raise KeyboardInterrupt

    return interrupt


def _interrupt_runs(sites):
    with suppress(KeyboardInterrupt):
        run_federation(sites, progress=_create_interrupter("Federated rounds", 1), **RESUMED_FEDERATION_ARGUMENTS)
    with mock.patch.object(loop, "CHECKPOINT_SECONDS", 0), suppress(KeyboardInterrupt):
        sites["south"].train("data", progress=_create_interrupter("Training", 2), **TRAINING_ARGUMENTS)


def _write_paper_networks():
    for kind, network_config in PAPER_NETWORK_CONFIGS.items():
        document = json.loads(Path("hub/models/0001/model.json").read_bytes())
        document["plan"] |= {
            "patch": [32] * 3 if kind == "deeplab-vgg16" else [64] * 2,
            "neighbours": 0,
            "network": {"widths": network_config.widths, "strides": network_config.strides, "kind": kind},
        }
        metadata = ModelMetadata.model_validate(document)
        shapes = {key: tuple(tensor.shape) for key, tensor in Segmenter(metadata.plan).state_dict().items()}
        directory = Path("networks", kind)
        directory.mkdir(parents=True)
        (directory / "model.json").write_bytes(metadata.to_bytes())
        (directory / "shapes.json").write_text(json.dumps(shapes))
        np.save(directory / "logits.npy", compute_reference_logits(metadata.plan, shapes))


def _populate_working_directory():
    _write_dataset()
    sites = _create_sites()
    _release_federated_model(sites)
    runs = {}
    with record_run(Path("north")) as (progress, runs["train"]):
        sites["north"].train("data", progress=progress, **TRAINING_ARGUMENTS)
    sites["east"].fetch("hub/releases/0001/release.bundle")
    for method, arguments in ADAPTATION_ARGUMENTS.items():
        with record_run(Path("east")) as (progress, runs[method]):
            sites["east"].adapt("inbox", method=method, device="cpu", progress=progress, **arguments)
    sites["east"].use(2)
    sites["east"].predict("inbox", "predictions", device="cpu")
    segbridge.evaluate("predictions", "inbox-labels", report=True)
    for _ in range(2):
        run_service_iteration(sites)
    _interrupt_runs(sites)
    _write_paper_networks()
    expected = {
        "runs": runs,
        "json": {line: json.loads(run_cli(*line.split(), "--json").stdout) for line in JSON_COMMANDS},
        "cache": sorted(path.name for path in Path("east/cache").iterdir()),
    }
    Path("expected.json").write_text(json.dumps(expected, indent=2))


def _filter_entry(entry):
    if Path(entry.name).name in ("keys", "cache") or entry.name.endswith(".lock"):
        return None
    return entry


def create_archive(archive_path):
    """Write a new archive with the installed version of segbridge."""
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        _populate_working_directory()
        with tarfile.open(archive_path, "x:xz") as archive:
            archive.add(".", filter=_filter_entry)


if __name__ == "__main__":
    create_archive(Path(sys.argv[1]).absolute())
