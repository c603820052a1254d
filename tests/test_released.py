"""Runs that earlier releases stored still open. Each directory in `released/` is 40 steps of `make_tiny_config`.

Each archive there is a run of release 0.4.0, with an image and the network's outputs at every second pixel in
`expected.npz`. `edges` is a trained `small_field`; the other weights repeat a short pseudo-random pattern.
"""

import json
import shutil
import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest

import jboxseg
from jboxseg.commands import evaluate
from jboxseg.inference import model_files
from jboxseg.runs.directory import read_run_config
from jboxseg.stages import resolve_config
from jboxseg.training import checkpoints
from tests.tiny import make_tiny_config, read_metric, run_cli

RELEASED = Path(__file__).parent / "released"
METHODS = {"format-1": "label_uncertainty", "format-2": "close_up", "format-3": "close_up", "format-4": "close_up"}


@pytest.mark.parametrize("name", METHODS)
def test_released_run_reproduces_its_scores(scene_directory, name):
    stored = json.loads((RELEASED / name / "results.json").read_text())
    scores = evaluate.evaluate_run(RELEASED / name, {"data.root": scene_directory})
    assert scores["iou"] == pytest.approx(stored["iou"], abs=2e-3)


@pytest.mark.parametrize("name", METHODS)
def test_a_released_run_resumes(scene_directory, tmp_path, name):
    shutil.copytree(RELEASED / name, tmp_path / "run")
    assert jboxseg.train(make_tiny_config(scene_directory, method__name=METHODS[name]), tmp_path / "run")["miou"] > 0.6
    assert read_metric(tmp_path / "run", "loss")[:4].tolist() == read_metric(RELEASED / name, "loss").tolist()
    assert read_metric(tmp_path / "run", "loss/overlap").size == (6 if name == "format-4" else 0)
    assert read_metric(tmp_path / "run", "step").tolist() == [10, 20, 30, 40, 50, 60]


def test_close_up_model_of_format_2_reproduces_its_labels(scene_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("jboxseg.labeller.close_up._MAX_LOGIT_OFFSET", 0)  # That release did not grow masks.
    flags = "--workdir", RELEASED / "format-2", f"--config.data.root={scene_directory}"
    assert run_cli("label", *flags, "--split", "val", "--output", tmp_path / "labels") == 0
    assert run_cli("eval", *flags, "--predictions", tmp_path / "labels", "--output", tmp_path / "scores.json") == 0
    assert json.loads((tmp_path / "scores.json").read_text())["miou"] == pytest.approx(0.871, abs=1e-3)


def extract_run(name, directory):
    with tarfile.open(RELEASED / f"format-4-{name}.tar.xz") as archive:
        archive.extractall(directory, filter="data")


@pytest.mark.parametrize("name", ["dinov2", "erfnet", "resnet18", "casenet18", "edges"])
def test_a_released_network_gives_the_stored_outputs(tmp_path, name):
    extract_run(name, tmp_path)
    assert read_run_config(tmp_path)[0].model.name == ("small_field" if name == "edges" else name)
    model = jboxseg.load(tmp_path)
    with np.load(tmp_path / "expected.npz") as expected:
        actual = model.predict_outputs(expected["image"])[::2, ::2]
        np.testing.assert_allclose(actual, expected["outputs"], atol=1e-4 * np.abs(expected["outputs"]).max())


@pytest.mark.parametrize(("name", "step"), [("erfnet", 20), ("edges", 40)])
def test_a_released_checkpoint_restores(scene_directory, tmp_path, name, step):
    extract_run(name, tmp_path)
    experiment = resolve_config.build_experiment(read_run_config(tmp_path, {"data.root": scene_directory})[0])
    state = checkpoints.restore_checkpoint(tmp_path / "checkpoints", experiment.create_abstract_state)
    assert state.step == step
    jax.tree.map(np.testing.assert_array_equal, state.variables, model_files.load_model(tmp_path)[1])
