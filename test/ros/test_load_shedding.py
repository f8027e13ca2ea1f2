"""Tests of the pair scheduler, driven by a simulated clock and a simulated worker."""

import random
from collections import deque
from dataclasses import dataclass, replace

import numpy as np
import pytest

from misfit_ros.coverage import SearchCoverage, SkipReason
from misfit_ros.frames import Camera, Frame, Pair
from misfit_ros.ros.load_shedding import MAX_QUEUED_PAIRS, Job, PairScheduler, to_detection_only_pair

DURATION_S = 20


@dataclass
class CompletedJob:
    job: Job
    end_s: float
    latency_s: float
    is_newest: bool
    """Whether no newer pair with an output image had arrived when the job started."""


def create_pair(index, **fields):
    return Pair(*(Frame(camera, index, index, list) for camera in Camera), index, **fields)


def create_arrivals(rate_hz=30):
    """Return (arrival time in seconds, pair) for DURATION_S. Each pair's stamp is its index."""
    return [(index / rate_hz, create_pair(index)) for index in range(DURATION_S * rate_hz)]


def simulate_worker(arrivals, detection_s, fusion_s, jitter=0.0, max_backlog_s=0.05, get_slowdown=lambda _: 1):
    """Run `arrivals` through a scheduler, and return the completed jobs that fused and those that searched.

    Job durations vary uniformly by the fraction `jitter`, and are multiplied by `get_slowdown(time in seconds)`.
    Asserts that every image and thermal frame is counted once.
    """
    now_s = idle_s = 0.0
    coverage, rng, pending, completed = SearchCoverage(), random.Random(0), deque(arrivals), []
    scheduler = PairScheduler(max_backlog_s, coverage, lambda: now_s)
    arrival_times_s, newest_stamp_ns = {pair.stamp_ns: time_s for time_s, pair in arrivals}, None
    while pending or scheduler:
        if pending and (pending[0][0] <= idle_s or not scheduler):
            now_s, pair = pending.popleft()
            idle_s, newest_stamp_ns = max(idle_s, now_s), pair.stamp_ns if pair.has_output_image else newest_stamp_ns
            scheduler.append(pair)
            continue
        now_s = idle_s
        job = scheduler.popleft()
        searches = job.search and not job.pair.is_thermal_repeat
        duration_s = (detection_s * searches + fusion_s * job.pair.has_output_image) * (1 + jitter * rng.uniform(-1, 1))
        duration_s *= get_slowdown(now_s)
        scheduler.record_duration(job, duration_s)
        idle_s += duration_s
        latency_s = idle_s - arrival_times_s[job.pair.stamp_ns]
        completed.append(CompletedJob(job, idle_s, latency_s, job.pair.stamp_ns == newest_stamp_ns))
    images = [entry for entry in completed if entry.job.pair.has_output_image]
    detections = [entry for entry in completed if not entry.job.pair.is_thermal_repeat]
    assert len(images) + scheduler.dropped_image_count == sum(pair.has_output_image for _, pair in arrivals)
    assert len(detections) + coverage.get_skip_count(SkipReason.OVERLOAD) == len({pair.thermal for _, pair in arrivals})
    assert all(entry.job.search for entry in detections)
    return images, detections


def list_stamps(completed):
    return [entry.job.pair.stamp_ns for entry in completed]


def test_every_pair_is_searched_and_fused_in_order_below_capacity():
    images, detections = simulate_worker(create_arrivals(), 0.005, 0.02)
    assert list_stamps(images) == list_stamps(detections) == list(range(600))


def test_images_are_dropped_before_detections():
    images, detections = simulate_worker(create_arrivals(), 0.01, 0.1)
    assert len(detections) == 600
    assert len(images) / DURATION_S == pytest.approx(7, abs=0.2)


def test_large_max_backlog_disables_load_shedding():
    images, detections = simulate_worker(create_arrivals(), 0.04, 0.04, max_backlog_s=60)
    assert list_stamps(images) == list_stamps(detections) == list(range(600))


@pytest.mark.parametrize(
    ("rate_hz", "detection_s", "fusion_s", "expected_gaps"),
    [
        (30, 0.03, 0.04, {1, 2}),
        (30, 0.04, 0.04, {1, 2}),
        (30, 0.04, 0.1, {2, 3}),
        (30, 0.1, 0.02, {3, 4}),
        (30, 0.1, 0.15, {16, 17, 21}),
        (30, 0.2, 0.05, {7, 8, 9, 10}),
        (9, 0.1, 0.05, {1, 2}),
        (120, 0.02, 0.02, {3}),
    ],
)
def test_overload_gives_five_fresh_images_a_second_and_even_detections(rate_hz, detection_s, fusion_s, expected_gaps):
    images, detections = simulate_worker(create_arrivals(rate_hz), detection_s, fusion_s)
    assert np.histogram([entry.end_s for entry in images], range(2, DURATION_S + 1, 2))[0].min() >= 10
    assert max(entry.latency_s for entry in images) <= 0.3
    assert all(entry.is_newest for entry in images if entry.end_s > 2.5)

    steady_stamps = list_stamps(entry for entry in detections if 6 < entry.end_s < DURATION_S)
    assert set(np.diff(steady_stamps)) == expected_gaps
    assert np.diff(sorted(list_stamps(detections))).max() <= 2 * max(expected_gaps)


@pytest.mark.parametrize(("detection_s", "fusion_s"), [(0.03, 0.04), (0.04, 0.1), (0.1, 0.07)])
def test_overload_keeps_image_rate_and_latency_when_job_durations_vary(detection_s, fusion_s):
    images, _ = simulate_worker(create_arrivals(), detection_s, fusion_s, jitter=0.3)
    assert len(images) >= 5 * DURATION_S and max(entry.latency_s for entry in images) <= 0.3


def test_fusion_time_estimate_follows_a_change_in_cpu_load():
    """Fusion alone takes 0.3 s for the first 5 s, and then 0.15 s."""
    images, _ = simulate_worker(create_arrivals(), 0.1, 0.15, get_slowdown=lambda now_s: 2 if now_s < 5 else 1)
    assert sum(10 < entry.end_s <= 20 for entry in images) == pytest.approx(55, abs=1)


def test_every_image_is_searched_if_fusion_alone_is_too_slow_for_five_a_second():
    images, _ = simulate_worker(create_arrivals(), 0.1, 0.3)
    assert all(entry.job.search and entry.is_newest for entry in images if entry.end_s > 6)


@pytest.mark.parametrize("is_thermal_only", [False, True])
def test_short_burst_is_searched_in_full_while_images_continue(is_thermal_only):
    """Forty frames arrive together at 4.33 s and take 0.8 s to search."""
    arrivals = create_arrivals()
    for index in range(90, 130):
        pair = arrivals[index][1]
        arrivals[index] = 130 / 30, to_detection_only_pair(pair) if is_thermal_only else pair
    images, detections = simulate_worker(arrivals, 0.02, 0.02)
    assert sorted(list_stamps(detections)) == list(range(600))
    assert np.diff([entry.end_s for entry in images if entry.end_s > 130 / 30]).max() <= 0.2
    assert max(entry.latency_s for entry in images) <= 0.3


def test_long_burst_is_thinned_evenly_and_full_search_resumes():
    arrivals = [(max(time_s, 8) if time_s >= 3 else time_s, pair) for time_s, pair in create_arrivals()]
    _, detections = simulate_worker(arrivals, 0.02, 0.02)
    stamps = sorted(list_stamps(detections))
    assert 1 < np.diff(stamps).max() <= 5
    assert stamps[-240:] == list(range(360, 600))


def test_repeated_thermal_frames_are_counted_once_in_overload():
    """With sync.policy set to latest, three consecutive pairs share a thermal frame."""
    arrivals = create_arrivals()
    for index, (time_s, pair) in enumerate(arrivals):
        if index % 3:
            arrivals[index] = time_s, replace(pair, thermal=arrivals[index - 1][1].thermal, is_thermal_repeat=True)
    images, detections = simulate_worker(arrivals, 0.1, 0.05)
    assert len(images) >= 5 * DURATION_S
    assert len({entry.job.pair.thermal for entry in detections}) == len(detections) > 100


@pytest.mark.parametrize("jump_index", range(30, 36))
def test_time_jump_reaches_the_pipeline_once_and_is_never_overtaken(jump_index):
    arrivals = create_arrivals()[:150]
    arrivals[jump_index] = arrivals[jump_index][0], create_pair(jump_index, is_time_jump=True)
    _, detections = simulate_worker(arrivals, 0.06, 0.06)
    is_after_jump = [stamp >= jump_index for stamp in list_stamps(detections)]
    assert is_after_jump == sorted(is_after_jump)
    jump_positions = [position for position, entry in enumerate(detections) if entry.job.pair.is_time_jump]
    assert jump_positions == [0, is_after_jump.index(True)]


def test_queue_stays_bounded_while_the_worker_is_blocked():
    clock = iter(np.arange(0, 10, 1 / 30))
    coverage = SearchCoverage()
    scheduler = PairScheduler(0.05, coverage, clock.__next__)
    for index in range(300):
        scheduler.append(create_pair(index))
    assert (len(scheduler), scheduler.dropped_image_count) == (MAX_QUEUED_PAIRS, 299)
    assert coverage.get_skip_count(SkipReason.OVERLOAD) == 300 - MAX_QUEUED_PAIRS
