"""Runs the training loop from a directory's newest checkpoint to the last step, for any network."""

import contextlib
import logging
from collections.abc import Callable
from typing import NamedTuple

from jboxseg.errors import UserError
from jboxseg.ops.platform import release_freed_memory
from jboxseg.runs.directory import RunDirectory
from jboxseg.stages.recorder import Recorder
from jboxseg.training import checkpoints, cluster, loop, writers
from jboxseg.training.feeding import BatchSource
from jboxseg.training.state import TrainState, Variables
from jboxseg.training.step import Trainer

log = logging.getLogger(__name__)


class TrainingJob(NamedTuple):
    trainer: Trainer
    create_initial_state: Callable[[], TrainState]
    create_abstract_state: Callable[[], TrainState]
    prepare_phase: Callable[[TrainState], tuple[BatchSource, int]]
    """Given a `TrainState`, returns the next phase's sampler and its last step."""
    save_model: Callable[[Variables], None] = lambda variables: None
    """Called on the leader after each checkpoint."""
    evaluate_model: Callable[[Variables], writers.MetricsRow] = lambda variables: {}


def fit_network(job: TrainingJob, directory: RunDirectory) -> Variables:
    """Returns the final variables. The leader must hold the lock of `directory`."""
    state = cluster.run_on_leader(lambda: _load_initial_state(job, directory))
    with contextlib.ExitStack() as stack:
        hooks = loop.Hooks(lambda step, row: None, lambda state, wait: None, job.evaluate_model)
        if cluster.is_leader():
            recorder = stack.enter_context(contextlib.closing(Recorder(directory, job.save_model, int(state.step))))
            hooks = hooks._replace(write_metrics=recorder.write_metrics, save_state=recorder.save_state)
        training_loop = loop.Loop(job.trainer, hooks)
        while state.step < job.trainer.train_config.steps:
            state = training_loop.run(state, *job.prepare_phase(state))
            release_freed_memory()
    return state.variables


def _load_initial_state(job: TrainingJob, directory: RunDirectory) -> TrainState:
    state = checkpoints.restore_checkpoint(directory.path / "checkpoints", job.create_abstract_state)
    if state is None:
        return job.create_initial_state()
    if state.step > (steps := job.trainer.train_config.steps):
        raise UserError(f"{directory} is at step {state.step}, past train.steps={steps}.")
    log.info("Resuming from step %d.", state.step)
    job.save_model(state.variables)
    return state
