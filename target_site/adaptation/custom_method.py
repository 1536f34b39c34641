"""Adaptation methods that are defined outside segbridge: their settings, and the rules for storing their result."""

import inspect
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

import torch

from shared.errors import InputError, TrainingError, lookup_choice
from shared.networks.registry import UnregisteredNetworkError
from shared.networks.segmenter import Segmenter
from shared.networks.shapes import compute_feature_count
from target_site.adaptation.task import AdaptationResult, Task

CustomFunction = Callable[..., Segmenter]

_SETTINGS_PARAMETER = "settings"
_MAX_RELATIVE_LOGIT_ERROR = 1e-3
_REGISTRATION_HINT = "Register added layers with segbridge.networks.register_adapter, and add them with attach_adapter."


class _StorageRuleError(Exception):
    """A method's result violates the rule in the message."""


def get_custom_method_name(function: CustomFunction) -> str:
    """Return the name under which the results of `function` are stored."""
    return "custom " + re.sub(r"\W", "", getattr(function, "__name__", "function"))


def validate_custom_settings(function: CustomFunction, settings: Mapping[str, object]) -> dict[str, Any]:
    """Return `settings` as the JSON values that the model's record stores.

    Raises:
        InputError: `function` does not accept `settings`, or a value is not JSON-serializable.
    """
    name = get_custom_method_name(function)
    signature = inspect.signature(function)
    keywords = _build_keywords(function, settings)
    parameters = dict(list(signature.parameters.items())[1:])
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in keywords:
            if not parameters:
                raise InputError(f"{name} has no settings, so {key!r} cannot be set. Add it as a keyword parameter.")
            lookup_choice(f"{name} setting", key, parameters)
    try:
        signature.bind(None, **keywords)
    except TypeError as error:
        raise InputError(f"{name} cannot be called with a task and the settings {list(settings)}: {error}.") from error
    stored_settings = {}
    for key, value in settings.items():
        try:
            stored_settings[key] = json.loads(json.dumps(value, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The {name} setting {key!r} is stored with the model, so it must be JSON-serializable: {error}."
            ) from error
    return stored_settings


def run_custom_method(function: CustomFunction, task: Task, settings: Mapping[str, object]) -> AdaptationResult:
    """Call `function`, and return its network as it will be loaded from the model store.

    Raises:
        TrainingError: The result cannot be stored. The message states the rule that it violates.
    """
    network = function(task, **_build_keywords(function, settings))
    try:
        _check_plan(network, task)
        restored_network = _restore_network(network)
        _check_outputs_match(network, restored_network, task)
    except _StorageRuleError as error:
        name = get_custom_method_name(function)
        raise TrainingError(f"The result of the method {name!r} cannot be stored. {error}") from error
    return AdaptationResult(restored_network)


def _build_keywords(function: CustomFunction, settings: Mapping[str, object]) -> dict[str, object]:
    """Return one keyword for each setting, or all in one dict if `function` has a parameter named `settings`."""
    parameter = inspect.signature(function).parameters.get(_SETTINGS_PARAMETER)
    if parameter and parameter.kind is not parameter.VAR_KEYWORD and (settings or parameter.default is parameter.empty):
        return {_SETTINGS_PARAMETER: dict(settings)}
    return dict(settings)


def _check_plan(network: object, task: Task) -> None:
    if not isinstance(network, Segmenter):
        raise _StorageRuleError(f"The method must return a Segmenter, got {type(network).__name__}.")
    for plan_field in fields(network.plan):
        value, source_value = getattr(network.plan, plan_field.name), getattr(task.source.plan, plan_field.name)
        if plan_field.name != "network" and value != source_value:
            raise _StorageRuleError(
                f"Its plan must differ from the source's only in `network`: "
                f"{plan_field.name} is {value!r}, expected {source_value!r}."
            )
    try:
        feature_count = compute_feature_count(network.plan)
    except UnregisteredNetworkError as error:
        raise _StorageRuleError(f"Its network must be registered: {error}.") from error
    if feature_count != (expected_count := compute_feature_count(task.source.plan)):
        raise _StorageRuleError(
            "Its latent features must match the source's mixture bank: "
            f"feature_count is {feature_count}, expected {expected_count}."
        )


def _restore_network(network: Segmenter) -> Segmenter:
    """Rebuild `network` from only its plan and its state dict, as loading a stored model does."""
    weights = network.state_dict()
    try:
        restored_network = Segmenter.from_weights(network.plan, weights)
    except RuntimeError as error:
        first_mismatch = str(error).splitlines()[1 if "\n" in str(error) else 0].strip()
        raise _StorageRuleError(
            f"Its tensors must be those of the registered network {network.plan.network.kind!r}: "
            f"{first_mismatch[:300].rstrip('. ')}. {_REGISTRATION_HINT}"
        ) from error
    for name, tensor in restored_network.state_dict().items():
        if not tensor.isfinite().all():
            raise _StorageRuleError(f"Its tensors must be finite: {name!r} contains NaN or infinity.")
    return restored_network


@torch.no_grad()
def _check_outputs_match(network: Segmenter, restored_network: Segmenter, task: Task) -> None:
    """Detect what a state dict does not record: hooks, replaced activations, and tensors that are not registered."""
    device_context = task.run.device_context
    plan = network.plan
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(1, plan.input_channel_count, *plan.patch_size, generator=generator)
    images = device_context.move_batch_to_device(images)
    expected_logits = device_context.move_module_to_device(network).float().eval()(images)
    logits = device_context.move_module_to_device(restored_network)(images)
    if not logits.isfinite().all():
        raise _StorageRuleError("Its output must be finite: the logits of a random patch contain NaN or infinity.")
    tolerance = _MAX_RELATIVE_LOGIT_ERROR * max(1.0, float(logits.abs().max()))
    max_error = float((logits - expected_logits).abs().max()) if logits.shape == expected_logits.shape else torch.inf
    if not max_error <= tolerance:
        raise _StorageRuleError(
            f"Its output must be reproducible from its state dict: the logits of the reloaded network differ by "
            f"{max_error:.3g}, expected at most {tolerance:.3g}. Hooks, replaced layers and plain tensor attributes "
            f"are not stored. {_REGISTRATION_HINT}"
        )
