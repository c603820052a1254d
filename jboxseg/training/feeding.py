"""Moves each step's batch to the devices. A small data set stays on an accelerator, which then cuts its own windows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
from jax import Array

from jboxseg.data.batches import Sampler
from jboxseg.training import parallel

_MEMORY_SHARE = 1 / 16
"""The share of each device's memory that the data set may take."""


class BatchSource(Protocol):
    """Batches as a pure function of the step."""

    def build_batch(self, step: int, rows: Sequence[int]) -> Any: ...

    def get_step_examples(self, step: int) -> Sequence[Any]:
        """The batch's examples, each with the `name` of its image."""


def get_memory_budget() -> float:
    """The bytes that a data set may take on each device: none on a CPU, or where processes read separate images."""
    statistics = jax.local_devices()[0].memory_stats()
    return _MEMORY_SHARE * statistics.get("bytes_limit", 0) if statistics and jax.process_count() == 1 else 0


def build_loader(source: BatchSource, rows: Sequence[int], step_count: int) -> Callable[[int], Any]:
    """Returns a thread-safe function from a step to its sharded batch, for a phase of `step_count` steps."""
    if not (
        isinstance(source, Sampler)
        and step_count * len(rows) > len(source.examples)
        and source.count_plane_bytes() <= get_memory_budget()
    ):
        return lambda step: parallel.shard_batch(source.build_batch(step, rows))
    planes = parallel.broadcast_tree(source.stack_planes())

    def load_batch(step: int) -> Any:
        batch, origins = parallel.shard_batch(source.plan_batch(step, rows))
        return batch._replace(**parallel.map_rows(_cut_windows, source.window_shape)(planes, origins))

    return load_batch


def _cut_windows(shape: tuple[int, int], planes: dict[str, Array], origins: Array) -> dict[str, Array]:
    """`origins` `[B, 3]` holds each window's image index, top row and left column."""

    def cut_window(plane: Array, origin: Array) -> Array:
        starts = (*origin, *[origin.dtype.type(0)] * (plane.ndim - 3))
        return jax.lax.dynamic_slice(plane, starts, (1, *shape, *plane.shape[3:]))[0]

    return {field: jax.vmap(functools.partial(cut_window, plane))(origins) for field, plane in planes.items()}
