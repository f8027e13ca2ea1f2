"""Tests of the silhouettes, the headroom and their filtering over time."""

import numpy as np
import pytest

from misfit_ros.fusion.emphasis import EmphasisEstimator
from misfit_ros.imaging.silhouettes import render_silhouettes
from misfit_ros.tracking import TrackSnapshot

THRESHOLD, PERIOD_NS = 0.5, 10**9 // 30
PERSON = TrackSnapshot(1, (40.0, 30.0), (14.0, 22.0), 0.9)


def create_thermal(ground_level=60, body_level=180):
    """Return an image with an L-shaped body that fills about half of PERSON's box."""
    thermal = np.full((64, 80), ground_level, np.uint8)
    thermal[21:40, 35:40] = thermal[34:40, 35:46] = body_level
    return thermal


def update(estimator, frame_index, detected=(), predicted=(), visible_level=150, weight=1.0):
    images = np.full((48, 64, 3), visible_level, np.uint8), create_thermal()
    return estimator.update(images, frame_index * PERIOD_NS, detected, predicted, THRESHOLD, weight)


@pytest.mark.parametrize(("ground_level", "body_level"), [(60, 180), (200, 120)], ids=["warm", "on_hotter_ground"])
def test_silhouette_fills_the_body_and_not_the_rest_of_its_box(ground_level, body_level):
    boxes = np.array([PERSON.centre]), np.array([PERSON.size])
    silhouettes = render_silhouettes(create_thermal(ground_level, body_level), *boxes, np.array([0.8]))
    assert silhouettes[23:38, 37].tolist() == [204] * 15
    assert not silhouettes[:32, 42:].any() and not silhouettes[:, :33].any()


def test_box_on_noise_or_outside_the_image_gives_no_silhouette():
    thermal = np.random.default_rng(0).normal(100, 3, (64, 80)).astype(np.uint8)
    centres = np.array([(40, 30), (-50, 30), (40, 900), (0, 0)], float)
    assert render_silhouettes(thermal, centres, np.full((4, 2), 20.0), np.ones(4)).max() < 10


@pytest.mark.parametrize(("visible_level", "weight", "expected"), [(20, 1, 0), (150, 1, 0.36), (150, 0, 0)])
def test_only_daylight_scene_with_emphasis_is_compressed(visible_level, weight, expected):
    assert update(EmphasisEstimator(), 0, visible_level=visible_level, weight=weight).compression == expected


def test_headroom_follows_a_sudden_change_of_exposure_gradually():
    estimator = EmphasisEstimator()
    compressions = [update(estimator, index, visible_level=20 + 60 * (index > 0)).compression for index in range(90)]
    assert (compressions[0], compressions[-1]) == (0, 0.36)
    assert 0 <= np.diff(compressions).min() <= np.diff(compressions).max() < 0.05


def test_silhouette_does_not_blink_with_the_detector_and_fades_after_it():
    estimator = EmphasisEstimator()
    peaks = [
        int(
            update(
                estimator, index, *([(), [PERSON]] if index % 5 == 4 or index > 30 else [[PERSON], ()])
            ).silhouettes.max()
        )
        for index in range(75)
    ]
    assert min(peaks[:31]) > 0.7 * 255
    assert peaks[-1] == 0


def test_untracked_detection_is_emphasised_only_in_a_still_photo():
    estimator, candidate = EmphasisEstimator(), TrackSnapshot(0, PERSON.centre, PERSON.size, 0.875 * THRESHOLD)
    assert update(estimator, 0, [candidate]).silhouettes.max() == pytest.approx(128, abs=1)
    assert update(estimator, 1, [candidate]).silhouettes.max() == 0
