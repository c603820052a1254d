"""A read error or a failed save never costs a checkpoint."""

import shutil
import subprocess
import sys

import chex
import numpy as np
import orbax.checkpoint as ocp
import pytest

from jboxseg import config
from jboxseg.errors import UserError
from jboxseg.training import checkpoints
from jboxseg.training.checkpoint_timer import CheckpointTimer
from jboxseg.training.state import TrainState


def make_state(step=0):
    return TrainState(np.array(step), np.zeros(2, np.uint32), {"w": np.full(3, step)}, None, None, np.array(0))


@pytest.fixture
def directory(tmp_path):
    for step in (1, 2, 3):
        checkpoints.save_checkpoint(tmp_path, make_state(step))
    assert checkpoints.list_steps(tmp_path) == [3, 2]
    return tmp_path


@pytest.mark.parametrize(("failure_count", "expected_step"), [(1, 3), (2, 2)])
def test_a_read_error_is_retried_and_deletes_nothing(directory, monkeypatch, failure_count, expected_step):
    errors, restore = [OSError("stale file handle")] * failure_count, ocp.Checkpointer.restore

    def restore_after_errors(*arguments):
        if errors:
            raise errors.pop()
        return restore(*arguments)

    monkeypatch.setattr(ocp.Checkpointer, "restore", restore_after_errors)
    assert checkpoints.restore_checkpoint(directory, make_state).step == expected_step
    assert checkpoints.restore_checkpoint(directory, make_state).step == 3


def test_an_unreadable_checkpoint_is_kept_when_its_step_is_saved_again(directory):
    shutil.rmtree(directory / "3/default/d")
    assert checkpoints.restore_checkpoint(directory, make_state).step == 2
    checkpoints.save_checkpoint(directory, make_state(3))
    assert checkpoints.restore_checkpoint(directory, make_state).step == 3
    assert checkpoints.list_steps(directory) == [3, 2] and len(list(directory.glob("3-*.unreadable/default"))) == 1


def test_foreign_files_among_the_checkpoints_are_kept(directory):
    (directory / "2/notes.txt").write_text("notes")
    checkpoints.save_checkpoint(directory, make_state(4))
    (directory / "2").rename(directory / "partial")
    with pytest.raises(UserError, match="partial was not written by jboxseg"):
        checkpoints.restore_checkpoint(directory, make_state)
    assert (directory / "partial/notes.txt").read_text() == "notes"


def make_frozen_state(step=0, value=0):
    return make_state(step).replace(variables={"params": np.full(3, step), "frozen": {"w": np.full(5, value)}})


def test_frozen_weights_are_stored_once_and_older_checkpoints_keep_their_own(tmp_path):
    ocp.Checkpointer(ocp.StandardCheckpointHandler()).save(
        tmp_path / "1/default", checkpoints._serialize_state(make_frozen_state(1, 7))
    )
    checkpoints.save_checkpoint(tmp_path, make_frozen_state(2, 7))
    assert "frozen" not in (tmp_path / "2/default/_METADATA").read_text()
    for step in (2, 1):
        restored = checkpoints.restore_checkpoint(tmp_path, make_frozen_state)
        chex.assert_trees_all_equal(restored, make_frozen_state(step, 7))
        shutil.rmtree(tmp_path / str(step))
    assert checkpoints.restore_checkpoint(tmp_path, make_frozen_state) is None
    checkpoints.save_checkpoint(tmp_path, make_frozen_state(1, 8))
    chex.assert_trees_all_equal(checkpoints.restore_checkpoint(tmp_path, make_frozen_state), make_frozen_state(1, 8))


@pytest.mark.parametrize("step_seconds", [0.003, 0.5, 30])
def test_checkpoints_follow_the_elapsed_time(step_seconds):
    step, clock_reads = 0, []
    timer = CheckpointTimer(config.Train(), 0, lambda: clock_reads.append(step) or step * step_seconds)
    saved_steps = [0]
    for step in range(1, int(1000 / step_seconds)):
        saved_steps += [step] * timer.is_due(step)
    intervals = np.diff(saved_steps) * step_seconds
    assert len(intervals) >= 3 and (intervals >= 120).all() and (intervals <= 120 + 10 * step_seconds).all()
    assert not np.remainder(saved_steps, 10).any() and len(clock_reads) < 20 * len(saved_steps)


FAILING_SAVES_SCRIPT = """
import pathlib, resource, sys
import numpy as np
from jboxseg.errors import UserError
from jboxseg.training import checkpoints, state

rng = np.random.default_rng(0)
arrays = {str(i): rng.random(rng.integers(10, 20_000)) for i in range(200)}
resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
for i in range(10):
    try:
        checkpoints.save_checkpoint(pathlib.Path(sys.argv[1], str(i)), state.TrainState(1, 0, arrays, None, None, 0))
    except UserError as error:
        print(error)
"""


def test_a_failed_save_leaves_no_files(tmp_path):
    """Without cleanup, pending writes leave files or a traceback after about every second save."""
    command = [sys.executable, "-c", FAILING_SAVES_SCRIPT, tmp_path]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert process.stdout.count("Step 1 could not be saved") == 10 and "Traceback" not in process.stderr
    assert not list(tmp_path.glob("*/*"))
