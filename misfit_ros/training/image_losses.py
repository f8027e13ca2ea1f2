"""Differentiable fusion quality metrics, used as losses.

Inputs are N x 1 x H x W, 0 to 1. Each metric returns one value per image.
"""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional

from misfit_ros.networks.composition import MAX_GAIN

GREY_LEVEL = 1 / 255
"""One 8-bit grey level on the 0 to 1 scale."""


def compute_sobel_gradients(image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Compute the Sobel x and y gradients and their magnitude, without padding: N x C x (H - 2) x (W - 2)."""
    rows, columns = image[..., :-1, :] + image[..., 1:, :], image[..., :-1] + image[..., 1:]
    rows, columns = rows[..., :-1, :] + rows[..., 1:, :], columns[..., :-1] + columns[..., 1:]
    x, y = rows[..., 2:] - rows[..., :-2], columns[..., 2:, :] - columns[..., :-2, :]
    return x, y, (x * x + y * y + (0.5 * GREY_LEVEL) ** 2).sqrt()


def compute_soft_qabf(visible: Tensor, thermal: Tensor, fused: Tensor) -> Tensor:
    """Compute a differentiable Qabf: the fraction of the sources' edge information preserved in `fused`."""
    fused_x, fused_y, fused_magnitude = compute_sobel_gradients(fused)
    x, y, magnitude = compute_sobel_gradients(torch.cat([visible, thermal], dim=1))
    strength_ratio = torch.exp(-(fused_magnitude.log() - magnitude.log()).abs())
    angle_error = torch.atan((x * fused_y - y * fused_x).abs() / ((x * fused_x + y * fused_y).abs() + GREY_LEVEL**2))
    preservation = (
        torch.sigmoid(15 * strength_ratio - 7.5)
        * torch.sigmoid(4.4 - (44 / torch.pi) * angle_error)
        * (1 - 0.6 * angle_error)
    )
    return (preservation * magnitude).sum((1, 2, 3)) / magnitude.sum((1, 2, 3))


def compute_halo_penalty(visible: Tensor, thermal: Tensor, fused: Tensor) -> Tensor:
    """Penalise low-frequency gradients in `fused` that exceed what the two sources can produce at MAX_GAIN.

    Such gradients appear as glows, dark rims and blotches. They are measured at 1/4, 1/8 and 1/16 resolution.
    """
    images, total = torch.cat([visible, thermal, fused], dim=1), fused.new_zeros(())
    for factor in (4, 2, 2):
        images = functional.avg_pool2d(images, factor)
        for axis in (2, 3):
            source_gradients, fused_gradient = images.diff(dim=axis).split(2, dim=1)
            max_rise, max_fall = (MAX_GAIN * (sign * source_gradients).relu().sum(1, keepdim=True) for sign in (1, -1))
            excess = (fused_gradient - max_rise).relu() + (-fused_gradient - max_fall).relu()
            total = total + (excess * (1 + excess / (4 * GREY_LEVEL))).mean((1, 2, 3))
    return total


def compute_soft_vif(visible: Tensor, thermal: Tensor, fused: Tensor) -> Tensor:
    """Compute a differentiable three-scale visual information fidelity (VIF), summed over the two sources."""
    sources = torch.cat([visible, thermal], dim=1)
    preserved = available = fused.new_zeros(())
    for sigma_px, stride, area_weight in ((3.4, 4, 16), (1.8, 2, 4), (1.0, 2, 4)):
        if sigma_px != 3.4:
            sources, fused = _apply_gaussian_blur(sources, sigma_px, 2), _apply_gaussian_blur(fused, sigma_px, 2)
        source_mean, fused_mean = (
            _apply_gaussian_blur(sources, sigma_px, stride),
            _apply_gaussian_blur(fused, sigma_px, stride),
        )
        source_variance = (_apply_gaussian_blur(sources * sources, sigma_px, stride) - source_mean**2).clamp(min=0)
        fused_variance = _apply_gaussian_blur(fused * fused, sigma_px, stride) - fused_mean**2
        covariance = (_apply_gaussian_blur(sources * fused, sigma_px, stride) - source_mean * fused_mean).clamp(min=0)
        explained = covariance**2 / (source_variance + 0.05 * GREY_LEVEL**2)
        noise_variance = (fused_variance - explained).relu() + 2 * GREY_LEVEL**2
        preserved = preserved + area_weight * torch.log1p(explained / noise_variance).sum((2, 3))
        available = available + area_weight * torch.log1p(source_variance / (2 * GREY_LEVEL**2)).sum((2, 3))
    # The constant in the denominator gives a nearly uniform source less weight than a detailed one.
    return (preserved / (available + 0.3 * visible[0].numel())).sum(1)


def _apply_gaussian_blur(images: Tensor, sigma_px: float, stride: int) -> Tensor:
    """Apply a Gaussian blur and subsample by `stride`.

    It uses two matrix products, which is much faster than a single-channel convolution.
    """
    y_filter, x_filter = (
        _build_gaussian_matrix(length, sigma_px, stride, images.device) for length in images.shape[2:]
    )
    return y_filter @ (images @ x_filter.T)


@lru_cache(maxsize=32)
def _build_gaussian_matrix(length: int, sigma_px: float, stride: int, device: torch.device) -> Tensor:
    """Build the ceil(length / stride) x length matrix of a strided 1-D Gaussian filter. Each row sums to 1."""
    distance = torch.arange(length, device=device) - torch.arange(0, length, stride, device=device)[:, None]
    weights = torch.exp(-0.5 * (distance / sigma_px) ** 2) * (distance.abs() < 2.5 * sigma_px)
    return weights / weights.sum(1, keepdim=True)
