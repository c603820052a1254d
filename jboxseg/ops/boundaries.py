"""Edges of label maps, their normals, and non-maximum suppression.

Maps are planes, `[..., H, W]`. Each function takes NumPy arrays or JAX arrays and returns the same type, so that
the training step and the evaluator share one definition.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

from jboxseg.structures.classes import IGNORE

Planes = Any


def make_neighbour_lookup(x: Planes, reach: int) -> Callable[[int, int], Planes]:
    """A function from `(dy, dx)` to the shifted planes. The border is repeated, so it creates no edge."""
    height, width = x.shape[-2:]
    padded = x.__array_namespace__().pad(x, [(0, 0)] * (x.ndim - 2) + [(reach, reach)] * 2, mode="edge")
    return lambda dy, dx: padded[..., reach + dy : reach + dy + height, reach + dx : reach + dx + width]


def list_disk_offsets(radius: float) -> list[tuple[int, int]]:
    """The offsets to every other pixel within `radius`."""
    span = range(-int(radius), int(radius) + 1)
    return [offset for offset in itertools.product(span, span) if 0 < math.hypot(*offset) <= radius]


def find_class_edges(
    labels: Planes, instances: Planes | None, num_classes: int, offsets: list[tuple[int, int]]
) -> Planes:
    """bool `[..., num_classes, H, W]`: the pixels on each class's boundary, on both its sides.

    A pixel is on the boundary of its own class and of its neighbour's if, at one of `offsets`, that neighbour has
    another label, or is another of `instances`. Ignored pixels make no boundary.
    """
    xp, labels = labels.__array_namespace__(), labels[..., None, :, :]
    reach = max(max(map(abs, offset)) for offset in offsets)
    classes = xp.arange(1, num_classes + 1, dtype=labels.dtype).reshape((1,) * (labels.ndim - 3) + (-1, 1, 1))
    get_shifted_labels = make_neighbour_lookup(labels, reach)
    get_shifted_instances = None if instances is None else make_neighbour_lookup(instances[..., None, :, :], reach)
    is_class, edges = labels == classes, False
    for offset in offsets:
        neighbour = get_shifted_labels(*offset)
        differs = neighbour != labels
        if get_shifted_instances:
            differs |= get_shifted_instances(*offset) != get_shifted_instances(0, 0)
        edges |= differs & (neighbour != IGNORE) & (labels != IGNORE) & (is_class | (neighbour == classes))
    return edges


def smooth_planes(x: Planes, radius: int) -> Planes:
    """A triangle filter of this radius."""
    weights = {d: (radius + 1 - abs(d)) / (radius + 1) ** 2 for d in range(-radius, radius + 1)}
    for dy, dx in ((1, 0), (0, 1)):
        get_shifted = make_neighbour_lookup(x, radius)
        x = sum(weight * get_shifted(d * dy, d * dx) for d, weight in weights.items())
    return x


def compute_ridge_normals(smoothed: Planes) -> tuple[Planes, Planes]:
    """The direction across each ridge: the eigenvector of the Hessian's lowest eigenvalue.

    A direction θ, from the x axis towards y, is only known modulo π, so it is given as a multiple of
    `(cos 2θ, sin 2θ)`. That is linear in the map, and zero where the map is flat.
    """
    get_shifted = make_neighbour_lookup(smoothed, 1)
    return get_shifted(1, 0) + get_shifted(-1, 0) - get_shifted(0, 1) - get_shifted(0, -1), (
        get_shifted(1, -1) + get_shifted(-1, 1) - get_shifted(1, 1) - get_shifted(-1, -1)
    ) / 2


def sample_along_normals(x: Planes, direction: tuple[Planes, Planes], reach: int) -> list[Planes]:
    """Bilinear samples of `x` at `-reach..reach` pixels from each pixel, along `compute_ridge_normals`.

    Each is a weighted sum of shifted planes: a gather's gradient would be a slow scatter.
    """
    xp, get_shifted = x.__array_namespace__(), make_neighbour_lookup(x, reach)
    angle = xp.arctan2(direction[1], direction[0]) / 2
    cosine, sine = xp.cos(angle), xp.sin(angle)  # The cosine is never negative.

    def sample_at(distance: int) -> Planes:
        n, sign = abs(distance), 1 if distance > 0 else -1
        rows = {dy: xp.maximum(1 - abs(n * sine - dy), 0) for dy in range(-n, n + 1)}
        columns = {dx: xp.maximum(1 - abs(n * cosine - dx), 0) for dx in range(n + 1)}
        return sum(
            wy * sum(wx * get_shifted(sign * dy, sign * dx) for dx, wx in columns.items()) for dy, wy in rows.items()
        )

    return [sample_at(distance) if distance else x for distance in range(-reach, reach + 1)]


def suppress_non_maxima(strength: Planes) -> Planes:
    """Test NMS (after Dollár and Zitnick, 2015): smooths, and keeps the pixels within 1% of their ridge."""
    xp, strength = strength.__array_namespace__(), smooth_planes(strength, 1)
    smoothed = smooth_planes(strength, 4)
    # On a ridge's flanks the map curves upwards, and the other eigenvector crosses it.
    sign = xp.sign(4 * smoothed - sum(make_neighbour_lookup(smoothed, 1)(*offset) for offset in list_disk_offsets(1)))
    cosine, sine = compute_ridge_normals(smoothed)
    before, _, after = sample_along_normals(strength, (sign * cosine, sign * sine), 1)
    return xp.where(1.01 * strength >= xp.maximum(before, after), strength, 0)
