"""Reads the files that name the values or colours of masks."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jboxseg.errors import FileError
from jboxseg.formats.reading import read_lines
from jboxseg.structures.annotations import normalize_class_name, validate_class_names
from jboxseg.structures.classes import BACKGROUND

FILE_NAMES = ("labelmap.txt", "classes.txt", "class_names.txt", "_classes.csv")


class ClassList(NamedTuple):
    file: Path
    names: list[str]
    """The name of each stored value, from 0."""
    colors: dict[int, str]
    """The name of each colour, as 0xRRGGBB. Empty unless `file` is a label map."""


def find_class_list(mask_directories: Sequence[Path], box_classes: Sequence[str], root: Path) -> ClassList | None:
    """Returns the list in or beside `mask_directories`. `box_classes` are the classes that the export declares."""
    lists = list(filter(None, (_find_nearest_list(directory, box_classes, root) for directory in mask_directories)))
    for other in lists[1:]:
        if other[1:] != lists[0][1:]:
            raise FileError(other.file, f"differs from {lists[0].file}. Number the masks of all splits alike.")
    return lists[0] if lists else None


def _find_nearest_list(mask_directory: Path, box_classes: Sequence[str], root: Path) -> ClassList | None:
    directories = [mask_directory]
    if mask_directory.name.lower() in ("masks", "segmentationclass"):
        directories.append(mask_directory.parent)
    directories += [parent for parent in mask_directory.parents if parent.is_relative_to(root)]
    for directory in directories:
        for file in filter(Path.is_file, (directory / name for name in FILE_NAMES)):
            class_list = _read_class_list(file)
            # A list above the masks that equals the classes of the boxes is YOLO's, and does not number the masks.
            if directory == mask_directory or class_list.colors or class_list.names != list(box_classes):
                return class_list
    return None


def _read_class_list(file: Path) -> ClassList:
    if file.name == "labelmap.txt":
        colors = _read_colors(file)
        return ClassList(file, list(colors.values()), colors)
    names = list(filter(None, read_lines(file)))
    if file.suffix == ".csv":  # Roboflow: a header, then `value, name`.
        table = csv.reader((line.replace("\t", ",").replace(";", ",") for line in names), skipinitialspace=True)
        rows = [row for row in table if len(row) > 1 and row[0].strip().isdecimal()]
        if not rows or [int(row[0]) for row in rows] != list(range(len(rows))):
            raise FileError(file, "must list the values 0, 1, 2... in order, in rows such as `1, car`.")
        names = [row[1] for row in rows]
    validate_class_names(names)
    return ClassList(file, list(map(normalize_class_name, names)), {})


def _read_colors(file: Path) -> dict[int, str]:
    """Reads lines of `name:R,G,B`, as CVAT writes them."""
    colors: dict[int, str] = {}
    for number, line in enumerate(read_lines(file), 1):
        if line and not line.startswith("#"):
            match = re.match(r"(.+?):\s*(\d{1,3}),\s*(\d{1,3}),\s*(\d{1,3})\s*(:|$)", line)
            color = match and int(match[2]) << 16 | int(match[3]) << 8 | int(match[4])
            if match is None or color is None or color in colors:
                raise FileError(file, f"line {number} must be a name and a unique colour, such as car:0,0,142.")
            colors[color] = normalize_class_name(match[1])
    return {0: BACKGROUND} | colors
