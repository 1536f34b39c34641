"""Print the FLOPs for each pixel of a forward pass of a trained nnU-Net model. The argument is its directory."""

import math
import sys

import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from torch.utils.flop_counter import FlopCounterMode

if __name__ == "__main__":
    predictor = nnUNetPredictor(device=torch.device("cpu"))
    predictor.initialize_from_trained_model_folder(sys.argv[1], use_folds=("all",))
    patch_size = predictor.configuration_manager.patch_size
    with FlopCounterMode(display=False) as counter:
        predictor.network(torch.zeros(1, len(predictor.dataset_json["channel_names"]), *patch_size))
    print(counter.get_total_flops() / math.prod(patch_size))
