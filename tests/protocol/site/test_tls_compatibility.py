"""Hospital certificates that gRPC can and cannot use."""

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from protocol.site.keys import encode_private_key
from segbridge import HospitalCertificates, SiteError, Source, Target, TransportError
from tests.network import HospitalAuthority, create_certificate, run_tcp_server

SERVER_AUTH = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
CLIENT_AUTH = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])
KEY_AGREEMENT = x509.KeyUsage(*(index == 4 for index in range(9)))
UNKNOWN_EXTENSION = x509.UnrecognizedExtension(x509.ObjectIdentifier("1.2.3.4"), b"\x05\x00")


def issue_certificate(authority, name, curve=ec.SECP256R1, **options):
    key = ec.generate_private_key(curve())
    files = HospitalCertificates(
        authority.directory / f"{name}.crt", authority.directory / f"{name}.key", authority.chain_path
    )
    files.certificate.write_bytes(create_certificate(name, key, "Hospital CA", authority.key, **options))
    files.key.write_bytes(encode_private_key(key))
    return files


@pytest.mark.parametrize(
    ("site_class", "options", "expected_message"),
    [
        (Source, {"curve": ec.SECP521R1}, "secp521r1"),
        (Target, {"curve": ec.BrainpoolP256R1}, "brainpoolP256r1"),
        (Source, {"extensions": [SERVER_AUTH]}, "usage clientAuth"),
        (Target, {"extensions": [SERVER_AUTH]}, "usage clientAuth"),
        (Source, {"extensions": [CLIENT_AUTH]}, "usage serverAuth"),
        (Target, {"extensions": [KEY_AGREEMENT]}, "digitalSignature"),
        (Source, {"extensions": [UNKNOWN_EXTENSION]}, "gRPC rejects"),
        (Target, {"extensions": [UNKNOWN_EXTENSION]}, "gRPC rejects"),
        (Target, {"days": (-9, -2)}, "valid only from"),
    ],
)
def test_init_rejects_unusable_certificate(tmp_path, site_class, options, expected_message):
    files = issue_certificate(HospitalAuthority(tmp_path), "north", **options)
    with pytest.raises(SiteError, match=expected_message):
        site_class.init(tmp_path / "site", name="north", tls=files)
    assert not (tmp_path / "site").exists()


def test_p384_and_client_only_certificates_connect_and_unusable_renewal_is_diagnosed(tmp_path):
    authority = HospitalAuthority(tmp_path)
    source = Source.init(tmp_path / "s", name="north", tls=issue_certificate(authority, "north", ec.SECP384R1))
    client_files = issue_certificate(authority, "south", extensions=[CLIENT_AUTH])
    target = Target.init(tmp_path / "t", name="south", tls=client_files)
    source.trust(target.card_path)
    target.trust(source.card_path)
    with source.serve("127.0.0.1:0") as address:
        with pytest.raises(TransportError, match="no current release"):
            target.fetch(address)
        issue_certificate(authority, "south", extensions=[SERVER_AUTH])
        with pytest.raises(SiteError, match="usage clientAuth"):
            target.fetch(address)
    issue_certificate(authority, "north", ec.SECP521R1)
    with pytest.raises(SiteError, match="secp521r1"), source.serve("127.0.0.1:0"):
        pass


def test_health_check_bypasses_proxy(tmp_path):
    source = Source.init(tmp_path, name="north")
    proxy_connections = []
    with run_tcp_server(proxy_connections.append) as proxy_address:
        (tmp_path / "site.toml").write_text(f'proxy = "http://{proxy_address}"')
        with source.serve("127.0.0.1:0") as address:
            source.check_health(address)
    assert not proxy_connections
