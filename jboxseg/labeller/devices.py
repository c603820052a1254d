"""Shares the local devices between the threads that label images."""

import collections
import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from jboxseg.ops import platform

_PASSES_PER_DEVICE = 2
"""A second pass overlaps the host's work and the first one's serial kernels. More would only use memory."""

Row = tuple[np.ndarray, ...]
"""One example's inputs or outputs, without a batch axis."""


@functools.cache
def compile_on_demand(function: Callable[..., Any], *static_arguments: Any) -> Callable[..., Any]:
    """`jax.jit` for `function(*static_arguments, params, ...)`. Threads share one compilation of each shape."""
    jitted = jax.jit(functools.partial(function, *static_arguments), compiler_options=platform.compiler_options())
    lock, signatures = threading.Lock(), set[Any]()

    def call(params: Any, *arguments: Any) -> Any:
        signature = jax.tree.leaves(params)[0].device, *(x.shape for x in jax.tree.leaves(arguments))
        if signature not in signatures:
            with lock:
                jitted.lower(params, *arguments).compile()
                signatures.add(signature)
        return jitted(params, *arguments)

    return call


class DevicePool:
    """Lends out one network's parameters, which each local device has a copy of."""

    def __init__(self, params: Any) -> None:
        self._available: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for copy in [jax.device_put(params, device) for device in jax.local_devices()] * _PASSES_PER_DEVICE:
            self._available.put(copy)

    @contextlib.contextmanager
    def acquire_params(self) -> Iterator[Any]:
        params = self._available.get()
        try:
            yield params
        finally:
            self._available.put(params)


def run_padded_batch(function: Callable[..., Row], rows: Sequence[Row], batch_size: int) -> list[Row]:
    """Applies `function` to `rows`, stacked and padded to `batch_size`, and returns the outputs of each row."""
    padded = [*rows, *[rows[0]] * (batch_size - len(rows))]
    outputs = jax.device_get(function(*map(np.stack, zip(*padded, strict=True))))
    return list(zip(*outputs, strict=True))[: len(rows)]


class SharedBatcher:
    """Fills batches of one size with the rows that any threads have submitted while the devices were busy.

    The size is fixed, so a row's result does not depend on which rows share its batch.
    """

    def __init__(self, function: Callable[..., Row], pool: DevicePool, batch_size: int) -> None:
        self._function, self._pool, self._batch_size = function, pool, batch_size
        self._pending: collections.deque[tuple[Row, Future[Row]]] = collections.deque()
        self._lock = threading.Lock()

    def run_rows(self, rows: Sequence[Row]) -> list[Row]:
        """Runs pending batches in the calling thread, until some thread has taken each of `rows`."""
        futures = [Future[Row]() for _ in rows]
        with self._lock:
            self._pending.extend(zip(rows, futures, strict=True))
        while futures and not (futures[-1].running() or futures[-1].done()):
            with self._pool.acquire_params() as params:
                self._run_next_batch(params)
        return [future.result() for future in futures]

    def _run_next_batch(self, params: Any) -> None:
        with self._lock:
            batch = [self._pending.popleft() for _ in range(min(self._batch_size, len(self._pending)))]
            for _, future in batch:
                future.set_running_or_notify_cancel()
        if not batch:
            return
        try:
            outputs = run_padded_batch(
                functools.partial(self._function, params), [row for row, _ in batch], self._batch_size
            )
        except BaseException as error:  # The threads that own the other rows would wait forever.
            for _, future in batch:
                future.set_exception(error)
            raise
        for (_, future), output in zip(batch, outputs, strict=True):
            future.set_result(output)
