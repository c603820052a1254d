"""Locating pretrained weights, with a temporary Hub cache and no network."""

import pytest
from huggingface_hub import constants

from jboxseg.errors import UserError
from jboxseg.models import hub

REVISION = "a" * 40


@pytest.fixture(autouse=True)
def offline_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def write_snapshot(cache_directory, revision):
    path = cache_directory / "models--owner--name" / "snapshots" / revision / "model.safetensors"
    path.parent.mkdir(parents=True)
    path.touch()
    return path


def resolve_source(source):
    return hub.resolve_weights(source, "owner/name", REVISION, config_key="section.weights")


def test_source_selects_the_pinned_revision_unless_it_names_another(tmp_path):
    pinned, other = write_snapshot(tmp_path, REVISION), write_snapshot(tmp_path, "b" * 40)
    assert resolve_source("auto") == resolve_source("owner/name") == pinned
    assert resolve_source(f"owner/name@{'b' * 40}") == resolve_source(str(other)) == other


def test_failed_download_names_the_url_and_the_config_key(tmp_path):
    write_snapshot(tmp_path, "b" * 40)
    with pytest.raises(UserError, match=rf"owner/name/resolve/{REVISION}/model.safetensors.*set section.weights"):
        resolve_source("auto")


@pytest.mark.parametrize("source", ["missing/model.safetensors", "/no/such/run", "./run", "run", "my runs/first run"])
def test_missing_path_names_the_config_key(source):
    with pytest.raises(UserError, match=r"section\.weights=.* neither an existing file"):
        resolve_source(source)
