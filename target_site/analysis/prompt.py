"""A figure of DDFP's learned prompt and its effect on a few patches."""

from pathlib import Path

import numpy as np
import torch
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure
from torch import Tensor

from protocol.site.directory import Site
from shared.config.options import PredictionOptions
from shared.errors import SiteError
from shared.html.figures import save_figure
from shared.models.loading import load_model
from shared.networks.prompts import FrequencyPrompt
from shared.runtime.device import DeviceContext
from shared.runtime.progress import Progress
from target_site.analysis.patches import sample_patches
from target_site.fetching import FETCH_HINT

_ROW_COUNT = 3


@torch.no_grad()
def draw_prompt(
    site: Site, images_path: Path, output_path: Path, options: PredictionOptions, progress: Progress
) -> Path:
    """Save the figure for `options.model`, and return `output_path`.

    Raises:
        SiteError: The model has no prompt.
    """
    stored_model = site.models.get_model(options.model, empty_hint=FETCH_HINT)
    device_context = DeviceContext.detect("cpu")
    network = load_model(stored_model).network
    if (prompt := network.prompt) is None:
        raise SiteError(
            f"Model {stored_model.number} has no prompt. Adapt with --method ddfp, or choose another --model."
        )
    patches = sample_patches(site, images_path, options.channels, network.plan, _ROW_COUNT, device_context, progress)
    patches = patches[:, [network.plan.neighbor_slice_count]]  # The center slice of the first channel.
    prompted_patches = prompt(patches)

    columns = {"patch": patches}
    if isinstance(prompt, FrequencyPrompt):
        spatial_axes = tuple(range(2, patches.ndim))
        gain = prompt.compute_gain(torch.fft.rfftn(patches, dim=spatial_axes))
        columns["gain − 1, by frequency"] = torch.fft.fftshift(gain, spatial_axes[:-1]) - 1
    else:
        columns["prompt"] = prompt.domain.expand_as(patches)
    columns["prompted patch"] = prompted_patches
    columns["difference"] = prompted_patches - patches
    return save_figure(_plot_columns(columns), output_path)


def _plot_columns(columns: dict[str, Tensor]) -> Figure:
    """Plot each (rows, 1, *spatial) tensor as one column. A 3D patch is shown by its center slice."""
    figure = Figure((12, 2.8 * _ROW_COUNT), layout="constrained")
    for panels, (title, values) in zip(figure.subplots(_ROW_COUNT, len(columns)).T, columns.items(), strict=True):
        panels[0].set_title(title)
        for panel, array in zip(panels, values[:, 0].numpy(), strict=True):
            plane = np.take(array, len(array) // 2, 0) if array.ndim == 3 else array
            if title.endswith("patch"):
                panel.imshow(plane, cmap="gray", vmin=0, vmax=1)
            else:
                figure.colorbar(panel.imshow(plane, cmap="PuOr_r", norm=CenteredNorm()))
            panel.set_axis_off()
    return figure
