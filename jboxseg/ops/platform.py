"""What depends on the device: the form of a layer, its precision, and compiler options."""

import ctypes
import functools
import os
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jboxseg.errors import UserError

plain_forms = jax.make_user_context(False)
"""Under `with plain_forms(True):` every layer is its textbook `jax.lax` call, on any device."""


platform_forms = jax.make_user_context("")
"""Under `with platform_forms("gpu"):` layers take that platform's form, on any device."""


def _get_form() -> str:
    return "plain" if plain_forms.value else platform_forms.value or jax.default_backend()


def use_cpu_forms() -> bool:
    return _get_form() == "cpu"


def use_gpu_forms() -> bool:
    return _get_form() == "gpu"


def compute_dtype(precision: str) -> Any:
    """The type of activations. `auto` is `JBOXSEG_PRECISION`, or else bfloat16 where the device multiplies it."""
    if precision == "auto":
        precision = os.environ.get("JBOXSEG_PRECISION") or ("bfloat16" if has_bfloat16() else "float32")
    if precision not in ("float32", "bfloat16"):
        raise UserError(f"JBOXSEG_PRECISION and precision must be float32 or bfloat16, got {precision!r}.")
    return jnp.dtype(precision)


@functools.cache
def has_bfloat16() -> bool:
    """True on a TPU, on GPUs from Ampere on, and under Linux on x86 processors with AVX-512 BF16."""
    device = jax.devices()[0]
    if device.platform == "cpu":
        return platform.system() == "Linux" and "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    return not str(getattr(device, "compute_capability", "")).startswith(("5.", "6.", "7."))


def materialize[T](x: T) -> T:
    """On the CPU, computes `x` once. XLA would otherwise recompute its elementwise producers in every consumer."""
    return jax.lax.optimization_barrier(x) if use_cpu_forms() else x


def update_if[T](condition: jax.Array, update: Callable[[], T], old: T) -> T:
    """`update()` or else `old`. A select makes XLA copy every buffer on the CPU; a branch would stall a GPU."""
    if use_cpu_forms():
        return jax.lax.cond(condition, update, lambda: old)
    return jax.tree.map(lambda new, previous: jnp.where(condition, new, previous), update(), old)


def compiler_options() -> dict[str, Any]:
    """Options for `jax.jit` or `Lowered.compile`. By default XLA drops `materialize` before it fuses."""
    return {"xla_disable_hlo_passes": "cse_barrier_expander"} if use_cpu_forms() else {}


def keep_freed_memory() -> None:
    """Tells glibc to reuse large blocks instead of returning them to the kernel.

    XLA's CPU runtime allocates all of a step's activations on every call. By default each such block
    is a fresh mapping, and the step then spends much of its time in page faults. Call this before JAX
    starts its threads, which otherwise get arenas that cannot hold large blocks.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for parameter, value in ((trim_threshold, -1), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(parameter, value)


def release_freed_memory() -> None:
    """Returns the blocks that `keep_freed_memory` retains to the kernel. The next stage needs other block sizes."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
