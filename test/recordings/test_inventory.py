"""Tests that every file under an input is either read or listed with its reason, and that lost frames are counted."""

import io
import json
import os
import random
from collections import Counter
from functools import cache

import av
import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from misfit_ros.cli.main import main
from misfit_ros.errors import RecordingError
from misfit_ros.frames import Camera
from misfit_ros.recordings import open_recording
from misfit_ros.recordings.bags.writer import write_bag
from misfit_ros.recordings.flight import Flight
from misfit_ros.recordings.inventory import FileStatus
from misfit_ros.recordings.videos.writer import VideoWriter

RATE_HZ = 10
DIRECTORIES = ("", "DCIM/100MEDIA", "DCIM/101MEDIA", "set/visible", "set/thermal", "set/thermal/day2", "set/masks",
               "visible", "Thermal drone", ".Trashes")  # fmt: skip
STEMS = ("DJI_{:04}_T", "DJI_{:04}_W", "DJI_{:04}_Z", "DJI_{:04}_S", "DJI_20250601120000_{:04}_S", "DJI_{:04}_D",
         "DJI_20250603090000_{:04}_T", "IRX_{:04}", "MAX_{:04}", "rgb_{}", "ir_{}", "Übung {}",
         "._DJI_{:04}_T")  # fmt: skip
MEDIA_SUFFIXES, OTHER_IMAGE_SUFFIXES = (".JPG", ".JPG", ".MP4"), (".heic", ".mcap", ".DAT")


@cache
def encode_video(frame_count, container_format="mp4", audio_duration_s=0):
    """Return a video of noise with a key frame every RATE_HZ frames, and a silent track of `audio_duration_s`."""
    rng = np.random.default_rng(0)
    with av.open(file := io.BytesIO(), "w", container_format) as container:
        stream = container.add_stream("libx264", RATE_HZ, {"preset": "ultrafast", "g": str(RATE_HZ), "threads": "1"})
        stream.codec_context.width, stream.codec_context.height = 40, 32
        audio = audio_duration_s and container.add_stream("pcm_s16le", 8000, layout="mono")
        for _ in range(frame_count):
            container.mux(
                stream.encode(av.VideoFrame.from_ndarray(rng.integers(256, size=(32, 40), dtype="u1"), "gray"))
            )
        container.mux(stream.encode())
        if audio:
            samples = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * audio_duration_s), np.int16), "s16", "mono")
            samples.sample_rate, samples.pts = 8000, 0
            container.mux(audio.encode(samples))
    return file.getvalue()


@cache
def encode_photo(is_grey):
    pixels = np.random.default_rng(0).integers(256, size=(6, 8, 1 if is_grey else 3), dtype=np.uint8)
    Image.fromarray(pixels.squeeze()).resize((64, 48), Image.NEAREST).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def write_file(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def list_packet_offsets(path):
    with av.open(str(path)) as container:
        return [packet.pos for packet in container.demux(video=0) if packet.size]


def write_random_card(root_directory, rng):
    """Write photos, videos, sidecars and corrupt files under names that repeat across directories."""
    write_file(root_directory / "DJI_0009_T.JPG", encode_photo(True))
    for _ in range(rng.randrange(5, 25)):
        suffix = rng.choice((*MEDIA_SUFFIXES * 3, *OTHER_IMAGE_SUFFIXES, ".SRT", ".LRF"))
        data = encode_video(2) if suffix in (".MP4", ".DAT") else encode_photo(rng.random() < 0.5)
        directory = root_directory / rng.choice([*DIRECTORIES, *["DCIM/100MEDIA"] * 5])
        name = rng.choice(STEMS).format(rng.randrange(1, 3)) + suffix
        write_file(directory / name, data[:9] if rng.random() < 0.15 else data)


@pytest.mark.parametrize("seed", range(40))
def test_every_file_of_random_card_is_searched_or_listed(tmp_path, seed):
    write_random_card(tmp_path, random.Random(seed))
    try:
        recording = open_recording([tmp_path])
    except RecordingError as error:
        assert "ambiguous filename match" in str(error) or "several recordings" in str(error)
        return
    frames = [frame for pair in recording.read_pairs() for frame in (pair.visible, pair.thermal) if frame]
    report = recording.inventory.get_report()
    statuses = {name: status for status, names in report.items() for name in names}
    assert len(statuses) == sum(map(len, report.values()))
    gap_names, read_media_names = {name for gap in recording.gaps for name in gap.files}, []
    for path in filter(os.path.isfile, tmp_path.rglob("*")):
        name = path.relative_to(tmp_path).as_posix()
        status = statuses[".Trashes" if name.startswith(".Trashes") else name]
        if path.suffix == ".SRT" or any(part.startswith(".") for part in name.split("/")):
            assert status in (FileStatus.READ, FileStatus.SIDECAR, FileStatus.HIDDEN)
        elif status == FileStatus.READ:
            read_media_names.append(path.name)
        elif status == FileStatus.DUPLICATE:
            assert path.suffix == ".LRF" or (path.stem[-1] == "S" and path.with_stem(f"{path.stem[:-1]}T").exists())
        else:
            assert name in gap_names
    assert Counter(frame.file.split("/")[-1] for frame in frames if not frame.index) == Counter(read_media_names)


@pytest.mark.parametrize("command", ["fuse", "pack", "inspect"])
def test_commands_list_files_beside_bag(tmp_path, command):
    flight = Flight(duration_s=0.2, visible_size=(64, 48), thermal_size=(40, 32))
    write_bag(flight.frames(), tmp_path / "mission")
    write_bag(flight.frames(), tmp_path / "mission/second.mcap")
    write_file(tmp_path / "mission/DCIM/DJI_0001_T.JPG", encode_photo(True))
    options = "" if command == "inspect" else f"-o {tmp_path}/out --model lut --set alignment.mode=off"
    output = CliRunner().invoke(main, f"{command} {tmp_path}/mission {options}", catch_exceptions=False).stdout
    assert f"{FileStatus.BESIDE_BAG.value} (DCIM/DJI_0001_T.JPG)" in output
    assert f"{FileStatus.OTHER_BAG.value} (second.mcap)" in output


def test_inventory_gives_reason_for_each_kind_of_unread_entry(tmp_path):
    for name in ("DJI_1_T.JPG", "DJI_1_T.DNG", "DJI_2_T.LRF", "FILE0001", "review/crops/1.jpg", "../other/1.jpg"):
        write_file(tmp_path / "card" / name, encode_photo(True))
    for name in ("review/index.html", "review/searched.json", "PPKRAW.bin"):
        write_file(tmp_path / "card" / name, b"text")
    (tmp_path / "card/link").symlink_to(tmp_path / "other")
    (tmp_path / "card/thermal").symlink_to(".")
    (tmp_path / "card/DJI_3_T.JPG").symlink_to("missing")
    assert json.loads(CliRunner().invoke(main, f"inspect {tmp_path}/card --json").stdout)["input_files"] == {
        FileStatus.READ: ["DJI_1_T.JPG"],
        FileStatus.DUPLICATE: ["DJI_1_T.DNG"],
        FileStatus.UNSUPPORTED: ["DJI_2_T.LRF", "FILE0001"],
        FileStatus.REVIEW_OUTPUT: ["review"],
        FileStatus.SIDECAR: ["PPKRAW.bin"],
        FileStatus.LINKED_DIRECTORY: ["link", "thermal"],
        FileStatus.INACCESSIBLE: ["DJI_3_T.JPG"],
    }


def test_unreadable_thermal_video_leaves_its_partner_and_screen_recording_searched(tmp_path):
    for lens, data in (("T", b"corrupt"), ("V", encode_video(2)), ("S", encode_video(2))):
        write_file(tmp_path / f"DJI_0001_{lens}.MP4", data)
    recording = open_recording([tmp_path])
    assert {(pair.reference_frame.file, pair.reference_frame.camera) for pair in recording.read_pairs()} == {
        ("DJI_0001_V.MP4", Camera.VISIBLE),
        ("DJI_0001_S.MP4", Camera.THERMAL),
    }
    assert [gap.files for gap in recording.gaps] == [["DJI_0001_T.MP4"]]


@pytest.mark.parametrize(("suffix", "container_format"), [("mkv", "matroska"), ("avi", "avi")])
@pytest.mark.parametrize(("lens", "camera"), [("T", Camera.THERMAL), ("V", Camera.VISIBLE)])
def test_last_percent_of_truncated_video_is_counted(tmp_path, suffix, container_format, lens, camera):
    path = write_file(tmp_path / f"DJI_0001_{lens}.{suffix}", encode_video(300, container_format))
    os.truncate(path, list_packet_offsets(path)[297] - 10)
    recording = open_recording([path])
    decoded_count = sum(1 for _ in recording.read_frames())
    assert 296 <= decoded_count <= 297
    assert [(gap.camera, gap.count) for gap in recording.gaps] == [(camera, 300 - decoded_count)]


def test_last_percent_of_truncated_mp4_is_counted(tmp_path):
    with VideoWriter(path := tmp_path / "DJI_0001_T.MP4", RATE_HZ) as video:
        for index in range(300):
            video.write(np.full((32, 40, 3), index % 200, np.uint8))
    os.truncate(path, list_packet_offsets(path)[296] + 2)
    recording = open_recording([path])
    assert sum(1 for _ in recording.read_frames()) == 296
    assert sum(gap.count for gap in recording.gaps) == 4


def test_audio_that_outlasts_video_is_not_truncation(tmp_path):
    recording = open_recording([write_file(tmp_path / "thermal.mkv", encode_video(10, "matroska", 3))])
    assert [frame.index for frame in recording.read_frames()] == list(range(10))
    assert recording.gaps == []


def test_damaged_videos_of_same_name_have_separate_gaps(tmp_path):
    for directory, damaged_count in (("100MEDIA", 5), ("101MEDIA", 1)):
        data = bytearray(encode_video(30))
        for offset in list_packet_offsets(path := write_file(tmp_path / directory / "DJI_0001_T.MP4", data))[12:][
            :damaged_count
        ]:
            data[offset : offset + 8] = b"\xff" * 8
        path.write_bytes(data)
    recording = open_recording([tmp_path])
    assert sum(1 for _ in recording.read_frames()) == 54
    assert {gap.reason: gap.count for gap in recording.gaps} == {
        "100MEDIA/DJI_0001_T.MP4 has damaged frames": 5,
        "101MEDIA/DJI_0001_T.MP4 has damaged frames": 1,
    }


def test_lost_first_key_frame_is_counted_and_does_not_shift_file_times(tmp_path):
    data = bytearray(encode_video(30))
    offset = list_packet_offsets(path := write_file(tmp_path / "DJI_0001_T.MP4", data))[0]
    data[offset : offset + 8] = b"\xff" * 8
    recording = open_recording([write_file(path, data)])
    times_s = [frame.capture.file_time_s for frame in recording.read_frames()]
    assert times_s == pytest.approx(np.arange(10, 30) / RATE_HZ)
    assert [gap.count for gap in recording.gaps] == [10]
