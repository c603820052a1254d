"""Validates annotated objects against their image, and converts them to boxes and masks."""

import numpy as np

from jboxseg.data.masks import map_names_to_labels
from jboxseg.errors import FileError
from jboxseg.formats.outlines import rasterize_parts
from jboxseg.structures.annotations import IGNORED, ObjectTable
from jboxseg.structures.boxes import Boxes
from jboxseg.structures.classes import Classes
from jboxseg.structures.image_size import Size
from jboxseg.structures.shapes import Patch, Polygon

MAX_INSTANCE_ID = np.iinfo(np.uint16).max
_MAX_OVERSHOOT = 0.25
"""A box that exceeds the image's border by this fraction of the image's side is assumed to be in other units."""
_MAX_ROUNDING_ERROR = 0.51
"""A box that exceeds the border by at most this many pixels is clipped without a note."""


def convert_to_boxes(objects: ObjectTable, size: Size, classes: Classes) -> tuple[Boxes, list[str]]:
    """Returns the boxes of `classes`, in an order independent of the file's, and a note for each kind of repair."""
    limit = np.array(size[::-1])
    corners = _scale_corners(objects, size)
    overshoot = np.maximum(-corners, corners - limit)
    is_near = (overshoot <= _MAX_OVERSHOOT * limit + 2).all((1, 2))
    if not is_near.all():
        box = objects.corners[~is_near][0].round(3).tolist()
        units = "fractions of its size" if objects.fractions else "its pixels"
        raise FileError(objects.file, f"the box {box} is far outside its {size[1]}x{size[0]} image. Give {units}.")
    if len(corners) and corners.max() <= 1 < limit.min() and (corners % 1).any() and not objects.fractions:
        raise FileError(objects.file, "its boxes all lie in the first pixel. Give pixels, not fractions.")

    clipped = np.sort(corners, axis=1).clip(0, limit)
    is_empty = (clipped[:, 0] == clipped[:, 1]).any(1)
    repairs = {
        "had their corners swapped, and were sorted": (corners[:, 0] > corners[:, 1]).any(1),
        "passed the image's border, and were clipped": (overshoot > _MAX_ROUNDING_ERROR).any((1, 2)),
        "have no area, and were left out": is_empty,
    }
    labels_by_name = map_names_to_labels(classes)
    labels = np.array([labels_by_name.get(name, 0) for name in objects.names], int)
    rows = np.column_stack([clipped.reshape(-1, 4), labels, objects.loose, [bool(parts) for parts in objects.parts]])
    indices = np.flatnonzero(~is_empty & np.isin(labels, np.flatnonzero(classes.boxed)))
    notes = [f"{applies.sum()} of its boxes {repair}." for repair, applies in repairs.items() if applies.any()]
    return Boxes.from_rows(rows).take(indices[np.lexsort(rows[indices].T)]), notes


def find_ignored_boxes(objects: ObjectTable, size: Size) -> np.ndarray:
    """float32 `[n, 4]`: the corners of the objects of the class `ignore` that have no outline."""
    rows = [row for row, name in enumerate(objects.names) if name == IGNORED and not objects.parts[row]]
    return np.sort(_scale_corners(objects, size)[rows], axis=1).clip(0, size[::-1]).reshape(-1, 4).astype(np.float32)


def _scale_corners(objects: ObjectTable, size: Size) -> np.ndarray:
    """`[n, 2, 2]`, in pixels."""
    return objects.corners.reshape(-1, 2, 2) * (np.array(size[::-1]) if objects.fractions else 1)


def rasterize_object(objects: ObjectTable, row: int, size: Size) -> Patch:
    """The union of one object's parts, whatever other objects cover it. `objects` must be in pixels."""
    check_outline_range(objects, row, size)
    return rasterize_parts(objects.parts[row], size)


def check_outline_range(objects: ObjectTable, row: int, size: Size) -> None:
    polygons = (part for part in objects.parts[row] if isinstance(part, Polygon))
    if not all((np.abs(polygon.points) <= 2 * max(size) + 2).all() for polygon in polygons):
        raise FileError(objects.file, f"a polygon is far outside its {size[1]}x{size[0]} image.")


def rasterize_objects(objects: ObjectTable, size: Size, classes: Classes, numbered: bool = False) -> np.ndarray:
    """The uint8 labels of all outlines or, if `numbered`, their uint16 instance ids.

    Within a layer the smaller object is on top, whatever the file's order.
    """
    labels_by_name = map_names_to_labels(classes)
    areas = np.abs(np.prod(objects.corners[:, 2:] - objects.corners[:, :2], axis=1))
    objects = objects.convert_to_pixels(size)
    mask = np.zeros(size, np.uint16 if numbered else np.uint8)
    for row in sorted(range(len(areas)), key=lambda row: (objects.layers[row], -areas[row], objects.names[row])):
        patch = rasterize_object(objects, row, size)
        value = 1 + row % MAX_INSTANCE_ID if numbered else labels_by_name.get(objects.names[row], 0)
        mask[patch.window][patch.pixels] = value
    return mask


def are_all_outlined(objects: ObjectTable, classes: Classes, default: bool) -> bool:
    """Whether every object of `classes` has an outline. Returns `default` if there is no such object."""
    names = set(classes.names)
    has_outline = [bool(parts) for name, parts in zip(objects.names, objects.parts, strict=True) if name in names]
    return all(has_outline) if has_outline else default


def serialize_for_digest(objects: ObjectTable) -> list[bytes]:
    parts = [part for shapes in objects.parts for part in shapes]
    layout = [
        [len(part.points) if isinstance(part, Polygon) else part[:3] for part in shapes] for shapes in objects.parts
    ]
    header = repr((objects.names, objects.layers, objects.loose, objects.fractions, layout))
    return [
        header.encode(errors="backslashreplace"),
        objects.corners.tobytes(),
        *(part.points.tobytes() if isinstance(part, Polygon) else part.counts for part in parts),
    ]
