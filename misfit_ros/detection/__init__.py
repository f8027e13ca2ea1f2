"""Person detection in single images: by a network in thermal, and by clothing colour in visible."""

from misfit_ros.detection.boxes import Detections
from misfit_ros.detection.detector import PersonDetector, get_score_threshold

__all__ = ["Detections", "PersonDetector", "get_score_threshold"]
