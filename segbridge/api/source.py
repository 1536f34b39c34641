"""The API of a source site: training, releasing and serving models."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Self, Unpack

from protocol.bundle.manifest import DEFAULT_INTENDED_USE, DEFAULT_LIMITS
from protocol.site.creation import HospitalCertificates, create_site
from segbridge.api.arguments import PathLike, build_options, document_keywords, to_name_tuple, to_optional_path
from segbridge.api.site import AnySite
from shared.config.options import PredictionOptions, TrainingOptions, ValidationOptions
from shared.models.store import StoredModel
from shared.runtime.progress import Progress, ignore_progress

if TYPE_CHECKING:
    from segbridge.api.keyword_types import PredictionKeywords, TrainingKeywords, ValidationKeywords
    from source_site.release.releases import Release
    from source_site.training.cross_validation import ValidationResult
    from target_site.prediction.result import PredictionResult


class Source(AnySite):
    """A site that has labeled scans, and trains and releases models."""

    role = "source"

    @classmethod
    def init(
        cls, folder: PathLike, *, name: str, hosts: Sequence[str] = (), tls: HospitalCertificates | None = None
    ) -> Self:
        """Create a site and its keys in `folder`. `hosts` are the host names or addresses that targets connect to."""
        site = create_site(Path(folder), name, "source", to_name_tuple(hosts), tls)
        return cls(site.root)

    @document_keywords(TrainingOptions)
    def train(
        self, data: PathLike, *, progress: Progress = ignore_progress, **keywords: Unpack[TrainingKeywords]
    ) -> StoredModel:
        """Train a model on the labeled dataset `data`. After an interruption, the same call resumes."""
        options = build_options(TrainingOptions, keywords)
        from source_site.training.pipeline import train_model

        return train_model(self._site, Path(data), options, progress)

    @document_keywords(ValidationOptions)
    def validate(
        self, data: PathLike, *, progress: Progress = ignore_progress, **keywords: Unpack[ValidationKeywords]
    ) -> ValidationResult:
        """Cross-validate and audit the model that `train` builds from `data` with the same keywords.

        A release of that model uses the result. After an interruption, the same call resumes.
        """
        options = build_options(ValidationOptions, keywords)
        from source_site.training.cross_validation import validate_recipe

        return validate_recipe(self._site, Path(data), options, progress)

    @document_keywords(PredictionOptions)
    def predict(
        self,
        images: PathLike,
        out: PathLike,
        *,
        progress: Progress = ignore_progress,
        **keywords: Unpack[PredictionKeywords],
    ) -> PredictionResult:
        """Write a segmentation of each scan to the directory `out`, as a target would before adapting the model."""
        options = build_options(PredictionOptions, keywords)
        self._site.models.get_model(options.model, empty_hint="Train one with `segbridge source train`.")
        from target_site.prediction.pipeline import predict_images

        return predict_images(self._site, Path(images), Path(out), options, progress)

    def release(
        self,
        *,
        to: str,
        approved_by: str,
        out: PathLike | None = None,
        model: int | None = None,
        intended_use: str = DEFAULT_INTENDED_USE,
        limits: str = DEFAULT_LIMITS,
        approvals: Sequence[PathLike] = (),
        encrypt: bool = True,
    ) -> Release:
        """Sign a bundle of a model for one target, which `serve` then offers.

        Args:
            to: The name of a trusted target site.
            approved_by: The person who approved the release.
            out: A path to which the bundle is also written.
            model: The model number. By default, the active model.
            intended_use: Text for the model card, which leaves the site.
            limits: Text for the model card, which leaves the site.
            approvals: The members' approval files, which a federated model requires.
            encrypt: Encrypt the weights and the bank to the target. Otherwise, whoever has the file can read them.
        """
        from source_site.release.releases import release_model

        return release_model(
            self._site,
            recipient_name=to,
            approved_by=approved_by,
            model_number=model,
            output_path=to_optional_path(out),
            intended_use=intended_use,
            limits=limits,
            approval_paths=list(map(Path, approvals)),
            encrypt=encrypt,
        )

    def releases(self) -> list[Release]:
        """Return the site's releases, oldest first."""
        from source_site.release.releases import list_releases

        return list_releases(self._site)

    def withdraw(self, release: int) -> Release:
        """Stop serving the release with the number `release`. This applies to a running server immediately."""
        from source_site.release.releases import withdraw_release

        return withdraw_release(self._site, release)

    @contextmanager
    def serve(self, listen: str) -> Iterator[str]:
        """Serve releases during a `with` block, and yield the bound HOST:PORT. Port 0 selects a free port."""
        from protocol.transport.address import Address
        from source_site.release.server import serve_releases

        with serve_releases(self._site, Address.parse(listen)) as address:
            yield str(address)

    def check_health(self, address: str) -> None:
        """Raise `TransportError` unless this site's server responds at `address`, given as HOST:PORT."""
        from protocol.transport.address import Address
        from protocol.transport.client import check_health

        check_health(self._site, Address.parse(address))
