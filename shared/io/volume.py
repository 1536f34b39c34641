"""The type of a volume on disk, in any format."""

from shared.io.dicom.series import DicomSeries
from shared.io.volume_file import VolumeFile

Volume = VolumeFile | DicomSeries
