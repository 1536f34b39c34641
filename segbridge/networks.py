"""The interface for adding a network from outside segbridge. Importing it imports torch."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from shared.config.network import check_registry_name
from shared.config.plan import Plan
from shared.errors import InputError, lookup_choice
from shared.networks.backbone import Backbone
from shared.networks.custom import (
    AdapterFunction,
    AdapterSpec,
    build_adapter_spec,
    build_custom_spec,
    replace_network_kind,
)
from shared.networks.registry import NETWORKS
from shared.networks.segmenter import Segmenter, fork_rng_with_seed
from source_site.training.presets import PRESETS

__all__ = ["Backbone", "Plan", "attach_adapter", "register_adapter", "register_network"]


def register_network(
    name: str,
    create_backbone: Callable[[Plan], Backbone],
    *,
    dimensions: int | None = None,
    base_preset: str = "default",
    adjust_plan: Callable[[Plan], Plan] | None = None,
    accepts_larger_windows: bool = False,
) -> None:
    """Register a network in this process, and a preset of the same name that trains it.

    A bundle contains only the network's name and weights. Every process that releases, fetches, adapts or runs the
    model must make this call first.

    Args:
        name: 1 to 40 lowercase letters, digits or hyphens. Pass it to `Source.train` as `preset`.
        create_backbone: A subclass of `Backbone` whose constructor takes the plan, or an equivalent function.
            It also runs on torch's meta device, where tensors have no values, to verify a bundle's shapes.
        dimensions: 2 or 3, if the network supports only one of them.
        base_preset: The preset that supplies the plan, the augmentation, the optimizer and the step count.
        adjust_plan: Changes the derived plan before training, for example its `patch_size`.
        accepts_larger_windows: Whether inference can use inputs larger than the patch, which is faster. Their sides
            are multiples of `plan.network.total_stride`.

    Raises:
        InputError: `name` is invalid or already registered, or `dimensions` or `base_preset` is invalid.
    """
    _check_new_name(name)
    preset = lookup_choice("preset", base_preset, PRESETS)
    supported_dimensions = (preset.dimension_count,) if preset.dimension_count else (2, 3)
    if dimensions is not None and dimensions not in supported_dimensions:
        raise InputError(f"dimensions is {dimensions!r}, expected {' or '.join(map(str, supported_dimensions))}.")

    def select_network(plan: Plan, extent_mm: np.ndarray) -> Plan:
        plan = preset.adjust_plan(plan, extent_mm)
        if adjust_plan is not None:
            plan = adjust_plan(plan)
        return replace_network_kind(plan, name)

    NETWORKS[name] = build_custom_spec(create_backbone, accepts_larger_windows=accepts_larger_windows)
    PRESETS[name] = replace(preset, dimension_count=dimensions or preset.dimension_count, adjust_plan=select_network)


def register_adapter(
    name: str, add_layers: AdapterFunction, *, base_network: str = "unet", accepts_larger_windows: bool = False
) -> None:
    """Register in this process a network that is `base_network` with added layers, such as LoRA or a prompt.

    A custom adaptation method can then return `attach_adapter(task.source_network(), name)`. Every process that
    loads the resulting model must make this call first.

    Args:
        name: 1 to 40 lowercase letters, digits or hyphens. The stored model's plan has it as `network.kind`.
        add_layers: Called with a backbone on the CPU and the plan. It returns that backbone after modifying it, or
            a `Backbone` that wraps it. It also runs on torch's meta device, where tensors have no values.
        base_network: The registered network that it extends: the `plan.network.kind` of the fetched model.
        accepts_larger_windows: Whether the added layers accept inputs larger than the patch, which is faster.

    Raises:
        InputError: `name` is invalid or already registered, or `base_network` is not registered.
    """
    _check_new_name(name)
    base_spec = lookup_choice("base_network", base_network, NETWORKS)
    NETWORKS[name] = build_adapter_spec(
        add_layers, base_network, base_spec, accepts_larger_windows=accepts_larger_windows
    )


def attach_adapter(network: Segmenter, name: str, *, seed: int = 0) -> Segmenter:
    """Return a copy of `network` on the same device, with the layers of the adapter `name` initialized from `seed`.

    Existing parameters keep their values and their `requires_grad`.

    Raises:
        InputError: No adapter has that name, or it was registered for another network.
    """
    adapter_spec = NETWORKS.get(name)
    if not isinstance(adapter_spec, AdapterSpec):
        raise InputError(f"No adapter named {name!r} is registered. Call segbridge.networks.register_adapter first.")
    kind = network.plan.network.kind
    if kind != adapter_spec.base_kind:
        raise InputError(
            f"Adapter {name!r} extends network {adapter_spec.base_kind!r}, got network {kind!r}. "
            f"Register it with base_network={kind!r}."
        )
    extended_network = network.copy().cpu()
    extended_network.plan = replace_network_kind(network.plan, name)
    with fork_rng_with_seed(seed):
        extended_network.backbone = adapter_spec.add_layers(extended_network.backbone, extended_network.plan)
    return extended_network.to(network.classifier.weight.device).train(network.training)


def _check_new_name(name: str) -> None:
    try:
        check_registry_name("The network's name", name)
    except ValueError as error:
        raise InputError(f"{error}.") from error
    if name in NETWORKS or name in PRESETS:
        raise InputError(f"A network or preset named {name!r} is already registered. Choose another name.")
