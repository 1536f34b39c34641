"""An ensemble that averages the class probabilities of its members."""

from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from shared.inference.predictor import Predictor


class EnsemblePredictor(Predictor):
    """Averages its members slab by slab, and holds one slab of each member at a time.

    The first member has the weight of all the others together, so they overrule it only where it is less certain than
    they are. Members can differ in network and patch size. `plan` is that of the first member.

    Raises:
        ValueError: `members` is empty, or they differ in channels, structures, preprocessing or device.
    """

    def __init__(self, members: Sequence[Predictor]) -> None:
        if not members:
            raise ValueError("members is empty, expected at least one predictor")
        expected_properties = _get_shared_properties(members[0])
        for index, member in enumerate(members):
            for name, value in _get_shared_properties(member).items():
                if value != expected_properties[name]:
                    raise ValueError(f"members[{index}] has {name} {value}, expected {expected_properties[name]}")
        self.plan = members[0].plan
        self.device_context = members[0].device_context
        self._members = tuple(members)

    def iterate_probability_slabs(self, image: np.ndarray, slice_spacing: float) -> Iterator[Tensor]:
        """Yield the weighted mean probabilities of the slices that every member has predicted so far."""
        iterators = [member.iterate_probability_slabs(image, slice_spacing) for member in self._members]
        pending_slabs = [next(iterator) for iterator in iterators]
        remaining_slice_count = image.shape[1]
        other_member_count = len(iterators) - 1
        first_weight = max(1, other_member_count)
        while remaining_slice_count:
            for index, iterator in enumerate(iterators):
                while pending_slabs[index].shape[1] == 0:
                    pending_slabs[index] = next(iterator)
            slice_count = min(slab.shape[1] for slab in pending_slabs)
            probability_sum = pending_slabs[0][:, :slice_count] * first_weight
            for slab in pending_slabs[1:]:
                probability_sum += slab[:, :slice_count]
            yield probability_sum.div_(first_weight + other_member_count)
            pending_slabs = [slab[:, slice_count:] for slab in pending_slabs]
            remaining_slice_count -= slice_count


def _get_shared_properties(predictor: Predictor) -> dict[str, object]:
    """Return the properties that must be equal for predictors to take the same input and be averaged."""
    return {
        "channels": predictor.plan.channels,
        "structures": predictor.plan.structures,
        "preprocessing": predictor.plan.preprocessing,
        "device": predictor.device_context.device,
    }
