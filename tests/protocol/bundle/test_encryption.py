import json
import shutil
import stat
import tarfile
import tracemalloc
from pathlib import Path

import pytest
from pyhpke import AEADId, CipherSuite, KDFId, KEMId, KEMKey, OpenError

import segbridge
from segbridge import BundleError, InputError, SiteError, Target
from tests.compatibility import archive
from tests.helpers import hash_directory, invoke_cli

ENCRYPTED_FILENAMES = ("weights.safetensors", "bank.safetensors")
ENCAPSULATED_KEY_BYTES = 65


def decrypt_with_pyhpke(bundle_path, filename, key_path):
    """Follow docs/bundle.md, with an independent implementation of RFC 9180."""
    with tarfile.open(bundle_path) as bundle:
        terms = json.load(bundle.extractfile("manifest.json"))["terms"]
        data = bundle.extractfile(f"{filename}.hpke").read()
    issuer, recipient = terms["issuer"]["fingerprint"], terms["recipient"]["fingerprint"]
    info = f"segbridge bundle {issuer} {recipient} {terms['sequence']} {filename}".encode()
    suite = CipherSuite.new(KEMId.DHKEM_P256_HKDF_SHA256, KDFId.HKDF_SHA256, AEADId.AES256_GCM)
    key = KEMKey.from_pem(key_path.read_bytes())
    return suite.create_recipient_context(data[:ENCAPSULATED_KEY_BYTES], key, info).open(data[ENCAPSULATED_KEY_BYTES:])


@pytest.mark.parametrize("filename", ENCRYPTED_FILENAMES)
def test_only_the_recipients_encryption_key_decrypts(sites, filename):
    Target.init(sites.root / "other", name="south")
    plaintext = sites.source.models()[0].read_files()[filename]
    recipient_key_path = sites.target_directory / "keys/encryption-1.pem"
    assert decrypt_with_pyhpke(sites.bundle, filename, recipient_key_path) == plaintext
    other_key_paths = set(sites.root.glob("*/keys/*.pem")) - {recipient_key_path}
    assert len(other_key_paths) == 7
    for key_path in other_key_paths:
        with pytest.raises(OpenError):
            decrypt_with_pyhpke(sites.bundle, filename, key_path)
    assert plaintext[8:40] not in sites.bundle.read_bytes()


def test_each_recipient_installs_the_sources_files(sites):
    other_target = Target.init(sites.root / "other", name="west")
    other_target.trust(sites.source.card_path)
    sites.source.trust(other_target.card_path)
    other_bundle = sites.source.release(to="west", approved_by="officer").path
    expected_files = sites.source.models()[0].read_files()
    assert other_target.fetch(other_bundle).model.read_files() == expected_files
    assert sites.target.fetch(sites.bundle).model.read_files() == expected_files
    assert not any(b"planted" in data.lower() for data in expected_files.values())


def test_wrong_or_missing_key_is_reported_without_modifying_the_site(sites):
    Target.init(sites.root / "other", name="south")
    key_path = Path(shutil.copy(sites.root / "other/keys/encryption-1.pem", sites.target_directory / "keys"))
    initial_hashes = hash_directory(sites.target_directory)
    with pytest.raises(BundleError, match=r"cannot be decrypted.*renew SITE --encryption-key"):
        sites.target.fetch(sites.bundle)
    assert hash_directory(sites.target_directory) == initial_hashes
    key_path.unlink()
    with pytest.raises(SiteError, match=r"encryption-1\.pem, which is missing.*renew SITE --encryption-key"):
        sites.target.fetch(sites.bundle)

    sites.target.renew(encryption_key=True)
    sites.source.trust(sites.target.card_path)
    assert sites.target.fetch(sites.source.release(to="south", approved_by="officer").path).is_new


def test_renewal_keeps_the_fingerprint_and_earlier_bundles(sites, tmp_path):
    earlier_card_path = sites.target.export_card(tmp_path / "earlier.json")
    invoke_cli("renew", sites.target_directory, "--encryption-key")
    renewed_card = sites.target.renew()  # This object was opened before the key was renewed.
    assert renewed_card.encryption_key_number == 2
    assert stat.S_IMODE((sites.target_directory / "keys/encryption-2.pem").stat().st_mode) == 0o600
    sites.source.trust(sites.target.card_path, fingerprint=segbridge.inspect(sites.bundle).terms.recipient.fingerprint)
    second_bundle = sites.source.release(to="south", approved_by="officer").path
    with pytest.raises(OpenError):
        decrypt_with_pyhpke(second_bundle, "bank.safetensors", sites.target_directory / "keys/encryption-1.pem")
    assert [sites.target.fetch(path).terms.encryption.key_number for path in (sites.bundle, second_bundle)] == [1, 2]

    with pytest.raises(SiteError, match="number 1, expected 2 or more"):
        sites.source.trust(earlier_card_path)
    assert sites.source.trust(earlier_card_path, replace=True).encryption_key_number == 1
    with pytest.raises(SiteError, match="Only a target"):
        sites.source.renew(encryption_key=True)


def test_renewal_never_replaces_a_key_after_an_earlier_card_is_restored(tmp_path):
    target = Target.init(tmp_path, name="south")
    earlier_card = target.card_path.read_bytes()
    target.renew(encryption_key=True)
    second_key = (tmp_path / "keys/encryption-2.pem").read_bytes()
    target.card_path.write_bytes(earlier_card)
    assert target.renew(encryption_key=True).encryption_key_number == 3
    assert (tmp_path / "keys/encryption-2.pem").read_bytes() == second_key


@pytest.mark.parametrize("replaced_keys", [["number"], ["public_key"], ["signature"], ["public_key", "signature"]])
def test_card_with_a_substituted_encryption_key_is_rejected(sites, tmp_path, replaced_keys):
    other_key = Target.init(tmp_path / "other", name="south").renew(encryption_key=True).encryption_key
    card = json.loads(sites.target.card_path.read_text())
    card["encryption_key"] |= other_key.model_dump(include=set(replaced_keys))
    (tmp_path / "card.json").write_text(json.dumps(card))
    with pytest.raises(InputError, match="keys are damaged"):
        sites.source.trust(tmp_path / "card.json")


def test_sites_paired_by_an_earlier_version_encrypt_without_new_cards(tmp_path):
    stored_sites = archive.extract_archive(min((Path(__file__).parents[2] / "stored/state").iterdir()), tmp_path)
    hub, target = stored_sites["hub"], stored_sites["east"]
    assert target.card.to_bytes() == target.card_path.read_bytes()
    approval_paths = [tmp_path / "north-to-east.json", tmp_path / "south-to-east.json"]
    first_release = hub.release(to="east", approved_by="chair", approvals=approval_paths)
    assert "renew SITE --encryption-key" in invoke_cli("inspect", first_release.path)
    assert decrypt_with_pyhpke(first_release.path, "bank.safetensors", tmp_path / "east/keys/signing.pem")

    target.renew(encryption_key=True)
    hub.trust(target.card_path)
    second_release = hub.release(to="east", approved_by="chair", approvals=approval_paths)
    assert decrypt_with_pyhpke(second_release.path, "bank.safetensors", tmp_path / "east/keys/encryption-1.pem")
    assert [target.fetch(release.path).is_new for release in (first_release, second_release)] == [True, True]


def test_inspection_without_a_key_matches_an_unencrypted_release(sites, mr_data, tmp_path):
    plain_path = tmp_path / "plain.bundle"
    arguments = ("--to", "south", "--approved-by", "officer", "--out", plain_path, "--no-encrypt")
    assert "NOT ENCRYPTED" in invoke_cli("source", "release", sites.source_directory, *arguments)
    shutil.rmtree(sites.target_directory / "keys")
    encrypted, plain = segbridge.inspect(sites.bundle), segbridge.inspect(plain_path)
    for attribute in ("model", "parameters", "gaussians", "smallest_pool", "verdict"):
        assert getattr(encrypted, attribute) == getattr(plain, attribute)
    assert "only the recipient can read them" in invoke_cli("inspect", sites.bundle)
    assert segbridge.check(mr_data, bundle=sites.bundle) == segbridge.check(mr_data, bundle=plain_path)
    with tarfile.open(plain_path) as bundle:
        weights = bundle.extractfile("weights.safetensors").read()
    assert sites.target.fetch(plain_path).model.read_files()["weights.safetensors"] == weights


def test_decryption_needs_no_more_memory_than_an_unencrypted_fetch(sites):
    plain_path = sites.source.release(to="south", approved_by="officer", encrypt=False).path
    peak_sizes = []
    for path in (sites.bundle, plain_path):
        tracemalloc.start()
        try:
            assert sites.target.fetch(path).is_new
            peak_sizes.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peak_sizes[0] < peak_sizes[1] + sites.bundle.stat().st_size / 4
