"""Reads Label Studio's JSON export: rectangles, polygons, vectors, ellipses, brushes and bitmasks."""

import collections
import json
import re
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jboxseg.errors import FileError
from jboxseg.formats import grouping, marks, mask_files, paths
from jboxseg.formats.label_studio import brush
from jboxseg.formats.reading import AnnotationCollector, get_content_signature, read_bytes
from jboxseg.io.images import SUFFIXES, resize_mask
from jboxseg.structures import shapes
from jboxseg.structures.annotations import ImageSource, ObjectAnnotation, ObjectSource, ObjectTable
from jboxseg.structures.image_size import Size
from jboxseg.structures.shapes import Bitmap, Patch, Polygon, Shape

_CURVE_SEGMENTS = 16


def read_annotations(files: Sequence[Path], collector: AnnotationCollector) -> None:
    for file in files:
        with collector.catch_errors(file):
            signature = get_content_signature(file)
            for index, task in enumerate(read_tasks(file)):
                if "data" not in task:
                    raise FileError(file, "this is Label Studio's JSON-MIN or storage format. Export it as JSON.")
                with collector.catch_errors(file, f"task {task.get('id')} "):
                    _read_task(file, task, ImageSource("label_studio", "", index, signature, task.get("id")), collector)


def read_tasks(file: Path) -> list[dict[str, Any]]:
    tasks = json.loads(read_bytes(file))
    return tasks if isinstance(tasks, list) else [tasks]


def select_annotation(task: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the ground truth, or else the latest annotation that was submitted."""
    submitted = [annotation for annotation in task.get("annotations", ()) if not annotation.get("was_cancelled")]
    return max(
        reversed(submitted),
        key=lambda entry: (bool(entry.get("ground_truth")), entry.get("updated_at") or ""),
        default=None,
    )


def _read_task(file: Path, task: dict[str, Any], source: ImageSource, collector: AnnotationCollector) -> None:
    if (selected := select_annotation(task)) is None:
        return
    # A region whose shape, label and attributes come from separate controls consists of several results with one id.
    regions: dict[Any, dict[int, Any]] = collections.defaultdict(dict)
    size = None
    for index, result in enumerate(selected["result"]):
        if "original_width" in result:
            size = shapes.validate_size(result["original_height"], result["original_width"])
            regions[result.get("id", index)][index] = result
    objects = [item for results in regions.values() if size and (item := _parse_region(results, size))]
    split = paths.find_split_name(str(task["data"].get("split", "")))
    split = split or collector.get_split(file) or paths.find_split_name(file.stem)
    entry = collector.find_image(file, *_list_spellings(task["data"]), split=split)
    if skipped_count := len(regions) - len(objects):
        collector.add_warning(
            file, f"for {entry.path.name}, {skipped_count} regions without area or label were skipped."
        )
    if objects or not regions:  # An image whose regions were all skipped is not background.
        objects = grouping.join_boxes_with_outlines(objects, grouping.SAME_OBJECT_IOU)
        collector.add_record(entry, ObjectTable.from_objects(objects, file, size, image_source=source), split)


def find_image_key(data: dict[str, Any]) -> str:
    for key, value in data.items():
        if key == "image" or Path(_parse_url(value)).suffix.lower() in SUFFIXES:
            return key
    raise KeyError("the image name")


def _parse_url(value: object) -> str:
    url = urllib.parse.urlsplit(str(value))
    query = urllib.parse.parse_qs(url.query, errors="surrogateescape")
    return query.get("d", [urllib.parse.unquote(url.path)])[0]


def _list_spellings(data: dict[str, Any]) -> list[str]:
    """Returns the listed path, and the path without the prefix and the underscores for spaces that an upload adds."""
    path = re.sub(r"^/data/upload/\d+/", "", _parse_url(data[find_image_key(data)]))
    original = re.sub(r"(^|/)[0-9a-f]{8}-(?=[^/]+$)", r"\1", path)
    return [path, original, original.replace("_", " ")]


def _parse_region(results: dict[int, Any], size: Size) -> ObjectAnnotation | None:
    """`results` maps indices in the annotation to the results of one region."""
    value, meta, attributes = dict[str, Any](), dict[str, Any](), dict[str, Any]()
    for result in results.values():
        value |= result["value"]
        meta |= result.get("meta") or {}
        if answers := result["value"].get("choices") or result["value"].get("text"):
            attributes[result.get("from_name", "")] = answers[0] if len(answers) == 1 else answers
    if (item := _parse_object(value, size)) is None:
        return None
    attributes = dict(meta.get("attributes") or {}) | attributes
    source = ObjectSource(tuple(results), attributes or None, bool(item.parts), result.get("id"))
    return marks.apply_mark(item._replace(loose=item.loose or attributes.get("iscrowd") is True, source=source), meta)


def _parse_object(value: dict[str, Any], size: Size) -> ObjectAnnotation | None:
    if not (names := next((labels for key, labels in value.items() if key.endswith("labels") and labels), None)):
        return None
    if shape := _parse_shape(value, size):
        return ObjectAnnotation.from_shapes(names[0], [shape])
    if "height" not in value:
        return None
    x_scale, y_scale = size[1] / 100, size[0] / 100
    x, y = value["x"] * x_scale, value["y"] * y_scale
    box = x, y, x + value["width"] * x_scale, y + value["height"] * y_scale
    return ObjectAnnotation.from_rotated_box(names[0], box, float(value.get("rotation") or 0), (x, y))


def _parse_shape(value: dict[str, Any], size: Size) -> Shape | None:
    x_scale, y_scale = scale = size[1] / 100, size[0] / 100
    if "rle" in value:
        return Bitmap.from_patch(brush.decode_brush(value["rle"], size))
    if url := next((text for text in value.values() if isinstance(text, str) and "image/png;" in text[:30]), None):
        pixels = mask_files.decode_embedded_mask(re.split("[;,]", url)[-1])
        return Bitmap.from_patch(Patch(0, 0, resize_mask(pixels, size)))
    if "points" in value:
        return Polygon.from_coordinates(np.multiply(value["points"], scale))
    if (vertices := value.get("vertices") or value.get("shape")) and value.get("closed"):
        return Polygon.from_coordinates(_flatten_path(vertices) * scale)
    if "radiusX" in value:
        centre = value["x"] * x_scale, value["y"] * y_scale
        radii = value["radiusX"] * x_scale, value["radiusY"] * y_scale
        return shapes.make_ellipse(centre, radii, float(value.get("rotation") or 0))
    return None


def _flatten_path(vertices: list[dict[str, Any]]) -> np.ndarray:
    """Returns `[n, 2]` points on a closed path of lines and cubic Bézier curves, linked by `prevPointId`."""
    successors = {vertex.get("prevPointId"): vertex for vertex in vertices}
    ordered = [successors.get(None, vertices[0])]
    while len(ordered) < len(vertices) and (successor := successors.pop(ordered[-1].get("id", ""), None)):
        ordered.append(successor)
    ordered = ordered if len(ordered) == len(vertices) else vertices
    t = np.linspace(0, 1, _CURVE_SEGMENTS, endpoint=False)[:, None]
    weights = np.hstack([(1 - t) ** 3, 3 * (1 - t) ** 2 * t, 3 * (1 - t) * t**2, t**3])
    points = []
    for start, end in zip(ordered, ordered[1:] + ordered[:1], strict=True):
        outgoing = (start.get("isBezier") and start.get("controlPoint2")) or start
        incoming = (end.get("isBezier") and end.get("controlPoint1")) or end
        controls = np.array([(point["x"], point["y"]) for point in (start, outgoing, incoming, end)], float)
        points.append(controls[:1] if outgoing is start and incoming is end else weights @ controls)
    return np.concatenate(points)
