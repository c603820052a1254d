"""A missing or unknown key in a stored file is an error that names the key."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.numpy

import jboxseg
from jboxseg.errors import UserError
from jboxseg.runs.directory import read_run_config
from tests.tiny import make_tiny_config


@pytest.fixture
def workdir(tmp_path):
    return shutil.copytree(Path(__file__).parent / "released" / "format-4", tmp_path / "run")


def test_a_renamed_model_key_is_an_error(workdir):
    path = workdir / "model" / "model.json"
    path.write_text(path.read_text().replace("box_side", "side"))
    with pytest.raises(UserError, match="missing keys box_side; unknown keys side"):
        jboxseg.load(workdir)


@pytest.mark.parametrize(("section", "key"), [("method", "overlap"), ("run", "num_masks")])
def test_a_renamed_config_key_is_an_error(workdir, section, key):
    stored = json.loads((workdir / "config.json").read_text())
    stored[section]["other"] = stored[section].pop(key)
    (workdir / "config.json").write_text(json.dumps(stored))
    with pytest.raises(UserError, match=f"missing keys {section}.{key}; unknown keys {section}.other"):
        read_run_config(workdir)


def test_a_renamed_weight_is_an_error_in_prediction_and_in_fine_tuning(workdir, scene_directory, tmp_path):
    path = workdir / "model" / "model.safetensors"
    tensors = safetensors.numpy.load_file(path)
    tensors["params/other/kernel"] = tensors.pop("params/conv0/kernel")
    safetensors.numpy.save_file(tensors, path)
    expected = "missing keys params/conv0/kernel; unknown keys params/other/kernel"
    with pytest.raises(UserError, match=expected):
        jboxseg.load(workdir)
    with pytest.raises(UserError, match=expected):
        jboxseg.train(make_tiny_config(scene_directory, model__weights=workdir), tmp_path / "tuned")
