import re
import tomllib

import pytest

from protocol.site.settings import SeriesRules, SiteSettings, format_settings_toml
from shared.errors import SiteError
from shared.storage.schemas import read_toml
from target_site.service.series_rules import find_series_rejection
from tests.dicom_files import build_classic_series, build_enhanced_series


@pytest.mark.parametrize(
    ("matching_rule", "failing_rule"),
    [
        ("modalities = ['mr', ' ct ']", "modalities = ['MR']"),
        ("body_parts = ['Abdomen']", "body_parts = ['HEAD']"),
        (r"description = '\bportal\b'", "description = '^portal'"),
        ("exclude_description = 'mip'", "exclude_description = 'mip|venous'"),
        ("image_types = ['original', 'AXIAL']", "image_types = ['ORIGINAL', 'SECONDARY']"),
        ("exclude_image_types = ['DERIVED']", "exclude_image_types = ['DERIVED', 'AXIAL']"),
        ("min_slices = 5", "min_slices = 6"),
        ("max_slices = 5", "max_slices = 4"),
    ],
)
def test_each_rule_accepts_and_rejects(matching_rule, failing_rule):
    headers = build_classic_series(BodyPartExamined="ABDOMEN", SeriesDescription="PLANTED Portal Venous")
    assert find_series_rejection(headers, SeriesRules(**tomllib.loads(matching_rule))) is None
    reason = find_series_rejection(headers, SeriesRules(**tomllib.loads(failing_rule)))
    assert f"series.{failing_rule.split()[0]}" in reason
    assert "PLANTED" not in reason


def test_slice_count_includes_frames_and_excludes_an_embedded_localizer():
    rules = SeriesRules(min_slices=5, max_slices=5, image_types=("AXIAL",))
    localizer = build_classic_series(ImageType=["DERIVED", "SECONDARY", "LOCALIZER"])[0]
    assert find_series_rejection([localizer, *build_classic_series()], rules) is None
    assert find_series_rejection(build_enhanced_series(build_classic_series()), rules) is None
    assert "ImageType" in find_series_rejection([localizer], rules)


def test_missing_attribute_fails_its_rule():
    assert "is empty" in find_series_rejection(build_classic_series(), SeriesRules(body_parts=("ABDOMEN",)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[series]\nmodalities = ['CT, MR']", "not one DICOM code"),
        ("[series]\ndescription = '*portal*'", "not a regular expression"),
        ('[series]\ndescription = "\\bT2\\b"', "single quotes"),
        ("[series]\nmin_slices = 9\nmax_slices = 3", "at most max_slices"),
        ("[series]\nmodality = ['CT']", "series.modality"),
        ("[[dicom.callers]]\nae_title = 'PACS'\nhost = '192.0.2.1:104'", "without a port"),
        ("[dicom]\nae_title = 'LONGER_THAN_SIXTEEN'", "not an AE title"),
    ],
)
def test_mistyped_setting_is_rejected(tmp_path, text, message):
    (tmp_path / "site.toml").write_text(text)
    with pytest.raises(SiteError, match=message):
        read_toml(tmp_path / "site.toml", SiteSettings, SiteError)


def test_commented_examples_in_a_new_site_toml_are_valid():
    text = re.sub(r"(?m)^# (\[|\w+ = )", r"\1", format_settings_toml(SiteSettings(), "target"))
    settings = SiteSettings.model_validate(tomllib.loads(text))
    assert settings.dicom.callers
    assert not settings.series.is_empty
