"""Tests of the position's time, velocity, size and bearing in detection messages."""

import math
from dataclasses import replace

import pytest
from rclpy.serialization import deserialize_message, serialize_message
from std_msgs.msg import Header

from misfit_ros.frames import stamp_to_ns
from misfit_ros.geolocation import Bearing, GeoPosition
from misfit_ros.hot_spots import HotSpot
from misfit_ros.ros.detection_messages import build_alert_message, build_target_message

HOT_SPOT = HotSpot(1, 10, 10, 6, 4, 14, 16, 0.9, None, 10, 10, (8, 12))
POSITION = GeoPosition(47.0, 11.0, 9.0, "triangulation", 5_500_000_000, None, 1.5, 90.0)


def round_trip_hot_spot(**changes):
    alert = build_alert_message(replace(HOT_SPOT, **changes), b"", Header())
    return deserialize_message(serialize_message(alert), type(alert)).hot_spot


def test_messages_carry_time_velocity_and_size_of_position():
    message = round_trip_hot_spot(place=POSITION, size_m=1.75)
    assert (message.speed_m_s, message.course_deg, message.size_m) == pytest.approx((1.5, 90, 1.75))
    assert stamp_to_ns(message.position_stamp) == POSITION.stamp_ns and math.isnan(message.bearing_deg)
    assert stamp_to_ns(build_target_message(1, POSITION, Header()).header.stamp) == POSITION.stamp_ns


def test_bearing_message_has_no_position():
    message = round_trip_hot_spot(bearing=Bearing(47.0, 11.0, 300.0, 6.0, 7))
    assert (message.bearing_deg, message.bearing_error_deg, stamp_to_ns(message.position_stamp)) == (300, 6, 7)
    assert (message.bearing_from_latitude_deg, message.bearing_from_longitude_deg) == (47, 11)
    assert all(map(math.isnan, (message.latitude_deg, message.error_m, message.speed_m_s, message.size_m)))
