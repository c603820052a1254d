"""Exceptions that the command line prints as a message, without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """An error that the user can correct. The message names the file or config key, and the remedy."""


class FileError(UserError):
    """A `UserError` about one file."""

    def __init__(self, file: object, message: str) -> None:
        super().__init__(f"{file}: {message}")
        self.file, self.message = str(file), message


def make_unknown_name_error(kind: str, name: str, known: Iterable[str]) -> UserError:
    """Returns the error for a `name` that is not in `known`, which suggests the closest match."""
    known = list(known)
    matches = difflib.get_close_matches(name, known, n=1)
    suggestion = f" Did you mean {matches[0]!r}?" if matches else ""
    return UserError(f"Unknown {kind} {name!r}.{suggestion} Choose from: {', '.join(known)}.")
