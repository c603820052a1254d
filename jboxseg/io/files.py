"""Atomic file writes, subject to the active `io.guard.guard_outputs`, and reads of versioned JSON files."""

import contextlib
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import platformdirs

from jboxseg.errors import UserError
from jboxseg.io.guard import find_guard
from jboxseg.io.manifest import compute_file_digest


def get_cache_directory() -> Path:
    """Returns the directory of decoded images and compiled programs, which is safe to delete between runs."""
    return Path(os.environ.get("JBOXSEG_CACHE") or platformdirs.user_cache_dir("jboxseg")).absolute()


@contextlib.contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which is renamed to `path` if the block succeeds and the guard of `path` allows it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield temporary_path
        if guarded := find_guard(path, get_cache_directory()):
            guard, name = guarded
            guard.record_version(name, compute_file_digest(temporary_path))
            if not guard.request_replacement(name):
                return
        temporary_path.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)  # ENOSPC has no file name.
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_file(path: Path) -> None:
    """Deletes `path`, if it exists and its guard allows it."""
    guarded = find_guard(path, get_cache_directory())
    if guarded is None or guarded[0].request_replacement(guarded[1]):
        path.unlink(missing_ok=True)


def copy_file(source: Path, path: Path) -> None:
    with replace_atomically(path) as temporary_path:
        shutil.copyfile(source, temporary_path)


def link_file(target: Path, path: Path) -> None:
    """Makes `path` a relative symbolic link to `target`, or a copy where the file system has no links.

    A link holds no data, so an existing one is replaced whatever the guard has recorded.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_symlink():
        path.unlink()
    try:
        path.symlink_to(os.path.relpath(target, path.parent.resolve()))
    except (OSError, ValueError):
        copy_file(target, path)


class JsonLinesWriter:
    """Replaces the file `path` with `rows`, and then appends one row at a time."""

    def __init__(self, path: Path, rows: Iterable[Any]) -> None:
        content = b"".join(map(_encode_row, rows))
        self._path, self._hash = path, hashlib.sha256(content)
        self._guarded = find_guard(path, get_cache_directory())
        write_bytes(path, content)

    def append_row(self, row: Any) -> None:
        line = _encode_row(row)
        self._hash.update(line)
        if self._guarded:
            guard, name = self._guarded
            guard.record_version(name, self._hash.hexdigest())
        with self._path.open("ab") as file:
            file.write(line)


def _encode_row(row: Any) -> bytes:
    return json.dumps(row).encode() + b"\n"


def write_bytes(path: Path, content: bytes) -> None:
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def read_versioned_json(path: Path, version: int) -> dict[str, Any]:
    """Reads a JSON object whose key `format` is at most `version`."""
    try:
        stored = json.loads(path.read_bytes())
        stored_version = int(stored["format"])
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged, or jboxseg did not write it ({error}).") from error
    if stored_version > version:
        raise UserError(f"{path} has format {stored_version}, but this release reads up to {version}. Upgrade jboxseg.")
    return stored


def check_keys(path: Path, actual: Iterable[str], expected: Iterable[str]) -> None:
    """Raises a `UserError` that names the keys that the file `path` lacks, and those that are unknown."""
    actual, expected = set(actual), set(expected)
    problems = [
        f"{kind} keys {', '.join(sorted(keys)[:10])}" + (f" and {len(keys) - 10} more" if len(keys) > 10 else "")
        for kind, keys in (("missing", expected - actual), ("unknown", actual - expected))
        if keys
    ]
    if problems:
        raise UserError(f"{path} has {'; '.join(problems)}. Restore the file that jboxseg wrote.")
