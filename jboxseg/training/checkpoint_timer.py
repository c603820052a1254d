"""Decides at which steps to save, identically on every process."""

import time
from collections.abc import Callable

from jboxseg import config
from jboxseg.training import cluster

INTERVAL_SECONDS = 120


class CheckpointTimer:
    """Every `train.checkpoint_every` steps or, if that is 0, about every `INTERVAL_SECONDS`.

    Reading the leader's clock synchronizes the processes, so it is read only at steps that they have agreed on.
    """

    def __init__(
        self, train_config: config.Train, first_step: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._config, self._clock = train_config, clock
        self._saved_step, self._saved_time, self._next_poll_step = first_step, clock(), first_step

    def is_due(self, step: int) -> bool:
        """Call it once after each step."""
        if self._config.checkpoint_every:
            return step % self._config.checkpoint_every == 0
        # A save ends a metrics row, so saving only where a row ends keeps the rows independent of the timing.
        if step < self._next_poll_step or step % self._config.log_every:
            return False
        elapsed = cluster.run_on_leader(lambda: self._clock() - self._saved_time)
        if elapsed >= INTERVAL_SECONDS:
            self._saved_step, self._saved_time = step, self._clock()
            return True
        # The step count at most doubles between polls, since early steps predict the rate poorly.
        growth = min(INTERVAL_SECONDS / max(elapsed, 1e-9), 2)
        self._next_poll_step = self._saved_step + int((step - self._saved_step) * growth)
        return False
