"""Knowledge distillation of a teacher detector's dense output maps."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from misfit_ros.detection import PersonDetector
from misfit_ros.detection.decoding import compute_output_maps
from misfit_ros.frames import Array
from misfit_ros.training.detection.targets import DetectionSampler

SCORE_WEIGHT, BOX_WEIGHT = 1.0, 1.0


class DistillationSampler:
    """Appends the teacher's output maps to each sample. The teacher runs in int8 in the data loader's workers."""

    def __init__(self, sampler: DetectionSampler, teacher_weights: str) -> None:
        self._sampler, self._teacher_weights = sampler, teacher_weights

    def __call__(self, rng: np.random.Generator) -> tuple[Array, Array, Array]:
        grey, targets = self._sampler(rng)
        return grey, targets, compute_output_maps(self._teacher.run_network, grey)

    def __getstate__(self) -> dict[str, object]:
        """Return the state without the teacher, which cannot be pickled and which each worker loads again."""
        return {name: value for name, value in vars(self).items() if name != "_teacher"}

    @cached_property
    def _teacher(self) -> PersonDetector:
        return PersonDetector(self._teacher_weights)


def compute_distillation_losses(predictions: Tensor, teacher_maps: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Compute the quality focal loss against the teacher's scores, and the L1 loss against its confident boxes.

    `predictions` and `teacher_maps` are N x C x H x W network outputs, and `targets` comes from `build_target_maps`.
    Black-hot samples are excluded, as they are from the detection losses.
    """
    logits, teacher_scores, white_hot_mask = predictions[:, 0], teacher_maps[:, 0].sigmoid(), 1 - targets[:, 7]
    cross_entropy = functional.binary_cross_entropy_with_logits(logits, teacher_scores, reduction="none")
    score_errors = white_hot_mask * (torch.sigmoid(logits) - teacher_scores) ** 2 * cross_entropy
    box_weights = white_hot_mask * (teacher_scores - 0.3).relu()
    box_errors = box_weights * (predictions[:, 1:5] - teacher_maps[:, 1:5]).abs().sum(dim=1)
    return {
        "distilled score": SCORE_WEIGHT * score_errors.sum() / targets[:, 0].sum().clamp(min=len(predictions) / 2),
        "distilled box": BOX_WEIGHT * box_errors.sum() / box_weights.sum().clamp(min=1),
    }
