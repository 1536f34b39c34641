"""The API of a target site: fetching, adapting and running models."""

from __future__ import annotations

from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Self, Unpack

from protocol.site.creation import HospitalCertificates, create_site
from segbridge.api.arguments import Names, PathLike, build_options, document_keywords, to_name_tuple, to_optional_path
from segbridge.api.corrections import CorrectionMethods
from shared.config.options import AdaptationOptions, PredictionOptions, ServiceOptions
from shared.models.store import StoredModel
from shared.runtime.progress import Progress, ignore_progress

if TYPE_CHECKING:
    from segbridge.api.keyword_types import AdaptationKeywords, PredictionKeywords, ServiceKeywords
    from target_site.analysis.latents import LatentPlot
    from target_site.fetching import FetchResult
    from target_site.prediction.purge import PurgeResult
    from target_site.prediction.result import PredictionResult
    from target_site.review.server import ReviewServer
    from target_site.service.monitoring.status import ServiceStatus

DEFAULT_REVIEW_ADDRESS = "127.0.0.1:0"


class Target(CorrectionMethods):
    """A site that has unlabeled scans, and adapts a released model to them."""

    role = "target"

    @classmethod
    def init(cls, folder: PathLike, *, name: str, tls: HospitalCertificates | None = None) -> Self:
        """Create a site and its keys in `folder`."""
        site = create_site(Path(folder), name, "target", (), tls)
        return cls(site.root)

    def fetch(
        self, origin: PathLike, *, allow_older: bool = False, progress: Progress = ignore_progress
    ) -> FetchResult:
        """Verify a bundle and install its model. `origin` is a bundle file or a source's HOST:PORT."""
        from target_site.fetching import fetch_model

        location = origin if isinstance(origin, str) else Path(origin)
        return fetch_model(self._site, location, allow_older=allow_older, progress=progress)

    @document_keywords(AdaptationOptions)
    def adapt(
        self, images: PathLike, *, progress: Progress = ignore_progress, **keywords: Unpack[AdaptationKeywords]
    ) -> StoredModel:
        """Adapt the fetched model to the unlabeled scans in `images`. After an interruption, the same call resumes.

        If the site has accepted corrections, the adapted model is then fine-tuned on them.

        `method` may also be a function from a `Task` to a `Segmenter`; see `segbridge.methods`.
        """
        options = build_options(AdaptationOptions, keywords)
        from target_site.adaptation.pipeline import adapt_model
        from target_site.finetuning.pipeline import reapply_corrections

        model = adapt_model(self._site, Path(images), options, progress)
        return reapply_corrections(self._site, model, Path(images), options, progress, standby=options.standby)

    @document_keywords(PredictionOptions)
    def predict(
        self,
        images: PathLike,
        out: PathLike,
        *,
        progress: Progress = ignore_progress,
        **keywords: Unpack[PredictionKeywords],
    ) -> PredictionResult:
        """Write a segmentation of each scan to the directory `out`. The result's `problems` lists failed cases."""
        options = build_options(PredictionOptions, keywords)
        from target_site.prediction.pipeline import predict_images

        return predict_images(self._site, Path(images), Path(out), options, progress)

    def review(self, out: PathLike | None = None, *, listen: str = DEFAULT_REVIEW_ADDRESS) -> ReviewServer:
        """Start the viewer on the results in `out` or, if that is None, on those of `serve`.

        It returns at once. Open the server's `url` in a browser, and end it with `close` or a `with` block.
        """
        from target_site.review.server import ReviewServer

        return ReviewServer(self._site, to_optional_path(out), listen)

    def draw_prompt(
        self,
        images: PathLike,
        out: PathLike,
        *,
        model: int | None = None,
        channels: Names = (),
        progress: Progress = ignore_progress,
    ) -> Path:
        """Write a PNG of DDFP's prompt, and of patches with and without it. The PNG contains patient images."""
        from target_site.analysis.prompt import draw_prompt

        options = PredictionOptions(model=model, channels=to_name_tuple(channels))
        return draw_prompt(self._site, Path(images), Path(out), options, progress)

    def draw_latents(
        self,
        images: PathLike,
        out: PathLike,
        *,
        source_images: PathLike | None = None,
        model: int | None = None,
        channels: Names = (),
        progress: Progress = ignore_progress,
    ) -> LatentPlot:
        """Write a PNG of the Gaussian mixtures, and of the scans' latent features before and after adaptation."""
        from target_site.analysis.latents import draw_latents

        options = PredictionOptions(model=model, channels=to_name_tuple(channels))
        return draw_latents(self._site, Path(images), to_optional_path(source_images), Path(out), options, progress)

    @document_keywords(ServiceOptions)
    def serve(
        self,
        source: str | None = None,
        *,
        inbox: PathLike | None = None,
        outbox: PathLike | None = None,
        stop: Event | None = None,
        **keywords: Unpack[ServiceKeywords],
    ) -> None:
        """Segment the scans from `inbox` or the network, and deliver the results to `outbox` or the network.

        Each release is adapted, whether it comes from `source` (HOST:PORT) or from `fetch`.
        Runs until `stop` is set. Events go to the logger named "segbridge".
        """
        options = build_options(ServiceOptions, keywords)
        from target_site.service.runner import run_service

        run_service(self._site, source, to_optional_path(inbox), to_optional_path(outbox), options, stop or Event())

    def refresh_report(self, out: PathLike) -> Path:
        """Rewrite the report in `out` with readers' current decisions, and return its path. It segments nothing."""
        from target_site.prediction.report_builder import refresh_report

        return refresh_report(self._site, Path(out))

    def purge(
        self, *, patient_id: str | None = None, older_than_days: float | None = None, include_corrections: bool = False
    ) -> PurgeResult:
        """Delete segbridge's copies, records and results of the scans that meet every given criterion.

        Accepted or edited corrections are deleted only with `patient_id` or `include_corrections`.
        """
        from target_site.prediction.purge import purge_site

        return purge_site(self._site, patient_id, older_than_days, include_corrections=include_corrections)

    def check_health(self) -> None:
        """Raise `SiteError` unless `serve` is running on this site, and its queues advance."""
        from target_site.service.heartbeat import check_heartbeat

        check_heartbeat(self._site)

    def get_status(self) -> ServiceStatus:
        """Return the queue, failures, deliveries, latency, quality and drift of `serve`, whether or not it runs."""
        from target_site.service.monitoring.status import read_service_status

        return read_service_status(self._site)
