"""The default network equals its PyTorch version, which is the baseline of its speed."""

import jax
import numpy as np
import torch
from flax import traverse_util

from benchmarks import torch_models
from benchmarks.torch_pyramid import Pyramid
from jboxseg import models
from tests.weights import make_random_variables


def test_the_default_network_matches_pytorch():
    network, baseline = models.DINOv2Pyramid(3), Pyramid(3).eval()
    variables = make_random_variables(network)
    flat = traverse_util.flatten_dict({name: variables[name] for name in ("params", "batch_stats")})
    for (collection, *path), value in traverse_util.flatten_dict(variables["frozen"]["encoder"]["resnet"]).items():
        flat[collection, "encoder", *path] = value
    transformer = dict(variables["frozen"]["transformer"])
    places, first = transformer.pop("places").transpose(0, 3, 1, 2), transformer.pop("first")[0]
    for name, value in transformer.items():
        layer, _, leaf = name.partition("_")
        flat["frozen", "transformer", layer, leaf or "kernel"] = value.T if value.ndim == 2 else value
    torch_models.load_flax_weights(baseline, flat, {"transformer.places": places, "transformer.first": first})

    image = np.random.default_rng(0).normal(size=(1, 32, 512, 3)).astype(np.float32)
    expected = baseline(torch.tensor(image).permute(0, 3, 1, 2)).detach().permute(0, 2, 3, 1).numpy()
    np.testing.assert_allclose(jax.jit(network.apply)(variables, image), expected, atol=1e-4 * np.abs(expected).max())
