import re
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import sync_playwright
from typer.testing import CliRunner

import segbridge
from protocol.bundle.manifest import AuditResult, Encryption
from protocol.bundle.verdict import PrivacyVerdict
from segbridge import InputError
from segbridge.cli.app import app
from segbridge.inspection.bundle_descriptions import ATTACK_DESCRIPTIONS
from segbridge.inspection.release_summary import write_release_summary

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def page():
    if not (executable_path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable_path, args=["--disable-background-networking"])
        yield browser.new_page()


def count_printed_pages(page):
    """Return the page counts on A4 and on US Letter."""
    return [len(re.findall(rb"/Type\s*/Page\b", page.pdf(format=paper))) for paper in ("A4", "Letter")]


def add_inconclusive_audit(inspection):
    """Add the longest verdict: every attack is named in its reason."""
    audit = tuple(
        AuditResult(
            attack=attack, auc=0.61, auc_lower_bound=0.36, auc_upper_bound=0.81, member_count=24, held_out_count=6
        )
        for attack in ATTACK_DESCRIPTIONS
    )
    terms = inspection.terms.model_copy(update={"audit": audit, "encryption": Encryption(key_number=0)})
    return replace(inspection, terms=terms, verdict=PrivacyVerdict.from_release(terms))


def test_summary_states_the_release_and_prints_on_one_page(original_sites, page, tmp_path):
    path = tmp_path / "summary.html"
    assert CliRunner().invoke(app, ["inspect", str(original_sites.bundle), "--html", str(path)]).exit_code == 0
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(path.as_uri())
    assert requested_urls == [path.as_uri()]
    text = page.inner_text("body")
    for expected in ("Privacy verdict: not audited", "source validate", "privacy officer for north", "are encrypted"):
        assert expected in text
    assert original_sites.source.releases()[0].sha256 in text
    assert original_sites.target.card.fingerprint in text.replace(" ", "")
    assert count_printed_pages(page) == [1, 1]


@pytest.mark.parametrize("text_length", [40, 400, 10_000])
def test_summary_with_an_audit_and_long_text_prints_on_one_page(original_sites, page, tmp_path, text_length):
    inspection = add_inconclusive_audit(segbridge.inspect(original_sites.bundle))
    text = (f"{MARKUP} " + "Volumes of the Left Kidney, " * 400)[:text_length].strip()
    site = inspection.terms.issuer.model_copy(update={"name": text[:100]})
    approval = inspection.terms.approvals[0].model_copy(update={"site": site, "approver_name": text[:100]})
    approvals = (approval,) * (1 + text_length // 200)
    terms = inspection.terms.model_copy(update={"issuer": site, "recipient": site, "approvals": approvals})
    card = replace(
        inspection.model_card, task=text, cohort=text, held_out_dice=text, intended_use=text[:1000], limits=text[:1000]
    )
    write_release_summary(replace(inspection, terms=terms, model_card=card, expired=True), tmp_path / "summary.html")
    page.goto((tmp_path / "summary.html").as_uri())
    assert page.locator("img").count() == 0
    assert card.limits.strip() in page.inner_text("body")
    assert page.locator("#audit tr", has_text="0.36 to 0.81").count() == len(ATTACK_DESCRIPTIONS)
    assert count_printed_pages(page) == [1, 1]


def test_summary_does_not_count_cross_validated_patients_twice(original_sites, tmp_path):
    inspection = add_inconclusive_audit(segbridge.inspect(original_sites.bundle))
    audit = (inspection.terms.audit[0].model_copy(update={"held_out_count": 24, "fold_count": 3}),)
    terms = inspection.terms.model_copy(update={"audit": audit})
    write_release_summary(replace(inspection, terms=terms), tmp_path / "summary.html")
    assert "3-fold cross-validation of this recipe on 24 patients" in (tmp_path / "summary.html").read_text("utf-8")


def test_summary_cannot_overwrite_the_bundle(sites):
    with pytest.raises(InputError, match=r"ends in \.html"):
        segbridge.inspect(sites.bundle, html=sites.bundle)
