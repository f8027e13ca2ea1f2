"""Fixed input features for the fusion networks: local brightness, detail and thermal contrast on a grid of cells.

Detail is logarithmic, because the ratio between the cameras matters equally in dark and bright scenes.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from misfit_ros.networks.constants import LUMA_WEIGHTS
from misfit_ros.networks.layers import upsample_bilinear

VISIBLE_CHANNELS, THERMAL_CHANNELS, COLOUR_CHANNELS = 3, 5, 3
BACKGROUND_CELL_PX, BACKGROUND_SPAN_CELLS = 8, 5
"""Warm objects narrower than the product of these, in working pixels, are removed from the background estimate."""


class InputFeatures(NamedTuple):
    """The per-cell features of an aligned pair. Each is N x C x h x w."""

    visible: Tensor
    """The VISIBLE_CHANNELS network inputs, roughly -1 to 1: brightness, detail and local contrast."""
    thermal: Tensor
    """The THERMAL_CHANNELS network inputs: the same three, contrast with `background`, and peak contrast."""
    cell_means: Tensor
    """Each cell's mean visible luma and thermal intensity, 0 to 1."""
    visible_detail: Tensor
    """Visible edge strength, from 0 in flat regions to about 1 at the sharpest edges."""
    background: Tensor
    """The thermal intensity with small warm objects removed by morphological opening."""
    block_maxima: Tensor
    """Each cell's mean of its 2 x 2 blocks' maxima, for visible luma and thermal intensity."""
    thermal_maxima: Tensor
    """Each cell's maximum thermal intensity."""


def compute_luma(rgb: Tensor) -> Tensor:
    return LUMA_WEIGHTS[0] * rgb[:, 0:1] + LUMA_WEIGHTS[1] * rgb[:, 1:2] + LUMA_WEIGHTS[2] * rgb[:, 2:3]


def compute_input_features(luma: Tensor, thermal: Tensor) -> InputFeatures:
    """Compute the features of 2 x 2 pixel cells from two N x 1 x H x W working images, 0 to 1."""
    sources = torch.cat([luma, thermal], dim=1)
    block_maxima = functional.max_pool2d(sources, 2)
    return _build_input_features(functional.avg_pool2d(sources, 2), block_maxima, block_maxima[:, 1:], cell_px=2)


def downsample_input_features(input_features: InputFeatures) -> InputFeatures:
    """Recompute `input_features` for cells of 4 x 4 pixels instead of 2 x 2."""
    cell_means, block_maxima = (
        functional.avg_pool2d(input_features.cell_means, 2),
        functional.avg_pool2d(input_features.block_maxima, 2),
    )
    return _build_input_features(
        cell_means, block_maxima, functional.max_pool2d(input_features.thermal_maxima, 2), cell_px=4
    )


def _build_input_features(
    cell_means: Tensor, block_maxima: Tensor, thermal_maxima: Tensor, cell_px: int
) -> InputFeatures:
    # A 2 x 2 block's maximum minus its mean responds to an edge of any orientation, in one pass.
    detail = torch.log(1 + 400 * (block_maxima - cell_means).clamp(min=0)) / 5

    factor = BACKGROUND_CELL_PX // cell_px
    coarse = functional.avg_pool2d(cell_means, factor)
    local_means = upsample_bilinear(functional.avg_pool2d(coarse, 3, 1, 1, count_include_pad=False), factor)
    background = upsample_bilinear(apply_morphological_opening(coarse[:, 1:], BACKGROUND_SPAN_CELLS), factor)

    common = torch.stack([4 * cell_means - 1.5, 5 * detail - 1.5, compress_contrast(cell_means - local_means)], dim=2)
    thermal_contrast = torch.cat(
        [compress_contrast(cell_means[:, 1:] - background), compress_contrast(thermal_maxima - cell_means[:, 1:])],
        dim=1,
    )
    thermal_inputs = torch.cat([common[:, 1], thermal_contrast], dim=1)
    return InputFeatures(
        common[:, 0], thermal_inputs, cell_means, detail[:, :1], background, block_maxima, thermal_maxima
    )


def compute_colour_contrast(visible: Tensor) -> Tensor:
    """Return each 2 x 2 cell's red-green and blue-yellow contrast with its surroundings, and their L1 norm."""
    red, green, blue = functional.avg_pool2d(visible, 2).split(1, dim=1)
    chroma = torch.cat([red - green, blue - (red + green) / 2], dim=1)
    contrast = chroma - upsample_bilinear(
        functional.avg_pool2d(functional.avg_pool2d(chroma, 4), 3, 1, 1, False, False), 4
    )
    return compress_contrast(torch.cat([contrast, contrast.abs().sum(1, keepdim=True)], dim=1))


def estimate_backgrounds(thermal_cells: Tensor) -> tuple[Tensor, Tensor]:
    """Return two thermal backgrounds, without the warm objects narrower than 6 cells and than 56 cells."""
    half_resolution = functional.avg_pool2d(thermal_cells, 2)
    return upsample_bilinear(apply_morphological_opening(half_resolution, 3)), upsample_bilinear(
        apply_morphological_opening(functional.avg_pool2d(half_resolution, 4), 7), 8
    )


def apply_morphological_opening(image: Tensor, kernel_size: int) -> Tensor:
    """Remove bright objects narrower than `kernel_size`, which must be odd, by erosion followed by dilation."""
    eroded = -functional.max_pool2d(-image, kernel_size, 1, kernel_size // 2)
    return functional.max_pool2d(eroded, kernel_size, 1, kernel_size // 2)


def compress_contrast(difference: Tensor) -> Tensor:
    """Compress a signed intensity `difference` into the range -3 to 3 with a softsign curve."""
    return 3 * difference / (difference.abs() + 0.12)
