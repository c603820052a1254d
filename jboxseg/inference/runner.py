"""Runs a network on batches and tiles, on all local devices."""

import contextlib
import functools
import itertools
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jboxseg.inference import tiling
from jboxseg.inference.hoisting import hoist_weight_operations
from jboxseg.inference.model_files import ModelMetadata, compute_variable_shapes
from jboxseg.inference.reductions import compute_labels
from jboxseg.ops import augment, platform, runtime
from jboxseg.structures.batch import MEAN_COLOR
from jboxseg.structures.image_size import Size

_CPU_BATCH_PIXELS = 1 << 18
"""Small enough for a CPU's caches."""
_ACCELERATOR_BATCH_PIXELS = 1 << 21
"""Large enough to occupy a GPU, and small enough that a call of a few images has transfers to overlap."""
_PASSES_PER_DEVICE = 2
"""One pass computes while the other transfers."""
_PREPARED_SHAPES_PER_DEVICE = 8
"""Each holds a copy of the weights. Preparing them again takes less time than a pass."""


class Tile(NamedTuple):
    """The results of one pass. They are on the device, and include the padding."""

    images: slice
    rows: tiling.Span
    columns: tiling.Span
    labels: Array
    outputs: Array

    def copy_core(self, source: Array, target: np.ndarray) -> None:
        """Copies from `[batch, ...]` at the tile's padded size to `[N, ...]` at the images' working size."""
        window = target[self.images, self.rows.write, self.columns.write]
        window[:] = np.asarray(source)[: len(window), self.rows.core, self.columns.core]


def apply_network(metadata: ModelMetadata, variables: dict[str, Any], pixels: Array, dtype: Any = jnp.float32) -> Array:
    """The network's float32 output tensor for RGB pixels `[N, H, W, 3]` from 0 to 255."""
    centred = pixels - jnp.asarray(MEAN_COLOR, jnp.float32)[None, None, None]
    x = augment.standardize_colors(centred, metadata.architecture_spec.normalization)
    with runtime.use_precision(dtype):
        return jnp.float32(metadata.build_network().apply(variables, platform.materialize(x.astype(dtype))))


class ForwardPass(NamedTuple):
    prepare_weights: Callable[[dict[str, Any]], Any]
    apply: jax.stages.Wrapped
    """From the prepared weights and uint8 pixels to the labels and the output tensor."""


@functools.cache
def build_forward_pass(metadata: ModelMetadata, dtype: Any, hoisted_shape: tuple[int, ...] | None) -> ForwardPass:
    """With `hoisted_shape`, the pass takes only such pixels, and `prepare_weights` does all work that it can."""

    def forward(variables: dict[str, Any], pixels: Array) -> tuple[Array, Array]:
        outputs = platform.materialize(apply_network(metadata, variables, pixels, dtype))
        return compute_labels(metadata.output_layout.split_tensor(outputs).logits), outputs

    if hoisted_shape is None:
        return ForwardPass(lambda variables: variables, jax.jit(forward, compiler_options=platform.compiler_options()))
    pixels = jax.ShapeDtypeStruct(hoisted_shape, jnp.uint8)
    prepare, apply = hoist_weight_operations(forward, compute_variable_shapes(metadata), pixels)
    return ForwardPass(jax.jit(prepare), jax.jit(apply, compiler_options=platform.compiler_options()))


class NetworkRunner:
    """A thread-safe pool of devices. A device receives the weights when it is first used."""

    def __init__(
        self, metadata: ModelMetadata, variables: dict[str, Any], dtype: Any, devices: Sequence[jax.Device] = ()
    ) -> None:
        is_cpu = jax.default_backend() == "cpu"
        # CPU devices share their cores, so a second one would only add compilations.
        devices = devices or jax.local_devices()[: 1 if is_cpu else None]
        self.variables = jax.device_put(variables, devices[0])
        self._passes: dict[tuple[jax.Device, tuple[int, ...]], Callable[[np.ndarray], tuple[Array, Array]]] = {}
        self._max_pass_count = _PREPARED_SHAPES_PER_DEVICE * len(devices)
        self._variables_by_device = {devices[0]: self.variables}
        self._build_pass = functools.partial(build_forward_pass, metadata, dtype)
        self._is_hoisted = platform.use_gpu_forms()
        self._repeats_border = metadata.architecture_spec.repeats_border
        self._batch_pixels = _CPU_BATCH_PIXELS if is_cpu else _ACCELERATOR_BATCH_PIXELS
        self._compilation_lock = threading.Lock()
        # Last in, first out: sequential calls stay on one device.
        self._idle_devices: queue.LifoQueue[jax.Device] = queue.LifoQueue()
        for device in reversed([*devices] * _PASSES_PER_DEVICE):
            self._idle_devices.put(device)
        self._executor = ThreadPoolExecutor(self._idle_devices.qsize())

    @contextlib.contextmanager
    def start_pass(self, pixels: np.ndarray) -> Iterator[tuple[Array, Array]]:
        """Yields the labels and the output tensor for `[N, h, w, 3]`, and reserves their device until the exit."""
        device = self._idle_devices.get()
        try:
            yield (self._passes.get((device, pixels.shape)) or self._prepare_pass(device, pixels))(pixels)
        finally:
            self._idle_devices.put(device)

    def _prepare_pass(self, device: jax.Device, pixels: np.ndarray) -> Callable[[np.ndarray], tuple[Array, Array]]:
        with self._compilation_lock:  # Otherwise every thread would compile the same shape.
            if device not in self._variables_by_device:
                self._variables_by_device[device] = jax.device_put(self.variables, device)
            if (key := (device, pixels.shape)) not in self._passes:
                if len(self._passes) == self._max_pass_count:
                    del self._passes[next(iter(self._passes))]
                forward_pass = self._build_pass(pixels.shape if self._is_hoisted else None)
                weights = forward_pass.prepare_weights(self._variables_by_device[device])
                forward_pass.apply.lower(weights, pixels).compile()
                self._passes[key] = functools.partial(forward_pass.apply, weights)
            return self._passes[key]

    def process_tiles(self, batch: np.ndarray, output_size: Size, process_tile: Callable[[Tile], None]) -> None:
        """Calls `process_tile` for each tile of `batch`, `[N, h, w, 3]` at the working size, from several threads."""
        count, height, width, _ = batch.shape
        # Powers of two, so that few batch sizes are compiled.
        max_batch_size = 1 << max(0, (self._batch_pixels // max(height * width, 64 * 64)).bit_length() - 1)
        batch_size = min(max_batch_size, 1 << (count - 1).bit_length())

        def run_job(job: tuple[int, tiling.Span, tiling.Span]) -> None:
            start, rows, columns = job
            images = slice(start, start + batch_size)
            pixels = tiling.pad_tiles(batch[images, rows.read, columns.read], batch_size, self._repeats_border)
            with self.start_pass(pixels) as results:
                process_tile(Tile(images, rows, columns, *results))

        jobs = list(
            itertools.product(range(0, count, batch_size), *map(tiling.split_axis, (height, width), output_size))
        )
        list(self._executor.map(run_job, jobs) if len(jobs) > 1 else map(run_job, jobs))
