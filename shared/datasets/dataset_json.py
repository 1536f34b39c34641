"""The label and channel names in the dataset.json of nnU-Net or the Medical Segmentation Decathlon."""

from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel, Field

from shared.config.structure import MAX_LABEL_VALUE, StructureCode
from shared.errors import InputError
from shared.storage.schemas import read_json


class _DatasetJson(BaseModel):
    labels: dict[str, int | str | list[int]] = Field(default_factory=dict)
    channel_names: dict[int, str] = Field(default_factory=dict)
    modality: dict[int, str] = Field(default_factory=dict)
    structure_codes: dict[str, StructureCode] = Field(default_factory=dict)


@dataclass(frozen=True)
class DatasetMetadata:
    """What a dataset.json declares.

    Attributes:
        labels: The name of each label value. A value in several regions is named after the smallest.
        channels: The channel names, in order.
        regions: The values of each name: one for a label, and several for one of nnU-Net's regions.
        ignored_value: The value of nnU-Net's `ignore` label, which marks voxels without annotation.
        codes: The coded concept of each structure that has one, by name.
    """

    labels: dict[int, str] = field(default_factory=dict)
    channels: tuple[str, ...] = ()
    regions: dict[str, tuple[int, ...]] = field(default_factory=dict)
    ignored_value: int | None = None
    codes: dict[str, StructureCode] = field(default_factory=dict)


def read_dataset_json(root: Path) -> DatasetMetadata:
    """Return the contents of `root`/dataset.json, or no names if there is no such file."""
    path = root / "dataset.json"
    if not path.is_file():
        return DatasetMetadata()
    document = read_json(path, _DatasetJson, InputError)
    regions: dict[str, tuple[int, ...]] = {}
    for key, entry in document.labels.items():
        name, values = _parse_label(key, entry)
        if not values or not all(0 <= value <= MAX_LABEL_VALUE for value in values):
            raise InputError(
                f"{path}: the label {key!r} has the value {entry!r}, expected a whole number from 0 to "
                f"{MAX_LABEL_VALUE}."
            )
        for other_name, other_values in regions.items():
            if set(values) == set(other_values):
                raise InputError(
                    f"{path}: the labels {other_name!r} and {name!r} have the same value, "
                    f"{', '.join(map(str, values))}. Give each a unique value."
                )
        if name in regions:
            raise InputError(f"{path}: two labels have the same name, {name!r}. Give each a unique name.")
        regions[name] = values
    ignore_name = next((name for name in regions if name.strip().casefold() == "ignore"), None)
    ignored_value = regions.pop(ignore_name)[0] if ignore_name else None
    values = tuple(sorted({value for region in regions.values() for value in region}))
    channels = document.channel_names or document.modality
    return DatasetMetadata(
        labels={value: _derive_value_name(value, regions) for value in values},
        channels=tuple(channels[index] for index in sorted(channels)),
        regions=regions,
        ignored_value=ignored_value or None,
        codes=document.structure_codes,
    )


def _parse_label(key: str, entry: int | str | list[int]) -> tuple[str, tuple[int, ...]]:
    """Return the name and values of nnU-Net's "name": value, or of the Decathlon's "value": "name"."""
    if isinstance(entry, list):
        return key, tuple(entry)
    text = str(entry).strip()
    if text.isdecimal():
        return key, (int(text),)
    if key.strip().isdecimal():
        return text, (int(key),)
    return text, ()


def _derive_value_name(value: int, regions: dict[str, tuple[int, ...]]) -> str:
    """Return the name of the smallest region that contains `value`, or the joined names if they are not nested."""
    containing_regions = {name: set(values) for name, values in regions.items() if value in values}
    minimal_names = [
        name
        for name, values in containing_regions.items()
        if not any(other_values < values for other_values in containing_regions.values())
    ]
    return " and ".join(minimal_names)
