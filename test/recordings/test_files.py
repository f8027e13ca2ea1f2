"""Tests of filename matching, and of reading and writing photos and videos."""

import subprocess
from pathlib import Path

import cv2
import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image

from misfit_ros.errors import ImageError, RecordingError
from misfit_ros.frames import Camera
from misfit_ros.recordings import open_recording
from misfit_ros.recordings.filename_matching import match_files, split_by_camera
from misfit_ros.recordings.flight import Flight
from misfit_ros.recordings.positions import AircraftPosition
from misfit_ros.recordings.videos.reader import VideoReader
from misfit_ros.recordings.videos.writer import VideoWriter


def match_filenames(visible, thermal):
    """Run `match_files` on two space-separated filename lists, and return "VISIBLE THERMAL" strings."""
    path_lists = (
        [Path(directory, name) for name in names.split()] for directory, names in (("v", visible), ("t", thermal))
    )
    return [
        f"{visible_path and visible_path.name} {thermal_path.name}"
        for visible_path, thermal_path in match_files(*path_lists)
    ]


def run_ffmpeg(*arguments, frames=b""):
    subprocess.run([imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", *map(str, arguments)], input=frames, check=True)


def write_indexed_video(path, frame_count, rate_hz):
    """Write a video whose frame n has the uniform grey level 20 + 6n, and return `path`."""
    path.parent.mkdir(exist_ok=True)
    with VideoWriter(path, rate_hz) as video:
        for index in range(frame_count):
            video.write(np.full((32, 48, 3), 20 + 6 * index, np.uint8))
    return path


def decode_frame_index(image):
    """Recover the index of a frame written by `write_indexed_video` from its grey level."""
    return round((image.mean() - 20) / 6)


def test_match_files_ignores_extension_case_and_zero_padding():
    assert match_filenames("10.jpg img_007.JPG 2.jpg 3.jpg", "IMG_7.tiff 0002.png 010.TIF 4.png") == [
        "2.jpg 0002.png",
        "None 4.png",
        "10.jpg 010.TIF",
        "img_007.JPG IMG_7.tiff",
    ]


def test_match_files_ignores_camera_words():
    assert match_filenames("rgb_01.png rgb_02.png 3_visible.png", "ir_2.png 3_thermal.png") == [
        "3_visible.png 3_thermal.png",
        "rgb_02.png ir_2.png",
    ]


def test_match_files_compares_decimal_timestamps_by_value():
    assert match_filenames("1.5.png 1.05.png 1.25.png", "1.50.png 1.25.png") == [
        "1.25.png 1.25.png",
        "1.5.png 1.50.png",
    ]


def test_match_files_rejects_ambiguous_matches():
    assert len(match_filenames("1.png 01.png", "1.png 01.png")) == 2
    with pytest.raises(RecordingError, match=r"ambiguous filename match among v/1\.jpg, v/1\.png, t/1\.png"):
        match_filenames("1.jpg 1.png", "1.png")


def test_match_files_pairs_dji_files_by_sequence_number_and_time():
    names = """DJI_0001_T.JPG DJI_0001_Z.JPG DJI_0001_W.JPG DJI_0001_S.JPG dji_0002_t.jpg DJI_0002_Z.JPG
        DJI_20240501115959_0003_T_Point4.JPG DJI_20240501120000_0003_V_Point4.JPG
        DJI_20240502090000_0003_T.JPG DJI_20240502090000_0003_V.JPG DJI_20240503090000_0003_V.JPG"""
    assert [
        (visible.stem, thermal.stem)
        for visible, thermal in match_files(*split_by_camera(list(map(Path, names.split()))))
    ] == [
        ("DJI_0001_W", "DJI_0001_T"),
        ("DJI_0002_Z", "dji_0002_t"),
        ("DJI_20240501120000_0003_V_Point4", "DJI_20240501115959_0003_T_Point4"),
        ("DJI_20240502090000_0003_V", "DJI_20240502090000_0003_T"),
    ]


def test_dji_directory_yields_independent_photos_with_positions(tmp_path):
    exif = Image.Exif()
    exif[0x8825] = {1: "S", 2: (33.0, 30.0, 36.0), 3: "W", 4: (70.0, 15.0, 0.0), 5: b"\0", 6: 812.5}
    Image.new("RGB", (32, 24), "red").save(tmp_path / "DJI_0001_W.JPG", exif=exif)
    for name in ("DJI_0001_T.JPG", "DJI_0002_T.JPG", "DJI_0002_W.JPG"):
        Image.new("RGB", (16, 12), (90, 90, 90)).save(tmp_path / name)
    for name in ("._DJI_0001_T.JPG", "DJI_0001_W.DNG", "Thumbs.db"):
        (tmp_path / name).write_text("not a photo")
    recording = open_recording([tmp_path])
    first, second = recording.read_pairs()
    assert first.restart and second.restart and second.stamp_ns - first.stamp_ns == 10**9
    assert (first.visible.name, recording.get_source_name(second)) == ("DJI_0001_W", "DJI_0002_T.JPG")
    assert first.visible.load().shape == (24, 32, 3) and first.thermal.load().tolist() == [[90] * 16] * 12
    assert (recording.position_of(first), recording.position_of(second)) == (
        AircraftPosition(-33.51, -70.25, 812.5),
        None,
    )
    first, second = open_recording([tmp_path], rate_hz=4).read_pairs()
    assert not second.restart and second.stamp_ns - first.stamp_ns == 250_000_000


def test_files_are_not_paired_by_index_and_decode_error_names_the_file(tmp_path):
    for name in ("visible/a.png", "thermal/b.png"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text("damaged")
    recording = open_recording([tmp_path])
    assert [(pair.reference_frame.file, pair.is_visible_only) for pair in recording.read_pairs()] == [
        ("b.png", False),
        ("visible/a.png", True),
    ]
    (pair,) = open_recording([tmp_path / "visible/a.png", tmp_path / "thermal/b.png"]).read_pairs()
    with pytest.raises(ImageError, match=r"b\.png: the data \(7 bytes\) is not"):
        pair.thermal.load()


def test_videos_with_different_frame_rates_are_paired_by_time(tmp_path):
    recording = open_recording(
        [write_indexed_video(tmp_path / "v.mp4", 30, 30), write_indexed_video(tmp_path / "t.mp4", 10, 10)]
    )
    assert (recording.rate_hz, recording.pair_count) == (10, 10)
    assert [
        (decode_frame_index(pair.visible.load()), decode_frame_index(pair.thermal.load()))
        for pair in recording.read_pairs()
    ] == [(3 * i, i) for i in range(10)]


def test_videos_in_camera_directories_are_concatenated(tmp_path):
    for name in ("visible/a", "visible/b", "thermal/a", "thermal/b"):
        write_indexed_video(tmp_path / f"{name}.mp4", 3, 10)
    recording = open_recording([tmp_path])
    pairs = list(recording.read_pairs())
    assert [(recording.get_source_name(pair), pair.restart) for pair in pairs] == [
        (name, i == 0) for name in ("a.mp4", "b.mp4") for i in range(3)
    ]
    assert min(np.diff([pair.stamp_ns for pair in pairs])) == 10**8


def test_truncated_video_is_reported(tmp_path, caplog):
    intact_path, truncated_path = write_indexed_video(tmp_path / "v.mp4", 36, 10), tmp_path / "t.mp4"
    data = intact_path.read_bytes()
    truncated_path.write_bytes(data[:-200])
    assert 5 < sum(bool(pair.thermal) for pair in open_recording([intact_path, truncated_path]).read_pairs()) < 36
    assert "t.mp4 is cut off" in caplog.text
    truncated_path.write_bytes(data[:20])
    with pytest.raises(RecordingError, match=r"t\.mp4 cannot be read as a video"):
        open_recording([intact_path, truncated_path])


def test_video_reader_preserves_16_bit_depth(tmp_path):
    counts = np.arange(29000, 29000 + 32 * 48, dtype="<u2").reshape(32, 48)
    run_ffmpeg(
        *["-f", "rawvideo", "-pix_fmt", "gray16le", "-s", "48x32", "-r", "10", "-i", "-", "-c:v", "ffv1"],
        tmp_path / "t.mkv",
        frames=counts.tobytes() * 2,
    )
    inputs = [write_indexed_video(tmp_path / "v.mp4", 2, 10), tmp_path / "t.mkv"]
    np.testing.assert_array_equal(next(open_recording(inputs).read_pairs()).thermal.load(), counts)


@pytest.mark.parametrize(("matrix", "colour_range"), [("bt601", "tv"), ("bt709", "tv"), ("bt709", "pc")])
def test_video_reader_applies_tagged_colour_matrix_and_range(tmp_path, matrix, colour_range):
    orange = np.full((32, 48, 3), (240, 90, 20), np.uint8)
    options = f"-f rawvideo -pix_fmt rgb24 -s 48x32 -i - -vf scale=out_color_matrix={matrix}:out_range={colour_range}"
    options += f" -pix_fmt yuv420p -color_range {colour_range} -colorspace"
    run_ffmpeg(*options.split(), matrix.replace("bt601", "smpte170m"), tmp_path / "v.mp4", frames=orange.tobytes())
    inputs = [tmp_path / "v.mp4", write_indexed_video(tmp_path / "t.mp4", 1, 25)]
    np.testing.assert_allclose(next(open_recording(inputs).read_pairs()).visible.load(), orange, atol=4)


def test_video_reader_applies_rotation_and_presentation_timestamps(tmp_path):
    image = np.zeros((32, 48, 3), np.uint8)
    image[:16, :16] = 255
    variable_rate_options = (
        "-f rawvideo -pix_fmt rgb24 -s 48x32 -r 10 -i - -vf setpts=N*N -fps_mode passthrough -pix_fmt yuv420p"
    )
    run_ffmpeg(*variable_rate_options.split(), tmp_path / "plain.mp4", frames=image.tobytes() * 4)
    run_ffmpeg("-display_rotation", 90, "-i", tmp_path / "plain.mp4", "-c", "copy", tmp_path / "turned.mp4")
    frames = list(VideoReader(tmp_path / "turned.mp4", Camera.VISIBLE).read_frames(0))
    assert [frame.stamp_ns / 1e8 for frame in frames] == [0, 1, 4, 9]
    np.testing.assert_allclose(frames[0].load(), np.rot90(image), atol=12)


def test_video_writer_preserves_timing_colour_and_first_frame_size(tmp_path):
    red, blue = np.full((31, 47, 3), (220, 30, 30), np.uint8), np.full((62, 20, 3), (30, 30, 220), np.uint8)
    with VideoWriter(tmp_path / "a.mp4", 10) as video:
        times_s = [video.write(red, int(time_s * 1e9)) for time_s in (5, 5.13, 5.2, 5.7, 1, 3600)]
        times_s.append(video.write(blue, 3600_100_000_000))
    assert times_s == pytest.approx([0, 0.1, 0.2, 0.7, 0.8, 2.7, 2.8])
    capture = cv2.VideoCapture(str(tmp_path / "a.mp4"))
    images = [capture.read()[1][..., ::-1] for _ in range(29)]
    assert images[0].shape == (32, 48, 3) and not capture.read()[0]
    np.testing.assert_allclose(
        [images[0][16, 24], images[-1][16, 23], images[-1][16, 4]], [red[0, 0], blue[0, 0], [0, 0, 0]], atol=8
    )


def test_video_writer_raises_os_error_on_full_disk(tmp_path):
    (tmp_path / "a.mp4").symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space left"):
        write_indexed_video(tmp_path / "a.mp4", 30, 10)


@pytest.mark.parametrize(("delay_s", "speed", "expected_delay_s"), [(0, 3, 0), (2.5, 3, 2.5), (-7, 2, -7), (3, 0, 0)])
def test_video_start_offset_is_estimated_from_motion(tmp_path, caplog, delay_s, speed, expected_delay_s):
    flight = Flight(visible_size=(200, 150), thermal_size=(160, 128), speed=speed)
    with VideoWriter(tmp_path / "v.mp4", 10) as visible, VideoWriter(tmp_path / "t.mp4", 9) as thermal:
        for index in range(130):
            visible.write(flight.visible(10 + index / 10))
            thermal.write(
                cv2.merge([cv2.convertScaleAbs(flight.thermal(10 + delay_s + index / 9), None, 0.08, -2220)] * 3)
            )
    pairs = [
        p for p in open_recording([tmp_path / "v.mp4", tmp_path / "t.mp4"]).read_pairs() if p.visible and p.thermal
    ]
    assert np.median([p.visible.stamp_ns - p.thermal.stamp_ns for p in pairs]) / 1e9 == pytest.approx(
        expected_delay_s, abs=0.06
    )
    assert ("which is corrected" in caplog.text) == bool(expected_delay_s)
