"""A person detector whose backbone is MobileNetV4-Conv-S (Qin et al., 2024), so that it can start from ImageNet."""

import torch
from torch import Tensor, nn

from misfit_ros.networks.constants import DETECTOR_SIZE_MULTIPLE_PX
from misfit_ros.networks.detectors import ResidualBlock, init_detection_head, make_conv_bn_relu
from misfit_ros.networks.layers import Network, upsample_nearest


class MobileNetDetector(Network):
    """The backbone's stages up to stride 16, and a top-down feature pyramid with a head at stride 4."""

    architecture = "mobilenet_fpn"
    input_channels = (1,)
    size_multiple_px = DETECTOR_SIZE_MULTIPLE_PX

    def __init__(self, width: int = 32, block_count: int = 1) -> None:
        """`width` is the pyramid's channel count at stride 4, and `block_count` its number of blocks at each stride."""
        super().__init__(width=width, block_count=block_count)
        self.backbone = nn.ModuleList(
            [
                nn.Sequential(_make_conv(1, 32, 3, stride=2), _make_conv(32, 32, 3, stride=2), _make_conv(32, 32)),
                nn.Sequential(_make_conv(32, 96, 3, stride=2), _make_conv(96, 64)),
                nn.Sequential(
                    _InvertedBottleneck(64, 96, expansion=3, kernel_sizes=(5, 5), stride=2),
                    *(_InvertedBottleneck(96, 96, expansion=2, kernel_sizes=(0, 3)) for _ in range(4)),
                    _InvertedBottleneck(96, 96, expansion=4, kernel_sizes=(3, 0)),
                ),
            ]
        )
        self.laterals = nn.ModuleList([_make_conv(32, width), _make_conv(64, 2 * width), _make_conv(96, 2 * width)])
        self.stride_8_blocks = nn.Sequential(
            *(ResidualBlock(2 * width) for _ in range(block_count)), _make_conv(2 * width, width)
        )
        self.stride_4_blocks = nn.Sequential(*(ResidualBlock(width) for _ in range(block_count)))
        self.head = nn.Conv2d(width, 6, 1)
        init_detection_head(self.head, score_channel_count=1)

    def forward(self, grey: Tensor) -> Tensor:
        """Map images to predictions, in the format of `FpnDetector.forward`."""
        features, levels = 4.4 * grey - 2, []  # ImageNet's normalisation
        for stage, lateral in zip(self.backbone, self.laterals, strict=True):
            features = stage(features)
            levels.append(lateral(features))
        features = self.stride_8_blocks(levels[1] + upsample_nearest(levels[2]))
        features = self.stride_4_blocks(levels[0] + upsample_nearest(features))
        with torch.autocast(grey.device.type, enabled=False):  # float16 is too imprecise for box regression
            return self.head(features.float())


class _InvertedBottleneck(nn.Module):
    """`kernel_sizes` are those of the depthwise convolutions before and after the expansion; 0 omits one."""

    def __init__(
        self, in_channels: int, out_channels: int, *, expansion: int, kernel_sizes: tuple[int, int], stride: int = 1
    ) -> None:
        super().__init__()
        hidden, (first_size, second_size) = in_channels * expansion, kernel_sizes
        layers = [_make_conv(in_channels, in_channels, first_size, groups=in_channels)[:2]] if first_size else []
        layers.append(_make_conv(in_channels, hidden))
        if second_size:
            layers.append(_make_conv(hidden, hidden, second_size, stride=stride, groups=hidden))
        self.layers = nn.Sequential(*layers, _make_conv(hidden, out_channels)[:2])
        self.is_residual = stride == 1

    def forward(self, features: Tensor) -> Tensor:
        return features + self.layers(features) if self.is_residual else self.layers(features)


def _make_conv(in_channels: int, out_channels: int, kernel_size: int = 1, **options: int) -> nn.Sequential:
    return make_conv_bn_relu(in_channels, out_channels, kernel_size=kernel_size, **options)
