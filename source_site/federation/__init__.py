"""Federated training across source hospitals, with Flower's messages and strategies over mutual TLS."""

import logging
import os

# Flower reads these on import. By default it sends telemetry, checks for updates and installs packages.
os.environ.update(
    FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1", FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1"
)
logging.getLogger("flwr").disabled = True  # segbridge emits its own events.
