"""Conversion of per-frame `Capture` metadata to messages on the node's navigation topics."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from misfit_ros.frames import CAMERA_INFO_TOPICS, SECOND_NS, Camera, Capture, Frame, Size
from misfit_ros.geolocation.attitude import LINK_FROM_OPTICAL, compute_optical_axes, convert_matrix_to_quaternion
from misfit_ros.geolocation.autopilots import standard
from misfit_ros.geolocation.coordinates import EnuOrigin
from misfit_ros.recordings.bags.messages import CAMERA_INFO_TYPE, create_stamped_message, load_typestore
from misfit_ros.settings.groups import GroundSettings

MAX_CLOCK_DIFFERENCE_NS = SECOND_NS // 4
"""Largest difference in stamp minus arrival time at which both cameras' frames may share one series of fixes."""
RTK_ERROR_M = 0.02


class TelemetryEncoder:
    """Encodes frames' `Capture` metadata as the ROS messages that `NavigationBuffer` accepts."""

    def __init__(self) -> None:
        self._initial_focal_lengths: dict[Camera, float] = {}
        self._zoom_changed: dict[Camera, bool] = {}
        self._origin: EnuOrigin | None = None
        self._last_visible_times_ns: tuple[int, int] | None = None
        """The stamp and arrival time of the last visible frame."""

    def encode_capture(self, frame: Frame, image_size: Size) -> Iterator[tuple[str, Any]]:
        """Yield (node input topic, message) for the frame's CameraInfo, position fix, height and pose, where known.

        Yields nothing if the capture has no position. A thermal frame that the last visible frame covers does not
        repeat the fix or pose. CameraInfo keeps the initial focal length, so the pose is omitted while either camera's
        zoom differs from it.
        """
        capture = frame.capture
        if capture.latitude_deg is None or capture.longitude_deg is None:
            return
        self._origin = self._origin or EnuOrigin(capture.latitude_deg, capture.longitude_deg)
        if capture.focal_length:
            initial_focal_length = self._initial_focal_lengths.setdefault(frame.camera, capture.focal_length)
            self._zoom_changed[frame.camera] = capture.focal_length != initial_focal_length
            yield CAMERA_INFO_TOPICS[frame.camera], _build_camera_info(frame, image_size, initial_focal_length)
        if frame.camera is Camera.VISIBLE:
            self._last_visible_times_ns = frame.stamp_ns, frame.arrival_ns
        elif self._is_covered_by_visible(frame):
            return
        yield standard.FIX_TOPIC, _build_fix(frame)
        if capture.height_m is not None:
            yield standard.HEIGHT_TOPIC, load_typestore().types[standard.FLOAT_TYPES[0]](capture.height_m)
        if capture.yaw_deg is not None and capture.pitch_deg and not any(self._zoom_changed.values()):
            pose = _build_pose(capture, self._origin)
            world_frame = GroundSettings().world_frame
            yield standard.POSE_TOPIC, create_stamped_message(standard.POSE_TYPE, frame.stamp_ns, world_frame, pose)

    def _is_covered_by_visible(self, thermal: Frame) -> bool:
        """Return whether the last visible frame has the same stamp as `thermal`, or is recent and on another clock."""
        if not self._last_visible_times_ns:
            return False
        stamp_interval_ns = thermal.stamp_ns - self._last_visible_times_ns[0]
        arrival_interval_ns = thermal.arrival_ns - self._last_visible_times_ns[1]
        is_other_clock = abs(stamp_interval_ns - arrival_interval_ns) > MAX_CLOCK_DIFFERENCE_NS
        return not stamp_interval_ns or (is_other_clock and arrival_interval_ns < SECOND_NS)


def _build_fix(frame: Frame) -> Any:
    """Build the NavSatFix for the frame's capture, with a frame ID that states the altitude's datum."""
    capture = frame.capture
    status = standard.STATUS_GBAS_FIX if capture.has_rtk_fix else 0
    error_m = max(capture.position_error_m, RTK_ERROR_M * capture.has_rtk_fix)
    return create_stamped_message(
        standard.FIX_TYPE,
        frame.stamp_ns,
        standard.DATUM_FRAME_IDS[capture.altitude_datum],
        load_typestore().types["sensor_msgs/msg/NavSatStatus"](status=status, service=1),
        capture.latitude_deg,
        capture.longitude_deg,
        math.nan if capture.altitude_m is None else capture.altitude_m,
        np.eye(3).ravel() * error_m**2,
        int(bool(error_m)),
    )


def _build_pose(capture: Capture, origin: EnuOrigin) -> Any:
    """Build the camera link's geometry_msgs/Pose in the east-north-up frame at `origin`."""
    types = load_typestore().types
    axes = compute_optical_axes(capture.yaw_deg or 0, capture.pitch_deg or 0, capture.roll_deg or 0)
    orientation = types["geometry_msgs/msg/Quaternion"](*convert_matrix_to_quaternion(axes @ LINK_FROM_OPTICAL.T))
    position = *origin.convert_to_enu(capture.latitude_deg, capture.longitude_deg).tolist(), capture.height_m or 0
    return types["geometry_msgs/msg/Pose"](types["geometry_msgs/msg/Point"](*position), orientation)


def _build_camera_info(frame: Frame, image_size: Size, focal_length: float) -> Any:
    """Build a distortion-free pinhole CameraInfo. `focal_length` is in image widths."""
    (width, height), focal_px = image_size, focal_length * image_size[0]
    projection = np.array([[focal_px, 0, (width - 1) / 2, 0], [0, focal_px, (height - 1) / 2, 0], [0, 0, 1, 0]])
    full_image_roi = load_typestore().types["sensor_msgs/msg/RegionOfInterest"](0, 0, 0, 0, False)
    matrices = np.zeros(5), projection[:, :3].ravel(), np.eye(3).ravel(), projection.ravel()
    return create_stamped_message(
        CAMERA_INFO_TYPE, frame.stamp_ns, frame.frame_id, height, width, "plumb_bob", *matrices, 0, 0, full_image_roi
    )
