"""Targets as Cursor on Target (CoT) events, for TAK. This module needs the [tak] extra."""

import math
import ssl
from configparser import ConfigParser
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement

import pymap3d
import pytak
from pytak.client_functions import get_ssl_ctx

from misfit_ros.errors import SettingsError
from misfit_ros.outputs.alert_records import BearingFields, PositionFields
from misfit_ros.outputs.endpoints import Endpoint
from misfit_ros.outputs.target_queue import SendPeriods, TargetReport
from misfit_ros.outputs.target_sender import Connection, SocketConnection, TargetSender

PERIODS = SendPeriods(message_s=0.0, update_s=1.0, repeat_s=30.0, repeat_spacing_s=0.5)
STALE_AFTER_S = 24 * 3600
"""A marker must outlast the flight, because a team may need hours to reach it."""
BEARING_LINE_LENGTH_M = 1000.0
MARKER_TYPE, LINE_TYPE, DELETE_TYPE = "a-u-G", "u-d-f", "t-x-d-d"
"""A ground object of unknown affiliation, a drawn line, and the request to delete another event."""
_DECIMAL_COUNT = 7
"""pytak's default of 4 decimals would move a position by up to 11 m."""
_SENSOR_DESCRIPTIONS = {"thermal": "the thermal camera", "visible": "the visible camera only", "both": "both cameras"}


class CotSender(TargetSender):
    """Sends a marker for each target that has a position, and a line for each that has only a bearing."""

    def __init__(self, endpoint: Endpoint, periods: SendPeriods = PERIODS) -> None:
        super().__init__("CoT", endpoint, periods)
        self._tls_context = _create_tls_context(endpoint) if endpoint.scheme == "tls" else None

    def _open_connection(self) -> Connection:
        return SocketConnection(self.endpoint, self._tls_context)

    def _encode_report(self, report: TargetReport, now_s: float) -> list[bytes]:
        alert, events = report.alert, {}
        if alert.position and not report.is_withdrawn:
            events[MARKER_TYPE] = _build_marker(report, alert.position)
        elif alert.bearing and not report.is_withdrawn:
            events[LINE_TYPE] = _build_bearing_line(report, alert.bearing)
        for event_type, was_sent in ((MARKER_TYPE, report.had_position), (LINE_TYPE, report.had_bearing)):
            if was_sent and event_type not in events:
                events[event_type] = _build_deletion(report, event_type)
        return [pytak.serialize_cot(event) for event in events.values()]


def _build_marker(report: TargetReport, position: PositionFields) -> Element:
    """Build a target's marker. The height is CoT's value for unknown, so that TAK puts the marker on its terrain."""
    remarks = f"Within {math.ceil(position.error_m)} m (95%), by {position.method}{_format_time(position.time)}."
    detail = _build_detail(report, "", remarks)
    if position.speed_m_s is not None and position.course_deg is not None:
        SubElement(detail, "track", speed=f"{position.speed_m_s:.1f}", course=f"{position.course_deg:.1f}")
    error_m = math.ceil(10 * position.error_m) / 10
    point = pytak.cot_point(position.latitude_deg, position.longitude_deg, ce=error_m, precision=_DECIMAL_COUNT)
    return _build_event(_format_uid(report, MARKER_TYPE), MARKER_TYPE, point, detail)


def _build_bearing_line(report: TargetReport, bearing: BearingFields) -> Element:
    remarks = (
        f"Bearing {bearing.azimuth_deg:.0f} +/- {math.ceil(bearing.error_deg)} degrees true from the aircraft"
        f"{_format_time(bearing.time)}. The distance is unknown."
    )
    detail, start = _build_detail(report, " bearing", remarks), (bearing.latitude_deg, bearing.longitude_deg)
    end = pymap3d.aer2geodetic(bearing.azimuth_deg, 0, BEARING_LINE_LENGTH_M, *start, 0)[:2]
    for latitude_deg, longitude_deg in (start, end):
        SubElement(detail, "link", point=f"{latitude_deg:.{_DECIMAL_COUNT}f},{longitude_deg:.{_DECIMAL_COUNT}f}")
    SubElement(detail, "strokeColor", value="-256")  # opaque yellow, as signed 32-bit ARGB
    SubElement(detail, "strokeWeight", value="3.0")
    point = pytak.cot_point(*start, precision=_DECIMAL_COUNT)
    return _build_event(_format_uid(report, LINE_TYPE), LINE_TYPE, point, detail)


def _build_deletion(report: TargetReport, event_type: str) -> Element:
    detail, uid = Element("detail"), _format_uid(report, event_type)
    SubElement(detail, "link", uid=uid, relation="none", type=event_type)
    SubElement(detail, "__forcedelete")
    return _build_event(f"{uid}-delete", DELETE_TYPE, pytak.cot_point(), detail)


def _build_detail(report: TargetReport, callsign_suffix: str, remarks: str) -> Element:
    alert, detail = report.alert, Element("detail")
    SubElement(detail, "contact", callsign=f"{report.label}{callsign_suffix} ({alert.session[:4]})")
    source = f"Possible person, detected by {_SENSOR_DESCRIPTIONS[alert.sensor]} with score {alert.score:.2f}."
    SubElement(detail, "remarks").text = f"{source} {remarks}"
    SubElement(detail, "archive")  # ATAK keeps the event after a restart
    return detail


def _build_event(uid: str, event_type: str, point: Element, detail: Element) -> Element:
    return pytak.cot_event(uid=uid, cot_type=event_type, how="m-f", stale=STALE_AFTER_S, point=point, detail=detail)


def _format_uid(report: TargetReport, event_type: str) -> str:
    return f"misfit-{report.alert.session}-{report.alert.target_id}" + "-bearing" * (event_type == LINE_TYPE)


def _format_time(time: str | None) -> str:
    return f" at {time}" if time else ""


def _create_tls_context(endpoint: Endpoint) -> ssl.SSLContext:
    """Load the PEM or PKCS #12 client certificate. The server is verified against `ca`, or else the system's CAs."""
    options, parser = endpoint.options, ConfigParser(interpolation=None)
    paths = {name: Path(options[name]).expanduser() for name in ("cert", "key", "ca") if options.get(name)}
    for name, path in paths.items():
        if not path.is_file():
            raise SettingsError(f"the option {name} of alerts.cot_url does not name a file")
    parser["tls"] = {
        "PYTAK_TLS_CLIENT_CERT": str(paths["cert"]),
        "PYTAK_TLS_CLIENT_KEY": str(paths.get("key", paths["cert"])),
        "PYTAK_TLS_CLIENT_CAFILE": str(paths.get("ca", "")),
        "PYTAK_TLS_CLIENT_PASSWORD": options.get("password", ""),
        "PYTAK_TLS_CLIENT_CIPHERS": "DEFAULT",
    }
    try:
        context = get_ssl_ctx(parser["tls"])
    except (ValueError, OSError):
        raise SettingsError(
            "cannot load the certificates of alerts.cot_url: cert must be PEM or .p12, key and ca must be PEM, and "
            "password must decrypt the key"
        ) from None
    if "ca" not in paths:
        context.load_default_certs()
    return context
