"""Reading Pascal VOC."""

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from jboxseg.errors import UserError
from tests.datasets import (
    TRIANGLE,
    get_box_corners,
    join_problem_messages,
    load_single_example,
    load_test_dataset,
    write_noise_image,
    write_text_file,
)


def write_voc_export(root, *corners, head=""):
    write_noise_image(root / "JPEGImages/a.jpg")
    box = (
        "<object><name>car</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"
    )
    write_text_file(
        root / "Annotations/a.xml", f"{head}<annotation>{''.join(box.format(*c) for c in corners)}</annotation>"
    )


def test_voc_counts_from_1_inclusively_and_tolerates_0(tmp_path):
    write_voc_export(tmp_path, (5, 3, 10, 7), (0, 0, 30, 20))
    assert get_box_corners(load_single_example(tmp_path)) == [[4, 2, 10, 7], [0, 0, 30, 20]]
    assert not join_problem_messages(tmp_path)


def test_xml_entities_are_not_expanded(tmp_path):
    write_voc_export(tmp_path, ("&x;", 3, 10, 7), head='<!DOCTYPE annotation [<!ENTITY x "5">]>')
    with pytest.raises(UserError, match="DOCTYPE"):
        load_test_dataset(tmp_path)


def test_voc_polygon_is_an_outline(tmp_path):
    write_noise_image(tmp_path / "a.png")
    polygon = "<polygon><x1>3</x1><y1>3</y1><x2>13</x2><y2>3</y2><x3>3</x3><y3>13</y3></polygon>"
    write_text_file(tmp_path / "a.xml", f"<annotation><object><name>car</name>{polygon}</object></annotation>")
    expected = coco_mask.decode(coco_mask.frPyObjects(TRIANGLE, 20, 30)[0])
    np.testing.assert_array_equal(load_single_example(tmp_path).mask.load(), expected)
