"""Interpolation of ROS navigation topics to each frame's position and attitude, for both the node and bags."""

import logging
import math
from collections import Counter
from dataclasses import replace
from typing import Any

from misfit_ros.frames import Array, Camera, Capture, Frame, Pair
from misfit_ros.geolocation.attitude import LINK_FROM_OPTICAL, compute_euler_angles, convert_rotvec_to_matrix
from misfit_ros.geolocation.autopilots.inputs import ALTITUDE_DATUMS, InvalidMessageError, NavigationInput, Quantity
from misfit_ros.geolocation.coordinates import EnuOrigin
from misfit_ros.geolocation.exposure_clock import ExposureClock
from misfit_ros.geolocation.takeoff_level import TakeoffLevelEstimator
from misfit_ros.geolocation.time_series import Dynamics, ExposureTime, TimeSeries
from misfit_ros.geolocation.transforms import (
    HEIGHT_DYNAMICS,
    POSE_DYNAMICS,
    Attitude,
    Position,
    TransformTree,
    interpolate_attitude,
    interpolate_position,
)
from misfit_ros.settings import Settings

log = logging.getLogger(__name__)
TF_TYPE, STATIC_TF_TOPIC = "tf2_msgs/msg/TFMessage", "/tf_static"
TF_TOPICS = "/tf", STATIC_TF_TOPIC
FIX_DYNAMICS = Dynamics(max_age_s=5.0, rate=7.0, acceleration=2.0)
BODY_DYNAMICS = Dynamics(max_age_s=1.0, rate=15.0, acceleration=30.0, moves_abruptly=True)
GIMBAL_DYNAMICS = POSE_DYNAMICS._replace(max_age_s=1.5)
"""psdk_ros2 publishes the gimbal's angles once a second by default."""
MAX_RANGE_AGE_S, MAX_RTK_STATUS_AGE_S, MAX_RTK_FIX_AGE_S = 0.2, 2.0, 0.5
MAX_STAMP_NS = 2**62
MAX_MAGNITUDE = 1e8
"""Limit on the metres in any message, which keeps the arithmetic on corrupt values finite."""
_METRES_PER_DEGREE = 111_320


class NavigationBuffer:
    """Buffer of navigation messages that supplies each frame's Capture.

    Messages are kept for at least `retention_ns`, or indefinitely if that is None.
    """

    def __init__(self, settings: Settings, retention_ns: int | None = None) -> None:
        self.rejection_counts: Counter[tuple[str, str]] = Counter()
        """The number of rejected messages for each (topic, reason)."""
        self._problems: dict[str, None] = {}
        self._settings, self._transform_tree = settings.ground, TransformTree(retention_ns)
        self._series = {quantity: TimeSeries(retention_ns) for quantity in Quantity}
        self._clock = ExposureClock(settings.sync.clock)
        self._local_takeoff_level, self._tf_takeoff_level = TakeoffLevelEstimator(), TakeoffLevelEstimator()
        self._tilt = convert_rotvec_to_matrix((0, math.radians(self._settings.camera_tilt_deg), 0))
        self._latest_anchor: tuple[EnuOrigin, Array] | None = None
        self._visible_frame_id = ""

    @property
    def world_origin(self) -> EnuOrigin | None:
        """The geodetic origin of `ground.world_frame`, from the latest frame with both a fix and a pose, or None."""
        if not (anchor := self._latest_anchor):
            return None
        return EnuOrigin(*anchor[0].convert_to_geodetic(-anchor[1]).tolist())

    def list_problems(self) -> list[str]:
        """Describe every problem so far, and every reason for which messages were rejected, with their count."""
        rejections = self.rejection_counts.items()
        return [*self._problems, *(f"{topic}: {count} rejected, because {why}" for (topic, why), count in rejections)]

    def report_problem(self, description: str) -> None:
        """Add `description` to `list_problems` and log it, unless it is already listed."""
        if description not in self._problems:
            self._problems[description] = None
            log.warning("%s", description)

    def reject_message(self, topic: str, reason: str) -> None:
        """Count an unusable message, and log the first one for each `topic` and `reason`."""
        self.rejection_counts[topic, reason] += 1
        if self.rejection_counts[topic, reason] == 1:
            log.warning("rejected a message on %s, because %s", topic, reason)

    def add_message(self, topic: str, navigation_input: NavigationInput, message: Any, arrival_ns: int) -> None:
        """Buffer an rclpy or rosbags `message` that arrived on `topic`, or reject it with its reason."""
        try:
            stamp_ns, rows = navigation_input.parse(message, self._settings)
            if not all(abs(value) < MAX_MAGNITUDE for row in rows.values() for value in row):
                raise InvalidMessageError("a value is NaN, infinite or out of range")
            if abs(stamp_ns) > MAX_STAMP_NS:
                raise InvalidMessageError("its stamp is out of range")
        except InvalidMessageError as error:
            self.reject_message(topic, str(error))
            return
        except AttributeError as error:
            self.reject_message(topic, f"this version of its type has no field {error.name}")
            return
        for quantity, row in rows.items():
            self._series[quantity].add_sample(stamp_ns, arrival_ns, row)
        if Quantity.LOCAL_POSITION in rows:
            self._local_takeoff_level.add_position(arrival_ns, *rows[Quantity.LOCAL_POSITION])

    def add_transforms(self, topic: str, message: Any, arrival_ns: int) -> None:
        """Buffer the transforms of a TFMessage, and reject each unusable one with its reason."""
        for transform in message.transforms:
            try:
                self._transform_tree.add_transform(transform, arrival_ns, topic.endswith(STATIC_TF_TOPIC))
            except InvalidMessageError as error:
                self.reject_message(topic, str(error))

    def attach_captures(self, pair: Pair) -> Pair:
        """Return `pair` with each frame's position, attitude, height and range at its time of exposure, where known.

        The time is found after the offset between the cameras' clocks is removed. Pairs must be passed in order.
        """
        if pair.visible:
            self._visible_frame_id = pair.visible.frame_id
        if not self._series[Quantity.FIX]:
            return pair
        exposure = self._clock.estimate_exposure(pair, self._series[Quantity.FIX])
        thermal_exposure = ExposureTime(
            exposure.stamp_ns + pair.skew_ns, exposure.arrival_ns + pair.skew_ns, exposure.error_s
        )
        return replace(
            pair,
            visible=pair.visible and self._attach_at_exposure(pair.visible, exposure),
            thermal=pair.thermal and self._attach_at_exposure(pair.thermal, thermal_exposure),
        )

    def attach_capture(self, frame: Frame) -> Frame:
        """Return an unpaired `frame` with its Capture, judging its clock by its own arrival time alone."""
        visible, thermal = (frame, None) if frame.camera is Camera.VISIBLE else (None, frame)
        return self.attach_captures(Pair(visible, thermal, frame.stamp_ns)).reference_frame

    def _attach_at_exposure(self, frame: Frame, exposure: ExposureTime) -> Frame:
        """Return `frame` with its Capture at `exposure`, or unchanged if there is no recent fix."""
        if not (fields := self._look_up_fix(exposure)):
            return frame
        tf_pose, attitude = self._look_up_tf_pose(frame.frame_id, exposure), None
        is_borrowed = not tf_pose and frame.camera is Camera.THERMAL
        if not tf_pose and not (attitude := self._look_up_topic_attitude(exposure)):
            tf_pose = self._look_up_tf_pose(self._visible_frame_id, exposure)
        position, takeoff_level = self._look_up_position(Quantity.LOCAL_POSITION, exposure), self._local_takeoff_level
        if tf_pose:
            attitude = tf_pose[0]
            if tf_pose[1].position_m.any():
                position, takeoff_level = tf_pose[1], self._tf_takeoff_level
                takeoff_level.add_position(exposure.arrival_ns, *position.position_m.tolist())
        if attitude:
            angles_deg = compute_euler_angles(attitude.rotation @ LINK_FROM_OPTICAL)
            fields |= dict(zip(("yaw_deg", "pitch_deg", "roll_deg"), angles_deg, strict=True))
            fields |= {"attitude_error_deg": attitude.error_deg, "attitude_borrowed": is_borrowed}
        elif self._lacks_camera_tilt():
            self.report_problem("no gimbal reports its attitude; for a fixed camera, set ground.camera_tilt_deg")
        if position:
            self._latest_anchor = EnuOrigin(fields["latitude_deg"], fields["longitude_deg"]), position.position_m[:2]
        height = self._look_up_height(exposure) or (
            position and self._infer_height(position, takeoff_level, fields["altitude_m"])
        )
        if height:
            fields["height_m"], fields["height_error_m"] = height
        if interval := self._series[Quantity.RANGE].find_interval(exposure, MAX_RANGE_AGE_S):
            fields["range_m"] = float(interval.interpolate()[0])
        return replace(frame, capture=Capture(**fields))

    def _look_up_fix(self, exposure: ExposureTime) -> dict[str, Any]:
        """Return the Capture fields for the aircraft's position; none if there is no recent fix."""
        interval = None
        if self._is_status_set(Quantity.SEPARATE_RTK_STATUS, exposure):
            interval = self._series[Quantity.SEPARATE_RTK_FIX].find_interval(exposure, MAX_RTK_FIX_AGE_S)
        is_rtk = bool(interval) or self._is_status_set(Quantity.RTK_STATUS, exposure)
        if not (interval := interval or self._series[Quantity.FIX].find_interval(exposure, FIX_DYNAMICS.max_age_s)):
            return {}
        start, end = interval.start, interval.end
        end[1] = start[1] + math.remainder(end[1] - start[1], 360)  # take the short way across the antimeridian
        latitude_deg, longitude_deg, error_m, altitude_m, has_altitude, datum_index, rtk_weight = (
            interval.interpolate().tolist()
        )
        north_deg, east_deg = end[0] - start[0], (end[1] - start[1]) * math.cos(math.radians(latitude_deg))
        motion_error_m = interval.estimate_error(
            _METRES_PER_DEGREE * math.hypot(north_deg, east_deg), FIX_DYNAMICS, exposure.error_s
        )
        has_datum = has_altitude == 1 and datum_index in (start[5], end[5])
        return {
            "latitude_deg": latitude_deg,
            "longitude_deg": math.remainder(longitude_deg, 360),
            "position_error_m": math.hypot(error_m, motion_error_m),
            "altitude_m": altitude_m if has_altitude == 1 else None,
            "altitude_datum": ALTITUDE_DATUMS[int(datum_index)] if has_datum else "",
            "has_rtk_fix": is_rtk or rtk_weight == 1,
        }

    def _lacks_camera_tilt(self) -> bool:
        """Return whether only the airframe's attitude is known, and no setting relates the camera to it."""
        has_camera_attitude = self._series[Quantity.GIMBAL_ATTITUDE] or self._series[Quantity.CAMERA_ATTITUDE]
        return bool(self._series[Quantity.BODY_ATTITUDE]) and not (
            has_camera_attitude or self._settings.camera_tilt_deg
        )

    def _is_status_set(self, quantity: Quantity, exposure: ExposureTime) -> bool:
        row = self._series[quantity].find_latest(exposure, MAX_RTK_STATUS_AGE_S)
        return row is not None and bool(row[0])

    def _look_up_topic_attitude(self, exposure: ExposureTime) -> Attitude | None:
        """Return the camera link's attitude from `camera/pose`, the airframe with a declared tilt, or the gimbal."""
        attitude = self._look_up_attitude(Quantity.CAMERA_ATTITUDE, POSE_DYNAMICS, exposure)
        if not attitude and self._settings.camera_tilt_deg and self._series[Quantity.BODY_ATTITUDE]:
            attitude = self._look_up_attitude(Quantity.BODY_ATTITUDE, BODY_DYNAMICS, exposure)
        elif not attitude:
            return self._look_up_gimbal_attitude(exposure)
        return attitude and attitude._replace(rotation=attitude.rotation @ self._tilt)

    def _look_up_gimbal_attitude(self, exposure: ExposureTime) -> Attitude | None:
        if not (interval := self._series[Quantity.GIMBAL_ATTITUDE].find_interval(exposure, GIMBAL_DYNAMICS.max_age_s)):
            return None
        heading_error_deg = 0.0
        if relative_rows := [row for row in (interval.start, interval.end) if row[9]]:
            if not (body := self._look_up_attitude(Quantity.BODY_ATTITUDE, BODY_DYNAMICS, exposure)):
                self.report_problem("the gimbal's yaw is relative to the airframe, whose attitude is missing or stale")
                return None
            heading_rad, heading_error_deg = math.atan2(body.rotation[0, 0], body.rotation[1, 0]), body.error_deg
            for row in relative_rows:
                row[:9] = (convert_rotvec_to_matrix((0, 0, -heading_rad)) @ row[:9].reshape(3, 3)).ravel()
        rotation, error_deg = interpolate_attitude(interval, GIMBAL_DYNAMICS, exposure.error_s)
        return Attitude(rotation, math.hypot(error_deg, heading_error_deg))

    def _look_up_attitude(self, quantity: Quantity, dynamics: Dynamics, exposure: ExposureTime) -> Attitude | None:
        interval = self._series[quantity].find_interval(exposure, dynamics.max_age_s)
        return interval and interpolate_attitude(interval, dynamics, exposure.error_s)

    def _look_up_position(self, quantity: Quantity, exposure: ExposureTime) -> Position | None:
        interval = self._series[quantity].find_interval(exposure, HEIGHT_DYNAMICS.max_age_s)
        return interval and interpolate_position(interval, exposure.error_s)

    def _look_up_height(self, exposure: ExposureTime) -> tuple[float, float] | None:
        """Return the height above take-off that the autopilot states, and its added standard deviation."""
        if height := self._look_up_position(Quantity.HEIGHT, exposure):
            return float(height.position_m[0]), height.height_error_m
        home_altitude_m = self._series[Quantity.HOME_ALTITUDE].find_latest(exposure)
        if home_altitude_m is not None and (altitude := self._look_up_position(Quantity.ALTITUDE, exposure)):
            return float(altitude.position_m[0] - home_altitude_m[0]), altitude.height_error_m
        return None

    def _infer_height(
        self, position: Position, takeoff_level: TakeoffLevelEstimator, altitude_m: float | None
    ) -> tuple[float, float] | None:
        """Return the height above take-off from a local position's z, which is 0 if unknown, and its error."""
        if not (z_m := float(position.position_m[2])):
            return None
        if not (height := takeoff_level.estimate_height(z_m, altitude_m)):
            self.report_problem(
                f"z in {self._settings.world_frame} is an altitude, not a height above take-off. "
                "Publish that height on gps/height, or give ground.terrain"
            )
            return None
        return height[0], math.hypot(height[1], position.height_error_m)

    def _look_up_tf_pose(self, frame_id: str, exposure: ExposureTime) -> tuple[Attitude, Position] | None:
        """Return the world pose of the camera link that `frame_id` belongs to, from tf, or None.

        Following REP 103, a name that contains `optical` has axes right, down and forward, and one that ends in `link`
        has axes forward, left and up. Any other name is ambiguous and gives None.
        """
        if not (pose := self._transform_tree.look_up_pose(frame_id, self._settings.world_frame, exposure)):
            return None
        if "optical" in frame_id:
            return pose[0]._replace(rotation=pose[0].rotation @ LINK_FROM_OPTICAL.T), pose[1]
        if not frame_id.endswith("link"):
            self.report_problem(
                f"tf frame {frame_id} is not used: only a name with `optical` or ending in `link` has known axes"
            )
            return None
        return pose
