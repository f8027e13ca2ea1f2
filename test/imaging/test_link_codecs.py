"""Tests of encoding to a byte budget. H.264 is decoded by imageio's ffmpeg program, not by the encoder's library."""

import re
import subprocess

import cv2
import imageio_ffmpeg
import numpy as np
import pytest

from misfit_ros.imaging.link_codecs import H264Encoder, recompress_jpeg

SLICE, IDR_SLICE, SEI, SPS, PPS = 1, 5, 6, 7, 8
TEXTURE = cv2.GaussianBlur(np.random.default_rng(0).integers(0, 256, (400, 800, 3), np.uint8), (0, 0), 0.7)


def render_image(index, size=(321, 241)):
    """Render a panning texture with a red patch at the top left."""
    image = TEXTURE[: size[1], 7 * index :][:, : size[0]].copy()
    image[:60, :60] = (220, 30, 30)
    return image


def decode_packets(packets):
    """Decode `packets` to an N x H x W x 3 RGB array, and fail on any decoder error."""
    arguments = ["-v", "error", "-xerror", "-f", "h264", "-i", "-", "-f", "rawvideo", "-pix_fmt", "rgb24", "-"]
    stream = b"".join(packet.data for packet in packets)
    process = subprocess.run([imageio_ffmpeg.get_ffmpeg_exe(), *arguments], input=stream, capture_output=True)
    assert (process.returncode, process.stderr) == (0, b"")
    return np.frombuffer(process.stdout, np.uint8).reshape(-1, *packets[0].size[::-1], 3)


def list_nal_types(packet):
    nal_types = [header[0] & 31 for header in re.findall(rb"\x00\x00\x01(.)", packet.data, re.DOTALL)]
    return [nal_type for nal_type in nal_types if nal_type != SEI]


def test_h264_stream_decodes_to_its_images_from_any_key_frame():
    encoder, images = H264Encoder(), [render_image(index) for index in range(6)]
    packets = [encoder.encode_image(image, 50_000, force_key_frame=index == 3) for index, image in enumerate(images)]
    assert [list_nal_types(packet) for packet in packets] == [[SPS, PPS, IDR_SLICE], [SLICE], [SLICE]] * 2
    assert [(packet.pts, packet.is_key_frame) for packet in packets] == [(index, index % 3 == 0) for index in range(6)]
    for start_index in (0, 3):
        decoded = decode_packets(packets[start_index:])
        assert decoded.shape == (6 - start_index, 242, 322, 3)
        for actual, expected in zip(decoded[:, :241, :321], images[start_index:], strict=True):
            actual_grey, expected_grey = (cv2.cvtColor(each, cv2.COLOR_RGB2GRAY) for each in (actual, expected))
            assert cv2.PSNR(actual_grey, expected_grey) > 35
            np.testing.assert_allclose(actual[30, 30], (220, 30, 30), atol=5)


def test_h264_frames_follow_a_changing_budget():
    encoder, budgets = H264Encoder(), [16_000] * 3 + [4_000] * 3 + [40_000] * 3
    noise = np.random.default_rng(1).integers(0, 48, (len(budgets), 300, 400, 1), np.uint8)
    packets = [
        encoder.encode_image(render_image(index, (400, 300)) // 2 + noise[index], max_bytes)
        for index, max_bytes in enumerate(budgets)
    ]
    assert all(len(packet.data) <= 1.1 * max_bytes for packet, max_bytes in zip(packets, budgets, strict=True))
    assert len(packets[-1].data) > 20_000
    assert len(decode_packets(packets)) == len(budgets)


def test_h264_stream_keeps_its_size_when_the_image_shape_changes():
    encoder = H264Encoder()
    packets = [encoder.encode_image(render_image(0, size), 50_000) for size in ((320, 240), (640, 240))]
    _, wide = decode_packets(packets)
    assert wide.shape == (240, 320, 3) and wide[128:].max() < 10 < wide[100:118].min()
    np.testing.assert_allclose(wide[15, 15], (220, 30, 30), atol=5)


@pytest.mark.parametrize("max_bytes", [1_000, 4_000])
def test_recompress_jpeg_fits_the_budget_and_keeps_the_whole_image(max_bytes):
    jpeg = cv2.imencode(".jpg", render_image(0, (256, 128)), [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes()
    assert recompress_jpeg(jpeg, len(jpeg)) == jpeg
    recompressed = recompress_jpeg(jpeg, max_bytes)
    assert len(recompressed) <= max_bytes < len(jpeg)
    image = cv2.imdecode(np.frombuffer(recompressed, np.uint8), cv2.IMREAD_COLOR)
    assert image.shape[1] / image.shape[0] == pytest.approx(2, abs=0.1)
    np.testing.assert_allclose(image[len(image) // 5, len(image) // 5], (220, 30, 30), atol=20)
