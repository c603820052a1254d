"""Simulates coarse and noisy annotation, by eroding or warping true masks."""

import numpy as np
from scipy import ndimage

from jboxseg.structures.classes import IGNORE
from jboxseg.structures.masks import find_unique_values

_WAVELENGTH = 24
"""Pixels between independent displacements of a noisy boundary."""


def erode_labels(labels: np.ndarray, instances: np.ndarray, depth: float, rng: np.random.Generator) -> np.ndarray:
    """Erodes each object by a random fraction of its half-thickness, from 0 to `2 * depth`. The rim becomes background.

    An object is a connected region of one label and one value of `instances`. The image's border does not erode it.
    """
    pairs = np.where(np.isin(labels, (0, IGNORE)), 0, labels.astype(np.int32) << 16 | instances)
    keys = np.searchsorted(np.union1d(0, find_unique_values(pairs)), pairs)
    result = labels.copy()
    for key, window in enumerate(ndimage.find_objects(keys), 1):
        if window:
            window = tuple(slice(max(span.start - 1, 0), span.stop + 1) for span in window)
            inside = keys[window] == key
            components, count = ndimage.label(inside, np.ones((3, 3)))
            distance = ndimage.distance_transform_edt(inside)
            thickness = np.zeros(count + 1)
            np.maximum.at(thickness, components[inside], distance[inside])
            rim = np.minimum(rng.uniform(0, 2 * depth, count + 1), 0.99) * thickness
            result[window][inside & ~inside.all() & (distance <= rim[components])] = 0
    return result


def warp_labels(labels: np.ndarray, pixels: float, rng: np.random.Generator) -> np.ndarray:
    """Warps the mask by a smooth random field, which moves a boundary by `pixels`, as a root mean square."""
    knots = np.array(labels.shape) // _WAVELENGTH + 2
    fields = [ndimage.zoom(rng.normal(size=knots), np.divide(labels.shape, knots), np.float32) for _ in range(2)]
    coordinates = np.indices(labels.shape, np.float32) + [
        pixels * field / np.sqrt(np.mean(field * field)) for field in fields
    ]
    return ndimage.map_coordinates(labels, coordinates, order=0, mode="nearest")
