"""Tests of alignment with dropped frames and delayed searches, during a turn that rotates one image against the other.

The cameras' exposures are not simultaneous although their stamps are equal, as in the WiSARD flights.
"""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from misfit_ros.recordings.flight import Flight, Mount

TURN_ROLLS_DEG = [0] * 5 + [-4, -8, -10, -10, -2] + [0] * 6
"""The rotation between the two exposures of each frame."""


def align_frame(harness, frame_index, roll_deg, modify_pair=None):
    """Align frame `frame_index` of a 5 Hz flight with `roll_deg` between its exposures. Return it and its error."""
    harness.flight = replace(harness.flight, mount=Mount(roll_deg=roll_deg))
    harness.time_s = frame_index / 5
    alignment = harness.align_next_pair(modify_pair)
    return alignment, harness.compute_error_px(alignment)


@pytest.fixture
def established_harness(make_harness, worker):
    """Return a harness that has tracked frames 0 to 4 without a rotation between the exposures."""
    harness = make_harness(Flight(speed=3), worker)
    for frame_index in range(5):
        alignment, _ = align_frame(harness, frame_index, 0)
        worker.run_jobs()
    assert alignment.state == "tracking"
    return harness


@pytest.mark.parametrize("frame_step", [1, 3])
def test_search_result_from_a_turn_is_discarded_after_the_turn(established_harness, worker, frame_step):
    alignment, _ = align_frame(established_harness, 4 + frame_step, -10)
    assert (alignment.state, len(worker.jobs)) == ("unconfirmed", 1)
    worker.run_jobs()
    alignment, error_px = align_frame(established_harness, 4 + 2 * frame_step, 0)
    assert alignment.state == "tracking"
    assert error_px < 1


def test_first_search_result_does_not_lock_on_a_pair_that_contradicts_it(make_harness, worker):
    harness = make_harness(worker=worker)
    align_frame(harness, 0, -10)
    worker.run_jobs()
    assert align_frame(harness, 1, 0)[0].state == "unconfirmed"
    worker.run_jobs()
    alignment, error_px = align_frame(harness, 2, 0)
    assert alignment.state == "tracking"
    assert error_px < 1


def test_rig_from_a_turn_is_not_held_and_is_reverted_without_a_search(established_harness, worker):
    align_frame(established_harness, 5, -10)
    worker.run_jobs()
    assert align_frame(established_harness, 6, -10)[0].state == "tracking"
    assert align_frame(established_harness, 8, 0, established_harness.darken_visible)[0].state == "unconfirmed"
    alignment, error_px = align_frame(established_harness, 9, 0)
    assert alignment.state == "tracking"
    assert error_px < 1


@pytest.mark.parametrize("seed", range(3))
def test_locked_warp_is_correct_with_random_drops_and_delays(make_harness, worker, seed):
    harness, rng = make_harness(Flight(speed=3), worker), np.random.default_rng(seed)
    for frame_index, roll_deg in enumerate(TURN_ROLLS_DEG):
        if frame_index == 1 or rng.random() < 0.4:
            worker.run_jobs()
        if frame_index in (0, len(TURN_ROLLS_DEG) - 1) or rng.random() > 0.4:
            alignment, error_px = align_frame(harness, frame_index, roll_deg)
            assert not alignment.locked or error_px < 3
    assert alignment.state == "tracking"
    assert error_px < 1


def test_real_flight_is_level_after_a_delayed_search_from_its_turn(make_harness, worker, data):
    aligner, results = make_harness(worker=worker).aligner, []
    for frame_index in (7, 8, 11, 14):  # the exposures of frame 11 differ by 10 degrees, and the others by less than 1
        visible, thermal = (
            cv2.imread(str(next((data / "wisard_rock" / camera).glob(f"{frame_index:05}.*"))))
            for camera in ("visible", "thermal")
        )
        results.append(aligner.update(visible[..., ::-1], thermal[..., 0], frame_index * 200_000_000))
        worker.run_jobs()
    assert [alignment.state for alignment in results] == ["searching", "tracking", "unconfirmed", "tracking"]
    (a, b), (c, d) = results[-1].homography[:2, :2]
    assert np.degrees(np.arctan2(c - b, a + d)) == pytest.approx(-0.3, abs=0.5)


def test_warp_is_restored_if_a_reported_zoom_is_not_in_the_images(established_harness):
    for frame_index, focal_length in ((5, 1), (6, 2)):
        established_harness.aligner.set_focal_lengths(focal_length, None)
        alignment, error_px = align_frame(established_harness, frame_index, 0)
    assert alignment.state == "tracking"
    assert error_px < 1
