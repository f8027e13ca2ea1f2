"""The fields that a vendor's filename convention encodes."""

from typing import NamedTuple

from misfit_ros.frames import Camera


class FilenameInfo(NamedTuple):
    """The camera, sequence number, timestamp and lens parsed from a vendor filename."""

    camera: Camera | None
    """The camera that saved the file, or None for a recording of the controller's screen."""
    sequence_number: int
    """The camera's file counter, or -1 if the filename has none."""
    time_s: float = 0.0
    """The filename's timestamp in seconds since `datetime.min`, or 0 if it has none."""
    lens_rank: int = 0
    """Preference order among the visible lenses of one capture; the lowest rank is preferred."""
