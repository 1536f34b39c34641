"""The tensor shapes of a plan's network, against which a bundle is verified."""

from shared.config.plan import Plan
from shared.networks.registry import get_network_spec
from shared.networks.spec import Shapes


def compute_weight_shapes(plan: Plan) -> Shapes:
    """Return the shape of each tensor in the state dict of `Segmenter(plan)`. Built-in networks need no torch."""
    return get_network_spec(plan).compute_weight_shapes(plan)


def compute_feature_count(plan: Plan) -> int:
    """Return the number of channels of the latent feature map, which is the classifier's input."""
    return compute_weight_shapes(plan)["classifier.weight"][1]
