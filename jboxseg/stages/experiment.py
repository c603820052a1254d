"""Everything that one training run consists of, and the creation of its initial state."""

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jboxseg.config import Config
from jboxseg.data.batches import Sampler
from jboxseg.data.dataset import Dataset
from jboxseg.inference.model_files import ModelMetadata
from jboxseg.io import storage
from jboxseg.models import pretrained
from jboxseg.ops import platform
from jboxseg.stages.fine_tuning import load_trained_variables
from jboxseg.tasks.edges import Edges
from jboxseg.tasks.segmentation import Segmentation
from jboxseg.training.state import TrainState, select_trainable
from jboxseg.training.step import Trainer


@dataclass(frozen=True)
class Experiment:
    config: Config
    """With every automatic value resolved."""
    data: Dataset
    sampler: Sampler
    task: Segmentation | Edges
    trainer: Trainer
    model_metadata: ModelMetadata
    initial_weights: str
    """`model.weights`, resolved to repositories, paths or `none`."""

    @functools.cached_property
    def run_metadata(self) -> dict[str, Any]:
        """The section `run` of `config.json`."""
        columns = [example.boxes.has_mask for example in self.data.train if not example.is_coarse]
        has_mask = np.concatenate([np.zeros(0, bool), *columns])
        return {
            "data": self.data.compute_fingerprint(),
            "method": self.task.method_name,
            "num_masks": self.data.num_masks,
            "objects": {"masked": int(has_mask.sum()), "boxed": int((~has_mask).sum()) * self.task.uses_boxes},
            "initial_weights": self.initial_weights,
        }

    def format_summary(self) -> str:
        config, coarse_count = self.config, sum(example.is_coarse for example in self.data.train)
        coarse = f", {coarse_count} with coarse masks" if coarse_count else ""
        return (
            f"{config.model.name} with {self.task.method_name} on {len(self.data.train)} images, "
            f"{self.data.num_masks} with masks{coarse} ({', '.join(self.data.classes.names)}): "
            f"{config.train.steps} steps of {config.train.batch_size} crops of {'x'.join(map(str, config.data.crop))}."
        )

    def _initialize_state(self, seed: jax.Array) -> TrainState:
        # Threefry would take seconds to compile for every layer's shape.
        with platform.plain_forms(True):
            variables = self.model_metadata.build_network().lazy_init(
                jax.random.key(seed, impl="unsafe_rbg"), jax.ShapeDtypeStruct((1, 32, 32, 3), np.float32)
            )
        return self.trainer.create_state(dict(variables), jax.random.PRNGKey(seed))

    def create_random_state(self) -> TrainState:
        """The state at step 0 with random weights, on the host."""
        return jax.device_get(jax.jit(lambda seed: self._initialize_state(seed))(self.config.seed))

    def create_abstract_state(self) -> TrainState:
        """An uninitialized state on the host, whose shapes and types are the target of a checkpoint restore."""
        shapes = jax.eval_shape(lambda seed: self._initialize_state(seed), self.config.seed)
        return jax.tree.map(lambda x: np.empty(x.shape, x.dtype), shapes)

    def load_initial_weights(self, state: TrainState) -> TrainState:
        """Returns `state` with the variables that `model.weights` provides."""
        weights, backbones = self.initial_weights, self.model_metadata.architecture_spec.backbones
        # A run directory may have a comma in its name.
        sources = weights.split(",") if len(backbones) > 1 and not Path(weights).is_dir() else [weights]
        sources = [str(storage.fetch_run(s)) if storage.is_url(s) else s for s in map(str.strip, sources)]
        if len(sources) == 1 and (directory := Path(sources[0]).expanduser()).is_dir() and weights != "none":
            variables = load_trained_variables(directory, state.variables, self.model_metadata)
        else:
            variables = pretrained.load_backbones(state.variables, backbones, sources)
        return dataclasses.replace(state, variables=variables, teacher=state.teacher and select_trainable(variables))

    def check_initial_weights(self) -> None:
        """Fetches `model.weights`, and raises the `UserError` that `load_initial_weights` would raise."""
        self.load_initial_weights(self.create_abstract_state())
