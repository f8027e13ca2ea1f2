"""Tests of the files that `misfit review` writes, and of its track store."""

import csv
import json
import os
import tracemalloc
from contextlib import closing
from datetime import datetime
from html.parser import HTMLParser

import cv2
import numpy as np
import pytest
import shapely
from click.testing import CliRunner
from mgrs import MGRS
from PIL import Image

from misfit_ros.cli.main import main
from misfit_ros.geolocation.coordinates import EnuOrigin
from misfit_ros.recordings.flight import ORIGIN, Flight, Mount
from misfit_ros.review.tables import write_tracks_csv
from misfit_ros.review.track_store import TrackSample, TrackStore, WarningInterval
from misfit_ros.views.rings import RING_COLOUR

FLIGHT = Flight(duration_s=3, visible_hz=8.7, mount=Mount(fov_ratio=0.8))


class ParsedPage(HTMLParser):
    """Parses a review's index.html into lists of its start tags and its text nodes."""

    def __init__(self, directory):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed((directory / "index.html").read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def run_review(*arguments):
    return CliRunner().invoke(main, ["review", "--model", "lut", *map(str, arguments)], catch_exceptions=False)


def read_csv_rows(directory):
    with (directory / "hot_spots.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def find_person_index(row, flight=FLIGHT):
    """Return the index of the one synthetic person within 6 px of a CSV row's (x, y)."""
    people = flight.get_people(float(row["stamp_s"]) - flight.start_ns / 1e9)
    (index,) = (
        person_index
        for person_index, person in enumerate(people)
        if np.hypot(person.x - float(row["x"]), person.y - float(row["y"])) < 6
    )
    return index


@pytest.fixture
def write_photo_pair(tmp_path):
    """Return a function that writes a visible and a thermal photo with DJI file names and returns their directory."""

    def write_pair(name, thermal=None, gps=None):
        directory, exif = tmp_path / "<i>day & night", Image.Exif()
        directory.mkdir(exist_ok=True)
        if gps:
            exif[0x8825] = gps
        grey = cv2.normalize(FLIGHT.thermal(3), None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
        Image.fromarray(FLIGHT.visible(3)).save(directory / f"{name}_W.JPG", exif=exif)
        Image.fromarray(grey if thermal is None else thermal).save(directory / f"{name}_T.JPG", quality=95)
        return directory

    return write_pair


def test_csv_has_one_row_per_person_by_descending_score(review_directory):
    rows = read_csv_rows(review_directory)
    celsius = {find_person_index(row): float(row["temperature_c"]) for row in rows}
    assert celsius == pytest.approx({0: 27, 1: 26, 2: 27.5, 3: 25.5}, abs=1)
    assert [row["score"] for row in rows] == sorted((row["score"] for row in rows), reverse=True)
    assert {(row["source"], row["aligned"], row["frames"]) for row in rows} == {("/thermal/image", "True", "27")}


def test_csv_positions_are_within_one_metre_of_ground_truth(review_directory):
    for row in read_csv_rows(review_directory):
        person = FLIGHT.get_people(float(row["position_stamp_s"]) - FLIGHT.start_ns / 1e9)[find_person_index(row)]
        true_position = EnuOrigin(person.latitude_deg, person.longitude_deg)
        assert np.linalg.norm(true_position.convert_to_enu(float(row["latitude_deg"]), float(row["longitude_deg"]))) < 1
        assert MGRS().toLatLon(row["mgrs"]) == pytest.approx(true_position, abs=3e-5)
        assert 6 < float(row["error_m"]) < 12 and row["position_from"] == "level ground"
        for time_column, stamp_column in (("time", "position_stamp_s"), ("frame_time", "stamp_s")):
            time_s = datetime.fromisoformat(row[time_column]).timestamp()
            assert time_s == pytest.approx(float(row[stamp_column]), abs=0.002)
        assert float(row["position_stamp_s"]) - FLIGHT.start_ns / 1e9 > float(row["last_s"]) - 0.5


def test_aircraft_geojson_has_labelled_aircraft_position_per_track(review_directory):
    features = json.loads((review_directory / "aircraft_positions.geojson").read_text())["features"]
    assert len(features) == 4
    for feature in features:
        capture = FLIGHT.get_capture(feature["properties"]["video_s"])
        assert feature["geometry"]["coordinates"] == pytest.approx(
            [capture.longitude_deg, capture.latitude_deg], abs=1e-6
        )
        assert feature["properties"]["position_of"] == "aircraft"


def test_map_coverage_matches_thermal_footprint_not_visible_footprint(review_directory):
    features = json.loads((review_directory / "map.geojson").read_text())["features"]
    shapes = {feature["properties"]["layer"]: shapely.geometry.shape(feature["geometry"]) for feature in features}
    layers = [
        feature["properties"]["layer"] for feature in features if feature["properties"].get("camera") != "visible"
    ]
    assert layers == ["covered", "path", *["targets"] * 4]
    assert shapes["covered"].contains(shapes["targets"]) and shapes["covered"].exterior.is_ccw
    boundary_m = ORIGIN.convert_to_enu(*np.array(shapes["covered"].exterior.coords).T[::-1])
    assert np.ptp(boundary_m[:, 1]) == pytest.approx(0.8 * 64 * 256 / 320 + 4, abs=2)  # the visible image spans 48 m


def test_crops_are_centred_on_person_in_both_cameras(review_directory):
    (row,) = (row for row in read_csv_rows(review_directory) if find_person_index(row) == 0)
    visible, thermal, _ = np.hsplit(
        cv2.imread(str(review_directory / "crops" / f"{row['track_id']}.jpg")).astype(int), 3
    )
    assert np.argwhere(visible[..., 2] > visible[..., 1] + 90).mean(axis=0) == pytest.approx((160, 160), abs=12)
    assert np.argwhere(thermal[..., 2] > 0.9 * thermal[..., 2].max()).mean(axis=0) == pytest.approx((160, 160), abs=12)


def test_video_is_h264_with_ring_at_each_hot_spot_time(review_directory):
    video = cv2.VideoCapture(str(review_directory / "video.mp4"))
    frames = [video.read()[1] for _ in range(27)]
    assert b"avc1" in (review_directory / "video.mp4").read_bytes()[:2000]
    for row in read_csv_rows(review_directory):
        x, y = round(float(row["x"])), round(float(row["y"]))
        left_pixels = frames[round(float(row["video_s"]) * 8.7)][y, x - 25 : x, ::-1]
        assert np.abs(left_pixels - np.array(RING_COLOUR)).sum(axis=1).min() < 200


def test_page_links_only_to_files_in_its_directory(review_directory):
    links = [
        value for _, tag in ParsedPage(review_directory).tags for name, value in tag.items() if name in ("src", "href")
    ]
    assert len(links) == 5
    assert all(link == "data:," or (review_directory / link).is_file() for link in links)


def test_review_escapes_file_names_and_reads_exif_positions(write_photo_pair, tmp_path):
    names = ["=1+2", '<b id="x">é, ü', "@home", os.fsdecode(b"caf\xe9")]
    for seed, name in enumerate(names):
        grey = cv2.normalize(Flight(seed=seed).thermal(3), None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
        directory = write_photo_pair(name, grey, gps={1: "S", 2: (33.0, 30.0, 0.0), 3: "E", 4: (151.0, 15.0, 0.0)})
    assert run_review(directory, "-o", tmp_path / "out").exit_code == 0
    rows, page = read_csv_rows(tmp_path / "out"), ParsedPage(tmp_path / "out")
    assert {row["source"] for row in rows} == {"'=1+2_T.JPG", '<b id="x">é, ü_T.JPG', "'@home_T.JPG", "caf?_T.JPG"}
    assert len(rows) == 16
    assert {(row["aircraft_latitude_deg"], row["aircraft_longitude_deg"]) for row in rows} == {("-33.5", "151.25")}
    assert "Hot spots in <i>day & night" in page.texts and not any("<b id" in text for text in page.texts)
    assert not [tag for tag, attributes in page.tags if tag == "i" or attributes.get("id") == "x"]


def test_review_reports_no_hot_spots_and_requires_overwrite_flag(write_photo_pair, tmp_path):
    directory = write_photo_pair("DJI_0001", np.random.default_rng(0).normal(90, 2, (256, 320)).astype(np.uint8))
    thermal_search = "--set=hot_spots.visible_search=false"  # the visible photo shows a person in red
    assert "Found 0 hot spots in 1 frame" in run_review(directory, "-o", tmp_path / "out", thermal_search).output
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "crop_scripts",
        "crops",
        "frames",
        "hot_spots.csv",
        "index.html",
        "searched.json",
        "video.mp4",
    }
    assert (tmp_path / "out/frames/0_visible.jpg").read_bytes() == (directory / "DJI_0001_W.JPG").read_bytes()
    assert any("No hot spots were found" in text for text in ParsedPage(tmp_path / "out").texts)
    assert "--overwrite" in run_review(directory, "-o", tmp_path / "out").output


def make_sample(track_id, score, video_s, in_view=True):
    return TrackSample(track_id, score, video_s, 0, "topic", 1.0, 2.0, in_view, True, None)


def test_track_store_prefers_two_camera_samples_and_merges_warning_intervals():
    with closing(TrackStore()) as track_store:
        samples = (
            make_sample(7, 0.9, 0, in_view=False),
            make_sample(7, 0.6, 1),
            make_sample(7, 0.7, 2),
            make_sample(7, 0.5, 3),
        )
        assert [track_store.add_sample(sample, 7, None) for sample in samples] == [True, True, True, False]
        assert list(track_store.iter_tracks()) == [
            (0.9, 4, 0, 3, samples[2], 7, None, None, None, "thermal", None, None)
        ]
        for time_s, warning in enumerate(["", "dark", "dark", "", "dark"]):
            track_store.record_warning(warning, time_s)
        assert list(track_store.iter_warning_intervals()) == [
            WarningInterval("dark", 1, 2),
            WarningInterval("dark", 4, 4),
        ]


def test_track_store_ranks_by_best_sensor_and_then_by_score():
    with closing(TrackStore()) as track_store:
        for track_id, score, sensor in [
            (1, 0.3, "visible"),
            (2, 0.9, "thermal"),
            (3, 0.5, "both"),
            (3, 0.2, "visible"),
        ]:
            track_store.add_sample(make_sample(track_id, score, 0)._replace(sensor=sensor), track_id, None)
        ranking = [(track.target_id, track.sensor) for (track,) in track_store.iter_targets()]
        assert ranking == [(3, "both"), (2, "thermal"), (1, "visible")]


def test_peak_memory_is_independent_of_track_count(tmp_path, write_minimal_page):
    def measure_peak_bytes(track_count):
        tracemalloc.start()
        with closing(TrackStore()) as track_store:
            for index in range(track_count):
                track_store.add_sample(make_sample(index, 0.5, index), index, None)
            write_tracks_csv(tmp_path / "table", track_store.iter_tracks())
            write_minimal_page(tmp_path / "page", track_store, track_count)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert measure_peak_bytes(100) + 100_000 > measure_peak_bytes(2000)
