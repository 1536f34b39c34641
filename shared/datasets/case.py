"""References to the files of a case, without their voxels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from shared.errors import InputError
from shared.io.dicom.series import DicomSeries
from shared.io.file_names import escape_file_name
from shared.io.labels.source import LabelSource
from shared.io.validation import translate_read_errors
from shared.io.volume import Volume
from shared.storage.digests import compute_cache_key, compute_file_sha256


@dataclass(frozen=True)
class CaseLabels:
    """A label source, and how its segment numbers or stored values become label values.

    Attributes:
        source: The file or files that hold the labels.
        values: Pairs of a segment number or stored value and its label value. None keeps all as they are.
        keeps_unlisted: Whether a stored value that `values` omits is kept, instead of becoming background.
        ignored_value: The label value that marks voxels without annotation.
        is_thresholded: Whether the source was found to be a mask with interpolated edges.
    """

    source: LabelSource
    values: tuple[tuple[int, int], ...] | None = None
    keeps_unlisted: bool = False
    ignored_value: int | None = None
    is_thresholded: bool = False

    def build_value_mapper(self) -> Callable[[int], int]:
        """Return the function from a segment number or stored value to its label value."""
        values = dict(self.values or ())
        keeps_unlisted = self.keeps_unlisted or self.values is None
        return lambda number: values.get(number, number if keeps_unlisted else 0)

    def list_digest_parts(self) -> list[object]:
        """Return what reading depends on besides the files. Defaults are omitted, so stored digests stay valid."""
        options = (self.keeps_unlisted, self.ignored_value, self.is_thresholded)
        return [self.values, options] if any(options) else [self.values]


@dataclass(frozen=True)
class Case:
    """The images and labels of one scan.

    Attributes:
        name: The case identifier, which also names its results.
        images: The image volumes, in channel order.
        label: None for an unlabeled case.
        channel_indices: The channels to use from a 4D file. None uses all.
        channel_names: The channel names from the file names or dataset.json. Empty if there are none.
    """

    name: str
    images: tuple[Volume, ...]
    label: CaseLabels | None = None
    channel_indices: tuple[int, ...] | None = None
    channel_names: tuple[str, ...] = ()

    def read_decoding_revision(self) -> int:
        """Return 0 if the images give the voxels that they gave in version 0.1.0, and a higher number otherwise.

        It belongs in a cache key, but not in `compute_digest`, which also identifies the scan of an earlier result.
        """
        return max(volume.read_decoding_revision() for volume in self.images)

    @property
    def dicom_series(self) -> list[DicomSeries]:
        """The images that are DICOM series."""
        return [volume for volume in self.images if isinstance(volume, DicomSeries)]

    def compute_digest(self) -> str:
        """Return a digest of the file contents, the channel selection and the label mapping."""
        sources = (*self.images, self.label.source) if self.label else self.images
        with translate_read_errors("a file"):
            digests_by_source = [[compute_file_sha256(path) for path in source.files] for source in sources]
        for file_digests, source in zip(digests_by_source, sources, strict=True):
            if isinstance(source, DicomSeries) and source.frame_indices:
                file_digests.append(compute_cache_key(source.frame_indices))
        label_parts = self.label.list_digest_parts() if self.label else [None]
        return compute_cache_key(digests_by_source, self.channel_indices, *label_parts)


@contextmanager
def collect_case_errors(case_name: str, problems: list[str]) -> Iterator[None]:
    """Suppress an InputError, and append its message to `problems`, prefixed with `case_name`."""
    try:
        yield
    except InputError as error:
        problems.append(escape_file_name(f"case {case_name}: {error}"))
