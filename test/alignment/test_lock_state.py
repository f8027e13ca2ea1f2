"""Tests that the aligner reports a lock only while the images support the warp."""

from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from misfit_ros.alignment.calibration import read_calibration
from misfit_ros.alignment.camera_info import parse_camera_info
from misfit_ros.frames import Camera
from misfit_ros.recordings.flight import Flight, Mount


def render_periodic_ground(kind, gap_count, rng):
    """Render a 900 x 700 pattern of trees, panels or crop rows, from 0 to 1, with `gap_count` circular gaps."""
    y, x = np.indices((700, 900))
    field = {
        "orchard": np.hypot(x % 34 - 17, y % 34 - 17) < 11,
        "panels": (x % 28 < 24) & (y % 44 < 25),
        "rows": y % 22 < 10,
    }[kind].astype(np.float32)
    for centre in rng.uniform((250, 200), (650, 500), (gap_count, 2)):
        cv2.circle(field, centre.astype(int).tolist(), int(rng.integers(9, 20)), 0, -1)
    return cv2.GaussianBlur(field, (0, 0), 1.1)


@pytest.mark.parametrize("kind", ["orchard", "panels", "rows"])
@pytest.mark.parametrize("gap_count", [0, 16])
def test_aligner_locks_on_periodic_ground_only_if_it_has_gaps(make_harness, kind, gap_count):
    rng, harness = np.random.default_rng(3), make_harness(Flight(mount=Mount(0.64, (0.04, 0.03), -2)))
    field, view = render_periodic_ground(kind, gap_count, rng), np.array([[1, 0, -130], [0, 1, -110], [0, 0, 1.0]])

    def render_image(levels, matrix, size):
        return cv2.convertScaleAbs(cv2.warpAffine(levels, matrix[:2], size) + rng.normal(0, 2, size[::-1]))

    visible = cv2.merge([render_image(160 - 100 * field, view, (640, 480))] * 3)
    alignment = harness.align_next_pair(
        lambda *_: (visible, render_image(80 + 60 * field, harness.flight.homography @ view, (320, 256)))
    )
    assert alignment.locked == bool(gap_count)
    assert not gap_count or harness.compute_error_px(alignment) < 1.5


def align_zoomed_photo(harness, fov_ratio, focal_length=None):
    """Align a separate photo whose visible zoom makes the thermal field of view `fov_ratio` times the visible one."""
    zoom, wide_flight = fov_ratio / 0.72, Flight(visible_size=(1920, 1440), thermal_size=(640, 512))
    crop = cv2.getRotationMatrix2D((959.5, 719.5), 0, zoom / 3) - [(0, 0, 640), (0, 0, 480)]
    visible = cv2.warpAffine(wide_flight.visible(0), crop, (640, 480), flags=cv2.INTER_CUBIC)
    harness.flight = replace(
        wide_flight, visible_size=(640, 480), mount=Mount(fov_ratio, (0.025 * zoom, -0.015 * zoom))
    )
    harness.aligner.restart()
    harness.aligner.set_focal_lengths(focal_length, None)
    return harness.align_next_pair(
        lambda _, __: (visible, cv2.normalize(wide_flight.thermal(0), None, 0, 255, 32, cv2.CV_8U))
    )


@pytest.mark.parametrize("has_focal_length", [True, False])
def test_aligner_reacquires_after_zoom_between_photos(make_harness, has_focal_length):
    harness = make_harness()
    for zoom in (1, 4.5, 1):
        alignment = align_zoomed_photo(harness, 0.72 * zoom, zoom if has_focal_length else None)
        assert alignment.state == "tracking"
        assert harness.compute_error_px(alignment) < 1.5


def test_unmatched_photo_is_unlocked_but_scaled_by_its_focal_length(make_harness):
    harness = make_harness()
    align_zoomed_photo(harness, 0.72, 1.0)
    alignment = align_zoomed_photo(harness, 0.72 * 40, 40.0)
    assert not alignment.locked
    assert alignment.warp.footprint.width == pytest.approx(40 * 0.74, rel=0.03)


def test_lock_expires_in_darkness_and_ends_immediately_on_mismatched_texture(make_harness):
    def add_sky_and_mismatch_ground(visible, thermal):
        visible[:300], thermal = 230, thermal[::-1, ::-1].copy()
        thermal[:170] = 10
        return visible, thermal

    locked_durations_s = []
    for modify_pair in (make_harness.darken_visible, add_sky_and_mismatch_ground):
        harness = make_harness()
        harness.run_for(0.5)
        alignments = harness.run_for(16 if modify_pair is make_harness.darken_visible else 1, modify_pair, rate_hz=4)
        assert (alignments[-1].state, alignments[-1].confidence) == ("unconfirmed", 0)
        assert harness.compute_error_px(alignments[-1]) < 1
        locked_durations_s.append(sum(alignment.locked for alignment in alignments) / 4)
        assert harness.run_for(2)[-1].state == "tracking"
    assert locked_durations_s == [pytest.approx(15, abs=0.25), 0]


def test_hold_expires_during_camera_outage(make_harness):
    harness = make_harness()
    harness.align_next_pair()
    states = [
        harness.aligner.get_held_alignment((640, 480), (320, 256), stamp_ns=time_s * 10**9).state for time_s in (5, 20)
    ]
    assert states == ["holding", "unconfirmed"]


def test_saved_rig_ignores_long_stationary_period(make_harness, tmp_path):
    flight = Flight(speed=4)
    harness = make_harness(flight)
    harness.run_for(5, rate_hz=4)
    harness.flight = replace(flight, speed=0, mount=Mount(offset=(0.08, -0.015)))
    assert harness.compute_error_px(harness.run_for(9, rate_hz=4)[-1]) < 1
    harness.aligner.save(tmp_path / "rig.yaml")
    harness.flight = flight
    assert harness.compute_error_px(read_calibration(tmp_path / "rig.yaml")) < 0.7


def make_camera_info(roi=(0, 0, 0, 0), binning=0):
    return SimpleNamespace(
        width=640, height=512, binning_x=binning, binning_y=binning, distortion_model="plumb_bob",
        k=[600, 0, 319.5, 0, 600, 255.5, 0, 0, 1], d=[-0.3, 0.1, 0, 0, 0],
        p=[520, 0, 321.5, 0, 0, 520, 253.5, 0, 0, 0, 1, 0],
        roi=SimpleNamespace(**dict(zip(("x_offset", "y_offset", "width", "height"), roi, strict=True))),
    )  # fmt: skip


@pytest.mark.parametrize(
    ("topic", "changes", "size", "focal_and_centre", "is_distorted"),
    [
        ("/direct/image_raw", {}, (640, 512), (600, 319.5, 255.5), True),
        ("/boson/image_rect/compressed", {}, (640, 512), (520, 321.5, 253.5), False),
        ("/cam/image_rect_color", {"binning": 2}, (320, 256), (260, 160.5, 126.5), False),
        ("/cam/image", {"roi": (100, 40, 400, 300), "binning": 2}, (200, 150), (300, 109.5, 107.5), True),
    ],
)
def test_parse_camera_info_applies_rectification_roi_and_binning(topic, changes, size, focal_and_centre, is_distorted):
    actual_size, k, d, _ = parse_camera_info(make_camera_info(**changes), topic)
    assert (actual_size, (k[0], k[2], k[5]), any(d)) == (size, focal_and_centre, is_distorted)


def test_rectified_image_is_not_undistorted_again(make_harness):
    harness = make_harness()
    harness.aligner.set_camera_info(
        Camera.THERMAL, *parse_camera_info(make_camera_info(binning=2), "/thermal/image_rect")
    )
    assert harness.compute_error_px(harness.align_next_pair()) < 0.5
