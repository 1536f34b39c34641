"""gRPC with mutual TLS between paired sites."""

import os

# gRPC's core logs every failed handshake. diagnosis.py reports those failures with their cause instead.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
