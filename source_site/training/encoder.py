"""The pretrained encoder of `--encoder`. Only the source reads its checkpoint: a bundle has the trained weights."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError

from shared.config.network import MIN_FEATURE_SIDE
from shared.config.plan import Plan
from shared.errors import InputError
from shared.networks.dinov2 import Dinov2Encoder
from shared.networks.dinov2_spec import NETWORK_CONFIG, TOKEN_STRIDE
from shared.networks.segmenter import Segmenter
from shared.storage.digests import compute_file_sha256

_REPOSITORY = "facebook/dinov2-small"
_REVISION = "ed25f3a31f01632728cabb09d1542f84ab7b0056"
_CHECKPOINT_FILENAME = "model.safetensors"


@dataclass(frozen=True)
class EncoderCheckpoint:
    """A file of DINOv2-small weights, in the format of Hugging Face's `Dinov2Model`."""

    path: Path
    sha256: str

    @classmethod
    def from_option(cls, encoder: str) -> "EncoderCheckpoint":
        """Download the checkpoint if `encoder` is the network's name, and otherwise find it in that directory."""
        path = _download_checkpoint() if encoder == NETWORK_CONFIG.kind else Path(encoder) / _CHECKPOINT_FILENAME
        if not path.is_file():
            raise InputError(
                f"encoder is {encoder!r}, expected {NETWORK_CONFIG.kind} or a directory that contains the "
                f"{_CHECKPOINT_FILENAME} of {_REPOSITORY}."
            )
        return cls(path, compute_file_sha256(path))

    def initialize_network(self, network: Segmenter) -> None:
        """Load the weights into the encoder of `network`. Raises InputError if they are not DINOv2-small's."""
        (encoder,) = (module for module in network.modules() if isinstance(module, Dinov2Encoder))
        try:
            encoder.load_checkpoint(safetensors.torch.load_file(self.path))
        except (SafetensorError, KeyError, RuntimeError) as error:
            raise InputError(f"{self.path} does not contain the weights of {_REPOSITORY}.") from error


def create_encoder_plan(plan: Plan) -> Plan:
    """Return the 2D `plan` with the encoder's network, and a patch that is a whole number of tokens."""
    patch_size = tuple(TOKEN_STRIDE * max(MIN_FEATURE_SIDE, math.ceil(side / TOKEN_STRIDE)) for side in plan.patch_size)
    return replace(plan, patch_size=patch_size, network=NETWORK_CONFIG)


def _download_checkpoint() -> Path:
    from huggingface_hub import hf_hub_download  # Slow to import.

    try:
        return Path(hf_hub_download(_REPOSITORY, _CHECKPOINT_FILENAME, revision=_REVISION))
    except OSError as error:
        raise InputError(
            f"{_REPOSITORY} could not be downloaded from Hugging Face ({error}). Download its {_CHECKPOINT_FILENAME} "
            "on another machine, and pass the directory that contains it to --encoder."
        ) from error
