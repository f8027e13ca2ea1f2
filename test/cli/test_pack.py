import resource
import signal
import subprocess
import sys
import time

import cv2
import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from misfit_ros.cli.main import main
from misfit_ros.recordings import open_recording
from misfit_ros.recordings.bags.reader import BagReader
from misfit_ros.recordings.positions import AircraftPosition

PACK_COMMAND = [sys.executable, "-m", "misfit_ros", "pack"]


@pytest.fixture
def photo_directory(tmp_path):
    """Three photo pairs: a geotagged JPEG, an EXIF-rotated JPEG and a PNG, with uint16, float32 and uint8 thermal."""
    rng, directory = np.random.default_rng(0), tmp_path / "photos"
    gps_exif, rotated_exif = Image.Exif(), Image.Exif()
    gps_exif[0x8825] = {1: "N", 2: (47.0, 30.0, 0.0), 3: "E", 4: (8.0, 15.0, 0.0)}
    rotated_exif[0x0112] = 6
    for name in ("visible", "thermal"):
        (directory / name).mkdir(parents=True)
    for name, exif, dtype in (("1.jpg", gps_exif, "u2"), ("2.jpg", rotated_exif, "f4"), ("3.png", b"", "u1")):
        Image.fromarray(rng.integers(0, 256, (240, 320, 3), np.uint8)).save(directory / "visible" / name, exif=exif)
        cv2.imwrite(str(directory / f"thermal/{name[0]}.tiff"), rng.uniform(0, 255, (30, 40)).astype(dtype))
    return directory


@pytest.mark.parametrize("options", ["", "--compress", "--storage mcap"])
def test_pack_preserves_pixels_stamps_and_positions(photo_directory, tmp_path, options):
    result = CliRunner().invoke(
        main, ["pack", str(photo_directory), "-o", str(tmp_path / "bag"), "--rate", "8", *options.split()]
    )
    assert "Packed 3 visible and 3 thermal frames" in result.output
    packed_recording = open_recording([tmp_path / "bag"])
    for packed_frame, original_frame in zip(
        packed_recording.read_frames(), open_recording([photo_directory], rate_hz=8).read_frames(), strict=True
    ):
        assert (packed_frame.camera, packed_frame.stamp_ns, packed_frame.load().dtype) == (
            original_frame.camera,
            original_frame.stamp_ns,
            original_frame.load().dtype,
        )
        np.testing.assert_array_equal(packed_frame.load(), original_frame.load())
    assert packed_recording.rate_hz == 8 and packed_recording.position_of(
        next(packed_recording.read_pairs())
    ) == AircraftPosition(47.5, 8.25)
    if options == "--compress":
        first_message = next(BagReader(tmp_path / "bag").read_messages(["/camera/image/compressed"])).deserialize()
        assert first_message.data.tobytes() == (photo_directory / "visible/1.jpg").read_bytes()


@pytest.mark.parametrize("name", ["bag", "bag.mcap"])
def test_pack_reports_write_failure_and_removes_partial_output(photo_directory, tmp_path, name):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))

    process = subprocess.run(
        [*PACK_COMMAND, photo_directory, "-o", tmp_path / name],
        preexec_fn=limit_file_size,
        capture_output=True,
        text=True,
    )
    assert (
        process.returncode == 1 and process.stderr.startswith("Error: cannot write") and process.stderr.count("\n") == 1
    )
    assert list(tmp_path.iterdir()) == [photo_directory]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_pack_leaves_no_output_at_target_path_after_signal(photo_directory, tmp_path, signal_number):
    for index in range(4, 2000):
        (photo_directory / f"visible/{index}.png").symlink_to("3.png")
        (photo_directory / f"thermal/{index}.tiff").symlink_to("3.tiff")

    def restore_sigint_handler():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell makes its background jobs ignore SIGINT

    with subprocess.Popen(
        [*PACK_COMMAND, photo_directory, "-o", tmp_path / "bag"],
        stderr=subprocess.PIPE,
        preexec_fn=restore_sigint_handler,
    ) as process:
        while process.poll() is None and not any(
            path.stat().st_size > 1e6 for path in tmp_path.glob(".unfinished-*/bag/*.db3")
        ):
            time.sleep(0.02)
        process.send_signal(signal_number)
        assert b"Traceback" not in process.communicate()[1] and process.returncode
    remaining_prefixes = [path.name[:12] for path in tmp_path.iterdir() if path != photo_directory]
    assert remaining_prefixes == [".unfinished-"] * (signal_number == signal.SIGKILL)
