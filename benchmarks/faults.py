"""The long fault tests, with real processes and signals on loopback: `python -m benchmarks.faults PART...`."""

import argparse
import json
import random
import signal
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import psutil

from jboxseg.data import scenes
from jboxseg.stages import resolve_config
from jboxseg.training import checkpoints
from tests.jobs import start_job, wait_for_exit, wait_for_rows
from tests.tiny import EDGE_OVERRIDES, make_config_flags, make_tiny_config, read_metric, read_weights


def run_job(*arguments: object, processes: int = 1, devices: int = 1) -> None:
    with start_job(*arguments, processes=processes, devices=devices) as workers:
        statuses, stderr = wait_for_exit(workers)
    if any(statuses):
        raise SystemExit(stderr)


def count_rows(workdir: Path) -> int:
    return sum(file.read_text().count("\n") for file in workdir.glob("metrics.jsonl"))


def compare_process_counts(data: Path, directory: Path) -> None:
    """Two processes of two devices, against one of four and one of one."""
    short_run = {"train__steps": 8, "train__log_every": 1, "train__learning_rate": 1e-3}
    for task, changes in {"segmentation": {}, "edges": EDGE_OVERRIDES}.items():
        workdirs = {}
        for shape in ((2, 2), (1, 4), (1, 1)):
            workdirs[shape] = directory / f"{task}{shape}"
            run_job(
                *make_config_flags(data, **short_run, **changes),
                "--workdir",
                workdirs[shape],
                processes=shape[0],
                devices=shape[1],
            )
        distributed = workdirs.pop((2, 2))
        for (_, devices), other in workdirs.items():
            loss = np.abs(read_metric(distributed, "loss") / read_metric(other, "loss") - 1).max()
            kernel_difference = max(
                np.abs(x - read_weights(other)[n]).mean()
                for n, x in read_weights(distributed).items()
                if n.endswith("kernel")
            )
            scores = [json.loads((workdir / "results.json").read_text())["miou"] for workdir in (distributed, other)]
            differences = f"loss {loss:.0e}, kernels {kernel_difference:.0e}, mIoU {np.ptp(scores):.0e}"
            print(f"{task}, 2 x 2 against 1 x {devices}: {differences}")


def kill_repeatedly(data: Path, directory: Path, count: int = 50) -> None:
    """In turn: during start-up, during a save, and at any moment of training."""
    changes = {"method__name": "box_teacher", "train__steps": 2500, "train__checkpoint_every": 20}
    rng, interrupted, kills_during_save = random.Random(0), directory / "interrupted", 0
    run_job(*make_config_flags(data, **changes), "--workdir", directory / "uninterrupted")
    for i in range(count):
        saved_steps = checkpoints.list_steps(interrupted / "checkpoints")[:1]
        with start_job(*make_config_flags(data, **changes), "--workdir", interrupted, processes=1) as (worker,):
            while (
                i % 3
                and checkpoints.list_steps(interrupted / "checkpoints")[:1] == saved_steps
                and worker.poll() is None
            ):
                time.sleep(0.005)
            while i % 3 == 1 and not (interrupted / "checkpoints/partial").exists() and worker.poll() is None:
                time.sleep(0.001)
            time.sleep(rng.uniform(0, (8, 0.1, 0.5)[i % 3]))
            if worker.poll() is not None:
                raise SystemExit(f"The run ended before kill {i}: {wait_for_exit([worker])}")
        kills_during_save += bool(i % 3) and (interrupted / "checkpoints/partial").exists()
    run_job(*make_config_flags(data, **changes), "--workdir", interrupted)
    create_abstract_state = resolve_config.build_experiment(make_tiny_config(data, **changes)).create_abstract_state
    states = [
        checkpoints.restore_checkpoint(directory / name / "checkpoints", create_abstract_state)
        for name in ("uninterrupted", "interrupted")
    ]
    has_same_state = jax.tree.all(jax.tree.map(np.array_equal, *states))
    has_same_log = all(
        np.array_equal(read_metric(interrupted, name), read_metric(directory / "uninterrupted", name))
        for name in ("step", "loss")
    )
    print(f"{count} kills, {kills_during_save} of them inside a save.")
    print(f"Identical state: {has_same_state}. Identical log: {has_same_log}.")
    if not (has_same_state and has_same_log):
        raise SystemExit(1)


def measure_resource_growth(data: Path, directory: Path) -> None:
    """Memory and open files over 20,000 steps, with a checkpoint every 100 and a score every 1,000."""
    changes = {"train__steps": 20_100, "train__checkpoint_every": 100, "train__eval_every": 1000, "data__crop": "16x16"}
    with start_job(*make_config_flags(data, **changes), "--workdir", directory, processes=1) as workers:
        process = psutil.Process(workers[0].pid)
        for step in (2_000, 5_000, 10_000, 15_000, 20_000):
            wait_for_rows(workers, directory, step // 10 - 4)
            print(
                f"step {step:6}: {process.memory_info().rss / 2**20:.0f} MiB, {process.num_fds()} open files",
                flush=True,
            )


def send_signals(data: Path, directory: Path) -> None:
    """Each signal to each of two processes. SIGSTOP freezes one, and the timeout is 40 seconds."""
    arguments = *make_config_flags(data, train__steps=100_000, train__log_every=1), "--workdir", directory
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGKILL, signal.SIGSTOP):
        for index in (0, 1):
            with start_job(*arguments, processes=2, timeout=40) as workers:
                wait_for_rows(workers, directory, count_rows(directory) + 3)
                workers[index].send_signal(number)
                start_time = time.perf_counter()
                statuses, stderr = wait_for_exit([workers[1 - index]] if number == signal.SIGSTOP else workers)
            outcome = f"exit {statuses} after {time.perf_counter() - start_time:.0f} s"
            print(f"{number.name} to process {index}: {outcome}, saved: {'Saved step' in stderr}", flush=True)


def main() -> None:
    parts = {
        "processes": compare_process_counts,
        "kills": kill_repeatedly,
        "soak": measure_resource_growth,
        "signals": send_signals,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as directory:
            parts[name](
                scenes.write_scenes(Path(directory, "data"), train=12, val=3, size=(40, 56)), Path(directory, "runs")
            )


if __name__ == "__main__":
    main()
