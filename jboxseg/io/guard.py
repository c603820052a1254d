"""Prevents a command from replacing or deleting a file that it did not write, or that has changed since.

A command wraps its work in `guard_outputs`. Every function of `io.files` then applies the guard to paths below that
directory, in all threads.
"""

import contextlib
import functools
import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from jboxseg.errors import UserError
from jboxseg.io.manifest import FileVersion, Manifest, compute_file_digest

_MAX_LISTED_FILES = 20
_CHANGED = "changed since jboxseg wrote it"
_active_guards: list["OutputGuard"] = []


class OutputGuard:
    """Decides which files of `directory` the command may replace. Names are POSIX paths relative to `directory`."""

    def __init__(
        self, directory: Path, command: str, sources: Mapping[str, str], overwrite: bool, inputs: Iterable[Path]
    ) -> None:
        self.directory, self.resolved_directory = directory, directory.resolve()
        self._command, self._sources, self._overwrite, self._inputs = command, sources, overwrite, inputs
        self._manifest = Manifest(directory)
        self.overwritten_digests: dict[str, str] = {}
        """The files that only `overwrite` allows to replace, as they were before the work started."""
        self._skipped_names: set[str] = set()

    def check_planned_files(self, advice: str = "") -> None:
        existing_names = [name for name in self._sources if os.path.lexists(self.directory / name)]
        self._raise_for_files(
            {name: "an input of this command" for name in existing_names if self._is_input(name)}
            | {name: "a directory" for name in existing_names if (self.directory / name).is_dir()},
            "cannot write these paths, even with --overwrite",
            "Choose another output path.",
        )
        conflicts = {name: reason for name in existing_names if (reason := self._find_conflict(name))}
        if not self._overwrite:
            remedy = "Choose another output path, or pass --overwrite to replace them."
            remedy = f"{advice} {remedy}" if advice and _CHANGED in conflicts.values() else remedy
            self._raise_for_files(conflicts, "would replace these files", remedy)
        self.overwritten_digests = {name: _compute_digest(self.directory / name) for name in conflicts}

    def check_skipped_files(self) -> None:
        self._raise_for_files(
            dict.fromkeys(self._skipped_names, "created or changed by another program"),
            "kept these files instead of replacing them",
            "Move them and run the command again, or pass --overwrite to replace them.",
        )

    def request_replacement(self, name: str) -> bool:
        """Returns whether the file may be replaced or deleted now. If not, `check_skipped_files` will report it."""
        if not os.path.lexists(self.directory / name):
            return True
        if self._is_input(name):
            is_allowed = False
        elif name in self._sources:
            is_allowed = not self._find_conflict(name) or (
                self.overwritten_digests.get(name) == _compute_digest(self.directory / name)
            )
        else:
            is_allowed = self._overwrite or not self._find_conflict(name)
        if not is_allowed:
            self._skipped_names.add(name)
        return is_allowed

    def record_version(self, name: str, digest: str) -> None:
        self._manifest.add_versions([(name, self._make_version(name, digest))])

    def _make_version(self, name: str, digest: str) -> FileVersion:
        return FileVersion(self._command, self._sources.get(name, ""), digest)

    def _find_conflict(self, name: str) -> str | None:
        """Returns the reason why the existing file is not this command's unchanged output, if there is one."""
        versions = self._manifest.get_versions(name)
        if not versions:
            return f"not written by jboxseg {self._command}"
        digest = _compute_digest(self.directory / name)
        if self._make_version(name, digest) in versions:
            return None
        commands = {version.command for version in versions if version.digest == digest}
        if not commands:
            return _CHANGED
        return "computed from another input" if self._command in commands else f"written by jboxseg {min(commands)}"

    def _is_input(self, name: str) -> bool:
        path = (self.directory / name).resolve()
        return any(_get_file_id(candidate) in self._input_ids for candidate in (path, *path.parents))

    @functools.cached_property
    def _input_ids(self) -> set[tuple[int, int] | None]:
        return {file_id for path in self._inputs if (file_id := _get_file_id(path))}

    def _raise_for_files(self, reasons: Mapping[str, str], problem: str, remedy: str) -> None:
        if reasons:
            lines = [f"{self.directory / name} ({reasons[name]})" for name in sorted(reasons)[:_MAX_LISTED_FILES]]
            if len(reasons) > len(lines):
                lines.append(f"and {len(reasons) - len(lines)} more")
            raise UserError("\n  ".join([f"{self._command} {problem}:", *lines]) + f"\n{remedy}")


@contextlib.contextmanager
def guard_outputs(
    directory: Path,
    command: str,
    names: Iterable[str] | Mapping[str, str],
    overwrite: bool = False,
    inputs: Iterable[Path] = (),
    advice: str = "",
) -> Iterator[OutputGuard]:
    """Guards the files below `directory` for the duration of the block.

    `names` are the files that `command` plans to write. A mapping gives an identifier of each file's input, which must
    match that of the existing file. `inputs` are files and directories that even `overwrite` does not replace.
    `advice` precedes the remedy if the user has edited a planned file.

    Raises a `UserError` on entry if a planned file must not be replaced. A file that changes later is kept, the
    remaining work continues, and a `UserError` on exit names it.
    """
    if directory.exists() and not directory.is_dir():
        raise UserError(f"The output directory {directory} is a file. Choose another output path.")
    sources = names if isinstance(names, Mapping) else dict.fromkeys(names, "")
    guard = OutputGuard(directory, command, sources, overwrite, list(inputs))
    guard.check_planned_files(advice)
    _active_guards.append(guard)
    try:
        yield guard
    finally:
        _active_guards.remove(guard)
    guard.check_skipped_files()


def adopt_files(directory: Path, command: str, names: Sequence[str]) -> None:
    """Records the existing `names` as outputs of `command`, unless the manifest has the last of them.

    This is for a directory that the caller has recognized as the output of a release without manifests.
    """
    manifest = Manifest(directory)
    if not manifest.get_versions(names[-1]):
        paths = {name: directory / name for name in names if (directory / name).is_file()}
        manifest.add_versions((name, FileVersion(command, "", _compute_digest(path))) for name, path in paths.items())


def find_guard(path: Path, unguarded_directory: Path) -> tuple[OutputGuard, str] | None:
    """Returns the innermost active guard of `path` and the name of `path` in it.

    The guards of the parents of `unguarded_directory` do not extend into it.
    """
    guards = {guard.resolved_directory: guard for guard in _active_guards.copy()}
    path = path.absolute()
    for parent in path.parents if guards else ():
        if (resolved_parent := parent.resolve()) == unguarded_directory.resolve():
            break
        if resolved_parent in guards:
            return guards[resolved_parent], path.relative_to(parent).as_posix()
    return None


def _compute_digest(path: Path) -> str:
    """Returns the SHA-256 of a file, without the truncated last row that a crash can leave in a JSON Lines log."""
    if path.is_symlink() or not path.is_file():
        return f"inode {path.lstat().st_ino}"
    if path.suffix != ".jsonl" or _ends_with_newline(path):
        return compute_file_digest(path)
    content = path.read_bytes()
    last_line = content.rpartition(b"\n")[2]
    is_truncated = last_line.startswith(b"{") and not last_line.endswith(b"}")
    return hashlib.sha256(content.removesuffix(last_line) if is_truncated else content).hexdigest()


def _ends_with_newline(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 1, 0))
        return file.read() == b"\n"


def _get_file_id(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
