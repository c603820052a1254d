"""The rows of `objects.csv` and `counts.csv`."""

import collections
from collections.abc import Sequence

import numpy as np

from jboxseg.reports.tables import format_csv
from jboxseg.structures.image_size import Size
from jboxseg.structures.instances import ImageInstances, Instance

FILE_NAMES = ("objects.csv", "counts.csv")
OBJECT_COLUMNS = (
    *("object", "class", "score", "x0", "y0", "x1", "y1", "area"),
    *("centroid_x", "centroid_y", "major_axis", "minor_axis", "angle", "touches_border"),
)


def format_object_rows(instances: Sequence[Instance], size: Size, class_names: Sequence[str]) -> list[list[str]]:
    """Returns `OBJECT_COLUMNS` for each object of one image. `class_names` are the names of labels 1 and up."""
    return [
        [str(number), class_names[instance.label - 1], f"{instance.score:.4f}", *_format_measures(instance, size)]
        for number, instance in enumerate(instances, 1)
    ]


def _format_measures(instance: Instance, size: Size) -> list[str]:
    """The axes and the angle are those of the ellipse that has the mask's second moments."""
    assert instance.bitmap is not None
    # Sums over vertical runs, so the cost does not depend on the area.
    columns, tops, bottoms = instance.bitmap.compute_column_spans().T
    lengths, centres = bottoms - tops, np.stack([columns + 0.5, (tops + bottoms) / 2])
    centroid = np.average(centres, 1, lengths)
    covariance = np.cov(centres, aweights=lengths, bias=True)
    covariance[1, 1] += np.average((lengths**2 - 1) / 12, weights=lengths)
    minor_axis, major_axis = 4 * np.sqrt(np.linalg.eigvalsh(covariance).clip(0))
    angle = round(np.degrees(np.arctan2(2 * covariance[0, 1], covariance[0, 0] - covariance[1, 1])) / 2, 2) % 180
    x0, y0, x1, y1 = map(int, instance.box)
    return [
        *map(str, (x0, y0, x1, y1, lengths.sum())),
        *(f"{value:.2f}" for value in (*centroid, major_axis, minor_axis, angle)),
        str(int(x0 == 0 or y0 == 0 or (y1 == size[0]) or (x1 == size[1]))),
    ]


def format_counts(instances: Sequence[Instance], class_count: int) -> list[str]:
    counts = collections.Counter(instance.label for instance in instances)
    return [str(counts[label]) for label in range(1, class_count + 1)]


def encode_object_tables(images: Sequence[ImageInstances], class_names: Sequence[str]) -> dict[str, bytes]:
    """Returns `objects.csv`, with a row for each object, and `counts.csv`, with a row for each image."""
    objects, counts = [["image", *OBJECT_COLUMNS]], [["image", *class_names]]
    for image in images:
        objects += ([image.file_name, *row] for row in format_object_rows(image.instances, image.size, class_names))
        counts.append([image.file_name, *format_counts(image.instances, len(class_names))])
    tables = zip(FILE_NAMES, (objects, counts), strict=True)
    return {name: format_csv(rows).encode(errors="backslashreplace") for name, rows in tables}
