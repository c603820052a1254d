"""For `compare`: the thesis's Table 6.1, label flipping for one class. Set data.root."""

from ml_collections import ConfigDict

from jboxseg.config import load

_THESIS_RULE = {"method.margin": -1, "method.variance": "exponential", "method.threshold": 25}
"""The thesis gives neither the form of the variance nor the threshold. See docs/papers.md."""
_RULES = {
    "label_uncertainty, thesis's rule": {"method.name": "label_uncertainty"} | _THESIS_RULE,
    "label_uncertainty": {"method.name": "label_uncertainty"},
}
_ROWS = (
    ("masks_only", {"method.name": "masks_only"}, 2780, 0, 86.9),
    ("masks_only", {"method.name": "masks_only"}, 500, 0, 78.6),
    ("filled_boxes", {"method.name": "filled_boxes"}, 0, 2780, 69.18),
    ("filled_boxes", {"method.name": "filled_boxes"}, 500, 2280, 69.43),
    *(
        (name, settings, mask_count, 2780 - mask_count, iou)
        for name, settings in _RULES.items()
        for mask_count, iou in ((500, 85.45), (400, 85.32), (300, 85.42), (200, 84.37), (100, 81))
    ),
)
"""The name and settings, then the published numbers of mask images and box images, and the car IoU."""


def get_config() -> ConfigDict:
    config = load("cityscapes_car")
    config.compare.update(name="table-6.1", reference_size=2780)
    config.compare.rows = tuple(
        {
            "name": name,
            "settings": settings | {"data.num_masks": -1 if mask_count == 2780 else mask_count},
            "published": {"masks": mask_count, "box images": box_count, "IoU": iou},
        }
        for name, settings, mask_count, box_count, iou in _ROWS
    )
    return config
