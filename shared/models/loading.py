"""Deserialization of a model's files."""

from collections.abc import Mapping

from safetensors import SafetensorError

from shared.errors import SiteError
from shared.models.format import BANK_FILENAME, WEIGHTS_FILENAME, ModelMetadata, read_bank
from shared.models.model import Model
from shared.models.store import StoredModel
from shared.models.weights import deserialize_weights
from shared.networks.registry import UnregisteredNetworkError


def deserialize_model(metadata: ModelMetadata, files: Mapping[str, bytes]) -> Model:
    """Construct a model on the CPU from the contents of its files, by name."""
    network, *auxiliary_networks = deserialize_weights(files[WEIGHTS_FILENAME], metadata.plan, metadata.auxiliary_plans)
    bank = read_bank(files[BANK_FILENAME], metadata.plan)
    return Model(network, metadata.cohort, bank, tuple(auxiliary_networks), metadata.calibration)


def load_model(stored_model: StoredModel) -> Model:
    """Load a model on the CPU. Raises SiteError if its files are damaged or its network is not registered."""
    try:
        return deserialize_model(stored_model.read_metadata(), stored_model.read_files())
    except UnregisteredNetworkError as error:
        raise SiteError(f"Model {stored_model.number} cannot be loaded: {error}.") from error
    except (SafetensorError, RuntimeError, ValueError) as error:
        raise SiteError(
            f"The files in {stored_model.folder} are damaged. Restore them, or choose another --model."
        ) from error
