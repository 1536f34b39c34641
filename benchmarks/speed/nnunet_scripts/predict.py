"""Segment a directory with nnU-Net on the CPU, without mirroring. Arguments: MODEL IMAGES OUTPUT MODE."""

import sys

import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor


def main() -> None:
    """Predict in this process if MODE is "sequential", and otherwise with background workers, as the CLI does."""
    model_directory, image_directory, output_directory, mode = sys.argv[1:]
    predictor = nnUNetPredictor(use_mirroring=False, device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(model_directory, use_folds=("all",))
    if mode == "sequential":
        predictor.predict_from_files_sequential(image_directory, output_directory)
    else:
        predictor.predict_from_files(
            image_directory, output_directory, num_processes_preprocessing=1, num_processes_segmentation_export=1
        )


if __name__ == "__main__":
    main()
