"""`split.json`: the images that a run trained on, and those that it held out."""

from pathlib import Path
from typing import NamedTuple

from jboxseg.io.files import check_keys, read_versioned_json, write_json
from jboxseg.io.images import FULL_INTENSITY_MAX
from jboxseg.structures.annotations import ImageRecord

SPLIT_FILE = "split.json"
SPLIT_NAMES = ("train", "val", "test", "excluded")
_FORMAT = 1


class StoredSplit(NamedTuple):
    images: dict[str, dict[str, str]]
    """For each of `SPLIT_NAMES`, the file digest of each image key, in the order of the data set."""
    intensity_max: int
    """`Dataset.intensity_max`."""
    is_legacy: bool = False
    """The run was started in formats 1 to 4."""


LEGACY_SPLIT = StoredSplit({}, FULL_INTENSITY_MAX, is_legacy=True)
"""Formats 1 to 4 stored no split, so it is computed again with their rule."""


def get_image_key(record: ImageRecord) -> str:
    """Unique within a data set, independent of its directory, and valid in JSON whatever the file name's bytes."""
    return f"{record.split}/{record.name}".encode(errors="backslashreplace").decode()


def write_split(workdir: Path, split: StoredSplit) -> None:
    content = {"format": _FORMAT, "legacy": split.is_legacy, "intensity_max": split.intensity_max}
    write_json(workdir / SPLIT_FILE, content | split.images)


def read_split(workdir: Path) -> StoredSplit:
    """The split of an existing run, or `LEGACY_SPLIT` if it stores none."""
    if not (path := workdir / SPLIT_FILE).is_file():
        return LEGACY_SPLIT
    content = read_versioned_json(path, _FORMAT)
    check_keys(path, content, ["format", "legacy", "intensity_max", *SPLIT_NAMES])
    return StoredSplit({name: content[name] for name in SPLIT_NAMES}, content["intensity_max"], content["legacy"])
