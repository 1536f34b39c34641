"""Plan, preprocess and train nnU-Net's dataset 1 on the CPU. The argument is the settings, as JSON."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
from nnunetv2.experiment_planning import plan_and_preprocess_api
from nnunetv2.paths import nnUNet_preprocessed
from nnunetv2.run.run_training import get_trainer_from_args

_DATASET_ID = 1


def preprocess_dataset(configuration: dict[str, Any], architecture: dict[str, Any]) -> None:
    """Run nnU-Net's planner, override entries of its 2D configuration, and preprocess the dataset for that."""
    process_count = torch.get_num_threads()
    plan_and_preprocess_api.extract_fingerprint_dataset(_DATASET_ID, num_processes=process_count, verbose=False)
    plans, plans_name = plan_and_preprocess_api.plan_experiment_dataset(_DATASET_ID)
    plans_path = Path(nnUNet_preprocessed, plans["dataset_name"], f"{plans_name}.json")
    plans = json.loads(plans_path.read_text())
    plans["configurations"]["2d"].update(configuration)
    plans["configurations"]["2d"]["architecture"]["arch_kwargs"].update(architecture)
    plans_path.write_text(json.dumps(plans))
    plan_and_preprocess_api.preprocess_dataset(_DATASET_ID, plans_name, ["2d"], [process_count])


def train_network(max_step_count: float, deadline: float) -> int:
    """Train until either limit, at which the learning rate schedule ends. Return the number of steps.

    This is nnU-Net's training loop without its validation, plots and intermediate checkpoints.
    """
    # Training uses every core, so augmentation runs in this process.
    os.environ["nnUNet_n_proc_DA"] = "0"  # noqa: SIM112
    trainer_name = "nnUNetTrainerNoMirroring"  # Mirroring exchanges left and right organs.
    trainer = get_trainer_from_args(str(_DATASET_ID), "2d", "all", trainer_name, device=torch.device("cpu"))
    trainer.on_train_start()
    trainer.network.train()
    start_time = time.time()
    step_count = 0
    while step_count < max_step_count and (current_time := time.time()) < deadline:
        progress = max(step_count / max_step_count, (current_time - start_time) / (deadline - start_time))
        trainer.lr_scheduler.step(progress * trainer.num_epochs)
        trainer.train_step(next(trainer.dataloader_train))
        step_count += 1
    trainer.save_checkpoint(str(Path(trainer.output_folder, "checkpoint_final.pth")))
    return step_count


def main() -> None:
    """Write the step count, and the time at which the checkpoint was complete, to the settings' `result_path`."""
    settings = json.loads(sys.argv[1])
    preprocess_dataset(settings["configuration"], settings["architecture"])
    step_count = train_network(settings["max_step_count"], settings["deadline"])
    Path(settings["result_path"]).write_text(json.dumps({"step_count": step_count, "end_time": time.time()}))


if __name__ == "__main__":
    main()
