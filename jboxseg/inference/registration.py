"""Aligns a noisy region by a smooth displacement of its boundary, which keeps the shape that the annotator drew.

A network that has learned from noisy masks predicts blurred edges of the right class. The image's gradient is sharp,
but has no class. Each segment of the boundary moves to where both are strong.
"""

import numpy as np
from scipy import ndimage, sparse, special
from scipy.spatial import KDTree

from jboxseg.ops import boundaries

_OFFSETS = np.array([(0, 0), *boundaries.list_disk_offsets(8)])
"""The candidate displacements, as (dy, dx)."""
_PRIOR_DEVIATION = 3.0
"""The standard deviation of the prior on a displacement, in pixels."""
_WINDOW_DEVIATION = 7.0
"""Boundary pixels pool their evidence in a Gaussian window with this standard deviation."""
_GRADIENT_WEIGHT, _EDGE_WEIGHT, _REGION_WEIGHT = 24.0, 12.0, 2.4
"""The log likelihood that a unit of each term adds, as a mean over the window."""
_HALF_SATURATION = 0.5
"""The gradient, in square roots of 8-bit values for each pixel, that counts half as much as the strongest."""


def compute_image_gradients(image: np.ndarray) -> np.ndarray:
    """The derivatives `[2, H, W, 3]` along y and x. The square root raises the contrast in shadows."""
    values = np.sqrt(image, dtype=np.float32)
    return np.stack([ndimage.gaussian_filter(values, 0.8, order, axes=(0, 1)) for order in ((1, 0), (0, 1))])


def register_region(
    gradients: np.ndarray,
    region: np.ndarray,
    is_boundary: np.ndarray,
    edges: np.ndarray,
    probability: np.ndarray | None,
) -> np.ndarray:
    """Returns `region` after each pixel of its boundary has moved by its posterior mean displacement.

    Args:
        gradients: from `compute_image_gradients`.
        region: bool `[H, W]`.
        is_boundary: bool `[H, W]`, the pixels on both sides of the region's annotated boundary.
        edges: the network's edge probability for the region's class, `[H, W]`.
        probability: its probability of the class, if it has a region output.
    """
    points = np.argwhere(is_boundary)
    points = points[points.sum(1) % 2 == 0]  # A checkerboard samples both sides of the boundary equally.
    if not len(points):
        return region
    distance = compute_signed_distance(region)
    normals = np.stack(np.gradient(ndimage.gaussian_filter(distance, 1.5)))[:, *points.T]
    normals /= np.linalg.norm(normals, axis=0) + 1e-6
    network_evidence = _EDGE_WEIGHT * np.log(edges + 1e-2)
    if probability is not None:
        network_evidence -= _REGION_WEIGHT * np.abs(special.logit(probability)).clip(max=4)

    def compute_evidence(offset: np.ndarray) -> np.ndarray:
        y, x = (points + offset).clip(0, np.array(region.shape) - 1).T
        contrast = np.linalg.norm((gradients[:, y, x] * normals[..., None]).sum(0), axis=-1)
        return network_evidence[y, x] + _GRADIENT_WEIGHT * contrast / (contrast + _HALF_SATURATION)

    log_likelihood = _build_window_matrix(points) @ np.stack([compute_evidence(offset) for offset in _OFFSETS], -1)
    log_prior = -(_OFFSETS**2).sum(1) / (2 * _PRIOR_DEVIATION**2)
    displacements = special.softmax(log_likelihood + log_prior, 1) @ _OFFSETS
    return _warp_plane(distance, points, displacements) > 0


def compute_signed_distance(region: np.ndarray) -> np.ndarray:
    """The distance from each pixel's centre to the region's boundary, which is positive inside."""
    inside, outside = (ndimage.distance_transform_edt(side) if not side.all() else 1e3 for side in (region, ~region))
    return np.where(region, inside - 0.5, 0.5 - outside).astype(np.float32)


def _build_window_matrix(points: np.ndarray) -> sparse.csr_array:
    """The Gaussian weight of each pair of points. A row sums to about 1 along a straight boundary."""
    tree = KDTree(points)
    pairs = tree.sparse_distance_matrix(tree, 2.5 * _WINDOW_DEVIATION, output_type="ndarray")
    weights = np.exp(-0.5 * (pairs["v"] / _WINDOW_DEVIATION) ** 2) / (np.sqrt(2 * np.pi) * _WINDOW_DEVIATION)
    return sparse.csr_array((weights.astype(np.float32), (pairs["i"], pairs["j"])), (len(points),) * 2)


def _warp_plane(plane: np.ndarray, points: np.ndarray, displacements: np.ndarray) -> np.ndarray:
    """Moves `points` by their `displacements`, and the pixels near them by a weighted mean of those."""
    y, x = np.round(points + displacements).astype(int).clip(0, np.array(plane.shape) - 1).T
    sums = np.zeros((3, *plane.shape), np.float32)
    np.add.at(sums, (slice(None), y, x), [*displacements.T, np.ones(len(points))])
    sums = ndimage.gaussian_filter(sums, 3, axes=(1, 2))
    return ndimage.map_coordinates(
        plane, np.indices(plane.shape) - sums[:2] / (sums[2] + 1e-6), order=1, mode="nearest"
    )
