"""Detects two failures of training on boxes that the loss does not show: collapse, and rectangular predictions."""

from jboxseg.metrics.segmentation import Counts
from jboxseg.structures.classes import Classes


def diagnose_failures(counts: Counts | None, classes: Classes, box_fill: float | None = None) -> list[str]:
    """Warnings from validation counts or, without any, from the fraction of box pixels predicted as objects."""
    collapse_remedy = (
        "Add masks, or train longer; with label_uncertainty, raise method.masks_first or method.threshold."
    )
    rectangle_remedy = "Add masks, or train longer; with label_uncertainty, lower method.threshold."
    if counts is None:
        if box_fill is not None and box_fill < 0.1:
            return [f"The model has collapsed to background: it fills {box_fill:.0%} of the boxes. {collapse_remedy}"]
        if box_fill is not None and box_fill > 0.93:
            return [f"The model may be drawing rectangles: it fills {box_fill:.0%} of the boxes. {rectangle_remedy}"]
        return []
    warnings = []
    true, predicted = counts.confusion.sum(1)[1:], counts.confusion.sum(0)[1:]
    if missing_classes := [name for name, t, p in zip(classes.names, true, predicted, strict=True) if p < 0.1 * t]:
        warnings.append(
            f"The model has collapsed: it almost never predicts {', '.join(missing_classes)}. {collapse_remedy}"
        )
    spilled, background = counts.spill
    if spilled > 0.5 * background:
        description = f"{spilled / background:.0%} of the background inside boxes is predicted as object"
        warnings.append(f"The model is drawing rectangles: {description}. {rectangle_remedy}")
    return warnings
