import cv2
import numpy as np
import pytest

from misfit_ros.imaging.motion import MotionEstimator
from misfit_ros.imaging.tone_mapping import ToneMapper
from misfit_ros.recordings.flight import Flight

IDENTITY = np.eye(2, 3)


def estimate_motion_between(before, after):
    """Return the estimated 2 x 3 transform between two images, or the identity if there is no estimate."""
    estimator = MotionEstimator()
    assert estimator.estimate_motion(before) is None
    motion = estimator.estimate_motion(after)
    return IDENTITY if motion is None else motion[:2]


@pytest.mark.parametrize(("shift", "rotation_deg", "scale"), [((3, -2), 0, 1), ((120, 70), 0, 1), ((20, 0), 4, 1.04)])
def test_estimator_recovers_translation_rotation_and_scale(shift, rotation_deg, scale):
    image = ToneMapper().map_image(Flight(thermal_size=(640, 512)).thermal(0), 0)
    expected = cv2.getRotationMatrix2D((320, 256), rotation_deg, scale) + np.column_stack([np.zeros((2, 2)), shift])
    warped = cv2.warpAffine(image, expected, (640, 512), borderMode=cv2.BORDER_REFLECT)
    motion = estimate_motion_between(image, warped)
    points = np.array([(100, 100, 1), (500, 400, 1), (100, 400, 1)]).T
    assert np.abs((motion - expected) @ points).max() < 2


def test_estimator_reports_no_motion_for_pure_noise():
    before, after = np.random.default_rng(0).normal(100, 3, (2, 512, 640)).astype(np.uint8)
    assert estimate_motion_between(before, after) == pytest.approx(IDENTITY, abs=1)
