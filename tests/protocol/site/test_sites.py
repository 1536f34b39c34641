import stat

import pytest

from segbridge import InputError, SiteError, Source, Target
from tests.helpers import hash_directory


def test_keys_are_private_and_never_replaced(tmp_path):
    site = Source.init(tmp_path / "site", name="St. Anna / Radiology", hosts=["node.example.org", "2001:db8::1"])
    initial_hashes = hash_directory(tmp_path)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "site/keys").iterdir()} == {0o600}
    assert "PRIVATE" not in site.card_path.read_text()
    assert Source.init(tmp_path / "site", name="St. Anna / Radiology").card == site.card
    with pytest.raises(SiteError, match="already the site"):
        Source.init(tmp_path / "site", name="another")
    with pytest.raises(SiteError, match="needs a target site"):
        Target.init(tmp_path / "site", name="St. Anna / Radiology")
    assert hash_directory(tmp_path) == initial_hashes


@pytest.mark.parametrize("options", [{"name": ""}, {"name": "a\x1b[2J"}, {"name": "a", "hosts": ["host:50051"]}])
def test_invalid_name_or_host_creates_no_site(tmp_path, options):
    with pytest.raises(InputError):
        Source.init(tmp_path / "site", **options)
    assert not (tmp_path / "site").exists()


def test_init_rejects_nonempty_directory(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(SiteError, match="not empty"):
        Target.init(tmp_path, name="south")


def test_fingerprint_is_unaffected_by_bom_and_crlf(tmp_path):
    source = Source.init(tmp_path / "s", name="nörth")
    target = Target.init(tmp_path / "t", name="south")
    (tmp_path / "card").write_text(source.card_path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert target.trust(tmp_path / "card", fingerprint=source.card.fingerprint.upper()) == source.card


def test_trust_rejects_own_card_wrong_fingerprint_and_name_conflict(tmp_path):
    source = Source.init(tmp_path / "s", name="north")
    target = Target.init(tmp_path / "t", name="south")
    same_name_source = Source.init(tmp_path / "n", name="north")
    target.trust(source.card_path)
    with pytest.raises(InputError, match="other side's card"):
        target.trust(target.card_path)
    with pytest.raises(InputError, match="not the one given"):
        target.trust(same_name_source.card_path, fingerprint=source.card.fingerprint)
    with pytest.raises(SiteError, match="--replace"):
        target.trust(same_name_source.card_path)
    target.trust(same_name_source.card_path, replace=True)
    assert [path.stem for path in (tmp_path / "t/trusted").iterdir()] == [same_name_source.card.fingerprint]


def test_unknown_policy_key_is_rejected(tmp_path):
    Source.init(tmp_path, name="north")
    (tmp_path / "site.toml").write_text("[policy]\nmin_patient = 30\n")
    with pytest.raises(SiteError, match=r"policy\.min_patient"):
        Source(tmp_path)
