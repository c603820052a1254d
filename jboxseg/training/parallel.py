"""Data parallelism. Only this file knows `jax.pmap` and that state is replicated."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jboxseg.ops.platform import compiler_options

_AXIS = "devices"


def get_axis_name() -> str | None:
    """The axis of collectives inside the step. It is None for one device, which avoids the collectives' copies."""
    return _AXIS if jax.device_count() > 1 else None


def sum_over_devices[T](tree: T) -> T:
    """Inside the step, the sum over all devices."""
    return jax.lax.psum(tree, _AXIS) if get_axis_name() else tree


@functools.cache
def _build_mesh() -> Mesh:
    """All devices, in pmap's order: process by process."""
    devices = [device for process in range(jax.process_count()) for device in jax.local_devices(process)]
    return Mesh(np.array(devices), (_AXIS,))


def _put_on_devices[T](tree: T, split: Callable[[np.ndarray, int], np.ndarray]) -> T:
    local = jax.tree.map(lambda x: split(np.asarray(x), jax.local_device_count()), tree)
    sharding = NamedSharding(_build_mesh(), PartitionSpec(_AXIS))
    if jax.process_count() == 1:
        return jax.device_put(local, sharding)
    return jax.make_array_from_process_local_data(sharding, local)


def replicate_tree[T](tree: T) -> T:
    # The copy keeps a donated CPU buffer from being the caller's own array.
    return _put_on_devices(tree, lambda x, n: np.repeat(x[None], n, axis=0))


def shard_batch[T](batch: T) -> T:
    """Splits this process's rows of a batch over its devices, in order."""
    return _put_on_devices(batch, lambda x, n: x.reshape(n, -1, *x.shape[1:]))


def broadcast_tree[T](tree: T) -> T:
    """Copies `tree` to each device of a single process, without the leading axis that `replicate_tree` adds."""
    return jax.device_put(tree, NamedSharding(_build_mesh(), PartitionSpec()))


@functools.cache
def map_rows(function: Callable[..., Any], *static_arguments: Any) -> Callable[..., Any]:
    """Jits `function(*static_arguments, shared, rows)` over a `broadcast_tree` and a `shard_batch`."""
    mapped = jax.vmap(functools.partial(function, *static_arguments), (None, 0))
    return jax.jit(mapped, out_shardings=NamedSharding(_build_mesh(), PartitionSpec(_AXIS)))


def copy_to_host[T](tree: T) -> T:
    """One copy of a replicated tree, as NumPy arrays of its own. Waits for the devices."""
    first = jax.device_get(jax.tree.map(lambda x: x.addressable_data(0), tree))
    return jax.tree.map(lambda x: np.array(x[0]), first)


def compile_step(step: Callable[..., Any], state: Any, batch: Any) -> Callable[..., Any]:
    """Compiles `step(state, batch)` for all devices, once, donating the state. Other shapes are an error."""
    # pmap is lowered on each process's own part, and the executable then takes the global arrays.
    local = multihost_utils.global_array_to_host_local_array((state, batch), _build_mesh(), PartitionSpec(_AXIS))
    return jax.pmap(step, _AXIS, donate_argnums=0).lower(*local).compile(compiler_options())


def describe_devices() -> str:
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}"
