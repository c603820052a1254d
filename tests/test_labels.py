"""Boxes, masks and ignored regions that disagree or are incomplete."""

import json

import numpy as np
import pytest

from jboxseg import config
from jboxseg.commands import check, evaluate
from jboxseg.data import dataset, examples
from jboxseg.data.batches import Sampler
from jboxseg.data.roughness import erode_labels
from jboxseg.data.stored_split import LEGACY_SPLIT
from jboxseg.errors import UserError
from jboxseg.io import cache
from jboxseg.stages import resolve_config
from jboxseg.structures.classes import IGNORE
from tests.projects import SIZE, draw_mask, generate_image, load_project, save_image, write_project
from tests.tiny import make_tiny_config

OBJECTS = [(1, (4, 4, 30, 30)), (2, (36, 10, 60, 40)), (1, (66, 8, 92, 38))]


def build_unaugmented_batch(data, **options):
    return Sampler(data.train, 0, 1, SIZE, config.Augment(False, 0, 1, 0, 0), **options).build_batch(0)


def test_a_box_without_mask_pixels_stays_a_box_and_is_noted(tmp_path):
    data = load_project(write_project(tmp_path, [OBJECTS], {0: draw_mask(OBJECTS[:2])}))
    assert [problem.fatal for problem in data.problems if "no mask pixels for: 1 apple" in problem.message] == [False]
    with_boxes, without_boxes = (build_unaugmented_batch(data, uses_boxes=value) for value in (True, False))
    assert with_boxes.boxes[with_boxes.classes > 0].tolist() == [[66, 8, 92, 38]]
    expected = draw_mask(OBJECTS[:2])
    np.testing.assert_array_equal(with_boxes.mask[0], expected)
    expected[8:38, 66:92] = IGNORE
    np.testing.assert_array_equal(without_boxes.mask[0], expected)


def test_a_box_without_mask_pixels_is_not_scored_as_background(tmp_path):
    keywords = write_project(tmp_path, [OBJECTS] * 4, dict.fromkeys(range(4), draw_mask(OBJECTS[:2])))
    for index in range(4):
        save_image(tmp_path / f"predictions/{index:03}.png", draw_mask(OBJECTS))
    scores = evaluate.evaluate_predictions(config.Config(data=config.Data(**keywords)), tmp_path / "predictions")
    assert scores["miou"] == 1


def test_a_polygon_without_pixels_stays_a_box(tmp_path):
    objects = [(1, (4, 4, 30, 30), [4, 4, 30, 4, 4, 30]), (2, (40, 4, 70, 30), [40, 4.1, 70, 4.1, 55, 4.2])]
    boxes = load_project(write_project(tmp_path, [objects])).train[0].boxes
    assert boxes.labels[~boxes.has_mask].tolist() == [2]


@pytest.mark.parametrize("masks", [None, {0: draw_mask(OBJECTS[:1])}])
def test_boxes_of_the_class_ignore_are_ignored_outside_real_boxes(tmp_path, masks):
    objects = [OBJECTS[0], (2, (20, 0, 50, 40))]
    keywords = write_project(tmp_path, [objects], masks, ("apple", "ignore"), ("background", "apple"))
    expected = np.zeros(SIZE, bool)
    expected[:40, 20:50] = True
    expected[4:30, 4:30] = False
    np.testing.assert_array_equal(
        build_unaugmented_batch(load_project(keywords, num_masks=0)).mask[0] == IGNORE, expected
    )


@pytest.mark.parametrize("mask_names", [("apple", "plum", "pear"), ("background", "plum", "apple")])
def test_a_shifted_or_permuted_class_list_is_an_error(tmp_path, mask_names):
    masks = dict.fromkeys(range(3), draw_mask(OBJECTS))
    keywords = write_project(tmp_path, [OBJECTS] * 3, masks, ("apple", "plum", "pear"), mask_names)
    with pytest.raises(UserError, match=r"another class in 6 of 6 boxes of 'apple'.*background comes first"):
        load_project(keywords)


def test_new_data_may_lack_some_classes_of_a_trained_model(tmp_path):
    keywords = write_project(tmp_path, [OBJECTS[:1]], names=("plum",))
    data = dataset.load_dataset(config.Data(**keywords, classes=("apple", "plum")), 0, allow_absent_classes=True)
    assert data.train[0].boxes.labels.tolist() == [2]
    with pytest.raises(UserError, match="Unknown class 'apple'"):
        dataset.load_dataset(config.Data(**keywords, classes=("apple",)), 0, allow_absent_classes=True)


def test_more_than_255_objects_keep_their_instance_ids(tmp_path):
    values = (1000 + np.arange(12 * 24, dtype=np.uint16)).reshape(12, 24).repeat(4, 0).repeat(4, 1)
    save_image(tmp_path / "images/a.png", generate_image(0))
    save_image(tmp_path / "masks/a.png", values)
    (tmp_path / "classes.txt").write_text("background\napple")
    data = dataset.load_dataset(config.Data(str(tmp_path)), 0, instances=True)
    ids = build_unaugmented_batch(data).instances[0]
    assert len(np.unique(ids)) == len(examples.load_instances(data.train[0], data.classes)) == 288
    np.testing.assert_array_equal(cache.PngArray(cache.encode_png(ids), SIZE).load(), ids)
    eroded = erode_labels(np.ones(SIZE, np.uint8), ids, 0.5, np.random.default_rng(0))
    assert len(np.unique(ids[eroded > 0])) == 288


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"task": "edges"}, "needs masks"),
        ({"method__name": "masks_only"}, "needs masks"),
        ({"model__name": "erfnet", "data__crop": "30x30"}, "data.crop"),
        ({"model__weights": "./missing.safetensors"}, "model.weights"),
    ],
)
def test_check_reports_what_would_stop_training(tmp_path, overrides, message):
    keywords = write_project(tmp_path, [OBJECTS])
    check.check_dataset(make_tiny_config(keywords["root"], data__num_masks=-1, **overrides), tmp_path / "check")
    (problem,) = json.loads((tmp_path / "check/check.json").read_text())["problems"]
    assert problem["fatal"]
    assert message in problem["message"]


def test_a_blank_mask_under_boxes_is_no_mask(tmp_path):
    keywords = write_project(tmp_path, [OBJECTS] * 2, {0: draw_mask(OBJECTS), 1: draw_mask([])})
    data = load_project(keywords)
    assert [example.has_mask for example in data.train] == [True, False]
    assert [problem.file for problem in data.problems] == [str(tmp_path / "masks/001.png")]
    legacy = dataset.load_dataset(config.Data(**keywords), 0, stored_split=LEGACY_SPLIT)
    assert (legacy.num_masks, legacy.compute_fingerprint()) == (2, data.compute_fingerprint())


def test_rounding_errors_in_boxes_and_sizes_do_not_stop_training(tmp_path):
    keywords = write_project(tmp_path, [[(1, (70, 4, 96.4, 30))]])
    assert not load_project(keywords).problems
    save_image(tmp_path / "export/000.png", np.zeros((49, 97), np.uint8))
    assert ["off by one" in problem.message for problem in load_project(keywords).problems] == [True]


def test_a_set_has_one_intensity_scale_which_its_run_keeps(tmp_path):
    for name, value in (("a", 4095), ("b", 1023)):
        save_image(tmp_path / f"images/{name}.png", np.full(SIZE, value, np.uint16))
        save_image(tmp_path / f"masks/{name}.png", draw_mask(OBJECTS[:1]))
    run = resolve_config.build_experiment(make_tiny_config(tmp_path, data__num_masks=-1, data__max_side=48))
    assert run.model_metadata.intensity_max == run.data.describe_split().intensity_max == 4095
    assert [example.image.load().max() for example in run.data.train] == [255, 64]
    source_images = [examples.load_source_image(example) for example in run.data.train]
    assert [(image.shape[:2], image.max()) for image in source_images] == [(SIZE, 255), (SIZE, 64)]
    legacy = dataset.load_dataset(run.config.data, 0, stored_split=LEGACY_SPLIT)
    assert [example.image.load().max() for example in legacy.train] == [16, 4]


def test_check_stops_if_all_images_are_for_validation(tmp_path):
    save_image(tmp_path / "data/images/val/a.png", generate_image(0))
    save_image(tmp_path / "data/masks/val/a.png", draw_mask(OBJECTS[:1]))
    summary = check.check_dataset(make_tiny_config(tmp_path / "data", data__num_masks=-1), tmp_path / "check")
    assert [problem["fatal"] for problem in summary["problems"] if "no images to train on" in problem["message"]] == [
        True
    ]
