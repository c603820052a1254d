"""How fast a step could be: its unavoidable memory traffic and arithmetic, at this device's measured peaks."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks.timing import measure_median_times
from jboxseg import models
from jboxseg.models.layers import Conv, ConvTranspose


def measure_lower_bounds(model: str, shape: tuple[int, ...], dtype: Any, passes: int) -> dict[str, float]:
    """Seconds if each convolution moved its input and output once a pass, or did only its direct arithmetic.

    Prediction is one pass and training three.
    """
    byte_count = operations = 0

    def count_layer(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        nonlocal byte_count, operations
        y, layer = call(*args, **kwargs), context.module
        if isinstance(layer, Conv | ConvTranspose) and context.method_name == "__call__":
            x = args[0]
            byte_count += (x.size + y.size) * jnp.dtype(dtype).itemsize
            if isinstance(layer, Conv):
                operations += 2 * y.size * x.shape[-1] * layer.size[0] * layer.size[1]
            else:
                operations += 2 * x.size * y.shape[-1] * layer.size**2
        return y

    with nn.intercept_methods(count_layer):
        jax.eval_shape(models.architecture(model).build(2).init, jax.random.key(0), jax.ShapeDtypeStruct(shape, dtype))

    side = 2048 if jax.default_backend() == "cpu" else 8192
    buffer, square = jnp.zeros(2**27), jnp.ones((side, side), dtype)
    increment, product = jax.jit(lambda x: x + 1, donate_argnums=0), jax.jit(lambda x: x @ x)

    def stream_memory(calls: int) -> None:
        nonlocal buffer
        for _ in range(calls):
            buffer = increment(buffer)
        buffer.block_until_ready()

    def multiply_matrices(calls: int) -> None:
        for _ in range(calls):
            result = product(square)
        result.block_until_ready()

    peak = measure_median_times({"stream": stream_memory, "multiply": multiply_matrices}, 3, 0.2)
    return {
        "lower bound: memory": passes * byte_count / (2 * buffer.nbytes / peak["stream"]),
        "lower bound: direct arithmetic": passes * operations / (2 * side**3 / peak["multiply"]),
    }
