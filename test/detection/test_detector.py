"""Detection and tracking through the pipeline, on the generated flight and on real recordings."""

from collections import defaultdict
from dataclasses import replace

import cv2
import numpy as np
import pytest

from misfit_ros.datasets.labels import read_labelled_images
from misfit_ros.detection import PersonDetector, get_score_threshold
from misfit_ros.errors import WeightsError
from misfit_ros.evaluation.detections import evaluate_detector
from misfit_ros.imaging.tone_mapping import ToneMapper
from misfit_ros.inference.weights import get_shipped_path
from misfit_ros.pipeline import Pipeline
from misfit_ros.recordings import open_recording
from misfit_ros.recordings.bags.writer import BagWriter
from misfit_ros.recordings.flight import Flight, Mount
from misfit_ros.recordings.fusing import fuse_recording
from misfit_ros.settings import Settings
from misfit_ros.settings.thermal import ThermalSettings


def detect_hot_spots(pipeline, thermal, time_s=0.0, sensitivity=0.5):
    pipeline.change({"hot_spots.sensitivity": sensitivity})
    return pipeline.process(None, thermal, round(time_s * 1e9)).hot_spots


def render_grey(flight, time_s):
    return ToneMapper().map_image(flight.thermal(time_s), 0)


def get_thermal_positions(flight, time_s):
    return flight.map_to_thermal([(person.x, person.y) for person in flight.get_people(time_s)])


def get_track_ids_near(hot_spots, positions, within_px=4):
    return [[spot.track_id for spot in hot_spots if np.hypot(spot.x - x, spot.y - y) < within_px] for x, y in positions]


@pytest.mark.parametrize(
    ("flight", "rate_hz"),
    [
        (Flight(), 8.7),
        (Flight(seed=1, thermal_size=(640, 512), duration_s=4), 8.7),
        (Flight(seed=2, thermal_size=(160, 120)), 8.7),
        (Flight(seed=3, speed=4, duration_s=4, mount=Mount(fov_ratio=0.9, roll_deg=90)), 8.7),
        (Flight(seed=4, duration_s=16), 1),
    ],
    ids=["default", "640x512", "160x120", "fast and turned", "one frame a second"],
)
def test_each_person_in_the_generated_flight_gets_one_track(pipeline, flight, rate_hz):
    tracks, is_detected = defaultdict(set), []
    for time_s in np.arange(0, flight.duration_s, 1 / rate_hz):
        hot_spots = detect_hot_spots(pipeline, flight.thermal(time_s), time_s)
        positions = get_thermal_positions(flight, time_s)
        for person, track_ids in enumerate(get_track_ids_near(hot_spots, positions, flight.thermal_size[0] / 50)):
            tracks[person].update(track_ids)
            if (positions[person] > 8).all() and (positions[person] < np.array(flight.thermal_size) - 8).all():
                is_detected.append(len(track_ids) == 1)
    assert [len(track_ids) for track_ids in tracks.values()] == [1, 1, 1, 1]
    assert len(set.union(*tracks.values())) == 4
    assert np.mean(is_detected) > (0.9 if flight.mount.roll_deg == 90 else 0.95)  # lying on warm ground is harder


def test_hot_spots_have_visible_boxes_and_temperatures_if_units_are_declared():
    flight = Flight(
        visible_size=(960, 384), mount=Mount(fov_ratio=1, offset=(0, 0), roll_deg=0), thermal_size=(480, 192)
    )
    units = {"thermal.celsius_per_count": 0.01, "thermal.celsius_at_zero": -273.15}
    images = flight.visible(3), flight.thermal(3)
    without_units, with_units = (
        Pipeline.create({"model": "lut", "alignment.mode": "off", **changes}).process(*images, 0).hot_spots
        for changes in ({}, units)
    )
    assert [spot.temperature_c for spot in without_units] == [None] * 4
    assert [spot.score for spot in without_units] == sorted((spot.score for spot in without_units), reverse=True)
    for person, celsius in zip(flight.get_people(3), (27, 26, 27.5, 25.5), strict=True):
        (spot,) = (
            spot for spot in with_units if spot.left < person.x < spot.right and spot.top < person.y < spot.bottom
        )
        assert (spot.x, spot.y) == pytest.approx((person.x, person.y), abs=4)
        assert spot.bottom - spot.top == pytest.approx(26, rel=0.35)
        assert spot.temperature_c == pytest.approx(celsius, abs=0.5)


def test_only_later_overlapping_photos_share_track_ids(pipeline):
    def get_photo_ids(time_s, image, positions):
        hot_spots = pipeline.process(visible, image.copy(), time_s * 10**9, restart=True).hot_spots
        return get_track_ids_near([replace(spot, x=spot.thermal_x, y=spot.thermal_y) for spot in hot_spots], positions)

    visible = Flight().visible(3)
    flight, other = Flight(thermal_size=(640, 512)), Flight(thermal_size=(640, 512), seed=5)
    first = get_photo_ids(0, render_grey(flight, 3), get_thermal_positions(flight, 3))
    assert sorted(first) == [[1], [2], [3], [4]]
    assert get_photo_ids(1, render_grey(flight, 4)[::-1, ::-1], (639, 511) - get_thermal_positions(flight, 4)) == first
    assert min(get_photo_ids(2, render_grey(other, 3), get_thermal_positions(other, 3))) > [4]
    assert min(get_photo_ids(0, render_grey(flight, 3), get_thermal_positions(flight, 3))) > [8]  # time went back
    pipeline.reset()
    assert get_photo_ids(0, render_grey(flight, 3), get_thermal_positions(flight, 3)) == first


@pytest.mark.parametrize("shape", [(1, 1), (2, 300), (17, 5), (60, 80), (121, 163), (512, 640)])
def test_blank_and_noise_frames_have_no_detections_at_any_size(pipeline, shape):
    rng = np.random.default_rng(0)
    frames = [np.full(shape, level, np.uint8) for level in (0, 128, 255)]
    frames += [rng.normal(level, 4, shape).astype(np.uint8) for level in (40, 128)]
    assert [detect_hot_spots(pipeline, frame, index / 9) for index, frame in enumerate(frames)] == [()] * 5


def test_a_person_at_each_edge_of_an_odd_sized_frame_is_found(pipeline):
    flight = Flight()
    x, y = get_thermal_positions(flight, 3)[3].round().astype(int)
    corner = render_grey(flight, 3)[y - 8 : y + 59, x - 6 : x + 75]
    for image, position in ((corner, (6, 8)), (corner[::-1, ::-1], (74, 58))):
        pipeline.reset()
        assert get_track_ids_near(detect_hot_spots(pipeline, np.ascontiguousarray(image)), [position]) == [[1]]


def test_higher_sensitivity_finds_fainter_people(pipeline):
    grey, counts = render_grey(Flight(), 3), []
    for sensitivity in (0, 0.5, 1):
        count = 0
        for contrast in (1, 0.5, 0.25, 0.12):
            pipeline.reset()
            hot_spots = detect_hot_spots(
                pipeline, cv2.convertScaleAbs(grey, alpha=contrast, beta=20), sensitivity=sensitivity
            )
            count += sum(map(bool, get_track_ids_near(hot_spots, get_thermal_positions(Flight(), 3))))
        counts.append(count)
    assert counts[0] < counts[1] < counts[2]


def test_detector_rejects_fusion_weights():
    with pytest.raises(WeightsError, match="spot_scorer"):
        PersonDetector(str(get_shipped_path("lut")))


@pytest.mark.parametrize(
    ("name", "min_recall_percent", "max_false_alarms"), [("wisard_rock", 85, 2), ("hit_uav/test", 80, 4)]
)
def test_recall_and_false_alarms_on_real_flights(data, name, min_recall_percent, max_false_alarms):
    metrics, _ = evaluate_detector(read_labelled_images(data / name, ThermalSettings()), Settings())
    threshold = get_score_threshold(0.5)
    has_detection = np.concatenate(
        [inside[detections.scores >= threshold].any(axis=0) for detections, _, inside in metrics.frames]
    )
    matched_percent, false_alarms = metrics.compute_operating_point(threshold)
    assert 100 * has_detection.mean() >= min_recall_percent and false_alarms <= max_false_alarms
    assert matched_percent >= 80


def test_repeated_thermal_frame_is_motion_compensated_and_keeps_its_tracks(tmp_path):
    flight, tracks, errors_px = Flight(duration_s=1.5, speed=4), defaultdict(set), []
    with BagWriter(tmp_path / "bag") as bag:
        for frame in flight.frames():
            bag.write_frame(frame)
    pipeline = Pipeline.create({"model": "lut", "sync.policy": "latest"})
    for pair, result in fuse_recording(open_recording([tmp_path / "bag"], pipeline.settings), pipeline):
        visible_s, thermal_s = (
            flight.stamp_to_time_s(pair.visible.stamp_ns),
            flight.stamp_to_time_s(pair.thermal.stamp_ns),
        )
        positions = np.array([(person.x, person.y) for person in flight.get_people(visible_s)])
        errors_px.append(
            np.abs(result.alignment.to_thermal(positions) - flight.map_to_thermal(positions, visible_s, thermal_s))
        )
        for person, track_ids in enumerate(get_track_ids_near(result.hot_spots, positions, 12)):
            tracks[person].update(track_ids)
    assert len(errors_px) == 45
    assert np.max(errors_px) < 1.5
    assert [len(track_ids) for track_ids in tracks.values()] == [1, 1, 1, 1]
