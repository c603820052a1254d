"""Reading YOLO."""

import pytest

from jboxseg.errors import UserError
from tests.datasets import (
    get_box_corners,
    load_single_example,
    load_test_dataset,
    write_noise_image,
    write_text_file,
    write_yolo_export,
)


def test_yolo_empty_files_are_background_and_missing_ones_are_reported(tmp_path):
    write_yolo_export(tmp_path, {"a": "0 0.5 0.5 0.2 0.5\n", "b": "", "c": None})
    write_yolo_export(tmp_path, {"a": "1 0.5 0.5 1 1"}, "valid")
    data = load_test_dataset(tmp_path)
    assert data.classes.names == ("no", "007")
    assert [get_box_corners(e) for e in data.train + data.val] == [[[12, 5, 18, 15]], [], [[0, 0, 30, 20]]]
    assert [problem.file[-5:] for problem in data.problems] == ["c.jpg"]
    write_yolo_export(tmp_path, dict.fromkeys("defg"))
    with pytest.raises(UserError, match="5 of 8 images have no label file"):
        load_test_dataset(tmp_path)


def test_yolo_distinguishes_oriented_boxes_from_polygons(tmp_path):
    diamond = "0 0.5 0 1 0.5 0.5 1 0 0.5\n"
    write_yolo_export(tmp_path, {"a": diamond})
    assert (load_single_example(tmp_path).has_mask, load_single_example(tmp_path).boxes.loose.tolist()) == (
        False,
        [True],
    )
    write_yolo_export(tmp_path, {"a": diamond + "0 0.4 0.4 0.6 0.4 0.5 0.6"})
    assert load_single_example(tmp_path).mask.load().mean() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("2 .5 .5 .1 .1", "line 2 has class 2"),
        ("0 0,5 0,5 0,1 0,1", "line 2 is not numbers"),
        ("0 15 10 6 6", "fractions"),
    ],
)
def test_invalid_yolo_line_is_reported(tmp_path, line, message):
    write_yolo_export(tmp_path, {"a": f"\n{line}"})
    with pytest.raises(UserError, match=rf"a\.txt: .*{message}"):
        load_test_dataset(tmp_path)


def test_darknet_lists_resolve_with_backslashes(tmp_path):
    for name in "ab":
        write_noise_image(tmp_path / f"obj/{name}.jpg")
        write_text_file(tmp_path / f"obj/{name}.txt", "0 0.5 0.5 0.2 0.5")
    write_text_file(tmp_path / "obj.data", "train = data\\one.txt\nvalid = data/two.txt\nnames = data/obj.names")
    write_text_file(tmp_path / "one.txt", "C:\\darknet\\data\\obj\\b.jpg")
    write_text_file(tmp_path / "two.txt", "data/obj/a.jpg")
    write_text_file(tmp_path / "obj.names", "car")
    data = load_test_dataset(tmp_path)
    assert (data.train[0].name, data.val[0].name, data.classes.names) == ("b", "a", ("car",))
