"""`corrections.json`: the edits of each image, in the order of the calls of `label` that found them."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from jboxseg.data.corrections.edits import Edit, Original
from jboxseg.errors import UserError
from jboxseg.io.files import check_keys, read_versioned_json, write_text
from jboxseg.structures.annotations import ObjectAnnotation, ObjectSource
from jboxseg.structures.image_size import Size
from jboxseg.structures.shapes import Bitmap, Polygon, Shape

FILE_NAME = "corrections.json"
_FORMAT = 1


class Revision(NamedTuple):
    """The edits of one image from one call. All refer to the objects as they were before it."""

    file_name: str
    """The image's path under the root."""
    size: Size
    edits: list[Edit]


def read_revisions(directory: Path) -> list[Revision]:
    if not (path := directory / FILE_NAME).is_file():
        return []
    content = read_versioned_json(path, _FORMAT)
    check_keys(path, content, ("format", "revisions"))
    try:
        return [
            Revision(entry["file_name"], (entry["height"], entry["width"]), list(map(_decode_edit, entry["edits"])))
            for entry in content["revisions"]
        ]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged ({error!r}). Restore the file that jboxseg wrote.") from error


def write_revisions(directory: Path, revisions: list[Revision]) -> None:
    entries = [
        {"file_name": file_name, "height": size[0], "width": size[1], "edits": list(map(_encode_edit, edits))}
        for file_name, size, edits in revisions
    ]
    write_text(directory / FILE_NAME, json.dumps({"format": _FORMAT, "revisions": entries}) + "\n")


def _encode_edit(edit: Edit) -> dict[str, Any]:
    original, item = edit
    return {
        "original": original and {"name": original.name, "box": original.box, "digest": original.outline_digest},
        "replacement": item
        and {
            "name": item.name,
            "box": item.box,
            "parts": list(map(_encode_shape, item.parts)),
            "loose": bool(item.loose),
            "attributes": item.source.attributes,
        },
    }


def _decode_edit(entry: dict[str, Any]) -> Edit:
    original, item = entry["original"], entry["replacement"]
    if item:
        parts, source = tuple(map(_decode_shape, item["parts"])), ObjectSource(attributes=item["attributes"])
        item = ObjectAnnotation(item["name"], tuple(item["box"]), parts, item["loose"], source=source)
    return Edit(original and Original(original["name"], tuple(original["box"]), original["digest"]), item)


def _encode_shape(shape: Shape) -> dict[str, Any]:
    return {"polygon": shape.to_coordinates()} if isinstance(shape, Polygon) else {"bitmap": shape.to_json()}


def _decode_shape(entry: dict[str, Any]) -> Shape:
    return Polygon.from_coordinates(entry["polygon"]) if "polygon" in entry else Bitmap.from_json(entry["bitmap"])
