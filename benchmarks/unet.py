"""The baseline for the model: a U-Net with a pretrained ResNet-18 in PyTorch, trained for a given time.

The decoder is the default of segmentation_models.pytorch. It trains on our sampler's crops with our augmentation.
"""

import itertools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.torch_models import ResNet18
from jboxseg import config
from jboxseg.data.batches import Sampler
from jboxseg.data.dataset import Dataset
from jboxseg.inference.model_files import ModelMetadata
from jboxseg.inference.objects import PixelMaps, PredictedObjects, decode_objects
from jboxseg.io import images
from jboxseg.io.threads import map_with_prefetch
from jboxseg.models import hub, pretrained
from jboxseg.ops.augment import COLOR_SCALE
from jboxseg.structures.batch import MEAN_COLOR, Batch
from jboxseg.structures.classes import IGNORE
from jboxseg.structures.image_size import Size

_DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
_LEARNING_RATE, _WARMUP, _STRIDE = 1e-3, 0.05, 32
_HEAD_RATE = 10
"""Without a higher rate for the last layer, a short run predicts only background for a rare class."""


class UNet(nn.Module):
    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.encoder, self.blocks = ResNet18(), nn.ModuleList()
        for inputs, width in zip((512 + 256, 256 + 128, 128 + 64, 64 + 64, 32), (256, 128, 64, 32, 16), strict=True):
            layers = [
                (nn.Conv2d(channels, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(inplace=True))
                for channels in (inputs, width)
            ]
            self.blocks.append(nn.Sequential(*itertools.chain(*layers)))
        self.head = nn.Conv2d(16, outputs, 3, padding=1)

    def forward(self, centred: Tensor) -> Tensor:
        """Logits for pixels `[N, H, W, 3]` from which `MEAN_COLOR` has been subtracted."""
        x = (centred / centred.new_tensor(COLOR_SCALE)).permute(0, 3, 1, 2)
        with torch.autocast(_DEVICE.type, torch.bfloat16, enabled=_DEVICE.type == "cuda"):
            *skips, x = self.encoder(x)
            for block in self.blocks:
                x = F.interpolate(x, scale_factor=2)
                x = block(torch.cat([x, skips.pop()], 1) if skips else x)
            return self.head(x).float()


def _augment_batch(batch: Batch, crop: Size) -> tuple[Tensor, Tensor]:
    """What `tasks.task.augment_batch` does in JAX. Returns the centred pixels and the labels."""
    image, mask, warp, color = (
        torch.from_numpy(x).to(_DEVICE).float() for x in (batch.image, batch.mask, batch.warp, batch.color)
    )
    x, y = (
        (warp[:, axis, 1:] + warp[:, axis, :1] * (torch.arange(crop[1 - axis], device=_DEVICE) + 0.5))
        / mask.shape[2 - axis]
        for axis in (0, 1)
    )
    grid, mean = 2 * torch.stack(torch.broadcast_tensors(x[:, None], y[..., None]), -1) - 1, x.new_tensor(MEAN_COLOR)
    centred = F.grid_sample((image - mean).permute(0, 3, 1, 2), grid, align_corners=False)
    centred = torch.einsum("nihw,noi->nhwo", centred, color[..., :3]) + color[:, None, None, :, 3]
    labels = F.grid_sample(mask[:, None] - IGNORE, grid, "nearest", align_corners=False)[:, 0] + IGNORE
    return centred.clamp(-mean, 255 - mean).contiguous(), labels.long()


def _compute_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy, plus the Dice loss of each class that the batch contains."""
    y = labels[:, None] == torch.arange(1, logits.shape[1], device=_DEVICE)[:, None, None]
    p = logits.softmax(1)[:, 1:] * (labels != IGNORE)[:, None]
    dice, is_present = (2 * (p * y).sum((0, 2, 3)) + 1) / ((p + y).sum((0, 2, 3)) + 1), y.sum((0, 2, 3)) > 0
    dice_loss = ((1 - dice) * is_present).sum() / is_present.sum().clamp(min=1)
    return F.cross_entropy(logits, labels, ignore_index=IGNORE) + dice_loss


class UNetBaseline:
    """It has the parts of `Predictor` that `score_model` uses. Its objects are connected regions."""

    def __init__(self, data: Dataset, run_config: config.Config) -> None:
        self._data, self._config = data, run_config
        self.model_metadata = ModelMetadata("resnet18", data.classes, len(data.classes.boxed), run_config.data.max_side)
        torch.manual_seed(run_config.seed)
        self._network, backbone = UNet(len(data.classes.boxed)), pretrained.RESNETS[18]
        tensors = hub.read_tensors(
            hub.fetch_weights(backbone.repository, backbone.revision, config_key="model.weights")
        )
        self._network.encoder.load_state_dict(
            {name: torch.tensor(value) for name, value in tensors.items() if not name.startswith("fc.")}
        )
        self._network.to(_DEVICE, memory_format=torch.channels_last)

    def train_network(self, seconds: float, clock: Callable[[], float] = time.perf_counter) -> dict[str, Any]:
        """AdamW, with a linear warm-up and a decay of power 0.9 that reaches 0 after `seconds`."""
        crop, network = self._config.data.crop, self._network.train()
        sampler = Sampler(
            self._data.train, self._config.seed, self._config.train.batch_size, crop, self._config.augment
        )
        groups = [{"params": module.parameters()} for module in (network.encoder, network.blocks, network.head)]
        optimizer, start, steps = torch.optim.AdamW(groups, fused=True), clock(), 0
        for batch in map_with_prefetch(sampler.build_batch, range(10**9)):
            if (progress := (clock() - start) / seconds) >= 1:
                break
            rate = _LEARNING_RATE * min(progress / _WARMUP, ((1 - progress) / (1 - _WARMUP)) ** 0.9)
            for group, factor in zip(optimizer.param_groups, (1, 1, _HEAD_RATE), strict=True):
                group["lr"] = rate * factor
            pixels, labels = _augment_batch(batch, crop)
            optimizer.zero_grad()
            _compute_loss(network(pixels), labels).backward()
            optimizer.step()
            steps += 1
        network.eval()
        return {"steps": steps, "seconds": clock() - start}

    @torch.no_grad()
    def find_objects(self, pixels: np.ndarray, size: Size) -> PredictedObjects:
        height, width, _ = pixels.shape
        centred = torch.from_numpy(np.float32(pixels) - np.float32(MEAN_COLOR)).to(_DEVICE)
        logits = self._network(F.pad(centred, (0, 0, 0, -width % _STRIDE, 0, -height % _STRIDE))[None])
        scores, labels = (x.cpu().numpy() for x in logits[0, :, :height, :width].softmax(0).max(0))
        labels = labels.astype(np.uint8)
        return decode_objects(PixelMaps(images.resize_mask(labels, size), labels, scores, None), self._data.classes)
