"""Tests of decoding H.264 and H.265 packets from ROS messages."""

from fractions import Fraction

import av
import numpy as np
import pytest
from rosbags.rosbag2 import Writer

from misfit_ros.errors import ImageError
from misfit_ros.frames import Camera
from misfit_ros.imaging.video_packets import COMPRESSED_IMAGE_TYPE, VIDEO_MESSAGE_DEFINITIONS, TopicDecoder
from misfit_ros.recordings import open_recording
from misfit_ros.recordings.bags.messages import load_typestore

FFMPEG, FOXGLOVE = VIDEO_MESSAGE_DEFINITIONS
FRAME_COUNT = 12


def generate_video_messages(message_type, encoder="libx264", reordered=False):
    """Yield an encoded video as messages of `message_type`, with B-frames if `reordered`.

    Frame n has the grey level 20 + 15n and the timestamp 1 + n / 10 s. Every sixth frame is a key frame.
    """
    codec = av.CodecContext.create(encoder, "w")
    codec.width, codec.height, codec.pix_fmt, codec.time_base = 64, 48, "yuv420p", Fraction(1, 10)
    parameters = f"keyint=6:min-keyint=6:scenecut=0:bframes={2 * reordered}:b-adapt=0:repeat-headers=1:log-level=0"
    codec.options = {f"{encoder[3:]}-params": parameters.removesuffix(":log-level=0" * (encoder == "libx264"))}
    video_frames = [av.VideoFrame.from_ndarray(np.full((48, 64, 3), 20 + 15 * n, np.uint8)) for n in range(FRAME_COUNT)]
    for index, video_frame in enumerate(video_frames):
        video_frame.pts = index
    types, format_name = load_typestore().types, "h264" if encoder == "libx264" else "h265"
    for packet in [packet for video_frame in [*video_frames, None] for packet in codec.encode(video_frame)]:
        stamp = types["builtin_interfaces/msg/Time"](*divmod(10**9 + packet.pts * 10**8, 10**9))
        header, data = types["std_msgs/msg/Header"](stamp, "lens"), np.frombuffer(bytes(packet), np.uint8)
        fields = {
            FFMPEG: (header, 64, 48, encoder, packet.pts, 0, False, data),
            FOXGLOVE: (stamp, "lens", data, format_name),
        }
        yield types[message_type](*fields.get(message_type, (header, format_name, data)))


def decode_frame_index(frame):
    """Recover the index of `frame` from its grey level; return None if it cannot be decoded."""
    try:
        return round((frame.load().mean() - 20) / 15)
    except ImageError:
        return None


@pytest.mark.parametrize("message_type", [COMPRESSED_IMAGE_TYPE, FFMPEG, FOXGLOVE])
@pytest.mark.parametrize(("encoder", "reordered"), [("libx264", False), ("libx264", True), ("libx265", True)])
def test_video_bag_yields_each_frame_with_its_timestamp(tmp_path, message_type, encoder, reordered):
    with Writer(tmp_path / "bag", version=8) as writer:
        connection = writer.add_connection("/thermal/image/video", message_type, typestore=load_typestore())
        for index, message in enumerate(generate_video_messages(message_type, encoder, reordered)):
            writer.write(connection, 10**9 + index * 10**8, load_typestore().serialize_cdr(message, message_type))
    frames = [pair.thermal for pair in open_recording([tmp_path / "bag"]).read_pairs() if not pair.is_thermal_repeat]
    assert [(decode_frame_index(frame), frame.stamp_ns) for frame in frames] == [
        (n, 10**9 + n * 10**8) for n in range(FRAME_COUNT)
    ]


def test_decoder_adds_no_latency_and_returns_failed_frames_for_undecodable_packets():
    decoder, stream = TopicDecoder(Camera.THERMAL), list(generate_video_messages(FOXGLOVE))
    stream[-1].data = np.frombuffer(b"\0\0\0\1\x41" + bytes(range(200, 230)), np.uint8)
    indices_per_message = [
        [decode_frame_index(frame) for frame in decoder.decode_message(message, 0)] for message in stream[3:]
    ]
    assert indices_per_message[:-1] == [[None]] * 3 + [[n] for n in range(6, FRAME_COUNT - 1)]
    assert indices_per_message[-1] + [decode_frame_index(frame) for frame in decoder.flush()] == [None]


def test_decoder_names_unsupported_codec_in_error():
    message = next(generate_video_messages(FOXGLOVE))
    message.format = "av1"
    with pytest.raises(ImageError, match="/cam: 'av1' video is not supported"):
        TopicDecoder(Camera.VISIBLE, "/cam").decode_message(message, 0)[0].load()
