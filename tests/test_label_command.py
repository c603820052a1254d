"""`label` and the first stage of `train`, with SAM 2.1's published weights and a short adaptation."""

import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

import jboxseg
from jboxseg.labeller import files
from jboxseg.training import checkpoints
from tests.tiny import LABELLER_OVERRIDES, run_cli


def make_flags(root, **changes):
    # After so few steps, the automatic weight would discard the adapted weights that the tests compare.
    values = LABELLER_OVERRIDES | {"data.root": root, "data.num_masks": 4, "labeller.whole_image_weight": 0.5}
    values |= {name.replace("__", "."): value for name, value in changes.items()}
    return [f"--config.{name}={value}" for name, value in values.items()]


def read_results(directory):
    return json.loads((directory / "results.json").read_text())


@pytest.fixture(scope="module")
def labels(scene_directory, small_context, tmp_path_factory):
    output = tmp_path_factory.mktemp("labels")
    assert run_cli("label", *make_flags(scene_directory), "--output", output) == 0
    return output


def test_every_box_gets_a_mask_and_user_masks_are_unchanged(labels, scene_directory):
    document = COCO(labels / "coco.json")
    assert len(document.imgs) == 15
    assert len({item["image_id"] for item in document.anns.values() if "score" in item}) == 8
    assert all(item["area"] > 0 and 0 <= item.get("score", 1) <= 1 for item in document.anns.values())
    agreements = [
        np.mean(np.asarray(Image.open(labels / path.name)) == np.asarray(Image.open(path)))
        for path in (scene_directory / "masks").rglob("*.png")
    ]
    assert agreements.count(1) >= 7
    assert np.mean(agreements) > 0.95
    assert read_results(labels)["object_iou"] == files.read_metadata(labels / "labeller").object_iou > 0.5
    assert "lowest score" in (labels / "review.html").read_text()
    assert not checkpoints.list_steps(labels / "labeller/checkpoints")


def test_stored_labeller_gives_the_same_masks_from_python_and_scores_a_split(labels, scene_directory, tmp_path):
    flags = f"--config.data.root={scene_directory}", "--workdir", labels / "labeller", "--split", "val"
    assert run_cli("label", *flags, "--output", tmp_path) == 0
    assert not (tmp_path / "labeller").exists()
    document = COCO(tmp_path / "coco.json")
    assert read_results(tmp_path)["objects"] == len(document.anns)
    assert read_results(tmp_path)["object_iou"] > 0.6
    image_id, image = next(iter(document.imgs.items()))
    annotations = document.imgToAnns[image_id]
    boxes = [(x, y, x + width, y + height) for x, y, width, height in (item["bbox"] for item in annotations)]
    masks, scores = jboxseg.load_labeller(labels).predict_masks(scene_directory / image["file_name"], boxes)
    np.testing.assert_array_equal(masks, [document.annToMask(item) for item in annotations])
    np.testing.assert_allclose(scores, [item["score"] for item in annotations], atol=1e-3)


def test_images_that_the_labeller_was_adapted_to_are_not_scored(labels, scene_directory, tmp_path):
    flags = f"--config.data.root={scene_directory}", "--workdir", labels, "--split", "train"
    assert run_cli("label", *flags, "--output", tmp_path) == 0
    assert read_results(tmp_path)["objects"] == sum(
        "score" in item for item in COCO(labels / "coco.json").anns.values()
    )


def test_interrupted_adaptation_resumes_and_ends_identical(labels, scene_directory, tmp_path, monkeypatch, capsys):
    save_checkpoint = checkpoints.save_checkpoint

    def save_and_interrupt(*arguments):
        save_checkpoint(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "save_checkpoint", save_and_interrupt)
        assert run_cli("label", *make_flags(scene_directory), "--output", tmp_path) == 130
    assert run_cli("label", *make_flags(scene_directory), "--output", tmp_path) == 0
    assert "Resuming from step" in capsys.readouterr().err
    for name in ("labeller/labeller.safetensors", "labeller/labeller.json", "coco.json"):
        assert (tmp_path / name).read_bytes() == (labels / name).read_bytes()


def test_second_call_reuses_the_labeller_and_refuses_to_replace_a_correction(labels, scene_directory, tmp_path, capsys):
    shutil.copytree(labels, tmp_path / "copy")
    assert run_cli("label", *make_flags(scene_directory), "--output", tmp_path / "copy") == 0
    assert "Adapting" not in capsys.readouterr().err
    Image.new("L", (56, 40)).save(tmp_path / "copy/scene_0000.png")
    assert run_cli("label", *make_flags(scene_directory), "--output", tmp_path / "copy") == 1
    assert "scene_0000.png" in capsys.readouterr().err
    assert not np.asarray(Image.open(tmp_path / "copy/scene_0000.png")).any()


def test_without_masks_small_objects_in_a_large_image_are_labelled_from_source_pixels(tmp_path, monkeypatch):
    monkeypatch.setattr("jboxseg.labeller.crops.CONTEXT_SIDE", 1024)
    y, x = np.ogrid[:2500, :3000]
    ring = np.abs(np.hypot(y - 1999.5, x - 2899.5) - 10) <= 2
    (tmp_path / "export").mkdir()
    Image.fromarray(np.where(ring, 220, 40).astype(np.uint8)).save(tmp_path / "export/a.png", compress_level=1)
    document = {
        "images": [{"id": 1, "file_name": "a.png", "width": 3000, "height": 2500}],
        "categories": [{"id": 1, "name": "ring"}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [2888, 1988, 24, 24]}],
    }
    (tmp_path / "export/coco.json").write_text(json.dumps(document))
    assert run_cli("label", f"--config.data.root={tmp_path / 'export'}", "--output", tmp_path / "labels") == 0
    mask = np.asarray(Image.open(tmp_path / "labels/a.png")) > 0
    assert (mask & ring).sum() / ring.sum() > 0.9
    assert mask.sum() < 0.85 * 24 * 24
    window = np.s_[1928:2072, 2828:2972]
    small_image = np.asarray(Image.open(tmp_path / "export/a.png").convert("RGB"))[window]
    (expected,), _ = jboxseg.load_labeller().predict_masks(small_image, [(60, 60, 84, 84)])
    np.testing.assert_array_equal(mask[window], expected)
    assert files.read_metadata(tmp_path / "labels/labeller").whole_image_weight == 1


def test_published_weights_on_crops_label_without_masks(scene_directory, tmp_path):
    flags = make_flags(scene_directory, data__num_masks=0, labeller__whole_image_weight=0)
    assert run_cli("label", *flags, "--split", "val", "--output", tmp_path) == 0
    assert read_results(tmp_path)["object_iou"] > 0.6
    assert "as published, on crops" in files.describe_labeller(files.read_metadata(tmp_path / "labeller"))
    with (tmp_path / "labeller/labeller.safetensors").open("r+b") as weights:
        weights.seek(-4, os.SEEK_END)
        weights.write(b"1234")
    with pytest.raises(jboxseg.errors.UserError, match="checksum"):
        jboxseg.load_labeller(tmp_path)


def test_missing_weights_give_a_message_with_the_config_key(scene_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert run_cli("label", *make_flags(scene_directory), "--output", tmp_path / "labels") == 1
    assert "set labeller.weights to the file's path" in capsys.readouterr().err


def test_labeller_with_an_unknown_key_is_refused(labels, tmp_path):
    metadata = json.loads((labels / "labeller/labeller.json").read_text())
    (tmp_path / "labeller.json").write_text(json.dumps(metadata | {"crop_size": 64}))
    with pytest.raises(jboxseg.errors.UserError, match="crop_size"):
        jboxseg.load_labeller(tmp_path)
