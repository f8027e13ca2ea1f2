"""Tests of the node's published alignment, camera info, hot spots and views, and of the alignment services."""

import time
from dataclasses import replace

import cv2
import numpy as np
import pytest
from sensor_msgs.msg import CameraInfo, Image

from misfit_ros import views
from misfit_ros.alignment.geometry import transform_points
from misfit_ros.frames import Camera, stamp_to_ns
from misfit_ros.imaging.encodings import decode_message
from misfit_ros.pipeline import Pipeline
from misfit_ros.ros.messages import OUTPUT_TOPICS, build_image_message
from node_client import (
    DETERMINISTIC_SETTINGS,
    FAST_SETTINGS,
    FLIGHT,
    assert_image_matches,
    build_header,
    decode_image,
    get_stamp_ns,
    render_image,
)

VISIBLE, THERMAL = Camera
POINTS = np.array([[80.0, 60], [240, 60], [80, 180], [240, 180]])


def compute_alignment_error_px(status):
    mapped_points = transform_points(np.reshape(status.homography, (3, 3)), POINTS)
    return np.linalg.norm(mapped_points - FLIGHT.map_to_thermal(POINTS), axis=1).max()


def test_alignment_is_published_saved_reset_and_reloaded(client, tmp_path):
    path = tmp_path / "rig.yaml"
    settings = DETERMINISTIC_SETTINGS | {"alignment.mode": "auto", "alignment.calibration": str(path)}
    client.restart_node(settings)
    rejection = client.call_trigger("save_calibration")
    assert (rejection.success, "not aligned" in rejection.message, path.exists()) == (False, True, False)

    status = client.stream_until_status(alignment_state="tracking")
    assert status.alignment_locked and status.alignment_confidence >= 0.5
    assert compute_alignment_error_px(status) < 2
    saved = client.call_trigger("save_calibration")
    assert saved.success and str(path) in saved.message

    client.fuse_pair()  # drains the node's queue
    assert client.call_trigger("reset_alignment").success
    assert not client.call_trigger("save_calibration").success

    client.restart_node(settings)
    first = client.fuse_pair()
    assert first.alignment_state in ("unconfirmed", "tracking") and compute_alignment_error_px(first) < 2
    assert first.alignment_locked == (first.alignment_state == "tracking")


def test_camera_info_is_republished_with_output_header(client):
    client.restart_node(DETERMINISTIC_SETTINGS, ["camera_info"])
    k = [300.0, 0.0, 160.0, 0.0, 300.0, 120.0, 0.0, 0.0, 1.0]
    info = CameraInfo(width=320, height=240, k=k, d=[0.01, 0.0, 0.0, 0.0, 0.0], distortion_model="plumb_bob")
    publisher = client.node.create_publisher(CameraInfo, "camera/camera_info", 1)
    client.wait_until(
        lambda: publisher.publish(info) or any(client.fuse_pair("camera_info").k), "the camera's info", 60
    )
    info.header = build_header(VISIBLE, get_stamp_ns(client.pair_index - 1))
    assert client.received["camera_info"][-1] == info


def test_hot_spots_and_views_match_pipeline_across_view_mode_changes(client):
    settings = DETERMINISTIC_SETTINGS | {"thermal.celsius_per_count": 0.01, "thermal.celsius_at_zero": -273.15}
    settings |= {"hot_spots.sensitivity": 0.9}
    client.restart_node(settings, ("image", "view", "hot_spots", "preview/thermal"))
    pipeline = Pipeline.create(FAST_SETTINGS | settings)
    for index, mode in enumerate(("fused", "fused", "iron", "side_by_side", "attention")):
        assert client.set_parameters({"view.mode": mode}).successful
        pipeline.change({"view.mode": mode})
        view = client.fuse_pair("view")
        result = pipeline.process(render_image(VISIBLE, index), render_image(THERMAL, index), get_stamp_ns(index))
        assert_image_matches(view, views.render(result, result.settings.view))
        assert_image_matches(client.wait_for_output("image", get_stamp_ns(index)), result.fused)
        assert_image_matches(client.wait_for_output("preview/thermal", get_stamp_ns(index)), result.thermal_grey)
        hot_spots = client.wait_for_output("hot_spots", get_stamp_ns(index)).hot_spots
        for name in ("track_id", "x", "y", "left", "top", "right", "bottom", "score", "temperature_c"):
            expected = [getattr(hot_spot, name) for hot_spot in result.hot_spots]
            expected = [np.nan if value is None else value for value in expected]
            actual = [getattr(hot_spot, name) for hot_spot in hot_spots]
            assert actual == pytest.approx(expected, abs=0.01, nan_ok=True)
    assert hot_spots and 20 < hot_spots[0].temperature_c < 40


def test_compressed_view_respects_size_and_rate_limits(client):
    limits = {"view.jpeg_max_side_px": 160, "view.jpeg_max_kb": 4, "view.jpeg_max_hz": 2, "view.rings": False}
    client.restart_node(DETERMINISTIC_SETTINGS | limits, ("image", "view/compressed"))
    jpegs, started_s = client.received["view/compressed"], time.monotonic()
    client.stream_until(lambda: len(jpegs) >= 4, "four JPEG images")
    assert time.monotonic() - started_s > 1.2  # three periods, minus half a period of allowed jitter
    for jpeg in jpegs[:4]:
        assert len(jpeg.data) <= 4000
        rgb = cv2.imdecode(np.frombuffer(jpeg.data, np.uint8), cv2.IMREAD_COLOR)[..., ::-1]
        assert max(rgb.shape) <= 160
        fused = decode_image(client.wait_for_output("image", stamp_to_ns(jpeg.header.stamp)))
        np.testing.assert_allclose(rgb[-len(rgb) // 4 :].mean((0, 1)), fused[180:].mean((0, 1)), atol=6)


def test_latest_policy_publishes_one_output_per_visible_frame(client):
    client.restart_node(DETERMINISTIC_SETTINGS | {"sync.policy": "latest"})
    frames = sorted(replace(FLIGHT, duration_s=1).frames(), key=lambda f: (f.stamp_ns, f.camera is VISIBLE))
    for frame in frames:
        client.publish_frame(frame)
        if frame.camera is VISIBLE:
            assert abs(client.wait_for_output("status", frame.stamp_ns).skew_s) <= 0.25
    assert [status.mode for status in client.received["status"]] == ["fused"] * 30


def test_cv_bridge_decodes_every_image_output(client):
    bridge = pytest.importorskip("cv_bridge", reason="ROS's cv_bridge is not installed").CvBridge()
    names = [*(name for name in OUTPUT_TOPICS if OUTPUT_TOPICS[name][0] is Image), "view/compressed"]
    client.restart_node(DETERMINISTIC_SETTINGS | {"view.jpeg_max_hz": 120}, names)
    for dtype in (np.uint16, np.uint8, np.int16, np.int32, np.float32):
        thermal = (render_image(THERMAL, client.pair_index) // 4).astype(dtype)
        stamp_ns = client.publish_pair(
            thermal=lambda image, thermal=thermal: build_image_message(thermal, image.header)
        )
        for name in names[:-1]:
            image = client.wait_for_output(name, stamp_ns)
            np.testing.assert_array_equal(bridge.imgmsg_to_cv2(image), decode_image(image))
        assert bridge.imgmsg_to_cv2(client.wait_for_output("thermal", stamp_ns)).dtype == dtype
        fused = client.wait_for_output("image", stamp_ns)
        np.testing.assert_array_equal(bridge.imgmsg_to_cv2(fused, "bgr8"), decode_image(fused)[..., ::-1])
    jpeg = client.wait_for_output("view/compressed", get_stamp_ns(0))
    np.testing.assert_allclose(bridge.compressed_imgmsg_to_cv2(jpeg, "rgb8"), decode_message(jpeg, VISIBLE), atol=2)


@pytest.mark.parametrize(
    "encoding", ["rgb8", "bgr8", "rgba8", "bgra8", "mono8", "yuv422", "bayer_rggb8", "bayer_gbrg8"]
)
def test_decode_message_matches_cv_bridge(encoding):
    bridge = pytest.importorskip("cv_bridge", reason="ROS's cv_bridge is not installed").CvBridge()
    channels = bridge.encoding_to_dtype_with_channels(encoding)[1]
    stored = np.random.default_rng(0).integers(0, 256, (6, 8, channels), np.uint8)
    image = Image(height=6, width=8, step=8 * channels, encoding=encoding, data=stored.tobytes())
    np.testing.assert_array_equal(decode_message(image, VISIBLE), bridge.imgmsg_to_cv2(image, "rgb8"))
