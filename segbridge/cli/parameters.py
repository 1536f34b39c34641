"""The arguments and flags that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from segbridge.cli.option_flags import create_flag
from shared.config.options import PredictionOptions, TrainingOptions

SiteDirectory = Annotated[
    Path, Argument(metavar="SITE", help="The site directory, which contains this hospital's keys and models.")
]
Images = Annotated[Path, Argument(metavar="IMAGES", help="A scan, a directory of scans, or a dataset with imagesTr/.")]
LabeledDataset = Annotated[
    Path, Argument(metavar="DATA", help="A labeled dataset, such as a directory with imagesTr/ and labelsTr/.")
]
ReferenceLabels = Annotated[Path, Argument(metavar="LABELS", help="The directory of reference segmentations.")]
PredictionDirectory = Annotated[Path, Argument(metavar="OUT", help="The directory for the segmentations and report.")]
ListenAddress = Annotated[
    str, Option("--listen", metavar="HOST:PORT", help="The address to listen on. Port 0 selects a free port.")
]
ApproverName = Annotated[str, Option("--approved-by", help="The person who approved this release.")]
JsonFlag = Annotated[bool, Option("--json", help="Print the result as JSON.")]

# Declared options, for commands that take only one or two of them.
Channels = Annotated[list[str] | None, create_flag(TrainingOptions, "channels")]
Labels = Annotated[list[str] | None, create_flag(TrainingOptions, "labels")]
ModelNumber = Annotated[int | None, create_flag(PredictionOptions, "model")]
Seed = Annotated[int, create_flag(TrainingOptions, "seed")]
Device = Annotated[str, create_flag(TrainingOptions, "device")]
