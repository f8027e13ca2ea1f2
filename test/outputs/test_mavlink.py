"""Tests of MAVLink, with a simulated autopilot on loopback or a pseudo-terminal. MAVSDK decodes the messages."""

import json
import os
import socket
import time
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

mavsdk = pytest.importorskip("mavsdk")
dialect = pytest.importorskip("pymavlink.dialects.v20.common", reason="the [mavlink] extra is not installed")

from mavsdk.plugins.mavlink_direct import MavlinkDirect  # noqa: E402

from misfit_ros.outputs import mavlink, target_sender  # noqa: E402
from misfit_ros.outputs.alert_records import BearingFields  # noqa: E402
from misfit_ros.outputs.endpoints import parse_mavlink_url  # noqa: E402
from misfit_ros.outputs.target_queue import TargetReport  # noqa: E402

TEXT = "-33.86785,-151.20733 +-13m 12:03Z"


def pack_heartbeat(system_id, vehicle_type=dialect.MAV_TYPE_QUADROTOR, autopilot=dialect.MAV_AUTOPILOT_ARDUPILOTMEGA):
    codec = dialect.MAVLink(None, system_id, 1)
    return codec.heartbeat_encode(vehicle_type, autopilot, 0, 0, 0).pack(codec)


GROUND_HEARTBEAT = pack_heartbeat(255, dialect.MAV_TYPE_GCS, dialect.MAV_AUTOPILOT_INVALID)


@pytest.fixture
def start_sender(monkeypatch):
    monkeypatch.setattr(target_sender, "POLL_PERIOD_S", 0.002)
    monkeypatch.setattr(mavlink, "DISCOVERY_TIMEOUT_S", 60)
    with ExitStack() as stack:

        def start_thread(url):
            sender = mavlink.MavlinkSender(parse_mavlink_url(url), mavlink.PERIODS._replace(message_s=0, update_s=0))
            sender.start()
            return stack.enter_context(closing(sender))

        yield start_thread


@pytest.fixture
def router():
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as router:
        router.bind(("127.0.0.1", 0))
        router.settimeout(30)
        yield router


def receive_messages(router, text_count):
    """Return the datagrams up to the `text_count`th STATUSTEXT."""
    datagrams = []
    while sum(data[7] == dialect.MAVLINK_MSG_ID_STATUSTEXT for data in datagrams) < text_count:
        datagrams.append(router.recv(300))
    return datagrams


def test_mavsdk_decodes_status_text_of_the_vehicles_system(start_sender, router, build_alert, wait_until):
    sender = start_sender(f"udp://127.0.0.1:{router.getsockname()[1]}")
    sender.add_alert(build_alert(7))
    ping, address = router.recvfrom(300)
    router.sendto(b"\x00noise" + GROUND_HEARTBEAT + pack_heartbeat(42), address)
    datagrams = receive_messages(router, 1)
    for alert in (build_alert(8, "raised", 5.5), build_alert(7, "updated", 1.25), build_alert(8, "retracted")):
        sender.add_alert(alert)
        datagrams += receive_messages(router, 1)
    assert {data[7] for data in [ping, *datagrams]} == {dialect.MAVLINK_MSG_ID_PING, dialect.MAVLINK_MSG_ID_STATUSTEXT}

    messages = []
    with mavsdk.Mavsdk(mavsdk.Configuration.create_with_component_type(mavsdk.ComponentType.GROUND_STATION)) as ground:
        ground.add_any_connection("raw://")
        ground.pass_received_raw_bytes(pack_heartbeat(42))
        plugin = MavlinkDirect(wait_until(ground.get_systems)[0])
        plugin.subscribe_message("STATUSTEXT", lambda message, _: messages.append(message))
        ground.pass_received_raw_bytes(b"".join(datagrams))
        wait_until(lambda: len(messages) == 4)
    assert {(message.system_id, message.component_id) for message in messages} == {(42, 194)}
    assert [
        (fields["severity"], fields["text"]) for fields in (json.loads(message.fields_json) for message in messages)
    ] == [
        (dialect.MAV_SEVERITY_WARNING, f"Hot spot 7 {TEXT}"),
        (dialect.MAV_SEVERITY_INFO, "Hot spot 8 5.50000,-151.20733 +-13m 12:03Z"),
        (dialect.MAV_SEVERITY_INFO, "Hot spot 7 1.25000,-151.20733 +-13m 12:03Z"),
        (dialect.MAV_SEVERITY_INFO, "Hot spot 8 withdrawn"),
    ]


def test_target_is_sent_again_when_ground_heartbeats_resume(start_sender, router, build_alert, monkeypatch):
    sender = start_sender(f"udp://127.0.0.1:{router.getsockname()[1]}?system_id=9")
    address = router.recvfrom(300)[1]
    monkeypatch.setattr(mavlink, "HEARTBEAT_TIMEOUT_S", 0.02)
    for track_id in (1, 2):
        sender.add_alert(build_alert(track_id))
        lost_message = receive_messages(router, 1)[-1]
        time.sleep(0.05)  # longer than HEARTBEAT_TIMEOUT_S
        router.sendto(GROUND_HEARTBEAT, address)
        while f"Hot spot {track_id} {TEXT}".encode() not in (repeated_message := receive_messages(router, 1)[-1]):
            assert track_id == 2
        assert lost_message[5] == repeated_message[5] == 9


def test_serial_port_carries_the_text(start_sender, build_alert):
    controller, device = os.openpty()
    with open(controller, "rb") as port, open(device, "rb"):  # noqa: PTH123 (file descriptors)
        sender = start_sender(f"serial://{os.ttyname(device)}?baud=115200&system_id=3")
        sender.add_alert(build_alert(7))
        header = port.read(10)
        assert (header[5], port.read(header[1] + 2)[1:-2].decode()) == (3, f"Hot spot 7 {TEXT}")
        sender.close()


def test_text_fits_one_message_for_the_longest_values(build_alert):
    def format_text(**changes):
        return mavlink.format_status_text(TargetReport(build_alert(1_234_567, **changes), False, True, False, False))

    position = replace(build_alert(1).position, error_m=250)
    assert format_text(position=position) == "Hot spot 1234567 -33.86785,-151.20733 +-250m"
    bearing = BearingFields(-33.86785, -151.20733, 359.7, 4, 5)
    assert format_text(position=None, bearing=bearing) == "Hot spot 1234567 000T from -33.8678,-151.2073"
    assert format_text(position=None, sensor="visible") == "Visible 1234567 has no position"
