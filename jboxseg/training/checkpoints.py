"""Saves and restores `TrainState`. Only this file uses Orbax.

The layout is that of Orbax's `CheckpointManager`, but retention is implemented here: the manager counts an unreadable
checkpoint among those that it keeps, and deletes checkpoints under their final names, with any file added to them.
The frozen weights are stored once, beside the steps.
"""

import functools
import logging
import shutil
import sys
import time
import traceback
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jboxseg.errors import UserError
from jboxseg.models.network import FROZEN
from jboxseg.training.state import TrainState, select_trainable

log = logging.getLogger(__name__)
_KEPT_CHECKPOINT_COUNT = 2
_CLEANUP_ATTEMPTS, _CLEANUP_INTERVAL_SECONDS = 20, 0.5
_ITEM_NAME, _SAVING_NAME, _REMOVING_NAME = "default", "partial", "removed"


def list_steps(directory: Path) -> list[int]:
    """Returns the steps that have a checkpoint, in descending order."""
    return sorted((int(path.name) for path in directory.glob("*") if path.name.isdecimal()), reverse=True)


def save_checkpoint(directory: Path, state: TrainState) -> None:
    """Writes a checkpoint under a temporary name, renames it, and then removes all earlier ones but the newest."""
    step, temporary_path = int(state.step), directory / _SAVING_NAME
    if FROZEN in state.variables and not (directory / FROZEN).exists():
        _write_tree(temporary_path, state.variables[FROZEN], step)
        temporary_path.rename(directory / FROZEN)
    _write_tree(temporary_path, _serialize_state(state) | {"variables": select_trainable(state.variables)}, step)
    if (path := directory / str(step)).exists():  # The run resumed from an earlier step.
        backup_path = path.rename(directory / f"{step}-{uuid.uuid4().hex[:8]}.unreadable")
        log.warning("Moved the unreadable checkpoint %d to %s.", step, backup_path)
    temporary_path.rename(path)
    remove_checkpoints(directory, [other for other in list_steps(directory) if other <= step][_KEPT_CHECKPOINT_COUNT:])


def _write_tree(path: Path, tree: Any, step: int) -> None:
    try:
        with _create_checkpointer() as checkpointer:
            checkpointer.save(path.absolute() / _ITEM_NAME, jax.tree.map(np.asarray, tree), force=True)
    except (ValueError, OSError) as error:  # TensorStore reports a full disk as a ValueError.
        _remove_failed_save(path)
        reason = _describe_error(error)
        raise UserError(f"Step {step} could not be saved in {path.parent}. Is the disk full? ({reason})") from error


def remove_checkpoints(directory: Path, steps: Iterable[int]) -> None:
    """Removes each checkpoint atomically, unless another program has added a file to it.

    The frozen weights are removed with the last checkpoint.
    """

    def remove_directory(path: Path) -> None:
        if not _has_foreign_files(path):
            shutil.rmtree(path.rename(directory / _REMOVING_NAME))

    for step in steps:
        remove_directory(directory / str(step))
    if not list_steps(directory):
        remove_directory(directory / FROZEN)


def restore_checkpoint(directory: Path, like: Callable[[], TrainState]) -> TrainState | None:
    """Returns the newest readable state, or None if there is no checkpoint. `like` returns the abstract state."""
    _remove_temporary_directories(directory)
    steps = list_steps(directory)
    if not steps:
        remove_checkpoints(directory, ())  # Frozen weights that an interrupted first save left may be another run's.
        if (directory / FROZEN).exists():
            raise _make_foreign_path_error(directory / FROZEN)
        return None
    target = _serialize_state(like())
    for step in steps:
        for is_last_attempt in (False, True):  # A read error can be transient.
            try:
                return _deserialize_state(_read_step(directory.absolute(), step, target))
            except Exception as error:  # The type depends on which file is damaged.
                if is_last_attempt:
                    log.warning("Checkpoint %d cannot be read (%s).", step, _describe_error(error))
    raise UserError(f"No checkpoint in {directory} can be read. Restore one, or use another --workdir.")


def _read_step(directory: Path, step: int, target: dict[str, Any]) -> dict[str, Any]:
    path, variables = directory / str(step) / _ITEM_NAME, target["variables"]
    with _create_checkpointer() as checkpointer:
        # Before run format 5, each checkpoint held the frozen weights.
        if FROZEN not in variables or FROZEN in checkpointer.metadata(path).item_metadata["variables"]:
            return checkpointer.restore(path, target)
        stored = checkpointer.restore(path, target | {"variables": select_trainable(variables)})
        stored["variables"][FROZEN] = checkpointer.restore(directory / FROZEN / _ITEM_NAME, variables[FROZEN])
        return stored


def _remove_failed_save(path: Path) -> None:
    """Removes `path` until it stays absent: Orbax raises at the first failed write, and pending writes recreate it.

    A write that outlasts this cannot reach a checkpoint, and the next `restore_checkpoint` removes its files.
    """
    for _ in range(_CLEANUP_ATTEMPTS):
        shutil.rmtree(path, ignore_errors=True)
        time.sleep(_CLEANUP_INTERVAL_SECONDS)
        if not path.exists():
            break


def _remove_temporary_directories(directory: Path) -> None:
    for path in directory.glob("*"):
        if path.name in (_SAVING_NAME, _REMOVING_NAME) and _has_foreign_files(path):
            raise _make_foreign_path_error(path)
        if path.name in (_SAVING_NAME, _REMOVING_NAME) or path.name.endswith("orbax-checkpoint-tmp"):
            shutil.rmtree(path)


def _make_foreign_path_error(path: Path) -> UserError:
    return UserError(f"{path} was not written by jboxseg, which needs that name. Move it.")


def _has_foreign_files(path: Path) -> bool:
    own_prefixes = (_ITEM_NAME, "_CHECKPOINT_METADATA", "commit_success", ".")
    return not path.is_dir() or any(not child.name.startswith(own_prefixes) for child in path.iterdir())


def _describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition('[source locations')[0][:300]}"


def _serialize_state(state: TrainState) -> dict[str, Any]:
    """Maps `state` to the checkpoint's keys. Below them are Flax's weight names and the optax chain's indices."""
    return {
        "step": state.step,
        "key": state.key,
        "variables": state.variables,
        "optimizer": state.optimizer,
        "teacher": state.teacher,
        "skipped": state.skipped,
    }


def _deserialize_state(stored: dict[str, Any]) -> TrainState:
    return TrainState(
        step=stored["step"],
        key=stored["key"],
        variables=stored["variables"],
        optimizer=stored["optimizer"],
        teacher=stored["teacher"],
        skipped=stored["skipped"],
    )


def _create_checkpointer() -> Any:
    """A checkpoint is one host copy that one process writes, so any number of devices can resume from it."""
    ocp = _import_orbax()
    options = ocp.options.MultiprocessingOptions(jax.process_index(), {jax.process_index()})
    return ocp.Checkpointer(
        ocp.StandardCheckpointHandler(multiprocessing_options=options), multiprocessing_options=options
    )


def _is_orbax_error(record: logging.LogRecord) -> bool:
    if not record.exc_info:
        return False
    file_names = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(record.exc_info[2]))
    return any("orbax" in name for name in (record.pathname, *file_names))


@functools.cache
def _import_orbax() -> Any:
    """Imports Orbax, which is slow, on first use, and suppresses its duplicate reports of the errors that it raises."""
    import orbax.checkpoint as ocp

    for logger_name in ("absl", "asyncio"):  # asyncio logs the writes that fail after the first one.
        logging.getLogger(logger_name).addFilter(lambda record: not _is_orbax_error(record))
    default_hook = sys.unraisablehook
    sys.unraisablehook = lambda event: None if str(event.exc_value) == "Event loop is closed" else default_hook(event)
    return ocp
