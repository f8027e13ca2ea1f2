"""Projection of one camera's pixels to rays with an error model, and of those rays to the ground."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from misfit_ros.frames import Array, Camera, Size
from misfit_ros.geolocation.coordinates import EnuOrigin
from misfit_ros.geolocation.ground_model import BAROMETER_ERROR_M, OBSTACLE_HEIGHT_M, GroundSnapshot
from misfit_ros.geolocation.intrinsics import CameraIntrinsics
from misfit_ros.geolocation.pose import CameraPose
from misfit_ros.geolocation.surfaces import LEVEL_GROUND, MAX_RANGE_M, RANGEFINDER, GroundProfile, intersect_profile

MIN_DEPRESSION_DEG = 10.0
"""Minimum angle below the horizon of ground that counts as covered. At shallower angles, obstacles hide people."""
PERSON_SIZE_M, MIN_PERSON_SIZES_PX = 1.5, {Camera.THERMAL: 4, Camera.VISIBLE: 12}
"""A person's nominal size, and the minimum image size for detection. Together they limit the footprint's range."""
HEADING_ERROR_DEG, TILT_ERROR_DEG = 3.0, 1.0
POSITION_ERROR_M, RTK_POSITION_ERROR_M = 2.5, 0.5
"""Standard deviations of the slowly varying errors of the attitude, and of the position on each axis."""
ANGLE_NOISE_DEG, POSITION_NOISE_M, TIMING_NOISE_S = 0.25, 0.4, 0.05
"""Standard deviations of the errors that are independent from one observation to the next."""
UNKNOWN_CLIMB_M = 5.0
"""Standard deviation of the change of height between observations that have neither a height nor an altitude."""
BEAM_RADIUS_M, BEAM_RADIUS_RAD, BEAM_RANGE_ERROR_M = 2.0, math.radians(1), 2.0
"""A target within this distance plus this angle of the optical axis is at the laser's range, within the error."""
_Z_SCORES = np.linspace(-2.4, 2.4, 7)
_Z_WEIGHTS = np.exp(-0.55 * _Z_SCORES**2) / np.exp(-0.55 * _Z_SCORES**2).sum()
"""A standard normal distribution as a Gaussian mixture, whose components have half their spacing as their width."""
_OUTLIER_RANGES_M = np.geomspace(10, MAX_RANGE_M, 15)
OUTLIER_WEIGHT, LEVEL_GROUND_OUTLIER_WEIGHT = 0.004, 0.02
"""Prior probability that the ground model is wrong by any amount, which lets triangulation overrule it."""


@dataclass(frozen=True, eq=False)
class Observation:
    """The ray to one target in one frame, with its error model. Vectors are east-north-up."""

    pose: CameraPose
    ray: Array
    """Unit vector."""
    position_jacobian_m: Array
    ray_jacobian: Array
    """3 x S: the changes of the camera's position and of `ray` for one standard deviation of each slow error.

    The columns are east, north, up, timing, pitch, roll, heading, focal length and distortion.
    """
    position_noise_m: float
    angle_noise_rad: float
    """Standard deviations of the errors that are independent between observations."""
    pixel_angle_rad: float


class RangePrior(NamedTuple):
    """The distribution of a target's range before triangulation, as a mixture of R Gaussian components."""

    ranges_m: Array
    errors_m: Array
    weights: Array
    normals: Array
    """R x 3: the normal of the surface along which the target slides if the ray is wrong."""
    method: str
    """The source of the distribution; empty if the range is unknown."""


@dataclass(frozen=True, eq=False)
class CameraProjection:
    """One frame's camera pose, intrinsics and ground, which together map the pixels of `camera` to the ground."""

    pose: CameraPose
    intrinsics: CameraIntrinsics
    ground: GroundSnapshot
    image_size: Size
    camera: Camera = Camera.THERMAL

    @property
    def origin(self) -> EnuOrigin:
        """The point directly below the aircraft."""
        return self.pose.origin

    def compute_pixel_sizes_m(self, pixels: Array) -> tuple[Array, Array]:
        """Return lower and upper bounds on the metres that one pixel spans at each of N x 2 `pixels`.

        The bounds allow 3 standard deviations of the ground and of the tilt, and a canopy. They are 0 and inf wherever
        the ground is only assumed to be level, and the upper one is inf wherever the ray may miss the ground.
        """
        if not len(pixels):
            return np.zeros(0), np.zeros(0)
        rays, tangents, pixel_angles_rad = self._compute_rays(pixels)
        profile = self.ground.surface.compute_profile(rays)
        tilt_error_rad = np.hypot(self._get_angle_error_rad(TILT_ERROR_DEG), self._compute_lens_errors(tangents))
        profile = profile._replace(errors_m=np.hypot(profile.errors_m, tilt_error_rad[:, None] * profile.ranges_m))
        near_m, nominal_m, far_m = intersect_profile(profile, rays, np.array([-3.0, 0, 3])).T
        is_measured = np.isfinite(nominal_m) & (nominal_m > 0) & (_get_methods(profile, nominal_m) != LEVEL_GROUND)
        near_m, far_m = np.where(is_measured, near_m, 0), np.where(is_measured, far_m, np.inf)
        beam_ranges_m, beam_errors_m = self._compute_beam_ranges(rays)
        # The beam may end on a branch in front of the target, or on the ground behind it, so it only widens the bounds.
        near_m, far_m = np.fmin(near_m, beam_ranges_m - 3 * beam_errors_m), np.fmax(far_m, beam_ranges_m)
        far_m += OBSTACLE_HEIGHT_M / np.abs(rays[:, 2]).clip(0.1)  # the measured surface may be a canopy
        focal_factor = 1 + 3 * self.intrinsics.focal_error
        return near_m.clip(0) * pixel_angles_rad / focal_factor, far_m * pixel_angles_rad * focal_factor

    def compute_footprint(self) -> Array:
        """Return the convex hull of the ground on which a person would span at least MIN_PERSON_SIZES_PX.

        The result is N x 2, in metres east and north of `origin`, and is empty if there is no such ground.
        """
        width, height = self.image_size
        pixels = np.stack(np.meshgrid(np.linspace(0, width - 1, 5), np.linspace(0, height - 1, 13)), 2).reshape(-1, 2)
        rays, _, pixel_angles_rad = self._compute_rays(pixels)
        ranges_m = intersect_profile(self.ground.surface.compute_profile(rays), rays, np.zeros(1))[:, 0]
        covered_mask = (ranges_m > 0) & (ranges_m * pixel_angles_rad < PERSON_SIZE_M / MIN_PERSON_SIZES_PX[self.camera])
        covered_mask &= -rays[:, 2] > math.sin(math.radians(MIN_DEPRESSION_DEG))
        offsets_m = (ranges_m[covered_mask, None] * rays[covered_mask, :2]).astype(np.float32)
        return cv2.convexHull(offsets_m)[:, 0].astype(float) if len(offsets_m) else np.empty((0, 2))

    def create_observation(self, pixel: tuple[float, float] | Array) -> Observation:
        """Return the ray through `pixel` (x, y), with its errors."""
        pose, capture, axes = self.pose, self.pose.capture, self.pose.optical_axes
        (ray,), (tangent,), (pixel_angle_rad,) = self._compute_rays(np.array([pixel], float))
        position_error_m = math.hypot(
            RTK_POSITION_ERROR_M if capture.has_rtk_fix else POSITION_ERROR_M, capture.position_error_m
        )
        position_jacobian_m = np.zeros((3, 9))
        position_jacobian_m[:, :3] = np.diag([position_error_m, position_error_m, BAROMETER_ERROR_M / 2])
        position_jacobian_m[:, 3] = pose.velocity_m_s * pose.timing_error_s
        sin_yaw, cos_yaw = math.sin(yaw_rad := math.radians(capture.yaw_deg or 0)), math.cos(yaw_rad)
        tilt_rad, heading_rad = map(self._get_angle_error_rad, (TILT_ERROR_DEG, HEADING_ERROR_DEG))
        rotations_rad = np.array([
            pose.angular_velocity_rad_s * pose.timing_error_s,
            (tilt_rad * cos_yaw, -tilt_rad * sin_yaw, 0),
            (tilt_rad * sin_yaw, tilt_rad * cos_yaw, 0),
            (0, 0, heading_rad),
        ])  # fmt: skip
        east, north, up = ray
        radial = axes[:, :2] @ tangent * (ray @ axes[:, 2])
        radial -= ray * (ray @ radial)
        ray_jacobian = np.zeros((3, 9))
        ray_jacobian[:, 3:7] = np.array([(0, up, -north), (-up, 0, east), (north, -east, 0)]) @ rotations_rad.T
        ray_jacobian[:, 7] = radial * self.intrinsics.focal_error
        ray_jacobian[:, 8] = radial * self.intrinsics.distortion_error * (tangent @ tangent)
        # A stale fix or attitude is wrong by a different amount in each frame.
        position_noise_m = math.hypot(
            POSITION_NOISE_M,
            capture.position_error_m / 2,
            0 if pose.elevation_m else UNKNOWN_CLIMB_M,
            *TIMING_NOISE_S * pose.velocity_m_s,
        )
        angle_noise_rad = math.hypot(
            math.radians(ANGLE_NOISE_DEG),
            math.radians(capture.attitude_error_deg) / 2,
            pixel_angle_rad,
            *TIMING_NOISE_S * pose.angular_velocity_rad_s,
        )
        return Observation(
            pose, ray, position_jacobian_m, ray_jacobian, position_noise_m, angle_noise_rad, pixel_angle_rad
        )

    def compute_range_prior(self, ray: Array, source_id: int) -> RangePrior:
        """Return the distribution of the range along the unit `ray`, ignoring the ground point from `source_id`."""
        (beam_range_m,), (beam_error_m,) = self._compute_beam_ranges(ray[None])
        if math.isfinite(beam_range_m):
            return _add_outliers(
                RangePrior(np.array([beam_range_m]), np.array([beam_error_m]), np.ones(1), ray[None], RANGEFINDER), ray
            )
        surface = self.ground.get_surface_without(source_id)
        profile = surface.compute_profile(ray[None])
        (ranges_m,) = intersect_profile(profile, ray[None], _Z_SCORES)
        if not (hit_mask := (ranges_m > 0) & np.isfinite(ranges_m)).any():
            return create_unknown_range_prior(ray)
        # Ground above the camera is impossible, but ground that the ray misses lies somewhere beyond.
        weights = _Z_WEIGHTS[hit_mask] / _Z_WEIGHTS[ranges_m > 0].sum()
        ranges_m = ranges_m[hit_mask]
        # The smaller gap is used, because the larger may be the shadow of a ridge.
        gaps_m = np.diff(ranges_m, prepend=-np.inf, append=np.inf)
        errors_m = np.minimum(np.minimum(gaps_m[1:], gaps_m[:-1]), ranges_m) / 2
        (method,) = _get_methods(profile, ranges_m[weights.argmax(), None])
        normals = surface.compute_normals(ranges_m[:, None] * ray[:2])
        return _add_outliers(RangePrior(ranges_m, errors_m, weights, normals, str(method)), ray)

    def _compute_rays(self, pixels: Array) -> tuple[Array, Array, Array]:
        """Return the N x 3 unit rays, N x 2 normalised image coordinates and N angular sizes of `pixels`."""
        pixels = np.asarray(pixels, float)
        tangents = self.intrinsics.unproject_pixels(
            np.concatenate([pixels, np.add(pixels, (1, 0)), np.add(pixels, (0, 1))])
        )
        rays = tangents @ self.pose.optical_axes[:, :2].T + self.pose.optical_axes[:, 2]
        rays = (rays / np.linalg.norm(rays, axis=1, keepdims=True)).reshape(3, -1, 3)
        return rays[0], tangents[: len(pixels)], np.linalg.norm(rays[1:] - rays[0], axis=2).mean(axis=0)

    def _compute_beam_ranges(self, rays: Array) -> tuple[Array, Array]:
        """Return the laser's range and its standard deviation for each of N x 3 `rays`; NaN outside the beam."""
        axis, range_m = self.pose.optical_axes[:, 2], max(self.pose.capture.range_m or 0, 0) or math.nan
        offsets_m = range_m * np.linalg.norm(rays - axis, axis=1)
        # On level ground, the range changes by the cotangent of the depression for each metre across the beam.
        cotangent = math.hypot(*axis[:2]) / max(abs(axis[2]), 0.2)
        errors_m = np.hypot(BEAM_RANGE_ERROR_M, (offsets_m + range_m * self.intrinsics.boresight_error_rad) * cotangent)
        return np.where(offsets_m < BEAM_RADIUS_M + BEAM_RADIUS_RAD * range_m, range_m, np.nan), errors_m

    def _compute_lens_errors(self, tangents: Array) -> Array:
        """Return the angular standard deviation in radians due to the lens, at N x 2 normalised image coordinates."""
        radii = np.linalg.norm(tangents, axis=1)
        return radii * np.hypot(self.intrinsics.focal_error, self.intrinsics.distortion_error * radii**2)

    def _get_angle_error_rad(self, base_error_deg: float) -> float:
        error_rad = math.radians(math.hypot(base_error_deg, self.pose.capture.attitude_error_deg))
        return math.hypot(error_rad, self.intrinsics.boresight_error_rad)


def create_unknown_range_prior(ray: Array) -> RangePrior:
    """Create a log-uniform distribution of the range along the unit `ray`."""
    return _add_outliers(RangePrior(np.zeros(0), np.zeros(0), np.zeros(0), np.zeros((0, 3)), ""), ray)


def _get_methods(profile: GroundProfile, ranges_m: Array) -> Array:
    """Return the source of the ground's elevation at one range on each ray of `profile`."""
    indices = np.searchsorted(profile.ranges_m, ranges_m).clip(0, len(profile.ranges_m) - 1)
    return profile.methods[np.arange(len(indices)), indices]


def _add_outliers(prior: RangePrior, ray: Array) -> RangePrior:
    """Add log-uniform components at all ranges. Those beyond `prior` also share the weight that it lacks from 1."""
    far_mask = min(prior.ranges_m.max(initial=0), MAX_RANGE_M - 1) < _OUTLIER_RANGES_M
    outlier_weight = LEVEL_GROUND_OUTLIER_WEIGHT if prior.method == LEVEL_GROUND else OUTLIER_WEIGHT
    weights = outlier_weight / len(far_mask) + far_mask * max(1 - prior.weights.sum(), 0) / far_mask.sum()
    return RangePrior(
        np.append(prior.ranges_m, _OUTLIER_RANGES_M),
        np.append(prior.errors_m, 0.2 * _OUTLIER_RANGES_M),
        np.append(prior.weights, weights) / (1 + outlier_weight),
        np.vstack([prior.normals, np.tile(ray, (len(weights), 1))]),
        prior.method,
    )
