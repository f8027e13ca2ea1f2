"""The fusion architectures of version 2 weights. They do not use the detector, and tint thermal-only heat orange."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from misfit_ros.networks.composition import (
    AFFINE_CHANNELS,
    FusionNetwork,
    add_detail_prior,
    compute_affine_maps,
    split_affine_logits,
)
from misfit_ros.networks.constants import MAX_TINT, PAPER_UNET_DEPTH, TINT_BOOST_LUMA
from misfit_ros.networks.heat_gate import (
    GateOutput,
    NeighbourhoodAttention,
    apply_saturating_sigmoid,
    compute_thermal_contrast,
    compute_thermal_only_attention,
    compute_threshold,
)
from misfit_ros.networks.input_features import (
    COLOUR_CHANNELS,
    THERMAL_CHANNELS,
    VISIBLE_CHANNELS,
    InputFeatures,
    compute_colour_contrast,
    downsample_input_features,
)
from misfit_ros.networks.layers import Attention, Decoder, Encoder, make_conv_block, upsample_bilinear, upsample_nearest
from misfit_ros.networks.lut_fuse import LutFuse
from misfit_ros.networks.misfit_v import Branch, Generator, MisfitV, PaperMisfitV
from misfit_ros.networks.mm_net import MMNet

MAX_TINT_GAIN = 1.5


class TintGate(nn.Module):
    """Predicts a `GateOutput`. Thermal features query visible features; without `attention` only thermal is used."""

    def __init__(self, width: int, attention: bool) -> None:
        super().__init__()
        double_width = 2 * width
        self.thermal_fine = make_conv_block(THERMAL_CHANNELS + 2, width, kernel_size=1)
        self.thermal_down = nn.Sequential(make_conv_block(width, width, stride=2), make_conv_block(width, double_width))
        self.visible_down = self.attention = None
        if attention:
            in_channels = VISIBLE_CHANNELS + COLOUR_CHANNELS
            self.visible_down = nn.Sequential(
                make_conv_block(in_channels, width, stride=2), make_conv_block(width, double_width)
            )
            self.attention = NeighbourhoodAttention(double_width, max(width // 2, 2), width)
        self.mix = make_conv_block(double_width + width * attention, double_width, kernel_size=1)
        self.middle = nn.Sequential(
            make_conv_block(double_width, double_width, stride=2), make_conv_block(double_width, double_width)
        )
        self.coarse = nn.Sequential(
            make_conv_block(double_width, double_width, stride=2),
            make_conv_block(double_width, double_width),
            make_conv_block(double_width, double_width, dilation=2),
        )
        self.merge = make_conv_block(double_width, double_width)
        self.up = nn.Sequential(make_conv_block(double_width, width, kernel_size=1), make_conv_block(width, width))
        self.decide = make_conv_block(width, width, kernel_size=1)
        self.head = nn.Conv2d(width, 6, 1)
        self.head.weight.data *= 0.1

    def forward(self, input_features: InputFeatures, visible: Tensor, silhouettes: Tensor | None) -> GateOutput:
        """Predict the gate's maps from `input_features` and the N x 3 x H x W `visible` working image."""
        backgrounds, contrast = compute_thermal_contrast(input_features)
        fine = self.thermal_fine(torch.cat([input_features.thermal, contrast], dim=1))
        features = self.thermal_down(fine)
        if self.attention is not None and self.visible_down is not None:
            context_features = self.visible_down(
                torch.cat([input_features.visible, compute_colour_contrast(visible)], dim=1)
            )
            features = torch.cat([features, self.attention(features, context_features)], dim=1)
        features = self.mix(features)
        middle = self.middle(features)
        middle = self.merge(middle + upsample_nearest(self.coarse(middle)))
        features = self.up(features + upsample_nearest(middle))
        logits = self.head(self.decide(fine + upsample_bilinear(features))).float()
        fraction_logit, tint_logit, visible_logit, threshold_logits = logits.split([1, 1, 1, 3], dim=1)
        threshold = compute_threshold(input_features, backgrounds, threshold_logits)
        fraction = apply_saturating_sigmoid(fraction_logit)
        return GateOutput(
            threshold,
            fraction,
            MAX_TINT_GAIN * apply_saturating_sigmoid(fraction_logit + tint_logit - 2),
            apply_saturating_sigmoid(visible_logit),
            compute_thermal_only_attention(input_features, threshold, fraction),
            features,
        )


class TintingNetwork(FusionNetwork):
    """Base class of the networks with a `TintGate`, whose map 5 is the tint strength per unit of thermal contrast."""

    input_channels = (3, 1)

    def compute_luma_and_tint(self, luma: Tensor, thermal: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
        fused, thermal_only = self.add_thermal_only(luma, thermal, maps)
        tint_strength = ((thermal - maps[:, 3:4]).relu() * maps[:, 5:]).clamp(max=MAX_TINT)
        tint_boost = torch.minimum((fused - TINT_BOOST_LUMA).relu(), torch.minimum(thermal_only, tint_strength))
        return fused, tint_strength + tint_boost


class TintingMisfitV(TintingNetwork):
    """`misfit` with a separate U-Net for the mix."""

    architecture = MisfitV.architecture

    def __init__(self, width: int = 16, attention: bool = True, gate_width: int = 16) -> None:
        super().__init__(TintGate(gate_width, attention), width=width, attention=attention, gate_width=gate_width)
        widths = (width // 2, width, 2 * width, 3 * width)
        self.unet = nn.Sequential(
            Encoder(VISIBLE_CHANNELS + THERMAL_CHANNELS, widths), Decoder(widths, AFFINE_CHANNELS)
        )

    def predict_mix(self, input_features: InputFeatures, cells: Tensor, gate_features: Tensor) -> Tensor:
        logits = self.unet(torch.cat([input_features.visible, input_features.thermal], dim=1))
        finest_logits, pyramid_logits = split_affine_logits(logits)
        finest_logits = add_detail_prior(finest_logits, input_features)
        return compute_affine_maps(finest_logits, pyramid_logits, cells, snap=not self.training)


class TintingMMNet(TintingNetwork, MMNet):
    def __init__(self, width: int = 16, gate_width: int = 16) -> None:
        FusionNetwork.__init__(self, TintGate(gate_width, True), width=width, gate_width=gate_width)
        self.create_mix_layers(width)


class TintingLutFuse(TintingNetwork, LutFuse):
    """`lut` with a gate at twice the resolution of its scene encoder."""

    def __init__(self, width: int = 16, gate_width: int = 16) -> None:
        FusionNetwork.__init__(self, TintGate(gate_width, True), width=width, gate_width=gate_width)
        self.create_mix_layers(width)

    def predict_mix(self, input_features: InputFeatures, cells: Tensor, gate_features: Tensor) -> Tensor:
        mix, _ = self.encode_scene(downsample_input_features(input_features), functional.avg_pool2d(cells, 2))
        return upsample_bilinear(mix)


class StridedBranch(Branch):
    """A branch whose strided convolutions reduce each 4 x 4 cell to 2 * `width` channels."""

    def __init__(self, in_channels: int, width: int, attention: bool) -> None:
        nn.Module.__init__(self)
        self.output_channels, self.embed = width // 2, nn.Identity()
        self.down = nn.Sequential(
            make_conv_block(in_channels, width, stride=2), make_conv_block(width, 2 * width, stride=2)
        )
        self.attention = Attention(2 * width) if attention else None
        self.to_map = nn.Conv2d(2 * width, 1, 1) if attention else None
        self.up = self.make_upsampling_cnn(width)

    def make_upsampling_cnn(self, width: int) -> nn.Sequential:
        """Create two sub-pixel convolutions that upsample by 4, from 2 * `width` to `width` / 2 channels."""
        first, second = make_conv_block(2 * width, 4 * width), make_conv_block(width, 4 * (width // 2))
        return nn.Sequential(first, nn.PixelShuffle(2), second, nn.PixelShuffle(2))


class StridedPaperMisfitV(PaperMisfitV):
    """`misfit_paper` with `branch_class` for its branches."""

    branch_class = StridedBranch

    def __init__(self, width: int = 16, attention: bool = True, depth: int = PAPER_UNET_DEPTH) -> None:
        FusionNetwork.__init__(self, None, width=width, attention=attention, depth=depth)
        self.size_multiple_px = max(self.size_multiple_px, 2**depth)
        branches = [self.branch_class(channels, width, attention) for channels in self.input_channels]
        self.generator = Generator(branches, 3, width, depth)
