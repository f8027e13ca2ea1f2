"""MM-Net (Yi et al., 2025; the LUT-Fuse supplement's Eq. 1-7)."""

import torch
from torch import Tensor

from misfit_ros.networks.composition import (
    AFFINE_CHANNELS,
    GATED_MAX_DARKENING,
    FusionNetwork,
    add_detail_prior,
    compute_affine_maps,
    remove_dark_rims,
    split_affine_logits,
)
from misfit_ros.networks.heat_gate import PersonGate
from misfit_ros.networks.input_features import THERMAL_CHANNELS, VISIBLE_CHANNELS, InputFeatures
from misfit_ros.networks.layers import Attention, Decoder, Encoder


class MMNet(FusionNetwork):
    """Two encoders, self-attention and cross-attention at the coarsest level, and a decoder that predicts the mix."""

    architecture = "mmnet"

    def __init__(self, width: int = 16, person_gate_width: int = 16) -> None:
        super().__init__(PersonGate(person_gate_width, True), width=width, person_gate_width=person_gate_width)
        self.create_mix_layers(width)

    def create_mix_layers(self, width: int) -> None:
        widths = (width // 2, width, 3 * width // 2, 2 * width)
        self.visible_encoder = Encoder(VISIBLE_CHANNELS, widths)
        self.thermal_encoder = Encoder(THERMAL_CHANNELS, widths)
        self.visible_self, self.thermal_self, self.visible_cross, self.thermal_cross = (
            Attention(widths[-1]) for _ in range(4)
        )
        self.decoder = Decoder([2 * level for level in widths], AFFINE_CHANNELS)

    def predict_mix(self, input_features: InputFeatures, cells: Tensor, gate_features: Tensor) -> Tensor:
        finest_logits, pyramid_logits = split_affine_logits(self.predict_logits(input_features)[0])
        finest_logits = add_detail_prior(finest_logits, input_features)
        mix = compute_affine_maps(finest_logits, pyramid_logits, cells, not self.training, GATED_MAX_DARKENING)
        return remove_dark_rims(mix, cells, input_features) if self.emphasises_people else mix

    def predict_logits(self, input_features: InputFeatures) -> tuple[Tensor, Tensor, Tensor]:
        """Return the decoder's logits, and the N x queries x keys cross-attention weights on visible and on thermal."""
        *thermal_levels, thermal = self.thermal_encoder(input_features.thermal)  # Eq. 1
        *visible_levels, visible = self.visible_encoder(input_features.visible)  # Eq. 2
        thermal = thermal + self.thermal_self(thermal, thermal)[0]  # Eq. 3
        visible = visible + self.visible_self(visible, visible)[0]
        from_thermal, thermal_weights = self.thermal_cross(visible, thermal)  # Eq. 4
        from_visible, visible_weights = self.visible_cross(thermal, visible)  # Eq. 5
        levels = zip([*thermal_levels, thermal + from_thermal], [*visible_levels, visible + from_visible], strict=True)
        logits = self.decoder([torch.cat(level, dim=1) for level in levels])  # Eq. 6 and 7
        return logits, visible_weights, thermal_weights
