"""Tests of alignment, and of the worker's queue, while the reported focal lengths change."""

import cv2
import numpy as np
import pytest

from misfit_ros.alignment.calibration import read_calibration
from misfit_ros.frames import Camera
from misfit_ros.recordings.flight import Flight, Mount

VISIBLE_CENTRE = np.array([319.5, 239.5])


def set_focal_length(aligner, zoom, source="camera_info"):
    """Report a visible focal length of `zoom` image widths through CameraInfo, metadata or both."""
    if source != "metadata":
        k = [640 * zoom, 0, 319.5, 0, 640 * zoom, 239.5, 0, 0, 1]
        aligner.set_camera_info(Camera.VISIBLE, (640, 480), k, [], "plumb_bob")
    if source != "camera_info":
        aligner.set_focal_lengths(zoom, None)


def align_zoomed_pair(harness, zoom):
    """Align the next pair at 30 Hz, with the visible image magnified by `zoom`."""
    matrix = cv2.getRotationMatrix2D(VISIBLE_CENTRE, 0, zoom)
    return harness.align_next_pair(lambda visible, thermal: (cv2.warpAffine(visible, matrix, (640, 480)), thermal), 30)


def compute_zoomed_error_px(harness, registration, zoom):
    return harness.compute_error_px(
        registration, lambda points: harness.flight.map_to_thermal(VISIBLE_CENTRE + (points - VISIBLE_CENTRE) / zoom)
    )


@pytest.mark.parametrize("source", ["camera_info", "metadata", "both"])
def test_aligner_locks_with_one_search_during_continuous_zoom(make_harness, worker, source):
    harness, states, errors_px = make_harness(worker=worker), [], []
    for frame_index in range(30):
        zoom = 1.02**frame_index
        if frame_index == 8:
            assert len(worker.jobs) == 1
            worker.run_jobs()
        set_focal_length(harness.aligner, zoom, source)
        alignment = align_zoomed_pair(harness, zoom)
        states.append(alignment.state)
        errors_px.append(compute_zoomed_error_px(harness, alignment, zoom))
    assert states == ["searching"] * 8 + ["tracking"] * 22
    assert max(errors_px[8:]) < 1
    assert worker.jobs == []


def test_corrections_remove_error_of_drifting_focal_length(make_harness):
    harness = make_harness()
    for frame_index in range(30):
        set_focal_length(harness.aligner, 1.005**frame_index)
        alignment = harness.align_next_pair(rate_hz=30)
        assert alignment.state == "tracking"
        assert harness.compute_error_px(alignment) < 1


def test_saved_rig_matches_the_saved_focal_length(make_harness, tmp_path):
    harness = make_harness(Flight(speed=4))
    set_focal_length(harness.aligner, 1)
    harness.run_for(2.5, rate_hz=4)
    set_focal_length(harness.aligner, 1.5)
    align_zoomed_pair(harness, 1.5)
    harness.aligner.save(tmp_path / "rig.yaml")
    calibration = read_calibration(tmp_path / "rig.yaml")
    assert calibration.lenses[0].focal_length == 1.5
    assert compute_zoomed_error_px(harness, calibration, 1.5) < 1


@pytest.mark.parametrize(("focal_length", "expected_zoom"), [(1.03, 1), (2, 2)])
def test_camera_info_zooms_calibration_only_beyond_measurement_error(
    make_harness, tmp_path, focal_length, expected_zoom
):
    harness = make_harness()
    set_focal_length(harness.aligner, 1)
    harness.align_next_pair()
    harness.aligner.save(tmp_path / "rig.yaml")
    harness = make_harness(calibration=str(tmp_path / "rig.yaml"))
    set_focal_length(harness.aligner, focal_length)
    assert compute_zoomed_error_px(harness, harness.align_next_pair(harness.darken_visible), expected_zoom) < 1


def test_zoom_beyond_the_thermal_footprint_does_not_raise(make_harness, worker):
    harness = make_harness(Flight(mount=Mount(fov_ratio=0.35, offset=(0.2, 0))), worker)
    set_focal_length(harness.aligner, 1)
    harness.align_next_pair()
    worker.run_jobs()
    assert harness.align_next_pair().locked
    set_focal_length(harness.aligner, 30)
    assert harness.run_for(1, harness.darken_visible)[-1].warp.overlap.span == 0


@pytest.mark.parametrize("method_name", ["restart", "reset"])
def test_obsolete_queued_search_is_cancelled(make_harness, worker, method_name):
    harness = make_harness(worker=worker)
    for _ in range(3):
        getattr(harness.aligner, method_name)()
        harness.align_next_pair()
    assert [future.cancelled() for future, _, _ in worker.jobs] == [True, True, False]


def test_no_search_is_queued_behind_an_obsolete_running_search(make_harness, worker):
    harness = make_harness(worker=worker)
    harness.align_next_pair()
    worker.start_jobs()
    for _ in range(5):
        harness.aligner.restart()
        harness.align_next_pair()
    assert len(worker.jobs) == 1
    worker.run_jobs()
    assert (harness.align_next_pair().state, len(worker.jobs)) == ("searching", 1)


@pytest.mark.parametrize("source", ["camera_info", "metadata"])
@pytest.mark.parametrize(
    ("settings", "expected_size_px"),
    [({}, (320, 256)), ({"rotate_deg": 90}, (256, 320)), ({"mode": "off"}, (640, 480))],
)
def test_focal_lengths_scale_and_centre_the_warp_before_a_lock(make_harness, source, settings, expected_size_px):
    harness = make_harness(**settings)
    if source == "metadata":
        harness.aligner.set_focal_lengths(1, 2)
    else:
        set_focal_length(harness.aligner, 1)
        k = [640, 0, 159.5, 0, 640, 127.5, 0, 0, 1]
        harness.aligner.set_camera_info(Camera.THERMAL, (320, 256), k, [], "plumb_bob")
    alignment = harness.align_next_pair(harness.darken_visible)
    corners = alignment.to_visible(np.array([(-0.5, -0.5), (319.5, 255.5)]))
    assert not alignment.locked
    assert corners.mean(0) == pytest.approx(VISIBLE_CENTRE)
    assert np.ptp(corners, axis=0) == pytest.approx(expected_size_px)
