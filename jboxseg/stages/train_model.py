"""Trains or resumes a run: fits the labeller, labels the boxes, fits the model, and scores it."""

import contextlib
import dataclasses
import functools
import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jboxseg.config import Config, freeze_config
from jboxseg.data.batches import Sampler
from jboxseg.data.stored_split import StoredSplit, read_split, write_split
from jboxseg.errors import UserError
from jboxseg.inference import model_files
from jboxseg.inference.predictor import Predictor
from jboxseg.io import storage
from jboxseg.io.files import remove_file, write_json
from jboxseg.labeller import files as labeller_files
from jboxseg.ops import runtime
from jboxseg.runs.directory import (
    RunDirectory,
    get_immutable_config,
    has_checkpoints,
    read_run_config,
    write_run_config,
)
from jboxseg.runs.history import RunHistory, read_history, write_history
from jboxseg.stages import align_labels, evaluate_model, label_dataset, resolve_config
from jboxseg.stages.experiment import Experiment
from jboxseg.stages.fit import TrainingJob, fit_network
from jboxseg.training import checkpoints, cluster, parallel, writers
from jboxseg.training.state import TrainState, Variables

log = logging.getLogger(__name__)
_CURVE_METRICS = ("miou", "mask_ap50", "boundary_f", "box_spill", "mf", "ap")


def train_model(config: Config, directory: RunDirectory, reuse_results: bool = False) -> dict[str, Any]:
    """Returns the content of `results.json`. With `reuse_results`, a finished run is not scored again."""
    with _open_run(config, directory) as (experiment, step):
        stored_results = cluster.run_on_leader(lambda: _read_results(directory.path, experiment.config.train.steps))
        if stored_results and reuse_results:
            return stored_results
        sampler = _label_boxes(experiment, directory, step)
        predictor = _fit_model(experiment, sampler, directory)
        return _score_model(experiment, predictor, directory)


class _StoredRun(NamedTuple):
    """What a run directory contributes to the experiment that resumes it. The defaults describe a new run."""

    kept_values: Mapping[str, Any] = {}
    history: RunHistory = RunHistory()
    split: StoredSplit | None = None
    step: int = 0


@contextlib.contextmanager
def _open_run(config: Config, directory: RunDirectory) -> Iterator[tuple[Experiment, int]]:
    """Yields the experiment and the step of its newest checkpoint. The leader locks the directory and records it."""
    runtime.configure_runtime()
    with cluster.join_job(), contextlib.ExitStack() as stack:
        runtime.check_devices()
        workdir = directory.path

        def build_experiment(stored: _StoredRun) -> Experiment:
            resumed_config = freeze_config(config, stored.kept_values)
            return resolve_config.build_experiment(resumed_config, None, stored.history, stored.split)

        # Invalid input must not create the directory, so the lock comes second. It also fetches a bucket's files.
        read_stored_run = functools.partial(cluster.run_on_leader, lambda: _read_stored_run(config, workdir))
        stored_before_lock = _StoredRun() if storage.is_url(str(directory)) else read_stored_run()
        experiment = build_experiment(stored_before_lock)
        cluster.run_on_leader(lambda: stack.enter_context(directory.hold_lock()))
        if (stored := read_stored_run()) != stored_before_lock:
            experiment = build_experiment(stored)
        log.info("%s", experiment.format_summary())
        run_config = freeze_config(experiment.config, {"data.classes": experiment.data.classes.names})
        metadata = experiment.run_metadata | {"requested_batch_size": config.train.batch_size}
        if len(set(cluster.gather_results(lambda: repr((metadata["data"], get_immutable_config(run_config)))))) > 1:
            raise UserError("The processes of this job have different configs or data. Pass the same to all of them.")

        def record_run() -> None:
            write_run_config(directory, run_config, metadata)
            write_history(workdir, dataclasses.replace(stored.history, steps=run_config.train.steps))
            write_split(workdir, experiment.data.describe_split())

        cluster.run_on_leader(record_run)
        yield experiment, stored.step


def _read_stored_run(config: Config, workdir: Path) -> _StoredRun:
    if not has_checkpoints(workdir):
        return _StoredRun()
    (stored_config, metadata), history = read_run_config(workdir), read_history(workdir)
    kept_values = resolve_config.select_kept_values(config, stored_config, metadata["requested_batch_size"], history)
    step = max(checkpoints.list_steps(workdir / "checkpoints"), default=0)
    history = history.change_steps(config.train.steps or stored_config.train.steps, step)
    return _StoredRun(kept_values, history, read_split(workdir), step)


def _read_results(workdir: Path, steps: int) -> dict[str, Any] | None:
    """Returns the stored results if they are those of `steps`. Results of fewer steps are removed."""
    if not (path := workdir / "results.json").is_file():
        return None
    results = json.loads(path.read_bytes())
    if results["protocol"]["steps"] < steps:
        remove_file(path)
    return results if results["protocol"]["steps"] == steps else None


def _label_boxes(experiment: Experiment, directory: RunDirectory, step: int) -> Sampler:
    """Returns the training sampler. For a method that needs it, first fits the labeller and labels every box."""
    if (config := experiment.config).task == "edges":
        return align_labels.add_label_noise(experiment.sampler, config.edges.label_noise, config.seed)
    if not experiment.task.labels_boxes:
        return experiment.sampler
    if step == 0:  # Invalid weights must stop the run before the labelling, not after it.
        cluster.run_on_leader(experiment.check_initial_weights)
    return label_dataset.label_training_set(experiment.sampler, experiment.data, experiment.config, directory, step)


def _fit_model(experiment: Experiment, sampler: Sampler, directory: RunDirectory) -> Predictor:
    config, metadata = experiment.config, experiment.model_metadata

    def prepare_phase(state: TrainState) -> tuple[Sampler, int]:
        if not (metadata.has_edges and config.edges.align_from):
            return sampler, config.train.steps
        create_predictor = functools.partial(Predictor, metadata, state.variables)
        aligned, last_step = align_labels.prepare_alignment_phase(
            sampler, config.edges, create_predictor, directory.path / "labels", int(state.step)
        )
        return aligned, min(last_step, config.train.steps)

    def compute_validation_metrics(variables: Variables) -> writers.MetricsRow:
        scores = evaluate_model.score_model(Predictor(metadata, variables), experiment.data, config)
        return {f"val/{name}": scores[name] for name in _CURVE_METRICS if scores.get(name) is not None}

    job = TrainingJob(
        experiment.trainer,
        lambda: experiment.load_initial_weights(experiment.create_random_state()),
        experiment.create_abstract_state,
        prepare_phase,
        functools.partial(model_files.save_model, directory.path / "model", metadata),
        compute_validation_metrics,
    )
    return Predictor(metadata, fit_network(job, directory))


def _score_model(experiment: Experiment, predictor: Predictor, directory: RunDirectory) -> dict[str, Any]:
    """Scores the model on the validation split, and writes `results.json` and `report.html`."""
    config, workdir = experiment.config, directory.path
    rows = cluster.run_on_leader(lambda: writers.read_rows(workdir))
    box_fills = [row["box_fill"] for row in rows if "box_fill" in row][-10:]
    box_fill = float(np.mean(box_fills)) if box_fills else None
    scores = evaluate_model.score_model(predictor, experiment.data, config, box_fill)

    def write_results() -> dict[str, Any]:
        from jboxseg.stages import report  # Matplotlib is slow to import, so the first step does not wait for it.

        protocol = evaluate_model.describe_protocol(config, experiment.data, read_run_config(workdir)[1])
        if extensions := read_history(workdir).serialize_extensions():
            protocol["extensions"] = extensions
        labeller = labeller_files.find_labeller_directory(workdir)
        results = scores | {
            "object_iou": labeller_files.read_metadata(labeller).object_iou if labeller else None,
            "protocol": protocol,
            "images_per_second": sum(row["images"] for row in rows) / sum(row["seconds"] for row in rows),
            "device": parallel.describe_devices(),
        }
        write_json(workdir / "results.json", results)
        report.write_report(workdir / "report.html", experiment, predictor, results, rows)
        directory.upload()
        return results

    return cluster.run_on_leader(write_results)
