"""Multi-object tracking of detections across video frames and overlapping photos."""

from misfit_ros.tracking.track import TrackSnapshot
from misfit_ros.tracking.tracker import CONTINUATION_SCORE_RATIO, Tracker, TrackingResult

__all__ = ["CONTINUATION_SCORE_RATIO", "TrackSnapshot", "Tracker", "TrackingResult"]
