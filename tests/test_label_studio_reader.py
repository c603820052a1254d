"""Reading Label Studio."""

import base64
import io

import numpy as np
from PIL import Image

from tests.datasets import (
    get_box_corners,
    load_single_example,
    make_square_mask,
    write_noise_image,
    write_text_file,
)


def write_label_studio_export(root, *annotations):
    write_noise_image(root / "my photo.png")
    size = {"original_width": 30, "original_height": 20}
    entries = [{"result": [size | result for result in results]} | extra for results, extra in annotations]
    write_text_file(
        root / "export.json", [{"data": {"image": "/data/upload/7/9f8e7d6c-my_photo.png"}, "annotations": entries}]
    )


def test_label_studio_rotates_about_a_corner_in_pixels(tmp_path):
    value = {"x": 50, "y": 10, "width": 20, "height": 25, "rotation": 90, "rectanglelabels": ["car"]}
    write_label_studio_export(tmp_path, ([{"value": value}], {}), ([], {"was_cancelled": True}))
    assert get_box_corners(load_single_example(tmp_path)) == [[10, 2, 15, 8]]


def test_label_studio_joins_a_shape_with_its_separate_label(tmp_path):
    shape = {"x": 10, "y": 10, "width": 20, "height": 25}
    write_label_studio_export(
        tmp_path, ([{"id": "r", "value": shape}, {"id": "r", "value": shape | {"labels": ["car"]}}], {})
    )
    assert get_box_corners(load_single_example(tmp_path)) == [[3, 2, 9, 7]]


def test_label_studio_brush_has_runs_and_literal_words(tmp_path):
    header = f"{2400:032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}"
    runs = (
        f"110{123:08b}{0:08b}"
        + f"000{7:03b}"
        + "".join(f"{v:08b}" for v in (9, 9, 9, 255, 9, 9, 9, 20))
        + f"111{2267:016b}{0:08b}"
    )
    rle = np.packbits([int(bit) for bit in header + runs]).tolist()
    write_label_studio_export(tmp_path, ([{"value": {"format": "rle", "rle": rle, "brushlabels": ["car"]}}], {}))
    assert np.argwhere(load_single_example(tmp_path).mask.load()).tolist() == [[1, 1]]


def test_label_studio_bitmask_is_one_object_with_its_prompt_box(tmp_path):
    alpha, buffer = make_square_mask(255), io.BytesIO()
    Image.fromarray(np.dstack([0 * alpha] * 3 + [alpha])).save(buffer, "PNG")
    bitmask = {"imageDataURL": f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"}
    prompt = {"x": 10, "y": 10, "width": 25, "height": 25, "rectanglelabels": ["car"]}
    write_label_studio_export(tmp_path, ([{"value": prompt}, {"value": bitmask | {"bitmasklabels": ["car"]}}], {}))
    example = load_single_example(tmp_path)
    assert (example.has_mask, get_box_corners(example)) == (True, [[4, 2, 10, 7]])
    np.testing.assert_array_equal(example.mask.load(), make_square_mask())


def test_label_studio_closed_vector_is_an_outline(tmp_path):
    curve = {"isBezier": True, "controlPoint1": {"x": 50, "y": 10}, "controlPoint2": {"x": 70, "y": 30}}
    vertices = [
        {"id": "a", "x": 10, "y": 10, "prevPointId": None},
        {"id": "c", "x": 10, "y": 50, "prevPointId": "b"},
        {"id": "b", "x": 50, "y": 10, "prevPointId": "a"} | curve,
    ]
    write_label_studio_export(
        tmp_path, ([{"value": {"vertices": vertices, "closed": True, "vectorlabels": ["car"]}}], {})
    )
    example = load_single_example(tmp_path)
    assert example.has_mask and example.mask.load()[3, 15] == 1
    np.testing.assert_allclose(example.boxes.corners, [[3, 2, 16.3, 10]], atol=0.1)
