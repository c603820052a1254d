"""The automatic `data.max_side` follows the sizes of the objects."""

import json

import numpy as np
import pytest
from PIL import Image

import jboxseg
from jboxseg.commands import compare
from jboxseg.data import scale
from jboxseg.runs.directory import read_run_config
from jboxseg.stages import resolve_config
from tests.projects import load_project, save_image, write_project
from tests.tiny import make_tiny_config


def write_rectangles(root, *rectangles):
    """Five images of 1024 x 768, with one rectangle of each class."""
    mask = np.zeros((768, 1024), np.uint8)
    for label, (top, height, width) in enumerate(rectangles, 1):
        mask[top : top + height, 50 : 50 + width] = label
    for directory in ("images", "masks"):
        (root / directory).mkdir(parents=True)
    (root / "classes.txt").write_text("\n".join(["background", "a", "b"][: len(rectangles) + 1]))
    for i in range(5):
        Image.fromarray(80 * mask + 9 * i).convert("RGB").save(root / "images" / f"{i}.png")
        Image.fromarray(mask).save(root / "masks" / f"{i}.png")
    return root


@pytest.mark.parametrize(
    ("rectangles", "overrides", "side"),
    [
        ([(9, 512, 512)], {}, 384),
        ([(9, 150, 150)], {}, 1024),
        ([(9, 20, 900)], {}, 1024),
        ([(9, 512, 512), (600, 30, 30)], {}, 1024),
        ([(9, 512, 512)], {"data__num_masks": 0}, 1024),
        ([(9, 512, 512)], {"task": "edges"}, 1024),
        ([(9, 512, 512)], {"data__max_side": 800}, 800),
    ],
)
def test_images_shrink_only_if_the_masks_show_every_class_to_be_thick(tmp_path, rectangles, overrides, side):
    run = resolve_config.build_experiment(make_tiny_config(write_rectangles(tmp_path, *rectangles), **overrides))
    assert run.model_metadata.max_side == run.config.data.max_side == run.data.train[0].image.shape[1] == side


def test_a_run_that_resumes_keeps_its_size(tmp_path):
    root = write_rectangles(tmp_path / "data", (9, 512, 512))
    jboxseg.train(make_tiny_config(root, data__max_side=1024, train__steps=2), tmp_path / "run")
    jboxseg.train(make_tiny_config(root, train__steps=2), tmp_path / "run")
    assert read_run_config(tmp_path / "run")[0].data.max_side == 1024
    assert json.loads((tmp_path / "run" / "model" / "model.json").read_text())["max_side"] == 1024


def test_every_cell_of_a_grid_has_one_size(tmp_path):
    lines = compare.plan_grid(make_tiny_config(write_rectangles(tmp_path, (9, 512, 512)), compare__num_masks="0,2"))
    assert {run.data.max_side for line in lines for run in line.runs.values()} == {384}


@pytest.mark.parametrize(("box_side", "expected"), [(3, 4096), (8, 2048), (40, 1024)])
def test_small_boxes_raise_the_size(tmp_path, box_side, expected):
    objects = [(1, (x, 4, x + box_side, 4 + box_side)) for x in range(0, 4000, 500)] + [(2, (0, 0, 900, 60))] * 50
    assert scale.choose_max_side(load_project(write_project(tmp_path, [objects], size=(64, 4096)))) == expected


def test_thin_masks_with_large_boxes_raise_the_size(tmp_path):
    mask = np.zeros((64, 4096), np.uint8)
    mask[10:14], mask[:, 10:14] = 1, 1
    save_image(tmp_path / "images/a.png", 99 * mask)
    save_image(tmp_path / "masks/a.png", mask)
    assert scale.choose_max_side(load_project({"root": str(tmp_path)})) == pytest.approx(2048, abs=64)
