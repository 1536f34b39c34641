import gzip
import json
import subprocess
import tracemalloc
from dataclasses import replace
from datetime import UTC, datetime

import model_signing
import numpy as np
import pytest
import safetensors.numpy
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import decode_dss_signature, encode_dss_signature
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import segbridge
from protocol.bundle.archive import pack_archive
from protocol.bundle.builder import sign_members
from protocol.bundle.encryption import decrypt_file, encrypt_file
from protocol.bundle.signature import DsseEnvelope
from protocol.bundle.verification import VerificationContext, check_integrity, verify_bundle
from protocol.site.directory import Site
from protocol.site.keys import generate_private_key
from segbridge import BundleError, Target
from tests.helpers import hash_directory

WEIGHTS_FILENAME = "weights.safetensors"
BANK_FILENAME = "bank.safetensors"
BANK_MEMBER = "bank.safetensors.hpke"


class BundleEditor:
    """Builds signed and unsigned variants of a real release."""

    def __init__(self, sites):
        self.blob = sites.bundle.read_bytes()
        self.key = Site.open(sites.source_directory).read_private_key("signing")
        self.encryption_key = Site.open(sites.target_directory).read_private_key("encryption-1")
        bundle = check_integrity(self.blob, None)
        self.members = bundle.members
        self.metadata = bundle.release_metadata

    def omit_member(self, name):
        return {member_name: data for member_name, data in self.members.items() if member_name != name}

    def sign_changes(self, changes):
        members = self.omit_member("model.sig") | changes
        manifest = json.loads(members["manifest.json"])
        manifest["sizes"] = {name: len(members[name]) for name in manifest["sizes"]}
        return sign_members(members | {"manifest.json": json.dumps(manifest).encode()}, self.key)

    def replace_model_file(self, name, data):
        ciphertext = encrypt_file(name, data, self.metadata, self.encryption_key.public_key())
        return self.sign_changes({f"{name}.hpke": ciphertext})

    def replace_json_value(self, name, *path, value):
        document = node = json.loads(self.members[name])
        for key in path[:-1]:
            node = node[key]
        node[path[-1]] = value
        return self.sign_changes({name: json.dumps(document).encode()})

    def transform_tensor(self, name, tensor_name, transform, metadata=None):
        tensors = safetensors.numpy.load(
            decrypt_file(name, self.members[f"{name}.hpke"], self.metadata, self.encryption_key)
        )
        return self.replace_model_file(
            name, safetensors.numpy.save(tensors | {tensor_name: transform(tensors[tensor_name])}, metadata)
        )

    def negate_signature_s(self):
        envelope = DsseEnvelope.parse(self.members["model.sig"])
        r, s = decode_dss_signature(envelope.signature)
        high_s_envelope = replace(envelope, signature=encode_dss_signature(r, ec.SECP256R1().group_order - s))
        return pack_archive(self.members | {"model.sig": high_s_envelope.to_bytes()})


INVALID_BUNDLES = {
    "empty": (lambda editor: b"", "is empty"),
    "unsigned": (lambda editor: pack_archive(editor.omit_member("model.sig")), "not a signed"),
    "compressed": (lambda editor: gzip.compress(editor.blob, 1), "not a signed"),
    "truncated": (lambda editor: editor.blob[:-5000], "truncated"),
    "appended to": (lambda editor: editor.blob + bytes(512), "unsigned bytes at its end"),
    "missing member": (
        lambda editor: pack_archive(editor.omit_member(BANK_MEMBER)),
        "bank.safetensors.hpke is missing",
    ),
    "extra member": (lambda editor: pack_archive(editor.members | {"../escape": b"x"}), "extra member"),
    "signed extra member": (lambda editor: editor.sign_changes({"notes.txt": b"x"}), "not those of a release"),
    "replaced member": (
        lambda editor: pack_archive(editor.members | {BANK_MEMBER: editor.members[BANK_MEMBER][::-1]}),
        "not what was signed",
    ),
    "grown member": (
        lambda editor: pack_archive(editor.members | {BANK_MEMBER: editor.members[BANK_MEMBER] + b"x"}),
        "more than the",
    ),
    "unknown signer": (
        lambda editor: sign_members(editor.omit_member("model.sig"), generate_private_key()),
        "unknown site",
    ),
    "high-s signature": (BundleEditor.negate_signature_s, "signature is invalid"),
    "expired": (
        lambda editor: editor.replace_json_value("manifest.json", "terms", "expires", value="2020-01-01T00:00:00Z"),
        "expired on",
    ),
    "another issuer": (
        lambda editor: editor.replace_json_value("manifest.json", "terms", "issuer", "name", value="x"),
        "another issuer",
    ),
    "unapproved": (
        lambda editor: editor.replace_json_value("manifest.json", "terms", "approvals", value=[]),
        "approvals",
    ),
    "newer format": (
        lambda editor: editor.replace_json_value("manifest.json", "format", value=99),
        "Upgrade segbridge",
    ),
    "unlisted field": (
        lambda editor: editor.replace_json_value("model.json", "plan", "grid", "cases", value=["a"]),
        "grid.cases",
    ),
    "huge network": (
        lambda editor: editor.replace_json_value("model.json", "plan", "network", "widths", 0, value=10**6),
        "1024",
    ),
    "huge patch": (
        lambda editor: editor.replace_json_value("model.json", "plan", "patch", value=[2**16, 2**16]),
        "too large",
    ),
    "wrong shape": (
        lambda editor: editor.transform_tensor(WEIGHTS_FILENAME, "classifier.bias", lambda array: array[1:]),
        "do not fit",
    ),
    "not finite": (
        lambda editor: editor.transform_tensor(WEIGHTS_FILENAME, "classifier.bias", lambda array: array * np.nan),
        "not finite",
    ),
    "free text": (
        lambda editor: editor.transform_tensor(WEIGHTS_FILENAME, "classifier.bias", np.copy, {"case": "a"}),
        "free text",
    ),
    "not a covariance": (
        lambda editor: editor.transform_tensor(BANK_FILENAME, "covariances", np.negative),
        "positive definite",
    ),
    "not tensors": (lambda editor: editor.replace_model_file(WEIGHTS_FILENAME, b"\x80\x04pickle"), "malformed"),
    "signed invalid ciphertext": (lambda editor: editor.sign_changes({BANK_MEMBER: b""}), "cannot be decrypted"),
    "ciphertext of another release": (
        lambda editor: editor.replace_json_value("manifest.json", "terms", "sequence", value=7),
        "cannot be decrypted",
    ),
    "misstated summary": (
        lambda editor: editor.replace_json_value("manifest.json", "summary", "smallest_pool", value=500),
        "misstates its model",
    ),
    "no summary": (lambda editor: editor.replace_json_value("manifest.json", "summary", value=None), "no summary"),
    "encryption not stated": (
        lambda editor: editor.replace_json_value("manifest.json", "terms", "encryption", value=None),
        "not those of a release",
    ),
}


@pytest.mark.parametrize("variant", INVALID_BUNDLES)
def test_invalid_bundle_is_rejected_without_modifying_the_site(sites, tmp_path, variant):
    build_variant, expected_message = INVALID_BUNDLES[variant]
    (tmp_path / "bad.bundle").write_bytes(build_variant(BundleEditor(sites)))
    initial_hashes = hash_directory(sites.target_directory)
    with pytest.raises(BundleError, match=expected_message):
        sites.target.fetch(tmp_path / "bad.bundle")
    assert hash_directory(sites.target_directory) == initial_hashes


def test_bundle_editor_produces_a_valid_bundle_for_a_valid_change(sites, tmp_path):
    (tmp_path / "good.bundle").write_bytes(
        BundleEditor(sites).replace_json_value("manifest.json", "terms", "limits", value="None.")
    )
    assert sites.target.fetch(tmp_path / "good.bundle").terms.limits == "None."
    (tmp_path / "good.bundle").write_bytes(BundleEditor(sites).transform_tensor(BANK_FILENAME, "means", np.negative))
    assert sites.target.fetch(tmp_path / "good.bundle").is_new


def test_single_bit_flip_is_rejected(sites):
    blob = sites.bundle.read_bytes()
    rng = np.random.default_rng(0)
    context = VerificationContext(sites.target.card, [sites.source.card], datetime.now(UTC), {})
    assert verify_bundle(blob, context).release_metadata.sequence_number == 1
    header_offsets = range(0, 12000, 7)
    trailer_offsets = range(len(blob) - 1600, len(blob), 23)
    for offset in (*header_offsets, *trailer_offsets, *rng.integers(len(blob), size=100)):
        corrupted = bytearray(blob)
        corrupted[offset] ^= 1 << rng.integers(8)
        with pytest.raises(BundleError):
            verify_bundle(bytes(corrupted), context)


def test_bundle_is_rejected_by_another_site_with_the_recipient_name(sites, tmp_path):
    same_name_target = Target.init(tmp_path / "same-name", name="south")
    same_name_target.trust(sites.source.card_path)
    with pytest.raises(BundleError, match="addressed to"):
        same_name_target.fetch(sites.bundle)


def test_repeated_fetch_installs_nothing_and_rollback_requires_allow_older(sites):
    second_bundle = sites.source.release(to="south", approved_by="officer").path
    assert [sites.target.fetch(second_bundle).is_new for _ in range(2)] == [True, False]
    with pytest.raises(BundleError, match="older than release 2"):
        sites.target.fetch(sites.bundle)
    assert sites.target.fetch(sites.bundle, allow_older=True).model.number == 2


def test_bundle_is_compatible_with_tar_and_model_signing(sites, tmp_path):
    directory = tmp_path / "unpacked"
    key_path = tmp_path / "key.pem"
    directory.mkdir()
    subprocess.run(["tar", "-xf", sites.bundle, "-C", directory], check=True)
    assert {path.name for path in directory.iterdir()} == {
        member.name for member in segbridge.inspect(sites.bundle).members
    }
    signature_path = (directory / "model.sig").rename(tmp_path / "model.sig")
    key_path.write_text(sites.source.card.signing_key)
    verifier = model_signing.verifying.Config().use_elliptic_key_verifier(public_key=key_path)
    verifier.verify(directory, signature_path)
    (directory / BANK_MEMBER).write_bytes(b"changed")
    with pytest.raises(ValueError, match="mismatch"):
        verifier.verify(directory, signature_path)


def test_mutated_bundle_is_rejected_within_memory_limit(sites):
    blob = sites.bundle.read_bytes()
    editor = BundleEditor(sites)
    context = VerificationContext(sites.target.card, [sites.source.card], datetime.now(UTC), {})
    offsets = st.one_of(st.integers(0, 12000), st.integers(0, len(blob)), st.integers(len(blob) - 2000, len(blob)))
    noise = st.one_of(st.binary(max_size=40), st.sampled_from([b"77777777777", b"[" * 5000, bytes(512), blob[:512]]))
    spliced_bundles = st.builds(
        lambda offset, removed_length, inserted: blob[:offset] + inserted + blob[offset + removed_length :],
        offsets,
        st.sampled_from([0, 1, 11, 512, 10**7]),
        noise,
    )
    repacked_bundles = st.lists(st.sampled_from(list(editor.members)), unique=True).map(
        lambda names: pack_archive({name: editor.members[name] for name in names})
    )
    envelope = st.recursive(
        st.none() | st.integers() | st.text(),
        lambda node: (
            st.lists(node) | st.dictionaries(st.sampled_from(["dsseEnvelope", "payload", "signatures", "sig"]), node)
        ),
    )
    bundles_with_invalid_envelope = envelope.map(
        lambda value: pack_archive(editor.members | {"model.sig": json.dumps(value).encode()})
    )

    @settings(max_examples=400, suppress_health_check=list(HealthCheck))
    @given(
        st.one_of(spliced_bundles, repacked_bundles, bundles_with_invalid_envelope).filter(
            lambda mutated: mutated != blob
        )
    )
    def assert_rejected(mutated):
        tracemalloc.start()
        try:
            for verify in (lambda: verify_bundle(mutated, context), lambda: check_integrity(mutated, None)):
                with pytest.raises(BundleError):
                    verify()
            assert tracemalloc.get_traced_memory()[1] < 3 * len(blob)
        finally:
            tracemalloc.stop()

    assert_rejected()


def test_oversized_file_is_rejected_without_being_read(sites, tmp_path):
    with (tmp_path / "huge.bundle").open("wb") as stream:
        stream.truncate(50 << 30)
    with pytest.raises(BundleError, match="at most"):
        sites.target.fetch(tmp_path / "huge.bundle")
