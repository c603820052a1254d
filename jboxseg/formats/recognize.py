"""Detects the format of a JSON or XML file from its structure: the top-level keys, or the root tag."""

import collections
import json
import re
from collections.abc import Sequence
from pathlib import Path

from lxml import etree

from jboxseg.formats.reading import parse_xml_incrementally, read_bytes

SUFFIXES = {"coco": ".json", "label_studio": ".json", "labelme": ".json", "cvat": ".xml", "voc": ".xml"}
_ROOT_TAGS = {"annotations": "cvat", "annotation": "voc"}
_DISTINCTIVE_KEYS = {
    "labelme": rb"imagePath|shapes",
    "label_studio": rb"original_width|was_cancelled|result",
    "coco": rb"image_id|categories|file_name",
}
"""Attributes a file that cannot be parsed to a format, whose reader then reports the syntax error."""


def group_by_format(files: Sequence[Path]) -> dict[str, list[Path]]:
    """Returns the files of each format that is detected."""
    groups = collections.defaultdict(list)
    for file in files:
        detect_format = {".json": _detect_json_format, ".xml": _detect_xml_format}.get(file.suffix.lower())
        if detect_format and (format_name := detect_format(file)):
            groups[format_name].append(file)
    return dict(groups)


def _detect_json_format(file: Path) -> str:
    content = read_bytes(file)
    try:
        # Each object is reduced to its keys, so that a large file takes little memory.
        document = json.loads(content, object_hook=frozenset, parse_float=len)
    except (ValueError, RecursionError):
        matches = (name for name, keys in _DISTINCTIVE_KEYS.items() if re.search(rb'"(?:%s)"\s*:' % keys, content))
        return next(matches, "")
    keys = document[0] if isinstance(document, list) and document else document
    if not isinstance(keys, frozenset):
        return ""
    if keys >= {"data", "annotations"} or keys >= {"annotation_id", "annotator"} or keys >= {"result", "task"}:
        return "label_studio"
    if keys is not document:
        return ""
    if len(keys & {"images", "annotations", "categories"}) > 1:
        return "coco"
    return "labelme" if keys & {"imagePath", "shapes"} else ""


def _detect_xml_format(file: Path) -> str:
    try:
        tag = next(parse_xml_incrementally(file, events=("start",)))[1].tag
    except etree.LxmlError:
        match = re.search(rb"<(annotations?)\b", read_bytes(file))
        tag = match[1].decode() if match else ""
    return _ROOT_TAGS.get(tag, "")
