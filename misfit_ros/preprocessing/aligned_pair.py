"""A preprocessed pair with its alignment, which is the input of detection, fusion and training."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from misfit_ros.alignment import Alignment
from misfit_ros.frames import Array, CameraState, get_image_size
from misfit_ros.imaging.thermal import convert_to_celsius
from misfit_ros.imaging.warps import WarpMesh
from misfit_ros.settings import Settings

LIVE = CameraState.LIVE


@dataclass(frozen=True, eq=False)
class AlignedPair:
    """Both images of a pair and the warp between them. A camera without a usable image is black, at its last size."""

    stamp_ns: int
    restart: bool
    """Whether this pair is discontinuous with the previous one: a time jump or a still photo."""
    pictured: bool
    """Whether the pair gets a fused image. If not, its thermal frame is only searched."""
    visible: Array = field(repr=False)
    """H x W x 3 RGB uint8. It is the caller's array, not a copy, if no conversion was needed."""
    thermal: Array = field(repr=False)
    """The thermal image at its native resolution and depth, without telemetry rows."""
    thermal_grey: Array = field(repr=False)
    """The thermal image tone-mapped to white-hot uint8."""
    visible_state: CameraState
    thermal_state: CameraState
    polarity_inverted: bool
    """Whether the thermal image was classified as black-hot and inverted, with `thermal.polarity` undeclared."""
    alignment: Alignment
    settings: Settings = field(repr=False)

    @property
    def mode(self) -> str:
        """Which cameras are live: `fused` (both), `visible_only`, `thermal_only` or `none`."""
        if self.thermal_state is LIVE:
            return "fused" if self.visible_state is LIVE else "thermal_only"
        return "visible_only" if self.visible_state is LIVE else "none"

    @property
    def usable(self) -> bool:
        """Whether both cameras are live."""
        return self.mode == "fused"

    @property
    def displays_thermal(self) -> bool:
        """Whether the fused image includes thermal. A frozen thermal frame is shown only without live visible video."""
        return self.thermal_state is LIVE or (self.thermal_state is CameraState.FROZEN and self.mode == "none")

    @cached_property
    def mesh(self) -> WarpMesh:
        return self.alignment.build_mesh()

    @cached_property
    def aligned_thermal(self) -> Array:
        """The thermal image warped onto the visible grid at its native depth; 0 outside the thermal field of view."""
        thermal = self.thermal if self.displays_thermal else np.zeros_like(self.thermal)
        return self.mesh.warp_image(thermal, get_image_size(self.visible))

    @cached_property
    def celsius(self) -> Array | None:
        """float32 temperatures on the thermal grid; None unless units are declared and the thermal camera is live."""
        return convert_to_celsius(self.thermal, self.settings.thermal) if self.thermal_state is LIVE else None

    def compute_attention_maps(self, attention: Array) -> tuple[Array, Array]:
        """Convert 2 x h x w attention from 0 to 1 to uint8 visible and thermal maps.

        The thermal map is 0 outside the thermal field of view.
        """
        visible, thermal = attention
        in_view_mask = (
            self.mesh.compute_edge_distance_px(*self.mesh.compute_remap_coordinates(get_image_size(thermal))) >= 0
        )
        return np.rint(255 * visible).astype(np.uint8), np.rint(255 * thermal * in_view_mask).astype(np.uint8)
