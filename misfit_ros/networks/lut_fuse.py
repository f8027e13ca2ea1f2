"""LUT-Fuse (Yi et al., 2025): a 4-D look-up table of fused luma, and the scene encoder that indexes it."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from misfit_ros.networks.composition import COARSE_CHANNELS, FusionNetwork, fuse_laplacian_pyramid
from misfit_ros.networks.constants import DETAIL_NODE_COUNT, SCENE_NODE_COUNT
from misfit_ros.networks.heat_gate import PersonGate
from misfit_ros.networks.input_features import THERMAL_CHANNELS, VISIBLE_CHANNELS, InputFeatures
from misfit_ros.networks.layers import make_conv_block, upsample_nearest

INTENSITY_NODE_COUNT = 17
MIN_LUMA_OFFSET = 7 / 255
"""The dead zone of the luma offset. Smaller offsets would only create false edges when rounded to 8 bits."""
NOISE_FLOOR_INTENSITY, FULL_WEIGHT_INTENSITY = 25 / 255, 47 / 255
"""The range of the dimmer source's intensity over which the scene encoder's weight rises from 0 to 1.

Below the range that source is mostly noise, so the brighter source is used.
"""
MIN_GATED_CONTRAST = 20 / 255
"""Above this much gated thermal contrast nearby, the ground around a person is raised to its visible brightness."""


class SceneEncoder(nn.Module):
    """Five convolutions, the middle three at half resolution. Outputs scene, threshold and luma offset logits."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = make_conv_block(VISIBLE_CHANNELS + THERMAL_CHANNELS, width)
        self.context = nn.Sequential(
            make_conv_block(width, width, stride=2),
            make_conv_block(width, width),
            make_conv_block(width, width, dilation=2),
        )
        self.last = nn.Conv2d(width, 2 + COARSE_CHANNELS, 1)

    def forward(self, inputs: Tensor) -> Tensor:
        features = self.first(inputs)
        return self.last(features + upsample_nearest(self.context(features))).float()


class LutFuse(FusionNetwork):
    """Fuses luma through `table`, which is indexed by visible detail, scene code, visible luma and thermal intensity.

    Each index ranges from 0 to 1. The table stores residuals from `_compute_base_mix`.
    """

    architecture = "lut"

    def __init__(self, width: int = 16, person_gate_width: int = 16, working_scale: float = 0.5) -> None:
        """`working_scale` is the side of the network's input relative to that of the other fusion networks."""
        gate = PersonGate(person_gate_width, True)
        super().__init__(gate, width=width, person_gate_width=person_gate_width, working_scale=working_scale)
        self.create_mix_layers(width)

    def create_mix_layers(self, width: int) -> None:
        self.scene_encoder = SceneEncoder(width)
        self.table = nn.Parameter(
            torch.zeros(DETAIL_NODE_COUNT, SCENE_NODE_COUNT, INTENSITY_NODE_COUNT, INTENSITY_NODE_COUNT)
        )

    def predict_mix(self, input_features: InputFeatures, cells: Tensor, gate_features: Tensor) -> Tensor:
        return self.encode_scene(input_features, cells)[0]

    def encode_scene(self, input_features: InputFeatures, cells: Tensor) -> tuple[Tensor, Tensor]:
        """Predict the detail index, scene code and luma offset as three maps at the resolution of `cells`.

        Also returns the encoder's thermal threshold logit, which only version 1 networks use.
        """
        logits = self.scene_encoder(torch.cat([input_features.visible, input_features.thermal], dim=1))
        scene_logit, threshold_logit, pyramid_logits = logits.split([1, 1, COARSE_CHANNELS], dim=1)
        detail_difference = input_features.thermal[:, 1:2] - input_features.visible[:, 1:2]
        encoder_weight = (
            (torch.minimum(*input_features.cell_means.split(1, dim=1)) - NOISE_FLOOR_INTENSITY)
            / (FULL_WEIGHT_INTENSITY - NOISE_FLOOR_INTENSITY)
        ).clamp(0, 1)
        scene = 0.5 + encoder_weight * (0.55 * torch.tanh(scene_logit + detail_difference)).clamp(-0.5, 0.5)
        indices = torch.cat([input_features.visible_detail.clamp(max=1), scene], dim=1)
        # The table is per-pixel, so this offset restores the brightness where it takes the dimmer source's detail.
        visible, thermal = cells.split(1, dim=1)
        offset = fuse_laplacian_pyramid(cells, pyramid_logits) - _compute_base_mix(visible, thermal, scene)
        offset = encoder_weight * (offset - offset.detach().clamp(-MIN_LUMA_OFFSET, MIN_LUMA_OFFSET))
        gated_contrast = functional.max_pool2d(input_features.cell_means[:, 1:] - thermal, 5, 1, 2)
        background_luma = _compute_base_mix(visible, -functional.max_pool2d(-thermal, 3, 1, 1), scene) + offset
        offset = offset + (gated_contrast / MIN_GATED_CONTRAST - 1).clamp(0, 1) * (visible - background_luma).relu()
        return torch.cat([indices, offset], dim=1), threshold_logit

    def blend_towards_visible(self, mix: Tensor, visible_weight: Tensor) -> Tensor:
        detail, scene_and_offset = mix.split([1, 2], dim=1)
        return torch.cat([detail, (1 - visible_weight) * scene_and_offset], dim=1)

    def mix_luma(self, luma: Tensor, thermal: Tensor, maps: Tensor) -> Tensor:
        """Interpolate the table quadrilinearly: trilinearly in the two nearest detail slices, then between them."""
        detail = maps[:, 0:1].clamp(min=0) * (DETAIL_NODE_COUNT - 1)
        lower = detail.floor().clamp(max=DETAIL_NODE_COUNT - 2)
        slices = torch.stack([self.table[:-1], self.table[1:]]).flatten(1, 2)
        depth = (lower * SCENE_NODE_COUNT + maps[:, 1:2] * (SCENE_NODE_COUNT - 1)) / (slices.shape[1] - 1)
        position = 2 * torch.stack([thermal, luma, depth], dim=-1) - 1
        samples = functional.grid_sample(
            slices.expand(len(luma), -1, -1, -1, -1), position, padding_mode="border", align_corners=True
        )
        residual = torch.lerp(samples[:, 0], samples[:, 1], detail - lower)
        return _compute_base_mix(luma, thermal, maps[:, 1:2]) + residual + maps[:, 2:3]

    def sample_table(self, level_count: int) -> Tensor:
        """Return the fused luma at every detail and scene node, for `level_count` evenly spaced values per source."""
        level, scene = (
            torch.linspace(0, 1, count, device=self.table.device) for count in (level_count, SCENE_NODE_COUNT)
        )
        residual = functional.interpolate(self.table, (level_count, level_count), mode="bilinear", align_corners=True)
        return _compute_base_mix(level[:, None], level, scene[:, None, None]) + residual


def _compute_base_mix(luma: Tensor, thermal: Tensor, scene: Tensor) -> Tensor:
    """Interpolate between visible luma (`scene` 0), the per-pixel maximum (0.5) and thermal intensity (1).

    The maximum is computed analytically: 17 table nodes would smooth its kink over a night image's entire range.
    """
    brighter, thermal_bias = torch.maximum(luma, thermal), 2 * scene - 1
    return brighter + thermal_bias.clamp(max=0) * (brighter - luma) + thermal_bias.clamp(min=0) * (thermal - brighter)
