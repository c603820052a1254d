"""SAM 2.1's published weights, from the Hugging Face Hub or the source that `labeller.weights` names."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from jboxseg.errors import UserError
from jboxseg.io import storage
from jboxseg.io.files import check_keys
from jboxseg.models import hub
from jboxseg.models.box_segmenter import BoxSegmenter
from jboxseg.models.sam2 import weights as sam_weights
from jboxseg.ops import platform


@functools.cache
def compute_parameter_shapes(size: str) -> dict[str, Any]:
    """The `params` collection of `BoxSegmenter`, as `jax.ShapeDtypeStruct`s."""
    inputs = jax.ShapeDtypeStruct((1, 32, 32, 3), np.float32), jax.ShapeDtypeStruct((1, 4), np.float32)
    with platform.plain_forms(True):
        return dict(jax.eval_shape(BoxSegmenter(size).init, jax.random.key(0), *inputs)["params"])


@dataclass
class PublishedWeights:
    """Locates and converts the weights on first use, once. The fields are `labeller.size` and `labeller.weights`."""

    size: str
    source: str = "auto"

    @functools.cached_property
    def path(self) -> Path:
        source = str(storage.fetch_path(self.source)) if storage.is_url(self.source) else self.source
        return hub.resolve_weights(source, *sam_weights.REPOSITORIES[self.size], config_key="labeller.weights")

    @functools.cached_property
    def params(self) -> dict[str, Any]:
        """The `params` collection of `Sam2`."""
        try:
            params = sam_weights.convert_tensors(hub.read_tensors(self.path))
        except KeyError as error:
            raise UserError(
                f"labeller.weights={self.path} is not SAM 2.1 in the transformers format: it lacks {error}."
            ) from error
        if self.source != "auto":  # The pinned revision's shapes are known, and tracing them takes a second.
            self._check_shapes(params)
        return params

    def _check_shapes(self, params: dict[str, Any]) -> None:
        trees = params, compute_parameter_shapes(self.size)["sam"]
        actual, expected = (traverse_util.flatten_dict(tree, sep="/") for tree in trees)
        for key, leaf in expected.items():
            if key in actual and actual[key].shape != leaf.shape:
                raise UserError(
                    f"{self.path}: {key} has shape {actual[key].shape}, "
                    f"but labeller.size={self.size} needs {leaf.shape}."
                )
        check_keys(self.path, actual, expected)
