"""Tests of the node's alert log, CoT and MAVLink outputs, with receivers on loopback."""

import csv
import json
import re
import shutil
import signal
import socket
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from click.testing import CliRunner
from diagnostic_msgs.msg import DiagnosticStatus

from misfit_ros.cli.main import main
from misfit_ros.geolocation.coordinates import EnuOrigin
from misfit_ros.recordings.alert_log import read_alert_logs
from misfit_ros.recordings.flight import Flight, Mount
from node_client import DETERMINISTIC_SETTINGS

FLIGHT = Flight(duration_s=1, visible_hz=8.7, mount=Mount(fov_ratio=0.8))


@pytest.fixture
def receiver():
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as receiver:
        receiver.bind(("127.0.0.1", 0))
        receiver.setblocking(False)
        yield receiver


def test_killed_node_leaves_a_log_with_the_positions_that_it_sent(start_node, receiver, tmp_path):
    pytest.importorskip("pytak")
    pytest.importorskip("pymavlink")
    url = f"udp://127.0.0.1:{receiver.getsockname()[1]}"
    settings = {"alerts.cot_url": url, "alerts.mavlink_url": f"{url}?system_id=1", "alignment.mode": "auto"}
    process, client = start_node(DETERMINISTIC_SETTINGS | settings)
    client.record_outputs("hot_spots")
    frames = list(FLIGHT.frames())
    client.wait_until(
        lambda: all(each.get_subscription_count() for each in client.publish_telemetry(frames[0], FLIGHT.visible_size)),
        "subscriptions",
    )
    for index, (visible, thermal) in enumerate(zip(frames[::2], frames[1::2], strict=True)):
        client.publish_telemetry(visible, FLIGHT.visible_size)
        client.publish_frame(visible)
        if index == 2:
            client.publish_frame(thermal, np.zeros_like(thermal.load()))
        else:
            client.publish_frame(thermal)
        hot_spots = client.wait_for_output("hot_spots", visible.stamp_ns).hot_spots
    expected = {hot_spot.target_id: (hot_spot.latitude_deg, hot_spot.longitude_deg) for hot_spot in hot_spots}
    assert len(expected) == 4
    for person in FLIGHT.get_people(index / 8.7):
        origin = EnuOrigin(person.latitude_deg, person.longitude_deg)
        assert min(np.linalg.norm(origin.convert_to_enu(*position)) for position in expected.values()) < 3

    cot_positions, text_positions = {}, {}
    log_path = Path(client.get_diagnostic_value("alerts", "log_file"))

    def has_all_outputs():
        with suppress(BlockingIOError):
            while data := receiver.recv(4096):
                if data.startswith(b"<") and (event := ElementTree.fromstring(data)).get("type") == "a-u-G":
                    target_id = int(event.get("uid").rpartition("-")[2])
                    cot_positions[target_id] = tuple(float(event.find("point").get(key)) for key in ("lat", "lon"))
                elif match := re.search(rb"Hot spot (\d+) (\S+),(\S+) \+-", data):
                    text_positions[int(match[1])] = float(match[2]), float(match[3])
        return read_alert_logs([log_path])[1]["thermal_frames"] == index + 1 and all(
            cot_positions.get(target_id) == pytest.approx(position, abs=2e-7)
            and text_positions.get(target_id) == pytest.approx(position, abs=5e-5)
            for target_id, position in expected.items()
        )

    client.wait_until(has_all_outputs, "the targets", 60)
    assert client.get_diagnostic_status("alerts").message == "logging, sending CoT, sending MAVLink"
    client.publish_pair()  # it has no telemetry, so it changes no position
    assert process.stop(signal.SIGKILL) == -signal.SIGKILL
    assert not log_path.is_relative_to(Path.home() / ".ros")

    result = CliRunner().invoke(main, ["review", shutil.copy(log_path, tmp_path), "-o", str(tmp_path / "review")])
    assert result.exit_code == 0, result.output
    assert "1 frame: the thermal image was blank" in result.output and "without a shutdown" in result.output
    with (tmp_path / "review/hot_spots.csv").open(encoding="utf-8-sig") as file:
        rows = {int(row["target_id"]): row for row in csv.DictReader(file)}
    for target_id, position in expected.items():
        row = rows[target_id]
        assert (float(row["latitude_deg"]), float(row["longitude_deg"])) == pytest.approx(position, abs=2e-7)
        assert (tmp_path / f"review/crops/{row['track_id']}.jpg").read_bytes().startswith(b"\xff\xd8")
    features = json.loads((tmp_path / "review/map.geojson").read_text())["features"]
    assert "covered" in {feature["properties"]["layer"] for feature in features}


def test_unwritable_log_is_an_error_in_diagnostics_until_it_is_written(client, tmp_path):
    (tmp_path / "card").touch()
    client.restart_node(DETERMINISTIC_SETTINGS | {"alerts.log_file": f"{tmp_path}/card/alerts.jsonl"}, ["hot_spots"])
    hot_spots = client.fuse_pair("hot_spots").hot_spots
    client.wait_for_diagnostics(lambda: client.has_diagnostic_text("alerts", "cannot write the alert log"))
    assert client.get_diagnostic_status("alerts").level == DiagnosticStatus.ERROR

    (tmp_path / "card").unlink()
    assert client.change_state("deactivate")
    (session,), coverage = read_alert_logs([tmp_path / "card/alerts.jsonl"])
    assert hot_spots and session.tracks.keys() == {hot_spot.track_id for hot_spot in hot_spots}
    assert session.coverage.is_final and coverage["searched"] == 1
