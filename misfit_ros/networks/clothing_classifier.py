"""A small network that tells a clothed person from natural clutter, by shape and texture."""

import torch
from torch import Tensor, nn

from misfit_ros.networks.constants import CLOTHING_PATCH_PX, MAX_SHAPE_EVIDENCE
from misfit_ros.networks.layers import Network


class ClothingClassifier(Network):
    """Unpadded convolutions whose receptive field is one patch, so that patches can be stacked in one image."""

    architecture = "clothing_classifier"
    input_channels = (3,)
    size_multiple_px = CLOTHING_PATCH_PX

    def __init__(self, width: int = 16) -> None:
        super().__init__(width=width)
        layers: list[nn.Module] = []
        for in_channels, out_channels, kernel_size in ((3, width, 4), (width, 2 * width, 3), (2 * width, 3 * width, 3)):
            layers += [nn.Conv2d(in_channels, out_channels, kernel_size, 2), nn.BatchNorm2d(out_channels), nn.ReLU()]
        self.layers = nn.Sequential(
            *layers, nn.Conv2d(3 * width, 4 * width, 3, stride=4), nn.ReLU(), nn.Conv2d(4 * width, 1, 1)
        )

    def forward(self, patches: Tensor) -> Tensor:
        """Map N x 3 x (M * CLOTHING_PATCH_PX) x CLOTHING_PATCH_PX normalised patches to N x 1 x M x 1 log-odds."""
        return MAX_SHAPE_EVIDENCE * torch.tanh(self.layers(patches) / MAX_SHAPE_EVIDENCE)
