"""Weights that exercise every parameter, made without compiling anything."""

import math

import jax
import numpy as np


def make_random_variables(model):
    rng = np.random.default_rng(0)

    def sample_leaf(path, leaf):
        if path[-1].key == "kernel" or (path[0].key == "frozen" and leaf.ndim > 1):
            return rng.normal(0, math.prod(leaf.shape[:-1]) ** -0.5, leaf.shape).astype(np.float32)
        low, high = (0.5, 1.5) if path[-1].key in ("scale", "var") else (-0.2, 0.2)
        return rng.uniform(low, high, leaf.shape).astype(np.float32)

    shapes = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 32, 32, 3), np.float32))
    return jax.tree.map_with_path(sample_leaf, shapes)
