"""Layers that several networks share."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional


class Network(nn.Module):
    """Base class of networks that can be rebuilt from a weights file. `config` holds the constructor's arguments."""

    architecture: ClassVar[str]
    input_channels: ClassVar[tuple[int, ...]]
    size_multiple_px: int

    def __init__(self, **config: Any) -> None:
        super().__init__()
        self.config = config


def make_conv_block(
    in_channels: int, out_channels: int, *, kernel_size: int = 3, stride: int = 1, dilation: int = 1
) -> nn.Sequential:
    """Create a padded convolution with Kaiming initialisation, followed by a leaky ReLU."""
    layer = nn.Conv2d(in_channels, out_channels, kernel_size, stride, dilation * (kernel_size // 2), dilation)
    nn.init.kaiming_normal_(layer.weight, a=0.5)
    return nn.Sequential(layer, nn.LeakyReLU(0.1, inplace=True))


def upsample_bilinear(features: Tensor, factor: int = 2) -> Tensor:
    return functional.interpolate(features, scale_factor=float(factor), mode="bilinear")


def upsample_nearest(features: Tensor) -> Tensor:
    """Upsample by 2 with nearest-neighbour interpolation, which is much cheaper than bilinear before a convolution."""
    return functional.interpolate(features, scale_factor=2.0, mode="nearest")


class Attention(nn.Module):
    """Scaled dot-product attention, with queries from one feature map and keys and values from another."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key, self.value = (nn.Conv2d(width, width, 1) for _ in range(3))
        self.scale = width**-0.5

    def forward(self, query_features: Tensor, context_features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the attended features, shaped like `query_features`, and the N x queries x keys attention weights."""
        queries, keys = self.query(query_features).flatten(2) * self.scale, self.key(context_features).flatten(2)
        weights = torch.softmax(queries.transpose(1, 2) @ keys, dim=-1)
        attended = self.value(context_features).flatten(2) @ weights.transpose(1, 2)
        return attended.reshape(query_features.shape), weights


class Encoder(nn.Module):
    """A U-Net encoder that returns a fine-to-coarse feature pyramid. `widths` gives each level's channel count."""

    def __init__(self, in_channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.levels = nn.ModuleList([make_conv_block(in_channels, widths[0], kernel_size=1)])
        self.levels.extend(make_conv_block(fine, coarse, stride=2) for fine, coarse in pairwise(widths))

    def forward(self, features: Tensor) -> list[Tensor]:
        pyramid = []
        for level in self.levels:
            features = level(features)
            pyramid.append(features)
        return pyramid


class Decoder(nn.Module):
    """A U-Net decoder that merges an `Encoder`'s pyramid from coarse to fine through additive skip connections."""

    def __init__(self, widths: Sequence[int], out_channels: int) -> None:
        super().__init__()
        self.bottom = make_conv_block(widths[-1], widths[-1])
        self.narrow = nn.ModuleList(nn.Conv2d(coarse, fine, 1) for fine, coarse in pairwise(widths))
        self.merge = nn.ModuleList(make_conv_block(width, width) for width in widths[:-1])
        self.head = nn.Conv2d(widths[0], out_channels, 1)

    def forward(self, pyramid: Sequence[Tensor]) -> Tensor:
        features = self.bottom(pyramid[-1])
        for level in reversed(range(len(self.merge))):
            features = self.merge[level](pyramid[level] + upsample_nearest(self.narrow[level](features)))
        return self.head(features).float()
