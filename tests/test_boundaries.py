"""Edge labels, normals, STEAL's losses and the level set, each against an independent reference."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage, special
from skimage.segmentation import morphsnakes

from jboxseg import losses
from jboxseg.ops import boundaries, level_set
from jboxseg.structures.classes import IGNORE


def generate_label_map(seed, shape=(24, 31), count=3):
    fields = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(count, *shape)), (0, 3, 3))
    return fields.argmax(0).astype(np.uint8)


def make_ridge(degrees, width=1.0, size=41):
    """A ridge through the middle, whose normal points `degrees` from the x axis towards y."""
    y, x = np.indices((size, size)) - size // 2
    distance = x * np.cos(np.radians(degrees)) + y * np.sin(np.radians(degrees))
    return np.exp(-0.5 * (distance / width) ** 2).astype(np.float32)


@pytest.mark.parametrize(("seed", "radius"), [(0, 1), (1, 2), (2, 2.9)])
def test_edges_are_the_pixels_within_radius_of_the_other_side(seed, radius):
    labels, instances = generate_label_map(seed), generate_label_map(seed + 10)
    labels[:4, :9] = IGNORE

    def find_outline(region):
        complement = ~region & (labels != IGNORE)
        near = [
            ndimage.distance_transform_edt(~side) <= radius if side.any() else False for side in (region, complement)
        ]
        return (complement & near[0]) | (region & near[1])

    by_class = [find_outline(labels == label) for label in (1, 2)]
    by_object = [np.any([find_outline((labels == label) & (instances == i)) for i in range(3)], 0) for label in (1, 2)]
    for xp in (np, jnp):
        actual = boundaries.find_class_edges(xp.asarray(labels), None, 2, boundaries.list_disk_offsets(radius))
        np.testing.assert_array_equal(actual, by_class)
        actual = boundaries.find_class_edges(
            xp.asarray(labels), xp.asarray(instances), 2, boundaries.list_disk_offsets(radius)
        )
        np.testing.assert_array_equal(actual, by_object)


@pytest.mark.parametrize("degrees", range(0, 180, 15))
def test_normals_are_perpendicular_to_the_edge(degrees):
    cosine, sine = (float(part[20, 20]) for part in losses.edge_normals(jnp.asarray(make_ridge(degrees))))
    assert abs((np.degrees(np.arctan2(sine, cosine)) / 2 - degrees + 90) % 180 - 90) < 2


def test_the_nms_loss_is_a_softmax_over_bilinear_samples():
    rng = np.random.default_rng(0)
    strength, angle = rng.random((9, 11), np.float32), rng.uniform(0, np.pi, (9, 11)).astype(np.float32)
    y, x = np.indices(strength.shape)
    samples = [
        ndimage.map_coordinates(strength, [y + t * np.sin(angle), x + t * np.cos(angle)], order=1, mode="nearest")
        for t in range(-2, 3)
    ]
    actual = losses.nms_loss(jnp.asarray(strength), (3 * jnp.cos(2 * angle), 3 * jnp.sin(2 * angle)), temperature=0.1)
    np.testing.assert_allclose(actual, -special.log_softmax(np.array(samples) / 0.1, 0)[2], atol=1e-4)


def test_the_direction_loss_is_the_angle_between_lines_and_its_gradient_is_finite():
    def encode_angle(degrees):
        return jnp.cos(2 * jnp.radians(degrees)), jnp.sin(2 * jnp.radians(degrees))

    actual = losses.direction_loss(encode_angle(jnp.array([10.0, 40, 100, 170, 190])), encode_angle(jnp.full(5, 10.0)))
    np.testing.assert_allclose(np.degrees(actual), [0, 30, 90, 20, 0], atol=0.3)
    zero = jnp.zeros(()), jnp.zeros(())
    for pair in itertools.product([zero, encode_angle(0.0)], repeat=2):
        assert np.isfinite(jax.tree.leaves(jax.grad(losses.direction_loss)(*pair))).all()


def test_balanced_cross_entropy_follows_the_formula():
    rng = np.random.default_rng(0)
    logits, edges = rng.normal(size=(2, 3, 5, 6)).astype(np.float32), rng.random((2, 3, 5, 6)) < 0.1
    labelled = rng.random((2, 5, 6)) < 0.8
    actual = losses.balanced_cross_entropy(jnp.asarray(logits), jnp.asarray(edges), jnp.asarray(labelled))
    for f, y, where, loss in zip(special.expit(logits), edges, labelled, actual, strict=True):
        beta = 1 - y.any(0)[where].mean()
        np.testing.assert_allclose(
            loss, -where.astype(int) * (beta * y * np.log(f) + (1 - beta) * ~y * np.log(1 - f)), 1e-5
        )


@pytest.mark.parametrize("degrees", [0, 30, 90])
def test_test_nms_keeps_only_the_ridge_maximum(degrees):
    kept = boundaries.suppress_non_maxima(make_ridge(degrees, width=2.5))[8:-8, 8:-8] > 0.05
    distance = np.sqrt(-2 * np.log(make_ridge(degrees, width=10)))[8:-8, 8:-8] * 10
    assert distance[kept].max() < 1
    assert kept[distance < 0.3].all()


@pytest.mark.parametrize(("balloon", "smoothing"), [(1, 1), (0, 1), (-1, 2), (1, 0)])
def test_the_level_set_equals_scikit_image(balloon, smoothing, monkeypatch):
    noise = np.random.default_rng(0).random((2, 2, 24, 31))
    # Few distinct bits keep the arithmetic exact in both precisions.
    cost = np.round(ndimage.gaussian_filter(noise, (0, 0, 1.5, 1.5)) * 1024).astype(np.float32) / 1024
    regions = np.array([[generate_label_map(seed) == label for label in (1, 2)] for seed in (0, 1)])
    where = {1: {"grow": cost > 0.5}, 0: {}, -1: {"shrink": cost > 0.5}}[balloon]
    actual = jax.jit(lambda u, field: level_set.evolve_regions(u, field, 5, smoothing=smoothing))(
        regions, level_set.Field(cost, **where)
    )
    for index in np.ndindex(2, 2):
        # scikit-image alternates its two curvature operators across calls, too.
        steps = [
            lambda u: morphsnakes.sup_inf(morphsnakes.inf_sup(u)),
            lambda u: morphsnakes.inf_sup(morphsnakes.sup_inf(u)),
        ]
        monkeypatch.setattr(morphsnakes, "_curvop", morphsnakes._fcycle(steps))
        expected = morphsnakes.morphological_geodesic_active_contour(
            cost[index], 5, regions[index], smoothing, 0.5, balloon
        )
        np.testing.assert_array_equal(actual[index], expected)


def test_each_plane_stops_at_its_best_step():
    regions = jnp.zeros((3, 21, 21), bool).at[:, 9:12, 9:12].set(True)
    field = level_set.Field(jnp.ones(regions.shape), grow=jnp.ones(regions.shape, bool))
    target_areas = jnp.array([9, 49, 400])
    best = level_set.evolve_to_best(regions, field, 4, lambda u: -abs(u.sum((1, 2)) - target_areas), smoothing=0)
    assert best.sum((1, 2)).tolist() == [9, 49, 121]
