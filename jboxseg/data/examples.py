"""A decoded image with its labels, and the functions that load its pixels, masks and objects."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from scipy import ndimage

from jboxseg.data import masks, matching, objects
from jboxseg.errors import FileError
from jboxseg.formats import mask_files
from jboxseg.io import images
from jboxseg.io.cache import CachedArray, PngArray
from jboxseg.structures.annotations import ImageRecord
from jboxseg.structures.boxes import Boxes, compute_box_windows
from jboxseg.structures.classes import IGNORE, Classes
from jboxseg.structures.image_size import Size
from jboxseg.structures.instances import Instance
from jboxseg.structures.shapes import Bitmap, Patch


@dataclass(frozen=True)
class Example:
    record: ImageRecord
    size: Size
    """The source image's size, upright. `boxes` and `ignored_corners` are in these pixels."""
    image: CachedArray
    """At the training scale."""
    image_digest: str
    """Equal for two files that decode to the same pixels."""
    boxes: Boxes
    mask: CachedArray | PngArray | None = None
    """Labels at the size of `image`. It contains only the objects for which `boxes.has_mask` is true."""
    has_mask: bool = False
    """`mask` is ground truth for the whole image, except inside `ignored_corners` and boxes that have no mask."""
    mask_digest: str = ""
    mask_labels: tuple[int, ...] = ()
    """The labels of `data.classes` that occur in the source mask."""
    is_coarse: bool = False
    """`mask` labels the whole image, but is not ground truth. It is trained on, and never scored or counted."""
    coarse: "Example | None" = None
    """The same image with its coarse mask, which replaces this example in training unless `has_mask`."""
    instances: CachedArray | PngArray | None = None
    """uint16 instance ids at the size of `mask`, for edges between instances, or an owner map: see `data.owners`."""
    scores: np.ndarray | None = None
    """float32 `[n]`: the score of each box's mask, if a model made any of them. The user's own score 1."""
    missing_indices: tuple[int, ...] = ()
    """The `boxes.indices` of the objects that `mask` should contain, but has no pixels for."""
    conflicting_indices: tuple[int, ...] = ()
    """Those of the objects where the mask file has another class."""
    ignored_corners: np.ndarray = field(default_factory=lambda: np.zeros((0, 4), np.float32))
    """float32 `[n, 4]`: the boxes of the class `ignore`."""
    file_digest: str = ""
    """The digest of the image file's bytes, which is independent of the training scale."""
    thumbnail: bytes = b""
    """From `duplicates.compute_thumbnail`."""
    intensity_max: int = images.FULL_INTENSITY_MAX
    """The value that became 255, if the file has more than 8 bits a sample."""

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def is_dense(self) -> bool:
        """Whether `mask` labels the whole image."""
        return self.has_mask or self.is_coarse

    @property
    def has_declared_mask(self) -> np.ndarray:
        """bool `[n]`: `boxes.has_mask`, and the boxes that should have mask pixels but have none."""
        return self.boxes.has_mask | np.isin(self.boxes.indices, self.missing_indices)

    @property
    def scaled_corners(self) -> np.ndarray:
        """The boxes in the pixels of `image`."""
        return self.scale_corners(self.boxes.corners, self.image.shape)

    def scale_corners(self, corners: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Converts `corners` `[n, 4]` from source pixels to those of an array of `shape`."""
        return corners * np.tile(np.divide(shape[:2], self.size)[::-1], 2).astype(np.float32)

    def resize_to_training_scale(self) -> "Example":
        """Returns the example with the size of `image` as its `size`."""
        height, width, _ = self.image.shape
        return dataclasses.replace(
            self,
            size=(height, width),
            boxes=self.boxes._replace(corners=self.scaled_corners),
            ignored_corners=self.scale_corners(self.ignored_corners, self.image.shape),
        )

    def drop_mask(self) -> "Example":
        boxes = self.boxes._replace(has_mask=np.zeros_like(self.boxes.has_mask))
        return dataclasses.replace(
            self,
            boxes=boxes,
            mask=None,
            has_mask=False,
            mask_digest="",
            mask_labels=(),
            instances=None,
            missing_indices=(),
        )


def load_source_image(example: Example) -> np.ndarray:
    """uint8 `[h, w, 3]` at `example.size`, with the same intensity scale as `example.image`."""
    if example.image.shape[:2] == example.size:
        return np.asarray(example.image.load())
    return images.read_image(example.record.image, intensity_max=example.intensity_max)[0]


def load_full_mask(example: Example, classes: Classes) -> np.ndarray:
    """`example.mask` at the source image's size."""
    assert example.mask is not None
    if example.mask.shape == example.size:
        return np.asarray(example.mask.load())
    return read_labels(example.record, classes, example.size)[0]


def ignore_unlabelled_pixels(example: Example, mask: np.ndarray, keep_boxes: bool = False) -> np.ndarray:
    """Sets the background of `mask` to `IGNORE` inside `example.ignored_corners` and the boxes that have no mask.

    `mask` covers the whole image, at any scale. With `keep_boxes`, pixels in boxes that have no mask stay unchanged.
    """
    box_corners = example.boxes.corners[~example.boxes.has_mask]
    if not len(example.ignored_corners) and (keep_boxes or not len(box_corners)):
        return mask
    is_ignored = np.zeros(mask.shape, bool)
    for corners, value in ((example.ignored_corners, True), (box_corners, not keep_boxes)):
        for window in compute_box_windows(example.scale_corners(corners, mask.shape)):
            is_ignored[window] = value
    return np.where(is_ignored & (mask == 0), np.uint8(IGNORE), mask)


def load_instances(example: Example, classes: Classes) -> list[Instance]:
    """One instance for each row of `example.boxes`, with the object's true mask at `example.size`, if it has one.

    Coarse masks and those of `replace_labels` are not ground truth, so they give no bitmaps.
    """
    boxes, record = example.boxes, example.record
    is_ground_truth = isinstance(example.mask, CachedArray) and not example.is_coarse
    indices = boxes.indices[boxes.has_mask].tolist() if is_ground_truth else []
    bitmaps = _load_bitmaps(record, classes, example.size, indices)
    return [
        Instance(label, (x0, y0, x1, y1), bitmaps.get(index), source_index=index if record.objects else None)
        for label, (x0, y0, x1, y1), index in zip(
            boxes.labels.tolist(), boxes.corners.tolist(), boxes.indices.tolist(), strict=True
        )
    ]


def _load_bitmaps(record: ImageRecord, classes: Classes, size: Size, indices: list[int]) -> dict[int, Bitmap]:
    """The masks of the objects with these `Boxes.indices`. An object's own outline has priority over a mask file."""
    table = record.objects and record.objects.convert_to_pixels(size)
    bitmaps = {
        index: Bitmap.from_patch(objects.rasterize_object(table, index, size))
        for index in indices
        if table and table.parts[index]
    }
    if remaining := set(indices) - bitmaps.keys():
        regions = masks.find_regions(*read_labels(record, classes, size), classes)
        # Matching uses the annotated boxes, because `data.box_jitter` and `data.box_dropout` alter the example's.
        boxes = objects.convert_to_boxes(table, size, classes)[0] if table else regions.boxes
        owners = matching.assign_pixels(regions, boxes) if table else regions.ids
        for row, window in enumerate(ndimage.find_objects(owners)):
            if window and (index := int(boxes.indices[row])) in remaining:
                bitmaps[index] = Bitmap.from_patch(Patch(window[1].start, window[0].start, owners[window] == row + 1))
    return bitmaps


def read_labels(record: ImageRecord, classes: Classes, size: Size) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns a record's labels at the source size, and the values that number its instances, if a file has them."""
    if (file := record.mask) is None:
        assert record.objects is not None
        return objects.rasterize_objects(record.objects, size, classes), None
    values = mask_files.read_mask_values(file.path, file.colors)
    check_label_size(file.path, values.shape, record.image, size)
    labels = masks.convert_to_labels(values, file, classes)
    if file.is_numbered:
        return labels, np.where(values > 0, values.astype(np.int32) + mask_files.INSTANCE_BASE, 0)
    if file.instances:
        instances = mask_files.read_mask_values(file.instances)
        check_label_size(file.instances, instances.shape, record.image, size)
        return labels, instances
    return labels, values if not file.colors and values.max() >= mask_files.INSTANCE_BASE else None


def check_label_size(file: Path | str, label_size: tuple[int, ...], image_path: Path, size: Size) -> None:
    if label_size != size:
        is_transposed = label_size == size[::-1]
        remedy = "Were they drawn without the image's EXIF rotation?" if is_transposed else "Export both at one size."
        message = f"the labels are for {label_size[1]}x{label_size[0]} pixels"
        raise FileError(file, f"{message}, but {image_path.name} is {size[1]}x{size[0]}. {remedy}")


def replace_labels(example: Example, mask: bytes, instances: bytes | None, scores: bytes | None = None) -> Example:
    """Returns `example` with labels that contain all its objects, given as the PNG files of a `LabelFunction`."""
    shape = example.image.shape[:2]
    return dataclasses.replace(
        example,
        boxes=example.boxes._replace(has_mask=np.ones_like(example.boxes.has_mask)),
        mask=PngArray(mask, shape),
        instances=PngArray(instances, shape) if instances else None,
        scores=PngArray(scores, (1, len(example.boxes.labels))).load()[0] / np.float32(255) if scores else None,
    )
