"""A direct, unoptimized float32 implementation of DDFP's equations, used as a baseline."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional

from shared.networks.segmenter import Segmenter
from target_site.adaptation.methods.ddfp import DdfpSettings


def _build_pointwise_network(*channel_counts: int) -> nn.Sequential:
    blocks = [
        nn.Sequential(nn.Conv2d(in_channels, out_channels, 1), nn.BatchNorm2d(out_channels), nn.ReLU())
        for in_channels, out_channels in itertools.pairwise(channel_counts)
    ]
    return nn.Sequential(*blocks)


def _find_batch_norm_layers(network: nn.Module) -> list[nn.BatchNorm2d]:
    return [module for module in network.modules() if isinstance(module, nn.BatchNorm2d)]


class ReferenceDdfp:
    """A teacher, a student and a frequency prompt. Both networks start from the recalibrated weights."""

    def __init__(self, source: Segmenter, recalibrated: Segmenter, settings: DdfpSettings) -> None:
        self._settings = settings
        weights = {name: tensor for name, tensor in recalibrated.state_dict().items() if not name.startswith("prompt.")}
        self._teacher = Segmenter.from_weights(source.plan, weights)
        self._student = Segmenter.from_weights(source.plan, weights)
        self._student.train().requires_grad_(False)
        backbone = self._student.backbone
        for stage in backbone.get_stages()[: backbone.shallow_stage_count]:
            stage.requires_grad_()

        self._domain_prompt = nn.Parameter(torch.zeros(1, 1, *source.plan.patch_size))
        output_layer = nn.Conv2d(4, 3, 1)
        nn.init.zeros_(output_layer.weight)
        nn.init.zeros_(output_layer.get_parameter("bias"))
        self._amplitude_branch = _build_pointwise_network(1, 3, 1)
        self._phase_branch = _build_pointwise_network(1, 3, 1)
        self._fusion = _build_pointwise_network(3, 4, 4).append(output_layer)

        self._source_layers = _find_batch_norm_layers(source)
        self._student_layers = _find_batch_norm_layers(self._student)
        self._layer_inputs: dict[nn.Module, Tensor] = {}
        for layer in self._student_layers:
            layer.register_forward_pre_hook(lambda module, inputs: self._layer_inputs.update({module: inputs[0]}))

        modules = nn.ModuleList([self._amplitude_branch, self._phase_branch, self._fusion, self._student])
        parameters = [parameter for parameter in modules.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.Adam(
            [self._domain_prompt, *parameters], settings.learning_rate, weight_decay=settings.weight_decay
        )

    def apply_prompt(self, images: Tensor) -> Tensor:
        """Multiply the amplitude spectrum of each channel by the prompt (equations 2 to 5)."""
        alpha = self._settings.alpha
        spectrum = torch.fft.fft2(images.flatten(0, 1)[:, None])
        amplitude = spectrum.abs()
        phase = spectrum.angle()
        domain_prompt = self._domain_prompt.exp().expand(spectrum.shape)
        features = [self._amplitude_branch(amplitude.log1p()), self._phase_branch(phase), domain_prompt]
        fused = self._fusion(torch.cat(features, 1))
        prompt = alpha * domain_prompt + (1 - alpha) * fused[:, 2:].exp()
        return torch.fft.ifft2(torch.polar(amplitude * prompt, phase)).real.reshape(images.shape)

    def compute_losses(self, images: Tensor) -> Tensor:
        """Return the batch normalization, pseudo-label and entropy losses (equations 10, 12 and 11)."""
        logits = self._student(self.apply_prompt(images))
        pseudo_label_loss = self._compute_pseudo_label_loss(logits, images)
        entropy_loss = -(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()
        return torch.stack([self._compute_batch_norm_loss(), pseudo_label_loss, entropy_loss])

    def train_step(self, images: Tensor, loss_weights: Tensor) -> None:
        """Take one Adam step on the weighted sum of the losses (equation 13)."""
        self._optimizer.zero_grad()
        (self.compute_losses(images) @ loss_weights).backward()
        self._optimizer.step()

    def _compute_pseudo_label_loss(self, logits: Tensor, images: Tensor) -> Tensor:
        with torch.no_grad():
            probabilities = self._teacher(images).softmax(1)
        entropy = torch.special.entr(probabilities).sum(1)
        confidence, pseudo_labels = probabilities.max(1)
        reliable_mask = torch.zeros_like(entropy)
        for class_index in pseudo_labels.unique():
            class_mask = pseudo_labels == class_index
            threshold = entropy[class_mask].quantile(self._settings.keep_fraction)
            reliable_mask[class_mask & (entropy <= threshold) & (entropy < self._settings.max_entropy)] = 1
        cross_entropy = functional.cross_entropy(logits, pseudo_labels, reduction="none")
        return (cross_entropy * confidence.exp() * reliable_mask).mean() * reliable_mask.mean() / 0.2

    def _compute_batch_norm_loss(self) -> Tensor:
        distances = []
        for student_layer, source_layer in zip(self._student_layers, self._source_layers, strict=True):
            inputs = self._layer_inputs[student_layer]
            mean_error = inputs.mean((0, 2, 3)) - source_layer.get_buffer("running_mean")
            variance_error = inputs.var((0, 2, 3), correction=0) - source_layer.get_buffer("running_var")
            distances.append(mean_error.norm() + variance_error.norm())
        return torch.stack(distances).sum()
