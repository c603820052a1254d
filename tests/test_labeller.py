"""The labeller's geometry and merging, with a network substitute that segments bright pixels."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw
from pycocotools import mask as coco_mask

from jboxseg.errors import UserError
from jboxseg.labeller import Labeller, crops, devices, merging, validation
from jboxseg.labeller.networks import LogitMap
from jboxseg.labeller.sampling import CropSampler, extract_object
from jboxseg.metrics.objects import compute_patch_iou, summarize_objects
from jboxseg.structures.shapes import Patch


class BrightnessNetwork:
    def predict_logits(self, image, boxes):
        maps = []
        for box in boxes:
            region = crops.compute_crop_region(box)
            plane = np.float32(crops.resample_region(image, region, 224, (0, 0, 0))[..., 0]) / 8 - 16
            maps.append(LogitMap(plane, region, 0.9))
        return maps


LABELLER = Labeller({BrightnessNetwork(): 1.0}, "")


def draw_ellipses(size, boxes):
    image = Image.new("L", size[::-1])
    for x0, y0, x1, y1 in boxes:
        ImageDraw.Draw(image).ellipse((x0, y0, x1 - 1, y1 - 1), 255)
    return image


def make_constant_map(logit, predicted_iou):
    return LogitMap(np.full((4, 4), logit, np.float32), np.array([0, 0, 64, 64]), predicted_iou)


def make_candidate(left, top, height, width, logit):
    window = slice(top, top + height), slice(left, left + width)
    return merging.combine_logits([make_constant_map(logit, 0.9)], [1], window)


def test_masks_of_all_sizes_are_pasted_at_their_boxes():
    boxes = [(0, 0, 9, 7), (20, 30, 900, 500), (950, 5, 970, 29), (994, 594, 1000, 600), (930, 100, 934, 300)]
    image = draw_ellipses((600, 1000), boxes)
    masks, scores = LABELLER.predict_masks(image, boxes)
    for mask, box in zip(masks, boxes, strict=True):
        expected = np.asarray(draw_ellipses((600, 1000), [box])) > 0
        assert (mask & expected).sum() / (mask | expected).sum() > 0.98
    assert ((scores > 0.8) & (scores <= 1)).all()


def test_box_without_an_object_gets_a_mask_and_a_lower_score():
    boxes = [(5, 5, 20, 20), (30, 30, 40, 45), (50.2, 50.2, 50.4, 50.4)]
    masks, scores = LABELLER.predict_masks(draw_ellipses((64, 64), boxes[:1]), boxes)
    assert masks.any((1, 2)).all()
    assert scores[0] > scores[1:].max() + 0.3


@pytest.mark.parametrize("kind", ["rgb", "grey", "12 bits", "16 bits", "rotated"])
def test_array_pillow_image_and_path_give_the_same_masks(kind, tmp_path):
    boxes, path = [(5, 5, 30, 20)], tmp_path / "a.png"
    grey = np.asarray(draw_ellipses((40, 50), boxes)) // 2 + 60
    rgb, exif = np.dstack([grey] * 3), Image.Exif()
    deep = {f"{bits} bits": np.uint16(np.rint(grey / 255 * (2**bits - 1))) for bits in (12, 16)}
    array = (deep | {"grey": grey}).get(kind, rgb)
    exif[ExifTags.Base.Orientation] = 6 if kind == "rotated" else 1
    Image.fromarray(np.rot90(array, kind == "rotated")).save(path, exif=exif)
    expected = LABELLER.predict_masks(rgb, boxes)
    with Image.open(path) as pillow_image:
        for image in (array, pillow_image, path, str(path)):
            actual = LABELLER.predict_masks(image, boxes)
            np.testing.assert_array_equal(actual.masks, expected.masks)
            np.testing.assert_array_equal(actual.scores, expected.scores)
    assert LABELLER.predict_masks(path, []).masks.shape == (0, 40, 50)


@pytest.mark.parametrize("image", [np.zeros((9, 9, 3)), np.zeros((3, 9, 9), np.uint8), np.zeros((0, 9), np.uint8)])
def test_invalid_arrays_are_rejected(image):
    with pytest.raises(UserError, match="image must be"):
        LABELLER.predict_masks(image, [(1, 1, 3, 3)])


def test_full_size_masks_over_the_limit_are_refused():
    with pytest.raises(UserError, match="predict_patches"):
        LABELLER.predict_masks(np.zeros((2000, 2000, 3), np.uint8), [(0, 0, 9, 9)] * 3000)


@pytest.mark.parametrize("boxes", [[(5, 5, 5, 9)], [(70, 5, 80, 9)], [(9, 9, 5, 5)], [(0, 0, np.nan, 4)], [1, 2, 3, 4]])
def test_invalid_boxes_are_rejected(boxes):
    with pytest.raises(UserError, match="boxes"):
        LABELLER.predict_masks(np.zeros((64, 64, 3), np.uint8), boxes)


@pytest.mark.parametrize("seed", range(5))
def test_every_box_is_inside_one_context_region_of_its_scale(seed):
    rng = np.random.default_rng(seed)
    size = tuple(rng.integers(300, 9000, 2).tolist())
    sides = np.minimum(2 ** rng.uniform(1, 12, (200, 2)), size[::-1])
    starts = rng.uniform(0, 1, (200, 2)) * (size[::-1] - sides)
    boxes = np.hstack([starts, starts + sides])
    groups = crops.group_by_context(boxes, size)
    assert sorted(index for _, indices in groups for index in indices) == list(range(200))
    for region, indices in groups:
        assert (boxes[indices, :2] >= region[:2] - 1e-6).all()
        assert (boxes[indices, 2:] <= region[2:] + 1e-6).all()
        assert (region[2:] - region[:2]).max() <= max(640, 40 * sides[indices].max(1).min()) + 1e-6


def test_more_confident_mask_wins_a_slight_overlap_and_known_masks_win_all():
    candidates = [make_candidate(0, 0, 10, 10, 2), make_candidate(8, 0, 10, 10, 5)]
    first, second = merging.resolve_overlaps(candidates, [Patch(17, 0, np.ones((10, 10), bool))])
    assert first.pixels.all(0).tolist() == [True] * 8 + [False] * 2
    assert second.pixels.all(0).tolist() == [True] * 9 + [False]


def test_network_that_predicts_a_much_lower_iou_is_outvoted():
    maps = [make_constant_map(-9, 0.6), make_constant_map(3, 0.95)]
    candidate = merging.combine_logits(maps, (0.5, 0.5), (slice(0, 4), slice(0, 4)))
    assert candidate.confidence.pixels.min() > 8 * 2.5
    assert candidate.score > 0.9


def test_piece_of_a_neighbour_inside_a_box_is_left_to_the_neighbour():
    first, second = np.zeros((2, 20, 20), np.int8)
    first[:6], first[12:18, 4:] = 9, 9
    second[12:18], second[:6, :16] = 9, 9
    candidates = [merging.Candidate(Patch(left, 0, pixels), 1) for left, pixels in ((0, first), (4, second))]
    masks = merging.resolve_overlaps(candidates)
    assert [np.flatnonzero(mask.pixels.any(1)).tolist() for mask in masks] == [[*range(6)], [*range(12, 18)]]


def test_whole_image_pass_is_kept_for_common_classes_without_masks():
    labels = np.repeat([1, 2, 3], [80, 18, 2])
    assert validation.list_candidate_weights(-1, labels, np.array([1, 2])) == validation.AUTOMATIC_WEIGHTS
    assert validation.list_candidate_weights(-1, labels, np.array([1, 3])) == (0.5,)
    assert validation.list_candidate_weights(0, labels, np.array([1, 3])) == (0,)


def test_nested_and_duplicate_masks_keep_their_pixels():
    candidates = [make_candidate(0, 0, 20, 20, 2), make_candidate(1, 0, 20, 20, 3), make_candidate(5, 5, 3, 3, 1)]
    assert all(patch.pixels.all() for patch in merging.resolve_overlaps(candidates))


@pytest.mark.parametrize("crop_side", [32, 128])
def test_augmented_crops_keep_image_mask_and_box_aligned(crop_side):
    image = draw_ellipses((200, 300), [(0, 40, 150, 100)])
    mask = Patch(0, 0, np.asarray(image) > 0).trim_margins()
    item = extract_object("a", image.convert("RGB"), mask, np.array([0.0, 40, 150, 100]), crop_side)
    sampler = CropSampler([item], 0, 24, crop_side, flip=True)
    batch = sampler.build_batch(3, range(24))
    for pixels, coverage, box in zip(*batch, strict=True):
        assert pixels[coverage == 255].min() > 150
        expected_box = np.array(Image.fromarray(np.uint8(coverage > 127)).getbbox())
        assert np.abs(box - expected_box).max() <= 0.1 * crop_side + 1
    np.testing.assert_array_equal(sampler.build_batch(3, [5]).image[0], batch.image[5])


@pytest.mark.parametrize(
    ("crop_iou", "whole_image_iou", "expected"),
    [(0.9, 0.6, 0), (0.7, 0.6, 0), (0.7, 0.71, 0), (0.795, 0.8, 0), (0.7, 0.75, 0.5), (0.6, 0.9, 1)],
)
def test_whole_image_pass_is_kept_only_if_it_beats_crops_and_gains(crop_iou, whole_image_iou, expected):
    ious = {0: [crop_iou] * 9, 0.5: [0.8] * 9, 1: [whole_image_iou] * 9}
    assert validation.select_weight(ious) == expected


def test_threads_share_batches_and_each_gets_its_own_rows():
    batches = []

    def double_values(params, values):
        batches.append(values)
        return (2 * values,)

    def run_rows(index):
        return [int(value) for (value,) in batcher.run_rows([(np.array(100 * index + row),) for row in range(index)])]

    pool = devices.DevicePool(np.zeros(1))
    batcher = devices.SharedBatcher(double_values, pool, 4)
    with ThreadPoolExecutor(8) as executor, contextlib.ExitStack() as busy_devices:
        for _ in range(devices._PASSES_PER_DEVICE * jax.local_device_count()):
            busy_devices.enter_context(pool.acquire_params())
        results = executor.map(run_rows, range(8))
        while len(batcher._pending) < 28:
            time.sleep(0.001)
    assert list(results) == [[200 * index + 2 * row for row in range(index)] for index in range(8)]
    assert len(batches) == 7


def test_failed_batch_raises_in_its_caller_and_frees_the_device():
    batcher = devices.SharedBatcher(lambda params, x: (x + 1 // int(x[0]),), devices.DevicePool(np.zeros(1)), 2)
    for _ in range(9):
        with pytest.raises(ZeroDivisionError):
            batcher.run_rows([(np.array(0),)])
    assert batcher.run_rows([(np.array(1),)]) == [(2,)]


@pytest.mark.parametrize("seed", range(10))
def test_patch_iou_equals_pycocotools(seed):
    rng = np.random.default_rng(seed)
    patches = [Patch(*rng.integers(0, 10, 2).tolist(), rng.random(rng.integers(3, 12, 2)) > 0.3) for _ in range(2)]
    masks = np.zeros((2, 24, 24), np.uint8)
    for mask, patch in zip(masks, patches, strict=True):
        mask[patch.window] = patch.pixels
    first, second = (coco_mask.encode(np.asfortranarray(mask)) for mask in masks)
    assert compute_patch_iou(*patches) == pytest.approx(coco_mask.iou([first], [second], [0]).item())


def test_summary_counts_failures_among_the_lowest_scores():
    summary = summarize_objects([0.2, 0.4, 0.9, 0.9, 0.6], [0.3, 0.8, 0.9, 0.7, 0.5])
    assert summary == {"object_iou": pytest.approx(0.6), "objects": 5, "failures": 2, "failures_in_worst_fifth": 1}
