"""The public interface for writing an adaptation method. Importing this module imports torch."""

from shared.networks.batch_norm import norm_layers
from shared.networks.prompts import FrequencyPrompt, SpatialPrompt
from shared.networks.segmenter import Segmenter
from shared.training.loop import optimise
from target_site.adaptation.task import Task

__all__ = ["FrequencyPrompt", "Segmenter", "SpatialPrompt", "Task", "norm_layers", "optimise"]
