"""The thesis's training step and prediction in PyTorch, in each way that people run it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.torch_models import ResNet18Segmenter, build_erfnet
from benchmarks.torch_pyramid import Pyramid

MODELS = {"erfnet": build_erfnet, "resnet18": ResNet18Segmenter, "dinov2_pyramid": Pyramid}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Variant(NamedTuple):
    bf16: bool = False
    channels_last: bool = True
    compiled: bool = False


VARIANTS = {
    "eager float32": Variant(channels_last=False),
    "eager float32 channels-last": Variant(),
    "eager bf16 channels-last": Variant(bf16=True),
    "compiled bf16 channels-last": Variant(bf16=True, compiled=True),
}


def uncertainty_loss(outputs: Tensor, labels: Tensor, weak: Tensor, samples: int = 8, threshold: float = 2.5) -> Tensor:
    """`label_uncertainty` with `margin=None`, for outputs `[N, C, H, W]`. Pixels share their draws, as in jboxseg."""
    mean, raw = outputs.float().chunk(2, 1)
    variance = F.softplus(raw) + 1e-6
    flip = weak & (variance.detach().amax(1) > threshold)
    if mean.shape[1] == 1:
        scaled = mean.detach() / torch.sqrt(1 + math.pi * variance / 8)
        variance_loss = F.binary_cross_entropy_with_logits(scaled[:, 0], labels.float(), reduction="none")
        label_loss = F.binary_cross_entropy_with_logits(mean[:, 0], (labels * ~flip).float())
    else:
        half = torch.randn(samples // 2, *mean.shape[:2], 1, 1, device=mean.device)
        draws = mean.detach() + variance.sqrt() * torch.cat([half, -half])
        variance_loss = -torch.log(draws.softmax(2).mean(0).gather(1, labels[:, None])[:, 0] + 1e-30)
        label_loss = F.cross_entropy(mean, torch.where(flip, mean.argmax(1), labels))
    return label_loss + (variance_loss * weak).mean()


class TorchBaseline:
    def __init__(self, model: str, outputs: int, variant: Variant) -> None:
        torch.backends.cudnn.benchmark = True
        self.variant = variant
        self.layout = torch.channels_last if variant.channels_last else torch.contiguous_format
        self.model = MODELS[model](outputs).to(DEVICE, memory_format=self.layout)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 5e-4, weight_decay=2e-4, fused=True)
        self._loss, self._labels = map(self._compile_function, (self._compute_loss, self._compute_labels))

    def _compile_function(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        if not self.variant.compiled:
            return function
        # On a CPU this only proves that the step traces: there are no CUDA graphs to gain from.
        options = {"mode": "reduce-overhead"} if DEVICE == "cuda" else {"backend": "eager"}
        return torch.compile(function, dynamic=False, **options)

    def _compute_outputs(self, pixels: Tensor) -> Tensor:
        x = (pixels.permute(0, 3, 1, 2).float() / 58 - 2).contiguous(memory_format=self.layout)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=self.variant.bf16):
            return self.model(x)

    def _compute_loss(self, pixels: Tensor, labels: Tensor, weak: Tensor) -> Tensor:
        return uncertainty_loss(self._compute_outputs(pixels), labels.long(), weak)

    def _compute_labels(self, pixels: Tensor) -> Tensor:
        mean = self._compute_outputs(pixels).chunk(2, 1)[0]
        return (mean[:, 0] > 0 if mean.shape[1] == 1 else mean.argmax(1)).byte()

    def step(self, *batch: Tensor) -> None:
        torch.compiler.cudagraph_mark_step_begin()
        self.optimizer.zero_grad()
        self._loss(*(x.to(DEVICE, non_blocking=True) for x in batch)).backward()
        self.optimizer.step()

    def make_step_runner(self, *batch: Tensor) -> Callable[[int], None]:
        """Training on one batch that stays on the device, its labels already drawn."""
        batch = tuple(x.to(DEVICE) for x in batch)

        def run(calls: int) -> None:
            for _ in range(calls):
                self.step(*batch)
            synchronize_device()

        return run

    def make_prediction_runner(self, pixels: Tensor) -> Callable[[int], None]:
        """Images on the host to labels on the host."""
        self.model.eval()

        @torch.no_grad()
        def run(calls: int) -> None:
            for _ in range(calls):
                self._labels(pixels.to(DEVICE)).cpu()

        return run


def synchronize_device() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
