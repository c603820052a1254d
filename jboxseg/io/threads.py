"""Runs host work in threads, with bounded memory. Pillow, NumPy and JAX release the interpreter lock."""

import collections
import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor


def map_with_prefetch[T, R](function: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """Like `map`, but each worker thread computes one result ahead of the consumer."""
    worker_count = min(os.cpu_count() or 1, 16)
    with ThreadPoolExecutor(worker_count) as pool:
        pending: collections.deque[Future[R]] = collections.deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
