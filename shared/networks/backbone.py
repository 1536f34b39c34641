"""The base class of every backbone."""

from torch import nn


class Backbone(nn.Module):
    """Maps images (batch, input channels, *spatial) to latent features (batch, `feature_count`, *spatial).

    `Segmenter` appends the classifier. The mixture bank stores a full covariance of the features for each class, so
    `feature_count` should be small: the built-in networks have at most 64, or one for each class.
    """

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.feature_count = feature_count

    def get_stages(self) -> list[nn.Module]:
        """Return the groups of layers that DDFP can train, from the input to the output.

        By default, each child module that has parameters is a stage, in the order of assignment.
        """
        return [child for child in self.children() if list(child.parameters())]

    def get_pretrained_parameters(self) -> list[nn.Parameter]:
        """Return the parameters that start from pretrained weights, and so train at a much lower learning rate."""
        return []

    @property
    def shallow_stage_count(self) -> int:
        """The number of leading stages that encode a scan's style, which DDFP trains. By default, half of them."""
        return max(1, len(self.get_stages()) // 2)
