"""Image fusion quality metrics. All take uint8 grey images of equal size.

A metric is NaN where it is undefined, because the image is too small for it or is constant.
"""

import math

import cv2
import numpy as np
import torch
from torchmetrics.functional import image as torchmetrics

from misfit_ros.frames import Array

MS_SSIM_MIN_SIDE_PX = 176
VIF_MIN_SIDE_PX = 41
UQI_WINDOW_PX = 8


def compute_fusion_metrics(visible: Array, thermal: Array, fused: Array) -> dict[str, float]:
    """Compute all fusion metrics of `fused`, keyed by their names in the report.

    MSE, PSNR, UQI, MS-SSIM and NMI, the MISFIT-V paper's five metrics, are computed against each source. EN, MI, VIF
    and Qabf, the standard fusion metrics, have one value each.
    """
    sources = {"visible": visible, "thermal": thermal}
    similarity_functions = {
        "mse": compute_mse,
        "psnr": compute_psnr,
        "uqi": compute_uqi,
        "ms_ssim": compute_ms_ssim,
        "nmi": compute_normalised_mutual_information,
    }
    return {
        **{
            f"{name}_{camera}": compute_metric(source, fused)
            for name, compute_metric in similarity_functions.items()
            for camera, source in sources.items()
        },
        "en": compute_entropy(fused),
        "mi": compute_mutual_information(visible, fused) + compute_mutual_information(thermal, fused),
        "vif": compute_vif(visible, fused) + compute_vif(thermal, fused),
        "qabf": compute_qabf(visible, thermal, fused),
    }


def compute_mse(source: Array, fused: Array) -> float:
    return cv2.norm(source, fused, cv2.NORM_L2SQR) / source.size


def compute_psnr(source: Array, fused: Array) -> float:
    """Compute the peak signal-to-noise ratio in dB.

    Identical images are treated as differing by one level in one pixel, which keeps means finite.
    """
    return 10 * math.log10(255**2 / max(compute_mse(source, fused), 1 / source.size))


def compute_uqi(source: Array, fused: Array) -> float:
    """Compute Wang and Bovik's universal image quality index over sliding windows of UQI_WINDOW_PX.

    torchmetrics is not used, because it returns 0 instead of 1 where both images are constant and equal.
    """
    if min(source.shape) < UQI_WINDOW_PX:
        return math.nan

    def sum_windows(image: Array) -> Array:
        window_sums = cv2.boxFilter(image, -1, (UQI_WINDOW_PX, UQI_WINDOW_PX), anchor=(0, 0), normalize=False)
        return window_sums[: 1 - UQI_WINDOW_PX, : 1 - UQI_WINDOW_PX]

    # The values are integers, which float64 sums exactly, so a constant window's variance is exactly 0.
    x, y = source.astype(np.float64), fused.astype(np.float64)
    sum_x, sum_y, pixel_count = sum_windows(x), sum_windows(y), UQI_WINDOW_PX**2
    product, square_sum = sum_x * sum_y, sum_x**2 + sum_y**2
    structure = _divide_or_one(
        2 * (pixel_count * sum_windows(x * y) - product), pixel_count * sum_windows(x * x + y * y) - square_sum
    )
    return float(np.mean(structure * _divide_or_one(2 * product, square_sum)))


def compute_ms_ssim(source: Array, fused: Array) -> float:
    """Compute the multi-scale structural similarity index, or NaN if a side is below MS_SSIM_MIN_SIDE_PX."""
    if min(source.shape) < MS_SSIM_MIN_SIDE_PX:
        return math.nan
    pair = _to_batch_tensor(fused), _to_batch_tensor(source)
    return float(torchmetrics.multiscale_structural_similarity_index_measure(*pair, data_range=255.0))


def compute_vif(source: Array, fused: Array) -> float:
    """Compute the pixel-domain visual information fidelity of `fused`, with `source` as the reference."""
    if min(source.shape) < VIF_MIN_SIDE_PX or source.min() == source.max():
        return math.nan
    return float(torchmetrics.visual_information_fidelity(_to_batch_tensor(fused), _to_batch_tensor(source)))


def compute_entropy(*images: Array) -> float:
    """Compute the Shannon entropy in bits of one image's grey levels, or the joint entropy of two images."""
    counts = cv2.calcHist(list(images), list(range(len(images))), None, [256] * len(images), [0, 256] * len(images))
    probabilities = counts[counts > 0].astype(np.float64) / images[0].size
    return float(probabilities @ np.log2(1 / probabilities))


def compute_mutual_information(source: Array, fused: Array) -> float:
    return compute_entropy(source) + compute_entropy(fused) - compute_entropy(source, fused)


def compute_normalised_mutual_information(source: Array, fused: Array) -> float:
    """Compute the mutual information divided by the mean of the two images' entropies, in [0, 1]."""
    entropy_sum = compute_entropy(source) + compute_entropy(fused)
    return 2 * compute_mutual_information(source, fused) / entropy_sum if entropy_sum else math.nan


def compute_qabf(visible: Array, thermal: Array, fused: Array) -> float:
    """Compute Xydeas and Petrovic's Qabf, the fraction of the sources' edge information preserved in `fused`.

    The sigmoid constants and the zero padding follow their reference code.
    """
    images = [image.astype(np.float32) for image in (visible, thermal, fused)]
    dx, dy = (
        np.stack([cv2.Sobel(image, -1, *order, borderType=cv2.BORDER_CONSTANT) for image in images])
        for order in ((1, 0), (0, 1))
    )
    strength = np.sqrt(dx**2 + dy**2)
    angle = np.where(dx == 0, np.float32(np.pi / 2), np.arctan(_divide_or_one(dy, dx)))
    relative_strength = _divide_or_one(np.minimum(strength[:2], strength[2]), np.maximum(strength[:2], strength[2]))
    relative_angle = 1 - np.abs(angle[:2] - angle[2]) * (2 / np.pi)
    preservation = (
        0.9994 / (1 + np.exp(15 * (0.5 - relative_strength))) * 0.9879 / (1 + np.exp(22 * (0.8 - relative_angle)))
    )
    return float(np.average(preservation, weights=strength[:2])) if strength[:2].any() else math.nan


def _divide_or_one(numerator: Array, denominator: Array) -> Array:
    """Divide element-wise, giving 1 where `denominator` is 0."""
    return np.divide(numerator, denominator, out=np.ones_like(numerator), where=denominator != 0)


def _to_batch_tensor(image: Array) -> torch.Tensor:
    return torch.tensor(image, dtype=torch.float32)[None, None]
