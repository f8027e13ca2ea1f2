"""The `hot_spots` recipe: trains the person detector on thermal images with bounding box labels."""

import copy
from types import MappingProxyType
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from misfit_ros.datasets.labels import AnnotatedImage, read_labelled_images, split_train_validation
from misfit_ros.detection import get_score_threshold
from misfit_ros.detection.decoding import find_peaks
from misfit_ros.detection.multiscale import detect_multiscale
from misfit_ros.evaluation.detections import DetectionMetrics
from misfit_ros.frames import Array
from misfit_ros.inference.network_loader import DETECTOR_NETWORKS, load_network
from misfit_ros.networks.detectors import FpnDetector
from misfit_ros.networks.layers import Network
from misfit_ros.networks.legacy import LegacyDetector
from misfit_ros.networks.mobilenet import MobileNetDetector
from misfit_ros.training.detection.comparison import DetectorComparison
from misfit_ros.training.detection.distillation import DistillationSampler, compute_distillation_losses
from misfit_ros.training.detection.hard_negatives import HardNegativeMiner
from misfit_ros.training.detection.pruning import prune_detector
from misfit_ros.training.detection.sample_generator import SAMPLE_SIDE_PX, SampleGenerator, generate_synthetic_sample
from misfit_ros.training.detection.targets import DetectionSampler, compute_detection_losses
from misfit_ros.training.optimisers import create_muon_groups
from misfit_ros.training.recipe import Recipe, TrainingJob, ValidationResult, enable_cpu_autocast
from misfit_ros.training.settings import TrainSettings

PREVIEW_IMAGE_COUNT = 4
SYNTHETIC_IMAGE_COUNT = 300
RECALL_METRIC = "people found %"
FALSE_ALARMS_METRIC = "false alarms a frame"
SYNTHETIC_RECALL_METRIC = "drawn people found %"
MAX_SYNTHETIC_RECALL_DROP = 2.0
"""Largest drop in recall on synthetic images, in percentage points, at which fine-tuned weights are accepted."""
DISTILLATION_WEIGHT = 1.0
BACKBONE_LEARNING_RATE_RATIO = 0.4
"""The learning rate of a pretrained backbone, relative to that of the other layers."""


class DetectorRecipe(Recipe):
    """Trains a new person detector, or fine-tunes one.

    With `train.careful`, fine-tuning adds hard negative mining and distillation from the initial weights, which limits
    catastrophic forgetting. With `train.teacher`, the network also learns to reproduce that detector's output maps.
    """

    defaults = MappingProxyType(
        {"train.batch": 16, "train.steps": 16000, "train.learning_rate": 4e-3, "train.held_out": 0.125,
         "train.checkpoint_steps": 2000}
    )  # fmt: skip
    fine_tuning_defaults = MappingProxyType(
        {"train.steps": 500, "train.learning_rate": 2e-4, "train.checkpoint_steps": 250}
    )

    def __init__(self, job: TrainingJob) -> None:
        super().__init__(job)
        train = job.settings.train
        teacher = "" if train.teacher == TrainSettings().teacher else train.teacher  # the default is a fusion model
        self.network = _create_network(job, teacher)
        self.network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._reference_networks = (
            [copy.deepcopy(self.network).requires_grad_(False)] if train.start_from and train.careful else []
        )
        """A frozen copy of the initial network for distillation, if any. A list keeps it out of the state dict."""
        datasets = [read_labelled_images(directory, job.settings.thermal) for directory in job.inputs]
        training_sets, self.validation_images = split_train_validation(datasets, train.held_out, train.split)
        # Hard negative mining lowers recall on faint people unless the distillation loss maintains their scores.
        miner, synthetic_fraction = (
            (HardNegativeMiner(train.start_from), 0.35) if self._reference_networks else (None, 0.12)
        )
        sampler = DetectionSampler(SampleGenerator(training_sets, miner, synthetic_fraction))
        self.sampler = DistillationSampler(sampler, teacher) if teacher else sampler
        self._outcome_history: list[Array] = []
        """The people found and false alarms in each validation frame, from every validation so far."""
        self.samples_per_epoch = sum(map(len, training_sets)) * 640 * 512 // SAMPLE_SIDE_PX**2

    def train(self, mode: bool = True) -> "DetectorRecipe":
        """Set the training mode, but stay in eval mode when fine-tuning with distillation.

        This freezes the batch normalisation statistics, which a few images from one camera would otherwise bias.
        """
        nn.Module.train(self, mode and not self._reference_networks)
        return self

    def forward(self, step: int, *batch: Tensor) -> dict[str, Tensor]:
        grey, targets, *teacher_maps = batch
        channels_last = grey[..., None].permute(0, 3, 1, 2)  # CPU convolutions are faster in this layout
        with enable_cpu_autocast():
            predictions = self.network(channels_last / 255)
        losses = compute_detection_losses(predictions, targets)
        if teacher_maps:
            losses |= compute_distillation_losses(predictions, teacher_maps[0], targets)
        for reference in self._reference_networks:  # penalise any drop in the logits of labelled people
            logit_drop = (reference.to(grey.device)(channels_last / 255)[:, 0] - predictions[:, 0]).relu()
            losses["forgetting"] = (
                DISTILLATION_WEIGHT * (targets[:, 0] * logit_drop).sum() / targets[:, 0].sum().clamp(min=1)
            )
        return losses

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        if self._reference_networks or isinstance(self.network, LegacyDetector):
            return super().get_parameter_groups()
        parameters = dict(self.network.named_parameters())
        if not isinstance(self.network, MobileNetDetector):
            return create_muon_groups(parameters.items(), weight_decay=0.1)
        backbone = {name: parameters.pop(name) for name in list(parameters) if name.startswith("backbone.")}
        backbone_rate = BACKBONE_LEARNING_RATE_RATIO * self.job.settings.train.learning_rate
        return create_muon_groups(parameters.items(), weight_decay=0.1) + [
            group | {"lr": backbone_rate} for group in create_muon_groups(backbone.items(), weight_decay=0.02)
        ]

    def generate_calibration_inputs(self) -> list[Array]:
        return [self.sampler(np.random.default_rng(seed))[0][None, None] / np.float32(255) for seed in range(100)]

    def validate_network(self) -> ValidationResult:
        """Measure recall, false alarms and AP50 on the validation images, and recall on fixed synthetic images."""
        threshold = get_score_threshold(self.job.settings.hot_spots.sensitivity)
        validation, synthetic, previews = DetectionMetrics(), DetectionMetrics(), []
        for index, image in enumerate(self.validation_images):
            sample = image.load()
            validation.add_frame(detections := detect_multiscale(self._run_network, sample.grey, threshold), sample)
            if index % -(-len(self.validation_images) // PREVIEW_IMAGE_COUNT) == 0:
                previews.append(_render_preview(sample, detections.centres[detections.scores >= threshold]))
        self._outcome_history.append(validation.count_outcomes(threshold))
        for seed in range(SYNTHETIC_IMAGE_COUNT):
            sample = generate_synthetic_sample(np.random.default_rng(seed))
            synthetic.add_frame(find_peaks(self._run_network, sample.grey), sample)
        metrics = dict(
            zip((RECALL_METRIC, FALSE_ALARMS_METRIC), validation.compute_operating_point(threshold), strict=True)
        )
        metrics |= {
            "AP50": validation.compute_average_precision(),
            SYNTHETIC_RECALL_METRIC: synthetic.compute_operating_point(threshold)[0],
        }
        return ValidationResult(metrics, np.hstack(previews))

    def get_rejection_reason(self, before: dict[str, float], after: dict[str, float]) -> str:
        if after[SYNTHETIC_RECALL_METRIC] < before[SYNTHETIC_RECALL_METRIC] - MAX_SYNTHETIC_RECALL_DROP:
            return "they miss more people on other ground"
        return self._compare_with_initial_network().get_rejection_reason()

    def get_inconclusive_reason(self) -> str:
        return self._compare_with_initial_network().get_inconclusive_reason()

    def _compare_with_initial_network(self) -> DetectorComparison:
        person_count = sum(len(image.load().person_boxes) for image in self.validation_images)
        return DetectorComparison(person_count, self._outcome_history[0], self._outcome_history[-1])

    def _run_network(self, batch: Array) -> Array:
        return self.network(torch.from_numpy(batch).to(next(self.parameters()).device)).cpu().numpy()


def _create_network(job: TrainingJob, teacher: str) -> Network:
    """Load `train.start_from`, or create a network of `train.width`, pruned from `teacher` if possible."""
    train = job.settings.train
    if "recipe/network.detail.0.0.weight" in job.checkpoint_shapes:
        return LegacyDetector()
    teacher_network = load_network(teacher, DETECTOR_NETWORKS) if teacher else None
    if train.start_from:
        return load_network(train.start_from, DETECTOR_NETWORKS)
    for module in teacher_network.modules() if teacher_network else ():  # an ensemble's members are among them
        if isinstance(module, FpnDetector) and module.config["width"] >= train.width:
            return prune_detector(module, train.width)
    return FpnDetector(train.width)


def _render_preview(sample: AnnotatedImage, detection_centres: Array) -> Array:
    """Render a 640 x 512 RGB preview with labelled boxes in green and detections as red circles."""
    image = cv2.cvtColor(sample.grey, cv2.COLOR_GRAY2RGB)
    for x, y, width, height in sample.person_boxes:
        cv2.rectangle(image, (round(x - width / 2), round(y - height / 2), round(width), round(height)), (0, 255, 0))
    for x, y in detection_centres:
        cv2.circle(image, (round(x), round(y)), 14, (255, 0, 0))
    return cv2.resize(image, (640, 512))


RECIPE = DetectorRecipe
