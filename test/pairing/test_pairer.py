import logging
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from misfit_ros.frames import Camera, Frame, MotionSample
from misfit_ros.pairing import DropReason, Pairer
from misfit_ros.preprocessing.preprocessor import Preprocessor
from misfit_ros.settings import Settings
from misfit_ros.settings.groups import SyncSettings

VISIBLE, THERMAL = Camera
EPOCH_NS = 1_700_000_000 * 10**9
BLANK_IMAGE = np.zeros((8, 8), np.uint8)


def seconds_to_ns(seconds):
    return round(seconds * 1e9)


def generate_frames(
    camera, rate_hz, end_s=5.0, *, start_s=0.0, latency_s=0.0, clock_offset_s=0.0, jitter_s=0.0, render=None
):
    """Generate one camera's frames, each with its true capture time in seconds as its `name`.

    `latency_s` is added to arrival times and `clock_offset_s` to stamps. `render` maps a capture time to an image.
    """
    times = np.arange(start_s, end_s, 1 / rate_hz)
    times += np.random.default_rng(camera is THERMAL).uniform(0, jitter_s, len(times))
    loads = [partial(render, time) if render else BLANK_IMAGE.copy for time in times]
    return [
        Frame(
            camera,
            EPOCH_NS + seconds_to_ns(time + clock_offset_s),
            seconds_to_ns(time + latency_s),
            load,
            name=str(time),
        )
        for time, load in zip(times.tolist(), loads, strict=True)
    ]


def get_capture_time_s(frame):
    return float(frame.name)


def get_pairing_error_s(pair):
    """Return the absolute difference between the true capture times of a pair's frames."""
    return abs(get_capture_time_s(pair.thermal) - get_capture_time_s(pair.visible))


def run_pairer(frames, on_pair=lambda pair: None, **changes):
    """Feed `frames` to a pairer in arrival order, and return it with a mapping from each pair to its emission time.

    `changes` are SyncSettings fields. Asserts the invariants: frame counts balance, queues are bounded, output stamps
    increase, and `every_thermal` emits each thermal frame as new exactly once.
    """
    pairer, emit_times_ns = Pairer(SyncSettings(**changes)), {}
    frames = sorted(frames, key=lambda frame: frame.arrival_ns)
    for frame in frames:
        for pair in pairer.add(frame):
            emit_times_ns[pair] = frame.arrival_ns
            on_pair(pair)
        for camera in Camera:
            assert pairer.received_counts[camera] == pairer.used_counts[camera] + pairer.dropped_counts[
                camera
            ].total() + pairer.count_waiting_frames(camera)
            assert pairer.count_waiting_frames(camera) <= 2 * pairer.settings.queue_size
    emit_times_ns |= dict.fromkeys(pairer.flush(), frames[-1].arrival_ns)
    for camera in Camera:
        assert pairer.used_counts[camera] == len({getattr(pair, camera.value) for pair in emit_times_ns} - {None})
        assert pairer.received_counts[camera] == pairer.used_counts[camera] + pairer.dropped_counts[camera].total()
    assert all(b.restart or b.stamp_ns > a.stamp_ns for a, b in pairwise(emit_times_ns))
    every_thermal_pairer = Pairer(SyncSettings(**changes), every_thermal=True)
    pairs = [pair for frame in frames for pair in every_thermal_pairer.add(frame)] + every_thermal_pairer.flush()
    assert Counter(p.thermal for p in pairs if p.thermal and not p.is_thermal_repeat) == Counter(
        f for f in frames if f.camera is THERMAL
    )
    return pairer, emit_times_ns


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    rates=st.sampled_from([(30, 8.7), (30, 25), (60, 9), (15, 60), (30, 1), (5, 30)]),
    phase_s=st.floats(0, 0.2),
    latencies_s=st.tuples(st.floats(0, 0.12), st.floats(0, 0.12)),
    jitter_s=st.floats(0, 0.002),
)
def test_nearest_policy_pairs_each_slower_frame_with_nearest_frame(rates, phase_s, latencies_s, jitter_s):
    slow_camera = THERMAL if rates[1] < rates[0] else VISIBLE
    fast_frames = generate_frames(slow_camera.other, max(rates), 3.3, latency_s=latencies_s[0], jitter_s=jitter_s)
    slow_frames = generate_frames(
        slow_camera, min(rates), 3, start_s=phase_s, latency_s=latencies_s[1], jitter_s=jitter_s
    )
    pairer, emit_times_ns = run_pairer(fast_frames + slow_frames)
    pairs = [pair for pair in emit_times_ns if pair.visible and pair.thermal]
    assert [getattr(pair, slow_camera.value) for pair in pairs] == slow_frames
    for pair, frame in zip(pairs, slow_frames, strict=True):
        assert abs(pair.skew_ns) <= min(abs(frame.stamp_ns - other.stamp_ns) for other in fast_frames) + seconds_to_ns(
            0.001
        )
        assert pair.skew_ns == pair.thermal.stamp_ns - pair.visible.stamp_ns
    assert not pairer.warnings


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    events=st.lists(
        st.tuples(
            st.sampled_from(Camera),
            st.sampled_from([0, 0.01, 0.033, 0.033, 0.1, 0.5, 3]),
            st.sampled_from([0] * 8 + [-0.033, -0.1, -5, 1, 3600, None]),
        ),
        min_size=1,
        max_size=80,
    ),
    policy=st.sampled_from(["nearest", "latest"]),
    clock=st.sampled_from(["auto", "stamps", "arrival"]),
)
def test_pairer_counts_all_frames_and_recovers_after_arbitrary_timing_faults(events, policy, clock):
    now_s, clock_offsets_s, frames = 0.0, dict.fromkeys(Camera, 0.0), []
    for camera, step_s, jump_s in events:
        now_s, clock_offsets_s[camera] = now_s + step_s, clock_offsets_s[camera] + (jump_s or 0)
        stamp_ns = 0 if jump_s is None else EPOCH_NS + seconds_to_ns(now_s + clock_offsets_s[camera])
        frames.append(Frame(camera, stamp_ns, seconds_to_ns(now_s), BLANK_IMAGE.copy, name=str(now_s)))
    thermal = generate_frames(THERMAL, 8.7, now_s + 4, start_s=now_s + 0.1)
    frames += generate_frames(VISIBLE, 30, now_s + 4.1, start_s=now_s + 0.1) + thermal
    _, emit_times_ns = run_pairer(frames, policy=policy, clock=clock, queue_size=12, offset_from_motion=False)
    assert {
        pair.thermal for pair in emit_times_ns if pair.visible and pair.thermal and get_pairing_error_s(pair) < 0.05
    } >= set(thermal[-5:])


@pytest.mark.parametrize("phase", [0, 0.2, 0.45, 0.5, 0.55, 0.6, 0.9])
def test_nearest_policy_adds_no_drops_or_latency_at_equal_rates(phase):
    thermal = generate_frames(THERMAL, 30, start_s=phase / 30, jitter_s=0.002)
    _, emit_times_ns = run_pairer(generate_frames(VISIBLE, 30, jitter_s=0.002) + thermal)
    assert len(emit_times_ns) >= len(thermal) - 2
    waits_ns = [
        emit_time_ns - max(pair.visible.arrival_ns, pair.thermal.arrival_ns)
        for pair, emit_time_ns in emit_times_ns.items()
    ]
    assert not any(waits_ns[2:-1])


def test_nearest_policy_waits_at_most_max_wait_for_nearer_frame():
    pairer = Pairer(SyncSettings())
    visible, thermal = generate_frames(VISIBLE, 30, 0.09), generate_frames(THERMAL, 9, 0.1, start_s=0.095)
    assert not [pair for frame in visible + thermal for pair in pairer.add(frame)]
    assert not pairer.poll(seconds_to_ns(0.24))
    (pair,) = pairer.poll(seconds_to_ns(0.25))
    assert (pair.visible, pair.thermal) == (visible[-1], thermal[0])


@pytest.mark.parametrize("policy", ["nearest", "latest"])
@pytest.mark.parametrize(("latency_s", "clock_offset_s"), [(0, 0), (0.12, 0), (0, 37)])
def test_pairer_emits_same_pairs_on_each_bag_loop(policy, latency_s, clock_offset_s):
    bag = generate_frames(VISIBLE, 30, 3) + generate_frames(
        THERMAL, 8.7, 3, start_s=0.01, latency_s=latency_s, clock_offset_s=clock_offset_s
    )
    looped = [
        replace(frame, arrival_ns=frame.arrival_ns + seconds_to_ns(3 * loop_index))
        for loop_index in range(3)
        for frame in bag
    ]
    single_pass, three_passes = (
        [
            (pair.visible.name, pair.thermal and pair.thermal.name, pair.restart)
            for pair in run_pairer(frames, policy=policy)[1]
        ]
        for frames in (bag, looped)
    )
    assert len(single_pass) == (27 if policy == "nearest" else 90)
    assert three_passes == single_pass + 2 * [(*single_pass[0][:2], True), *single_pass[1:]]


def test_pairer_keeps_both_cameras_across_pause_and_forward_seek():
    frames = generate_frames(VISIBLE, 30, 2) + generate_frames(THERMAL, 8.7, 2)
    for clock_offset_s, latency_s in ((2, 12), (60, 14)):
        frames += [
            replace(
                frame,
                stamp_ns=frame.stamp_ns + seconds_to_ns(clock_offset_s),
                arrival_ns=frame.arrival_ns + seconds_to_ns(latency_s),
            )
            for frame in frames[:78]
        ]
    pairer, emit_times_ns = run_pairer(frames)
    assert len(emit_times_ns) == 54
    assert max(map(get_pairing_error_s, emit_times_ns)) < 0.02
    assert pairer.offset_ns == 0


def test_pairer_counts_duplicate_and_reordered_frames_as_out_of_order():
    visible = generate_frames(VISIBLE, 30, 1)
    invalid_frames = [replace(visible[5]), replace(visible[10], arrival_ns=visible[13].arrival_ns)]
    pairer, emit_times_ns = run_pairer(visible + invalid_frames + generate_frames(THERMAL, 10, 1))
    assert pairer.dropped_counts == {VISIBLE: {DropReason.SURPLUS: 20, DropReason.OUT_OF_ORDER: 2}, THERMAL: {}}
    assert not any(pair.restart for pair in emit_times_ns)


@pytest.mark.parametrize("lost_camera", Camera)
@pytest.mark.parametrize("policy", ["nearest", "latest"])
def test_pairer_emits_single_camera_pairs_during_outage_and_recovers(lost_camera, policy):
    frames = generate_frames(VISIBLE, 30, 14) + generate_frames(THERMAL, 8.7, 14)
    _, emit_times_ns = run_pairer(
        [frame for frame in frames if frame.camera is not lost_camera or not 2 < get_capture_time_s(frame) < 12],
        policy=policy,
    )
    single_camera_times_ns = [
        emit_time_ns for pair, emit_time_ns in emit_times_ns.items() if getattr(pair, lost_camera.value) is None
    ]
    assert seconds_to_ns(2) < single_camera_times_ns[0] < seconds_to_ns(2.5)
    assert seconds_to_ns(11.8) < single_camera_times_ns[-1] < seconds_to_ns(12.2)
    assert len(single_camera_times_ns) >= 9.7 * (30 if lost_camera is THERMAL else 8.7)
    assert max(get_pairing_error_s(pair) for pair in emit_times_ns if pair.visible and pair.thermal) <= 0.25


def test_pairer_marks_camera_lost_if_it_never_starts():
    pairer, emit_times_ns = run_pairer(generate_frames(THERMAL, 8.7, 3))
    assert len(emit_times_ns) == 27
    assert min(emit_times_ns.values()) < seconds_to_ns(1.5)
    assert pairer.is_camera_lost(VISIBLE)
    assert pairer.get_rate_hz(THERMAL) == pytest.approx(8.7)


@pytest.mark.parametrize("clock_offset_s", [37, -37, 3600, 120 - EPOCH_NS / 1e9, 2.1, -3])
def test_pairer_corrects_clock_offset_and_warns_once(clock_offset_s, caplog):
    with caplog.at_level(logging.WARNING):
        pairer, emit_times_ns = run_pairer(
            generate_frames(VISIBLE, 30) + generate_frames(THERMAL, 8.7, 4.9, clock_offset_s=clock_offset_s)
        )
    assert len(emit_times_ns) == 43
    assert max(map(get_pairing_error_s, emit_times_ns)) < 0.017
    assert pairer.offset_ns == pytest.approx(seconds_to_ns(clock_offset_s), abs=1000)
    assert len(caplog.records) == 2  # one from each of the two pairers in `run_pairer`
    assert f"set sync.offset_s to {clock_offset_s:.3f}" in caplog.text


@pytest.mark.parametrize("cameras", [[THERMAL], [VISIBLE], [VISIBLE, THERMAL]])
@pytest.mark.parametrize("stamp_ns", [0, EPOCH_NS])
def test_pairer_uses_arrival_times_for_constant_stamps(cameras, stamp_ns):
    frames = generate_frames(VISIBLE, 30) + generate_frames(THERMAL, 8.7, 4.9, start_s=0.05)
    pairer, emit_times_ns = run_pairer(
        [replace(frame, stamp_ns=stamp_ns) if frame.camera in cameras else frame for frame in frames]
    )
    converged_pairs = [
        pair for pair in emit_times_ns if pair.thermal and get_capture_time_s(pair.thermal) > (1 if stamp_ns else 0.1)
    ]
    assert len(converged_pairs) == (34 if stamp_ns else 42)
    assert max(map(get_pairing_error_s, converged_pairs)) < 0.017
    assert pairer.warnings["stamps"].startswith(" and ".join(cameras))


def test_pairer_excludes_queueing_delay_from_clock_offset():
    queued = [replace(frame, queued_ns=seconds_to_ns(0.4)) for frame in generate_frames(THERMAL, 30, latency_s=0.4)]
    pairer, emit_times_ns = run_pairer(generate_frames(VISIBLE, 30) + queued)
    complete_pairs = [pair for pair in emit_times_ns if pair.visible and pair.thermal]
    assert not pairer.warnings and len(complete_pairs) > 100 and max(map(get_pairing_error_s, complete_pairs)) < 0.02


def test_pairer_accepts_simulated_time_starting_at_zero():
    frames = generate_frames(VISIBLE, 30) + generate_frames(THERMAL, 10)
    pairer, emit_times_ns = run_pairer([replace(frame, stamp_ns=frame.stamp_ns - EPOCH_NS) for frame in frames])
    assert (len(emit_times_ns), pairer.warnings) == (50, {})


@pytest.mark.parametrize("step_s", [-3600, -1, 1, 3600])
@pytest.mark.parametrize("stepped_camera", Camera)
def test_pairer_corrects_clock_step_of_one_camera(stepped_camera, step_s):
    frames = generate_frames(VISIBLE, 30, 6) + generate_frames(THERMAL, 8.7, 5.9)
    steps_ns = [
        seconds_to_ns(step_s) * (frame.camera is stepped_camera and get_capture_time_s(frame) > 2) for frame in frames
    ]
    _, emit_times_ns = run_pairer(
        [replace(frame, stamp_ns=frame.stamp_ns + step) for frame, step in zip(frames, steps_ns, strict=True)]
    )
    converged_pairs = [pair for pair in emit_times_ns if pair.thermal and get_capture_time_s(pair.thermal) > 3.2]
    assert len(converged_pairs) == 24
    assert max(map(get_pairing_error_s, converged_pairs)) < 0.017


def test_clock_settings_override_automatic_offset_correction():
    frames = generate_frames(VISIBLE, 30) + generate_frames(THERMAL, 10, clock_offset_s=37)
    pairer, emit_times_ns = run_pairer(frames, clock="stamps")
    assert not emit_times_ns
    assert "37.000 s ahead" in pairer.warnings["clocks"]
    assert pairer.dropped_counts[THERMAL].total() == 50
    for changes in ({"clock": "stamps", "offset_s": 37.0}, {"clock": "arrival"}):
        pairer, emit_times_ns = run_pairer(frames, **changes)
        assert (len(emit_times_ns), pairer.warnings) == (50, {})
        assert max(map(get_pairing_error_s, emit_times_ns)) < 0.001


def test_latest_policy_emits_each_visible_frame_immediately_with_newest_thermal():
    visible, thermal = generate_frames(VISIBLE, 30), generate_frames(THERMAL, 8.7, latency_s=0.02)
    _, emit_times_ns = run_pairer(visible + thermal, policy="latest")
    assert [pair.visible for pair in emit_times_ns] == visible
    for pair, emit_time_ns in list(emit_times_ns.items())[1:]:
        assert emit_time_ns == pair.visible.arrival_ns
        assert pair.thermal is [frame for frame in thermal if frame.arrival_ns < emit_time_ns][-1]


def test_latest_policy_waits_for_thermal_with_constant_latency():
    _, emit_times_ns = run_pairer(
        generate_frames(VISIBLE, 30) + generate_frames(THERMAL, 8.7, latency_s=0.5), policy="latest", clock="stamps"
    )
    assert (
        len([pair for pair in emit_times_ns if pair.visible and pair.thermal and get_pairing_error_s(pair) <= 0.25])
        == 150
    )


def test_pairer_emits_thermal_promptly_without_decoding_when_visible_is_slow():
    frames = generate_frames(VISIBLE, 0.2, 20, render=pytest.fail) + generate_frames(THERMAL, 9, 20, render=pytest.fail)
    pairer, waits_ns, visible_times_s = Pairer(SyncSettings(), every_thermal=True), [], []
    for frame in sorted(frames, key=lambda frame: frame.arrival_ns):
        for pair in pairer.add(frame):
            waits_ns += [frame.arrival_ns - pair.thermal.arrival_ns] * (not pair.is_thermal_repeat)
            visible_times_s += [get_capture_time_s(pair.visible)] if pair.visible else []
    assert len(waits_ns) > 175 and max(waits_ns) < seconds_to_ns(0.5)
    assert visible_times_s == [0, 5, 10, 15]


def add_latency(frames, get_latency_s):
    """Delay each frame by `get_latency_s(capture time)`, keeping the order as a FIFO transport does."""
    arrivals_ns = (frame.arrival_ns + seconds_to_ns(get_latency_s(get_capture_time_s(frame))) for frame in frames)
    return [
        replace(frame, arrival_ns=arrival_ns)
        for frame, arrival_ns in zip(frames, accumulate(arrivals_ns, max), strict=True)
    ]


def assert_paired_by_capture_time(pairs, thermal_frames, max_error_s=0.017):
    """Assert that each of `thermal_frames` is paired with a visible frame captured within `max_error_s` of it."""
    errors_s = {pair.thermal: get_pairing_error_s(pair) for pair in pairs if pair.visible and pair.thermal}
    assert [frame.name for frame in thermal_frames if errors_s.get(frame, np.inf) > max_error_s] == []


LATENCY_PROFILES = {
    "0.3 s": lambda t: 0.3,
    "0.6 s": lambda t: 0.6,
    "1.2 s": lambda t: 1.2,
    "jitter": lambda t: np.random.default_rng(seconds_to_ns(t)).uniform(0.3, 0.8),
    "oscillation": lambda t: 0.6 + 0.4 * np.sin(t),
    "ramp to 2.5 s": lambda t: t / 4,
    "stall": lambda t: 0.6 + 0.3 * (t > 4),
}


@pytest.mark.parametrize("profile", LATENCY_PROFILES)
@pytest.mark.parametrize("late_camera", Camera)
def test_pairer_pairs_late_frames_by_their_stamps(late_camera, profile):
    frames = {VISIBLE: generate_frames(VISIBLE, 30, 10.1), THERMAL: generate_frames(THERMAL, 8.7, 10)}
    frames[late_camera] = add_latency(frames[late_camera], LATENCY_PROFILES[profile])
    pairer, pairs = run_pairer(frames[VISIBLE] + frames[THERMAL])
    # If a nearer visible frame stalls for longer than sync.max_wait_s, any frame within sync.max_skew_s is used.
    can_stall = late_camera is VISIBLE and profile in ("jitter", "stall")
    assert_paired_by_capture_time(pairs, frames[THERMAL], max_error_s=0.1 if can_stall else 0.017)
    assert pairer.offset_ns == 0 and not any(pair.restart for pair in pairs)


@pytest.mark.parametrize("late_camera", Camera)
def test_pairer_decimates_queue_that_is_shorter_than_latency(late_camera):
    late_frames = generate_frames(late_camera, 8.7, 8, latency_s=1.9)
    pairer, pairs = run_pairer(generate_frames(late_camera.other, 60, 10) + late_frames)
    errors_s = {getattr(p, late_camera.value): get_pairing_error_s(p) for p in pairs if p.visible and p.thermal}
    assert max(errors_s[frame] for frame in late_frames[17:]) < 0.034  # those captured after the first had arrived
    assert pairer.dropped_counts[late_camera.other][DropReason.QUEUE_FULL] > 0


def test_latest_policy_waits_for_thermal_latency_beyond_startup_timeout():
    visible = generate_frames(VISIBLE, 30, 8)
    _, pairs = run_pairer(visible + generate_frames(THERMAL, 8.7, 8, latency_s=1.9), policy="latest")
    complete_pairs = [pair for pair in pairs if pair.visible and pair.thermal]
    assert {pair.visible for pair in complete_pairs} >= set(visible[60:])
    assert max(map(get_pairing_error_s, complete_pairs)) <= 0.25


@pytest.mark.parametrize("initial_latency_s", [0, 1])
def test_pairer_keeps_stamps_when_camera_discards_its_backlog(initial_latency_s):
    thermal = [frame for frame in generate_frames(THERMAL, 8.7, 9) if not 5 < get_capture_time_s(frame) < 6]
    thermal = add_latency(thermal, lambda t: max(initial_latency_s, t / 5) if t < 5.5 else 0)
    pairer, pairs = run_pairer(generate_frames(VISIBLE, 30, 9.1) + thermal)
    assert_paired_by_capture_time(pairs, thermal)
    assert pairer.offset_ns == 0


@pytest.mark.parametrize("step_s", [-3600, -1, 1, 3600])
@pytest.mark.parametrize("stepped_cameras", [[THERMAL], [VISIBLE, THERMAL]])
def test_pairer_separates_clock_step_from_latency(stepped_cameras, step_s):
    frames = generate_frames(VISIBLE, 30, 9.1) + generate_frames(THERMAL, 8.7, 9, latency_s=0.6)
    frames = [
        replace(frame, stamp_ns=frame.stamp_ns + seconds_to_ns(step_s))
        if frame.camera in stepped_cameras and get_capture_time_s(frame) > 3
        else frame
        for frame in frames
    ]
    pairer, pairs = run_pairer(frames)
    assert_paired_by_capture_time(pairs, frames[-20:])
    assert pairer.offset_ns == pytest.approx(0 if VISIBLE in stepped_cameras else seconds_to_ns(step_s), abs=1000)


def test_pairer_reports_latency_that_could_be_a_clock_offset():
    frames = generate_frames(VISIBLE, 30, clock_offset_s=-0.6) + generate_frames(THERMAL, 8.7, 4.9)
    (warning,) = run_pairer(frames)[0].warnings.values()
    assert warning.startswith("visible frames arrive 0.600 s after thermal frames")
    assert warning.endswith("set sync.offset_s to 0.600")
    assert not run_pairer(frames, clock="stamps")[0].warnings
    pairer, pairs = run_pairer(frames, offset_s=0.6)
    assert not pairer.warnings and max(map(get_pairing_error_s, pairs)) < 0.017


GROUND_TEXTURE = (
    cv2.GaussianBlur(np.random.default_rng(0).normal(0, 600, (400, 900)).astype(np.float32), (0, 0), 4) + 128
)
TRAJECTORIES = {
    "aperiodic": lambda t: (40 * np.sin(t / 1.3) + 12 * np.sin(2.1 * t), 15 * np.sin(1.7 * t + 1)),
    "sinusoidal": lambda t: (25 * np.sin(np.pi * t), 0),
    "constant_velocity": lambda t: (20 * t, 0),
    "static": lambda t: (0, 0),
}


def render_view(camera, trajectory, time_s, quarter_turns=0):
    """Render the 160 x 120 image that `camera` captures of GROUND_TEXTURE at `time_s` along `trajectory`."""
    x, y = np.add(TRAJECTORIES[trajectory](time_s), (300.0, 200.0))
    noise = np.random.default_rng(seconds_to_ns(time_s)).normal(0, 2, (120, 160))
    if camera is VISIBLE:
        grey = cv2.getRectSubPix(GROUND_TEXTURE, (160, 120), (x, y)) + noise
        return np.dstack([grey.clip(0, 255).astype(np.uint8)] * 3)
    thermal_intensity = cv2.resize(cv2.getRectSubPix(GROUND_TEXTURE, (100, 75), (x, y)), (160, 120))
    return np.rot90((30000 - 6 * (thermal_intensity + noise)).astype(np.uint16), quarter_turns).copy()


def run_moving_cameras(trajectory, thermal_hz=8.7, quarter_turns=0, **visible_timing):
    """Run the pairer for 11 s on rendered frames, with the preprocessor reporting image motion to it.

    `visible_timing` holds the timing arguments of `generate_frames` for the visible camera.
    """
    thermal = generate_frames(
        THERMAL, thermal_hz, 11, render=partial(render_view, THERMAL, trajectory, quarter_turns=quarter_turns)
    )
    on_pair = partial(Preprocessor().process_pair, settings=Settings())
    return run_pairer(
        generate_frames(VISIBLE, 30, 11.1, render=partial(render_view, VISIBLE, trajectory), **visible_timing)
        + thermal,
        on_pair,
    )


@pytest.mark.parametrize(
    ("trajectory", "thermal_hz", "quarter_turns", "clock_offset_s", "latency_s"),
    [
        ("aperiodic", 8.7, 0, -0.6, 0),  # usb_cam's early stamps
        ("aperiodic", 30, 0, -0.15, 0),  # too small to distinguish from latency
        ("aperiodic", 30, 0, 1.0, 1.0),  # a network camera, stamped on arrival
        ("aperiodic", 8.7, 0, -0.9, -0.9),
        ("aperiodic", 30, 0, 0, 0.5),  # correct stamps with high latency
        ("aperiodic", 8.7, 1, 0.4, 0.4),
        ("sinusoidal", 30, 0, 0.6, 0.6),
    ],
)
def test_motion_estimate_corrects_offset_within_ten_seconds(
    trajectory, thermal_hz, quarter_turns, clock_offset_s, latency_s
):
    _, emit_times_ns = run_moving_cameras(
        trajectory, thermal_hz, quarter_turns, clock_offset_s=clock_offset_s, latency_s=latency_s
    )
    converged_pairs = [
        pair for pair, emit_time_ns in emit_times_ns.items() if seconds_to_ns(9) < emit_time_ns < seconds_to_ns(10)
    ]
    assert len(converged_pairs) >= 0.9 * thermal_hz
    assert max(map(get_pairing_error_s, converged_pairs)) < 1 / 30 + 1e-6


def run_with_exact_motion(frames, trajectory):
    """Run an `every_thermal` pairer on `frames`, reporting the motion along `trajectory` without rendering images."""
    pairer, pairs, positions = Pairer(SyncSettings(), every_thermal=True), [], {}
    for arrived_frame in sorted(frames, key=lambda frame: frame.arrival_ns):
        for pair in pairer.add(arrived_frame):
            pairs.append(pair)
            samples = []
            for frame in filter(None, (pair.visible, None if pair.is_thermal_repeat else pair.thermal)):
                position = np.array(TRAJECTORIES[trajectory](get_capture_time_s(frame)), float)
                motion = np.eye(3)
                motion[:2, 2] = positions.get(frame.camera, position) - position
                positions[frame.camera] = position
                samples.append(MotionSample(frame.camera, motion, (160, 120)))
            if pair.motion_samples:
                pair.motion_samples.set_result(tuple(samples))
    return pairer, pairs + pairer.flush()


@pytest.mark.parametrize("camera", Camera)
@pytest.mark.parametrize(
    ("trajectory", "clock_offset_s", "latency_s"),
    [
        ("aperiodic", 0, 0.6),
        ("aperiodic", 0, 3),
        ("aperiodic", 0, 4.5),
        ("aperiodic", 0.6, 0),
        ("aperiodic", -0.9, 0),
        ("aperiodic", 1.9, 0),
        ("aperiodic", -0.7, 0.8),
        ("aperiodic", 3, 0),
        ("sinusoidal", 0, 1.9),
        ("sinusoidal", 1.2, 0),
    ],
)
def test_motion_estimate_distinguishes_clock_offset_from_latency(camera, trajectory, clock_offset_s, latency_s):
    timing = {camera: {"clock_offset_s": clock_offset_s, "latency_s": latency_s}, camera.other: {}}
    thermal = generate_frames(THERMAL, 8.7, 20, **timing[THERMAL])
    pairer, pairs = run_with_exact_motion(generate_frames(VISIBLE, 30, 20.1, **timing[VISIBLE]) + thermal, trajectory)
    assert_paired_by_capture_time(pairs, thermal[-40:], max_error_s=0.05)
    expected_offset_ns = seconds_to_ns(clock_offset_s if camera is THERMAL else -clock_offset_s)
    assert pairer.offset_ns == pytest.approx(expected_offset_ns, abs=seconds_to_ns(0.02))
    assert bool(pairer.warnings) == bool(clock_offset_s) and "latency" not in pairer.warnings


@pytest.mark.parametrize("trajectory", TRAJECTORIES)
def test_motion_estimate_keeps_zero_offset_for_correct_stamps(trajectory):
    pairer, emit_times_ns = run_moving_cameras(trajectory)
    assert (len(emit_times_ns), pairer.offset_ns, pairer.warnings) == (96, 0, {})
