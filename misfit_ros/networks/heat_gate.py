"""The gate, which uses cross-attention to decide which heat belongs to a body, and which only thermal shows."""

from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from misfit_ros.networks.input_features import (
    COLOUR_CHANNELS,
    THERMAL_CHANNELS,
    VISIBLE_CHANNELS,
    InputFeatures,
    compress_contrast,
    compute_colour_contrast,
    estimate_backgrounds,
)
from misfit_ros.networks.layers import make_conv_block, upsample_nearest

MIN_THRESHOLD_MARGIN = 5 / 255
"""The minimum distance of the thermal threshold above the background, whatever the network predicts."""
FULL_ATTENTION_CONTRAST = 60 / 255
"""The thermal contrast at which thermal-only heat has its full weight in the published thermal attention map."""
MIN_VISIBLE_DETAIL = 0.04
"""The `visible_detail` of about a seventh of a grey level."""
THERMAL_ONLY_ATTENTION = 0.5
"""The highest published attention for heat that the gate does not attribute to a detected person."""


class GateOutput(NamedTuple):
    """The gate's maps. Each is N x 1 x h x w at half the working resolution, from 0 to 1 unless stated."""

    threshold: Tensor
    """The thermal intensity above which a pixel counts as warm."""
    thermal_only_fraction: Tensor
    """The fraction of the contrast above `threshold` that has no counterpart in the visible image."""
    cue_weight: Tensor
    """The weight with which the detector's silhouettes are brightened. In version 2 weights it is the tint gain."""
    visible_weight: Tensor
    """The weight with which the rest of the output keeps the unmixed visible image."""
    thermal_attention: Tensor
    """The map that is published as thermal attention."""
    features: Tensor
    """The N x width x h/2 x w/2 features of the last hidden layer."""

    def stack_thermal_maps(self) -> Tensor:
        """Concatenate `threshold`, `thermal_only_fraction` and `cue_weight` into N x 3 x h x w."""
        return torch.cat([self.threshold, self.thermal_only_fraction, self.cue_weight], dim=1)


class NeighbourhoodAttention(nn.Module):
    """Scaled dot-product attention over each query's 3 x 3 neighbourhood, which tolerates slight misalignment.

    An extra null key, with no value, absorbs the attention of a query that matches no neighbour.
    """

    def __init__(self, width: int, key_width: int, value_width: int) -> None:
        super().__init__()
        self.query, self.key = (nn.Conv2d(width, key_width, 1) for _ in range(2))
        self.value = nn.Conv2d(width, value_width, 1)
        self.place = nn.Parameter(torch.tensor([0.0, 0, 0, 0, 2, 0, 0, 0, 0]))
        self.scale = key_width**-0.5

    def forward(self, query_features: Tensor, context_features: Tensor) -> Tensor:
        queries = self.query(query_features) * self.scale
        keys, values = (_stack_neighbours(layer(context_features)) for layer in (self.key, self.value))
        logits = (queries[:, None] * keys).sum(2) + self.place[:, None, None].to(queries.dtype)
        exponentials = logits.float().clamp(max=60).exp()  # a softmax in which the null key's logit is 0
        weights = (exponentials / (1 + exponentials.sum(1, keepdim=True))).to(values.dtype)
        return (weights[:, :, None] * values).sum(1)


class PersonGate(nn.Module):
    """A U-Net over both cameras and the detector's silhouettes, in which thermal features query visible features.

    Its hidden layers work at a quarter of the working resolution and below, and a sub-pixel head restores the rest.
    Without `attention`, the two cameras' features are only concatenated.
    """

    def __init__(self, width: int, attention: bool) -> None:
        super().__init__()
        double_width, thermal_channels = 2 * width, THERMAL_CHANNELS + 3
        self.thermal_fine = make_conv_block(thermal_channels, width, stride=2)
        self.visible_fine = make_conv_block(VISIBLE_CHANNELS + COLOUR_CHANNELS, width, stride=2)
        self.fine = nn.Sequential(make_conv_block(double_width, width, kernel_size=1), make_conv_block(width, width))
        self.thermal_down, self.visible_down = (make_conv_block(width, width, stride=2) for _ in range(2))
        self.attention = NeighbourhoodAttention(width, width // 2, width // 2) if attention else None
        self.middle = make_conv_block(width + (width // 2 if attention else width), double_width)
        self.coarse = nn.Sequential(
            make_conv_block(double_width, double_width, stride=2),
            make_conv_block(double_width, double_width),
            make_conv_block(double_width, double_width, dilation=2),
        )
        self.middle_up = make_conv_block(double_width, width)
        self.fine_up = make_conv_block(width, width)
        self.head, self.skip = nn.Conv2d(width, 6 * 4, 1), nn.Conv2d(thermal_channels, 6, 1, bias=False)
        self.head.weight.data *= 0.1
        self.skip.weight.data *= 0.1

    def forward(self, input_features: InputFeatures, visible: Tensor, silhouettes: Tensor) -> GateOutput:
        """Predict the gate's maps. `visible` (RGB) and `silhouettes` are working images."""
        backgrounds, contrast = compute_thermal_contrast(input_features)
        silhouettes = functional.max_pool2d(silhouettes, 2)
        thermal_inputs = torch.cat([input_features.thermal, contrast, 3 * silhouettes], dim=1)
        visible_fine = self.visible_fine(torch.cat([input_features.visible, compute_colour_contrast(visible)], dim=1))
        fine = self.fine(torch.cat([self.thermal_fine(thermal_inputs), visible_fine], dim=1))
        queries, context = self.thermal_down(fine), self.visible_down(visible_fine)
        context = context if self.attention is None else self.attention(queries, context)
        middle = self.middle(torch.cat([queries, context], dim=1))
        middle = self.middle_up(middle + upsample_nearest(self.coarse(middle)))
        features = self.fine_up(fine + upsample_nearest(middle))
        logits = (functional.pixel_shuffle(self.head(features), 2) + self.skip(thermal_inputs)).float()
        weight_logits, threshold_logits = logits.split(3, dim=1)
        fraction, body_weight, visible_weight = apply_saturating_sigmoid(weight_logits).split(1, dim=1)
        # Where the visible image is clipped or featureless there is nothing to keep, whatever the network predicts.
        detail = functional.avg_pool2d(input_features.visible_detail, 3, 1, 1, count_include_pad=False)
        visible_weight = visible_weight * (detail / MIN_VISIBLE_DETAIL).clamp(max=1)
        threshold = compute_threshold(input_features, backgrounds, threshold_logits)
        thermal_only = compute_thermal_only_attention(input_features, threshold, fraction)
        attention = torch.maximum(body_weight * silhouettes, THERMAL_ONLY_ATTENTION * thermal_only)
        return GateOutput(threshold, fraction, body_weight, visible_weight, attention, features)


def compute_thermal_contrast(input_features: InputFeatures) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """Return the fine and coarse thermal backgrounds, and the N x 2 x h x w compressed contrast with them."""
    cells = input_features.cell_means[:, 1:]
    backgrounds = estimate_backgrounds(cells)
    return backgrounds, compress_contrast(torch.cat([cells - background for background in backgrounds], dim=1))


def compute_threshold(input_features: InputFeatures, backgrounds: tuple[Tensor, Tensor], logits: Tensor) -> Tensor:
    """Blend the background estimates and add a margin. `logits` weight the fine one, the coarse one and the margin."""
    fine_logit, coarse_logit, margin_logit = logits.split(1, dim=1)
    background = input_features.background
    background = background + torch.sigmoid(coarse_logit - 1) * (backgrounds[1] - background)
    background = background + torch.sigmoid(fine_logit - 1) * (backgrounds[0] - background)
    return background + MIN_THRESHOLD_MARGIN + 0.3 * torch.sigmoid(margin_logit - 3)


def compute_thermal_only_attention(input_features: InputFeatures, threshold: Tensor, fraction: Tensor) -> Tensor:
    """Scale `fraction` by the contrast above `threshold`, since it has no effect where that contrast is zero."""
    return fraction * ((input_features.thermal_maxima - threshold) / FULL_ATTENTION_CONTRAST).clamp(0, 1)


def apply_saturating_sigmoid(logits: Tensor) -> Tensor:
    """Apply a stretched sigmoid clamped to 0 and 1, so that the output can equal one camera's image exactly.

    The clamp uses a straight-through gradient.
    """
    stretched = 1.06 * torch.sigmoid(logits) - 0.03
    clamped = stretched.clamp(0, 1)
    return stretched + (clamped - stretched).detach() if stretched.requires_grad else clamped


def _stack_neighbours(features: Tensor) -> Tensor:
    """Return each position's zero-padded 3 x 3 neighbourhood in `features`, as N x 9 x C x h x w."""
    padded, (height, width) = functional.pad(features, (1, 1, 1, 1)), features.shape[2:]
    shifted = [padded[:, :, top : top + height, left : left + width] for top, left in product(range(3), repeat=2)]
    return torch.cat(shifted, dim=1).unflatten(1, (9, -1))
