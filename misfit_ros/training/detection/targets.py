"""The detector's dense training targets and loss functions."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from misfit_ros.datasets.labels import AnnotatedImage
from misfit_ros.frames import Array
from misfit_ros.networks.constants import ANCHOR_SIZE_PX, DETECTOR_STRIDE_PX
from misfit_ros.training.detection.sample_generator import SampleGenerator

MAX_OFF_CENTRE_WEIGHT = 0.5
"""Maximum total negative weight of one person's off-centre cells. More would suppress the scores of large people."""


@dataclass(frozen=True)
class DetectionSampler:
    """Generates detector training samples: an H x W uint8 image and its `build_target_maps` targets."""

    generator: SampleGenerator

    def __call__(self, rng: np.random.Generator) -> tuple[Array, Array]:
        sample = self.generator.generate_sample(rng)
        return sample.grey, build_target_maps(sample)


def build_target_maps(sample: AnnotatedImage) -> Array:
    """Encode the labels of `sample` as an 8 x H/4 x W/4 float32 array of training targets.

    The channels are:

    - 0: the cell's loss weight as a positive (a person's centre).
    - 1: its loss weight as a negative (background), which is 0 in ignore boxes.
    - 2: its weight in the box regression loss.
    - 3, 4: the x and y offsets from the cell to the box centre, in cells.
    - 5, 6: the logarithms of the box's width and height relative to ANCHOR_SIZE_PX.
    - 7: 1 if the image is black-hot.

    Each person's positive weights and box weights sum to 1, so small and large people contribute equally.
    """
    rows, columns = (length // DETECTOR_STRIDE_PX for length in sample.grey.shape)
    maps = np.zeros((8, rows, columns), np.float32)
    maps[1], maps[7], max_heatmap = 1, sample.black_hot, np.zeros((rows, columns))
    separation_weights = np.zeros((rows, columns), np.float32)
    x, y = ((np.arange(count, dtype=np.float32) + 0.5) * DETECTOR_STRIDE_PX - 0.5 for count in (columns, rows))
    for centre_x, centre_y, width, height in sample.ignore_boxes.tolist():
        maps[1][(np.abs(y - centre_y) < height / 2 + 2)[:, None] & (np.abs(x - centre_x) < width / 2 + 2)] = 0
    for centre_x, centre_y, width, height in sample.person_boxes.tolist():
        dx, dy = (centre_x - x) / max(width / 5, 2.3), (centre_y - y) / max(height / 5, 2.3)
        heatmap = np.exp(-0.5 * dy**2)[:, None] * np.exp(-0.5 * dx**2)
        if not (-0.5 <= centre_x < sample.grey.shape[1] and -0.5 <= centre_y < sample.grey.shape[0]):
            maps[1][heatmap > 0.05] = 0  # ignore a person whose centre is outside the image
            continue
        heatmap /= heatmap.max()
        between_indices = np.flatnonzero(
            (np.minimum(heatmap, max_heatmap) > 0.08) & (np.maximum(heatmap, max_heatmap) < 0.6)
        )
        # Negative weight between adjacent people keeps their score peaks separate.
        separation_weights.flat[between_indices] = min(0.5, 1.5 / max(len(between_indices), 1))
        negative_weights, person_mask = (1 - heatmap) ** 3, heatmap > 0.05
        negative_weights[person_mask] *= min(1, MAX_OFF_CENTRE_WEIGHT / max(negative_weights[person_mask].sum(), 1e-6))
        maps[1] *= negative_weights
        row, column = np.nonzero(heatmap > 0.7)
        maps[0, row, column] = 1 / len(row)
        row, column = np.nonzero((heatmap > 0.1) & (heatmap >= max_heatmap))
        max_heatmap[row, column] = heatmap[row, column]
        maps[2, row, column] = heatmap[row, column] / heatmap[row, column].sum()
        maps[3, row, column], maps[4, row, column] = (
            (centre_x - x[column]) / DETECTOR_STRIDE_PX,
            (centre_y - y[row]) / DETECTOR_STRIDE_PX,
        )
        maps[5:7, row, column] = np.log(np.maximum([[width], [height]], 2) / ANCHOR_SIZE_PX)
    maps[1] = np.maximum(maps[1], separation_weights * (max_heatmap < 0.6))
    maps[:3] *= not sample.black_hot  # only polarity is trained: black-hot input is inverted before detection
    return maps


def compute_detection_losses(predictions: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Compute the focal loss of the scores and the L1 loss of the boxes, both per person, and the polarity loss.

    `predictions` is N x C x H x W: a score logit, four box channels and, if C is 6, a black-hot logit.
    `targets` is N x 8 x H x W, from `build_target_maps`.
    """
    logits, positive_weights, negative_weights = predictions[:, 0], targets[:, 0], targets[:, 1]
    scores, person_count = torch.sigmoid(logits), positive_weights.sum().clamp(min=len(predictions) / 2)
    positive_loss = positive_weights * (1 - scores) ** 2 * functional.softplus(-logits)
    negative_loss = negative_weights * scores**2 * functional.softplus(logits)
    error = (predictions[:, 1:5] - targets[:, 3:7]).abs()
    # The centre error is relative to the size of the labelled box.
    centre_error = error[:, :2] * DETECTOR_STRIDE_PX / ANCHOR_SIZE_PX * torch.exp(-targets[:, 5:7].clamp(min=-0.5))
    box_error = targets[:, 2] * (2 * centre_error + error[:, 2:]).sum(dim=1)
    losses = {
        "score": (positive_loss + negative_loss).sum() / person_count,
        "box": 1.3 * box_error.sum() / person_count,
    }
    if predictions.shape[1] > 5:
        black_hot, positive_class_weight = targets[:, 7, 0, 0], targets.new_full((), 8.0)
        losses["polarity"] = 0.2 * functional.binary_cross_entropy_with_logits(
            predictions[:, 5].mean(dim=(1, 2)), black_hot, pos_weight=positive_class_weight
        )
    return losses
