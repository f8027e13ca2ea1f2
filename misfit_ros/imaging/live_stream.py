"""Reception and decoding of live RTSP and RTMP video, with reconnection.

FFmpeg's exceptions contain the URL and so its credentials. They are reduced to `strerror` and never propagate.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import av
from av.container import InputContainer

from misfit_ros.frames import SECOND_NS, Array, Camera
from misfit_ros.imaging.limits import MAX_PIXELS
from misfit_ros.imaging.video_frames import convert_video_frame
from misfit_ros.redaction import redact_urls

log = logging.LoggerAdapter(logging.getLogger(__name__), {"is_live": True})
STALL_TIMEOUT_S = 5.0
"""Time without a video packet after which the connection is reopened."""
DECODE_TIMEOUT_S = 15.0
"""Time without a decodable frame after which the connection is reopened. It must exceed the key frame interval."""
RECONNECT_DELAY_S = 0.5
MAX_BACKLOG_S = 1.0
"""Time by which a frame may trail the newest received video. An older frame is stale."""
MAX_QUEUED_PACKETS = 600
MAX_CLOCK_DRIFT = 0.01
"""Maximum relative rate by which the sender's clock is assumed to be slower than the local clock."""
REPORT_PERIOD_S = 10.0
"""Minimum interval between warnings about dropped frames, and between repeats of one connection failure."""
SHORT_PROBE_US, LONG_PROBE_US = 300_000, 5_000_000
"""Stream duration in which FFmpeg must find the video track: at first, and after audio has preceded the video."""
_PROBE_OPTIONS = {"fpsprobesize": "0", "max_pixels": str(MAX_PIXELS)}
_RTSP_OPTIONS = {"rtsp_flags": "prefer_tcp", "allowed_media_types": "video"}  # UDP loss corrupts whole frame groups


class StreamClock:
    """Estimates how much later than usual each frame arrived, so that stamps keep the sender's frame spacing."""

    def __init__(self) -> None:
        self._delay_s = 0.0
        self._previous_times_s: tuple[float | None, float] | None = None

    def estimate_delay_s(self, presentation_time_s: float | None, arrival_s: float) -> float:
        """Return the next frame's delay beyond the minimum latency. `arrival_s` minus the delay never decreases.

        A presentation time that is missing or does not increase leaves the delay unchanged.
        """
        previous_time_s, previous_arrival_s = self._previous_times_s or (None, arrival_s)
        self._previous_times_s = presentation_time_s, arrival_s
        if presentation_time_s is not None and previous_time_s is not None and presentation_time_s > previous_time_s:
            change_s = (1 - MAX_CLOCK_DRIFT) * (arrival_s - previous_arrival_s) - (
                presentation_time_s - previous_time_s
            )
            self._delay_s = min(max(self._delay_s + change_s, 0.0), STALL_TIMEOUT_S)
        return self._delay_s


@dataclass
class _Connection:
    """The decoding state of one connection. Its decoder is independent of the container, which may close first."""

    decoder: Any
    clock: StreamClock = field(default_factory=StreamClock)
    undecodable_since_s: float | None = None


@dataclass(frozen=True)
class _QueuedPacket:
    packet: av.Packet
    connection: _Connection
    arrival_s: float
    """Time of reception on the monotonic clock."""
    decoding_time_s: float


class LiveStream:
    """Receives a stream on a background thread, and decodes it on the thread that calls `read_frames`.

    The receiver only queues packets, so a backlog forms where it can be measured and dropped, not in socket buffers.
    It is a daemon thread, because a blocking FFmpeg call cannot be cancelled.
    """

    def __init__(self, url: str, listen: bool = False) -> None:
        """Start connecting to `url`, or with `listen`, accepting RTMP at its address."""
        self._url, self._display_name, self._listen = url, redact_urls(url), listen
        self._queue: deque[_QueuedPacket] = deque()
        self._queue_changed = threading.Condition()
        self._closed = threading.Event()
        self._probe_duration_us = SHORT_PROBE_US
        self._dropped_count = 0
        self._drop_report_s = self._last_frame_s = float("-inf")
        log.info("%s %s", "listening on" if listen else "connecting to", self._display_name)
        threading.Thread(target=self._receive_until_closed, name="stream receiver", daemon=True).start()

    def read_frames(self) -> Iterator[tuple[int, Array]]:
        """Yield (stamp in nanoseconds on the system clock, H x W x 3 RGB uint8 image) until `close` is called.

        Stale frames are dropped and reported. If decoding is too slow ever to catch up, one frame is still yielded
        every MAX_BACKLOG_S.
        """
        while not self._closed.is_set():
            self._report_dropped_frames()
            with self._queue_changed:
                if not self._queue_changed.wait_for(lambda: self._queue, timeout=0.1):
                    continue
                self._skip_to_key_frame()
                queued = self._queue.popleft()
                is_stale = self._is_stale(queued)
            for video_frame in self._decode_packet(queued):
                time_s = None if video_frame.pts is None else float(video_frame.pts * queued.packet.time_base)
                capture_s = queued.arrival_s - queued.connection.clock.estimate_delay_s(time_s, queued.arrival_s)
                if is_stale and time.monotonic() - self._last_frame_s < MAX_BACKLOG_S:
                    self._count_dropped_frames(1)
                    continue
                stamp_ns = time.time_ns() - round((time.monotonic() - capture_s) * SECOND_NS)
                yield stamp_ns, convert_video_frame(video_frame, Camera.VISIBLE)
                self._last_frame_s = time.monotonic()

    def close(self) -> None:
        """End `read_frames`, and let the receiver exit when its current FFmpeg call returns."""
        self._closed.set()

    def _receive_until_closed(self) -> None:
        last_cause, last_report_s = "", 0.0
        while not self._closed.is_set():
            attempt_s = time.monotonic()
            try:
                cause = self._receive_packets()
            except av.error.ExitError:  # PyAV's timeout
                cause = "the connection timed out"
            except Exception as error:
                cause = getattr(error, "strerror", None) or type(error).__name__
            if self._closed.is_set():
                return
            if cause != last_cause or time.monotonic() - last_report_s > REPORT_PERIOD_S:
                log.warning("no video from %s: %s; retrying", self._display_name, cause)
                last_cause, last_report_s = cause, time.monotonic()
            self._closed.wait(attempt_s + RECONNECT_DELAY_S - time.monotonic())

    def _receive_packets(self) -> str:
        """Open one connection, queue its video packets until it ends, and return the cause."""
        options = _PROBE_OPTIONS | (_RTSP_OPTIONS if self._url.startswith("rtsp") else {})
        options["analyzeduration"] = str(self._probe_duration_us)
        if self._listen:  # an open timeout would also cut off a sender that connects just before it expires
            options |= {"rtmp_listen": "1", "rw_timeout": str(round(STALL_TIMEOUT_S * 1e6))}
        open_timeout_s: Any = None if self._listen else 2 * STALL_TIMEOUT_S
        with av.open(self._url, "r", options=options, timeout=(open_timeout_s, STALL_TIMEOUT_S)) as container:
            if not (container.streams.video and (stream := container.streams.video[0]).codec_context):
                self._probe_duration_us = LONG_PROBE_US
                return "the stream has no decodable video track"
            connection = _Connection(av.CodecContext.create(stream.codec_context.name, "r"))
            connection.decoder.extradata = stream.codec_context.extradata
            connection.decoder.options = {"max_pixels": str(MAX_PIXELS)}
            log.info("receiving %s video from %s", stream.codec_context.name, self._display_name)
            return self._queue_video_packets(container, stream.index, connection)

    def _queue_video_packets(self, container: InputContainer, stream_index: int, connection: _Connection) -> str:
        """Queue the packets of track `stream_index` until the connection ends or stalls, and return the cause."""
        last_video_s = time.monotonic()
        with suppress(av.FFmpegError):  # RTMP reports both a timeout and a disconnection as an I/O error
            for packet in container.demux():  # all tracks, so that audio cannot conceal a video stall
                now_s = time.monotonic()
                if packet.size and packet.stream_index == stream_index:
                    last_video_s = now_s
                    self._enqueue_packet(packet, connection, now_s)
                if self._closed.is_set() or now_s - last_video_s >= STALL_TIMEOUT_S:
                    break
                if now_s - (connection.undecodable_since_s or now_s) > DECODE_TIMEOUT_S:
                    return f"no frame could be decoded for {DECODE_TIMEOUT_S:g} s"
        is_stalled = time.monotonic() - last_video_s >= STALL_TIMEOUT_S
        return f"the stream stalled for {STALL_TIMEOUT_S:g} s" if is_stalled else "the connection closed"

    def _enqueue_packet(self, packet: av.Packet, connection: _Connection, arrival_s: float) -> None:
        with self._queue_changed:
            if packet.dts is not None and packet.time_base:
                decoding_time_s = float(packet.dts * packet.time_base)
            else:
                decoding_time_s = float("nan")  # compares as not stale
            self._queue.append(_QueuedPacket(packet, connection, arrival_s, decoding_time_s))
            if len(self._queue) > MAX_QUEUED_PACKETS:
                self._queue.popleft()
                self._count_dropped_frames(1)
            self._queue_changed.notify()

    def _is_stale(self, queued: _QueuedPacket) -> bool:
        """Return whether `queued` has waited for MAX_BACKLOG_S, or arrived in a burst with video that much newer."""
        newest = self._queue[-1] if self._queue else queued
        return time.monotonic() - queued.arrival_s > MAX_BACKLOG_S or (
            newest.connection is queued.connection and newest.decoding_time_s - queued.decoding_time_s > MAX_BACKLOG_S
        )

    def _skip_to_key_frame(self) -> None:
        """Discard the packets before the last key frame that has only stale predecessors, without decoding them."""
        skipped_count = 0
        for index, queued in enumerate(self._queue):
            if queued.packet.is_keyframe:
                skipped_count = index
            if not self._is_stale(queued):
                break
        for _ in range(skipped_count):
            self._queue.popleft()
        self._count_dropped_frames(skipped_count)

    def _decode_packet(self, queued: _QueuedPacket) -> list[av.VideoFrame]:
        """Return the intact frames that `queued` completes, and count a corrupt packet as a dropped frame."""
        connection = queued.connection
        try:
            decoded_frames = connection.decoder.decode(queued.packet)
            video_frames = [video_frame for video_frame in decoded_frames if not video_frame.is_corrupt]
            self._count_dropped_frames(len(decoded_frames) - len(video_frames))
        except av.FFmpegError:
            video_frames = []
            self._count_dropped_frames(1)
        connection.undecodable_since_s = None if video_frames else connection.undecodable_since_s or time.monotonic()
        return video_frames

    def _count_dropped_frames(self, frame_count: int) -> None:
        with self._queue_changed:
            self._dropped_count += frame_count

    def _report_dropped_frames(self) -> None:
        if self._dropped_count and time.monotonic() - self._drop_report_s > REPORT_PERIOD_S:
            with self._queue_changed:
                dropped_count, self._dropped_count = self._dropped_count, 0
            log.warning("dropped %d stale or corrupt frames, which were not searched", dropped_count)
            self._drop_report_s = time.monotonic()
