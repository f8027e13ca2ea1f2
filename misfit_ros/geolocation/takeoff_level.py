"""Estimation of the height above take-off from z in a local frame, whose zero REP 105 leaves to the application."""

import math

from misfit_ros.frames import SECOND_NS

GROUND_TOLERANCE_M = 3.0
REST_TOLERANCE_M, MIN_REST_NS, MIN_CLIMB_M = 0.5, 2 * SECOND_NS, 10.0
"""An aircraft that starts within this tolerance for this long, and then climbs this far, may have taken off."""
INFERRED_LEVEL_ERROR_M = 15.0
"""Standard deviation of such a take-off level, which may have been a hover."""
MAX_HEIGHT_M, TYPICAL_MAX_HEIGHT_M = 500.0, 150.0
SAME_ALTITUDE_TOLERANCE_M, MAX_GEOID_SEPARATION_M = 10.0, 110.0


class TakeoffLevelEstimator:
    """Accepts zero as the take-off level, unless the flight shows that it is sea level or some other level."""

    def __init__(self) -> None:
        self._min_z_m, self._max_z_m = math.inf, -math.inf
        self._first_sample: tuple[int, float] | None = None
        self._rest_z_m: float | None = None
        """The first sample's z, if the aircraft stayed there for MIN_REST_NS."""
        self._initial_position_m: tuple[float, float] = 0.0, 0.0
        self._has_moved = False

    def add_position(self, time_ns: int, east_m: float, north_m: float, z_m: float) -> None:
        self._min_z_m, self._max_z_m = min(self._min_z_m, z_m), max(self._max_z_m, z_m)
        if self._first_sample is None:
            self._first_sample, self._initial_position_m = (time_ns, z_m), (east_m, north_m)
        first_ns, first_z_m = self._first_sample
        distance_m = math.dist((*self._initial_position_m, first_z_m), (east_m, north_m, z_m))
        self._has_moved |= distance_m > REST_TOLERANCE_M
        if not self._has_moved and time_ns - first_ns >= MIN_REST_NS:
            self._rest_z_m = first_z_m

    def estimate_height(self, z_m: float, altitude_m: float | None) -> tuple[float, float] | None:
        """Return the height above take-off at `z_m` and its added standard deviation, or None if it is unknown.

        `altitude_m` is the fix's altitude at the same time.
        """
        rest_z_m = self._rest_z_m
        if rest_z_m is not None and self._max_z_m < rest_z_m + MIN_CLIMB_M:
            rest_z_m = None
        if rest_z_m is not None and rest_z_m < -GROUND_TOLERANCE_M:
            return z_m - rest_z_m, GROUND_TOLERANCE_M
        if self._min_z_m <= GROUND_TOLERANCE_M:
            return z_m, 0.0
        zero_altitude_m = math.inf if altitude_m is None else abs(altitude_m - z_m)
        tolerance_m = MAX_GEOID_SEPARATION_M if self._min_z_m > TYPICAL_MAX_HEIGHT_M else SAME_ALTITUDE_TOLERANCE_M
        if zero_altitude_m < tolerance_m or self._min_z_m > MAX_HEIGHT_M:
            return None if rest_z_m is None else (z_m - rest_z_m, INFERRED_LEVEL_ERROR_M)
        # The aircraft either stood at rest_z_m or hovered that far above zero. Two standard deviations cover both.
        return (z_m, 0.0) if rest_z_m is None else (z_m - rest_z_m / 2, rest_z_m / 4)
