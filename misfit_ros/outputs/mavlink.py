"""Targets as MAVLink STATUSTEXT, for QGroundControl and Mission Planner. This module needs the [mavlink] extra.

Both show the text of any component that has the vehicle's system ID, and an autopilot forwards it without acting on it.
The messages that would draw on their maps are unsafe: ADSB_VEHICLE feeds collision avoidance, and mission items and
regions of interest change the flight. No HEARTBEAT is sent, since ground stations and failsafes react to its absence.
"""

import math
from contextlib import suppress
from datetime import datetime, timezone

import serial
from pymavlink.dialects.v20 import common as dialect

from misfit_ros.outputs.endpoints import Endpoint
from misfit_ros.outputs.target_queue import SendPeriods, TargetReport
from misfit_ros.outputs.target_sender import IO_TIMEOUT_S, Connection, SocketConnection, TargetSender

PERIODS = SendPeriods(message_s=0.5, update_s=10.0, repeat_s=60.0, repeat_spacing_s=10.0)
"""At most 130 bytes a second, which leaves a telemetry radio to the autopilot."""
COMPONENT_ID = dialect.MAV_COMP_ID_ONBOARD_COMPUTER4
"""MAVROS uses the first on-board computer's ID."""
DEFAULT_SYSTEM_ID, DEFAULT_BAUD = 1, 57_600
DISCOVERY_TIMEOUT_S = 2.0
"""How long a new connection waits for the autopilot's heartbeat before it uses DEFAULT_SYSTEM_ID."""
HEARTBEAT_TIMEOUT_S = 3.0
WARNING_PERIOD_S = 20.0
"""Minimum interval between messages with warning severity. These are spoken, and must not delay the autopilot's."""
MAX_TEXT_LENGTH = 50


class SerialConnection:
    """A serial port, locked against other processes that also lock it."""

    def __init__(self, endpoint: Endpoint) -> None:
        baud = int(endpoint.options.get("baud", DEFAULT_BAUD))
        self._port = serial.Serial(endpoint.address, baud, timeout=0, write_timeout=IO_TIMEOUT_S, exclusive=True)

    def send_bytes(self, data: bytes) -> None:
        self._port.write(data)

    def receive_bytes(self) -> bytes:
        return bytes(self._port.read(2**16))

    def close(self) -> None:
        self._port.close()


class MavlinkSender(TargetSender):
    """Sends one line of text for each target, as a component of the vehicle.

    The system ID is the endpoint's option `system_id`, or else that of the first autopilot on the link. The radio
    beyond the autopilot can fail while this link works, so a gap in the ground station's heartbeats also counts as an
    outage.
    """

    def __init__(self, endpoint: Endpoint, periods: SendPeriods = PERIODS) -> None:
        super().__init__("MAVLink", endpoint, periods)
        self._is_system_id_known = "system_id" in endpoint.options
        self._codec = dialect.MAVLink(None, int(endpoint.options.get("system_id", DEFAULT_SYSTEM_ID)), COMPONENT_ID)
        self._codec.robust_parsing = True
        self._discovery_deadline_s: float | None = None
        self._next_ping_s = self._next_warning_s = self._ground_heartbeat_s = -math.inf

    def _open_connection(self) -> Connection:
        self._discovery_deadline_s, self._next_ping_s = None, -math.inf
        return SerialConnection(self.endpoint) if self.endpoint.scheme == "serial" else SocketConnection(self.endpoint)

    def _poll_connection(self, connection: Connection, now_s: float) -> bool:
        if data := connection.receive_bytes():
            self._next_ping_s = now_s + HEARTBEAT_TIMEOUT_S
            with suppress(dialect.MAVError):
                for message in self._codec.parse_buffer(data) or ():
                    if message.get_type() == "HEARTBEAT":
                        self._handle_heartbeat(message, now_s)
        if self.endpoint.scheme == "udp" and now_s >= self._next_ping_s:
            # A UDP server sends nothing to a client until it has received a message from it.
            self._next_ping_s = now_s + HEARTBEAT_TIMEOUT_S
            connection.send_bytes(self._pack_message(self._codec.ping_encode(round(now_s * 1e6), 0, 0, 0)))
        self._discovery_deadline_s = self._discovery_deadline_s or now_s + DISCOVERY_TIMEOUT_S
        return self._is_system_id_known or now_s >= self._discovery_deadline_s

    def _handle_heartbeat(self, heartbeat: dialect.MAVLink_heartbeat_message, now_s: float) -> None:
        if heartbeat.type == dialect.MAV_TYPE_GCS:
            if now_s - self._ground_heartbeat_s > HEARTBEAT_TIMEOUT_S:
                self.queue.requeue_targets(self._ground_heartbeat_s - HEARTBEAT_TIMEOUT_S)
            self._ground_heartbeat_s = now_s
        elif heartbeat.autopilot != dialect.MAV_AUTOPILOT_INVALID and not self._is_system_id_known:
            if heartbeat.get_srcSystem() != self._codec.srcSystem:
                self.queue.requeue_targets()
            self._codec.srcSystem, self._is_system_id_known = heartbeat.get_srcSystem(), True

    def _encode_report(self, report: TargetReport, now_s: float) -> list[bytes]:
        severity = dialect.MAV_SEVERITY_INFO
        is_new_thermal = report.is_new and not report.is_withdrawn and report.alert.sensor != "visible"
        if is_new_thermal and now_s >= self._next_warning_s:
            severity, self._next_warning_s = dialect.MAV_SEVERITY_WARNING, now_s + WARNING_PERIOD_S
        return [self._pack_message(self._codec.statustext_encode(severity, format_status_text(report).encode()))]

    def _pack_message(self, message: dialect.MAVLink_message) -> bytes:
        data = bytes(message.pack(self._codec))
        self._codec.seq = (self._codec.seq + 1) % 256
        return data


def format_status_text(report: TargetReport) -> str:
    """Format `report` as at most MAX_TEXT_LENGTH ASCII characters, since Mission Planner does not join chunks."""
    position, bearing = report.alert.position, report.alert.bearing
    if report.is_withdrawn:
        return f"{report.label} withdrawn"
    if position:
        text = f"{position.latitude_deg:.5f},{position.longitude_deg:.5f} +-{math.ceil(position.error_m)}m"
    elif bearing:
        text = f"{round(bearing.azimuth_deg) % 360:03}T from {bearing.latitude_deg:.4f},{bearing.longitude_deg:.4f}"
    else:
        return f"{report.label} has no position"
    text, time = f"{report.label} {text}", position.time if position else bearing and bearing.time
    suffix = f" {datetime.fromisoformat(time).astimezone(timezone.utc):%H:%M}Z" if time else ""
    return text + suffix if len(text + suffix) <= MAX_TEXT_LENGTH else text
