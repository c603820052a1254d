"""Writes CVAT for images 1.1. Frames that come from a CVAT file are copied from it, and only gain masks."""

import copy
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any

from lxml import etree

from jboxseg.formats import marks, paths, writing
from jboxseg.formats.cvat import reader
from jboxseg.formats.reading import iterate_xml_elements
from jboxseg.formats.writing import OutputFile, OutputImage, OutputObject, create_element, escape_xml_text
from jboxseg.structures.annotations import normalize_class_name
from jboxseg.structures.image_size import Size
from jboxseg.structures.shapes import Bitmap, Patch, Polygon, compute_run_lengths

FILE_NAMES = ("cvat.xml",)


def encode_files(images: Sequence[OutputImage], class_names: Sequence[str]) -> Iterator[OutputFile]:
    source_files = writing.list_source_files(images, "cvat")
    metas, source_frames = [], {}
    for file in source_files:
        elements = [copy.deepcopy(element) for element in iterate_xml_elements(file, "meta", "image")]
        metas += [element for element in elements if element.tag == "meta"]
        source_frames[str(file)] = [element for element in elements if element.tag == "image"]

    root = etree.Element("annotations")
    etree.SubElement(root, "version").text = "1.1"
    root.append(meta := _merge_metas(metas, images, class_names))
    spellings = {normalize_class_name(name): name for name in reader.list_label_names(meta)}
    _declare_attributes(meta, images)
    is_copy = all(image.is_from_format("cvat") for image in images) and len(source_files) == 1
    names = writing.resolve_name_collisions(images, list(map(_get_frame_name, images)), by_split=is_copy)
    for index, (image, name) in enumerate(zip(images, names, strict=True)):
        if image.source and image.is_from_format("cvat"):
            frame = source_frames[image.source_file][image.source.image_index]
        else:
            frame = create_element("image", **({"subset": image.split} if image.split else {}))
        # CVAT requires `id`, and uses it as the frame number if no frame has the name. A negative id matches none.
        frame_id = frame.get("id") if is_copy and frame.get("id") else -1 - index
        frame.attrib.update(
            create_element("image", id=frame_id, name=name, width=image.size[1], height=image.size[0]).attrib
        )
        if image.split not in ("", "train") and not frame.get("subset"):
            frame.set("subset", image.split)
        _add_objects(frame, image, spellings)
        root.append(frame)
    etree.indent(root)
    yield FILE_NAMES[0], etree.tostring(root, encoding="utf-8", xml_declaration=True)


def _get_frame_name(image: OutputImage) -> str:
    """Returns the source's spelling, or else the path without the directories that an export adds."""
    if image.source_name:
        return image.source_name
    if not image.split:
        return image.file_name
    return "/".join([*paths.parse_path(image.file_name)[1][:-1], PurePosixPath(image.file_name).name])


def _merge_metas(metas: Sequence[Any], images: Sequence[OutputImage], class_names: Sequence[str]) -> Any:
    """Returns the first of `metas`, or a new element, with a label for every class."""
    meta = metas[0] if metas else etree.Element("meta")
    if (labels := meta.find(".//labels")) is None:
        labels = etree.SubElement(etree.SubElement(meta, "task"), "labels")
    known_names = set(map(normalize_class_name, reader.list_label_names(meta)))
    candidates = [label for other in metas[1:] for label in other.iterfind(".//labels/label")]
    for name in writing.list_class_names(images, class_names):
        candidates.append(etree.Element("label"))
        etree.SubElement(candidates[-1], "name").text = name
    for label in candidates:
        if (name := normalize_class_name(label.findtext("name"))) not in known_names:
            known_names.add(name)
            labels.append(label)
    return meta


def _declare_attributes(meta: Any, images: Sequence[OutputImage]) -> None:
    """CVAT drops an attribute that its label does not declare."""
    values: dict[tuple[str, str], object] = {
        (item.annotation.name, name): value
        for image in images
        for item in image.objects
        for name, value in (item.annotation.source.attributes or {}).items()
        if name not in ("occluded", "rotation")
    }
    labels = {normalize_class_name(label.findtext("name")): label for label in meta.iterfind(".//labels/label")}
    for (class_name, name), value in values.items():
        label, name = labels[class_name], escape_xml_text(str(name))
        if name not in [element.text for element in label.iterfind("attributes/attribute/name")]:
            if (parent := label.find("attributes")) is None:
                parent = etree.SubElement(label, "attributes")
            attribute = etree.SubElement(parent, "attribute")
            input_type, default = ("checkbox", "false") if isinstance(value, bool) else ("text", "")
            tags = "name", "mutable", "input_type", "default_value", "values"
            for tag, text in zip(tags, (name, "False", input_type, default, default), strict=True):
                etree.SubElement(attribute, tag).text = text


def _add_objects(frame: Any, image: OutputImage, spellings: dict[str, str]) -> None:
    children = list(frame)
    used_ids = [int(text) for child in children if (text := child.get("group_id", "")).isdecimal()]
    group_ids = itertools.count(max(used_ids, default=0) + 1)
    removed_indices, new_objects = writing.plan_entries(image, "cvat", [child.tag == "box" for child in children])
    for index in removed_indices:
        frame.remove(children[index])
    for item, indices in new_objects:
        elements = _create_shapes(item, image.size, spellings[item.annotation.name])
        members = [children[index] for index in indices if index not in removed_indices] + elements
        group_id = next(filter(None, (reader.get_group_id(children[index]) for index in indices)), None)
        if group_id or len(members) > 1:
            group_id = group_id or str(next(group_ids))
            for element in members:
                element.set("group_id", group_id)
        frame.extend(elements)


def _create_shapes(item: OutputObject, size: Size, label: str) -> list[Any]:
    annotation = item.annotation
    attributes = dict(annotation.source.attributes or {})
    attributes.pop("rotation", None)  # `annotation.box` already encloses the rotated box.
    occluded = int(attributes.pop("occluded", False) in (True, "1", "true"))
    common = {"label": label, "source": marks.MANUAL_SOURCE, "occluded": occluded, "z_order": annotation.layer}
    box = dict(zip(reader.BOX_KEYS, (round(value, 3) for value in annotation.box), strict=True))
    elements = []
    for part in annotation.parts:
        if isinstance(part, Polygon):
            points = ";".join(f"{x},{y}" for x, y in itertools.batched(part.to_coordinates(), 2))
            elements.append(create_element("polygon", points=points, **common | item.create_mark([part])))
        elif (patch := part.rasterize(size)).pixels.size:
            height, width = patch.pixels.shape
            rle = ", ".join(map(str, compute_run_lengths(Patch(0, 0, patch.pixels), (height, width)).tolist()))
            fields = common | item.create_mark([Bitmap.from_patch(patch)]) | ({} if item.score is None else box)
            extent = {"left": patch.left, "top": patch.top, "width": width, "height": height}
            elements.append(create_element("mask", rle=rle, **extent, **fields))
    elements = elements or [create_element("box", **box, **common)]
    for element in elements:
        for name, value in attributes.items():
            element.append(child := create_element("attribute", name=name))
            child.text = escape_xml_text(value if isinstance(value, str) else json.dumps(value))
    return elements
