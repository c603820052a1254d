"""The baseline for masks from boxes: SAM 2.1 tiny in `transformers`, on the whole image, clipped to each box."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
import transformers

from jboxseg.labeller.crops import compute_box_window
from jboxseg.models.sam2.weights import REPOSITORIES
from jboxseg.structures.shapes import Patch

_SIDE = 1024
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_BOXES_PER_CALL = 16


class SamBaseline:
    """With `pretrained=False` it has random weights, for timing without a download."""

    def __init__(self, pretrained: bool = True) -> None:
        repository, revision = REPOSITORIES["tiny"]
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        has_bfloat16 = self._device == "cuda" or torch.cpu._is_avx512_bf16_supported()
        self._dtype = torch.bfloat16 if has_bfloat16 else torch.float32
        if pretrained:
            model = transformers.Sam2Model.from_pretrained(repository, revision=revision)
        else:
            model = transformers.Sam2Model(transformers.Sam2Config())
        self._model = model.eval().to(self._device, self._dtype)

    @torch.inference_mode()
    def predict_patches(self, pixels: np.ndarray, boxes: np.ndarray) -> tuple[list[Patch], list[float]]:
        """Has the interface of `Labeller.predict_patches`."""
        size, patches, scores = pixels.shape[:2], [], []
        mean, deviation = (torch.tensor(values, device=self._device) for values in (_MEAN, _DEVIATION))
        image = (torch.tensor(pixels, device=self._device) / 255 - mean) / deviation
        image = F.interpolate(image.permute(2, 0, 1)[None], (_SIDE, _SIDE), mode="bilinear", antialias=True)
        embeddings = self._model.get_image_embeddings(image.to(self._dtype))
        for batch in np.split(boxes, range(_BOXES_PER_CALL, len(boxes), _BOXES_PER_CALL)):
            prompts = torch.tensor(batch * _SIDE / np.tile(size[::-1], 2), dtype=torch.float32, device=self._device)
            outputs = self._model(image_embeddings=embeddings, input_boxes=prompts[None], multimask_output=False)
            masks = (F.interpolate(outputs.pred_masks[0].float(), size, mode="bilinear")[:, 0] > 0).cpu().numpy()
            for box, mask in zip(batch, masks, strict=True):
                rows, columns = compute_box_window(box, size)
                patches.append(Patch(columns.start, rows.start, mask[rows, columns]))
            scores += outputs.iou_scores.flatten().tolist()
        return patches, scores


@functools.cache
def load_baseline() -> SamBaseline:
    return SamBaseline()
