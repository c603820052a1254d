"""Small generated data sets: a COCO export of boxes, and PNG masks for some of its images."""

import json

import numpy as np
from PIL import Image

from jboxseg import config
from jboxseg.data import dataset

NAMES = ("apple", "plum")
SIZE = (48, 96)


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def generate_image(seed, size=SIZE):
    """A smooth random texture."""
    knots = np.random.default_rng(seed).integers(40, 200, (size[0] // 8, size[1] // 8, 3), np.uint8)
    return np.array(Image.fromarray(knots).resize(size[::-1], Image.Resampling.BICUBIC))


def draw_ellipse(box, size=SIZE):
    x0, y0, x1, y1 = box
    y, x = np.indices(size) + 0.5
    return np.hypot((2 * x - x0 - x1) / (x1 - x0), (2 * y - y0 - y1) / (y1 - y0)) <= 1


def draw_mask(objects, size=SIZE):
    mask = np.zeros(size, np.uint8)
    for label, box, *_ in objects:
        mask[draw_ellipse(box, size)] = label
    return mask


def write_project(root, objects_by_image, masks_by_index=None, names=NAMES, mask_names=None, size=SIZE):
    """An object is a label, a box's corners and any polygons. Returns the data config's keywords."""
    entries, annotations = [], []
    for index, objects in enumerate(objects_by_image):
        save_image(root / f"export/{index:03}.png", generate_image(index, size))
        entries.append({"id": index, "file_name": f"{index:03}.png", "height": size[0], "width": size[1]})
        for label, (x0, y0, x1, y1), *polygons in objects:
            annotation = {"image_id": index, "category_id": label, "bbox": [x0, y0, x1 - x0, y1 - y0]}
            annotations.append(annotation | {"id": len(annotations) + 1, "segmentation": polygons})
    categories = [{"id": label, "name": name} for label, name in enumerate(names, 1)]
    content = {"images": entries, "annotations": annotations, "categories": categories}
    (root / "export/boxes.json").write_text(json.dumps(content))
    if not masks_by_index:
        return {"root": str(root / "export")}
    for index, mask in masks_by_index.items():
        save_image(root / f"masks/{index:03}.png", mask)
    (root / "masks/classes.txt").write_text("\n".join(mask_names or ("background", *names)))
    return {"root": str(root / "export"), "masks": str(root / "masks")}


def load_project(keywords, seed=0, **overrides):
    return dataset.load_dataset(config.Data(**keywords, **overrides), seed)
