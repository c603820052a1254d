"""Many processes: results equal to those of one process, and the handling of failures."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jboxseg
from jboxseg.stages import resolve_config
from jboxseg.training import checkpoints
from tests.jobs import start_job, wait_for_exit, wait_for_rows
from tests.tiny import EDGE_OVERRIDES, make_config_flags, make_tiny_config, read_metric, read_weights

SHORT_RUN = {"train__steps": 4, "train__log_every": 1, "train__learning_rate": 1e-3}
LONG_RUN = {"train__steps": 100_000, "train__log_every": 1, "train__checkpoint_every": 100_000}


@pytest.mark.parametrize(
    ("task", "devices"),
    [({"train__accumulate": 2, "train__batch_size": 8}, 1), (EDGE_OVERRIDES | {"edges__align_from": 3}, 2)],
)
def test_two_processes_equal_one(scene_directory, tmp_path, task, devices):
    """Segmentation has two devices in both runs, and so the same order of summation.

    With another device count, rounding can change the sign of one ReLU input in a million. That changes the gradients
    of the earlier layers by 2e-4, which Adam amplifies. `benchmarks.faults` measures that drift.
    """
    with start_job(
        *make_config_flags(scene_directory, **SHORT_RUN, **task),
        "--workdir",
        tmp_path / "two",
        processes=2,
        devices=devices,
    ) as workers:
        statuses, stderr = wait_for_exit(workers)
    assert statuses == [0, 0], stderr
    assert stderr.count(f"Compiling the step for {2 * devices} x cpu") == 1
    single_results = jboxseg.train(make_tiny_config(scene_directory, **SHORT_RUN, **task), tmp_path / "one")
    # A network that has had three steps aligns labels by its rounding errors, so the edges' last step differs more.
    tolerance_factor = 50 if "task" in task else 1
    ratio = read_metric(tmp_path / "one", "loss") / read_metric(tmp_path / "two", "loss")
    assert (abs(ratio - 1) < np.array([1, 1, 1, tolerance_factor]) * 2e-4).all()
    for name, value in read_weights(tmp_path / "one").items():
        if name.endswith(("kernel", "scale", "var")):
            assert np.abs(value - read_weights(tmp_path / "two")[name]).mean() < tolerance_factor * 1e-5, name
    distributed_results = json.loads((tmp_path / "two/results.json").read_text())
    assert distributed_results["scored_pixels"] == 3 * 40 * 56  # Three images do not divide over two processes.
    for name in {"miou", "mf"} & single_results.keys():
        assert distributed_results[name] == pytest.approx(single_results[name], abs=tolerance_factor * 1e-3)


def test_a_signal_to_one_process_saves_all_and_a_killed_one_terminates_the_other(scene_directory, tmp_path):
    arguments = *make_config_flags(scene_directory, **LONG_RUN), "--workdir", tmp_path
    with start_job(*arguments, processes=2) as workers:
        wait_for_rows(workers, tmp_path, 2)
        workers[1].send_signal(signal.SIGINT)
        statuses, stderr = wait_for_exit(workers)
    (step,) = checkpoints.list_steps(tmp_path / "checkpoints")
    assert statuses == [130, 130] and f"Saved step {step}." in stderr
    with start_job(*arguments, processes=2) as workers:
        wait_for_rows(workers, tmp_path, step + 2)
        workers[1].kill()
        statuses, stderr = wait_for_exit(workers)
    assert f"Resuming from step {step}." in stderr and 0 not in statuses


def test_a_process_that_never_starts_ends_the_job(scene_directory, tmp_path):
    with start_job(
        *make_config_flags(scene_directory), "--workdir", tmp_path / "run", processes=2, started=1, timeout=2
    ) as workers:
        assert wait_for_exit(workers)[0] != [0]
    assert not (tmp_path / "run").exists()


def test_a_process_builds_only_its_own_rows(scene_directory):
    sampler = resolve_config.build_experiment(make_tiny_config(scene_directory)).sampler
    for full_batch, shard in zip(
        *map(jax.tree.leaves, (sampler.build_batch(30), sampler.build_batch(30, range(2, 4)))), strict=True
    ):
        np.testing.assert_array_equal(full_batch[2:], shard)


def test_a_run_resumes_on_another_number_of_devices(run, scene_directory, tmp_path):
    shutil.copytree(run, tmp_path / "run")
    shutil.rmtree(tmp_path / "run/checkpoints/60")
    with start_job(
        *make_config_flags(scene_directory), "--workdir", tmp_path / "run", processes=1, devices=1
    ) as workers:
        assert wait_for_exit(workers)[0] == [0]
    np.testing.assert_allclose(read_metric(tmp_path / "run", "loss"), read_metric(run, "loss"), rtol=0.02)


@pytest.mark.parametrize(
    ("arguments", "environment", "expected"),
    [
        (["local.sh", "2"], {}, "'JBOXSEG_PROCESSES=2' 'JBOXSEG_PROCESS=1'"),
        (["slurm.sh"], {"SLURM_NTASKS": "4", "SLURM_JOB_ID": "12"}, "127.0.0.1:20012' 'JBOXSEG_PROCESSES=4'"),
        (["slurm.sh"], {"SLURM_ARRAY_TASK_ID": "3"}, "'--workdir=a b' '--cell' '3'"),
        (["slurm.sh"], {"SLURM_CPUS_PER_TASK": "8"}, "'--cpus-per-task=8'"),
        (["tpu_pod.sh", "pod", "zone"], {"PYTHON": "3.15"}, "3.15"),
        (["tpu_pod.sh", "pod", "zone"], {}, r"JBOXSEG_COORDINATOR=auto jboxseg-env/bin/jboxseg '\''--workdir=a b'\''"),
    ],
)
def test_a_dry_run_shows_the_commands(arguments, environment, expected):
    script, path = (
        Path(__file__).parents[1] / "launch" / arguments[0],
        f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    )
    environment = environment | {"DRY_RUN": "1", "PATH": path}
    assert expected in subprocess.check_output([script, *arguments[1:], "--workdir=a b"], env=environment, text=True)
