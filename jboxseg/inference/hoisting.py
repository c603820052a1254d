"""Moves the operations that depend only on the weights out of a forward pass.

Casting and transposing kernels and folding batch statistics are most of the GPU kernels of a small network's pass.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

_CONSTANT, _WEIGHTS, _INPUT = range(3)
"""What a value depends on. A result has the maximum of its operands."""
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
"""The primitives that are inlined, with the parameter that holds their body."""


class _Value(NamedTuple):
    dependency: int
    array: Any
    """None if the other of the two functions computes it."""


def hoist_weight_operations(
    function: Callable[[Any, Array], Any], weights: Any, x: Any
) -> tuple[Callable[[Any], list[Array]], Callable[[list[Array], Array], Any]]:
    """Returns `prepare` and `forward`, with `forward(prepare(weights), x) == function(weights, x)` for these shapes.

    Every output of `function` must depend on `x`.
    """
    closed, output_shapes = jax.make_jaxpr(function, return_shape=True)(weights, x)
    weight_count = len(jax.tree.leaves(weights))

    def prepare(weights: Any) -> list[Array]:
        prepared = []

        def store_operand(array: Array, axes: Sequence[int]) -> None:
            prepared.append(jnp.transpose(array, axes))

        arguments = [*(_Value(_WEIGHTS, leaf) for leaf in jax.tree.leaves(weights)), _Value(_INPUT, None)]
        _evaluate_jaxpr(closed, arguments, store_operand)
        return prepared

    def forward(prepared: list[Array], x: Array) -> Any:
        remaining = iter(prepared)

        def load_operand(_: None, axes: Sequence[int]) -> Array:
            return jnp.transpose(next(remaining), [axes.index(axis) for axis in range(len(axes))])

        outputs = _evaluate_jaxpr(closed, [_Value(_WEIGHTS, None)] * weight_count + [_Value(_INPUT, x)], load_operand)
        return jax.tree.unflatten(jax.tree.structure(output_shapes), [output.array for output in outputs])

    return prepare, forward


def _evaluate_jaxpr(
    closed: core.ClosedJaxpr, arguments: Sequence[_Value], exchange: Callable[[Any, Sequence[int]], Any]
) -> list[_Value]:
    """Evaluates the equations whose operands are known. `exchange` maps each `_WEIGHTS` operand of an `_INPUT` one."""
    values: dict[Any, _Value] = dict(zip(closed.jaxpr.invars, arguments, strict=True))
    values |= {var: _Value(_CONSTANT, array) for var, array in zip(closed.jaxpr.constvars, closed.consts, strict=True)}

    def read_atom(atom: Any) -> _Value:
        return _Value(_CONSTANT, atom.val) if isinstance(atom, core.Literal) else values[atom]

    for equation in closed.jaxpr.eqns:
        operands = [read_atom(atom) for atom in equation.invars]
        if body := _CALLS.get(equation.primitive.name):
            values |= zip(equation.outvars, _evaluate_jaxpr(equation.params[body], operands, exchange), strict=True)
            continue
        dependency = max((operand.dependency for operand in operands), default=_CONSTANT)
        arrays = [
            exchange(operand.array, _get_storage_axes(equation, index))
            if (operand.dependency, dependency) == (_WEIGHTS, _INPUT)
            else operand.array
            for index, operand in enumerate(operands)
        ]
        results = [None] * len(equation.outvars)
        if all(array is not None for array in arrays):
            result = equation.primitive.bind(*arrays, **equation.params)
            results = result if equation.primitive.multiple_results else [result]
        values |= {var: _Value(dependency, array) for var, array in zip(equation.outvars, results, strict=True)}
    return [read_atom(atom) for atom in closed.jaxpr.outvars]


def _get_storage_axes(equation: core.JaxprEqn, index: int) -> Sequence[int]:
    """A convolution's kernel is stored as cuDNN reads it: output channels, window, input channels."""
    if equation.primitive.name == "conv_general_dilated" and index == 1:
        output_axis, input_axis, *window_axes = equation.params["dimension_numbers"].rhs_spec
        return [output_axis, *window_axes, input_axis]
    return range(equation.invars[index].aval.ndim)  # type: ignore[attr-defined]
