"""Convert MM-WHS, BTCV, CHAOS and BraTS downloads to nnU-Net's layout, with the papers' labels and an 80/20 split."""

import json
import random
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import SimpleITK
from PIL import Image

from shared.datasets.case import Case
from shared.datasets.discovery import find_dataset
from shared.datasets.reading import read_labels, read_scan
from shared.errors import raise_input_errors
from shared.io.formats import nifti
from shared.io.scan import LPS_TO_RAS, Geometry
from shared.io.volume_file import VolumeFile

_MMWHS_LABELS = {"aorta": (820,), "left_atrium": (420, 421), "left_ventricle": (500,), "myocardium": (205,)}
_BTCV_LABELS = {"liver": (6,), "right_kidney": (2,), "left_kidney": (3,), "spleen": (1,)}
_CHAOS_LABELS = {"liver": (63,), "right_kidney": (126,), "left_kidney": (189,), "spleen": (252,)}
_BRATS_LABELS = {"tumor": (1, 2, 4)}
_CROP_MARGIN_MM = 10
SPLIT_DIRECTORY_NAMES = ("imagesTr", "labelsTr", "imagesTs", "labelsTs")


class LabeledVolume(NamedTuple):
    """One case of a download, with its original label values."""

    name: str
    image: np.ndarray
    label_values: np.ndarray
    geometry: Geometry


def _read_dataset(directory_name: str, root: Path, *, channel: str | None = None) -> Iterator[LabeledVolume]:
    """Read the first directory named `directory_name` under `root`, as `source train` would."""
    directories = [path for path in sorted(root.rglob(directory_name)) if path.is_dir()]
    if not directories:
        raise SystemExit(f"{root} has no directory named {directory_name}. Pass the extracted download.")
    dataset = find_dataset(directories[0], channels=[channel] if channel else ())
    raise_input_errors(dataset.problems)
    return map(_read_case, dataset.cases)


def _read_case(case: Case) -> LabeledVolume:
    if case.label is None:
        raise SystemExit(f"Case {case.name} has no label file. Pass the download's labeled training set.")
    scan = read_scan(case)
    labels = read_labels(case.label, reference_geometry=scan.geometry)
    return LabeledVolume(case.name, scan.voxels[0], labels.voxels, scan.geometry)


def _read_chaos(root: Path) -> Iterator[LabeledVolume]:
    """Read the T2-SPIR series. Each DICOM file has a PNG label file with the same stem."""
    for label_directory in sorted(root.rglob("T2SPIR/Ground")):
        dicom_paths = SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(label_directory.with_name("DICOM_anon")))
        image = SimpleITK.ReadImage(dicom_paths)
        affine = np.eye(4)
        affine[:3, :3] = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
        affine[:3, 3] = image.GetOrigin()
        label_paths = [label_directory / f"{Path(path).stem}.png" for path in dicom_paths]
        label_values = np.array([Image.open(path).convert("L") for path in label_paths])
        yield LabeledVolume(
            name=f"chaos{label_directory.parents[1].name}",
            image=SimpleITK.GetArrayFromImage(image).T,
            label_values=label_values.T,
            geometry=Geometry(image.GetSize(), LPS_TO_RAS @ affine),
        )


@dataclass(frozen=True)
class PublicDataset:
    """How to read one modality of a public download."""

    option_name: str
    """The command-line option that gives the download's directory."""
    read_cases: Callable[[Path], Iterator[LabeledVolume]]
    labels: Mapping[str, tuple[int, ...]]
    """The label values that are merged into each structure."""


PUBLIC_DATASETS = {
    "mmwhs/ct": PublicDataset("mmwhs", partial(_read_dataset, "ct_train"), _MMWHS_LABELS),
    "mmwhs/mr": PublicDataset("mmwhs", partial(_read_dataset, "mr_train"), _MMWHS_LABELS),
    "abdomen/ct": PublicDataset("btcv", partial(_read_dataset, "Training"), _BTCV_LABELS),
    "abdomen/mr": PublicDataset("chaos", _read_chaos, _CHAOS_LABELS),
    "brain/flair": PublicDataset("brats", partial(_read_dataset, "LGG", channel="flair"), _BRATS_LABELS),
    "brain/t2": PublicDataset("brats", partial(_read_dataset, "LGG", channel="t2"), _BRATS_LABELS),
}


def convert_dataset(dataset: PublicDataset, download_directory: Path, output_directory: Path, *, crop: bool) -> None:
    """Write `dataset` in nnU-Net's layout, unless `output_directory` is already complete.

    `crop` crops each scan to the bounding box of its labels, which a real target site cannot do.
    """
    if (output_directory / "dataset.json").exists():
        return
    for subdirectory in SPLIT_DIRECTORY_NAMES:
        (output_directory / subdirectory).mkdir(parents=True, exist_ok=True)
    file_names = []
    for name, image, label_values, geometry in dataset.read_cases(download_directory):
        label_map = np.zeros(label_values.shape, np.uint8)
        for class_index, values in enumerate(dataset.labels.values(), start=1):
            label_map[np.isin(label_values, values)] = class_index
        if crop:
            image, label_map, geometry = _crop_to_foreground(image, label_map, geometry)
        file_name = f"{name}.nii.gz"
        (output_directory / "imagesTr" / file_name).write_bytes(nifti.encode_volume(image, geometry))
        (output_directory / "labelsTr" / file_name).write_bytes(nifti.encode_volume(label_map, geometry))
        file_names.append(file_name)
    for file_name in random.Random(0).sample(file_names, len(file_names) // 5):
        for prefix in ("images", "labels"):
            (output_directory / f"{prefix}Tr" / file_name).replace(output_directory / f"{prefix}Ts" / file_name)
    value_by_name = {name: value for value, name in enumerate(("background", *dataset.labels))}
    (output_directory / "dataset.json").write_text(json.dumps({"labels": value_by_name}))


def copy_first_cases(dataset_directory: Path, output_directory: Path, case_count: int) -> None:
    """Copy the first `case_count` labeled cases of each split of a dataset in nnU-Net's layout."""
    for subdirectory in SPLIT_DIRECTORY_NAMES:
        (output_directory / subdirectory).mkdir(parents=True, exist_ok=True)
    for split in ("Tr", "Ts"):
        for label_path in sorted((dataset_directory / f"labels{split}").glob("[!.]*"))[:case_count]:
            shutil.copyfile(label_path, output_directory / f"labels{split}" / label_path.name)
            pattern = rf"{re.escape(VolumeFile.get_volume_name(label_path) or '')}(_\d{{4}})?\..+"
            for image_path in (dataset_directory / f"images{split}").iterdir():
                if re.fullmatch(pattern, image_path.name):
                    shutil.copyfile(image_path, output_directory / f"images{split}" / image_path.name)
    for metadata_path in dataset_directory.glob("dataset.json"):
        shutil.copyfile(metadata_path, output_directory / metadata_path.name)


def _crop_to_foreground(
    image: np.ndarray, label_map: np.ndarray, geometry: Geometry
) -> tuple[np.ndarray, np.ndarray, Geometry]:
    coordinates = np.argwhere(label_map)
    margin = np.ceil(_CROP_MARGIN_MM / geometry.spacing).astype(int)
    start = np.maximum(coordinates.min(axis=0) - margin, 0)
    stop = coordinates.max(axis=0) + margin + 1
    bounding_box = tuple(map(slice, start, stop))
    affine = geometry.affine.copy()
    affine[:3, 3] += affine[:3, :3] @ start
    return image[bounding_box], label_map[bounding_box], Geometry(image[bounding_box].shape, affine)
