"""Progress output: a bar on a terminal, and a log line at intervals elsewhere."""

import logging
import time
from collections.abc import Iterable, Iterator
from typing import Self

from tqdm import tqdm

log = logging.getLogger(__name__)
_LOG_INTERVAL_SECONDS = 30


class ProgressReporter:
    """Silent where the `jboxseg` logger is, as on all processes of a job but the first."""

    def __init__(self, description: str, unit: str, total: int, initial: int = 0) -> None:
        self._description, self._unit, self._total = description, unit, total
        self._initial = self._completed = initial
        self._start_time = self._log_time = time.perf_counter()
        disable = True if logging.getLogger("jboxseg").level > logging.WARNING else None
        self._bar = tqdm(desc=description, unit=unit, total=total, initial=initial, disable=disable)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.close()

    def advance(self, count: int = 1, detail: str = "") -> None:
        self._completed += count
        self._bar.set_postfix_str(detail, refresh=False)
        self._bar.update(count)
        now = time.perf_counter()
        if self._bar.disable and now - self._log_time > _LOG_INTERVAL_SECONDS:
            seconds_left = (
                (now - self._start_time) / (self._completed - self._initial) * (self._total - self._completed)
            )
            fields = f"{self._unit} {self._completed} of {self._total}", detail, tqdm.format_interval(seconds_left)
            log.info("%s: %s left.", self._description, ", ".join(filter(None, fields)))
            self._log_time = now


def track_progress[T](items: Iterable[T], description: str, unit: str, total: int) -> Iterator[T]:
    with ProgressReporter(description, unit, total) as progress:
        for item in items:
            yield item
            progress.advance()
