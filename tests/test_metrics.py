import functools

import numpy as np
import pytest
from cityscapesscripts.evaluation import evalPixelLevelSemanticLabeling as official
from cityscapesscripts.helpers.labels import labels as official_labels
from PIL import Image
from scipy import ndimage

from jboxseg import config
from jboxseg.commands.evaluate import evaluate_predictions
from jboxseg.formats import cityscapes
from jboxseg.metrics.diagnosis import diagnose_failures
from jboxseg.metrics.segmentation import compute_scores, count_pixels, sum_counts
from jboxseg.structures.classes import IGNORE, Classes

CAR = Classes(("car",))
NO_BOXES = np.zeros((0, 4))


def test_cityscapes_ids_match_the_official_labels():
    expected = {label.id: "ignore" if label.ignoreInEval else label.name for label in official_labels if label.id >= 0}
    assert expected.items() <= cityscapes.LEGEND.items()


def test_iou_equals_cityscapes_scripts(tmp_path):
    rng = np.random.default_rng(0)
    scored = [label for label in official_labels if not label.ignoreInEval]
    ids = np.uint8([label.id for label in scored])
    matrix = official.generateMatrix(official.args)
    for directory in ("data/leftImg8bit/val/c", "data/gtFine/val/c", "predictions"):
        (tmp_path / directory).mkdir(parents=True)
    for i in range(3):
        truth = rng.integers(0, 34, (20 + i, 30), np.uint8)
        predicted = np.where(
            rng.random(truth.shape) < 0.5, np.searchsorted(ids, truth) % 19, rng.integers(0, 19, truth.shape)
        )
        Image.fromarray(truth).save(tmp_path / f"data/leftImg8bit/val/c/{i}_leftImg8bit.png")
        Image.fromarray(truth).save(tmp_path / f"data/gtFine/val/c/{i}_gtFine_labelIds.png")
        Image.fromarray(np.uint8(predicted + 1)).save(tmp_path / f"predictions/{i}_leftImg8bit.png")
        np.add.at(matrix, (truth, ids[predicted]), 1)
    actual = evaluate_predictions(config.Config(data=config.Data(str(tmp_path / "data"))), tmp_path / "predictions")
    expected = {label.name: official.getIouScoreForLabel(label.id, matrix, official.args) for label in scored}
    assert actual["iou"].pop("background") is None
    assert actual["iou"] == pytest.approx(expected)
    assert actual["miou"] == pytest.approx(official.getScoreAverage(expected, official.args))


@pytest.mark.parametrize("seed", range(3))
def test_boundary_f_equals_one_from_distance_transforms(seed):
    rng = np.random.default_rng(seed)
    field = ndimage.gaussian_filter(rng.normal(size=(400, 600)), 12)
    truth, predicted = field > 0, np.roll(field, 3, 1) > 0.002
    a, b = (mask & ~ndimage.binary_erosion(mask, border_value=1) for mask in (predicted, truth))
    tolerance = 0.003 * np.hypot(400, 600)
    precision, recall = ((ndimage.distance_transform_edt(~y)[x] <= tolerance).mean() for x, y in ((a, b), (b, a)))
    actual = compute_scores(count_pixels(np.uint8(predicted), np.uint8(truth), NO_BOXES, CAR), CAR)["boundary_f"]
    assert 0.2 < actual < 0.99
    assert actual == pytest.approx(2 * precision * recall / (precision + recall))


def make_diagonal_object():
    truth = np.zeros((8, 8), np.uint8)
    truth[2:6, 2:6] = np.eye(4)
    return truth, np.float32([[2, 2, 6, 6]])


def test_box_spill_is_the_fraction_of_box_background_predicted_as_object():
    truth, box = make_diagonal_object()
    truth[5, 2:4] = IGNORE
    predicted = np.zeros((8, 8), np.uint8)
    predicted[:3] = 1
    scores = compute_scores(count_pixels(predicted, truth, box, CAR), CAR)
    assert (scores["box_spill"], scores["scored_pixels"]) == (3 / 10, 62)


def test_an_absent_class_has_no_score_and_is_in_no_mean():
    truth, box = make_diagonal_object()
    classes = Classes(("car", "bus"))
    scores = compute_scores(count_pixels(truth, truth, box, classes), classes)
    assert (scores["iou"]["bus"], scores["miou"], scores["boundary_f"]) == (None, 1, 1)


def test_counts_do_not_overflow():
    image_counts = count_pixels(*[make_diagonal_object()[0]] * 2, NO_BOXES, CAR)
    doubled = functools.reduce(lambda counts, _: sum_counts([counts, None, counts]), range(30), image_counts)
    assert compute_scores(doubled, CAR)["scored_pixels"] == 64 * 2**30


def test_diagnosis_detects_collapse_and_rectangles():
    truth, box = make_diagonal_object()
    rectangle = np.pad(np.ones((4, 4), np.uint8), 2)
    assert diagnose_failures(count_pixels(truth, truth, box, CAR), CAR) == []
    assert "collapsed" in diagnose_failures(count_pixels(truth * 0, truth, box, CAR), CAR)[0]
    assert "rectangles" in diagnose_failures(count_pixels(rectangle, truth, box, CAR), CAR)[0]
    assert "collapsed" in diagnose_failures(None, CAR, box_fill=0.01)[0]
    assert "rectangles" in diagnose_failures(None, CAR, box_fill=0.99)[0]
