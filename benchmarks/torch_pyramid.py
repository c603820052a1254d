"""The default network in PyTorch, with the Flax version's weight names. Sides over 256 must be multiples of 256."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.torch_models import ResNet18

_WIDTH, _WINDOW = 384, 16


class Transformer(nn.Module):
    """DINOv2 small on windows of 16 x 16 patches, with the scales of its norms folded into its linear layers."""

    def __init__(self) -> None:
        super().__init__()
        self.patch = nn.Conv2d(3, _WIDTH, 16, 16, bias=False)
        self.places, self.first = nn.Parameter(torch.randn(1, _WIDTH, 37, 37)), nn.Parameter(torch.randn(1, 1, _WIDTH))
        for block in range(12):
            for name, inputs, outputs in (("qkv", 1, 3), ("out", 1, 1), ("fc1", 1, 4), ("fc2", 4, 1)):
                self.add_module(f"{name}{block}", nn.Linear(inputs * _WIDTH, outputs * _WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        grid = self.patch(x).permute(0, 2, 3, 1)
        n, rows, columns, _ = grid.shape
        h, w = min(rows, _WINDOW), min(columns, _WINDOW)
        x = grid.reshape(n, rows // h, h, columns // w, w, _WIDTH).transpose(2, 3).reshape(-1, h * w, _WIDTH)
        x = x + F.interpolate(self.places, (h, w), mode="bicubic").flatten(2).mT
        x, features = torch.cat([self.first.expand(len(x), -1, -1), x], 1), []
        for block in range(12):
            qkv, out, fc1, fc2 = (getattr(self, f"{name}{block}") for name in ("qkv", "out", "fc1", "fc2"))
            heads = qkv(F.layer_norm(x, (_WIDTH,), eps=1e-6)).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
            x = x + out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
            x = x + fc2(F.gelu(fc1(F.layer_norm(x, (_WIDTH,), eps=1e-6))))
            if block % 3 == 2:
                features.append(F.layer_norm(x[:, 1:], (_WIDTH,), eps=1e-6))
        windows = torch.cat(features, -1).reshape(n, rows // h, columns // w, h, w, -1)
        return windows.transpose(2, 3).reshape(n, rows, columns, -1).permute(0, 3, 1, 2)


class Pyramid(nn.Module):
    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.encoder, self.transformer = ResNet18(stages=2).eval(), Transformer()
        self.requires_grad_(False)
        blocks = {"top": (1536, 256, 1), "context16": (256, 96, 3), "expand16": (96, 256, 3), "merge2": (16, 16, 3)}
        blocks |= {"lateral8": (128, 128, 1), "merge8": (128, 96, 3), "context8": (96, 64, 3)}
        blocks |= {"lateral4": (64, 64, 1), "merge4": (64, 48, 3), "context4": (48, 32, 3)}
        layers: dict[str, nn.Module] = {
            name: nn.Conv2d(inputs, width, size, padding=size // 2, bias=False)
            for name, (inputs, width, size) in blocks.items()
        }
        layers |= {"spread8": nn.ConvTranspose2d(256, 128, 2, 2), "spread2": nn.ConvTranspose2d(32, 16, 2, 2)}
        for name, layer in layers.items():
            self.add_module(name, layer)
            self.add_module(f"{name}_bn", nn.BatchNorm2d(layer.out_channels))
        self.lateral2 = nn.Conv2d(64, 16, 1, bias=False)
        self.head = nn.ModuleDict({f"level{i}": nn.Conv2d(c, outputs, 1) for i, c in enumerate((64, 32, 16))})

    def forward(self, x: Tensor) -> Tensor:
        def apply_block(name: str, x: Tensor, skip: Tensor | None = None) -> Tensor:
            y = getattr(self, name)(x)
            return getattr(self, f"{name}_bn")(y if skip is None else y + skip).relu_()

        def upsample(x: Tensor) -> Tensor:
            return F.interpolate(x, scale_factor=2, mode="bilinear")

        early2, early4, early8 = self.encoder(x)
        x = apply_block("top", self.transformer(x))
        x = apply_block("spread8", x + apply_block("expand16", apply_block("context16", x)))
        x8 = apply_block("context8", apply_block("merge8", x + apply_block("lateral8", early8)))
        x4 = apply_block("context4", apply_block("merge4", upsample(x8) + apply_block("lateral4", early4)))
        x2 = apply_block("merge2", apply_block("spread2", x4, self.lateral2(early2)))
        y8, y4, y2 = (layer(x * (8 / x.shape[1])) for layer, x in zip(self.head.values(), (x8, x4, x2), strict=True))
        return upsample(upsample(upsample(y8) + y4) + y2)
