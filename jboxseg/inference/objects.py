"""Separate objects, each with a class, a score, a box and a mask, from a network's pixel maps."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from jboxseg.inference.grouping import group_pixels
from jboxseg.structures.classes import Classes
from jboxseg.structures.instances import Instance
from jboxseg.structures.shapes import Bitmap, Patch

DEFAULT_MIN_SCORE = 0.2


class PixelMaps(NamedTuple):
    """The predictions for one image. All but `class_mask` are at the working size."""

    class_mask: np.ndarray
    """uint8 labels `[H, W]`, at the image's size."""
    labels: np.ndarray
    """uint8 `[h, w]`."""
    scores: np.ndarray
    """float32 `[h, w]`: the label's probability. For a class with boxes, it is multiplied by the box's expected IoU."""
    box_distances: np.ndarray | None
    """float16 `[h, w, 4]`: from the pixel's centre to the left, top, right and bottom of its object's box."""


@dataclass(frozen=True, eq=False)
class PredictedObjects:
    """The objects of one image, best score first. Their masks are run-length encoded until they are requested."""

    instances: list[Instance]
    class_mask: np.ndarray = field(repr=False)
    """uint8 labels `[H, W]`, as from `Predictor.predict`."""
    classes: Classes = field(repr=False)

    def __len__(self) -> int:
        return len(self.instances)

    @property
    def boxes(self) -> np.ndarray:
        """float32 `[n, 4]`: x0, y0, x1, y1 of each mask, with the far edges exclusive."""
        return np.array([instance.box for instance in self.instances], np.float32).reshape(-1, 4)

    @property
    def scores(self) -> np.ndarray:
        """float32 `[n]`, from 0 to 1."""
        return np.array([instance.score for instance in self.instances], np.float32)

    @property
    def labels(self) -> np.ndarray:
        """Integers `[n]` from 1, which index `Predictor.classes`."""
        return np.array([instance.label for instance in self.instances], int)

    @property
    def class_names(self) -> np.ndarray:
        """Strings `[n]`."""
        return np.array(self.classes.names_with_background)[self.labels]

    def iterate_patches(self) -> Iterator[Patch]:
        """Yields each mask within its box: `patch.pixels` is a bool array that covers `image[patch.window]`."""
        for instance in self.instances:
            assert instance.bitmap is not None
            yield instance.bitmap.rasterize(self.class_mask.shape)

    def decode_masks(self) -> np.ndarray:
        """Returns bool `[n, H, W]`. The masks do not overlap."""
        masks = np.zeros((len(self), *self.class_mask.shape), bool)
        for mask, patch in zip(masks, self.iterate_patches(), strict=True):
            mask[patch.window] = patch.pixels
        return masks


def decode_objects(maps: PixelMaps, classes: Classes, min_score: float | None = None) -> PredictedObjects:
    """Groups pixels by their boxes. Classes without boxes, and models without box outputs, give connected regions."""
    instances, region_mask = list[Instance](), maps.class_mask
    if maps.box_distances is not None:
        is_boxed, threshold = np.array(classes.boxed), DEFAULT_MIN_SCORE if min_score is None else min_score
        ids = group_pixels(maps.scores * is_boxed[maps.labels], maps.box_distances, threshold)
        instances += _extract_instances(ids, maps, is_boxed, threshold)
        region_mask = maps.class_mask * ~is_boxed[maps.class_mask] if classes.unboxed else np.zeros((1, 1), np.uint8)
    regions = (_score_region(instance, maps) for instance in _find_connected_instances(region_mask))
    instances += (region for region in regions if (region.score or 0) >= (min_score or 0))
    return PredictedObjects(sorted(instances, key=lambda instance: -(instance.score or 0)), maps.class_mask, classes)


def _find_nearest_pixels(maps: PixelMaps, window: tuple[slice, slice]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows and the columns, at the working size, that are nearest to those of `window` in the image."""
    rows, columns = (
        (2 * np.arange(span.start, span.stop) + 1) * working_side // (2 * side)
        for span, working_side, side in zip(window, maps.labels.shape, maps.class_mask.shape, strict=True)
    )
    return rows, columns


def _find_connected_instances(mask: np.ndarray) -> Iterator[Instance]:
    """Yields each 8-connected region of each class. A class is searched for only where it occurs."""
    for left, top, is_foreground in _find_components(Patch(0, 0, mask > 0)):
        labels = mask[Patch(left, top, is_foreground).window] * is_foreground
        for label, window in enumerate(ndimage.find_objects(labels), 1):
            if window:
                patch = Patch(left + window[1].start, top + window[0].start, labels[window] == label)
                for bitmap in map(Bitmap.from_patch, _find_components(patch)):
                    yield Instance(label, bitmap.compute_box(), bitmap)


def _find_components(patch: Patch) -> Iterator[Patch]:
    components, _ = ndimage.label(patch.pixels, np.ones((3, 3)))
    for index, (rows, columns) in enumerate(ndimage.find_objects(components), 1):
        yield Patch(patch.left + columns.start, patch.top + rows.start, components[rows, columns] == index)


def _score_region(instance: Instance, maps: PixelMaps) -> Instance:
    assert instance.bitmap is not None
    patch = instance.bitmap.rasterize(maps.class_mask.shape)
    rows, columns = _find_nearest_pixels(maps, patch.window)
    return instance._replace(score=float(maps.scores[np.ix_(rows, columns)][patch.pixels].mean()))


def _extract_instances(ids: np.ndarray, maps: PixelMaps, is_boxed: np.ndarray, min_score: float) -> Iterator[Instance]:
    """Each pixel of `maps.class_mask` takes the nearest of `ids`. An object has its most frequent label."""
    # Bilinear upsampling can move an outline into a pixel that is background at the working size.
    grown_ids = ndimage.maximum_filter(ids, 3)
    np.copyto(grown_ids, ids, where=ids > 0)
    height, width = maps.class_mask.shape
    nearest = _find_nearest_pixels(maps, np.s_[0:height, 0:width])
    for index, window in enumerate(ndimage.find_objects(grown_ids), 1):
        if window is None:
            continue
        rows, columns = (
            slice(*np.searchsorted(pixels, [span.start, span.stop]).tolist())
            for pixels, span in zip(nearest, window, strict=True)
        )
        labels = maps.class_mask[rows, columns]
        is_member = (grown_ids[window] == index)[nearest[0][rows] - window[0].start]
        pixels = is_member[:, nearest[1][columns] - window[1].start] & is_boxed[labels]
        score = float(maps.scores[window][ids[window] == index].mean())
        if pixels.any() and score >= min_score:
            bitmap = Bitmap.from_patch(Patch(columns.start, rows.start, pixels))
            yield Instance(int(np.bincount(labels[pixels]).argmax()), bitmap.compute_box(), bitmap, score)
