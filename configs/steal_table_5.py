"""For `compare`: STEAL's Table 5, its ablation of the losses, and active alignment of noisy labels. Set data.root."""

from ml_collections import ConfigDict

from jboxseg.config import load

_COLUMNS = ("MF", "MF, test NMS", "AP", "AP, test NMS")
_FIGURES = {
    "mean": ((69.29, 70.31, 61.30, 68.13), (70.67, 71.42, 66.44, 68.89)),
    "road": ((87.23, 88.13, 68.38, 88.83), (88.08, 88.94, 89.54, 90.86)),
    "sidewalk": ((76.08, 76.53, 69.61, 73.94), (77.62, 78.21, 75.72, 78.94)),
    "building": ((75.73, 76.75, 70.28, 76.86), (77.08, 77.75, 74.95, 77.36)),
    "wall": ((47.86, 48.70, 40.00, 42.06), (50.02, 50.59, 42.72, 43.01)),
    "fence": ((47.57, 48.60, 39.26, 41.75), (49.62, 50.39, 41.53, 42.33)),
    "pole": ((73.67, 74.21, 61.74, 69.81), (75.48, 75.54, 65.86, 71.13)),
    "traffic light": ((71.77, 74.54, 62.74, 74.50), (74.01, 76.31, 67.55, 75.57)),
    "traffic sign": ((75.19, 76.38, 73.02, 76.98), (76.66, 77.45, 75.84, 77.60)),
    "vegetation": ((80.58, 81.32, 72.77, 79.67), (81.51, 82.28, 77.85, 81.60)),
    "terrain": ((58.39, 58.98, 50.91, 56.48), (59.41, 60.19, 52.72, 56.98)),
    "sky": ((86.78, 87.26, 80.72, 87.73), (87.24, 87.99, 82.70, 87.30)),
    "person": ((81.00, 81.90, 76.06, 83.21), (81.90, 82.48, 79.89, 83.21)),
    "rider": ((68.18, 69.05, 60.49, 68.10), (69.87, 70.18, 62.59, 66.79)),
    "car": ((89.31, 90.27, 79.43, 91.20), (89.50, 90.40, 91.07, 91.59)),
    "truck": ((48.99, 50.93, 40.86, 44.17), (52.15, 53.31, 45.26, 45.33)),
    "bus": ((67.82, 68.41, 62.27, 66.69), (67.80, 68.50, 67.73, 66.64)),
    "train": ((50.84, 52.11, 42.87, 44.77), (53.60, 53.39, 47.08, 46.25)),
    "motorcycle": ((55.30, 56.23, 48.84, 52.04), (55.93, 56.99, 50.91, 52.07)),
    "bicycle": ((74.16, 75.66, 64.42, 75.65), (75.17, 76.14, 70.78, 74.41)),
}
"""For each class, the published `_COLUMNS` of CASENet without and with the NMS loss."""


def get_config() -> ConfigDict:
    config = load("steal_cityscapes")
    config.edges.align_from = load("steal_sbd").edges.align_from
    config.compare.name = "table-steal"
    without_nms, with_nms = (
        {
            f"{name}: {column}": figure
            for name, rows in _FIGURES.items()
            for column, figure in zip(_COLUMNS, rows[index], strict=True)
        }
        for index in (0, 1)
    )
    unaligned, noisy = {"edges.align_from": 0}, {"edges.label_noise": 3}
    rows = (
        ("cross-entropy", unaligned | {"edges.nms": 0, "edges.direction": 0}, without_nms),
        ("with NMS loss", unaligned | {"edges.direction": 0}, with_nms),
        ("with NMS and direction losses", unaligned, with_nms),
        ("noisy labels", unaligned | noisy, {}),
        ("noisy labels, level set", noisy, {}),
        ("noisy labels, registration", noisy | {"edges.align_method": "registration"}, {}),
    )
    config.compare.rows = tuple(dict(zip(("name", "settings", "published"), row, strict=True)) for row in rows)
    return config
