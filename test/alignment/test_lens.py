"""Tests of the lens distortion models."""

import cv2
import numpy as np
import pytest

from misfit_ros.alignment.geometry import pixels_to_unit, transform_points, unit_to_pixels
from misfit_ros.alignment.lens import Lens

SIZE = (640, 512)
K = np.array([[520.0, 0, 330], [0, 515, 250], [0, 0, 1]])


@pytest.mark.parametrize(
    ("model", "d"),
    [
        ("plumb_bob", [-0.3, 0.1, 0.002, -0.001, -0.01]),
        ("rational_polynomial", [0.4, -0.1, 0.001, 0.002, 0.01, 0.7, -0.05, 0.02]),
        ("equidistant", [0.05, -0.01, 0.002, 0]),
        ("equidistant", [0.0, 0, 0, 0]),
    ],
)
def test_distort_matches_opencv_and_undistort_inverts_it(model, d):
    lens = Lens.from_camera_info(SIZE, K.ravel(), d, model)
    rays = np.column_stack([np.random.default_rng(0).uniform(-0.5, 0.5, (200, 2)), np.ones(200)])
    project = cv2.fisheye.projectPoints if model == "equidistant" else cv2.projectPoints
    expected = project(rays[:, None], np.zeros(3), np.zeros(3), K, np.array(d))[0][:, 0]
    undistorted = transform_points(pixels_to_unit(SIZE) @ K, rays[:, :2].copy())
    assert np.abs(transform_points(unit_to_pixels(SIZE), lens.distort(undistorted)) - expected).max() < 0.02
    assert np.abs(lens.undistort(lens.distort(undistorted)) - undistorted).max() * SIZE[0] < 0.02
