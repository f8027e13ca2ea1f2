"""Tests of video flight logs: subtitle files and tracks, MISB ST 0601 streams, interpolation and borrowed logs."""

import math
import re
import struct
from datetime import datetime, timezone
from fractions import Fraction
from itertools import chain

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from misfit_ros.frames import Capture
from misfit_ros.recordings import open_recording
from misfit_ros.recordings.vendors import dji_log, misb
from misfit_ros.recordings.videos.flight_log import FlightLog
from misfit_ros.settings import Settings

RATE_HZ = 10
KLV_KEY = bytes.fromhex("060E2B34 020B0101 0E010301 01000000")


def parse_log(text, video_size=(640, 480)):
    return FlightLog(dji_log.parse_entries(text, video_size))


def format_entry(time_s):
    """Return a DJI subtitle whose latitude is 47 degrees plus 0.0001 for each second of `time_s`."""
    return (
        f"[focal_len: 40.00] [latitude: {47 + time_s / 1e4:.6f}] [longitude: 11.876543] [rel_alt: 60.500 abs_alt: 9.0] "
        "[gb_yaw: 90.0 gb_pitch: -45.5 gb_roll: 0.0]"
    )


def format_srt(duration_s):
    return "".join(
        f"{time_s + 1}\n00:00:{time_s:02},000 --> 00:00:{time_s + 1:02},000\n{format_entry(time_s)}\n\n"
        for time_s in range(duration_s + 1)
    )


def get_logged_times_s(frames):
    """Return the time that each frame's latitude encodes, as in `format_entry`."""
    return [(frame.capture.latitude_deg - 47) * 1e4 for frame in frames]


def write_video(path, frame_count, *, add_stream=None, payloads=(), start_index=0):
    """Write a grey video. `add_stream` adds a stream to the container, which gets one of `payloads` for each frame."""
    with av.open(str(path), "w") as container:
        video = container.add_stream("libx264", RATE_HZ, {"preset": "ultrafast", "tune": "zerolatency"})
        video.codec_context.width, video.codec_context.height = 80, 64
        metadata_stream = add_stream and add_stream(container)
        for index in range(frame_count):
            frame = av.VideoFrame.from_ndarray(np.full((64, 80), 90, np.uint8), "gray")
            frame.pts = start_index + index
            container.mux(video.encode(frame))
            if payloads:
                packet = av.Packet(payloads[index])
                packet.stream, packet.time_base, packet.duration = metadata_stream, Fraction(1, RATE_HZ), 1
                packet.pts = packet.dts = start_index + index
                container.mux(packet)
        container.mux(video.encode())
    return path


def read_thermal_frames(path, overrides=None):
    recording = open_recording([path], Settings().apply_changes(overrides or {}))
    return [frame for frame in recording.read_frames() if frame.camera == "thermal"]


def assert_valid_pose(capture):
    assert all(math.isfinite(value) for value in vars(capture).values() if isinstance(value, float))
    assert abs(capture.latitude_deg or 0) <= 90 and abs(capture.longitude_deg or 0) <= 180
    assert (capture.latitude_deg is None) == (capture.longitude_deg is None)
    assert abs(capture.pitch_deg or 0) <= 180 and abs(capture.yaw_deg or 0) <= 360 and (capture.range_m or 1) > 0


SRT_CUE = "1\r\n00:00:01,000 --> 00:00:02,000\r\n"
FIELDS_BY_LOG = {
    SRT_CUE + "[focal_len: 40.00] [dzoom_ratio: 2.00], [latitude: -12.5] [longitude: 131.25] "
    "[rel_alt: 60.0 abs_alt: 90.0]\r\n[gb_yaw: 10.0 gb_pitch: -45.0 gb_roll: 0.0]":
        {"height_m": 60, "pitch_deg": -45, "focal_length": 80 / 34.615},
    SRT_CUE + "[focal_len : 240] [latitude : -12.5] [longtitude : 131.25] [altitude: 7.5]":
        {"focal_length": 24 / 34.615},
    SRT_CUE + "HOME(131.2,-12.4) 2017.8.5 14:11:51\nGPS(131.25,-12.5,16) Hb:1.9 Hs:1.9\n": {"height_m": 1.9},
    SRT_CUE + "2022.06.21 16:06:17\nGPS(-12.5,131.25,0.0M) BAROMETER:8.4M\n": {"height_m": 8.4, "altitude_m": None},
    SRT_CUE + "GPS (131.25, -12.5, 15), HOME (1.0, 2.0, -5m), D 6m, H 85.8m, H.S 2m/s, "
    "F.PRY (1°, 2°, 3°), G.PRY (-24.4°, 0.0°, 110.4°)":
        {"height_m": 85.8, "pitch_deg": -24.4, "yaw_deg": 110.4, "has_rtk_fix": False},
    SRT_CUE + "EV 0, RTK (131.25, -12.5, 28), D 6.5m, H 76.19m, H.S 0.30m/s": {"height_m": 76.19, "has_rtk_fix": True},
    SRT_CUE + "[focal_len: 52.00] [dzoom: 1.79]\n[latitude: -12.5] [longitude: 131.25]\n\n0\n"
    "[dzoom_ratio: 17871, delta:0] </font>": {"zoom": 1.7871, "focal_length": 52 * 1.7871 / 34.615},
    SRT_CUE + "[focal_len: 52.00] [dzoom: 4.00] [latitude: -12.5] [longitude: 131.25]": {"zoom": 4},
    SRT_CUE + "HOME(E: 1.5, N: 2.5) 2023-09-12 10:28:07\nGPS(E: 131.25, S: 12.5, 2371.76m) ReH:30\n"
    "G.PRY (-51.1°, 0.0°, -58.9°)": {"height_m": 30, "pitch_deg": -51.1, "yaw_deg": -58.9},
    "1\n2017.08.05 14:11:51,393,525\n[latitude : -12.5] [longtitude : 131.25]\n": {"height_m": None},
}  # fmt: skip


@pytest.mark.parametrize("text", FIELDS_BY_LOG)
def test_flight_log_parses_each_format_variant(text):
    capture = parse_log(text, (1920, 1080)).interpolate_capture(1.0)
    assert (capture.latitude_deg, capture.longitude_deg) == (-12.5, 131.25)
    assert {name: getattr(capture, name) for name in FIELDS_BY_LOG[text]} == pytest.approx(
        FIELDS_BY_LOG[text], abs=1e-3
    )


def test_flight_log_interpolates_and_does_not_extrapolate():
    entries = [(0, "10.0", "179"), (1, "10.2", "-179"), (2, "0.0", "0")]
    text = "".join(
        f"{i}\n00:00:0{i},000 --> x\n2024-01-01 12:00:0{i}.000\n"
        f"[latitude: {degrees}] [longitude: {degrees}] [gb_yaw: {yaw}]\n\n"
        for i, degrees, yaw in entries
    )
    log = parse_log(text)
    assert (log.interpolate_capture(0.25).latitude_deg, log.interpolate_capture(0.25).yaw_deg) == pytest.approx(
        (10.05, 179.5)
    )
    assert log.interpolate_capture(0.25).time == datetime(2024, 1, 1, 12, 0, 0, 250_000)
    assert (log.interpolate_capture(2).latitude_deg, log.interpolate_capture(9).time) == (None, None)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.sampled_from(list(FIELDS_BY_LOG)), st.integers(0, 200), st.text("0123456789.-,:[]() \n", max_size=6))
def test_flight_log_tolerates_truncated_and_corrupt_text(text, length, inserted_text):
    capture = parse_log(text[:length], (640, 512)).interpolate_capture(1.0)
    assert (capture.latitude_deg, capture.longitude_deg) in ((-12.5, 131.25), (None, None))
    corrupt_capture = parse_log(text[:length] + inserted_text + text[length:], (640, 512)).interpolate_capture(1.0)
    assert_valid_pose(corrupt_capture)


def test_real_flight_logs_yield_expected_positions(data):
    expected = {"air2s": (41.42, 2.23), "broken_incomplete": (-34.74, -58.46), "broken_incomplete2": (-34.87, -57.82),
                "clip": (53.37, 6.46), "matrice_300": (36.61, -6.11), "mavic_2_style": (-20.25, 149.03),
                "mavic_air2": (41.42, 2.16), "mavic_mini": (48.08, -121.75), "mavic_pro": (-20.25, 149.03),
                "old_format": (-20.25, 149.03), "p4_rtk": (-34.24, -58.85)}  # fmt: skip
    for path in (data / "camera_files/srt").iterdir():
        capture = parse_log(path.read_text("utf-8-sig")).interpolate_capture(0)
        assert math.dist((capture.latitude_deg, capture.longitude_deg), expected[path.stem]) < 0.01, path


@pytest.mark.parametrize("text", FIELDS_BY_LOG)
def test_decimal_commas_give_the_same_capture_as_points(text):
    assert parse_log(re.sub(r"(?<=\d)\.(?=\d)", ",", text)).interpolate_capture(1) == parse_log(
        text
    ).interpolate_capture(1)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.floats(0.1, 90), st.floats(-180, 180), st.floats(-500, 5000), st.sampled_from(".,"), st.integers(0, 1))
def test_flight_log_round_trips_any_position(latitude_deg, longitude_deg, height_m, separator, format_index):
    text = (
        f"[latitude: {latitude_deg:.6f}] [longitude: {longitude_deg:.6f}] [rel_alt: {height_m:.3f} abs_alt: 1.0]",
        f"GPS({longitude_deg:.6f},{latitude_deg:.6f},16) BAROMETER:{height_m:.3f}\n",
    )[format_index]
    capture = parse_log(SRT_CUE + text.replace(".", separator)).interpolate_capture(1)
    assert (capture.latitude_deg, capture.longitude_deg) == pytest.approx((latitude_deg, longitude_deg), abs=1e-6)
    assert capture.height_m == pytest.approx(height_m, abs=1e-3)


def test_interpolation_wraps_at_the_antimeridian_and_does_not_blend_a_nadir_flip():
    log = FlightLog(
        [
            (0, Capture(None, 10, 179.9999, yaw_deg=10, pitch_deg=-90, roll_deg=0)),
            (1, Capture(None, 10, -179.9999, yaw_deg=-170, pitch_deg=-90, roll_deg=180)),
        ]
    )
    capture = log.interpolate_capture(0.75)
    assert (capture.longitude_deg, capture.yaw_deg, capture.roll_deg) == (pytest.approx(-179.99995, abs=1e-9), 10, 0)


def test_pose_errors_grow_between_and_beyond_entries():
    log = FlightLog((index, Capture(None, 47, 11, height_m=60, yaw_deg=40 * index, range_m=90)) for index in (0, 1))
    exact, interpolated, held = (log.interpolate_capture(time_s) for time_s in (1, 0.5, 2.5))
    assert (exact.position_error_m, exact.attitude_error_deg, exact.height_error_m) == (0, 0, 0)
    assert 2 * interpolated.attitude_error_deg >= 20  # the turn may have ended or not have started
    assert 2 * held.position_error_m >= 1.5 * 10 and held.height_error_m > 0
    assert (interpolated.range_m, held.range_m) == (90, None)


@pytest.mark.parametrize(
    ("name", "encoding"), [("dji_0001_t.Srt", "utf-8"), ("DJI_0001_T.srt", "utf-16"), ("DJI_0001_T.SRT", "utf-8-sig")]
)
def test_sidecar_is_read_in_any_letter_case_and_unicode_encoding(tmp_path, name, encoding):
    write_video(tmp_path / "DJI_0001_T.MP4", 11)
    (tmp_path / name).write_text(format_srt(1), encoding, newline="\r\n")
    assert get_logged_times_s(read_thermal_frames(tmp_path)) == pytest.approx(np.arange(11) / RATE_HZ)
    assert tmp_path / name in open_recording([tmp_path]).input_paths


def test_autel_ass_sidecar_is_read(tmp_path):
    write_video(tmp_path / "IRX_0001.MP4", 1)
    (tmp_path / "IRX_0001.ASS").write_text(
        "[Script Info]\nScriptType: v4.00+\n\n[Events]\n"
        "Format: Layer, Start, End, Style, Name, MarginL, MarginR, MarginV, Effect, Text\n"
        "Dialogue: 0,0:00:00.00,0:00:01.00,Default,,0,0,0,,HOME(-117.9, 33.6)\\N"
        "GPS(W: -117.-9605, N: 33.6323, -37) ReH:42\n"
    )
    (frame,) = read_thermal_frames(tmp_path)
    assert (frame.capture.latitude_deg, frame.capture.longitude_deg, frame.capture.height_m) == (33.6323, -117.9605, 42)


def test_subtitle_track_is_used_when_the_sidecar_has_no_position(tmp_path, caplog):
    def add_subtitle_stream(container):
        stream = container.add_stream("mov_text")
        stream.codec_context.subtitle_header = b"[Script Info]\n"
        stream.time_base = Fraction(1, 1000)
        return stream

    texts = [format_entry(index / RATE_HZ).encode() for index in range(5)]
    payloads = [struct.pack(">H", len(text)) + text for text in texts]
    write_video(tmp_path / "DJI_0001_T.MP4", 5, add_stream=add_subtitle_stream, payloads=payloads)
    (tmp_path / "DJI_0001_T.SRT").write_text(SRT_CUE + "A caption\n")
    frames = read_thermal_frames(tmp_path)
    assert get_logged_times_s(frames) == pytest.approx(np.arange(5) / RATE_HZ)
    assert (frames[0].capture.pitch_deg, frames[0].capture.focal_length) == (-45.5, pytest.approx(1.184, abs=1e-3))
    assert "DJI_0001_T.SRT gives no position" in caplog.text


@pytest.mark.parametrize("thermal_delay_s", [2.0, -2.0])
def test_borrowed_log_is_read_at_the_same_real_time(tmp_path, thermal_delay_s):
    write_video(tmp_path / "DJI_0001_V.MP4", 60)
    write_video(tmp_path / "DJI_0001_T.MP4", 40)
    (tmp_path / "DJI_0001_V.SRT").write_text(format_srt(6))
    frames = read_thermal_frames(tmp_path, {"sync.offset_s": -thermal_delay_s})[20:]
    assert get_logged_times_s(frames) == pytest.approx(np.arange(20, 40) / RATE_HZ + thermal_delay_s, abs=1e-6)
    assert max(frame.capture.position_error_m for frame in frames) < 0.5
    assert all(frame.capture.attitude_borrowed for frame in frames)  # so the alignment corrects for the mounting


def test_borrowed_log_error_covers_an_offset_that_motion_cannot_determine(tmp_path):
    write_video(tmp_path / "DJI_0001_V.MP4", 40)
    write_video(tmp_path / "DJI_0001_T.MP4", 10)
    (tmp_path / "DJI_0001_V.SRT").write_text(format_srt(4))
    assert read_thermal_frames(tmp_path)[0].capture.position_error_m == pytest.approx(3 * 11.1 / 2, abs=0.5)


def test_thermal_only_video_yields_each_frame_once(tmp_path):
    pairs = list(open_recording([write_video(tmp_path / "DJI_0001_T.MP4", 30)]).read_pairs())
    assert [pair.thermal.capture.file_time_s for pair in pairs] == pytest.approx(np.arange(30) / RATE_HZ)
    assert all(pair.has_output_image and not pair.is_thermal_repeat for pair in pairs)


def encode_length(length):
    return bytes([length]) if length < 128 else b"\x82" + struct.pack(">H", length)


def build_klv_packet(items):
    """Build an ST 0601 packet with a checksum from `items`, which map a tag (an integer or its bytes) to bytes."""
    body = b"".join(
        (bytes([tag]) if isinstance(tag, int) else tag) + encode_length(len(value)) + value
        for tag, value in items.items()
    )
    packet = KLV_KEY + encode_length(len(body) + 4) + body + b"\1\2"
    checksum = sum(byte << (8 * ((index + 1) % 2)) for index, byte in enumerate(packet))
    return packet + struct.pack(">H", checksum & 0xFFFF)


def encode_signed(value, limit, code=">i"):
    return struct.pack(code, round(value / limit * (256 ** struct.calcsize(code) // 2 - 1)))


def encode_unsigned(value, limit, code=">I"):
    return struct.pack(code, round(value / limit * (256 ** struct.calcsize(code) - 1)))


def build_klv_items(latitude_deg=47.0, platform=(80, 0, 0), sensor=(10, -30, 0)):
    return {
        5: encode_unsigned(platform[0], 360, ">H"),
        6: encode_signed(platform[1], 20, ">h"),
        7: encode_signed(platform[2], 50, ">h"),
        13: encode_signed(latitude_deg, 90),
        14: encode_signed(-11.5, 180),
        15: encode_unsigned(900 + 160, 19_900, ">H"),
        18: encode_unsigned(sensor[0], 360),
        19: encode_signed(sensor[1], 180),
        20: encode_unsigned(sensor[2], 360),
    }


def parse_klv_items(items):
    ((_, capture),) = misb.parse_entries([(0, build_klv_packet(items))])
    return capture


def test_klv_items_decode_to_the_standards_example_values():
    items = {2: "000459F4A6AA4AA8", 5: "71C2", 6: "0000", 7: "0000", 13: "5595B66D", 14: "5B5360C4", 15: "C221",
             16: "CD9C", 18: "00000000", 19: "00000000", 21: "03830926", 47: "31", 3: "41" * 200,
             b"\x81\x0d": "0102"}  # fmt: skip
    capture = parse_klv_items({tag: bytes.fromhex(value) for tag, value in items.items()})
    assert capture.time == datetime(2008, 10, 24, 0, 13, 29, 913_000, timezone.utc)
    assert (capture.latitude_deg, capture.longitude_deg) == pytest.approx((60.17682297, 128.42675904), abs=1e-7)
    assert (capture.altitude_m, capture.range_m, capture.yaw_deg) == pytest.approx(
        (14190.72, 68590.98, 159.97), abs=0.01
    )
    assert math.degrees(2 * math.atan(0.5 / capture.focal_length)) == pytest.approx(144.5713, abs=1e-4)
    assert (capture.altitude_datum, capture.height_m) == ("geoid", None)


@pytest.mark.parametrize(
    ("platform", "sensor", "expected_angles"),
    [
        ((80, 10, 0), (0, -30, 0), (80, -20, 0)),
        ((0, 0, 20), (90, -30, 0), (90, -50, 0)),  # banking right lowers a camera that looks right
        ((0, 10, 0), (180, -30, 5), (180, -40, 5)),
    ],
)
def test_klv_sensor_angles_are_relative_to_the_platform(platform, sensor, expected_angles):
    capture = parse_klv_items(build_klv_items(platform=platform, sensor=sensor))
    assert (capture.yaw_deg % 360, capture.pitch_deg, capture.roll_deg) == pytest.approx(expected_angles, abs=0.01)


def test_klv_reserved_and_empty_values_are_unknown():
    assert parse_klv_items(build_klv_items() | {13: b"\x80\0\0\0"}).longitude_deg is None
    assert parse_klv_items(build_klv_items() | {6: b"\x80\0"}).pitch_deg is None
    full_pitch_capture = parse_klv_items(
        build_klv_items(sensor=(0, -60, 0)) | {6: b"\x80\0", 90: encode_signed(25, 90)}
    )
    assert full_pitch_capture.pitch_deg == pytest.approx(-35)
    capture = parse_klv_items(build_klv_items() | {15: b"", 75: encode_unsigned(1100, 19_900, ">H")})
    assert (capture.altitude_m, capture.altitude_datum) == (pytest.approx(200, abs=0.2), "ellipsoid")


def test_klv_frame_centre_elevation_gives_a_range():
    capture = parse_klv_items(build_klv_items() | {25: encode_unsigned(1000, 19_900, ">H")})
    assert capture.range_m == pytest.approx(120, abs=1)


@pytest.mark.parametrize(("flags", "expected_error_m"), [({}, 20.8), ({47: b"\x01"}, 20.8), ({47: b"\x11"}, 0)])
def test_klv_range_widens_the_error_unless_flagged_as_measured(flags, expected_error_m):
    capture = parse_klv_items(build_klv_items() | {21: encode_unsigned(150, 5e6)} | flags)
    assert (capture.range_m, capture.position_error_m) == pytest.approx((150, expected_error_m), abs=0.1)


def test_klv_omitted_items_persist_with_a_growing_error_and_then_expire():
    payloads = [(0, build_klv_packet(build_klv_items()))] + [
        (time_s, build_klv_packet({5: b"\0\0"})) for time_s in (2, 31)
    ]
    _, (_, stale), (_, expired) = misb.parse_entries(payloads)
    assert (stale.latitude_deg, stale.yaw_deg, stale.position_error_m) == pytest.approx((47, 10, 20))
    assert (expired.latitude_deg, expired.yaw_deg) == (None, None)


def write_klv_video(path, indices, start_index):
    payloads = [build_klv_packet(build_klv_items(47 + index / RATE_HZ / 1e4)) for index in indices]
    return write_video(
        path,
        len(indices),
        add_stream=lambda file: file.add_data_stream("klv"),
        payloads=payloads,
        start_index=start_index,
    )


def test_transport_stream_frames_get_their_klv_pose_across_a_restart(tmp_path):
    parts = [write_klv_video(tmp_path / f"{start}.ts", range(start, start + 40), 5000) for start in (0, 40)]
    (path := tmp_path / "ir.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    frames = read_thermal_frames(path)
    assert get_logged_times_s(frames) == pytest.approx(np.arange(80) / RATE_HZ, abs=0.21)
    assert get_logged_times_s(frames[:35] + frames[45:]) == pytest.approx(
        np.fromiter(chain(range(35), range(45, 80)), float) / RATE_HZ, abs=1e-3
    )
    assert (frames[0].capture.yaw_deg, frames[0].capture.pitch_deg) == pytest.approx((90, -30), abs=0.01)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(0, 66), st.integers(1, 255), st.booleans())
def test_klv_packet_with_a_changed_or_missing_byte_is_discarded(index, mask, is_truncated):
    packet = bytearray(build_klv_packet(build_klv_items()))
    packet[index] ^= mask
    payload = bytes(packet[:index] if is_truncated else packet) + build_klv_packet(build_klv_items(48))
    assert [capture.latitude_deg for _, capture in misb.parse_entries([(0, payload)])] == [pytest.approx(48)]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.dictionaries(st.sampled_from([int(tag) for tag in misb.Tag]), st.binary(max_size=8)))
def test_klv_arbitrary_item_values_give_a_valid_pose(items):
    assert_valid_pose(parse_klv_items(build_klv_items() | items))
