"""Trials of the alignment and of the visible search. Each returns a few named metrics of a whole data set."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import cast

import cv2
import numpy as np
from scipy.optimize import linear_sum_assignment

from misfit_ros.alignment.geometry import transform_points
from misfit_ros.errors import ImageError, RecordingError
from misfit_ros.evaluation.detections import compute_containment
from misfit_ros.evaluation.person_labels import VISIBLE_BOX_DIRECTORY_NAME, PersonLabels
from misfit_ros.evaluation.selection import NamedPair, PairSelection
from misfit_ros.frames import Array, Size, get_image_size
from misfit_ros.pipeline import Pipeline, Preparer
from misfit_ros.preprocessing.aligned_pair import AlignedPair
from misfit_ros.recordings.fusing import prepare_recording
from misfit_ros.settings.thermal import ThermalSettings

Metrics = dict[str, float]
RIG_THERMAL_SIZE = (320, 256)
FIELD_OF_VIEW_RANGES = {"drift": (0.95, 1.05), "rig": (0.55, 0.9)}
"""The range of the simulated thermal camera's width, as a fraction of the visible camera's."""
MAX_ROLL_DEG, MAX_OFFSET_FRACTION, MAX_PERSPECTIVE = 5, 0.04, 0.02
VISIBLE_MATCH_MARGIN_PX = 10


def run_cold_alignment_trial(selection: PairSelection, labels: PersonLabels, kind: str) -> Metrics:
    """Warp the thermal image of each aligned pair at random, and align it with no history.

    `kind` is a key of FIELD_OF_VIEW_RANGES. Errors are in visible pixels, and include the data set's own misalignment.
    """
    settings = replace(selection.settings, thermal=ThermalSettings(polarity="white_hot"))
    rng, preparer, outcomes = np.random.default_rng(0), Preparer(settings), []
    for _, recorded in _read_usable_pairs(selection):
        visible_size = get_image_size(recorded.visible)
        thermal_size = RIG_THERMAL_SIZE if kind == "rig" else visible_size
        to_visible = _create_random_warp(rng, thermal_size, visible_size, FIELD_OF_VIEW_RANGES[kind])
        stretched = cv2.resize(recorded.thermal_grey, visible_size, interpolation=cv2.INTER_AREA)
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        thermal = cv2.warpPerspective(stretched, to_visible, thermal_size, None, flags, cv2.BORDER_REPLICATE)
        preparer.reset()
        alignment = preparer.prepare(recorded.visible, thermal, 0).alignment
        points = transform_points(to_visible, np.mgrid[0.2:0.81:0.15, 0.2:0.81:0.15].reshape(2, -1).T * thermal_size)
        offsets = transform_points(to_visible, alignment.to_thermal(points)) - points
        outcomes.append((np.linalg.norm(offsets, axis=1).mean(), alignment.locked))
    errors_px, locked = np.array(outcomes).T
    return {
        "pairs": len(outcomes),
        "median_error_px": float(np.median(errors_px)),
        "within_5_px_percent": 100 * float(np.mean(errors_px <= 5)),
        "within_10_px_percent": 100 * float(np.mean(errors_px <= 10)),
        "locked_percent": 100 * float(np.mean(locked)),
        "locked_over_10_px_off_percent": 100 * float(np.mean(locked * (errors_px > 10))),
    }


def run_label_alignment_trial(selection: PairSelection, labels: PersonLabels, height_fraction: float) -> Metrics:
    """Align the pairs in order, and measure the distance in thermal pixels between each person's two labels.

    A person's position is at `height_fraction` of their box's height from its top. Only pairs with equally many
    people in both images count.
    """
    errors_px: list[float] = []
    for pair, aligned in prepare_recording(selection, Preparer(selection.settings)):
        name = cast(NamedPair, pair).name
        visible, thermal = labels.read_visible_boxes(name, aligned.visible), labels.read_thermal_boxes(name)
        if visible is not None and thermal is not None and 0 < len(visible) == len(thermal):
            visible, thermal = (
                boxes[:, :2] + boxes[:, 2:] * (0, height_fraction - 0.5) for boxes in (visible, thermal)
            )
            # Least squares matches the same people under any scale and shift, so the alignment plays no part in it.
            _, order = linear_sum_assignment(np.square(visible[:, None] - thermal).sum(axis=2))
            errors_px += np.linalg.norm(aligned.alignment.to_thermal(visible) - thermal[order], axis=1).tolist()
    if not errors_px:
        raise RecordingError(
            f"no pair has equally many people in {VISIBLE_BOX_DIRECTORY_NAME}/ and in its thermal labels"
        )
    median_px, high_px = np.percentile(errors_px, (50, 90)).tolist()
    return {"people": len(errors_px), "median_error_px": median_px, "90th_percentile_error_px": high_px}


def run_visible_search_trial(selection: PairSelection, labels: PersonLabels) -> Metrics:
    """Search each labelled visible image without thermal, as a separate photo.

    A person is found if a hot spot lies within VISIBLE_MATCH_MARGIN_PX of their box. A false alarm is on no person.
    """
    pipeline, found, false_alarm_counts = Pipeline(selection.settings), [], []
    for pair, recorded in _read_usable_pairs(selection):
        if (boxes := labels.read_visible_boxes(pair.name, recorded.visible)) is not None:
            hot_spots = pipeline.process(recorded.visible, None, pair.stamp_ns, restart=True).hot_spots
            points = np.reshape([(hot_spot.x, hot_spot.y) for hot_spot in hot_spots], (-1, 2))
            containment = compute_containment(points, boxes, VISIBLE_MATCH_MARGIN_PX)
            found += containment.any(axis=0).tolist()
            false_alarm_counts.append((~containment.any(axis=1)).sum())
    if not false_alarm_counts:
        raise RecordingError(f"no visible image has a YOLO file of the same name in {VISIBLE_BOX_DIRECTORY_NAME}/")
    return {
        "frames": len(false_alarm_counts),
        "people": len(found),
        **({"found_percent": 100 * float(np.mean(found))} if found else {}),
        "false_alarms_a_frame": float(np.mean(false_alarm_counts)),
    }


TRIALS: dict[str, Callable[[PairSelection, PersonLabels], Metrics]] = {
    "drift": partial(run_cold_alignment_trial, kind="drift"),
    "rig": partial(run_cold_alignment_trial, kind="rig"),
    "centres": partial(run_label_alignment_trial, height_fraction=0.5),
    "heads": partial(run_label_alignment_trial, height_fraction=0),
    "visible_search": run_visible_search_trial,
}
"""The function of each `misfit evaluate --trial`."""


def _read_usable_pairs(selection: PairSelection) -> Iterator[tuple[NamedPair, AlignedPair]]:
    """Yield the tone-mapped but unaligned pairs with two live cameras. Raise RecordingError if there are none."""
    settings = selection.settings.apply_changes({"alignment.mode": "off", "alignment.calibration": ""})
    preparer, is_empty = Preparer(settings), True
    for pair in selection.read_pairs():
        try:
            recorded = preparer.prepare_pair(pair)
        except ImageError:  # already logged by the preparer
            continue
        if recorded.usable:
            is_empty = False
            yield pair, recorded
    if is_empty:
        raise RecordingError("no pair can be scored: every pair has a frozen or blank camera")


def _create_random_warp(
    rng: np.random.Generator, thermal_size: Size, visible_size: Size, field_of_view_range: tuple[float, float]
) -> Array:
    """Create a random 3 x 3 homography from thermal to visible pixels, for two cameras that point roughly alike."""
    scale = rng.uniform(*field_of_view_range) * visible_size[0] / thermal_size[0]
    roll_deg = rng.uniform(-MAX_ROLL_DEG, MAX_ROLL_DEG)
    similarity = cv2.getRotationMatrix2D((0, 0), -roll_deg, scale)
    similarity[:, 2] = (0.5 + rng.uniform(-MAX_OFFSET_FRACTION, MAX_OFFSET_FRACTION, 2)) * visible_size
    perspective = np.append(rng.uniform(-MAX_PERSPECTIVE, MAX_PERSPECTIVE, 2) / thermal_size, 1)
    centring = np.eye(3)
    centring[:2, 2] = np.divide(thermal_size, -2)
    return np.vstack([similarity, perspective]) @ centring
