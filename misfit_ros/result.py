"""The pipeline's output for one pair. It is immutable, and stays valid after later pairs."""

from dataclasses import dataclass, field
from functools import cached_property

import cv2
import numpy as np

from misfit_ros.coverage import CoverageSnapshot
from misfit_ros.frames import Array, get_image_size
from misfit_ros.fusion import FusionOutput
from misfit_ros.geolocation import CameraProjection
from misfit_ros.hot_spots import HotSpot
from misfit_ros.preprocessing.aligned_pair import AlignedPair


@dataclass(frozen=True, eq=False)
class Result(AlignedPair):
    """An aligned pair with its fused image, hot spots and search coverage."""

    fusion: FusionOutput | None = field(repr=False)
    """None if the pair gets no fused image."""
    searched: bool
    """Whether the detector ran on the thermal frame. If not, an empty `hot_spots` is no evidence of absence."""
    hot_spots: tuple[HotSpot, ...]
    """Reported tracks of both cameras, in the order of `HotSpot.sort_key`."""
    candidates: tuple[HotSpot, ...]
    """Detections that score too low to be reported, by descending score. Their `track_id` is 0."""
    glimpses: tuple[HotSpot, ...]
    """Recently reported tracks that this frame did not detect, at their predicted positions."""
    osd_track_ids: tuple[int, ...]
    """Tracks that this frame classified as on-screen display (text or a crosshair), and that are no longer reported."""
    coverage: CoverageSnapshot
    projection: CameraProjection | None = field(repr=False)
    """The mapping from thermal pixels to the ground."""
    not_located: str
    """The reason why this pair gives no ground positions, although it may give bearings; otherwise empty."""
    visible_searched: bool = False
    """Whether the ground in the visible image was searched, in this frame or in video frames that overlap it."""
    is_visible_only: bool = False
    """Whether the image was recorded without a thermal one, so that the thermal camera is absent and not lost."""
    visible_projection: CameraProjection | None = field(default=None, repr=False)
    """The mapping from visible pixels to the ground."""

    @property
    def aligned(self) -> bool:
        """Whether the alignment is locked, so that positions in visible pixels are reliable."""
        return self.alignment.locked

    @cached_property
    def fused(self) -> Array:
        """The fused RGB uint8 image at the visible size, or the warped thermal image if `fusion` is None."""
        if self.fusion:
            return self.fusion.image
        return cv2.cvtColor(self.mesh.warp_image(self.thermal_grey, get_image_size(self.visible)), cv2.COLOR_GRAY2RGB)

    @property
    def attention_visible(self) -> Array:
        return self._attention_maps[0]

    @property
    def attention_thermal(self) -> Array:
        return self._attention_maps[1]

    @cached_property
    def _attention_maps(self) -> tuple[Array, Array]:
        return self.compute_attention_maps(self.fusion.attention) if self.fusion else (np.zeros((1, 1), np.uint8),) * 2
