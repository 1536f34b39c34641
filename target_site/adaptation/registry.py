"""The adaptation methods by name. To add one, write a module in `methods` and an entry in `METHODS`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from shared.errors import lookup_choice
from shared.storage.digests import digest_schema
from target_site.adaptation.custom_method import CustomFunction, get_custom_method_name, run_custom_method
from target_site.adaptation.methods import auto, ddfp, gmm_swd, recalibration, self_training
from target_site.adaptation.task import AdaptationResult, Task


@digest_schema("_NoSettings", "")
@dataclass(frozen=True)
class _NoSettings:
    pass


@dataclass(frozen=True)
class AdaptationMethod:
    """An entry of the registry."""

    name: str
    adapt: Callable[[Task, Any], AdaptationResult]
    """Called with the task and the settings, after the user's overrides."""
    default_settings: Any = field(default_factory=_NoSettings)
    """A frozen dataclass with a `digest_schema`. Its stored keys are the names that `--set` accepts."""
    settings_by_preset: Mapping[str, Any] = field(default_factory=dict)
    """The settings that replace the defaults for a model that was trained with that preset."""


METHODS = {
    method.name: method
    for method in (
        AdaptationMethod("auto", auto.adapt, auto.DEFAULT_SETTINGS),
        AdaptationMethod(
            "ddfp",
            ddfp.adapt,
            ddfp.DEFAULT_SETTINGS,
            {
                "default": ddfp.RANDOMIZED_SOURCE_SETTINGS,
                "ddfp-unet": ddfp.PAPER_SETTINGS,
                "ddfp-deeplab": ddfp.PAPER_SETTINGS,
            },
        ),
        AdaptationMethod("gmm-swd", gmm_swd.adapt, gmm_swd.DEFAULT_SETTINGS, {"sfuda-3d": gmm_swd.PAPER_SETTINGS}),
        AdaptationMethod("bn", lambda task, _: recalibration.adapt(task)),
        AdaptationMethod("self-training", lambda task, _: self_training.adapt(task)),
        AdaptationMethod("none", lambda task, _: AdaptationResult(task.source_network())),
    )
}


def get_method(method: str | CustomFunction) -> AdaptationMethod:
    """Look up a registered method by name, or wrap a user-defined function, whose settings are a mapping.

    Raises:
        InputError: No method has that name.
    """
    if callable(method):
        return AdaptationMethod(get_custom_method_name(method), partial(run_custom_method, method))
    return lookup_choice("method", method, METHODS)
