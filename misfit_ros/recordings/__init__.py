"""Readers and writers for recordings on disk (ROS bags, photos and videos), and a synthetic flight generator."""

from misfit_ros.recordings.inputs import open_recording
from misfit_ros.recordings.recording import Recording

__all__ = ["Recording", "open_recording"]
