"""A site's model store. Each model is an immutable numbered directory, so earlier models stay available."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AwareDatetime, Field

from shared.errors import SiteError
from shared.models.format import METADATA_FILENAME, MODEL_FILENAMES, ModelMetadata
from shared.models.provenance import Provenance
from shared.storage.atomic import write_atomically
from shared.storage.schemas import StrictSchema, read_json
from shared.storage.versioned_store import VersionedDirectoryStore

MODEL_PAGE_FILENAME = "run.html"
"""The human-readable summary of a training or adaptation run."""
_RECORD_FILENAME = "record.json"
_POINTER_FILENAME = "in-use.json"


class _ModelRecord(StrictSchema):
    """The schema of record.json."""

    format: Literal[1] = 1
    created_at: Annotated[AwareDatetime, Field(alias="created")]
    provenance: Provenance
    is_standby: Annotated[bool, Field(alias="standby")]


class _ActiveModelPointer(StrictSchema):
    """The schema of in-use.json, which records an explicit selection of the active model."""

    format: Literal[1] = 1
    model_number: Annotated[int, Field(alias="model")]
    latest_model_number: Annotated[int, Field(alias="newest")]
    """The latest model at the time of the selection. A later model overrides the selection."""


@dataclass(frozen=True)
class StoredModel:
    """A model's directory and record."""

    number: int
    folder: Path
    created: datetime
    provenance: Provenance
    standby: bool
    """Whether the model becomes active only when it is selected, instead of when it is stored."""

    def read_metadata(self) -> ModelMetadata:
        """Parse model.json. Raises SiteError if it is invalid."""
        return read_json(self.folder / METADATA_FILENAME, ModelMetadata, SiteError)

    def read_files(self) -> dict[str, bytes]:
        """Return the contents of the files that a bundle includes, by name."""
        return {name: (self.folder / name).read_bytes() for name in MODEL_FILENAMES}


class ModelStore:
    """The models under one directory, and the selection of the active one."""

    def __init__(self, root: Path) -> None:
        self._directories = VersionedDirectoryStore(root)
        self._pointer_path = root / _POINTER_FILENAME

    def list_models(self) -> list[StoredModel]:
        """Return all models, oldest first."""
        return [self._read_model(number) for number in self._directories.list_versions()]

    def get_active_model(self) -> StoredModel | None:
        """Return the latest model that is not on standby, unless another was selected after it was stored."""
        if self._pointer_path.exists():
            pointer = read_json(self._pointer_path, _ActiveModelPointer, SiteError)
        else:
            pointer = _ActiveModelPointer(model_number=0, latest_model_number=0)
        for number in reversed(self._directories.list_versions()):
            if number > pointer.latest_model_number and not self._read_record(number).is_standby:
                return self._read_model(number)
        return self._read_model(pointer.model_number) if pointer.model_number else None

    def get_model(self, number: int | None, *, empty_hint: str = "") -> StoredModel:
        """Return model `number`, or the active model if it is None.

        Raises:
            SiteError: There is no such model. If the site has none, the message ends with `empty_hint`.
        """
        numbers = self._directories.list_versions()
        if numbers and number is not None:
            if number not in numbers:
                raise SiteError(f"This site has no model {number}. It has: {', '.join(map(str, numbers))}.")
            return self._read_model(number)
        if (model := self.get_active_model()) is None:
            raise SiteError(f"This site has no model yet. {empty_hint}".strip())
        return model

    def set_active_model(self, number: int) -> StoredModel:
        """Make model `number` active until a later model that is not on standby is stored, and return it."""
        model = self.get_model(number)
        if model != self.get_active_model():
            pointer = _ActiveModelPointer(
                model_number=number, latest_model_number=self._directories.list_versions()[-1]
            )
            write_atomically(self._pointer_path, pointer.to_bytes())
        return model

    def find_latest_by_job_id(self, job_id: str) -> StoredModel | None:
        """Return the latest model if `job_id` produced it, so that repeating a finished command does no work.

        The fine-tuned models of other jobs do not count, since they follow the adaptation that they continue.
        """
        models = [
            model
            for model in self.list_models()
            if model.provenance.base_model_number is None or model.provenance.job_id == job_id
        ]
        return models[-1] if models and models[-1].provenance.job_id == job_id else None

    def add_model(self, files: Mapping[str, bytes], provenance: Provenance, *, standby: bool = False) -> StoredModel:
        """Store `files` atomically under the next number. The model becomes active unless `standby` is true."""
        record = _ModelRecord(
            created_at=datetime.now(UTC).replace(microsecond=0), provenance=provenance, is_standby=standby
        )
        number = self._directories.append(lambda _: {**files, _RECORD_FILENAME: record.to_bytes()})
        return self._read_model(number)

    def _read_record(self, number: int) -> _ModelRecord:
        return read_json(self._directories.get_path(number) / _RECORD_FILENAME, _ModelRecord, SiteError)

    def _read_model(self, number: int) -> StoredModel:
        record = self._read_record(number)
        directory = self._directories.get_path(number)
        return StoredModel(number, directory, record.created_at, record.provenance, record.is_standby)
