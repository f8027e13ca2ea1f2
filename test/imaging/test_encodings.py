import io
import struct
import tracemalloc
import zlib
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from PIL import Image

from misfit_ros.errors import ImageError
from misfit_ros.frames import Camera
from misfit_ros.imaging.bit_depth import BitDepthEstimator
from misfit_ros.imaging.codecs import compress_image, zstd
from misfit_ros.imaging.encodings import decode_file, decode_message, get_ros_encoding
from misfit_ros.imaging.raw import PIXEL_FORMATS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")
VISIBLE, THERMAL = Camera
MIN_PIXEL_COUNT = 2 if cv2.__version__.startswith("4.5") else 1  # OpenCV 4.5 cannot convert a 1 x 1 image
deterministic_settings = settings(derandomize=True, deadline=None, database=None, max_examples=200)
CHANNELS = {"rgb": [0, 1, 2], "bgr": [2, 1, 0], "rgba": [0, 1, 2, 0], "bgra": [2, 1, 0, 0]}
THERMAL_TYPES = {
    "mono8": "u1",
    "8UC1": "u1",
    "mono16": "u2",
    "16UC1": "u2",
    "16SC1": "i2",
    "32SC1": "i4",
    "32FC1": "f4",
}
YUV = ["yuyv", "yuv422_yuy2", "uyvy", "yuv422", "nv21", "nv12", "nv24", "YUV420"]
BAYER = [f"bayer_{order}{bits}" for order in ("rggb", "bggr", "gbrg", "grbg") for bits in (8, 16)]


def pack_rows(values, padding=0, is_bigendian=False):
    """Return the bytes of `values` as uint8 rows in the given byte order, each followed by `padding` bytes."""
    stored = np.ascontiguousarray(values, values.dtype.newbyteorder(">" if is_bigendian else "<"))
    return np.pad(stored.reshape(len(values), -1).view(np.uint8), ((0, 0), (0, padding)), constant_values=170)


def make_raw_message(encoding, values, padding=0, is_bigendian=False):
    """Return a stand-in for a sensor_msgs/Image that holds `values`."""
    data, (height, width) = pack_rows(values, padding, is_bigendian), values.shape[:2]
    return SimpleNamespace(
        encoding=encoding,
        width=width,
        height=height,
        step=data.shape[1],
        is_bigendian=is_bigendian,
        data=bytearray(data),
    )


def make_compressed_message(format, data):
    return SimpleNamespace(format=format, data=bytes(data))


def encode_image(suffix, image):
    return cv2.imencode(suffix, image)[1].tobytes()


def make_yuv_message(encoding, rgb, padding):
    """Encode `rgb` as an Image message in limited-range BT.601 YUV, laid out as the V4L2 documentation specifies."""
    matrix = np.array([[65.481, 128.553, 24.966], [-37.797, -74.203, 112], [112, -93.786, -18.214]]) / 255
    y, u, v = np.moveaxis((rgb @ matrix.T + [16, 128, 128]).round().astype(np.uint8), 2, 0)
    if encoding in YUV[:4]:
        chroma = np.dstack([u[:, ::2], v[:, ::2]]).reshape(y.shape)
        return make_raw_message(encoding, np.dstack([y, chroma] if encoding in YUV[:2] else [chroma, y]), padding)
    message, half = make_raw_message(encoding, y, padding), np.s_[::2, ::2]
    planes = {
        "nv12": [pack_rows(np.dstack([u[half], v[half]]), padding)],
        "nv21": [pack_rows(np.dstack([v[half], u[half]]), padding)],
        "nv24": [pack_rows(np.dstack([u, v]), 2 * padding)],
        "YUV420": [pack_rows(u[half], padding // 2), pack_rows(v[half], padding // 2)],
    }
    message.data += b"".join(plane.tobytes() for plane in planes[encoding])
    return message


def make_bayer_mosaic(encoding, rgb):
    """Sample `rgb` with the Bayer pattern and bit depth that `encoding` names."""
    values = np.empty(rgb.shape[:2], np.uint16)
    for index, letter in enumerate(encoding[6:10]):
        values[index // 2 :: 2, index % 2 :: 2] = rgb[index // 2 :: 2, index % 2 :: 2, "rgb".index(letter)]
    return values * 257 if encoding.endswith("16") else values.astype(np.uint8)


@pytest.fixture
def colour_quadrants():
    """Return a 32 x 32 RGB image whose quadrants are red, green, blue and a skin tone."""
    colours = np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [220, 170, 140]]], np.uint8)
    return colours.repeat(16, 0).repeat(16, 1)


@pytest.mark.parametrize("padding", [0, 6])
@pytest.mark.parametrize("encoding", YUV + BAYER)
def test_decode_preserves_colours_in_yuv_and_bayer_encodings(encoding, padding, colour_quadrants):
    message = (
        make_yuv_message(encoding, colour_quadrants, padding)
        if encoding in YUV
        else make_raw_message(
            encoding, make_bayer_mosaic(encoding, colour_quadrants), padding, is_bigendian=bool(padding)
        )
    )
    np.testing.assert_allclose(decode_message(message, VISIBLE)[8::16, 8::16], colour_quadrants[8::16, 8::16], atol=2)


@deterministic_settings
@given(
    st.sampled_from(list(CHANNELS)),
    st.sampled_from([8, 16]),
    st.tuples(st.integers(1, 9), st.integers(1, 9)),
    st.integers(0, 7),
    st.booleans(),
)
def test_decode_is_exact_for_any_size_padding_and_byte_order(order, bits, shape, padding, is_bigendian):
    assume(max(shape) >= MIN_PIXEL_COUNT)
    rgb = np.random.default_rng(shape).integers(0, 256, (*shape, 3), np.uint8)
    stored = rgb[..., CHANNELS[order]]
    image = decode_message(
        make_raw_message(
            f"{order}{bits}", stored if bits == 8 else stored.astype(np.uint16) * 257, padding, is_bigendian
        ),
        VISIBLE,
    )
    np.testing.assert_array_equal(image, rgb)
    assert image.dtype == np.uint8 and image.flags.c_contiguous and image.flags.writeable


@deterministic_settings
@given(
    st.sampled_from(list(THERMAL_TYPES)),
    st.tuples(st.integers(1, 9), st.integers(1, 9)),
    st.integers(0, 7),
    st.booleans(),
)
def test_decode_is_bit_exact_for_thermal_encodings(encoding, shape, padding, is_bigendian):
    dtype = np.dtype(THERMAL_TYPES[encoding])
    values = np.frombuffer(np.random.default_rng(shape).bytes(shape[0] * shape[1] * dtype.itemsize), dtype).reshape(
        shape
    )
    image = decode_message(make_raw_message(encoding, values, padding, is_bigendian), THERMAL)
    assert (image.dtype, image.shape, image.tobytes()) == (dtype, shape, values.tobytes())
    assert decode_message(make_raw_message(get_ros_encoding(image), image), THERMAL).tobytes() == values.tobytes()


@settings(deterministic_settings, max_examples=1500)
@given(
    st.sampled_from([*PIXEL_FORMATS, *YUV, "", "h264"]),
    st.lists(st.integers(0, 12) | st.sampled_from([16_384, 2**32 - 1]), min_size=2, max_size=2),
    st.integers(0, 100) | st.just(2**32 - 1),
    st.integers(0, 2000),
    st.sampled_from(Camera),
)
def test_decode_returns_declared_size_or_raises_image_error(encoding, size, step, length, camera):
    assume(size != [1, 1] or MIN_PIXEL_COUNT == 1)
    data = np.random.default_rng(length).bytes(length)
    message = SimpleNamespace(
        encoding=encoding, width=size[0], height=size[1], step=step, is_bigendian=step % 3 == 0, data=data
    )
    try:
        image = decode_message(message, camera, report=lambda text: None)
    except ImageError:
        return
    assert image.shape == (size[1], size[0], 3)[: 3 if camera is VISIBLE else 2]


@settings(deterministic_settings, max_examples=600)
@given(
    st.sampled_from([".jpg", ".png", ".tiff", ".bmp", ".webp"]),
    st.sampled_from(["", "zstd", "bayer_rggb8; png compressed ", "32FC1; compressedDepth png"]),
    st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), max_size=3),
    st.integers(0, 1500),
    st.sampled_from(Camera),
)
def test_decode_of_corrupt_payload_returns_image_or_raises_image_error(suffix, format, edits, length, camera):
    data = bytearray(encode_image(suffix, np.arange(192, dtype=np.uint8).reshape(8, 8, 3)))
    for index, value in edits:
        data[index % len(data)] = value
    try:
        image = decode_message(make_compressed_message(format, data[:length]), camera, report=lambda text: None)
    except ImageError:
        return
    assert image.ndim == (3 if camera is VISIBLE else 2)


@pytest.mark.parametrize(
    ("encoding", "shape", "dtype", "camera"), [("rgb8", (4, 6, 3), "u1", VISIBLE), ("mono16", (4, 6), "u2", THERMAL)]
)
def test_decode_does_not_copy_rgb8_or_mono16(encoding, shape, dtype, camera):
    message = make_raw_message(encoding, np.ones(shape, dtype))
    assert np.shares_memory(decode_message(message, camera), np.frombuffer(message.data, np.uint8))


@pytest.mark.parametrize(("encoding", "dtype"), [("rgb8", "u1"), ("bgr8", "u1"), ("bgr16", "u2")])
def test_decode_reduces_three_channel_grey_thermal_without_warning(encoding, dtype):
    grey = np.linspace(0, np.iinfo(dtype).max, 256).astype(dtype).reshape(16, 16)
    reports = []
    np.testing.assert_array_equal(
        decode_message(make_raw_message(encoding, np.dstack([grey] * 3)), THERMAL, reports.append), grey
    )
    assert not reports


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"step": 640}, "step is 640, but a row of a 640x512 mono16 image takes 1280 bytes"),
        ({"data": bytes(1000)}, "needs 655360 bytes, but data has 1000"),
        ({"encoding": "h264", "width": 0, "height": 0, "step": 0}, "'h264' is not supported; have the driver decode"),
        ({"width": 60_000, "height": 60_000}, "60000x60000; the limit is 16384 a side"),
    ],
)
def test_decode_error_names_the_invalid_values(overrides, expected_message):
    message = make_raw_message("mono16", np.zeros((512, 640), np.uint16))
    with pytest.raises(ImageError, match=expected_message):
        decode_message(SimpleNamespace(**vars(message) | overrides), THERMAL)


@pytest.mark.parametrize("side", [12_000, 17_000, 100_000])
def test_decode_rejects_oversized_png_before_allocating(side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    png = encode_image(".png", np.zeros((1, 1), np.uint8))
    data = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    decode_message(make_compressed_message("png", png), THERMAL)
    tracemalloc.start()
    with pytest.raises(ImageError, match="128 megapixels"):
        decode_message(make_compressed_message("png", data), THERMAL)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6


@pytest.mark.parametrize("format", ["png", "", "mono16; png compressed ", "16UC1; png compressed", "jpeg"])
def test_decode_preserves_16_bit_png_values(format):
    image = decode_message(
        make_compressed_message(format, encode_image(".png", np.full((4, 6), 30215, np.uint16))), THERMAL
    )
    assert image.dtype == np.uint16 and (image == 30215).all()


@pytest.mark.parametrize("dtype", ["f4", "i4", "i2"])
def test_tiff_round_trip_preserves_signed_and_float_values(dtype):
    values = np.array([[-40, 21.5], [300, np.nan if dtype == "f4" else 0]]).astype(dtype)
    np.testing.assert_array_equal(
        decode_message(make_compressed_message("tiff", compress_image(values, ".tiff")), THERMAL), values
    )


def test_decode_handles_image_transport_channel_orders(colour_quadrants):
    bgr = colour_quadrants[..., ::-1]
    for format, data in {
        "rgb8; jpeg compressed bgr8": encode_image(".jpg", bgr),
        "jpg": encode_image(".jpg", bgr),
        "rgb16; png compressed bgr16": encode_image(".png", bgr.astype(np.uint16) * 257),
        "rgb8; tiff compressed ": encode_image(".tiff", colour_quadrants),
        "bgr8; tiff compressed ": encode_image(".tiff", bgr),
        "bayer_grbg8; png compressed ": encode_image(".png", make_bayer_mosaic("bayer_grbg8", colour_quadrants)),
    }.items():
        image = decode_message(make_compressed_message(format, data), VISIBLE)
        np.testing.assert_allclose(image[8::16, 8::16], colour_quadrants[8::16, 8::16], atol=3, err_msg=format)


def test_decode_does_not_demosaic_bayer_converted_to_mono_jpeg():
    stripes = np.tile(np.array([40, 200], np.uint8), (16, 8))
    image = decode_message(
        make_compressed_message("bayer_rggb8; jpeg compressed mono8", encode_image(".jpg", stripes)), VISIBLE
    )
    np.testing.assert_allclose(image, np.dstack([stripes] * 3), atol=3)


def test_decode_detects_jpeg_labelled_with_raw_encoding(colour_quadrants):
    message = make_raw_message("yuv422_yuy2", colour_quadrants[..., :2])
    message.data = encode_image(".jpg", colour_quadrants[..., ::-1]) + bytes(500)
    np.testing.assert_allclose(decode_message(message, VISIBLE)[8, 8], [255, 0, 0], atol=3)


def test_decode_file_reads_dji_style_mpo_and_rejects_truncated_one(colour_quadrants):
    photo, file = Image.fromarray(colour_quadrants), io.BytesIO()
    photo.save(file, "MPO", save_all=True, append_images=[photo.resize((8, 8))])
    data = file.getvalue()
    np.testing.assert_allclose(decode_file(data, VISIBLE)[8::16, 8::16], colour_quadrants[8::16, 8::16], atol=3)
    with pytest.raises(ImageError, match="cut off"):
        decode_file(data[: data.index(b"\xff\xd9") - 5], VISIBLE)


def test_decode_rejects_truncated_jpeg(colour_quadrants):
    with pytest.raises(ImageError, match="cut off"):
        decode_message(make_compressed_message("jpeg", encode_image(".jpg", colour_quadrants)[:-40]), VISIBLE)


@pytest.mark.parametrize("compress", [zstd.compress, zlib.compress])
def test_decode_reads_zstd_transport_payloads(compress):
    values = np.arange(29000, 29024, dtype=np.uint16).reshape(4, 6)
    data = (
        struct.pack("<IIBII", 4, 6, 1, 15, 6) + b"mono16" + compress(pack_rows(values, 3, is_bigendian=True).tobytes())
    )
    np.testing.assert_array_equal(decode_message(make_compressed_message("zstd", data), THERMAL), values)


def test_decode_reports_bit_depth_lost_in_transport():
    reports = []
    decode_message(
        make_compressed_message("mono16; jpeg compressed mono8", encode_image(".jpg", np.full((8, 8), 117, np.uint8))),
        THERMAL,
        reports.append,
    )
    assert "depth was lost" in reports[0] and "format to png" in reports[0]
    zeroed_payload = bytes(12) + encode_image(".png", np.zeros((8, 8), np.uint16))
    with pytest.raises(ImageError, match="compressedDepth zeroed every pixel"):
        decode_message(make_compressed_message("16UC1; compressedDepth png", zeroed_payload), THERMAL)


def test_decode_extracts_temperatures_from_stacked_frame():
    frame = np.full((384, 256), 0x8040, "<u2")
    frame[192:] = 64 * 300
    image = decode_message(make_raw_message("yuv422_yuy2", frame.view(np.uint8).reshape(384, 256, 2)), THERMAL)
    assert image.shape == (192, 256) and (image == 64 * 300).all()


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_bit_depth_is_estimated_and_retained_for_dark_frames(bits):
    ramp, depth = np.tile(np.arange(256, dtype=np.uint16), (4, 1)), BitDepthEstimator()
    assert (decode_message(make_raw_message("mono16", ramp << bits - 8), VISIBLE, depth=depth)[..., 0] == ramp).all()
    assert (
        decode_message(make_raw_message("mono16", ramp // 32 << bits - 8), VISIBLE, depth=depth)[..., 0] == ramp // 32
    ).all()


@pytest.mark.parametrize("scale", [1, 4, 64, 256])
def test_decode_swaps_bytes_only_when_byte_order_is_wrong(scale):
    counts = (cv2.resize(np.random.default_rng(0).uniform(100, 250, (6, 8)), (160, 120)).round() * scale).astype("u2")
    assert (decode_message(make_raw_message("mono16", counts), THERMAL) == counts).all()
    if scale in (4, 64):
        assert (decode_message(make_raw_message("mono16", (counts + 7000).byteswap()), THERMAL) == counts + 7000).all()


def test_decode_file_repairs_slightly_truncated_jpeg():
    image = cv2.resize(np.random.default_rng(0).uniform(20, 90, (40, 40)), (640, 512)).astype(np.uint8)
    data = encode_image(".jpg", image)
    assert np.abs(decode_file(data[:-120], THERMAL) - image.astype(int)).max() < 36
    with pytest.raises(ImageError, match="cut off"):
        decode_file(data[: len(data) * 9 // 10], THERMAL)


def test_decode_file_reads_tiff_without_photometric_tag():
    counts = np.arange(5000, 5024, dtype="<u2").reshape(4, 6)
    tags = {256: 6, 257: 4, 258: 16, 259: 1, 273: 8 + 2 + 12 * 7 + 4, 277: 1, 279: counts.nbytes}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    assert (decode_file(b"II*\0\x08\0\0\0\x07\0" + entries + bytes(4) + counts.tobytes(), THERMAL) == counts).all()


@pytest.mark.parametrize("name", ["jet", "turbo", "rainbow"])
def test_decode_reports_and_inverts_rainbow_palettes(name):
    intensity = np.tile(np.arange(256, dtype=np.uint8), (40, 1))
    false_colour = cv2.applyColorMap(
        255 - intensity if name == "rainbow" else intensity, getattr(cv2, f"COLORMAP_{name.upper()}")
    )
    reports = []
    np.testing.assert_allclose(
        decode_message(make_raw_message("bgr8", false_colour), THERMAL, reports.append), intensity, atol=3
    )
    assert f"false colour ({name} palette)" in reports[0]


def test_decode_reports_false_colour_only_for_real_palette_images(data):
    for directory_name, expected in (
        ("flir_adas_falsecolour", 1),
        ("wisard_rock", 0),
        ("metu_vistir", 0),
        ("roadscene", 0),
    ):
        reports = []
        decode_message(
            make_compressed_message("jpeg", min((data / directory_name / "thermal").iterdir()).read_bytes()),
            THERMAL,
            reports.append,
        )
        assert sum("false colour" in report for report in reports) == expected, directory_name


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize(("orientation", "quarter_turns"), [(1, 0), (3, 2), (6, 1), (8, 3)])
def test_decode_file_applies_exif_orientation(format, orientation, quarter_turns, colour_quadrants):
    upright, exif, file = colour_quadrants[:, :24], Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    Image.fromarray(np.rot90(upright, quarter_turns)).save(file, format, exif=exif)
    np.testing.assert_allclose(decode_file(file.getvalue(), VISIBLE)[4::16, 4::16], upright[4::16, 4::16], atol=8)
