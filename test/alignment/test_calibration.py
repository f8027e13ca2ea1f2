"""Tests of saving, loading and validating calibration files."""

from pathlib import Path

import numpy as np
import pytest

from misfit_ros.alignment.calibration import read_calibration
from misfit_ros.errors import CalibrationError
from misfit_ros.frames import Camera
from misfit_ros.recordings.flight import Flight, Mount

VERSION_1_PATH = Path(__file__).with_name("calibration_v1.yaml")
"""A file written by the first release. Never regenerate it: every later release must be able to read it."""
MINIMAL_YAML = """\
format: misfit_ros calibration
version: 1
visible: {size: [640, 480]}
thermal: {size: [320, 256]}
homography: [[0.5, 0, 10], [0, 0.5, -4], [0, 0, 1]]
"""


@pytest.fixture(scope="module")
def calibration_path(make_harness, tmp_path_factory):
    """Return the path of a calibration file saved after 1.5 s of the generated daylight flight."""
    harness, path = make_harness(), tmp_path_factory.mktemp("day") / "rig.yaml"
    harness.run_for(1.5)
    harness.aligner.save(path)
    return str(path)


def write_yaml(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "rig.yaml"
    path.write_bytes(text.encode(encoding))
    return path


def test_loaded_calibration_is_applied_but_unconfirmed_in_darkness(make_harness, calibration_path):
    harness = make_harness(calibration=calibration_path)
    for alignment in harness.run_for(1, make_harness.darken_visible):
        assert (alignment.state, alignment.locked) == ("unconfirmed", False)
        assert harness.compute_error_px(alignment) < 0.5


def test_search_overrides_stale_calibration_without_modifying_the_file(make_harness, calibration_path):
    original_bytes = Path(calibration_path).read_bytes()
    harness = make_harness(Flight(mount=Mount(fov_ratio=0.5, offset=(-0.1, 0))), calibration=calibration_path)
    assert harness.compute_error_px(harness.align_next_pair()) < 1
    assert Path(calibration_path).read_bytes() == original_bytes


def test_fixed_mode_never_changes_the_warp(make_harness, calibration_path):
    harness = make_harness(Flight(mount=Mount(offset=(0.05, 0))), mode="fixed", calibration=calibration_path)
    for alignment in harness.run_for(0.5):
        assert (alignment.state, alignment.locked, alignment.confidence) == ("fixed", True, 1)
        assert harness.compute_error_px(alignment, read_calibration(Path(calibration_path)).to_thermal) < 1e-9


@pytest.mark.parametrize("mode", ["auto", "fixed"])
def test_calibration_is_rescaled_to_other_resolutions(make_harness, calibration_path, mode):
    harness = make_harness(
        Flight(visible_size=(1280, 960), thermal_size=(160, 128)), mode=mode, calibration=calibration_path
    )
    assert harness.compute_error_px(harness.align_next_pair(make_harness.darken_visible)) < 0.3


def test_calibration_with_different_aspect_ratio_is_rejected(make_harness, calibration_path, caplog):
    wide_flight, expected_message = (
        Flight(visible_size=(640, 360)),
        "made for visible images of 640x480, and these are 640x360",
    )
    with pytest.raises(CalibrationError, match=expected_message):
        make_harness(wide_flight, mode="fixed", calibration=calibration_path).align_next_pair()

    harness = make_harness(wide_flight, calibration=calibration_path)
    assert harness.align_next_pair(make_harness.darken_visible).state == "searching"
    assert expected_message in caplog.text
    harness.run_for(0.5)
    with pytest.raises(CalibrationError, match=expected_message):
        harness.aligner.load(calibration_path)
    assert harness.compute_error_px(harness.align_next_pair(make_harness.darken_visible)) < 1


def test_reset_restores_or_discards_the_calibration(make_harness, calibration_path):
    harness = make_harness(calibration=calibration_path)
    harness.aligner.reset()
    assert harness.align_next_pair(make_harness.darken_visible).state == "unconfirmed"
    harness.aligner.reset(keep_calibration=False)
    assert harness.align_next_pair(make_harness.darken_visible).state == "searching"
    with pytest.raises(CalibrationError, match="fixed"):
        make_harness(mode="fixed", calibration=calibration_path).aligner.reset(keep_calibration=False)


def test_missing_calibration_raises_only_in_fixed_mode(make_harness, tmp_path, caplog):
    path = str(tmp_path / "first_flight.yaml")
    assert make_harness(calibration=path).align_next_pair(make_harness.darken_visible).state == "searching"
    assert "does not exist yet" in caplog.text
    with pytest.raises(CalibrationError, match="No such file"):
        make_harness(mode="fixed", calibration=path)
    with pytest.raises(CalibrationError, match=r"alignment\.calibration is empty"):
        make_harness(mode="fixed")


def test_save_includes_lenses(make_harness, tmp_path):
    harness = make_harness()
    k = [300, 0, 160, 0, 300, 128, 0, 0, 1]
    harness.aligner.set_camera_info(Camera.THERMAL, (320, 256), k, [-0.03, 0, 0, 0, 0], "plumb_bob")
    alignment = harness.align_next_pair()
    harness.aligner.save(tmp_path / "rig.yaml")
    loaded = read_calibration(tmp_path / "rig.yaml")
    assert loaded.lenses == alignment.lenses
    assert harness.compute_error_px(loaded, alignment.to_thermal) < 0.002


def test_save_overwrites_only_calibration_files(make_harness, calibration_path, tmp_path):
    with pytest.raises(CalibrationError, match="cameras are not aligned"):
        make_harness().aligner.save(tmp_path / "rig.yaml")
    aligner, path = make_harness(calibration=calibration_path).aligner, write_yaml(tmp_path, "camera_name: boson\n")
    with pytest.raises(CalibrationError, match="not replacing"):
        aligner.save(path)
    assert path.read_text() == "camera_name: boson\n"
    for unwritable_path in (tmp_path, path / "rig.yaml"):
        with pytest.raises(CalibrationError):
            aligner.save(unwritable_path)

    aligner.save(write_yaml(tmp_path, MINIMAL_YAML))
    assert np.allclose(read_calibration(path).homography, read_calibration(Path(calibration_path)).homography)
    assert list(tmp_path.iterdir()) == [path]


def test_read_calibration_reads_version_1_file():
    registration = read_calibration(VERSION_1_PATH)
    assert (registration.visible_size, registration.thermal_size) == ((640, 480), (320, 256))
    thermal_points = registration.to_thermal(np.array([(150, 100), (320, 240), (500, 380)]))
    assert np.allclose(thermal_points, [(27.491, 41.774), (148.943, 134.893), (277.347, 227.799)], atol=0.01)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (MINIMAL_YAML, "utf-8"),
        (MINIMAL_YAML.replace("\n", "\r\n"), "utf-8-sig"),
        (MINIMAL_YAML, "utf-16"),
        ("# März\n---\n" + MINIMAL_YAML.replace("0.5", "5e-1").replace("10", "010") + "note: roof\n", "utf-8"),
        (
            MINIMAL_YAML.replace("[[0.5, 0, 10], [0, 0.5, -4], [0, 0, 1]]", "[[-1, 0, -20], [0, -1, 8], [0, 0, -2]]"),
            "utf-8",
        ),
    ],
)
def test_read_calibration_accepts_encoding_and_number_variants(tmp_path, text, encoding):
    registration = read_calibration(write_yaml(tmp_path, text, encoding))
    assert np.allclose(registration.to_thermal(np.array([(100, 200)])), [(60, 96)])


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        (MINIMAL_YAML, "", "not a calibration file"),
        (MINIMAL_YAML, "image_width: 640", "not a calibration file"),
        ("]]", "", "not valid YAML"),
        ("version: 1", "version: 2", "its version is 2"),
        ("homography", "h", "'homography' is missing"),
        ("{size: [320, 256]}", "320x256", "thermal must be a mapping"),
        ("640", "0", "whole pixels"),
        ("10", "nan", "homography must be 3 rows of 3 finite numbers"),
        ("0.5", "0,5", "homography must be 3 rows of 3 finite numbers"),
        ("0.5", "0", "degenerate or leaves no overlap"),
        ("10", "9000", "degenerate or leaves no overlap"),
        ("[0, 0, 1]", "[0.01, 0, -1]", "degenerate or leaves no overlap"),
        ("version: 1", "version: 1\nlocal_shift_px: {x: [[1]], y: [[1]]}", "25 rows of 33"),
    ],
)
def test_invalid_calibration_error_names_path_and_reason(make_harness, tmp_path, old, new, expected_message):
    path = write_yaml(tmp_path, MINIMAL_YAML.replace(old, new))
    with pytest.raises(CalibrationError, match=expected_message) as error_info:
        make_harness(calibration=str(path))
    assert str(path) in str(error_info.value)
