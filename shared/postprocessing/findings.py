"""The findings rule: distinguish findings from organs. Post-processing may assume one component only for an organ.

That every source patient had one tumor does not limit how many a target patient has. The test uses only statistics
that every stored model has. Location variability is measured over a whole cohort, by
`shared.augmentation.copy_paste.find_variable_location_classes`, because training needs it too.
"""

import math
from collections.abc import Sequence

from shared.augmentation.copy_paste import MIN_CASES_FOR_LOCATION
from shared.config.cohort import CohortStatistics, StructureStatistics

_MIN_ORGAN_PREVALENCE = 0.75
_MAX_ORGAN_LOG_VOLUME_STD = 0.75
"""One standard deviation is then a factor of 2.1 in volume."""


def measure_log_volume(voxel_count: int, spacing: Sequence[float]) -> float:
    """Return the natural logarithm of the volume in mL of `voxel_count` voxels, with `spacing` in mm."""
    return math.log(voxel_count * math.prod(spacing) / 1000)


def aggregate_member_variable_location(members: Sequence[StructureStatistics]) -> bool:
    """Return `has_variable_location` for a federation: it must hold at members with half of the patients or more."""
    variable_patient_count = sum(member.patient_count for member in members if member.has_variable_location)
    return 2 * variable_patient_count >= sum(member.patient_count for member in members)


def may_have_findings(cohort: CohortStatistics) -> bool:
    """Return whether any of the structures may be a finding."""
    return any(may_be_finding(cohort, class_index) for class_index in range(1, len(cohort.structures) + 1))


def may_be_finding(cohort: CohortStatistics, class_index: int) -> bool:
    """Return whether a structure may be a finding, such as a lesion, of which a patient can have any number.

    A structure counts as an organ only if the source cohort shows it in most patients, at a consistent location and
    with a consistent volume.
    """
    statistics = cohort.structures[class_index - 1]
    return (
        statistics is None
        or statistics.has_variable_location
        or statistics.patient_count < max(MIN_CASES_FOR_LOCATION, _MIN_ORGAN_PREVALENCE * cohort.patient_count)
        or statistics.log_volume_std > _MAX_ORGAN_LOG_VOLUME_STD
    )
