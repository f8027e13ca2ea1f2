from concurrent.futures import Executor, Future

import cv2
import numpy as np
import pytest

from misfit_ros.alignment import Aligner
from misfit_ros.frames import get_image_size
from misfit_ros.imaging.motion import MotionEstimator
from misfit_ros.imaging.tone_mapping import ToneMapper
from misfit_ros.recordings.flight import Flight
from misfit_ros.settings.groups import AlignmentSettings


class AlignerHarness:
    """Feeds a generated flight to an Aligner. Tests may replace `flight` between frames."""

    def __init__(self, flight=None, worker=None, **settings):
        self.flight = flight or Flight()
        self.aligner = Aligner(AlignmentSettings(**settings), worker)
        self.time_s, self._motion = 0.0, MotionEstimator()

    def render_pair(self, skew_s=0.0):
        """Render the visible image at `time_s`, and the tone-mapped thermal image `skew_s` later."""
        return self.flight.visible(self.time_s), ToneMapper().map_image(self.flight.thermal(self.time_s + skew_s), 0)

    def align_next_pair(self, modify_pair=None, rate_hz=10, skew_s=0.0):
        """Align the next pair and advance the time. `modify_pair(visible, thermal)` returns replacement images."""
        pair = self.render_pair(skew_s)
        stamp_ns, self.time_s = round(self.time_s * 1e9), self.time_s + 1 / rate_hz
        pair = modify_pair(*pair) if modify_pair else pair
        motion = self._motion.estimate_motion(pair[0]) if skew_s else None
        return self.aligner.update(*pair, stamp_ns, skew_ns=round(skew_s * 1e9), motion=motion)

    def run_for(self, duration_s, modify_pair=None, rate_hz=10):
        """Align `duration_s` of pairs at `rate_hz`, and return their alignments."""
        return [self.align_next_pair(modify_pair, rate_hz) for _ in range(round(duration_s * rate_hz))]

    def sample_overlap_points(self):
        """Return N x 2 visible pixels on a grid over the cameras' overlap."""
        fractions = np.mgrid[0.1:0.9:9j, 0.1:0.9:9j].reshape(2, -1).T
        points = cv2.perspectiveTransform(
            fractions[None] * self.flight.thermal_size, np.linalg.inv(self.flight.homography)
        )
        return points[0][((points[0] > 0) & (points[0] < self.flight.visible_size)).all(1)]

    def compute_error_px(self, alignment, reference=None):
        """Return the mean error in thermal pixels against the mapping `reference`, by default the ground truth."""
        points = self.sample_overlap_points()
        return np.hypot(*(alignment.to_thermal(points) - (reference or self.flight.map_to_thermal)(points)).T).mean()

    @staticmethod
    def darken_visible(visible, thermal):
        """Return the pair with the visible image replaced by the noise of a sensor in darkness."""
        width, height = get_image_size(visible)
        noise = cv2.randn(np.empty((height, width), np.uint8), 6, 2)
        return cv2.merge([noise] * 3), thermal


@pytest.fixture(scope="session")
def make_harness():
    """Return the AlignerHarness class, which test modules cannot import from conftest."""
    return AlignerHarness


class ManualExecutor(Executor):
    """A deterministic executor that queues its jobs until `run_jobs` is called."""

    def __init__(self):
        self.jobs = []

    def submit(self, function, /, *arguments):
        self.jobs.append((Future(), function, arguments))
        return self.jobs[-1][0]

    def start_jobs(self):
        """Mark the queued jobs as running, so that they cannot be cancelled, and drop the cancelled ones."""
        self.jobs = [job for job in self.jobs if job[0].running() or job[0].set_running_or_notify_cancel()]

    def run_jobs(self):
        self.start_jobs()
        while self.jobs:
            future, function, arguments = self.jobs.pop(0)
            future.set_result(function(*arguments))


@pytest.fixture
def worker():
    return ManualExecutor()
