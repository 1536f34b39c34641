"""The stages of a run, with their stable keys kept apart from their progress labels."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One stage of a training or adaptation run."""

    key: str
    """Seeds the stage's random generators and names its files. Changing it changes the trained weights."""
    label: str
    """Shown in progress messages and loss charts. It can be reworded freely."""

    @classmethod
    def from_value(cls, stage: "Stage | str") -> "Stage":
        """Return `stage` as a `Stage`. A string, which user-defined methods pass, is both key and label."""
        return cls(key=stage, label=stage) if isinstance(stage, str) else stage


SOURCE_TRAINING = Stage(key="Training", label="Training")
