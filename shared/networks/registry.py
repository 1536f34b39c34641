"""The networks that this process can build, by `NetworkConfig.kind`. Importing this module does not import torch.

A plan only selects among these entries, so a bundle cannot name code to run.
"""

from shared.config.plan import Plan
from shared.networks.dinov2_spec import DINOV2_SMALL
from shared.networks.papers.layer_specs import CLASSIC_UNET, DEEPLAB_RESNET50, DEEPLAB_VGG16
from shared.networks.spec import NetworkSpec
from shared.networks.unet_spec import UNET

NETWORKS: dict[str, NetworkSpec] = {
    "unet": UNET,
    "dinov2-small": DINOV2_SMALL,
    "classic-unet": CLASSIC_UNET,
    "deeplab-resnet50": DEEPLAB_RESNET50,
    "deeplab-vgg16": DEEPLAB_VGG16,
}


class UnregisteredNetworkError(ValueError):
    """A plan names a network that this process has not registered."""


def get_network_spec(plan: Plan) -> NetworkSpec:
    """Return the registry entry of the plan's network.

    Raises:
        UnregisteredNetworkError: There is no such entry.
        ValueError: The network does not support `plan`.
    """
    kind = plan.network.kind
    if kind not in NETWORKS:
        raise UnregisteredNetworkError(
            f"network {kind!r} is not registered in this process, expected one of {', '.join(NETWORKS)}. "
            "Upgrade segbridge, or for a custom network, call segbridge.networks.register_network from Python first"
        )
    network_spec = NETWORKS[kind]
    network_spec.validate_plan(plan)
    return network_spec
