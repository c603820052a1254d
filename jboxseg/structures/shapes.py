"""Outlines of single objects. Each is rasterized within its own box, so the cost is independent of the image size."""

import math
import re
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from jboxseg.structures.image_size import MAX_PIXELS, Size

Box = tuple[float, float, float, float]


class Patch(NamedTuple):
    left: int
    top: int
    pixels: np.ndarray
    """bool `[h, w]`."""

    @property
    def window(self) -> tuple[slice, slice]:
        height, width = self.pixels.shape
        return slice(self.top, self.top + height), slice(self.left, self.left + width)

    def clip_to_size(self, size: Size) -> "Patch":
        """Returns the part within an image of `size`."""
        left, top = max(self.left, 0), max(self.top, 0)
        rows = slice(top - self.top, max(size[0] - self.top, 0))
        return Patch(left, top, self.pixels[rows, left - self.left : max(size[1] - self.left, 0)])

    def trim_margins(self) -> "Patch":
        """Returns the patch without empty leading and trailing rows and columns."""
        rows, columns = np.flatnonzero(self.pixels.any(1)), np.flatnonzero(self.pixels.any(0))
        if not len(rows):
            return Patch(self.left, self.top, np.zeros((0, 0), bool))
        pixels = self.pixels[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        return Patch(self.left + int(columns[0]), self.top + int(rows[0]), pixels)

    def encode_image_rle(self, size: Size) -> bytes:
        """Returns COCO's compressed RLE over a whole image of `size`, which is in column-major order."""
        lengths = compute_run_lengths(Patch(self.top, self.left, self.pixels.T), size[::-1])
        return compress_run_lengths(lengths.tolist(), size)


class Polygon(NamedTuple):
    points: np.ndarray
    """`[n, 2]`: x and y."""

    @staticmethod
    def from_coordinates(coordinates: Any) -> "Polygon":
        return Polygon(np.asarray(coordinates, np.float32).reshape(-1, 2))

    def to_coordinates(self) -> list[float]:
        """Returns x1, y1, x2, y2... as the shortest decimals that round to the float32 values."""
        return [float(text) for text in self.points.astype(np.float32).ravel().astype(str)]

    def compute_box(self) -> Box:
        return (*self.points.min(0).tolist(), *self.points.max(0).tolist())

    def is_box(self) -> bool:
        """Returns whether the polygon equals its bounding box, which is how some tools store a box."""
        if len(self.points) > 5:
            return False
        low, high = np.isclose(self.points, self.points.min(0)), np.isclose(self.points, self.points.max(0))
        return bool((low | high).all()) and len({tuple(corner) for corner in high.tolist()}) == 4

    def rasterize(self, size: Size) -> Patch:
        """Returns the pixels whose centres are inside the polygon, as pycocotools computes them."""
        left, top = np.floor(self.points.min(0)).clip(0, size[::-1]).astype(int).tolist()
        right, bottom = np.ceil(self.points.max(0)).clip(0, size[::-1]).astype(int).tolist()
        if len(self.points) < 3 or right <= left or bottom <= top:
            return Patch(0, 0, np.zeros((0, 0), bool))
        ring = (self.points - np.array([left, top])).ravel().tolist()
        return Patch(left, top, coco_mask.decode(coco_mask.frPyObjects([ring], bottom - top, right - left)[0]) > 0)


class Bitmap(NamedTuple):
    """A rectangular region of a mask, as COCO's compressed RLE."""

    left: int
    top: int
    size: Size
    counts: bytes

    @staticmethod
    def from_patch(patch: Patch) -> "Bitmap":
        left, top, pixels = patch.trim_margins()
        counts = coco_mask.encode(np.asfortranarray(pixels, np.uint8))["counts"] if pixels.size else b""
        return Bitmap(left, top, (pixels.shape[0], pixels.shape[1]), counts)

    @staticmethod
    def from_json(value: Any) -> "Bitmap":
        left, top, height, width, counts = value
        return Bitmap(left, top, (height, width), counts.encode())

    def to_json(self) -> list[Any]:
        return [*map(int, (self.left, self.top, *self.size)), self.counts.decode()]

    def compute_box(self) -> Box:
        x, y, w, h = coco_mask.toBbox(self._rle).tolist() if self.counts else (0, 0, 0, 0)
        return self.left + x, self.top + y, self.left + x + w, self.top + y + h

    def rasterize(self, size: Size) -> Patch:
        return self.to_patch().clip_to_size(size)

    def to_patch(self) -> Patch:
        """Decodes only the bounding box, even if the run lengths cover a whole image."""
        if self.counts and self._is_trimmed():
            return Patch(self.left, self.top, coco_mask.decode(self._rle).view(bool))
        columns, starts, stops = self.compute_column_spans().T
        if not len(columns):
            return Patch(self.left, self.top, np.zeros((0, 0), bool))
        left, top = int(columns[0]), int(starts.min())
        steps = np.zeros((columns[-1] + 1 - left, stops.max() + 1 - top), np.int8)
        steps[columns - left, starts - top] = 1
        steps[columns - left, stops - top] -= 1
        return Patch(left, top, steps.cumsum(1, np.int8)[:, :-1].T > 0)

    def trim_margins(self) -> "Bitmap":
        """Returns the one encoding of this mask that has no empty margins."""
        return self if self.counts and self._is_trimmed() else Bitmap.from_patch(self.to_patch())

    def _is_trimmed(self) -> bool:
        return coco_mask.toBbox(self._rle).tolist() == [0, 0, self.size[1], self.size[0]]

    def compute_column_spans(self) -> np.ndarray:
        """Returns `[n, 3]`: x, first y and end y of each vertical run of the mask, in image coordinates."""
        height = max(self.size[0], 1)
        ends = decompress_run_lengths(self.counts.decode()).cumsum() if self.counts else np.zeros(0, np.int64)
        bounds = ends[: len(ends) // 2 * 2]
        column_starts = np.arange(bounds[0] // height + 1, -(-bounds[-1] // height)) * height if len(bounds) else bounds
        before, after = np.searchsorted(ends, column_starts), np.searchsorted(ends, column_starts, "right")
        inside = column_starts[(after % 2 == 1) & (before == after)]
        starts, stops = np.sort(np.concatenate([bounds, inside, inside])).reshape(-1, 2).T
        columns, rows = np.divmod(starts, height)
        spans = np.column_stack([columns + self.left, rows + self.top, rows + self.top + stops - starts])
        return spans[stops > starts]

    @property
    def _rle(self) -> dict[str, Any]:
        return {"size": list(self.size), "counts": self.counts}


Shape = Polygon | Bitmap


def validate_size(height: Any, width: Any) -> Size:
    """Checks the size that a file declares for a bitmap, before it is allocated."""
    size = int(height), int(width)
    if min(size) < 1 or math.prod(size) > MAX_PIXELS:
        raise ValueError(f"a mask cannot be {width}x{height} pixels")
    return size


def validate_run_lengths(runs: Any, size: Size) -> np.ndarray:
    lengths = np.asarray(runs, np.int64)
    if lengths.min() < 0 or lengths.max() > MAX_PIXELS or lengths.sum() != math.prod(size):
        raise ValueError(f"a mask's run lengths do not add up to its {math.prod(size)} pixels")
    return lengths


def compress_run_lengths(lengths: list[int], size: Size) -> bytes:
    return coco_mask.frPyObjects({"size": list(size), "counts": lengths}, *size)["counts"]


def decompress_run_lengths(counts: str) -> np.ndarray:
    """Returns the run lengths of a compressed COCO RLE, which pycocotools neither exposes nor validates.

    Each value is signed and has 5-bit digits, least significant first, with 32 added to all but the last and 48 to
    each. From the fourth on, a value is the difference to the run two before.
    """
    if not re.fullmatch(r"(?:[P-o]{0,6}[0-O])+", counts):
        raise ValueError("a mask's compressed run lengths are corrupt")
    digits = np.frombuffer(counts.encode(), np.uint8).astype(np.int64) - 48
    lengths = np.diff(np.flatnonzero(digits < 32), prepend=-1)
    starts = lengths.cumsum() - lengths
    signed = np.where((digits >= 16) & (digits < 32), digits - 32, digits & 31)
    runs = np.add.reduceat(signed * 32 ** (np.arange(len(digits)) - np.repeat(starts, lengths)), starts)
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs


def decode_run_lengths(runs: Any, size: Size) -> np.ndarray:
    """Returns a bool array of `size`, from row-major run lengths that start with background."""
    lengths = validate_run_lengths(runs, size)
    return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(size)


def rotate_points(points: np.ndarray, degrees: float, pivot: tuple[float, float]) -> Polygon:
    """Rotates `points` clockwise about `pivot`, with the y axis pointing down."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return Polygon.from_coordinates((points - pivot) @ np.array([[cos, sin], [-sin, cos]]) + pivot)


def get_box_corners(box: Box) -> np.ndarray:
    x0, y0, x1, y1 = box
    return np.array([[x0, y0], [x1, y0], [x1, y1], [x0, y1]])


def make_ellipse(centre: tuple[float, float], radii: tuple[float, float], degrees: float = 0) -> Polygon:
    angles = np.linspace(0, 2 * np.pi, 128, endpoint=False)
    return rotate_points(np.column_stack([np.cos(angles), np.sin(angles)]) * radii + centre, degrees, centre)


def compute_run_lengths(patch: Patch, size: Size) -> np.ndarray:
    """Returns the row-major run lengths of an image of `size`, background first, from the pixels of `patch` alone."""
    padded = np.zeros((len(patch.pixels), patch.pixels.shape[1] + 2), bool)
    padded[:, 1:-1] = patch.pixels
    rows, columns = np.nonzero(padded[:, 1:] != padded[:, :-1])
    offsets = (rows + patch.top) * size[1] + columns + patch.left
    # A run that ends a row continues if the next row starts with one.
    continued = np.flatnonzero(offsets[1:] == offsets[:-1])
    offsets = np.delete(offsets, np.append(continued, continued + 1)) if len(continued) else offsets
    lengths = np.diff(np.concatenate([[0], offsets, [size[0] * size[1]]]))
    return lengths if lengths[-1] else lengths[:-1]
