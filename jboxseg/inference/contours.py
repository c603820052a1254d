"""Moves masks onto predicted edges: grows coarse masks, and aligns noisy ones."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import ndimage, special

from jboxseg import config
from jboxseg.inference.predictor import ProbabilityMaps
from jboxseg.inference.registration import compute_image_gradients, compute_signed_distance, register_region
from jboxseg.inference.tiling import PADDED_SIDES
from jboxseg.ops import boundaries, level_set, platform
from jboxseg.structures.classes import IGNORE
from jboxseg.structures.masks import find_unique_values

COARSE_STEPS = 60


def align_labels(labels: np.ndarray, maps: ProbabilityMaps, edges_config: config.Edges) -> np.ndarray:
    """STEAL's active alignment. Each class keeps the step whose boundary has the highest likelihood, 0 included."""

    def move_regions(regions: np.ndarray, edges: np.ndarray, probability: np.ndarray | None) -> np.ndarray:
        moved = _call_padded(
            _align_regions,
            (regions, edges),
            edges_config.align_steps,
            edges_config.align_prior,
            edges_config.align_smoothing,
        )
        if not edges_config.align_keeps_area:
            return moved
        log_odds: np.ndarray = (
            np.zeros(regions.shape) if probability is None else special.logit(probability.clip(1e-4, 1 - 1e-4))
        )
        return np.stack([_restore_area(*planes) for planes in zip(regions, moved, log_odds, strict=True)])

    return _move_each_class(labels, maps, move_regions)


def register_labels(labels: np.ndarray, maps: ProbabilityMaps, image: np.ndarray) -> np.ndarray:
    """Aligns each class by `register_region`. `image` is uint8 RGB of the size of `labels`."""
    gradients = compute_image_gradients(image)

    def move_regions(regions: np.ndarray, edges: np.ndarray, probability: np.ndarray | None) -> np.ndarray:
        planes = np.where(labels == IGNORE, labels, regions)
        is_boundary = boundaries.find_class_edges(planes, None, 1, boundaries.list_disk_offsets(1))[:, 0]
        probabilities = [None] * len(regions) if probability is None else probability
        arguments = zip(regions, is_boundary, edges, probabilities, strict=True)
        return np.stack([register_region(gradients, *class_planes) for class_planes in arguments])

    return _move_each_class(labels, maps, move_regions)


def grow_labels(labels: np.ndarray, maps: ProbabilityMaps, steps: int) -> np.ndarray:
    """Inflates each region until it meets an edge or, with a region output, the end of its class."""

    def move_regions(regions: np.ndarray, edges: np.ndarray, probability: np.ndarray | None) -> np.ndarray:
        grown = _call_padded(_grow_regions, (regions, edges, probability), steps)
        return np.stack([_filter_growth(*pair) for pair in zip(regions, grown, strict=True)])

    return _move_each_class(labels, maps, move_regions)


def reassign_instances(instances: np.ndarray, original: np.ndarray, moved: np.ndarray) -> np.ndarray:
    """`instances` for the labels `moved`: a pixel that changed joins the nearest instance of its new label."""
    result, changed = np.array(instances), moved != original
    for label in np.intersect1d(moved[changed], original):
        nearest = ndimage.distance_transform_edt(original != label, return_distances=False, return_indices=True)
        np.copyto(result, instances[*nearest], where=changed & (moved == label))
    return result


def _align_regions(regions: Array, edges: Array, steps: int, prior: float, smoothing: int) -> Array:
    def find_boundary(u: Array) -> Array:
        return boundaries.find_class_edges(u.astype(jnp.uint8), None, 1, boundaries.list_disk_offsets(1))[..., 0, :, :]

    def compute_likelihood(u: Array) -> Array:
        is_boundary = find_boundary(u)
        return jnp.where(
            is_boundary.any((-2, -1)),
            jnp.where(is_boundary, log_edges, 0).sum((-2, -1)) / is_boundary.sum((-2, -1)),
            -jnp.inf,
        )

    log_edges = platform.materialize(jnp.log(edges + 1e-6))
    cost = level_set.compute_edge_cost(edges, 100) + prior * level_set.compute_edge_cost(
        find_boundary(regions).astype(jnp.float32), 100
    )
    return level_set.evolve_to_best(regions, level_set.Field(cost), steps, compute_likelihood, smoothing=smoothing)


def _restore_area(original: np.ndarray, moved: np.ndarray, log_odds: np.ndarray) -> np.ndarray:
    """`moved`, adjusted to the area of `original`.

    Noise moves a boundary both ways, but the level set shrinks objects: the blurred edges of a small one merge in
    its middle. Pixels are ranked by their signed distance in both masks, and by the network's log odds.
    """
    rank = (
        ndimage.gaussian_filter(compute_signed_distance(moved).clip(-5), 1)
        + 0.3 * compute_signed_distance(original)
        + 0.5 * log_odds
    )
    return rank >= np.partition(rank.ravel(), -original.sum())[-original.sum()]


def _grow_regions(regions: Array, edges: Array, probability: Array | None, steps: int) -> Array:
    cost = level_set.compute_edge_cost(edges, 1)
    return level_set.evolve_regions(
        regions, level_set.Field(cost, grow=cost > 0.99 if probability is None else probability > 0.5), steps
    )


def _filter_growth(original: np.ndarray, grown: np.ndarray) -> np.ndarray:
    """Keeps the growth of each region that gained two pixels along most of its outline, and removes no pixel.

    The other regions are assumed to be accurate, and an annotated outline is then better than a predicted one.
    """
    components, count = ndimage.label(grown | original, np.ones((3, 3)))
    distance, nearest = ndimage.distance_transform_edt(~original, return_indices=True)
    ring = (distance > 1) & (distance <= 2)
    has_grown = np.bincount(components[*nearest[:, ring]], np.where(grown[ring], 1, -1), count + 1) > 0
    return original | (grown & has_grown[components])


@functools.cache
def _compile_function(function: Callable[..., Array], *options: Any) -> Callable[..., Array]:
    return jax.jit(lambda *planes: function(*planes, *options), compiler_options=platform.compiler_options())


def _call_padded(function: Callable[..., Array], planes: tuple[np.ndarray | None, ...], *options: Any) -> np.ndarray:
    """Calls `function` on `[classes, h, w]` planes, padded to one of few shapes by repeating their border."""
    k, h, w = jax.tree.leaves(planes)[0].shape
    sides = (next((side for side in PADDED_SIDES if side > length), length + 512 - length % 512) for length in (h, w))
    shape = 1 << (k - 1).bit_length(), *sides
    padding = [(0, padded - length) for padded, length in zip(shape, (k, h, w), strict=True)]
    padded = jax.tree.map(lambda plane: np.pad(plane, padding, "edge"), planes)
    return np.asarray(_compile_function(function, *options)(*padded))[:k, :h, :w]


def _move_each_class(labels: np.ndarray, maps: ProbabilityMaps, move_regions: Callable[..., np.ndarray]) -> np.ndarray:
    """Moves each class's region independently, then resolves overlaps.

    A pixel that its own class still holds keeps it. Another goes to a class that has reached it, or else becomes
    background, or ignored in a mask that has no background.
    """
    present = np.setdiff1d(find_unique_values(labels), [0, IGNORE]).astype(np.uint8)
    if not len(present):
        return labels
    regions = labels == present[:, None, None]
    probability = None if maps.regions is None else maps.regions[present]
    moved = move_regions(regions, maps.edges[present - 1], probability)
    priorities = moved * (1 if probability is None else 1 + probability) + 3 * (moved & regions)
    fallback_labels = np.where(regions.any(0), 0 if (labels == 0).any() else IGNORE, labels)
    return np.where(moved.any(0), present[priorities.argmax(0)], fallback_labels).astype(np.uint8)
