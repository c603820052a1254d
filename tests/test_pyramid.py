"""The default network, and the defaults that depend on it."""

import jax
import numpy as np
import pytest
import safetensors.torch
import torch

from benchmarks import torch_models
from jboxseg import config, models
from jboxseg.models import pretrained
from jboxseg.models.pyramid import FrozenResNet
from jboxseg.ops.platform import plain_forms
from jboxseg.runs.history import RunHistory
from jboxseg.stages import resolve_config
from tests.test_scale import write_rectangles
from tests.weights import make_random_variables


def test_the_frozen_resnet_matches_pytorch_and_does_not_train(tmp_path):
    torch.manual_seed(0)
    baseline, image = torch_models.ResNet18(), torch.randn(1, 3, 64, 64)
    baseline(image + 1)  # Changes the running statistics.
    safetensors.torch.save_file(baseline.state_dict(), path := tmp_path / "resnet.safetensors")
    network = models.DINOv2Pyramid(3)
    variables = pretrained.load_resnet(make_random_variables(network), path)
    assert "encoder" not in variables["params"] | variables["batch_stats"]
    with plain_forms(True):
        apply = jax.jit(lambda v, x: FrozenResNet().apply({"frozen": v["frozen"]["encoder"]}, x))
        features = apply(variables, image.permute(0, 2, 3, 1).numpy())
    for actual, expected in zip(features, baseline.eval()(image)[:3], strict=True):
        np.testing.assert_allclose(actual, expected.detach().permute(0, 2, 3, 1), atol=1e-4)


@pytest.mark.parametrize("started_before_format_5", [True, False])
def test_a_run_of_the_earlier_default_network_resumes_with_it(started_before_format_5):
    stored = config.freeze_config(config.Config(), {"model.name": "dinov2", "method.box_weight": 0})
    history = RunHistory(started_before_format_5=started_before_format_5)
    kept = resolve_config.select_kept_values(config.Config(), stored, 6, history)
    assert kept.get("model.name") == ("dinov2" if started_before_format_5 else None)
    assert kept["method.box_weight"] == 0


@pytest.mark.parametrize(("rectangle", "expected"), [((9, 20, 900), 128), ((9, 150, 150), 192)])
def test_the_crop_is_small_unless_the_objects_are_thick(tmp_path, rectangle, expected):
    overrides = {"data.root": write_rectangles(tmp_path, rectangle)}
    resolved, _ = resolve_config.resolve_config(config.freeze_config(config.Config(), overrides))
    assert resolved.data.crop == (expected, expected)
