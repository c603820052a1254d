"""Class names and labels: 0 is background, 1 and up are `data.classes`, and `IGNORE` is excluded everywhere."""

from typing import NamedTuple

IGNORE = 255
BACKGROUND = "background"


class Classes(NamedTuple):
    """The classes of a run, without background."""

    names: tuple[str, ...]
    unboxed: tuple[str, ...] = ()
    """The classes without boxes, such as road or sky. They may occur anywhere in a box-only image."""

    @property
    def names_with_background(self) -> tuple[str, ...]:
        return (BACKGROUND, *self.names)

    @property
    def boxed(self) -> tuple[bool, ...]:
        """For each label, background first, whether its objects have boxes."""
        return (False, *(name not in self.unboxed for name in self.names))
