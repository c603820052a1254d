"""Object instances: a label, a box and a run-length mask each."""

from typing import NamedTuple

from jboxseg.structures.annotations import ImageRecord
from jboxseg.structures.image_size import Size
from jboxseg.structures.shapes import Bitmap, Box


class Instance(NamedTuple):
    label: int
    box: Box
    bitmap: Bitmap | None
    """The mask at the image's own size, or None for an object that has only a box."""
    score: float | None = None
    """For a mask that a model made, its expected IoU with the object, from 0 to 1. None marks the user's own."""
    source_index: int | None = None
    """The object's row in `ImageRecord.objects`, if it comes from an annotation file."""
    is_flagged: bool = False
    """The object is written with the attribute `flagged`, so that an annotator finds it."""


class ImageInstances(NamedTuple):
    """The objects of one image."""

    file_name: str
    """The image path, relative to the data root or the input directory."""
    size: Size
    instances: list[Instance]
    record: ImageRecord | None = None
    """The user's annotations of the image. Writers keep its names, ids and objects, including unlisted ones."""
