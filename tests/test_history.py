"""Runs that resume with another `train.steps`, or that an earlier release started."""

import json
import shutil

import jax
import numpy as np
import pytest

import jboxseg
from jboxseg import config
from jboxseg.errors import UserError
from jboxseg.runs.directory import read_run_config
from jboxseg.runs.history import RunHistory, read_history
from jboxseg.stages import resolve_config
from jboxseg.training.optimizer import Extension, build_decay_schedule
from tests.test_released import RELEASED
from tests.tiny import make_tiny_config, read_metric


def test_extended_run_keeps_its_phases_and_records_the_extension(run, scene_directory, tmp_path):
    workdir = shutil.copytree(run, tmp_path / "run")
    results = jboxseg.train(make_tiny_config(scene_directory, train__steps=280), workdir)
    assert results["protocol"]["extensions"] == [{"step": 60, "previous_steps": 60}]
    assert "extensions" not in json.loads((run / "results.json").read_text())["protocol"]
    # Only rows with box-only images log box_fill. A new run of 280 steps would have none before step 70.
    assert len(read_metric(workdir, "box_fill")) == len(read_metric(run, "box_fill")) + 22
    rates = read_metric(workdir, "learning_rate")
    assert rates[6] < rates[5] < rates[6:].max()
    with pytest.raises(UserError, match=r"step 280, past train\.steps=60"):
        jboxseg.train(make_tiny_config(scene_directory), workdir)
    assert read_run_config(workdir)[0].train.steps == 280


@pytest.mark.parametrize("extensions", [[(60, 60)], [(30, 60)], [(60, 60), (100, 200)], [(200, 5000)]])
def test_learning_rate_is_continuous_across_extensions(extensions):
    extensions, steps = [Extension(*pair) for pair in extensions], np.arange(401)
    rates = build_decay_schedule(config.Train(steps=400, learning_rate=1), extensions)(steps)
    first_step, initial_steps = extensions[0]
    initial_rates = build_decay_schedule(config.Train(steps=initial_steps, learning_rate=1))(steps)
    np.testing.assert_allclose(rates[:first_step], initial_rates[:first_step], rtol=1e-6)
    shortest_transition = (200 - 60) / 4
    assert np.abs(np.diff(rates[first_step - 1 :])).max() < 1 / shortest_transition
    assert rates[-1] == 0 and rates[first_step:].max() > 0.4


def test_changes_of_steps_without_training_between_them_are_merged():
    history = RunHistory().change_steps(60, 0)
    assert history.change_steps(400, 0) == RunHistory(400)
    extended = history.change_steps(400, 60)
    assert extended.change_steps(200, 60) == RunHistory(200, (Extension(60, 60),))
    assert extended.change_steps(60, 60) == history
    assert extended.change_steps(500, 100).extensions == (Extension(60, 60), Extension(100, 400))


@pytest.mark.parametrize(("is_released", "head_rate", "kernel"), [(False, 2, "pytorch"), (True, 1, "keys")])
def test_only_new_runs_get_the_casenet_head_rate_and_pytorch_positions(scene_directory, is_released, head_rate, kernel):
    history = read_history(RELEASED / "format-4") if is_released else RunHistory()
    run_config = make_tiny_config(scene_directory, model__name="casenet18")
    experiment = resolve_config.build_experiment(run_config, None, history)
    assert experiment.trainer.model.position_resize == kernel
    optimizer, params = experiment.trainer.optimizer, {name: {"w": np.ones(1)} for name in ("side5", "encoder")}
    updates, _ = jax.jit(optimizer.update)(params, optimizer.init(params), params, value=0.0, step=0)
    assert updates["side5"]["w"] == head_rate * updates["encoder"]["w"]
