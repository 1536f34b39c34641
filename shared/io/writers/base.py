"""The interface that every output format implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from shared.config.structure import Structure
from shared.io.result_summary import ResultSummary
from shared.io.scan import LabelMap

if TYPE_CHECKING:
    from shared.io.volume import Volume


class SegmentationWriter(ABC):
    """Encodes segmentations in one output format. Its module must import slow libraries lazily.

    Attributes:
        suffixes: Every suffix that `select_suffix` can return.
    """

    suffixes: tuple[str, ...]

    def select_suffix(self, image: "Volume") -> str:
        """Return the file suffix for the segmentation of `image`. It is called before inference.

        Raises:
            InputError: This format cannot represent a segmentation of `image`.
        """
        return self.suffixes[0]

    @abstractmethod
    def encode_labels(
        self, labels: LabelMap, image: "Volume", structures: Sequence[Structure], summary: ResultSummary
    ) -> bytes:
        """Return the contents of the segmentation file.

        Args:
            labels: Label values on the grid that `image.read` returns.
            image: The scan's first channel, which `select_suffix` has accepted.
            structures: The name of each label value.
            summary: The model, quality estimate and colors, for the file's header.
        """
