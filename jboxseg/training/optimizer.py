"""Adam with L2 added to the gradient, under one of two schedules."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jboxseg import config
from jboxseg.models.network import HEAD_LAYERS

_TRANSITION_SHARE = 0.25
"""After an `Extension`, the rate takes this share of the remaining steps to reach the new schedule."""


class Extension(NamedTuple):
    """A change of `train.steps` in a run that had already trained."""

    step: int
    """The first step after the change."""
    previous_steps: int
    """The value of `train.steps` before the change."""


def get_initial_steps(steps: int, extensions: Sequence[Extension]) -> int:
    """The value of `train.steps` that a run started with, which fixes the lengths of its phases."""
    return extensions[0].previous_steps if extensions else steps


def build_decay_schedule(train_config: config.Train, extensions: Sequence[Extension] = ()) -> optax.Schedule:
    """Rises linearly over the warm-up, then decays to zero with power 0.9.

    After each of `extensions`, it interpolates linearly from the last rate used to the schedule of the new length.
    """
    warmup = round(train_config.warmup * train_config.steps)
    peak = train_config.learning_rate
    warmup_schedule = optax.linear_schedule(peak / (warmup + 1), peak, max(warmup, 1))
    decay_schedule = optax.polynomial_schedule(peak, 0.0, 0.9, max(train_config.steps - warmup, 1))
    schedule = optax.join_schedules([warmup_schedule, decay_schedule], [warmup])
    if not extensions:
        return schedule
    *earlier, (first_step, previous_steps) = extensions
    previous = build_decay_schedule(dataclasses.replace(train_config, steps=previous_steps), earlier)
    transition_steps = max(_TRANSITION_SHARE * (train_config.steps - first_step), 1)

    def compute_rate(step: Any) -> Array:
        weight = jnp.clip((step - first_step) / transition_steps, 0, 1)
        return (1 - weight) * previous(jnp.minimum(step, first_step - 1)) + weight * schedule(step)

    return compute_rate


def _build_plateau_schedule(steps_per_epoch: int, first_step: int) -> optax.GradientTransformationExtraArgs:
    """The thesis's schedule: halve after five epochs without a lower mean loss, then wait five.

    It ignores the steps before `first_step`, since the loss on masks alone is lower than any later one.
    """
    # Optax never reduces the rate for a negative loss unless rtol is 0.
    inner = optax.contrib.reduce_on_plateau(
        factor=0.5, patience=5, cooldown=5, rtol=0.0, atol=1e-6, accumulation_size=steps_per_epoch
    )

    def update(updates: Any, state: Any, params: Any = None, *, value: Array, step: Array) -> tuple[Any, Any]:
        updates, new_state = inner.update(updates, state, params, value=value)
        return updates, jax.tree.map(lambda new, old: jnp.where(step >= first_step, new, old), new_state, state)

    return optax.GradientTransformationExtraArgs(inner.init, update)  # type: ignore[arg-type]


def get_parameter_group(module_name: str) -> str:
    """The group of a top-level module. Parameters of one group get the same learning rate."""
    return "head" if module_name in HEAD_LAYERS else "body"


def _select_head(params: Any) -> Any:
    return jax.tree.map_with_path(lambda path, _: get_parameter_group(path[0].key) == "head", params)


def build_optimizer(
    train_config: config.Train, steps_per_epoch: int, masks_first: int, extensions: Sequence[Extension] = ()
) -> optax.GradientTransformationExtraArgs:
    """`update` takes the loss as `value`, and `step`. The order of the chain is part of the checkpoint format."""
    plateau = train_config.schedule == "plateau"
    return optax.chain(
        optax.add_decayed_weights(train_config.weight_decay),
        optax.adam(train_config.learning_rate if plateau else build_decay_schedule(train_config, extensions)),
        # Adam moves a weight by about its rate each step, and the last layer has only 16 inputs. At the common
        # rate, logits and variances would need thousands of steps to grow.
        optax.masked(optax.scale(train_config.head_rate), _select_head),
        _build_plateau_schedule(steps_per_epoch, masks_first) if plateau else optax.identity(),
    )


def get_learning_rate(
    train_config: config.Train, state: Any, step: Array, extensions: Sequence[Extension] = ()
) -> Array:
    """The rate that the update at `step` uses."""
    if train_config.schedule == "plateau":
        return train_config.learning_rate * state[-1].scale
    return jnp.asarray(build_decay_schedule(train_config, extensions)(step))
