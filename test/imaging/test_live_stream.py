"""Tests of live stream reception from a server on loopback."""

import threading
import time
from contextlib import ExitStack, closing

import numpy as np
import pytest
from stream_server import RATE_HZ, SECRET, StreamServer, create_stream_url

from misfit_ros.imaging import live_stream
from misfit_ros.imaging.live_stream import LiveStream, StreamClock

TIMEOUT_S = 30


def create_image(level, size=(64, 48)):
    return np.full((size[1], size[0], 3), level, np.uint8)


def wait_until(condition):
    deadline_s = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.01)


def read_until_level(frames, level):
    """Return the frames up to and including the first whose grey level is `level`."""
    received = []
    for stamp_ns, image in frames:
        received.append((stamp_ns, image))
        if abs(image.mean() - level) < 4:
            return received
    raise AssertionError(f"no frame of level {level} within {TIMEOUT_S} s")


@pytest.fixture
def connection(monkeypatch, caplog):
    """Provide the frames of a LiveStream, and a function that starts its server."""
    monkeypatch.setattr(live_stream, "RECONNECT_DELAY_S", 0.05)
    url = create_stream_url()
    with closing(LiveStream(url)) as stream, ExitStack() as stack:
        timer = threading.Timer(TIMEOUT_S, stream.close)
        timer.start()
        stack.callback(timer.cancel)
        stack.callback(stream.close)
        yield stream.read_frames(), lambda *a, **options: stack.enter_context(closing(StreamServer(url, *a, **options)))
    assert SECRET not in "".join(record.getMessage() for record in caplog.get_records("call"))


def test_stream_waits_for_the_server_and_follows_a_size_change(connection, caplog):
    frames, start_server = connection
    wait_until(
        lambda: "Connection refused" in "".join(r.getMessage() for r in caplog.get_records("setup")) + caplog.text
    )
    start_ns = time.time_ns()
    server = start_server(create_image(50))
    stamp_ns, image = read_until_level(frames, 50)[-1]
    assert image.shape == (48, 64, 3) and start_ns < stamp_ns < time.time_ns()
    server.image = create_image(200, (128, 64))
    assert read_until_level(frames, 200)[-1][1].shape == (64, 128, 3)


@pytest.mark.parametrize("has_audio", [False, True])
def test_stream_reconnects_after_video_stalls_on_an_open_connection(connection, caplog, monkeypatch, has_audio):
    monkeypatch.setattr(live_stream, "STALL_TIMEOUT_S", 0.5)
    frames, start_server = connection
    stalled_server = start_server(create_image(50), has_audio=has_audio)
    read_until_level(frames, 50)
    stalled_server.is_video_paused = True
    start_server(create_image(200))
    read_until_level(frames, 200)
    assert "stalled" in caplog.text


def test_stream_reconnects_when_no_packet_can_be_decoded(connection, caplog, monkeypatch):
    monkeypatch.setattr(live_stream, "DECODE_TIMEOUT_S", 0.3)
    frames, start_server = connection
    corrupt_server = start_server(create_image(50))
    read_until_level(frames, 50)
    corrupt_server.is_corrupt = True
    start_server(create_image(200))
    read_until_level(frames, 200)
    assert "no frame could be decoded" in caplog.text


def test_slow_reader_skips_stale_frames_and_reports_them(connection, caplog, monkeypatch):
    monkeypatch.setattr(live_stream, "MAX_BACKLOG_S", 0.2)
    monkeypatch.setattr(live_stream, "REPORT_PERIOD_S", 0)
    frames, start_server = connection
    server = start_server(create_image(50))
    read_until_level(frames, 50)
    sent_count = server.sent_count
    wait_until(lambda: server.sent_count > sent_count + RATE_HZ)
    server.image = create_image(200)
    wait_until(lambda: server.sent_count > sent_count + RATE_HZ + 2)
    received = read_until_level(frames, 200)
    assert len(received) < RATE_HZ / 2
    assert all(np.diff([stamp_ns for stamp_ns, _ in received]) > 0)
    next(frames)
    dropped_count = sum(record.args[0] for record in caplog.records if "not searched" in record.msg)
    assert dropped_count + len(received) > RATE_HZ


def test_clock_restores_frame_spacing_after_a_network_burst():
    clock, capture_times_s = StreamClock(), np.arange(40) / 10
    arrivals_s = np.where((capture_times_s > 1) & (capture_times_s < 2), 2, capture_times_s)
    stamps_s = [
        arrival_s - clock.estimate_delay_s(7 + time_s, arrival_s)
        for time_s, arrival_s in zip(capture_times_s, arrivals_s, strict=True)
    ]
    np.testing.assert_allclose(stamps_s, capture_times_s, atol=0.011)


@pytest.mark.parametrize(
    "convert_time", [lambda t: t % 20, lambda t: t + 900 * (t > 20), lambda t: 0.999 * t, lambda t: 0, lambda t: None]
)
def test_clock_follows_arrival_when_presentation_time_jumps_drifts_or_is_missing(convert_time):
    clock = StreamClock()
    assert max(clock.estimate_delay_s(convert_time(time_s), time_s) for time_s in np.arange(600) / 10) < 1e-6
