"""Tests of the node process's startup and shutdown, and of the `play` and `demo` commands."""

import re
import signal
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from sensor_msgs.msg import Image

from misfit_ros import views
from misfit_ros.demo.harness import create_unique_namespace
from misfit_ros.frames import Camera, stamp_to_ns
from misfit_ros.pipeline import Pipeline
from misfit_ros.recordings.bags.writer import BagWriter, write_bag
from node_client import DETERMINISTIC_SETTINGS, FAST_SETTINGS, FLIGHT, NodeClient, decode_image


def build_command(*arguments, hidden_module=None):
    """Return the command line that runs `misfit` with `arguments`, with imports of `hidden_module` failing."""
    prelude = f"import sys; sys.modules[{hidden_module!r}] = None; " if hidden_module else ""
    return [sys.executable, "-c", f"{prelude}from misfit_ros.cli.main import main; main()", *map(str, arguments)]


def run_command(*arguments, hidden_module=None):
    return subprocess.run(
        build_command(*arguments, hidden_module=hidden_module), capture_output=True, text=True, timeout=300
    )


def test_node_starts_from_parameter_file_without_clock_and_exits_cleanly_under_load(start_node, tmp_path):
    file = tmp_path / "rig.yaml"
    file.write_text("/**:\n  ros__parameters:\n    use_sim_time: true\n    sync:\n      max_wait_s: 1\n      clok: x\n")
    process, client = start_node({}, "--params-file", str(file), "-r", "thermal/image:=boson/image_raw")
    client.recreate_publisher(Camera.THERMAL, topic="boson/image_raw")
    client.record_outputs("status")  # waits for diagnostics, which must not depend on /clock
    assert client.stream_until_status(mode="fused").header.frame_id == "visible_frame"
    assert client.get_parameter("sync.max_wait_s") == 1
    assert "sync.clok" in process.log and "sync.clock" in process.log
    assert f"on {'cuda' if torch.cuda.is_available() else 'cpu'}" in process.log

    for _ in range(10):
        client.publish_pair()
    process.popen.send_signal(signal.SIGINT)  # ros2 launch sends a second SIGINT
    assert process.stop() == 0
    assert "Traceback" not in process.log


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_node_exits_cleanly_on_signal_during_startup(start_node, signal_number):
    process, client = start_node()
    client.wait_until(lambda: "cv2" in Path(f"/proc/{process.popen.pid}/maps").read_text(), "OpenCV to load")
    assert process.stop(signal_number) == 0
    assert "Traceback" not in process.log


def test_node_warns_once_and_fuses_without_custom_messages(ros, tmp_path):
    log, namespace = tmp_path / "log", create_unique_namespace()
    command = build_command(
        "node", "--model", "lut", "--ros-args", "-r", f"__ns:={namespace}", hidden_module="misfit_ros.msg"
    )
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as node:
        try:
            with closing(NodeClient(namespace)) as client:
                client.record_outputs("image")
                client.stream_until(lambda: len(client.received["image"]) > 2, "three images")
                assert decode_image(client.received["image"][-1]).shape == (240, 320, 3)
                assert client.node.count_publishers("fusion/status") == 0
        finally:
            node.terminate()
    assert node.returncode == 0
    assert log.read_text().count("fusion/status, hot_spots and alerts are off") == 1


@pytest.mark.parametrize(
    ("arguments", "hidden_module", "expected_error"),
    [
        ((), "rclpy", "Source ROS 2"),
        ((), "onnxruntime", f"{sys.executable} cannot import"),
        (("--model", "lut", "--ros-args", "-r", "thermal/image:=camera/image"), None, "each needs a topic of its own"),
        (("--device", "cuda"), None, "device is cuda, but "),
    ],
    ids=["no ROS", "no ONNX Runtime", "one topic", "no GPU"],
)
def test_startup_failure_exits_with_reason(monkeypatch, arguments, hidden_module, expected_error):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    completed = run_command("node", *arguments, hidden_module=hidden_module)
    assert completed.returncode == 1
    assert expected_error in completed.stderr and "Traceback" not in completed.stderr


def test_play_publishes_bag_as_recorded(client, tmp_path):
    frames = list(replace(FLIGHT, duration_s=0.5).frames())
    write_bag(frames, tmp_path / "bag")
    received_images = []
    client.node.create_subscription(Image, "replayed", received_images.append, 30)
    client.node.create_subscription(Image, "replayed_thermal", lambda _: None, 30)
    remaps = ("/camera/image:=replayed", "/thermal/image:=replayed_thermal", f"__ns:={client.node.get_namespace()}")
    completed = run_command(
        "play", tmp_path / "bag", "--wait", "--ros-args", *(token for remap in remaps for token in ("-r", remap))
    )
    assert completed.returncode == 0, completed.stderr
    visible_frames = [frame for frame in frames if frame.camera is Camera.VISIBLE]
    client.wait_until(lambda: len(received_images) == len(visible_frames), "every image", 60)
    for image, frame in zip(received_images, visible_frames, strict=True):
        assert (stamp_to_ns(image.header.stamp), image.header.frame_id) == (frame.stamp_ns, frame.frame_id)
        np.testing.assert_array_equal(decode_image(image), frame.load())


def test_bag_end_is_reported_and_recorded_outputs_are_not_replayed(client, tmp_path):
    with BagWriter(tmp_path / "bag") as bag:
        for frame in replace(FLIGHT, duration_s=0.5).frames():
            bag.write_frame(frame)
            bag.write_image("/fusion/image", np.zeros((2, 2, 3), np.uint8), frame)
    client.restart_node(outputs=["image"])
    list(map(client.destroy_publisher, Camera))
    namespace = client.node.get_namespace()
    remaps = [f"/{name}:={namespace}/{name}" for name in ("camera/image", "thermal/image", "fusion/image")]
    assert not run_command(
        "play", tmp_path / "bag", "--wait", "--ros-args", *(token for remap in remaps for token in ("-r", remap))
    ).returncode
    client.wait_for_diagnostics(lambda: client.has_diagnostic_text("thermal", "the bag has ended"))
    assert {image.width for image in client.received["image"]} == {320}


def test_demo_saves_operator_view_as_video(tmp_path):
    write_bag(replace(FLIGHT, duration_s=1).frames(), tmp_path / "bag")
    setting_options = [
        token for name, value in DETERMINISTIC_SETTINGS.items() for token in ("--set", f"{name}={value}")
    ]
    completed = run_command(
        "demo", "--bag", tmp_path / "bag", "-o", tmp_path / "demo.mp4", "--model", "lut", *setting_options
    )
    assert re.search("Saved [5-9] fused frames", completed.stdout), completed.stderr  # a busy node skips a view
    with av.open(str(tmp_path / "demo.mp4")) as video:
        first = next(video.decode(video=0)).to_ndarray(format="rgb24")
    visible, thermal = FLIGHT.visible(0), FLIGHT.thermal(0)
    result = Pipeline.create(FAST_SETTINGS | DETERMINISTIC_SETTINGS).process(visible, thermal, FLIGHT.start_ns)
    panel = views.render_panel(
        visible,
        result.thermal_grey,
        views.render(result, result.settings.view),
        result.attention_visible,
        result.attention_thermal,
    )
    assert np.abs(first[: len(panel), : panel.shape[1]] - panel.astype(float)).mean() < 5
