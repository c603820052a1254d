"""The table and the plot that compare the rows of a grid."""

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jboxseg.io import images
from jboxseg.io.files import write_text
from jboxseg.reports import charts, pages, tables
from jboxseg.structures.classes import BACKGROUND

MASK_PRICE, BOX_PRICE = 0.84, 0.036
"""Dollars for each object, as quoted by the thesis."""
LEGACY_NOTE = "IoU is the mean over the object classes and the seeds, and spread its standard deviation over the seeds."
"""Identifies a `table.md` that was written before output directories had manifests."""
_SPREAD_NOTE = "Scores are percentages: the mean ± the standard deviation over the seeds."
_SEGMENTATION_NOTES = (
    "IoU is the mean over the object classes.",
    f"Cost is {MASK_PRICE} dollars for each masked object and {BOX_PRICE} for each box that training uses.",
)
_PUBLISHED_NOTE = "Published figures are from the paper's own data and network."


class TableRow(NamedTuple):
    name: str
    results: list[dict[str, Any]]
    """The content of `results.json` for each seed of one config."""
    uses_all_masks: bool
    published: str | Sequence[tuple[str, float]]
    """As in `config.Row`."""
    box_image_count: int = 0


class _Score(NamedTuple):
    """Fractions, or NaN if they could not be measured."""

    mean: float
    spread: float = math.nan


_Record = dict[str, str | _Score]
"""One line of the table, by column name."""


def list_file_names(table_name: str, task: str) -> list[str]:
    """The names of the CSV, HTML and Markdown tables and, for segmentation, of the plot."""
    plot_name = "cost.png" if table_name == "table" else f"{table_name}-cost.png"
    return [f"{table_name}.{suffix}" for suffix in ("csv", "html", "md")] + [plot_name] * (task != "edges")


def write_comparison(directory: Path, table_name: str, task: str, table_rows: Sequence[TableRow]) -> list[list[str]]:
    """Writes the files of `list_file_names`, and returns the table with its header."""
    csv_path, html_path, markdown_path, *plot_paths = (directory / name for name in list_file_names(table_name, task))
    notes, plot = [_SPREAD_NOTE], None
    if task == "edges":
        records = [record for row in table_rows for record in _build_edge_records(row)]
    else:
        all_mask_ious = (_summarize_seeds(_list_mean_ious(row)).mean for row in table_rows if row.uses_all_masks)
        reference_iou = next(all_mask_ious, math.nan) or math.nan
        records = [_build_segmentation_record(row, reference_iou) for row in table_rows]
        notes, plot = [*notes, *_SEGMENTATION_NOTES], _plot_costs(table_rows)
        images.write_image(plot_paths[0], plot)
    notes += [_PUBLISHED_NOTE] * any(row.published for row in table_rows)
    rows = _align_columns([{name: _format_cell(cell) for name, cell in record.items()} for record in records])
    write_text(markdown_path, "\n".join([tables.format_markdown(rows), *notes, ""]))
    write_text(csv_path, tables.format_csv(_align_columns([dict(_split_scores(record)) for record in records])))
    pages.write_page(html_path, "compare", title="Comparison", rows=rows, notes=notes, plot=plot)
    return rows


def _build_segmentation_record(row: TableRow, reference_iou: float) -> _Record:
    first, mean_ious = row.results[0], _list_mean_ious(row)
    record: _Record = {
        "method": row.name,
        "masks": str(first["protocol"]["num_masks"]),
        "box images": str(row.box_image_count),
        "seeds": str(len(row.results)),
        "cost $": f"{_compute_cost(row):.0f}",
        "IoU": _summarize_seeds(mean_ious),
        "% of all masks": _summarize_seeds(np.array(mean_ious) / reference_iou),
    }
    has_several_classes = len(first["iou"].keys() - {BACKGROUND}) > 1
    columns = {"box spill": "box_spill", "boundary F": "boundary_f"}
    columns |= {"mask AP50": "mask_ap50"} if first.get("mask_ap50") is not None else {}
    columns |= {"mIoU with background": "miou"} if has_several_classes else {}
    record |= {name: _summarize_seeds([results.get(key) for results in row.results]) for name, key in columns.items()}
    for name in first["iou"] if has_several_classes else ():
        record[f"IoU {name}"] = _summarize_seeds([results["iou"][name] for results in row.results])
    return _insert_published(record, row.published)


def _build_edge_records(row: TableRow) -> Iterator[_Record]:
    """Yields a line for each class, after one for their mean if there are several."""
    first = row.results[0]
    variants = {", test NMS" * first["protocol"]["test_nms"]: row.results}
    if all("with_test_nms" in results for results in row.results):
        variants[", test NMS"] = [results["with_test_nms"] for results in row.results]
    class_names = list(first["mf_by_class"])
    for name in [None] * (len(class_names) > 1) + class_names:
        record: _Record = {"method": row.name, "class": name or "mean", "seeds": str(len(row.results))}
        for suffix, seed_results in variants.items():
            for key in ("mf", "ap"):
                scores = [results[f"{key}_by_class"][name] if name else results[key] for results in seed_results]
                record[key.upper() + suffix] = _summarize_seeds(scores)
        yield _insert_published(record, row.published, f"{record['class']}: ")


def _insert_published(record: _Record, published: str | Sequence[tuple[str, float]], prefix: str = "") -> _Record:
    """Adds each published figure whose key is `prefix` and a column's name after that column, or a text at the end."""
    if isinstance(published, str):
        return record | {"published": published} if published else record
    figures, extended = dict(published), _Record()
    for name, cell in record.items():
        extended[name] = cell
        if prefix + name in figures:
            extended[f"{name}, published"] = f"{figures[prefix + name]:g}"
    return extended


def _list_mean_ious(row: TableRow) -> list[float]:
    """The mean IoU of the object classes, for each seed."""
    by_seed = (
        [value for name, value in results["iou"].items() if name != BACKGROUND and value is not None]
        for results in row.results
    )
    return [float(np.mean(ious)) if ious else math.nan for ious in by_seed]


def _compute_cost(row: TableRow) -> float:
    counts = [results["protocol"]["objects"] for results in row.results]
    return float(np.mean([MASK_PRICE * count["masked"] + BOX_PRICE * count["boxed"] for count in counts]))


def _plot_costs(table_rows: Sequence[TableRow]) -> np.ndarray:
    points = collections.defaultdict(list)
    for row in table_rows:
        mean, spread = _summarize_seeds(_list_mean_ious(row))
        points[row.name].append((_compute_cost(row), mean, np.nan_to_num(spread)))
    return charts.plot_score_against_cost(points)


def _summarize_seeds(values: Any) -> _Score:
    scores = np.array(values, float)
    return _Score(scores.mean(), scores.std(ddof=1) if len(scores) > 1 else math.nan)


def _format_fraction(fraction: float) -> str:
    return tables.format_percent(None if math.isnan(fraction) else fraction)


def _format_cell(cell: str | _Score) -> str:
    if isinstance(cell, str):
        return cell
    return _format_fraction(cell.mean) + ("" if math.isnan(cell.spread) else f" ± {_format_fraction(cell.spread)}")


def _split_scores(record: _Record) -> Iterator[tuple[str, str]]:
    """Yields the CSV cells of a line, in which the mean and the spread of a score are separate numbers."""
    for name, cell in record.items():
        if isinstance(cell, str):
            yield name, cell
        else:
            yield name, _format_fraction(cell.mean)
            yield "spread" if name == "IoU" else f"{name}, spread", _format_fraction(cell.spread)


def _align_columns(records: Sequence[Mapping[str, str]]) -> list[list[str]]:
    """Returns the header and the lines. A column that earlier records lack follows its predecessor in its record."""
    header: list[str] = []
    for record in records:
        index = 0
        for name in record:
            if name not in header:
                header.insert(index, name)
            index = header.index(name) + 1
    return [header, *([record.get(name, "n/a") for name in header] for record in records)]
