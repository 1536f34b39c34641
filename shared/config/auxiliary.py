"""The relation between the plan of an auxiliary network and that of the primary network.

An auxiliary network segments the primary network's preprocessed image, after its axes are permuted and it is resampled
to the auxiliary plan's spacing.
"""

from shared.config.plan import Plan
from shared.config.validation import check_condition

MAX_AUXILIARY_NETWORKS = 8


def get_axis_order(plan: Plan, primary_plan: Plan) -> tuple[int, ...]:
    """Return for each preprocessed axis of `plan` the index of that axis in `primary_plan`."""
    return tuple(map(primary_plan.preprocessing.axis_directions.index, plan.preprocessing.axis_directions))


def validate_auxiliary_plan(plan: Plan, primary_plan: Plan) -> None:
    """Raise ValueError unless a network of `plan` can segment the preprocessed images of `primary_plan`."""
    check_condition(
        plan.channels == primary_plan.channels and plan.structures == primary_plan.attach_codes({}).structures,
        "an auxiliary plan has other channels or structures than the primary plan",
    )
    directions = plan.preprocessing.axis_directions
    check_condition(
        sorted(directions) == sorted(primary_plan.preprocessing.axis_directions),
        f"an auxiliary plan has axis_directions {directions}, expected a permutation of the primary plan's",
    )
    min_spacing = min(primary_plan.preprocessing.spacing)
    check_condition(
        min(plan.preprocessing.spacing) >= min_spacing,
        f"an auxiliary plan has spacing {plan.preprocessing.spacing}, expected at least {min_spacing} mm",
    )
