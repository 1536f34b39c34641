"""The trial configuration: smaller patches and fewer steps, so that an idea can be tried on every task in an hour.

`python -m benchmarks.trial ARGUMENTS` is the segbridge command with the trial's patch sizes.
"""

import sys
from dataclasses import replace

from source_site.training.auxiliary_plans import AUXILIARY_BUDGETS
from source_site.training.planning import BUDGETS


def apply_trial_budgets(*, has_explicit_dimensions: bool = False) -> None:
    """Reduce the patch of each network that this process plans, which also coarsens its spacing.

    The primary 3D budget also decides between 2D and 3D, so it is reduced only if `has_explicit_dimensions`.
    """
    if has_explicit_dimensions:
        BUDGETS["small", 3] = replace(BUDGETS["small", 3], max_patch_voxels=24**3)
    BUDGETS["small", 2] = replace(BUDGETS["small", 2], max_patch_voxels=96**2)
    AUXILIARY_BUDGETS[2] = replace(AUXILIARY_BUDGETS[2], max_patch_voxels=72**2)
    AUXILIARY_BUDGETS[3] = replace(AUXILIARY_BUDGETS[3], max_patch_voxels=30**3)


if __name__ == "__main__":
    from segbridge.cli.app import main

    apply_trial_budgets(has_explicit_dimensions="--dimensions" in sys.argv)
    main()
