"""Draws the documentation's pictures: `python docs/figures.py runs/demo runs/edges_demo NUCLEI LABELLER`.

The runs are those of both demos. NUCLEI is the subject `nuclei`, and LABELLER was adapted to 8 of its masks.
"""

import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

import jboxseg
from jboxseg import config, losses
from jboxseg.data import dataset, examples
from jboxseg.io import images
from jboxseg.reports import charts, pictures
from jboxseg.runs.directory import read_run_config
from jboxseg.stages import report, resolve_config
from jboxseg.structures.instances import Instance
from jboxseg.structures.shapes import Bitmap
from jboxseg.structures.statistics import Gaussian

OUTPUT_DIRECTORY = Path(__file__).parent / "pictures"


def draw_report_panels(workdir: Path, picture_name: str) -> None:
    experiment, model = resolve_config.build_experiment(read_run_config(workdir)[0]), jboxseg.load(workdir)
    figure = Figure((10, 3.7), dpi=110, layout="constrained")
    for row, (axes_row, example) in enumerate(zip(figure.subplots(2, 4), experiment.data.val, strict=False)):
        for axes, (title, picture) in zip(
            axes_row, report.render_panels(experiment.task, example, model).items(), strict=True
        ):
            axes.imshow(picture)
            axes.set(title="" if row else title)
            axes.set_axis_off()
    Image.fromarray(charts.render_figure(figure)).save(OUTPUT_DIRECTORY / picture_name, quality=88)


def draw_labelled_boxes(root: Path, labeller_directory: Path) -> None:
    """Of the square validation images, the one with the median box count: with its boxes, and with their masks."""
    validation_set = dataset.load_dataset(config.Data(root=str(root)), 0).val
    ordered = sorted((e for e in validation_set if e.size[0] == e.size[1]), key=lambda e: len(e.boxes.labels))
    example = ordered[len(ordered) // 2]
    image, boxes = examples.load_source_image(example), example.boxes
    patches, _ = jboxseg.load_labeller(labeller_directory).predict_patches(image, np.float64(boxes.corners))
    instances = [Instance(1, box, Bitmap.from_patch(patch)) for box, patch in zip(boxes.corners, patches, strict=True)]
    enlarged = images.resize_image(image, (512, 512))
    panels = (
        pictures.draw_boxes(enlarged, boxes.corners * 512 / len(image), boxes.labels),
        np.full((512, 8, 3), 255, np.uint8),
        pictures.draw_objects(enlarged, instances, example.size),
    )
    Image.fromarray(np.hstack(panels)).save(OUTPUT_DIRECTORY / "nuclei.jpg", quality=88)


def plot_loss_surfaces() -> None:
    """The thesis's figures 5.1 to 6.7, for a pixel whose box label is 1."""
    figure = Figure((13, 9), dpi=90, layout="constrained")
    axes = iter(figure.subplots(3, 4).flat)

    def plot_lines(title: str, x: np.ndarray, name: str, curves: dict[str, np.ndarray]) -> None:
        panel = next(axes)
        for label, y in curves.items():
            panel.plot(x, y, label=label)
        panel.set(title=title, xlabel=name)
        panel.legend(frameon=False)

    def plot_surface(title: str, mean: np.ndarray, variance: np.ndarray, loss: np.ndarray) -> None:
        panel = next(axes)
        figure.colorbar(panel.contourf(mean, variance, loss, 20))
        panel.set(title=title, xlabel="μ", ylabel="σ²")

    def compute_regression_loss(mean: object, variance: object) -> np.ndarray:
        mean, variance = jnp.broadcast_arrays(mean, variance)
        return np.asarray(losses.gaussian_error(Gaussian(mean, variance), jnp.ones(mean.shape)))

    def compute_probit_loss(mean: object, variance: object, label: float = 1.0) -> np.ndarray:
        mean, variance = jnp.broadcast_arrays(mean, variance)
        return np.asarray(losses.probit_cross_entropy(Gaussian(mean, variance), jnp.full(mean.shape, label)))

    y, v = np.linspace(-0.5, 1.5, 100), np.linspace(0.1, 3, 100)
    plot_lines("5.1 squared error", y, "μ", {"label 1": 2 * compute_regression_loss(y, 1.0)})
    plot_lines("5.2 with a variance", v, "σ²", {f"μ = {m}": compute_regression_loss(m, v) for m in (0.0, 0.25, 0.5)})
    plot_surface("5.4 regression loss", *np.meshgrid(y, v), compute_regression_loss(*np.meshgrid(y, v)).clip(None, 3))

    m, v = np.linspace(-4, 4, 100), np.linspace(0, 10, 100)
    grid = np.meshgrid(m, v)
    plot_lines(
        "6.1 cross-entropy",
        m,
        "logit",
        {"sigmoid": np.exp(-compute_probit_loss(m, 0.0)), "loss": compute_probit_loss(m, 0.0)},
    )
    plot_lines("6.2 against σ²", v, "σ²", {f"μ = {k}": compute_probit_loss(k, v) for k in (-2.0, -1.0, 1.0, 2.0)})
    plot_lines("6.2 against μ", m, "μ", {f"σ² = {k}": compute_probit_loss(m, k) for k in (0.0, 3.0, 10.0)})
    plot_lines("6.3 expected sigmoid", v, "σ²", {f"μ = {k}": np.exp(-compute_probit_loss(k, v)) for k in (-2.0, 2.0)})
    plot_surface("6.4, 6.7a: trains σ²", *grid, compute_probit_loss(*grid))
    flipped = {}
    for name, blend in (("6.5a, 6.7b hard flip: trains μ", False), ("6.5b blended flip", True)):
        weight = np.asarray(losses.flip_weight(grid[1][..., None], threshold=2.5, blend=blend))
        flipped[blend] = (1 - weight) * compute_probit_loss(grid[0], 0.0) + weight * compute_probit_loss(
            grid[0], 0.0, 0.0
        )
        plot_surface(name, *grid, flipped[blend])
    plot_surface("6.6 sum, hard", *grid, compute_probit_loss(*grid) + flipped[False])
    plot_surface("6.6 sum, blended", *grid, compute_probit_loss(*grid) + flipped[True])
    Image.fromarray(charts.render_figure(figure)).quantize(128).save(OUTPUT_DIRECTORY / "losses.png", optimize=True)


if __name__ == "__main__":
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    draw_report_panels(Path(sys.argv[1]), "demo.jpg")
    draw_report_panels(Path(sys.argv[2]), "edges.jpg")
    draw_labelled_boxes(Path(sys.argv[3]), Path(sys.argv[4]))
    plot_loss_surfaces()
