"""Decoding separate objects from synthetic pixel maps, and measuring and scoring them."""

import contextlib
import csv
import io

import numpy as np
import pytest
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy import ndimage
from skimage import measure

from jboxseg.inference import grouping, tiling
from jboxseg.inference.objects import PixelMaps, decode_objects
from jboxseg.metrics import mask_ap
from jboxseg.reports import object_tables, pictures
from jboxseg.structures.classes import Classes
from jboxseg.structures.instances import ImageInstances, Instance
from jboxseg.structures.shapes import Bitmap, Patch

CLASSES = Classes(("a", "b", "road"), ("road",))


def make_ideal_maps(ids, labels=None, noise=0.0):
    """The maps of a network that predicts the box of the part of each object that its tile contains."""
    rng, distances = np.random.default_rng(0), np.ones((*ids.shape, 4))
    for rows in tiling.split_axis(ids.shape[0], 1):
        for columns in tiling.split_axis(ids.shape[1], 1):
            visible = ids[rows.read, columns.read]
            tile = np.ones((*visible.shape, 4))
            for index, window in enumerate(ndimage.find_objects(visible), 1):
                if window:
                    y, x = np.nonzero(is_member := visible[window] == index)
                    height, width = is_member.shape
                    tile[window][is_member] = np.column_stack([x, y, width - 1 - x, height - 1 - y]) + 0.5
            distances[rows.write, columns.write] = tile[rows.core, columns.core]
    distances *= np.exp(noise * rng.standard_normal(distances.shape))
    labels = np.uint8(ids > 0 if labels is None else labels)
    return PixelMaps(labels, labels, np.float32(0.8 + noise * rng.random(ids.shape)), np.float16(distances))


def make_touching_cells(size, side):
    """Voronoi cells around a jittered grid."""
    grid = np.mgrid[side // 2 : size[0] - 2 : side, side // 2 : size[1] - 2 : side].reshape(2, -1)
    seeds = np.zeros(size, int)
    seeds[*(grid + np.random.default_rng(1).integers(-2, 3, grid.shape))] = np.arange(grid.shape[1]) + 1
    distance, nearest = ndimage.distance_transform_edt(seeds == 0, return_indices=True)
    return seeds[*nearest] * (distance < 0.6 * side)


def assert_objects_equal_ids(objects, ids):
    assert len(objects) == len(np.unique(ids[ids > 0]))
    for patch in objects.iterate_patches():
        (index,) = np.unique(ids[patch.window][patch.pixels])
        assert patch.pixels.sum() == (ids == index).sum()


def test_touching_objects_are_separated_despite_noise():
    ids = make_touching_cells((90, 120), 14)
    assert_objects_equal_ids(decode_objects(make_ideal_maps(ids, noise=0.08), CLASSES), ids)


def test_an_object_keeps_its_disconnected_parts_and_takes_its_most_frequent_class():
    ids = np.zeros((30, 40), int)
    ids[5:20, 2:38], ids[:, 18:22] = 1, 2
    labels = np.where(ids == 1, 2, ids > 0)
    labels[5:20, 2:6], labels[25:, :10], labels[25:, 30:] = 1, 3, 3
    maps = make_ideal_maps(ids, labels)
    maps.scores[ids == 1] = 0.9
    objects = decode_objects(maps, CLASSES)
    assert objects.class_names.tolist() == ["b", "a", "road", "road"]
    assert objects.boxes.tolist() == [[2, 5, 38, 20], [18, 0, 22, 30], [0, 25, 10, 30], [30, 25, 40, 30]]
    np.testing.assert_allclose(objects.scores, [0.9, 0.8, 0.8, 0.8], rtol=1e-6)
    np.testing.assert_array_equal(objects.decode_masks()[0], ids == 1)


def test_a_part_with_a_poor_box_is_merged_but_a_nested_object_is_not():
    ids = np.zeros((40, 50), int)
    ids[5:35, 5:45], ids[10:14, 10:14] = 1, 2
    maps = make_ideal_maps(ids)
    y, x = np.mgrid[5:35, 39:45]
    maps.box_distances[5:35, 39:45] = np.dstack([x - 26, y - 5, 44 - x, 34 - y]) + 0.5
    assert_objects_equal_ids(decode_objects(maps, CLASSES), ids)


def test_masks_follow_the_class_mask_at_the_size_of_the_image():
    ids = np.zeros((20, 20), int)
    ids[4:12, 2:10], ids[4:12, 10:16] = 1, 2
    large_ids = np.zeros((60, 60), int)
    large_ids[12:35, 5:30], large_ids[11:37, 5:20], large_ids[13:37, 30:47] = 1, 1, 2
    maps = make_ideal_maps(ids)._replace(class_mask=np.uint8(large_ids > 0))
    assert_objects_equal_ids(decode_objects(maps, CLASSES), large_ids)


@pytest.mark.parametrize("transposed", [False, True])
def test_objects_that_cross_tiles_come_out_once(monkeypatch, transposed):
    monkeypatch.setattr(tiling, "PADDED_SIDES", (64,))
    monkeypatch.setattr(tiling, "HALO", 12)
    monkeypatch.setattr(grouping, "_STRIP_PIXELS", 5000)
    y, x = np.mgrid[:200, :240]
    ids = 1 * (np.hypot(y - 62, x - 70) < 55)
    ids[(np.abs(x - y - 130) < 3) & (y < 100)] = 2
    ids[130:150, 10:80], ids[130:150, 80:123] = 3, 4  # They touch exactly at a seam.
    ids[155:165, 155:165], ids[175:195, 20:230] = 5, 6
    ids = ids.T if transposed else ids
    assert_objects_equal_ids(decode_objects(make_ideal_maps(ids, noise=0.02), CLASSES), ids)


def test_without_boxes_the_objects_are_the_connected_regions_of_each_class():
    labels = np.uint8(np.random.default_rng(0).choice(4, (30, 40), p=[0.55, 0.15, 0.15, 0.15]))
    maps = PixelMaps(labels, labels, np.ones(labels.shape, np.float32), None)
    assert_objects_equal_ids(decode_objects(maps, CLASSES), measure.label(labels, connectivity=2))


def test_empty_and_low_scored_maps_give_no_objects():
    ids = np.zeros((20, 30), int)
    assert decode_objects(make_ideal_maps(ids), CLASSES).decode_masks().shape == (0, 20, 30)
    ids[3:9, 3:9] = 1
    maps = make_ideal_maps(ids)
    objects = decode_objects(maps._replace(scores=maps.scores / 10), CLASSES)
    assert len(decode_objects(maps._replace(scores=maps.scores / 10), CLASSES, min_score=0.05)) == 1
    assert len(decode_objects(maps._replace(box_distances=None), CLASSES, min_score=0.9)) == 0
    assert (objects.boxes.shape, objects.scores.shape, objects.class_names.shape) == ((0, 4), (0,), (0,))


@pytest.mark.parametrize("max_overlap", [0.3, 0.5, 0.7])
def test_suppression_equals_the_comparison_of_all_pairs(max_overlap):
    rng = np.random.default_rng(0)
    xywh = np.column_stack([rng.uniform(0, 40, (400, 2)), rng.uniform(2, 30, (400, 2))])
    overlaps, kept = coco_mask.iou(xywh, xywh, [0] * 400), []
    for index in range(400):
        kept += [index] * bool((overlaps[index, kept] <= max_overlap).all())
    boxes = np.column_stack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]])
    np.testing.assert_array_equal(grouping.suppress_overlaps(boxes, max_overlap), boxes[kept])


def convert_to_instances(ids, seed=0):
    bitmaps = {index: Bitmap.from_patch(Patch(0, 0, ids == index)) for index in np.unique(ids[ids > 0]).tolist()}
    scores = np.random.default_rng(seed).random(ids.max() + 1).tolist()
    return [Instance(1 + index % 2, bitmap.compute_box(), bitmap, scores[index]) for index, bitmap in bitmaps.items()]


def test_mask_ap_equals_that_of_pycocotools_on_whole_images():
    ids, groups, entries = make_touching_cells((60, 90), 10), [], ([], [])
    for image_id, shift in enumerate([(0, 1), (1, 2)]):
        truth, predicted = convert_to_instances(ids), convert_to_instances(np.roll(ids, shift, (0, 1)), image_id)[3:]
        is_crowd = [index % 7 == 0 for index in range(len(truth))]
        groups += mask_ap.group_matches(predicted, truth, is_crowd, np.zeros(ids.shape, bool))
        for side, instances, crowds in zip(entries, (truth, predicted), (is_crowd, [False] * 99), strict=True):
            for instance, crowd in zip(instances, crowds, strict=False):
                patch, mask = instance.bitmap.rasterize(ids.shape), np.zeros(ids.shape, np.uint8, order="F")
                mask[patch.window] = patch.pixels
                entry = {"id": len(side) + 1, "image_id": image_id, "category_id": instance.label, "area": 1}
                side.append(entry | {"segmentation": coco_mask.encode(mask), "score": instance.score, "iscrowd": crowd})
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        images = [{"id": index, "height": 60, "width": 90} for index in range(2)]
        coco.dataset = {"info": {}, "images": images, "categories": [{"id": 1}, {"id": 2}], "annotations": entries[0]}
        coco.createIndex()
        evaluation = COCOeval(coco, coco.loadRes(entries[1]), "segm")
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    assert 0.1 < evaluation.stats[0] < evaluation.stats[1] < 0.99
    assert list(mask_ap.compute_mask_ap(groups).values()) == pytest.approx(evaluation.stats[:2])


def test_mask_ap_has_no_object_limit_and_skips_predictions_in_ignored_pixels():
    ids = make_touching_cells((160, 160), 8)
    instances, is_ignored = convert_to_instances(ids), (ids > 0) & (ids <= 20)
    groups = mask_ap.group_matches(instances, instances[20:], [False] * (len(instances) - 20), is_ignored)
    assert len(instances) > 300
    assert mask_ap.compute_mask_ap(groups) == pytest.approx({"mask_ap": 1, "mask_ap50": 1})
    assert mask_ap.compute_mask_ap(mask_ap.group_matches([], instances[:1], [False], is_ignored))["mask_ap"] == 0
    assert mask_ap.compute_mask_ap(mask_ap.group_matches(instances[-1:], [], [], is_ignored))["mask_ap"] is None


def test_tables_have_the_measures_of_scikit_image_and_no_formula():
    ids = make_touching_cells((40, 50), 12)
    annotated = [ImageInstances("=1+1.png", ids.shape, convert_to_instances(ids)), ImageInstances("b", (9, 9), [])]
    tables = object_tables.encode_object_tables(annotated, ("@a", "b,c"))
    objects, counts = (list(csv.DictReader(io.StringIO(content.decode()))) for content in tables.values())
    assert counts == [{"image": "'=1+1.png", "'@a": "6", "b,c": "6"}, {"image": "b", "'@a": "0", "b,c": "0"}]
    for row, region in zip(objects, measure.regionprops(ids), strict=True):
        (y0, x0, y1, x1), (y, x) = region.bbox, region.centroid
        axes, angle = (region.axis_major_length, region.axis_minor_length), (90 - np.degrees(region.orientation)) % 180
        expected = x0, y0, x1, y1, region.area, x + 0.5, y + 0.5, *axes, angle, not (x0 and y0 and x1 - 50 and y1 - 40)
        np.testing.assert_allclose([float(value) for value in list(row.values())[4:]], expected, atol=0.01)


def test_the_picture_separates_touching_objects_of_one_class():
    ids = np.zeros((40, 80), int)
    ids[10:30, 10:40], ids[10:30, 40:70] = 1, 3
    picture = pictures.draw_objects(np.zeros((20, 40, 3), np.uint8), convert_to_instances(ids), ids.shape)
    assert np.flatnonzero((picture[10] == 255).all(-1)).tolist() == [5, 20, 34]
    assert np.flatnonzero(picture[10].any(-1)).tolist() == list(range(5, 35))
