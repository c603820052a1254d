"""The files that the leader writes during training: metrics, checkpoints and the model, and their copy in a bucket."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from jboxseg.runs.directory import RunDirectory
from jboxseg.training import checkpoints, writers
from jboxseg.training.state import TrainState, Variables


class Recorder:
    """Saves in the background, one checkpoint at a time. A failed save raises in the next call."""

    def __init__(self, directory: RunDirectory, save_model: Callable[[Variables], None], first_step: int) -> None:
        self._directory, self._save_model = directory, save_model
        self._writer = writers.MetricsWriter(directory.path, first_step)
        self._executor = ThreadPoolExecutor(1)
        self._pending_save: Future[None] = self._executor.submit(lambda: None)

    def write_metrics(self, step: int, row: writers.MetricsRow) -> None:
        if self._pending_save.done():
            self._pending_save.result()
        self._writer.write(step, row)

    def save_state(self, state: TrainState, wait: bool) -> None:
        def write_files() -> None:
            checkpoints.save_checkpoint(self._directory.path / "checkpoints", state)
            self._save_model(state.variables)
            self._directory.upload()

        self._pending_save.result()
        self._pending_save = self._executor.submit(write_files)
        if wait:
            self._pending_save.result()

    def close(self) -> None:
        self._executor.shutdown()
        self._writer.close()
        self._pending_save.result()
