"""NIfTI files. A written header takes only its spatial fields from the input."""

import gzip
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from isal import igzip, isal_zlib
from nibabel.filebasedimages import ImageFileError
from nibabel.openers import ImageOpener
from nibabel.spatialimages import HeaderDataError

from shared.errors import InputError
from shared.io.formats.base import VolumeReader
from shared.io.scan import Geometry
from shared.io.validation import check_volume_size, create_validated_geometry

_MILLIMETERS_BY_UNIT_CODE = {1: 1000.0, 3: 0.001}  # Meters and micrometers.
_SPATIAL_UNIT_MASK = 0b111
_SCANNER_XFORM_CODE = 1
_CHUNK_VOXELS = 1 << 22
_FORM_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z"),
)


class NiftiReader(VolumeReader):
    """Reads NIfTI-1 and NIfTI-2 files that have a qform or an sform."""

    suffixes = (".nii.gz", ".nii", ".hdr")
    header_suffixes = (".hdr",)

    def read_volume(self, path: Path, *, as_labels: bool) -> tuple[np.ndarray, Geometry]:
        """Return the scaled voxels, with every axis after the third as channels."""
        path.open("rb").close()  # nibabel reports a file that it cannot open as one of an unknown type.
        try:
            image = nibabel.load(path)
        except (ImageFileError, HeaderDataError) as error:
            raise OSError(f"it has no valid NIfTI header: {error}") from error
        if not isinstance(image, nibabel.Nifti1Pair):
            raise InputError("it is Analyze, not NIfTI, so left and right are unknown. Convert it again from DICOM.")
        shape = (*image.shape, 1, 1)[:3]
        channel_count = math.prod(image.shape[3:])
        check_volume_size(shape, channel_count)
        if image.get_data_dtype().kind not in "uif":
            raise InputError(
                f"its voxels are {image.header.get_value_label('datatype')}; expected real numbers. "
                "Export it as a grayscale volume."
            )
        geometry = create_validated_geometry(shape, _parse_affine(image.header))
        voxels = _read_voxels(image.dataobj).reshape((*shape, channel_count), order="F")
        return np.moveaxis(voxels, -1, 0), replace(geometry, nifti_fields=_get_spatial_fields(image.header))

    def read_description(self, path: Path) -> str:
        """Return the field `descrip`. It is empty for an invalid file, whose error `read_volume` reports."""
        try:
            image = nibabel.load(path)
        except (ImageFileError, HeaderDataError):
            return ""
        return image.header["descrip"].item().decode("latin-1") if isinstance(image, nibabel.Nifti1Pair) else ""


def encode_volume(voxels: np.ndarray, geometry: Geometry, description: str = "") -> bytes:
    """Return the contents of a .nii.gz.

    A grid that was read from NIfTI keeps its qform and sform, because ITK and nibabel choose differently between them.
    """
    image = nibabel.Nifti1Image(voxels, None)
    if geometry.nifti_fields:
        for field, value in geometry.nifti_fields.items():
            image.header[field] = value
    else:
        image.set_qform(geometry.affine, _SCANNER_XFORM_CODE)
        image.set_sform(geometry.affine, _SCANNER_XFORM_CODE)
        image.header.set_xyzt_units("mm")
    image.header["descrip"] = description
    return gzip.compress(image.to_bytes(), compresslevel=1, mtime=0)


def _get_spatial_fields(header: nibabel.Nifti1Header) -> dict[str, np.ndarray]:
    fields = {field: header[field].copy() for field in _FORM_FIELDS}
    fields["pixdim"] = np.r_[header["pixdim"][:4], np.ones(4)]
    fields["xyzt_units"] = header["xyzt_units"] & _SPATIAL_UNIT_MASK
    return fields


def _read_voxels(proxy: Any) -> np.ndarray:
    """Read a nibabel ArrayProxy in chunks. nibabel itself makes two full-size copies, and skips gzip's checksum."""
    voxels = np.empty(math.prod(proxy.shape), np.float32)
    with _open_data_file(proxy.file_like) as stream:
        stream.seek(proxy.offset)
        for start in range(0, len(voxels), _CHUNK_VOXELS):
            chunk = voxels[start : start + _CHUNK_VOXELS]
            data = stream.read(len(chunk) * proxy.dtype.itemsize)
            read_count = len(data) // proxy.dtype.itemsize
            if read_count < len(chunk):
                raise EOFError(f"it has {start + read_count} voxels, and its header declares {len(voxels)}")
            chunk[:] = np.frombuffer(data, proxy.dtype)
            if (proxy.slope, proxy.inter) != (1, 0):
                chunk[:] = chunk * np.float64(proxy.slope) + proxy.inter
        stream.read(_CHUNK_VOXELS)  # gzip compares its checksum only on reaching the end.
    return voxels


@contextmanager
def _open_data_file(file_name: str) -> Iterator[Any]:
    """ISA-L decompresses gzip about three times as fast as zlib, which nibabel would use."""
    try:
        with igzip.open(file_name) if file_name.lower().endswith(".gz") else ImageOpener(file_name) as stream:
            yield stream
    except isal_zlib.error as error:  # type: ignore[misc]  # Its stub declares an instance, not a class.
        raise OSError(str(error)) from error


def _parse_affine(header: nibabel.Nifti1Header) -> np.ndarray:
    """Return the sform if it is set, and otherwise the qform, in mm."""
    forms = [form for form, code in (header.get_sform(coded=True), header.get_qform(coded=True)) if code]
    if not forms:
        raise InputError(
            "it has neither a qform nor an sform, so left and right are unknown. Convert it again from DICOM."
        )
    if _has_laterality_conflict(forms[0][:3, :3], forms[-1][:3, :3]):
        raise InputError("its qform and sform disagree on left and right. Convert it again from DICOM.")
    affine = np.array(forms[0])
    affine[:3] *= _MILLIMETERS_BY_UNIT_CODE.get(int(header["xyzt_units"]) & _SPATIAL_UNIT_MASK, 1.0)
    return affine


def _has_laterality_conflict(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two 3×3 matrices differ in handedness, or map the patient's right to opposite directions."""
    return bool(np.linalg.det(first) * np.linalg.det(second) < 0 or first[0] @ second[0] < 0)
