"""The trainer and the initial weights with which the crop network is fine-tuned."""

from typing import Any

import jax
import numpy as np
import optax

from jboxseg import config
from jboxseg.labeller.published import PublishedWeights, compute_parameter_shapes
from jboxseg.models.box_segmenter import BoxSegmenter
from jboxseg.ops import platform
from jboxseg.tasks.box_masks import BoxMasks
from jboxseg.training.optimizer import build_decay_schedule
from jboxseg.training.state import TrainState
from jboxseg.training.step import Trainer

_ADAPTED_FRACTION = 0.5
_RATE_FACTORS = {"encoder": 0.15, "head": 15.0, "decoder": 1.0}
"""Each parameter group's learning rate, relative to `labeller.learning_rate`."""


def _get_parameter_group(path: tuple[str, ...]) -> str:
    if path[0] != "sam":
        return path[0]
    return "encoder" if path[1] == "encoder" and not path[2].startswith("neck") else "decoder"


def _scale_groups(updates: Any, params: Any = None) -> Any:
    return jax.tree.map_with_path(
        lambda path, update: update * _RATE_FACTORS[_get_parameter_group(tuple(key.key for key in path))], updates
    )


def build_trainer(labeller_config: config.Labeller, precision: str) -> Trainer:
    """`labeller_config` must have no automatic value left."""
    train_config = config.Train(
        steps=labeller_config.steps,
        batch_size=labeller_config.batch_size,
        learning_rate=labeller_config.learning_rate,
    )
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adam(build_decay_schedule(train_config), b2=0.99),
        optax.stateless(_scale_groups),
    )
    model, dtype = BoxSegmenter(labeller_config.size), platform.compute_dtype(precision)
    return Trainer(model, BoxMasks(), optimizer, train_config, dtype, get_parameter_group=_get_parameter_group)


def create_initial_params(published: PublishedWeights, seed: int) -> dict[str, Any]:
    """SAM's published weights under a random head whose output is zero."""
    rng = np.random.default_rng(seed)

    def initialize_leaf(path: Any, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        deviation = np.prod(leaf.shape[:-1]) ** -0.5 if path[-1].key == "kernel" else 0
        return rng.normal(0, deviation, leaf.shape).astype(np.float32)

    head = jax.tree.map_with_path(initialize_leaf, compute_parameter_shapes(published.size)["head"])
    return {"sam": published.params, "head": head}


def interpolate_params(adapted: dict[str, Any], published: PublishedWeights) -> dict[str, Any]:
    """Moves fine-tuned parameters back towards the initial ones (WiSE-FT: Wortsman et al., CVPR 2022).

    Fine-tuning on a few images forgets the kinds of object that they lack. This restores most of them, at no cost in
    inference. The head's hidden layers started at random, so only its output layer, which started at zero, is scaled.
    """
    sam = jax.tree.map(lambda new, old: old + _ADAPTED_FRACTION * (new - old), adapted["sam"], published.params)
    return {"sam": sam, "head": adapted["head"] | {"output": _ADAPTED_FRACTION * adapted["head"]["output"]}}


def create_initial_state(trainer: Trainer, published: PublishedWeights, seed: int) -> TrainState:
    """The state of step 0, on the host."""
    variables, key = {"params": create_initial_params(published, seed)}, np.asarray(jax.random.PRNGKey(seed))
    shapes = jax.eval_shape(trainer.create_state, variables, key)
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes).replace(key=key, variables=variables)
