"""The GPU forms of whole training steps, traced or run on any device."""

import chex
import jax
import pytest
from jax.extend import core

import jboxseg
from jboxseg import models
from jboxseg.ops.platform import plain_forms, platform_forms
from tests.tiny import make_tiny_config, read_weights


def list_convolutions(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "conv_general_dilated":
            yield equation.params
        for inner in core.jaxprs_in_params(equation.params):
            yield from list_convolutions(inner)


def count_dilated_convolutions(name):
    network, image = models.architecture(name).build(2), jax.ShapeDtypeStruct((1, 64, 64, 3), "float32")
    jaxpr = jax.make_jaxpr(lambda x: network.init_with_output(jax.random.key(0), x)[0])(image).jaxpr
    return sum(max(params["lhs_dilation"] + params["rhs_dilation"]) > 1 for params in list_convolutions(jaxpr))


@pytest.mark.parametrize(("name", "plain_count"), [("erfnet", 19), ("casenet18", 4), ("dinov2", 1)])
def test_gpu_forms_have_no_dilated_or_transposed_convolution(name, plain_count):
    with plain_forms(True):
        assert count_dilated_convolutions(name) == plain_count
    with platform_forms("gpu"):
        assert count_dilated_convolutions(name) == 0


def test_training_with_packed_state_equals_unpacked(scene_directory, tmp_path):
    config = make_tiny_config(scene_directory, method__name="box_teacher", train__steps=2, train__precision="float32")
    for platform in ("gpu", "tpu"):
        with platform_forms(platform):
            jboxseg.train(config, tmp_path / platform)
    chex.assert_trees_all_close(read_weights(tmp_path / "gpu"), read_weights(tmp_path / "tpu"), atol=1e-5)
