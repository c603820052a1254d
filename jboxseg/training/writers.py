"""Writes training metrics to `metrics.jsonl` and TensorBoard."""

import functools
import json
from pathlib import Path
from typing import Any

from jboxseg.errors import UserError
from jboxseg.io.files import JsonLinesWriter

MetricsRow = dict[str, float]


def read_rows(workdir: Path) -> list[MetricsRow]:
    """Returns the logged rows, without a last line that a crash has truncated."""
    path = workdir / "metrics.jsonl"
    try:
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []
    except ValueError as error:
        raise UserError(f"{path} has a line that is not JSON ({error}). Remove that line.") from error


class MetricsWriter:
    """Appends the rows after `start_step`. Later rows of an interrupted run are removed, so no step is duplicated."""

    def __init__(self, workdir: Path, start_step: int) -> None:
        rows = [row for row in read_rows(workdir) if row["step"] <= start_step] if start_step else []
        self._log_writer = JsonLinesWriter(workdir / "metrics.jsonl", rows)
        self._workdir, self._start_step = workdir, start_step

    @functools.cached_property
    def _summary_writer(self) -> Any:
        import tensorboardX  # It imports PyTorch where that is installed, which the first step should not wait for.

        return tensorboardX.SummaryWriter(str(self._workdir / "tensorboard"), purge_step=self._start_step + 1)

    def write(self, step: int, values: MetricsRow) -> None:
        self._log_writer.append_row({"step": step, **values})
        for name, value in values.items():
            self._summary_writer.add_scalar(name, value, step)

    def close(self) -> None:
        if "_summary_writer" in vars(self):
            self._summary_writer.close()
