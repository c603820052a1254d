"""Shared by all readers: reading annotation files within limits, and collecting records and problems."""

import codecs
import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from lxml import etree

from jboxseg.errors import FileError
from jboxseg.formats import paths
from jboxseg.formats.history import MaskHistory
from jboxseg.formats.paths import ImageEntry, ImageIndex
from jboxseg.structures.annotations import AnnotationSet, ImageRecord, ObjectTable, Problem

MAX_BYTES = 2**30
_PARSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, etree.LxmlError, yaml.YAMLError)


def read_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise FileError(path, f"over the limit of {MAX_BYTES // 2**30} GiB for one annotation file. Split it.")
        return path.read_bytes()
    except OSError as error:
        raise FileError(path, f"cannot be read ({error.strerror}). Replace or remove it.") from error


def get_content_signature(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise FileError(path, "not UTF-8 text. Save it as UTF-8.") from error


def read_lines(path: Path) -> list[str]:
    return [line.strip() for line in read_text(path).splitlines()]


def parse_xml_incrementally(path: Path, **options: Any) -> Iterator[tuple[str, Any]]:
    """Returns the events of `lxml.etree.iterparse`, with entities unresolved."""
    content = io.BytesIO(read_bytes(path).removeprefix(codecs.BOM_UTF8).lstrip())
    return etree.iterparse(content, resolve_entities=False, remove_comments=True, **options)


def iterate_xml_elements(path: Path, *tags: str) -> Iterator[Any]:
    """Yields each element with one of `tags`, and clears it when the next is requested."""
    for _, element in parse_xml_incrementally(path, tag=tags):
        if element.getroottree().docinfo.internalDTD is not None:
            raise FileError(path, "XML with a DOCTYPE is refused, since it can define entities. Remove that line.")
        yield element
        element.clear()


class AnnotationCollector:
    """Collects a reader's records, and continues after an invalid file so that all problems are reported together."""

    def __init__(self, image_index: ImageIndex, history: MaskHistory | None = None, is_partial: bool = False) -> None:
        self.image_index, self.history = image_index, history or MaskHistory()
        self.is_partial = is_partial
        """The export is expected to cover only some of the images."""
        self.annotations = AnnotationSet()

    @contextlib.contextmanager
    def catch_errors(self, file: Path, location: str = "") -> Iterator[None]:
        """Converts an error that malformed content raises within the block to a fatal problem."""
        try:
            yield
        except FileError as error:
            self.annotations.problems.append(Problem(error.file, error.message))
        except RecursionError:
            self.annotations.problems.append(Problem(str(file), "nested too deeply to be an annotation file."))
        except _PARSE_ERRORS as error:
            reason = f"{error} is missing" if isinstance(error, KeyError) else " ".join(str(error).split())[:200]
            self.annotations.problems.append(
                Problem(str(file), f"{location}cannot be read: {reason}. Correct or export it again.")
            )

    def add_warning(self, file: Path, message: str) -> None:
        self.annotations.problems.append(Problem(str(file), message, fatal=False))

    def get_split(self, file: Path) -> str:
        """Returns the split that the directories of an annotation file name, or an empty string."""
        if file.is_relative_to(self.image_index.root):
            return paths.parse_path(file.relative_to(self.image_index.root).as_posix())[0]
        return paths.match_split_directory(file.parent.name)

    def get_sibling_name(self, file: Path, listed: str) -> str:
        """Returns the path of an image that is named after the annotation `file`, with the suffix of `listed`."""
        is_inside = file.parent != self.image_index.root and file.is_relative_to(self.image_index.root)
        directory = file.parent.name if is_inside or not paths.find_split_name(file.parent.name) else "."
        return f"{directory}/{file.stem}{Path(listed).suffix}"

    def find_image(self, file: Path, *spellings: str, split: str = "") -> ImageEntry:
        """Returns the image of the first of `spellings` that matches one. Raises `FileError` if none does."""
        for spelling in spellings:
            if entry := self.image_index.find_image(spelling, file, split):
                return entry
        subject = f"its {split} image" if split else "its image"
        raise FileError(
            file, f"{subject} {spellings[0]!r} is not in {self.image_index.root}. Add it, or correct data.root."
        )

    def add_record(self, entry: ImageEntry, objects: ObjectTable, split: str = "") -> None:
        record = ImageRecord(entry.name, entry.path, split or entry.split or "train", objects=objects)
        self.annotations.records.append(record)
