"""Morphological geodesic active contours (Márquez-Neila, Baumela and Álvarez, 2014) on planes `[..., H, W]`.

Leading axes, such as images and classes, evolve independently.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array

from jboxseg.ops import boundaries
from jboxseg.ops.patches import shift
from jboxseg.ops.platform import materialize

_LINES = ((0, 1), (1, 0), (1, 1), (1, -1))


class Field(NamedTuple):
    """The forces on a contour. Each is `[..., H, W]`."""

    cost: Array
    """STEAL's g. The contour moves towards its minima."""
    grow: Array | None = None
    """bool: where the balloon force pushes outwards."""
    shrink: Array | None = None
    """bool: where it pushes inwards."""


def compute_edge_cost(strength: Array, sharpness: float) -> Array:
    """`1 / sqrt(1 + sharpness * f)`, with `f` each plane over its maximum."""
    return jax.lax.rsqrt(1 + sharpness * strength / jnp.maximum(strength.max((-2, -1), keepdims=True), 1e-6))


def _shift_planes(u: Array, dy: int, dx: int) -> Array:
    return shift(u, {u.ndim - 2: dy, u.ndim - 1: dx})


def _reduce_neighbourhood(u: Array, operator: Callable[[Array, Array], Array]) -> Array:
    return functools.reduce(operator, (_shift_planes(u, *offset) for offset in boundaries.list_disk_offsets(1.5)), u)


def _apply_sup_inf(u: Array) -> Array:
    """Keeps the pixels that are the middle of a line of three."""
    return materialize(
        u & functools.reduce(jnp.logical_or, (_shift_planes(u, y, x) & _shift_planes(u, -y, -x) for y, x in _LINES))
    )


def _apply_inf_sup(u: Array) -> Array:
    """Adds the pixels through which every line of three meets the region."""
    return materialize(
        u | functools.reduce(jnp.logical_and, (_shift_planes(u, y, x) | _shift_planes(u, -y, -x) for y, x in _LINES))
    )


def _compute_gradients(x: Array) -> list[Array]:
    """As `numpy.gradient`, but not halved: central differences, and one-sided ones at the border."""
    at = boundaries.make_neighbour_lookup(x, 1)
    return [at(1, 0) - at(-1, 0), at(0, 1) - at(0, -1)]


def _build_step_function(field: Field, smoothing: int) -> Callable[[Array, Array], Array]:
    # A one-sided difference spans half the distance, in the cost and in the region.
    y, x = (jnp.where((jnp.arange(n) == 0) | (jnp.arange(n) == n - 1), 4, 1) for n in field.cost.shape[-2:])
    scales = (jax.lax.broadcast_to_rank(scale, field.cost.ndim) for scale in (y[:, None], x))
    cost_gradients = materialize(
        [gradient * scale for gradient, scale in zip(_compute_gradients(field.cost), scales, strict=True)]
    )

    def step(i: Array, u: Array) -> Array:
        if field.grow is not None:
            u = materialize(jnp.where(field.grow, _reduce_neighbourhood(u, jnp.logical_or), u))
        if field.shrink is not None:
            u = materialize(jnp.where(field.shrink, _reduce_neighbourhood(u, jnp.logical_and), u))
        dy, dx = _compute_gradients(u.astype(jnp.int8))
        attraction = cost_gradients[0] * dy + cost_gradients[1] * dx
        u = materialize(jnp.where(attraction == 0, u, attraction > 0))
        for j in range(smoothing):
            u = jax.lax.cond(
                (i * smoothing + j) % 2 == 0,
                lambda u: _apply_sup_inf(_apply_inf_sup(u)),
                lambda u: _apply_inf_sup(_apply_sup_inf(u)),
                u,
            )
        return u

    return step


def evolve_regions(regions: Array, field: Field, steps: int, *, smoothing: int = 1) -> Array:
    """The bool `regions` after `steps` steps, each of balloon, attraction and `smoothing` rounds of curvature."""
    chex.assert_equal_shape([regions, field.cost])
    return jax.lax.fori_loop(0, steps, _build_step_function(field, smoothing), regions)


def evolve_to_best(
    regions: Array, field: Field, steps: int, score: Callable[[Array], Array], *, smoothing: int = 1
) -> Array:
    """As `evolve_regions`, but each plane stops at the step, from 0, that maximizes its entry of `score` `[...]`."""
    step = _build_step_function(field, smoothing)

    def keep_best(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        u, best, best_score = carry
        u = step(i, u)
        value = score(u)
        return u, jnp.where((value > best_score)[..., None, None], u, best), jnp.maximum(value, best_score)

    return jax.lax.fori_loop(0, steps, keep_best, (regions, regions, score(regions)))[1]
