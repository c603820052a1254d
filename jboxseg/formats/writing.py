"""The part of writing that all formats share: merging instances into the objects that the user's export holds."""

import collections
import json
import re
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lxml import etree

from jboxseg.errors import FileError
from jboxseg.formats import marks
from jboxseg.formats.reading import get_content_signature
from jboxseg.structures.annotations import ImageRecord, ImageSource, ObjectAnnotation, ObjectSource
from jboxseg.structures.image_size import Size
from jboxseg.structures.instances import ImageInstances
from jboxseg.structures.shapes import Shape

_INVALID_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\udc80-\udcff]")

Entry = dict[str, Any]
OutputFile = tuple[str, bytes | Path]
"""A path relative to the output directory, and its content or the image that it links to."""


class OutputObject(NamedTuple):
    annotation: ObjectAnnotation
    """In pixels."""
    score: float | None = None
    """The expected IoU of a model-labelled mask."""

    @property
    def has_new_entries(self) -> bool:
        """Whether the entries that the object was read from lack its outline, or are out of date."""
        return self.annotation.source.is_changed or bool(
            self.annotation.parts and not self.annotation.source.has_outline
        )

    def create_mark(self, parts: Sequence[Shape], with_box: bool = False) -> Entry:
        """`parts` is the outline as a reader will parse it."""
        mark = marks.create_mark(parts, self.score, self.annotation.source.is_corrected)
        return mark | {"box": list(self.annotation.box)} if with_box and self.score is not None else mark


class OutputImage(NamedTuple):
    file_name: str
    size: Size
    objects: list[OutputObject]
    record: ImageRecord | None = None

    @property
    def split(self) -> str:
        return self.record.split if self.record else ""

    @property
    def source(self) -> ImageSource | None:
        return self.record.objects.image_source if self.record and self.record.objects else None

    @property
    def source_file(self) -> str:
        return self.record.objects.file if self.record and self.record.objects else ""

    @property
    def source_name(self) -> str:
        return self.source.name if self.source else ""

    def is_from_format(self, format_name: str) -> bool:
        return self.source is not None and self.source.format == format_name


def merge_instances(image: ImageInstances, class_names: Sequence[str]) -> OutputImage:
    """Returns all objects of `image.record`, updated and extended by `image.instances`."""
    table = image.record.objects if image.record else None
    objects = [OutputObject(row) for row in table.convert_to_pixels(image.size).to_objects()] if table else []
    for instance in image.instances:
        parts = (instance.bitmap,) if instance.bitmap and instance.bitmap.counts else ()
        score = round(float(instance.score), 4) if parts and instance.score is not None else None
        if table is None or (index := instance.source_index) is None:
            x0, y0, x1, y1 = map(float, instance.box)
            index, name = len(objects), class_names[instance.label - 1]
            objects.append(OutputObject(ObjectAnnotation(name, (x0, y0, x1, y1), parts), score))
        elif parts and (score is not None or not objects[index].annotation.parts):
            row = objects[index].annotation
            source = row.source._replace(has_outline=False, is_corrected=False)
            objects[index] = OutputObject(row._replace(parts=parts, source=source), score)
        if instance.is_flagged:
            objects[index] = _flag_object(objects[index])
    objects = [item for item in objects if not item.annotation.source.is_remainder]
    return OutputImage(image.file_name, image.size, objects, image.record)


def _flag_object(item: OutputObject) -> OutputObject:
    source = item.annotation.source
    attributes = {**(source.attributes or {}), marks.FLAGGED: True}
    source = source._replace(attributes=attributes, is_changed=source.is_changed or not item.has_new_entries)
    return item._replace(annotation=item.annotation._replace(source=source))


def plan_entries(
    image: OutputImage, format_name: str, is_box: Sequence[bool]
) -> tuple[set[int], list[tuple[OutputObject, tuple[int, ...]]]]:
    """Returns the indices of the source's entries to remove, and the objects to add with the indices of theirs.

    `is_box` has a value for each entry. The user's box stays beside its new mask, unless the object has changed.
    """
    if not (image.source and image.is_from_format(format_name)):
        return set(), [(item, ()) for item in image.objects]
    removed_indices, new_objects = set(image.source.deleted_indices), []
    for item in image.objects:
        source = item.annotation.source
        if item.has_new_entries or not source.indices:
            removed_indices.update(index for index in source.indices if source.is_changed or not is_box[index])
            new_objects.append((item, source.indices))
    return removed_indices, new_objects


def list_class_names(images: Sequence[OutputImage], class_names: Sequence[str]) -> list[str]:
    """Returns `class_names`, and then the other names that objects have."""
    return list(dict.fromkeys([*class_names, *(item.annotation.name for image in images for item in image.objects)]))


def get_id_field(source: ImageSource | ObjectSource | None, id_type: type = object) -> Entry:
    """Returns the id that `source` has in its file as an `id` field, if the format can store its type."""
    return {"id": source.id} if source and source.id is not None and isinstance(source.id, id_type) else {}


def encode_json(value: Any, indent: int | None = None) -> bytes:
    """Returns ASCII JSON, in which a file name that is not UTF-8 has the surrogate escapes of `os.fsdecode`."""
    return json.dumps(value, indent=indent, separators=(",", ":")).encode("ascii")


def create_element(tag: str, **values: object) -> Any:
    return etree.Element(tag, {key: escape_xml_text(str(value)) for key, value in values.items()})


def escape_xml_text(text: str) -> str:
    """Percent-encodes control characters, and the bytes of a file name that are not UTF-8."""
    return _INVALID_IN_XML.sub(lambda match: urllib.parse.quote(match[0], errors="surrogateescape"), text)


def list_source_files(images: Sequence[OutputImage], format_name: str) -> list[Path]:
    """Returns the files of `format_name` that `images` were read from, in order. Raises if one has changed since."""
    signatures = {
        Path(image.source_file): image.source.file_signature
        for image in images
        if image.source and image.is_from_format(format_name)
    }
    for file, signature in signatures.items():
        if not file.is_file() or get_content_signature(file) != signature:
            raise FileError(file, "changed while the command was running. Run the command again.")
    return sorted(signatures)


def resolve_name_collisions(images: Sequence[OutputImage], names: Sequence[str], by_split: bool) -> list[str]:
    """Replaces each of `names` that several images share (within a split, if `by_split`) by the image's path."""
    keys = [(name, image.split if by_split else "") for image, name in zip(images, names, strict=True)]
    counts = collections.Counter(keys)
    return [key[0] if counts[key] == 1 else image.file_name for image, key in zip(images, keys, strict=True)]
