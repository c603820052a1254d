"""Tests run on two CPU devices, with implicit rank promotion as an error, and with a separate cache."""

import os
from pathlib import Path

import jax
import pytest

import jboxseg
from jboxseg.data import scenes
from jboxseg.ops import runtime
from tests.tiny import make_tiny_config


def pytest_addoption(parser):
    parser.addoption("--accelerator", action="store_true", help="run on JAX's default device instead of two CPUs")


def pytest_configure(config):
    os.environ["JBOXSEG_PRECISION"] = "float32"  # The tolerances must not depend on the processor.
    if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 3600:  # Over 24 days, it overflows the client's socket poll.
        os.environ["HF_HUB_ETAG_TIMEOUT"] = "3600"
    if not config.getoption("--accelerator"):
        # Most of the tests' time is compilation, and their programs are too small to gain from a higher level.
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_backend_optimization_level=1"
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 2)
    else:
        jax.config.update("jax_default_matmul_precision", "highest")
    jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(scope="session", autouse=True)
def cache_directory(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    os.environ["JBOXSEG_CACHE"] = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache")
    runtime.configure_runtime()


@pytest.fixture(scope="session")
def public_data():
    if "JBOXSEG_TEST_DATA" not in os.environ:
        pytest.skip("JBOXSEG_TEST_DATA is not set")
    return Path(os.environ["JBOXSEG_TEST_DATA"])


@pytest.fixture(scope="session")
def scene_directory(tmp_path_factory):
    return scenes.write_scenes(tmp_path_factory.mktemp("scenes"), train=12, val=3, size=(40, 56))


@pytest.fixture(scope="session")
def run(tmp_path_factory, scene_directory):
    """A finished run of `make_tiny_config`. Tests that change it work on a copy."""
    workdir = tmp_path_factory.mktemp("run")
    jboxseg.train(make_tiny_config(scene_directory), workdir)
    return workdir


@pytest.fixture(scope="module")
def small_context():
    """Makes SAM's whole-image pass 16 times cheaper, which suffices for the tests' small images."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jboxseg.labeller.crops.CONTEXT_SIDE", 256)
        yield
