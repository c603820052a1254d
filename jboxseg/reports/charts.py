"""Plots, as uint8 RGB arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure


def render_figure(figure: Figure) -> np.ndarray:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]


def plot_curves(rows: Sequence[Mapping[str, float]]) -> np.ndarray:
    """Plots the logged values against the step."""
    names = sorted({name for row in rows for name in row})
    groups = {
        "loss": [name for name in names if name.startswith("loss")],
        "fraction of box pixels": [name for name in names if name in ("box_fill", "flipped")],
        "validation": [name for name in names if name.startswith("val/")],
        "learning rate": ["learning_rate"],
    }
    groups = {title: group for title, group in groups.items() if group}
    figure = Figure((3.6 * len(groups), 2.8), dpi=110, layout="constrained")
    for axes, (title, group) in zip(figure.subplots(1, len(groups), squeeze=False)[0], groups.items(), strict=True):
        for name in group:
            points = np.array([(row["step"], row[name]) for row in rows if name in row])
            axes.plot(*points.T, linewidth=1, marker="." if len(points) < 20 else "")
        axes.set(title=title, xlabel="step")
        _add_legend(axes, group, axes.lines)
    return render_figure(figure)


def plot_histograms(values: Mapping[str, np.ndarray], title: str) -> np.ndarray:
    """Plots the ten largest groups of positive values, on a logarithmic axis."""
    figure = Figure((6, 2.8), dpi=100, layout="constrained")
    axes = figure.subplots()
    bins = np.geomspace(1, max(2, *(group.max() for group in values.values())), 40).tolist()
    names = sorted(values, key=lambda name: -len(values[name]))[:10]
    for name in names:
        axes.hist(values[name].clip(1), bins, histtype="step")
    axes.set(xscale="log", xlabel=title)
    axes.xaxis.set_major_formatter("{x:g}")
    _add_legend(axes, names, axes.patches)
    return render_figure(figure)


def plot_score_against_cost(points: Mapping[str, Sequence[tuple[float, float, float]]]) -> np.ndarray:
    """Plots one line for each name, through its (cost, mean, standard deviation) points."""
    figure = Figure((6.4, 4), dpi=110, layout="constrained")
    axes = figure.subplots()
    lines = []
    for line in points.values():
        cost, mean, deviation = np.array(sorted(line)).T
        lines.append(axes.errorbar(cost, 100 * mean, 100 * deviation, marker="o", capsize=3))
    axes.set(xlabel="labelling cost in dollars", ylabel="IoU of the object classes, %")
    _add_legend(axes, list(points), lines)
    return render_figure(figure)


def plot_precision_recall(curves: Mapping[str, Mapping[str, Sequence[float]]]) -> np.ndarray:
    """Plots one curve for each class, over contours of the F-measure."""
    figure = Figure((6, 4.4), dpi=110, layout="constrained")
    axes = figure.subplots()
    recall, precision = np.meshgrid(*[np.linspace(0.01, 1, 100)] * 2)
    axes.contour(
        recall, precision, 2 / (1 / recall + 1 / precision), np.arange(1, 10) / 10, colors="0.85", linewidths=0.7
    )
    axes.set_prop_cycle(color=matplotlib.colormaps["tab20" if len(curves) > 10 else "tab10"](range(20)))
    for curve in curves.values():
        points = np.array([curve["recall"], curve["precision"]])
        axes.plot(*points[:, points[0] > 0], marker=".", markersize=3)
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1))
    _add_legend(axes, list(curves), axes.lines)
    return render_figure(figure)


def _add_legend(axes: Axes, names: Sequence[str], handles: Sequence[Any]) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    for text in axes.legend(handles, names, frameon=False, fontsize="small").get_texts():
        text.set_parse_math(False)  # A dollar sign in a class name is not TeX.
