"""What readers have done with a case: a revision in the corrections store, or an edit of the result file itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path

import numpy as np

from shared.datasets.case import CaseLabels
from shared.datasets.listing import list_volumes
from shared.datasets.reading import read_labels
from shared.errors import InputError
from shared.io.labels.label_map_file import LabelMapFile
from shared.io.labels.segments import normalize_name
from shared.postprocessing.masks import count_voxels_by_class
from target_site.corrections.schema import Revision
from target_site.corrections.store import CorrectionStore
from target_site.report.schema import CaseEntry, CaseReview, ReviewStatus
from target_site.report.stored_grid import StoredGrid
from target_site.report.views import PlaneView, add_corrected_overlay

_MAX_CACHED_OVERLAY_COUNT = 128


@dataclass(frozen=True)
class StoredReview:
    """The revision that describes a case in the report."""

    store: CorrectionStore
    revision: Revision
    status: ReviewStatus

    @classmethod
    def from_store(cls, store: CorrectionStore, scan_digest: str, model_number: int) -> "StoredReview | None":
        """Select the scan's reference label, or else its latest revision if that applies to the model's result."""
        if revision := store.get_accepted_revision(scan_digest):
            is_result = not revision.is_modified and _is_about_model(revision, model_number)
            return cls(store, revision, "accepted" if is_result else "corrected")
        *earlier_revisions, revision = store.list_revisions(scan_digest)
        if revision.status != "rejected":
            return cls(store, revision, "pending" if revision.status == "pending" else "draft")
        is_rejected_import = bool(earlier_revisions) and earlier_revisions[-1].status == "pending"
        if is_rejected_import or not _is_about_model(revision, model_number):
            return None
        return cls(store, revision, "rejected")

    def describe_review(self) -> CaseReview:
        """Return the review. It has volumes only for the structures that a correction annotates on every slice."""
        revision = self.revision
        coverage = revision.coverage
        has_volumes = self.status == "corrected" and coverage.slice_indices is None and not revision.ignored_mask_digest
        names = (coverage.structures or revision.volumes_ml) if has_volumes else ()
        return CaseReview(
            status=self.status,
            reader=revision.reader,
            created_at=revision.created_at,
            volumes_ml={name: volume_ml for name, volume_ml in revision.volumes_ml.items() if name in names},
            is_partial=not revision.is_complete,
        )

    def add_overlays(self, case: CaseEntry, grid: StoredGrid | None) -> CaseEntry:
        """Return `case` with the outlines of its correction, if it has one and `grid` is known."""
        revision = self.revision
        if self.status != "corrected" or grid is None or not case.planes:
            return case
        names = tuple(case.quality.structures)
        key = (self.store.root.parent, revision.scan_digest, revision.number, revision.created_at)
        return case.model_copy(update={"planes": _render_revision(key, names, grid, case.planes)})


def describe_edited_file(
    case: CaseEntry, path: Path, label_values: Mapping[str, int], grid: StoredGrid | None
) -> CaseEntry:
    """Return `case` with the volumes and outlines of its file at `path`, which another program has changed.

    They are omitted if the file cannot be read on `grid`, the grid of the case's scan.
    """
    names = tuple(case.quality.structures)
    review = CaseReview(status="edited", reader="", created_at=datetime.fromtimestamp(path.stat().st_mtime, UTC))
    label_map = _read_class_indices(path, names, label_values, grid) if grid else None
    if grid is None or label_map is None:
        return case.model_copy(update={"review": review})
    geometry = grid.to_geometry()
    if geometry.has_physical_spacing:
        volumes_ml = count_voxels_by_class(label_map, len(names)) * abs(np.linalg.det(geometry.affine)) / 1000
        review = review.model_copy(update={"volumes_ml": dict(zip(names, volumes_ml.round(3).tolist(), strict=True))})
    planes = tuple(add_corrected_overlay(plane, label_map, geometry) for plane in case.planes)
    return case.model_copy(update={"review": review, "planes": planes})


def _is_about_model(revision: Revision, model_number: int) -> bool:
    return revision.prediction is not None and revision.prediction.model_number == model_number


@lru_cache(_MAX_CACHED_OVERLAY_COUNT)  # The service rewrites its report often, and a revision never changes.
def _render_revision(
    key: tuple[Path, str, int, datetime], names: tuple[str, ...], grid: StoredGrid, planes: tuple[PlaneView, ...]
) -> tuple[PlaneView, ...]:
    """`key` is the site's directory, the scan's digest, and the revision's number and creation time."""
    site_root, scan_digest, revision_number, _ = key
    store = CorrectionStore(site_root)
    revision = store.list_revisions(scan_digest)[revision_number - 1]
    mask = store.load_mask(revision)
    if mask is None or mask.shape != grid.shape:
        return planes
    lookup_table = np.zeros(max(revision.label_values.values()) + 1, np.uint8)
    for class_index, name in enumerate(names, start=1):
        if name in (revision.coverage.structures or revision.label_values):
            lookup_table[revision.label_values[name]] = class_index
    label_map = lookup_table[mask] * revision.coverage.build_slice_mask(mask.shape)
    return tuple(add_corrected_overlay(plane, label_map, grid.to_geometry()) for plane in planes)


def _read_class_indices(
    path: Path, names: Sequence[str], label_values: Mapping[str, int], grid: StoredGrid
) -> np.ndarray | None:
    """Match segments to `names` by name, and the values of a label map by `label_values`. None if that fails."""
    try:
        listing = list_volumes(path)
        sources = [*listing.labels, *map(LabelMapFile.from_volume, listing.files)]
        if not sources:
            return None
        numbers = {normalize_name(segment.name): segment.number for segment in sources[0].segments}
        numbers = numbers or {normalize_name(name): value for name, value in label_values.items()}
        keys = map(normalize_name, names)
        values = tuple((numbers[key], index) for index, key in enumerate(keys, start=1) if key in numbers)
        labels = read_labels(CaseLabels(sources[0], values), reference_geometry=grid.to_geometry())
    except (InputError, OSError):
        return None
    return labels.voxels.astype(np.uint8)
