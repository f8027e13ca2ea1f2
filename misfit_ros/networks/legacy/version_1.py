"""The architectures of version 1 weights.

The fusion networks have no gate. They output three mix maps and a thermal threshold, so they mix all thermal contrast
and tint everything above the threshold. `misfit upgrade` changes a file's format but not its architecture.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from misfit_ros.networks.composition import AFFINE_CHANNELS, FusionNetwork, compute_affine_maps, split_affine_logits
from misfit_ros.networks.constants import DETECTOR_SIZE_MULTIPLE_PX, MAX_TINT, TINT_SLOPE
from misfit_ros.networks.detectors import init_detection_head, make_conv_bn_relu
from misfit_ros.networks.heat_gate import MIN_THRESHOLD_MARGIN
from misfit_ros.networks.input_features import (
    THERMAL_CHANNELS,
    VISIBLE_CHANNELS,
    InputFeatures,
    compute_input_features,
    compute_luma,
    downsample_input_features,
)
from misfit_ros.networks.layers import Network, make_conv_block
from misfit_ros.networks.legacy.version_2 import StridedBranch, StridedPaperMisfitV
from misfit_ros.networks.lut_fuse import LutFuse
from misfit_ros.networks.misfit_v import Generator, MisfitV
from misfit_ros.networks.mm_net import MMNet

LEGACY_UNET_DEPTH = 3
"""The number of downsampling levels in the U-Net of version 1 weights. The published U-Net has 8."""


class _LegacyBranch(StridedBranch):
    def make_upsampling_cnn(self, width: int) -> nn.Sequential:
        """Create two convolutions with nearest-neighbour upsampling, which blurs more than sub-pixel convolution."""
        upsample = nn.Upsample(scale_factor=2)
        return nn.Sequential(make_conv_block(2 * width, width), upsample, make_conv_block(width, width // 2), upsample)


class LegacyPaperMisfitV(StridedPaperMisfitV):
    """`misfit_paper` with a three-level U-Net and nearest-neighbour upsampling."""

    branch_class = _LegacyBranch

    def __init__(self, width: int = 16, attention: bool = True, depth: int = LEGACY_UNET_DEPTH) -> None:
        super().__init__(width, attention, depth)


class _UngatedNetwork(FusionNetwork):
    """Base class of the networks that predict the thermal threshold themselves, without a gate."""

    input_channels = (3, 1)

    def forward(self, visible: Tensor, thermal: Tensor, silhouettes: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self.predict_maps(compute_input_features(compute_luma(visible), thermal))

    def predict_maps(self, input_features: InputFeatures) -> tuple[Tensor, Tensor]:
        """Predict the four composition maps, and two maps from 0 to 1 to publish as attention."""
        raise NotImplementedError

    def compute_luma_and_tint(self, luma: Tensor, thermal: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
        contrast = (thermal - maps[:, 3:4]).relu()
        return self.mix_luma(luma, thermal, maps), (TINT_SLOPE * contrast).clamp(max=MAX_TINT)


class LegacyMisfitV(_UngatedNetwork):
    """`misfit` with a complete `Generator` in place of the gate and the U-Net."""

    architecture = MisfitV.architecture

    def __init__(self, width: int = 16, attention: bool = True, gate_width: int = 0) -> None:
        super().__init__(None, width=width, attention=attention, gate_width=gate_width)
        in_channels = VISIBLE_CHANNELS, THERMAL_CHANNELS
        branches = [_LegacyBranch(channels, width, attention) for channels in in_channels]
        self.generator = Generator(branches, AFFINE_CHANNELS, width, LEGACY_UNET_DEPTH, skip=sum(in_channels))

    def predict_maps(self, input_features: InputFeatures) -> tuple[Tensor, Tensor]:
        logits, attention = self.generator(input_features.visible, input_features.thermal)
        mix = compute_affine_maps(*split_affine_logits(logits), input_features.cell_means, snap=not self.training)
        return _append_threshold_map(mix, logits[:, :1], input_features), attention


class LegacyMMNet(_UngatedNetwork, MMNet):
    """`mmnet` without a gate. It publishes the total cross-attention that each position receives."""

    def __init__(self, width: int = 16, gate_width: int = 0) -> None:
        FusionNetwork.__init__(self, None, width=width, gate_width=gate_width)
        self.create_mix_layers(width)

    def predict_maps(self, input_features: InputFeatures) -> tuple[Tensor, Tensor]:
        logits, visible_weights, thermal_weights = self.predict_logits(input_features)
        mix = compute_affine_maps(*split_affine_logits(logits), input_features.cell_means, snap=not self.training)
        # Attention runs at 1/8 of the logits' resolution. Uniform attention sums to 1, which is published as 0.5.
        received = torch.stack([visible_weights.sum(1), thermal_weights.sum(1)], dim=1).float()
        attention = (received / (1 + received)).reshape(logits[:, :2, ::8, ::8].shape)
        return _append_threshold_map(mix, logits[:, :1], input_features), attention


class LegacyLutFuse(_UngatedNetwork, LutFuse):
    """`lut` without a gate. It publishes the table's detail index and scene code as attention."""

    def __init__(self, width: int = 16, gate_width: int = 0) -> None:
        FusionNetwork.__init__(self, None, width=width, gate_width=gate_width)
        self.create_mix_layers(width)

    def predict_maps(self, input_features: InputFeatures) -> tuple[Tensor, Tensor]:
        coarse_features = downsample_input_features(input_features)
        mix, threshold_logit = self.encode_scene(coarse_features, functional.avg_pool2d(input_features.cell_means, 2))
        return _append_threshold_map(mix, threshold_logit, coarse_features), mix[:, :2]


class LegacyDetector(Network):
    """The detector of version 1 weights, which does most of its computation at strides 8 and 16."""

    architecture = "spot_scorer"
    input_channels = (1,)
    size_multiple_px = DETECTOR_SIZE_MULTIPLE_PX

    def __init__(self) -> None:
        super().__init__()
        self.detail = nn.Sequential(
            make_conv_bn_relu(1, 24, kernel_size=6, stride=4),
            make_conv_bn_relu(24, 24, stride=2),
            make_conv_bn_relu(24, 24),
        )
        self.context = nn.Sequential(
            make_conv_bn_relu(24, 48, stride=2),
            make_conv_bn_relu(48, 48),
            make_conv_bn_relu(48, 48, dilation=2),
            make_conv_bn_relu(48, 24, kernel_size=1),
        )
        self.decide = nn.Sequential(make_conv_bn_relu(24, 24), make_conv_bn_relu(24, 32, kernel_size=1))
        self.head = nn.Conv2d(32, 5 * 4, 1)
        init_detection_head(self.head)

    def forward(self, grey: Tensor) -> Tensor:
        """Map N x 1 x H x W white-hot images to N x 5 x H/4 x W/4: `FpnDetector`'s channels without polarity."""
        detail = self.detail(grey - 0.5)
        context = functional.interpolate(self.context(detail), scale_factor=2.0, mode="nearest")
        return functional.pixel_shuffle(self.head(self.decide(detail + context)), 2).float()


def _append_threshold_map(mix: Tensor, threshold_logit: Tensor, input_features: InputFeatures) -> Tensor:
    """Append to `mix` the thermal intensity above which the tint starts."""
    threshold = input_features.background + MIN_THRESHOLD_MARGIN + 0.5 * torch.sigmoid(threshold_logit - 2)
    return torch.cat([mix, threshold], dim=1)
