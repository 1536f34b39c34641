"""Compare an exported model with `predict` before post-processing, and measure its peak memory. Linux only."""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from scipy import ndimage

from benchmarks.tables import format_row, format_table
from protocol.site.directory import Site
from segbridge.api.site import AnySite
from shared.inference.sliding_window import SlidingWindowPredictor
from shared.io.formats.nifti import NiftiReader, encode_volume
from shared.io.scan import Geometry, Scan
from shared.models.loading import load_model
from shared.networks.segmenter import Segmenter
from shared.preprocessing.resampling import preprocess_image, resample_to_native_grid
from shared.runtime.device import DeviceContext

_LARGE_SHAPE = (512, 512, 300)
_INSTRUMENTED_SCRIPT = """
import pathlib, runpy, sys
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
print(pathlib.Path("/proc/self/status").read_text())
"""


def predict_raw_labels(network: Segmenter, scan: Scan) -> np.ndarray:
    """Return the label values that `predict` computes before post-processing."""
    image, grid = preprocess_image(scan, network.plan)
    predictor = SlidingWindowPredictor(network, DeviceContext.detect("cpu"))
    label_map = resample_to_native_grid(predictor.iterate_probability_slabs(image, grid.spacing[0]), grid)
    return np.array(network.plan.label_values, np.uint16)[grid.orientation.apply_inverse(label_map)]


def write_large_scan(scan_path: Path, output_path: Path) -> Path:
    """Write a single-channel scan at 512×512×300 voxels, with the same field of view."""
    (voxels,), geometry = NiftiReader().read_volume(scan_path, as_labels=False)
    zoom_factors = np.divide(_LARGE_SHAPE, voxels.shape)
    large_geometry = Geometry(_LARGE_SHAPE, geometry.affine @ np.diag([*(1 / zoom_factors), 1]))
    output_path.write_bytes(encode_volume(ndimage.zoom(voxels, zoom_factors, np.int16, order=0), large_geometry))
    return output_path


def measure_scan(network: Segmenter, scan_path: Path, directory: Path, python: str) -> tuple[str, ...]:
    """Run the exported example on one scan, and return its table row."""
    output_path = directory / "labels.nii"
    arguments = (directory / "segment.py", directory / "model.onnx", scan_path, output_path)
    command = [python, "-I", "-c", _INSTRUMENTED_SCRIPT, *map(str, arguments)]
    status = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    peak_memory_gib = int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) / 2**20
    labels = NiftiReader().read_volume(output_path, as_labels=True)[0][0]
    expected_labels = predict_raw_labels(network, Scan(*NiftiReader().read_volume(scan_path, as_labels=False)))
    dice_scores = []
    for value in network.plan.label_values[1:]:
        mask, expected_mask = labels == value, expected_labels == value
        if voxel_count := mask.sum() + expected_mask.sum():
            dice_scores.append(200 * (mask & expected_mask).sum() / voxel_count)
    lowest_dice = f"{min(dice_scores):.2f}" if dice_scores else "no structure"
    return scan_path.name, "×".join(map(str, labels.shape)), lowest_dice, f"{peak_memory_gib:.2f} GiB"


def main() -> None:
    """Print one table row for each scan."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("site", type=Path, help="The site whose active model is exported. Its log records the export.")
    parser.add_argument("scans", type=Path, nargs="+", help="NIfTI files.")
    parser.add_argument("--python", default=sys.executable, help="An interpreter with onnxruntime, numpy and nibabel.")
    parser.add_argument("--large", action="store_true", help="Also measure the first scan at 512×512×300 voxels.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        result = AnySite(options.site).export(directory, approved_by="benchmark")
        network = load_model(Site.open(options.site).models.get_model(result.model)).network
        if options.large:
            options.scans.append(write_large_scan(options.scans[0], directory / "large.nii.gz"))
        print(format_table(("scan", "voxels", "lowest Dice of a structure", "peak memory")), end="")
        for scan_path in options.scans:
            print(format_row(measure_scan(network, scan_path, directory, options.python)), end="", flush=True)


if __name__ == "__main__":
    main()
