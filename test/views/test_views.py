"""Tests of the operator view, its overlays, its JPEG encoding and the panel."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from misfit_ros.alignment.result import Alignment
from misfit_ros.coverage import CoverageSnapshot
from misfit_ros.detection import get_score_threshold
from misfit_ros.frames import CameraState, get_image_size
from misfit_ros.fusion import FusionOutput
from misfit_ros.geolocation import Bearing, GeoPosition
from misfit_ros.hot_spots import HotSpot
from misfit_ros.pipeline import Result
from misfit_ros.settings import Settings
from misfit_ros.settings.view import VIEW_MODES, ViewSettings
from misfit_ros.views import labels, list_warnings, radio_jpeg, render, render_panel
from misfit_ros.views.crops import encode_alert_jpeg, render_crop_strip
from misfit_ros.views.labels import format_label
from misfit_ros.views.rings import RING_COLOUR, VISIBLE_ONLY_RING_COLOUR
from misfit_ros.views.text import AMBER, BLACK, WHITE, _render_text_box

NO_OVERLAYS = ViewSettings(rings=False, outline=False)
VISIBLE_COLOUR, FUSED_COLOUR = (40, 120, 60), (90, 90, 200)
RADIOMETRIC_SETTINGS = Settings().apply_changes({"thermal.celsius_per_count": 0.1})


class CentredAlignment(Alignment):
    """Alignment that maps the thermal image to the centre of the visible image at a scale of 1."""

    def to_thermal(self, points):
        return points - np.subtract(self.visible_size, self.thermal_size) / 2

    def to_visible(self, points):
        return points + np.subtract(self.visible_size, self.thermal_size) / 2


def make_hot_spot(x, y, track_id=1, size=(8, 12), sensor="thermal"):
    box = x - size[0] // 2, y - size[1] // 2, x + size[0] // 2, y + size[1] // 2
    return HotSpot(track_id, x, y, *box, 0.9, 27.0, x - 160, y - 112, size, sensor=sensor)


def get_box_pixels(image, hot_spot):
    return image[max(hot_spot.top, 0) : max(hot_spot.bottom + 1, 0), max(hot_spot.left, 0) : max(hot_spot.right + 1, 0)]


def make_result(*hot_spots, size=(640, 480), thermal_size=(320, 256), state="tracking", **changes):
    """Build a Result of uniform images, whose thermal image has level 60 except for one pixel of 250 at (100, 80)."""
    grey = np.full(thermal_size[::-1], 60, np.uint8)
    grey[80:81, 100:101] = 250
    visible, fused = (np.full((*size[::-1], 3), colour, np.uint8) for colour in (VISIBLE_COLOUR, FUSED_COLOUR))
    alignment = CentredAlignment(None, size, thermal_size, state=state)
    result = Result(
        stamp_ns=0, restart=False, pictured=True, polarity_inverted=False,
        visible=visible, thermal=grey.astype(np.uint16), thermal_grey=grey,
        visible_state=CameraState.LIVE, thermal_state=CameraState.LIVE, alignment=alignment,
        settings=Settings(), searched=True, hot_spots=hot_spots, candidates=(), glimpses=(),
        osd_track_ids=(), coverage=CoverageSnapshot(1, visible_frames=1), projection=None, not_located="",
        fusion=FusionOutput(fused, np.stack([np.full((6, 8), 0.9), np.full((6, 8), 0.1)])),
    )  # fmt: skip
    return replace(result, **changes)


def find_pixels(image, colour):
    """Return the N x 2 (x, y) coordinates of the pixels of `image` that equal `colour`."""
    return np.argwhere((image == colour).all(axis=2))[:, ::-1]


@pytest.mark.parametrize(
    ("mode", "size", "expected_colours"),
    [
        ("fused", (640, 480), [FUSED_COLOUR]),
        ("visible", (640, 480), [VISIBLE_COLOUR]),
        ("white_hot", (600, 480), [(60, 60, 60)]),
        ("black_hot", (600, 480), [(195, 195, 195)]),
        ("iron", (600, 480), [(85, 0, 134)]),
        ("side_by_side", (1240, 480), [VISIBLE_COLOUR, (60, 60, 60)]),
    ],
)
def test_render_shows_source_image_of_each_mode(mode, size, expected_colours):
    image = render(make_result(), replace(NO_OVERLAYS, mode=mode))
    assert get_image_size(image) == size
    assert [tuple(image[5, x]) for x in (5, -5)] == [expected_colours[0], expected_colours[-1]]


def test_attention_mode_uses_fixed_blue_to_red_scale():
    image = render(make_result(), replace(NO_OVERLAYS, mode="attention")).astype(int)
    (red, _, blue), (other_red, _, other_blue) = image[240, 320], image[240, 960]
    assert red > blue + 80
    assert other_blue > other_red + 60


def test_alignment_mode_alternates_cameras_in_overlap():
    image = render(make_result(), replace(NO_OVERLAYS, mode="alignment"))
    assert [tuple(image[210, x]) for x in (30, 90, 210, 270, 330)] == [
        VISIBLE_COLOUR,
        VISIBLE_COLOUR,
        VISIBLE_COLOUR,
        (60,) * 3,
        VISIBLE_COLOUR,
    ]


@pytest.mark.parametrize("mode", VIEW_MODES)
@pytest.mark.parametrize("sizes", [((640, 480), (320, 256)), ((33, 65), (641, 513)), ((2, 2), (1, 1))])
def test_render_accepts_any_size_and_does_not_mutate_result(mode, sizes):
    result = make_result(make_hot_spot(10, 10), make_hot_spot(-50, 900, 2), size=sizes[0], thermal_size=sizes[1])
    view = ViewSettings(mode=mode, isotherm="level")
    assert render(result, view).dtype == np.uint8
    assert max(render(result, view, 200).shape) <= 200
    assert (result.fused == FUSED_COLOUR).all()
    assert (result.visible == VISIBLE_COLOUR).all()


def test_ring_of_small_target_is_a_circle_clear_of_its_box():
    image = render(make_result(make_hot_spot(300, 200)), replace(NO_OVERLAYS, rings=True))
    ring_pixels = find_pixels(image[180:], RING_COLOUR) + np.array((0, 180))
    assert np.linalg.norm(ring_pixels - (300, 200), axis=1) == pytest.approx(16, abs=2)


def test_ring_of_near_person_follows_the_box():
    image = render(make_result(make_hot_spot(300, 250, size=(80, 300))), replace(NO_OVERLAYS, rings=True))
    side_offsets = np.abs(find_pixels(image[250:251], RING_COLOUR)[:, 0] - 300)
    assert len(side_offsets) >= 2
    assert (side_offsets > 45).all() and (side_offsets < 62).all()


def test_overlapping_rings_merge_into_one_outline():
    hot_spots = make_hot_spot(300, 200), make_hot_spot(320, 200, 2)
    image = render(make_result(*hot_spots), ViewSettings(outline=False))
    assert (image[196:205, 290:331] == FUSED_COLOUR).all()
    assert [
        len(find_pixels(image[200:201, columns], RING_COLOUR)) > 0 for columns in (np.s_[280:290], np.s_[331:341])
    ] == [True] * 2


@pytest.mark.parametrize("seed", range(12))
def test_marks_touch_no_box_and_text_stays_whole_in_a_crowd(seed, monkeypatch):
    rng, text_boxes = np.random.default_rng(seed), []
    draw_text_box = labels.draw_text_box

    def record_text_box(image, text, left, top, colour=WHITE, background=BLACK):
        text_boxes.append((_render_text_box(text, 1, colour, background), left, top))
        draw_text_box(image, text, left, top, colour, background)

    monkeypatch.setattr(labels, "draw_text_box", record_text_box)
    centres = [(30, 10), (160, 240), (-90, 300), (-95, 305), *rng.integers((0, 0), (640, 480), (14, 2)).tolist()]
    targets = [
        make_hot_spot(x, y, index + 1, (height // 4 * 2, height), ("thermal", "visible", "both")[index % 3])
        for index, ((x, y), height) in enumerate(zip(centres, rng.choice([4, 12, 40, 120], 18).tolist(), strict=True))
    ]
    candidates = tuple(make_hot_spot(spot.right + 8, spot.y, 0, (4, 4)) for spot in targets[4:10])
    result = make_result(*targets, candidates=candidates, state="unconfirmed")
    image = render(result, ViewSettings())
    for hot_spot in (*targets, *candidates):
        assert (get_box_pixels(image, hot_spot) == FUSED_COLOUR).all()
    assert len(text_boxes) >= 9
    coverage_counts = np.zeros(image.shape[:2], int)
    for tile, left, top in text_boxes:
        window = np.s_[top : top + tile.shape[0], left : left + tile.shape[1]]
        assert np.array_equal(image[window], tile)
        coverage_counts[window] += 1
    assert coverage_counts.max() == 1


def test_candidate_that_contains_a_hot_spot_does_not_erase_its_ring():
    result = make_result(make_hot_spot(300, 200))
    surrounded = replace(result, candidates=(make_hot_spot(305, 200, 0, (100, 100)),))
    assert np.array_equal(render(surrounded, ViewSettings()), render(result, ViewSettings()))


def test_warning_is_drawn_when_a_person_fills_the_image():
    image = render(make_result(make_hot_spot(320, 240, size=(640, 480)), state="lost"), ViewSettings())
    assert len(find_pixels(image, AMBER)) > 500


def test_radio_jpeg_keeps_the_colour_of_a_small_person():
    hot_spot, colour = make_hot_spot(960, 540, size=(10, 14)), (240, 240, 240)
    result = make_result(hot_spot, size=(1920, 1080), candidates=(make_hot_spot(985, 540, 0),))
    get_box_pixels(result.fused, hot_spot)[:] = colour
    marked, plain = (
        cv2.imdecode(np.frombuffer(radio_jpeg(result, view), np.uint8), cv2.IMREAD_COLOR)[222:228, 398:402].astype(int)
        for view in (ViewSettings(), NO_OVERLAYS)
    )
    assert plain.mean() > 200
    assert np.abs(marked - plain).mean() < 10


def test_visible_only_hot_spot_has_a_white_ring_and_none_in_a_pane_without_thermal():
    result = make_result(make_hot_spot(300, 200, sensor="visible"))
    image = render(result, ViewSettings(outline=False))
    assert len(find_pixels(image[182:219, 282:319], VISIBLE_ONLY_RING_COLOUR)) > 100
    assert not len(find_pixels(image, RING_COLOUR))
    without_thermal = replace(result, thermal_state=CameraState.LOST)
    assert (render(without_thermal, ViewSettings(mode="white_hot"))[60:] != 255).all()


@pytest.mark.parametrize(
    ("x", "thermal_state", "has_thermal_crop"),
    [(260, CameraState.LIVE, True), (60, CameraState.LIVE, False), (260, CameraState.LOST, False)],
)
def test_crop_of_visible_only_hot_spot_is_centred_in_visible_pixels(x, thermal_state, has_thermal_crop):
    hot_spot = make_hot_spot(x, 192, sensor="visible")
    if not has_thermal_crop:
        hot_spot = replace(hot_spot, thermal_size=(900, 900))
    result = make_result(hot_spot, thermal_state=thermal_state)
    get_box_pixels(result.visible, hot_spot)[:] = red = (255, 0, 0)
    visible, thermal, _ = np.hsplit(render_crop_strip(result, hot_spot, 192), 3)
    red_pixels = np.argwhere(np.abs(visible - np.array(red)).sum(axis=2) < 150)[:, ::-1]
    assert red_pixels.mean(axis=0) == pytest.approx((95.5, 95.5), abs=0.5)
    assert np.ptp(red_pixels, axis=0) + 1 == pytest.approx((18, 26), abs=1)
    assert (thermal[95, 95, 0] > 150) == has_thermal_crop
    alert = cv2.imdecode(np.frombuffer(encode_alert_jpeg(result, hot_spot), np.uint8), cv2.IMREAD_COLOR)
    assert get_image_size(alert) == (96 * (1 + has_thermal_crop), 96)
    assert alert[48, 48, ::-1] == pytest.approx(np.array(red), abs=25)


def test_rings_use_thermal_coordinates_in_thermal_modes():
    image = render(make_result(make_hot_spot(260, 192)), ViewSettings(mode="white_hot"))
    ring_pixels = find_pixels(image, RING_COLOUR)
    assert ring_pixels[ring_pixels[:, 1] == 150, 0].mean() == pytest.approx(100.5 * 600 / 320 - 0.5, abs=1)


def test_hot_spot_outside_image_gets_arrow_at_nearest_edge():
    image = render(make_result(make_hot_spot(900, 300)), replace(NO_OVERLAYS, rings=True))
    assert tuple(image[300, 630]) == RING_COLOUR


def test_render_draws_no_rings_when_disabled():
    assert (render(make_result(make_hot_spot(300, 200)), NO_OVERLAYS) == FUSED_COLOUR).all()


def test_outline_follows_border_of_thermal_field_of_view():
    outline_pixels = np.argwhere(
        (render(make_result(), replace(NO_OVERLAYS, outline=True)) != FUSED_COLOUR).any(axis=2)
    )[:, ::-1]
    assert np.abs((np.abs(outline_pixels - (319.5, 239.5)) - (160, 128)).max(axis=1)).max() < 3.5
    assert len(outline_pixels) > 1000


@pytest.mark.parametrize("max_side_px", [640, 333, 160, 90])
@pytest.mark.parametrize("isotherm", ["level", "celsius"])
def test_isotherm_preserves_single_pixel_at_any_output_size(isotherm, max_side_px):
    image = render(
        make_result(settings=RADIOMETRIC_SETTINGS),
        replace(NO_OVERLAYS, isotherm=isotherm, isotherm_celsius=24.0),
        max_side_px,
    )
    tinted_pixels = np.argwhere(image[..., 0] > 200)[:, ::-1]
    assert 0 < len(tinted_pixels) <= 9
    assert (tinted_pixels.mean(axis=0) + 0.5) * 640 / max_side_px == pytest.approx(
        (260.5, 192.5), abs=1000 / max_side_px
    )
    assert (
        render(
            make_result(settings=RADIOMETRIC_SETTINGS), replace(NO_OVERLAYS, isotherm="celsius", isotherm_celsius=26.0)
        )
        == FUSED_COLOUR
    ).all()


@pytest.mark.parametrize(
    ("changes", "isotherm", "expected_lines"),
    [
        ({}, "off", []),
        ({"state": "holding"}, "off", []),
        ({"state": "searching"}, "off", ["ALIGNMENT NOT LOCKED"]),
        ({"state": "unconfirmed"}, "off", ["ALIGNMENT UNCONFIRMED"]),
        ({"state": "lost"}, "off", ["ALIGNMENT LOST"]),
        ({"thermal_state": CameraState.FROZEN}, "celsius", ["THERMAL CAMERA FROZEN"]),
        ({"visible_state": CameraState.LOST}, "off", ["VISIBLE CAMERA LOST"]),
        ({"visible_state": CameraState.LOST, "coverage": CoverageSnapshot(1)}, "off", ["THERMAL ONLY"]),
        ({"thermal_state": CameraState.LOST}, "off", ["THERMAL CAMERA LOST", "THIS PICTURE WAS NOT SEARCHED"]),
        (
            {"thermal_state": CameraState.LOST, "coverage": CoverageSnapshot(), "visible_searched": True},
            "off",
            ["VISIBLE ONLY", "ONLY THE VISIBLE IMAGE WAS SEARCHED"],
        ),
        ({}, "celsius", ["NO ISOTHERM: UNITS NOT DECLARED"]),
    ],
)
def test_banner_lists_active_warnings(changes, isotherm, expected_lines):
    result, view = make_result(**changes), replace(NO_OVERLAYS, isotherm=isotherm)
    assert list_warnings(result, view) == expected_lines
    assert (len(find_pixels(render(result, view), AMBER)) > 500) == bool(expected_lines)


@pytest.mark.parametrize("limit_kb", [4, 20, 50, 150])
def test_radio_jpeg_of_noise_stays_within_byte_and_size_limits(limit_kb):
    noise = np.random.default_rng(0).integers(256, size=(1080, 1920, 3), dtype=np.uint8)
    jpeg = radio_jpeg(make_result(size=(1920, 1080), visible=noise), ViewSettings(mode="visible", jpeg_max_kb=limit_kb))
    assert 0.4 * 1000 * limit_kb < len(jpeg) <= 1000 * limit_kb
    assert max(cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR).shape) <= 800


def test_radio_jpeg_preserves_colours():
    jpeg = radio_jpeg(make_result(size=(1920, 1080)), NO_OVERLAYS)
    bgr = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR)
    assert get_image_size(bgr) == (800, 450)
    assert bgr[225, 400, ::-1] == pytest.approx(np.array(FUSED_COLOUR), abs=3)


def test_panel_has_expected_tile_layout():
    result = make_result(size=(641, 361))
    image = render_panel(
        result.visible, result.thermal_grey, result.fused, result.attention_visible, result.attention_thermal
    )
    assert get_image_size(image) == (1280, 360)
    assert [tuple(image[y, x]) for x, y in ((160, 90), (160, 270), (640, 180))] == [
        VISIBLE_COLOUR,
        (60, 60, 60),
        FUSED_COLOUR,
    ]
    assert image[90, 1120, 0] > image[270, 1120, 0] + 60


def test_glow_excludes_box_and_increases_with_score():
    def measure_glow(score, is_candidate):
        hot_spot = replace(make_hot_spot(200, 200), score=score)
        result = make_result(candidates=(hot_spot,)) if is_candidate else make_result(hot_spot)
        image = render(result, ViewSettings(outline=False)).astype(int)
        assert (get_box_pixels(image, hot_spot) == FUSED_COLOUR).all() and (result.fused == FUSED_COLOUR).all()
        return (image[200, 205:230, 0] - FUSED_COLOUR[0]).max() / (255 - FUSED_COLOUR[0])

    threshold = get_score_threshold(0.5)
    assert 0 < measure_glow(0.75 * threshold, True) < measure_glow(0.95 * threshold, True) < measure_glow(0.9, False)
    assert measure_glow(0.9, False) > 0.85


def test_label_gives_sensor_and_velocity_or_bearing():
    walker = replace(make_hot_spot(0, 0), place=GeoPosition(47, 11, 9, "terrain", speed_m_s=1.42, course_deg=350))
    distant = replace(make_hot_spot(0, 0, sensor="both"), bearing=Bearing(47, 11, 45.4, 6))
    assert [format_label(walker), format_label(distant)] == ["#1 IR  27 C  1.4 m/s N", "#1 IR+VIS  27 C  BRG 045"]
