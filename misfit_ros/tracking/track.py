"""The state of one track, with a constant-velocity Kalman filter for its centre."""

import math
from dataclasses import dataclass

import numpy as np

from misfit_ros.alignment.geometry import transform_points
from misfit_ros.frames import Array
from misfit_ros.tracking.osd import OsdClassifier

SCORE_WINDOW_FRAMES = 4
"""The number of detections over which a track's score is averaged and rises above a single frame's."""
MIN_MOTION_SCALE_PX = 12.0
"""Motion noise is proportional to the box length, but no less than for this length, to cover camera motion errors."""
MEASUREMENT_DEVIATION = 0.12
"""The standard deviation of a detection's centre, in box lengths."""
INITIAL_SPEED_DEVIATION = 2.0
"""The standard deviation of a new track's velocity, in box lengths per second."""
ACCELERATION_DENSITY = 0.5
"""The spectral density of the white-noise acceleration, in squared box lengths per cubed second."""
MAX_EXTRAPOLATION_S = 1.0
"""An undetected track is predicted to keep its velocity for this long, and then to stop."""
SIZE_TIME_CONSTANT_S = 0.5
"""The smoothing of a track's reference length, so that a run of partial boxes cannot lead it to another object."""


@dataclass(frozen=True)
class TrackSnapshot:
    """A track's box, in its camera's pixels, and score at one frame."""

    track_id: int
    centre: tuple[float, float]
    size: tuple[float, float]
    score: float
    detection_count: int = 1


class Track:
    """One tracked object. Positions are in the newest frame's pixels, and velocity is relative to the ground.

    The filter's centre and velocity are complex numbers x + iy, which are several times faster than small arrays. Its
    variances are those of one axis, in units of `motion_scale_px`.
    """

    _centre: complex
    _velocity: complex
    _position_variance: float
    _velocity_variance: float
    _covariance: float

    def __init__(self, track_id: int, centre: Array, size: Array, score: float, osd_classifier: OsdClassifier) -> None:
        self.track_id, self.osd_classifier, self.is_osd = track_id, osd_classifier, False
        self.position, self.size = centre, size
        """The last detection's box, moved with the camera motion since then."""
        self.reference_length_px = float(size.max())
        self.undetected_s = self.low_score_s = self.unreported_s = 0.0
        """The times since the last detection, the last one that reached the score threshold, and the last report."""
        self.max_score = 1.0
        """The limit on the reported score, which is lowered while the track may be part of another person."""
        self._mean_score, self._detection_count = score, 1
        self.reset_motion(centre)

    @property
    def motion_scale_px(self) -> float:
        return max(self.reference_length_px, MIN_MOTION_SCALE_PX)

    @property
    def predicted_centre(self) -> tuple[float, float]:
        return self._centre.real, self._centre.imag

    @property
    def innovation_deviation_px(self) -> float:
        """The standard deviation, on each axis, of the next detection's offset from `predicted_centre`."""
        return self.motion_scale_px * math.sqrt(self._position_variance + MEASUREMENT_DEVIATION**2)

    def predict_state(self, motion: Array, elapsed_s: float) -> None:
        """Apply the camera's homography `motion`, and run the Kalman prediction over `elapsed_s`."""
        points = np.array([[complex(*self.position)], [self._centre], [self._centre + self._velocity]])
        moved = transform_points(motion, points.view(float))
        self.position, (_, centre, ahead) = moved[0], moved.view(complex).ravel().tolist()
        self._velocity = ahead - centre
        self._centre = centre + self._velocity * min(elapsed_s, max(MAX_EXTRAPOLATION_S - self.undetected_s, 0))
        noise, variance = ACCELERATION_DENSITY * elapsed_s, self._velocity_variance
        self._position_variance += elapsed_s * (2 * self._covariance + elapsed_s * (variance + noise / 3))
        self._covariance += elapsed_s * (variance + noise / 2)
        self._velocity_variance += noise
        self.undetected_s += elapsed_s
        self.low_score_s += elapsed_s
        self.unreported_s += elapsed_s

    def reset_motion(self, centre: Array) -> None:
        """Put the track at rest at `centre`, with a new track's uncertainty."""
        self.position, self._centre, self._velocity = centre, complex(*centre), 0j
        self._position_variance, self._velocity_variance = MEASUREMENT_DEVIATION**2, INITIAL_SPEED_DEVIATION**2
        self._covariance = 0.0

    def add_detection(self, centre: Array, size: Array, score: float) -> None:
        """Run the Kalman update with a matched detection, and update the reference length and the mean score."""
        innovation, variance = complex(*centre) - self._centre, self._position_variance + MEASUREMENT_DEVIATION**2
        position_gain, velocity_gain = self._position_variance / variance, self._covariance / variance
        self._centre += position_gain * innovation
        self._velocity += velocity_gain * innovation
        self._velocity_variance -= velocity_gain * self._covariance
        self._position_variance *= 1 - position_gain
        self._covariance *= 1 - position_gain
        self._detection_count += 1
        size_gain = max(min(self.undetected_s / SIZE_TIME_CONSTANT_S, 0.25), 1 / self._detection_count)
        self.reference_length_px *= (float(size.max()) / self.reference_length_px) ** size_gain
        self.position, self.size, self.undetected_s = centre, size, 0.0
        self._mean_score += (score - self._mean_score) / min(self._detection_count, SCORE_WINDOW_FRAMES)

    def get_snapshot(self) -> TrackSnapshot:
        """Return the current box and score.

        Detections of one object have correlated errors, so any number of them counts as at most two independent ones.
        """
        independent_count = 2 - math.exp((1 - self._detection_count) / SCORE_WINDOW_FRAMES)
        (x, y), (width, height) = self.position.tolist(), self.size.tolist()
        score = min(1 - (1 - self._mean_score) ** independent_count, self.max_score)
        return TrackSnapshot(self.track_id, (x, y), (width, height), score, self._detection_count)
