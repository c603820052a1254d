"""The targets and losses by which each pixel learns its object's box."""

import dataclasses
import json

import chex
import jax
import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from jboxseg import config, losses
from jboxseg.data import examples, owners
from jboxseg.io import cache
from jboxseg.losses.boxes import compute_log_iou, dense_box_loss
from jboxseg.stages import resolve_config
from jboxseg.tasks.outputs import BOX_DISTANCE_UNIT
from jboxseg.tasks.task import LossInputs
from tests.tiny import make_tiny_config

LEFT, RIGHT, GROUP = (2, 4, 12, 20), (12, 4, 28, 14), (4, 24, 30, 30)
"""Two touching objects of one class, and a crowd."""


def write_export(directory, has_outlines=True):
    Image.new("RGB", (32, 32)).save(directory / "a.png")
    annotations = [
        {
            "id": index,
            "image_id": 0,
            "category_id": 1,
            "bbox": [x0, y0, x1 - x0, y1 - y0],
            "iscrowd": int((x0, y0, x1, y1) == GROUP),
            "segmentation": [[x0, y0, x1, y0, x1, y1 - 2, x1 - 2, y1, x0, y1]] * has_outlines,
        }
        for index, (x0, y0, x1, y1) in enumerate((LEFT, RIGHT, GROUP))
    ]
    document = {
        "images": [{"id": 0, "file_name": "a.png", "width": 32, "height": 32}],
        "categories": [{"id": 1, "name": "cell"}],
        "annotations": annotations,
    }
    (directory / "annotations.json").write_text(json.dumps(document))
    return directory


def build_experiment(root, **changes):
    tiny_config = make_tiny_config(root, data__num_masks=-1, method__box_weight=1, **changes)
    return resolve_config.build_experiment(dataclasses.replace(tiny_config, augment=config.Augment(True, 0, 1, 0, 0)))


def compute_pixel_boxes(experiment, sampler):
    """Returns the targets of a batch, and each pixel's box. Flipped rows are flipped back."""
    batch = sampler.build_batch(0)
    targets = jax.device_get(jax.jit(experiment.task.prepare_batch)(batch, None).targets)
    centres = np.stack(np.meshgrid(np.arange(32), np.arange(32)), -1) + 0.5
    boxes = np.tile(centres, 2) + np.exp(targets.log_box_distances) * BOX_DISTANCE_UNIT * [[[[-1, -1, 1, 1]]]]
    is_flipped = batch.warp[:, 0, 0] < 0
    assert is_flipped.any() and not is_flipped.all()
    boxes[is_flipped] = np.abs([32, 0, 32, 0] - boxes[is_flipped][:, :, ::-1][..., [2, 1, 0, 3]])
    weights, box_weights = (
        np.where(is_flipped[:, None, None], x[..., ::-1], x) for x in (targets.weights, targets.box_weights)
    )
    return boxes, weights, box_weights


@pytest.mark.parametrize("has_outlines", [True, False])
def test_touching_objects_get_their_own_boxes_and_a_group_gets_none(tmp_path, has_outlines):
    experiment = build_experiment(write_export(tmp_path, has_outlines))
    boxes, _, box_weights = compute_pixel_boxes(experiment, experiment.sampler)
    np.testing.assert_allclose(boxes[:, 10, 11], [LEFT] * 4, atol=1e-3)
    np.testing.assert_allclose(boxes[:, 10, 12], [RIGHT] * 4, atol=1e-3)
    np.testing.assert_allclose(box_weights[:, 10, 11], (10 * 16) ** -0.5, rtol=1e-5)
    assert not box_weights[:, 20:].any() and not box_weights[:, :4].any()
    # The corner that the outline cuts off is background.
    assert (box_weights[:, 19, 11] > 0).all() != has_outlines


def test_a_model_made_mask_weights_its_box_by_its_score(tmp_path):
    experiment = build_experiment(write_export(tmp_path))
    (example,) = experiment.sampler.examples
    is_left = (example.boxes.corners == LEFT).all(1)
    planes = example.mask.load(), example.instances.load(), np.where(is_left, 51, 255).astype(np.uint8)[None]
    relabelled = examples.replace_labels(example, *(cache.encode_png(np.array(plane)) for plane in planes))
    _, weights, box_weights = compute_pixel_boxes(experiment, experiment.sampler.replace_examples([relabelled]))
    expected = np.ones((4, 32, 32))
    expected[:, 4:20, 2:12] = 0.2
    np.testing.assert_allclose(weights, expected, rtol=1e-6)
    np.testing.assert_allclose(box_weights[:, 10, 11], 0.2 * (10 * 16) ** -0.5, rtol=1e-5)


def test_the_users_mask_owns_a_pixel_before_a_smaller_predicted_one(tmp_path):
    experiment = build_experiment(write_export(tmp_path))
    (example,) = experiment.sampler.examples
    first, second, third = examples.load_instances(example, experiment.data.classes)
    inner = first.bitmap.rasterize(example.size)
    predicted = second._replace(bitmap=first.bitmap.from_patch(inner._replace(pixels=inner.pixels[:3])), score=0.9)
    assert (owners.rasterize_owners(example, [first, predicted, third])[inner.window][inner.pixels] == 1).all()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [({}, True), ({"method.name": "label_uncertainty"}, False), ({"task": "edges"}, False)],
)
def test_only_the_default_method_predicts_boxes_by_default(changes, expected):
    values = resolve_config.resolve_method_defaults(config.freeze_config(config.defaults(), changes))
    assert (values["method.box_weight"] > 0) == expected


def test_iou_equals_that_of_pycocotools():
    first, second = np.random.default_rng(0).normal(0, 2, (2, 200, 4)).astype(np.float32)
    boxes = [np.hstack([-x[:, :2], x[:, :2] + x[:, 2:]]).astype(float) for x in (np.exp(first), np.exp(second))]
    expected = np.diag(coco_mask.iou(*boxes, [0] * 200))
    np.testing.assert_allclose(np.exp(compute_log_iou(first, second)), expected, rtol=1e-4)


def test_gradients_are_finite_and_lead_to_the_true_box_and_its_iou():
    def compute_loss(log_distances, quality):
        terms = dense_box_loss(log_distances, quality, np.zeros((3, 4), np.float32), np.float32([1, 1, 0]))
        return sum(term.total for term in terms.values())

    # The first box is 4 times as large as the true one, so the logit of its IoU is -log 3.
    log_distances, quality = np.float32([[np.log(2)] * 4, [-500] * 4, [500] * 4]), np.float32([-np.log(3), 0, 0])
    box_gradients, quality_gradients = jax.jit(jax.grad(compute_loss, (0, 1)))(log_distances, quality)
    np.testing.assert_allclose(box_gradients, [[0.5] * 4, [-0.5] * 4, [0] * 4], atol=1e-4)
    np.testing.assert_allclose(quality_gradients, [0, 0.5, 0], atol=1e-5)


def compute_terms(task, batch, outputs):
    def compute(outputs):
        augmented = task.prepare_batch(batch, None)
        named, keys = task.name_outputs(outputs), jax.random.split(jax.random.key(0), len(outputs))
        terms = task.compute_loss(LossInputs(named, augmented.clean, augmented.targets, keys, 0.5, None))
        return sum(term.total for term in terms.values()), terms

    return jax.jit(jax.grad(compute, has_aux=True))(outputs)


def test_a_loss_taken_one_image_at_a_time_equals_that_of_the_batch(scene_directory, monkeypatch):
    tiny_config = make_tiny_config(scene_directory, method__name="filled_boxes", method__box_weight=1)
    experiment = resolve_config.build_experiment(tiny_config)
    batch = jax.device_put(experiment.sampler.build_batch(59))
    outputs = np.random.default_rng(0).normal(size=(4, 32, 32, experiment.model_metadata.output_count))
    expected = compute_terms(experiment.task, batch, np.float32(outputs))
    monkeypatch.setattr("jboxseg.tasks.segmentation._MAX_BATCH_LOGITS", 0)
    chex.assert_trees_all_close(
        compute_terms(experiment.task, batch, np.float32(outputs)), expected, rtol=1e-4, atol=1e-6
    )


@pytest.mark.parametrize("loss", [losses.dice_loss, losses.recall, lambda *x: losses.filled_boxes(*x)["labels"]])
def test_a_pixel_of_weight_2_counts_as_two_pixels(loss):
    rng = np.random.default_rng(0)
    logits, labels = np.float32(rng.normal(size=(1, 1, 40, 3))), rng.integers(0, 3, (1, 1, 40))
    targets = losses.Targets(labels, labels < 0, np.eye(3, dtype=bool)[labels], None, None, None, None)
    counts = rng.integers(1, 3, 40)
    repeated = jax.tree.map(lambda x: x.repeat(counts, 2), (logits, targets))
    actual = loss(logits, targets._replace(weights=np.float32(counts)[None, None]))
    np.testing.assert_allclose(actual.total, loss(*repeated).total, rtol=1e-5)
