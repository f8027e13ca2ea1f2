"""Samples of the rig (the time-averaged warp) over a flight, and their consensus for the calibration file."""

from collections.abc import Sequence
from dataclasses import replace

import cv2

from misfit_ros.alignment.geometry import Warp
from misfit_ros.alignment.zoom import LensStates, convert_warp
from misfit_ros.frames import SECOND_NS, Array
from misfit_ros.imaging.resizing import downsample_image

MAX_RIG_SAMPLES = 64
SAME_VIEW_CORRELATION = 0.95
"""Thumbnails that correlate above this show the same scene, so a long wait before take-off gives one sample."""
SAME_RIG_DISTANCE = 0.01
"""Rigs closer than this fraction of the overlap's span belong to the same cluster."""


class RigHistory:
    """A bounded list of confirmed rigs, sampled evenly over the distinct views of a flight."""

    def __init__(self) -> None:
        self._samples: list[tuple[Warp, LensStates]] = []
        self._thumbnail: Array | None = None
        self._stamp_ns = self._view_count = 0
        self._sampling_stride = 1

    def add_sample(self, rig: Warp, lens_states: LensStates, thermal: Array, stamp_ns: int) -> None:
        """Record `rig` at most once per second, and only if `thermal` shows a new view.

        Above MAX_RIG_SAMPLES, every second sample is dropped and the sampling stride doubles.
        """
        if self._thumbnail is not None and 0 <= stamp_ns - self._stamp_ns < SECOND_NS:
            return
        self._stamp_ns, thumbnail = stamp_ns, downsample_image(thermal, (64, 48))
        if (
            self._thumbnail is not None
            and cv2.matchTemplate(thumbnail, self._thumbnail, cv2.TM_CCOEFF_NORMED)[0, 0] > SAME_VIEW_CORRELATION
        ):
            return
        self._thumbnail, self._view_count = thumbnail.copy(), self._view_count + 1
        if self._view_count % self._sampling_stride == 0:
            self._samples.append((rig, lens_states))
        if len(self._samples) > MAX_RIG_SAMPLES:
            self._samples, self._sampling_stride = self._samples[::2], 2 * self._sampling_stride

    def get_rigs(self, lens_states: LensStates) -> list[Warp]:
        """Return the samples converted to the lenses of `lens_states`.

        A zoom that only metadata reports is not applied, because a calibration file does not store that focal length.
        """
        visible, thermal = (replace(state, metadata_focal_length=None) for state in lens_states)
        return [convert_warp(rig, states, (visible, thermal)) for rig, states in self._samples]


def compute_consensus_rig(rigs: Sequence[Warp]) -> Warp:
    """Return the mean of the largest cluster of `rigs` within SAME_RIG_DISTANCE. The most recent wins a tie."""
    rigs = rigs[::-1]
    clusters = ([other for other in rigs if rig.compute_distance(other) < SAME_RIG_DISTANCE] for rig in rigs)
    mean, *others = max(clusters, key=len)
    for count, rig in enumerate(others, 2):
        mean = mean.interpolate_to(rig, 1 / count)
    return mean
