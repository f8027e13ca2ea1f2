"""Per-frame working sizes and feather widths, computed in one place so that all backends agree."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from misfit_ros.frames import Array, Size
from misfit_ros.imaging.resizing import MAX_SAMPLING_STEP_PX
from misfit_ros.imaging.warps import WarpMesh
from misfit_ros.inference.weights import get_fixed_input_size

WORKING_AREA_PX = 320 * 240
WORKING_MULTIPLE_PX = 16
FEATHER_FRACTION = 0.04
"""The width over which thermal coverage fades out, as a fraction of the thermal image's width."""


class FramePlan(NamedTuple):
    """The resolutions and feather widths with which one frame is fused."""

    working_size: Size
    """The width and height of the network's inputs."""
    working_thermal_size: Size
    """The size to which the thermal image is downsampled before it is warped into the network's input."""
    feather_px: Array
    """The width over which coverage fades out inside the thermal image's left, top, right and bottom edges."""


def compute_working_size(size: Size, working_scale: float = 1.0) -> Size:
    """Return the network's input size for a visible image of `size`.

    It keeps the aspect ratio, limits the area to about WORKING_AREA_PX times the square of `working_scale`, and rounds
    each side to a multiple of WORKING_MULTIPLE_PX. Smaller images are not scaled up.
    """
    scale = min(1, working_scale * math.sqrt(WORKING_AREA_PX / (size[0] * size[1])))
    width, height = (WORKING_MULTIPLE_PX * max(1, round(scale * side / WORKING_MULTIPLE_PX)) for side in size)
    return width, height


def measure_thermal_span_px(mesh: WarpMesh) -> float:
    """Return the width of the visible image in thermal pixels."""
    middle_row = mesh.nodes[len(mesh.nodes) // 2]
    return math.dist(middle_row[0], middle_row[-1])


def plan_frame(visible_size: Size, mesh: WarpMesh, config: Mapping[str, Any]) -> FramePlan:
    """Compute the `FramePlan` for a visible size, a warp mesh and a network's `config`."""
    working_size = get_fixed_input_size(config) or compute_working_size(visible_size, config.get("working_scale", 1))
    width, height = mesh.thermal_size
    step_px = measure_thermal_span_px(mesh) / working_size[0]
    factor = max(1, math.ceil(step_px / MAX_SAMPLING_STEP_PX))  # an integer, so that it is stable under warp jitter
    working_thermal_size = max(1, width // factor), max(1, height // factor)

    # Feather an edge only as far as the visible image extends past it, so nothing fades at the output's own border.
    x, y = mesh.nodes[..., 0], mesh.nodes[..., 1]
    overhang_px = np.array([-x.min(), -y.min(), x.max() + 1 - width, y.max() + 1 - height], np.float32) - 0.5
    return FramePlan(working_size, working_thermal_size, overhang_px.clip(1e-3, FEATHER_FRACTION * width))
