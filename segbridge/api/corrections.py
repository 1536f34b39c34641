"""The API of a target site's corrections: suggesting, importing, deciding and fine-tuning."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from segbridge.api.arguments import PathLike, build_options, document_keywords, to_optional_path
from segbridge.api.site import AnySite
from shared.config.options import FinetuningOptions, LabelImportOptions, SuggestionOptions
from shared.runtime.progress import Progress, ignore_progress

if TYPE_CHECKING:
    from segbridge.api.keyword_types import FinetuningKeywords, LabelImportKeywords, SuggestionKeywords
    from target_site.corrections.decisions import CorrectionSummary
    from target_site.corrections.store import CorrectionStore
    from target_site.finetuning.label_import import LabelImportResult
    from target_site.finetuning.pipeline import FinetuningResult
    from target_site.finetuning.suggestion import SuggestionResult


class CorrectionMethods(AnySite):
    """The methods of `Target` for corrections. Without `images`, they use the latest scans that the site segmented."""

    @document_keywords(SuggestionOptions)
    def suggest(
        self,
        images: PathLike | None = None,
        *,
        progress: Progress = ignore_progress,
        **keywords: Unpack[SuggestionKeywords],
    ) -> SuggestionResult:
        """Return the cases whose correction would help most, and record how they were chosen."""
        options = build_options(SuggestionOptions, keywords)
        from target_site.finetuning.suggestion import suggest_cases

        return suggest_cases(self._site, to_optional_path(images), options, progress)

    @document_keywords(FinetuningOptions)
    def finetune(
        self,
        images: PathLike | None = None,
        *,
        corrections: PathLike | None = None,
        progress: Progress = ignore_progress,
        **keywords: Unpack[FinetuningKeywords],
    ) -> FinetuningResult:
        """Learn from the accepted corrections and the unlabeled `images`, after importing the files at `corrections`.

        The new model is stored and activated only if validation on the corrected cases favors it.
        """
        options = build_options(FinetuningOptions, keywords)
        from target_site.finetuning.pipeline import finetune_model

        return finetune_model(self._site, to_optional_path(corrections), to_optional_path(images), options, progress)

    @document_keywords(LabelImportOptions)
    def import_corrections(
        self,
        corrections: PathLike,
        images: PathLike | None = None,
        *,
        progress: Progress = ignore_progress,
        **keywords: Unpack[LabelImportKeywords],
    ) -> LabelImportResult:
        """Store the label files at `corrections` as accepted. The result's `problems` lists those that failed."""
        options = build_options(LabelImportOptions, keywords)
        from target_site.finetuning.label_import import import_labels

        return import_labels(self._site, Path(corrections), to_optional_path(images), options, progress)

    def list_corrections(self) -> list[CorrectionSummary]:
        """Return the latest revision of each reviewed scan, oldest first."""
        from target_site.corrections.decisions import list_corrections

        return list_corrections(self._open_corrections())

    def accept_correction(self, case: str, *, reader: str, revision: int | None = None) -> CorrectionSummary:
        """Accept the latest mask of the case with this name or ID. Raises SiteError if `revision` is not the latest."""
        from target_site.corrections.decisions import decide_correction

        return decide_correction(self._open_corrections(), case, "accepted", reader, revision)

    def reject_correction(self, case: str, *, reader: str, revision: int | None = None) -> CorrectionSummary:
        """Reject the latest mask of the case with this name or ID. Raises SiteError if `revision` is not the latest."""
        from target_site.corrections.decisions import decide_correction

        return decide_correction(self._open_corrections(), case, "rejected", reader, revision)

    def delete_correction(self, case: str) -> CorrectionSummary:
        """Delete the revisions of the case with this name or ID, and the site's copy of its scan."""
        from target_site.corrections.decisions import delete_correction

        return delete_correction(self._open_corrections(), case)

    def _open_corrections(self) -> CorrectionStore:
        from target_site.corrections.store import CorrectionStore

        return CorrectionStore(self._site.root)
