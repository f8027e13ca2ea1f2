"""Conversion of a warp to changed camera intrinsics, as reported by CameraInfo or by file metadata."""

from dataclasses import dataclass

import numpy as np

from misfit_ros.alignment.geometry import IDENTITY, Warp, build_similarity, invert_matrix
from misfit_ros.alignment.lens import PINHOLE, Lens, convert_warp_to_lenses
from misfit_ros.frames import Array

LENS_TOLERANCE = 1e-3
"""Smaller changes of K, relative to the focal length, and of D are ignored until they accumulate."""
MAX_RECALIBRATION_FRACTION = 0.05
"""A CameraInfo focal length this close to a calibration file's is another measurement of it, and not a zoom."""


@dataclass(frozen=True)
class LensState:
    """What is known about one camera's lens at one time."""

    lens: Lens = PINHOLE
    is_from_camera_info: bool = False
    metadata_focal_length: float | None = None
    """The focal length from file metadata, in image widths."""

    @property
    def focal_length(self) -> float | None:
        """The focal length in image widths, from `lens` if it has one and otherwise from the metadata."""
        return self.lens.focal_length if self.lens.k else self.metadata_focal_length

    def apply_reports(self, lens: Lens | None, metadata_focal_length: float | None) -> "LensState":
        """Return the state after the latest CameraInfo `lens` and metadata. None leaves a value unchanged."""
        focal_length = metadata_focal_length or self.metadata_focal_length
        if lens is not None and not (self.is_from_camera_info and _is_within_tolerance(lens, self.lens)):
            return LensState(lens, True, focal_length)
        if focal_length != self.metadata_focal_length:
            return LensState(self.lens, self.is_from_camera_info, focal_length)
        return self


LensStates = tuple[LensState, LensState]
"""The states of the visible lens and the thermal lens."""


def convert_warp(warp: Warp, old_states: LensStates, new_states: LensStates) -> Warp:
    """Return the equivalent of `warp`, which was estimated with `old_states`, for images with `new_states`.

    A changed focal length is a zoom, which preserves the correspondence between rays. Any other change is a better
    description of the same images, which preserves the correspondence between pixels.
    """
    visible_zoom, thermal_zoom = map(_compute_zoom, old_states, new_states)
    if visible_zoom is not IDENTITY or thermal_zoom is not IDENTITY:
        warp = warp.transform_images(visible_zoom, thermal_zoom)
    visible_lens, thermal_lens = (
        old.lens if zoom is IDENTITY else new.lens
        for old, new, zoom in zip(old_states, new_states, (visible_zoom, thermal_zoom), strict=True)
    )
    lenses, new_lenses = (visible_lens, thermal_lens), (new_states[0].lens, new_states[1].lens)
    return warp if lenses == new_lenses else convert_warp_to_lenses(warp, lenses, new_lenses)


def _compute_zoom(old: LensState, new: LensState) -> Array:
    """Return the affine transform of one camera's unit coordinates from `old` to `new`, or IDENTITY for no zoom."""
    if old.lens.k and new.lens.k:
        tolerance = 0 if old.is_from_camera_info else MAX_RECALIBRATION_FRACTION
        if abs(new.lens.focal_length / old.lens.focal_length - 1) > tolerance:
            return new.lens.camera_matrix @ invert_matrix(old.lens.camera_matrix)
    old_length, new_length = old.metadata_focal_length, new.metadata_focal_length
    if old_length and new_length and old_length != new_length:
        return build_similarity(new_length / old_length)
    return IDENTITY


def _is_within_tolerance(first: Lens, second: Lens) -> bool:
    """Return whether two lenses of the same size and model differ by at most LENS_TOLERANCE."""
    return first == second or (
        (first.size, first.model, len(first.d)) == (second.size, second.model, len(second.d))
        and np.allclose(first.k, second.k, rtol=0, atol=LENS_TOLERANCE * first.k[0])
        and np.allclose(first.d, second.d, rtol=0, atol=LENS_TOLERANCE)
    )
