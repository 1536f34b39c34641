"""Statistics of the source cohort. They are aggregates, and never contain one patient's measurement."""

from dataclasses import dataclass, field

from shared.config.preprocessing import Triple
from shared.storage.digests import digest_schema
from shared.storage.keys import stored_as

_MAX_LOG_VOLUME = 50


@digest_schema(
    "StructureStatistics", "patients log_volume_mean log_volume_spread one_piece usually_one_piece roams solid level"
)
@dataclass(frozen=True)
class StructureStatistics:
    """One structure's statistics. The modules of `shared.postprocessing` measure and apply them."""

    patient_count: int = field(metadata=stored_as("patients"))
    """The number of patients who have the structure."""
    log_volume_mean: float
    """The mean of the natural logarithm of its volume in mL."""
    log_volume_std: float = field(metadata=stored_as("log_volume_spread"))
    is_single_component: bool = field(metadata=stored_as("one_piece"))
    """Whether it is one connected component, apart from small ones, in at least 95% of the patients."""
    is_usually_single_component: bool = field(default=False, metadata=stored_as("usually_one_piece"))
    """Whether that holds in at least 75% of the patients."""
    has_variable_location: bool = field(default=False, metadata=stored_as("roams"))
    """Whether it can lie anywhere in a slice, as a tumor can."""
    is_air_free: bool = field(default=False, metadata=stored_as("solid"))
    """Whether it contains no air in at least 95% of the patients. False if its location is variable."""
    relative_slice_position: float | None = field(default=None, metadata=stored_as("level"))
    """Its centroid on the slice axis, from 0 to 1 across all structures. None if it varies much between patients."""

    def __post_init__(self) -> None:
        _check_patient_count(self.patient_count)
        if not abs(self.log_volume_mean) < _MAX_LOG_VOLUME:
            raise ValueError(f"log_volume_mean must be within ±{_MAX_LOG_VOLUME}, got {self.log_volume_mean}")
        if not 0 <= self.log_volume_std < _MAX_LOG_VOLUME:
            raise ValueError(f"log_volume_spread must be >= 0 and < {_MAX_LOG_VOLUME}, got {self.log_volume_std}")
        if not 0 <= (self.relative_slice_position or 0) <= 1:
            raise ValueError(f"level must be from 0 to 1, got {self.relative_slice_position}")


@dataclass(frozen=True)
class HeldOutDice:
    """The model's accuracy on the source patients who were held out from training."""

    patient_count: int = field(metadata=stored_as("patients"))
    structure_dice: tuple[int | None, ...] = field(metadata=stored_as("structures"))
    """Each structure's mean Dice from 0 to 100, in the plan's order. None if too few patients have the structure."""

    def __post_init__(self) -> None:
        _check_patient_count(self.patient_count)
        for dice in self.structure_dice:
            if not 0 <= (dice or 0) <= 100:
                raise ValueError(f"each Dice in structures must be from 0 to 100, got {dice}")


@digest_schema("Cohort", "patients structures slice_spacing span")
@dataclass(frozen=True)
class CohortStatistics:
    """The statistics that a bundle carries for post-processing and quality estimation."""

    patient_count: int = field(metadata=stored_as("patients"))
    structures: tuple[StructureStatistics | None, ...]
    """In the plan's order. None if too few patients have the structure."""
    slice_spacing: float
    """The mean slice spacing of the preprocessed scans, in mm."""
    bounding_box_size_mm: Triple = field(metadata=stored_as("span"))
    """The mean size of the bounding box of all structures, on the preprocessed axes. 0 if too few patients have one."""

    def __post_init__(self) -> None:
        _check_patient_count(self.patient_count)
        if not self.slice_spacing > 0:
            raise ValueError(f"slice_spacing must be > 0, got {self.slice_spacing}")
        if not min(self.bounding_box_size_mm) >= 0:
            raise ValueError(f"span must be >= 0 along each axis, got {self.bounding_box_size_mm}")

    @property
    def classes_by_descending_volume(self) -> list[int]:
        """The class indices of the structures that have statistics."""
        structures = self._structures_by_class
        return sorted(structures, key=lambda class_index: -structures[class_index].log_volume_mean)

    @property
    def variable_location_classes(self) -> tuple[int, ...]:
        """The class indices of the structures that can lie anywhere in a slice."""
        structures = self._structures_by_class
        return tuple(class_index for class_index in structures if structures[class_index].has_variable_location)

    @property
    def _structures_by_class(self) -> dict[int, StructureStatistics]:
        return {index: statistics for index, statistics in enumerate(self.structures, start=1) if statistics}


def _check_patient_count(patient_count: int) -> None:
    if not patient_count > 0:
        raise ValueError(f"patients must be > 0, got {patient_count}")
