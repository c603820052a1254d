"""Decides whether an outline is a known mask in another encoding, or an edit of it.

An IoU threshold cannot: tracing a small mask changes more pixels than a small correction of a large one. But a
conversion is systematic. Its vertices lie on the mask's boundary, and its rasterization differs on two sides only.
"""

import enum
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from jboxseg.formats import outlines
from jboxseg.structures.image_size import Size
from jboxseg.structures.shapes import Patch, Polygon, Shape

_VERTEX_TOLERANCE = 0.25
"""In pixels. Rounding to whole pixels needs none, since it moves a vertex along the boundary."""
_MIN_SIMPLIFICATION, _RELATIVE_SIMPLIFICATION = 2, 0.02
"""How far an edge between two vertices may leave the boundary: in pixels, or as a fraction of the longer side."""
_MAX_SPECK_AREA = 9
"""A tracer may drop a disconnected part of at most this many pixels."""
_MIN_RIM_FRACTION = 0.5
_MARGIN = 2


class Match(enum.Enum):
    EXACT = enum.auto()
    APPROXIMATE = enum.auto()
    """Equal up to the error of tracing, simplifying, rounding or rasterizing."""
    FILLED = enum.auto()
    """As `APPROXIMATE`, but without the holes."""
    DIFFERENT = enum.auto()


def compare_outline(parts: Sequence[Shape], reference: Patch, size: Size) -> Match:
    patch = outlines.rasterize_parts(parts, size)
    if are_patches_equal(patch, reference):
        return Match.EXACT
    if not reference.pixels.size:
        return Match.DIFFERENT
    polygons = [part.points for part in parts if isinstance(part, Polygon)]
    is_traced = len(polygons) == len(parts)
    if is_traced and not is_on_boundary(np.concatenate(polygons), reference):
        return Match.DIFFERENT
    left, top, (actual, expected) = outlines.align_patches([patch, reference], _MARGIN)
    if is_traced:
        actual = _draw_edges(actual, [points - (left, top) for points in polygons])
    is_equivalent = _is_simplification if is_traced else _differs_by_rim
    if is_equivalent(actual, expected) and not _are_holes_filled(actual, expected):
        return Match.APPROXIMATE
    return Match.FILLED if is_equivalent(actual, ndimage.binary_fill_holes(expected)) else Match.DIFFERENT


def are_patches_equal(first: Patch, second: Patch) -> bool:
    return first[:2] == second[:2] and np.array_equal(first.pixels, second.pixels)


def is_on_boundary(points: np.ndarray, reference: Patch) -> bool:
    """Returns whether all `points` `[n, 2]` are on the boundary of `reference`, under one tracer's convention."""
    pixels = np.pad(reference.pixels, _MARGIN)
    points = points - (reference.left - _MARGIN, reference.top - _MARGIN)

    def sample_pixels(offset: float, radius: float) -> np.ndarray:
        """Returns `[n, 9]`: the mask on a 3 x 3 grid around each of `points + offset`."""
        grid = np.array([(x, y) for x in (-radius, 0, radius) for y in (-radius, 0, radius)])
        indices = np.floor(points[:, None] + offset + grid).clip(0, np.array(pixels.shape[::-1]) - 1).astype(int)
        return pixels[indices[..., 1], indices[..., 0]]

    # Pixel centres are at half-integers in our polygons, and at integers in those of scikit-image.
    for offset in (0, 0.5):
        samples = sample_pixels(offset, _VERTEX_TOLERANCE)
        if (samples.any(1) & ~samples.all(1)).all():
            return True
    # OpenCV lists the indices of the mask's outermost pixels.
    samples = sample_pixels(0.5, 1)
    is_integer = np.abs(points - points.round()).max() <= _VERTEX_TOLERANCE
    return bool(is_integer and (samples[:, 4] & ~samples.all(1)).all())


def has_holes(pixels: np.ndarray) -> bool:
    return bool((ndimage.binary_fill_holes(pixels) != pixels).any())


def _are_holes_filled(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Holes that are too thin to survive every rasterizer do not count."""
    holes = ndimage.binary_erosion(ndimage.binary_fill_holes(expected) & ~expected, np.ones((3, 3)))
    return bool(holes.any() and actual[holes].all())


def _draw_edges(pixels: np.ndarray, rings: Sequence[np.ndarray]) -> np.ndarray:
    """Adds the edges of `rings`, because a thin part can be traced as a polygon without area."""
    image = Image.fromarray(pixels)
    for ring in rings:
        ImageDraw.Draw(image).line(np.vstack([ring, ring[:1]]).ravel().tolist(), fill=1)
    edges = np.asarray(image.convert("L")) > 0
    return pixels | edges


def _is_simplification(actual: np.ndarray, expected: np.ndarray) -> bool:
    width = 2 * max(_MIN_SIMPLIFICATION, round(_RELATIVE_SIMPLIFICATION * max(expected.shape))) + 1
    # The cuts that join parts and holes are lines of one pixel.
    if ndimage.binary_erosion(actual & ~ndimage.maximum_filter(expected, width), np.ones((2, 2))).any():
        return False
    components, _ = ndimage.label(expected, np.ones((3, 3)))
    missing = components[expected & ~ndimage.maximum_filter(actual, width)]
    return bool((np.bincount(components.ravel())[missing] <= _MAX_SPECK_AREA).all())


def _differs_by_rim(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Rasterizers disagree on whether a polygon contains the pixels along its right and bottom edges."""
    shifts = (0, 0), (0, 1), (1, 0), (1, 1)
    grown = np.any([np.roll(expected, shift, (0, 1)) for shift in shifts], 0)
    corner_counts = np.sum([np.roll(expected, np.negative(shift), (0, 1)) for shift in shifts], 0)
    # A pixel with three corners in the polygon has its centre on a diagonal edge, and can fall on either side.
    bounds = (expected, grown, grown), (corner_counts == 4, expected | (corner_counts == 3), corner_counts == 4)
    return any(
        not ((lower & ~actual) | (actual & ~upper)).any()
        and (actual ^ expected).sum() >= _MIN_RIM_FRACTION * (extreme ^ expected).sum() > 0
        for lower, upper, extreme in bounds
    )
