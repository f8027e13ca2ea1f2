"""Estimation of a target's position and velocity at its newest observation, by a Gaussian-sum smoother.

The target lies on the newest ray. For each component of the range prior, and for a still and a walking motion model,
the distances by which the earlier rays miss it are jointly Gaussian with its error. Conditioning on them triangulates a
still target, cancels biases between opposite views, and gives a moving target's velocity.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from misfit_ros.frames import Array
from misfit_ros.geolocation.projection import Observation, RangePrior
from misfit_ros.geolocation.surfaces import TRIANGULATION

MAX_KEYFRAME_COUNT = 6
WALKING_PROBABILITY, WALKING_SPEED_ERROR_M_S, WALKING_TIME_CONSTANT_S = 0.4, 1.2, 30.0
"""The walking model's prior probability. Its velocity on each axis is an Ornstein-Uhlenbeck process."""
STILL_DIFFUSION_M2_S = 0.01
"""Process noise of the still model, as the growth of the position's variance per second."""
CONSTANT_BIAS_FRACTION, BIAS_TIME_CONSTANT_S = 0.5, 60.0
"""The fraction of each slow error's variance that is constant, and the correlation time of the remainder."""
MIN_BASELINE_M, MIN_INCIDENCE = 5.0, 0.1
"""Minimum camera displacement for triangulation, and minimum sine of the angle between a ray and the ground."""
TRIANGULATION_GAIN = 0.6
"""A range counts as triangulated if its spread is below this fraction of the prior's."""
_REJECTION_LOG_WEIGHT = 1e4
_WALKING_AXIS_VARIANCES = np.array([1, 1, 0.2**2])
_SAMPLE_INDICES = np.arange(100) + 0.5
_NORMAL_SAMPLES = np.sqrt(-2 * np.log(_SAMPLE_INDICES / 100)) * np.array(
    [np.cos(2.39996 * _SAMPLE_INDICES), np.sin(2.39996 * _SAMPLE_INDICES)]
)
"""2 x 100 quasi-random samples of a standard bivariate normal distribution, on a golden-angle spiral."""


@dataclass(frozen=True, eq=False)
class TargetEstimate:
    """A target's state at its newest observation."""

    offset_m: Array
    """Metres east, north and up from the camera."""
    error_m: float
    """Horizontal radius that contains the target with 95% probability."""
    range_error_m: float
    """Standard deviation of the range, from its central 90% interval."""
    velocity_m_s: Array | None
    """East and north velocity; None unless it differs significantly from zero."""
    method: str
    """The main source of the range; empty if there is none."""
    is_range_improved: bool
    """Whether these observations triangulated the range, as opposed to inheriting it from the prior."""


class _Mixture(NamedTuple):
    """M motion models x R range components of the state: three position coordinates, then two of velocity."""

    weights: Array
    means: Array
    covariances: Array


def estimate_target(observations: Sequence[Observation], prior: RangePrior, can_move: bool = True) -> TargetEstimate:
    """Estimate a target from its `observations` in one flight, oldest first. `prior` is for the newest one's ray."""
    ray = observations[-1].ray
    initial, posterior = _compute_mixtures(observations, prior, can_move)
    weights, means, _ = posterior
    component_weights = weights.sum(axis=0) + 1e-300
    component_means = (weights[..., None] * means).sum(axis=0) / component_weights[:, None]
    # The median component is used, because a few distant ones would dominate a mean.
    order = np.argsort(component_means[:, :3] @ ray)
    median_index = order[np.searchsorted(np.cumsum(component_weights[order]), 0.5)]
    offset_m, range_error_m = component_means[median_index, :3], _compute_range_error(posterior, ray)
    is_triangulated = (
        posterior is not initial
        and range_error_m < TRIANGULATION_GAIN * _compute_range_error(initial, ray)
        and range_error_m < 0.25 * offset_m @ ray
    )
    return TargetEstimate(
        offset_m,
        _compute_error_radius(posterior, offset_m[:2]),
        range_error_m,
        _get_significant_velocity(posterior, median_index),
        TRIANGULATION if is_triangulated else prior.method,
        bool(is_triangulated),
    )


def select_keyframes(observations: Sequence[Observation]) -> list[int]:
    """Return the indices of at most MAX_KEYFRAME_COUNT `observations`, whose spacing grows with their age.

    The newest and oldest are always kept, for the current position and the longest baseline.
    """
    indices = list(range(len(observations)))
    while len(indices) > MAX_KEYFRAME_COUNT:
        ages_s = [abs(observations[-1].pose.time_s - observations[index].pose.time_s) for index in indices]
        gaps = [(older_s + 1) / (newer_s + 1) for older_s, newer_s in zip(ages_s, ages_s[2:], strict=False)]
        del indices[1 + gaps.index(min(gaps))]
    return indices


def _compute_mixtures(
    observations: Sequence[Observation], prior: RangePrior, can_move: bool
) -> tuple[_Mixture, _Mixture]:
    """Return the state's distribution from the newest observation alone, and from all of them."""
    pose, ray, count = observations[-1].pose, observations[-1].ray, len(observations)
    poses = [observation.pose for observation in observations]
    cameras_m = np.column_stack([
        pose.convert_ecef_to_enu(np.array([other.ecef_m for other in poses])),
        [other.elevation_m - pose.elevation_m for other in poses],
    ])  # fmt: skip
    ages_s = np.abs([pose.time_s - other.time_s for other in poses])
    points_m = prior.ranges_m[:, None] * ray
    sight_lines_m = points_m[:, None] - cameras_m
    ray_covariances = _compute_ray_covariances(observations, np.linalg.norm(sight_lines_m, axis=2), ages_s)

    # An error of the newest ray moves the target along the ground, whose normal determines how far.
    incidences = prior.normals @ ray
    incidences = np.copysign(np.maximum(np.abs(incidences), MIN_INCIDENCE), incidences)
    slides = np.eye(3) - ray[:, None] * (prior.normals / incidences[:, None])[:, None]
    range_variances = prior.errors_m[:, None, None] ** 2
    means, covariances = np.zeros((1, len(points_m), 5)), np.zeros((1, len(points_m), 5, 5))
    means[..., :3] = points_m
    covariances[..., :3, :3] = slides @ ray_covariances[:, -3:, -3:] @ slides.transpose(0, 2, 1)
    covariances[..., :3, :3] += range_variances * np.outer(ray, ray)
    initial = _Mixture(prior.weights[None], means, covariances)
    if count == 1:
        return initial, initial

    # Each earlier ray gives two residuals, perpendicular to it.
    bases = np.linalg.svd(np.array([observation.ray for observation in observations[:-1]])[:, None])[2][:, 1:]
    stacked_bases = bases.reshape(-1, 3)
    block_bases = (np.eye(count - 1)[:, None, :, None] * bases[:, :, None]).reshape(2 * count - 2, -1)
    residuals_m = (bases @ sight_lines_m[:, :-1, :, None]).reshape(len(points_m), -1)
    jacobians = np.concatenate(
        [np.broadcast_to(block_bases, (len(points_m), *block_bases.shape)), -stacked_bases @ slides], axis=2
    )
    # Without parallax the range keeps its prior, and is not traded against a walker's speed.
    has_parallax = np.linalg.norm(cameras_m, axis=1).max() >= MIN_BASELINE_M
    range_jacobian = -stacked_bases @ ray * has_parallax
    projected = jacobians @ ray_covariances
    motion_covariances, velocity_covariances = _compute_motion_covariances(ages_s[:-1], stacked_bases, can_move)
    innovations = projected @ jacobians.transpose(0, 2, 1) + range_variances * np.outer(range_jacobian, range_jacobian)
    innovations = innovations + motion_covariances[:, None]

    # Columns: the cross-covariance with the five state variables, then the residuals, then the range Jacobian.
    columns = np.empty((*innovations.shape[:3], 7))
    columns[..., :3] = projected[..., -3:] @ slides.transpose(0, 2, 1) + range_variances * np.outer(range_jacobian, ray)
    columns[..., 3:5], columns[..., 5], columns[..., 6] = velocity_covariances[:, None], residuals_m, range_jacobian
    products = columns.swapaxes(2, 3) @ np.linalg.solve(innovations, columns)
    covariances = covariances - products[..., :5, :5]
    covariances[1:, :, 3:, 3:] += WALKING_SPEED_ERROR_M_S**2 * np.eye(2)

    # The determinant's dependence on the range is left out of the likelihood. It rewards the range at which the assumed
    # noise is closest to the actual noise, which is no evidence of the range.
    range_log_factors = 0.5 * np.log((1 - prior.errors_m**2 * products[..., 6, 6]).clip(1e-12))
    log_weights = np.log(prior.weights + 1e-300) - 0.5 * products[..., 5, 5] + range_log_factors
    # A component is linearised at its own range. Without this limit, one could collapse onto a hovering camera, where
    # all rays meet.
    means = means + products[..., :5, 5]
    log_weights -= _REJECTION_LOG_WEIGHT * (means[..., :3] @ ray < prior.ranges_m / 2)
    best_index = log_weights.max(axis=0).argmax()
    model_log_factors = -0.5 * np.linalg.slogdet(innovations[:, best_index])[1] - range_log_factors[:, best_index]
    model_log_factors += np.log([1 - WALKING_PROBABILITY, WALKING_PROBABILITY][: len(innovations)])
    log_weights += model_log_factors[:, None]
    # A walker's likelihood does keep the Jacobian from displacement to angle, or a nearer and slower one would win.
    displacement_variance = motion_covariances[-1].diagonal().max()
    log_jacobians = -np.log(observations[-1].angle_noise_rad ** 2 + displacement_variance / prior.ranges_m**2)
    log_weights[1:] += log_jacobians - log_jacobians[best_index]
    if not has_parallax:
        log_weights += np.log(prior.weights + 1e-300) - np.logaddexp.reduce(log_weights, axis=0)
    weights = np.exp(log_weights - log_weights.max())
    return initial, _Mixture(weights / weights.sum(), means, covariances)


def _compute_ray_covariances(observations: Sequence[Observation], distances_m: Array, ages_s: Array) -> Array:
    """Return the R x 3K x 3K covariance of the errors of K rays, at R x K `distances_m` along them."""
    position_jacobians_m = np.array([observation.position_jacobian_m for observation in observations])
    ray_jacobians = np.array([observation.ray_jacobian for observation in observations])
    jacobians_m = position_jacobians_m + distances_m[..., None, None] * ray_jacobians
    jacobians_m = jacobians_m.reshape(len(distances_m), 3 * len(observations), -1)
    intervals = (ages_s[:, None] - ages_s) / BIAS_TIME_CONSTANT_S
    correlations = CONSTANT_BIAS_FRACTION + (1 - CONSTANT_BIAS_FRACTION) * np.exp(-(intervals**2))
    covariances = jacobians_m @ jacobians_m.transpose(0, 2, 1) * correlations.repeat(3, 0).repeat(3, 1)
    position_noise_m, angle_noise_rad = np.array(
        [(each.position_noise_m, each.angle_noise_rad) for each in observations]
    ).T
    diagonal = np.arange(3 * len(observations))
    covariances[:, diagonal, diagonal] += (position_noise_m**2 + (angle_noise_rad * distances_m) ** 2).repeat(3, 1)
    return covariances


def _compute_motion_covariances(ages_s: Array, bases: Array, can_move: bool) -> tuple[Array, Array]:
    """Return each motion model's covariance of the 2K residuals, and their 2K x 2 covariance with the velocity.

    `ages_s` holds the ages of K rays, and `bases` the 2K x 3 directions of their residuals. The still model is first.
    """
    ages_s = ages_s.repeat(2)
    axis_products = bases * _WALKING_AXIS_VARIANCES @ bases.T
    still = STILL_DIFFUSION_M2_S * np.minimum(ages_s[:, None], ages_s) * axis_products
    if not can_move:
        return still[None], np.zeros((1, len(bases), 2))
    scale = WALKING_SPEED_ERROR_M_S**2 * WALKING_TIME_CONSTANT_S

    def compute_half_variance(interval_s: Array) -> Array:
        return scale * (interval_s + WALKING_TIME_CONSTANT_S * np.expm1(-interval_s / WALKING_TIME_CONSTANT_S))

    half_variances = compute_half_variance(ages_s)
    walking = half_variances[:, None] + half_variances - compute_half_variance(np.abs(ages_s[:, None] - ages_s))
    with_velocity = -scale * np.expm1(-ages_s / WALKING_TIME_CONSTANT_S)[:, None] * bases[:, :2]
    return np.array([still, still + walking * axis_products]), np.array([0 * with_velocity, with_velocity])


def _compute_quantiles(values: Array, component_weights: Array, probabilities: Sequence[float]) -> Array:
    """Return quantiles of C x N `values`, whose rows are equally many samples from C weighted components."""
    order = np.argsort(values, axis=None)
    cumulative = np.cumsum(component_weights[order // values.shape[1]])
    return values.ravel()[order[np.searchsorted(cumulative, cumulative[-1] * np.array(probabilities))]]


def _select_components(mixture: _Mixture) -> _Mixture:
    """Flatten `mixture`, without the components of negligible weight."""
    keep_mask = mixture.weights > 5e-4
    return _Mixture(*(values[keep_mask] for values in mixture))


def _compute_range_error(mixture: _Mixture, ray: Array) -> float:
    weights, means, covariances = _select_components(mixture)
    errors_m = np.sqrt((covariances[:, :3, :3] @ ray @ ray).clip(0))
    ranges_m = (means[:, :3] @ ray)[:, None] + errors_m[:, None] * _NORMAL_SAMPLES[0, 1::3]
    near_m, far_m = _compute_quantiles(ranges_m, weights, (0.05, 0.95))
    return float(far_m - near_m) / 3.29


def _compute_error_radius(mixture: _Mixture, centre_m: Array) -> float:
    """Return the radius of the circle around the east-north `centre_m` that contains 95% of `mixture`."""
    weights, means, covariances = _select_components(mixture)
    variances, axes = np.linalg.eigh(covariances[:, :2, :2])
    samples_m = (means[:, :2] - centre_m)[..., None] + axes * np.sqrt(variances.clip(0))[:, None] @ _NORMAL_SAMPLES
    return float(_compute_quantiles(np.linalg.norm(samples_m, axis=1), weights, (0.95,))[0])


def _get_significant_velocity(mixture: _Mixture, component_index: int) -> Array | None:
    """Return the walking model's velocity, if that model is probable and the speed exceeds 1.5 standard deviations."""
    if mixture.weights[1:].sum() < 0.9:
        return None
    velocity_m_s = mixture.means[1, component_index, 3:]
    variance = velocity_m_s @ mixture.covariances[1, component_index, 3:, 3:] @ velocity_m_s
    return velocity_m_s if velocity_m_s @ velocity_m_s > 1.5 * math.sqrt(max(variance, 0)) else None
