"""`label --corrections`, with a stub labeller."""

import base64
import io
import shutil

import numpy as np
import pytest
from lxml import etree
from PIL import Image

from jboxseg.commands import label
from tests import corrections
from tests.corrections import (
    ENCODERS,
    SIZE,
    add_blob,
    decode_mask,
    encode_rle,
    read_json,
    read_objects,
    resave_coco,
    run_label,
)
from tests.datasets import load_test_dataset, read_records, save_image, write_noise_image, write_text_file

NEW_OBJECT = corrections.draw_object((20, 50, 34, 59))
OWN_IDS = {54, 64}


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("JBOXSEG_CACHE", str(tmp_path / "cache"))
    corrections.install_stub_labeller(monkeypatch)
    corrections.write_export(tmp_path / "export")
    assert run_label(tmp_path) == 0
    return tmp_path


def list_true_ids(directory, output="labels"):
    return {key for key, entry in read_objects(directory, output).items() if "score" not in entry}


def write_corrections(directory, encoder="rle"):
    """Edits the mask 50, deletes 51, makes 62 a car, and adds an object to the first image."""
    edits = {50: add_blob, 51: lambda mask: None}
    document = read_json(
        resave_coco(directory / "labels/coco.json", directory / "fixed.json", ENCODERS[encoder], edits)
    )
    document["annotations"][2]["category_id"] = 4
    document["annotations"].append({"image_id": 105, "category_id": 9, "segmentation": encode_rle(NEW_OBJECT)})
    return write_text_file(directory / "fixed.json", document)


@pytest.mark.parametrize("encoder", ["rle", "opencv"])
def test_changed_added_and_deleted_objects_are_kept_by_every_later_call(directory, encoder):
    before, path = read_objects(directory), write_corrections(directory, encoder)
    expected = decode_mask(read_json(path)["annotations"][-2])
    for arguments in (("--corrections", path), (), ("--corrections", path)):
        assert run_label(directory, *arguments) == 0
        after = read_objects(directory)
        assert set(after) == set(before) - {51} | {65}
        assert list_true_ids(directory) == OWN_IDS | {50, 65}
        np.testing.assert_array_equal(decode_mask(after[50]), expected)
        np.testing.assert_array_equal(decode_mask(after[65]), NEW_OBJECT)
        assert (after[50]["note"], after[50]["attributes"]) == ("kept", before[50]["attributes"])
        assert (after[62]["category_id"], after[65]["category_id"]) == (3, 8)
        assert (after[62]["bbox"], after[54]) == (before[62]["bbox"], before[54])
    assert len(read_json(directory / "labels/corrections.json")["revisions"]) == 2
    assert not np.asarray(Image.open(directory / "labels/a.png"))[decode_mask(before[51])].any()
    records = read_records(directory / "export", annotations=directory / "labels/coco.json")
    assert [sum(map(bool, record.objects.parts)) for record in records] == [3, 1]


def test_corrected_copy_of_an_older_output_reverts_nothing(directory):
    late = resave_coco(directory / "labels/coco.json", directory / "late.json", edits={63: add_blob})
    assert run_label(directory, "--corrections", write_corrections(directory)) == 0
    before = read_objects(directory)
    assert run_label(directory, "--corrections", late) == 0
    after = read_objects(directory)
    assert (set(after), list_true_ids(directory)) == (set(before), OWN_IDS | {50, 63, 65})
    assert (after[50], after[62]["category_id"]) == (before[50], 3)


def test_correction_can_be_corrected_and_deleted(directory):
    assert run_label(directory, "--corrections", write_corrections(directory)) == 0
    expected = add_blob(decode_mask(read_objects(directory)[50]))
    path = resave_coco(directory / "labels/coco.json", directory / "2.json", edits={50: add_blob, 65: lambda _: None})
    assert run_label(directory, "--corrections", path) == 0
    assert list_true_ids(directory) == OWN_IDS | {50}
    np.testing.assert_array_equal(decode_mask(read_objects(directory)[50]), expected)


def test_objects_that_the_export_has_gained_are_not_deleted(directory):
    path, document = write_corrections(directory), read_json(directory / "export/export.json")
    document["annotations"].insert(0, {"id": 7, "image_id": 5, "category_id": 3, "bbox": [50, 52, 9, 7]})
    write_text_file(directory / "export/export.json", document)
    assert run_label(directory, "--corrections", path) == 0
    assert set(read_objects(directory)) & {7, 50, 51} == {7, 50}


@pytest.mark.parametrize(
    "name", ["coco.json", "coco-polygons.json", "cvat.xml", "label-studio.json", "labelme", "yolo"]
)
def test_untouched_output_has_no_corrections(directory, name):
    source, copy = directory / "labels" / name, directory / "returned" / name
    copy.parent.mkdir()
    (shutil.copytree if source.is_dir() else shutil.copy)(source, copy)
    before = read_objects(directory)
    assert run_label(directory, "--corrections", copy) == 0
    assert read_objects(directory) == before
    assert not (directory / "labels/corrections.json").exists()


def test_edits_in_place_are_refused_and_then_merged_from_every_format(directory, capsys):
    labels, before = directory / "labels", read_objects(directory)
    tree = etree.parse(labels / "cvat.xml")
    tree.find("image/mask").set("left", "6")
    tree.write(labels / "cvat.xml")

    document = read_json(labels / "labelme/a.json")
    pixels, buffer = np.array(Image.open(io.BytesIO(base64.b64decode(document["shapes"][1]["mask"])))), io.BytesIO()
    pixels[:10] = 0
    Image.fromarray(pixels).save(buffer, "PNG")
    document["shapes"][1]["mask"] = base64.b64encode(buffer.getvalue()).decode()
    write_text_file(labels / "labelme/a.json", document)

    lines = (labels / "yolo/labels/train/a.txt").read_text().splitlines()
    write_text_file(labels / "yolo/labels/train/a.txt", "\n".join(lines[:3] + lines[4:]))
    tasks = read_json(labels / "label-studio.json")
    tasks[1]["annotations"][0]["result"][0]["value"]["brushlabels"] = ["van"]
    write_text_file(labels / "label-studio.json", tasks)
    class_mask = np.array(Image.open(labels / "sub/b.png"))
    class_mask[add_blob(decode_mask(before[62]))], class_mask[NEW_OBJECT], class_mask[decode_mask(before[63])] = 2, 1, 0
    save_image(labels / "sub/b.png", class_mask)

    assert run_label(directory) == 1
    assert f"add --corrections {labels}" in capsys.readouterr().err
    for arguments in (("--corrections", labels), ()):
        assert run_label(directory, *arguments) == 0
        after = read_objects(directory)
        assert set(after) == set(before) - {53, 63} | {65}
        assert list_true_ids(directory) == OWN_IDS | {50, 51, 62, 65}
        np.testing.assert_array_equal(decode_mask(after[62]), add_blob(decode_mask(before[62])))
        assert (labels / "classes.txt").read_text().split() == ["background", "car", "bus", "van"]
    assert read_json(next(labels.glob("corrections/*/labelme/a.json"))) == document


@pytest.mark.parametrize("name", ["cvat.xml", "label-studio.json", "labelme", "yolo"])
def test_corrections_are_written_into_a_source_of_each_format(directory, name):
    flag = f"--config.data.annotations={directory / 'labels' / name}"
    assert run_label(directory, flag, output="second") == 0
    first, second, *_ = read_objects(directory, "second")
    edits = {first: add_blob, second: lambda mask: None}
    path = resave_coco(directory / "second/coco.json", directory / "fixed.json", edits=edits)
    assert run_label(directory, flag, "--corrections", path, output="second") == 0
    tables = [r.objects for r in read_records(directory / "export", annotations=directory / "second" / name)]
    assert [(len(table.names), sum(map(bool, table.parts))) for table in tables] == [(4, 2), (5, 1)]


def test_image_with_a_mask_file_keeps_its_other_pixels(directory):
    class_mask = np.zeros(SIZE, np.uint8)
    class_mask[57:, 40:], class_mask[corrections.draw_object((4, 5, 30, 29), 2)] = 3, 1
    save_image(directory / "masks/a.png", class_mask)
    write_text_file(directory / "masks/classes.txt", "background\ncar\nbus\nroad")
    flag = f"--config.data.masks={directory / 'masks'}"
    assert run_label(directory, flag) == 0
    expected = add_blob(decode_mask(read_objects(directory)[51]))
    path = resave_coco(directory / "labels/coco.json", directory / "fixed.json", edits={51: add_blob})
    assert run_label(directory, flag, "--corrections", path) == 0
    assert list_true_ids(directory) >= {50, 51} and 52 not in list_true_ids(directory)
    actual = np.asarray(Image.open(directory / "labels/a.png"))
    assert (actual[expected] == 1).all() and (actual == class_mask)[class_mask > 0].all()
    dataset = load_test_dataset(
        directory / "export", annotations=directory / "labels/coco.json", masks=directory / "masks"
    )
    assert (dataset.classes.unboxed, dataset.train[0].boxes.has_mask.sum()) == (("road",), 3)
    actual = dataset.train[0].mask.load()
    assert (actual[expected] == 1).all() and (actual == class_mask)[class_mask > 0].all()


def test_images_of_one_name_in_two_splits_have_separate_histories(directory):
    shutil.rmtree(directory / "export")
    corrections.write_export(directory / "export", ("train/a.png", "val/a.png"))
    document = read_json(directory / "export/export.json")
    write_text_file(directory / "export/export.json", document | {"annotations": document["annotations"][:6]})
    assert run_label(directory) == 0
    path = resave_coco(directory / "labels/coco.json", directory / "fixed.json", edits={52: lambda mask: None})
    assert run_label(directory, "--corrections", path) == 0
    assert set(read_objects(directory)) == {50, 51, 53, 54, 60}


def test_image_without_labels_can_be_annotated(directory):
    write_noise_image(directory / "export/new.png", SIZE)
    shapes = [{"label": "car", "shape_type": "rectangle", "points": [[5, 5], [20, 20]]}]
    path = write_text_file(directory / "new.json", {"imagePath": "new.png", "shapes": shapes})
    assert run_label(directory, "--corrections", path) == 0
    assert [read_objects(directory)[65][key] for key in ("bbox", "score")] == [[5, 5, 15, 15], 0.75]


def test_invalid_corrections_change_nothing(directory, capsys):
    before, document = read_objects(directory), read_json(write_corrections(directory))
    document["categories"][1]["name"] = "Car"
    assert run_label(directory, "--corrections", write_text_file(directory / "fixed.json", document)) == 1
    assert "'Car' is 'car'" in capsys.readouterr().err
    assert run_label(directory, "--corrections", write_text_file(directory / "task.zip", "PK")) == 1
    assert "unpack it" in capsys.readouterr().err
    shutil.rmtree(directory / "cache")
    assert run_label(directory, "--corrections", directory / "fixed.json", output="other") == 1
    assert "Set --output to the directory of those labels" in capsys.readouterr().err
    assert run_label(directory) == 0
    assert read_objects(directory) == before


def test_export_of_a_part_deletes_no_other_objects(directory, capsys):
    corrections.write_export(directory / "export", [f"{name}.png" for name in "abcd"])
    assert run_label(directory) == 0
    before = read_objects(directory)
    document = read_json(resave_coco(directory / "labels/coco.json", directory / "fixed.json", edits={50: add_blob}))
    entries = document["annotations"]
    one_image = write_text_file(directory / "fixed.json", document | {"annotations": entries[-5:]})
    assert run_label(directory, "--corrections", one_image) == 0
    assert set(read_objects(directory)) == set(before) and 50 in list_true_ids(directory)
    single_objects = write_text_file(directory / "fixed.json", document | {"annotations": entries[::5]})
    assert run_label(directory, "--corrections", single_objects) == 1
    assert "would delete 16 of the 20 objects" in capsys.readouterr().err


def test_labeller_is_fitted_to_corrections_of_any_split(directory, monkeypatch):
    corrections.write_export(directory / "export", ("train/c.png", "val/d.png", "val/e.png"))
    for name in ("a.png", "sub/b.png"):
        (directory / "export" / name).unlink()
    assert run_label(directory) == 0
    path = resave_coco(directory / "labels/coco.json", directory / "fixed.json", edits={50: add_blob, 61: add_blob})
    mask_counts = {}

    def record_candidates(candidates, *_):
        mask_counts.update({example.name: example.boxes.has_mask.sum() for example in candidates})
        raise KeyboardInterrupt

    monkeypatch.undo()
    monkeypatch.setattr(label, "train_labeller", record_candidates)
    assert run_label(directory, "--corrections", path) == 130
    assert mask_counts == {"c": 2, "d": 2}
