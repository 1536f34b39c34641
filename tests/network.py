"""A hospital's certificate authority, and TCP servers and relays on loopback."""

import ipaddress
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from segbridge import HospitalCertificates

PEM = serialization.Encoding.PEM


def create_certificate(subject, key, issuer, issuer_key, *, days=(-1, 365), is_authority=False, extensions=()):
    start, end = (datetime.now(UTC) + timedelta(days=day_offset) for day_offset in days)
    names = (x509.Name.from_rfc4514_string(f"CN={name}") for name in (issuer, subject))
    builder = x509.CertificateBuilder(*names, key.public_key(), x509.random_serial_number(), start, end)
    builder = builder.add_extension(x509.BasicConstraints(is_authority, None), critical=True)
    if not is_authority:
        builder = builder.add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
        )
    for extension in extensions:
        builder = builder.add_extension(extension, critical=True)
    return builder.sign(issuer_key, hashes.SHA256()).public_bytes(PEM)


class HospitalAuthority:
    """A root CA and an intermediate CA that issues site certificates."""

    def __init__(self, directory):
        self.directory = directory
        self.root_key = ec.generate_private_key(ec.SECP256R1())
        self.key = ec.generate_private_key(ec.SECP256R1())
        self.chain_path = directory / "chain.pem"
        self.renew_chain((-1, 365))

    def renew_chain(self, days):
        root = create_certificate("Hospital Root", self.root_key, "Hospital Root", self.root_key, is_authority=True)
        self.chain_path.write_bytes(
            create_certificate("Hospital CA", self.key, "Hospital Root", self.root_key, days=days, is_authority=True)
            + root
        )

    def issue_certificate(self, subject, days=(-1, 365)):
        key = rsa.generate_private_key(65537, 2048)
        files = HospitalCertificates(
            self.directory / f"{subject}.crt", self.directory / f"{subject}.key", self.chain_path
        )
        files.certificate.write_bytes(create_certificate(subject, key, "Hospital CA", self.key, days=days))
        files.key.write_bytes(key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
        return files


@contextmanager
def run_tcp_server(handle_connection):
    """Yield HOST:PORT of a server that passes each connection's socket to `handle_connection`."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError):
                handle_connection(self.request)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


def relay_connection(client, address, *, captured_bytes=None, max_bytes=float("inf"), stall=False):
    """Relay both directions. After `max_bytes` to the client, close the connection, or leave it open if `stall`."""
    with socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2]))) as server:

        def copy_bytes(source, sink, remaining_bytes):
            with suppress(OSError):
                while remaining_bytes > 0 and (data := source.recv(min(remaining_bytes, 65536))):
                    sink.sendall(data)
                    remaining_bytes -= len(data)
                    if captured_bytes is not None:
                        captured_bytes.extend(data)

        def forward_to_server():
            copy_bytes(client, server, float("inf"))
            with suppress(OSError):
                server.shutdown(socket.SHUT_RDWR)

        upstream_thread = threading.Thread(target=forward_to_server, daemon=True)
        upstream_thread.start()
        copy_bytes(server, client, max_bytes)
        if stall:
            upstream_thread.join(30)
        client.shutdown(socket.SHUT_RDWR)
