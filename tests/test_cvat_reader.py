"""Reading CVAT."""

import numpy as np
import pytest

from tests.datasets import (
    get_box_corners,
    load_single_example,
    write_noise_image,
    write_text_file,
)


def write_cvat_export(root, *shapes):
    write_noise_image(root / "images/sub/a.png")
    image = f'<image name="sub\\a.png" width="30" height="20">{"".join(shapes)}</image>'
    write_text_file(root / "annotations.xml", f"<annotations>{image}</annotations>")


def test_a_rotated_box_becomes_its_enclosing_box(tmp_path):
    write_cvat_export(tmp_path, '<box label="car" xtl="10" ytl="8" xbr="20" ybr="12" rotation="30"/>')
    half = np.array([5 * 3**0.5 / 2 + 1, 2.5 + 3**0.5])
    example = load_single_example(tmp_path)
    np.testing.assert_allclose(
        example.boxes.corners, [[*np.subtract((15, 10), half), *np.add((15, 10), half)]], atol=1e-4
    )
    assert example.boxes.loose.all()


def test_cvat_layers_groups_and_ellipses(tmp_path):
    write_cvat_export(
        tmp_path,
        '<polygon label="car" points="0,0;9,0;9,9;0,9" z_order="1" group_id="3"/>',
        '<polygon label="car" points="0,12;2,12;2,14" z_order="1" group_id="3"/>',
        '<polygon label="bus" points="2,2;4,2;4,4;2,4" z_order="0"/>',
        '<ellipse label="bus" cx="20" cy="10" rx="8" ry="4" rotation="90"/>',
    )
    example = load_single_example(tmp_path, classes="car,bus")
    assert get_box_corners(example) == [[0, 0, 9, 14], [2, 2, 4, 4], [16, 2, 24, 18]]
    assert (example.mask.load()[:9, :9] == 1).all()
    assert (example.mask.load() == 2).sum() == pytest.approx(np.pi * 32, rel=0.05)
