"""Tests of geolocated targets and alerts on the node's topics."""

import math
import time
from dataclasses import replace

import cv2
import numpy as np
import pytest
import rclpy
from geometry_msgs.msg import PoseStamped, Vector3Stamped
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import NavSatFix
from std_msgs.msg import Float32, Float64

from misfit_ros.demo.harness import create_unique_namespace
from misfit_ros.frames import Camera, Capture, Frame, stamp_to_ns
from misfit_ros.geolocation.attitude import LINK_FROM_OPTICAL, compute_optical_axes, convert_matrix_to_quaternion
from misfit_ros.geolocation.coordinates import EnuOrigin
from misfit_ros.recordings.flight import Flight, Mount
from misfit_ros.ros.messages import OUTPUT_TOPICS, build_time_message, load_message_type
from misfit_ros.ros.navigation_subscriber import NavigationSubscriber
from misfit_ros.settings import Settings
from node_client import DETERMINISTIC_SETTINGS

FLIGHT = Flight(duration_s=2, visible_hz=8.7, mount=Mount(fov_ratio=0.8))
AUTO_ALIGNMENT_SETTINGS = DETERMINISTIC_SETTINGS | {"alignment.mode": "auto"}


def publish_flight(client, publish_telemetry, thermal_offset_ns=0):
    """Loop FLIGHT, one pair at a time after its telemetry, and return the last HotSpotArray once it is aligned."""
    frames = list(FLIGHT.frames())
    client.wait_until(
        lambda: all(each.get_subscription_count() for each in publish_telemetry(frames[0])), "subscriptions"
    )
    for loop_index in range(10):
        for visible, thermal in zip(frames[::2], frames[1::2], strict=True):
            pair = [replace(each, stamp_ns=each.stamp_ns + loop_index * 2_100_000_000) for each in (visible, thermal)]
            pair[1] = replace(pair[1], stamp_ns=pair[1].stamp_ns + thermal_offset_ns)
            publish_telemetry(pair[0])
            list(map(client.publish_frame, pair))
            message = client.wait_for_output("hot_spots", pair[0].stamp_ns)
        if message.aligned:
            return message


def assert_all_people_geolocated(message):
    assert len(message.hot_spots) == 4
    for person in FLIGHT.get_people(17 / 8.7):
        true_position = EnuOrigin(person.latitude_deg, person.longitude_deg)
        assert (
            min(
                np.linalg.norm(true_position.convert_to_enu(hot_spot.latitude_deg, hot_spot.longitude_deg))
                for hot_spot in message.hot_spots
            )
            < 1
        )


def test_people_are_geolocated_and_each_track_alerts_once(client):
    client.restart_node(AUTO_ALIGNMENT_SETTINGS, ["hot_spots", "targets", "markers"])
    message = publish_flight(client, lambda frame: client.publish_telemetry(frame, FLIGHT.visible_size))
    assert_all_people_geolocated(message)

    alerts, late_joiner_qos = [], QoSProfile(depth=100, durability=DurabilityPolicy.TRANSIENT_LOCAL)
    client.node.create_subscription(OUTPUT_TOPICS["alerts"][0], "fusion/alerts", alerts.append, late_joiner_qos)
    track_ids = sorted({hot_spot.track_id for each in client.received["hot_spots"] for hot_spot in each.hot_spots})
    client.wait_until(lambda: len(alerts) >= len(track_ids) and client.received["markers"], "the retained alerts")
    assert sorted(alert.hot_spot.track_id for alert in alerts) == track_ids
    thermal_alerts = [alert for alert in alerts if alert.hot_spot.sensor != "visible"]
    assert len(thermal_alerts) >= 4
    for alert in thermal_alerts:
        _, thermal = np.hsplit(cv2.imdecode(np.frombuffer(alert.crop.data, np.uint8), cv2.IMREAD_COLOR)[..., 2], 2)
        assert len(alert.crop.data) < 12_000 and thermal[len(thermal) // 2, len(thermal) // 2] > 1.3 * np.median(
            thermal
        )

    origin = EnuOrigin(FLIGHT.get_capture(0).latitude_deg, FLIGHT.get_capture(0).longitude_deg)
    fixes = {fix.header.frame_id: fix for fix in client.received["targets"]}
    discs = {each.id: each for array in client.received["markers"] for each in array.markers if each.ns == "error"}
    for hot_spot in message.hot_spots:
        fix, disc = fixes[f"target_{hot_spot.target_id}"], discs[hot_spot.target_id]
        position_m = origin.convert_to_enu(hot_spot.latitude_deg, hot_spot.longitude_deg)
        assert origin.convert_to_enu(fix.latitude, fix.longitude) == pytest.approx(position_m, abs=1)
        assert [disc.pose.position.x, disc.pose.position.y] == pytest.approx(position_m, abs=1)
        assert (disc.header.frame_id, disc.scale.x) == ("map", pytest.approx(2 * hot_spot.error_m, abs=2))


def test_detections_topic_matches_hot_spots(client):
    pytest.importorskip("vision_msgs.msg")
    client.restart_node(DETERMINISTIC_SETTINGS, ["hot_spots", "detections"])
    message = client.fuse_pair("hot_spots")
    detections = client.wait_for_output("detections", stamp_to_ns(message.header.stamp)).detections
    assert len(detections) == len(message.hot_spots) > 0
    for hot_spot, each in zip(message.hot_spots, detections, strict=True):
        assert (each.id, each.results[0].hypothesis.score) == (str(hot_spot.track_id), pytest.approx(hot_spot.score))
        assert each.bbox.center.position.x - each.bbox.size_x / 2 == pytest.approx(hot_spot.left, abs=0.01)


def test_camera_pose_is_read_from_tf(client):
    tf = pytest.importorskip("tf2_msgs.msg").TFMessage
    client.restart_node(AUTO_ALIGNMENT_SETTINGS | {"ground.world_frame": "field"}, ["hot_spots"])
    tf_publisher = client.node.create_publisher(tf, "/tf", 10)
    static_tf_publisher = client.node.create_publisher(
        tf, "/tf_static", QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
    )

    def build_transform(parent, child, rotation, up_m=0.0, stamp_ns=0):
        transform = load_message_type("geometry_msgs/TransformStamped")(child_frame_id=child)
        transform.header.frame_id, transform.header.stamp, transform.transform.translation.z = (
            parent,
            build_time_message(stamp_ns),
            up_m,
        )
        quaternion = transform.transform.rotation
        quaternion.x, quaternion.y, quaternion.z, quaternion.w = convert_matrix_to_quaternion(rotation)
        return tf(transforms=[transform])

    def publish_telemetry(frame):
        axes = compute_optical_axes(frame.capture.yaw_deg, -90, 0) @ LINK_FROM_OPTICAL.T
        tf_publisher.publish(build_transform("field", "gimbal_link", axes, 60.0, frame.stamp_ns))
        return [tf_publisher, static_tf_publisher, *client.publish_telemetry(frame, FLIGHT.visible_size)]

    static_tf_publisher.publish(
        build_transform("gimbal_link", f"{Camera.VISIBLE.value}_optical_frame", LINK_FROM_OPTICAL)
    )
    assert_all_people_geolocated(publish_flight(client, publish_telemetry))


def build_fix(frame, status=0):
    fix = NavSatFix(latitude=frame.capture.latitude_deg, longitude=frame.capture.longitude_deg, altitude=460.0)
    fix.header.stamp, fix.status.status = build_time_message(frame.stamp_ns), status
    return fix


def build_body_pose(frame, frame_id):
    """Build the pose of a level airframe 60 m up, in east-north-up, that heads where the image's top edge points."""
    message, half_yaw = PoseStamped(), math.radians(90 - frame.capture.yaw_deg) / 2
    message.header.stamp, message.header.frame_id = build_time_message(frame.stamp_ns), frame_id
    pose = message.pose
    pose.position.z, pose.orientation.z, pose.orientation.w = 60.0, math.sin(half_yaw), math.cos(half_yaw)
    return message


def build_ardupilot_messages(frame):
    return {"ap/navsat": build_fix(frame), "ap/pose/filtered": build_body_pose(frame, "base_link")}


def build_psdk_messages(frame):
    angles = Vector3Stamped()
    angles.header.stamp = build_time_message(frame.stamp_ns)
    angles.vector.y, angles.vector.z = math.pi / 2, math.radians(90 - frame.capture.yaw_deg)
    return {
        "psdk_ros2/gps_position_fused": build_fix(frame, status=-2),
        "psdk_ros2/gimbal_angles": angles,
        "psdk_ros2/altitude_sea_level": Float32(data=460.0),
        "psdk_ros2/home_point_altitude": Float32(data=400.0),
    }


def build_mavros_messages(frame):
    gimbal = load_message_type("mavros_msgs/GimbalDeviceAttitudeStatus")(flags=32)
    gimbal.q.y, gimbal.q.w = -(0.5**0.5), 0.5**0.5
    return {
        "mavros/global_position/global": build_fix(frame),
        "mavros/global_position/rel_alt": Float64(data=60.0),
        "mavros/local_position/pose": build_body_pose(frame, "map"),
        "mavros/gimbal_control/device/attitude_status": gimbal,
    }


def build_px4_messages(frame):
    position = load_message_type("px4_msgs/VehicleGlobalPosition")(
        timestamp=frame.stamp_ns // 1000, lat=frame.capture.latitude_deg, lon=frame.capture.longitude_deg, alt=460.0
    )
    if hasattr(position, "lat_lon_valid"):
        position.lat_lon_valid = position.alt_valid = True
    half_yaw = math.radians(frame.capture.yaw_deg) / 2
    attitude = load_message_type("px4_msgs/VehicleAttitude")(
        timestamp=position.timestamp, q=[math.cos(half_yaw), 0.0, 0.0, math.sin(half_yaw)]
    )
    home = load_message_type("px4_msgs/HomePosition")(alt=400.0, valid_alt=True)
    messages = {"vehicle_global_position": position, "vehicle_attitude": attitude, "home_position": home}
    versions = {name: getattr(message, "MESSAGE_VERSION", 0) for name, message in messages.items()}
    return {f"fmu/out/{name}{f'_v{versions[name]}' * bool(versions[name])}": each for name, each in messages.items()}


def create_best_effort_publisher(node):
    """Return a function that publishes {topic: message} as autopilots do, and returns the publishers."""
    qos, publishers = QoSProfile(depth=5, reliability=ReliabilityPolicy.BEST_EFFORT), {}

    def publish_messages(messages):
        for topic, message in messages.items():
            if topic not in publishers:
                publishers[topic] = node.create_publisher(type(message), topic, qos)
            publishers[topic].publish(message)
        return publishers.values()

    return publish_messages


@pytest.fixture
def local_node(ros):
    node = Node("navigation", namespace=create_unique_namespace(), start_parameter_services=False)
    yield node
    node.destroy_node()


def create_subscriber(node, settings):
    settings = Settings().apply_changes({"autopilot.namespace": node.get_namespace(), **settings})
    return NavigationSubscriber(node, settings, node.resolve_topic_name("thermal/image"))


def spin_until(node, subscriber, condition):
    deadline_s = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline_s, subscriber.navigation.list_problems()
        subscriber.update_subscriptions()
        for _ in range(10):
            rclpy.spin_once(node, timeout_sec=0.005)


@pytest.mark.parametrize(
    ("autopilot", "build_messages", "tilt_deg", "package", "expected_datum"),
    [
        ("ardupilot", build_ardupilot_messages, 90, "sensor_msgs", "geoid"),
        ("psdk", build_psdk_messages, 0, "sensor_msgs", ""),
        ("mavros", build_mavros_messages, 0, "mavros_msgs", "ellipsoid"),
        ("px4", build_px4_messages, 90, "px4_msgs", "geoid"),
    ],
)
def test_subscriber_reads_autopilot_topics(local_node, autopilot, build_messages, tilt_deg, package, expected_datum):
    pytest.importorskip(f"{package}.msg")
    subscriber = create_subscriber(local_node, {"autopilot.name": autopilot, "ground.camera_tilt_deg": tilt_deg})
    publish_messages, captures = create_best_effort_publisher(local_node), []
    expected = replace(FLIGHT.get_capture(0), yaw_deg=130)

    def has_complete_capture():
        frame = Frame(Camera.VISIBLE, time.time_ns(), time.monotonic_ns(), None, capture=expected)
        publish_messages(build_messages(frame))
        captures.append(subscriber.navigation.attach_capture(replace(frame, capture=Capture())).capture)
        return None not in (captures[-1].yaw_deg, captures[-1].height_m)

    spin_until(local_node, subscriber, has_complete_capture)
    actual = captures[-1]
    assert (actual.latitude_deg, actual.height_m, actual.altitude_datum) == (expected.latitude_deg, 60, expected_datum)
    axes = compute_optical_axes(actual.yaw_deg, actual.pitch_deg, actual.roll_deg)
    assert axes == pytest.approx(compute_optical_axes(130, -90, 0), abs=1e-5)


def test_subscriber_reports_px4_message_version_mismatch(local_node):
    position_type = pytest.importorskip("px4_msgs.msg").VehicleGlobalPosition
    local_node.create_publisher(position_type, "fmu/out/vehicle_global_position_v99", 1)
    subscriber = create_subscriber(local_node, {"autopilot.name": "px4"})
    spin_until(local_node, subscriber, subscriber.navigation.list_problems)
    assert "has message version 99" in subscriber.navigation.list_problems()[0]


def test_subscriber_reports_missing_message_package(local_node, monkeypatch):
    local_node.create_publisher(NavSatFix, "ap/navsat", 1)
    monkeypatch.setattr("misfit_ros.ros.navigation_subscriber.load_message_type", lambda name: None)
    subscriber = create_subscriber(local_node, {"autopilot.name": "ardupilot"})
    spin_until(local_node, subscriber, subscriber.navigation.list_problems)
    assert "ap/navsat cannot be read until sensor_msgs is installed" in subscriber.navigation.list_problems()[0]


def test_subscriber_only_suggests_an_autopilot_that_is_not_selected(local_node, monkeypatch):
    monkeypatch.setattr("misfit_ros.ros.navigation_subscriber.DISCOVERY_TIMEOUT_NS", 0)
    publisher = local_node.create_publisher(NavSatFix, "ap/navsat", 1)
    subscriber = create_subscriber(local_node, {})
    spin_until(local_node, subscriber, lambda: publisher.topic_name in str(subscriber.navigation.list_problems()))
    assert "set autopilot.name to ardupilot" in str(subscriber.navigation.list_problems())
    assert not list(local_node.subscriptions)


def test_node_locates_people_from_autopilot_topics_although_thermal_clock_is_ahead(client):
    settings = {
        "autopilot.name": "ardupilot",
        "autopilot.namespace": client.node.get_namespace(),
        "ground.camera_tilt_deg": 90,
        "ground.visible_fov_deg": math.degrees(2 * math.atan(0.5 / FLIGHT.get_capture(0).focal_length)),
        "sync.offset_s": 1,
    }
    client.restart_node(AUTO_ALIGNMENT_SETTINGS | settings, ["hot_spots"])
    publish_messages = create_best_effort_publisher(client.node)
    message = publish_flight(client, lambda frame: publish_messages(build_ardupilot_messages(frame)), 10**9)
    assert_all_people_geolocated(message)


def test_rejected_messages_and_wrong_types_are_logged_and_in_diagnostics(client):
    fix_publisher = client.node.create_publisher(NavSatFix, "gps/fix", 10)
    client.node.create_publisher(Float32, "camera/range", 10)
    client.restart_node(DETERMINISTIC_SETTINGS)
    client.wait_until(fix_publisher.get_subscription_count, "the subscription")
    fix_publisher.publish(build_fix(next(FLIGHT.frames()), status=-1))
    client.wait_for_diagnostics(lambda: client.get_diagnostic_value("fusion", "navigation_rejected") == "1")
    problems = client.get_diagnostic_value("fusion", "navigation_problems")
    for expected in ("the receiver has no fix", "camera/range is not used, because it is std_msgs/msg/Float32"):
        assert expected in problems and client.has_logged(expected)
