"""Draws an image-sized array with a colour bar."""

import numpy as np
from matplotlib.figure import Figure

from jboxseg.reports.charts import render_figure


def plot_heat_map(values: np.ndarray, label: str, picture: np.ndarray | None = None, caption: str = "") -> np.ndarray:
    """The colours span 0 to the maximum of `values` `[h, w]`. `picture`, with its `caption`, is drawn beside them."""
    panel_count, aspect = 1 if picture is None else 2, np.clip(values.shape[0] / values.shape[1], 0.25, 2)
    figure = Figure((5 * panel_count + 0.9, 5 * aspect + 0.4), dpi=110, layout="compressed")
    panels = figure.subplots(1, panel_count, squeeze=False)[0]
    figure.colorbar(panels[0].imshow(values, "inferno", vmin=0, vmax=max(float(values.max()), 1e-6)), ax=panels[0])
    if picture is not None:
        panels[1].imshow(picture)
    for axes, title in zip(panels, (label, caption), strict=False):
        axes.set_title(title, fontsize="medium", parse_math=False)
        axes.set_axis_off()
    return render_figure(figure)
