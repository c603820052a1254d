"""For `compare`: the thesis's Table 7.1, label flipping for cars and persons. Set data.root."""

from ml_collections import ConfigDict

from jboxseg.config import load

_THESIS_RULE = {"method.margin": -1, "method.variance": "exponential", "method.threshold": 25}
"""The thesis gives neither the form of the variance nor the threshold. See docs/papers.md."""
_FLIPPING = {"method.name": "label_uncertainty", "data.num_masks": 500}
_COLUMNS = ("masks", "box images", "mIoU with background", "IoU background", "IoU car", "IoU person")
_FLIPPING_FIGURES = (500, 2280, 77.75, 98.01, 82.05, 53.2)
_ROWS = (
    ("masks_only", {"method.name": "masks_only", "data.num_masks": -1}, (2780, 0, 79.8, 98.21, 85.82, 55.68)),
    ("masks_only", {"method.name": "masks_only", "data.num_masks": 500}, (500, 0, 73.36, 97.55, 79.94, 42.58)),
    ("label_uncertainty, thesis's rule", _FLIPPING | _THESIS_RULE, _FLIPPING_FIGURES),
    ("label_uncertainty", _FLIPPING, _FLIPPING_FIGURES),
)


def get_config() -> ConfigDict:
    config = load("cityscapes_car_person")
    config.compare.update(name="table-7.1", reference_size=2780)
    config.compare.rows = tuple(
        {"name": name, "settings": settings, "published": dict(zip(_COLUMNS, figures, strict=True))}
        for name, settings, figures in _ROWS
    )
    return config
