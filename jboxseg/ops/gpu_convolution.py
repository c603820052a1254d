"""Convolution forms whose gradients XLA matches to cuDNN's kernels.

For a dilated or transposed convolution, XLA computes the kernel's gradient as a forward convolution whose window
is the whole feature map, which is many times slower. These forms use only undilated forward convolutions.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jboxseg.ops.patches import Pair, matmul

_LAYOUT = ("NHWC", "HWIO", "NHWC")
_MIN_CHANNELS = 64
"""cuDNN's kernels work on tiles of this many channels, so narrower layers are folded to this width."""


def plain_conv(x: Array, kernel: Array, stride: int = 1, dilation: Pair = (1, 1)) -> Array:
    """The textbook form of `convolution.conv`."""
    padding = [((k - 1) // 2 * d,) * 2 for k, d in zip(kernel.shape[:2], dilation, strict=True)]
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, None, dilation, _LAYOUT)


def depth_to_space(x: Array, factor: int = 2) -> Array:
    """`[N, H, W, factor² C]` to `[N, factor H, factor W, C]`. Channels are ordered by row, column and `C`."""
    n, h, w, c = x.shape
    return x.reshape(n, h, w, factor, c // factor).swapaxes(2, 3).reshape(n, factor * h, factor * w, -1)


def conv(x: Array, kernel: Array, stride: int, dilation: Pair) -> Array:
    kh, kw = kernel.shape[:2]
    dilation = (dilation[0] if kh > 1 else 1, dilation[1] if kw > 1 else 1)
    if dilation != (1, 1):
        assert stride == 1, "a dilated convolution must have stride 1"
        return _conv_dilated_1d(x, kernel, dilation) if 1 in (kh, kw) else _conv_space_to_batch(x, kernel, dilation)
    factor = math.gcd(max(1, _MIN_CHANNELS // max(kernel.shape[2:])), x.shape[2] // stride)
    return _conv_narrow(x, kernel, stride, factor) if factor > 1 else plain_conv(x, kernel, stride)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _conv_narrow(x: Array, kernel: Array, stride: int, factor: int) -> Array:
    """Only the gradients are folded. After a folded forward pass, XLA broadcasts the bias to a whole feature map."""
    return plain_conv(x, kernel, stride)


_conv_narrow.defvjp(
    lambda x, kernel, stride, factor: (plain_conv(x, kernel, stride), (x, kernel)),
    lambda stride, factor, inputs, grad: jax.vjp(functools.partial(_conv_folded, stride, factor), *inputs)[1](grad),
)


def _conv_folded(stride: int, factor: int, x: Array, kernel: Array) -> Array:
    """Treats `factor` adjacent output columns, and the input columns under them, as one pixel. No data moves."""
    (n, h, w, c), (kh, kw) = x.shape, kernel.shape[:2]
    span, centre = factor * stride, (kw - 1) // 2
    before, after = -(-centre // span), (span - stride + kw - 1 - centre) // span
    # Output column q of a pixel reads the input columns from q * stride - centre on.
    width, starts = (before + 1 + after) * span, [before * span + q * stride - centre for q in range(factor)]
    bands = [jnp.pad(kernel, [(0, 0), (start, width - kw - start), (0, 0), (0, 0)]) for start in starts]
    banded = jnp.concatenate(bands, -1).reshape(kh, width // span, span * c, -1)
    padding = [((kh - 1) // 2,) * 2, (before, after)]
    y = lax.conv_general_dilated(x.reshape(n, h, w // span, -1), banded, (stride, 1), padding, None, None, _LAYOUT)
    return y.reshape(n, h // stride, w // stride, -1)


def _conv_dilated_1d(x: Array, kernel: Array, dilation: Pair) -> Array:
    """Reshapes the dilated axis to `[length / rate, rate]`, so that the taps are adjacent rows. No data moves."""
    axis, rate = (1, dilation[0]) if dilation[0] > 1 else (2, dilation[1])
    length = x.shape[axis]
    x = jnp.pad(x, [(0, -length % rate if index == axis else 0) for index in range(4)])
    rows = x.reshape(math.prod(x.shape[:axis]), x.shape[axis] // rate, -1, x.shape[-1])
    y = plain_conv(rows, kernel.reshape(-1, 1, *kernel.shape[2:]))
    return lax.slice_in_dim(y.reshape(*x.shape[:3], -1), 0, length, axis=axis)


def _conv_space_to_batch(x: Array, kernel: Array, dilation: Pair) -> Array:
    """Convolves each of the interleaved subgrids as an image of its own."""
    (n, h, w, c), (dy, dx) = x.shape, dilation
    x = jnp.pad(x, [(0, 0), (0, -h % dy), (0, -w % dx), (0, 0)])
    rows, columns = x.shape[1] // dy, x.shape[2] // dx
    subgrids = x.reshape(n, rows, dy, columns, dx, c).transpose(0, 2, 4, 1, 3, 5).reshape(-1, rows, columns, c)
    y = plain_conv(subgrids, kernel).reshape(n, dy, dx, rows, columns, -1)
    return y.transpose(0, 3, 1, 4, 2, 5).reshape(n, rows * dy, columns * dx, -1)[:, :h, :w]


def conv_transpose(x: Array, kernel: Array) -> Array:
    """A stride-1 convolution to the four output phases, then depth-to-space. `kernel` is `[k, k, O, I]`, k 2 or 3."""
    size, _, output_channels, input_channels = kernel.shape
    if size == 2:
        return depth_to_space(matmul(x, jnp.moveaxis(kernel, -1, 0)))
    # Output row 2 i + p reads input row i + d through tap 1 + p - 2 d, which for d = 1, p = 0 does not exist.
    taps = jnp.pad(kernel, [(1, 0), (1, 0), (0, 0), (0, 0)]).reshape(2, 2, 2, 2, output_channels, input_channels)
    taps = taps[::-1, :, ::-1].transpose(0, 2, 5, 1, 3, 4).reshape(2, 2, input_channels, -1)
    return depth_to_space(lax.conv_general_dilated(x, taps, (1, 1), [(0, 1)] * 2, None, None, _LAYOUT))
