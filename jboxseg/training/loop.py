"""The training loop: it feeds the step, and logs, evaluates and saves around it."""

import collections
import contextlib
import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jboxseg.errors import UserError
from jboxseg.io.progress import ProgressReporter
from jboxseg.io.threads import map_with_prefetch
from jboxseg.ops.platform import release_freed_memory
from jboxseg.training import cluster, packing, parallel
from jboxseg.training.checkpoint_timer import CheckpointTimer
from jboxseg.training.feeding import BatchSource, build_loader
from jboxseg.training.state import TrainState, Variables
from jboxseg.training.step import Trainer
from jboxseg.training.writers import MetricsRow

log = logging.getLogger(__name__)
_MAX_SKIPPED_STEPS = 10


class Hooks(NamedTuple):
    """The callbacks of the loop, which it calls on every process."""

    write_metrics: Callable[[int, MetricsRow], None]
    save_state: Callable[[TrainState, bool], None]
    """The second argument is whether to block until the state is on disk."""
    evaluate_model: Callable[[Variables], MetricsRow]


class _LogInterval(NamedTuple):
    """The steps of one metrics row, which the devices may still be computing."""

    last_step: int
    results: list[packing.PackedTree]


class Loop:
    """Takes and returns states on the host. It compiles the step once for each shape of batch."""

    def __init__(self, trainer: Trainer, hooks: Hooks) -> None:
        self._trainer, self._hooks = trainer, hooks
        self._compiled_steps: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def _step(self, state: TrainState, batch: Any) -> tuple[TrainState, packing.PackedTree]:
        """Returns the metrics as one vector, since each array costs the host a transfer."""
        state, metrics = self._trainer.step(state, batch)
        return state, packing.pack_leaves(metrics)

    def _get_compiled_step(self, replicas: TrainState, batch: Any) -> Callable[..., Any]:
        shapes = tuple(leaf.shape for leaf in jax.tree.leaves(batch))
        if shapes not in self._compiled_steps:
            log.info("Compiling the step for %s.", parallel.describe_devices())
            self._compiled_steps[shapes] = parallel.compile_step(self._step, replicas, batch)
            cluster.wait_for_processes()
        return self._compiled_steps[shapes]

    def run(self, state: TrainState, sampler: BatchSource, last_step: int) -> TrainState:
        """Trains up to `last_step`, and saves there.

        Raises:
            KeyboardInterrupt: after saving, if a signal asked the run to stop.
        """
        train_config, first_step = self._trainer.train_config, int(state.step)
        rows = cluster.get_process_shard(range(train_config.batch_size))
        load_batch = build_loader(sampler, rows, last_step - first_step)
        replicas = parallel.replicate_tree(self._trainer.pack_state(state))
        self._get_compiled_step(replicas, load_batch(first_step))
        release_freed_memory()
        batches = map_with_prefetch(load_batch, range(first_step, last_step))

        with (
            cluster.watch_stop_signals() as should_stop,
            contextlib.closing(batches),
            ProgressReporter("Training", "step", train_config.steps, first_step) as progress,
        ):
            pending: collections.deque[_LogInterval] = collections.deque()
            results: list[packing.PackedTree] = []
            start_time, timer = time.perf_counter(), CheckpointTimer(train_config, first_step)
            for step, batch in enumerate(batches, first_step + 1):
                replicas, result = self._get_compiled_step(replicas, batch)(replicas, batch)
                results.append(result)
                is_stopping = should_stop()
                is_saving = is_stopping or step == last_step or timer.is_due(step)
                is_evaluating = train_config.eval_every and step % train_config.eval_every == 0
                if not (is_saving or is_evaluating or step % train_config.log_every == 0):
                    continue
                pending.append(_LogInterval(step, results))
                results = []
                # Reading results one interval late keeps the devices busy while the host blocks.
                while len(pending) > (0 if is_saving or is_evaluating else 1):
                    cluster.reset_watchdog()
                    interval = pending.popleft()
                    row = _summarize_interval(interval, sampler)
                    now = time.perf_counter()
                    row |= {"images": len(interval.results) * train_config.batch_size, "seconds": now - start_time}
                    start_time = now
                    if is_evaluating and not pending:
                        row |= self._hooks.evaluate_model(packing.unpack(parallel.copy_to_host(replicas.variables)))
                    self._hooks.write_metrics(interval.last_step, row)
                    progress.advance(len(interval.results), f"loss {row.get('loss', np.nan):.4f}")
                if is_saving:
                    state = packing.unpack(parallel.copy_to_host(replicas))
                    self._hooks.save_state(state, is_stopping or step == last_step)
                if is_saving or is_evaluating:
                    start_time = time.perf_counter()
                if is_stopping:
                    log.info("Saved step %d. The same command resumes from there.", step)
                    raise KeyboardInterrupt
        return state


def _summarize_interval(interval: _LogInterval, sampler: BatchSource) -> MetricsRow:
    results = packing.unpack(parallel.copy_to_host(interval.results))
    skipped_counts = [float(result.pop("skipped").total) for result in results]
    if max(skipped_counts) >= _MAX_SKIPPED_STEPS:
        step = interval.last_step - len(results) + int(np.argmax(skipped_counts))
        raise UserError(
            f"The loss was not finite for {_MAX_SKIPPED_STEPS} steps in a row, last on "
            f"{', '.join(example.name for example in sampler.get_step_examples(step))}. Lower train.learning_rate."
        )
    sums = jax.tree.map(lambda *values: np.sum(values, dtype=np.float64), *results)
    row = {name: float(mean.total / mean.count) for name, mean in sums.items() if mean.count}
    return row | ({"skipped": float(np.count_nonzero(skipped_counts))} if any(skipped_counts) else {})
