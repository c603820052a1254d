"""Reading LabelMe."""

import pytest

from jboxseg.errors import UserError
from tests.datasets import (
    get_box_corners,
    join_problem_messages,
    load_single_example,
    load_test_dataset,
    write_noise_image,
    write_text_file,
)


def test_labelme_circles_and_lines(tmp_path):
    write_noise_image(tmp_path / "a.png")
    shapes = [{"label": "ball", "shape_type": kind, "points": [[10, 10], [13, 14]]} for kind in ("circle", "line")]
    write_text_file(tmp_path / "a.json", {"imagePath": "..\\old\\a.png", "shapes": shapes})
    assert get_box_corners(load_single_example(tmp_path)) == [[5, 5, 15, 15]]
    assert "1 points or lines" in join_problem_messages(tmp_path)


def test_labelme_image_that_is_only_embedded_is_named(tmp_path):
    write_text_file(tmp_path / "a.json", {"imagePath": "a.png", "imageData": "AAAA", "shapes": []})
    with pytest.raises(UserError, match="embedded, as imageData"):
        load_test_dataset(tmp_path)
