"""Exceptions for failures that a user can cause and fix. Each message names the cause."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class MisfitError(Exception):
    """Base class of user errors. The commands print its message without a traceback."""


class SettingsError(MisfitError):
    """A setting is unknown, has the wrong type or is out of range."""


class ImageError(MisfitError):
    """One image cannot be decoded or is invalid. Later images are still processed."""


class RecordingError(MisfitError):
    """A bag, directory or video cannot be read."""


class OutputError(MisfitError):
    """An output cannot be written, or writing it would overwrite existing data."""


class WeightsError(MisfitError):
    """A weights file or checkpoint cannot be loaded."""


class CalibrationError(MisfitError):
    """A calibration cannot be saved, loaded or applied to these cameras."""


@contextmanager
def explain_import_errors() -> Iterator[None]:
    """Convert an ImportError in the block to a MisfitError that says how to install ROS or the missing library."""
    try:
        yield
    except ImportError as error:
        package = (error.name or "").partition(".")[0]
        if package == "rclpy" or package.endswith(("_msgs", "_srvs", "_interfaces")):
            advice = "Source ROS 2 (/opt/ros/DISTRO/setup.bash), or on x86-64 install this package's [ros] extra"
        else:
            advice = "Activate the environment that holds this package's libraries, or install them for this Python"
        raise MisfitError(f"{sys.executable} cannot import what this command needs: {error}. {advice}.") from error
