"""The aligner's result types."""

from dataclasses import dataclass
from enum import Enum

import numpy as np
import yaml

from misfit_ros.alignment.geometry import Warp, pixels_to_unit, transform_points, unit_to_pixels
from misfit_ros.alignment.kernels import compute_anchor_shifts, invert_anchor_shifts
from misfit_ros.alignment.lens import PINHOLE, Lenses
from misfit_ros.frames import Array, Size
from misfit_ros.imaging.warps import WarpMesh


class AlignmentState(str, Enum):
    """The aligner's state. Members compare, hash, print, format and serialise (JSON, YAML) as their values."""

    OFF = "off"
    """Alignment is disabled."""
    SEARCHING = "searching"
    """No warp has been found yet."""
    TRACKING = "tracking"
    """A recent pair confirmed the warp."""
    HOLDING = "holding"
    """Recent pairs give no evidence, and the last confirmed warp is still trusted."""
    UNCONFIRMED = "unconfirmed"
    """The warp is applied, but no recent pair supports it, or a pair has contradicted it."""
    FIXED = "fixed"
    """The calibration file is trusted without verification."""
    LOST = "lost"
    """Textured images have persistently failed to match."""

    # Enum's own methods include the class name, and differ between Python 3.10 and 3.11.
    def __str__(self) -> str:
        return str.__str__(self)

    def __repr__(self) -> str:
        return str.__repr__(self)


# PyYAML selects representers by exact type, so it does not treat a subclass of str as a string.
for _dumper in (yaml.SafeDumper, yaml.Dumper):
    yaml.add_representer(AlignmentState, lambda dumper, state: dumper.represent_data(str(state)), _dumper)


@dataclass(frozen=True, eq=False)
class Registration:
    """A warp with the image sizes and lenses that are needed to map pixels between the two cameras."""

    warp: Warp
    visible_size: Size
    thermal_size: Size
    lenses: Lenses = (PINHOLE, PINHOLE)

    @property
    def homography(self) -> Array:
        """The 3 x 3 matrix from visible to thermal pixels, excluding lens distortion and the displacement field."""
        matrix = unit_to_pixels(self.thermal_size) @ self.warp.homography @ pixels_to_unit(self.visible_size)
        return matrix / matrix[2, 2]

    def to_thermal(self, points: Array) -> Array:
        """Map N x 2 visible pixels to thermal pixels, including lens distortion and the displacement field."""
        undistorted = self.lenses[0].undistort(
            transform_points(pixels_to_unit(self.visible_size), _to_point_array(points))
        )
        return transform_points(
            unit_to_pixels(self.thermal_size), self.lenses[1].distort(self.warp.to_thermal(undistorted))
        )

    def to_visible(self, points: Array) -> Array:
        """Map N x 2 thermal pixels to visible pixels. The result may lie outside the visible image."""
        undistorted = self.lenses[1].undistort(
            transform_points(pixels_to_unit(self.thermal_size), _to_point_array(points))
        )
        return transform_points(
            unit_to_pixels(self.visible_size), self.lenses[0].distort(self.warp.to_visible(undistorted))
        )


@dataclass(frozen=True, eq=False)
class Alignment(Registration):
    """The registration of one image pair, with the aligner's state and confidence."""

    state: AlignmentState = AlignmentState.OFF
    confidence: float = 0.0
    """How strongly recent pairs support the warp, from 0 to 1. The threshold for tracking corresponds to 0.5."""
    anchors: Array | None = None
    """Per-person corrections to the warp: N x 6 in thermal pixels, in the format of `compute_anchor_shifts`."""

    @property
    def locked(self) -> bool:
        """Whether the warp can be trusted."""
        return self.state in (AlignmentState.TRACKING, AlignmentState.HOLDING, AlignmentState.FIXED)

    def to_thermal(self, points: Array) -> Array:
        """Map N x 2 visible pixels to thermal pixels, including the per-person corrections."""
        positions = super().to_thermal(points)
        return positions if self.anchors is None else positions + compute_anchor_shifts(positions, self.anchors)

    def to_visible(self, points: Array) -> Array:
        """Map N x 2 thermal pixels to visible pixels, inverting the per-person corrections."""
        points = _to_point_array(points)
        return super().to_visible(points if self.anchors is None else invert_anchor_shifts(points, self.anchors))

    def build_mesh(self) -> WarpMesh:
        """Sample `to_thermal` on a mesh over the visible image. The mesh is denser if there are anchors to resolve."""
        if self.anchors is None:
            return WarpMesh.from_function(self.to_thermal, self.visible_size, self.thermal_size)
        nodes = WarpMesh.from_function(super().to_thermal, self.visible_size, self.thermal_size).upsample_nodes().nodes
        shifts = compute_anchor_shifts(_to_point_array(nodes), self.anchors).reshape(nodes.shape)
        return WarpMesh(nodes + shifts.astype(np.float32), self.thermal_size)


def _to_point_array(points: Array) -> Array:
    """Convert `points` to a contiguous N x 2 float64 array."""
    return np.ascontiguousarray(points, np.float64).reshape(-1, 2)
