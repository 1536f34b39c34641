"""A PCA plot of the source's mixtures and the target's latent features, before and after adaptation."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from sklearn.decomposition import PCA
from torch import Tensor

from protocol.site.directory import Site
from shared.config.options import PredictionOptions
from shared.html.figures import escape_mathtext, get_class_color, save_figure
from shared.mixtures.latents import flatten_feature_map
from shared.models.loading import load_model
from shared.models.model import Model
from shared.networks.segmenter import Segmenter
from shared.runtime.device import DeviceContext
from shared.runtime.progress import Progress
from target_site.adaptation.methods.mixture_search import MixtureSearch
from target_site.analysis.patches import sample_patches
from target_site.fetching import FETCH_HINT

_PATCH_COUNT = 24
_POINTS_PER_CLASS = 400


@dataclass(frozen=True, eq=False)
class PointCloud:
    """Latent feature vectors with their classes."""

    points: np.ndarray
    classes: np.ndarray
    """Each point's class index. For points from scans, it is the network's prediction."""


@dataclass(frozen=True, eq=False)
class LatentPlot:
    """The saved figure and its data."""

    path: Path
    clouds: dict[str, PointCloud]
    """By panel title. All are projected on the first two principal components of the mixtures' samples."""


def draw_latents(
    site: Site,
    images_path: Path,
    source_images_path: Path | None,
    output_path: Path,
    options: PredictionOptions,
    progress: Progress,
) -> LatentPlot:
    """Save the plot for `options.model` and its unadapted parent. `source_images_path` adds a panel of source scans."""
    stored_model = site.models.get_model(options.model, empty_hint=FETCH_HINT)
    device_context = DeviceContext.detect(options.device)
    baseline = load_model(site.models.get_model(stored_model.provenance.parent_model_number or stored_model.number))
    adapted = load_model(stored_model)

    def load_patches(path: Path) -> Tensor:
        return sample_patches(site, path, options.channels, baseline.plan, _PATCH_COUNT, device_context, progress)

    clouds = {"mixtures": _sample_mixtures(baseline)}
    target_patches = load_patches(images_path)
    if source_images_path:
        clouds["source"] = _extract_latents(baseline.network, load_patches(source_images_path), device_context)
    clouds["target before"] = _extract_latents(baseline.network, target_patches, device_context)
    clouds["target after"] = _extract_latents(adapted.network, target_patches, device_context)
    pca = PCA(2, random_state=0).fit(clouds["mixtures"].points)
    clouds = {title: PointCloud(pca.transform(cloud.points), cloud.classes) for title, cloud in clouds.items()}
    class_names = ["background", *(structure.name for structure in baseline.plan.structures)]
    return LatentPlot(save_figure(_plot_clouds(clouds, class_names), output_path), clouds)


def _sample_mixtures(model: Model) -> PointCloud:
    search = MixtureSearch(model.bank, model.plan.class_count)
    rng = np.random.default_rng(0)
    points = []
    labels = []
    for class_index in np.flatnonzero(search.bank.weights.any(axis=0)):
        weights = search.bank.weights[:, class_index]
        for mixture_index in rng.choice(len(weights), _POINTS_PER_CLASS, p=weights / weights.sum()):
            points.append(search.sample_features(mixture_index, np.array([class_index]), rng)[0])
            labels.append(class_index)
    return PointCloud(np.array(points), np.array(labels))


@torch.no_grad()
def _extract_latents(network: Segmenter, patches: Tensor, device_context: DeviceContext) -> PointCloud:
    fused_network = device_context.move_module_to_device(network.fuse_for_inference())
    point_batches = []
    label_batches = []
    for batch in patches.split(network.plan.batch_size):
        features = fused_network.latent(batch)
        point_batches.append(flatten_feature_map(features).flatten(0, 1).cpu().numpy())
        label_batches.append(fused_network.classifier(features).argmax(1).flatten().cpu().numpy())
    labels = np.concatenate(label_batches)
    rng = np.random.default_rng(0)
    indices = np.concatenate(
        [rng.permutation(np.flatnonzero(labels == class_index))[:_POINTS_PER_CLASS] for class_index in set(labels)]
    )
    return PointCloud(np.concatenate(point_batches)[indices], labels[indices])


def _plot_clouds(clouds: dict[str, PointCloud], class_names: list[str]) -> Figure:
    figure = Figure((3.4 * len(clouds), 4), layout="constrained")
    panels = figure.subplots(1, len(clouds), sharex=True, sharey=True)
    for panel, (title, cloud) in zip(panels, clouds.items(), strict=True):
        panel.scatter(*cloud.points.T, s=4, c=list(map(get_class_color, cloud.classes)), linewidths=0)
        panel.set(title=title, xticks=[], yticks=[])
    class_count = len(class_names)
    handles = [Line2D([], [], marker="o", linestyle="", color=get_class_color(index)) for index in range(class_count)]
    legend_labels = [escape_mathtext(name) for name in class_names]
    figure.legend(handles, legend_labels, loc="outside lower center", ncols=min(6, class_count))
    return figure
