"""Tests of the local warp refinement at people who are offset from their background."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from misfit_ros.pipeline import Pipeline
from misfit_ros.recordings.flight import Flight, Mount
from misfit_ros.training.person_instances import segment_people

FLIGHT = Flight(thermal_size=(640, 480), mount=Mount(fov_ratio=1, offset=(0, 0), roll_deg=0))
POSITIONS = {"both_cameras": (170, 150), "thermal_only": (430, 330)}


def draw_person(image, centre, value):
    for start, end, width in [((0, -24), (0, -23), 10), ((0, -12), (0, 2), 15), ((-3, 2), (-9, 26), 6),
                              ((3, 2), (7, 26), 6), ((-7, -14), (-15, 0), 4), ((7, -14), (13, -2), 4)]:  # fmt: skip
        cv2.line(image, np.add(centre, start).tolist(), np.add(centre, end).tolist(), value, width, cv2.LINE_AA)


@pytest.fixture(scope="module", params=[(15, 0), (-6, 8)])
def parallax_result(request):
    """Return the last result of a stream, and the pixel offset of one person's thermal image from their visible one."""
    pipeline = Pipeline.create({"model": "lut", "threads": 1, "thermal.polarity": "white_hot"})
    for index in range(8):
        visible, thermal = (
            FLIGHT.visible(index / 10),
            cv2.convertScaleAbs(FLIGHT.thermal(index / 10), None, 0.08, -2220),
        )
        draw_person(visible, POSITIONS["both_cameras"], (30, 40, 190))
        draw_person(thermal, np.add(POSITIONS["both_cameras"], request.param), 225)
        draw_person(thermal, POSITIONS["thermal_only"], 225)
        result = pipeline.process(visible, cv2.GaussianBlur(thermal, (0, 0), 0.8), index * 10**8)
    return result, np.array(request.param)


def find_nearest_detection(result, position):
    return min(
        result.hot_spots,
        key=lambda detection: np.hypot(detection.thermal_x - position[0], detection.thermal_y - position[1]),
    )


def test_detection_and_aligned_thermal_coincide_with_visible_person(parallax_result):
    result, shift = parallax_result
    detection = find_nearest_detection(result, POSITIONS["both_cameras"])
    assert np.array([detection.x, detection.y]) == pytest.approx(
        (detection.thermal_x, detection.thermal_y) - shift, abs=1.5
    )
    body = np.zeros((480, 640), np.uint8)
    draw_person(body, POSITIONS["both_cameras"], 255)
    thermal_mask, body = (image[100:200, 120:220] > 170 for image in (result.aligned_thermal, body))
    assert (thermal_mask & body).sum() / (thermal_mask | body).sum() > 0.75


def test_thermal_only_person_is_not_shifted(parallax_result):
    result, _ = parallax_result
    points = np.mgrid[-15:16:5, -28:29:7].reshape(2, -1).T + POSITIONS["thermal_only"]
    assert find_nearest_detection(result, POSITIONS["thermal_only"]).y == pytest.approx(
        POSITIONS["thermal_only"][1], abs=6
    )
    assert result.alignment.to_thermal(points) == pytest.approx(
        replace(result.alignment, anchors=None).to_thermal(points)
    )


def test_refined_warp_is_monotonic_and_invertible(parallax_result):
    alignment = parallax_result[0].alignment
    points = np.mgrid[100:260:2.0, 70:230:2.0].transpose(1, 2, 0)
    thermal_points = alignment.to_thermal(points).reshape(points.shape)
    assert min(np.diff(thermal_points[..., 0], axis=0).min(), np.diff(thermal_points[..., 1], axis=1).min()) > 0.5
    assert np.abs(alignment.to_visible(thermal_points).reshape(points.shape) - points).max() < 1


def test_matcher_corrects_synthetic_parallax_in_real_video(data):
    pipeline = Pipeline.create({"model": "lut", "threads": 1})
    videos = [cv2.VideoCapture(str(data / "m3svd" / camera / "0113_1714.mp4")) for camera in ("visible", "thermal")]
    errors_px = []
    for index in range(45):
        visible, thermal = (video.read()[1] for video in videos)
        thermal = thermal[..., 0].copy()
        person_mask = cv2.dilate(segment_people(pipeline.detector.run_network, thermal), np.ones((5, 5)))
        shifted_mask = np.roll(person_mask, 15, axis=1) > 0
        thermal = np.where(
            shifted_mask, np.roll(thermal, 15, axis=1), cv2.inpaint(thermal, person_mask, 3, cv2.INPAINT_TELEA)
        )
        for detection in pipeline.process(visible[..., ::-1], thermal, index * 33_333_333).hot_spots:
            # Shifting a person who is truncated by the image border splits their silhouette.
            is_inside_image = detection.thermal_x - 15 > detection.thermal_size[0]
            if index >= 10 and is_inside_image and shifted_mask[round(detection.thermal_y), round(detection.thermal_x)]:
                errors_px.append(np.hypot(detection.x - detection.thermal_x + 15, detection.y - detection.thermal_y))
    assert len(errors_px) > 60
    assert np.percentile(errors_px, 90) < 3
