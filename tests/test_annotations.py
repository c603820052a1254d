"""The rules for boxes, outlines and limits that all formats share."""

import pytest

from jboxseg.errors import UserError
from tests.datasets import (
    TRIANGLE,
    get_box_corners,
    join_problem_messages,
    load_single_example,
    load_test_dataset,
    write_coco_export,
    write_text_file,
)


def test_boxes_are_sorted_clipped_and_counted(tmp_path):
    write_coco_export(tmp_path, {"bbox": [10, 7, -6, -5]}, {"bbox": [-1.5, 10.25, 33, 4]}, {"bbox": [3, 3, 0, 5]})
    assert get_box_corners(load_single_example(tmp_path)) == [[4, 2, 10, 7], [0, 10.25, 30, 14.25]]
    for expected in (
        "1 of its boxes had their corners swapped",
        "1 of its boxes passed",
        "1 of its boxes have no area",
    ):
        assert expected in join_problem_messages(tmp_path)


@pytest.mark.parametrize(
    "box", [[40, 20, 60, 50], [0.1, 0.2, 0.3, 0.4], [float("nan"), 1, 2, 3], [float("inf"), 1, 2, 3]]
)
def test_boxes_in_the_wrong_units_stop_the_run(tmp_path, box):
    write_coco_export(tmp_path, {"bbox": box}, {"bbox": [0, 0, 1, 1], "segmentation": TRIANGLE})
    with pytest.raises(UserError, match=r"export\.json: for a\.png, .*pixels"):
        load_test_dataset(tmp_path)


def test_deep_nesting_and_huge_files_are_refused(tmp_path):
    file = write_text_file(write_coco_export(tmp_path), '{"categories": ' + "[" * 100_000)
    with pytest.raises(UserError, match="nested too deeply"):
        load_test_dataset(tmp_path)
    with file.open("r+b") as opened:
        opened.truncate(2**30 + 1)
    with pytest.raises(UserError, match="over the limit"):
        load_test_dataset(tmp_path)


def test_boxes_and_outlines_may_share_an_image(tmp_path):
    write_coco_export(tmp_path, {"segmentation": TRIANGLE}, {"bbox": [20, 10, 5, 5]})
    example = load_single_example(tmp_path)
    assert not example.has_mask
    assert example.boxes.corners[example.boxes.has_mask].tolist() == [[2, 2, 12, 12]]
    assert (example.mask.load()[3, 3], example.mask.load()[12, 22]) == (1, 0)


def test_overlaps_do_not_depend_on_the_order_in_the_file(tmp_path):
    entries = [{"segmentation": TRIANGLE, "category_id": 2}, {"segmentation": [[0, 0, 29, 0, 0, 19]]}]
    categories = [{"id": 1, "name": "car"}, {"id": 2, "name": "bus"}]
    for name, order in (("a", 1), ("b", -1)):
        write_coco_export(tmp_path / name, *entries[::order], categories=categories)
    a, b = load_single_example(tmp_path / "a"), load_single_example(tmp_path / "b")
    assert (get_box_corners(a), a.mask_digest) == (get_box_corners(b), b.mask_digest)
    assert a.mask.load()[3, 3] == 2


def test_annotations_may_be_outside_the_root_and_two_formats_need_data_format(tmp_path):
    file = write_coco_export(tmp_path / "data", {"bbox": [4, 2, 6, 5]})
    write_text_file(tmp_path / "data/b.xml", "<annotations/>")
    with pytest.raises(UserError, match=r"coco .* and cvat|cvat .* and coco"):
        load_test_dataset(tmp_path / "data")
    assert get_box_corners(load_single_example(tmp_path / "data", format="coco")) == [[4, 2, 10, 7]]
    assert get_box_corners(
        load_single_example(tmp_path / "data", annotations=file.rename(tmp_path / "moved.json"))
    ) == [[4, 2, 10, 7]]


@pytest.mark.parametrize("name", [None, " ", "car\nbus", "car\x00"])
def test_a_class_name_that_cannot_be_written_back_is_refused(tmp_path, name):
    write_coco_export(tmp_path, {"bbox": [4, 2, 6, 5]}, categories=[{"id": 1, "name": name}])
    with pytest.raises(UserError, match="class name"):
        load_test_dataset(tmp_path)


def test_empty_annotation_does_not_make_an_outlined_image_box_only(tmp_path):
    write_coco_export(tmp_path, {"segmentation": TRIANGLE}, {"bbox": [0, 0, 0, 0], "segmentation": []})
    assert load_single_example(tmp_path).has_mask
    assert "1 empty objects" in join_problem_messages(tmp_path)
