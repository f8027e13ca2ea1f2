"""Model-label the people in thermal images with a trained detector, to train another one.

    python scripts/label_thermal.py INPUT OUTPUT --weights hot_spots --every 4

INPUT holds white-hot 8-bit images in thermal/. The script writes each selected image to OUTPUT/thermal and its Pascal
VOC labels to OUTPUT/labels. The detector runs on each image and on its 180 degree rotation, which suits nadir views.
A detection with a high mean score and nearly the image's highest thermal contrast is labelled Person, and one that is
merely confident or warm is DontCare. An image with no Person is left out, because everyone in it may have been missed.

With --keep-labels, INPUT's own labels are kept instead, and unlabelled detections that are about as warm as the
labelled people become DontCare. This suits a data set that leaves passers-by or heavily occluded people unlabelled.
"""

import argparse
import shutil
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from misfit_ros.datasets.labels import read_labelled_images
from misfit_ros.datasets.voc import write_voc_boxes
from misfit_ros.detection import Detections, PersonDetector
from misfit_ros.detection.boxes import compute_ious
from misfit_ros.detection.decoding import find_peaks
from misfit_ros.detection.nms import apply_nms
from misfit_ros.settings.thermal import ThermalSettings

MIN_PERSON_SCORE, MIN_CANDIDATE_SCORE, MIN_UNLABELLED_SCORE = 0.55, 0.3, 0.45
MIN_PERSON_CONTRAST, MIN_CANDIDATE_CONTRAST = 0.8, 0.65
"""Thermal contrasts as fractions of the image's highest. In POP's labelled scenes, 99% of people exceed the second."""
MIN_CONTRAST_RATIO = 0.85
"""The thermal contrast, relative to the labelled people's median, from which an unlabelled detection is DontCare."""

Labels = Iterator[tuple[Path, np.ndarray, np.ndarray]]
"""Each image's path, person boxes and ignore boxes."""


def generate_labels(detector: PersonDetector, directory: Path, step: int) -> Labels:
    for path in sorted((directory / "thermal").iterdir())[::step]:
        grey = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
        upright, rotated = (find_peaks(detector.run_network, image, 0.2) for image in (grey, grey[::-1, ::-1].copy()))
        rotated = Detections(np.subtract(grey.shape[::-1], 1) - rotated.centres, rotated.sizes, rotated.scores)
        merged = apply_nms(Detections.concatenate(upright, rotated), MIN_PERSON_SCORE)
        votes = [(compute_ious(merged.boxes, view.boxes) > 0.3) * view.scores for view in (upright, rotated)]
        is_confident = sum(vote.max(axis=1, initial=0) for vote in votes) / 2 >= MIN_PERSON_SCORE
        weights, boxes = np.hstack(votes)[is_confident], merged.boxes
        boxes[is_confident] = weights @ np.vstack([upright.boxes, rotated.boxes]) / weights.sum(axis=1, keepdims=True)
        contrasts = measure_contrasts(grey, boxes) / max(grey.max() - np.median(grey), 1)
        is_person = is_confident & (contrasts >= MIN_PERSON_CONTRAST)
        is_candidate = is_confident | ((merged.scores >= MIN_CANDIDATE_SCORE) & (contrasts >= MIN_CANDIDATE_CONTRAST))
        if is_person.any():
            yield path, boxes[is_person], boxes[is_candidate & ~is_person]


def extend_labels(detector: PersonDetector, directory: Path, step: int) -> Labels:
    for image in read_labelled_images(directory, ThermalSettings())[::step]:
        labels = image.load()
        people, candidates = labels.person_boxes, find_peaks(detector.run_network, labels.grey, MIN_UNLABELLED_SCORE)
        is_labelled = (np.abs(candidates.centres[:, None] - people[:, :2]) < people[:, 2:] / 2 + 4).all(2).any(1)
        min_contrast = MIN_CONTRAST_RATIO * np.median(measure_contrasts(labels.grey, people)) if len(people) else 0
        is_warm = measure_contrasts(labels.grey, candidates.boxes) >= min_contrast
        yield image.thermal_path, people, np.vstack([labels.ignore_boxes, candidates.boxes[is_warm & ~is_labelled]])


def measure_contrasts(grey: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return each box's highest grey level minus the image's median."""
    corners = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2 + 1]).clip(0).astype(int)
    return np.array([grey[top:bottom, left:right].max(initial=0) for left, top, right, bottom in corners]) - np.median(
        grey
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("input", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--weights", default="hot_spots", help="a weights file; by default the shipped detector")
    parser.add_argument("--every", type=int, default=1, help="label every Nth image")
    parser.add_argument("--keep-labels", action="store_true")
    arguments = parser.parse_args()
    for name in ("thermal", "labels"):
        (arguments.output / name).mkdir(parents=True)
    label_images = extend_labels if arguments.keep_labels else generate_labels
    for path, *boxes in label_images(PersonDetector(arguments.weights), arguments.input, arguments.every):
        shutil.copyfile(path, arguments.output / "thermal" / path.name)
        write_voc_boxes(arguments.output / "labels" / f"{path.stem}.xml", *boxes)


if __name__ == "__main__":
    main()
