"""Maps names in a config to implementations: the built-in ones, and those that a user's file registers."""

from collections.abc import Mapping

from jboxseg.errors import UserError, make_unknown_name_error


class Registry[T]:
    """A run stores only the name of an entry, so opening it executes no code. `config_key` holds that name."""

    def __init__(self, config_key: str, built_in: Mapping[str, T]) -> None:
        self.built_in_names = tuple(built_in)
        self._config_key, self._entries = config_key, dict(built_in)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def add_entry(self, name: str, entry: T) -> None:
        """Replaces an earlier entry of the user's, since a config file may be loaded several times."""
        if name in self.built_in_names:
            raise UserError(f"{self._config_key}={name} is built in. Register yours under another name.")
        self._entries[name] = entry

    def get_entry(self, name: str) -> T:
        if name not in self._entries:
            error = make_unknown_name_error(self._config_key, name, self._entries)
            raise UserError(f"{error} If a Python file of yours registers it, pass that file as --plugin.")
        return self._entries[name]
