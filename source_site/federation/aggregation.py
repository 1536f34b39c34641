"""Aggregation of the members' statistics into one plan, cohort, mixture bank and set of batch-norm statistics."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import median

import numpy as np

from shared.config.cohort import CohortStatistics, StructureStatistics
from shared.config.plan import Plan, Size
from shared.config.validation import MAX_NAME_LENGTH
from shared.errors import InputError
from shared.io.scan import Geometry
from shared.mixtures.bank import MixtureBank, SufficientStatistics
from shared.postprocessing import air, connected_components, findings, position
from source_site.federation.messages import DatasetSummary
from source_site.training.presets import Preset

# The plan's medians are computed over about this many representative scans, allocated by patient count.
_REPRESENTATIVE_SCAN_COUNT = 100


def derive_federated_plan(
    summaries: Mapping[str, DatasetSummary], preset: Preset, size: Size | None, dimension_count: int | None
) -> Plan:
    """Derive one plan from the summaries, keyed by member name.

    Label values may differ between members; the plan uses those of the first member. Each structure takes the code of
    the first member that has one.
    """
    _validate_labels_and_channels(summaries)
    members = list(summaries.values())
    total_patient_count = sum(member.patient_count for member in members)
    weighted_members: list[DatasetSummary] = []
    for member in members:
        scan_count = round(_REPRESENTATIVE_SCAN_COUNT * member.patient_count / total_patient_count)
        weighted_members += [member] * max(1, scan_count)
    names_by_channel = zip(*(member.channels for member in members), strict=True)
    plan = preset.create_plan(
        list(map(_build_median_geometry, weighted_members)),
        tuple(" or ".join(dict.fromkeys(names))[:MAX_NAME_LENGTH] for names in names_by_channel),
        {structure.value: structure.name for structure in members[0].structures},
        size=size or (preset.gpu_size if all(member.has_gpu for member in members) else "small"),
        dimension_count=dimension_count,
        body_size_mm=median(member.body_size_mm for member in weighted_members),
    )
    coded_structures = [structure for member in reversed(members) for structure in member.structures if structure.code]
    return plan.attach_codes({structure.name: structure.code for structure in coded_structures})


def _validate_labels_and_channels(summaries: Mapping[str, DatasetSummary]) -> None:
    labels = {
        member_name: tuple(sorted(structure.name for structure in summary.structures))
        for member_name, summary in summaries.items()
    }
    if len(set(labels.values())) > 1:
        raise InputError(
            f"The members' label names differ: {_format_names_by_member(labels)}. "
            "Select and name them identically with --label."
        )
    channels = {member_name: summary.channels for member_name, summary in summaries.items()}
    # A single channel may have any contrast. Multiple channels must have the same names in the same order.
    channel_orders = {tuple(map(str.casefold, names)) if len(names) > 1 else () for names in channels.values()}
    if len(channel_orders) > 1:
        raise InputError(
            f"The members' channels differ: {_format_names_by_member(channels)}. Select and order them with --channel."
        )


def _format_names_by_member(names_by_member: Mapping[str, Sequence[str]]) -> str:
    return "; ".join(f"{member_name} has {', '.join(names)}" for member_name, names in names_by_member.items())


def _build_median_geometry(summary: DatasetSummary) -> Geometry:
    affine = np.eye(4)
    affine[:3, :3] = np.array(summary.axis_directions).T * summary.spacing
    return Geometry(summary.shape, affine)


def aggregate_cohort_statistics(cohorts: Sequence[CohortStatistics], *, min_patient_count: int) -> CohortStatistics:
    """Combine the members' statistics, weighted by patient count. A structure needs `min_patients` in total."""
    patient_counts = [cohort.patient_count for cohort in cohorts]
    slice_spacing = np.average([cohort.slice_spacing for cohort in cohorts], weights=patient_counts)
    statistics_by_structure = zip(*(cohort.structures for cohort in cohorts), strict=True)
    structures = tuple(
        _aggregate_structure_statistics([member for member in members if member], min_patient_count)
        for members in statistics_by_structure
    )
    return CohortStatistics(
        patient_count=sum(patient_counts),
        structures=structures,
        slice_spacing=round(float(slice_spacing), 3),
        bounding_box_size_mm=position.aggregate_member_bounding_boxes(cohorts),
    )


def _aggregate_structure_statistics(
    members: Sequence[StructureStatistics], min_patients: int
) -> StructureStatistics | None:
    patient_counts = [member.patient_count for member in members]
    if sum(patient_counts) < min_patients:
        return None
    means = np.array([member.log_volume_mean for member in members])
    standard_deviations = np.array([member.log_volume_std for member in members])
    mean, variance = aggregate_mean_and_variance(means, standard_deviations**2, patient_counts)
    is_single, is_usually_single = connected_components.aggregate_member_components(members)
    return StructureStatistics(
        patient_count=sum(patient_counts),
        log_volume_mean=round(float(mean), 3),
        log_volume_std=round(float(np.sqrt(variance)), 3),
        is_single_component=is_single,
        is_usually_single_component=is_usually_single,
        has_variable_location=findings.aggregate_member_variable_location(members),
        is_air_free=air.aggregate_member_air_free(members),
        relative_slice_position=position.aggregate_member_positions(members),
    )


def aggregate_mean_and_variance(
    means: np.ndarray, variances: np.ndarray, weights: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Of all members together, along the first axis."""
    mean = np.average(means, 0, weights)
    return mean, np.average(variances + (means - mean) ** 2, 0, weights)


def aggregate_batch_norm_statistics(
    member_statistics: Sequence[Mapping[str, np.ndarray]], patient_counts: Sequence[int]
) -> dict[str, np.ndarray]:
    """Pool each layer's running mean and variance, weighting the members by `patient_counts`."""
    pooled: dict[str, np.ndarray] = {}
    for layer_name in {name.rpartition(".")[0] for name in member_statistics[0]}:
        mean_key = f"{layer_name}.running_mean"
        variance_key = f"{layer_name}.running_var"
        means = np.array([statistics[mean_key] for statistics in member_statistics], float)
        variances = np.array([statistics[variance_key] for statistics in member_statistics], float)
        mean, variance = aggregate_mean_and_variance(means, variances, patient_counts)
        pooled[mean_key] = mean.astype(np.float32)
        pooled[variance_key] = variance.astype(np.float32)
    return pooled


def aggregate_mixture_banks(banks: Sequence[MixtureBank], *, min_patient_count: int) -> MixtureBank:
    """Sum the sufficient statistics of mixtures at the same position, weighted by patient count.

    Components that pool fewer than `min_patients` patients are removed.
    """
    member_positions = np.concatenate([bank.positions for bank in banks])
    positions, position_indices = np.unique(member_positions, axis=0, return_inverse=True)
    moments = SufficientStatistics.zeros(
        len(positions), banks[0].weights.shape[1], feature_count=banks[0].means.shape[-1]
    )
    patient_counts = np.zeros(moments.count.shape, np.int64)
    mixtures = ((bank, index) for bank in banks for index in range(len(bank.positions)))
    for position_index, (bank, index) in zip(position_indices.tolist(), mixtures, strict=True):
        counts = bank.weights[index] * bank.patient_counts[index].max()
        member_moments = SufficientStatistics.from_gaussians(counts, bank.means[index], bank.covariances[index])
        moments.accumulate(position_index, member_moments)
        patient_counts[position_index] += bank.patient_counts[index]

    meets_minimum = patient_counts >= min_patient_count
    patient_counts *= meets_minimum
    moments = replace(
        moments,
        count=moments.count * meets_minimum,
        feature_sum=moments.feature_sum * meets_minimum[..., None],
        outer_product_sum=moments.outer_product_sum * meets_minimum[..., None, None],
    )
    means, covariances = moments.estimate_gaussians(ridge=0.0)
    is_nonempty = moments.count.any(axis=1)
    weights = moments.count[is_nonempty] / moments.count[is_nonempty].sum(axis=1, keepdims=True)
    return MixtureBank(
        positions[is_nonempty], weights, means[is_nonempty], covariances[is_nonempty], patient_counts[is_nonempty]
    )
