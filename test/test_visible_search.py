"""The visible search, on generated ground with patches of clothing colour."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from scipy.special import logit

from misfit_ros.alignment import Aligner, Alignment, AlignmentState
from misfit_ros.detection import Detections
from misfit_ros.detection.colour_detector import THRESHOLD_EVIDENCE, ColourDetector
from misfit_ros.errors import ImageError, SettingsError
from misfit_ros.frames import Camera, Capture, Frame, Pair
from misfit_ros.geolocation.coordinates import EnuOrigin
from misfit_ros.geolocation.geolocator import Geolocator
from misfit_ros.pipeline import Pipeline
from misfit_ros.settings import Settings
from misfit_ros.training.clothing_scenes import render_scene

RED, BLUE, YELLOW = (200, 35, 40), (40, 80, 200), (240, 220, 30)
THRESHOLD = 0.58
HOME = EnuOrigin(47.0, 11.0)
NADIR = Capture(None, *HOME, height_m=60, yaw_deg=0, pitch_deg=-90, focal_length=1.0)


def make_ground(width=640, height=480):
    """Return grass and soil with sunlit and shaded patches."""
    rng = np.random.default_rng(0)
    soil, light = (
        cv2.resize(rng.random((height // 12, width // 12)), (width, height), interpolation=cv2.INTER_CUBIC)[..., None]
        for _ in range(2)
    )
    colours = (soil * (125, 105, 75) + (1 - soil) * (70, 110, 55)) * (0.5 + light)
    return (colours + rng.normal(0, 2, colours.shape)).clip(0, 255).astype(np.uint8)


GROUND = make_ground()


def paint(ground, *patches, radius=5):
    """Return a copy of `ground` with a blurred disc for each (x, y, colour) in `patches`."""
    image = ground.copy()
    for x, y, colour in patches:
        cv2.circle(image, (x, y), radius, colour, -1)
    return cv2.GaussianBlur(image, (0, 0), 0.8)


def detect(image, colours="", detector=None):
    return (detector or ColourDetector()).detect_clothing(image, THRESHOLD, colours)


@pytest.fixture(scope="module")
def shared_pipeline():
    return Pipeline.create({"model": "lut", "threads": 1, "device": "cpu", "alignment.mode": "off"})


@pytest.fixture
def pipeline(shared_pipeline):
    shared_pipeline.reset()
    return shared_pipeline


def script_thermal(pipeline, monkeypatch):
    """Return a function that processes a pair whose thermal detections are the given (x, y, score) rows."""

    def process(visible, rows, index):
        table = np.reshape(rows, (-1, 3)).astype(float)
        detections = Detections(table[:, :2], np.full((len(table), 2), 12.0), table[:, 2])
        monkeypatch.setattr(pipeline, "detect_people", lambda aligned: detections)
        return pipeline.process(visible, GROUND[..., 1], index * 10**8)

    return process


@pytest.mark.parametrize("radius", [3, 8, 35])
def test_detector_finds_clothing_of_any_plausible_size(radius):
    detections = detect(paint(GROUND, (301, 200, RED), radius=radius)[:479, :639])
    assert detections.centres == pytest.approx(np.array([(301, 200)]), abs=1.5)
    assert detections.sizes == pytest.approx(2 * radius + 1, abs=4)


def test_detector_ignores_flowers_sky_and_fringes_but_not_a_jacket_among_them():
    flowers = [(x, y, YELLOW) for x, y in np.random.default_rng(1).integers((0, 80), (640, 480), (60, 2)).tolist()]
    image = paint(GROUND, *flowers, radius=3)
    image[:50, :200], image[300:302, 400:470] = (150, 190, 245), (130, 90, 170)
    assert not len(detect(image).scores)
    assert detect(paint(image, (320, 40, RED))).centres == pytest.approx(np.array([(320, 40)]), abs=1.5)


def test_people_side_by_side_in_different_colours_are_both_found():
    detections = detect(paint(GROUND, (300, 200, (20, 170, 220)), (317, 200, (225, 140, 170)), radius=8))
    assert sorted(detections.centres[:, 0]) == pytest.approx([300, 317], abs=2)


def test_classifier_finds_more_drawn_people_than_colour_alone_with_fewer_false_alarms():
    counts = np.zeros((2, 2), int)
    for seed in range(10**6, 10**6 + 8):
        image, labels = render_scene(np.random.default_rng(seed), [make_ground(960, 720)])
        candidates = ColourDetector().find_candidates(image)
        colour_centres = candidates.centres[candidates.evidence >= THRESHOLD_EVIDENCE]
        for row, centres in zip(counts, (colour_centres, detect(image).centres), strict=True):
            person_ids = labels[tuple(centres.round().astype(int).T[::-1])]
            row += np.count_nonzero(np.unique(person_ids)), np.count_nonzero(person_ids == 0)
    (colour_found, colour_false_alarms), (found, false_alarms) = counts
    assert found > colour_found and false_alarms < colour_false_alarms / 2


@pytest.mark.parametrize("shape", [(1, 1, 3), (33, 500, 3), (480, 640, 3)])
def test_detector_finds_nothing_in_noise_of_any_size(shape):
    assert not len(detect(np.random.default_rng(0).integers(0, 256, shape, np.uint8)).scores)


def test_colour_that_was_common_earlier_in_the_flight_ranks_lower_but_is_still_found():
    image, detector, meadow = paint(GROUND, (100, 100, RED), (500, 300, BLUE)), ColourDetector(), GROUND.copy()
    meadow[240:] = RED
    for _ in range(3):
        detect(meadow, detector=detector)
    first, later = (dict(zip(each.centres[:, 0].round(-2), logit(each.scores), strict=True))
                    for each in (detect(image), detect(image, detector=detector)))  # fmt: skip
    assert later[100] < first[100] - 0.2 and later[500] == pytest.approx(first[500], abs=0.1)


@pytest.mark.parametrize(("name", "expected_x"), [("red", 100), ("blue", 500)])
def test_favoured_colour_ranks_first(name, expected_x):
    detections = detect(paint(GROUND, (100, 100, RED), (500, 300, BLUE)), name)
    assert len(detections.scores) == 2 and detections.centres[0, 0] == pytest.approx(expected_x, abs=2)


@pytest.mark.parametrize(
    "value", ["red, grey", " RED  Gray ", "Red and dark-grey.", "[red,gray]", ["Red", "gray"], "red;grey;red\u00a0"]
)
def test_colours_setting_accepts_what_users_type(value):
    assert Settings().apply_changes({"hot_spots.colours": value}).hot_spots.colours == "red, grey"


@pytest.mark.parametrize("value", ["red, ornage", "dark", 3, [["red"]]])
def test_colours_setting_rejects_other_values_and_lists_the_names(value):
    with pytest.raises(SettingsError, match="colours takes any of red, orange"):
        Settings().apply_changes({"hot_spots.colours": value})


def test_visible_only_photo_is_searched_geolocated_and_counted(pipeline):
    frame = Frame(Camera.VISIBLE, 0, 0, paint(GROUND, (480, 80, RED)).copy, capture=NADIR)
    result = pipeline.process_pair(Pair(frame, None, 0, is_still_photo=True, is_visible_only=True))
    (hot_spot,) = result.hot_spots
    assert (hot_spot.sensor, result.searched, result.visible_searched) == ("visible", False, True)
    offset_m = HOME.convert_to_enu(hot_spot.place.latitude_deg, hot_spot.place.longitude_deg)
    assert offset_m == pytest.approx((15, 15), abs=1) and result.projection is None
    assert np.ptp(result.visible_projection.compute_footprint(), axis=0) == pytest.approx((60, 45), abs=1)
    report = pipeline.record.finish()
    assert [report[key] for key in ("thermal_frames", "not_searched", "visible_searched")] == [0, [], 1]


def test_photo_is_searched_in_visible_when_its_thermal_image_is_unreadable(pipeline):
    def raise_image_error():
        raise ImageError("truncated")

    visible = Frame(Camera.VISIBLE, 0, 0, paint(GROUND, (480, 80, RED)).copy)
    result = pipeline.process_pair(
        Pair(visible, Frame(Camera.THERMAL, 0, 0, raise_image_error), 0, is_still_photo=True)
    )
    assert [round(hot_spot.x, -1) for hot_spot in result.hot_spots] == [480]
    assert (result.coverage.skipped_count, result.coverage.visible_searched) == (1, 1)


@pytest.mark.parametrize("speed_px", [4, 40])
def test_video_gives_one_track_for_each_patch_at_any_speed(pipeline, speed_px):
    ground, errors_px = paint(make_ground(800, 240), (300, 60, RED), (410, 180, BLUE)), {}
    for index in range(480 // speed_px if speed_px > 4 else 36):
        left = index * speed_px
        result = pipeline.process(ground[:, left : left + 320].copy(), None, index * 33_333_333)
        for hot_spot in result.hot_spots:
            error_px = abs(hot_spot.x + left - (300 if hot_spot.y < 120 else 410))
            errors_px[hot_spot.track_id] = max(errors_px.get(hot_spot.track_id, 0), error_px)
    assert len(errors_px) == 2 and max(errors_px.values()) < 4
    assert result.coverage.visible_searched == result.coverage.visible_frames == index + 1


def test_ranking_is_both_then_thermal_then_visible(pipeline, monkeypatch):
    process = script_thermal(pipeline, monkeypatch)
    hot_spots = process(
        paint(GROUND, (100, 100, RED), (500, 300, BLUE)), [(300, 50, 0.9), (502, 301, 0.6)], 0
    ).hot_spots
    assert [(hot_spot.sensor, hot_spot.track_id) for hot_spot in hot_spots] == [
        ("both", 2), ("thermal", 1), ("visible", 3)
    ]  # fmt: skip
    assert hot_spots[1].score == pytest.approx(0.9) and hot_spots[2].score < 0.6 * THRESHOLD


def test_thermal_track_continues_a_visible_id_and_keeps_it_when_they_separate(pipeline, monkeypatch):
    process, image = script_thermal(pipeline, monkeypatch), paint(GROUND, (100, 100, RED))
    results = [process(image, [(98 + 4 * index, 100, 0.9)] if index else [], index) for index in range(12)]
    assert [[(each.sensor, each.track_id) for each in results[index].hot_spots] for index in (0, 1, 11)] == [
        [("visible", 1)], [("both", 1)], [("thermal", 1), ("visible", 2)]
    ]  # fmt: skip


def compute_geolocation(geolocator, time_s=0):
    """Return the projections of a posed thermal camera that sees the central half of the visible image's width."""
    warp = replace(
        Aligner(Settings().alignment).get_held_alignment((1280, 1024), (640, 512)).warp, homography=np.diag([2.0, 2, 1])
    )
    alignment = Alignment(warp, (1280, 1024), (640, 512), state=AlignmentState.TRACKING)
    visible = Frame(Camera.VISIBLE, 0, 0, None)
    thermal = Frame(Camera.THERMAL, 0, 0, None, capture=replace(NADIR, focal_length=2.0))
    return geolocator.compute_projection(Pair(visible, thermal, time_s * 10**9), alignment, {})


def get_offset_m(geolocator, track_id):
    position = geolocator.get_target(track_id).position
    return HOME.convert_to_enu(position.latitude_deg, position.longitude_deg)


def test_ground_outside_the_thermal_view_is_geolocated():
    geolocator = Geolocator(Settings())
    geolocator.update_targets(compute_geolocation(geolocator).visible_projection, {1: (1199.5, 111.5)}, 0, False)
    assert get_offset_m(geolocator, 1) == pytest.approx(np.array([560, 400]) * 60 / 1280, abs=1)


def test_thermal_track_is_not_filed_under_a_visible_target():
    geolocator = Geolocator(Settings())
    geolocator.update_targets(compute_geolocation(geolocator).visible_projection, {1: (640, 512)}, 0, False)
    geolocator.update_targets(compute_geolocation(geolocator, 1).projection, {2: (320, 256)}, 10**9, False)
    assert [geolocator.get_target(track_id).target_id for track_id in (1, 2)] == [1, 2]


def test_retracted_track_leaves_no_observation():
    geolocator, states = Geolocator(Settings()), []
    for track_id, x in ((1, 320), (2, 340)):
        projection = compute_geolocation(geolocator, track_id).projection
        geolocator.update_targets(projection, {track_id: (x, 256)}, track_id * 10**9, False)
        states.append(geolocator.get_target(1))
    geolocator.remove_tracks([2])
    assert states[1] != states[0] == geolocator.get_target(1)
    geolocator.remove_tracks([1])
    geolocator.update_targets(compute_geolocation(geolocator, 3).projection, {3: (320, 256)}, 3 * 10**9, False)
    assert (geolocator.get_target(1).position, geolocator.get_target(3).target_id) == (None, 3)
