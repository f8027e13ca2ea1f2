"""Tests of the node's response to camera faults and overload, mostly with the default timeouts."""

import signal
import subprocess
import sys
import time

import av
import cv2
import numpy as np
import pytest
from diagnostic_msgs.msg import DiagnosticStatus
from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import String

from misfit_ros.frames import Camera, stamp_to_ns
from misfit_ros.ros.camera_subscriber import HAS_MESSAGE_INFO
from misfit_ros.ros.messages import build_image_message, build_time_message
from node_client import DETERMINISTIC_SETTINGS, build_camera_message, decode_image, get_stamp_ns, render_image

VISIBLE, THERMAL = Camera
VIEWER_SCRIPT = """
import contextlib, sys, rclpy, rclpy.executors
from sensor_msgs.msg import CompressedImage, Image
rclpy.init(args=[])
node = rclpy.create_node("viewer", namespace=sys.argv[1])
node.create_subscription(Image, "fusion/view", lambda _: None, 1)
node.create_subscription(CompressedImage, "fusion/view/compressed", lambda _: None, 1)
with contextlib.suppress(rclpy.executors.ExternalShutdownException):
    rclpy.spin(node)
"""


def drop_message(_):
    return None


def create_stamp_shifter(offset_s):
    def shift_stamp(image):
        image.header.stamp = build_time_message(stamp_to_ns(image.header.stamp) + round(offset_s * 1e9))
        return image

    return shift_stamp


def test_node_falls_back_to_single_camera_and_recovers(client):
    client.restart_node(outputs=("status", "image"))
    client.stream_until_status(mode="fused")

    status = client.stream_until_status({"thermal": drop_message}, mode="visible_only", thermal_state="lost")
    assert stamp_to_ns(status.thermal_stamp) == 0
    index = (stamp_to_ns(status.header.stamp) - get_stamp_ns(0)) // (get_stamp_ns(1) - get_stamp_ns(0))
    np.testing.assert_array_equal(
        decode_image(client.wait_for_output("image", get_stamp_ns(index))), render_image(VISIBLE, index)
    )
    client.stream_until_status(mode="fused")

    status = client.stream_until_status({"visible": drop_message}, mode="thermal_only", visible_state="lost")
    image = client.wait_for_output("image", stamp_to_ns(status.header.stamp))
    assert (image.header.frame_id, image.width, image.height) == ("visible_frame", 320, 240)
    assert decode_image(image).std() > 10
    client.stream_until_status(mode="fused")


def test_frozen_thermal_is_excluded_from_fusion(client):
    def freeze_image(image):
        return build_image_message(render_image(THERMAL, 0), image.header)

    client.restart_node()
    client.stream_until_status(mode="fused")
    client.stream_until_status({"thermal": freeze_image}, mode="visible_only", thermal_state="frozen")
    client.stream_until_status(mode="fused", thermal_state="live")


def test_camera_with_unsupported_encoding_is_logged_and_ignored(client):
    def build_h264_image(image):
        return Image(header=image.header, encoding="h264", data=[0, 0, 0, 1])

    client.restart_node()
    client.stream_until_status({"visible": build_h264_image}, mode="thermal_only")
    assert client.has_logged("camera/image: the encoding 'h264' is not supported")
    client.stream_until_status(mode="fused")


@pytest.mark.parametrize("offset_s", [37, 3600, 12 - get_stamp_ns(0) / 1e9], ids=["TAI", "an hour", "boot time"])
def test_clock_offset_is_compensated_with_warning(client, offset_s):
    client.restart_node()
    status = client.stream_until_status({"thermal": create_stamp_shifter(offset_s)}, mode="fused")
    stamp_difference_s = (stamp_to_ns(status.thermal_stamp) - stamp_to_ns(status.visible_stamp)) / 1e9
    assert stamp_difference_s == pytest.approx(offset_s, abs=1)
    assert abs(status.skew_s) <= 0.1
    assert client.has_logged("sync.offset_s")


def test_frames_with_zero_stamps_pair_by_arrival_time(client):
    def clear_stamp(image):
        image.header.stamp = build_time_message(0)
        return image

    client.restart_node()
    has_ten_fused_frames = lambda: sum(status.mode == "fused" for status in client.received["status"]) >= 10  # noqa: E731
    client.stream_until(has_ten_fused_frames, "ten fused frames", visible=clear_stamp, thermal=clear_stamp)
    assert client.has_logged("stamps are zero")


def test_node_accepts_size_and_bit_depth_changes_mid_stream(client):
    client.restart_node(DETERMINISTIC_SETTINGS, ["image"])
    client.fuse_pair("image")
    image = client.fuse_pair(
        "image",
        visible=lambda image: build_image_message(decode_image(image)[:201, :303, 1], image.header),
        thermal=lambda image: build_image_message((decode_image(image)[:60, :80] // 16).astype(np.uint8), image.header),
    )
    assert (image.width, image.height, image.encoding) == (303, 201, "rgb8")


def test_pairing_failure_is_explained_in_diagnostics(client):
    client.restart_node({"sync.clock": "stamps"})
    client.stream_until(
        lambda: client.has_diagnostic_text("fusion", "no frames pair"),
        "an explanation",
        thermal=create_stamp_shifter(3600),
    )
    assert client.get_diagnostic_status("fusion").level == DiagnosticStatus.ERROR
    assert client.has_logged("sync.clock to auto")
    ages_s = [float(client.get_diagnostic_value(camera.value, "stamp_age_s")) for camera in Camera]
    assert ages_s[0] - ages_s[1] == pytest.approx(3600, abs=10)


def test_each_cause_of_camera_timeout_is_logged(client):
    def wait_for_log(*texts):
        client.wait_until(lambda: all(map(client.has_logged, texts)), f"{texts} in the log", 60)

    client.restart_node()
    namespace = client.node.get_namespace()
    wait_for_log(f"{namespace}/thermal/image has sent no image, though harness still advertises it")
    assert client.has_logged(f"thermal camera: {namespace}/thermal/image, Image, reliable")

    client.recreate_publisher(THERMAL, suffix="_raw")
    wait_for_log(f"nothing publishes {namespace}/thermal/image", f"{namespace}/thermal/image_raw", "thermal_topic:=")

    assert client.set_parameters({"topics.visible_qos": "reliable"}).successful
    client.recreate_publisher(VISIBLE, reliable=False)
    wait_for_log("camera/image is best-effort", "Set topics.visible_qos to auto")

    client.recreate_publisher(THERMAL, String)
    wait_for_log("thermal/image carries std_msgs/msg/String, not Image or CompressedImage")


def test_overloaded_node_fuses_newest_pair_and_counts_every_frame(client):
    def sum_counters(component, prefixes):
        return sum(
            int(pair.value) for pair in client.get_diagnostic_status(component).values if pair.key.startswith(prefixes)
        )

    client.restart_node({"model": "mmnet", "alignment.mode": "off", "sync.clock": "stamps", "sync.lost_after_s": 3600})
    client.record_outputs("hot_spots")
    client.fuse_pair()
    burst = [build_camera_message(camera, index) for index in range(1, 151) for camera in Camera]
    for image, publisher in zip(burst, list(client.camera_publishers.values()) * 150, strict=True):
        publisher.publish(image)
    client.wait_for_output("status", get_stamp_ns(150))
    client.wait_for_diagnostics(
        lambda: sum_counters("fusion", ("fused", "dropped_")) == sum_counters("fusion", "pairs")
    )
    client.wait_for_diagnostics()

    stamps = [stamp_to_ns(status.header.stamp) for status in client.received["status"]]
    assert stamps == sorted(set(stamps))
    assert len(stamps) == sum_counters("fusion", "fused") < 151
    for component in ("visible", "thermal"):
        assert sum_counters(component, "received") == sum_counters(component, ("paired", "waiting", "dropped_"))
        assert sum_counters(component, "paired") == sum_counters("fusion", "pairs")
        assert sum_counters(component, ("received", "lost_in_transport")) == 151 or not HAS_MESSAGE_INFO
    assert sum_counters("fusion", "thermal_frames") == sum_counters("fusion", ("searched", "not_searched_"))
    searched_count = sum(message.searched for message in client.received["hot_spots"])
    assert searched_count == sum_counters("fusion", "searched") > sum_counters("fusion", "fused")


@pytest.mark.parametrize("is_thermal_late", [False, True], ids=["slow visible", "thermal in a late burst"])
def test_every_thermal_frame_is_searched_with_only_compressed_view_subscribed(client, is_thermal_late):
    client.restart_node({"topics.max_backlog_s": 60}, ["view/compressed"])
    client.fuse_pair("view/compressed")
    for index in range(1, 41):
        if is_thermal_late or index == 40:
            client.camera_publishers[VISIBLE].publish(build_camera_message(VISIBLE, index))
        if not is_thermal_late:
            client.camera_publishers[THERMAL].publish(build_camera_message(THERMAL, index))
        time.sleep(0.03)
    for index in range(1, 41) if is_thermal_late else ():
        client.camera_publishers[THERMAL].publish(build_camera_message(THERMAL, index))
    client.wait_until(lambda: client.get_diagnostic_value("fusion", "searched") == "41", "41 searches", 30)
    assert client.get_diagnostic_value("fusion", "thermal_frames") == "41"


def test_hot_spots_report_not_searched_when_thermal_is_lost(client):
    client.restart_node(outputs=("status", "hot_spots"))
    for transforms, mode, searched in (((), "fused", True), ({"thermal": drop_message}, "visible_only", False)):
        status = client.stream_until_status(transforms, mode=mode)
        hot_spots = client.wait_for_output("hot_spots", stamp_to_ns(status.header.stamp))
        assert (hot_spots.searched, bool(hot_spots.hot_spots), hot_spots.aligned) == (
            searched,
            searched,
            status.alignment_locked,
        )


def test_subsecond_clock_offset_is_estimated_so_simultaneous_frames_pair(client):
    """Reproduce usb_cam 0.8.1, whose stamps are up to one second early."""
    client.restart_node()

    def has_simultaneous_pairs():
        recent = client.received["status"][-3:]
        stamp_differences_s = [
            (stamp_to_ns(each.thermal_stamp) - stamp_to_ns(each.visible_stamp)) / 1e9 for each in recent
        ]
        return stamp_differences_s == pytest.approx([0.6] * 3, abs=0.06)

    client.stream_until(has_simultaneous_pairs, "simultaneous pairs", visible=create_stamp_shifter(-0.6))
    assert client.has_logged("sync.offset_s")


def test_full_hd_images_are_delivered_without_loss(client):
    def resize_to_full_hd(image):
        return build_image_message(cv2.resize(decode_image(image), (1920, 1080)), image.header)

    client.restart_node(DETERMINISTIC_SETTINGS, ["image"])
    stamps = [client.publish_pair(visible=resize_to_full_hd) for _ in range(4)]
    client.wait_for_output("image", stamps[-1])
    assert [stamp_to_ns(image.header.stamp) for image in client.received["image"]] == stamps
    assert {len(image.data) for image in client.received["image"]} == {1920 * 1080 * 3}


def test_suspended_viewer_blocks_neither_fusion_nor_detections(client):
    client.restart_node(DETERMINISTIC_SETTINGS, ("status", "hot_spots"))
    viewer = subprocess.Popen([sys.executable, "-c", VIEWER_SCRIPT, client.node.get_namespace()])
    try:
        client.wait_for_diagnostics(
            lambda: "view view/compressed" in client.get_diagnostic_value("fusion", "subscribed_outputs")
        )
        viewer.send_signal(signal.SIGSTOP)
        stamps = [stamp_to_ns(client.fuse_pair("hot_spots").header.stamp) for _ in range(30)]
        client.wait_for_output("status", stamps[-1])
        assert [stamp_to_ns(status.header.stamp) for status in client.received["status"]] == stamps
    finally:
        viewer.send_signal(signal.SIGCONT)
        viewer.terminate()
        viewer.wait()


def test_h264_thermal_stream_is_decoded(client):
    client.restart_node(DETERMINISTIC_SETTINGS, ["thermal"])
    client.recreate_publisher(THERMAL, CompressedImage, "/compressed")
    client.wait_until(client.camera_publishers[THERMAL].get_subscription_count, "the subscription")
    codec = av.CodecContext.create("libx264", "w")
    codec.width, codec.height, codec.pix_fmt, codec.options = 160, 128, "yuv420p", {"tune": "zerolatency"}

    def encode_h264(image):
        grey = np.tile(np.linspace(20, 200, 160).astype(np.uint8), (128, 1)) + 5 * client.pair_index
        (packet,) = codec.encode(av.VideoFrame.from_ndarray(np.dstack([grey] * 3)))
        return CompressedImage(header=image.header, format="h264", data=bytes(packet))

    client.set_parameters({"thermal.polarity": "white_hot"})
    levels = [decode_image(client.fuse_pair("thermal", thermal=encode_h264)).mean() for _ in range(3)]
    assert levels == pytest.approx([110, 115, 120], abs=2)
