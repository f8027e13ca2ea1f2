"""Fusion losses that supplement the MISFIT-V paper's loss.

The gate losses make people, and targets that only the thermal camera shows, bright, and leave the ground alone. The mix
losses preserve the sources' edges and brightness, and penalise halos and sensitivity to noise. The names of the loss
terms are their TensorBoard tags.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from misfit_ros.networks.composition import FusionNetwork, resize_to_match
from misfit_ros.networks.constants import LUMA_WEIGHTS, MAX_TINT, THERMAL_ONLY_GAIN, TINT_RGB
from misfit_ros.networks.input_features import compute_luma
from misfit_ros.training.image_losses import GREY_LEVEL, compute_halo_penalty, compute_soft_qabf, compute_soft_vif

DUPLICATE_NOISE_SIGMA = 3 * GREY_LEVEL
"""Standard deviation of the noise added to the duplicate sample that the noise consistency losses use."""
MIN_TARGET_DELTA_E = 16.0
"""Minimum CIELAB colour difference that a thermal-only target should cause in the fused image."""
FAINT_TINT, STRONG_TINT = 10 * GREY_LEVEL, 22 * GREY_LEVEL
"""Tint strengths, on the 0 to 1 scale, at which the orange tint becomes perceptible and becomes salient."""
TINT_PER_LUMA = 0.4
"""The tint strength that is as noticeable as one unit of added luma."""
UNTINTED_GROUND_COST = 0.8
"""The cost of brightened ground relative to tinted ground, which is more distracting."""
MISSED_BODY_COST = 3.0
"""The cost of suppressing a person's silhouette, relative to that of keeping one on the ground."""
RGB_TO_XYZ = ((0.434, 0.376, 0.190), (0.213, 0.715, 0.072), (0.018, 0.109, 0.873))
"""Linear sRGB to CIE XYZ, normalised by the D65 white point."""
GATE_LOSS_WEIGHTS = {
    "lost": 2.0,
    "dim": 0.9,
    "faint cue": 0.45,
    "tinted ground": 20.0,
    "tinted people": 0.2,
    "heat specks": 4.0,
    "keep": 0.5,
    "body": 0.3,
}
MIX_LOSS_WEIGHTS = {
    "edges": 1.3,
    "information": 0.45,
    "brightness": 0.1,
    "halo": 1.0,
    "shade": 2.0,
    "flicker": 0.03,
    "specks": 1.5,
}


class FusionBatch(NamedTuple):
    """A batch of N image pairs and their `GateTargets` maps, with intensities scaled to 0 to 1.

    `visible`, `thermal` and `silhouettes` are (N + 1) x C x H x W: index 0 is a noisy duplicate of index 1, for the
    noise consistency losses. The target maps are N x 1 x H x W and have no entry for the duplicate.
    """

    visible: Tensor
    thermal: Tensor
    silhouettes: Tensor
    required_contrast: Tensor
    required_tint: Tensor
    hidden_weights: Tensor
    visible_weights: Tensor
    background_weights: Tensor
    passthrough: Tensor
    neighbourhood_mask: Tensor
    body_mask: Tensor

    @classmethod
    def from_samples(cls, step: int, visible: Tensor, thermal: Tensor, targets: Tensor) -> "FusionBatch":
        """Scale collated `AugmentedSampler` outputs to 0 to 1 and prepend the noisy duplicate, seeded by `step`."""
        visible, thermal = visible / 255, thermal / 255
        generator = torch.Generator(thermal.device).manual_seed(step)
        noise = DUPLICATE_NOISE_SIGMA * torch.randn((2, *thermal[:1].shape), generator=generator, device=thermal.device)
        duplicates = [
            (image[:1] + image_noise).clamp(0, 1) for image, image_noise in zip((visible, thermal), noise, strict=True)
        ]
        contrast, tint, *other_maps, silhouettes = targets.split(1, dim=1)
        return cls(
            torch.cat([duplicates[0], visible]),
            torch.cat([duplicates[1], thermal]),
            torch.cat([silhouettes[:1], silhouettes]),
            contrast * GREY_LEVEL,
            tint * GREY_LEVEL,
            *other_maps,
        )

    def take_first(self, count: int) -> "FusionBatch":
        """Return a batch of the first `count` samples and the noisy duplicate."""
        return FusionBatch(
            *(image[: count + 1] for image in self[:3]), *(target_map[:count] for target_map in self[3:])
        )

    def subsample_pixels(self) -> "FusionBatch":
        """Return every second row and column, with the per-target weights rescaled to keep their expected sums."""
        batch = FusionBatch(*(tensor[:, :, ::2, ::2].contiguous() for tensor in self))
        return batch._replace(hidden_weights=4 * batch.hidden_weights, visible_weights=4 * batch.visible_weights)


def compute_gate_losses(
    batch: FusionBatch, maps: Tensor, passthrough: Tensor | None, strictness: float, *, tints: bool
) -> dict[str, Tensor]:
    """Compute the weighted losses of the gate's outputs. Each target has the same weight, regardless of its area.

    `maps` has three channels: the thermal threshold, the fraction of the contrast above that threshold that is added
    to the luma, and the cue weight. `passthrough` is `GateOutput.visible_weight`, or None for a network without a gate.
    `strictness` scales the "lost" term and the penalty for a faint cue on the background. If `tints`, the network is an
    older one, whose cue weight is a tint gain. Otherwise added luma takes the tint's place in every term.

    The terms penalise:

    - "lost": a thermal-only target that changes the image by less than MIN_TARGET_DELTA_E.
    - "dim" and "faint cue": less brightness or tint than the targets require.
    - "tinted ground" and "tinted people": unneeded tint or brightness on the background and on visible people.
    - "heat specks": outputs that change sharply under sensor noise.
    - "keep": the error of `passthrough`.
    - "body": silhouettes that are suppressed on a person, or kept on the ground.
    """
    batch = batch.subsample_pixels()  # the maps are coarser still, and this is four times as fast
    threshold, thermal_only_fraction, cue_weight = resize_to_match(maps.contiguous(), batch.thermal).split(1, dim=1)
    excess = batch.thermal - threshold
    contrast = thermal_only_fraction * excess.relu()
    tint = (cue_weight * excess.relu()).clamp(max=MAX_TINT) if tints else TINT_PER_LUMA * contrast
    noise_response = (
        ((contrast[0] - contrast[1]).abs() + (tint[0] - tint[1]).abs()) / DUPLICATE_NOISE_SIGMA - 5
    ).relu()
    faint_penalty = 0.25 * strictness * _apply_soft_step(tint[1:], FAINT_TINT)
    background_penalty = faint_penalty + _apply_soft_step(tint[1:], STRONG_TINT) + 0.45 * contrast[1:] + 0.2 * tint[1:]
    background_penalty = background_penalty * (1 if tints else UNTINTED_GROUND_COST)

    person_indices = _select_person_pixels(batch.hidden_weights + batch.visible_weights)
    pixel_maps = (
        batch.hidden_weights,
        batch.visible_weights,
        batch.required_contrast,
        batch.required_tint,
        contrast[1:],
        tint[1:],
        excess[1:].clamp(max=0),
    )
    hidden_weights, visible_weights, required_contrast, required_tint, contrast, tint, negative_excess = (
        pixel_map.flatten()[person_indices] for pixel_map in pixel_maps
    )
    rgb = batch.visible[1:].transpose(0, 1).flatten(1)[:, person_indices]
    added_luma = THERMAL_ONLY_GAIN * contrast + negative_excess  # keeps a gradient if the threshold is too high
    brightened = rgb + torch.minimum(added_luma, 1 - _get_constant(LUMA_WEIGHTS, rgb.device) @ rgb)
    tinted = brightened + _get_constant(TINT_RGB, rgb.device)[:, None] * tint * tints
    lab_difference = _convert_rgb_to_lab(tinted) - _convert_rgb_to_lab(rgb)
    delta_e = (lab_difference.square().sum(0) + 1).sqrt() * (negative_excess == 0) + 100 * negative_excess
    deficit = (1 - delta_e / MIN_TARGET_DELTA_E).relu()
    target_count = hidden_weights.sum() + 1
    excess_contrast = contrast if tints else (contrast - required_tint / TINT_PER_LUMA).relu()
    excess_penalty = (
        _apply_soft_step(tint, required_tint + 0.4 * FAINT_TINT)
        + _apply_soft_step(excess_contrast, 0.4 * FAINT_TINT)
        + 2 * excess_contrast
    )
    losses = {
        # Superlinear in the deficit, so one invisible target costs more than two faint ones.
        "lost": strictness * (hidden_weights * deficit * (0.5 + deficit)).sum() / target_count,
        "dim": (hidden_weights * (required_contrast - added_luma).relu() / (required_contrast + 5 * GREY_LEVEL)).sum()
        / target_count,
        "faint cue": (
            (hidden_weights + 2 * visible_weights) * (required_tint - tint).relu() / (required_tint + FAINT_TINT)
        ).sum()
        / target_count,
        "tinted ground": (batch.background_weights * background_penalty).mean(),
        "tinted people": (visible_weights * excess_penalty).sum() / len(batch.background_weights),
        "heat specks": noise_response.mean(),
    }
    if not tints:
        errors = MISSED_BODY_COST * batch.body_mask * (1 - cue_weight[1:]) ** 2
        errors = batch.silhouettes[1:] * (errors + batch.background_weights * cue_weight[1:] ** 2)
        losses["body"] = (errors.sum((1, 2, 3)) / (batch.silhouettes[1:].sum((1, 2, 3)) + 5)).mean()
    if passthrough is not None:
        error = passthrough[1:] - functional.adaptive_avg_pool2d(
            batch.passthrough, (passthrough.shape[2], passthrough.shape[3])
        )
        losses["keep"] = (error.square() + 0.2 * error.abs()).mean()
    return {name: GATE_LOSS_WEIGHTS[name] * loss for name, loss in losses.items()}


def _select_person_pixels(weights: Tensor) -> Tensor | slice:
    """Return an index into the flattened `weights` that includes every non-zero entry.

    On the CPU, skipping the zeros saves most of the work. On a GPU, counting them would synchronise with the host, so
    all pixels are selected; those with zero weight add nothing to the losses.
    """
    return weights.flatten().nonzero()[:, 0] if weights.device.type == "cpu" else slice(None)


@lru_cache
def _get_constant(values: tuple[object, ...], device: torch.device) -> Tensor:
    """Return `values` as a tensor on `device`. It is cached, because each copy to a GPU blocks the host."""
    return torch.tensor(values, device=device)


def _apply_soft_step(values: Tensor, threshold: Tensor | float) -> Tensor:
    """Apply a soft threshold: 0 up to `threshold`, 0.5 at FAINT_TINT above it, and approaching 1 beyond that."""
    excess = (values - threshold).relu()
    return excess / (excess + FAINT_TINT)


def _convert_rgb_to_lab(rgb: Tensor) -> Tensor:
    """Convert 3 x N RGB values, 0 to 1, to approximate CIELAB (gamma 2.2, no L* offset) for colour differences."""
    linear = rgb.clamp(0, 1) ** 2.2
    x, y, z = (_get_constant(RGB_TO_XYZ, rgb.device) @ linear + 0.003) ** (1 / 3)
    return torch.stack([116 * y, 500 * (x - y), 200 * (y - z)])


def compute_mix_losses(network: FusionNetwork, batch: FusionBatch, maps: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """Compute the weighted image quality losses of the luma that `network` composes from its output `maps`.

    Returns the losses by name, and the N x 1 x H x W fused luma without the noisy duplicate.
    """
    with torch.autocast(maps.device.type, enabled=False):  # half precision cannot resolve variances of one grey level
        fused, added_contrast = compute_fused_luma(network, batch, maps)
        noise_response = fused[0] - fused[1]
        visible, thermal, fused, added_contrast = (
            compute_luma(batch.visible[1:]),
            batch.thermal[1:],
            fused[1:],
            added_contrast[1:].detach(),
        )
        expected_luma = (torch.maximum(visible, thermal - added_contrast) + THERMAL_ONLY_GAIN * added_contrast).clamp(
            max=1
        )
        luma_error = functional.avg_pool2d(expected_luma - fused, 4)
        darkening = functional.avg_pool2d(
            (visible + added_contrast).clamp(max=1) - fused - 2 * GREY_LEVEL, 3, 1, 1
        ).relu()
        losses = {
            "edges": 1 - compute_soft_qabf(visible, thermal, fused).mean(),
            "information": 1 - compute_soft_vif(visible, thermal, fused).mean(),
            "brightness": (luma_error.abs() + 20 * luma_error.square()).mean(),
            "halo": compute_halo_penalty(visible, thermal, fused).mean(),
            "shade": (batch.neighbourhood_mask * darkening).mean(),
            # Penalise noise amplification on average ("flicker") and large changes at single pixels ("specks").
            "flicker": (noise_response.square().mean() / DUPLICATE_NOISE_SIGMA**2 - 1).relu(),
            "specks": (noise_response.abs() / DUPLICATE_NOISE_SIGMA - 3.5).relu().mean(),
        }
    return {name: MIX_LOSS_WEIGHTS[name] * loss for name, loss in losses.items()}, fused


def compute_fused_luma(network: FusionNetwork, batch: FusionBatch, maps: Tensor) -> tuple[Tensor, Tensor]:
    """Compose the fused luma from `maps`, and return it with the thermal contrast that the gate passed into it.

    Both are (N + 1) x 1 x H x W, including the noisy duplicate. The contrast is zero for a network without a gate.
    """
    maps = resize_to_match(maps.contiguous(), batch.thermal)
    fused = network.compute_luma_and_tint(compute_luma(batch.visible), batch.thermal, maps)[0].clamp(0, 1)
    return fused, 0 * fused if network.gate is None else maps[:, 4:5] * (batch.thermal - maps[:, 3:4]).relu()
