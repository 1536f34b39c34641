"""A reproducible sample of patches for the analysis figures."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from torch import Tensor

from protocol.site.directory import Site
from shared.config.plan import Plan
from shared.datasets.discovery import find_images
from shared.errors import raise_input_errors
from shared.preprocessing.cache import preprocess_cases
from shared.runtime.device import DeviceContext
from shared.runtime.progress import Progress
from shared.training.patch_sampler import PatchSampler

_MAX_CASE_COUNT = 8


def sample_patches(
    site: Site,
    images_path: Path,
    channels: tuple[str, ...],
    plan: Plan,
    patch_count: int,
    device_context: DeviceContext,
    progress: Progress,
) -> Tensor:
    """Return patches of the first few scans, with shape (patch_count, input channels, *patch size)."""
    dataset = find_images(images_path, channels=channels, model_channels=plan.channels)
    raise_input_errors(dataset.problems)
    case_count = min(patch_count, _MAX_CASE_COUNT)
    with TemporaryDirectory(prefix=".analysis-", dir=site.root) as cache_directory:
        cases = preprocess_cases(dataset.cases[:case_count], plan, Path(cache_directory), progress)
        case_indices = [index % len(cases) for index in range(patch_count)]
        sampler = PatchSampler(cases, plan, device_context)
        return sampler.sample_from_cases(case_indices, np.random.default_rng(0)).images
