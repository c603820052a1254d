"""Parses arguments and dispatches to a command. Commands are imported when they run, so that `--help` is instant."""

import argparse
import functools
import gc
import logging
import re
import runpy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jboxseg.errors import UserError

if TYPE_CHECKING:
    from jboxseg.config import Config

Flags = argparse.Namespace
log = logging.getLogger("jboxseg")


def _load_config(flags: Flags) -> "Config":
    from jboxseg import config

    return config.freeze_config(config.load(flags.config or "default"), flags.overrides)


def _print_on_leader(text: str) -> None:
    """The other processes of a job have a higher log level."""
    if log.isEnabledFor(logging.INFO):
        print(text)


def _print_results(results: dict[str, Any]) -> None:
    from jboxseg.reports import tables

    _print_on_leader(tables.format_plain_text(tables.format_score_rows(results)))
    for warning in results.get("warnings", ()):
        log.warning("Warning: %s", warning)


def _run_train(flags: Flags) -> None:
    config = _load_config(flags)
    from jboxseg.commands.train import run_training

    workdir = flags.workdir or f"runs/{Path(flags.config or 'default').stem}"
    _print_results(run_training(config, workdir, flags.overwrite))
    _print_on_leader(f"Report: {workdir.rstrip('/')}/report.html")


def _run_eval(flags: Flags) -> None:
    from jboxseg.commands.evaluate import run_evaluation

    sources = flags.config, flags.overrides, flags.workdir, flags.predictions
    _print_results(run_evaluation(*sources, flags.split, flags.output, flags.overwrite))


def _run_predict(flags: Flags) -> None:
    # Importing and tracing create millions of long-lived objects. By default, scanning them is a sixth of the start-up.
    gc.set_threshold(100_000)
    from jboxseg.commands.predict import predict_images
    from jboxseg.commands.predict_video import predict_video
    from jboxseg.io import video

    arguments = flags.workdir, flags.input, flags.output, flags.max_side, flags.nms, flags.overwrite, flags.min_score
    if not (flags.input.suffix.lower() in video.SUFFIXES and flags.input.is_file()):
        predict_images(*arguments, flags.uncertainty)
    elif flags.uncertainty:
        raise UserError(f"--uncertainty takes images, but {flags.input} is a video.")
    else:
        predict_video(*arguments)


def _run_label(flags: Flags) -> None:
    from jboxseg.commands.label import label_images

    label_images(
        flags.config,
        flags.overrides,
        flags.workdir,
        flags.output,
        flags.split,
        flags.overwrite,
        flags.flagged,
        flags.corrections,
    )


def _run_refine(flags: Flags) -> None:
    from jboxseg.commands.refine import refine_masks

    refine_masks(flags.workdir, flags.input, flags.masks, flags.output, flags.kind, flags.steps, flags.overwrite)


def _run_roughen(flags: Flags) -> None:
    from jboxseg.commands.roughen import roughen_masks

    roughen_masks(_load_config(flags), flags.output, flags.split, flags.erode, flags.noise, flags.overwrite)


def _run_check(flags: Flags) -> None:
    from jboxseg.commands.check import check_dataset, format_count_rows
    from jboxseg.data.dataset import raise_for_problems
    from jboxseg.reports import tables
    from jboxseg.structures.annotations import Problem

    summary = check_dataset(_load_config(flags), flags.output, flags.overwrite)
    print(tables.format_plain_text(format_count_rows(summary)))
    print(f"Problems: {len(summary['problems'])}. Report: {flags.output / 'report.html'}")
    raise_for_problems([Problem(item["file"], item["message"]) for item in summary["problems"] if item["fatal"]])


def _run_prepare(flags: Flags) -> None:
    from jboxseg.data.cityscapes_builder import prepare_cityscapes

    print(f"Train on it with --config.data.root={prepare_cityscapes(flags.input, flags.output)}")


def _run_compare(flags: Flags) -> None:
    config = _load_config(flags)
    from jboxseg.commands.compare import compare_runs
    from jboxseg.reports import tables

    _print_on_leader(tables.format_plain_text(compare_runs(config, flags.workdir, flags.cell, flags.overwrite)))
    _print_on_leader(f"Table: {flags.workdir.rstrip('/')}/{config.compare.name}.html")


def _run_export(flags: Flags) -> None:
    from jboxseg.commands.export import export_model

    export_model(flags.workdir, flags.output, flags.size, flags.overwrite)


def _fetch_input_path(text: str, is_run: bool) -> Path:
    from jboxseg.io import storage

    return storage.fetch_run(text) if is_run else storage.fetch_path(text)


def _parse_output_path(text: str) -> Path:
    if "://" in text:
        raise UserError(f"--output must be a local path, got {text}. Copy it to the bucket afterwards.")
    return Path(text).expanduser()


def _parse_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text.lower())):
        raise UserError(f"--size must be HEIGHTxWIDTH, such as 480x640, got {text!r}.")
    return int(match[1]), int(match[2])


def _parse_score(text: str) -> float:
    if not re.fullmatch(r"0|0?\.\d+|1(\.0*)?", text):
        raise UserError(f"--min-score must be from 0 to 1, such as 0.5, got {text!r}.")
    return float(text)


def _add_command(
    subparsers: Any, name: str, handler: Callable[[Flags], None], summary: str, **path_flags: str
) -> argparse.ArgumentParser:
    """Each value of `path_flags` is the help text of a flag, in square brackets if the flag is optional."""
    epilog = "--config.a.b=value overrides a config value." if "config" in path_flags else None
    parser = subparsers.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
    parser.set_defaults(handler=handler)
    for flag, text in path_flags.items():
        parse: Callable[[str], Any] = functools.partial(_fetch_input_path, is_run=flag == "workdir")
        if flag == "config" or (flag == "workdir" and name in ("train", "compare")):
            parse = str
        elif flag == "output":
            parse = _parse_output_path
        parser.add_argument(f"--{flag}", type=parse, required=not text.startswith("["), help=text.strip("[]"))
    if "workdir" in path_flags:
        text = "run this Python file first, to register the network or the method that the run names"
        parser.add_argument("--plugin", type=Path, action="append", help=text)
    if name != "prepare":
        text = "replace output files that this command did not write, or that have changed since"
        parser.add_argument("--overwrite", action="store_true", help=text)
    return parser


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "jboxseg",
        description="Pixel-accurate segmentation from boxes and a few masks. With no command, it trains.",
        epilog="Try: jboxseg --config demo. --config.a.b=value overrides a value, as in --config.data.root=images/.",
    )
    add_command = functools.partial(_add_command, parser.add_subparsers(metavar="COMMAND"))
    config = "[a config file, or a preset such as demo or street (default: default)]"
    run, masks = "a run directory", "the directory for the masks"

    workdir = "[the run directory (default: runs/CONFIG)]"
    add_command("train", _run_train, "train, or resume a run", config=config, workdir=workdir)

    evaluate = add_command(
        "eval",
        _run_eval,
        "score a run, or a directory of predictions",
        workdir=f"[{run}]",
        config=config,
        predictions="[a directory of <image stem>.png, or of class_001/ and so on for edges]",
        output="[a JSON file for the scores]",
    )
    evaluate.add_argument("--split", choices=("val", "test"), help="the split to score (default: val)")

    summary, source = "segment images or a video, or find their edges", "an image, a directory of images, or a video"
    predict = add_command("predict", _run_predict, summary, workdir=run, input=source, output=masks)
    predict.add_argument("--max-side", type=int, help="shrink images to this; 0 never does (default: as in training)")
    predict.add_argument("--min-score", type=_parse_score, help="drop objects that score less (default: 0.2)")
    predict.add_argument("--nms", action="store_true", help="thin the edge maps by test NMS")
    predict.add_argument("--uncertainty", action="store_true", help="also write the variances and the flipped labels")

    workdir = "[a run directory or a labeller directory]"
    flagged = "[a flagged list from review.html: write its images as a correction job, without labelling]"
    summary = "make masks from boxes"
    label = add_command("label", _run_label, summary, config=config, workdir=workdir, output=masks, flagged=flagged)
    label.add_argument("--split", choices=("train", "val", "test"), help="label all of a split from its boxes alone")
    label.add_argument(
        "--corrections",
        type=functools.partial(_fetch_input_path, is_run=False),
        action="append",
        default=[],
        metavar="PATH",
        help="a corrected export of the labels, or the output directory after editing its files (repeatable)",
    )

    refine = add_command(
        "refine",
        _run_refine,
        "move coarse or noisy masks onto predicted edges",
        workdir="the directory of an edge run",
        input="the directory of the images",
        masks="the directory of their masks",
        output=masks,
    )
    refine.add_argument("--kind", choices=("coarse", "noisy"), default="coarse", help="too small, or displaced")
    refine.add_argument("--steps", type=int, help="about the most pixels that a boundary moves (default: 60, or 3)")

    roughen = add_command("roughen", _run_roughen, "simulate coarse or noisy masks", config=config, output=masks)
    roughen.add_argument("--split", choices=("train", "val"), default="train")
    roughen.add_argument(
        "--erode", type=float, default=0.0, help="mean fraction of an object's half-thickness to erode"
    )
    roughen.add_argument("--noise", type=float, default=0.0, help="displacement of the boundaries, in pixels")

    add_command("check", _run_check, "show what is read, and any problems", config=config, output="a directory")

    summary, archives = "build a TFDS data set of Cityscapes", "the directory with its two zip files"
    add_command("prepare", _run_prepare, summary, input=archives, output="a directory")

    compare = add_command("compare", _run_compare, "train a grid of runs", config=config, workdir="a directory")
    compare.add_argument("--cell", type=int, help="train only the run with this index, as one job of an array")

    output = "FILE.onnx or FILE.stablehlo"
    export = add_command("export", _run_export, "write a standalone model", workdir=run, output=output)
    export.add_argument("--size", type=_parse_size, metavar="HxW", help="fix the ONNX input to one image of this size")
    return parser


def _parse_arguments(arguments: Sequence[str]) -> Flags:
    overrides, other_arguments, iterator = {}, [], iter(arguments)
    for argument in iterator:
        if argument.startswith("--config."):
            key, separator, value = argument.removeprefix("--config.").partition("=")
            overrides[key] = value if separator else next(iterator, "")
        else:
            other_arguments.append(argument)
    if not other_arguments or (other_arguments[0].startswith("-") and other_arguments[0] not in ("-h", "--help")):
        other_arguments.insert(0, "train")
    flags = _build_parser().parse_args(other_arguments, Flags(overrides=overrides, plugin=None))
    if overrides and "config" not in flags:
        raise UserError(f"{other_arguments[0]} takes no --config values, got --config.{next(iter(overrides))}.")
    return flags


def main(arguments: Sequence[str] | None = None) -> int:
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    try:
        flags = _parse_arguments(sys.argv[1:] if arguments is None else arguments)
        for path in flags.plugin or ():
            runpy.run_path(str(path))
        flags.handler(flags)
    except (UserError, OSError) as error:
        print(f"jboxseg: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except RuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        remedy = "Set model.remat=true, raise train.accumulate, or lower data.crop."
        print(f"jboxseg: the device is out of memory. {remedy}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
