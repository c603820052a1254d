import collections
import dataclasses
import shutil

import chex
import jax
import numpy as np
import pytest
from PIL import Image

from jboxseg import config
from jboxseg.data import dataset
from jboxseg.data.batches import BoxSampler, Sampler
from jboxseg.ops.augment import warp_boxes
from jboxseg.stages import resolve_config
from jboxseg.structures.batch import MEAN_COLOR
from jboxseg.structures.boxes import Boxes
from jboxseg.structures.classes import IGNORE
from tests.tiny import make_tiny_config


def load_data(root, seed=0, **overrides):
    return dataset.load_dataset(config.Data(str(root), **overrides), seed)


def prepare_batch(run, step):
    batch = run.sampler.build_batch(step)
    return batch, jax.jit(run.trainer.task.prepare_batch)(batch, np.zeros((len(batch.image), 2), np.uint32))


def test_smaller_mask_sets_are_subsets_and_depend_on_the_seed_alone(scene_directory):
    def list_masked_names(count, seed, **overrides):
        return {e.name for e in load_data(scene_directory, seed, num_masks=count, **overrides).train if e.has_mask}

    assert list_masked_names(2, 0) < list_masked_names(5, 0) < list_masked_names(-1, 0)
    assert list_masked_names(5, 0) == list_masked_names(5, 0, classes=("ring",)) != list_masked_names(5, 1)


def test_the_true_masks_of_box_only_images_cannot_change_the_loss(scene_directory, tmp_path):
    before = resolve_config.build_experiment(make_tiny_config(scene_directory))
    shutil.copytree(scene_directory, tmp_path / "data")
    for example in (example for example in before.data.train if not example.has_mask):
        path = tmp_path / "data/masks/train" / f"{example.name}.png"
        mask = np.array(Image.open(path))
        Image.fromarray(np.where(mask == 0, IGNORE, mask).astype(np.uint8)).save(path)  # The boxes stay the same.
    after = resolve_config.build_experiment(make_tiny_config(tmp_path / "data"))
    for step in (0, 30, 59):
        batch = after.sampler.build_batch(step)
        chex.assert_trees_all_equal(before.sampler.build_batch(step), batch)
        assert set(np.unique(batch.mask[~batch.has_mask])) <= {0}
    assert not batch.has_mask.all()


def test_batches_keep_the_mask_share_and_sample_images_uniformly(scene_directory):
    sampler = Sampler(
        load_data(scene_directory, num_masks=3).train, 0, 6, (16, 16), config.Augment(), 0.5, masks_first=2
    )
    assert [sum(e.has_mask for e in sampler.get_step_examples(step)) for step in range(5)] == [6, 6, 3, 3, 3]
    visits = collections.Counter((e.has_mask, e.name) for step in range(8) for e in sampler.get_step_examples(step))
    assert {(masked, count) for (masked, _), count in visits.items()} == {(True, 10), (False, 2)}


def test_a_batch_depends_on_seed_and_step_alone(scene_directory):
    examples = load_data(scene_directory, num_masks=3).train
    a, b, c = (Sampler(examples, seed, 4, (16, 16), config.Augment(), 0.5) for seed in (0, 0, 1))
    [a.build_batch(step) for step in range(9)]
    chex.assert_trees_all_equal(a.build_batch(7), b.build_batch(7))
    assert not np.array_equal(a.build_batch(7).image, c.build_batch(7).image)


@pytest.mark.parametrize("overrides", [{}, {"augment__zoom": 1}, {"data__crop": "64x96"}, {"augment__per_box": True}])
def test_a_window_contains_every_pixel_that_its_crop_reads(tmp_path, overrides):
    """The image's red and green are its x and y, so each crop pixel shows where it came from."""
    y, x = np.indices((70, 90), np.uint8)
    mask = np.pad(np.ones((20, 30), np.uint8), ((10, 40), (55, 5)))
    for directory, pixels in (("images", np.dstack([x, y, x * 0 + 255])), ("masks", mask)):
        (tmp_path / directory).mkdir()
        Image.fromarray(pixels).save(tmp_path / directory / "a.png")
    run = resolve_config.build_experiment(
        make_tiny_config(tmp_path, data__num_masks=-1, train__batch_size=32, **overrides)
    )
    batch, augmented = prepare_batch(run, 0)
    colors = np.asarray(augmented.clean) * (58.395, 57.12, 57.375) + MEAN_COLOR
    for row, (warp, image, labels) in enumerate(
        zip(batch.warp, colors, np.asarray(augmented.targets.labels), strict=True)
    ):
        corner = batch.image[row, 0, 0, :2]
        rows, columns = np.indices(labels.shape) + 0.5
        source_x, source_y = (corner[i] + warp[i, 1] + warp[i, 0] * p for i, p in enumerate((columns, rows)))
        inside = (source_x > 0.51) & (source_x < 89.49) & (source_y > 0.51) & (source_y < 69.49)
        np.testing.assert_allclose(
            image[inside], np.dstack([source_x - 0.5, source_y - 0.5, source_x * 0 + 255])[inside], atol=0.01
        )
        assert (labels[inside] != IGNORE).all()
        assert (
            labels[(source_x < -0.01) | (source_x > 90.01) | (source_y < -0.01) | (source_y > 70.01)] == IGNORE
        ).all()


def test_box_jitter_is_bounded_and_box_dropout_removes_training_boxes(scene_directory):
    clean, moved = load_data(scene_directory, num_masks=0), load_data(scene_directory, num_masks=0, box_jitter=0.1)
    a, b = (np.concatenate([e.boxes.corners for e in data.train]) for data in (clean, moved))
    assert 0.08 < (np.abs(a - b) / np.tile(a[:, 2:] - a[:, :2], 2)).max() <= 0.1001
    fewer = load_data(scene_directory, num_masks=0, box_dropout=0.5)
    assert 0.3 < sum(len(e.boxes.labels) for e in fewer.train) / len(a) < 0.7
    chex.assert_trees_all_equal([e.boxes for e in fewer.val], [e.boxes for e in clean.val])


def test_thousands_of_boxes_in_an_image_are_all_used(tmp_path):
    mask = np.zeros((128, 128), np.uint8)
    mask[::2, ::2] = 1
    for directory in ("images", "masks"):
        (tmp_path / directory).mkdir()
        Image.fromarray(mask).save(tmp_path / directory / "a.png")
    tiny_config = make_tiny_config(tmp_path, data__num_masks=0, data__crop="128x128", train__batch_size=2)
    _, augmented = prepare_batch(
        resolve_config.build_experiment(dataclasses.replace(tiny_config, augment=config.Augment(False, 0, 1, 0, 0))), 0
    )
    np.testing.assert_array_equal(augmented.targets.weak[0], mask)


def test_box_crops_are_jittered_and_favour_images_with_large_boxes(scene_directory):
    base = load_data(scene_directory).train[0]
    small, large = (
        dataclasses.replace(base, boxes=Boxes.from_rows([[10, 10, 10 + side, 10 + side, 1, 0, 0]])) for side in (6, 18)
    )
    sampler = BoxSampler([small, large], 0, 16, (32, 32), config.Augment(flip=False))
    assert [example is large for example in sampler.get_step_examples(0)].count(True) == pytest.approx(12, abs=1)
    batch = sampler.build_batch(0)
    framed = np.asarray(jax.vmap(warp_boxes)(batch.boxes, batch.warp))[:, 0]
    offsets = np.abs(framed - [4, 4, 28, 28])
    assert 1 < offsets.max() < 24 * 0.1 / 0.8


def test_a_crowded_image_pads_only_its_own_batches_and_every_shard_has_one_shape(scene_directory):
    examples = load_data(scene_directory, num_masks=0).train
    corners = np.random.default_rng(0).uniform(0, 38, (3000, 2))
    crowded = dataclasses.replace(
        examples[0], boxes=Boxes.from_rows([[x, y, x + 2, y + 2, 1, 0, 0] for x, y in corners])
    )
    sampler = Sampler([crowded, *examples[1:]], 0, 2, (16, 16), config.Augment(shift=0))
    for step in range(12):
        capacity = sampler.build_batch(step).boxes.shape[1]
        if any(example is crowded for example in sampler.get_step_examples(step)):
            assert 8 < capacity < 3000
        else:
            assert capacity == 8
        assert [sampler.build_batch(step, [row]).boxes.shape[1] for row in range(2)] == [capacity] * 2
