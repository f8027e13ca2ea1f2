"""A fully convolutional person detector that predicts a centre score and a box for each cell of a thermal image."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from misfit_ros.networks.constants import DETECTOR_SIZE_MULTIPLE_PX
from misfit_ros.networks.layers import Network, upsample_nearest


class FpnDetector(Network):
    """A feature pyramid network with strides 8, 16 and 32, for people of 4 to 100 px."""

    architecture = "spot_pyramid"
    input_channels = (1,)
    size_multiple_px = DETECTOR_SIZE_MULTIPLE_PX

    def __init__(self, width: int = 16, width_multipliers: Sequence[int] = (2, 4, 5, 6)) -> None:
        """The channel counts at strides 4, 8, 16 and 32 are `width` times each of `width_multipliers`."""
        super().__init__(width=width, width_multipliers=list(width_multipliers))
        stem, fine, middle, coarse = (width * multiplier for multiplier in width_multipliers)
        self.fine = nn.Sequential(
            make_conv_bn_relu(1, stem, kernel_size=6, stride=4),
            ResidualBlock(stem),
            make_conv_bn_relu(stem, fine, stride=2),
            ResidualBlock(fine),
        )
        self.middle = nn.Sequential(
            make_conv_bn_relu(fine, middle, stride=2), ResidualBlock(middle), ResidualBlock(middle)
        )
        self.coarse = nn.Sequential(
            make_conv_bn_relu(middle, coarse, stride=2),
            ResidualBlock(coarse),
            ResidualBlock(coarse),
            make_conv_bn_relu(coarse, middle, kernel_size=1),
        )
        self.merge = nn.Sequential(ResidualBlock(middle), make_conv_bn_relu(middle, fine, kernel_size=1))
        self.decide = nn.Sequential(ResidualBlock(fine), make_conv_bn_relu(fine, middle, kernel_size=1))
        self.head = nn.Conv2d(middle, 6 * 4, 1)
        init_detection_head(self.head)

    def forward(self, grey: Tensor) -> Tensor:
        """Map N x 1 x H x W white-hot images, from 0 to 1, to N x 6 x H/4 x W/4 predictions.

        The channels are the score logit, the centre's x and y offsets in cells, the logarithms of width and height over
        ANCHOR_SIZE_PX, and the logit that the image is black-hot. H and W must be multiples of
        DETECTOR_SIZE_MULTIPLE_PX.
        """
        fine = self.fine(4 * grey - 2)
        middle = self.middle(fine)
        middle = self.merge(middle + upsample_nearest(self.coarse(middle)))
        features = self.decide(fine + upsample_nearest(middle))
        with torch.autocast(grey.device.type, enabled=False):  # float16 is too imprecise for box regression
            return functional.pixel_shuffle(self.head(features.float()), 2)


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layer = make_conv_bn_relu(width, width)[:2]

    def forward(self, features: Tensor) -> Tensor:
        return functional.relu(features + self.layer(features), inplace=True)


def init_detection_head(head: nn.Conv2d, score_channel_count: int = 4) -> None:
    """Give `head` small weights, and a bias of -5 in its leading score channels, so that it predicts background."""
    head.weight.data *= 0.1
    head.get_parameter("bias").data.zero_()[:score_channel_count] = -5


def make_conv_bn_relu(
    in_channels: int, out_channels: int, *, kernel_size: int = 3, stride: int = 1, dilation: int = 1, groups: int = 1
) -> nn.Sequential:
    padding = dilation * ((kernel_size - 1) // 2 if kernel_size % 2 else (kernel_size - stride) // 2)
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))
