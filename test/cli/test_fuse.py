import hashlib
from dataclasses import replace

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

from misfit_ros.cli.main import main
from misfit_ros.frames import Camera, stamp_to_ns
from misfit_ros.imaging.encodings import decode_message
from misfit_ros.pipeline import Pipeline, Preparer
from misfit_ros.recordings import open_recording
from misfit_ros.recordings.bags.reader import BagReader
from misfit_ros.recordings.bags.writer import write_bag
from misfit_ros.recordings.flight import Flight
from misfit_ros.recordings.fusing import prepare_recording
from misfit_ros.settings import Settings

FLIGHT = Flight(duration_s=1, visible_size=(320, 240), thermal_size=(160, 128), thermal_hz=10)
FAST_SETTINGS = {"model": "lut", "alignment.mode": "off", "threads": 1}


def run_fuse(*arguments):
    return CliRunner().invoke(
        main, ["fuse", *(f"--set={key}={value}" for key, value in FAST_SETTINGS.items()), *map(str, arguments)]
    )


def read_rgb_image(path):
    return cv2.imread(str(path))[..., ::-1]


@pytest.fixture(scope="module")
def bag_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("fuse") / "flight"
    write_bag(FLIGHT.frames(), path)
    return path


@pytest.fixture(scope="module")
def expected_images(bag_path):
    """The pipeline's fused images for the bag, keyed by visible stamp."""
    pipeline = Pipeline.create(FAST_SETTINGS)
    return {
        pair.visible.stamp_ns: pipeline.process_pair(pair).fused for pair in open_recording([bag_path]).read_pairs()
    }


@pytest.fixture
def photo_directories(tmp_path):
    """The visible and thermal directories, each containing a.png, b.png and c.png."""
    for index, name in enumerate(["a", "b", "c"]):
        for camera, image in (("visible", FLIGHT.visible(index)[..., ::-1]), ("thermal", FLIGHT.thermal(index))):
            (tmp_path / camera).mkdir(exist_ok=True)
            cv2.imwrite(str(tmp_path / camera / f"{name}.png"), image)
    return tmp_path / "visible", tmp_path / "thermal"


def test_fuse_writes_pipeline_images_to_directory(bag_path, expected_images, tmp_path):
    assert "Fused 10 frames" in run_fuse(bag_path, "-o", tmp_path / "out").output
    np.testing.assert_array_equal(
        [read_rgb_image(tmp_path / f"out/{index:06d}.png") for index in range(10)], list(expected_images.values())
    )


def test_fuse_writes_bag_with_visible_headers(bag_path, expected_images, tmp_path):
    assert run_fuse(bag_path, "-o", tmp_path / "out", "--storage", "sqlite3").exit_code == 0
    output_bag = BagReader(tmp_path / "out")
    assert {topic.name: count for topic, count in output_bag.message_counts.items()} == dict.fromkeys(
        ["/fusion/image", "/fusion/attention/visible", "/fusion/attention/thermal"], 10
    )
    for image in (message.deserialize() for message in output_bag.read_messages(["/fusion/image"])):
        assert (image.encoding, image.header.frame_id) == ("rgb8", "visible_optical_frame")
        np.testing.assert_array_equal(
            decode_message(image, Camera.VISIBLE), expected_images[stamp_to_ns(image.header.stamp)]
        )


def test_fuse_writes_video_at_slower_camera_rate(bag_path, expected_images, tmp_path):
    assert run_fuse(bag_path, "-o", tmp_path / "out.mp4").exit_code == 0
    video = cv2.VideoCapture(str(tmp_path / "out.mp4"))
    assert (video.get(cv2.CAP_PROP_FPS), video.get(cv2.CAP_PROP_FRAME_COUNT)) == (10, 10)
    assert min(cv2.PSNR(video.read()[1][..., ::-1], image) for image in expected_images.values()) > 30


def test_fuse_keeps_photo_names_and_skips_corrupt_photo(photo_directories, tmp_path):
    (photo_directories[1] / "b.png").write_bytes((photo_directories[1] / "b.png").read_bytes()[:100])
    result = run_fuse(*photo_directories, "-o", tmp_path / "out")
    assert "b.png" in result.output and "1 frame: the thermal image could not be read (b.png)" in result.output
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["a.png", "c.png"]
    assert (
        run_fuse(*(directory / "c.png" for directory in photo_directories), "-o", tmp_path / "one.png").exit_code == 0
    )
    np.testing.assert_array_equal(read_rgb_image(tmp_path / "one.png"), read_rgb_image(tmp_path / "out/c.png"))


def test_fuse_accepts_image_size_change_mid_stream(tmp_path):
    resized_flight = replace(FLIGHT, visible_size=(401, 227), thermal_size=(80, 60), start_ns=FLIGHT.start_ns + 10**9)
    write_bag([*FLIGHT.frames(), *resized_flight.frames()], tmp_path / "bag")
    assert "Fused 20 frames" in run_fuse(tmp_path / "bag", "-o", tmp_path / "out").output
    assert [read_rgb_image(tmp_path / f"out/{index:06d}.png").shape for index in (9, 10)] == [
        (240, 320, 3),
        (227, 401, 3),
    ]


def test_fuse_view_option_writes_operator_view(photo_directories, tmp_path):
    assert (
        run_fuse(*photo_directories, "-o", tmp_path / "out", "--view", "--set", "view.mode=side_by_side").exit_code == 0
    )
    height, width, _ = read_rgb_image(tmp_path / "out/a.png").shape
    assert width > 2 * height


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("-o out.avi", "cannot write out.avi; name a directory, an .mp4"),
        ("-o out.png", "holds one image, but there are 3"),
        ("-o visible --overwrite", "which is in use"),
        ("-o visible/a.png --overwrite", "which is in use"),
        ("-o out --set modle=lut", "did you mean 'model'"),
        ("-o out --thermal-topic /a", "are for a bag"),
        ("-o out --set thermal.crop_top_rows=999", "no frame could be read and paired"),
    ],
)
def test_fuse_reports_invalid_arguments_without_modifying_files(
    photo_directories, tmp_path, monkeypatch, arguments, expected_message
):
    def hash_files():
        return {path: path.is_file() and hashlib.sha1(path.read_bytes()).digest() for path in tmp_path.rglob("*")}

    monkeypatch.chdir(tmp_path)
    hashes_before = hash_files()
    result = run_fuse("visible", "thermal", *arguments.split())
    assert result.exit_code == 1 and expected_message in result.output and hash_files() == hashes_before


def test_prepare_recording_applies_later_alignment_to_dark_opening_frames(tmp_path):
    flight = Flight(duration_s=5, visible_hz=5, thermal_hz=5)

    def darken_opening_frame(frame):
        if frame.camera is Camera.THERMAL or flight.stamp_to_time_s(frame.stamp_ns) > 2:
            return frame
        return replace(
            frame, load=lambda: np.random.default_rng(frame.stamp_ns).integers(0, 12, (480, 640, 3), np.uint8)
        )

    write_bag(map(darken_opening_frame, flight.frames()), tmp_path / "bag")
    pair, first_prepared = next(prepare_recording(open_recording([tmp_path / "bag"]), Preparer(Settings())))
    points = np.array([[200.0, 150], [440, 330]])
    assert pair.stamp_ns == flight.start_ns and first_prepared.alignment.state == "unconfirmed"
    np.testing.assert_allclose(first_prepared.alignment.to_thermal(points), flight.map_to_thermal(points), atol=1.5)


def test_fuse_saves_calibration_that_reproduces_alignment(tmp_path):
    write_bag(Flight(duration_s=1, visible_hz=5, thermal_hz=5).frames(), tmp_path / "bag")
    calibration_path = tmp_path / "rig.yaml"
    assert (
        run_fuse(
            tmp_path / "bag",
            "-o",
            tmp_path / "a",
            "--set",
            "alignment.mode=auto",
            "--save-calibration",
            calibration_path,
        ).exit_code
        == 0
    )
    result = run_fuse(
        tmp_path / "bag",
        "-o",
        tmp_path / "b",
        "--set",
        "alignment.mode=fixed",
        "--set",
        f"alignment.calibration={calibration_path}",
    )
    assert "Warning" not in result.output
    assert cv2.PSNR(read_rgb_image(tmp_path / "a/000004.png"), read_rgb_image(tmp_path / "b/000004.png")) > 35
