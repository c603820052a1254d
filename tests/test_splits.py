"""Splits are stable, held-out images and their copies never train, and `eval` scores only unseen images."""

import os
import shutil

import numpy as np
import pytest
from PIL import Image, ImageEnhance

import jboxseg
from jboxseg import config
from jboxseg.commands import evaluate
from jboxseg.data import dataset, duplicates, held_out, splits
from jboxseg.data.stored_split import LEGACY_SPLIT, read_split, write_split
from jboxseg.errors import UserError
from tests.projects import draw_mask, generate_image, load_project, save_image, write_project
from tests.tiny import make_tiny_config

OBJECTS = [(1, (4, 4, 30, 30)), (2, (50, 10, 80, 40))]


def list_names(examples):
    return sorted(example.name for example in examples)


def write_masked_project(root, mask_count, image_count=24):
    return write_project(root, [OBJECTS] * image_count, dict.fromkeys(range(mask_count), draw_mask(OBJECTS)))


def add_masks(root, indices):
    for index in indices:
        save_image(root / f"masks/{index:03}.png", draw_mask(OBJECTS))


def write_images(root, pixels_by_name):
    for name, pixels in pixels_by_name.items():
        save_image(root / "images" / name, np.array(pixels), quality=60)
        save_image((root / "masks" / name).with_suffix(".png"), np.eye(*np.shape(pixels)[:2], dtype=np.uint8))
    return {"root": str(root)}


def test_adding_masks_moves_no_training_image_to_validation(tmp_path):
    data = load_project(write_masked_project(tmp_path, 40, 40))
    examples = sorted(data.train + data.val, key=lambda example: example.name)
    assert not splits.split_examples(examples[:3], "given", None).val
    trained = set()
    for count in range(4, 41):
        result = splits.split_examples(examples[:count], "given", None)
        assert 1 <= len(result.val) <= count // 2
        assert trained.isdisjoint(list_names(result.val))
        trained |= set(list_names(result.train))


def test_the_only_mask_of_a_class_trains(tmp_path):
    keywords = write_masked_project(tmp_path, 8)
    name = load_project(keywords).val[0].name
    (tmp_path / "masks/classes.txt").write_text("background\napple\nplum\nsky")
    save_image(tmp_path / f"masks/{name}.png", np.pad(draw_mask(OBJECTS)[2:], ((2, 0), (0, 0)), constant_values=3))
    data = load_project(keywords)
    assert name in list_names(data.train)
    assert data.scored_examples


def test_copies_of_held_out_images_leave_training_and_similar_images_stay(tmp_path):
    pixels = generate_image(0, (128, 192))
    original, with_defect = Image.fromarray(pixels), pixels.copy()
    with_defect[60:66, 90:96] = 255
    copies = {
        "exact.png": pixels,
        "compressed.jpg": pixels,
        "half.png": original.reduce(2),
        "stretched.jpg": original.resize((160, 160), Image.Resampling.NEAREST),
        "flipped.jpg": pixels[:, ::-1],
        "turned.png": np.rot90(pixels),
        "darker.jpg": ImageEnhance.Brightness(original).enhance(0.75),
        "grey.png": original.convert("L"),
        "a_png.rf.0123abcd.jpg": original.rotate(20).crop((9, 9, 150, 100)),
        "of_test.jpg": generate_image(1),
    }
    distinct = {"a.png": generate_image(2), "defect.png": with_defect, "shifted.png": np.roll(pixels, 6, 1)}
    pixels_by_name = {f"train/{name}": value for name, value in (copies | distinct).items()}
    data = load_project(write_images(tmp_path, pixels_by_name | {"val/a.png": pixels, "test/b.png": generate_image(1)}))
    assert {example.record.image.name for example in data.train} == distinct.keys()
    assert len(data.excluded) == sum("is a copy of" in problem.message for problem in data.problems) == len(copies)


def test_frames_of_a_fixed_camera_need_a_linear_number_of_comparisons(tmp_path, monkeypatch):
    pixels_by_name, comparisons, is_copy = {}, [], duplicates._is_copy
    for index in range(40):
        pixels = pixels_by_name[f"{'val' if index % 2 else 'train'}/{index}.png"] = generate_image(0, (96, 192))
        pixels[index // 10 * 20 :, index % 10 * 18 :][:5, :5] = 255
    monkeypatch.setattr(duplicates, "_is_copy", lambda *pair: comparisons.append(1) or is_copy(*pair))
    assert len(load_project(write_images(tmp_path, pixels_by_name)).train) == 20
    assert 0 < len(comparisons) <= 2 * 20


def record_run(keywords, stored_split=None, **overrides):
    """Returns the data set and what a run on it stores. `LEGACY_SPLIT` gives a run of formats 1 to 4."""
    data_config = config.Data(**keywords, **overrides)
    data = dataset.load_dataset(data_config, 0, stored_split=stored_split)
    split = stored_split or data.describe_split()
    start_time = max(example.record.image.parents[1].stat().st_mtime for example in data.train) + 60
    return data, held_out.TrainedRun(data_config, 0, split, data.compute_fingerprint(), start_time)


def list_scored_names(keywords, run, split="val"):
    return list_names(held_out.load_held_out(config.Data(**keywords), split, False, run).scored_examples)


def test_a_run_keeps_its_split_when_masks_are_added_and_when_the_data_moves(tmp_path):
    keywords = write_masked_project(tmp_path / "a", 8)
    data, run = record_run(keywords)
    write_split(tmp_path, run.split)
    assert read_split(tmp_path) == run.split
    add_masks(tmp_path / "a", range(8, 24))
    assert list_names(load_project(keywords).val) != list_names(data.val)
    assert list_scored_names(keywords, run) == list_names(data.val)
    shutil.move(tmp_path / "a", tmp_path / "b")
    moved = {"root": str(tmp_path / "b/export"), "masks": str(tmp_path / "b/masks")}
    assert list_scored_names(moved, run) == list_names(data.val)


def test_a_resumed_run_ignores_new_validation_images_and_detects_new_training_images(tmp_path):
    keywords = write_images(tmp_path, {f"train/{index}.png": generate_image(index) for index in range(8)})
    data, run = record_run(keywords)
    write_images(tmp_path, {"val/new.png": generate_image(8)})
    resumed = dataset.load_dataset(run.data_config, 0, stored_split=run.split)
    assert (list_names(resumed.val), resumed.compute_fingerprint()) == (list_names(data.val), run.fingerprint)
    write_images(tmp_path, {"train/newer.png": generate_image(9)})
    assert dataset.load_dataset(run.data_config, 0, stored_split=run.split).compute_fingerprint() != run.fingerprint


@pytest.mark.parametrize("stored_split", [None, LEGACY_SPLIT])
def test_another_set_is_scored_on_its_own_split_without_trained_images(tmp_path, stored_split):
    seeds = {"train/a.png": 0, "val/b.png": 1, "test/c.png": 2}
    keywords = write_images(tmp_path / "first", {name: generate_image(seed) for name, seed in seeds.items()})
    _, run = record_run(keywords, stored_split)
    assert list_scored_names(keywords, run, "test") == ["c"]
    seeds = {"val/b.png": 3, "val/trained.png": 0, "val/a.png": 4, "train/d.png": 5}
    other = write_images(tmp_path / "second", {name: generate_image(seed) for name, seed in seeds.items()})
    assert list_scored_names(other, run) == ["a", "b"]
    with pytest.raises(UserError, match="no test image has a mask"):
        list_scored_names(other, run, "test")


def test_the_split_of_a_legacy_run_is_recovered_or_nothing_is_scored(tmp_path):
    keywords = write_masked_project(tmp_path, 12)
    data, run = record_run(keywords, LEGACY_SPLIT)
    assert len(data.val) == 3
    assert list_scored_names(keywords, run) == list_names(data.val)
    add_masks(tmp_path, range(12, 24))
    with pytest.raises(UserError, match="may have trained on every masked val image"):
        list_scored_names(keywords, run)
    for index in range(12, 24):
        os.utime(tmp_path / f"masks/{index:03}.png", (run.start_time + 1,) * 2)
    assert list_scored_names(keywords, run) == list_names(data.val)


def test_the_thesis_split_is_80_10_10_and_tuning_never_uses_val(scene_directory):
    thesis, tuning = (load_project({"root": str(scene_directory)}, split=rule) for rule in ("thesis", "tuning"))
    assert [len(part) for part in (thesis.train, thesis.val, thesis.test)] == [12, 1, 2]
    assert {example.record.split for example in tuning.train + tuning.val} == {"train"}
    assert (len(tuning.train), len(tuning.val)) == (9, 3)


def test_eval_uses_the_split_that_train_stored(tmp_path):
    keywords = write_masked_project(tmp_path, 8)
    tiny_config = make_tiny_config(keywords["root"], data__masks=keywords["masks"], data__num_masks=-1, train__steps=2)
    trained = jboxseg.train(tiny_config, tmp_path / "run")
    add_masks(tmp_path, range(8, 24))
    scores = evaluate.run_evaluation(None, {}, tmp_path / "run", None, output=tmp_path / "scores.json")
    assert (scores["iou"], scores["protocol"]) == (trained["iou"], trained["protocol"])
    (tmp_path / "scores.json").write_text("{}")
    with pytest.raises(UserError, match="--overwrite"):
        evaluate.run_evaluation(None, {}, tmp_path / "run", None, output=tmp_path / "scores.json")
