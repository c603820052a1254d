"""The result of every reader: records that refer to files and hold no pixels."""

import enum
import re
import sys
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jboxseg.structures.classes import BACKGROUND
from jboxseg.structures.image_size import Size
from jboxseg.structures.shapes import Box, Polygon, Shape, get_box_corners, rotate_points

IGNORED = "ignore"
_ALIASES = dict.fromkeys(("background", "_background_", "__background__"), BACKGROUND) | dict.fromkeys(
    ("ignore", "ignored", "__ignore__", "unlabeled", "unlabelled"), IGNORED
)


def normalize_class_name(text: object) -> str:
    """Returns the NFC form of a name, with the aliases of `BACKGROUND` and `IGNORED` resolved."""
    name = unicodedata.normalize("NFC", str(text).strip())
    return sys.intern(_ALIASES.get(name.lower(), name))


def validate_class_names(names: Iterable[object]) -> None:
    for name in names:
        if name is None or not re.fullmatch(r"[^\x00-\x1f\ud800-\udfff]+", normalize_class_name(name)):
            raise ValueError(f"the class name {name!r} is empty or contains a control character")


class Problem(NamedTuple):
    file: str
    message: str
    fatal: bool = True
    """Whether training refuses to start."""


@dataclass(frozen=True)
class MaskFile:
    path: Path
    legend: Mapping[int, str]
    """The class name of each stored value."""
    colors: bool = False
    """The keys of `legend` are colours, as 0xRRGGBB."""
    instances: Path | None = None
    """A file whose values are 1000 * value + instance, as in Cityscapes."""
    is_numbered: bool = False
    """Each nonzero value is one instance of the only class."""


class Mark(enum.Enum):
    """What an annotation file says about the origin of an outline."""

    NONE = enum.auto()
    MODEL = enum.auto()
    """Model-labelled, and its digest is intact."""
    UNVERIFIED = enum.auto()
    """Model-labelled, without a digest."""
    STALE = enum.auto()
    """Model-labelled, but edited or encoded another way since."""
    MANUAL = enum.auto()
    """A correction, and its digest is intact."""


class ObjectSource(NamedTuple):
    """The entries of an annotation file that an object was read from."""

    indices: tuple[int, ...] = ()
    """Indices into the image's COCO annotations, CVAT elements, Label Studio results or LabelMe shapes."""
    attributes: Mapping[str, Any] | None = None
    """Flags and user-defined attributes, such as `occluded`."""
    has_outline: bool = False
    """Whether those entries hold the object's `parts`."""
    id: int | str | None = None
    mark: Mark = Mark.NONE
    drawn_box: Box | None = None
    """The box that the outline was made from, if it is known."""
    is_model_labelled: bool = False
    """The entries hold a model-labelled mask, so only the box was read."""
    is_outdated: bool = False
    """`label` has replaced that mask since."""
    is_corrected: bool = False
    """The outline is a person's correction of the output of `label`."""
    is_changed: bool = False
    """The entries no longer describe the object, so a writer must not copy them."""
    is_remainder: bool = False
    """The pixels of one class in a mask file that belong to no box. They are not written as an object."""


class ImageSource(NamedTuple):
    """The entry of an annotation file that describes an image."""

    format: str
    name: str
    """The image's name exactly as the file spells it, or empty if that is not a name that other tools can use."""
    image_index: int = 0
    """The index among the file's images."""
    file_signature: tuple[int, int] = (0, 0)
    """The file's size and modification time when it was read."""
    id: int | str | None = None
    class_names: tuple[str, ...] = ()
    """The name of each class number, in YOLO."""
    deleted_indices: tuple[int, ...] = ()
    """The `ObjectSource.indices` of the objects that corrections have deleted."""


class ObjectAnnotation(NamedTuple):
    name: str
    box: Box
    parts: tuple[Shape, ...] = ()
    """The outline. Empty if only the box is known."""
    loose: bool = False
    """The object need not reach the sides of `box`: it is a group, or `box` encloses a rotated box."""
    layer: int = 0
    """Outlines on higher layers cover those on lower layers."""
    source: ObjectSource = ObjectSource()

    @staticmethod
    def from_shapes(name: str, parts: Sequence[Shape], loose: bool = False, layer: int = 0) -> "ObjectAnnotation":
        x0, y0, x1, y1 = zip(*(part.compute_box() for part in parts), strict=True)
        return ObjectAnnotation(name, (min(x0), min(y0), max(x1), max(y1)), tuple(parts), loose, layer)

    @staticmethod
    def from_rotated_box(
        name: str, box: Box, degrees: float, pivot: tuple[float, float] | None = None
    ) -> "ObjectAnnotation":
        """Returns the enclosing box of `box` rotated clockwise about `pivot`, which defaults to its centre."""
        if degrees == 0:
            return ObjectAnnotation(name, box)
        pivot = pivot or ((box[0] + box[2]) / 2, (box[1] + box[3]) / 2)
        return ObjectAnnotation(
            name, rotate_points(get_box_corners(box), degrees, pivot).compute_box(), loose=degrees % 90 != 0
        )


class ObjectTable(NamedTuple):
    """The objects of one image, stored by column to save memory."""

    file: str
    names: tuple[str, ...]
    corners: np.ndarray
    parts: tuple[tuple[Shape, ...], ...]
    loose: tuple[bool, ...]
    layers: tuple[int, ...]
    size: Size | None
    """The image size, if the file declares it."""
    fractions: bool
    """Coordinates are fractions of the image's width and height."""
    sources: tuple[ObjectSource, ...] = ()
    image_source: ImageSource | None = None

    @staticmethod
    def from_objects(
        objects: Iterable[ObjectAnnotation],
        file: Path | str,
        size: Size | None = None,
        fractions: bool = False,
        image_source: ImageSource | None = None,
    ) -> "ObjectTable":
        names, boxes, parts, loose, layers, sources = tuple(zip(*objects, strict=True)) or ((),) * 6
        validate_class_names(set(names))
        corners = np.array(boxes, np.float64).reshape(len(names), 4)
        names, size = tuple(map(normalize_class_name, names)), size if size and all(size) else None
        return ObjectTable(str(file), names, corners, parts, loose, layers, size, fractions, sources, image_source)

    def to_objects(self) -> list[ObjectAnnotation]:
        columns = self.names, map(tuple, self.corners.tolist()), self.parts, self.loose, self.layers, self.sources
        return [ObjectAnnotation(*row) for row in zip(*columns, strict=True)]

    def replace_objects(self, objects: Iterable[ObjectAnnotation]) -> "ObjectTable":
        return ObjectTable.from_objects(objects, self.file, self.size, self.fractions, self.image_source)

    def convert_to_pixels(self, size: Size) -> "ObjectTable":
        """Returns the table with its coordinates in the pixels of an image of `size`."""
        if not self.fractions:
            return self
        scale = np.array(size[::-1])
        parts = tuple(
            tuple(Polygon(part.points * scale) if isinstance(part, Polygon) else part for part in outline)
            for outline in self.parts
        )
        return self._replace(corners=self.corners * np.tile(scale, 2), parts=parts, fractions=False)


@dataclass(frozen=True)
class ImageRecord:
    name: str
    """The image path without its suffix and directories such as `images/train`. Outputs are named after it."""
    image: Path
    split: str = "train"
    mask: MaskFile | None = None
    objects: ObjectTable | None = None
    has_outlines: bool = False
    """The export has outlines, so an image without objects has an empty mask."""
    coarse: MaskFile | None = None
    """A mask from `data.rough`, or a model-labelled mask. It is trained on, but is never ground truth."""

    @property
    def has_corrections(self) -> bool:
        return self.objects is not None and any(source.is_corrected for source in self.objects.sources)


@dataclass
class AnnotationSet:
    records: list[ImageRecord] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    """The default of `data.classes`."""
    declared_classes: list[str] = field(default_factory=list)
    """The names that the files list, including those without objects."""
    unboxed: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    unlabelled_images: list[Path] = field(default_factory=list)
