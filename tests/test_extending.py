"""The examples of docs/extending.md, and fine-tuning with other classes."""

import json
import re
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import onnxruntime
import pytest

import jboxseg
from jboxseg import models
from jboxseg.errors import UserError
from jboxseg.inference.model_files import ModelMetadata, load_model, save_model
from jboxseg.models.layers import ConvTranspose
from jboxseg.stages.fine_tuning import load_trained_variables
from jboxseg.structures.classes import Classes
from jboxseg.tasks import methods
from jboxseg.tasks.outputs import OutputLayout
from tests.tiny import make_config_flags, read_metric, run_cli

OWN_LOOP, PLUGIN = re.findall(
    r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/extending.md").read_text(), re.S
)


@pytest.fixture
def reset_registries(monkeypatch):
    """Returns a function that removes the user's entries, as a new process would."""

    def remove_entries():
        for registry in (models._REGISTRY, methods._REGISTRY):
            monkeypatch.setattr(registry, "_entries", {n: registry.get_entry(n) for n in registry.built_in_names})

    remove_entries()
    return remove_entries


def test_the_own_loop_example_learns_the_object_and_flips_the_corners_of_its_box():
    names = {}
    with jax.numpy_rank_promotion("allow"):
        exec(OWN_LOOP, names)
        mean, raw_variance = np.moveaxis(names["network"].apply(names["params"], names["images"])[1], -1, 0)
    assert len([line for line in OWN_LOOP.splitlines() if line]) <= 20
    assert np.array_equal(mean > 0, names["disc"])
    assert raw_variance[6, 6] > max(2.5, raw_variance[16, 16])


def test_a_registered_loss_and_network_train_evaluate_and_export(scene_directory, tmp_path, reset_registries, capsys):
    plugin, workdir = tmp_path / "focal.py", tmp_path / "run"
    plugin.write_text(PLUGIN)
    flags = make_config_flags(scene_directory, model__name="two_layers", method__name="focal", train__steps=20)
    assert run_cli("train", "--config", plugin, *flags, "--workdir", workdir) == 0
    assert np.diff(read_metric(workdir, "loss/focal")) < 0

    reset_registries()
    assert run_cli("eval", "--workdir", workdir) == 1
    assert re.search("two_layers.*--plugin", capsys.readouterr().err)
    assert run_cli("eval", "--workdir", workdir, "--plugin", plugin, "--output", tmp_path / "scores.json") == 0
    expected, actual = (json.loads(path.read_text()) for path in (workdir / "results.json", tmp_path / "scores.json"))
    assert actual["iou"] == expected["iou"]

    reset_registries()
    assert run_cli("export", "--workdir", workdir, "--plugin", plugin, "--output", tmp_path / "model.onnx") == 0
    image = np.random.default_rng(0).integers(0, 256, (1, 64, 64, 3), np.uint8)
    (labels,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["labels"], {"image": image})
    assert (labels == jboxseg.load(workdir).predict(image)).mean() > 0.999


def test_built_in_names_cannot_be_replaced():
    with pytest.raises(UserError, match="name=erfnet is built in"):
        models.register_architecture("erfnet", models.architecture("small_field"))


@pytest.mark.parametrize(
    ("stored_names", "names", "stored_options", "options"),
    [
        ("a", "ba", {"has_boxes": True}, {"has_boxes": True}),
        ("ab", "cba", {"has_variance": True}, {"has_variance": True, "has_boxes": True}),
        ("ab", "b", {"has_edges": True}, {"has_edges": True}),
        ("ab", "ba", {"has_edges": True}, {}),
    ],
)
def test_fine_tuning_keeps_the_outputs_of_shared_classes(
    tmp_path, reset_registries, stored_names, names, stored_options, options
):
    class Transposed(models.Network):
        """The outputs are not the last axis of this head's kernel."""

        @nn.compact
        def __call__(self, x, *, train=False):
            return self.append_fused_edges(ConvTranspose(self.head_outputs, 2, name="head")(x[:, ::2, ::2]), {1: x})

    models.register_architecture("transposed", models.Architecture(Transposed, 2))
    rng, image = np.random.default_rng(0), np.random.default_rng(1).normal(size=(1, 4, 4, 3)).astype(np.float32)

    def create_model(class_names, layout_options):
        layout = OutputLayout(len(class_names), **layout_options)
        flags = {"has_edges": layout.has_edges, "has_boxes": layout.has_boxes}
        metadata = ModelMetadata("transposed", Classes(tuple(class_names), ()), layout.channel_count, 0, **flags)
        shapes = jax.eval_shape(metadata.build_network().init, jax.random.key(0), image)
        return metadata, jax.tree.map(lambda x: rng.normal(size=x.shape).astype(np.float32), shapes)

    def predict_outputs(metadata, variables):
        return metadata.output_layout.split_tensor(
            np.asarray(jax.jit(metadata.build_network().apply)(variables, image))
        )

    stored, (metadata, initial) = create_model(stored_names, stored_options), create_model(names, options)
    save_model(tmp_path, *stored)
    expected = predict_outputs(*stored)
    actual = predict_outputs(metadata, load_trained_variables(tmp_path, initial, metadata))
    expected_odds, actual_odds = (x.class_logits[..., 1:] - x.class_logits[..., :1] for x in (expected, actual))
    for index, name in enumerate(names):
        if name not in stored_names:
            np.testing.assert_allclose(actual_odds[..., index], -4, atol=1e-5)
            continue
        stored_index = stored_names.index(name)
        np.testing.assert_allclose(actual_odds[..., index], expected_odds[..., stored_index], atol=1e-5)
        for field in ("raw_variance", "side_edges", "fused_edges"):
            if getattr(actual, field) is not None:
                old = getattr(expected, field)[..., stored_index - len(stored_names)]
                np.testing.assert_allclose(getattr(actual, field)[..., index - len(names)], old, atol=1e-5)
    if expected.log_box_distances is not None:
        np.testing.assert_allclose(actual.log_box_distances, expected.log_box_distances, atol=1e-5)


def test_a_stored_model_keeps_the_form_of_its_variance(run, tmp_path):
    metadata, variables = load_model(run)
    save_model(tmp_path, metadata._replace(is_variance_log=True), variables)
    tensor = np.full(metadata.output_count, 3.0, np.float32)
    for directory, expected in ((run, np.log1p(np.exp(3))), (tmp_path, np.exp(3))):
        actual = load_model(directory)[0].output_layout.split_tensor(tensor).gaussian.variance
        np.testing.assert_allclose(actual, expected, rtol=1e-5)
