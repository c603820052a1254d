"""Runs and data in a bucket, which here is fsspec's in-memory store, and saves that fail."""

import resource
import shutil
import subprocess
import uuid

import chex
import fsspec
import pytest
import safetensors.numpy

import jboxseg
from jboxseg.errors import UserError
from jboxseg.io import storage
from jboxseg.io.files import write_text
from jboxseg.runs.directory import RunDirectory
from jboxseg.training import checkpoints
from tests.tiny import make_config_flags, make_process_arguments, make_tiny_config, read_weights, run_cli

MEMORY_STORE = fsspec.filesystem("memory")


@pytest.fixture
def url():
    return f"memory://{uuid.uuid4().hex}"


def test_a_run_in_a_bucket_survives_a_failed_upload_and_equals_a_local_one(run, scene_directory, url, monkeypatch):
    MEMORY_STORE.put(str(scene_directory), f"{url}/data", recursive=True)
    config, put = make_tiny_config(f"{url}/data"), storage.Bucket._put

    def fail_at_step_40(bucket, name, content):
        if name.startswith("checkpoints/40") and name.endswith("manifest.ocdbt"):
            raise ConnectionError
        put(bucket, name, content)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="ConnectionError"):
        patch.setattr(storage.Bucket, "_put", fail_at_step_40)
        jboxseg.train(config, f"{url}/run")
    assert checkpoints.list_steps(storage.fetch_path(f"{url}/run") / "checkpoints") == [20]
    jboxseg.train(config, f"{url}/run")
    chex.assert_trees_all_equal(
        safetensors.numpy.load(MEMORY_STORE.cat(f"{url}/run/model/model.safetensors")), read_weights(run)
    )
    assert not MEMORY_STORE.find(f"{url}/run/checkpoints/20") and MEMORY_STORE.exists(f"{url}/run/report.html")
    assert run_cli("eval", "--workdir", f"{url}/run") == 0


def test_a_copy_follows_the_bucket(url):
    MEMORY_STORE.pipe({f"{url}/a": b"1", f"{url}/b/c": b"2"})
    assert (storage.fetch_path(url) / "b/c").read_bytes() == b"2"
    # A bucket gives an overwritten object a new generation. The memory store does so only for a new file.
    MEMORY_STORE.rm([f"{url}/a", f"{url}/b/c"])
    MEMORY_STORE.pipe(f"{url}/a", b"3")
    assert {path.name: path.read_bytes() for path in storage.fetch_path(url).rglob("*") if path.is_file()} == {
        "a": b"3"
    }
    assert storage.fetch_path(f"{url}/a").read_bytes() == b"3"


def write_run_file(url, name, text, overwrite=False, concurrent_content=None):
    directory = RunDirectory(url, overwrite)
    with directory.hold_lock():
        write_text(directory.path / name, text)
        if concurrent_content:
            MEMORY_STORE.pipe(f"{url}/{name}", concurrent_content)
        directory.upload()


def test_a_file_edited_in_the_bucket_is_kept_until_overwrite(url):
    write_run_file(url, "report.html", "first")
    with pytest.raises(UserError, match=r"another program wrote: report\.html"):
        write_run_file(url, "report.html", "second", concurrent_content=b"edited")
    with pytest.raises(UserError, match=r"report\.html \(changed"):
        write_run_file(url, "report.html", "second")
    assert MEMORY_STORE.cat(f"{url}/report.html") == b"edited"
    write_run_file(url, "report.html", "second", overwrite=True)
    write_run_file(url, "report.html", "third")
    assert MEMORY_STORE.cat(f"{url}/report.html") == b"third"


def test_a_lease_refuses_a_second_job_and_an_expired_lease_is_acquired(url, monkeypatch):
    monkeypatch.setattr(storage, "LEASE_SECONDS", 0.5)
    with (
        storage.Bucket(url, "elsewhere").hold_lease(UserError()),
        pytest.raises(UserError, match="Another job"),
        RunDirectory(url).hold_lock(),
    ):
        pass
    MEMORY_STORE.pipe(f"{url}/.lease", b"expired")
    with RunDirectory(url).hold_lock():
        assert MEMORY_STORE.cat(f"{url}/.lease") != b"expired"
    assert not MEMORY_STORE.find(url)


def test_a_save_that_fails_ends_the_run_and_leaves_the_last_checkpoint(run, scene_directory, tmp_path):
    """RLIMIT_FSIZE simulates a full disk."""
    shutil.copytree(run, tmp_path / "run")
    shutil.rmtree(tmp_path / "run/checkpoints/60")
    arguments = make_process_arguments(*make_config_flags(scene_directory), "--workdir", tmp_path / "run")
    with subprocess.Popen(**arguments, stderr=subprocess.PIPE, text=True) as process:
        assert any("Compiling" in line for line in process.stderr)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (30_000, 30_000))
        stderr = process.stderr.read()
    assert process.returncode == 1 and "Step 60 could not be saved" in stderr and "Traceback" not in stderr
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["40"]
    jboxseg.train(make_tiny_config(scene_directory), tmp_path / "run")
    chex.assert_trees_all_equal(read_weights(tmp_path / "run"), read_weights(run))
