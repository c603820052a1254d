import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from scipy import special
from scipy.spatial import distance

from benchmarks import torch_baseline
from jboxseg import config, losses
from jboxseg.errors import UserError
from jboxseg.structures.classes import IGNORE, Classes
from jboxseg.structures.statistics import Gaussian
from jboxseg.tasks import methods
from jboxseg.tasks.outputs import OutputLayout
from jboxseg.tasks.segmentation import Segmentation, make_targets
from jboxseg.tasks.task import LossInputs

KEYS = np.uint32([[0, 1], [0, 2]])
ONE_CLASS, TWO_CLASSES = Classes(("a",)), Classes(("a", "b"))


def build_targets(classes, mask=None, has_mask=(True, False), boxes=((1, 1, 5, 4), (4, 2, 8, 6)), loose=False):
    """A mask image and a box-only image, 6 x 8, with one box of the first class and one of the last."""
    if mask is None:
        mask = np.zeros((2, 6, 8), np.int32)
        mask[0, 2:4, 2:5] = 1
    labels = np.array([[0, 0], [1, len(classes.names)]]) * np.any(boxes)
    arrays = mask, has_mask, np.float32([np.zeros((2, 4)), boxes]), labels, np.full((2, 2), loose)
    return make_targets(*map(jnp.asarray, arrays), classes)


def sample_normal(channels, seed=0):
    return jnp.asarray(2 * np.random.default_rng(seed).normal(size=(2, 6, 8, channels)), jnp.float32)


def sum_terms(terms):
    return sum(term.total / jnp.maximum(term.count, 1) for term in terms.values())


def test_partial_cross_entropy_has_known_values():
    logits = jnp.log(jnp.float32([[0.5, 0.3, 0.2]] * 3))
    allowed = jnp.array([[False, True, False], [True, False, True], [True, True, True]])
    np.testing.assert_allclose(losses.partial_cross_entropy(logits, allowed), -np.log([0.3, 0.7, 1]), atol=1e-6)


@pytest.mark.parametrize(("classes", "k"), [(ONE_CLASS, 1), (TWO_CLASSES, 3)])
@pytest.mark.parametrize("blend", [False, True])
def test_each_term_has_exactly_zero_gradient_on_the_other_output(classes, k, blend):
    logits = Gaussian(sample_normal(k), jnp.abs(sample_normal(k, 1)) + 0.1)
    gradients = jax.jit(jax.jacrev(lambda g: losses.label_uncertainty(g, build_targets(classes), KEYS, blend=blend)))(
        logits
    )
    labels, variance = gradients["labels"].total, gradients["variance"].total
    assert not labels.variance.any()
    assert not variance.mean.any()
    assert labels.mean.all()
    np.testing.assert_array_equal(variance.variance.any(-1), build_targets(classes).weak)


def test_monte_carlo_agrees_with_quadrature():
    mean, variance = np.float32([[0.5, -1, 2], [3, 0, -2]]), np.float32([[4, 0.5, 2], [9, 1, 0.1]])
    nodes, weights = special.roots_hermitenorm(40)
    grid, mass = (
        np.array(list(itertools.product(nodes, repeat=3))),
        np.prod(list(itertools.product(weights, repeat=3)), 1),
    )
    exact = [
        mass @ special.softmax(m + np.sqrt(v) * grid, 1)[:, y] / mass.sum()
        for m, v, y in zip(mean, variance, (1, 2), strict=True)
    ]
    sampled = losses.sampled_cross_entropy(
        Gaussian(mean, variance), jnp.array([1, 2]), jax.random.key(0), samples=80_000
    )
    np.testing.assert_allclose(np.exp(-sampled), exact, rtol=0.03)


def test_the_sampled_loss_for_many_classes_equals_the_unrolled_form(monkeypatch):
    mean, variance = np.random.default_rng(0).uniform(0.1, 3, (2, 2, 2, 3)).astype(np.float32)
    arguments = Gaussian(mean, variance), jnp.array([[0, 1], [2, 1]]), jax.random.key(0)
    expected = losses.sampled_cross_entropy(*arguments, samples=4)
    monkeypatch.setattr("jboxseg.losses.uncertainty._MAX_UNROLLED_CLASSES", 0)
    np.testing.assert_allclose(losses.sampled_cross_entropy(*arguments, samples=4), expected, rtol=1e-5)


def test_the_probit_form_agrees_with_quadrature():
    mean, variance = np.meshgrid(np.linspace(-4, 4, 9, dtype=np.float32), np.float32([0.1, 2.5, 10]))
    nodes, weights = special.roots_hermitenorm(80)
    exact = special.expit(mean[..., None] + np.sqrt(variance)[..., None] * nodes) @ weights / weights.sum()
    actual = np.exp(-losses.probit_cross_entropy(Gaussian(mean, variance), np.ones_like(mean)))
    np.testing.assert_allclose(actual, exact, atol=0.017)


def test_memory_does_not_grow_with_the_number_of_samples():
    x, labels = jnp.ones((64, 64, 20)), jnp.zeros((64, 64), int)

    def measure_memory(samples):
        def compute_loss(variance):
            return losses.sampled_cross_entropy(Gaussian(x, variance), labels, jax.random.key(0), samples=samples).sum()

        return jax.jit(jax.value_and_grad(compute_loss)).lower(x).compile().memory_analysis().temp_size_in_bytes

    # The table of draws grows. All the extra samples together cost less than half of one stored image.
    assert measure_memory(512) - measure_memory(16) < x.nbytes / 2


def test_one_class_matches_the_pytorch_baseline():
    outputs, targets = sample_normal(2), build_targets(ONE_CLASS)
    actual, gradient = jax.value_and_grad(
        lambda x: sum_terms(
            losses.label_uncertainty(
                OutputLayout(1, has_variance=True).split_tensor(x).gaussian, targets, KEYS, margin=None
            )
        )
    )(outputs)
    x = torch.tensor(np.asarray(outputs), requires_grad=True)
    expected = torch_baseline.uncertainty_loss(
        x.permute(0, 3, 1, 2), torch.tensor(np.asarray(targets.labels)), torch.tensor(np.asarray(targets.weak))
    )
    expected.backward()
    np.testing.assert_allclose(actual, expected.item(), rtol=1e-5)
    np.testing.assert_allclose(gradient, x.grad, atol=1e-7)


@pytest.mark.parametrize(("variance", "blend", "weight"), [(2.4, False, 0), (2.6, False, 1), (2.5, True, 0.5)])
def test_a_label_flips_where_the_variance_passes_the_threshold(variance, blend, weight):
    targets, mean = build_targets(ONE_CLASS), jnp.zeros((2, 6, 8, 1))

    def compute_loss(mean):
        return losses.label_uncertainty(Gaussian(mean, mean * 0 + variance), targets, KEYS, blend=blend, margin=None)[
            "labels"
        ].total

    np.testing.assert_allclose(jax.grad(compute_loss)(mean)[targets.weak], 0.5 - (1 - weight), atol=1e-6)


def test_flip_is_restricted_to_allowed_labels_except_under_the_thesis_rule():
    mean = jnp.broadcast_to(jnp.float32([1, 0, 2]), (2, 6, 8, 3)).at[:, 2:, :4, 1].set(5)
    guarded, thesis = (
        losses.flipped_labels(mean, build_targets(TWO_CLASSES), margin=margin)[1] for margin in (0.5, None)
    )
    assert (guarded[1, 1], guarded[3, 4], thesis[1, 1]) == (0, 2, 2)


@pytest.mark.parametrize(("mean", "label"), [(0.5, 1), (-0.9, 1), (-1.1, 0)])
def test_by_default_a_flip_needs_the_mean_to_prefer_it_by_the_margin(mean, label):
    assert losses.flipped_labels(jnp.full((2, 6, 8, 1), mean), build_targets(ONE_CLASS), margin=1.0)[1, 1, 1] == label


def test_class_that_the_model_has_not_learned_keeps_its_box_labels():
    targets = build_targets(TWO_CLASSES)
    mean = jnp.broadcast_to(jnp.float32([5, 0, 0]), (2, 6, 8, 3)).at[:, 2:, :4, 1].set(9)
    labels = losses.flipped_labels(mean, targets)[1]
    assert (labels[1, 1], labels[2, 1]) == (0, 1)
    assert (labels[targets.labels[1] == 2] == 2).all()


def test_a_class_without_boxes_may_lie_anywhere_in_a_box_only_image():
    allowed = build_targets(Classes(("a", "road", "b"), ("road",))).allowed
    assert allowed[1, 0, 0].tolist() == [True, False, True, False]
    assert allowed[1, 1, 1].tolist() == [True, True, True, False]
    assert allowed[0, 0, 0].tolist() == [True, False, False, False]


def test_an_outline_in_a_box_only_image_counts_as_a_mask():
    mask = np.zeros((2, 6, 8), np.int32)
    mask[1, 0:2, 1] = 2
    targets = build_targets(TWO_CLASSES, mask)
    assert targets.labels[1, :3, 1].tolist() == [2, 2, 1]
    assert targets.weak[1, :3, 1].tolist() == [False, False, True]


def test_dice_loss_counts_only_pixels_with_a_known_label():
    mask = np.zeros((2, 6, 8), np.int32)
    mask[0, 2:4, 2:5], mask[0, 0], mask[1, 5, :3] = 1, IGNORE, 1
    predicted = np.random.default_rng(0).integers(0, 3, mask.shape)
    actual = losses.dice_loss(50 * jax.nn.one_hot(predicted, 3), build_targets(TWO_CLASSES, mask), smoothing=0)
    # No pixel is surely of the second class. Those in the first class's box may or may not be of that one.
    counted = mask != IGNORE
    counted[1, 1:4, 1:5] = False
    expected = [distance.dice(p[c] == 1, m[c] == 1) for p, m, c in zip(predicted, mask, counted, strict=True)]
    assert (actual.total, actual.count) == pytest.approx((sum(expected), 2), abs=1e-5)


def test_recall_weights_classes_equally_and_has_a_gradient_at_zero_probability():
    mask = np.zeros((2, 6, 8), np.int32)
    mask[0, :4], mask[0, 5, 5] = 1, 2
    targets, logits = (
        build_targets(TWO_CLASSES, mask),
        jnp.broadcast_to(jnp.log(jnp.array([0.75, 0.25, 1e-12])), (2, 6, 8, 3)),
    )
    assert losses.recall(logits, targets, smoothing=0).total == pytest.approx(-np.log(0.25) - np.log(1e-12), rel=1e-5)
    assert losses.recall(logits, targets).count == 2

    def compute_gradient(compute_loss):
        return jax.grad(lambda x: compute_loss(x, targets).total)(logits)[0, 5, 5, 2]

    assert compute_gradient(losses.recall) == pytest.approx(-1 / 101) and abs(compute_gradient(losses.dice_loss)) < 1e-9


def test_regression_follows_its_formula():
    targets, mean, variance = build_targets(ONE_CLASS), sample_normal(1), jnp.abs(sample_normal(1, 1))
    error, v = (targets.labels - mean[..., 0]) ** 2, variance[..., 0] + 0.1
    for boxes_only, where in ((True, targets.weak), (False, np.arange(2).reshape(2, 1, 1) == 1)):
        expected = np.where(where, error / (2 * v) + np.log(v) / 2, error).mean()
        actual = losses.regression_uncertainty(Gaussian(mean, variance), targets, boxes_only=boxes_only)
        np.testing.assert_allclose(sum_terms(actual), expected, rtol=1e-5)


def test_soft_bootstrap_follows_its_formula():
    targets, logits = build_targets(TWO_CLASSES), sample_normal(3)
    q, y = special.softmax(logits, -1), np.eye(3)[targets.labels]
    target = np.where(targets.weak[..., None], 0.7 * y + 0.3 * q, y)
    np.testing.assert_allclose(
        sum_terms(losses.soft_bootstrap(logits, targets, beta=0.7)), -(target * np.log(q)).sum(-1).mean(), rtol=1e-5
    )


def test_faded_boxes_weigh_the_centre_fully_and_the_border_less():
    targets = build_targets(ONE_CLASS, boxes=((1, 1, 6, 4), (0, 0, 0, 0)))
    weight = (
        2
        * np.abs(jax.grad(lambda x: losses.faded_boxes(x, targets)["labels"].total)(jnp.zeros((2, 6, 8, 1))))[1, ..., 0]
    )
    np.testing.assert_allclose(
        [weight[2, 3], weight[2, 1], weight[5, 7]], [1, np.exp(-0.5 * (2 / 1.25) ** 2), 1], rtol=1e-5
    )


def test_tightness_equals_a_loop_over_lines():
    logits, boxes = sample_normal(3), ((1, 1, 5, 4), (4, 2, 11, 6))  # The crop cuts the second box's rows.
    odds = np.float64(special.softmax(logits[1], -1))
    odds /= 1 - odds
    lines = [*odds[1:4, 1:5, 1], *odds[1:4, 1:5, 1].T, *odds[2:6, 4:8, 2].T]
    expected = sum(len(line) * np.log1p((line**4).sum() ** -0.25) for line in lines)
    np.testing.assert_allclose(
        losses.tightness(logits, build_targets(TWO_CLASSES, boxes=boxes), slack=0), expected, rtol=1e-4
    )
    assert losses.tightness(logits, build_targets(TWO_CLASSES, loose=True)) == 0


def test_teacher_labels_only_confident_box_pixels():
    targets, teacher = build_targets(ONE_CLASS), sample_normal(1, 3)
    student_gradient, teacher_gradient = jax.grad(
        lambda x, t: losses.box_teacher(x, t, sample_normal(3), targets, prior=1)["teacher"].total, (0, 1)
    )(teacher * 0, teacher)
    is_confident = targets.weak[..., None] & (np.abs(special.expit(teacher + 1) - 0.5) > 0.2)
    np.testing.assert_allclose(student_gradient, np.where(is_confident, 0.5 - (teacher > -1), 0), atol=1e-6)
    assert not teacher_gradient.any()


def test_affinity_counts_pairs_of_one_colour_that_touch_a_box():
    targets, logits = build_targets(ONE_CLASS, boxes=((0, 0, 2, 2), (0, 0, 0, 0))), jnp.zeros((2, 6, 8, 2))
    image = jnp.zeros((2, 6, 8, 3))
    # At half size the box is the corner pixel, which has three neighbours.
    np.testing.assert_allclose(losses.color_affinity(logits, image, targets), 3 * np.log(2), rtol=1e-4)
    np.testing.assert_allclose(losses.color_affinity(logits, image.at[:, :, 4:].set(1), targets), np.log(2), rtol=1e-4)


@pytest.mark.parametrize("classes", [ONE_CLASS, TWO_CLASSES])
@pytest.mark.parametrize("name", methods.NAMES)
def test_every_loss_is_finite_on_degenerate_batches_and_zero_on_ignored_ones(name, classes):
    if methods.get_method(name).one_class and classes == TWO_CLASSES:
        with pytest.raises(UserError, match="segments one class"):
            Segmentation(classes, (6, 8), config.Method(name))
        return
    task = Segmentation(classes, (6, 8), config.Method(name, overlap=0.3))

    @jax.jit
    @jax.value_and_grad
    def compute_loss(outputs, targets):
        return sum_terms(
            task.compute_loss(
                LossInputs(
                    task.name_outputs(outputs),
                    sample_normal(3),
                    targets,
                    KEYS,
                    jnp.ones(()),
                    task.name_outputs(-outputs),
                )
            )
        )

    ignored = np.full((2, 6, 8), IGNORE, np.int32)
    no_masks, no_boxes = (
        build_targets(classes, ignored * 0, (False, False)),
        build_targets(classes, boxes=np.zeros((2, 4))),
    )
    for targets, scale in itertools.product((no_masks, no_boxes, build_targets(classes)), (1, 100)):
        total, gradient = compute_loss(scale * sample_normal(task.output_layout.channel_count), targets)
        assert np.isfinite(total)
        assert np.isfinite(gradient).all()
    total, gradient = compute_loss(
        sample_normal(task.output_layout.channel_count), build_targets(classes, ignored, boxes=np.zeros((2, 4)))
    )
    assert total == 0
    assert not gradient.any()


@pytest.mark.parametrize("classes", [ONE_CLASS, TWO_CLASSES])
def test_negative_margin_selects_the_thesis_rule(classes):
    mean, targets = sample_normal(OutputLayout(len(classes.names)).channel_count), build_targets(classes)
    expected = np.zeros((2, 6, 8)) if classes == ONE_CLASS else mean.argmax(-1)
    np.testing.assert_array_equal(losses.flipped_labels(mean, targets, margin=-1), expected)


@pytest.mark.parametrize(
    "loss", [losses.dice_loss, losses.recall, losses.masks_only, losses.filled_boxes, losses.soft_bootstrap]
)
def test_losses_sum_to_the_same_value_under_vmap_and_with_more_leading_axes(loss):
    arguments = sample_normal(3), build_targets(TWO_CLASSES)
    expected = jax.tree.leaves(jax.jit(loss)(*arguments))
    per_image = jax.tree.leaves(jax.jit(jax.vmap(loss))(*arguments))
    np.testing.assert_allclose(np.sum(per_image, 1), expected, rtol=1e-5)
    nested = jax.jit(loss)(*jax.tree.map(lambda x: np.asarray(x)[None], arguments))
    np.testing.assert_allclose(jax.tree.leaves(nested), expected, rtol=1e-5)


def test_flipped_labels_and_edge_loss_are_unchanged_under_vmap():
    edges = np.asarray(sample_normal(5, 1)) > 2
    for function, arguments in (
        (losses.flipped_labels, (sample_normal(3), build_targets(TWO_CLASSES))),
        (losses.balanced_cross_entropy, (sample_normal(5), edges, ~edges[:, 0])),
    ):
        np.testing.assert_allclose(jax.jit(jax.vmap(function))(*arguments), jax.jit(function)(*arguments), rtol=1e-6)


@pytest.mark.parametrize(
    "loss",
    [
        losses.tightness,
        losses.faded_boxes,
        lambda logits, targets: losses.color_affinity(logits, logits, targets),
        lambda logits, targets: losses.box_teacher(logits, logits, logits, targets),
        lambda logits, targets: losses.label_uncertainty(losses.Gaussian(logits, logits), targets, KEYS),
    ],
)
def test_batch_losses_assert_their_rank(loss):
    with pytest.raises(AssertionError, match="rank"):
        jax.eval_shape(jax.vmap(loss), sample_normal(3), build_targets(TWO_CLASSES))


@pytest.mark.parametrize("use_all_boxes", [False, True])
def test_box_in_a_masked_image_is_weak_only_if_the_mask_lacks_its_object(use_all_boxes):
    arrays = np.zeros((1, 6, 8), np.int32), [True], np.float32([[[1, 1, 5, 4]]]), [[1]], [[False]]
    targets = make_targets(*map(jnp.asarray, arrays), ONE_CLASS, use_all_boxes)
    assert targets.weak.sum() == targets.allowed[..., 1].sum() == 12 * use_all_boxes
