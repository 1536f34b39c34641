"""Segment a NIfTI scan with onnxruntime, numpy and nibabel: python segment.py MODEL.onnx SCAN OUTPUT."""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Before the import: ONNX Runtime sends telemetry by default.

import nibabel
import numpy as np
import onnxruntime

if __name__ == "__main__":
    model_path, scan_path, output_path = sys.argv[1:]
    scan = nibabel.load(scan_path)
    if not (scan.header["sform_code"] or scan.header["qform_code"]):
        sys.exit("The scan has neither an sform nor a qform, so left and right are unknown.")
    voxels = np.asarray(scan.dataobj, np.float32).reshape(*scan.shape[:3], -1)  # A fourth axis holds the channels.
    inputs = {
        "voxels": np.moveaxis(voxels, -1, 0),
        "affine": scan.affine,
        "classes": np.array([], np.int64),  # The classes to return probabilities for. Omit it to get all.
    }
    labels, probabilities = onnxruntime.InferenceSession(model_path).run(["labels", "probabilities"], inputs)
    nibabel.save(nibabel.Nifti1Image(labels, scan.affine), output_path)
