"""The record of the files that commands have written into an output directory."""

import collections
import contextlib
import hashlib
import json
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

MANIFEST_NAME = ".jboxseg-manifest.jsonl"


class FileVersion(NamedTuple):
    command: str
    source: str
    """Identifies the input that the file was computed from, or is empty."""
    digest: str


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Manifest:
    """An append-only log of file versions by relative name. Threads and processes can share it.

    A version is added before it is written, so the file on disk is a recorded version after a crash at any moment.
    """

    def __init__(self, directory: Path) -> None:
        self._path = directory / MANIFEST_NAME
        self._versions: dict[str, set[FileVersion]] = collections.defaultdict(set)
        self._read_offset = 0
        self._lock = threading.Lock()

    def get_versions(self, name: str) -> frozenset[FileVersion]:
        with self._lock:
            self._read_new_lines()
            return frozenset(self._versions.get(name, ()))

    def add_versions(self, versions: Iterable[tuple[str, FileVersion]]) -> None:
        with self._lock:
            self._read_new_lines()
            lines = "".join(
                json.dumps({"name": name, "command": new.command, "source": new.source, "sha256": new.digest}) + "\n"
                for name, new in versions
                if new not in self._versions[name]
            )
            if lines:
                with self._path.open("ab") as file:
                    has_unterminated_line = file.tell() > self._read_offset
                    file.write(b"\n" * has_unterminated_line + lines.encode())

    def _read_new_lines(self) -> None:
        """Skips lines that a crash or a full disk has truncated."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), self._path.open("rb") as file:
            file.seek(self._read_offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._read_offset += len(line)
                with contextlib.suppress(ValueError, KeyError, TypeError):
                    entry = json.loads(line)
                    self._versions[entry["name"]].add(FileVersion(entry["command"], entry["source"], entry["sha256"]))
