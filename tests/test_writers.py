"""`coco.json`, `coco-polygons.json` and `cvat.xml` hold the user's data set, with model-labelled masks added."""

import json
import os

import numpy as np
import pytest
from lxml import etree
from pycocotools import mask as coco_mask

from jboxseg import formats
from jboxseg.errors import UserError
from jboxseg.structures.instances import ImageInstances, Instance
from jboxseg.structures.shapes import Bitmap, Patch
from tests.datasets import make_square_mask, read_records, write_coco_export, write_noise_image, write_text_file

SIZE = (20, 30)
POLYGON = [[12.34, 2.1, 25.07, 2.1, 12.34, 15.99]]
CATEGORIES = [{"id": 3, "name": "car", "supercategory": "vehicle"}, {"id": 8, "name": "bus"}]
RING = make_square_mask(True, bool)
RING[4, 6:8] = False


def label_cars(root, output_directory, pixels=RING, **data_config):
    """Gives every box-only car the mask `pixels`. Returns the content of coco.json and of cvat.xml."""
    images, bitmap = [], Bitmap.from_patch(Patch(0, 0, pixels))
    for record in read_records(root, **data_config):
        instances = [
            Instance(1, item.box, bitmap, None if item.parts else np.float32(0.75), index)
            for index, item in enumerate(record.objects.to_objects())
            if item.name == "car"
        ]
        images.append(ImageInstances(record.image.relative_to(root).as_posix(), SIZE, instances, record))
    output_directory.mkdir(exist_ok=True)
    for name, content in formats.encode_annotations(images, ["car"]).items():
        (output_directory / name).write_bytes(content)
    return json.loads((output_directory / "coco.json").read_bytes()), etree.parse(output_directory / "cvat.xml")


def write_mixed_export(root):
    return write_coco_export(
        root,
        {"id": 70, "category_id": 3, "bbox": [4, 2, 6, 5], "iscrowd": 1, "attributes": {"occluded": True, "age": 3}},
        {"id": 50, "category_id": 3, "bbox": [12.34, 2.1, 12.73, 13.89], "segmentation": POLYGON, "note": "kept"},
        {"id": 60, "category_id": 8, "bbox": [1, 10, 5, 5]},
        categories=CATEGORIES,
    )


def test_coco_source_is_unchanged_except_for_the_new_masks(tmp_path):
    source = json.loads(write_mixed_export(tmp_path / "export").read_text())
    document, tree = label_cars(tmp_path / "export", tmp_path / "labels")
    labelled, *unchanged = document["annotations"]
    assert (document["categories"], unchanged) == (source["categories"], source["annotations"][1:])
    assert document["images"] == [source["images"][0] | {"split": "train"}]
    assert labelled.items() >= (source["annotations"][0] | {"score": 0.75, "source": "auto", "area": 28}).items()
    np.testing.assert_array_equal(coco_mask.decode(labelled["segmentation"]), RING)

    mask, polygon, box = tree.find("image")
    assert (mask.get("source"), mask.get("occluded"), mask.findtext("attribute[@name='age']")) == ("auto", "1", "3")
    assert (polygon.get("source"), polygon.get("points")) == ("manual", "12.34,2.1;25.07,2.1;12.34,15.99")
    assert (box.tag, box.get("label")) == ("box", "bus")


def test_colliding_ids_are_renumbered_in_the_later_file(tmp_path):
    write_coco_export(tmp_path / "export/train", {"id": 5, "bbox": [4, 2, 6, 5]})
    categories = [{"id": 1, "name": "bus"}, {"id": 2, "name": "car"}]
    boxes = {"id": 5, "bbox": [4, 2, 6, 5], "category_id": 2}, {"id": 6, "bbox": [1, 1, 2, 2]}
    write_coco_export(tmp_path / "export/val", *boxes, categories=categories)
    document, tree = label_cars(tmp_path / "export", tmp_path / "labels")
    assert [(i["id"], i.get("source_id"), i["file_name"], i["split"]) for i in document["images"]] == [
        (1, None, "a.png", "train"),
        (2, 1, "a.png", "val"),
    ]
    names = {category["id"]: category["name"] for category in document["categories"]}
    actual = [(entry["id"], entry["image_id"], names[entry["category_id"]]) for entry in document["annotations"]]
    assert actual == [(5, 1, "car"), (7, 2, "car"), (6, 2, "bus")]
    assert [frame.get("name") for frame in tree.iter("image")] == ["train/a.png", "val/a.png"]
    for name in formats.ANNOTATION_FILE_NAMES:
        records = read_records(tmp_path / "export", annotations=tmp_path / "labels" / name)
        assert [(record.split, record.image.parent.name) for record in records] == [("train",) * 2, ("val",) * 2]


def test_cvat_source_keeps_its_frames_and_gains_masks_in_groups(tmp_path):
    shapes = (
        '<box label="car" occluded="1" xtl="4" ytl="2" xbr="10" ybr="7"><attribute name="age">3</attribute></box>'
        '<ellipse label="car" cx="20" cy="10" rx="4" ry="3" group_id="4"/><points label="bus" points="1,1"/>'
    )
    write_noise_image(tmp_path / "export/images/f2.png")
    frame = f'<image id="2" name="f2.png" width="30" height="20">{shapes}</image>'
    write_text_file(tmp_path / "export/annotations.xml", f"<annotations>{frame}</annotations>")
    for annotations in ("", tmp_path / "labels/cvat.xml"):
        document, tree = label_cars(tmp_path / "export", tmp_path / "labels", annotations=annotations)
        frame = tree.find("image")
        assert (frame.get("id"), frame.get("name"), document["images"][0]["file_name"]) == ("2", "f2.png", "f2.png")
        actual = [(child.tag, child.get("group_id")) for child in frame]
        assert actual == [("box", "5"), ("ellipse", "4"), ("points", None), ("mask", "5")]
        assert document["annotations"][0]["attributes"] == {"age": "3", "occluded": True}


def test_cvat_ids_match_no_frame_when_the_source_has_none(tmp_path):
    write_noise_image(tmp_path / "export/images/train/f2.png")
    write_text_file(tmp_path / "export/labels/train/f2.txt", "0 0.5 0.5 0.2 0.5\n0 0 0 0.5 0 0 0.5")
    write_text_file(tmp_path / "export/classes.txt", "car")
    document, tree = label_cars(tmp_path / "export", tmp_path / "labels")
    assert (tree.find("image").get("id"), tree.find("image").get("name")) == ("-1", "f2.png")
    assert document["annotations"][0]["bbox"] == [12, 5, 6, 10]
    assert document["annotations"][1]["segmentation"] == [[0, 0, 15, 0, 0, 10]]


@pytest.mark.parametrize("seed", range(4))
def test_polygon_file_reproduces_masks_with_holes(tmp_path, seed):
    pixels = np.kron(np.random.default_rng(seed).random((10, 15)) < 0.7, np.ones((2, 2), bool))
    write_mixed_export(tmp_path / "export")
    label_cars(tmp_path / "export", tmp_path / "labels", pixels)
    polygons = json.loads((tmp_path / "labels/coco-polygons.json").read_bytes())["annotations"][0]["segmentation"]
    np.testing.assert_array_equal(coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(polygons, *SIZE))), pixels)


@pytest.mark.parametrize("name", formats.ANNOTATION_FILE_NAMES)
def test_model_labelled_masks_are_read_back_as_boxes(tmp_path, name):
    write_mixed_export(tmp_path / "export")
    label_cars(tmp_path / "export", tmp_path / "labels")
    (record,) = read_records(tmp_path / "export", annotations=tmp_path / "labels" / name)
    assert [bool(parts) for parts in record.objects.parts] == [False, True, False]
    assert (record.objects.corners[0].tolist(), record.objects.loose[0]) == ([4, 2, 10, 7], True)


def test_edited_masks_are_read_back_as_outlines(tmp_path):
    write_mixed_export(tmp_path / "export")
    document, tree = label_cars(tmp_path / "export", tmp_path / "labels")
    document["annotations"][0]["segmentation"]["counts"] = [82, 3, 515]
    write_text_file(tmp_path / "labels/coco.json", document)
    tree.find("image/mask").set("rle", "1, 29")
    tree.write(tmp_path / "labels/cvat.xml")
    for name in ("coco.json", "cvat.xml"):
        assert read_records(tmp_path / "export", annotations=tmp_path / "labels" / name)[0].objects.parts[0]


def test_file_name_that_is_not_utf8_is_written():
    name = os.fsdecode(b"caf\xe9.png")
    contents = formats.encode_annotations([ImageInstances(name, SIZE, [])], ["car"])
    assert json.loads(contents["coco.json"])["images"][0]["file_name"] == name
    assert etree.fromstring(contents["cvat.xml"]).find("image").get("name") == "caf%E9.png"


def test_source_that_changed_after_reading_is_refused(tmp_path):
    write_mixed_export(tmp_path)
    (record,) = read_records(tmp_path)
    write_coco_export(tmp_path)
    with pytest.raises(UserError, match=r"export\.json: changed"):
        formats.encode_annotations([ImageInstances("a.png", SIZE, [], record)], ["car"])


@pytest.mark.parametrize("density", [0, 0.05, 0.5, 0.97, 1])
def test_bitmap_decodes_as_pycocotools_does(density):
    pixels = np.random.default_rng(0).random(SIZE) < density
    bitmap = Bitmap(0, 0, SIZE, coco_mask.encode(np.asfortranarray(pixels, np.uint8))["counts"])
    patch, actual = bitmap.rasterize(SIZE), np.zeros(SIZE, bool)
    actual[patch.window] = patch.pixels
    np.testing.assert_array_equal(actual, pixels)


@pytest.mark.parametrize("name", formats.ANNOTATION_FILE_NAMES)
def test_written_file_as_data_masks_adds_no_outline_and_no_object(tmp_path, name):
    write_mixed_export(tmp_path / "export")
    label_cars(tmp_path / "export", tmp_path / "labels")
    (record,) = read_records(tmp_path / "export", masks=tmp_path / "labels" / name)
    assert [bool(parts) for parts in record.objects.parts] == [False, True, False]
