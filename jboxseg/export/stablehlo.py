"""Serializes a model as StableHLO with symbolic batch and image sizes."""

import jax
import jax.numpy as jnp

from jboxseg.export.signature import get_input_dtype, select_outputs
from jboxseg.inference.predictor import Predictor
from jboxseg.inference.runner import apply_network


def serialize_stablehlo(predictor: Predictor) -> bytes:
    """A serialized `jax.export.Exported`, from RGB `[N, H, W, 3]` at the working size to labels, logits and edges.

    JAX guarantees to read it for six months, counted from the date of the JAX version that wrote it.
    """
    metadata, variables = predictor.model_metadata, jax.device_get(predictor.variables)
    stride = metadata.architecture_spec.stride

    def segment(image: jax.Array) -> dict[str, jax.Array]:
        if image.dtype == jnp.uint16:
            image = jnp.minimum(jnp.round(image * (255 / metadata.intensity_max)), 255)
        outputs = metadata.output_layout.split_tensor(apply_network(metadata, variables, image))
        labels = {"labels": outputs.class_logits.argmax(-1).astype(jnp.uint8)} if metadata.has_regions else {}
        return labels | select_outputs(metadata, outputs)

    shape = jax.export.symbolic_shape(f"n, {stride} * h, {stride} * w, 3")
    image = jax.ShapeDtypeStruct(shape, get_input_dtype(metadata))
    return bytes(jax.export.export(jax.jit(segment), platforms=("cpu", "cuda", "tpu"))(image).serialize())
