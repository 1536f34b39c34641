"""`inspect --html`: a printable one-page summary of a bundle, for a privacy officer's records."""

import textwrap
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from protocol.bundle.inspection import BundleInspection
from segbridge.inspection import bundle_descriptions
from shared.errors import InputError
from shared.html.templates import render_template
from shared.storage.atomic import write_atomically

_MAX_LIST_LENGTH = 300
"""The length, in characters, beyond which the model card's lists of structures and sites are abridged."""
_MAX_APPROVALS_LENGTH = 700
_TEXT_LENGTHS = (1200, 5800)
_FONT_SIZES_PT = (8.5, 6.0)
"""The font size falls linearly over `_TEXT_LENGTHS`, the length of the names, card and audit, to fill one page."""
_ATTACK_TEXT_LENGTH = 230
"""The number of characters that take as much space as one attack's table row and its mention in the verdict."""


def write_release_summary(inspection: BundleInspection, output_path: Path) -> None:
    """Write a self-contained HTML page that prints on one sheet of A4 or US Letter.

    Raises:
        InputError: If `output_path` is not named as an HTML file, which protects the bundle from being overwritten.
    """
    if output_path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The summary's path is {output_path}, expected a name that ends in .html.")
    card = inspection.model_card
    card_rows = replace(
        card,
        task=_abridge_list(card.task),
        cohort=_abridge_list(card.cohort),
        held_out_dice=_abridge_list(card.held_out_dice),
    ).to_rows()
    terms = inspection.terms
    approval_text = "; ".join(
        f"{approval.approver_name} for {approval.site.name}, {approval.approved_at:%Y-%m-%d %H:%M %Z}"
        for approval in terms.approvals
    )
    approval_text = _abridge_list(approval_text, _MAX_APPROVALS_LENGTH)
    variable_texts = [terms.issuer.name, terms.recipient.name, approval_text, *(text for _, text in card_rows)]
    text_length = sum(map(len, variable_texts)) + _ATTACK_TEXT_LENGTH * len(terms.audit)
    page = render_template(
        "segbridge.inspection",
        "release_summary.html",
        inspection=inspection,
        terms=terms,
        descriptions=bundle_descriptions,
        card_rows=card_rows,
        approval_text=approval_text,
        font_size_pt=np.interp(text_length, _TEXT_LENGTHS, _FONT_SIZES_PT),
        inspected_at=datetime.now(UTC),
    )
    write_atomically(output_path, page)


def _abridge_list(text: str, max_length: int = _MAX_LIST_LENGTH) -> str:
    return textwrap.shorten(text, max_length, placeholder=" … (segbridge inspect prints the rest)")
