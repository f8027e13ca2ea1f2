"""Detection in difficult cases: extreme sizes, crowds, hot neighbours, black-hot cameras and on-screen text."""

import cv2
import numpy as np
import pytest

from misfit_ros.detection import Detections, get_score_threshold
from misfit_ros.detection.sunlight import MAX_PENALTY, penalize_sunlit_detections
from misfit_ros.frames import Capture
from misfit_ros.imaging.tone_mapping import ToneMapper
from misfit_ros.pipeline import Pipeline
from misfit_ros.recordings.flight import Flight
from misfit_ros.views import list_warnings

FLIGHT = Flight(thermal_size=(640, 512))
SCENE = ToneMapper().map_image(FLIGHT.thermal(3), 0)
PEOPLE = FLIGHT.map_to_thermal([(person.x, person.y) for person in FLIGHT.get_people(3)])


def render_ground(level=80, deviation=8, size=(640, 512)):
    texture = cv2.GaussianBlur(np.random.default_rng(0).standard_normal(size[::-1], np.float32), (0, 0), 5)
    return level + deviation * texture / texture.std()


def draw_people(image, positions, level=230, axes=(2, 5)):
    alpha = np.zeros_like(image)
    for x, y in positions:
        cv2.ellipse(alpha, (round(x), round(y)), axes, 0, 0, 360, 1, -1)
    return image + cv2.GaussianBlur(alpha, (0, 0), 0.7) * (level - image)


def draw_standing_person(image, x, y, height, level=225):
    """Draw a person of `height` pixels with a head, coat, hands and legs into `image`, centred on (x, y)."""
    alpha = np.zeros((1280, 512), np.float32)
    cv2.circle(alpha, (256, 95), 80, 1, -1)
    cv2.line(alpha, (256, 300), (256, 600), 0.7, 250)
    for side in (-1, 1):
        cv2.line(alpha, (256 + 130 * side, 250), (256 + 190 * side, 640), 0.7, 85)
        cv2.circle(alpha, (256 + 195 * side, 700), 42, 1, -1)
        cv2.line(alpha, (256 + 60 * side, 680), (256 + 85 * side, 1215), 0.85, 120)
    alpha = cv2.resize(alpha, (round(0.4 * height), height), interpolation=cv2.INTER_AREA)
    window = image[y - height // 2 :, x - alpha.shape[1] // 2 :][: len(alpha), : alpha.shape[1]]
    window += alpha * (level - window)
    return image


def count_hot_spots_near(hot_spots, positions, within_px=5):
    """Count the hot spots within `within_px` of each position."""
    return [sum(np.hypot(s.thermal_x - x, s.thermal_y - y) < within_px for s in hot_spots) for x, y in positions]


def detect_hot_spots(pipeline, image, stamp_ns=0):
    return pipeline.process(None, image.clip(0, 255).astype(np.uint8), stamp_ns).hot_spots


@pytest.mark.parametrize("height", [12, 25, 50, 100, 190, 300])
def test_a_person_of_any_size_gets_one_hot_spot(pipeline, height):
    (spot,) = detect_hot_spots(pipeline, draw_standing_person(render_ground(), 300, 250, height))
    assert (spot.thermal_x, spot.thermal_y) == pytest.approx((300, 250), abs=2 + height / 8)
    assert spot.thermal_size[1] == pytest.approx(height, abs=5 + height / 4)


@pytest.mark.parametrize("size", [(640, 512), (1280, 1024)])
def test_a_person_of_four_pixels_is_found(pipeline, size):
    assert count_hot_spots_near(
        detect_hot_spots(pipeline, draw_people(render_ground(size=size), [(300, 250)], 250, (1, 2))), [(300, 250)]
    ) == [1]


def test_each_person_in_a_dense_crowd_gets_one_hot_spot(pipeline):
    positions = [(150 + 16 * column, 120 + 16 * row) for column in range(10) for row in range(6)]
    assert (
        count_hot_spots_near(detect_hot_spots(pipeline, draw_people(render_ground(), positions)), positions) == [1] * 60
    )


@pytest.mark.parametrize("gap_px", [4, 10])
def test_a_person_beside_a_hotter_vehicle_is_found(pipeline, gap_px):
    image = draw_standing_person(render_ground(), 300, 250, 20, 210)
    image[238:262, 304 + gap_px : 354 + gap_px] = 250
    assert count_hot_spots_near(detect_hot_spots(pipeline, cv2.GaussianBlur(image, (0, 0), 0.7)), [(300, 250)]) == [1]


def test_a_person_who_is_cooler_than_hot_ground_is_found(pipeline):
    assert count_hot_spots_near(
        detect_hot_spots(pipeline, draw_standing_person(render_ground(205, 4), 300, 250, 22, 90)), [(300, 250)]
    ) == [1]


@pytest.mark.parametrize("fire_fraction", [0.3, 0.7])
def test_a_person_beside_a_fire_is_found(pipeline, fire_fraction):
    celsius = draw_people(render_ground(12, 1.5), [(540, 250)], 30)
    celsius[:, : int(640 * fire_fraction)] = render_ground(250, 40)[:, : int(640 * fire_fraction)]
    raw = (100 * (celsius + 273.15 + np.random.default_rng(1).normal(0, 0.05, celsius.shape))).astype(np.uint16)
    assert count_hot_spots_near(pipeline.process(None, raw, 0).hot_spots, [(540, 250)]) == [1]


def test_upsampled_image_gives_the_same_detections(pipeline):
    hot_spots = detect_hot_spots(pipeline, cv2.resize(SCENE, (1280, 1024), interpolation=cv2.INTER_CUBIC))
    assert (count_hot_spots_near(hot_spots, 2 * PEOPLE, 10), len(hot_spots)) == ([1] * 4, 4)


def test_black_hot_is_detected_reported_and_overridable(pipeline):
    result = pipeline.process(None, ~SCENE, 0)
    assert np.array_equal(result.thermal_grey, SCENE) and count_hot_spots_near(result.hot_spots, PEOPLE) == [1] * 4
    assert "THERMAL TAKEN AS BLACK-HOT" in list_warnings(result, result.settings.view)
    switched = [pipeline.process(None, np.roll(SCENE, index, 0), index * 10**8) for index in range(1, 12)]
    assert all(
        count_hot_spots_near(output.hot_spots, np.add(PEOPLE, (0, index)))[0]
        for index, output in enumerate(switched, 1)
    )
    assert not switched[-1].polarity_inverted
    pipeline.change({"thermal.polarity": "black_hot"})
    assert np.array_equal(pipeline.process(None, SCENE, 2 * 10**9).thermal_grey, ~SCENE)


@pytest.mark.parametrize("level", [30, 70, 200])
def test_long_empty_sequence_is_not_classified_as_black_hot(pipeline, level):
    rng = np.random.default_rng(level)
    frames = (rng.normal(level, 1.5, (128, 160)).astype(np.uint8) for _ in range(20))
    assert not any(pipeline.process(None, frame, index * 10**9).polarity_inverted for index, frame in enumerate(frames))


def test_osd_text_and_crosshair_over_moving_ground_leave_no_tracks(pipeline):
    terrain, tracks = draw_people(render_ground(size=(800, 512)), [(400, 300)]).astype(np.uint8), {}
    for index in range(12):
        image = cv2.drawMarker(terrain[:, 5 * index : 5 * index + 640].copy(), (320, 256), 255, cv2.MARKER_CROSS, 20, 2)
        for text, position in (("1x", (12, 24)), ("N", (310, 24)), ("21.4C", (340, 244)), ("H 60.2m", (12, 500))):
            cv2.putText(image, text, position, cv2.FONT_HERSHEY_SIMPLEX, 0.55, 255, 2, cv2.LINE_AA)
        result = pipeline.process(None, image, index * 10**8)
        tracks |= {spot.track_id: round(spot.thermal_y, -1) for spot in result.hot_spots}
        tracks = {track_id: y for track_id, y in tracks.items() if track_id not in result.osd_track_ids}
    assert list(tracks.values()) == [300]


@pytest.mark.parametrize(
    ("scene", "score_ratio"), [("sunlit", 1 - MAX_PENALTY), ("canopy", 1), ("night", 1), ("smoke", 1)]
)
def test_sunlight_penalty_applies_only_to_sunlit_detections(scene, score_ratio):
    terrain = render_ground(100, 25)
    thermal = draw_people(terrain, [(300, 250), (322, 260)], axes=(5, 5))
    luma_by_scene = {
        "sunlit": thermal,
        "canopy": draw_people(thermal, [(300, 250)], 70, (5, 5)),
        "night": thermal / 8,
        "smoke": thermal * 0 + 170,
    }
    detections = Detections(np.array([[300.0, 250]]), np.array([[11.0, 11]]), np.array([0.8]))
    visible = np.dstack([luma_by_scene[scene].astype(np.uint8)] * 3)
    assert penalize_sunlit_detections(
        detections, thermal.astype(np.uint8), visible, np.asarray
    ).scores == pytest.approx([0.8 * score_ratio])


@pytest.mark.parametrize(("range_m", "is_demoted"), [(None, False), (50, False), (250, True)])
def test_detection_too_large_in_metres_is_reported_with_the_lowest_score(range_m, is_demoted):
    pipeline = Pipeline.create({"model": "lut", "ground.thermal_fov_deg": 40})
    capture = Capture(latitude_deg=46, longitude_deg=8, height_m=250, yaw_deg=10, pitch_deg=-90, range_m=range_m)
    image = draw_standing_person(render_ground(), 320, 256, 30).astype(np.uint8)  # 1.7 m at 50 m, and 8.5 m at 250 m
    result = pipeline.process(None, image, 0, capture=capture)
    (hot_spot,) = result.hot_spots
    assert (hot_spot.score == pytest.approx(get_score_threshold(0.5))) == is_demoted
    assert hot_spot.size_m == (range_m and pytest.approx(range_m * 0.034, rel=0.3))
