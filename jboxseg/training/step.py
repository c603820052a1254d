"""One training step, as one device sees it. The task supplies the network's inputs and the loss."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

from jboxseg import config
from jboxseg.losses.plain import Terms
from jboxseg.models.network import SHARED
from jboxseg.ops.platform import materialize, update_if, use_gpu_forms
from jboxseg.ops.random import make_row_keys
from jboxseg.ops.runtime import use_precision
from jboxseg.structures.statistics import Mean
from jboxseg.tasks.task import LossInputs, Task
from jboxseg.training import optimizer, packing, parallel
from jboxseg.training.optimizer import Extension
from jboxseg.training.state import TrainState, Variables, select_mutable, select_trainable

_TEACHER_DECAY = 0.99


class _Contribution(NamedTuple):
    """The values of which each device holds a summand."""

    loss: Array
    metrics: Terms
    gradients: Any


@dataclass(frozen=True)
class Trainer:
    model: nn.Module
    task: Task
    optimizer: optax.GradientTransformationExtraArgs
    train_config: config.Train
    dtype: Any
    extensions: tuple[Extension, ...] = ()
    """The changes of `train.steps` since the run started."""
    get_parameter_group: Callable[[tuple[str, ...]], str] = lambda path: optimizer.get_parameter_group(path[0])
    """Maps a parameter's path to its group, all of whose members `optimizer` must treat alike."""

    def create_state(self, variables: Variables, key: Array) -> TrainState:
        zero = jnp.zeros((), jnp.int32)
        teacher = select_trainable(variables) if self.task.has_teacher else None
        return TrainState(zero, key, variables, self.optimizer.init(variables["params"]), teacher, zero)

    def pack_state(self, state: TrainState) -> TrainState:
        """Returns `state` in the layout that `step` runs fastest on. `packing.unpack` inverts it."""
        if use_gpu_forms():
            for collection in select_trainable(state.variables).values():
                state = packing.pack(state, collection, self.get_parameter_group)
        return state

    def step(self, state: TrainState, batch: Any) -> tuple[TrainState, Terms]:
        """Returns the next state, and the loss terms and metrics summed over all devices."""
        compute = self._compute_gradients if self.train_config.accumulate == 1 else self._accumulate_gradients
        with use_precision(self.dtype):
            local, statistics = compute(packing.unpack(state), batch, jax.random.fold_in(state.key, state.step))
        params = state.variables["params"]
        local = local._replace(gradients=packing.pack_like(params, local.gradients))
        statistics = packing.pack_like(select_mutable(state.variables), statistics)
        loss, metrics, gradients = materialize(parallel.sum_over_devices(local))

        def update() -> tuple[Variables, Any]:
            updates, moments = self.optimizer.update(gradients, state.optimizer, params, value=loss, step=state.step)
            return statistics | {"params": optax.apply_updates(params, updates)}, moments

        # A sum is not finite if any of its terms is not.
        sums = jnp.stack([x.sum() for x in jax.tree.leaves((loss, gradients, statistics))])
        is_finite = materialize(jnp.isfinite(sums).all())
        updated, moments = update_if(is_finite, update, (select_trainable(state.variables), state.optimizer))
        teacher = state.teacher
        if teacher is not None:
            teacher = optax.incremental_update(updated, teacher, jnp.maximum(1 - _TEACHER_DECAY, 1 / (state.step + 1)))

        one = jnp.ones(())
        metrics = jax.tree.map(lambda x: jnp.where(is_finite, x, 0), metrics | {"loss": Mean(loss, one)})
        metrics["learning_rate"] = Mean(
            optimizer.get_learning_rate(self.train_config, state.optimizer, state.step, self.extensions), one
        )
        skipped = jnp.where(is_finite, 0, state.skipped + 1)
        metrics["skipped"] = Mean(skipped.astype(jnp.float32), one)
        return TrainState(state.step + 1, state.key, state.variables | updated, moments, teacher, skipped), metrics

    def _compute_gradients(self, state: TrainState, batch: Any, key: Array) -> tuple[_Contribution, Variables]:
        """Returns this device's contribution, and the collections that the forward pass updated."""
        dropout_key, loss_key = jax.random.split(key)
        keys = make_row_keys(loss_key, len(batch.image), parallel.get_axis_name())
        augmented = self.task.prepare_batch(batch, keys)
        progress = jnp.minimum(state.step / optimizer.get_initial_steps(self.train_config.steps, self.extensions), 1)

        def apply_model(variables: Variables, image: Array, **options: Any) -> tuple[Any, Variables]:
            outputs, updated = self.model.apply(variables, image.astype(self.dtype), *augmented.prompts, **options)
            return self.task.name_outputs(materialize(jax.tree.map(jnp.float32, outputs))), dict(updated)

        teacher_outputs, shared = None, dict[str, Any]()
        if state.teacher is not None:
            teacher_outputs, shared = apply_model(state.variables | state.teacher, augmented.clean, mutable=SHARED)

        def compute_loss(params: Any) -> tuple[Array, tuple[Terms, Variables]]:
            outputs, statistics = apply_model(
                state.variables | shared | {"params": params},
                augmented.image,
                train=True,
                mutable=list(select_mutable(state.variables)),
                rngs={"dropout": dropout_key},
            )
            inputs = LossInputs(outputs, augmented.clean, augmented.targets, keys, progress, teacher_outputs)
            terms = self.task.compute_loss(inputs)
            # Dividing by the count over all devices makes the sum of the devices' gradients that of the global mean.
            means = [term.total / jnp.maximum(parallel.sum_over_devices(term.count), 1) for term in terms.values()]
            metrics = {f"loss/{name}": term for name, term in terms.items()}
            return jnp.stack(means).sum(), (metrics | self.task.compute_metrics(outputs, augmented.targets), statistics)

        differentiate = jax.value_and_grad(compute_loss, has_aux=True)
        (loss, (metrics, statistics)), gradients = differentiate(state.variables["params"])
        return _Contribution(loss, metrics, gradients), statistics

    def _accumulate_gradients(self, state: TrainState, batch: Any, key: Array) -> tuple[_Contribution, Variables]:
        """Averages `_compute_gradients` over `train.accumulate` microbatches, in sequence.

        Microbatch i holds the rows i, i + accumulate, ... of the global batch, for any device count.
        """
        count = self.train_config.accumulate
        microbatches = jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), batch)
        compute = jax.jit(self._compute_gradients)  # Traced once, for its shapes and for the scan.

        def add_microbatch(carry: Any, arguments: tuple[Any, Array]) -> tuple[Any, None]:
            mean, statistics = carry
            part, statistics = compute(dataclasses.replace(state, variables=state.variables | statistics), *arguments)
            return (jax.tree.map(lambda total, x: total + x / count, mean, part), statistics), None

        keys = jax.random.split(key, count)
        shapes, _ = jax.eval_shape(compute, state, *jax.tree.map(lambda x: x[0], (microbatches, keys)))
        initial = jax.tree.map(jnp.zeros_like, shapes), select_mutable(state.variables)
        return jax.lax.scan(add_microbatch, initial, (microbatches, keys))[0]
