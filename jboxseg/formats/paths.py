"""Finds the image that an annotation refers to, however its path is spelled, and the split that a path names."""

import collections
import itertools
import re
import unicodedata
import urllib.parse
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from jboxseg.errors import FileError
from jboxseg.io.images import SUFFIXES

_SPLIT = r"(train|val|test)(?:ing|id|idation)?(?:[-_ ]?\d{4})?"
_CONTENT = r"obj|data|dataset|set|split|images?|imgs?|photos|frames|labels?|masks?|gt|annot|annotations"
_SPLIT_DIRECTORY = re.compile(rf"(?:(?:{_CONTENT})[-_ ])?{_SPLIT}(?:[-_ ]?(?:{_CONTENT})){{0,2}}", re.IGNORECASE)
_SPLIT_WORD = re.compile(rf"(?<![a-z]){_SPLIT}(?:set)?(?![a-z])", re.IGNORECASE)
_VALIDATION_SYNONYM = re.compile(rf"(?:dev|eval|evaluation)(?:[-_ ]?(?:{_CONTENT}))?", re.IGNORECASE)
_GENERIC_DIRECTORY = re.compile(
    r"images?|jpegimages|photos|labels?|labeltxt|annotations|masks?|segmentationclass|default", re.IGNORECASE
)
EXPORT_AFFIX = re.compile(r"^[0-9a-f]{8}-|_(?:jpe?g|png)\.rf\.\w+$", re.IGNORECASE)
"""Label Studio's prefix and Roboflow's suffix."""


def find_split_name(text: str) -> str:
    """Returns the split that a file or subset name mentions, as in `instances_val2017`, or an empty string."""
    names = {word.lower() for word in _SPLIT_WORD.findall(text)}
    return names.pop() if len(names) == 1 else "val" if _VALIDATION_SYNONYM.fullmatch(text) else ""


def match_split_directory(name: str) -> str:
    """Returns the split if `name` consists of a split's name and generic words only, or else an empty string."""
    return match[1].lower() if (match := _SPLIT_DIRECTORY.fullmatch(name)) else ""


def parse_path(path: str) -> tuple[str, tuple[str, ...]]:
    """Returns the split that the directories of `path` name, and the components that identify the image."""
    *directories, file_name = re.split(r"[/\\]+", unicodedata.normalize("NFC", path.strip()))
    split, parts = "", []
    for directory in directories:
        if name := match_split_directory(directory):
            split = name
        elif not split and _VALIDATION_SYNONYM.fullmatch(directory) and not _is_absolute(path):
            split = "val"
        elif directory.strip(".") and not _GENERIC_DIRECTORY.fullmatch(directory):
            parts.append(directory)
    stem, dot, suffix = file_name.rpartition(".")
    return split, (*parts, stem if dot and f".{suffix.lower()}" in SUFFIXES else file_name)


def _is_absolute(path: str) -> bool:
    return bool(PureWindowsPath(path.strip()).anchor)


def count_common_parts(paths: Sequence[tuple[str, ...]]) -> int:
    """Returns the number of leading components that all `paths` share."""
    return sum(1 for _ in itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False)))


class ImageEntry(NamedTuple):
    path: Path
    split: str
    """The split that its directories name, or an empty string."""
    name: str
    parts: tuple[str, ...]
    """As returned by `parse_path`."""


class ImageIndex:
    """The images under `root`, looked up by the longest suffix of a listed path that matches one."""

    def __init__(self, root: Path, paths: Sequence[Path]) -> None:
        self.root = root
        parsed = [parse_path(path.relative_to(root).as_posix()) for path in paths]
        common_count = count_common_parts([parts[:-1] for _, parts in parsed])
        self.entries = [
            ImageEntry(path, split, "/".join(parts[common_count:]), parts)
            for path, (split, parts) in zip(paths, parsed, strict=True)
        ]
        self._splits = {entry.split for entry in self.entries}
        self._directories = {directory for entry in self.entries for directory in entry.parts[:-1]}
        self._by_suffix = collections.defaultdict(list)
        self._by_original_stem = collections.defaultdict(list)
        for entry in self.entries:
            for start in range(len(entry.parts)):
                self._by_suffix[entry.parts[start:]].append(entry)
            for stem in {entry.parts[-1], EXPORT_AFFIX.sub("", entry.parts[-1])}:
                self._by_original_stem[stem.casefold()].append(entry)

    def find_image(self, listed: str, referrer: Path, split: str = "") -> ImageEntry | None:
        """Returns the image that the file `referrer`, which belongs to `split`, refers to as `listed`.

        An image in another split's directory, or in another directory than `listed` names, does not match.
        """
        for spelling in dict.fromkeys((listed, urllib.parse.unquote(listed, errors="surrogateescape"))):
            if entry := self._find_spelling(spelling, referrer, split):
                return entry
        return None

    def _find_spelling(self, listed: str, referrer: Path, split: str) -> ImageEntry | None:
        listed_split, parts = parse_path(listed)
        # An absolute path comes from another machine, where a directory such as `test` need not be a split.
        required_split = listed_split if listed_split and not _is_absolute(listed) else split * (split in self._splits)
        directory = parts[-2] if len(parts) > 1 and parts[-2] in self._directories else None

        def is_compatible(entry: ImageEntry) -> bool:
            is_in_split = not required_split or entry.split in ("", required_split)
            return is_in_split and (directory is None or directory in entry.parts[:-1])

        groups = [self._by_suffix.get(parts[start:], ()) for start in range(len(parts))]
        groups.append(self._by_original_stem.get(parts[-1].casefold(), ()))
        matches: list[ImageEntry] = next(filter(None, (list(filter(is_compatible, group)) for group in groups)), [])
        for compute_rank in (
            lambda entry: listed.lower().endswith(entry.path.suffix.lower()),
            lambda entry: entry.split == (listed_split or split),
            lambda entry: entry.name == "/".join(parts),
            lambda entry: count_common_parts([entry.path.parent.parts, referrer.parent.parts]),
        ):
            if len(matches) > 1:
                best_rank = max(map(compute_rank, matches))
                matches = [entry for entry in matches if compute_rank(entry) == best_rank]
        if len(matches) > 1:
            first, second = matches[0].path, matches[1].path
            raise FileError(referrer, f"{listed!r} could mean {first} or {second}. Rename or remove one.")
        return matches[0] if matches else None
