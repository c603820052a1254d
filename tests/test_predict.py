"""The files that `predict` writes, and those that it must not replace."""

import csv
import dataclasses
import io
import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import jboxseg
from jboxseg.errors import UserError
from tests.datasets import write_noise_image, write_text_file
from tests.tiny import run_cli


@pytest.fixture
def predict(run):
    return lambda source, output, *flags: run_cli(
        "predict", "--workdir", run, "--input", source, "--output", output, *flags
    )


def copy_scene(scene_directory, index, path):
    path.parent.mkdir(exist_ok=True)
    return shutil.copyfile(scene_directory / f"images/train/scene_{index:04}.png", path)


def list_file_names(output_directory):
    return [image["file_name"] for image in json.loads((output_directory / "coco.json").read_text())["images"]]


def test_each_score_is_the_mean_class_probability_of_its_region(predict, run, scene_directory, tmp_path):
    image_path = copy_scene(scene_directory, 0, tmp_path / "images/a.png")
    assert predict(image_path, tmp_path / "output") == 0
    pixels, coco = np.asarray(Image.open(image_path)), COCO(tmp_path / "output/coco.json")
    confidence = jboxseg.load(run).predict_maps(pixels).regions.max(0)
    assert coco.anns
    for annotation in coco.anns.values():
        assert annotation["score"] == pytest.approx(confidence[coco.annToMask(annotation) > 0].mean(), abs=1e-3)
    COCOeval(coco, coco, "segm").evaluate()


def test_an_unreadable_file_is_skipped_and_an_input_is_never_replaced(predict, scene_directory, tmp_path, capsys):
    original = write_noise_image(tmp_path / "in/b.png", (1, 1)).read_bytes()
    write_text_file(tmp_path / "in/a.jpg", "not an image")
    assert predict(tmp_path / "in", tmp_path / "out") == 1
    assert "a.jpg: cannot be read" in capsys.readouterr().err
    assert Image.open(tmp_path / "out/b.png").size == (1, 1)
    for source in ("in", "in/b.png"):
        assert predict(tmp_path / source, tmp_path / "in", "--overwrite") == 1
    assert (tmp_path / "in/b.png").read_bytes() == original
    assert predict(tmp_path / "in/b.png", scene_directory / "masks") == 1


@pytest.mark.parametrize("second_name", ["a.png", "b.png"])
def test_a_second_batch_does_not_replace_the_first(predict, scene_directory, tmp_path, capsys, second_name):
    copy_scene(scene_directory, 0, tmp_path / "first/a.png")
    copy_scene(scene_directory, 1, tmp_path / "second" / second_name)
    assert predict(tmp_path / "first", tmp_path / "output") == 0
    expected = {path: path.read_bytes() for path in tmp_path.glob("output/*.*")}
    assert predict(tmp_path / "second", tmp_path / "output") == 1
    assert "--overwrite" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.glob("output/*.*")} == expected
    for flags in (["--overwrite"], []):
        assert predict(tmp_path / "second", tmp_path / "output", *flags) == 0
    assert list_file_names(tmp_path / "output") == [second_name]


def test_a_rerun_takes_added_images_of_any_name_but_not_its_own_output(predict, scene_directory, tmp_path):
    stem = os.fsdecode(b"caf\xe9")
    for index, name in enumerate(("a.png", f"{stem}.png")):
        copy_scene(scene_directory, index, tmp_path / name)
        assert predict(tmp_path, tmp_path / "output") == 0
    assert list_file_names(tmp_path / "output") == ["a.png", f"{stem}.png"]
    assert all((tmp_path / "output" / name).is_file() for name in (f"{stem}.png", f"overlays/{stem}.jpg", "cvat.xml"))


def test_objects_csv_lists_the_annotations_of_coco_json(predict, scene_directory, tmp_path):
    assert predict(scene_directory / "images/val", tmp_path) == 0
    coco, rows = COCO(tmp_path / "coco.json"), list(csv.DictReader(io.StringIO((tmp_path / "objects.csv").read_text())))
    assert rows
    assert [(row["image"], row["class"], float(row["score"]), int(row["area"])) for row in rows] == [
        (coco.imgs[item["image_id"]]["file_name"], coco.cats[item["category_id"]]["name"], item["score"], item["area"])
        for item in coco.anns.values()
    ]


def test_uncertainty_has_the_learned_variance_and_flips_only_above_the_threshold(
    predict, run, scene_directory, tmp_path
):
    image_path, model = scene_directory / "images/train/scene_0000.png", jboxseg.load(run)
    assert predict(image_path, tmp_path, "--uncertainty") == 0
    stored = np.load(tmp_path / "uncertainty/scene_0000.npz")
    raw_variance = model.predict_outputs(np.asarray(Image.open(image_path)))[..., 3:6].transpose(2, 0, 1)
    np.testing.assert_allclose(stored["variance"], np.logaddexp(0, raw_variance), atol=1e-5)
    assert stored["source"] == "annotated"
    assert stored["box_labels"][np.asarray(Image.open(scene_directory / "masks/train/scene_0000.png")) > 0].all()
    assert [path.name for path in sorted(tmp_path.glob("uncertainty/*.png"))] == [
        f"scene_0000.class_00{label}.png" for label in (1, 2)
    ]

    threshold = float(np.median(stored["variance"].max(0)))
    model.method_config = dataclasses.replace(model.method_config, threshold=threshold, margin=-1.0)
    maps = model.predict_uncertainty(image_path, [[0, 0, 30, 40]], 2)
    is_flipped = (maps.variance.max(0) > threshold) & (np.arange(56) < 30)
    expected = np.where(is_flipped, model.predict(np.asarray(Image.open(image_path))), 2 * (np.arange(56) < 30))
    np.testing.assert_array_equal(maps.flipped_labels, expected)
    assert maps.flipped.any((1, 2)).tolist() == [False, False, True]
    with pytest.raises(UserError, match="from 1 to 2"):
        model.predict_uncertainty(image_path, [[0, 0, 30, 40]], 3)
