"""All config keys and their defaults. `freeze_config` converts a ConfigDict to validated, frozen dataclasses."""

import dataclasses
import math
import runpy
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from ml_collections import ConfigDict

from jboxseg.errors import UserError, make_unknown_name_error

# A number's annotation holds its minimum and maximum.
Count = Annotated[int, 0, math.inf]
Positive = Annotated[int, 1, math.inf]
NonNegative = Annotated[float, 0, math.inf]
Fraction = Annotated[float, 0, 1]
AutoFraction = Annotated[float, -1, 1]
"""A negative value selects the method's default."""
Names = tuple[str, ...]
Integers = tuple[int, ...]
Size = tuple[int, int]


@dataclass(frozen=True)
class Data:
    root: str = ""
    format: str = "auto"
    annotations: str = ""
    masks: str = ""
    rough: str = ""
    features: Names = ()
    classes: Names = ()
    unboxed: Names = ()
    mask_255: Literal["auto", "object", "ignore"] = "auto"
    mask_values: Literal["auto", "classes", "instances"] = "auto"
    void: Literal["auto", "class", "ignore"] = "auto"
    empty_images: Literal["auto", "background", "skip"] = "auto"
    split: Literal["given", "thesis", "tuning"] = "given"
    num_masks: Annotated[int, -1, math.inf] = -1
    mask_share: AutoFraction = -1.0
    max_side: Annotated[int, -1, math.inf] = -1
    crop: Size = (0, 0)
    box_jitter: Annotated[float, 0, 0.45] = 0.0
    box_dropout: Fraction = 0.0


DATA_PATHS = ("root", "annotations", "masks", "rough")


@dataclass(frozen=True)
class Augment:
    flip: bool = True
    shift: Count = 8
    zoom: Annotated[float, 1, 4] = 1.4
    color: Fraction = 0.3
    focus: Fraction = 0.5
    per_box: bool = False


@dataclass(frozen=True)
class Model:
    name: str = "dinov2_pyramid"
    weights: str = "auto"
    remat: bool = False


@dataclass(frozen=True)
class Method:
    name: str = "close_up"
    masks_first: AutoFraction = -1.0
    overlap: Annotated[float, -1, math.inf] = -1.0
    box_weight: Annotated[float, -1, math.inf] = -1.0
    variance: Literal["softplus", "exponential"] = "softplus"
    threshold: NonNegative = 2.5
    flip: Literal["hard", "blend"] = "hard"
    margin: Annotated[float, -1, math.inf] = 1.0
    samples: Positive = 8
    beta: Fraction = 0.8
    variance_in: Literal["boxes", "image"] = "boxes"
    variance_floor: Annotated[float, 1e-6, math.inf] = 0.1
    confidence: Fraction = 0.7
    tightness: NonNegative = 0.15
    affinity: NonNegative = 1.0
    prior: Annotated[float, -10, math.inf] = 0.5


@dataclass(frozen=True)
class Labeller:
    size: Literal["tiny", "small", "base_plus", "large"] = "tiny"
    weights: str = "auto"
    steps: Annotated[int, -1, math.inf] = -1
    batch_size: Count = 0
    crop_side: Annotated[int, 0, 1024] = 0
    learning_rate: NonNegative = 2e-4
    whole_image_weight: AutoFraction = -1.0


@dataclass(frozen=True)
class Edges:
    instances: bool = False
    radius: Annotated[float, 1, 5] = 2.0
    nms: NonNegative = 1.0
    direction: NonNegative = 0.1
    regions: NonNegative = 5.0
    reach: Annotated[int, 1, 5] = 2
    temperature: Annotated[float, 1e-3, math.inf] = 0.1
    label_noise: Annotated[float, 0, 1000] = 0.0
    align_from: Count = 0
    align_every: Positive = 1000
    align_method: Literal["auto", "registration", "level_set"] = "auto"
    align_steps: Positive = 3
    align_prior: NonNegative = 0.0
    align_smoothing: Annotated[int, 0, 4] = 0
    align_keeps_area: bool = True
    protocol: Literal["cityscapes", "sbd", "sbd_original"] = "cityscapes"
    test_nms: bool = False


@dataclass(frozen=True)
class Train:
    steps: Count = 0
    batch_size: Count = 0
    exact_batch: bool = False
    accumulate: Positive = 1
    learning_rate: NonNegative = 1e-3
    head_rate: NonNegative = 20.0
    schedule: Literal["decay", "plateau"] = "decay"
    warmup: Fraction = 0.05
    weight_decay: NonNegative = 1e-5
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    checkpoint_every: Count = 0
    eval_every: Count = 0
    log_every: Positive = 10


@dataclass(frozen=True)
class Row:
    """One row of a `compare` table."""

    name: str
    settings: tuple[tuple[str, Any], ...]
    published: str | tuple[tuple[str, float], ...] = ""
    """Free text, or the published figures by column name."""


Rows = tuple[Row, ...]


@dataclass(frozen=True)
class Compare:
    name: str = "table"
    methods: Names = ("close_up", "label_uncertainty", "filled_boxes", "masks_only")
    num_masks: Integers = (29, 8)
    seeds: Integers = (0, 1, 2)
    rows: Rows = ()
    reference_size: Count = 0


@dataclass(frozen=True)
class Config:
    seed: Annotated[int, 0, 2**31 - 1] = 0
    task: Literal["segmentation", "edges"] = "segmentation"
    data: Data = Data()
    augment: Augment = Augment()
    model: Model = Model()
    method: Method = Method()
    labeller: Labeller = Labeller()
    edges: Edges = Edges()
    train: Train = Train()
    compare: Compare = Compare()

    @property
    def needs_instances(self) -> bool:
        return self.task == "edges" and self.edges.instances


def defaults() -> ConfigDict:
    """Returns the ConfigDict that a config file starts from."""
    return ConfigDict(dataclasses.asdict(Config()), type_safe=False)


def list_presets() -> dict[str, Path]:
    """Returns the preset files by name. They are inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parent
    directory = package / "presets" if (package / "presets").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(directory.glob("*.py"))}


def load(name: str = "default") -> ConfigDict:
    """Runs `get_config` of a config file, or of the preset of that name."""
    path = Path(name) if name.endswith(".py") else list_presets().get(name)
    if path is None:
        raise make_unknown_name_error("preset", name, list_presets())
    if not path.is_file():
        raise UserError(f"There is no config file {path}. Give a file, or a preset: {', '.join(list_presets())}.")
    get_config = runpy.run_path(str(path)).get("get_config")
    if get_config is None:
        raise UserError(f"{path} must define get_config(), returning jboxseg.config.defaults() with your changes.")
    return get_config()


def flatten_config(config: Config | ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values by dotted key."""
    if isinstance(config, Config):
        config = dataclasses.asdict(config)
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping | ConfigDict):
            flat |= {f"{key}.{name}": leaf for name, leaf in flatten_config(value).items()}
        else:
            flat[key] = value
    return flat


def freeze_config(
    config: Config | ConfigDict | Mapping[str, Any], overrides: Mapping[str, Any] | None = None
) -> Config:
    """Validates `config` after applying `overrides`, which has dotted keys. Values may be command-line strings."""
    values = flatten_config(config) | dict(overrides or {})
    hints = dict(_iterate_type_hints(Config))
    for name in values.keys() - hints.keys():
        section = [known for known in hints if known.split(".")[0] == name.split(".")[0]]
        raise make_unknown_name_error("config key", name, section or hints)
    return _build_section(Config, {name: _parse_value(name, value, hints[name]) for name, value in values.items()})


def _iterate_type_hints(section: type, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, hint in typing.get_type_hints(section, include_extras=True).items():
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            yield from _iterate_type_hints(hint, f"{prefix}{name}.")
        else:
            yield prefix + name, hint


def _build_section(section: type, values: Mapping[str, Any], prefix: str = "") -> Any:
    fields = {}
    for name, hint in typing.get_type_hints(section).items():
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            fields[name] = _build_section(hint, values, f"{prefix}{name}.")
        elif prefix + name in values:
            fields[name] = values[prefix + name]
    return section(**fields)


def _parse_row(name: str, settings: Any, published: Any = "") -> Row:
    if not isinstance(published, str):
        published = tuple((column, float(figure)) for column, figure in dict(published).items())
    return Row(name, tuple(dict(settings).items()), published)


def _parse_value(name: str, value: Any, hint: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    try:
        if origin is Annotated:
            kind, low, high = arguments
            expected = "a whole number" if kind is int else "a number"
            expected += f" of at least {low}" if high == math.inf else f" from {low} to {high}"
            number = float(value)
            if low <= number <= high and math.isfinite(number) and kind(number) == number:
                return kind(number)
        elif origin is Literal:
            expected = f"one of {', '.join(arguments)}"
            if value in arguments:
                return value
        elif hint is bool:
            expected = "true or false"
            return {"true": True, "1": True, "false": False, "0": False}[str(value).lower()]
        elif hint == Size:
            expected = "height x width, such as 128x256"
            height, width = map(int, value.lower().split("x") if isinstance(value, str) else value)
            if (height, width) == (0, 0) or min(height, width) > 0:
                return height, width
        elif hint == Names:
            expected = "distinct comma-separated names, such as car,person"
            parts = value.split(",") if isinstance(value, str) else value
            names = tuple(filter(None, (str(part).strip() for part in parts)))
            if len(set(names)) == len(names):
                return names
        elif hint == Integers:
            expected = "comma-separated integers, such as 8,29"
            parts = value.split(",") if isinstance(value, str) else [value] if isinstance(value, int) else value
            if numbers := tuple(dict.fromkeys(map(int, parts))):
                return numbers
        elif hint == Rows:
            expected = "a tuple of dicts with a name, settings, and optionally published figures"
            return tuple(_parse_row(**row) for row in value)
        else:
            return str(value)
    except (ValueError, TypeError, KeyError):
        pass
    raise UserError(f"{name} must be {expected}, not {value!r}.")
