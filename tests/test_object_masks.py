"""Each box keeps the link to its own object's mask."""

import numpy as np
import pytest

from jboxseg.data import examples
from jboxseg.io import images
from tests.projects import SIZE, draw_ellipse, draw_mask, generate_image, load_project, save_image, write_project


def load_masks(data, size=SIZE):
    """Maps each box of the first training image to its object's mask, or to None."""
    masks_by_box = {}
    for instance in examples.load_instances(data.train[0], data.classes):
        masks_by_box[instance.box] = None
        if instance.bitmap:
            patch, masks_by_box[instance.box] = instance.bitmap.rasterize(size), np.zeros(size, bool)
            masks_by_box[instance.box][patch.window] = patch.pixels
    return masks_by_box


def compute_iou(actual, expected):
    return (actual & expected).sum() / (actual | expected).sum()


def test_overlapping_outlines_keep_all_their_pixels_at_the_source_size(tmp_path):
    large, small, outline_free = (10, 4, 70, 44), (20, 10, 40, 30), (80, 5, 90, 15)
    left, right = [10, 4, 30, 4, 30, 44, 10, 44], [50, 4, 70, 4, 70, 44, 50, 44]
    objects = [(1, outline_free), (1, large, left, right), (2, small, [20, 10, 40, 10, 20, 30])]
    data = load_project(write_project(tmp_path, [objects]), max_side=32)
    instances = examples.load_instances(data.train[0], data.classes)
    assert [objects[instance.source_index][:2] for instance in instances] == [(i.label, i.box) for i in instances]
    actual = load_masks(data)
    assert actual[large].sum() == 2 * 20 * 40
    assert actual[small].sum() == pytest.approx(200, abs=10)
    assert actual[outline_free] is None


def test_instance_ids_separate_touching_objects(tmp_path):
    values = np.zeros(SIZE, np.uint16)
    values[5:20, 5:20], values[5:20, 20:30], values[30:40, 5:9] = 1000, 1001, 1
    save_image(tmp_path / "images/a.png", generate_image(0))
    save_image(tmp_path / "masks/a.png", values)
    (tmp_path / "classes.txt").write_text("background\napple")
    actual = load_masks(load_project({"root": str(tmp_path)}))
    np.testing.assert_array_equal(list(actual.values()), [values == value for value in (1000, 1001, 1)])


@pytest.mark.parametrize(
    ("boxes", "min_iou"),
    [
        ([(4, 4, 40, 40), (34, 34, 46, 46)], 1),  # The boxes overlap, and the objects do not touch.
        ([(4, 4, 34, 34), (32, 8, 62, 38), (60, 4, 90, 34)], 0.95),  # One region.
        ([(4, 4, 44, 44), (35, 33, 47, 45)], 0.8),  # The large box contains nearly all of the one region.
    ],
)
def test_boxes_of_a_second_job_get_their_own_pixels(tmp_path, boxes, min_iou):
    objects = [(1, box) for box in boxes]
    data = load_project(write_project(tmp_path, [objects], {0: draw_mask(objects)}))
    actual = load_masks(data)
    assert min(compute_iou(actual[box], draw_ellipse(box)) for box in boxes) >= min_iou
    np.testing.assert_array_equal(sum(actual.values()), draw_mask(objects))
    assert not data.problems


def test_an_occluded_object_keeps_its_fragments_and_the_pixels_outside_its_box(tmp_path):
    mask = draw_mask([(1, (4, 4, 60, 40)), (2, (26, 0, 36, 48))])
    actual = load_masks(load_project(write_project(tmp_path, [[(1, (7, 6, 58, 38)), (2, (26, 0, 36, 48))]], {0: mask})))
    np.testing.assert_array_equal(actual[7, 6, 58, 38], mask == 1)


def test_a_region_that_two_boxes_cover_together_is_divided(tmp_path):
    objects = [(1, (4, 4, 44, 44)), (1, (44, 4, 84, 44))]
    mask = draw_mask([(1, (4, 4, 38, 44)), (1, (50, 4, 84, 44))])
    mask[4:7, 40:48] = 1
    data = load_project(write_project(tmp_path, [objects], {0: mask}))
    assert [pixels[4:7, 40:48].sum() for pixels in load_masks(data).values()] == [12, 12]
    assert not data.problems


def test_a_box_does_not_take_the_corner_of_its_neighbour(tmp_path):
    objects = [(1, (4, 4, 34, 34)), (1, (24, 20, 54, 46))]
    actual = load_masks(load_project(write_project(tmp_path, [objects], {0: draw_mask(objects[:1])})))
    np.testing.assert_array_equal(actual[4, 4, 34, 34], draw_mask(objects[:1]))
    assert actual[24, 20, 54, 46] is None


def test_withheld_and_replaced_masks_give_no_bitmaps(tmp_path):
    objects = [(1, (4, 4, 34, 34))]
    data = load_project(write_project(tmp_path, [objects], {0: draw_mask(objects)}))
    withheld = data.train[0].drop_mask()
    replaced = examples.replace_labels(withheld, images.encode_mask(draw_mask(objects)), None)
    for example in (withheld, replaced):
        assert [instance.bitmap for instance in examples.load_instances(example, data.classes)] == [None]


def test_jitter_and_dropout_keep_each_box_with_its_mask(tmp_path):
    objects = [(1 + index % 2, (10 * index + 1, 10, 10 * index + 9, 30)) for index in range(9)]
    keywords = write_project(tmp_path, [objects], {0: draw_mask(objects[::2])}, mask_names=("background", "apple"))
    data = load_project(keywords, box_jitter=0.3, box_dropout=0.4)
    instances = examples.load_instances(data.train[0], data.classes)
    assert 2 < len(instances) < 9
    for instance in instances:
        label, box = objects[instance.source_index]
        assert instance.box != box
        assert (instance.bitmap and instance.bitmap.compute_box()) == (box if label == 1 else None)
