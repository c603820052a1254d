"""Converts between the representations of an outline: shapes, one bitmap, and polygons."""

from collections.abc import Sequence

import contourpy
import numpy as np
from scipy import spatial

from jboxseg.structures.image_size import Size
from jboxseg.structures.shapes import Patch, Polygon, Shape


def align_patches(patches: Sequence[Patch], margin: int = 0) -> tuple[int, int, list[np.ndarray]]:
    """Returns the left and top of the region that holds all `patches` and `margin`, and each one's pixels in it."""
    left, top, shape = _compute_extent(patches, margin)
    planes = [np.zeros(shape, bool) for _ in patches]
    for plane, patch in zip(planes, patches, strict=True):
        if patch.pixels.size:
            plane[Patch(patch.left - left, patch.top - top, patch.pixels).window] = patch.pixels
    return left, top, planes


def _compute_extent(patches: Sequence[Patch], margin: int = 0) -> tuple[int, int, Size]:
    patches = [patch for patch in patches if patch.pixels.size]
    left, top = (min((patch.window[axis].start for patch in patches), default=0) - margin for axis in (1, 0))
    bottom, right = (max((patch.window[axis].stop for patch in patches), default=0) + margin for axis in (0, 1))
    return left, top, (bottom - top, right - left)


def unite_patches(patches: Sequence[Patch]) -> Patch:
    if len(patches) == 1:
        return patches[0].trim_margins()
    left, top, shape = _compute_extent(patches)
    pixels = np.zeros(shape, bool)
    for patch in patches:
        if patch.pixels.size:
            pixels[Patch(patch.left - left, patch.top - top, patch.pixels).window] |= patch.pixels
    return Patch(left, top, pixels).trim_margins()


def rasterize_parts(parts: Sequence[Shape], size: Size) -> Patch:
    """Returns the union of `parts`, within an image of `size`."""
    return unite_patches([part.rasterize(size) for part in parts])


def trace_polygons(patch: Patch) -> list[Polygon]:
    """Returns one polygon for each 4-connected or touching region. Holes join the exterior by zero-width cuts."""
    padded = np.zeros(np.add(patch.pixels.shape, 2))
    padded[1:-1, 1:-1] = patch.pixels
    generator = contourpy.contour_generator(z=padded, fill_type="OuterOffset")
    polygons = []
    for points, offsets in zip(*generator.filled(0.5, 2), strict=True):
        ring = join_rings([_drop_collinear_points(ring[:-1]) for ring in np.split(points, offsets[1:-1])])
        polygons.append(Polygon.from_coordinates(ring + np.array([patch.left, patch.top]) - 0.5))
    return polygons


def join_rings(rings: Sequence[np.ndarray]) -> np.ndarray:
    """Returns one ring, in which a shortest zero-width cut joins each of `rings` to the one with the most points."""
    if len(rings) == 1:
        return rings[0]
    base, *others = sorted(rings, key=len, reverse=True)
    tree, segments = spatial.KDTree(base), [[point[None]] for point in base]
    for ring in others:
        distances, indices = tree.query(ring)
        start = int(distances.argmin())
        segments[indices[start]] += [ring[start:], ring[: start + 1], base[indices[start], None]]
    return np.concatenate([points for segment in segments for points in segment])


def _drop_collinear_points(ring: np.ndarray) -> np.ndarray:
    edges = np.diff(np.concatenate([ring[-1:], ring, ring[:1]]), axis=0)
    return ring[edges[:-1, 0] * edges[1:, 1] != edges[:-1, 1] * edges[1:, 0]]
