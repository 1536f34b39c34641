"""The directory of the service's state files."""

from pathlib import Path

from protocol.site.directory import Site


def get_state_directory(site: Site) -> Path:
    """Return the directory of the heartbeat and the drift state."""
    return site.root / "node"
