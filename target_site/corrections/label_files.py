"""Reading a label file as a correction: in the model's label values, and with the part of the scan that it covers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from shared.config.options import LabelSelection
from shared.config.structure import MAX_LABEL_VALUE, Structure
from shared.datasets.case import CaseLabels
from shared.datasets.dataset_json import DatasetMetadata
from shared.datasets.label_mapping import LabelTable
from shared.datasets.reading import read_labels
from shared.errors import InputError
from shared.io.labels.segments import normalize_name
from shared.io.labels.source import LabelSource
from shared.io.scan import Geometry, LabelMap
from target_site.corrections.schema import Coverage
from target_site.corrections.store import Annotation

_IGNORED_VALUE = MAX_LABEL_VALUE + 1


@dataclass(frozen=True)
class AnnotationReader:
    """Matches the segments of label files to a model's structures, by name, or else by value.

    Attributes:
        structures: `Plan.structures` of the model.
        metadata: The files' own dataset.json. If it names no label, their values are the model's.
        selection: The values or segment names to read as each structure. Any other structure is not covered.
        has_sparse_slices: Whether the slices without any label are not annotated, instead of being background.
    """

    structures: Sequence[Structure]
    metadata: DatasetMetadata = field(default_factory=DatasetMetadata)
    selection: LabelSelection | None = None
    has_sparse_slices: bool = False

    def __post_init__(self) -> None:
        for name in self.selection or ():
            if self._find_structure(name) is None:
                raise InputError(f"--label names {name!r}, expected one of the model's structures: {self._names}.")

    def read_annotation(self, source: LabelSource, geometry: Geometry) -> tuple[Annotation, list[str]]:
        """Return the labels on `geometry`, and the names of the segments that the model lacks and that were omitted.

        The annotation covers the structures that `source` names. If it names none, it covers those that it contains,
        or all if it is empty.

        Raises:
            InputError: `source` cannot be read, does not lie on `geometry`, or has none of the model's structures.
        """
        table = LabelTable.build(self._resolve_metadata(), [source], self.selection)
        labels = table.map_source(source)
        map_value = labels.build_value_mapper()
        numbers = [segment.number for segment in source.segments]
        if source.has_scan_geometry:  # A label map can contain values that it does not name.
            numbers += read_labels(CaseLabels(source)).list_values()
        table_values = {number: map_value(number) for number in numbers if map_value(number)}
        values, covered_names, omitted_names = {}, set(), []
        for number, table_value in table_values.items():
            if table_value == labels.ignored_value:
                values[number] = _IGNORED_VALUE
            elif structure := self._find_structure(table.get_name(table_value)):
                values[number] = structure.value
                covered_names.add(structure.name)
            elif table_value in table.names:
                omitted_names.append(table.get_name(table_value))
            else:
                raise InputError(
                    f"{source.display_name} has the value {number}, expected only the model's values: "
                    f"{self._names}. Assign the values with --label NAME=VALUE."
                )
        if self.selection:
            covered_names = {structure.name for name in self.selection if (structure := self._find_structure(name))}
        elif omitted_names and not covered_names:
            raise InputError(
                f"{source.display_name} labels {', '.join(omitted_names)}, expected at least one of the model's "
                f"structures: {self._names}. Assign them with --label NAME=SEGMENT."
            )
        labels = CaseLabels(source, tuple(values.items()), ignored_value=_IGNORED_VALUE)
        label_map = read_labels(labels, reference_geometry=geometry)
        coverage = self._build_coverage(label_map.voxels, covered_names, source)
        return Annotation(LabelMap(label_map.voxels, geometry), coverage, label_map.ignored_mask), omitted_names

    @property
    def _names(self) -> str:
        return ", ".join(f"{structure.name} ({structure.value})" for structure in self.structures)

    def _find_structure(self, name: str) -> Structure | None:
        key = normalize_name(name)
        return next((structure for structure in self.structures if normalize_name(structure.name) == key), None)

    def _resolve_metadata(self) -> DatasetMetadata:
        if self.metadata.labels:
            return self.metadata
        return replace(
            self.metadata,
            labels={structure.value: structure.name for structure in self.structures},
            regions={structure.name: (structure.value,) for structure in self.structures},
        )

    def _build_coverage(self, voxels: np.ndarray, covered_names: set[str], source: LabelSource) -> Coverage:
        names = tuple(structure.name for structure in self.structures if structure.name in covered_names)
        structures = names if 0 < len(names) < len(self.structures) else None
        if not self.has_sparse_slices:
            return Coverage(structures=structures)
        if not voxels.any():
            raise InputError(f"{source.display_name} is empty, so --sparse-slices finds no annotated slice in it.")
        # The reader drew along the axis that has the fewest labeled slices.
        indices_by_axis = {
            axis: np.flatnonzero(voxels.any(axis=other_axes)).tolist()
            for axis, other_axes in ((2, (0, 1)), (1, (0, 2)), (0, (1, 2)))
        }
        slice_axis = min(indices_by_axis, key=lambda axis: len(indices_by_axis[axis]))
        return Coverage(structures=structures, slice_axis=slice_axis, slice_indices=tuple(indices_by_axis[slice_axis]))
