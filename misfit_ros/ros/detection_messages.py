"""Builders for detection messages: this package's HotSpotArray and Alert, and standard types for other software."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from sensor_msgs.msg import NavSatFix, NavSatStatus
from std_msgs.msg import Header

from misfit_ros.geolocation import Bearing, GeoPosition
from misfit_ros.geolocation.coordinates import EnuOrigin
from misfit_ros.hot_spots import HotSpot
from misfit_ros.pipeline import Result
from misfit_ros.ros.messages import build_jpeg_message, build_time_message, load_message_type

CLASS_ID = "person"
RADIUS_95_SIGMAS = 2.45
"""The radius that contains 95% of a circular 2D Gaussian, in standard deviations."""


def build_hot_spots_message(result: Result, header: Header) -> Any:
    coverage = result.coverage
    return _create_message(
        "misfit_ros/HotSpotArray",
        header=header,
        hot_spots=list(map(_build_hot_spot_message, result.hot_spots)),
        searched=result.searched,
        visible_searched=result.visible_searched,
        aligned=result.aligned,
        thermal_frames=coverage.thermal_frames,
        frames_not_searched=coverage.skipped_count,
        not_searched_reason=coverage.recent_miss.value if coverage.recent_miss else "",
    )


def build_alert_message(hot_spot: HotSpot, crop_jpeg: bytes, header: Header, *, is_retraction: bool = False) -> Any:
    """Build the Alert for `hot_spot`, or its retraction, with the MGRS position and `crop_jpeg`."""
    return _create_message(
        "misfit_ros/Alert",
        header=header,
        hot_spot=_build_hot_spot_message(hot_spot),
        mgrs=hot_spot.place.mgrs if hot_spot.place else "",
        crop=build_jpeg_message(crop_jpeg, header),
        retracted=is_retraction,
    )


def build_detections_message(result: Result, header: Header) -> Any:
    message = _create_message("vision_msgs/Detection2DArray", header=header)
    for hot_spot in result.hot_spots:
        hypothesis = _create_message("vision_msgs/ObjectHypothesisWithPose")
        hypothesis.hypothesis.class_id, hypothesis.hypothesis.score = CLASS_ID, float(hot_spot.score)
        detection = _create_message(
            "vision_msgs/Detection2D", header=header, id=str(hot_spot.track_id), results=[hypothesis]
        )
        box = detection.bbox
        box.center.position.x, box.center.position.y = (
            (hot_spot.left + hot_spot.right) / 2,
            (hot_spot.top + hot_spot.bottom) / 2,
        )
        box.size_x, box.size_y = hot_spot.right - hot_spot.left, hot_spot.bottom - hot_spot.top
        message.detections.append(detection)
    return message


def build_target_message(target_id: int, position: GeoPosition | None, header: Header) -> NavSatFix:
    """Build a NavSatFix for a target. The type has no ID field, so `frame_id` is `target_<target_id>`.

    The stamp is the time at which the position held.
    A `position` of None retracts the target: the status is STATUS_NO_FIX and the coordinates are NaN.
    """
    fix = NavSatFix(latitude=math.nan, longitude=math.nan, altitude=math.nan)
    stamp = build_time_message(position.stamp_ns) if position and position.stamp_ns else header.stamp
    fix.header = Header(stamp=stamp, frame_id=f"target_{target_id}")
    fix.status.status = NavSatStatus.STATUS_FIX if position else NavSatStatus.STATUS_NO_FIX
    if position:
        fix.latitude, fix.longitude = position.latitude_deg, position.longitude_deg
        fix.position_covariance = np.diag([1.0, 1, 0]).ravel() * (position.error_m / RADIUS_95_SIGMAS) ** 2
        fix.position_covariance_type = NavSatFix.COVARIANCE_TYPE_APPROXIMATED
    return fix


def build_markers_message(positions: Mapping[int, GeoPosition | None], origin: EnuOrigin, header: Header) -> Any:
    """Build a MarkerArray with an error disc and an ID label for each target in `positions`.

    `positions` is keyed by target ID, and None deletes that target's markers. `origin` is the geodetic origin of the
    frame that `header` names.
    """
    message = _create_message("visualization_msgs/MarkerArray")
    for target_id, position in positions.items():
        disc, label = (
            _create_message("visualization_msgs/Marker", header=header, ns=namespace, id=target_id)
            for namespace in ("error", "number")
        )
        message.markers += [disc, label]
        if position is None:
            disc.action = label.action = disc.DELETE
            continue
        disc.type, disc.color.a = disc.CYLINDER, 0.3
        disc.scale.x, disc.scale.y, disc.scale.z = 2 * position.error_m, 2 * position.error_m, 0.1
        label.type, label.color.a = label.TEXT_VIEW_FACING, 1.0
        label.text, label.scale.z, label.pose.position.z = f"#{target_id}", 2.0, 2.0
        east_m, north_m = origin.convert_to_enu(position.latitude_deg, position.longitude_deg).tolist()
        for marker in (disc, label):
            marker.pose.position.x, marker.pose.position.y = east_m, north_m
            marker.color.g = marker.color.b = 1.0
    return message


def _build_hot_spot_message(hot_spot: HotSpot) -> Any:
    """Convert `hot_spot` to its message, with NaN for each unknown value."""
    position = hot_spot.place or GeoPosition(math.nan, math.nan, math.nan, "")
    bearing = hot_spot.bearing or Bearing(math.nan, math.nan, math.nan, math.nan)
    optional_values = {
        "temperature_c": hot_spot.temperature_c,
        "size_m": hot_spot.size_m,
        "speed_m_s": position.speed_m_s,
        "course_deg": position.course_deg,
    }
    return _create_message(
        "misfit_ros/HotSpot",
        track_id=int(hot_spot.track_id),
        target_id=int(hot_spot.target_id),
        sensor=hot_spot.sensor,
        position_from=position.method,
        position_stamp=build_time_message(position.stamp_ns or bearing.stamp_ns),
        bearing_deg=bearing.azimuth_deg,
        bearing_error_deg=bearing.error_deg,
        bearing_from_latitude_deg=float(bearing.latitude_deg),
        bearing_from_longitude_deg=float(bearing.longitude_deg),
        **{name: math.nan if value is None else float(value) for name, value in optional_values.items()},
        **{name: float(getattr(hot_spot, name)) for name in ("x", "y", "left", "top", "right", "bottom", "score")},
        **{name: getattr(position, name) for name in ("latitude_deg", "longitude_deg", "error_m")},
    )


def _create_message(type_name: str, **fields: Any) -> Any:
    return load_message_type(type_name)(**fields)
