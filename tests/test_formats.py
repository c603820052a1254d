"""Whole data sets through every reader."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from benchmarks import write_formats
from jboxseg import config
from jboxseg.errors import UserError
from tests.datasets import get_box_corners, load_test_dataset, write_noise_image

EVERY_FORMAT = pytest.mark.parametrize("name", write_formats.WRITERS)


def assert_reads_back(root, images, names, outlines, **options):
    data = load_test_dataset(root, classes=names, **options)
    examples = {example.record.image.name: example for example in data.train + data.val}
    assert (len(examples), data.problems) == (len(images), [])
    for original in images:
        example = examples[original.path.name]
        assert example.record.split == original.split
        actual = sorted(zip(example.boxes.labels.tolist(), map(tuple, get_box_corners(example)), strict=True))
        assert actual == sorted((instance.label, instance.box) for instance in original.instances)
        assert example.has_mask == outlines
        if outlines:  # Only PNG masks can say "ignore".
            np.testing.assert_array_equal(example.mask.load() % 255, original.mask % 255)


@pytest.fixture(scope="module")
def street_annotations(public_data):
    return write_formats.collect_annotations(
        config.Data(str(public_data / "kitti-cityscapes"), classes=("car",)), outlines=True
    )


@EVERY_FORMAT
def test_the_street_data_gives_the_same_boxes_and_masks(street_annotations, tmp_path, name):
    write_formats.WRITERS[name](tmp_path, *street_annotations)
    assert_reads_back(tmp_path, *street_annotations, outlines=True)


@EVERY_FORMAT
@pytest.mark.parametrize("outlines", [False, True])
def test_bom_crlf_and_non_ascii_names_do_not_change_the_result(scene_directory, tmp_path, name, outlines):
    images, _ = write_formats.collect_annotations(config.Data(str(scene_directory)), outlines)
    names = ("étoile filante", "<b>&=1+1")
    images = [p._replace(instances=[t._replace(name=names[t.label - 1]) for t in p.instances]) for p in images]
    images[0] = images[0]._replace(path=shutil.copy(images[0].path, tmp_path / "crème brûlée.png"))
    write_formats.WRITERS[name](tmp_path / "export", images, names)
    for file in (tmp_path / "export").rglob("*"):
        if file.suffix in (".txt", ".json", ".xml", ".yaml"):
            file.write_bytes(b"\xef\xbb\xbf\r\n" + file.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert_reads_back(tmp_path / "export", images, names, outlines)


@EVERY_FORMAT
def test_a_damaged_file_gives_a_result_or_a_clear_error(scene_directory, tmp_path, name):
    images, names = write_formats.collect_annotations(config.Data(str(scene_directory)), outlines=name != "voc")
    write_formats.WRITERS[name](tmp_path, [images[0]._replace(instances=images[0].instances[:2])], names)
    files = {file: file.read_bytes() for file in sorted(tmp_path.rglob("*.*")) if file.suffix != ".png"}
    files = {file: content for file, content in files.items() if content}
    replacements = [
        b"",
        b"-",
        b"9" * 30,
        b"1e999",
        b"null",
        b"[]",
        b"{}",
        b'"',
        b"\xff",
        b" ",
        b"nan",
        b"0",
        b"<",
        b",",
    ]

    @settings(max_examples=60, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
    @given(st.sampled_from(list(files)), st.integers(0, 10**6), st.integers(0, 6), st.sampled_from(replacements))
    def check_mutation(file, offset, length, replacement):
        offset %= len(files[file])
        file.write_bytes(files[file][:offset] + replacement + files[file][offset + length :])
        try:
            for example in load_test_dataset(tmp_path).train:
                assert ((example.boxes.corners >= 0) & (example.boxes.corners <= 56)).all()
        except UserError as error:
            assert str(tmp_path) in str(error)
        finally:
            file.write_bytes(files[file])

    check_mutation()


@pytest.mark.parametrize(
    ("directory", "expected"),
    [
        ("coco/datumaro/coco_instances", [[2, 2, 5, 3]]),
        ("coco/datumaro/coco_roboflow", [[2, 2, 5, 3]]),
        ("coco/datumaro/mmdet_coco", [[2, 2, 5, 3]]),
        ("coco/datumaro/coco_stuff", [[2, 0, 6, 4]]),
        ("cvat/datumaro/for_images/export_task", [[0, 2, 4, 4]]),
        ("cvat/datumaro/for_images/export_project", [[0, 2, 4, 4]]),
        ("voc/datumaro/voc_dataset1", [[0, 1, 3, 4], [3, 4, 6, 7]]),
        ("voc/datumaro/voc_dataset3", [[0, 1, 3, 4]]),
        ("yolo/cvat-datumaro/yolov8_segmentation", [[1.5, 1, 6, 5], [3, 1.5, 6, 7.5]]),
        ("yolo/cvat-datumaro/yolov8_oriented_boxes", [[0.2, 1.52, 4.8, 6.48], [3.63, 0, 8.37, 6.1]]),
        ("yolo/datumaro/roboflow_dataset/yolo", [[0, 0, 1, 2], [0, 0, 9, 1]]),
        *(
            (f"yolo/datumaro/yolo_dataset/{name}", [[0, 2, 4, 4], [3, 3, 5, 6]])
            for name in ("annotations", "labels", "strict")
        ),
        *(
            (f"yolo/cvat-datumaro/yolov8_detection{name}", [[0, 2, 4, 4], [3, 3, 5, 6]])
            for name in ("", "_with_list_of_imgs", "_with_list_of_names", "_with_subset_txt")
        ),
    ],
)
def test_sample_files_of_other_projects_give_the_expected_boxes(public_data, directory, expected):
    data = load_test_dataset(public_data / "formats" / directory)
    assert get_box_corners((data.train + data.val)[0]) == expected


@pytest.mark.parametrize("name", ["data", "data_obb", "data_polygons"])
def test_label_studio_sample_files_give_all_boxes(public_data, tmp_path, name):
    file = public_data / f"formats/labelstudio/label-studio-converter/{name}.json"
    counts, class_names = [], set()
    for task in json.loads(file.read_text()):
        results = task["annotations"][-1]["result"]
        size = results[0]["original_height"], results[0]["original_width"]
        write_noise_image(tmp_path / f"{task['data']['image'][1:]}.jpg", size)
        counts.append(len(results))
        class_names.update(result["value"][result["type"]][0] for result in results)
    assert sorted(
        len(example.boxes.labels)
        for example in load_test_dataset(tmp_path, annotations=file, classes=class_names).train
    ) == sorted(counts)


@pytest.mark.parametrize(
    ("directory", "message"), [("coco/datumaro/coco_panoptic", "panoptic"), ("cvat/datumaro/for_video", "video")]
)
def test_unsupported_formats_are_reported(public_data, directory, message):
    with pytest.raises(UserError, match=message):
        load_test_dataset(public_data / "formats" / directory)
