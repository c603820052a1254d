"""Formats scores and tables as text."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any


def format_percent(fraction: float | None) -> str:
    return "n/a" if fraction is None else f"{100 * fraction:.1f}"


def format_score_rows(results: Mapping[str, Any]) -> list[list[str]]:
    scores: dict[str, float | None] = {}
    if "mf" in results:
        for key in ("mf", "ap"):
            scores |= {f"{key.upper()} {name}": value for name, value in results[f"{key}_by_class"].items()}
        scores |= {"mean MF (ODS)": results["mf"], "mean AP": results["ap"]}
    if "iou" in results:
        scores |= {f"IoU {name}": value for name, value in results["iou"].items()}
        scores |= {"mIoU": results["miou"], "boundary F": results["boundary_f"], "box spill": results["box_spill"]}
    if results.get("mask_ap") is not None:
        scores |= {"mask AP": results["mask_ap"], "mask AP50": results["mask_ap50"]}
    return [["score", "%"], *([name, format_percent(value)] for name, value in scores.items())]


def format_plain_text(rows: Sequence[Sequence[str]]) -> str:
    """Aligns the columns for a terminal, and escapes control characters."""
    rows = [[cell if cell.isprintable() else ascii(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)


def format_markdown(rows: Sequence[Sequence[str]]) -> str:
    escaped = [[re.sub(r"([\\`*|<>\[\]&~]|\b_|_\b)", r"\\\1", " ".join(cell.split())) for cell in row] for row in rows]
    escaped.insert(1, [":--", *["--:"] * (len(rows[0]) - 1)])
    return "".join(f"| {' | '.join(row)} |\n" for row in escaped)


def format_csv(rows: Sequence[Sequence[str]]) -> str:
    """A leading apostrophe prevents a spreadsheet from evaluating a cell as a formula."""
    text = io.StringIO()
    csv.writer(text).writerows([f"'{cell}" if re.match(r"\s*[-=+@]", cell) else cell for cell in row] for row in rows)
    return text.getvalue()
