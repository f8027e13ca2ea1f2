"""Tests of the conversion of autopilots' messages and tf to a frame's Capture, through bags that the tests write."""

import math
import sqlite3
import struct
from contextlib import closing
from dataclasses import astuple, replace
from functools import cache

import numpy as np
import pytest
from rosbags.rosbag2 import StoragePlugin, Writer
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from scipy.spatial.transform import Rotation

from misfit_ros.frames import Camera, Capture, Frame, Pair
from misfit_ros.geolocation.autopilots import AUTOPILOTS
from misfit_ros.geolocation.autopilots.standard import STANDARD
from misfit_ros.geolocation.navigation import NavigationBuffer
from misfit_ros.recordings.bags.inspection import inspect_bag
from misfit_ros.recordings.bags.navigation import read_navigation
from misfit_ros.recordings.bags.reader import BagReader
from misfit_ros.recordings.bags.recording import BagRecording
from misfit_ros.recordings.bags.writer import write_bag
from misfit_ros.settings import Settings

START_NS = 1_700_000_000 * 10**9
FACING_NORTH = 0, 0, 0.5**0.5, 0.5**0.5
METRES_PER_DEGREE = 111_171
"""Of latitude, at 47 degrees north."""
FIXED_CAMERA = {"ground.camera_tilt_deg": 45}
PX4_DEFINITIONS = {
    "VehicleGlobalPosition": "uint64 timestamp,uint64 timestamp_sample,float64 lat,float64 lon,float32 alt,"
    "float32 alt_ellipsoid,bool lat_lon_valid,bool alt_valid,float32 delta_alt,float32 delta_terrain,"
    "uint8 lat_lon_reset_counter,uint8 alt_reset_counter,uint8 terrain_reset_counter,float32 eph,float32 epv,"
    "float32 terrain_alt,bool terrain_alt_valid,bool dead_reckoning",
    "VehicleAttitude": "uint64 timestamp,uint64 timestamp_sample,float32[4] q,float32[4] delta_q_reset,uint8 resets",
    "HomePosition": "uint64 timestamp,float64 lat,float64 lon,float32 alt,float32 x,float32 y,float32 z,float32 roll,"
    "float32 pitch,float32 yaw,bool valid_alt,bool valid_hpos,bool valid_lpos,bool manual_home,uint32 update_count",
    "GimbalDeviceAttitudeStatus": "uint64 timestamp,uint8 target_system,uint8 target_component,uint16 device_flags,"
    "float32[4] q,float32[3] rates,uint32 failure_flags,float32 delta_yaw,float32 delta_yaw_velocity,"
    "uint8 gimbal_device_id,bool received_from_mavlink",
    "SensorGps": "uint8 fix_type",  # fits no released layout, so only the bag's own definition can decode it
}
MAVROS_GIMBAL_DEFINITION = (
    "std_msgs/Header header,uint8 target_system,uint8 target_component,uint16 flags,geometry_msgs/Quaternion q,"
    "float32 rate_x,float32 rate_y,float32 rate_z,uint32 failure_flags"
)


@cache
def load_test_typestore():
    """Return Jazzy's types, whose Range has an added field, with PX4 1.17's and MAVROS's."""
    definitions = {f"px4_msgs/msg/{name}": text for name, text in PX4_DEFINITIONS.items()}
    definitions["mavros_msgs/msg/GimbalDeviceAttitudeStatus"] = MAVROS_GIMBAL_DEFINITION
    store = get_typestore(Stores.ROS2_JAZZY)
    for name, text in definitions.items():
        store.register(get_types_from_msg(text.replace(",", "\n"), name))
    return store


def convert_to_ns(time_s):
    return START_NS + round(time_s * 1e9)


def make_message(message_type, *fields):
    return load_test_typestore().types[message_type.replace("/", "/msg/")](*fields)


def make_stamped_message(time_s, message_type, frame_id, *fields):
    stamp = make_message("builtin_interfaces/Time", *divmod(convert_to_ns(time_s), 10**9))
    return make_message(message_type, make_message("std_msgs/Header", stamp, frame_id), *fields)


def make_float(value):
    return make_message("std_msgs/Float64", value)


def make_fix(time_s, latitude=47.0, longitude=8.0, status=0, altitude=500.0, error_m=0.0, frame_id="gps"):
    fix_status = make_message("sensor_msgs/NavSatStatus", status, 1)
    covariance = np.eye(3).ravel() * error_m**2, 2 * bool(error_m)
    return make_stamped_message(
        time_s, "sensor_msgs/NavSatFix", frame_id, fix_status, latitude, longitude, altitude, *covariance
    )


def make_pose(time_s, frame_id="map", quaternion=FACING_NORTH, z_m=40):
    parts = make_message("geometry_msgs/Point", 1, 2, z_m), make_message("geometry_msgs/Quaternion", *quaternion)
    return make_stamped_message(
        time_s, "geometry_msgs/PoseStamped", frame_id, make_message("geometry_msgs/Pose", *parts)
    )


def make_transform(parent, child, up_m, quaternion):
    parts = make_message("geometry_msgs/Vector3", 0, 0, up_m), make_message("geometry_msgs/Quaternion", *quaternion)
    return make_stamped_message(
        0, "geometry_msgs/TransformStamped", parent, child, make_message("geometry_msgs/Transform", *parts)
    )


def make_gimbal_angles(time_s, roll_deg, pitch_down_deg, enu_yaw_deg):
    angles = make_message("geometry_msgs/Vector3", *np.radians([roll_deg, pitch_down_deg, enu_yaw_deg]))
    return make_stamped_message(time_s, "geometry_msgs/Vector3Stamped", "psdk_gimbal_base_link", angles)


def compute_quaternion(yaw_deg, pitch_deg=0, roll_deg=0):
    """Return (x, y, z, w) for intrinsic z-y-x angles, which are the aerospace angles in north-east-down."""
    return Rotation.from_euler("ZYX", [yaw_deg, pitch_deg, roll_deg], degrees=True).as_quat()


def make_mavros_gimbal(angles_deg, flags, failure_flags=0, time_s=0):
    quaternion = make_message("geometry_msgs/Quaternion", *compute_quaternion(*angles_deg))
    return make_stamped_message(
        time_s, "mavros_msgs/GimbalDeviceAttitudeStatus", "", 0, 0, flags, quaternion, 0, 0, 0, failure_flags
    )


def make_px4_topics(body_deg, gimbal_deg=None, namespace="", is_valid=True, latitude=47.0):
    def compute_wxyz(angles_deg):
        return np.roll(compute_quaternion(*angles_deg), 1).astype(np.float32)

    time_us, position = START_NS // 1000, (latitude, 8, 560, 608, is_valid, True)
    topics = {
        "vehicle_global_position": ("VehicleGlobalPosition", time_us, 0, *position, 0, 0, 0, 0, 0, 0.75, 9, 0, 0, 0),
        "vehicle_attitude": ("VehicleAttitude", time_us, 0, compute_wxyz(body_deg), np.zeros(4, np.float32), 0),
        "home_position_v1": ("HomePosition", 5, 47, 8, 500, *[0] * 6, True, True, True, False, 1),
    }
    if gimbal_deg:
        fields = time_us, 0, 0, 32, compute_wxyz(gimbal_deg), np.zeros(3, np.float32), 0, 0, 0, 1, True
        topics["gimbal_device_attitude_status"] = "GimbalDeviceAttitudeStatus", *fields
    return {
        f"{namespace}/fmu/out/{name}": make_message(f"px4_msgs/{class_name}", *fields)
        for name, (class_name, *fields) in topics.items()
    }


def make_frame(time_s=0.0, frame_id="", stamp_ns=None):
    """Return a visible frame that is exposed `time_s` after START_NS and arrives 150 ms later."""
    return Frame(Camera.VISIBLE, stamp_ns or convert_to_ns(time_s), convert_to_ns(time_s + 0.15), None, frame_id)


def write_topics(directory, topics, storage="SQLITE3", has_definitions=True):
    """Write a bag and return its path. Each topic has one message at START_NS, or {arrival time_s: message}."""
    store, entries = load_test_typestore(), []
    with Writer(directory / "bag", version=8, storage_plugin=StoragePlugin[storage]) as bag:
        for topic, messages in topics.items():
            messages = messages if isinstance(messages, dict) else {0: messages}
            message_type = next(iter(messages.values())).__msgtype__
            connection = bag.add_connection(topic, message_type, typestore=store)
            entries += [(connection, convert_to_ns(time_s), each) for time_s, each in messages.items()]
        for connection, arrival_ns, message in sorted(entries, key=lambda entry: entry[1]):
            bag.write(connection, arrival_ns, store.serialize_cdr(message, connection.msgtype))
    if not has_definitions:  # as Humble records
        with closing(sqlite3.connect(directory / "bag/bag.db3")) as database:
            database.execute("DROP TABLE message_definitions")
    return directory / "bag"


def load_navigation(directory, topics, settings=(), camera_topic="/thermal/image", **options):
    bag = BagReader(write_topics(directory, topics, **options))
    return read_navigation(bag, Settings().apply_changes(dict(settings)), camera_topic)


def read_capture(directory, topics, settings=(), frame_id="", **options):
    """Return the Capture that a bag with `topics` gives for a frame at START_NS."""
    return load_navigation(directory, topics, settings, **options).attach_capture(make_frame(0, frame_id)).capture


def create_buffer(messages, settings=(), retention_ns=None):
    """Return a buffer with the (node topic, arrival time_s, message) entries in `messages`."""
    navigation = NavigationBuffer(Settings().apply_changes(dict(settings)), retention_ns)
    for topic, time_s, message in messages:
        navigation.add_message(topic, STANDARD.inputs[topic], message, convert_to_ns(time_s))
    return navigation


def get_attitude_and_height(capture):
    return capture.yaw_deg, capture.pitch_deg, capture.roll_deg, capture.height_m


def test_autopilot_setting_lists_every_autopilot():
    assert set(Settings().get_declarations()["autopilot.name"].choices) == {"auto", *AUTOPILOTS}


@pytest.mark.parametrize(("tilt_deg", "expected"), [(60, (0, -60, 0, 42)), (0, (None, None, None, 42))])
def test_mavros_pose_is_used_only_if_camera_tilt_is_set_and_altitude_is_ellipsoidal(tmp_path, tilt_deg, expected):
    topics = {
        "/mavros/global_position/raw/fix": make_fix(0, 46),
        "/mavros/global_position/global": make_fix(0),
        "/mavros/global_position/rel_alt": make_float(42),
        "/mavros/local_position/pose": make_pose(0),
    }
    navigation = load_navigation(tmp_path, topics, {"ground.camera_tilt_deg": tilt_deg})
    capture = navigation.attach_capture(make_frame()).capture
    assert (capture.latitude_deg, capture.altitude_m, capture.altitude_datum) == (47, 500, "ellipsoid")
    assert get_attitude_and_height(capture) == pytest.approx(expected, abs=1e-6)
    assert ("ground.camera_tilt_deg" in str(navigation.list_problems())) == (not tilt_deg)


@pytest.mark.parametrize(("flags", "expected_yaw_deg"), [(0, 140), (32, 140), (32 | 16, 140), (16, 20), (64, 20)])
def test_mavlink_gimbal_takes_only_heading_from_tilted_airframe(tmp_path, flags, expected_yaw_deg):
    static_transforms = [
        make_transform("base_link", "base_link_frd", 0, (1, 0, 0, 0)),
        make_transform("gimbal_154", "camera_link", 0, (1, 0, 0, 0)),
    ]
    body_quaternion = compute_quaternion(90 - 120, 15, -10)
    transforms = [
        make_transform("map", "base_link", 40, body_quaternion),
        make_transform("base_link_frd", "gimbal_154", 0, compute_quaternion(20, -50, 3)),
    ]
    topics = {
        "/mavros/global_position/global": make_fix(0),
        "/mavros/local_position/pose": make_pose(0, quaternion=body_quaternion),
        "/mavros/gimbal_control/device/attitude_status": make_mavros_gimbal((20, -50, 3), flags, 2, time_s=-1.8),
        "/tf": make_message("tf2_msgs/TFMessage", transforms),
        "/tf_static": make_message("tf2_msgs/TFMessage", static_transforms),
    }
    capture = read_capture(tmp_path, topics, frame_id="camera_link", has_definitions=False)
    assert get_attitude_and_height(capture) == pytest.approx((expected_yaw_deg, -50, 3, 40))


@pytest.mark.parametrize(("storage", "has_definitions"), [("SQLITE3", False), ("SQLITE3", True), ("MCAP", True)])
def test_px4_bag_gives_pose_with_or_without_definitions(tmp_path, storage, has_definitions):
    topics = make_px4_topics((120, -15, 10), (20, -50, 3), "/px4_1")
    topics["/px4_1/fmu/out/vehicle_gps_position"] = make_message("px4_msgs/SensorGps", 6)
    navigation = load_navigation(tmp_path, topics, storage=storage, has_definitions=has_definitions)
    capture = navigation.attach_capture(make_frame()).capture
    assert get_attitude_and_height(capture) == pytest.approx((140, -50, 3, 60), abs=1e-4)
    assert (capture.latitude_deg, capture.altitude_m, capture.altitude_datum) == (47, 560, "geoid")
    assert (capture.position_error_m, capture.has_rtk_fix) == (0.75, has_definitions)
    assert ("unknown version of px4_msgs/msg/SensorGps" in str(navigation.list_problems())) != has_definitions


def test_px4_fixed_camera_follows_airframe_pitch(tmp_path):
    capture = read_capture(tmp_path, make_px4_topics((-100, -15, 0)), FIXED_CAMERA)
    assert get_attitude_and_height(capture) == pytest.approx((-100, -60, 0, 60), abs=1e-4)


def test_px4_1_15_bag_without_home_position_takes_height_from_odometry(tmp_path):
    payloads = {
        ("vehicle_global_position", "VehicleGlobalPosition"): struct.pack("<2Q2d2f8xf12x", 7, 7, 47, 8, 560, 608, 1.5),
        ("vehicle_odometry", "VehicleOdometry"): struct.pack("<2QB3x3f84x", 7, 7, 1, 30, 10, -60),
    }
    with Writer(tmp_path / "bag", version=8) as bag:
        for (name, class_name), payload in payloads.items():
            connection = bag.add_connection(f"/fmu/out/{name}", f"px4_msgs/msg/{class_name}", msgdef="#", rihs01="0")
            bag.write(connection, convert_to_ns(0.15), b"\0\1\0\0" + payload)
    navigation = read_navigation(BagReader(tmp_path / "bag"), Settings())
    capture = navigation.attach_capture(make_frame()).capture
    assert (capture.latitude_deg, capture.altitude_m, capture.height_m) == (47, 560, 60)
    assert navigation.world_origin.convert_to_enu(47, 8) == pytest.approx((10, 30), abs=0.01)


@pytest.mark.parametrize("fix_topic", ["/ap/navsat", "/ap/navsat/navsat0", "/ap/v3/navsat"])
def test_ardupilot_pose_is_from_home_despite_its_frame_id(tmp_path, fix_topic):
    topics = {
        fix_topic: make_fix(0, status=2, altitude=60, error_m=0.02),
        fix_topic.partition("navsat")[0] + "pose/filtered": make_pose(0, "base_link", z_m=60),
    }
    capture = read_capture(tmp_path, topics, FIXED_CAMERA)
    assert get_attitude_and_height(capture) == pytest.approx((0, -45, 0, 60), abs=1e-6)
    assert (capture.altitude_datum, capture.has_rtk_fix) == ("geoid", True)


@pytest.mark.parametrize(("solution_state", "expected"), [(34, (47, False)), (50, (47.00001, True))])
def test_psdk_accepts_unknown_status_and_prefers_fixed_rtk_position(tmp_path, solution_state, expected):
    topics = {
        "home_point": make_fix(0, 46),
        "gps_position_fused": make_fix(0, status=-2),
        "rtk_position": make_fix(0, 47.00001, status=-2),
        "rtk_position_info": make_message("std_msgs/UInt8", solution_state),
        "gimbal_angles": make_gimbal_angles(0, 5, 30, 180),
        "altitude_sea_level": make_message("std_msgs/Float32", 500),
        "home_point_altitude": {0.9: make_message("std_msgs/Float32", 450)},
    }
    capture = read_capture(tmp_path, {f"/wrapper/psdk_ros2/{name}": each for name, each in topics.items()})
    assert get_attitude_and_height(capture) == pytest.approx((-90, -30, 5, 50))
    assert (capture.latitude_deg, capture.has_rtk_fix) == expected


@pytest.mark.parametrize("is_live", [False, True])
def test_attitude_error_covers_a_gimbal_that_reports_once_a_second(is_live):
    """The gimbal alternates 6 s of rest with a pan of 40 degrees in 2 s. Live, no later sample is available."""

    def get_yaw_deg(time_s):
        return 40 * (time_s // 8 + np.clip((time_s % 8 - 5.7) / 2, 0, 1))

    messages = [
        ("camera/pose", time_s, make_gimbal_angles(time_s, 0, 45, 90 - get_yaw_deg(time_s))) for time_s in range(18)
    ]
    messages = sorted([*messages, *(("gps/fix", time_s, make_fix(time_s)) for time_s in range(18))], key=lambda x: x[1])
    ratios, errors_deg = [], []
    for time_s in np.arange(0.05, 16, 0.25):
        navigation = create_buffer(each for each in messages if time_s - 3 < each[1] < time_s + (0 if is_live else 2))
        capture = navigation.attach_capture(make_frame(time_s)).capture
        ratios.append(abs(capture.yaw_deg - get_yaw_deg(time_s)) / capture.attitude_error_deg)
        errors_deg.append(capture.attitude_error_deg)
    assert np.mean(np.array(ratios) < 2) >= 0.95 and np.median(errors_deg) < (6 if is_live else 1.1)


@pytest.mark.parametrize("frame_id", ["camera_optical_frame", "/camera_link", "camera"])
def test_tf_lookup_follows_rep_103_and_reports_ambiguous_frame_id(tmp_path, caplog, frame_id):
    tilt = 0, math.sin(math.pi / 8), 0, math.cos(math.pi / 8)
    static_transforms = [
        make_transform("base_link", "camera_link", -0.2, tilt),
        make_transform("camera_link", "camera_optical_frame", 0, (-0.5, 0.5, -0.5, 0.5)),
        make_transform("camera_link", "camera", 0, (0, 0, 0, 1)),
    ]
    topics = {
        "/gps": make_fix(0),
        "/tf": make_message("tf2_msgs/TFMessage", [make_transform("map", "base_link", 50, FACING_NORTH)]),
        "/tf_static": make_message("tf2_msgs/TFMessage", static_transforms),
    }
    expected = (None,) * 4 if frame_id == "camera" else (0, -45, 0, 49.8)
    capture = read_capture(tmp_path, topics, frame_id=frame_id)
    assert get_attitude_and_height(capture) == pytest.approx(expected, abs=1e-6)
    assert ("tf frame camera is not used" in caplog.text) == (frame_id == "camera")


def test_range_is_read_from_a_jazzy_bag(tmp_path):
    distance = make_stamped_message(0, "sensor_msgs/Range", "", 1, 0, 3, 1200, 85, 0)
    assert read_capture(tmp_path, {"/gps/fix": make_fix(0), "/camera/range": distance}).range_m == 85


@pytest.mark.parametrize(
    ("ground_z_m", "zero_altitude_m", "starts_on_ground", "expected_height_m"),
    [
        (0, 400, False, 60),
        (0, 0, True, 60),
        (400, 0, False, None),  # REP 105's default: z is the altitude
        (400, 48, False, None),  # z is above the geoid, and the fix is above the ellipsoid
        (400, 0, True, 60),
        (-30, 430, True, 60),
        (40, 360, True, 80),  # the start may also have been a hover at 40 m, which makes the height 100 m
    ],
)
def test_height_error_covers_a_world_frame_whose_zero_is_not_the_takeoff_point(
    ground_z_m, zero_altitude_m, starts_on_ground, expected_height_m
):
    messages = []
    for time_s, height_m in enumerate([0, 0, 0, 0, 20, 40, 60] if starts_on_ground else [60] * 7):
        z_m = ground_z_m + height_m
        messages += [("gps/fix", time_s, make_fix(time_s, altitude=zero_altitude_m + z_m))]
        messages += [("camera/pose", time_s, make_pose(time_s, z_m=z_m))]
    navigation = create_buffer(messages)
    capture = navigation.attach_capture(make_frame(6)).capture
    assert capture.height_m == expected_height_m and capture.yaw_deg is not None
    if expected_height_m:
        assert abs(capture.height_m - 60) <= 2 * capture.height_error_m
    else:
        assert "is an altitude" in navigation.list_problems()[0]


@pytest.mark.parametrize("target_topic", ["/fusion/targets", "/uav/fusion/targets", "/people"])
def test_own_targets_are_never_taken_for_the_aircraft(tmp_path, target_topic):
    targets = {time_s: make_fix(time_s, 47.001, frame_id="target_1") for time_s in range(3)}
    assert read_capture(tmp_path, {"/fix": make_fix(0), target_topic: targets}).latitude_deg == 47
    assert read_capture(tmp_path / "without_fix", {target_topic: targets}).latitude_deg is None


@pytest.mark.parametrize(
    ("namespace", "camera_topic", "expected"),
    [("", "/thermal/image", None), ("px4_2/", "/thermal/image", 48), ("", "/px4_1/thermal/image", 47)],
)
def test_one_of_several_aircraft_is_selected_only_by_namespace(tmp_path, namespace, camera_topic, expected):
    topics = make_px4_topics((0, 0, 0), None, "/px4_1") | make_px4_topics((0, 0, 0), None, "/px4_2", latitude=48)
    navigation = load_navigation(tmp_path, topics, {"autopilot.namespace": namespace}, camera_topic)
    assert navigation.attach_capture(make_frame()).capture.latitude_deg == expected
    assert ("set autopilot.namespace to one of /px4_1, /px4_2" in str(navigation.list_problems())) == (not expected)


def test_fixes_interpolate_across_the_antimeridian_by_stamp_or_arrival():
    navigation = create_buffer([("gps/fix", 0, make_fix(0, 47, 179.9)), ("gps/fix", 1, make_fix(1, 48, -179.9))])
    same_clock = navigation.attach_capture(make_frame(0.75)).capture
    assert (same_clock.latitude_deg, same_clock.longitude_deg) == pytest.approx((47.75, -179.95))
    assert navigation.attach_capture(make_frame(0.25, stamp_ns=5)).capture.latitude_deg == pytest.approx(47.4)


@pytest.mark.parametrize(("speed_m_per_s", "expected_error_m"), [(0, 14), (25, 50)])
def test_errors_grow_with_age_and_measured_rate_until_the_fix_expires(speed_m_per_s, expected_error_m):
    navigation = create_buffer(
        entry
        for time_s in (0, 1)
        for entry in (
            ("gps/fix", time_s, make_fix(time_s, 47 + time_s * speed_m_per_s / METRES_PER_DEGREE)),
            ("gps/height", time_s, make_float(50 + 4 * time_s)),
        )
    )
    fresh, old, stale, expired = (navigation.attach_capture(make_frame(time_s)).capture for time_s in (1, 2, 3, 7))
    assert (fresh.position_error_m, fresh.height_error_m, old.height_error_m) == (0, 0, 4)
    assert stale.position_error_m == pytest.approx(expected_error_m, rel=0.01)
    assert (stale.height_m, expired.latitude_deg) == (None, None)


def make_northward_fixes():
    """Return {arrival time_s: fix} for 8 s of flight at 10 m/s."""
    return {index / 5: make_fix(index / 5, 47 + 2 * index / METRES_PER_DEGREE) for index in range(40)}


@pytest.mark.parametrize("clock_errors_s", [(0, 1), (0, -1), (1, 0), (-1, 0), (0, 3600), (1, 1), (-1, -1), (0, 0)])
def test_bag_pose_is_looked_up_after_the_camera_clock_offset_is_removed(tmp_path, clock_errors_s):
    topics = {"/gps/fix": make_northward_fixes()}
    for topic, clock_error_s in zip(("/camera/image", "/thermal/image"), clock_errors_s, strict=True):
        fields = 8, 8, "mono8", 0, 8, np.zeros(64, np.uint8)
        topics[topic] = {
            time_s + 0.05: make_stamped_message(time_s + clock_error_s, "sensor_msgs/Image", "", *fields)
            for time_s in np.arange(2, 4, 0.2)
        }
    settings = Settings().apply_changes({"sync.offset_s": clock_errors_s[1] - clock_errors_s[0]})
    pairs = list(BagRecording(write_topics(tmp_path, topics), settings, "/camera/image", "/thermal/image").read_pairs())
    assert len(pairs) == 10
    for frame in (frame for pair in pairs for frame in (pair.visible, pair.thermal)):
        expected_north_m = 10 * ((frame.arrival_ns - START_NS) / 1e9 - 0.05)
        offset_m = abs((frame.capture.latitude_deg - 47) * METRES_PER_DEGREE - expected_north_m)
        if clock_errors_s == (-1, -1):  # indistinguishable from latency, so only the error can account for it
            assert offset_m < 2 * frame.capture.position_error_m
        else:
            assert offset_m < 0.6
        assert frame.capture.position_error_m < (5.5 if -1 in clock_errors_s else 1.6)


def test_late_thermal_frame_keeps_the_clock_that_a_recent_pair_confirmed():
    navigation = create_buffer(("gps/fix", time_s, fix) for time_s, fix in make_northward_fixes().items())
    first, second = (Frame(Camera.THERMAL, convert_to_ns(each), convert_to_ns(each + 3), None) for each in (1, 2))
    navigation.attach_captures(Pair(make_frame(1), first, first.stamp_ns))
    capture = navigation.attach_captures(Pair(None, second, second.stamp_ns)).thermal.capture
    assert (capture.latitude_deg - 47) * METRES_PER_DEGREE == pytest.approx(20)


def test_stale_pose_is_not_used():
    navigation = create_buffer([("gps/fix", 0, make_fix(0)), ("camera/pose", -2, make_pose(-2))], retention_ns=10**10)
    capture = navigation.attach_capture(make_frame()).capture
    assert (capture.latitude_deg, capture.yaw_deg) == (47, None)


def test_every_rejected_message_is_counted_logged_once_and_listed_by_inspect(tmp_path, caplog):
    rejected = {
        "/gps/fix": {1: make_fix(1, status=-1), 2: make_fix(2, status=-1), 3: make_fix(3, 0, 0)},
        "/camera/pose": {0: make_pose(0, "base_link"), 0.1: make_pose(0.1, quaternion=(0, 0, 0, 0))},
        "/camera/range": make_stamped_message(0, "sensor_msgs/Range", "", 1, 0, 3, 1200, math.inf, 0),
        "/gps/height": make_float(math.nan),
        "/mavros/gimbal_control/device/attitude_status": make_mavros_gimbal((0, -45, 0), 64, failure_flags=8),
    }
    rejected["/gps/fix"][0] = make_fix(0)
    navigation = load_navigation(tmp_path, rejected)
    capture = navigation.attach_capture(make_frame()).capture
    assert (capture.latitude_deg, capture.yaw_deg, capture.range_m, capture.height_m) == (47, None, None, None)
    assert navigation.rejection_counts.total() == 8 and len(caplog.records) == 7
    problems = "\n".join(inspect_bag(BagReader(tmp_path / "bag"), Settings())["problems"])
    assert "/gps/fix: 2 rejected, because the receiver has no fix" in problems
    for reason in ("are zero", "ground.world_frame", "quaternion", "max_range", "a value is NaN", "encoder error"):
        assert reason in problems


def test_px4_position_is_rejected_while_it_is_invalid(tmp_path):
    navigation = load_navigation(tmp_path, make_px4_topics((0, 0, 0), is_valid=False))
    assert navigation.attach_capture(make_frame()).capture.latitude_deg is None
    assert navigation.list_problems() == [
        "/fmu/out/vehicle_global_position: 1 rejected, because lat_lon_valid is false"
    ]


@pytest.mark.parametrize("datum", ["", "geoid", "ellipsoid"])
def test_packed_bag_keeps_datum_rtk_and_a_height_that_equals_the_altitude(tmp_path, datum):
    capture = Capture(None, 47, 8, altitude_m=60, height_m=60, altitude_datum=datum, has_rtk_fix=bool(datum))
    frame = replace(make_frame(), load=lambda: np.zeros((8, 8, 3), np.uint8), capture=capture)
    write_bag([frame], tmp_path / "bag")
    actual = read_navigation(BagReader(tmp_path / "bag"), Settings()).attach_capture(make_frame()).capture
    assert (actual.height_m, actual.altitude_datum, actual.has_rtk_fix) == (60, datum, bool(datum))


def test_corrupt_payloads_give_finite_captures_or_rejections(tmp_path):
    topics = make_px4_topics((120, -15, 10), (20, -50, 3)) | {"/camera/pose": make_pose(0), "/gps/fix": make_fix(0)}
    bag, rng = BagReader(write_topics(tmp_path, topics)), np.random.default_rng(0)
    messages, located_count = list(bag.read_messages()), 0

    def corrupt_message(message):
        data = np.frombuffer(message.data, np.uint8).copy()
        data[rng.integers(4, len(data), 2)] = rng.choice([0, 127, 255, rng.integers(256)], 2)
        return replace(message, data=data[: rng.choice([len(data)] * 9 + [rng.integers(len(data))])].tobytes())

    bag.read_messages = lambda names: [corrupt_message(each) for each in messages * 2 if each.topic.name in names]
    for _ in range(100):
        capture = read_navigation(bag, Settings()).attach_capture(make_frame()).capture
        assert all(math.isfinite(value) for value in astuple(capture) if isinstance(value, float))
        located_count += capture.yaw_deg is not None
    assert located_count > 20
