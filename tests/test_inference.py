import jax
import numpy as np
import pytest
import torch
from jax.extend import core
from PIL import Image

import jboxseg
from jboxseg import models
from jboxseg.data import scenes
from jboxseg.errors import UserError
from jboxseg.inference import model_files, predictor, reductions, runner, tiling
from jboxseg.io import images
from jboxseg.ops.platform import platform_forms
from jboxseg.structures.batch import MEAN_COLOR
from jboxseg.structures.classes import Classes
from tests.weights import make_random_variables


def generate_image(*size):
    return scenes.generate_scene(np.random.default_rng(0), size)[0]


def load_with_max_side(run, side):
    metadata, variables = model_files.load_model(run)
    return predictor.Predictor(metadata._replace(max_side=side), variables)


def test_output_has_the_input_size_with_few_compilations(run):
    model = jboxseg.load(run)
    for size in [(1, 1), (1, 63), *((side, 190 - side) for side in range(65, 125, 7))]:
        assert model.predict(np.zeros((*size, 3), np.uint8)).shape == size
    assert len(model._runner._passes) <= 2
    np.testing.assert_array_equal(
        model.predict(np.stack([generate_image(40, 50)] * 2))[1], model.predict(generate_image(40, 50))
    )
    with pytest.raises(UserError, match="uint8 RGB"):
        model.predict(np.zeros((4, 4, 3)))


@pytest.mark.parametrize(("name", "corner"), [("dinov2", (9, 9, 9)), ("resnet18", MEAN_COLOR)])
def test_padding_repeats_the_border_only_for_a_transformer(name, corner):
    padded = tiling.pad_tiles(np.full((1, 50, 70, 3), 9, np.uint8), 1, models.architecture(name).repeats_border)
    assert padded.shape == (1, 64, 128, 3)
    assert tuple(padded[0, -1, -1]) == corner


def test_large_image_is_predicted_at_the_training_scale(run, monkeypatch):
    monkeypatch.setattr(reductions, "_CPU_STRIP_VALUES", 5000)
    model, image = load_with_max_side(run, 60), generate_image(131, 200)
    logits = model.predict_outputs(images.resize_image(image, (39, 60)))[..., :3]
    upsampled = torch.nn.functional.interpolate(
        torch.tensor(logits).permute(2, 0, 1)[None], (131, 200), mode="bilinear"
    )
    assert len(np.unique(model.predict(image))) == 3
    assert (model.predict(image) != upsampled[0].argmax(0).numpy()).sum() <= 2


@pytest.mark.parametrize("side", [0, 256])
def test_tiles_give_the_same_mask_as_one_pass(run, monkeypatch, side):
    model, image = load_with_max_side(run, side), generate_image(301, 345)
    expected = model.predict(image)
    monkeypatch.setattr(tiling, "PADDED_SIDES", (64, 128))
    monkeypatch.setattr(tiling, "HALO", 16)
    inner = np.s_[:-12, :-12]  # Past the far sides, the two see different amounts of padding.
    assert (model.predict(image)[inner] != expected[inner]).sum() <= 2


def test_region_scores_are_mean_class_probabilities(run, monkeypatch):
    monkeypatch.setattr(tiling, "PADDED_SIDES", (64, 128))
    monkeypatch.setattr(tiling, "HALO", 16)
    model, image = jboxseg.load(run), generate_image(40, 150)
    objects = model.find_objects(image, (80, 300))
    np.testing.assert_array_equal(objects.class_mask, model.predict_labels(image[None], (80, 300))[0])
    probability = np.kron(model.predict_maps(image).regions.max(0), np.ones((2, 2)))
    assert len(objects)
    np.testing.assert_allclose(objects.scores, [probability[mask].mean() for mask in objects.decode_masks()], rtol=1e-5)


def test_batches_are_spread_over_devices_without_changing_the_labels(run, monkeypatch):
    monkeypatch.setattr(runner, "_CPU_BATCH_PIXELS", 2 * 64 * 64)
    monkeypatch.setattr(runner, "_PASSES_PER_DEVICE", 1)
    model = predictor.Predictor(*model_files.load_model(run), devices=jax.local_devices())
    batch = np.stack([np.roll(generate_image(40, 50), 5 * index, 1) for index in range(7)])
    single = jboxseg.load(run)
    np.testing.assert_array_equal(model.predict(batch), [single.predict(image) for image in batch])
    if jax.default_backend() == "cpu":
        assert model._runner._passes.keys() == {(device, (2, 64, 64, 3)) for device in jax.local_devices()}


def test_arrays_paths_and_pillow_images_give_the_same_objects(run, tmp_path):
    model, image = jboxseg.load(run), generate_image(40, 56)
    Image.fromarray(image).save(tmp_path / "image.png")
    expected = model.predict_objects(image)
    assert len(expected)
    for source in (tmp_path / "image.png", str(tmp_path / "image.png"), Image.fromarray(image).convert("RGBA")):
        assert model.predict_objects(source).instances == expected.instances
    with pytest.raises(UserError, match="image must be"):
        model.predict_objects(image[None])


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_stored_precision_governs_prediction_and_float32_is_not_tf32(tmp_path, precision):
    metadata = model_files.ModelMetadata("small_field", Classes(("a",)), 1, 0, precision=precision)
    model_files.save_model(tmp_path, metadata, make_random_variables(metadata.build_network()))
    with platform_forms("gpu"):
        model, pixels = jboxseg.load(tmp_path), np.zeros((1, 64, 64, 3), np.uint8)
        forward = model._runner._prepare_pass(jax.devices()[0], pixels)
        program = forward.func.lower(*forward.args, pixels).as_text()
    convolutions = [line for line in program.splitlines() if "stablehlo.convolution" in line]
    assert convolutions
    assert all(("HIGHEST" if precision == "float32" else "bf16") in line for line in convolutions)


@pytest.mark.parametrize("name", ["erfnet", "dinov2"])
def test_a_hoisted_pass_does_no_work_on_the_weights_alone(name):
    metadata = model_files.ModelMetadata(name, Classes(("a",)), 1, 0)
    pixels = jax.ShapeDtypeStruct((1, 64, 64, 3), np.uint8)
    with platform_forms("gpu"):
        prepare, apply = runner.build_forward_pass(metadata, np.dtype("bfloat16"), pixels.shape)
        jaxpr = apply.trace(jax.eval_shape(prepare, model_files.compute_variable_shapes(metadata)), pixels).jaxpr.jaxpr
    weights = set(jaxpr.invars[:-1])
    on_weights = {
        eqn.primitive.name
        for eqn in jaxpr.eqns
        if eqn.invars and all(isinstance(v, core.Var) and v in weights for v in eqn.invars)
    }
    assert on_weights == {"transpose"}  # XLA makes these a choice of layout.


def test_a_hoisted_pass_gives_the_same_outputs(run):
    image = generate_image(40, 56)
    expected = jboxseg.load(run).predict_outputs(image)
    with platform_forms("gpu"):
        actual = jboxseg.load(run).predict_outputs(image)
    np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())
