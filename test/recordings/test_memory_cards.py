"""Tests of memory card input: directory scanning, file matching, metadata copying and side-by-side videos."""

import json

import cv2
import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from misfit_ros.cli.main import main
from misfit_ros.errors import RecordingError
from misfit_ros.recordings import open_recording
from misfit_ros.recordings.flight import Flight
from misfit_ros.recordings.photos.image_file import read_image_metadata
from misfit_ros.recordings.videos.reader import VideoReader
from misfit_ros.recordings.videos.writer import VideoWriter

FLIGHT = Flight(visible_size=(320, 240), thermal_size=(320, 240))
FLIGHT_LOG_TEXT = (
    "1\n00:00:00,000 --> 00:00:01,000\n[focal_len: 40.00] [latitude: 10.5] [longitude: 20.25] [rel_alt: 60.0]\n"
)


def create_media_files(directory, names):
    """Create a small image or video in `directory` for each space-separated entry in `names`.

    An entry NAME@SECONDS sets a photo's capture time to SECONDS after noon, or a video's duration to SECONDS.
    """
    for entry in names.split():
        name, _, seconds = entry.partition("@")
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix.lower() == ".mp4":
            with VideoWriter(path, 2) as video:
                for _ in range(2 * int(seconds or 1)):
                    video.write(np.full((32, 48, 3), 90, np.uint8))
        elif path.suffix.lower().startswith(".tif"):
            Image.fromarray(np.arange(3000, 3048, dtype=np.uint16).reshape(6, 8)).save(path)
        else:
            exif = Image.Exif()
            exif[0x8825] = {1: "N", 2: (10.0, 30.0, 0.0), 3: "E", 4: (20.0, 0.0, 0.0)}
            exif[0x8769] = {36867: f"2026:01:01 12:00:{int(seconds):02}"} if seconds else {41989: 24}
            Image.linear_gradient("L").save(path, exif=exif, xmp=b'<a d:GimbalYawDegree="+12.5"/>')
    return directory


def list_filename_pairs(recording):
    """Return the distinct "VISIBLE THERMAL" filename pairs of `recording`, in order."""
    return list(
        dict.fromkeys(
            " ".join(str(frame and frame.file) for frame in (pair.visible, pair.thermal))
            for pair in recording.read_pairs()
        )
    )


@pytest.mark.parametrize(
    ("names", "expected_pairs"),
    [
        ("DJI_0001_THRM.JPG DJI_0001_WIDE.JPG", ["DJI_0001_WIDE.JPG DJI_0001_THRM.JPG"]),
        ("visible.mp4 thermal.mp4", ["visible.mp4 thermal.mp4"]),
        ("IRX_0007.jpg IRX_0007.TIFF MAX_0007.JPG", ["MAX_0007.JPG IRX_0007.TIFF"]),
        (
            "DJI_1_T.JPG@0 DJI_2_W.JPG@1 DJI_3_T.JPG@2 DJI_4_W.JPG@3",
            ["DJI_2_W.JPG DJI_1_T.JPG", "DJI_4_W.JPG DJI_3_T.JPG"],
        ),
        ("DJI_2_T.JPG@0 DJI_3_W.JPG@9 DJI_4_T.JPG@10", ["None DJI_2_T.JPG", "DJI_3_W.JPG DJI_4_T.JPG"]),
        ("visible/P80.jpg@5 visible/P81.jpg@9 thermal/IR3.jpg@8", ["P81.jpg IR3.jpg", "P80.jpg None"]),
        (
            "DJI_5_T.MP4@3 DJI_6_W.MP4@3 DJI_7_T.MP4@9 DJI_8_W.MP4@9",
            ["DJI_6_W.MP4 DJI_5_T.MP4", "DJI_8_W.MP4 DJI_7_T.MP4"],
        ),
        ("DJI_1_T.MP4 DJI_1_V.MP4 DJI_1_S.MP4", ["DJI_1_V.MP4 DJI_1_T.MP4"]),
        ("DJI_1_T.MP4@1 DJI_1_S.MP4@9", ["None DJI_1_T.MP4", "None DJI_1_S.MP4"]),
        (
            "DJI_20250603090000_1_T.MP4 DJI_20250601120000_1_S.MP4",
            ["None DJI_20250603090000_1_T.MP4", "None DJI_20250601120000_1_S.MP4"],
        ),
        ("DJI_1_T.JPG DJI_1_W.JPG DJI_1_Z.JPG", ["DJI_1_W.JPG DJI_1_T.JPG", "DJI_1_Z.JPG None"]),
        ("DJI_1_D.JPG DJI_2_D.MP4", ["DJI_1_D.JPG None", "DJI_2_D.MP4 None"]),
        ("Visible/a/1.jpg thermal/a/1.png visible2/x_rgb.jpg", ["1.jpg 1.png", "visible2/x_rgb.jpg None"]),
    ],
)
def test_files_are_paired_by_vendor_filename_or_capture_time(tmp_path, names, expected_pairs):
    recording = open_recording([create_media_files(tmp_path, names)])
    assert list_filename_pairs(recording) == expected_pairs
    assert not recording.gaps


def test_16_bit_tiff_takes_metadata_from_jpeg_with_same_stem(tmp_path):
    (pair,) = open_recording([create_media_files(tmp_path, "DJI_0001_T.JPG DJI_0001_T.tiff")]).read_pairs()
    assert (pair.thermal.load().max(), pair.thermal.capture.latitude_deg) == (3047, 10.5)


@pytest.fixture
def card_directory(tmp_path):
    """Create a memory card with two flights, an unsupported photo, a hidden directory and a corrupt video."""
    names = "A/DJI_0001_T.JPG A/DJI_0001_V.JPG A/DJI_0002_T.MP4 A/DJI_0002_V.MP4 B/DJI_0001_T.JPG B/DJI_0001_V.JPG"
    create_media_files(tmp_path / "card/DCIM", f"{names} .trash/DJI_0009_T.JPG")
    (tmp_path / "card/DCIM/beach.heic").write_text("unsupported")
    (tmp_path / "card/DCIM/A/DJI_0002_V.SRT").write_text(FLIGHT_LOG_TEXT)
    (tmp_path / "card/DCIM/B/DJI_0003_T.MP4").write_text("the battery died")
    return tmp_path / "card"


def test_card_scan_reads_all_flights_and_reports_ignored_files(card_directory):
    recording = open_recording([card_directory])
    assert [name.split()[1] for name in list_filename_pairs(recording)] == [
        f"DCIM/{name}" for name in ("A/DJI_0001_T.JPG", "A/DJI_0002_T.MP4", "B/DJI_0001_T.JPG")
    ]
    pairs = list(recording.read_pairs())
    assert min(np.diff([pair.stamp_ns for pair in pairs])) > 0
    assert [gap.files for gap in recording.gaps] == [["DCIM/B/DJI_0003_T.MP4"], ["DCIM/beach.heic"]]
    assert "cannot be read as a video" in recording.gaps[0].reason
    # The thermal video has no flight log, so it takes the position, but not the focal length, from the visible one's.
    assert (pairs[1].thermal.capture.longitude_deg, pairs[1].thermal.capture.focal_length) == (20.25, None)
    assert pairs[1].visible.capture.focal_length == pytest.approx(40 / 36)


def test_inspect_reports_card_contents(card_directory):
    report = json.loads(
        CliRunner().invoke(main, ["inspect", str(card_directory), "--json"], catch_exceptions=False).stdout
    )
    assert [(part["kind"], part["pairs"]) for part in report["parts"]] == [
        ("photos", 1),
        ("videos", 1),
        ("photos", 1),
        ("videos", 0),
    ]
    assert report["cameras"]["thermal"]["metadata"]["position"] == 4
    assert len(report["problems"]) == 2


@pytest.mark.parametrize("image_format", ["png", "jpg", "tif"])
def test_fused_photos_keep_source_metadata_and_have_unique_filenames(tmp_path, image_format):
    create_media_files(tmp_path / "card", "A/DJI_1_T.JPG A/DJI_1_V.JPG@7 B/DJI_1_T.JPG B/DJI_1_V.JPG@8")
    arguments = f"fuse {tmp_path}/card -o {tmp_path}/out --format {image_format} --model lut --set alignment.mode=off"
    assert CliRunner().invoke(main, arguments, catch_exceptions=False).exit_code == 0
    captures = [read_image_metadata(tmp_path / f"out/{directory}_DJI_1_V.{image_format}").capture for directory in "AB"]
    assert [(capture.time.second, capture.latitude_deg, capture.longitude_deg) for capture in captures] == [
        (7, 10.5, 20),
        (8, 10.5, 20),
    ]
    assert b'GimbalYawDegree="+12.5"' in (tmp_path / f"out/A_DJI_1_V.{image_format}").read_bytes()


def write_side_by_side_video(path, order=1, colour=True, bar_px=40):
    """Write a letterboxed side-by-side video, with thermal on the left if `order` is 1 and on the right if it is -1."""
    with VideoWriter(path, 5) as video:
        for time_s in range(5):
            visible = FLIGHT.visible(time_s) if colour else cv2.merge([FLIGHT.visible(time_s)[..., 1]] * 3)
            halves = [cv2.merge([cv2.convertScaleAbs(FLIGHT.thermal(time_s), None, 0.08, -2200)] * 3), visible]
            video.write(cv2.copyMakeBorder(np.hstack(halves[::order]), bar_px, bar_px, 0, 0, cv2.BORDER_CONSTANT))
    return path


@pytest.mark.parametrize(("order", "bar_px"), [(1, 40), (-1, 0)])
def test_side_by_side_video_is_split_into_both_cameras(tmp_path, order, bar_px):
    pair = next(open_recording([write_side_by_side_video(tmp_path / "both.mp4", order, bar_px=bar_px)]).read_pairs())
    assert np.abs(pair.visible.load() - FLIGHT.visible(0).astype(int)).mean() < 4
    assert np.corrcoef(pair.thermal.load().ravel(), FLIGHT.thermal(0).ravel())[0, 1] > 0.98


def test_auto_split_rejects_two_grey_halves_and_keeps_single_camera_video_intact(tmp_path):
    with pytest.raises(RecordingError, match="--split left"):
        open_recording([path := write_side_by_side_video(tmp_path / "night.mp4", colour=False)])
    assert next(open_recording([path], split="left").read_pairs()).thermal.load().shape == (240, 320)
    with VideoWriter(tmp_path / "wide.mp4", 5) as video:
        video.write(cv2.merge([Flight(visible_size=(640, 300)).visible(0)[..., 1]] * 3))
    assert open_recording([tmp_path / "wide.mp4"]).is_thermal_only


def test_video_writer_downscales_large_images_to_4k(tmp_path):
    with VideoWriter(tmp_path / "big.mp4", 1) as video:
        video.write(np.zeros((300, 8000, 3), np.uint8))
    assert VideoReader(tmp_path / "big.mp4", None).size == (3840, 144)
