"""Unprojection of either camera's pixels to rays in the frame of the camera whose attitude is known."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from misfit_ros.alignment import Alignment
from misfit_ros.alignment.geometry import pixels_to_unit, transform_points
from misfit_ros.alignment.lens import Lens
from misfit_ros.frames import Array, Camera, Size
from misfit_ros.settings.groups import AlignmentSettings

FOCAL_ERROR, DERIVED_FOCAL_ERROR, NOMINAL_FOCAL_ERROR = 0.02, 0.04, 0.25
"""Relative standard deviations of a focal length that is stated, derived by alignment, or typical of the vendor."""
MOUNT_ERROR_RAD = math.radians(2)
"""Standard deviation of the angle between the two cameras' optical axes, when alignment has not measured it."""
MEASURED_MOUNT_ERROR_RAD = math.radians(0.5)
"""The same when alignment has located the thermal image's centre, which approximates its principal point."""
UNKNOWN_DISTORTION_ERRORS = {Camera.THERMAL: 0.2, Camera.VISIBLE: 0.1}
"""Standard deviation of k1 for a lens without a distortion model. The M3T's thermal lens has k1 = -0.36."""
KNOWN_DISTORTION_ERROR = 0.04


@dataclass(frozen=True, eq=False)
class CameraIntrinsics:
    """The mapping from one camera's pixels to rays, and its uncertainty."""

    unproject_pixels: Callable[[Array], Array]
    """Maps N x 2 pixels to normalised image coordinates (x / z, y / z), with x right and y down."""
    focal_error: float
    """Relative standard deviation of the focal length."""
    boresight_error_rad: float
    """Standard deviation of the ray directions due to unmeasured misalignment between the cameras."""
    distortion_error: float
    """Standard deviation of the radial distortion coefficient k1 that `unproject_pixels` leaves uncorrected."""


def derive_intrinsics(
    camera: Camera,
    posed_camera: Camera,
    alignment: Alignment,
    lenses: Mapping[Camera, Lens | float],
    distortions: Mapping[Camera, float | None],
    settings: AlignmentSettings,
) -> CameraIntrinsics | None:
    """Return the mapping from `camera`'s pixels to rays of `posed_camera`, or None if the focal length is unknown.

    `posed_camera` is the camera whose attitude is known. `lenses` holds a lens model or a focal length in image widths
    for each camera that has one. A measured `alignment` gives one camera's focal length from the other's.
    `distortions` holds the coefficient k1, if known, to apply to a camera that has only a focal length. Visible pixels
    never pass through the thermal lens, whose model does not hold outside its narrower field of view.
    """
    is_measured = alignment.locked or alignment.state == "unconfirmed"
    lens_camera = Camera.VISIBLE if is_measured and posed_camera is Camera.VISIBLE else camera
    lens, focal_error = lenses.get(lens_camera), FOCAL_ERROR
    if lens is None and is_measured and (other_lens := lenses.get(lens_camera.other)):
        centre = np.array(alignment.thermal_size) / 2
        baseline_px = np.diff(alignment.to_visible(centre * [(0.5, 1), (1.5, 1)]), axis=0)
        width_ratio = float(np.linalg.norm(baseline_px)) * 2 / alignment.visible_size[0]  # thermal / visible width
        focal_length = other_lens.focal_length if isinstance(other_lens, Lens) else other_lens
        lens, focal_error = (
            focal_length * width_ratio if lens_camera is Camera.VISIBLE else focal_length / width_ratio,
            DERIVED_FOCAL_ERROR,
        )
    if lens is None:
        return None
    size = alignment.visible_size if lens_camera is Camera.VISIBLE else alignment.thermal_size
    if not isinstance(lens, Lens) and (k1 := distortions.get(lens_camera)):
        lens = _create_radial_lens(size, lens, k1)
    is_corrected = isinstance(lens, Lens) and lens.d
    distortion_error = KNOWN_DISTORTION_ERROR if is_corrected else UNKNOWN_DISTORTION_ERRORS[lens_camera]
    unproject_lens = partial(_unproject_pixels, size=size, lens=lens)
    if camera is posed_camera:
        return CameraIntrinsics(unproject_lens, focal_error, 0, distortion_error)

    def unproject_pixels(pixels: Array) -> Array:
        if not is_measured:
            orientation = _get_mount_orientation(settings)
            return unproject_lens(pixels) @ (orientation if camera is Camera.THERMAL else orientation.T)
        if camera is Camera.THERMAL:
            return unproject_lens(alignment.to_visible(pixels))
        return _rotate_to_thermal_axes(unproject_lens, alignment, pixels)

    measured_error_rad = 0 if camera is Camera.THERMAL else MEASURED_MOUNT_ERROR_RAD
    boresight_error_rad = measured_error_rad if alignment.locked else MOUNT_ERROR_RAD
    return CameraIntrinsics(unproject_pixels, focal_error, boresight_error_rad, distortion_error)


def _get_mount_orientation(settings: AlignmentSettings) -> Array:
    """Return the orthogonal 2 x 2 matrix that turns thermal row vectors to the visible image's orientation."""
    angle_rad = math.radians(settings.rotate_deg)
    orientation = np.array([[math.cos(angle_rad), math.sin(angle_rad)], [-math.sin(angle_rad), math.cos(angle_rad)]])
    orientation[0] *= -1 if settings.mirror else 1
    return orientation


def _rotate_to_thermal_axes(unproject_visible: Callable[[Array], Array], alignment: Alignment, pixels: Array) -> Array:
    """Convert N x 2 visible `pixels` to normalised image coordinates of the thermal camera.

    The thermal z, x and y axes are the orthonormalised rays to its image's centre, right side and bottom.
    """
    references = alignment.to_visible((np.array(alignment.thermal_size) - 1) * [(0.5, 0.5), (0.75, 0.5), (0.5, 0.75)])
    tangents = unproject_visible(np.concatenate([references, pixels]))
    rays = np.column_stack([tangents, np.ones(len(tangents))])
    axes, triangle = np.linalg.qr(rays[:3].T)
    rays = rays[3:] @ (axes * np.sign(triangle.diagonal()))
    return rays[:, 1:] / rays[:, :1]


@lru_cache(maxsize=8)
def _create_radial_lens(size: Size, focal_length: float, k1: float) -> Lens:
    """Create a lens with a central principal point, `focal_length` in image widths, and only radial distortion `k1`."""
    focal_px, (x, y) = focal_length * size[0], ((length - 1) / 2 for length in size)
    return Lens(size, (focal_px, 0, x, 0, focal_px, y, 0, 0, 1), (k1, 0, 0, 0, 0, 0, 0, 0), "plumb_bob")


def _unproject_pixels(pixels: Array, size: Size, lens: Lens | float) -> Array:
    """Convert N x 2 `pixels` to normalised image coordinates. A float `lens` is a focal length in image widths."""
    if isinstance(lens, Lens):
        return lens.compute_ray_tangents(transform_points(pixels_to_unit(size), np.ascontiguousarray(pixels, float)))
    return (pixels - (np.array(size) - 1) / 2) / (lens * size[0])
