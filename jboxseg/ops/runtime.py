"""Configures JAX: the compilation cache, the allocator and the precision of matrix products."""

import contextlib
import functools
import logging
import shutil
from typing import Any

import jax
import jax.numpy as jnp

from jboxseg.io.files import get_cache_directory
from jboxseg.ops import platform

log = logging.getLogger(__name__)


@functools.cache
def configure_runtime() -> None:
    """Enables the persistent compilation cache, unless one is configured, and tunes the allocator."""
    platform.keep_freed_memory()
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(get_cache_directory() / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


@functools.cache
def check_devices() -> None:
    if jax.default_backend() == "cpu" and shutil.which("nvidia-smi"):
        log.warning("JAX is using the CPU. If this machine has an NVIDIA GPU: pip install -U 'jax[cuda13]'.")


def use_precision(dtype: Any) -> contextlib.AbstractContextManager[Any]:
    """Returns the context in which to trace a network whose activations have `dtype`.

    By default a GPU multiplies float32 operands as TF32, and a TPU as bfloat16. Within the context they do not.
    """
    if dtype == jnp.float32 and not platform.use_cpu_forms():
        return jax.default_matmul_precision("highest")
    return contextlib.nullcontext()
