"""Coordinates the processes of one job. Only this file uses `jax.distributed`.

All processes train and evaluate. Only process 0, the leader, reads and writes the run directory.
"""

import atexit
import contextlib
import faulthandler
import functools
import itertools
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jboxseg.errors import UserError
from jboxseg.training.messages import decode_message, encode_message

_preemption_poll_counter = itertools.count()


def _read_integer_variable(name: str, default: int | None = None) -> int:
    text = os.environ.get(name, "" if default is None else str(default))
    if not text.isdecimal():
        raise UserError(f"{name} must be a non-negative integer when JBOXSEG_COORDINATOR is set, got {text!r}.")
    return int(text)


def _get_timeout_seconds() -> int:
    return _read_integer_variable("JBOXSEG_TIMEOUT", 1800)


@functools.cache
def connect_processes() -> None:
    """Joins the job that the environment describes, if any. Call it before JAX initializes its backend."""
    if not (address := os.environ.get("JBOXSEG_COORDINATOR")) or jax.distributed.is_initialized():
        return
    options: dict[str, Any] = {
        "initialization_timeout": min(_get_timeout_seconds(), 300),
        "heartbeat_timeout_seconds": min(_get_timeout_seconds(), 100),
    }
    if address != "auto":
        count, index = _read_integer_variable("JBOXSEG_PROCESSES"), _read_integer_variable("JBOXSEG_PROCESS")
        if not address.rpartition(":")[2].isdecimal():
            raise UserError(f"JBOXSEG_COORDINATOR must be HOST:PORT or auto, got {address!r}.")
        if index >= count:
            raise UserError(f"JBOXSEG_PROCESS={index} must be less than JBOXSEG_PROCESSES={count}.")
        options |= {"coordinator_address": address, "num_processes": count, "process_id": index}
        options["cluster_detection_method"] = "deactivate"
        if address.startswith(("127.", "localhost:")):  # By default JAX listens on every interface.
            options["coordinator_bind_address"] = address
    jax.distributed.initialize(**options)
    _configure_compilation_cache()
    if not is_leader():
        logging.getLogger("jboxseg").setLevel(logging.ERROR)
    # The first use of each collective has a timeout of 30 seconds, so use each while the processes are synchronized.
    wait_for_processes()
    run_on_leader(lambda: None)
    _pause_watchdog()


def _configure_compilation_cache() -> None:
    """Disables the persistent cache in a GPU job of several processes.

    XLA shards its autotuning over the processes, but only process 0 writes the cache. After a cache hit it would skip
    its shard, and the processes of other hosts would wait for that shard until XLA's timeout.
    """
    if jax.process_count() > 1 and jax.default_backend() == "gpu":
        jax.config.update("jax_enable_compilation_cache", False)


def is_leader() -> bool:
    return jax.process_index() == 0


def get_process_shard[T](items: Sequence[T]) -> Sequence[T]:
    """Returns this process's contiguous shard of `items`. Shard lengths differ by at most one."""
    index, count = jax.process_index(), jax.process_count()
    return items[index * len(items) // count : (index + 1) * len(items) // count]


def reset_watchdog() -> None:
    """Restarts the watchdog. A process that blocks for `JBOXSEG_TIMEOUT` seconds prints its stack and exits."""
    if jax.process_count() > 1:
        faulthandler.dump_traceback_later(_get_timeout_seconds(), exit=True, file=sys.__stderr__ or 2)


def _pause_watchdog() -> None:
    """Stops the watchdog during local work of unbounded duration."""
    if jax.process_count() > 1:
        faulthandler.cancel_dump_traceback_later()


@contextlib.contextmanager
def join_job() -> Iterator[None]:
    """Connects the processes. A process that raises in the block exits immediately, which terminates the others."""
    connect_processes()
    try:
        yield
    except Exception:
        if jax.process_count() > 1:
            atexit.register(os._exit, 1)  # JAX's shutdown barrier would deadlock with processes in a collective.
        raise
    finally:
        _pause_watchdog()


def wait_for_processes() -> None:
    """Blocks until all processes have called it."""
    gather_results(lambda: None)


def gather_results[T](compute: Callable[[], T]) -> list[T]:
    """Returns the results of all processes, on every process. `encode_message` must support them."""
    if jax.process_count() == 1:
        return [compute()]
    message = _compute_message(compute)
    max_word_count = int(multihost_utils.process_allgather(_count_words(message)).max())
    return [_decode_result(words) for words in multihost_utils.process_allgather(_pad_words(message, max_word_count))]


def run_on_leader[T](compute: Callable[[], T]) -> T:
    """Runs `compute` on the leader, and returns its result or raises its error on every process.

    `encode_message` must support the result.
    """
    if jax.process_count() == 1:
        return compute()
    message = _compute_message(compute if is_leader() else lambda: None)
    word_count = int(multihost_utils.broadcast_one_to_all(_count_words(message)))
    return _decode_result(multihost_utils.broadcast_one_to_all(_pad_words(message if is_leader() else b"", word_count)))


def _compute_message(compute: Callable[[], Any]) -> bytes:
    _pause_watchdog()
    try:
        return encode_message((compute(), None))
    except (UserError, OSError) as error:
        return encode_message((None, str(error)))
    finally:
        reset_watchdog()


def _count_words(message: bytes) -> np.int32:
    return np.int32(len(message) // 4 + 1)


def _pad_words(message: bytes, word_count: int) -> np.ndarray:
    """Returns at least `word_count` int32 values. Few lengths occur, because each compiles a collective."""
    unit = 1 << max(10, word_count.bit_length() - 3)
    return np.frombuffer(message.ljust(4 * unit * -(-word_count // unit), b"\0"), np.int32)


def _decode_result(words: Any) -> Any:
    result, error_message = decode_message(np.asarray(words).tobytes())
    if error_message is not None:
        raise UserError(error_message)
    return result


@contextlib.contextmanager
def watch_stop_signals() -> Iterator[Callable[[], bool]]:
    """Yields a function to call once per step. After SIGTERM or SIGINT to any process, all get True at one step."""
    stop_event = threading.Event()
    handlers: dict[int, Callable[..., None]] = dict.fromkeys(
        (signal.SIGTERM, signal.SIGINT), lambda *_: stop_event.set()
    )
    should_stop: Callable[[], bool] = stop_event.is_set
    if jax.process_count() > 1:
        # JAX handles SIGTERM as a preemption notice, and agrees on a step with the other processes.
        handlers = {signal.SIGINT: lambda *_: os.kill(os.getpid(), signal.SIGTERM)}
        should_stop = _poll_preemption
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {number: signal.signal(number, new) for number, new in handlers.items() if is_main_thread}
    try:
        yield should_stop
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _poll_preemption() -> bool:
    return multihost_utils.reached_preemption_sync_point(next(_preemption_poll_counter))
