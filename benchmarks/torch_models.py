"""PyTorch versions of the networks: the baseline of the speed benchmarks, and the reference of the model tests."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Down(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs - inputs, 3, 2, 1)
        self.bn = nn.BatchNorm2d(outputs, eps=1e-3)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn(torch.cat([self.conv(x), F.max_pool2d(x, 2)], 1)).relu_()


class Up(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = nn.ConvTranspose2d(inputs, outputs, 3, 2, 1, output_padding=1)
        self.bn = nn.BatchNorm2d(outputs, eps=1e-3)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn(self.conv(x)).relu_()


class NonBottleneck(nn.Module):
    def __init__(self, c: int, dropout: float = 0.0, d: int = 1) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(c, c, (3, 1), padding=(1, 0))
        self.conv2 = nn.Conv2d(c, c, (1, 3), padding=(0, 1))
        self.conv3 = nn.Conv2d(c, c, (3, 1), padding=(d, 0), dilation=(d, 1))
        self.conv4 = nn.Conv2d(c, c, (1, 3), padding=(0, d), dilation=(1, d))
        self.bn1, self.bn2 = nn.BatchNorm2d(c, eps=1e-3), nn.BatchNorm2d(c, eps=1e-3)
        self.drop = nn.Dropout2d(dropout) if dropout else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv2(self.conv1(x).relu_())).relu_()
        y = self.drop(self.bn2(self.conv4(self.conv3(y).relu_())))
        return (x + y).relu_()


def build_erfnet(outputs: int, dropout: bool = True) -> nn.Module:
    layers = {
        "down1": Down(3, 16),
        "down2": Down(16, 64),
        **{f"stage2_{i}": NonBottleneck(64, 0.03 * dropout) for i in range(5)},
        "down3": Down(64, 128),
        **{f"stage3_{i}": NonBottleneck(128, 0.3 * dropout, 2 << i % 4) for i in range(8)},
        "up4": Up(128, 64),
        **{f"stage4_{i}": NonBottleneck(64) for i in range(2)},
        "up5": Up(64, 16),
        **{f"stage5_{i}": NonBottleneck(16) for i in range(2)},
        "head": nn.ConvTranspose2d(16, outputs, 2, 2),
    }
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    return model


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        self.downsample: nn.Module = nn.Identity()
        if stride > 1:
            self.downsample = nn.Sequential(nn.Conv2d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return (self.downsample(x) + self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))).relu_()


class ResNet18(nn.Module):
    """Has timm's parameter names, so that its checkpoints load directly."""

    def __init__(self, stages: int = 4) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        for i, c in enumerate((64, 128, 256, 512)[:stages], 1):
            self.add_module(f"layer{i}", nn.Sequential(BasicBlock(max(c // 2, 64), c), BasicBlock(c, c)))

    def forward(self, x: Tensor) -> list[Tensor]:
        features = [self.bn1(self.conv1(x)).relu_()]
        x = F.max_pool2d(features[0], 3, 2, 1)
        for layer in list(self.children())[2:]:
            x = layer(x)
            features.append(x)
        return features


class ResNet18Segmenter(nn.Module):
    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.encoder = ResNet18()
        conv_blocks = {"top": (512, 128, 1)}
        for i, (skip, width, out) in enumerate([(256, 128, 64), (128, 64, 64), (64, 64, 16), (64, 16, 16)]):
            conv_blocks |= {f"lateral{i}": (skip, width, 1), f"merge{i}": (width, out, 3)}
        for name, (inputs, out, size) in conv_blocks.items():
            self.add_module(name, nn.Conv2d(inputs, out, size, padding=size // 2, bias=False))
            self.add_module(f"{name}_bn", nn.BatchNorm2d(out))
        self.head = nn.Conv2d(16, outputs, 1)

    def apply_conv_block(self, name: str, x: Tensor) -> Tensor:
        return getattr(self, f"{name}_bn")(getattr(self, name)(x)).relu_()

    def forward(self, x: Tensor) -> Tensor:
        *skips, x = self.encoder(x)
        x = self.apply_conv_block("top", x)
        for i in range(4):
            x = F.interpolate(x, scale_factor=2, mode="bilinear") + self.apply_conv_block(f"lateral{i}", skips.pop())
            x = self.apply_conv_block(f"merge{i}", x)
        return F.interpolate(self.head(x), scale_factor=2, mode="bilinear")


def load_flax_weights(model: nn.Module, flat: Mapping[tuple[str, ...], Any], others: Mapping[str, Any] = {}) -> None:
    """Gives `model` the values of flattened Flax variables, and of `others`, which has PyTorch's names."""
    torch_names = {
        "kernel": "weight",
        "scale": "weight",
        "bias": "bias",
        "mean": "running_mean",
        "var": "running_var",
    }
    state = {name: torch.tensor(value) for name, value in others.items()}
    for (_, *path, leaf), value in flat.items():
        parts = [p.replace("_", ".") if p.startswith(("layer", "downsample")) else p for p in path]
        value = np.array(value)
        state[".".join([*parts, torch_names[leaf]])] = torch.tensor(
            value.transpose(3, 2, 0, 1) if value.ndim == 4 else value
        )
    model.load_state_dict(state)
