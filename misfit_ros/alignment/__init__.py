"""Online registration of an uncalibrated visible camera and thermal camera."""

from misfit_ros.alignment.aligner import Aligner
from misfit_ros.alignment.result import Alignment, AlignmentState

__all__ = ["Aligner", "Alignment", "AlignmentState"]
