"""For `compare`: the thesis's Table 5.1, regression with uncertainty. Set data.root."""

from ml_collections import ConfigDict

from jboxseg.config import load

_REGRESSION = {"method.name": "regression_uncertainty"}
_ROWS = (
    ("masks_only", {"method.name": "masks_only"}, 2780, 0, 86.9),
    ("masks_only", {"method.name": "masks_only"}, 500, 0, 78.6),
    ("filled_boxes", {"method.name": "filled_boxes"}, 500, 2280, 69.43),
    ("regression, whole image", _REGRESSION | {"method.variance_in": "image"}, 500, 2280, 79.02),
    ("regression, boxes only", _REGRESSION | {"method.variance_in": "boxes"}, 500, 2280, 83.04),
)
"""The name and settings, then the published numbers of mask images and box images, and the car IoU."""


def get_config() -> ConfigDict:
    config = load("cityscapes_car")
    config.compare.update(name="table-5.1", reference_size=2780)
    config.compare.rows = tuple(
        {
            "name": name,
            "settings": settings | {"data.num_masks": -1 if mask_count == 2780 else mask_count},
            "published": {"masks": mask_count, "box images": box_count, "IoU": iou},
        }
        for name, settings, mask_count, box_count, iou in _ROWS
    )
    return config
