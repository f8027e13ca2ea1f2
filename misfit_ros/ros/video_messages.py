"""Builders for the three message types that carry H.264."""

from collections.abc import Callable
from typing import Any

from sensor_msgs.msg import CompressedImage
from std_msgs.msg import Header

from misfit_ros.imaging.link_codecs import VideoPacket
from misfit_ros.ros.messages import OUTPUT_TOPICS


def _build_compressed_image(packet: VideoPacket, header: Header) -> CompressedImage:
    message = CompressedImage(header=header, format="h264")
    message.data.frombytes(packet.data)
    return message


def _build_ffmpeg_packet(packet: VideoPacket, header: Header) -> Any:
    """Build an FFMPEGPacket. ffmpeg_image_transport 1 and 2 need the encoder's name, and 3 accepts it too."""
    message = OUTPUT_TOPICS["view/ffmpeg"][0](
        header=header,
        width=packet.size[0],
        height=packet.size[1],
        encoding="libx264",
        pts=packet.pts,
        flags=int(packet.is_key_frame),
    )
    message.data.frombytes(packet.data)
    return message


def _build_compressed_video(packet: VideoPacket, header: Header) -> Any:
    message = OUTPUT_TOPICS["view/foxglove"][0](timestamp=header.stamp, frame_id=header.frame_id, format="h264")
    message.data.frombytes(packet.data)
    return message


VIDEO_MESSAGE_BUILDERS: dict[str, Callable[[VideoPacket, Header], Any]] = {
    "view/h264": _build_compressed_image,
    "view/ffmpeg": _build_ffmpeg_packet,
    "view/foxglove": _build_compressed_video,
}
"""The message builder of each H.264 topic under fusion/."""
