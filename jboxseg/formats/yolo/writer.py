"""Writes a YOLO segmentation data set, as Ultralytics reads it: one polygon for each object."""

from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

import numpy as np
import yaml

from jboxseg.formats import outlines, writing
from jboxseg.formats.writing import OutputFile, OutputImage
from jboxseg.structures.annotations import ImageRecord, ObjectAnnotation, normalize_class_name
from jboxseg.structures.image_size import Size
from jboxseg.structures.shapes import Polygon, get_box_corners

FILE_NAMES = ("yolo/data.yaml",)
_BIAS = 1e-6
"""Added before rounding to six decimals, so that a reader that truncates to pixels does not lose one."""


def get_image_paths(record: ImageRecord) -> tuple[str, str]:
    """Returns the paths of the label file and of the image."""
    name = PurePosixPath(record.split, record.name)
    return f"yolo/labels/{name}.txt", f"yolo/images/{name}{record.image.suffix}"


def encode_files(images: Sequence[OutputImage], class_names: Sequence[str]) -> Iterator[OutputFile]:
    source_names = max((image.source.class_names for image in images if image.source), key=len, default=())
    numbers = {normalize_class_name(name): number for number, name in reversed(list(enumerate(source_names)))}
    names = [*source_names, *(name for name in writing.list_class_names(images, class_names) if name not in numbers)]
    numbers |= {name: number for number, name in enumerate(names) if number >= len(source_names)}
    for image in images:
        assert image.record is not None
        label_path, image_path = get_image_paths(image.record)
        annotations = (item.annotation for item in image.objects)
        yield label_path, "".join(_format_line(item, numbers[item.name], image.size) for item in annotations).encode()
        yield image_path, image.record.image

    splits = {image.split: f"images/{image.split}" for image in images}
    # Ultralytics requires both `train` and `val`.
    fallback = splits.get("train") or next(iter(splits.values()), "images")
    description = {"train": fallback, "val": fallback} | splits | {"names": dict(enumerate(names))}
    yield FILE_NAMES[0], yaml.safe_dump(description, allow_unicode=True, sort_keys=False).encode()


def _format_line(item: ObjectAnnotation, number: int, size: Size) -> str:
    """An object without an outline becomes a rectangle, because Ultralytics rejects boxes among polygons."""
    limit, polygons = np.array(size[::-1]), [part for part in item.parts if isinstance(part, Polygon)]
    if len(item.parts) == len(polygons) == 1 and len(points := polygons[0].points) > 2:
        is_traced = not np.array_equal(points, points.clip(0, limit))
    else:
        points, is_traced = get_box_corners(item.box), bool(item.parts)
    if is_traced and (patch := outlines.rasterize_parts(item.parts, size)).pixels.size:
        points = outlines.join_rings([polygon.points for polygon in outlines.trace_polygons(patch)])
    fractions = (points / limit + _BIAS).clip(0, 1).ravel().tolist()
    return f"{number}{' %.6f' * len(fractions) % tuple(fractions)}\n"
