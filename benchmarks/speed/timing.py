"""Interleaved timing of segbridge and a baseline implementation."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from statistics import median

TimedFunction = Callable[[], object]


@dataclass(frozen=True)
class BenchmarkCase:
    """Two implementations of the same computation."""

    run_segbridge: TimedFunction
    baselines: Mapping[str, TimedFunction]
    """The baseline in each of its settings that could be the fastest, by name."""
    agreement: str
    """Describes the check that the two results agree."""


@dataclass(frozen=True)
class Comparison:
    """The wall time of each repetition."""

    segbridge_seconds: list[float]
    baseline_seconds: list[float]
    notes: tuple[str, ...]
    is_lower_bound: bool = False
    """Whether the baseline was stopped before it finished, so that its times and the speedup are lower bounds."""

    @property
    def speedup(self) -> float:
        """The baseline's median time divided by segbridge's."""
        return median(self.baseline_seconds) / median(self.segbridge_seconds)

    def add_note(self, note: str) -> "Comparison":
        """Return a copy with one more note."""
        return replace(self, notes=(*self.notes, note))


def compare_speed(benchmark: BenchmarkCase, repeat_count: int) -> Comparison:
    """Time the implementations alternately, so that a change in machine load affects both.

    Each of the baseline's settings is timed in the first round, and only the fastest in the others. There is no
    warm-up: the median discards a slow first round.
    """
    segbridge_seconds = [measure_seconds(benchmark.run_segbridge)]
    seconds_by_setting = {name: measure_seconds(function) for name, function in benchmark.baselines.items()}
    setting = min(seconds_by_setting, key=seconds_by_setting.__getitem__)
    baseline_seconds = [seconds_by_setting[setting]]
    for _ in range(repeat_count - 1):
        segbridge_seconds.append(measure_seconds(benchmark.run_segbridge))
        baseline_seconds.append(measure_seconds(benchmark.baselines[setting]))
    return Comparison(segbridge_seconds, baseline_seconds, (benchmark.agreement, f"baseline: {setting}"))


def measure_seconds(function: TimedFunction) -> float:
    """Return the wall time of one call."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def format_durations(seconds: list[float]) -> str:
    """Return the median and the range, in seconds or milliseconds."""
    scale, unit = (1, "s") if median(seconds) >= 1 else (1000, "ms")
    return f"{scale * median(seconds):.3g} {unit} ({scale * min(seconds):.3g}–{scale * max(seconds):.3g})"


def check_agreement(quantity: str, difference: float, tolerance: float) -> None:
    """Exit unless the `difference` between the two results is below `tolerance`. NaN fails."""
    if not difference < tolerance:
        raise SystemExit(
            f"segbridge and the baseline differ in {quantity} by {difference:.3g}, expected less than {tolerance}."
        )
