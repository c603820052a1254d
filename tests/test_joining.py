"""Boxes and mask files of one data set."""

import shutil

import pytest

from jboxseg.errors import UserError
from tests.datasets import (
    load_test_dataset,
    make_square_mask,
    save_image,
    write_coco_export,
    write_noise_image,
    write_text_file,
    write_yolo_export,
)


def load_boxes_and_masks(root, mask_classes, mask):
    categories = [{"id": 1, "name": "car"}, {"id": 2, "name": "bus"}]
    write_coco_export(
        root / "export", {"bbox": [4, 2, 6, 5]}, {"bbox": [20, 10, 5, 5], "category_id": 2}, categories=categories
    )
    save_image(root / "masks/a.png", mask)
    write_text_file(root / "masks/classes.txt", mask_classes)
    return load_test_dataset(root / "export", masks=root / "masks")


def test_boxes_and_masks_join_by_class_name(tmp_path):
    mask = make_square_mask(3)
    mask[18:], mask[10:12, :2] = 2, 3
    data = load_boxes_and_masks(tmp_path, "background\nbus\nroad\ncar", mask)
    assert data.classes == (("car", "bus", "road"), ("road",))
    assert data.train[0].mask.load()[[3, 19], 5].tolist() == [1, 3]
    assert "a mask but no box for: 1 car" in data.problems[0].message


def test_class_missing_from_the_mask_legend_keeps_its_boxes(tmp_path):
    (example,) = load_boxes_and_masks(tmp_path, "background\ncar", make_square_mask()).train
    assert (example.has_mask, example.boxes.has_mask.tolist()) == (False, [True, False])


@pytest.mark.parametrize(("names", "message"), [("background\nCar", "'Car' is 'car'"), (None, "which class")])
def test_masks_with_ambiguous_classes_are_refused(tmp_path, names, message):
    with pytest.raises(UserError, match=message):
        if names is None:
            load_boxes_and_masks(tmp_path, "background\ncar", make_square_mask())
            (tmp_path / "masks/classes.txt").unlink()
            load_test_dataset(tmp_path / "export", masks=tmp_path / "masks")
        load_boxes_and_masks(tmp_path, names, make_square_mask())


def test_copy_of_a_held_out_image_is_excluded_from_training(tmp_path):
    write_yolo_export(tmp_path / "export", dict.fromkeys("abcdefghij", "0 0.233 0.225 0.2 0.25"))
    for name in "abcdefghi":
        save_image(tmp_path / f"masks/{name}.png", make_square_mask(255))
    before = load_test_dataset(tmp_path / "export", masks=tmp_path / "masks")
    assert (len(before.train), before.num_masks, len(before.val)) == (7, 6, 3)
    shutil.copy(before.val[0].record.image, tmp_path / "export/train/images/j.jpg")
    after = load_test_dataset(tmp_path / "export", masks=tmp_path / "masks")
    assert {e.name for e in before.train} - {e.name for e in after.train} == {"j"}


def test_yolos_class_list_does_not_number_the_masks(tmp_path):
    write_noise_image(tmp_path / "images/a.png")
    write_text_file(tmp_path / "labels/a.txt", "0 0.5 0.5 0.2 0.5\n1 0.5 0.5 0.1 0.1")
    write_text_file(tmp_path / "classes.txt", "car\nbus")
    save_image(tmp_path / "masks/a.png", make_square_mask())
    with pytest.raises(UserError, match="which class"):
        load_test_dataset(tmp_path)
