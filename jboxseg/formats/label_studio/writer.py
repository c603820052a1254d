"""Writes Label Studio's tasks, and a labelling config for them. Tasks that come from Label Studio are copied."""

import collections
import itertools
import json
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from lxml import etree

from jboxseg.formats import marks, outlines, writing
from jboxseg.formats.label_studio import brush, reader
from jboxseg.formats.writing import Entry, OutputFile, OutputImage, OutputObject
from jboxseg.structures.annotations import normalize_class_name
from jboxseg.structures.image_size import Size
from jboxseg.structures.shapes import Bitmap, Polygon

FILE_NAMES = ("label-studio.json", "label-studio.xml")
_CONTROL_NAMES = {"brushlabels": "mask", "polygonlabels": "polygon", "rectanglelabels": "box"}
_TAGS = {"textarea": "TextArea", "keypoint": "KeyPoint", "keypointlabels": "KeyPointLabels", "datetime": "DateTime"}


class _Project:
    """The names that the source's tasks use, which new regions must use too."""

    def __init__(self, tasks: Sequence[Entry], class_names: Sequence[str]) -> None:
        self.image_key = next((reader.find_image_key(task["data"]) for task in tasks), "image")
        self.controls: dict[str, str] = {}
        """The result type of each control's name."""
        self.options: dict[str, dict[str, None]] = collections.defaultdict(dict)
        results = [r for task in tasks for annotation in task["annotations"] for r in annotation.get("result", ())]
        results = [result for result in results if {"from_name", "to_name", "type", "value"} <= result.keys()]
        for result in results:
            self.controls[result["from_name"]] = kind = result["type"]
            if kind.endswith("labels") or kind == "choices":
                self.options[result["from_name"]] |= dict.fromkeys(result["value"].get(kind) or ())
        self.object_name = next((result["to_name"] for result in results), "image")
        self.spellings = {name: name for name in class_names}
        for name, kind in self.controls.items():
            if kind.endswith("labels"):
                self.spellings |= {normalize_class_name(label): label for label in self.options[name]}
        self.control_names = {kind: self._add_control(kind) for kind in _CONTROL_NAMES}

    def _add_control(self, kind: str) -> str:
        name = next((name for name in self.controls if self.controls[name] == kind), _CONTROL_NAMES[kind])
        while self.controls.get(name, kind) != kind or name == self.object_name:
            name += "_"
        self.controls[name] = kind
        self.options[name] |= dict.fromkeys(self.spellings.values())
        return name

    def encode_config(self) -> bytes:
        view = etree.Element("View")
        view.append(writing.create_element("Image", name=self.object_name, value=f"${self.image_key}", zoom="true"))
        for name, kind in self.controls.items():
            tag = _TAGS.get(kind) or kind.capitalize().replace("labels", "Labels")
            view.append(control := writing.create_element(tag, name=name, toName=self.object_name))
            option_tag = "Choice" if kind == "choices" else "Label"
            control.extend(writing.create_element(option_tag, value=option) for option in self.options[name])
        return etree.tostring(view, encoding="utf-8", pretty_print=True)


def encode_files(images: Sequence[OutputImage], class_names: Sequence[str]) -> Iterator[OutputFile]:
    sources = {str(file): reader.read_tasks(file) for file in writing.list_source_files(images, "label_studio")}
    project = _Project(
        [_get_source_task(image, sources) for image in images if image.is_from_format("label_studio")],
        writing.list_class_names(images, class_names),
    )
    tasks = (writing.encode_json(_build_task(image, sources, project)) for image in images)
    yield FILE_NAMES[0], b"[" + b",\n".join(tasks) + b"]"
    yield FILE_NAMES[1], project.encode_config()


def _get_source_task(image: OutputImage, sources: dict[str, list[Entry]]) -> Entry:
    assert image.source is not None
    return sources[image.source_file][image.source.image_index]


def _build_task(image: OutputImage, sources: dict[str, list[Entry]], project: _Project) -> Entry:
    if image.is_from_format("label_studio"):
        task = json.loads(json.dumps(_get_source_task(image, sources)))
    else:
        url = "/data/local-files/?d=" + urllib.parse.quote(image.file_name, errors="surrogateescape")
        task = writing.get_id_field(image.source) | {"data": {project.image_key: url}, "annotations": [{"result": []}]}
    task["data"] |= {"split": image.split} if image.split else {}
    annotation = reader.select_annotation(task)
    assert annotation is not None
    results = annotation["result"]
    is_box = ["height" in result.get("value", ()) for result in results]
    removed_indices, new_objects = writing.plan_entries(image, "label_studio", is_box)
    removed_ids = {results[index].get("id") for index in removed_indices} - {None}
    kept = [
        result
        for index, result in enumerate(results)
        if index not in removed_indices and not removed_ids & {result.get("from_id"), result.get("to_id")}
    ]
    used_ids = {result.get("id") for result in kept}
    new_ids = (f"jboxseg{number}" for number in itertools.count())
    for item, _ in new_objects:
        own_ids = [] if item.annotation.source.id is None else [str(item.annotation.source.id)]
        used_ids.add(region_id := next(each for each in itertools.chain(own_ids, new_ids) if each not in used_ids))
        kept.append({"id": region_id} | _create_region(item, image.size, project))
    annotation["result"] = kept
    return task


def _create_region(item: OutputObject, size: Size, project: _Project) -> Entry:
    annotation, scale = item.annotation, 100 / np.array(size[::-1])
    meta: dict[str, Any] = {"attributes": annotation.source.attributes} if annotation.source.attributes else {}
    value: dict[str, Any]
    if len(annotation.parts) == 1 and isinstance(polygon := annotation.parts[0], Polygon):
        kind, value = "polygonlabels", {"points": (polygon.points * scale).tolist(), "closed": True}
    elif annotation.parts:
        patch = outlines.rasterize_parts(annotation.parts, size)
        kind, value = "brushlabels", {"format": "rle", "rle": brush.encode_brush(patch, size)}
        meta |= item.create_mark([Bitmap.from_patch(patch)], with_box=True)
    else:
        low, high = np.sort(np.reshape(annotation.box, (2, 2)), 0) * scale
        sides = dict(zip(("x", "y", "width", "height"), [*low.tolist(), *(high - low).tolist()], strict=True))
        kind, value = "rectanglelabels", sides | {"rotation": 0}
    if marks.FLAGGED in meta.get("attributes", ()):
        meta["text"] = [marks.FLAGGED]  # The editor displays only this key.
    return {
        "type": kind,
        "from_name": project.control_names[kind],
        "to_name": project.object_name,
        "original_width": size[1],
        "original_height": size[0],
        "image_rotation": 0,
        "value": value | {kind: [project.spellings[annotation.name]]},
        **({"origin": "manual"} if item.score is None else {"origin": "prediction", "score": item.score}),
        **({"meta": meta} if meta else {}),
    }
