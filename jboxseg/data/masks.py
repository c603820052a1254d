"""Converts stored mask values to labels, and finds the regions and boxes of their objects."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from jboxseg.errors import FileError
from jboxseg.formats.mask_files import INSTANCE_BASE, get_class_value
from jboxseg.structures.annotations import IGNORED, MaskFile
from jboxseg.structures.boxes import Boxes
from jboxseg.structures.classes import IGNORE, Classes
from jboxseg.structures.masks import find_unique_values


class Regions(NamedTuple):
    """The objects of a mask file: its numbered instances, and the connected regions of the remaining pixels."""

    ids: np.ndarray
    """int32 `[h, w]`: 1 + the row in `boxes`, or 0 outside all regions."""
    boxes: Boxes


def map_names_to_labels(classes: Classes) -> dict[str, int]:
    """The label of each name that is not background."""
    return {name: label for label, name in enumerate(classes.names, 1)} | {IGNORED: IGNORE}


def convert_to_labels(values: np.ndarray, file: MaskFile, classes: Classes) -> np.ndarray:
    """Returns uint8 labels. A class that is not in `classes` becomes background."""
    labels_by_name = map_names_to_labels(classes)
    unique_values = find_unique_values(values)
    if unique_values.dtype.kind == "f" or unique_values[0] < 0 or unique_values[-1] >= 1 << 24:
        raise FileError(file.path, "mask values must be whole numbers from 0. Save it as a PNG.")
    table = np.zeros(int(unique_values[-1]) + 1, np.uint8)
    for value in unique_values.tolist():
        key = value if file.colors else get_class_value(value, file.legend)
        if key not in file.legend:
            subject = f"colour {value >> 16},{value >> 8 & 255},{value & 255}" if file.colors else f"value {value}"
            remedy = "Add it to the class list, where line n names value n from 0"
            if file.path.suffix.lower() in (".jpg", ".jpeg"):
                remedy = "JPEG blurs values; export the masks as PNG"
            elif file.colors:
                remedy = "Add it to labelmap.txt"
            raise FileError(file.path, f"{subject} belongs to no class. {remedy}.")
        table[value] = labels_by_name.get(file.legend[key], 0)
    return table[values]


def find_regions(labels: np.ndarray, instances: np.ndarray | None, classes: Classes) -> Regions:
    """Finds the regions of the boxed classes. If there are `instances`, a region without an id is a loose group."""
    is_boxed = np.zeros(IGNORE + 1, bool)
    is_boxed[: len(classes.boxed)] = classes.boxed
    ids = np.zeros(labels.shape, np.int32)
    rows: list[list[float]] = []
    remaining = np.where(is_boxed[labels], labels, 0)
    if instances is not None:
        numbered = np.where((instances >= INSTANCE_BASE) & (remaining > 0), instances, 0)
        for value, window in enumerate(ndimage.find_objects(numbered), 1):
            if window:
                inside = numbered[window] == value
                rows.append([*_get_corners(window), labels[window][inside][0], False, True])
                ids[window][inside] = len(rows)
        remaining[numbered > 0] = 0
    for label, window in enumerate(ndimage.find_objects(remaining), 1):
        if window:
            components, _ = ndimage.label(remaining[window] == label, np.ones((3, 3)))
            np.copyto(ids[window], components + len(rows), where=components > 0)
            rows += [
                [*_get_corners(part, window[1].start, window[0].start), label, instances is not None, True]
                for part in ndimage.find_objects(components)
            ]
    return Regions(ids, Boxes.from_rows(rows))


def _get_corners(window: tuple[slice, ...], left: int = 0, top: int = 0) -> list[float]:
    return [left + window[1].start, top + window[0].start, left + window[1].stop, top + window[0].stop]
