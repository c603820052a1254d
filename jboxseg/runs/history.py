"""`history.json`: what a resumed run needs to know about its past, beyond its current config."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from jboxseg.errors import UserError
from jboxseg.io.files import check_keys, read_versioned_json, write_json
from jboxseg.runs.directory import read_run_config
from jboxseg.training.optimizer import Extension

_FORMAT = 1
_FILE_NAME = "history.json"


@dataclass(frozen=True)
class RunHistory:
    steps: int = 0
    """The latest value of `train.steps`."""
    extensions: tuple[Extension, ...] = ()
    started_before_format_5: bool = False
    """Such a run keeps Keys' kernel for DINOv2's positions, and applies no `train.head_rate` to CASENet."""

    def change_steps(self, steps: int, current_step: int) -> "RunHistory":
        """Returns the history after `train.steps` is set to `steps` in a run whose checkpoint is at `current_step`."""
        if current_step > steps:
            raise UserError(f"The run is at step {current_step}, past train.steps={steps}.")
        if steps == self.steps:
            return self
        # Earlier changes that no training has followed are superseded.
        kept = tuple(extension for extension in self.extensions if extension.step < current_step)
        previous_steps = self.extensions[len(kept)].previous_steps if kept != self.extensions else self.steps
        added = (Extension(current_step, previous_steps),) if current_step and steps != previous_steps else ()
        return dataclasses.replace(self, steps=steps, extensions=kept + added)

    def serialize_extensions(self) -> list[dict[str, int]]:
        return [{"step": step, "previous_steps": previous_steps} for step, previous_steps in self.extensions]


def read_history(workdir: Path) -> RunHistory:
    """Reads the history of a run that has checkpoints. Runs before format 5 have no file."""
    path = workdir / _FILE_NAME
    if not path.exists():
        return RunHistory(read_run_config(workdir)[0].train.steps, started_before_format_5=True)
    stored = read_versioned_json(path, _FORMAT)
    check_keys(path, stored, ["format", "steps", "extensions", "started_before_format_5"])
    extensions = tuple(Extension(item["step"], item["previous_steps"]) for item in stored["extensions"])
    return RunHistory(stored["steps"], extensions, stored["started_before_format_5"])


def write_history(workdir: Path, history: RunHistory) -> None:
    stored = {
        "format": _FORMAT,
        "steps": history.steps,
        "extensions": history.serialize_extensions(),
        "started_before_format_5": history.started_before_format_5,
    }
    write_json(workdir / _FILE_NAME, stored)
