"""An untouched mask stays model-labelled through any tool, and an edited one is ground truth."""

import shutil

import numpy as np
import pytest
from PIL import Image

from tests import corrections
from tests.corrections import BOXES, ENCODERS, add_blob, read_json, resave_coco, run_label
from tests.datasets import read_records, save_image, write_text_file


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    directory = tmp_path_factory.mktemp("provenance")
    corrections.write_export(directory / "export", ("provenance_a.png", "sub/provenance_b.png"))
    with pytest.MonkeyPatch.context() as monkeypatch:
        corrections.install_stub_labeller(monkeypatch)
        assert run_label(directory) == 0
    return directory


def count_outlines(labelled, **data_config):
    """For each image, the number of objects and the number of those with true outlines."""
    tables = [record.objects for record in read_records(labelled / "export", **data_config)]
    return [(len(table.names), sum(map(bool, table.parts))) for table in tables]


@pytest.mark.parametrize("key", ["annotations", "masks"])
@pytest.mark.parametrize("encoder", ENCODERS)
def test_only_the_edited_mask_is_ground_truth_after_reencoding(labelled, tmp_path, encoder, key):
    path = resave_coco(labelled / "labels/coco.json", tmp_path / "saved.json", ENCODERS[encoder], {61: add_blob})
    assert count_outlines(labelled, **{key: path}) == [(5, 1), (5, 2)]


def test_recognized_mask_is_read_as_the_users_box(labelled, tmp_path):
    path = resave_coco(labelled / "labels/coco.json", tmp_path / "saved.json", ENCODERS["opencv"])
    table = read_records(labelled / "export", annotations=path)[0].objects
    expected = [[x, y, x + width, y + height] for x, y, width, height in BOXES]
    assert table.corners[:0:-1].tolist() == expected


def test_independent_outlines_stay_ground_truth_when_a_few_equal_ours(labelled, tmp_path):
    edits = dict.fromkeys((50, 51, 52, 60, 61, 62), add_blob)
    path = resave_coco(labelled / "labels/coco.json", tmp_path / "saved.json", edits=edits)
    assert count_outlines(labelled, annotations=path) == [(5, 5), (5, 5)]


def toggle_pixel(mask):
    edited = mask.copy()
    edited[tuple(np.argwhere(mask)[0])] = False
    return edited


@pytest.mark.parametrize(
    "edit", [toggle_pixel, lambda mask: np.roll(mask, 1, 1), corrections.ndimage.binary_fill_holes]
)
def test_any_edit_counts_in_a_lossless_export(labelled, tmp_path, edit):
    path = resave_coco(labelled / "labels/coco.json", tmp_path / "saved.json", edits={50: edit})
    assert count_outlines(labelled, annotations=path) == [(5, 2), (5, 1)]


@pytest.mark.parametrize("keeps_marks", [False, True])
@pytest.mark.parametrize("round_values", [np.round, np.floor])
def test_rounded_polygons_are_untouched_unless_a_vertex_moves(labelled, tmp_path, round_values, keeps_marks):
    document = read_json(labelled / "labels/coco-polygons.json")
    for entry in document["annotations"]:
        entry["segmentation"] = [round_values(ring).tolist() for ring in entry["segmentation"]]
        if not keeps_marks:
            entry.pop("source", None)
    ring = document["annotations"][2]["segmentation"][0]
    ring[2 * np.argmax(ring[::2])] += 2
    path = write_text_file(tmp_path / "saved.json", document)
    assert count_outlines(labelled, annotations=path) == [(5, 2), (5, 1)]


def test_parts_that_a_tool_stores_separately_are_one_object(labelled, tmp_path):
    document = read_json(resave_coco(labelled / "labels/coco.json", tmp_path / "saved.json", ENCODERS["skimage"]))
    entries = document["annotations"]
    document["annotations"] = [
        e | {"segmentation": [ring], "bbox": None} for e in entries for ring in e["segmentation"]
    ]
    assert len(document["annotations"]) == len(entries) + 4
    path = write_text_file(tmp_path / "saved.json", document)
    assert count_outlines(labelled, annotations=path) == [(5, 1), (5, 1)]


@pytest.mark.parametrize("name", ["coco-polygons.json", "cvat.xml", "label-studio.json", "labelme", "yolo"])
@pytest.mark.parametrize("key", ["annotations", "masks"])
def test_each_written_format_needs_no_cache(labelled, tmp_path, monkeypatch, name, key):
    monkeypatch.setenv("JBOXSEG_CACHE", str(tmp_path))
    assert count_outlines(labelled, **{key: labelled / "labels" / name}) == [(5, 1), (5, 1)]


def test_copy_of_the_yolo_directory_is_recognized_from_the_cache(labelled, tmp_path):
    shutil.copytree(labelled / "labels/yolo", tmp_path / "export")
    assert count_outlines(tmp_path) == [(5, 1), (5, 1)]


def test_class_mask_that_another_program_saved_is_a_coarse_label(labelled, tmp_path):
    for name in ("provenance_a.png", "sub/provenance_b.png"):
        values = np.array([0, 2, 1], np.uint8)[np.asarray(Image.open(labelled / "labels" / name))]
        values[0, 0] = name.startswith("sub")
        save_image(tmp_path / name, values)
    write_text_file(tmp_path / "classes.txt", "background\nbus\ncar")
    assert [record.mask is None for record in read_records(labelled / "export", masks=tmp_path)] == [True, False]
