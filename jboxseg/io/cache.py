"""Decoded arrays on disk, with one entry for each source file, so that an edit invalidates only its own entry."""

import hashlib
import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from jboxseg.errors import FileError
from jboxseg.io.files import get_cache_directory, write_bytes, write_text

_VERSION = 4
"""Increment it when an entry's layout, its metadata keys or their meanings change."""
Metadata = dict[str, Any]


class CachedArray(NamedTuple):
    """An array in the cache. It is memory-mapped on each use, so a data set holds no pixels and no open file."""

    path: Path
    shape: tuple[int, ...]
    dtype: str = "uint8"

    def load(self) -> np.ndarray:
        return np.memmap(self.path, self.dtype, "r", shape=self.shape)


class PngArray(NamedTuple):
    """A uint8 or uint16 array that is held as a PNG file's bytes, with the interface of `CachedArray`."""

    png: bytes
    shape: tuple[int, ...]

    def load(self) -> np.ndarray:
        return np.asarray(Image.open(io.BytesIO(self.png)))


def encode_png(plane: np.ndarray) -> bytes:
    """Encodes uint8 or uint16 `[h, w]` for a `PngArray`."""
    buffer = io.BytesIO()
    Image.fromarray(plane).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def compute_digest(*parts: bytes) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part)
    return hasher.hexdigest()[:32]


def get_file_signature(path: Path) -> tuple[str, int, int, int]:
    """Changes whenever the file does: `st_ctime` changes even if a tool restores the size and `st_mtime`."""
    try:
        status = path.stat()
    except OSError as error:
        raise FileError(path, f"cannot be read ({error.strerror}). Replace or remove it.") from error
    return str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def load_or_decode(
    key: tuple[Any, ...], decode: Callable[[], tuple[np.ndarray | None, Metadata]]
) -> tuple[CachedArray | None, Metadata]:
    """Returns the result of `decode`, which runs only if no complete entry has `key`. The metadata must be JSON."""
    name = compute_digest(repr((_VERSION, key)).encode(errors="backslashreplace"))
    array_path = get_cache_directory() / "data" / name[:2] / f"{name}.bin"
    metadata_path = array_path.with_suffix(".json")
    try:
        shape, dtype, metadata = json.loads(metadata_path.read_bytes())
        is_complete = shape is None or array_path.stat().st_size == np.prod(shape) * np.dtype(dtype).itemsize
    except (FileNotFoundError, ValueError):
        is_complete = False
    if not is_complete:
        array, metadata = decode()
        shape, dtype = (None, None) if array is None else (array.shape, array.dtype.name)
        if array is not None:
            write_bytes(array_path, array.tobytes())
        write_text(metadata_path, json.dumps([shape, dtype, metadata]))
    return (None if shape is None else CachedArray(array_path, tuple(shape), dtype)), metadata
