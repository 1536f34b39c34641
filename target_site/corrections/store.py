"""The corrections store: an append-only history of revisions for each reviewed scan, under SITE/corrections."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from pydantic import ValidationError

from shared.config.structure import Structure
from shared.datasets.case import Case
from shared.datasets.scan_identity import ScanIdentity
from shared.errors import InputError, SiteError
from shared.io.scan import LabelMap, format_shape
from shared.storage.atomic import write_atomically
from shared.storage.schemas import StrictSchema, format_validation_error, read_json
from target_site.corrections.masks import compute_mask_digest, load_mask, save_mask
from target_site.corrections.scan_copies import copy_scan, load_scan_copy, read_scan_record
from target_site.corrections.schema import (
    Coverage,
    PredictionRecord,
    Revision,
    RevisionOrigin,
    RevisionStatus,
    SelectionMethod,
)
from target_site.jobs.files import remove_directory
from target_site.quality.schema import CaseQuality

_DECISION_MARKER_FILENAME = ".decided"
_SCAN_DIGEST_PATTERN = re.compile("[0-9a-f]{16,64}")


class RevisionConflictError(SiteError):
    """Another writer has added a revision since the caller read the scan's history."""

    def __init__(self, expected_revision: int, current_revision: int) -> None:
        super().__init__(
            f"The case is at revision {current_revision}, expected {expected_revision}: it was changed elsewhere. "
            "Load it again."
        )
        self.current_revision = current_revision


@dataclass(frozen=True, eq=False)
class Prediction:
    """A model's output for a scan, on the scan's native grid and with the source's label values."""

    label_map: LabelMap
    model_number: int
    quality: CaseQuality | None = None


@dataclass(frozen=True, eq=False)
class Annotation:
    """A reader's mask, on the scan's native grid and with the source's label values.

    Attributes:
        label_map: The mask. Its voxels outside `coverage` are stored, but are neither learned nor scored.
        coverage: The slices and structures that the reader annotated.
        ignored_mask: Boolean (i, j, k), true at further voxels without annotation.
    """

    label_map: LabelMap
    coverage: Coverage = Coverage()  # noqa: RUF009 (It is frozen.)
    ignored_mask: np.ndarray | None = None


class _SelectionRecord(StrictSchema):
    """The schema of selections.json: how `suggest` chose each scan, by scan digest."""

    methods: dict[str, SelectionMethod]


class CorrectionStore:
    """The revisions of each scan, keyed by `Case.compute_digest`. Several threads and processes may share one."""

    def __init__(self, site_root: Path) -> None:
        self.root = site_root / "corrections"

    def add_revision(
        self,
        scan_digest: str,
        *,
        expected_revision: int,
        status: RevisionStatus,
        reader: str,
        origin: RevisionOrigin,
        structures: Sequence[Structure],
        case: Case | None = None,
        annotation: Annotation | None = None,
        prediction: Prediction | None = None,
    ) -> Revision:
        """Append a revision to a scan's history, and return it.

        Args:
            scan_digest: `Case.compute_digest` of the unlabeled scan.
            expected_revision: The number of the latest revision that the caller has seen, or 0 if it has seen none.
            status: The reader's decision.
            reader: The reader's name. It may be empty only if `status` is "pending".
            origin: Where the revision was made.
            structures: `Plan.structures` of the model, which define the voxel values.
            case: The scan, which is copied into the site. Required for the first revision, and otherwise ignored.
            annotation: The mask. None keeps the previous revision's if that was modified, and otherwise takes
                the prediction.
            prediction: The model output that is corrected. None keeps that of the previous revision.

        Raises:
            RevisionConflictError: `expected_revision` is not the latest. Nothing was stored.
            InputError: An argument is invalid. Nothing was stored.
        """
        directory = self._get_directory(scan_digest)
        with self._acquire_lock():
            previous = self.get_latest_revision(scan_digest)
            current_revision = previous.number if previous else 0
            if expected_revision != current_revision:
                raise RevisionConflictError(expected_revision, current_revision)
            try:
                if previous is None:
                    if case is None:
                        raise InputError("case is None, but the first revision of a scan requires it.")
                    remove_directory(directory)  # What an interrupted first revision left.
                    directory.mkdir(mode=0o700)
                    copy_scan(case, scan_digest, directory / "scan")
                mask_fields = self._save_masks(scan_digest, previous, structures, annotation, prediction)
                if mask_fields["mask_digest"] is None and status != "rejected":
                    raise InputError(f"A revision with status {status!r} requires an annotation or a prediction.")
                revision = Revision(
                    scan_digest=scan_digest,
                    number=current_revision + 1,
                    case_name=previous.case_name if previous else read_scan_record(directory / "scan").name,
                    created_at=datetime.now(UTC),
                    status=status,
                    reader=reader.strip(),
                    origin=origin,
                    selection_method=self.read_selection_methods().get(scan_digest, "reader"),
                    **mask_fields,
                )
                write_atomically(directory / f"{revision.number:06d}.json", revision.to_bytes(), private=True)
            except BaseException as error:
                if previous is None:
                    remove_directory(directory)
                if isinstance(error, ValidationError):
                    raise InputError(f"The revision is not valid: {format_validation_error(error)}.") from error
                raise
            if status in ("accepted", "rejected"):
                self._record_decision_time()
        return revision

    def read_decision_time(self) -> float:
        """Return when a scan was last accepted, rejected or deleted, in seconds since the epoch. 0 if none was."""
        path = self.root / _DECISION_MARKER_FILENAME
        return path.stat().st_mtime if path.exists() else 0.0

    def list_scan_digests(self) -> list[str]:
        """Return the scans that have a revision."""
        return sorted(path.parent.name for path in self.root.glob("*/000001.json"))

    def list_revisions(self, scan_digest: str) -> list[Revision]:
        """Return a scan's history, oldest first."""
        return [read_json(path, Revision, SiteError) for path in self._list_revision_paths(scan_digest)]

    def get_latest_revision(self, scan_digest: str) -> Revision | None:
        """Return a scan's current state, or None if it has not been reviewed."""
        paths = self._list_revision_paths(scan_digest)
        return read_json(paths[-1], Revision, SiteError) if paths else None

    def list_latest_revisions(self) -> dict[str, Revision]:
        """Return the current state of every reviewed scan, by scan digest."""
        revisions = map(self.get_latest_revision, self.list_scan_digests())
        return {revision.scan_digest: revision for revision in revisions if revision}

    def get_accepted_revision(self, scan_digest: str) -> Revision | None:
        """Return the scan's reference label: its latest accepted revision, unless a reader has since rejected it.

        A later draft or pending import does not withdraw it, and neither does the rejection of that import.
        """
        accepted_revision = None
        previous_status = None
        for revision in self.list_revisions(scan_digest):
            if revision.status == "accepted":
                accepted_revision = revision
            elif revision.status == "rejected" and previous_status != "pending":
                accepted_revision = None
            previous_status = revision.status
        return accepted_revision

    def list_accepted_revisions(self) -> list[Revision]:
        """Return the reference label of each scan that has one, oldest first."""
        revisions = filter(None, map(self.get_accepted_revision, self.list_scan_digests()))
        return sorted(revisions, key=lambda revision: revision.created_at)

    def has_annotation(self, scan_digest: str, annotation: Annotation, origin: RevisionOrigin) -> bool:
        """Return whether any revision from `origin` has the same mask and coverage."""
        mask_digest = compute_mask_digest(annotation.label_map.voxels)
        ignored_digest = None if annotation.ignored_mask is None else compute_mask_digest(annotation.ignored_mask)
        return (origin, annotation.coverage, mask_digest, ignored_digest) in (
            (revision.origin, revision.coverage, revision.mask_digest, revision.ignored_mask_digest)
            for revision in self.list_revisions(scan_digest)
        )

    def load_case(self, scan_digest: str) -> Case:
        """Return the site's copy of a reviewed scan, for `read_scan`."""
        return load_scan_copy(self._get_directory(scan_digest) / "scan")

    def read_identity(self, scan_digest: str) -> ScanIdentity | None:
        """Return the patient, study and series of a reviewed scan, or None if it is not DICOM."""
        return read_scan_record(self._get_directory(scan_digest) / "scan").identity

    def load_mask(self, revision: Revision) -> np.ndarray | None:
        """Return the (i, j, k) label values of a revision, or None if it has no mask."""
        return self._load_optional_mask(revision.scan_digest, revision.mask_digest)

    def load_prediction(self, revision: Revision) -> np.ndarray | None:
        """Return the (i, j, k) label values of the prediction that a revision corrects, or None if it has none."""
        mask_digest = revision.prediction.mask_digest if revision.prediction else None
        return self._load_optional_mask(revision.scan_digest, mask_digest)

    def load_ignored_mask(self, revision: Revision) -> np.ndarray | None:
        """Return the voxels that are on annotated slices but have no annotation, or None if there are none."""
        mask = self._load_optional_mask(revision.scan_digest, revision.ignored_mask_digest)
        return None if mask is None else mask.astype(bool)

    def record_selection(self, scan_digests: Iterable[str], method: SelectionMethod) -> None:
        """Record how scans were chosen for review. Later revisions of them carry `method`."""
        with self._acquire_lock():
            self._write_selection_methods(self.read_selection_methods() | dict.fromkeys(scan_digests, method))

    def read_selection_methods(self) -> dict[str, SelectionMethod]:
        """Return how `suggest` chose each scan, by scan digest, in the order of their selection."""
        path = self.root / "selections.json"
        return read_json(path, _SelectionRecord, SiteError).methods if path.exists() else {}

    def delete_scan(self, scan_digest: str) -> None:
        """Delete a scan's copy, masks and history. After an interruption, the same call resumes."""
        directory = self._get_directory(scan_digest)
        with self._acquire_lock():
            methods = self.read_selection_methods()
            if methods.pop(scan_digest, None):
                self._write_selection_methods(methods)
            deleted_directory = self.root / ".deleted"
            remove_directory(deleted_directory)
            if directory.exists():  # Renamed first, so that no reader sees a partial history.
                remove_directory(directory.rename(deleted_directory))
                self._record_decision_time()

    def _record_decision_time(self) -> None:
        (self.root / _DECISION_MARKER_FILENAME).touch()

    def _save_masks(
        self,
        scan_digest: str,
        previous: Revision | None,
        structures: Sequence[Structure],
        annotation: Annotation | None,
        prediction: Prediction | None,
    ) -> dict[str, Any]:
        """Validate and store the new masks, and return the fields of `Revision` that describe the masks."""
        label_values = {structure.name: structure.value for structure in structures}
        if previous and previous.label_values != label_values and annotation is None and prediction is None:
            label_values = previous.label_values
        if previous and previous.label_values != label_values:
            previous = None  # Its masks have other voxel values.
        if annotation is None and prediction and not (previous and previous.is_modified):
            annotation = Annotation(prediction.label_map)
        directory = self._get_directory(scan_digest) / "masks"
        mask = predicted_mask = ignored_mask = None
        if annotation:
            mask, ignored_mask = annotation.label_map.voxels, annotation.ignored_mask
        elif previous:
            mask, ignored_mask = self.load_mask(previous), self.load_ignored_mask(previous)
        if prediction:
            predicted_mask = prediction.label_map.voxels
        elif previous:
            predicted_mask = self.load_prediction(previous)
        fields: dict[str, Any] = {"mask_digest": None, "coverage": Coverage(), "volumes_ml": {}, "prediction": None}
        if previous:
            fields = {name: getattr(previous, name) for name in (*fields, "ignored_mask_digest")}
        if mask is not None and predicted_mask is not None and mask.shape != predicted_mask.shape:
            raise InputError(
                f"The mask's shape is {format_shape(mask.shape)}, expected {format_shape(predicted_mask.shape)}."
            )
        if annotation:
            _check_annotation(annotation, label_values)
            fields |= {
                "mask_digest": save_mask(directory, annotation.label_map.voxels),
                "ignored_mask_digest": None if ignored_mask is None else save_mask(directory, ignored_mask),
                "coverage": annotation.coverage,
                "volumes_ml": _measure_volumes(annotation.label_map, label_values),
            }
        if prediction:
            fields["prediction"] = PredictionRecord(
                model_number=prediction.model_number,
                mask_digest=save_mask(directory, prediction.label_map.voxels),
                quality=prediction.quality,
            )
        dice = {}
        if mask is not None and predicted_mask is not None:
            dice = _compute_dice(predicted_mask, mask, fields["coverage"], ignored_mask, label_values)
        return fields | {"label_values": label_values, "dice": dice}

    def _load_optional_mask(self, scan_digest: str, mask_digest: str | None) -> np.ndarray | None:
        return load_mask(self._get_directory(scan_digest) / "masks", mask_digest) if mask_digest else None

    def _write_selection_methods(self, methods: dict[str, SelectionMethod]) -> None:
        write_atomically(self.root / "selections.json", _SelectionRecord(methods=methods).to_bytes(), private=True)

    def _list_revision_paths(self, scan_digest: str) -> list[Path]:
        return sorted(self._get_directory(scan_digest).glob("[0-9]*.json"))

    def _get_directory(self, scan_digest: str) -> Path:
        if not _SCAN_DIGEST_PATTERN.fullmatch(scan_digest):
            raise InputError(f"scan_digest is {scan_digest!r}, expected lowercase hexadecimal digits.")
        return self.root / scan_digest

    @contextmanager
    def _acquire_lock(self) -> Iterator[None]:
        self.root.mkdir(mode=0o700, exist_ok=True)
        with FileLock(self.root / ".lock"):
            yield


def _check_annotation(annotation: Annotation, label_values: dict[str, int]) -> None:
    voxels = annotation.label_map.voxels
    shape = tuple(annotation.label_map.geometry.shape)
    coverage = annotation.coverage
    if voxels.shape != shape or voxels.dtype.kind not in "ui" or voxels.min() < 0:
        raise InputError(
            f"The mask is {format_shape(voxels.shape)} of {voxels.dtype}, "
            f"expected {format_shape(shape)} of non-negative integers."
        )
    if unknown_values := set(annotation.label_map.list_values()) - set(label_values.values()):
        raise InputError(f"The mask has the values {sorted(unknown_values)}, expected only 0 and {label_values}.")
    if unknown_names := set(coverage.structures or ()) - label_values.keys():
        raise InputError(f"There is no structure {min(unknown_names)!r}. Choose from: {', '.join(label_values)}.")
    if (max_index := max(coverage.slice_indices or (0,))) >= (slice_count := shape[coverage.slice_axis]):
        raise InputError(f"slice_indices contains {max_index}, expected indices below {slice_count}.")


def _measure_volumes(label_map: LabelMap, label_values: dict[str, int]) -> dict[str, float]:
    if not label_map.geometry.has_physical_spacing:
        return {}
    voxel_ml = abs(np.linalg.det(label_map.geometry.affine)) / 1000
    return {
        name: round(float(np.count_nonzero(label_map.voxels == value) * voxel_ml), 3)
        for name, value in label_values.items()
    }


def _compute_dice(
    predicted_mask: np.ndarray,
    mask: np.ndarray,
    coverage: Coverage,
    ignored_mask: np.ndarray | None,
    label_values: dict[str, int],
) -> dict[str, float]:
    is_compared = np.logical_or(predicted_mask, mask)
    if coverage.slice_indices is not None:
        is_compared &= coverage.build_slice_mask(mask.shape)
    if ignored_mask is not None:
        is_compared &= ~ignored_mask
    predicted_values, reference_values = predicted_mask.T[is_compared.T], mask.T[is_compared.T]
    dice = {}
    for name in coverage.structures or label_values:
        is_predicted, is_reference = predicted_values == label_values[name], reference_values == label_values[name]
        if voxel_count := np.count_nonzero(is_predicted) + np.count_nonzero(is_reference):
            dice[name] = float(200 * np.count_nonzero(is_predicted & is_reference) / voxel_count)
    return dice
