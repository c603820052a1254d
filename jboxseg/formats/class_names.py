"""Checks class names whose meaning is ambiguous: `void`, and names that differ only in case or separators."""

import re
from collections.abc import Iterable

from jboxseg import config
from jboxseg.structures.annotations import Problem, normalize_class_name


def is_ignored_void(name: str, data_config: config.Data) -> bool:
    """Returns whether `name` is `void` and is not declared a class by `data.void` or `data.classes`."""
    is_class = data_config.void == "class" or (data_config.void == "auto" and name in data_config.classes)
    return name.lower() == "void" and not is_class


def check_void(file: object, used_names: Iterable[str], data_config: config.Data) -> list[Problem]:
    """Returns a problem if labels use the name `void`, and the config does not say what it means."""
    return [
        Problem(str(file), f"{name!r} could be a class, or mark pixels to ignore. Set data.void to class or ignore.")
        for name in used_names
        if data_config.void == "auto" and is_ignored_void(name, data_config)
    ]


def check_spellings(file: object, used_names: Iterable[str], data_config: config.Data) -> list[Problem]:
    """Returns a problem for each two names that differ only in case or separators, unless `data.classes` decides."""
    selected = set(map(normalize_class_name, data_config.classes))
    spellings: dict[str, str] = {}
    problems = []
    for name in used_names:
        first = spellings.setdefault(re.sub(r"(?<=\w)[-_\s]+(?=\w)", " ", name.casefold()), name)
        if first != name and (not selected or len(selected & {first, name}) == 1):
            remedy = "Rename one or, if they are different classes, list both in data.classes"
            problems.append(Problem(str(file), f"the class {name!r} is {first!r} in other labels. {remedy}."))
    return problems
