"""An append-only sequence of numbered directories."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from shared.storage.atomic import open_atomic_directory, write_atomically


@dataclass(frozen=True)
class VersionedDirectoryStore:
    """The directories 0001, 0002 and so on under `root`, each of which is created atomically."""

    root: Path

    def list_versions(self) -> list[int]:
        """Return the existing version numbers in ascending order."""
        return sorted(int(path.name) for path in self.root.glob("*") if path.name.isdecimal())

    def get_path(self, version: int) -> Path:
        """Return the directory of `version`, which need not exist."""
        return self.root / f"{version:04d}"

    def append(self, build_files: Callable[[int], Mapping[str, bytes]]) -> int:
        """Create the next version from `build_files(version)`, the contents by file name, and return its number."""
        self.root.mkdir(exist_ok=True)
        with FileLock(self.root / ".lock"):
            version = max(self.list_versions(), default=0) + 1
            with open_atomic_directory(self.get_path(version)) as directory:
                for file_name, data in build_files(version).items():
                    write_atomically(directory / file_name, data)
        return version
