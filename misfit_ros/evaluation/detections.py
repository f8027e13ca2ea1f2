"""Detection accuracy against labelled people: recall, false alarms per frame and average precision."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import cv2
import numpy as np
from scipy.optimize import linear_sum_assignment

from misfit_ros.datasets.labels import AnnotatedImage, LabelledImage
from misfit_ros.detection import Detections
from misfit_ros.detection.boxes import compute_ious
from misfit_ros.detection.decoding import MIN_SCORE
from misfit_ros.errors import RecordingError
from misfit_ros.evaluation.top_hat import detect_with_top_hat
from misfit_ros.frames import SECOND_NS, Array, Camera, get_image_size
from misfit_ros.pipeline import Pipeline
from misfit_ros.recordings.photos.image_file import ImageFile
from misfit_ros.settings import Settings

MATCH_MARGIN_PX = 3
"""Distance outside a person's box within which a detection's centre still matches that person."""
THERMAL_VARIANTS: dict[str, Callable[[Array], Array]] = {
    "black_hot": lambda image: ~_require_8_bit(image),
    "16_bit": lambda image: 29_000 + 6 * _require_8_bit(image).astype(np.uint16),
    "double_size": lambda image: cv2.resize(image, None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC),
    "half_size": lambda image: cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA),
}
"""Conversions of a thermal image that simulate another camera or camera setting."""


@dataclass
class DetectionMetrics:
    """Accumulates each frame's detections and labels, so that metrics can be computed at any score threshold."""

    frames: list[tuple[Detections, Array, Array]] = field(default_factory=list)
    """Per frame: N detections, M x 4 person boxes, and the N x M boolean matrix of centres inside boxes."""

    def add_frame(self, detections: Detections, annotated_image: AnnotatedImage) -> None:
        """Add one frame, dropping detections that lie in an ignore box and in no person box."""
        containment = compute_containment(detections.centres, annotated_image.person_boxes)
        keep_indices = np.flatnonzero(
            containment.any(axis=1) | ~compute_containment(detections.centres, annotated_image.ignore_boxes).any(axis=1)
        )
        self.frames.append((detections[keep_indices], annotated_image.person_boxes, containment[keep_indices]))

    @property
    def person_count(self) -> int:
        return sum(len(person_boxes) for _, person_boxes, _ in self.frames)

    def count_outcomes(self, threshold: float) -> Array:
        """Return each frame's people found and false alarms (N x 2), for detections scoring at least `threshold`.

        Detections and people are matched one to one, and every unmatched detection is a false alarm.
        """
        reported = [containment[detections.scores >= threshold] for detections, _, containment in self.frames]
        match_counts = np.array([_count_matches(containment) for containment in reported])
        return np.column_stack([match_counts, [len(containment) for containment in reported] - match_counts])

    def compute_operating_point(self, threshold: float) -> tuple[float, float]:
        """Return the recall in percent and the false alarms per frame, for detections scoring at least `threshold`."""
        match_count, false_alarm_count = self.count_outcomes(threshold).sum(axis=0).tolist()
        return 100 * match_count / max(self.person_count, 1), false_alarm_count / len(self.frames)

    def compute_recall_percent(self, max_false_alarms_per_frame: float) -> float:
        """Return the recall at the lowest score threshold within `max_false_alarms_per_frame`, found by bisection."""
        low, high = 0.0, 1.0
        for _ in range(12):
            middle = (low + high) / 2
            low, high = (
                (middle, high)
                if self.compute_operating_point(middle)[1] > max_false_alarms_per_frame
                else (low, middle)
            )
        return self.compute_operating_point(high)[0]

    def compute_average_precision(self) -> float:
        """Return AP50: the area under the interpolated precision-recall curve, with matches at IoU >= 0.5."""
        outcomes = []
        for detections, person_boxes, _ in self.frames:
            ious = compute_ious(detections.boxes, person_boxes)
            for score, row in zip(detections.scores.tolist(), ious, strict=True):
                if is_true_positive := bool(row.max(initial=0) >= 0.5):
                    ious[:, row.argmax()] = 0
                outcomes.append((score, is_true_positive))
        true_positives = np.array(
            [is_true_positive for _, is_true_positive in sorted(outcomes, key=lambda outcome: -outcome[0])], bool
        )
        precision = np.maximum.accumulate((np.cumsum(true_positives) / np.arange(1, len(true_positives) + 1))[::-1])[
            ::-1
        ]
        return float(precision[true_positives].sum() / max(self.person_count, 1))


def evaluate_detector(
    images: Iterable[LabelledImage], settings: Settings, thermal_variant: str | None = None
) -> tuple[DetectionMetrics, DetectionMetrics]:
    """Return the metrics of the pipeline's detector and of the top-hat baseline on the labelled `images`.

    Each thermal image is processed independently of the others, with its visible image if it has one.
    `thermal_variant` is a key of THERMAL_VARIANTS, which converts the images for the pipeline only.
    """
    pipeline, pipeline_metrics, baseline_metrics = Pipeline(settings), DetectionMetrics(), DetectionMetrics()
    for index, image in enumerate(images):
        visible = ImageFile(image.visible_path, Camera.VISIBLE)() if image.visible_path else None
        thermal = ImageFile(image.thermal_path, Camera.THERMAL)()
        altered = THERMAL_VARIANTS[thermal_variant](thermal) if thermal_variant else thermal
        scale = np.divide(get_image_size(thermal), get_image_size(altered))
        prepared = pipeline.preparer.prepare(visible, altered, index * SECOND_NS, restart=True)
        detections = pipeline.detect_people(prepared, MIN_SCORE)
        centres = np.add(detections.centres, (0.5, 0.5 + settings.thermal.crop_top_rows)) * scale - 0.5
        pipeline_metrics.add_frame(Detections(centres, detections.sizes * scale, detections.scores), image.load())
        baseline_metrics.add_frame(detect_with_top_hat(image.load().grey), image.load())
    return pipeline_metrics, baseline_metrics


def compute_containment(points: Array, boxes: Array, margin_px: float = MATCH_MARGIN_PX) -> Array:
    """Return an N x M boolean matrix of which of N points lie within `margin_px` of which of M boxes.

    Boxes are (centre x, centre y, width, height).
    """
    return (np.abs(points[:, None] - boxes[:, :2]) <= boxes[:, 2:] / 2 + margin_px).all(axis=2)


def _require_8_bit(image: Array) -> Array:
    if image.dtype != np.uint8:
        raise RecordingError(f"this --thermal-variant needs 8-bit thermal images, but one is {image.dtype}")
    return image


def _count_matches(containment: Array) -> int:
    """Return the size of a maximum bipartite matching in the boolean detections x people matrix `containment`."""
    rows, columns = linear_sum_assignment(containment, maximize=True)
    return int(containment[rows, columns].sum())
