"""Tests of `misfit play URL`, with a real node and a server on loopback."""

import os
import signal
import subprocess
import sys
from contextlib import closing, contextmanager

import numpy as np
import pytest
from click.testing import CliRunner
from sensor_msgs.msg import Image
from stream_server import SECRET, StreamServer, create_stream_url, render_camera, render_view

from misfit_ros.cli.main import main
from misfit_ros.frames import Camera, stamp_to_ns
from misfit_ros.ros.messages import OUTPUT_TOPICS
from misfit_ros.ros.stream_url import resolve_stream_url
from node_client import decode_image


@contextmanager
def run_player(client, log_path, *arguments, **environment):
    """Run `misfit play` in the client's namespace, then interrupt it and assert a clean exit without SECRET."""
    namespace_arguments = ("--ros-args", "-r", f"__ns:={client.node.get_namespace()}")
    command = [sys.executable, "-m", "misfit_ros", "play", *arguments, *namespace_arguments]
    with (
        log_path.open("w") as log_file,
        subprocess.Popen(command, stdout=log_file, stderr=log_file, env=os.environ | environment) as process,
    ):
        try:
            yield
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 0
        finally:
            process.kill()
            print(log := log_path.read_text())  # noqa: T201 (shown when the test fails)
    assert SECRET not in log and "Traceback" not in log


@pytest.mark.skipif("alerts" not in OUTPUT_TOPICS, reason="this package's messages are not built")
def test_side_by_side_stream_gives_alerts_before_and_after_the_server_restarts(client, tmp_path):
    def find_alerts_since(start_ns):
        alerts = [alert for alert in client.received["alerts"] if not (alert.retracted or alert.crop_update)]
        return [alert for alert in alerts if stamp_to_ns(alert.header.stamp) > start_ns]

    client.restart_node({"sync.clock": "stamps"}, outputs=["alerts", "status"])
    list(map(client.destroy_publisher, Camera))
    url, log_path = create_stream_url(), tmp_path / "play.log"
    with run_player(client, log_path, url):
        client.wait_until(lambda: "Connection refused" in log_path.read_text(), "a connection attempt", 60)
        for is_flipped in (False, True):  # flipping moves the people, so that they are new tracks
            start_ns = client.node.get_clock().now().nanoseconds
            with closing(StreamServer(url, render_view("both")[:: -1 if is_flipped else 1].copy())):
                client.wait_until(lambda start_ns=start_ns: find_alerts_since(start_ns), "an alert")
    assert any(status.mode == "fused" and status.skew_s == 0 for status in client.received["status"])
    assert log_path.read_text().count("receiving h264 video from rtmp://***@127.0.0.1:") == 2


def test_listener_accepts_a_second_push_and_exits_while_waiting_for_a_third(client, tmp_path):
    def has_expected_image():
        return images and np.abs(decode_image(images[-1])[..., 0] - expected[..., 0].astype(int)).mean() < 3

    images, url, log_path = [], create_stream_url(), tmp_path / "play.log"
    client.node.create_subscription(Image, "pushed", images.append, 1)
    remap = ("--ros-args", "-r", "thermal/image:=pushed", "-r", "camera/image:=unused", "--")
    with run_player(client, log_path, "env:DRONE_URL", "--listen", "--split", "right", *remap, DRONE_URL=url):
        for step in (1, -1):
            expected = render_camera(Camera.THERMAL)[::step]
            with closing(StreamServer(url, render_view("swapped")[::step].copy(), push=True)):
                client.wait_until(has_expected_image, "the thermal half", 60)


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ("play rtps://pilot:SECRET@127.0.0.1/live", "must start with one of rtsp://"),
        ("play rtsp:/pilot:SECRET@127.0.0.1/live", "must start with one of rtsp://"),
        ("play pilot:SECRET@127.0.0.1/live", "neither an existing bag nor a URL"),
        ("play rtsp://127.0.0.1:1/SECRET@127.0.0.1/live", "/ as %2F"),
        ("play rtsp://pilot:SECRET#1@127.0.0.1/live", "# as %23"),
        ("play rtsp://pilot:[SECRET]@127.0.0.1/live", "[ as %5B"),
        ("play rtsp://127.0.0.1:SECRET/live", "HOST[:PORT]"),
        ("play rtmp://:1935/SECRET --listen", "HOST[:PORT]"),
        ("play rtsp://127.0.0.1/SECRET --listen", "listen requires an rtmp:// URL"),
        ("play rtmp://127.0.0.1/SECRET --loop", "--loop does not apply to a live stream"),
        ("play . --split left", "--split does not apply to a bag"),
        ("play . rtmp://127.0.0.1/SECRET", "unexpected 'rtmp://127.0.0.1/***'"),
        ("play env:MISFIT_UNSET_VARIABLE", "MISFIT_UNSET_VARIABLE is not set"),
        ("play env:rtmp://127.0.0.1/SECRET", "is not set"),
        ("play missing_bag", "'missing_bag' does not exist"),
        ("inspect rtmp://127.0.0.1/SECRET", "does not exist"),
        ("rtmp://127.0.0.1/SECRET", "No such command"),
    ],
)
def test_invalid_source_gives_an_error_without_credentials(arguments, expected_error, monkeypatch):
    monkeypatch.setattr("misfit_ros.cli.play._play_stream", lambda *_: pytest.fail("the source was accepted"))
    result = CliRunner().invoke(main, arguments.replace("SECRET", SECRET).split())
    assert result.exit_code and expected_error in result.output and SECRET not in result.output


@pytest.mark.parametrize("address", ["pilot:p@ss%2F@127.0.0.1:8554/Live?a=b&c=d", "[::1]/live"])
def test_pasted_url_is_normalised_without_changing_its_address(address):
    assert resolve_stream_url(f" RTSP://{address}\r\n", {}) == f"rtsp://{address}"
