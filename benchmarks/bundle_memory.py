"""Measure the peak memory of `release` and `fetch` for a large model, with and without encryption. Linux only."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.numpy

import segbridge
from benchmarks.memory import measure_command
from benchmarks.tables import format_table
from shared.models.format import METADATA_FILENAME, WEIGHTS_FILENAME
from shared.models.provenance import Provenance
from shared.models.store import ModelStore, StoredModel
from shared.networks.shapes import compute_weight_shapes
from source_site.privacy.audit import PATIENTS_FILENAME, PatientRecord, compute_model_files_digest


def add_widened_model(model: StoredModel, size_megabytes: int) -> int:
    """Store a copy of `model` whose last two stages are widened to `size_megabytes`. Return its weights' byte count."""
    metadata = model.read_metadata()
    network = metadata.plan.network
    for width in range(8, 1025, 8):
        plan = replace(metadata.plan, network=replace(network, widths=(*network.widths[:-2], width, width)))
        shapes = compute_weight_shapes(plan)
        if 4 * sum(map(np.prod, shapes.values())) >= size_megabytes * 10**6:
            break
    weights = {name: np.ones(shape, np.float32 if shape else np.int64) for name, shape in shapes.items()}
    files = model.read_files() | {
        METADATA_FILENAME: metadata.model_copy(update={"plan": plan}).to_bytes(),
        WEIGHTS_FILENAME: safetensors.numpy.save(weights),
    }
    record = PatientRecord(model_files_digest=compute_model_files_digest(files), patients=())
    ModelStore(model.folder.parent).add_model(files | {PATIENTS_FILENAME: record.to_bytes()}, Provenance("trained", ""))
    return len(files[WEIGHTS_FILENAME])


def main() -> None:
    """Print one table row for each command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=150, help="Size of the weights.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        source = segbridge.Source.init(root / "source", name="source")
        target = segbridge.Target.init(root / "target", name="target")
        source.trust(target.card_path)
        target.trust(source.card_path)
        model = source.train(segbridge.phantoms(root / "data", train=10, test=0), preset="plain", steps=1)
        print(f"The weights have {add_widened_model(model, options.megabytes) / 10**6:.0f} MB.")
        print(format_table(("command", "peak memory", "time"), []), end="")
        with source.serve("127.0.0.1:0") as address:
            for flag in ("--no-encrypt", "--encrypt"):
                arguments = ("--to", "target", "--approved-by", "benchmark", flag)
                measure_command(f"release {flag}", "source", "release", root / "source", *arguments)
                measure_command("fetch over gRPC", "target", "fetch", root / "target", address)
                if target.models()[-1].read_files() != source.models()[-1].read_files():
                    raise SystemExit(f"The model that was released with {flag} differs from the fetched one.")


if __name__ == "__main__":
    main()
