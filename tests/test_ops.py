import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

from jboxseg.ops import activations, attention, augment, boxes, convolution, normalization
from jboxseg.ops.platform import plain_forms, platform_forms
from jboxseg.structures.batch import MEAN_COLOR
from jboxseg.structures.classes import IGNORE


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def compute_value_and_gradients(function, *arguments):
    @jax.jit
    def compute_both(*arguments):
        y, pullback = jax.vjp(function, *arguments)
        return y, *pullback(jnp.asarray(sample_normal(*y.shape, seed=9)))

    return compute_both(*arguments)


def assert_forms_agree(function, *arguments):
    with plain_forms(True):
        expected = compute_value_and_gradients(function, *arguments)
    for platform in ("cpu", "gpu"):
        with platform_forms(platform):
            actual = compute_value_and_gradients(function, *arguments)
        for actual_array, expected_array in zip(actual, expected, strict=True):
            np.testing.assert_allclose(actual_array, expected_array, atol=2e-5 * np.abs(expected_array).max())


@pytest.mark.parametrize(
    ("size", "kernel", "stride", "dilation"),
    [
        ((8, 12), (3, 1), 1, (1, 1)),
        ((8, 12), (1, 3), 1, (1, 1)),
        ((16, 6), (3, 1), 1, (2, 1)),
        ((6, 32), (1, 3), 1, (1, 4)),
        ((8, 5), (3, 3), 1, (1, 1)),
        ((6, 7), (3, 3), 1, (1, 1)),  # No whole tiles.
        ((6, 6), (3, 1), 1, (4, 1)),
        ((4, 6), (3, 1), 1, (4, 1)),  # The outer taps see only padding.
        ((4, 6), (1, 3), 1, (1, 16)),
        ((1, 2), (3, 3), 1, (1, 1)),  # Fewer pixels than channels.
        ((8, 6), (3, 3), 1, (2, 2)),
        ((7, 9), (3, 3), 1, (2, 2)),  # The rate does not divide the sides.
        ((8, 6), (1, 1), 1, (2, 2)),
        ((8, 6), (1, 1), 1, (1, 1)),
        ((8, 6), (1, 1), 2, (1, 1)),
        ((8, 6), (3, 3), 2, (1, 1)),
        ((8, 6), (7, 7), 2, (1, 1)),
    ],
)
def test_fast_convolution_equals_lax(size, kernel, stride, dilation):
    conv = functools.partial(convolution.conv, stride=stride, dilation=dilation)
    assert_forms_agree(conv, sample_normal(2, *size, 5), sample_normal(*kernel, 5, 3, seed=1))


@pytest.mark.parametrize("size", [2, 3])
def test_fast_transposed_convolution_equals_lax(size):
    assert_forms_agree(convolution.conv_transpose, sample_normal(2, 3, 5, 4), sample_normal(size, size, 6, 4, seed=1))


@pytest.mark.parametrize("size", [2, 3])
def test_fast_pooling_equals_lax_even_on_ties(size):
    assert_forms_agree(functools.partial(convolution.max_pool, size=size), np.maximum(sample_normal(2, 6, 8, 3), 0.5))


@pytest.mark.parametrize(("query_count", "key_count"), [(9, 20), (1024, 1024)])
def test_fast_attention_equals_jax(query_count, key_count):
    arguments = (
        sample_normal(2, query_count, 16),
        sample_normal(2, key_count, 16, seed=1),
        sample_normal(2, key_count, 16, seed=2),
    )
    assert_forms_agree(functools.partial(attention.attend, head_count=2), *arguments)


def test_relu_equals_jax():
    x = sample_normal(4, 5).round()
    np.testing.assert_array_equal(
        compute_value_and_gradients(activations.relu, x), compute_value_and_gradients(jax.nn.relu, x)
    )


def test_batch_norm_backward_equals_autodiff():
    def compute_reference(x, scale, bias):
        mean, variance = x.mean((0, 1, 2), keepdims=True), x.var((0, 1, 2), keepdims=True)
        return (x - mean) / jnp.sqrt(variance + 1e-3) * scale[None, None, None] + bias[None, None, None]

    arguments = 2 + sample_normal(3, 4, 5, 6), sample_normal(6, seed=1), sample_normal(6, seed=2)
    actual = compute_value_and_gradients(lambda *a: normalization.batch_norm(*a, 1e-3, None)[0], *arguments)
    for a, b in zip(actual, compute_value_and_gradients(compute_reference, *arguments), strict=True):
        np.testing.assert_allclose(a, b, atol=5e-5)


def test_batch_norm_statistics_stay_float32_in_bfloat16():
    x = jnp.asarray(3 + sample_normal(4, 32, 32, 2), jnp.bfloat16)
    y, mean, variance = normalization.batch_norm(x, jnp.ones(2), jnp.zeros(2), 1e-5, None)
    assert y.dtype == jnp.bfloat16
    np.testing.assert_allclose(mean, np.float64(x).mean((0, 1, 2)), rtol=1e-5)
    np.testing.assert_allclose(variance, np.float64(x).var((0, 1, 2)), rtol=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_rasterize_equals_a_loop_over_boxes(seed):
    rng = np.random.default_rng(seed)
    corners = np.sort(rng.uniform(-4, 24, (9, 2, 2)), axis=1).reshape(9, 4).astype(np.float32)
    classes = rng.integers(0, 4, 9)
    expected = np.zeros((14, 20, 3), bool)
    for (x0, y0, x1, y1), label in zip(corners, classes, strict=True):
        for y, x in np.ndindex(14, 20):
            if label and x0 <= x + 0.5 < x1 and y0 <= y + 0.5 < y1:
                expected[y, x, label - 1] = True
    np.testing.assert_array_equal(boxes.rasterize_boxes(corners[None], classes[None], (14, 20), 3)[0] > 0, expected)


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_smaller_box_wins_an_overlap_in_any_order(order):
    corners, classes = np.float32([[0, 0, 8, 8], [2, 2, 5, 5]])[order], np.array([1, 2])[order]
    winner = boxes.rasterize_boxes(corners[None], classes[None], (8, 8), 2)[0].argmax(-1)
    assert winner[2:5, 2:5].all()
    assert winner.sum() == 9


def test_halving_keeps_each_box_or_halves_it_about_its_centre():
    halved = boxes.halve_boxes_randomly(jnp.tile(jnp.float32([[0, 0, 8, 4]]), (64, 1)), jax.random.key(0))
    assert set(map(tuple, halved.tolist())) == {(0, 0, 8, 4), (2, 1, 6, 3)}


def test_warp_image_equals_scipy():
    image = np.random.default_rng(0).integers(0, 256, (9, 11, 3), np.uint8)
    warped = augment.warp_image(jnp.asarray(image), jnp.float32([[-0.7, 10.2], [1.3, -1.5]]), (10, 16))
    y, x = np.indices((10, 16)) + 0.5
    for channel in range(3):
        centred = image[..., channel] - float(MEAN_COLOR[channel])
        coordinates = [-1.5 + 1.3 * y - 0.5, 10.2 - 0.7 * x - 0.5]
        expected = ndimage.map_coordinates(centred, coordinates, order=1, mode="grid-constant")
        np.testing.assert_allclose(warped[..., channel], expected, atol=1e-3)


@pytest.mark.parametrize(
    "warp", [[[1, 0], [1, 0]], [[-1, 12], [1, -2]], [[-0.25, 9], [0.5, 1]], [[0.71, -1], [0.71, 0]]]
)
def test_one_pixel_line_has_one_position_in_image_mask_and_box(warp):
    mask = np.zeros((12, 12), np.uint8)
    mask[2:9, 7] = 1
    image = np.uint8(MEAN_COLOR) + 100 * mask[..., None]
    warp, size = jnp.float32(warp), (16, 16)
    moved = np.asarray(augment.warp_mask(jnp.asarray(mask), warp, size))
    box = augment.warp_boxes(jnp.float32([[7, 2, 8, 9]]), warp)
    assert (moved == 1).any()
    np.testing.assert_array_equal(
        boxes.rasterize_boxes(box[None], jnp.ones((1, 1), int), size, 1)[0, ..., 0] > 0, moved == 1
    )
    row = np.asarray(augment.warp_image(jnp.asarray(image), warp, size))[6, :, 0]
    np.testing.assert_array_equal(row > 50, moved[6] == 1)


def test_pixels_outside_the_window_are_ignored():
    moved = augment.warp_mask(jnp.zeros((2, 2), jnp.uint8), jnp.float32([[1, -1], [1, 0]]), (2, 4))
    np.testing.assert_array_equal(moved, [[IGNORE, 0, 0, IGNORE]] * 2)
