"""Tests of tracking the warp through a video stream."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from misfit_ros.recordings.flight import Flight, Mount


def replace_mount(flight, **changes):
    return replace(flight, mount=replace(flight.mount, **changes))


@pytest.mark.parametrize(("seed", "rate_hz"), [(0, 30), (1, 8.7), (2, 4)])
def test_aligner_locks_within_one_second_and_stays_locked(make_harness, seed, rate_hz):
    harness = make_harness(Flight(seed=seed, speed=3))
    alignments = harness.run_for(3, rate_hz=rate_hz)[round(rate_hz) :]
    assert {alignment.state for alignment in alignments} == {"tracking"}
    assert min(alignment.confidence for alignment in alignments) >= 0.5
    assert max(map(harness.compute_error_px, alignments)) < 0.7


def test_aligner_locks_within_one_second_after_darkness(make_harness):
    harness = make_harness()
    assert not any(alignment.locked for alignment in harness.run_for(3, make_harness.darken_visible))
    assert harness.compute_error_px(harness.run_for(1)[-1]) < 1


def test_warp_does_not_jitter_on_static_scene(make_harness):
    harness = make_harness(Flight(speed=0, noise=2))
    thermal_points = harness.flight.map_to_thermal(harness.sample_overlap_points())
    positions = np.array([alignment.to_visible(thermal_points) for alignment in harness.run_for(6, rate_hz=30)[30:]])
    assert np.sqrt(positions.var(0).sum(1)).max() < 0.3
    assert np.linalg.norm(np.diff(positions, axis=0), axis=2).max() < 0.3


@pytest.mark.parametrize(
    "mount_changes",
    [
        {"offset": (0.025 + 30 / 640, -0.015)},  # 30 visible pixels
        {"offset": (0.025, -0.015 + 30 * 0.72 / 320)},  # 30 thermal pixels
        {"offset": (0.035, -0.01)},
        {"roll_deg": -4},
        {"fov_ratio": 0.4},
    ],
)
def test_aligner_recovers_within_two_seconds_of_mount_change(make_harness, mount_changes):
    harness = make_harness()
    before = harness.run_for(1)[-1]
    harness.flight = replace_mount(harness.flight, **mount_changes)
    after = harness.run_for(2)[-1]
    assert harness.compute_error_px(before) > 4
    assert after.state == "tracking"
    assert harness.compute_error_px(after) < 1


def test_warp_is_held_through_ten_seconds_of_darkness(make_harness):
    harness = make_harness()
    daylight_alignment = harness.run_for(1)[-1]
    dark_alignments = harness.run_for(10, make_harness.darken_visible)
    assert all(alignment.locked for alignment in dark_alignments)
    assert (
        max(harness.compute_error_px(alignment, daylight_alignment.to_thermal) for alignment in dark_alignments) < 0.3
    )
    assert {alignment.state for alignment in dark_alignments[10:]} == {"holding"}
    assert dark_alignments[-1].confidence < dark_alignments[10].confidence <= 0.5 < daylight_alignment.confidence
    assert harness.run_for(0.5)[-1].state == "tracking"


@pytest.mark.parametrize(
    "modify_pair",
    [
        lambda visible, thermal: (cv2.resize(cv2.resize(visible // 8 + 170, (4, 3)), (640, 480)), thermal),
        lambda visible, thermal: (visible, np.full_like(thermal, 128)),
    ],
    ids=["smoke", "shutter"],
)
def test_warp_is_held_while_one_image_is_featureless(make_harness, modify_pair):
    harness = make_harness()
    harness.run_for(0.5)
    alignment = harness.run_for(4, modify_pair)[-1]
    assert alignment.state == "holding"
    assert harness.compute_error_px(alignment) < 0.7


def test_persistent_mismatch_keeps_warp_but_ends_lock(make_harness):
    harness = make_harness()
    harness.run_for(0.5)
    alignments = harness.run_for(5, lambda visible, thermal: (visible, thermal[::-1].copy()))
    assert {alignment.state for alignment in alignments[:25]} == {"unconfirmed"}
    assert (alignments[-1].state, alignments[-1].locked, alignments[-1].confidence) == ("lost", False, 0)
    assert max(map(harness.compute_error_px, alignments)) < 0.7
    assert harness.run_for(0.5)[-1].state == "tracking"


def test_tracker_follows_oscillating_mount(make_harness):
    harness, errors_px = make_harness(), []
    for frame_index in range(90):
        harness.flight = replace_mount(harness.flight, offset=(0.014 * np.sin(frame_index / 15), 0))
        errors_px.append(harness.compute_error_px(harness.align_next_pair(rate_hz=30)))
    assert np.mean(errors_px) < 1.2


def test_aligner_compensates_motion_between_exposures(make_harness):
    harness, errors_px, uncompensated_errors_px = make_harness(Flight(speed=8)), [], []
    for frame_index in range(15):
        time_s, skew_s = harness.time_s, 0.04 * (-1) ** frame_index
        alignment = harness.align_next_pair(skew_s=skew_s)
        errors_px.append(
            harness.compute_error_px(alignment, lambda p: harness.flight.map_to_thermal(p, time_s, time_s + skew_s))  # noqa: B023
        )
        uncompensated_errors_px.append(harness.compute_error_px(alignment))
    assert np.mean(errors_px[5:]) < 1 < 3 < np.mean(uncompensated_errors_px[5:])


def test_displacement_field_absorbs_undeclared_distortion(make_harness):
    def compute_distortion(points):
        return 4 * np.exp(-(((points - (160, 128)) / 70) ** 2).sum(-1, keepdims=True)) * (1, 0.5)

    pixels = np.dstack(np.meshgrid(np.arange(320.0), np.arange(256.0)))
    source_positions = (pixels - compute_distortion(pixels - compute_distortion(pixels))).astype(np.float32)
    harness = make_harness()
    alignment = harness.run_for(5, lambda visible, thermal: (visible, cv2.remap(thermal, source_positions, None, 1)))[
        -1
    ]
    homography_only = replace(alignment, warp=replace(alignment.warp, displacement=None))

    def map_to_distorted_thermal(points):
        return harness.flight.map_to_thermal(points) + compute_distortion(harness.flight.map_to_thermal(points))

    assert harness.compute_error_px(alignment, map_to_distorted_thermal) < 0.6 * harness.compute_error_px(
        homography_only, map_to_distorted_thermal
    )


def test_warp_does_not_deform_thermal_only_person(make_harness):
    harness = make_harness()
    outline = np.mgrid[-8:9:8, -8:9:8].reshape(2, -1).T
    for alignment, frame_index in zip(harness.run_for(4), range(40), strict=True):
        for person in filter(lambda person: person.occluded, harness.flight.get_people(frame_index / 10)):
            points = outline + np.array([person.x, person.y])
            errors_px = alignment.to_thermal(points) - harness.flight.map_to_thermal(points)
            assert np.abs(errors_px).max() < 1
            assert np.ptp(errors_px, axis=0).max() < 0.2


def test_update_does_not_block_on_worker_search(make_harness, worker):
    harness = make_harness(worker=worker)
    assert {alignment.state for alignment in harness.run_for(0.5)} == {"searching"}
    assert len(worker.jobs) == 1
    worker.run_jobs()
    assert harness.compute_error_px(harness.align_next_pair()) < 1

    harness.flight = replace_mount(harness.flight, fov_ratio=0.5)
    assert harness.run_for(1)[-1].state == "unconfirmed"
    assert len(worker.jobs) == 1
    worker.run_jobs()
    assert harness.compute_error_px(harness.run_for(0.3)[-1]) < 1


def test_reset_discards_pending_search(make_harness, worker):
    harness = make_harness(worker=worker)
    harness.align_next_pair()
    harness.aligner.reset()
    worker.run_jobs()
    assert not harness.align_next_pair().locked


def test_worker_search_copies_input_arrays(make_harness, worker):
    harness = make_harness(worker=worker)
    pair = harness.render_pair()
    harness.align_next_pair(lambda *_: pair)
    for image in pair:
        image[:] = 0
    worker.run_jobs()
    assert harness.align_next_pair().locked


def test_rig_is_kept_across_time_jump_and_resolution_change(make_harness):
    harness = make_harness()
    harness.run_for(0.5)
    harness.time_s = 0
    harness.flight = replace(harness.flight, visible_size=(1280, 960), thermal_size=(160, 128))
    alignment = harness.align_next_pair(make_harness.darken_visible)
    assert alignment.state == "unconfirmed"
    assert harness.compute_error_px(alignment) < 0.5


def test_aspect_ratio_change_resets_aligner(make_harness):
    harness = make_harness()
    harness.run_for(0.5)
    harness.flight = Flight(visible_size=(640, 360), mount=Mount(fov_ratio=0.6))
    assert harness.align_next_pair(make_harness.darken_visible).state == "searching"
    assert harness.compute_error_px(harness.run_for(0.5)[-1]) < 1


def test_warp_is_independent_of_array_memory_layout(make_harness):
    def change_memory_layout(visible, thermal):
        thermal.flags.writeable = False
        return np.asfortranarray(visible), thermal

    harness = make_harness()
    assert (
        harness.compute_error_px(
            harness.run_for(0.4, change_memory_layout)[-1], make_harness().run_for(0.4)[-1].to_thermal
        )
        < 1e-6
    )
