"""Tests of each camera's covered ground and gaps on the review's map."""

import json
from datetime import datetime, timedelta
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import shapely
from click.testing import CliRunner
from PIL import Image

from misfit_ros.cli.main import main
from misfit_ros.frames import Camera, CameraState, Capture, Frame, Pair
from misfit_ros.geolocation.coordinates import EnuOrigin
from misfit_ros.review.coverage_map import CoverageMap

ORIGIN, START_TIME = EnuOrigin(47.0, 11.0), datetime(2025, 6, 1, 12)
SQUARE_M = np.array([(-25.0, -25), (25, -25), (25, 25), (-25, 25)])


def add_photo(coverage_map, position, time_s, *, thermal_searched=True, visible_searched=None):
    """Add a photo with a 50 m square thermal footprint. Unless `visible_searched` is None, add an 80 m visible one."""
    capture = Capture(START_TIME + timedelta(seconds=time_s), *position)
    visible, thermal = (Frame(camera, 0, 0, None, capture=capture) for camera in Camera)
    thermal_projection, visible_projection = (
        SimpleNamespace(
            origin=EnuOrigin(*position), ground=SimpleNamespace(is_known=True), compute_footprint=vertices_m.copy
        )
        for vertices_m in (SQUARE_M, 1.6 * SQUARE_M)
    )
    result = SimpleNamespace(
        searched=thermal_searched,
        thermal_state=CameraState.LIVE,
        projection=thermal_projection,
        visible_searched=bool(visible_searched),
        visible_state=CameraState.LIVE,
        visible_projection=visible_projection,
    )
    coverage_map.add_pair(Pair(None if visible_searched is None else visible, thermal, 0, is_still_photo=True), result)


def map_positions(positions, interval_s=2):
    coverage_map = CoverageMap()
    for index, position in enumerate(positions):
        add_photo(coverage_map, position, index * interval_s)
    return coverage_map.build_report()


def convert_to_degrees(points_m):
    return ORIGIN.convert_to_geodetic(np.array(points_m, float)).tolist()


def select_shapes(features, layer):
    return [shapely.geometry.shape(each["geometry"]) for each in features if each["properties"]["layer"] == layer]


def merge_layer(features, layer):
    """Return the union of a layer's shapes in metres from ORIGIN."""
    shape = shapely.union_all(select_shapes(features, layer))
    return shapely.transform(shape, lambda points: ORIGIN.convert_to_enu(*points.T[::-1]))


def build_passes(eastings_m, length_m=400):
    """Return photo positions in metres, 40 m apart, on north-south passes of alternating direction."""
    northings_m = np.arange(0, length_m + 1, 40)
    return [(east, north) for index, east in enumerate(eastings_m) for north in northings_m[:: (-1) ** index]]


@pytest.mark.parametrize("heading_deg", [0, 37])
@pytest.mark.parametrize("spacing_m", [60, 250, 900])
def test_strip_between_passes_is_gap_at_any_width(spacing_m, heading_deg):
    rotation = cv2.getRotationMatrix2D((0, 0), heading_deg, 1)[:, :2]
    features = map_positions(convert_to_degrees(build_passes([0, spacing_m]) @ rotation)).features
    gaps, covered = merge_layer(features, "gaps"), merge_layer(features, "covered")
    strip = shapely.transform(shapely.box(0, 0, spacing_m, 400), lambda points: points @ rotation)
    assert strip.difference(covered).difference(gaps).area < 0.01 * strip.area
    assert gaps.intersection(covered).area < 0.01 * strip.area and strip.buffer(40).contains(gaps)


def test_only_skipped_pass_of_survey_is_gap():
    report = map_positions(convert_to_degrees(build_passes([0, 45, 90, 315, 360])))
    assert merge_layer(report.features, "gaps").bounds == pytest.approx((115, -20, 290, 425), abs=11)
    assert report.totals[Camera.THERMAL].covered_ha == pytest.approx((140 + 95) * 450 / 1e4, rel=0.01)


def test_overlapping_passes_have_no_gap():
    assert map_positions(convert_to_degrees(build_passes([0, 45, 90]))).totals[Camera.THERMAL].gaps_ha == 0


def test_corner_and_separate_search_area_enclose_no_gap():
    corner = [(east, 0) for east in range(-800, 0, 40)] + build_passes([0], 800)
    gaps = merge_layer(map_positions(convert_to_degrees(corner + build_passes([3000]))).features, "gaps")
    assert shapely.box(-80, 20, -20, 80).contains(gaps)  # the closing rounds the inner corner


def test_ground_inside_loop_is_gap():
    angles_rad = np.linspace(0, 2 * np.pi, 60)
    loop = 300 * np.column_stack([np.cos(angles_rad), np.sin(angles_rad)])
    gaps = merge_layer(map_positions(convert_to_degrees(loop)).features, "gaps")
    assert gaps.contains(shapely.Point(0, 0).buffer(260))


@pytest.mark.parametrize(("interval_s", "expected_ha"), [(20, 350 * 50 / 1e4), (600, 0)])
def test_ground_between_consecutive_photos_is_gap_unless_aircraft_may_have_landed(interval_s, expected_ha):
    report = map_positions(convert_to_degrees([(0, 0), (0, 400)]), interval_s)
    assert report.totals[Camera.THERMAL].gaps_ha == pytest.approx(expected_ha, rel=0.01)


def test_cameras_are_counted_separately():
    coverage_map = CoverageMap()
    for index, position in enumerate(convert_to_degrees([(0, 0), (0, 50), (0, 100), (0, 150)])):
        add_photo(coverage_map, position, index, thermal_searched=index != 1, visible_searched=index != 3)
    report = coverage_map.build_report()
    assert report.totals[Camera.THERMAL][:2] == pytest.approx((0.75, 0.25), rel=0.01)
    assert report.totals[Camera.VISIBLE][:2] == pytest.approx((1.44, 0.4), rel=0.01)
    assert merge_layer(report.features, "gaps").bounds == pytest.approx((-25, 25, 25, 75), abs=0.5)
    assert merge_layer(report.features, "visible_gaps").bounds == pytest.approx((-40, 140, 40, 190), abs=0.5)


def test_path_follows_capture_time_and_absent_camera_is_not_reported():
    coverage_map = CoverageMap()
    for time_s in (0, 2, 3, 1):
        add_photo(coverage_map, convert_to_degrees([(0, 40 * time_s)])[0], time_s)
    report = coverage_map.build_report()
    assert merge_layer(report.features, "path").length == pytest.approx(120, abs=0.1)
    assert list(report.totals) == [Camera.THERMAL]


def test_distant_flights_are_each_mapped_where_they_flew():
    positions = [(47.0, 11.0), (49.7, 11.0), (-47.0, -169.0)]
    centroids = [shape.centroid for shape in select_shapes(map_positions(positions).features, "covered")]
    assert np.array([(point.y, point.x) for point in centroids]) == pytest.approx(np.array(positions), abs=1e-6)


def test_map_is_cut_at_antimeridian():
    features = map_positions([(-16.8, 179.9998), (-16.8, -179.9998)]).features
    covered, path = select_shapes(features, "covered"), select_shapes(features, "path")
    assert (len(covered), len(path)) == (2, 2)
    assert sum(line.length for line in path) == pytest.approx(0.0004, rel=0.01)
    for polygon in covered:
        assert polygon.exterior.is_ccw and 179.999 < abs(polygon.bounds[0]) <= 180 >= abs(polygon.bounds[2]) > 179.999


def test_hover_beside_antimeridian_keeps_its_path():
    assert len(select_shapes(map_positions([(-16.8, 179.9999)]).features, "path")) == 1


def write_photo(path, north_m, size, focal_mm):
    """Write a nadir DJI photo from 60 m. At a `focal_mm` of 40, its footprint is about 50 m by 40 m."""
    ((latitude_deg, _),), exif = convert_to_degrees([(0, north_m)]), Image.Exif()
    exif.get_ifd(0x8769).update({36867: f"2025:06:01 12:00:{north_m // 10:02}", 41989: focal_mm})
    exif.get_ifd(0x8825).update({1: "N", 2: (47, 0, round(3600 * (latitude_deg - 47), 4)), 3: "E", 4: (11, 0, 0)})
    pose = {"RelativeAltitude": 60, "GimbalYawDegree": 0, "GimbalPitchDegree": -90, "GimbalRollDegree": 0}
    xmp = "<rdf:Description " + " ".join(f'drone-dji:{name}="{value}"' for name, value in pose.items()) + "/>"
    noise = np.random.default_rng(north_m).integers(70, 140, (12, 16), np.uint8)
    Image.fromarray(cv2.resize(noise, size, interpolation=cv2.INTER_CUBIC)).save(path, exif=exif, xmp=xmp.encode())


def review_card(directory, damage_by_index, has_visible):
    """Review six photos 40 m apart, some thermal ones damaged, and return the map's features and the page's text."""
    (card := directory / "card").mkdir()
    for index in range(6):
        write_photo(path := card / f"DJI_000{index}_T.JPG", 40 * index, (160, 128), 40)
        if has_visible:
            write_photo(card / f"DJI_000{index}_W.JPG", 40 * index, (640, 480), 35)
        content = path.read_bytes()
        if damage_by_index.get(index) == "missing":
            path.unlink()
        elif index in damage_by_index:  # a truncated file keeps its metadata
            path.write_bytes(
                content[: content.index(b"\xff\xda") + 30] if damage_by_index[index] == "truncated" else b""
            )
    arguments = ["--model", "lut", "--set", "alignment.mode=off"]
    result = CliRunner().invoke(
        main, ["review", str(card), "-o", str(directory / "out"), *arguments], catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    features = json.loads((directory / "out/map.geojson").read_text())["features"]
    return features, (directory / "out/index.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("damage_by_index", "has_visible"),
    [
        ({0: "truncated", 2: "missing", 3: "empty", 5: "truncated"}, False),
        ({0: "empty", 2: "truncated", 5: "missing"}, True),
    ],
)
def test_ground_of_unreadable_and_missing_thermal_photos_is_gap(tmp_path, damage_by_index, has_visible):
    features, page = review_card(tmp_path, damage_by_index, has_visible)
    gaps, covered = merge_layer(features, "gaps"), merge_layer(features, "covered")
    for index in range(6):
        ground = shapely.box(-23, 40 * index - 18, 23, 40 * index + 18)
        assert (gaps if index in damage_by_index else covered).contains(ground), index
    assert gaps.area == pytest.approx(len(damage_by_index) * 50.5 * 40, rel=0.04)
    assert f"missed {gaps.area / 1e4:.1f}" in page
    assert ("1 unsearched frame is not known" in page) != has_visible
    assert bool(select_shapes(features, "visible_covered")) == has_visible
