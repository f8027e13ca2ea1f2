"""Conversion of one camera topic's messages (raw images, compressed images, H.264 or H.265 packets) to Frames.

Video packets depend on earlier packets, so they are decoded on arrival. Still images are decoded lazily.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import av

from misfit_ros.errors import ImageError
from misfit_ros.frames import Array, Camera, Frame, stamp_to_ns
from misfit_ros.imaging.bit_depth import BitDepthEstimator
from misfit_ros.imaging.encodings import WarningCallback, decode_message, warn_once
from misfit_ros.imaging.limits import MAX_PIXELS
from misfit_ros.imaging.video_frames import convert_video_frame

VIDEO_MESSAGE_DEFINITIONS = {
    "ffmpeg_image_transport_msgs/msg/FFMPEGPacket": "std_msgs/Header header\nint32 width\nint32 height\n"
    "string encoding\nuint64 pts\nuint8 flags\nbool is_bigendian\nuint8[] data",
    "foxglove_msgs/msg/CompressedVideo": "builtin_interfaces/Time timestamp\nstring frame_id\n"
    "uint8[] data\nstring format",
}
"""Field definitions of the video message types, so that bags can be read without those ROS packages installed."""
_CODEC_PATTERNS = {"h264": re.compile(r"[hx]\.?264|avc"), "hevc": re.compile(r"[hx]\.?265|hevc")}
_NAL_UNIT_PATTERN = re.compile(rb"\x00\x00\x01(.)", re.DOTALL)
MAX_REORDER_FRAMES = 17
"""Upper bound on the number of frames that an H.264 or H.265 decoder buffers for reordering."""
IMAGE_TYPE, COMPRESSED_IMAGE_TYPE = "sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage"
CAMERA_MESSAGE_TYPES = (IMAGE_TYPE, COMPRESSED_IMAGE_TYPE, *VIDEO_MESSAGE_DEFINITIONS)


def get_video_format(message: Any) -> str:
    """Return the video codec name that `message` declares ("video" if it is blank), or "" for a still image."""
    if hasattr(message, "pts"):
        return str(message.encoding) or "video"
    format_name = str(getattr(message, "format", ""))
    is_video = hasattr(message, "timestamp") or any(
        pattern.search(format_name.lower()) for pattern in _CODEC_PATTERNS.values()
    )
    return (format_name or "video") * is_video


def get_stamp_and_frame_id(message: Any) -> tuple[int, str]:
    """Return (stamp_ns, frame_id) from the message's header, or from the top-level fields of a Foxglove message."""
    header = getattr(message, "header", None)
    return (
        (stamp_to_ns(header.stamp), header.frame_id) if header else (stamp_to_ns(message.timestamp), message.frame_id)
    )


class TopicDecoder:
    """Converts one camera topic's messages to Frames, keeping the video decoder's state between messages."""

    def __init__(self, camera: Camera, topic: str = "", report: WarningCallback = warn_once) -> None:
        """Create a decoder for `camera`. A non-empty `topic` prefixes error messages; `report` receives warnings."""
        self._camera, self._topic, self._report, self._visible_depth = camera, topic, report, BitDepthEstimator()
        self._decoder: Any = None
        self._pending_headers: dict[int, tuple[int, str]] = {}
        self._packet_count = self._arrival_ns = 0

    def decode_message(self, message: Any, arrival_ns: int) -> list[Frame]:
        """Return the frames that `message` completes: one for a still image, and zero or more for a video packet.

        An undecodable message produces a frame whose `load` raises ImageError with the cause.
        """
        header, self._arrival_ns = get_stamp_and_frame_id(message), arrival_ns
        if not (format_name := get_video_format(message)):
            return [
                self._make_frame(
                    header, partial(decode_message, message, self._camera, self._report, self._visible_depth)
                )
            ]
        codec = next((codec for codec, pattern in _CODEC_PATTERNS.items() if pattern.search(format_name.lower())), None)
        if codec is None:
            return [self._make_failed_frame(header, f"{format_name!r} video is not supported; send H.264 or H.265")]
        data = bytes(message.data)
        has_sps, has_slice = _inspect_nal_units(codec, data)
        if has_sps and (self._decoder is None or self._decoder.name != codec):
            self._decoder = av.CodecContext.create(codec, "r")
            self._decoder.options = {"max_pixels": str(MAX_PIXELS)}
        if self._decoder is None:
            return [self._make_failed_frame(header, "video cannot be decoded before the first key frame")]
        packet = av.Packet(data)
        packet.pts = self._packet_count = self._packet_count + 1
        if has_slice or not _NAL_UNIT_PATTERN.search(data):
            self._pending_headers[self._packet_count] = header
        return self._decode_packet(packet, self._packet_count - MAX_REORDER_FRAMES) if data else []

    def flush(self) -> list[Frame]:
        """Return the frames that the video decoder still buffers, and close it. Call this at the end of the stream."""
        frames = self._decode_packet(None, self._packet_count + 1) if self._decoder else []
        self._decoder = None
        return frames

    def _decode_packet(self, packet: Any, min_pending_pts: int) -> list[Frame]:
        """Decode `packet` (None drains the decoder), and return failed frames followed by the decoded frames.

        A pending packet fails if its frame is corrupt, or if it is still undecoded with a PTS below `min_pending_pts`.
        """
        try:
            video_frames = self._decoder.decode(packet)
        except av.FFmpegError:
            video_frames, min_pending_pts = (
                [],
                self._packet_count + 1 if len(self._pending_headers) == 1 else min_pending_pts,
            )
        frames = [
            self._make_frame(
                self._pending_headers.pop(video_frame.pts), partial(convert_video_frame, video_frame, self._camera)
            )
            for video_frame in video_frames
            if video_frame.pts in self._pending_headers and not video_frame.is_corrupt
        ]
        lost_pts = [
            pts
            for pts in self._pending_headers
            if pts < min_pending_pts or pts in (decoded.pts for decoded in video_frames)
        ]
        return [
            self._make_failed_frame(self._pending_headers.pop(pts), "a video packet is corrupt") for pts in lost_pts
        ] + frames

    def _make_failed_frame(self, header: tuple[int, str], cause: str) -> Frame:
        return self._make_frame(header, partial(raise_image_error, cause))

    def _make_frame(self, header: tuple[int, str], load: Callable[[], Array]) -> Frame:
        return Frame(
            self._camera, header[0], self._arrival_ns, partial(_load_with_topic_context, self._topic, load), header[1]
        )


def raise_image_error(cause: str) -> Array:
    """Raise ImageError with `cause`. Use it with `partial` as the `Frame.load` of an undecodable frame."""
    raise ImageError(cause)


def _load_with_topic_context(topic: str, load: Callable[[], Array]) -> Array:
    """Call `load`, prefixing the message of any ImageError with `topic`."""
    try:
        return load()
    except ImageError as error:
        raise ImageError(f"{topic}: {error}" if topic else str(error)) from error


def _inspect_nal_units(codec: str, data: bytes) -> tuple[bool, bool]:
    """Return whether the Annex B packet `data` contains (a sequence parameter set, a coded slice)."""
    header_bytes = [byte[0] for byte in _NAL_UNIT_PATTERN.findall(data)]
    nal_types = {header & 31 if codec == "h264" else header >> 1 & 63 for header in header_bytes}
    return (7 if codec == "h264" else 33) in nal_types, bool(
        nal_types & set(range(1, 6) if codec == "h264" else range(22))
    )
