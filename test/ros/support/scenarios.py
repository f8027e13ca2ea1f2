"""End-to-end checks of a running node, run by test_scenarios.py under pytest and by fusion_launch.py under launch."""

import array
import tempfile
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path

import cv2
import numpy as np
from sensor_msgs.msg import CompressedImage

from misfit_ros.frames import Camera, stamp_to_ns
from misfit_ros.pipeline import Pipeline
from misfit_ros.recordings.bags.reader import BagReader
from misfit_ros.recordings.bags.writer import DEFAULT_IMAGE_TOPICS, BagWriter
from misfit_ros.ros.player import BagPlayer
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
IMAGE_OUTPUTS = ("image", "attention/visible", "attention/thermal", "thermal")


def check_outputs_match_pipeline(client):
    settings = DETERMINISTIC_SETTINGS | {"model": "misfit"}
    client.restart_node(settings, (*IMAGE_OUTPUTS, "camera_info", "status"))
    pipeline = Pipeline.create(FAST_SETTINGS | settings)
    for index in range(5):
        status = client.fuse_pair()
        result = pipeline.process(render_image(VISIBLE, index), render_image(THERMAL, index), get_stamp_ns(index))
        expected = result.fused, result.attention_visible, result.attention_thermal, result.aligned_thermal
        for output, encoding, expected_image in zip(
            IMAGE_OUTPUTS, ("rgb8", "mono8", "mono8", "mono16"), expected, strict=True
        ):
            image = client.wait_for_output(output, get_stamp_ns(index))
            assert (image.header, image.encoding) == (build_header(VISIBLE, get_stamp_ns(index)), encoding)
            assert image.step * image.height == len(image.data) == expected_image.nbytes
            assert_image_matches(image, expected_image)
        info = client.wait_for_output("camera_info", get_stamp_ns(index))
        assert (info.header, info.width, info.height, any(info.k)) == (status.header, 320, 240, False)
        assert stamp_to_ns(status.visible_stamp) == stamp_to_ns(status.thermal_stamp) == get_stamp_ns(index)
        assert (status.mode, status.alignment_state, status.alignment_locked) == ("fused", "off", False)
        assert status.skew_s == 0 < status.latency_s
    assert {len(messages) for messages in client.received.values()} == {5}


def check_looped_bag_pairs_identically(client):
    client.restart_node(DETERMINISTIC_SETTINGS)
    frames = list(replace(FLIGHT, duration_s=3).frames())
    visible_stamps, thermal_stamps = (
        [frame.stamp_ns for frame in frames if frame.camera is camera] for camera in Camera
    )
    expected = [(min(visible_stamps, key=lambda stamp: abs(stamp - thermal)), thermal) for thermal in thermal_stamps]
    assert (len(visible_stamps), len(expected)) == (90, 27)

    statuses = client.received["status"]
    with tempfile.TemporaryDirectory() as directory:
        with BagWriter(Path(directory, "bag")) as writer:
            for frame in frames:
                writer.write_image(
                    client.node.get_namespace() + DEFAULT_IMAGE_TOPICS[frame.camera], frame.load(), frame
                )
        with closing(BagPlayer(BagReader(Path(directory, "bag")))) as player:
            player.wait_for_subscribers(require_image_subscribers=True)
            thermal_count = 0
            # Starting a fourth loop flushes the third loop's last pair. Waiting for outputs prevents queue overflow.
            for frame, _ in zip(
                frames * 3 + frames[:2], chain(*(player.play_messages(4) for _ in range(4))), strict=False
            ):
                thermal_count += frame.camera is THERMAL
                client.wait_until(
                    lambda min_count=thermal_count - 1: len(statuses) >= min_count, f"{thermal_count - 1} outputs", 60
                )
    pairs = [(stamp_to_ns(status.visible_stamp), stamp_to_ns(status.thermal_stamp)) for status in statuses]
    assert pairs[: 3 * 27] == 3 * expected
    assert [round(status.skew_s * 1e9) for status in statuses[:27]] == [
        thermal - visible for visible, thermal in expected
    ]


def check_recovery_from_invalid_image(client):
    def truncate_data(image):
        image.data = image.data[:1000]
        return image

    def set_invalid_step(image):
        image.step = image.width
        return image

    client.restart_node(DETERMINISTIC_SETTINGS)
    for camera, corrupt, cause in (
        (VISIBLE, truncate_data, "but data has 1000"),
        (THERMAL, set_invalid_step, "step is 160"),
    ):
        client.publish_pair(**{camera.value: corrupt})
        client.wait_until(
            lambda component=camera.value, cause=cause: client.has_diagnostic_text(component, cause), cause
        )
        assert client.fuse_pair().mode == "fused"
    client.wait_for_diagnostics(lambda: client.get_diagnostic_value("fusion", "fused") == "2")
    assert client.get_diagnostic_value("fusion", "dropped_bad_image") == "2"
    assert len(client.received["status"]) == 2


def check_output_is_independent_of_encoding(client):
    def create_reencoder(encoding, convert, padding=0, big_endian=False):
        def transform(image):
            rows = convert(decode_image(image)).reshape(image.height, -1).view(np.uint8)
            rows = np.pad(rows, ((0, 0), (0, padding)), constant_values=255)
            image.encoding, image.step, image.is_bigendian = encoding, rows.shape[1], int(big_endian)
            image.data = array.array("B", rows.tobytes())
            return image

        return transform

    def create_png_encoder(image_format):
        def transform(image):
            stored = decode_image(image)[..., ::-1] if image.encoding == "rgb8" else decode_image(image)
            data = array.array("B", cv2.imencode(".png", stored)[1].tobytes())
            return CompressedImage(header=image.header, format=image_format, data=data)

        return transform

    def assert_next_output_matches(**transforms):
        index = client.pair_index
        fused = client.fuse_pair("image", **transforms)
        result = pipeline.process(render_image(VISIBLE, index), render_image(THERMAL, index), get_stamp_ns(index))
        assert_image_matches(fused, result.fused)

    client.restart_node(DETERMINISTIC_SETTINGS, ["image"])
    pipeline = Pipeline.create(FAST_SETTINGS | DETERMINISTIC_SETTINGS)
    assert_next_output_matches(visible=create_reencoder("bgr8", lambda rgb: rgb[..., ::-1], padding=7))
    assert_next_output_matches(
        thermal=create_reencoder("16UC1", lambda counts: counts.byteswap(), padding=3, big_endian=True)
    )
    client.recreate_publisher(VISIBLE, CompressedImage, "/compressed")  # image_transport's subtopic
    client.recreate_publisher(THERMAL, CompressedImage, "/compressed")
    client.record_outputs()
    assert_next_output_matches(
        visible=create_png_encoder("rgb8; png compressed bgr8"), thermal=create_png_encoder("mono16; png compressed ")
    )
    client.recreate_publisher(THERMAL)
    client.record_outputs()
    assert_next_output_matches(visible=create_png_encoder("png"))


def check_subscriptions_match_publisher_reliability(client):
    client.restart_node()
    for best_effort_camera in Camera:
        for camera in Camera:
            client.recreate_publisher(camera, reliable=camera is not best_effort_camera)
        expected_qos = ["best_effort" if camera is best_effort_camera else "reliable" for camera in Camera]
        client.wait_for_diagnostics(
            lambda expected_qos=expected_qos: (
                [client.get_diagnostic_value(camera.value, "qos") for camera in Camera] == expected_qos
            )
        )
        start_ns = get_stamp_ns(client.pair_index)
        while stamp_to_ns(client.stream_until_status(mode="fused").visible_stamp) < start_ns:
            pass


SCENARIOS = (
    check_outputs_match_pipeline,
    check_looped_bag_pairs_identically,
    check_recovery_from_invalid_image,
    check_output_is_independent_of_encoding,
    check_subscriptions_match_publisher_reliability,
)
