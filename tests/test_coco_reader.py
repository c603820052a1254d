"""Reading COCO."""

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from jboxseg.errors import UserError
from tests.datasets import (
    get_box_corners,
    load_single_example,
    load_test_dataset,
    write_coco_export,
)


def test_coco_ids_are_arbitrary_and_unused_parents_are_left_out(tmp_path):
    categories = [{"id": 9, "name": "vehicles"}, {"id": 0, "name": "bus"}, {"id": "x7", "name": "car"}]
    write_coco_export(
        tmp_path,
        {"category_id": "x7", "bbox": [1, 1, 2, 2]},
        {"category_id": 0, "image_id": "1", "bbox": [5, 5, 2, 2]},
        categories=categories,
    )
    data = load_test_dataset(tmp_path)
    assert data.classes.names == ("bus", "car")
    assert (data.train[0].boxes.labels.tolist(), get_box_corners(data.train[0])) == (
        [1, 2],
        [[5, 5, 7, 7], [1, 1, 3, 3]],
    )


@pytest.mark.parametrize(
    "entry", [{}, {"segmentation": []}, {"segmentation": [[]]}, {"segmentation": [[4, 2, 10, 2, 10, 7, 4, 7]]}]
)
def test_coco_without_an_outline_is_box_only(tmp_path, entry):
    write_coco_export(tmp_path, {"bbox": [4, 2, 6, 5]} | entry)
    example = load_single_example(tmp_path)
    assert (example.has_mask, example.mask, get_box_corners(example)) == (False, None, [[4, 2, 10, 7]])


@pytest.mark.parametrize("seed", range(5))
def test_polygon_rasterization_matches_pycocotools(tmp_path, seed):
    ring = np.random.default_rng(seed).uniform((3, 3), (31, 19), (6, 2)).round(2).ravel().tolist()
    write_coco_export(tmp_path, {"segmentation": [ring]})
    example = load_single_example(tmp_path)
    assert example.has_mask
    assert (example.mask.load() != coco_mask.decode(coco_mask.frPyObjects([ring], 20, 30)[0])).sum() <= 1


def test_a_crowd_is_kept_but_need_not_fill_its_box(tmp_path):
    write_coco_export(
        tmp_path, {"bbox": [0, 0, 9, 9], "iscrowd": 1, "segmentation": {"size": [20, 30], "counts": [22, 3, 575]}}
    )
    example = load_single_example(tmp_path)
    assert example.boxes.loose.tolist() == [True]
    assert np.argwhere(example.mask.load()).tolist() == [[2, 1], [3, 1], [4, 1]]


@pytest.mark.parametrize("counts", [[22, 3], "f03", "f03\x00", "f03oooo0"])
def test_run_lengths_that_do_not_fit_their_mask_are_an_error(tmp_path, counts):
    write_coco_export(tmp_path, {"bbox": [0, 0, 9, 9], "segmentation": {"size": [20, 30], "counts": counts}})
    with pytest.raises(UserError, match="run lengths"):
        load_test_dataset(tmp_path)
