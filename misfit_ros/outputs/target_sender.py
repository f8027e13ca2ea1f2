"""A background thread that sends targets to one endpoint, and reconnects after an outage."""

import logging
import math
import socket
import ssl
import threading
import time
from abc import ABC, abstractmethod
from contextlib import closing
from typing import Protocol

from misfit_ros.outputs.alert_records import AlertRecord
from misfit_ros.outputs.endpoints import Endpoint
from misfit_ros.outputs.target_queue import SendPeriods, TargetQueue, TargetReport

log = logging.getLogger(__name__)
POLL_PERIOD_S, RECONNECT_PERIOD_S, IO_TIMEOUT_S, CLOSE_TIMEOUT_S = 0.05, 1.0, 5.0, 2.0
RECOVERY_DELAY_S = 1.0
"""How long a new connection must last before the error is cleared. UDP reports a closed port only after a send."""
MAX_READS_PER_POLL = 64


class Connection(Protocol):
    """An open link. Its methods raise OSError if the link has failed."""

    def send_bytes(self, data: bytes) -> None: ...

    def receive_bytes(self) -> bytes:
        """Return the data that has arrived, without waiting."""

    def close(self) -> None: ...


class SocketConnection:
    """A UDP, TCP or TLS client. It exchanges data only with `endpoint`, and opens no listening port."""

    def __init__(self, endpoint: Endpoint, tls_context: ssl.SSLContext | None = None) -> None:
        self._is_stream, address = endpoint.scheme != "udp", (endpoint.address, endpoint.port)
        if self._is_stream:
            self._socket = socket.create_connection(address, IO_TIMEOUT_S)
            # Without this, the kernel retransmits for 15 minutes, at intervals that grow to 2 minutes.
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(2000 * IO_TIMEOUT_S))
            if tls_context:
                server_name = endpoint.options.get("server_name") or endpoint.address
                self._socket = tls_context.wrap_socket(self._socket, server_hostname=server_name)
            return
        # IPv4 is preferred, because UDP cannot tell which address of a name has a listener.
        family, *_, socket_address = min(socket.getaddrinfo(*address, type=socket.SOCK_DGRAM), key=lambda info: info[0])
        self._socket = socket.socket(family, socket.SOCK_DGRAM)
        try:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
            self._socket.connect(socket_address)
        except OSError:
            self.close()
            raise

    def send_bytes(self, data: bytes) -> None:
        self._socket.settimeout(IO_TIMEOUT_S)
        self._socket.sendall(data)

    def receive_bytes(self) -> bytes:
        self._socket.setblocking(False)
        chunks = []
        try:
            for _ in range(MAX_READS_PER_POLL):
                chunks.append(self._socket.recv(4096))
                if self._is_stream and not chunks[-1]:
                    raise ConnectionError("the receiver closed the connection")
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
            pass
        return b"".join(chunks)

    def close(self) -> None:
        self._socket.close()


class TargetSender(ABC):
    """Sends each target's latest state to `endpoint`. `add_alert` never waits for the link.

    After a link failure, all targets are sent again, because the receiver may have restarted.
    """

    def __init__(self, name: str, endpoint: Endpoint, periods: SendPeriods) -> None:
        self.name, self.endpoint, self.queue = name, endpoint, TargetQueue(periods)
        self.sent_count, self.error = 0, ""
        self._close_deadline_s, self._close_event = math.inf, threading.Event()
        self._thread = threading.Thread(target=self._run_sender, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def add_alert(self, alert: AlertRecord) -> None:
        self.queue.add_alert(alert)

    def close(self) -> None:
        """Send the remaining changes, waiting for at most CLOSE_TIMEOUT_S."""
        self._close_deadline_s = time.monotonic() + CLOSE_TIMEOUT_S
        self._close_event.set()
        self._thread.join(CLOSE_TIMEOUT_S)
        if self.queue.pending_count:
            log.warning("the latest state of %d targets was not sent to %s", self.queue.pending_count, self.endpoint)

    @abstractmethod
    def _open_connection(self) -> Connection: ...

    @abstractmethod
    def _encode_report(self, report: TargetReport, now_s: float) -> list[bytes]:
        """Return the messages for `report`. Each is sent as one datagram."""

    def _poll_connection(self, connection: Connection, now_s: float) -> bool:
        """Consume the received data, and return whether reports can be sent now."""
        connection.receive_bytes()
        return True

    def _run_sender(self) -> None:
        while True:
            try:
                with closing(self._open_connection()) as connection:
                    self._serve_connection(connection)
            except Exception as error:
                self.error = f"cannot send {self.name} to {self.endpoint}: {getattr(error, 'strerror', '') or error}"
                self.queue.requeue_targets()
                if not isinstance(error, OSError):
                    log.exception("unexpected error; please report it")
            if self._close_event.wait(RECONNECT_PERIOD_S):
                return

    def _serve_connection(self, connection: Connection) -> None:
        """Send reports until the sender is closed and has no change left."""
        open_s = time.monotonic()
        while (now_s := time.monotonic()) < self._close_deadline_s:
            is_final, is_ready = self._close_event.is_set(), self._poll_connection(connection, now_s)
            if now_s - open_s > RECOVERY_DELAY_S:
                self.error = ""
            if report := self.queue.pop_report(now_s, is_final) if is_ready or is_final else None:
                for message in self._encode_report(report, now_s):
                    connection.send_bytes(message)
                    self.sent_count += 1
            if is_final and not self.queue.pending_count:
                return
            time.sleep(POLL_PERIOD_S)
