"""Tests of the launch file and `ros2` commands. They need a full ROS 2 installation, as the ROS wheels lack both."""

import os
import re
import shutil
import signal
import subprocess
import time
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.serialization import serialize_message
from rosbags.rosbag2 import Writer
from rosgraph_msgs.msg import Clock
from stream_server import SECRET, StreamServer, create_stream_url, render_view

from misfit_ros.demo.harness import create_unique_namespace
from misfit_ros.frames import Camera, stamp_to_ns
from misfit_ros.recordings.bags.messages import load_typestore
from misfit_ros.ros.messages import IMAGE_TOPICS, build_time_message
from misfit_ros.settings.files import NODE_NAME, load_settings
from node_client import NodeClient, build_camera_message, get_stamp_ns

ROS2 = shutil.which("ros2")
pytestmark = pytest.mark.skipif(not ROS2, reason="ROS's launch packages and ros2 command are not installed")


def run_ros2(*arguments):
    return subprocess.run([ROS2, *arguments], capture_output=True, text=True, timeout=300)


@contextmanager
def run_in_background(*arguments, expected_error_count=0):
    """Run a `ros2` command during the context, then send SIGINT to its process group and assert a clean exit."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen([ROS2, *arguments], **options) as process:
        try:
            yield
        finally:
            os.killpg(process.pid, signal.SIGINT)
            print(log := process.communicate()[0])  # noqa: T201 (shown when the test fails)
    assert process.returncode == 0
    assert "Traceback" not in log and SECRET not in log and log.count("[ERROR]") == expected_error_count


def launch_node(expected_error_count=0, **arguments):
    launch_arguments = [f"{name}:={value}" for name, value in arguments.items()]
    return run_in_background(
        "launch", "misfit_ros", "fusion.launch.py", *launch_arguments, expected_error_count=expected_error_count
    )


def write_all_topics_bag(path, namespace):
    """Write the bag that `ros2 bag record -a` would record of a simulated flight with the node running."""
    with Writer(path, version=8) as writer:
        connections = {}
        for index in range(20):
            messages = {
                f"{namespace}/{topic}": build_camera_message(camera, index) for camera, topic in IMAGE_TOPICS.items()
            }
            messages[f"{namespace}/fusion/image"] = build_camera_message(Camera.VISIBLE, index)
            messages |= {
                "/diagnostics": DiagnosticArray(),
                "/clock": Clock(clock=build_time_message(get_stamp_ns(index))),
            }
            for topic, message in messages.items():
                if topic not in connections:
                    type_name = f"{message.__module__.partition('.')[0]}/msg/{type(message).__name__}"
                    connections[topic] = writer.add_connection(topic, type_name, typestore=load_typestore())
                writer.write(connections[topic], get_stamp_ns(index), serialize_message(message))


def test_scenarios_pass_under_launch_testing():
    pytest.importorskip("launch_testing", reason="ROS's launch_testing is not installed")
    file = Path(__file__).parent / "support/fusion_launch.py"
    completed = subprocess.run(["launch_test", file], capture_output=True, text=True, timeout=900)
    assert completed.returncode == 0, completed.stdout + completed.stderr


def test_launch_arguments_reach_the_node_the_player_and_rviz(ros, tmp_path, monkeypatch):
    """Replace `ros2 bag` and rviz2 with stubs that record their arguments."""
    for program in ("bin/ros2", "lib/rviz2/rviz2", "share/ament_index/resource_index/packages/rviz2"):
        (tmp_path / program).parent.mkdir(parents=True)
        (tmp_path / program).write_text('#!/bin/sh\necho "$@" > "$0.tmp" && mv "$0.tmp" "$0.called"\n')
        (tmp_path / program).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("AMENT_PREFIX_PATH", str(tmp_path), prepend=os.pathsep)
    (tmp_path / "rig.yaml").write_text("model: mmnet\nview.mode: iron\n")
    namespace = create_unique_namespace()
    arguments = {
        "namespace": namespace,
        "thermal_topic": "lepton/image_raw",
        "model": "lut",
        "device": "cpu",
        "preset": "lepton",
        "autopilot": "px4",
        "autopilot_namespace": "/px4_1",
        "camera_tilt_deg": 45,
        "params_file": tmp_path / "rig.yaml",
        "calibration": tmp_path / "day 1: 007.yaml",
        "bag": tmp_path,
        **dict.fromkeys(("use_sim_time", "rviz", "loop"), "true"),
    }
    with launch_node(**arguments), closing(NodeClient(namespace)) as client:
        client.recreate_publisher(Camera.THERMAL, topic="lepton/image_raw")
        client.record_outputs("status")
        client.stream_until_status(mode="fused")
        names = ("model", "device", "view.mode", "thermal.celsius_per_count", "use_sim_time", "alignment.calibration")
        assert list(map(client.get_parameter, names)) == [
            "lut",
            "cpu",
            "iron",
            0.01,
            True,
            str(arguments["calibration"]),
        ]
        names = ("autopilot.name", "autopilot.namespace", "ground.camera_tilt_deg")
        assert list(map(client.get_parameter, names)) == ["px4", "/px4_1", 45]
        client.wait_until((tmp_path / "bin/ros2.called").exists, "the player")
    player_arguments, rviz_arguments = (
        (tmp_path / f"{name}.called").read_text().split() for name in ("bin/ros2", "lib/rviz2/rviz2")
    )
    assert player_arguments[:3] == ["bag", "play", str(tmp_path)] and {"--loop", "--clock", "--exclude-regex"} <= set(
        player_arguments
    )
    assert Path(rviz_arguments[1]).is_file() and {f"__ns:={namespace}", "thermal/image:=lepton/image_raw"} <= set(
        rviz_arguments
    )


@pytest.mark.skipif(not find_spec("ros2bag"), reason="ROS's rosbag2 is not installed")
@pytest.mark.parametrize("is_humble", [False, True])
def test_launch_plays_camera_topics_and_one_clock_but_no_recorded_outputs(ros, tmp_path, monkeypatch, is_humble):
    def count_player_publishers(topic):
        return sum(each.node_name == "rosbag2_player" for each in client.node.get_publishers_info_by_topic(topic))

    if is_humble:  # newer players also accept Humble's options
        monkeypatch.setenv("ROS_DISTRO", "humble")
    namespace = create_unique_namespace()
    write_all_topics_bag(tmp_path / "bag", namespace)
    arguments = {"namespace": namespace, "model": "lut", "bag": tmp_path / "bag", "loop": True, "use_sim_time": True}
    with launch_node(**arguments), closing(NodeClient(namespace)) as client:
        for camera in Camera:
            client.destroy_publisher(camera)
        client.record_outputs("status")
        client.wait_until(lambda: any(status.mode == "fused" for status in client.received["status"]), "a fused image")
        client.wait_until(
            lambda: count_player_publishers("camera/image") and count_player_publishers("/clock"), "the player"
        )
        assert list(map(count_player_publishers, ("thermal/image", "/clock", "fusion/image", "/diagnostics"))) == [
            1,
            1,
            0,
            0,
        ]


def test_launch_restarts_a_killed_stream_player_and_never_logs_the_url(ros, tmp_path, monkeypatch):
    def read_logs():
        return "".join(path.read_text() for path in tmp_path.rglob("*.log"))

    monkeypatch.setenv("ROS_LOG_DIR", str(tmp_path))
    namespace, url = create_unique_namespace(), create_stream_url()
    arguments = {"namespace": namespace, "model": "lut", "stream": url, "listen": True, "thermal_topic": "ir"}
    with (
        launch_node(expected_error_count=1, **arguments),
        closing(NodeClient(namespace)) as client,
        closing(StreamServer(url, render_view("both"), push=True)) as sender,
    ):
        list(map(client.destroy_publisher, Camera))
        client.record_outputs("status")
        client.wait_until(lambda: any(status.mode == "fused" for status in client.received["status"]), "a fused image")
        assert client.get_parameter("sync.clock") == "stamps"
        os.kill(int(re.search(r"misfit-\d\]: process started with pid \[(\d+)", read_logs())[1]), signal.SIGKILL)
        sender.image = render_view("thermal")
        killed_ns = time.time_ns()

        def has_restarted():
            status = client.received["status"][-1]
            return status.visible_state == "lost" and stamp_to_ns(status.thermal_stamp) > killed_ns

        client.wait_until(has_restarted, "the restarted player")
    assert "process has died" in read_logs() and SECRET not in read_logs()


@pytest.mark.parametrize(
    ("argument", "expected_error"),
    [("bag:=rtsp://127.0.0.1/", "pass a URL as stream:=URL"), ("stream:=rtps://127.0.0.1/", "must start with one of")],
)
def test_launch_rejects_a_misplaced_or_malformed_url_without_logging_it(argument, expected_error):
    completed = run_ros2("launch", "--debug", "misfit_ros", "fusion.launch.py", argument + SECRET)
    output = completed.stdout + completed.stderr
    assert completed.returncode and expected_error in output and SECRET not in output


def test_ros2_run_starts_node_and_ros2_param_changes_settings(ros, tmp_path):
    def run_param_command(verb, *arguments):
        completed = run_ros2("param", verb, "--no-daemon", "--spin-time", "3", f"{namespace}/{NODE_NAME}", *arguments)
        return completed.stdout + completed.stderr

    namespace = create_unique_namespace()
    command = ("run", "misfit_ros", "fusion_node", "--ros-args", "-r", f"__ns:={namespace}", "-p", "model:=lut")
    with run_in_background(*command), closing(NodeClient(namespace)) as client:
        client.record_outputs("status")
        assert "successful" in run_param_command("set", "view.mode", "iron")
        assert "successful" in run_param_command("set", "view.isotherm", "off")  # YAML parses off as false
        assert "successful" in run_param_command("set", "hot_spots.sensitivity", "1")
        assert "view.mode" in run_param_command("set", "view.moed", "iron")
        (tmp_path / "dump.yaml").write_text(run_param_command("dump"))
    dumped = load_settings([tmp_path / "dump.yaml"])
    assert (dumped.model, dumped.view.mode, dumped.view.isotherm, dumped.hot_spots.sensitivity) == (
        "lut",
        "iron",
        "off",
        1,
    )
    assert "--recipe" in run_ros2("run", "misfit_ros", "train", "--help").stdout
