"""Image and video encoding to a byte budget, for a radio link."""

from fractions import Fraction
from typing import Any, NamedTuple

import av
import cv2
import numpy as np

from misfit_ros.frames import Array, Size, get_image_size
from misfit_ros.imaging.resizing import resize_to_max_side

RECOMPRESSION_QUALITIES = (70, 55, 40)
NOMINAL_RATE_HZ = 5
"""Converts a budget per frame to the bit rate that x264 needs. The real frame rate may differ."""
MAX_BUDGET_GROWTH = 1.25
"""x264 cannot exceed the bit rate that it was opened with, so it is reopened when the budget grows by this ratio."""
_X264_OPTIONS = {
    "preset": "veryfast",
    "tune": "zerolatency",  # one packet for each frame, with no B-frames
    "profile": "baseline",
    "bufsize": "1000",  # x264 raises this to one frame's budget, which then limits every frame
    "qmin": "18",
    "forced-idr": "1",
    "x264-params": "keyint=infinite:scenecut=0:colormatrix=smpte170m",
}


def recompress_jpeg(jpeg: bytes, max_bytes: int) -> bytes:
    """Return `jpeg` if it fits `max_bytes` (at least 1,000); otherwise lower its quality and then its resolution."""
    if len(jpeg) <= max_bytes:
        return jpeg
    image: Any = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR)
    while True:
        for quality in RECOMPRESSION_QUALITIES:
            encoded = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality, cv2.IMWRITE_JPEG_OPTIMIZE, 1])[1]
            if encoded.size <= max_bytes:
                return encoded.tobytes()
        image = resize_to_max_side(image, int(0.8 * max(image.shape)))


class VideoPacket(NamedTuple):
    """One H.264 frame in Annex B format. A key frame is an IDR frame that starts with the SPS and the PPS."""

    data: bytes
    is_key_frame: bool
    pts: int
    size: Size


class H264Encoder:
    """Encodes RGB images as one H.264 stream without delay, with a byte budget that may change for each frame.

    The stream keeps the first image's size, rounded up to even sides, because ffmpeg_image_transport's decoder cannot
    follow a change. An image of another size is scaled to fit and padded with black.
    """

    def __init__(self) -> None:
        self._context: Any = None
        self._size: Size | None = None
        self._opened_max_bytes = self._frame_count = 0

    def encode_image(self, image: Array, max_bytes: int, *, force_key_frame: bool = False) -> VideoPacket:
        """Encode an H x W x 3 uint8 `image` in about `max_bytes`. The first frame is always a key frame."""
        width, height = get_image_size(image)
        self._size = self._size or (width + width % 2, height + height % 2)
        if max_bytes > MAX_BUDGET_GROWTH * self._opened_max_bytes:
            self._context, self._opened_max_bytes = _create_context(self._size, max_bytes), max_bytes
        self._context.bit_rate = 8 * NOMINAL_RATE_HZ * min(max_bytes, self._opened_max_bytes)
        frame = av.VideoFrame.from_ndarray(_letterbox_image(image, self._size), "rgb24")
        frame.pts, self._frame_count = self._frame_count, self._frame_count + 1
        if force_key_frame:
            frame.pict_type = av.video.frame.PictureType.I
        [packet] = self._context.encode(frame)
        return VideoPacket(bytes(packet), packet.is_keyframe, packet.pts, self._size)


def _create_context(size: Size, max_bytes: int) -> Any:
    context: Any = av.CodecContext.create("libx264", "w")
    (context.width, context.height), context.pix_fmt, context.thread_count = size, "yuv420p", 1
    context.framerate, context.time_base = Fraction(NOMINAL_RATE_HZ), Fraction(1, NOMINAL_RATE_HZ)
    context.options = _X264_OPTIONS | {"maxrate": str(8 * NOMINAL_RATE_HZ * max_bytes)}
    return context


def _letterbox_image(image: Array, size: Size) -> Array:
    """Return `image` at the top left of a black image of `size`, scaled to fit unless it lacks at most one pixel."""
    width, height = get_image_size(image)
    if not (0 <= size[0] - width <= 1 and 0 <= size[1] - height <= 1):
        scale = min(size[0] / width, size[1] / height)
        width, height = max(round(width * scale), 1), max(round(height * scale), 1)
        image = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
    return cv2.copyMakeBorder(image, 0, size[1] - height, 0, size[0] - width, cv2.BORDER_CONSTANT)
