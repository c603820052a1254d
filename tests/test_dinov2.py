import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import torch
from PIL import Image

from jboxseg import models
from jboxseg.errors import UserError
from jboxseg.export.onnx_graph import Graph
from jboxseg.models import dinov2, pretrained
from jboxseg.ops import tokens
from jboxseg.stages import resolve_config
from tests.tiny import make_tiny_config
from tests.weights import make_random_variables


def test_the_transformer_matches_that_of_transformers_on_patches_shrunk_to_14_pixels(tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    torch_config = transformers.Dinov2Config(hidden_size=128, num_hidden_layers=4, num_attention_heads=2, image_size=70)
    baseline = transformers.Dinov2Model(torch_config).eval().requires_grad_(False)
    for name, tensor in baseline.named_parameters():
        tensor.normal_(float("norm" in name or "lambda" in name), 0.1)
    baseline.save_pretrained(tmp_path)
    model = dinov2.Transformer(width=128, depth=4, position_side=5)
    loaded = pretrained.load_dinov2(
        {"frozen": {"transformer": make_random_variables(model)["frozen"]}}, tmp_path / "model.safetensors"
    )["frozen"]["transformer"]

    image = np.random.default_rng(0).normal(size=(32, 32, 3)).astype(np.float32)
    resized = np.empty((3, 28, 28), np.float32)
    for c, y, x in np.ndindex(3, 2, 2):
        patch = Image.fromarray(image[16 * y : 16 * y + 16, 16 * x : 16 * x + 16, c])
        resized[c, 14 * y : 14 * y + 14, 14 * x : 14 * x + 14] = patch.resize((14, 14), Image.Resampling.BICUBIC)
    states = baseline(torch.tensor(resized[None]), output_hidden_states=True).hidden_states[1:]
    expected = torch.cat([torch.layer_norm(state[:, 1:], [128], eps=1e-6) for state in states], -1)
    actual = jax.jit(model.apply)({"frozen": loaded}, image[None])
    np.testing.assert_allclose(actual.reshape(1, 4, -1), expected, atol=2e-4)
    bfloat16_outputs = jax.jit(model.apply)({"frozen": loaded}, image[None].astype(jnp.bfloat16))
    assert bfloat16_outputs.dtype == jnp.bfloat16 and np.abs(np.float32(bfloat16_outputs) - actual).mean() < 0.05


def test_windows_are_contiguous_and_from_windows_inverts_to_windows():
    lengths = [1, 15, 16, 17, 24, 31, 33, 40, 47, 49, 65, 79, 80]
    plans = jax.device_get(jax.jit(lambda: [tokens._plan_windows(length) for length in lengths])())
    for length, (count, side, cell_indices, inverse_indices) in zip(lengths, plans, strict=True):
        assert side == min(length, 16) and (count - 1) * 16 < length <= count * 16
        assert (np.diff(cell_indices.reshape(count, side)) == 1).all()
        assert cell_indices[inverse_indices].tolist() == list(range(length))
    grid = np.random.default_rng(0).normal(size=(2, 20, 40, 3)).astype(np.float32)
    windows = tokens.to_windows(grid)
    np.testing.assert_array_equal(windows[10], grid[1, 4:, 12:28])
    np.testing.assert_array_equal(tokens.from_windows(windows, grid), grid)


@pytest.mark.parametrize("position_resize", tokens.POSITION_RESIZERS)
def test_onnx_windows_and_positions_match_jax(position_resize):
    grid = np.random.default_rng(0).normal(size=(2, 20, 40, 3)).astype(np.float32)

    def transform_grid(x):
        windows = tokens.to_windows(x)
        positions = tokens.POSITION_RESIZERS[position_resize](grid[:1, :5, :5], windows)
        sequence = tokens.to_sequence(windows + positions, grid[:1, :1, :1])
        return tokens.from_windows(tokens.to_grid(sequence, windows), x)

    graph = Graph()
    (name,) = graph.add_jaxpr(jax.make_jaxpr(transform_grid)(grid[:1, :2, :2]), "x")
    declarations = (
        [onnx.helper.make_tensor_value_info(end, onnx.TensorProto.FLOAT, [None] * 4)] for end in ("x", name)
    )
    body = onnx.helper.make_graph(graph.nodes, "mix", *declarations, graph.constants)
    model = onnx.helper.make_model(body, opset_imports=[onnx.helper.make_opsetid("", 18)], ir_version=8)
    (actual,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": grid.transpose(0, 3, 1, 2)})
    np.testing.assert_allclose(actual.transpose(0, 2, 3, 1), transform_grid(grid), atol=1e-5)


def test_a_step_with_a_teacher_runs_the_transformer_once_and_leaves_it_frozen(scene_directory):
    config = make_tiny_config(
        scene_directory, model__name="dinov2", method__name="box_teacher", train__precision="bfloat16"
    )
    experiment = resolve_config.build_experiment(config)
    state, batch = experiment.create_abstract_state(), experiment.sampler.build_batch(0)
    step = jax.make_jaxpr(experiment.trainer.step, axis_env=[("devices", 2)])(state, batch).jaxpr
    assert sum(equation.params.get("name") == "_apply_block" for equation in step.eqns) == 12
    unchanged = sum(variable is argument for variable, argument in zip(step.outvars, step.invars, strict=False))
    assert unchanged == len(jax.tree.leaves((state.key, state.variables["frozen"])))


def test_incompatible_weights_are_refused(tmp_path):
    backbones = models.architecture("dinov2").backbones
    variables = {"frozen": {"transformer": {"patch": np.zeros(1)}}}
    safetensors.torch.save_file({"conv1.weight": torch.zeros(1)}, path := tmp_path / "resnet.safetensors")
    for sources in ("none", str(path)):
        with pytest.raises(UserError, match="for each backbone"):
            pretrained.load_backbones(variables, backbones, [sources])
    with pytest.raises(UserError, match="is not DINOv2-small"):
        pretrained.load_backbones(variables, backbones, [str(path)] * 2)
