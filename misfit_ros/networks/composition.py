"""Full-resolution, per-pixel composition in torch. Images are N x C x H x W, from 0 to 1.

A network predicts six maps at low resolution. They are upsampled and applied to the source pixels, so the network's
resolution does not limit the output's detail. Maps 0 to 2 mix the two sources. Map 3 is the thermal threshold, map 4 is
the fraction of the contrast above it that only the thermal camera shows, and map 5 is the weight with which
the detector's silhouettes are brightened. Thermal-only contrast is subtracted before mixing and added afterwards, so it
keeps its full brightness and the mix cannot create a halo around it.
"""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from misfit_ros.networks.constants import (
    CUE_EDGE_STEEPNESS,
    HIGHLIGHT_KNEE,
    HUE_RESERVE,
    MAX_TINT,
    THERMAL_ONLY_GAIN,
    TINT_RGB,
)
from misfit_ros.networks.heat_gate import GateOutput
from misfit_ros.networks.input_features import (
    InputFeatures,
    apply_morphological_opening,
    compute_input_features,
    compute_luma,
)
from misfit_ros.networks.layers import Network, upsample_bilinear

MAX_GAIN = 1.3
MAX_FINEST_BAND_GAIN = 1.02
"""The gain limit for the highest-frequency band, which contains the sensor noise and so must not be amplified."""
MAX_DARKENING = 10 / 255
GATED_MAX_DARKENING = 1 / 255
"""The darkening limit of the shipped networks. With a higher one they darken all the ground around a person."""
MIN_RIM_CONTRAST = 50 / 255
"""The thermal contrast from which dark rims are removed. At twice this contrast they are removed fully."""
SNAP_THRESHOLD = 0.06
COARSE_BAND_COUNT = 2
COARSE_CHANNELS = 2 * COARSE_BAND_COUNT + 1
AFFINE_CHANNELS = COARSE_CHANNELS + 3


class EmphasisTensors(NamedTuple):
    """The fields of `fusion.emphasis.Emphasis` on the visible image's grid, as tensors from 0 to 1."""

    silhouettes: Tensor
    compression: Tensor
    person_level: Tensor


class FusionNetwork(Network):
    """Predicts maps at the working resolution (`forward`) and applies them at full resolution (`compose_image`)."""

    input_channels: ClassVar[tuple[int, ...]] = (3, 1, 1)
    size_multiple_px = 16
    tint: Tensor

    def __init__(self, gate: nn.Module | None, **config: object) -> None:
        super().__init__(**config)
        self.gate = gate
        # This buffer is not stored, so it needs real values even when the network is built on the meta device.
        self.register_buffer("tint", torch.tensor(TINT_RGB, device="cpu")[:, None, None], persistent=False)

    @property
    def emphasises_people(self) -> bool:
        """Whether the network takes the detector's silhouettes. If not, `compose_image` ignores `emphasis`."""
        return len(self.input_channels) == 3

    def forward(self, visible: Tensor, thermal: Tensor, silhouettes: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Predict the maps for `compose_image`, and N x 2 x h x w visible and thermal attention from 0 to 1.

        `visible` (RGB), `thermal` and `silhouettes` are aligned images at the working resolution.
        """
        input_features = compute_input_features(compute_luma(visible), thermal)
        assert self.gate is not None, "a network without a gate must override forward"
        gate_output = self.gate(input_features, visible, silhouettes)
        mix = self.predict_gated_mix(gate_output, input_features, thermal)
        mix = self.blend_towards_visible(mix, gate_output.visible_weight)
        maps = torch.cat([mix, gate_output.stack_thermal_maps()], dim=1)
        return maps, torch.cat([gate_output.visible_weight, gate_output.thermal_attention], dim=1)

    def predict_gated_mix(self, gate_output: GateOutput, input_features: InputFeatures, thermal: Tensor) -> Tensor:
        """Predict the three maps that mix the visible image with the thermal image minus its thermal-only contrast."""
        gate_maps = torch.cat([gate_output.threshold, gate_output.thermal_only_fraction], dim=1)
        threshold, fraction = upsample_bilinear(gate_maps).split(1, dim=1)
        visible_cells, thermal_cells = input_features.cell_means.split(1, dim=1)
        thermal_cells = thermal_cells - functional.avg_pool2d(fraction * (thermal - threshold).relu(), 2)
        return self.predict_mix(input_features, torch.cat([visible_cells, thermal_cells], dim=1), gate_output.features)

    def predict_mix(self, input_features: InputFeatures, cells: Tensor, gate_features: Tensor) -> Tensor:
        """Predict the three maps that mix `cells`, the N x 2 x h x w mean visible luma and thermal intensity."""
        raise NotImplementedError

    def blend_towards_visible(self, mix: Tensor, visible_weight: Tensor) -> Tensor:
        """Interpolate the `mix` maps by `visible_weight` towards those that reproduce the visible image."""
        return torch.cat([(1 - visible_weight) * mix[:, :1] + visible_weight, (1 - visible_weight) * mix[:, 1:]], dim=1)

    def mix_luma(self, luma: Tensor, thermal: Tensor, maps: Tensor) -> Tensor:
        """Mix full-resolution `luma` and `thermal` with the visible gain, thermal gain and offset in `maps`."""
        return maps[:, 0:1] * luma + maps[:, 1:2] * thermal + maps[:, 2:3]

    def compute_luma_and_tint(self, luma: Tensor, thermal: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
        """Return the unclamped fused luma and the tint strength, from full-resolution sources and `maps`.

        Only the thermal-only contrast that would raise the luma above white becomes a tint.
        """
        fused, thermal_only = self.add_thermal_only(luma, thermal, maps)
        return fused, torch.minimum((fused - 1).relu(), thermal_only).clamp(max=MAX_TINT)

    def add_thermal_only(self, luma: Tensor, thermal: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mix of the two sources plus the thermal-only contrast, and that contrast."""
        thermal_only = (thermal - maps[:, 3:4]).relu() * maps[:, 4:5]
        return self.mix_luma(luma, thermal - thermal_only, maps) + THERMAL_ONLY_GAIN * thermal_only, thermal_only

    def compose_image(
        self,
        visible: Tensor,
        thermal: Tensor,
        maps: Tensor,
        coverage: Tensor | None = None,
        tint: bool = True,
        emphasis: EmphasisTensors | None = None,
    ) -> Tensor:
        """Upsample `maps` and return the fused RGB image. Where `coverage` is 0, thermal has no effect on it."""
        if emphasis is not None and self.emphasises_people:
            visible = compress_highlights(visible, emphasis.compression)
        maps, luma = resize_to_match(maps, visible), compute_luma(visible)
        fused, tint_strength = self.compute_luma_and_tint(luma, thermal, maps)
        coverage = luma.new_ones(()) if coverage is None else coverage
        cue_coverage = (CUE_EDGE_STEEPNESS * coverage).clamp(max=1)
        fused = luma + coverage * (fused.clamp(0, 1) - luma)  # luma above 1 would desaturate the tint
        tint_strength = tint_strength * cue_coverage * float(tint)
        if emphasis is not None and self.emphasises_people:
            body = emphasis.silhouettes * maps[:, 5:] * cue_coverage
            hue_limit = 1 - HUE_RESERVE * (visible.amax(1, keepdim=True) - luma)
            fused = fused + body * (torch.minimum(emphasis.person_level, hue_limit) - fused).relu()
            tint_strength = tint_strength * (1 - body)
        return (visible + (fused - luma) + self.tint * tint_strength).clamp(0, 1)


def compress_highlights(visible: Tensor, compression: Tensor) -> Tensor:
    """Remove the fraction `compression` of the luma above HIGHLIGHT_KNEE from an RGB image, keeping its chroma."""
    return visible - compression * (compute_luma(visible) - HIGHLIGHT_KNEE).relu()


def resize_to_match(maps: Tensor, image: Tensor) -> Tensor:
    """Resize `maps` bilinearly to the height and width of `image`."""
    return functional.interpolate(maps, image.shape[2:], mode="bilinear")


def compute_affine_maps(
    finest_logits: Tensor, pyramid_logits: Tensor, cells: Tensor, snap: bool, max_darkening: float = MAX_DARKENING
) -> Tensor:
    """Convert logits to visible gain, thermal gain and offset maps at the resolution of `cells`.

    The maps add each source's finest band, at the gain that `finest_logits` sets, to the result of
    `fuse_laplacian_pyramid`. `pyramid_logits` has half their resolution, and its band gains are relative to the finest.
    With `snap`, gains close to 0 or 1 become exactly that, so that rounding to 8 bits adds no false edges. Training
    disables `snap`, because it blocks the gradient.
    """
    pooled_finest, (bands, base) = functional.avg_pool2d(finest_logits, 2), pyramid_logits.split(COARSE_CHANNELS - 1, 1)
    pyramid_logits = torch.cat([bands + torch.cat([pooled_finest] * COARSE_BAND_COUNT, dim=1), base], dim=1)
    cells, gains = functional.avg_pool2d(cells, 2), MAX_FINEST_BAND_GAIN * torch.sigmoid(finest_logits)
    coarse = fuse_laplacian_pyramid(cells, pyramid_logits, max_darkening)
    if snap:
        gains = 1 - _snap_to_zero(1 - _snap_to_zero(gains))
    upsampled_cells, coarse = upsample_bilinear(torch.cat([cells, coarse], dim=1)).split(2, dim=1)
    return torch.cat([gains, coarse - (gains * upsampled_cells).sum(1, keepdim=True)], dim=1)


def remove_dark_rims(mix: Tensor, cells: Tensor, input_features: InputFeatures) -> Tensor:
    """Raise the offset in the affine `mix` so that the ground beside a strongly warm object keeps its visible luma.

    The offset is smooth, so without this it undershoots beside a sharp thermal edge, which looks like a shadow.
    """
    visible, thermal = cells.split(1, dim=1)
    visible_gain, thermal_gain, offset = mix.split(1, dim=1)
    contrast = functional.max_pool2d(input_features.thermal_maxima - input_features.background, 5, 1, 2)
    ground_luma = visible_gain * visible - thermal_gain * functional.max_pool2d(-thermal, 3, 1, 1) + offset
    offset = offset + (contrast / MIN_RIM_CONTRAST - 1).clamp(0, 1) * (visible - ground_luma).relu()
    return torch.cat([visible_gain, thermal_gain, offset], dim=1)


def split_affine_logits(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Split AFFINE_CHANNELS of `logits` at the cells' resolution into the two arguments of `compute_affine_maps`."""
    # Channel 0 is the thermal threshold of version 1 networks. It remains so that stored layers keep their shapes.
    _, finest_logits, pyramid_logits = logits.split([1, 2, COARSE_CHANNELS], dim=1)
    return finest_logits, functional.avg_pool2d(pyramid_logits, 2)


def add_detail_prior(finest_logits: Tensor, input_features: InputFeatures) -> Tensor:
    """Bias the visible and thermal `finest_logits` towards the camera with more local detail.

    Without this prior, training converges to the visible image alone, as a small thermal weight only blurs it.
    """
    bias = 4 * functional.avg_pool2d(
        input_features.visible[:, 1:2] - input_features.thermal[:, 1:2], 3, 1, 1, False, False
    )
    return finest_logits + torch.cat([bias, -bias], dim=1)


def _snap_to_zero(values: Tensor) -> Tensor:
    """Set `values` below SNAP_THRESHOLD to 0 and keep those above twice that, with a continuous ramp between."""
    return values * (values / SNAP_THRESHOLD - 1).clamp(0, 1)


def fuse_laplacian_pyramid(cells: Tensor, logits: Tensor, max_darkening: float = MAX_DARKENING) -> Tensor:
    """Fuse the visible and thermal channels of `cells` into one luma channel through a Laplacian pyramid.

    The COARSE_CHANNELS of `logits` set each source's gain in each band, and the mix of the low-pass residuals. That mix
    is biased towards the brighter source, which is stable under noise and keeps skies white. Except at small cold
    objects, the result is at most `max_darkening` darker than the visible image.
    """
    levels = [(cells, logits)]
    for _ in range(COARSE_BAND_COUNT):
        cells, logits = functional.avg_pool2d(cells, 2), functional.avg_pool2d(logits, 2)
        levels.append((cells, logits))
    low_pass = functional.avg_pool2d(cells, 3, 1, 1, count_include_pad=False)
    visible, thermal = low_pass.split(1, dim=1)
    fused = torch.lerp(visible, thermal, torch.sigmoid(logits[:, -1:] + 8 * (thermal - visible)))
    for band in reversed(range(COARSE_BAND_COUNT)):
        cells, logits = levels[band]
        gains = MAX_GAIN * torch.sigmoid(logits[:, 2 * band : 2 * band + 2])
        fused = upsample_bilinear(fused) + (gains * (cells - upsample_bilinear(low_pass))).sum(1, keepdim=True)
        fused, low_pass = torch.maximum(fused, _compute_min_luma(cells) - max_darkening), cells
    return fused


def _compute_min_luma(sources: Tensor) -> Tensor:
    """Return the lower bound on fused luma: the visible luma minus the thermal black top-hat.

    Only small cold objects may darken the output, because darkening next to a warm object looks like a shadow.
    """
    visible, thermal = sources.split(1, dim=1)
    closed = -apply_morphological_opening(-thermal, 3)
    return visible - (closed - thermal)
