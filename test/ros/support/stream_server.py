"""An RTMP server and sender on loopback, and the views of a simulated controller."""

import socket
import threading
import time
from contextlib import suppress
from fractions import Fraction
from functools import cache
from itertools import count

import av
import cv2
import numpy as np
import pytest

from misfit_ros.frames import Camera
from misfit_ros.recordings.flight import Flight

SECRET = "s3cr3t"
RATE_HZ = 20
CORRUPT_SLICE = b"\0\0\0\1\x41" + b"\0\1" * 20
VIEWS = {"both": (Camera.THERMAL, Camera.VISIBLE), "thermal": (Camera.THERMAL,), "visible": (Camera.VISIBLE,)}
VIEWS["swapped"] = VIEWS["both"][::-1]
_FLIGHT = Flight(visible_size=(320, 256), thermal_size=(320, 256))


@cache
def render_camera(camera):
    """Return the camera's 256 x 320 x 3 RGB image."""
    if camera is Camera.VISIBLE:
        return _FLIGHT.visible(0)
    return cv2.merge([cv2.convertScaleAbs(_FLIGHT.thermal(0), None, 0.08, -2200)] * 3)


def render_view(name):
    """Return the cameras of VIEWS[name], centred in a black 360 x 640 x 3 frame."""
    content = np.hstack([render_camera(camera) for camera in VIEWS[name]])
    side_px = (640 - content.shape[1]) // 2
    return cv2.copyMakeBorder(content, 52, 52, side_px, side_px, cv2.BORDER_CONSTANT)


def create_stream_url():
    """Return an RTMP URL on a free loopback port, with SECRET as its password and stream key."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"rtmp://pilot:{SECRET}@127.0.0.1:{listener.getsockname()[1]}/live/{SECRET}"


class StreamServer:
    """Sends `image` as H.264 at RATE_HZ to one RTMP client, or with `push`, to a listener. `image` may be replaced."""

    def __init__(self, url, image, push=False, has_audio=False):
        if not push and int(av.__version__.split(".")[0]) <= 17:
            pytest.skip("PyAV 17, the last for Python 3.10, cannot open an output that listens for a client")
        self.image = image
        self.is_video_paused = self.is_corrupt = False
        self.sent_count = 0
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run_until_closed, args=(url, push, has_audio), daemon=True)
        self._thread.start()

    def close(self):
        self._closed.set()
        self._thread.join(10)

    def _run_until_closed(self, url, push, has_audio):
        while not self._closed.wait(0.05):
            options = {} if push else {"timeout": "1"}  # listens, and returns after 1 s without a client
            with suppress(av.FFmpegError), av.open(url, "w", "flv", options | {"max_interleave_delta": "1"}) as output:
                self._send_stream(output, has_audio)

    def _send_stream(self, output, has_audio):
        stream = output.add_stream("h264", RATE_HZ, {"preset": "ultrafast"})
        stream.codec_context.height, stream.codec_context.width = self.image.shape[:2]
        audio_stream = has_audio and output.add_stream("pcm_s16le", 44_100, layout="mono")
        output.start_encoding()
        encoder, start_s = None, time.monotonic()
        for index in count():
            if self._closed.wait(start_s + index / RATE_HZ - time.monotonic()):
                return
            if audio_stream:
                _write_packet(output, audio_stream, av.Packet(bytes(2 * 44_100 // RATE_HZ)), index)
            if self.is_video_paused:
                continue
            frame = av.VideoFrame.from_ndarray(self.image, "rgb24")
            if not encoder or (encoder.width, encoder.height) != (frame.width, frame.height):
                encoder = _create_encoder(frame.width, frame.height)
            for packet in encoder.encode(frame):
                _write_packet(output, stream, av.Packet(CORRUPT_SLICE) if self.is_corrupt else packet, index)
            self.sent_count += 1


def _create_encoder(width, height):
    """Create an encoder without delay that repeats its parameter sets, so that the size can change mid-stream."""
    encoder = av.CodecContext.create("h264", "w")
    encoder.width, encoder.height, encoder.pix_fmt, encoder.gop_size = width, height, "yuv420p", RATE_HZ // 2
    encoder.options = {"preset": "ultrafast", "tune": "zerolatency", "qp": "18"}
    encoder.thread_count = 1
    return encoder


def _write_packet(output, stream, packet, index):
    packet.stream, packet.time_base = stream, Fraction(1, RATE_HZ)
    packet.pts = packet.dts = index
    output.mux(packet)
