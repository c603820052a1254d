import csv
import json
import shutil
import subprocess
import sys

import chex
import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

import jboxseg
from benchmarks import write_formats
from jboxseg import config
from jboxseg.errors import UserError
from jboxseg.reports import tables
from tests.datasets import load_test_dataset, save_image, write_coco_export, write_noise_image, write_text_file
from tests.tiny import make_config_flags, make_tiny_config, read_weights, run_cli


def read_json(path):
    return json.loads(path.read_text())


def test_help_imports_no_heavy_library():
    code = "import sys, jboxseg.main as m; m._build_parser(); assert not {'jax', 'numpy'} & set(sys.modules)"
    code += "; assert 'ml_collections' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", config.list_presets())
def test_presets_are_valid_and_survive_json(name):
    frozen = config.freeze_config(config.load(name))
    assert config.freeze_config(json.loads(json.dumps(config.flatten_config(frozen)))) == frozen


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config.data.root=/no/such"], "data.root: there is no file or directory /no/such"),
        (["--config.data.classes=stars"], "Unknown class 'stars'. Did you mean 'star'?"),
        (["--config.train.step=5"], "Did you mean 'train.steps'?"),
        (["--config.train.steps=many"], "train.steps must be a whole number"),
        (["--config.data.crop", "128"], "such as 128x256"),
        (["--config.model.name=erfnet", "--config.data.crop=30x30"], "multiples of 8"),
        (["--config.model.name=unet"], "Choose from: dinov2, erfnet"),
        (["--config.model.weights=lost.safetensors"], "model.weights is lost.safetensors, but this model.name"),
        (["--config.data.num_masks=99"], "only 12 training images have masks"),
        (["--config.data.num_masks=0", "--config.method.name=masks_only"], "needs masks"),
        (["--config.method.name=regression_uncertainty"], "segments one class"),
        (["--config=stret"], "Did you mean 'street'?"),
    ],
)
def test_an_invalid_argument_gives_one_error_message(scene_directory, tmp_path, capsys, arguments, message):
    assert run_cli(*make_config_flags(scene_directory), *arguments, "--workdir", tmp_path) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_eval_of_a_run_equals_eval_of_its_predictions(run, scene_directory, tmp_path):
    assert run_cli("eval", "--workdir", run, "--output", tmp_path / "run.json") == 0
    assert (
        run_cli("predict", "--workdir", run, "--input", scene_directory / "images", "--output", tmp_path / "out") == 0
    )
    assert (
        run_cli(
            "eval",
            *make_config_flags(scene_directory),
            "--predictions",
            tmp_path / "out",
            "--output",
            tmp_path / "directory.json",
        )
        == 0
    )
    for key in ("miou", "iou", "boundary_f", "box_spill"):
        assert (
            read_json(tmp_path / "run.json")[key]
            == read_json(tmp_path / "directory.json")[key]
            == read_json(run / "results.json")[key]
        )
    assert Image.open(tmp_path / "out/val/scene_0012.png").mode == "P"
    assert (tmp_path / "out/overlays/val/scene_0012.jpg").is_file()


def test_scoring_cityscapes_test_split_is_refused(tmp_path, capsys):
    write_noise_image(tmp_path / "leftImg8bit/test/c/a_leftImg8bit.png")
    (tmp_path / "gtFine").mkdir()
    assert run_cli("eval", f"--config.data.root={tmp_path}", "--predictions", tmp_path) == 1
    assert "test split has no labels" in capsys.readouterr().err


def assert_exports_read_back(output, root, names):
    """pycocotools decodes `coco.json` to the PNG masks, and jboxseg reads their objects as boxes."""
    coco = COCO(output / "coco.json")
    for file in ("coco.json", "cvat.xml"):
        data = load_test_dataset(root, annotations=output / file, classes=names)
        examples = data.train + data.val + data.excluded
        assert sum(len(example.boxes.labels) for example in examples) == len(coco.anns) > 0
        assert not any(example.boxes.has_mask.any() for example in examples)
    for image_id, image in coco.imgs.items():
        (mask_path,) = output.rglob(image["file_name"].rpartition("/")[2])
        union = np.zeros((image["height"], image["width"]), np.uint8)
        for annotation in coco.imgToAnns[image_id]:
            union[coco.annToMask(annotation) > 0] = annotation["category_id"]
            assert coco.annToMask(annotation).sum() == annotation["area"]
        np.testing.assert_array_equal(union, Image.open(mask_path))
    return coco


def test_the_annotations_of_predict_equal_its_masks(run, scene_directory, tmp_path):
    assert run_cli("predict", "--workdir", run, "--input", scene_directory / "images", "--output", tmp_path) == 0
    assert len(assert_exports_read_back(tmp_path, scene_directory / "images", "star,ring").imgs) == 15


def test_from_an_export_to_labels(scene_directory, small_context, tmp_path):
    annotated_images, names = write_formats.collect_annotations(config.Data(str(scene_directory)), outlines=False)
    write_formats.write_yolo(tmp_path / "export", annotated_images, names)
    write_formats.write_masks(tmp_path / "masks", annotated_images[:5], names)
    flags = make_config_flags(
        tmp_path / "export", data__masks=tmp_path / "masks", data__num_masks=-1, method__name="close_up"
    )

    assert run_cli("check", *flags, "--output", tmp_path / "check") == 0
    summary = read_json(tmp_path / "check/check.json")
    counts = {
        name: sum(instance.name == name for image in annotated_images for instance in image.instances) for name in names
    }
    assert [summary[key] for key in ("images", "images_with_masks", "boxes", "problems")] == [15, 5, counts, []]

    assert run_cli("train", *flags, "--workdir", tmp_path / "run") == 0
    assert read_json(tmp_path / "run/results.json")["protocol"]["split"] == "held out of train"
    expected_weights = read_weights(tmp_path / "run")
    shutil.rmtree(tmp_path / "run/checkpoints/60")
    (tmp_path / "run/results.json").unlink()
    assert run_cli("train", *flags, "--workdir", tmp_path / "run") == 0
    chex.assert_trees_all_equal(read_weights(tmp_path / "run"), expected_weights)
    assert run_cli("label", "--workdir", tmp_path / "run", "--output", tmp_path / "masks") == 1
    assert run_cli("label", "--workdir", tmp_path / "run", "--output", tmp_path / "labels") == 0
    assert (tmp_path / "run/labeller/labeller.json").is_file()
    assert {path.stem for path in (tmp_path / "labels").glob("*.png")} == {
        image.path.stem for image in annotated_images
    }
    coco = COCO(tmp_path / "labels/coco.json")
    assert (len(coco.imgs), len(coco.anns)) == (15, sum(counts.values()))
    assert sum("score" in item for item in coco.anns.values()) == sum(
        len(image.instances) for image in annotated_images[5:]
    )
    agreement = np.mean(
        [np.asarray(Image.open(tmp_path / "labels" / image.path.name)) == image.mask for image in annotated_images[5:]]
    )
    assert agreement > 0.9
    assert "lowest score" in (tmp_path / "labels/review.html").read_text()


def test_without_masks_training_works_and_warns_that_nothing_was_scored(tmp_path):
    write_coco_export(tmp_path / "export", {"bbox": [4, 2, 6, 5]})
    results = jboxseg.train(make_tiny_config(tmp_path / "export", data__num_masks=-1, train__steps=2), tmp_path / "run")
    assert results["miou"] is None
    assert "Nothing was scored" in results["warnings"][-1]


def test_check_lists_every_problem_and_keeps_names_as_text(tmp_path, capsys):
    write_coco_export(tmp_path / "export", {"bbox": [4, 2, 6, 5]}, categories=[{"id": 1, "name": "<b>$\\x$</b>"}])
    write_noise_image(tmp_path / "export/<i>.png")
    save_image(tmp_path / "masks/<i>.png", np.zeros((3, 3), np.uint8))
    flags = make_config_flags(tmp_path / "export", data__masks=tmp_path / "masks")
    assert run_cli("check", *flags, "--output", tmp_path / "check") == 1
    assert "the labels are for 3x3" in read_json(tmp_path / "check/check.json")["problems"][0]["message"]
    page = (tmp_path / "check/report.html").read_text()
    assert "&lt;b&gt;" in page
    assert "<b>" not in page
    assert "<i>" not in page


def test_names_stay_text_in_tables():
    rows = [["name", "x"], ["=1+1", "<b>|\x1b"]]
    assert list(csv.reader(tables.format_csv(rows).splitlines()))[1][0] == "'=1+1"
    assert r"\<b\>\|" in tables.format_markdown(rows)
    assert "\x1b" not in tables.format_plain_text(rows)


def test_files_of_a_later_format_are_refused(run, tmp_path, capsys):
    shutil.copytree(run / "model", tmp_path / "model")
    write_text_file(tmp_path / "model/model.json", read_json(run / "model/model.json") | {"format": 99})
    assert run_cli("export", "--workdir", tmp_path / "model", "--output", tmp_path / "a.onnx") == 1
    assert "Upgrade jboxseg" in capsys.readouterr().err


def test_public_modules_are_imported_on_first_use():
    code = "import sys, jboxseg; assert 'jax' not in sys.modules; jboxseg.losses.dice_loss; jboxseg.models"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "name", ["model/model.safetensors", "report.html", "metrics.jsonl", "results.json", "config.json"]
)
def test_train_refuses_a_foreign_file_before_it_reads_data(tmp_path, name):
    write_text_file(tmp_path / "run" / name, {"step": 5})
    with pytest.raises(UserError, match=rf"(?s){name} \(not written by jboxseg train.*--overwrite"):
        jboxseg.train(make_tiny_config(tmp_path / "no data"), tmp_path / "run")
    assert [read_json(path) for path in tmp_path.rglob("*") if path.is_file()] == [{"step": 5}]


def test_train_replaces_an_edited_file_only_with_overwrite(run, scene_directory, tmp_path):
    workdir = shutil.copytree(run, tmp_path / "run")
    write_text_file(workdir / "results.json", {"accuracy": 0.9})
    with pytest.raises(UserError, match=r"results\.json \(changed"):
        jboxseg.train(make_tiny_config(scene_directory), workdir)
    results = jboxseg.train(make_tiny_config(scene_directory), workdir, overwrite=True)
    assert results["miou"] == read_json(workdir / "results.json")["miou"] == read_json(run / "results.json")["miou"]


def test_train_keeps_the_model_of_another_experiment_without_checkpoints(run, scene_directory, tmp_path):
    workdir = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    with pytest.raises(UserError, match="seed: 0 -> 1"):
        jboxseg.train(make_tiny_config(scene_directory, seed=1), workdir)


@pytest.mark.parametrize(
    ("command", "output_name", "file_name"),
    [
        ("check", "", "check.json"),
        ("eval", "scores.json", "scores.json"),
        ("export", "model.stablehlo", "model.stablehlo"),
        ("roughen", "", "classes.txt"),
    ],
)
def test_a_foreign_file_is_replaced_only_with_overwrite(
    run, scene_directory, tmp_path, capsys, command, output_name, file_name
):
    flags = ["--workdir", run] if output_name else make_config_flags(scene_directory)
    arguments = [command, *flags, *["--erode=0.3"] * (command == "roughen"), "--output", tmp_path / output_name]
    write_text_file(tmp_path / file_name, "foreign")
    assert run_cli(*arguments) == 1
    assert f"{file_name} (not written by jboxseg {command})" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["foreign"]
    assert run_cli(*arguments, "--overwrite") == 0
    assert (tmp_path / file_name).read_bytes() != b"foreign"
