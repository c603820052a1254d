"""The masks that `label` has written, by which they are recognized after a tool has dropped their marks.

An output directory has all its versions in one file. The cache has the latest versions of each image name, for the
commands that are given no path in that directory.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jboxseg.errors import UserError
from jboxseg.formats import paths
from jboxseg.io import cache
from jboxseg.io.files import check_keys, get_cache_directory, read_versioned_json, write_text
from jboxseg.structures.annotations import ImageRecord
from jboxseg.structures.image_size import Size
from jboxseg.structures.shapes import Bitmap, Box

FILE_NAME = "mask-history.json"
_FORMAT = 1
_MAX_CACHED_VERSIONS = 16
_DIGEST_BYTES = 2**16


class ModelMask(NamedTuple):
    name: str
    box: Box
    """The box that the mask was made from."""
    bitmap: Bitmap


class MaskVersion(NamedTuple):
    """The model-labelled masks of one image, from one call of `label`."""

    size: Size
    class_mask_digest: str
    """`compute_class_mask_digest` of its class PNG."""
    masks: tuple[ModelMask, ...]
    own_boxes: tuple[Box, ...] = ()
    """The boxes of the objects that were written with the user's outlines."""


def compute_class_mask_digest(values: np.ndarray, legend: Mapping[int, str]) -> str:
    """Returns a digest of the class name of each pixel, which is independent of how the classes are numbered."""
    flat = values.ravel()
    starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
    unique_values, indices = np.unique(flat[starts], return_inverse=True)
    names, ranks = np.unique([legend.get(value, "") for value in unique_values.tolist()], return_inverse=True)
    runs = np.column_stack([starts, ranks[indices]]).astype("<i8")
    return cache.compute_digest(repr((values.shape, names.tolist())).encode(), runs.tobytes())


def find_output_directory(path: Path) -> Path | None:
    """Returns the output directory of `label` that is or contains `path`."""
    return next((parent for parent in (path, *path.parents) if (parent / FILE_NAME).is_file()), None)


class MaskHistory:
    """The versions in the cache, and those of the output directories that contain one of `search_paths`."""

    def __init__(self, search_paths: Iterable[Path] = ()) -> None:
        self._stored: dict[str, list[Any]] = {}
        for directory in dict.fromkeys(filter(None, (find_output_directory(p.resolve()) for p in search_paths))):
            for key, entries in _read_file(directory / FILE_NAME).items():
                self._stored[key] = _append_entries(self._stored.get(key, []), entries)

    def list_versions(self, record: ImageRecord) -> list[MaskVersion]:
        """Returns the versions of the image of `record`, oldest first.

        If its file has none, as after a tool has encoded it again, these are the versions of all images of its name.
        """
        key = _get_key(record)
        entries = _append_entries(_read_cached_entries(key), self._stored.get(key, []))
        try:
            if len({entry[0] for entry in entries}) > 1:
                digest = _compute_image_digest(record.image)
                entries = [entry for entry in entries if entry[0] == digest] or entries
            return [_decode_version(entry[1:]) for entry in entries]
        except (ValueError, TypeError, AttributeError, LookupError) as error:
            raise UserError(f"The entry {key!r} of {FILE_NAME} is damaged ({error}). Restore the file.") from error

    def write_versions(self, directory: Path, versions: Iterable[tuple[ImageRecord, MaskVersion]]) -> None:
        """Adds `versions` to the cache, and writes them with all earlier ones into `directory`."""
        for record, version in versions:
            key, entry = _get_key(record), [_compute_image_digest(record.image), *_encode_version(version)]
            self._stored[key] = _append_entries(self._stored.get(key, []), [entry])
            cached = _read_cached_entries(key)
            if entry not in cached[-1:] and (cached or version.masks):
                write_text(_get_cache_path(key), json.dumps(_append_entries(cached, [entry])[-_MAX_CACHED_VERSIONS:]))
        content = {"format": _FORMAT, "images": self._stored}
        write_text(directory / FILE_NAME, json.dumps(content, separators=(",", ":")))


def _get_key(record: ImageRecord) -> str:
    """The name without the split and the affixes of an upload, since a tool may change both."""
    directory, separator, stem = record.name.rpartition("/")
    return directory + separator + paths.EXPORT_AFFIX.sub("", stem).replace(" ", "_")


def _compute_image_digest(path: Path) -> str:
    """Tells apart the images of one name, such as `train/1.png` and `val/1.png`, from the middle of each file."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _DIGEST_BYTES, 0) // 2)
        return cache.compute_digest(file.read(_DIGEST_BYTES))[:16]


def _append_entries(earlier: Sequence[Any], later: Sequence[Any]) -> list[Any]:
    return [*(entry for entry in earlier if entry not in later), *later]


def _read_file(path: Path) -> dict[str, list[Any]]:
    content = read_versioned_json(path, _FORMAT)
    check_keys(path, content, ("format", "images"))
    return content["images"]


def _get_cache_path(key: str) -> Path:
    name = cache.compute_digest(key.encode(errors="backslashreplace"))
    return get_cache_directory() / f"mask-history-{_FORMAT}" / name[:2] / f"{name}.json"


def _read_cached_entries(key: str) -> list[Any]:
    try:
        return json.loads(_get_cache_path(key).read_bytes())
    except (FileNotFoundError, ValueError):
        return []


def _encode_version(version: MaskVersion) -> list[Any]:
    masks = [[mask.name, list(mask.box), mask.bitmap.to_json()] for mask in version.masks]
    return [list(version.size), version.class_mask_digest, masks, list(map(list, version.own_boxes))]


def _decode_version(entry: Sequence[Any]) -> MaskVersion:
    (height, width), digest, masks, own_boxes = entry
    decoded = tuple(ModelMask(name, tuple(box), Bitmap.from_json(bitmap)) for name, box, bitmap in masks)
    return MaskVersion((height, width), digest, decoded, tuple(map(tuple, own_boxes)))
