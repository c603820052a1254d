"""Convolution, pooling and upsampling, each in the form that is fastest on the platform: CPU, GPU or plain.

Windows are centred as in PyTorch with `padding=(k - 1) // 2`, so outputs are the input's size over the
stride, which must divide it.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jboxseg.ops import gpu_convolution, patches, winograd
from jboxseg.ops.gpu_convolution import depth_to_space as depth_to_space
from jboxseg.ops.patches import Pair
from jboxseg.ops.platform import use_cpu_forms, use_gpu_forms

_LAYOUT = ("NHWC", "HWIO", "NHWC")


@functools.partial(jax.jit, static_argnames=("stride", "dilation"))
def conv(x: Array, kernel: Array, *, stride: int = 1, dilation: Pair = (1, 1)) -> Array:
    """Convolves `x` `[N, H, W, I]` with `kernel` `[kh, kw, I, O]`."""
    kh, kw, channels, _ = kernel.shape
    if use_gpu_forms():
        return gpu_convolution.conv(x, kernel, stride, dilation)
    if not use_cpu_forms():
        return gpu_convolution.plain_conv(x, kernel, stride, dilation)
    # With fewer pixels than channels, rearranging the kernel costs more than it saves.
    if stride > 1 or x.size // channels < channels:
        return patches.matmul(patches.patches(x, (kh, kw), stride, dilation), kernel)
    # A tap that reaches past the whole image only ever sees padding.
    if kh == 3 and dilation[0] >= x.shape[1]:
        return conv(x, kernel[1:2], dilation=dilation)
    # Winograd's transforms amplify rounding errors about tenfold, which bfloat16 has no precision for.
    if x.dtype != jnp.bfloat16 and winograd.fits(x.shape, (kh, kw), dilation):
        return winograd.conv(x, kernel, dilation)
    return patches.conv(x, kernel, dilation)


@jax.jit
def conv_transpose(x: Array, kernel: Array) -> Array:
    """Doubles height and width: the adjoint of `conv(·, kernel, stride=2)`, for `kernel` `[k, k, O, I]`."""
    k = kernel.shape[0]
    if use_gpu_forms():
        return gpu_convolution.conv_transpose(x, kernel)
    if not use_cpu_forms():
        padding = [(k // 2, k - 1)] * 2
        return lax.conv_general_dilated(x, patches.adjoint(kernel), (1, 1), padding, (2, 2), None, _LAYOUT)
    return _scatter_patches(patches.matmul(x, jnp.moveaxis(kernel, -1, 0)), k)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _scatter_patches(contributions: Array, k: int) -> Array:
    """The adjoint of `patches(·, (k, k), 2)`."""
    n, h, w, _ = contributions.shape
    taps = iter(jnp.split(contributions, k * k, axis=-1))
    offsets = [divmod(tap - (k - 1) // 2, 2) for tap in range(k)]
    phases: list[list[list[Array]]] = [[[], []], [[], []]]
    for dy, i in offsets:
        for dx, j in offsets:
            phases[i][j].append(patches.shift(next(taps), {1: -dy, 2: -dx}))
    rows = [jnp.concatenate([functools.reduce(jnp.add, terms) for terms in row], axis=-1) for row in phases]
    return jnp.stack(rows, axis=2).reshape(n, 2 * h, 2 * w, -1)


_scatter_patches.defvjp(
    lambda contributions, k: (_scatter_patches(contributions, k), None),
    lambda k, _, grad: (patches.patches(grad, (k, k), 2),),
)


@functools.partial(jax.jit, static_argnames="size")
def max_pool(x: Array, size: int) -> Array:
    """The maximum over `size` x `size` windows, with stride 2."""
    if use_cpu_forms() or use_gpu_forms():
        return _max_pool(x, size)
    pad = ((size - 1) // 2,) * 2
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, size, size, 1), (1, 2, 2, 1), ((0, 0), pad, pad, (0, 0)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _max_pool(x: Array, size: int) -> Array:
    return functools.reduce(jnp.maximum, patches.windows(x, (size, size), 2, fill=-jnp.inf))


def _max_pool_forward(x: Array, size: int) -> tuple[Array, Array]:
    y = _max_pool(x, size)
    argmax = jnp.zeros(y.shape, x.dtype)
    for tap, view in reversed(list(enumerate(patches.windows(x, (size, size), 2, fill=-jnp.inf)))):
        argmax = jnp.where(view == y, tap, argmax)
    return y, argmax


def _max_pool_backward(size: int, argmax: Array, grad: Array) -> tuple[Array]:
    contributions = [jnp.where(argmax == tap, grad, 0) for tap in range(size * size)]
    return (_scatter_patches(jnp.concatenate(contributions, axis=-1), size),)


_max_pool.defvjp(_max_pool_forward, _max_pool_backward)


@functools.partial(jax.jit, static_argnums=1)
def upsample(x: Array, factor: int = 2) -> Array:
    """Multiplies height and width bilinearly, with pixel centres at half-integers."""
    return jax.image.resize(x, (x.shape[0], factor * x.shape[1], factor * x.shape[2], x.shape[3]), "bilinear")
