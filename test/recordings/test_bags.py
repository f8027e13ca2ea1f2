import gc
import shutil
import sqlite3
import tempfile
from contextlib import closing
from dataclasses import replace

import cv2
import numpy as np
import pytest
import yaml
from rosbags import rosbag1, rosbag2

from misfit_ros.errors import RecordingError
from misfit_ros.frames import Camera, Frame
from misfit_ros.imaging.codecs import zstd
from misfit_ros.imaging.encodings import decode_message
from misfit_ros.imaging.video_packets import IMAGE_TYPE
from misfit_ros.recordings import open_recording
from misfit_ros.recordings.bags.messages import CAMERA_INFO_TYPE, BagMessage, BagTopic, load_typestore
from misfit_ros.recordings.bags.reader import BagReader
from misfit_ros.recordings.bags.writer import BagWriter, write_bag
from misfit_ros.recordings.positions import AircraftPosition

VISIBLE, THERMAL = Camera
FRAME_COUNT = 40
TOPICS = {VISIBLE: "/camera/image", THERMAL: "/thermal/image"}
SAMPLE_BAG_MESSAGE_COUNTS = {
    "humble_talker_sqlite3": 20,
    "jazzy_talker_sqlite3": 20,
    "jazzy_split_mcap": 6074,
    "foxy_cdr_test_sqlite3": 7,
    "bagel_db3_zstd": 6,
    "humble_split_zstd_sqlite3": 775,
    "rolling_services_mcap": 10,
    "rolling_empty_sqlite3": 0,
    "ros1/no-messages.bag": 0,
    "ros1/example-bz2.bag": 8647,
    "ros1/aruco_images.bag": 16,
}


def generate_image(camera, index):
    """Generate deterministic noise, which is incompressible, so that file size is proportional to frame count."""
    rng = np.random.default_rng(index)
    return (
        rng.integers(0, 256, (96, 128, 3), np.uint8)
        if camera is VISIBLE
        else rng.integers(0, 2**16, (60, 80), np.uint16)
    )


def generate_frames(indices=range(FRAME_COUNT)):
    """Yield a visible and a thermal frame per index, at 10 Hz from 10 s, each arriving 5 ns after its stamp."""
    for index in indices:
        for camera in Camera:
            stamp_ns = (100 + index) * 10**8
            yield Frame(camera, stamp_ns, stamp_ns + 5, lambda c=camera, i=index: generate_image(c, i), "optical")


def write_ros1_bag(path, compression=None):
    types, writer = load_typestore("ros1").types, rosbag1.Writer(path)
    writer.chunk_threshold = 100_000
    if compression:
        writer.set_compression(writer.CompressionFormat[compression])
    with writer:
        topics = {
            camera: writer.add_connection(name, IMAGE_TYPE, typestore=load_typestore("ros1"))
            for camera, name in TOPICS.items()
        }
        for frame in generate_frames():
            pixels, stamp = frame.load(), types["builtin_interfaces/msg/Time"](*divmod(frame.stamp_ns, 10**9))
            encoding = "rgb8" if frame.camera is VISIBLE else "mono16"
            header = types["std_msgs/msg/Header"](0, stamp, frame.frame_id)
            message = types[IMAGE_TYPE](
                header, *pixels.shape[:2], encoding, 0, pixels[0].nbytes, pixels.view(np.uint8).ravel()
            )
            writer.write(
                topics[frame.camera], frame.arrival_ns, load_typestore("ros1").serialize_ros1(message, IMAGE_TYPE)
            )


def copy_bag(source_bag, path, storage="SQLITE3", mode="NONE", extra_messages=()):
    """Copy a bag with the rosbags writer in format version 9, appending `extra_messages`, and return `path`."""
    writer = rosbag2.Writer(path, version=9, storage_plugin=rosbag2.StoragePlugin[storage])
    writer.set_compression(rosbag2.CompressionMode[mode], rosbag2.CompressionFormat.ZSTD)
    messages = [*BagReader(source_bag).read_messages(), *extra_messages]
    with writer:
        topics = {
            topic: writer.add_connection(topic.name, topic.type, typestore=load_typestore())
            for topic in {m.topic for m in messages}
        }
        for message in messages:
            writer.write(topics[message.topic], message.arrival_ns, message.data)
    return path


def snapshot_files(path):
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in path.rglob("*") if file.is_file()}


def read_verified_indices(path):
    """Read a bag and return its thermal frame indices and loss reports.

    Asserts that every frame's pixels and header are intact and that reading modified no file.
    """
    snapshot_before, indices = snapshot_files(path.parent), []
    recording = open_recording([path])
    for frame in recording.read_frames():
        index = frame.stamp_ns // 10**8 - 100
        assert (frame.arrival_ns - frame.stamp_ns, frame.frame_id) == (5, "optical")
        np.testing.assert_array_equal(frame.load(), generate_image(frame.camera, index))
        indices += [index] * (frame.camera is THERMAL)
    assert snapshot_files(path.parent) == snapshot_before
    return indices, recording.bag.loss_reports


@pytest.fixture(scope="module")
def source_bag(tmp_path_factory):
    path = tmp_path_factory.mktemp("source") / "flight"
    write_bag(generate_frames(), path)
    return path


@pytest.mark.parametrize(("name", "expected_count"), SAMPLE_BAG_MESSAGE_COUNTS.items())
def test_reader_reads_every_message_of_bags_from_ros_tools(data, name, expected_count):
    bag = BagReader(data / "bags" / name)
    assert (sum(bag.message_counts.values()), sum(1 for _ in bag.read_messages()), bag.loss_reports) == (
        expected_count,
        expected_count,
        [],
    )


def test_ros1_image_message_decodes_and_converts_to_cdr(data):
    message = next(
        m for m in BagReader(data / "bags/ros1/aruco_images.bag").read_messages() if m.topic.type.endswith("Image")
    )
    converted = BagMessage(BagTopic("", message.topic.type), 0, message.cdr_data)
    pixels = decode_message(message.deserialize(), VISIBLE)
    assert pixels.std() > 20
    np.testing.assert_array_equal(decode_message(converted.deserialize(), VISIBLE), pixels)


@pytest.mark.parametrize("metadata", ["kept", "deleted", "blank id", "garbage"])
@pytest.mark.parametrize(
    ("storage", "mode"),
    [*((s, m) for s in ("SQLITE3", "MCAP") for m in ("NONE", "FILE", "MESSAGE")), ("MCAP", "STORAGE")],
)
def test_reader_reads_every_storage_and_compression_regardless_of_metadata(
    source_bag, tmp_path, storage, mode, metadata
):
    file = copy_bag(source_bag, tmp_path / "bag", storage, mode) / "metadata.yaml"
    if metadata == "deleted":
        file.unlink()
    elif metadata != "kept":
        file.write_text("\0[" if metadata == "garbage" else file.read_text().replace(f": {storage.lower()}", ": ''"))
    assert read_verified_indices(tmp_path / "bag") == (list(range(FRAME_COUNT)), [])


@pytest.mark.parametrize("compression", [None, "LZ4"])
def test_reader_reads_ros1_bag(tmp_path, compression):
    write_ros1_bag(tmp_path / "old.bag", compression)
    assert read_verified_indices(tmp_path / "old.bag") == (list(range(FRAME_COUNT)), [])


@pytest.mark.parametrize("name", ["a.db3", "a.mcap", "flight #2 at 50%41?", "vol é"])
def test_writer_output_round_trips_with_special_characters_in_path(tmp_path, name):
    write_bag(generate_frames(range(3)), tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert read_verified_indices(tmp_path / name) == ([0, 1, 2], [])


def test_reader_detects_storage_format_by_magic_bytes(source_bag, tmp_path):
    shutil.copy(source_bag / "flight.db3", tmp_path / "renamed.mcap")
    assert read_verified_indices(tmp_path / "renamed.mcap") == (list(range(FRAME_COUNT)), [])


def test_reader_reads_splits_in_numeric_order_and_reports_missing_splits(source_bag, tmp_path):
    for index in range(12):
        write_bag(generate_frames([index]), tmp_path / f"bag/bag_{index}.mcap")
    (tmp_path / "bag/bag_12.mcap").touch()
    metadata = yaml.safe_load((source_bag / "metadata.yaml").read_text())
    metadata["rosbag2_bagfile_information"]["relative_file_paths"] = [f"bag_{index}.mcap" for index in range(14)]
    (tmp_path / "bag/metadata.yaml").write_text(yaml.safe_dump(metadata))
    indices, (missing_report, empty_report, count_report) = read_verified_indices(tmp_path / "bag")
    assert indices == list(range(12))
    assert (
        "bag_13.mcap is listed" in missing_report
        and "bag_12.mcap is empty" in empty_report
        and "24 of the 80" in count_report
    )


def test_reader_ignores_decompressed_copy_left_by_ros2_bag_play(source_bag, tmp_path):
    compressed_path = copy_bag(source_bag, tmp_path / "bag", mode="FILE") / "bag.db3.zstd"
    compressed_path.with_suffix("").write_bytes(zstd.decompress(compressed_path.read_bytes()))
    assert read_verified_indices(tmp_path / "bag") == (list(range(FRAME_COUNT)), [])


def test_reader_ignores_unrelated_bag_in_bag_directory(source_bag, tmp_path):
    write_bag(generate_frames([0]), copy_bag(source_bag, tmp_path / "bag") / "fused.mcap")
    assert read_verified_indices(tmp_path / "bag") == (list(range(FRAME_COUNT)), [])


def test_reader_rejects_directory_with_several_recordings(tmp_path):
    for name in ("north_0.mcap", "south_0.mcap"):
        write_bag(generate_frames([0]), tmp_path / name)
    with pytest.raises(RecordingError, match="several recordings"):
        BagReader(tmp_path)


@pytest.mark.parametrize("retained_fraction", [0.31, 0.6, 0.9])
@pytest.mark.parametrize(
    "bag_format", ["SQLITE3 NONE", "SQLITE3 FILE", "MCAP NONE", "MCAP STORAGE", "MCAP FILE", "ROS1"]
)
def test_reader_recovers_messages_from_truncated_file(source_bag, tmp_path, bag_format, retained_fraction):
    if bag_format == "ROS1":
        write_ros1_bag(path := tmp_path / "bag.bag.active")
    else:
        (copy_bag(source_bag, tmp_path / "bag", *bag_format.split()) / "metadata.yaml").unlink()
        (path,) = (tmp_path / "bag").iterdir()
    path.write_bytes(path.read_bytes()[: int(retained_fraction * path.stat().st_size)])
    indices, loss_reports = read_verified_indices(path)
    assert (
        indices == list(range(len(indices)))
        and retained_fraction * FRAME_COUNT - 5 <= len(indices) <= retained_fraction * FRAME_COUNT + 1
    )
    assert "cut off" in loss_reports[0]


@pytest.mark.parametrize("bag_format", ["SQLITE3 NONE", "MCAP STORAGE"])
def test_reader_skips_only_messages_in_corrupt_region(source_bag, tmp_path, bag_format):
    (path,) = copy_bag(source_bag, tmp_path / "bag", *bag_format.split()).glob("bag.*")
    data = bytearray(path.read_bytes())
    # SQLite has no checksums, so corrupt an overflow page that links to the next page, where it is detectable.
    pages = range(len(data) // 8192 * 4096, len(data), 4096)
    linked_page_offsets = (
        offset for offset in pages if data[offset : offset + 4] == (offset // 4096 + 2).to_bytes(4, "big")
    )
    start = data.index(b"\x28\xb5\x2f\xfd") if "MCAP" in bag_format else next(linked_page_offsets)
    data[start : start + 8192] = b"\xff" * 8192
    path.write_bytes(data)
    indices, loss_reports = read_verified_indices(path)
    assert indices[-1] == FRAME_COUNT - 1 and len(set(indices)) == len(indices) >= (17 if "MCAP" in bag_format else 38)
    assert "damaged" in loss_reports[0]


def test_reader_reads_messages_in_write_ahead_log(source_bag, tmp_path, monkeypatch):
    write_bag(generate_frames(range(10)), tmp_path / "live/bag_0.db3")
    with closing(sqlite3.connect(tmp_path / "live/bag_0.db3")) as database:
        database.executescript("PRAGMA journal_mode=WAL; PRAGMA wal_autocheckpoint=0")
        database.execute("ATTACH ? AS rest", [str(source_bag / "flight.db3")])
        database.execute("INSERT INTO messages SELECT * FROM rest.messages WHERE id > 20")
        database.commit()
        shutil.copytree(tmp_path / "live", tmp_path / "card/bag")
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    assert read_verified_indices(tmp_path / "card/bag") == (list(range(FRAME_COUNT)), [])
    gc.collect()
    assert not any((tmp_path / "scratch").iterdir())


def test_reader_orders_messages_by_time_when_written_by_topic(tmp_path):
    for name in ("a.db3", "a.mcap"):
        write_bag(sorted(generate_frames(), key=lambda frame: frame.camera), tmp_path / name)
        assert [
            pair.skew_ns for pair in open_recording([tmp_path / name]).read_pairs() if pair.visible and pair.thermal
        ] == [0] * FRAME_COUNT


@pytest.mark.parametrize("storage", ["sqlite3", "mcap"])
def test_writer_metadata_has_fields_required_by_humble(tmp_path, storage):
    """Check metadata.yaml against the fields and types in rosbag2_storage/metadata_io.cpp on the humble branch."""
    write_bag(generate_frames(range(2)), tmp_path / "bag", storage)
    information = yaml.safe_load((tmp_path / "bag/metadata.yaml").read_text())["rosbag2_bagfile_information"]
    times = {
        "starting_time": {"nanoseconds_since_epoch": 10**10 + 5},
        "duration": {"nanoseconds": 10**8},
        "message_count": 4,
    }
    (name,) = information["relative_file_paths"]
    assert (
        information["version"] <= 8
        and information["files"] == [{"path": name, **times}]
        and (tmp_path / "bag" / name).is_file()
    )
    assert (
        information.items()
        >= {**times, "storage_identifier": storage, "compression_mode": "", "compression_format": ""}.items()
    )
    for entry, topic in zip(information["topics_with_message_count"], TOPICS.values(), strict=True):
        expected = {"name": topic, "type": IMAGE_TYPE, "serialization_format": "cdr", "offered_qos_profiles": ""}
        assert entry["topic_metadata"].items() >= expected.items() and entry["message_count"] == 2


@pytest.mark.parametrize("stamp_ns", [0, 5 * 10**9])
def test_recording_estimates_rate_with_constant_stamps(tmp_path, stamp_ns):
    write_bag((replace(frame, stamp_ns=stamp_ns) for frame in generate_frames()), tmp_path / "bag")
    assert open_recording([tmp_path / "bag"]).rate_hz == pytest.approx(10)


def write_topic_bag(path, topics):
    """Write a bag with one image for each `name:format` entry in `topics`, and return `path`."""
    pixels = {
        "rgb": generate_image(VISIBLE, 0),
        "mono16": generate_image(THERMAL, 0),
        "grey": generate_image(VISIBLE, 0)[..., 0],
        "iron": cv2.applyColorMap(np.tile(np.arange(256, dtype=np.uint8), (64, 1)), cv2.COLORMAP_INFERNO)[..., ::-1],
    }
    with BagWriter(path) as writer:
        for entry in topics.split():
            name, pixel_format = entry.split(":")
            writer.write_image(name, pixels[pixel_format], next(generate_frames()))
    return path


@pytest.mark.parametrize(
    ("topics", "visible", "thermal"),
    [
        ("/image_raw:rgb /flir_boson/image_raw:rgb", 0, 1),
        ("/a/image:grey /b/image:rgb", 1, 0),
        ("/a/image:iron /b/image:rgb", 1, 0),
        ("/a/image:grey /b/image:mono16", 0, 1),
        ("/flir_camera/image_raw:grey /ir/image:grey", 0, 1),
        ("/optris/thermal_image:mono16 /optris/thermal_image_view:rgb /optris/visible_image:rgb", 2, 0),
        ("/cam/color/image_raw:rgb /cam/depth/image_raw:mono16 /cam/infra1/image:grey /lepton/image_raw:rgb", 0, 3),
        (
            "/camera/image:rgb /camera/image/compressed:rgb /thermal/image:grey "
            "/fusion/thermal:mono16 /fusion/image:rgb",
            0,
            2,
        ),
    ],
)
def test_topic_selection_infers_camera_topics(tmp_path, topics, visible, thermal):
    names = [entry.split(":")[0] for entry in topics.split()]
    assert open_recording([write_topic_bag(tmp_path / "bag", topics)]).topics == {
        VISIBLE: names[visible],
        THERMAL: names[thermal],
    }


@pytest.mark.parametrize(
    ("topics", "options", "expected_message"),
    [
        (
            "/left:rgb /right:rgb /thermal:mono16",
            {},
            "several topics could be the visible.*/left, /right.*--visible-topic",
        ),
        ("/left:rgb /right:rgb", {}, "several topics could be the visible"),
        ("/cam/depth/image:mono16", {}, "no topic matches a thermal camera"),
        ("/a:rgb /b:mono16", {"thermal_topic": "/c"}, "no images on /c. Its image topics: /a, /b"),
        ("/a:rgb /b:mono16", {"thermal_topic": "a", "visible_topic": "/a"}, "cannot be both cameras"),
    ],
)
def test_topic_selection_rejects_ambiguous_or_invalid_topics(tmp_path, topics, options, expected_message):
    with pytest.raises(RecordingError, match=expected_message):
        open_recording([write_topic_bag(tmp_path / "bag", topics)], **options)


def test_topic_selection_infers_second_topic_when_one_is_given(tmp_path):
    recording = open_recording(
        [write_topic_bag(tmp_path / "bag", "/left/compressed:rgb /right:iron")], visible_topic="left"
    )
    assert recording.topics == {VISIBLE: "/left/compressed", THERMAL: "/right"}


@pytest.mark.parametrize(
    ("topics", "options", "camera", "expected_unread_topics"),
    [
        ("/rgb:rgb /cam/depth/image:mono16", {}, VISIBLE, []),
        ("/cam/color:grey", {}, VISIBLE, []),
        ("/wide:rgb /zoom:rgb", {"visible_topic": "wide"}, VISIBLE, ["/zoom"]),
        ("/camera/image:iron", {}, THERMAL, []),
    ],
)
def test_bag_with_one_camera_is_read_as_that_camera(tmp_path, topics, options, camera, expected_unread_topics):
    recording = open_recording([write_topic_bag(tmp_path / "bag", topics)], **options)
    (pair,) = recording.read_pairs()
    assert (pair.reference_frame.camera, pair.is_visible_only) == (camera, camera is VISIBLE)
    assert pair.reference_frame.file == recording.get_source_name(pair) == topics.split(":")[0]
    assert [name for gap in recording.gaps for name in gap.files] == expected_unread_topics


def test_recording_provides_positions_and_camera_info(source_bag, tmp_path):
    types = load_typestore().types
    header = types["std_msgs/msg/Header"](types["builtin_interfaces/msg/Time"](0, 0), "")

    def create_message(name, message_type, time_s, *fields):
        return BagMessage(
            BagTopic(name, message_type),
            int(time_s * 1e9),
            bytes(load_typestore().serialize_cdr(types[message_type](header, *fields), message_type)),
        )

    def create_fix(name, time_s, status, *coordinates):
        return create_message(
            name,
            "sensor_msgs/msg/NavSatFix",
            time_s,
            types["sensor_msgs/msg/NavSatStatus"](status, 1),
            *coordinates,
            np.zeros(9),
            0,
        )

    roi = types["sensor_msgs/msg/RegionOfInterest"](0, 0, 0, 0, False)
    extra_messages = [
        create_fix("/gps", 10, -1, 1.0, 1.0, 1.0),
        create_fix("/gps", 11, 0, 47.5, -122.25, 90.0),
        create_fix("/gps", 12, 0, np.nan, np.nan, 0.0),
        create_fix("/gps", 13, 0, 47.75, -122.5, np.nan),
        *(create_fix("/home_point", 10 + index, 0, 2.0, 2.0, 2.0) for index in range(5)),
        create_message(
            "/camera/camera_info",
            CAMERA_INFO_TYPE,
            10,
            96,
            128,
            "plumb_bob",
            np.zeros(5),
            np.arange(9.0),
            np.zeros(9),
            np.zeros(12),
            0,
            0,
            roi,
        ),
    ]
    recording = open_recording([copy_bag(source_bag, tmp_path / "bag", extra_messages=extra_messages)])
    first, *_, last = recording.read_pairs()
    assert [recording.position_of(pair) for pair in (first, last)] == [
        AircraftPosition(47.5, -122.25, 90),
        AircraftPosition(47.75, -122.5),
    ]
    assert {camera: info.k[4] for camera, (info, _) in recording.read_camera_infos().items()} == {VISIBLE: 4}
    assert recording.rate_hz == pytest.approx(10)


@pytest.mark.parametrize("name", ["a.db3", "a.mcap", "a.bag"])
def test_recording_yields_pairs_or_recording_error_for_randomly_corrupted_file(tmp_path, name):
    path = tmp_path / name
    write_ros1_bag(path) if name == "a.bag" else write_bag(generate_frames(range(3)), path)
    original_bytes, rng, pair_count = path.read_bytes(), np.random.default_rng(0), 0
    for _ in range(60):
        data = np.frombuffer(original_bytes, np.uint8).copy()
        byte_offsets = np.concatenate([rng.integers(16, 9000, 6), -rng.integers(1, 2000, 3)])
        data[byte_offsets] = rng.integers(0, 256, len(byte_offsets))
        path.write_bytes(data.tobytes())
        try:
            pair_count += sum(1 for _ in open_recording([path]).read_pairs())
        except RecordingError:
            continue
    assert pair_count > 30
