"""Tests of Cursor on Target, with receivers on loopback. takproto decodes the events."""

import socket
import ssl
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import datetime, timedelta, timezone
from xml.etree import ElementTree

import pytest

pytestmark = pytest.mark.filterwarnings("ignore:ssl.OP_NO_SSL")  # in pytak
takproto = pytest.importorskip("takproto")
pytest.importorskip("pytak", reason="the [tak] extra is not installed")

from cryptography import x509  # noqa: E402
from cryptography.hazmat.primitives import hashes, serialization  # noqa: E402
from cryptography.hazmat.primitives.asymmetric import ec  # noqa: E402
from cryptography.hazmat.primitives.serialization import pkcs12  # noqa: E402

from misfit_ros.errors import SettingsError  # noqa: E402
from misfit_ros.outputs import cot, target_sender  # noqa: E402
from misfit_ros.outputs.alert_records import BearingFields  # noqa: E402
from misfit_ros.outputs.endpoints import parse_cot_url  # noqa: E402

UNKNOWN = 9999999


@pytest.fixture
def start_sender(monkeypatch):
    for name in ("POLL_PERIOD_S", "RECONNECT_PERIOD_S", "RECOVERY_DELAY_S"):
        monkeypatch.setattr(target_sender, name, getattr(target_sender, name) / 20)
    with ExitStack() as stack:

        def start_thread(url):
            sender = cot.CotSender(parse_cot_url(url), cot.PERIODS._replace(update_s=0.01))
            sender.start()
            return stack.enter_context(closing(sender))

        yield start_thread


def bind_socket(socket_type, port=0):
    receiver = socket.socket(socket.AF_INET, socket_type)
    receiver.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, socket_type == socket.SOCK_STREAM)
    receiver.bind(("127.0.0.1", port))
    receiver.settimeout(30)
    return receiver


def receive_event(receiver):
    """Decode the next event from a datagram socket or a stream socket."""
    data = b""
    while not data.endswith(b"</event>"):
        chunk = receiver.recv(1 if receiver.type == socket.SOCK_STREAM else 4096)
        assert chunk
        data += chunk
    return takproto.parse_proto(takproto.xml2proto(data.decode())).cotEvent


def parse_detail(event):
    return ElementTree.fromstring(f"<detail>{event.detail.xmlDetail}</detail>")


def test_marker_has_position_error_and_unknown_height_and_is_updated_and_deleted(start_sender, build_alert):
    with bind_socket(socket.SOCK_DGRAM) as receiver:
        sender = start_sender(f"udp://127.0.0.1:{receiver.getsockname()[1]}")
        sender.add_alert(alert := build_alert(7))
        event = receive_event(receiver)
        assert (event.type, event.uid, event.detail.contact.callsign) == (
            "a-u-G",
            "misfit-a1b2c3d4-7",
            "Hot spot 7 (a1b2)",
        )
        assert (event.lat, event.lon, event.ce, event.hae, event.le) == (
            -33.8678512,
            -151.2073289,
            12.4,
            UNKNOWN,
            UNKNOWN,
        )
        assert abs(event.sendTime / 1000 - time.time()) < 60 and event.staleTime - event.sendTime > 12 * 3600_000
        assert "13 m (95%), by terrain at 2026-06-01T14:03:09" in parse_detail(event).findtext("remarks")

        position = replace(alert.position, latitude_deg=0.0000123, error_m=3, speed_m_s=1.2, course_deg=270)
        sender.add_alert(build_alert(7, "updated", position=position))
        update = receive_event(receiver)
        assert (update.uid, update.lat, update.ce) == (event.uid, 0.0000123, 3)
        assert (update.detail.track.speed, update.detail.track.course) == (1.2, 270)

        sender.add_alert(build_alert(7, "retracted"))
        deletion = receive_event(receiver)
        assert (deletion.type, parse_detail(deletion).find("link").get("uid")) == ("t-x-d-d", event.uid)
        assert parse_detail(deletion).find("__forcedelete") is not None


def test_bearing_is_a_line_that_the_first_position_replaces(start_sender, build_alert):
    with bind_socket(socket.SOCK_DGRAM) as receiver:
        sender = start_sender(f"udp://127.0.0.1:{receiver.getsockname()[1]}")
        sender.add_alert(build_alert(6, position=None))  # it must not appear at latitude and longitude 0
        sender.add_alert(build_alert(7, position=None, bearing=BearingFields(60, 10, 90, 4, 5)))
        line = receive_event(receiver)
        points = [float(value) for link in parse_detail(line).iter("link") for value in link.get("point").split(",")]
        assert line.type == "u-d-f" and points == pytest.approx([60, 10, 60, 10 + 1000 / 55_800], abs=1e-5)
        sender.add_alert(build_alert(7, "updated"))
        marker, deletion = receive_event(receiver), receive_event(receiver)
        assert (marker.lat, parse_detail(deletion).find("link").get("uid")) == (-33.8678512, line.uid)
        assert marker.uid != line.uid


@pytest.mark.parametrize(("scheme", "socket_type"), [("tcp", socket.SOCK_STREAM), ("udp", socket.SOCK_DGRAM)])
def test_restarted_receiver_gets_each_latest_state(start_sender, build_alert, wait_until, scheme, socket_type):
    def accept_sender(stack, port):
        receiver = stack.enter_context(bind_socket(socket_type, port))
        if scheme == "tcp":
            receiver.listen()
        return receiver, lambda: stack.enter_context(receiver.accept()[0]) if scheme == "tcp" else receiver

    with ExitStack() as stack:
        server, get_receiver = accept_sender(stack, 0)
        sender = start_sender(f"{scheme}://127.0.0.1:{(port := server.getsockname()[1])}")
        sender.add_alert(build_alert(1, "raised", 11))
        assert receive_event(get_receiver()).lat == 11
    for index in range(500):
        sender.add_alert(build_alert(2, "updated", index / 10))
    assert f"127.0.0.1 port {port}" in wait_until(lambda: sender.error)
    with ExitStack() as stack:
        receiver, latitudes = accept_sender(stack, port)[1](), {}
        while len(latitudes) < 2:
            event = receive_event(receiver)
            latitudes[event.uid[-1]] = event.lat
        assert latitudes == {"1": 11, "2": 49.9}
        wait_until(lambda: not sender.error)


@pytest.fixture
def certificate_directory(tmp_path):
    """Write a self-signed certificate for the name takserver, as both.pem and as client.p12."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(timezone.utc)
    name = x509.Name.from_rfc4514_string("CN=takserver")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    certificate, encoding = builder.sign(key, hashes.SHA256()), serialization.Encoding.PEM
    key_pem = key.private_bytes(encoding, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (tmp_path / "both.pem").write_bytes(key_pem + certificate.public_bytes(encoding))
    encryption = serialization.BestAvailableEncryption(b"se+c#r%t")
    (tmp_path / "client.p12").write_bytes(
        pkcs12.serialize_key_and_certificates(b"", key, certificate, None, encryption)
    )
    return tmp_path


@pytest.mark.parametrize("cert", ["both.pem", "client.p12&password=se+c#r%25t"])
def test_tls_authenticates_both_sides(start_sender, build_alert, wait_until, certificate_directory, cert):
    context, pem_path = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), certificate_directory / "both.pem"
    context.load_cert_chain(pem_path)
    context.load_verify_locations(pem_path)
    context.verify_mode = ssl.CERT_REQUIRED
    for ca_option in (f"&ca={pem_path}", ""):
        with bind_socket(socket.SOCK_STREAM) as server:
            server.listen()
            query = f"server_name=takserver&cert={certificate_directory}/{cert}{ca_option}"
            sender = start_sender(f"tls://127.0.0.1:{server.getsockname()[1]}?{query}")
            sender.add_alert(build_alert(1, "raised", 11))
            if ca_option:
                with context.wrap_socket(server.accept()[0], server_side=True) as receiver:
                    assert receive_event(receiver).lat == 11
                    sender.close()
                continue
            with pytest.raises(OSError):
                context.wrap_socket(server.accept()[0], server_side=True)
            assert "certificate verify failed" in wait_until(lambda: sender.error)  # noqa: B023
            assert "se+c" not in sender.error and not sender.sent_count


def test_wrong_password_is_reported_without_the_password(start_sender, certificate_directory):
    with pytest.raises(SettingsError, match="password must decrypt") as error:
        start_sender(f"tls://127.0.0.1:1?cert={certificate_directory}/client.p12&password=hunter2")
    assert "hunter2" not in str(error.value)
