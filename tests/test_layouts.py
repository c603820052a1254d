"""Format detection, splits, and matching labels to images."""

import numpy as np
import pytest

from jboxseg.errors import UserError
from jboxseg.formats import paths
from tests.datasets import (
    list_fatal_messages,
    make_square_mask,
    read_annotation_set,
    read_records,
    save_image,
    write_coco_export,
    write_noise_image,
    write_text_file,
)

BOX = {"bbox": [4, 2, 6, 5]}
YOLO_LINE = "0 0.5 0.5 0.2 0.5"


def write_coco_file(path, names, labelled_count=None):
    images = [{"id": index, "file_name": name} for index, name in enumerate(names)]
    annotations = [BOX | {"image_id": image["id"], "category_id": 1} for image in images[:labelled_count]]
    write_text_file(path, {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "car"}]})


@pytest.mark.parametrize("word", ["shapes", "result", "imagePath"])
@pytest.mark.parametrize("format_name", ["auto", "coco"])
def test_format_is_detected_by_structure(tmp_path, word, format_name):
    write_coco_export(tmp_path, BOX | {word: 1}, categories=[{"id": 1, "name": "car", "supercategory": word}])
    write_text_file(tmp_path / "notes.json", {"categories": [], "info": {}})
    write_text_file(tmp_path / "metadata.xml", "<metadata><annotations/></metadata>")
    assert read_records(tmp_path, format=format_name)[0].objects.names == ("car",)


def test_data_format_is_obeyed(tmp_path):
    write_coco_export(tmp_path, BOX)
    assert "'shapes' is missing" in list_fatal_messages(tmp_path, format="labelme")
    with pytest.raises(UserError, match="contains no cvat files"):
        read_annotation_set(tmp_path, format="cvat")


@pytest.mark.parametrize(
    ("directory", "expected"),
    [
        *[
            (name, "val")
            for name in ("val_set", "val-images", "Validation Data", "images_val", "dev", "eval", "val2017")
        ],
        *[(name, "test") for name in ("test_set", "testset", "Testing")],
        *[(name, "") for name in ("valves", "test_tubes", "trains", "contest", "/home/dev")],
        ("train/dev", "train"),
    ],
)
def test_directory_names_give_the_split(directory, expected):
    assert paths.parse_path(f"{directory}/a.png")[0] == expected


@pytest.mark.parametrize(
    ("file_name", "listed"), [("boxes.json", "val/a.png"), ("val.json", "a.png"), ("boxes.json", "north/b.png")]
)
def test_labels_of_a_missing_image_do_not_attach_to_another(tmp_path, file_name, listed):
    for name in ("train/a.png", "val/c.png", "south/b.png", "north/d.png"):
        write_noise_image(tmp_path / name)
    write_coco_file(tmp_path / file_name, [listed])
    assert f"{listed!r} is not in" in list_fatal_messages(tmp_path)


@pytest.mark.parametrize("directory", ["b", "c"])
def test_mask_in_another_directory_has_no_image(tmp_path, directory):
    for name in ("a/1.png", "b/2.png"):
        write_noise_image(tmp_path / "images" / name)
    save_image(tmp_path / f"masks/{directory}/1.png", make_square_mask())
    assert "no image in" in list_fatal_messages(tmp_path)


@pytest.mark.parametrize(
    ("image_pattern", "mask_pattern"),
    [
        ("{}/images/a.jpg", "{}/masks/a.png"),
        ("{}/image/a.jpg", "{}/label/a.png"),
        ("{}/a.jpg", "{}/a_mask.png"),
        ("{}/a.jpg", "{}annot/a.png"),
        ("{}_images/a.jpg", "{}_masks/a_mask.gif"),
        ("images/{}/0a1b2c3d-a.jpg", "masks/{}/a.png"),
    ],
)
def test_masks_are_found_in_common_layouts(tmp_path, image_pattern, mask_pattern):
    expected = []
    for split in ("train", "val"):
        image = write_noise_image(tmp_path / image_pattern.format(split))
        expected.append((split, image, save_image(tmp_path / mask_pattern.format(split), make_square_mask())))
    assert [(record.split, record.image, record.mask.path) for record in read_records(tmp_path)] == expected


def test_roboflow_class_table_names_mask_values(tmp_path):
    write_noise_image(tmp_path / "train/a.jpg")
    save_image(tmp_path / "train/a_mask.png", make_square_mask(2))
    write_text_file(tmp_path / "train/_classes.csv", "Pixel Value, Class\n0, background,\n1, bus,\n2, car,")
    assert read_records(tmp_path)[0].mask.legend[2] == "car"


@pytest.mark.parametrize("labelled_count", [2, 12])
def test_unfinished_export_needs_data_empty_images(tmp_path, labelled_count):
    names = [write_noise_image(tmp_path / f"{index:02}.png").name for index in range(20)]
    write_coco_file(tmp_path / "boxes.json", names, labelled_count)
    assert f"{20 - labelled_count} of 20 images have no objects" in list_fatal_messages(tmp_path)
    assert len(read_records(tmp_path, empty_images="skip")) == labelled_count
    assert len(read_records(tmp_path, empty_images="background")) == 20


def test_cvat_yolo_export_lists_background_images_without_label_files(tmp_path):
    for name in "ab":
        write_noise_image(tmp_path / f"images/train/{name}.png")
    write_text_file(tmp_path / "labels/train/a.txt", YOLO_LINE)
    write_text_file(tmp_path / "train.txt", "data/images/train/a.png\ndata/images/train/b.png\n")
    write_text_file(tmp_path / "data.yaml", "path: .\ntrain: train.txt\nnames: {0: car}")
    assert [record.objects.names for record in read_records(tmp_path)] == [("car",), ()]


def test_yolo_uses_the_nearest_class_list_and_reports_unmatched_label_files(tmp_path):
    for split, names in (("train", "car\nbus"), ("val", "bus\ncar")):
        write_noise_image(tmp_path / split / "é.png")
        write_text_file(tmp_path / split / "%C3%A9.txt", YOLO_LINE)
        write_text_file(tmp_path / split / "labels.txt", names)
    orphan = write_text_file(tmp_path / "val/b.txt", YOLO_LINE)
    annotations = read_annotation_set(tmp_path)
    assert [record.objects.names for record in annotations.records] == [("car",), ("bus",)]
    assert [problem.file for problem in annotations.problems] == [str(orphan)]


@pytest.mark.parametrize(
    ("line", "description", "expected"),
    [
        (f"{YOLO_LINE} 0.4 0.4 0.5 0.6 0.6 0.4", "kpt_shape: [3, 2]", [12, 5, 18, 15]),
        ("4 2 10 2 10 7 4 7 car 0", "", [4, 2, 10, 7]),
    ],
)
def test_yolo_poses_and_dota_lines_are_boxes(tmp_path, line, description, expected):
    write_noise_image(tmp_path / "images/a.png")
    write_text_file(tmp_path / "labels/a.txt", line)
    write_text_file(tmp_path / "data.yaml", f"names: [car]\n{description}")
    table = read_records(tmp_path)[0].objects.convert_to_pixels((20, 30))
    assert (table.corners.round(3).tolist(), table.parts) == ([expected], ((),))


def test_cvat_voc_export_counts_from_0_and_names_its_subsets(tmp_path):
    source = "<source><database>Unknown</database><annotation>Unknown</annotation><image>Unknown</image></source>"
    box = "<bndbox><xmin>4</xmin><ymin>2</ymin><xmax>10</xmax><ymax>7</ymax></bndbox>"
    write_noise_image(tmp_path / "JPEGImages/day/a.png")
    write_text_file(
        tmp_path / "Annotations/day/a.xml", f"<annotation>{source}<object><name>car</name>{box}</object></annotation>"
    )
    write_text_file(tmp_path / "ImageSets/Main/Validation.txt", "day/a\n")
    (record,) = read_records(tmp_path)
    assert (record.split, record.objects.corners.tolist()) == ("val", [[4, 2, 10, 7]])


def test_second_export_gives_boxes_their_outlines(tmp_path):
    write_coco_export(tmp_path / "export", {"bbox": [20, 10, 5, 5]}, BOX)
    shapes = [{"label": "car", "points": points} for points in ([[4, 2], [10, 2], [4, 8]], [[0, 12], [5, 12], [0, 18]])]
    write_text_file(tmp_path / "outlines/a.json", {"imagePath": "a.png", "shapes": shapes})
    table = read_records(tmp_path / "export", masks=tmp_path / "outlines")[0].objects
    assert [len(parts) for parts in table.parts] == [0, 1, 1]
    np.testing.assert_array_equal(table.corners[1:], [[4, 2, 10, 7], [0, 12, 5, 18]])


def test_two_spellings_of_a_class_need_data_classes(tmp_path):
    categories = [{"id": 1, "name": "fire truck"}, {"id": 2, "name": "Fire_Truck"}]
    write_coco_export(tmp_path, BOX, BOX | {"category_id": 2}, categories=categories)
    assert "'Fire_Truck' is 'fire truck'" in list_fatal_messages(tmp_path)
    assert not list_fatal_messages(tmp_path, classes="fire truck,Fire_Truck")


@pytest.mark.parametrize("has_boxes", [False, True])
def test_void_needs_data_void(tmp_path, has_boxes):
    if has_boxes:
        categories = [{"id": 1, "name": "crack"}, {"id": 2, "name": "Void"}]
        write_coco_export(tmp_path, BOX, BOX | {"category_id": 2}, categories=categories)
    else:
        write_noise_image(tmp_path / "images/a.png")
        save_image(tmp_path / "masks/a.png", make_square_mask(2))
        write_text_file(tmp_path / "classes.txt", "background\ncrack\nVoid")
    assert "data.void" in list_fatal_messages(tmp_path)
    for void, expected in (("class", ["crack", "Void"]), ("ignore", ["crack"])):
        annotations = read_annotation_set(tmp_path, void=void)
        assert (annotations.classes, annotations.problems) == (expected, [])


def test_empty_annotation_file_is_reported(tmp_path):
    write_coco_export(tmp_path / "train", BOX)
    write_text_file(write_coco_export(tmp_path / "val", BOX), "")
    assert "is empty" in list_fatal_messages(tmp_path)


def test_labelme_image_without_usable_shapes_is_not_background(tmp_path):
    for name, shape_type in (("a", "rectangle"), ("b", "line")):
        write_noise_image(tmp_path / f"{name}.png")
        shape = {"label": "car", "shape_type": shape_type, "points": [[4, 2], [10, 7]]}
        write_text_file(tmp_path / f"{name}.json", {"imagePath": f"{name}.png", "shapes": [shape]})
    assert [record.name for record in read_records(tmp_path)] == ["a"]
    write_text_file(tmp_path / "b.json", {"imagePath": "b.png", "shapes": [shape | {"shape_type": "blob"}]})
    assert "'blob' is unknown" in list_fatal_messages(tmp_path)
