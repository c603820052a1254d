import dataclasses
import json
import logging
import shutil
import signal
import subprocess
import time

import chex
import jax
import numpy as np
import optax
import pytest
import torch

import jboxseg
from jboxseg import config, models
from jboxseg.errors import UserError
from jboxseg.ops.platform import plain_forms
from jboxseg.runs.directory import RunDirectory
from jboxseg.stages import resolve_config
from jboxseg.training import optimizer, parallel
from jboxseg.training.step import Trainer
from tests.tiny import make_config_flags, make_process_arguments, make_tiny_config, read_metric, read_weights
from tests.weights import make_random_variables


def test_a_run_learns_and_writes_its_files(run):
    results = json.loads((run / "results.json").read_text())
    assert results["miou"] > 0.6
    assert results["protocol"].items() >= {"num_masks": 4, "initial_weights": "none", "split": "val"}.items()
    assert results["scored_pixels"] == 3 * 40 * 56
    assert read_metric(run, "step").tolist() == [10, 20, 30, 40, 50, 60]
    assert "flipped pixels" in (run / "report.html").read_text()
    assert list((run / "tensorboard").glob("events.*"))


def test_accumulation_averages_the_gradients_of_interleaved_microbatches(scene_directory):
    run = resolve_config.build_experiment(
        make_tiny_config(scene_directory, method__name="filled_boxes", train__accumulate=2)
    )
    state, batch = run.create_random_state(), run.sampler.build_batch(59)
    trainer = dataclasses.replace(run.trainer, optimizer=optax.with_extra_args_support(optax.sgd(1.0)))

    def compute_update(accumulate, rows):
        variant = dataclasses.replace(
            trainer, train_config=dataclasses.replace(trainer.train_config, accumulate=accumulate)
        )
        arguments = (
            parallel.replicate_tree(variant.create_state(state.variables, state.key)),
            parallel.shard_batch(rows),
        )
        after = parallel.copy_to_host(parallel.compile_step(variant.step, *arguments)(*arguments)[0])
        return after.variables["params"]["conv3"]["kernel"] - state.variables["params"]["conv3"]["kernel"]

    microbatch_updates = [compute_update(1, jax.tree.map(lambda x, i=i: x[i::2], batch)) for i in (0, 1)]
    np.testing.assert_allclose(
        compute_update(2, batch), np.mean(microbatch_updates, 0), atol=1e-3 * np.abs(microbatch_updates).max()
    )


def test_dropout_and_batch_norm_do_not_depend_on_the_number_of_devices():
    x = np.random.default_rng(0).normal(size=(4, 16, 16, 3)).astype(np.float32)
    variables = make_random_variables(models.ERFNet(1))

    def apply(axis_name, x):
        rngs = {"dropout": jax.random.key(0)}
        return models.ERFNet(1, axis_name).apply(variables, x, train=True, mutable="batch_stats", rngs=rngs)[0]

    with plain_forms(True):
        expected = jax.jit(lambda x: apply(None, x))(x)
        actual = jax.pmap(lambda x: apply("d", x), "d")(x.reshape(2, 2, 16, 16, 3))
    np.testing.assert_allclose(np.reshape(actual, expected.shape), expected, atol=5e-4 * np.abs(expected).max())


@pytest.mark.parametrize("changes", [{}, {"method__name": "box_teacher", "train__schedule": "plateau"}])
def test_resumed_run_equals_an_uninterrupted_run(scene_directory, tmp_path, changes):
    run_config = make_tiny_config(scene_directory, **changes)
    jboxseg.train(run_config, tmp_path / "uninterrupted")
    shutil.copytree(tmp_path / "uninterrupted", tmp_path / "moved")
    shutil.rmtree(tmp_path / "moved/checkpoints/60")
    with (tmp_path / "moved/metrics.jsonl").open("a") as file:
        file.write('{"step": 7')
    jboxseg.train(run_config, tmp_path / "moved")
    chex.assert_trees_all_equal(read_weights(tmp_path / "uninterrupted"), read_weights(tmp_path / "moved"))
    np.testing.assert_array_equal(
        read_metric(tmp_path / "uninterrupted", "loss"), read_metric(tmp_path / "moved", "loss")
    )


def test_sigterm_saves_and_kill_loses_nothing(scene_directory, tmp_path):
    changes = {"train__steps": 250, "train__checkpoint_every": 50}
    arguments = make_process_arguments(
        *make_config_flags(scene_directory, **changes), "--workdir", tmp_path / "interrupted"
    )
    for signal_number, after in ((signal.SIGTERM, 3), (signal.SIGKILL, 12)):
        with subprocess.Popen(**arguments, stderr=subprocess.PIPE, text=True) as process:
            log = tmp_path / "interrupted/metrics.jsonl"
            while process.poll() is None and not (log.exists() and log.read_text().count("\n") >= after):
                time.sleep(0.01)
            process.send_signal(signal_number)
            assert ("Saved step" in process.stderr.read()) == (signal_number == signal.SIGTERM)
        assert process.returncode != 0
    for name in ("interrupted", "uninterrupted"):
        jboxseg.train(make_tiny_config(scene_directory, **changes), tmp_path / name)
    chex.assert_trees_all_equal(read_weights(tmp_path / "uninterrupted"), read_weights(tmp_path / "interrupted"))
    assert (np.diff(read_metric(tmp_path / "interrupted", "step")) > 0).all()


def test_corrupt_checkpoint_falls_back_and_never_restarts_silently(run, scene_directory, tmp_path, caplog, monkeypatch):
    def corrupt_checkpoint(step):
        for file in (tmp_path / f"run/checkpoints/{step}").rglob("*"):
            if file.is_file() and file.parent.name == "d":
                file.write_bytes(b"")

    monkeypatch.setattr(logging.getLogger("jboxseg"), "propagate", True)
    shutil.copytree(run, tmp_path / "run")
    corrupt_checkpoint(60)
    jboxseg.train(make_tiny_config(scene_directory), tmp_path / "run")
    assert "Checkpoint 60 cannot be read" in caplog.text
    chex.assert_trees_all_equal(read_weights(run), read_weights(tmp_path / "run"))
    corrupt_checkpoint(40), corrupt_checkpoint(60)
    with pytest.raises(UserError, match="No checkpoint"):
        jboxseg.train(make_tiny_config(scene_directory), tmp_path / "run")


def test_another_experiment_or_a_second_job_is_refused(run, scene_directory, tmp_path):
    with pytest.raises(UserError, match=r"data.classes: \('star', 'ring'\) -> \('ring',\)"):
        jboxseg.train(make_tiny_config(scene_directory, data__classes="ring"), run)
    shutil.copytree(scene_directory, tmp_path / "data")
    for kind in ("images", "masks"):
        (tmp_path / "data" / kind / "train/scene_0000.png").unlink()
    with pytest.raises(UserError, match="images or their labels have changed"):
        jboxseg.train(make_tiny_config(tmp_path / "data"), run)
    with RunDirectory(run).hold_lock(), pytest.raises(UserError, match="Another job"):
        jboxseg.train(make_tiny_config(scene_directory), run)


def test_the_step_compiles_once_through_both_phases(scene_directory, tmp_path, monkeypatch):
    traces, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *arguments: traces.append(1) or step(*arguments))
    jboxseg.train(make_tiny_config(scene_directory, train__eval_every=20), tmp_path)
    assert len(traces) == 1
    assert len(read_metric(tmp_path, "val/miou")) == 3


def test_a_step_that_is_not_finite_changes_nothing(scene_directory):
    run = resolve_config.build_experiment(make_tiny_config(scene_directory))
    state, batch = run.create_random_state(), run.sampler.build_batch(0)
    batch.color[3] = np.nan
    replicas, batch = parallel.replicate_tree(state), parallel.shard_batch(batch)
    after = parallel.copy_to_host(parallel.compile_step(run.trainer.step, replicas, batch)(replicas, batch)[0])
    chex.assert_trees_all_equal((after.variables, after.optimizer), (state.variables, state.optimizer))
    assert (after.step, after.skipped) == (1, 1)


def test_persistent_non_finite_loss_stops_and_names_the_images(scene_directory, tmp_path):
    with pytest.raises(UserError, match=r"not finite .* scene_00"):
        jboxseg.train(make_tiny_config(scene_directory, train__learning_rate=1e30), tmp_path)


def test_a_batch_is_rounded_up_to_the_devices_unless_it_must_be_exact(scene_directory):
    assert (
        resolve_config.build_experiment(make_tiny_config(scene_directory, train__batch_size=3)).config.train.batch_size
        == 4
    )
    with pytest.raises(UserError, match="does not divide over 2 devices"):
        resolve_config.build_experiment(make_tiny_config(scene_directory, train__batch_size=3, train__exact_batch=True))


def test_bfloat16_learns_with_float32_weights(scene_directory, tmp_path):
    assert jboxseg.train(make_tiny_config(scene_directory, train__precision="bfloat16"), tmp_path)["miou"] > 0.6
    assert {str(x.dtype) for x in read_weights(tmp_path).values()} == {"float32"}


def test_a_trained_model_can_start_another_run(run, scene_directory):
    same = resolve_config.build_experiment(make_tiny_config(scene_directory, model__weights=run / "model"))
    other = resolve_config.build_experiment(make_tiny_config(scene_directory, model__weights=run, data__classes="ring"))
    same, other = (e.load_initial_weights(e.create_random_state()).variables["params"] for e in (same, other))
    np.testing.assert_array_equal(same["head"]["kernel"], read_weights(run)["params/head/kernel"])
    np.testing.assert_array_equal(other["conv7"]["kernel"], read_weights(run)["params/conv7/kernel"])
    assert other["head"]["kernel"].shape == (1, 1, 16, 2)


def test_the_thesis_optimizer_matches_pytorch():
    """Adam with L2 in the gradient, through a loss that goes negative and stalls."""
    run_config = config.freeze_config(config.load("cityscapes_car")).train
    optax_optimizer, params = (
        optimizer.build_optimizer(run_config, steps_per_epoch=1, masks_first=0),
        {"w": np.float32([1, -2])},
    )
    state, update = optax_optimizer.init(params), jax.jit(optax_optimizer.update)
    w = torch.tensor([1.0, -2.0], requires_grad=True)
    adam = torch.optim.Adam([w], 5e-4, weight_decay=2e-4)
    # PyTorch acts when its count passes the patience, and Optax when it reaches it.
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(adam, factor=0.5, patience=4, cooldown=5, threshold=0)
    for step in range(30):
        loss, gradient = max(1 - step / 2, -1), np.float32([1e-4, np.sin(step)])
        updates, state = update({"w": gradient}, state, params, value=loss, step=step)
        params = optax.apply_updates(params, updates)
        w.grad = torch.tensor(gradient)
        plateau.step(loss)
        adam.step()
    assert optimizer.get_learning_rate(run_config, state, 30) == pytest.approx(5e-4 / 8)
    np.testing.assert_allclose(params["w"], w.detach(), atol=2e-6)


def test_the_decay_schedule_warms_up_and_ends_at_zero():
    schedule = optimizer.build_decay_schedule(config.Train(steps=200, learning_rate=1, warmup=0.1))
    np.testing.assert_allclose([schedule(s) for s in (0, 20, 110, 200)], [1 / 21, 1, 0.5**0.9, 0], atol=1e-6)
