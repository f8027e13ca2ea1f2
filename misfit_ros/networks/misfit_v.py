"""The MISFIT-V generator (Chauhan et al., 2023; Figure 3 and Appendix A)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from misfit_ros.networks.composition import (
    COARSE_CHANNELS,
    GATED_MAX_DARKENING,
    EmphasisTensors,
    FusionNetwork,
    add_detail_prior,
    compute_affine_maps,
    remove_dark_rims,
    resize_to_match,
)
from misfit_ros.networks.constants import PAPER_UNET_DEPTH
from misfit_ros.networks.heat_gate import PersonGate
from misfit_ros.networks.input_features import InputFeatures
from misfit_ros.networks.layers import Attention, Decoder, Encoder, make_conv_block, upsample_bilinear

BRANCH_STRIDE_PX = 4


class Branch(nn.Module):
    """One camera's downsampling CNN, attention map and upsampling CNN.

    Both CNNs start as an identity: they rearrange each 4 x 4 cell into channels and back, plus a residual of zero.
    Without `gates_features`, there is no upsampling CNN, and the map multiplies the input image instead.
    """

    def __init__(self, in_channels: int, width: int, attention: bool, gates_features: bool) -> None:
        super().__init__()
        self.output_channels, channels = in_channels, in_channels * BRANCH_STRIDE_PX**2
        self.down = nn.Sequential(nn.PixelUnshuffle(BRANCH_STRIDE_PX), _ZeroResidual(channels, 2 * width))
        self.embed: nn.Module = make_conv_block(channels, 2 * width, kernel_size=1) if attention else nn.Identity()
        self.attention = Attention(2 * width) if attention else None
        self.to_map = nn.Conv2d(2 * width, 1, 1) if attention else None
        self.up = (
            nn.Sequential(_ZeroResidual(channels, 2 * width), nn.PixelShuffle(BRANCH_STRIDE_PX))
            if gates_features
            else None
        )

    def compute_attention_map(self, own_features: Tensor, other_features: Tensor) -> Tensor:
        """Return the N x 1 x h x w weights, 0 to 1, for `own_features`, with queries from `other_features`."""
        if self.attention is None or self.to_map is None:
            return torch.ones_like(own_features[:, :1])
        attended, _ = self.attention(functional.avg_pool2d(other_features, 2), functional.avg_pool2d(own_features, 2))
        return torch.sigmoid(self.to_map(own_features + upsample_bilinear(attended)))

    def apply_attention_map(self, attention_map: Tensor, features: Tensor, image: Tensor) -> Tensor:
        """Return this camera's full-resolution input to the U-Net."""
        if self.up is None:
            return upsample_bilinear(attention_map, BRANCH_STRIDE_PX) * image
        output: Tensor = self.up(attention_map * features)
        return output


class _ZeroResidual(nn.Module):
    def __init__(self, channels: int, hidden_channels: int) -> None:
        super().__init__()
        self.hidden, self.head = make_conv_block(channels, hidden_channels), nn.Conv2d(hidden_channels, channels, 1)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor) -> Tensor:
        output: Tensor = features + self.head(self.hidden(features))
        return output


class Generator(nn.Module):
    """Downsamples each image, weights it by cross-attention, upsamples it, and merges both in a U-Net.

    The U-Net has `depth` downsampling levels, at least 3. If `skip` is not 0, it also receives the input images, which
    must have that many channels in all.
    """

    def __init__(self, branches: Sequence[Branch], out_channels: int, width: int, depth: int, skip: int = 0) -> None:
        super().__init__()
        self.visible, self.thermal = branches
        self.skip = skip
        widths = (width, 3 * width // 2, 2 * width, 3 * width, *[4 * width] * (depth - 3))
        self.encoder = Encoder(sum(branch.output_channels for branch in branches) + skip, widths)
        self.decoder = Decoder(widths, out_channels)

    def forward(self, visible: Tensor, thermal: Tensor) -> tuple[Tensor, Tensor]:
        """Return the U-Net's output logits, and the visible and thermal attention maps as two channels."""
        visible_features, thermal_features = self.visible.down(visible), self.thermal.down(thermal)
        visible_tokens, thermal_tokens = self.visible.embed(visible_features), self.thermal.embed(thermal_features)
        visible_map = self.visible.compute_attention_map(visible_tokens, thermal_tokens)
        thermal_map = self.thermal.compute_attention_map(thermal_tokens, visible_tokens)
        unet_inputs = [
            self.visible.apply_attention_map(visible_map, visible_features, visible),
            self.thermal.apply_attention_map(thermal_map, thermal_features, thermal),
        ]
        if self.skip:
            unet_inputs += [visible, thermal]
        output = self.decoder(self.encoder(torch.cat(unet_inputs, dim=1)))
        return output, torch.cat([visible_map, thermal_map], dim=1).float()


class MisfitV(FusionNetwork):
    """The default fusion network: the MISFIT-V generator, adapted to predict composition maps instead of pixels.

    The gate contains the two CNNs, their cross-attention and the U-Net. A second head on it predicts the mix.
    """

    architecture = "misfit"

    def __init__(self, person_gate_width: int = 16, attention: bool = True) -> None:
        super().__init__(
            PersonGate(person_gate_width, attention), person_gate_width=person_gate_width, attention=attention
        )
        self.mix = make_conv_block(person_gate_width, person_gate_width)
        self.head = nn.Conv2d(person_gate_width, 2 * 4 + COARSE_CHANNELS, 1)

    def predict_mix(self, input_features: InputFeatures, cells: Tensor, gate_features: Tensor) -> Tensor:
        finest_logits, pyramid_logits = self.head(self.mix(gate_features)).float().split(2 * 4, dim=1)
        finest_logits = add_detail_prior(functional.pixel_shuffle(finest_logits, 2), input_features)
        mix = compute_affine_maps(finest_logits, pyramid_logits, cells, not self.training, GATED_MAX_DARKENING)
        return remove_dark_rims(mix, cells, input_features)


class PaperMisfitV(FusionNetwork):
    """The generator as published, whose U-Net outputs the fused RGB image directly at the working resolution."""

    architecture = "misfit_paper"
    input_channels = (3, 1)

    def __init__(
        self, width: int = 16, attention: bool = True, depth: int = PAPER_UNET_DEPTH, gated_input: str = "features"
    ) -> None:
        """The attention maps multiply `gated_input`: `features` as in the paper, or `images` as in its code."""
        super().__init__(None, width=width, attention=attention, depth=depth, gated_input=gated_input)
        self.size_multiple_px = max(self.size_multiple_px, 2**depth)
        branches = [Branch(channels, width, attention, gated_input == "features") for channels in self.input_channels]
        self.generator = Generator(branches, 3, width, depth)

    def forward(self, visible: Tensor, thermal: Tensor, silhouettes: Tensor | None = None) -> tuple[Tensor, Tensor]:
        logits, attention = self.generator(2 * visible - 1, 2 * thermal - 1)
        return torch.sigmoid(logits), attention

    def compose_image(
        self,
        visible: Tensor,
        thermal: Tensor,
        maps: Tensor,
        coverage: Tensor | None = None,
        tint: bool = True,
        emphasis: EmphasisTensors | None = None,
    ) -> Tensor:
        generated = resize_to_match(maps, visible)
        return generated if coverage is None else torch.lerp(visible, generated, coverage)
