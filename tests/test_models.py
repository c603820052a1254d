import jax
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from flax import traverse_util

from benchmarks import torch_models
from jboxseg import models
from jboxseg.errors import UserError
from jboxseg.models import pretrained
from jboxseg.ops.platform import compiler_options, plain_forms
from tests.weights import make_random_variables

IMAGES = np.random.default_rng(0).normal(size=(2, 64, 160, 3)).astype(np.float32)


def convert_to_nchw(x):
    return torch.tensor(np.asarray(x)).permute(0, 3, 1, 2)


def assert_close(actual, expected, tolerance=2e-4):
    expected = expected.detach().numpy()
    np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("outputs", [1, 20])
def test_erfnet_has_the_published_number_of_parameters(outputs):
    leaves = jax.tree.leaves(make_random_variables(models.ERFNet(outputs))["params"])
    assert sum(leaf.size for leaf in leaves) == 2_062_956 + 65 * outputs


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("name", ["erfnet", "resnet18"])
def test_networks_match_pytorch_given_the_same_weights(name, train):
    model = models.ERFNet(3, dropout=False) if name == "erfnet" else models.ResNetSegmenter(3)
    baseline = torch_models.build_erfnet(3, dropout=False) if name == "erfnet" else torch_models.ResNet18Segmenter(3)
    variables = make_random_variables(model)
    torch_models.load_flax_weights(baseline, traverse_util.flatten_dict(variables))
    # Training checks the forms that accelerators use, and prediction those of this device.
    with plain_forms(train):
        apply = jax.jit(
            lambda v, x: model.apply(v, x, train=train, mutable="batch_stats"), compiler_options=compiler_options()
        )
        actual, updated = apply(variables, IMAGES)
    assert_close(actual, baseline.train(train)(convert_to_nchw(IMAGES)).permute(0, 2, 3, 1), 5e-4)
    statistics = updated["batch_stats"]
    flax_statistics, expected = (
        (statistics["down1"]["bn"], baseline.down1.bn)
        if name == "erfnet"
        else (statistics["encoder"]["bn1"], baseline.encoder.bn1)
    )
    assert_close(flax_statistics["mean"], expected.running_mean)
    assert_close(flax_statistics["var"], expected.running_var)


def test_casenet_matches_pytorch_given_the_same_weights():
    model = models.CASENet(7, depth=18, edges=2)
    variables = make_random_variables(model)
    params, baseline = variables["params"], torch_models.ResNet18Segmenter(1)
    mixed = traverse_util.flatten_dict(make_random_variables(models.ResNetSegmenter(1)))
    torch_models.load_flax_weights(
        baseline, mixed | {k: v for k, v in traverse_util.flatten_dict(variables).items() if k[1] == "encoder"}
    )
    encoder, x = baseline.encoder.eval(), convert_to_nchw(IMAGES[:, :24, :40])
    encoder.conv1.stride = (1, 1)
    for conv in (module for module in encoder.layer4.modules() if isinstance(module, torch.nn.Conv2d)):
        conv.stride, conv.dilation, conv.padding = (1, 1), (2, 2), (conv.kernel_size[0] - 1,) * 2
    *early, _, top = encoder(x)

    def apply_side_layer(layer, features):
        y = F.conv2d(features, torch.tensor(layer["kernel"]).permute(3, 2, 0, 1), torch.tensor(layer["bias"]))
        return F.interpolate(y, x.shape[2:], mode="bilinear")

    side_edges, fusion = apply_side_layer(params["side5"], top), params["fusion"]
    shared = torch.cat([apply_side_layer(fusion[f"side{1 << i}"], features) for i, features in enumerate(early)], 1)
    fused = side_edges[:, -2:] * torch.tensor(fusion["gain"])[:, None, None] + apply_side_layer(fusion["mix"], shared)
    actual = jax.jit(model.apply, compiler_options=compiler_options())(variables, IMAGES[:, :24, :40])
    assert_close(actual, torch.cat([side_edges, fused], 1).permute(0, 2, 3, 1))


@pytest.mark.parametrize(("depth", "published"), [(50, 23_508_032), (101, 42_500_160)])
def test_casenets_encoder_has_resnets_parameters(depth, published):
    shapes = jax.eval_shape(models.CASENet(3, depth=depth, edges=1).init, jax.random.key(0), IMAGES)
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes["params"]["encoder"])) == published


@pytest.mark.parametrize("name", ["erfnet", "resnet18"])
def test_remat_keeps_the_parameters_and_saves_less_for_the_backward_pass(name):
    def measure_residuals(remat):
        model = models.architecture(name).build(3, edges=1, remat=remat)
        variables, rngs = make_random_variables(model), {"dropout": jax.random.key(0)}

        def backward(variables):
            return jax.vjp(
                lambda v: model.apply(v, IMAGES, train=True, mutable="batch_stats", rngs=rngs)[0], variables
            )[1]

        with plain_forms(True):
            residuals = jax.tree.leaves(jax.eval_shape(backward, variables))
        return jax.tree.structure(variables), sum(x.size for x in residuals if x.shape[:1] == (2,))

    (names, plain_size), (same_names, remat_size) = measure_residuals(False), measure_residuals(True)
    assert names == same_names and remat_size < 0.8 * plain_size


def test_dropout_drops_whole_channels_and_rescales_the_rest():
    block = models.erfnet.NonBottleneck(lambda name: lambda x, offset: x * 0 + 1, dropout=0.25)
    x, noise = np.zeros((1, 4, 4, 4), np.float32), np.float32([[0.1, 0.3, 0.2, 0.9]])
    y, _ = block.init_with_output(jax.random.key(0), x, noise)
    np.testing.assert_allclose(y, np.broadcast_to([0, 4 / 3, 0, 4 / 3], x.shape), rtol=1e-6)


def test_small_field_has_a_receptive_field_of_17_pixels():
    model = models.SmallField(1)
    variables = jax.tree.map(np.abs, make_random_variables(model))
    gradient = jax.jit(jax.grad(lambda x: model.apply(variables, x)[0, 15, 15, 0]))(np.ones((1, 30, 30, 3), np.float32))
    assert np.flatnonzero(np.abs(gradient).sum((0, 1, 3))).tolist() == list(range(7, 24))


def test_an_encoder_loads_from_a_file_with_timms_names(tmp_path):
    baseline = torch_models.ResNet18()
    for tensor in baseline.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape))
    safetensors.torch.save_file(baseline.state_dict(), tmp_path / "model.safetensors")
    path = tmp_path / "model.safetensors"
    loaded = pretrained.load_resnet(make_random_variables(models.ResNetSegmenter(1)), path)
    reloaded = torch_models.ResNet18Segmenter(1)
    torch_models.load_flax_weights(reloaded, traverse_util.flatten_dict(loaded))
    for name, tensor in reloaded.encoder.state_dict().items():
        assert "num_batches" in name or torch.equal(tensor, baseline.state_dict()[name]), name
    with pytest.raises(UserError, match="does not match"):
        pretrained.load_resnet(make_random_variables(models.ResNetSegmenter(1, depth=50)), path)
