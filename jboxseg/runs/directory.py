"""A run directory: its stored config, its lock, and the guard of its files."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from jboxseg.config import DATA_PATHS, Compare, Config, flatten_config, freeze_config
from jboxseg.data.stored_split import SPLIT_FILE
from jboxseg.errors import UserError
from jboxseg.io import storage
from jboxseg.io.files import check_keys, read_versioned_json, remove_file, write_json
from jboxseg.io.guard import OutputGuard, adopt_files, guard_outputs
from jboxseg.runs.migrations import FORMAT, migrate_config

_METADATA_KEYS = (
    "run.data",
    "run.method",
    "run.num_masks",
    "run.objects.masked",
    "run.objects.boxed",
    "run.initial_weights",
    "run.requested_batch_size",
)
"""The keys of `config.json` other than `format` and the documented config keys, which are the fields of `Config`."""
_PATH_KEYS = tuple(f"data.{name}" for name in DATA_PATHS)
_MUTABLE_KEYS = {
    *_PATH_KEYS,
    "labeller.weights",
    "train.steps",
    "train.checkpoint_every",
    "train.eval_every",
    "train.log_every",
    "train.precision",
    "model.remat",
    "edges.protocol",
    "edges.test_nms",
}
_CHECKPOINT_PATTERNS = (
    "checkpoints/*[0-9]",
    "labeller/checkpoints/*[0-9]",
    "labeller/labeller.json",
    "close-up-*/checkpoints/*[0-9]",
    "close-up-*/model.json",
)
_MODEL_FILES = ("model.json", "model.safetensors")
_LABELLER_FILES = ("adaptation.json", "labeller.json", "labeller.safetensors", "metrics.jsonl", "results.json")
_RUN_FILES = (
    *_LABELLER_FILES,
    *(f"labeller/{name}" for name in _LABELLER_FILES),
    *(f"model/{name}" for name in _MODEL_FILES),
    "history.json",
    SPLIT_FILE,
    "report.html",
    "config.json",
)
_RUN_FILE_PATTERNS = ("labels/[0-9]*.zip", "close-up-*-training/metrics.jsonl", "close-up-*-training/model/model.*")


def read_run_config(workdir: Path, overrides: Mapping[str, Any] | None = None) -> tuple[Config, dict[str, Any]]:
    """Returns the config of a run, and the metadata that is stored with it."""
    if not (workdir / "config.json").is_file():
        raise UserError(f"{workdir} is not a run: it has no config.json. Pass the --workdir that `train` wrote.")
    stored = read_versioned_json(workdir / "config.json", FORMAT)
    version = int(stored.pop("format"))
    values = migrate_config(flatten_config(stored), version)
    check_keys(workdir / "config.json", values, [*flatten_config(Config()), *_METADATA_KEYS])
    metadata = {key.removeprefix("run."): values.pop(key) for key in _METADATA_KEYS}
    metadata["objects"] = {"masked": metadata.pop("objects.masked"), "boxed": metadata.pop("objects.boxed")}
    return freeze_config(values, overrides), metadata


def get_close_up_directory(workdir: Path, config: Config) -> Path:
    """Returns the directory in which a run of format 2 to 4 stored its box-crop model."""
    return workdir / f"close-up-{config.train.steps}"


def list_model_files(path: Path) -> list[Path]:
    """Returns the files that loading a weights file, a model directory or a run directory can read."""
    if path.is_file():
        return [path]
    return [directory / name for directory in (path, path / "model") for name in _MODEL_FILES]


def has_checkpoints(workdir: Path) -> bool:
    """Returns whether `workdir` holds training progress of the model or of the labeller."""
    return any(any(workdir.glob(pattern)) for pattern in _CHECKPOINT_PATTERNS)


def get_immutable_config(config: Config) -> dict[str, Any]:
    """Returns the config values that must be equal when a run resumes."""
    return {
        key: value
        for key, value in flatten_config(config).items()
        if key not in _MUTABLE_KEYS and not key.startswith("compare.")
    }


def make_paths_absolute(config: Config) -> Config:
    values = flatten_config(config)
    local_keys = [key for key in _PATH_KEYS if values[key] and not storage.is_url(values[key])]
    return freeze_config(config, {key: str(Path(values[key]).expanduser().absolute()) for key in local_keys})


def write_run_config(directory: "RunDirectory", config: Config, metadata: dict[str, Any]) -> None:
    """Writes `config.json`. A directory with checkpoints or a trained model must hold the same experiment."""
    workdir, config = directory.path, make_paths_absolute(dataclasses.replace(config, compare=Compare()))
    if has_checkpoints(workdir) or ((workdir / "model/model.json").exists() and not directory.overwrite):
        stored_config, stored_metadata = read_run_config(workdir)
        old, new = get_immutable_config(stored_config), get_immutable_config(config)
        used_keys = [key for key in new if not key.startswith("labeller.") or (workdir / "labeller").exists()]
        changes = [f"{key}: {old[key]} -> {new[key]}" for key in used_keys if old[key] != new[key]]
        if not changes and stored_metadata["data"] != metadata["data"]:
            changes = ["the training images or their labels have changed"]
        if changes:
            remedy = f"Use another --workdir; model.weights={directory} starts it from this run's weights."
            raise UserError("\n  ".join([f"{directory} holds another experiment:", *changes]) + f"\n{remedy}")
    if "results.json" in directory.overwritten_names:  # It would be read as the results of this run.
        remove_file(workdir / "results.json")
    write_json(workdir / "config.json", {"format": FORMAT, **dataclasses.asdict(config), "run": metadata})


class RunDirectory:
    """The location of a run. `path` is the directory itself or, for a URL, a local copy that `upload` sends back.

    `overwrite`, `inputs` and `command` are those of `guard_outputs`.
    """

    def __init__(
        self, workdir: str | Path, overwrite: bool = False, inputs: Sequence[Path] = (), command: str = "train"
    ) -> None:
        self._command = command
        self._name, self.overwrite, self._inputs = str(workdir), overwrite, inputs
        self.overwritten_names: set[str] = set()
        """The files that `hold_lock` found to be foreign or changed, and that `overwrite` allows to replace."""
        self._bucket = storage.Bucket(self._name, "runs") if storage.is_url(self._name) else None
        self.path = self._bucket.local_path if self._bucket else Path(self._name).expanduser()

    def __str__(self) -> str:
        return self._name

    def get_subdirectory(self, name: str) -> "RunDirectory":
        """Returns a subdirectory that is locked, guarded and uploaded with this directory."""
        subdirectory = copy.copy(self)
        subdirectory._name, subdirectory.path = f"{self}/{name}", self.path / name
        return subdirectory

    def upload(self) -> None:
        if self._bucket:
            self._bucket.upload()

    def check_local_files(self) -> None:
        """Raises the guard's error without the lock, before data is loaded. A bucket is checked by `hold_lock`."""
        if not self._bucket:
            with self._guard_files():
                pass

    @contextlib.contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Locks the directory for one job, and guards its files. The lock is released however the job ends."""
        busy_error = UserError(f"Another job is training in {self}. Wait for it, or use another --workdir.")
        lock_directory = self._bucket.cache_directory if self._bucket else self.path
        lock_directory.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(filelock.FileLock(lock_directory / ".lock").acquire(blocking=False))
            except filelock.Timeout as error:
                raise busy_error from error
            if self._bucket:
                stack.enter_context(self._bucket.hold_lease(busy_error))
                self._bucket.reset_local_copy()
            self.overwritten_names = set(stack.enter_context(self._guard_files()).overwritten_digests)
            yield

    def _guard_files(self) -> contextlib.AbstractContextManager[OutputGuard]:
        matches = (path for pattern in _RUN_FILE_PATTERNS for path in self.path.glob(pattern))
        names = [*(path.relative_to(self.path).as_posix() for path in matches), *_RUN_FILES]
        with contextlib.suppress(UserError):
            read_run_config(self.path)
            adopt_files(self.path, "train", names)
        return guard_outputs(self.path, self._command, names, self.overwrite, self._inputs)
