"""A model with trained box outputs: its objects in Python, in `predict`, and through the documented snippets."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import jboxseg
from jboxseg.commands.export import export_model
from jboxseg.data import scenes
from jboxseg.inference import tiling
from tests.test_export import find_snippet
from tests.test_inference import generate_image
from tests.tiny import make_tiny_config, run_cli

BOX_OVERRIDES = {"method__name": "masks_only", "method__box_weight": 0.5, "data__num_masks": -1, "data__max_side": 56}


@pytest.fixture(scope="module")
def box_model_directory(scene_directory, tmp_path_factory):
    """Holds the files that the documentation names."""
    directory = tmp_path_factory.mktemp("box_model")
    schedule = {"train__steps": 150, "train__checkpoint_every": 0}
    jboxseg.train(make_tiny_config(scene_directory, **BOX_OVERRIDES, **schedule), directory / "runs/default")
    export_model(directory / "runs/default", directory / "model.onnx")
    Image.fromarray(generate_image(40, 56)).resize((150, 107)).save(directory / "photo.jpg")
    return directory


def test_the_model_finds_objects(tmp_path):
    root, workdir = scenes.write_scenes(tmp_path / "scenes", train=60, val=12, size=(40, 56)), tmp_path / "run"
    changes = {"data__classes": "star", "train__steps": 400, "train__checkpoint_every": 0}
    assert jboxseg.train(make_tiny_config(root, **BOX_OVERRIDES, **changes), workdir)["mask_ap50"] > 0.4


def test_empty_images_give_no_objects(tmp_path):
    """`star_model` is the previous test's model, stored because training differs between processors.

    It sees 17 pixels, and so mostly colour. No pixel of the empty images is as red as a star.
    """
    workdir = Path(__file__).parent / "star_model"
    assert len(jboxseg.load(workdir).predict_objects(scenes.generate_scene(np.random.default_rng(0), (40, 56))[0])) > 0
    (tmp_path / "images").mkdir()
    backgrounds = (scenes.generate_scene(np.random.default_rng(seed), (40, 56), False)[0] for seed in range(1000, 2000))
    for index, image in enumerate(itertools.islice((x for x in backgrounds if x[..., 0].max() < 140), 20)):
        Image.fromarray(image).save(tmp_path / f"images/{index:02}.png")
    assert run_cli("predict", "--workdir", workdir, "--input", tmp_path / "images", "--output", tmp_path / "out") == 0
    assert (tmp_path / "out/counts.csv").read_text().split()[1:] == [f"{index:02}.png,0" for index in range(20)]
    assert json.loads((tmp_path / "out/coco.json").read_text())["annotations"] == []


def test_min_score_drops_objects(box_model_directory, monkeypatch, tmp_path):
    monkeypatch.chdir(box_model_directory)
    scores = jboxseg.load("runs/default").predict_objects("photo.jpg").scores
    flags = "--input", "photo.jpg", "--output", tmp_path, "--min-score", f"{scores[:2].mean():.6f}"
    assert run_cli("predict", "--workdir", "runs/default", *flags) == 0
    assert len(json.loads((tmp_path / "coco.json").read_text())["annotations"]) == 1


def test_tiles_give_the_objects_of_one_pass(box_model_directory, monkeypatch):
    model = jboxseg.load(box_model_directory / "runs/default")
    image = np.hstack([scenes.generate_scene(np.random.default_rng(seed), (40, 56))[0] for seed in range(2)])
    expected = model.find_objects(image, (40, 112))
    monkeypatch.setattr(tiling, "PADDED_SIDES", (64,))
    monkeypatch.setattr(tiling, "HALO", 20)
    actual = model.find_objects(image, (40, 112))
    assert any(x0 < seam < x1 for x0, _, x1, _ in expected.boxes for seam in tiling.list_seams(112))
    np.testing.assert_array_equal(actual.boxes, expected.boxes)


@pytest.mark.parametrize("runtime", ["onnxruntime", "cv2"])
def test_documented_onnx_snippets_give_the_objects_of_predict(box_model_directory, monkeypatch, runtime):
    monkeypatch.chdir(box_model_directory)
    namespace, expected = {}, jboxseg.load("runs/default").predict_objects("photo.jpg")
    exec(find_snippet(f"{runtime}.") + find_snippet("def find_objects"), namespace)
    actual = sorted(namespace["objects"], key=lambda item: -item[1])
    assert len(actual) == len(expected) > 2
    assert [item[0] for item in actual] == expected.labels.tolist()
    np.testing.assert_allclose([item[1] for item in actual], expected.scores, atol=0.005)
    for (*_, window, mask), expected_mask in zip(actual, expected.decode_masks(), strict=True):
        intersection = (expected_mask[window] & mask).sum()
        assert intersection / (mask.sum() + expected_mask.sum() - intersection) > 0.97


def test_documented_conversion_to_supervision(box_model_directory, monkeypatch):
    monkeypatch.chdir(box_model_directory)
    namespace = {}
    exec(find_snippet("sv.Detections"), namespace)
    detections, objects = namespace["detections"], namespace["objects"]
    np.testing.assert_array_equal(namespace["sv"].mask_to_xyxy(detections.mask) + np.array([0, 0, 1, 1]), objects.boxes)
    assert detections["class_name"].tolist() == [namespace["model"].classes[label] for label in detections.class_id]
