"""Tests of geolocation geometry and error radii against an independent pinhole projection."""

import math
import os
from dataclasses import replace
from datetime import datetime, timedelta

import numpy as np
import pytest

from misfit_ros.alignment import Aligner
from misfit_ros.errors import SettingsError
from misfit_ros.frames import Camera, Capture, Frame, Pair
from misfit_ros.geolocation import Geolocator
from misfit_ros.geolocation.attitude import (
    compute_euler_angles,
    compute_optical_axes,
    convert_matrix_to_quaternion,
    convert_quaternion_to_matrix,
)
from misfit_ros.geolocation.coordinates import EnuOrigin
from misfit_ros.settings import Settings

HOME = EnuOrigin(47.0, 11.0)
SIZE, CENTRE = (640, 512), (319.5, 255.5)
UNALIGNED = Aligner(Settings().alignment).get_held_alignment(SIZE, SIZE)


def make_capture(east_m=0.0, north_m=0.0, **fields):
    """Return a Capture at an offset from HOME. By default the camera is 60 m high and points straight down."""
    position = HOME.convert_to_geodetic(np.array([east_m, north_m])).tolist()
    return Capture(
        fields.pop("time", None),
        *position,
        **{"height_m": 60, "yaw_deg": 0, "pitch_deg": -90, "focal_length": 1.5} | fields,
    )


def project_point(east, north, up, yaw_deg, pitch_deg, roll_deg=0.0, focal_length=1.5):
    """Return the pixel of a point that is `east`, `north` and `up` metres from a pinhole camera."""
    yaw, pitch, roll = np.radians([yaw_deg, pitch_deg, roll_deg])
    right, forward = east * math.cos(yaw) - north * math.sin(yaw), east * math.sin(yaw) + north * math.cos(yaw)
    depth, down = forward * math.cos(pitch) + up * math.sin(pitch), forward * math.sin(pitch) - up * math.cos(pitch)
    offset_px = complex(right, down) * np.exp(-1j * roll) * focal_length * SIZE[0] / depth
    return CENTRE[0] + offset_px.real, CENTRE[1] + offset_px.imag


def compute_projection(geolocator, capture, time_s=0.0, is_photo=False):
    stamp_ns = round(time_s * 1e9)
    pair = Pair(
        None, Frame(Camera.THERMAL, stamp_ns, stamp_ns, None, capture=capture), stamp_ns, is_still_photo=is_photo
    )
    return geolocator.compute_projection(pair, UNALIGNED, {})


def observe_tracks(geolocator, capture, pixels, time_s=0.0, is_photo=False):
    """Geolocate one frame's track `pixels`, and return each (target ID, position), or the reason for failure."""
    result = compute_projection(geolocator, capture, time_s, is_photo)
    if result.projection:
        geolocator.update_targets(result.projection, pixels, round(time_s * 1e9), is_photo)
    return result.failure_reason or [geolocator.get_target(track_id)[:2] for track_id in pixels]


def geolocate_target(capture, pixel=CENTRE, **ground):
    """Return the TargetState of one pixel from a new Geolocator with `ground` settings."""
    observe_tracks(geolocator := Geolocator(Settings().apply_changes({"ground": ground})), capture, {1: pixel})
    return geolocator.get_target(1)


def geolocate_pixel(capture, pixel=CENTRE, **ground):
    """Return the position of one pixel from a new Geolocator with `ground` settings, or the reason for failure."""
    result = observe_tracks(Geolocator(Settings().apply_changes({"ground": ground})), capture, {1: pixel})
    return result if isinstance(result, str) else result[0][1]


def get_offset_m(position):
    """Return `position` in metres east and north of HOME."""
    return HOME.convert_to_enu(position.latitude_deg, position.longitude_deg)


@pytest.mark.parametrize("angles", [(90, -45, 0), (-231, -60, 10), (30, -90, 180), (200, -89.9, -5)])
def test_geolocation_inverts_pinhole_projection(angles):
    pose = dict(zip(("yaw_deg", "pitch_deg", "roll_deg"), angles, strict=True))
    forward = compute_optical_axes(*angles)[:, 2]
    point = 60 * forward[:2] / -forward[2] + (7, -9)
    assert get_offset_m(geolocate_pixel(make_capture(**pose), project_point(*point, -60, *angles))) == pytest.approx(
        point, abs=0.01
    )
    axes = convert_quaternion_to_matrix(*convert_matrix_to_quaternion(compute_optical_axes(*angles)))
    assert compute_optical_axes(*compute_euler_angles(axes)) == pytest.approx(compute_optical_axes(*angles), abs=1e-4)


def test_rangefinder_takes_precedence_and_error_grows_towards_horizon():
    rangefinder_position = geolocate_pixel(make_capture(yaw_deg=90, pitch_deg=-45, range_m=100 * 2**0.5))
    assert (rangefinder_position.method, get_offset_m(rangefinder_position)) == (
        "rangefinder",
        pytest.approx([100, 0], abs=0.01),
    )
    errors_m = [geolocate_pixel(make_capture(pitch_deg=pitch)).error_m for pitch in (-90, -60, -30, -12)]
    assert errors_m == sorted(errors_m) and errors_m[0] < 8 and errors_m[-1] > 100


@pytest.mark.parametrize(
    ("fields", "missing_input"),
    [
        ({"height_m": 0}, "height"),
        ({"height_m": -20}, "height"),
        ({"focal_length": None}, "focal length"),
        ({"pitch_deg": None}, "attitude"),
        ({"pitch_deg": 0, "roll_deg": 0}, "attitude"),
    ],
)
def test_geolocator_names_missing_input_instead_of_position(fields, missing_input):
    assert missing_input in geolocate_pixel(make_capture(**fields))


def test_rays_near_or_above_horizon_have_no_position():
    assert [geolocate_pixel(make_capture(pitch_deg=-15), (320, row)) is None for row in (0, 150, 400)] == [
        True,
        True,
        False,
    ]


def test_typical_focal_length_is_exact_at_centre_and_within_error_at_edge():
    estimated = make_capture(
        focal_length=None, typical_focal_length=1.45, yaw_deg=90, pitch_deg=-45, range_m=60 * 2**0.5
    )
    assert get_offset_m(geolocate_pixel(estimated)) == pytest.approx([60, 0], abs=0.01)
    edge = geolocate_pixel(estimated, project_point(60, 33, -60, 90, -45, focal_length=1.17))
    assert 5 < np.linalg.norm(get_offset_m(edge) - (60, 33)) < edge.error_m


def test_field_of_view_setting_replaces_missing_focal_length():
    position = geolocate_pixel(make_capture(focal_length=None), (639.5, 255.5), thermal_fov_deg=90)
    assert get_offset_m(position) == pytest.approx([60, 0], abs=0.01)


def test_opposite_pass_merges_into_target_and_reduces_error():
    geolocator = Geolocator(Settings())
    ((_, first),) = observe_tracks(geolocator, make_capture(0, -60, pitch_deg=-45, height_m=62), {1: CENTRE})
    ((target_id, merged),) = observe_tracks(
        geolocator, make_capture(0, 60, yaw_deg=180, pitch_deg=-45, height_m=62), {2: CENTRE}, 60
    )
    assert target_id == 1 and merged.error_m < 0.7 * first.error_m
    assert (get_offset_m(first)[1], get_offset_m(merged)[1]) == pytest.approx((2, 0), abs=0.1)


def test_tracks_in_same_frame_get_distinct_targets():
    geolocator, adjacent_pixel = Geolocator(Settings()), (CENTRE[0] + 16, CENTRE[1])
    steps = (
        {1: CENTRE},
        {2: adjacent_pixel},
        {1: CENTRE, 2: adjacent_pixel},
        {3: adjacent_pixel, 4: CENTRE, 5: (325, 250)},
    )
    target_ids = [
        [target_id for target_id, _ in observe_tracks(geolocator, make_capture(), step, i)]
        for i, step in enumerate(steps)
    ]
    assert target_ids == [[1], [1], [1, 2], [2, 1, 5]]


def test_position_follows_moving_target():
    geolocator = Geolocator(Settings())
    for step in range(100):
        ((_, position),) = observe_tracks(
            geolocator, make_capture(), {1: project_point(0.15 * step - 10, 0, -60, 0, -90)}, step / 10
        )
    assert get_offset_m(position) == pytest.approx([4.85, 0], abs=1.2)


@pytest.fixture
def slope_dem_path(tmp_path):
    """Write a 600 m square UTM GeoTIFF that is 1,000 m high at HOME and rises eastward at 0.5, and return its path."""
    rasterio, warp = pytest.importorskip("rasterio"), pytest.importorskip("rasterio.warp")
    (x,), (y,) = warp.transform("EPSG:4326", "EPSG:32632", [HOME[1]], [HOME[0]])
    grid = rasterio.transform.from_origin(x - 300, y + 300, 5, 5)
    with rasterio.open(tmp_path / "dem.tif", "w", "GTiff", 120, 120, 1, "EPSG:32632", grid, "float32") as file:
        file.write(np.tile(1000 + 0.5 * (5 * np.arange(120) - 297.5), (120, 1)), 1)
    return str(tmp_path / "dem.tif")


def test_elevation_model_locates_target_on_slope(slope_dem_path):
    oblique = make_capture(yaw_deg=90, pitch_deg=-45, altitude_m=1060)
    declared, estimated = (
        geolocate_pixel(oblique, terrain=slope_dem_path, takeoff_elevation_m=elevation_m) for elevation_m in (1000, 0)
    )
    assert [get_offset_m(declared), get_offset_m(estimated)] == [pytest.approx([40, 0], abs=0.3)] * 2
    assert declared.method == "terrain" and declared.error_m < 9 and estimated.error_m > 30
    assert (
        geolocate_pixel(make_capture(5000, 0), terrain=slope_dem_path, takeoff_elevation_m=1000).method
        == "level ground"
    )


def test_one_range_reading_calibrates_takeoff_elevation(slope_dem_path):
    geolocator, biased_capture = (
        Geolocator(Settings().apply_changes({"ground.terrain": slope_dem_path})),
        make_capture(altitude_m=1110),
    )
    observe_tracks(geolocator, replace(biased_capture, range_m=60), {})
    ((_, position),) = observe_tracks(geolocator, replace(biased_capture, yaw_deg=90, pitch_deg=-45), {1: CENTRE}, 9)
    assert get_offset_m(position) == pytest.approx([40, 0], abs=0.3) and position.error_m < 10


def test_truncated_elevation_model_falls_back_to_level_ground(slope_dem_path, caplog):
    os.truncate(slope_dem_path, 3000)
    assert geolocate_pixel(make_capture(), terrain=slope_dem_path, takeoff_elevation_m=1000).method == "level ground"
    assert "damaged" in caplog.text


def test_invalid_or_missing_elevation_file_is_rejected(tmp_path):
    pytest.importorskip("rasterio")
    (tmp_path / "dem.tif").write_text("<VRTDataset/>")
    for name, reason in (("dem.tif", "as a GeoTIFF"), ("missing.tif", "not a file")):
        with pytest.raises(SettingsError, match=reason):
            geolocate_pixel(make_capture(), terrain=str(tmp_path / name))


def assert_within_radius(position, true_offset_m, max_error_m):
    assert math.dist(get_offset_m(position), true_offset_m) < position.error_m < max_error_m


def write_dem(path, compute_elevation):
    """Write a 3 km square GeoTIFF of `compute_elevation(east_m, north_m)` around HOME, and return its path."""
    rasterio = pytest.importorskip("rasterio")
    crs, grid = f"+proj=aeqd +lat_0={HOME[0]} +lon_0={HOME[1]}", rasterio.transform.from_origin(-1500, 1500, 20, 20)
    with rasterio.open(path, "w", "GTiff", 150, 150, 1, crs, grid, "float32", -9999) as file:
        file.write(compute_elevation(*np.meshgrid(axis_m := np.arange(-1490, 1500, 20.0), -axis_m)), 1)
    return str(path)


def test_person_who_is_detected_again_and_walks_on_has_current_position_time_and_velocity():
    geolocator, start = Geolocator(Settings()), datetime(2025, 6, 1, 12)
    for time_s in range(5):
        observe_tracks(geolocator, make_capture(time=start + timedelta(seconds=time_s)), {1: CENTRE}, time_s)
    assert geolocator.get_target(1).position.speed_m_s is None
    for time_s in range(30):
        capture = make_capture(20, 0, height_m=100, time=start + timedelta(seconds=600 + time_s))
        pixel = project_point(1.4 * time_s - 20, 0, -100, 0, -90)
        ((target_id, position),) = observe_tracks(geolocator, capture, {2: pixel}, 5 + time_s)
    assert (target_id, position.time, position.stamp_ns) == (1, capture.time, 34 * 10**9)
    assert get_offset_m(position) == pytest.approx([1.4 * 29, 0], abs=1)
    assert (position.speed_m_s, position.course_deg) == (pytest.approx(1.4, abs=0.2), pytest.approx(90, abs=3))


@pytest.mark.parametrize(("interval_s", "east_m", "expected_id"), [(2, 12.6, 1), (2, 6.0, 2), (60, 9.8, 2)])
def test_new_track_joins_walker_only_where_walker_would_be(interval_s, east_m, expected_id):
    geolocator = Geolocator(Settings())
    for time_s in range(8):
        observe_tracks(geolocator, make_capture(), {1: project_point(1.4 * time_s, 0, -60, 0, -90)}, time_s)
    pixels = {2: project_point(east_m, 0, -60, 0, -90)}
    assert observe_tracks(geolocator, make_capture(), pixels, 7 + interval_s)[0][0] == expected_id


@pytest.mark.parametrize(("interval", "expected_id"), [(timedelta(minutes=2), 1), (timedelta(days=2), 2)])
def test_photos_are_associated_by_capture_time_and_not_by_stamp(interval, expected_id):
    geolocator, start = Geolocator(Settings()), datetime(2025, 6, 1, 12)
    observe_tracks(geolocator, make_capture(time=start), {1: CENTRE}, 1, is_photo=True)
    assert observe_tracks(geolocator, make_capture(5, time=start + interval), {2: CENTRE}, 2, True)[0][0] == expected_id


def test_target_keeps_its_position_after_distant_flight():
    geolocator = Geolocator(Settings())
    ((_, first),) = observe_tracks(geolocator, make_capture(), {1: CENTRE})
    ((_, distant),) = observe_tracks(geolocator, replace(make_capture(), latitude_deg=49.7), {2: CENTRE}, 1, True)
    assert geolocator.get_target(1).position == first
    assert (distant.latitude_deg, distant.longitude_deg) == pytest.approx((49.7, 11), abs=1e-7)


@pytest.mark.parametrize("height_m", [60, -40, None])
def test_still_target_is_triangulated_whatever_the_height_above_takeoff(height_m):
    geolocator = Geolocator(Settings())
    for time_s in range(13):
        north_m = 10 * time_s - 60
        capture = make_capture(0, north_m, height_m=height_m, altitude_m=300, yaw_deg=90, pitch_deg=-45)
        observe_tracks(geolocator, capture, {1: project_point(200, -north_m, -200, 90, -45)}, time_s)
    position = geolocator.get_target(1).position
    assert position.method == "triangulation" and position.speed_m_s is None
    assert get_offset_m(position) == pytest.approx([200, 0], abs=12) and position.error_m < 80


def test_image_motion_measures_ground_far_below_takeoff():
    geolocator, drop_m = Geolocator(Settings()), 200
    motion = np.array([[1, 0, 0], [0, 1, 1.5 * 640 * 5 / drop_m], [0, 0, 1]])  # 5 m north for each frame
    for index in range(20):
        projection = compute_projection(geolocator, make_capture(0, 5 * index), index / 2).projection
        geolocator.measure_ground(projection, motion)
    ((_, position),) = observe_tracks(geolocator, make_capture(0, 100), {1: project_point(60, 0, -drop_m, 0, -90)}, 10)
    assert position.method == "triangulation"
    assert get_offset_m(position) == pytest.approx([60, 100], abs=6)
    assert_within_radius(position, (60, 100), 40)


@pytest.mark.parametrize(
    ("interval", "method"), [(timedelta(seconds=2), "rangefinder"), (timedelta(days=1), "level ground")]
)
def test_photo_without_range_uses_earlier_range_of_same_flight(interval, method):
    geolocator, start = Geolocator(Settings()), datetime(2025, 6, 1, 12)
    capture = make_capture(time=start, yaw_deg=90, pitch_deg=-45)
    observe_tracks(geolocator, replace(capture, range_m=220 * 2**0.5), {}, 1, is_photo=True)
    ((_, position),) = observe_tracks(geolocator, replace(capture, time=start + interval), {1: CENTRE}, 2, True)
    assert position.method == method
    assert get_offset_m(position) == pytest.approx([220 if method == "rangefinder" else 60, 0], abs=2)


@pytest.mark.parametrize("pitch_deg", [-3, 10])
def test_laser_locates_target_on_cliff_but_not_one_outside_its_beam(pitch_deg):
    capture = make_capture(yaw_deg=90, pitch_deg=pitch_deg, range_m=300)
    target = geolocate_target(capture)
    assert get_offset_m(target.position) == pytest.approx([300 * math.cos(math.radians(pitch_deg)), 0], abs=0.01)
    assert target.position.method == "rangefinder" and target.pixel_size_m == pytest.approx(300 / 960, rel=0.01)
    assert geolocate_pixel(capture, (500, 255.5)) is None


def test_beam_that_ends_on_wall_is_not_taken_for_ground():
    capture = make_capture(height_m=29, yaw_deg=90, pitch_deg=-5, range_m=45)
    position = geolocate_pixel(capture, project_point(100, -25, -29, 90, -5))
    assert position.method == "level ground" and get_offset_m(position) == pytest.approx([100, -25], abs=0.1)


@pytest.mark.parametrize("fields", [{"pitch_deg": -4}, {"pitch_deg": 5}, {"pitch_deg": -40, "height_m": None}])
def test_unbounded_range_gives_bearing_from_aircraft(fields):
    target = geolocate_target(make_capture(yaw_deg=-60, **fields))
    assert (target.position, target.pixel_size_m) == (None, None)
    assert (target.bearing.latitude_deg, target.bearing.longitude_deg) == pytest.approx(HOME)
    assert target.bearing.azimuth_deg == pytest.approx(300) and 5 < target.bearing.error_deg < 8


def test_error_grows_with_each_stated_uncertainty_and_shrinks_with_rtk():
    capture = make_capture(pitch_deg=-60)
    changes = {"position_error_m": 10}, {"attitude_error_deg": 6}, {"height_error_m": 20}, {"altitude_m": 2500}
    assert all(
        geolocate_pixel(replace(capture, **change)).error_m > 1.2 * geolocate_pixel(capture).error_m
        for change in changes
    )
    assert geolocate_pixel(make_capture(has_rtk_fix=True)).error_m < 0.6 * geolocate_pixel(make_capture()).error_m


def test_error_covers_clock_offset_at_speed():
    geolocator = Geolocator(Settings())
    for time_s in range(2):
        projection = compute_projection(geolocator, make_capture(0, 20 * time_s), time_s).projection
    geolocator.update_targets(projection, {1: CENTRE}, 10**9, is_photo=False)
    assert_within_radius(geolocator.get_target(1).position, (0, 20 + 20 * 0.5), 16)


def test_stated_distortion_is_corrected():
    tangent = np.array([0.33, 0.25])
    pixel = tuple(CENTRE + 960 * tangent * (1 - 0.36 * tangent @ tangent))
    position = geolocate_pixel(make_capture(radial_distortion=-0.36), pixel)
    assert get_offset_m(position) == pytest.approx(60 * tangent * (1, -1), abs=0.02)


def test_ray_over_void_or_beyond_elevation_model_does_not_fall_back_to_level_ground(tmp_path):
    def compute_valley(east_m, north_m):
        void_mask = (np.abs(east_m - 100) < 30) | (np.abs(north_m) > 300)
        return np.where(void_mask, -9999, np.clip(1000 - 0.9 * np.hypot(east_m, north_m), 500, None))

    ground = {"terrain": write_dem(tmp_path / "valley.tif", compute_valley), "takeoff_elevation_m": 1000}
    position = geolocate_pixel(make_capture(yaw_deg=90, pitch_deg=-35), **ground)
    assert get_offset_m(position) == pytest.approx([560 / math.tan(math.radians(35)), 0], abs=3)
    beyond_edge = geolocate_target(make_capture(yaw_deg=0, pitch_deg=-25), **ground)
    assert beyond_edge.position is None and beyond_edge.bearing.azimuth_deg == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(("gradient", "yaw_deg", "pitch_deg"), [(-0.5, 90, -40), (0.6, 0, -30)])
def test_error_radius_holds_on_slopes(tmp_path, gradient, yaw_deg, pitch_deg):
    terrain = write_dem(tmp_path / "slope.tif", lambda east_m, _: 1000 + gradient * east_m)
    geolocator = Geolocator(Settings().apply_changes({"ground": {"terrain": terrain, "takeoff_elevation_m": 1000}}))
    direction = np.array([math.sin(math.radians(yaw_deg)), math.cos(math.radians(yaw_deg))])
    true_offset_m, hits = direction * 100 / (math.tan(math.radians(-pitch_deg)) + gradient * direction[0]), []
    for east, north, up, yaw, pitch in np.random.default_rng(0).normal(0, (2.5, 2.5, 3.6, 3, 1), (100, 5)):
        geolocator.reset()
        capture = make_capture(east, north, height_m=100 + up, yaw_deg=yaw_deg + yaw, pitch_deg=pitch_deg + pitch)
        ((_, position),) = observe_tracks(geolocator, capture, {1: CENTRE})
        hits.append(math.dist(get_offset_m(position), true_offset_m) < position.error_m)
    assert np.mean(hits) >= 0.93


def test_ellipsoidal_altitude_is_not_taken_for_elevation_above_geoid(tmp_path):
    terrain = write_dem(tmp_path / "flat.tif", lambda east_m, _: np.full_like(east_m, 100))
    capture = make_capture(yaw_deg=90, pitch_deg=-45, altitude_m=160 + 65, altitude_datum="ellipsoid")
    assert get_offset_m(geolocate_pixel(capture, terrain=terrain)) == pytest.approx([60, 0], abs=0.1)
    assert_within_radius(geolocate_pixel(replace(capture, height_m=None), terrain=terrain), (60, 0), 120)
    above_geoid = replace(capture, height_m=None, altitude_m=160, altitude_datum="geoid", has_rtk_fix=True)
    assert_within_radius(geolocate_pixel(above_geoid, terrain=terrain), (60, 0), 12)


def test_pixel_size_is_bounded_only_where_ground_is_measured():
    def compute_bounds(**fields):
        projection = compute_projection(Geolocator(Settings()), make_capture(**fields)).projection
        return np.array(projection.compute_pixel_sizes_m(np.array([CENTRE, (319.5, 0)]))).T

    assert compute_bounds().tolist() == compute_bounds(height_m=None).tolist() == [[0, math.inf]] * 2
    (centre, edge), true_size_m = compute_bounds(range_m=100), 100 / 960
    assert 0.7 * true_size_m < centre[0] < true_size_m
    assert 1.3 * true_size_m < centre[1] < 1.6 * true_size_m  # the ground may be 30 m below a canopy
    assert 0 < edge[0] < centre[0] and centre[1] < edge[1] < 2 * true_size_m
    assert compute_bounds(pitch_deg=-16, range_m=200)[1, 1] == math.inf


def test_crowd_is_updated_in_turn_at_bounded_rate():
    geolocator, pixels = Geolocator(Settings()), {index + 1: (30.0 + 60 * index, 100.0) for index in range(10)}
    for index in range(31):
        stamps_ns = [
            position.stamp_ns for _, position in observe_tracks(geolocator, make_capture(), pixels, index / 30)
        ]
    assert len(set(stamps_ns)) == 10 and min(stamps_ns) > 0.5e9


@pytest.mark.parametrize("drift_m_s", [0, 0.3])
def test_walker_below_hovering_aircraft_in_mountains_is_not_pulled_towards_it(drift_m_s):
    geolocator = Geolocator(Settings())
    for time_s in range(30):
        pixel = project_point(1.4 * time_s - 21, -drift_m_s * time_s, -60, 0, -90)
        capture = make_capture(0, drift_m_s * time_s, altitude_m=1060)
        ((_, position),) = observe_tracks(geolocator, capture, {1: pixel}, time_s)
    assert get_offset_m(position) == pytest.approx([1.4 * 29 - 21, 0], abs=3)
    assert position.speed_m_s == pytest.approx(1.4, abs=0.3)
