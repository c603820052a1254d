"""The ONNX and StableHLO exports, against `Predictor`."""

import json
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import ExifTags, Image

import jboxseg
from jboxseg import models
from jboxseg.commands.export import export_model
from jboxseg.export.onnx_model import serialize_onnx
from jboxseg.inference import model_files
from jboxseg.ops.platform import plain_forms
from jboxseg.structures.classes import Classes
from tests.test_inference import generate_image, load_with_max_side
from tests.tiny import run_cli
from tests.weights import make_random_variables


@pytest.mark.parametrize("name", [name for name in models.NAMES if name not in ("casenet50", "casenet101")])
def test_every_model_exports_to_onnx_with_free_sizes(tmp_path, name):
    metadata = model_files.ModelMetadata(name, Classes(("é",)), 3, 128, has_edges=name in ("casenet18", "erfnet"))
    model_files.save_model(tmp_path, metadata, make_random_variables(metadata.build_network()))
    export_model(tmp_path, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["background", "é"]
    image = generate_image(70, 101)
    with plain_forms(True):
        expected = jboxseg.load(tmp_path).predict_outputs(image)[..., 0]
    labels, logits = session.run(["labels", "logits"], {"image": np.stack([image] * 3)})
    np.testing.assert_allclose(logits[2, ..., 1], expected, atol=1e-4 * np.abs(expected).max())
    np.testing.assert_array_equal(labels, logits.argmax(-1))
    assert session.run(["labels"], {"image": np.zeros((1, 1, 1, 3), np.uint8)})[0].shape == (1, 1, 1)


def test_onnx_downsamples_as_the_predictor_does_without_antialias(run, tmp_path):
    model, image = load_with_max_side(run, 56), generate_image(203, 290)
    model_files.save_model(tmp_path, model.model_metadata, jax.device_get(model.variables))
    export_model(tmp_path, tmp_path / "model.onnx")
    (labels,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["labels"], {"image": image[None]})
    assert (labels[0] == model.predict(image)).mean() > 0.998
    nodes = onnx.load(tmp_path / "model.onnx").graph.node
    assert not any(attribute.name == "antialias" for node in nodes for attribute in node.attribute)


@pytest.mark.parametrize("name", ["erfnet", "dinov2"])
def test_stablehlo_runs_at_any_batch_and_size(tmp_path, name):
    metadata = model_files.ModelMetadata(name, Classes(("a", "b")), 3, 0)
    model_files.save_model(tmp_path, metadata, make_random_variables(models.architecture(name).build(3)))
    export_model(tmp_path, tmp_path / "model.stablehlo")
    exported = jax.export.deserialize(bytearray((tmp_path / "model.stablehlo").read_bytes()))
    image = generate_image(128, 128)
    with plain_forms(True):
        expected = jboxseg.load(tmp_path).predict_outputs(image)
    np.testing.assert_allclose(
        exported.call(np.stack([image] * 2))["logits"][1], expected, atol=1e-4 * np.abs(expected).max()
    )


def write_random_model(directory, class_count, max_side, **fields):
    classes = Classes(tuple(f"class{index}" for index in range(class_count)))
    metadata = model_files.ModelMetadata("small_field", classes, class_count + 1, max_side, **fields)
    model_files.save_model(directory, metadata, make_random_variables(metadata.build_network()))


@pytest.mark.parametrize("size", [(40, 56), (203, 290)])
def test_fixed_size_onnx_has_no_size_computations_and_matches_the_model(run, size):
    model, image = load_with_max_side(run, 56), generate_image(*size)
    with plain_forms(True):
        content = serialize_onnx(model, size)
    onnx.checker.check_model(proto := onnx.load_from_string(content))
    assert not {node.op_type for node in proto.graph.node} & {"Shape", "Range", "Where"}
    (labels,) = onnxruntime.InferenceSession(content).run(["labels"], {"image": image[None]})
    assert (labels[0] == model.predict(image)).mean() > 0.998


def test_exports_apply_the_intensity_scale_of_the_model(tmp_path):
    write_random_model(tmp_path, 2, 0, intensity_max=4095)
    model, image = jboxseg.load(tmp_path), generate_image(64, 64)
    batch = np.rint(image[None] * (4095 / 255)).astype(np.uint16)
    np.testing.assert_array_equal(model.predict(batch)[0], model.predict(image))
    for suffix in ("onnx", "stablehlo"):
        export_model(tmp_path, tmp_path / f"model.{suffix}")
    exported = jax.export.deserialize(bytearray((tmp_path / "model.stablehlo").read_bytes()))
    (onnx_logits,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["logits"], {"image": batch})
    expected = model.predict_outputs(image)
    for logits in (onnx_logits, exported.call(batch)["logits"]):
        np.testing.assert_allclose(logits[0], expected, atol=1e-4 * np.abs(expected).max())


MEMORY_SCRIPT = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
for side in (64, 2000):
    session.run(["labels"], {"image": numpy.zeros((1, side, side, 3), numpy.uint8)})
    print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_onnx_memory_on_a_large_image_is_below_that_of_full_size_logits(tmp_path):
    write_random_model(tmp_path, 40, 512)
    export_model(tmp_path, tmp_path / "model.onnx")
    output = subprocess.check_output([sys.executable, "-c", MEMORY_SCRIPT, tmp_path / "model.onnx"])
    small_kib, large_kib = map(int, output.split())
    assert 1024 * (large_kib - small_kib) / 2000**2 < 0.5 * 4 * 41


def find_snippet(text):
    guide = (Path(__file__).parents[1] / "docs/models.md").read_text()
    (snippet,) = [block for block in re.findall(r"```python\n(.*?)```", guide, re.DOTALL) if text in block]
    return snippet


@pytest.mark.parametrize("intensity_max", [65535, 4095])
def test_documented_onnx_snippet_gives_the_masks_of_predict(run, tmp_path, monkeypatch, intensity_max):
    snippet = find_snippet("import json, numpy as np, onnxruntime")
    metadata, variables = model_files.load_model(run)
    model_files.save_model(tmp_path / "model", metadata._replace(intensity_max=intensity_max), variables)
    export_model(tmp_path / "model", tmp_path / "model.onnx")
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()
    image, exif = generate_image(40, 56), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(image)).save("images/rotated.jpg", exif=exif)
    Image.fromarray(np.uint16(image.mean(-1) / 255 * intensity_max)).save("images/grey.png")
    Image.fromarray(np.dstack([image, np.uint8(255 * np.tri(40, 56))])).save("images/transparent.png")
    assert run_cli("predict", "--workdir", "model", "--input", "images", "--output", "masks") == 0
    for path in Path("images").iterdir():
        namespace = {}
        exec(re.sub(r"\w+\.jpg", path.as_posix(), snippet), namespace)
        np.testing.assert_array_equal(namespace["outputs"]["labels"][0], Image.open(f"masks/{path.stem}.png"))
