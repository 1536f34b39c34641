"""Preserve a file that an output would replace."""

from pathlib import Path

from shared.storage.digests import compute_file_sha256


def move_to_backup(path: Path) -> None:
    """Move a file into earlier/ beside it, under a name that only the same contents can have."""
    (path.parent / "earlier").mkdir(exist_ok=True)
    path.replace(path.parent / "earlier" / f"{compute_file_sha256(path)[:12]}-{path.name}")
