"""Browser tests of the review page's downloads, which independent libraries read back."""

import csv
import io
import json
import os
import zipfile
from contextlib import closing
from datetime import datetime
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import shapely

from misfit_ros.frames import Camera
from misfit_ros.geolocation import Bearing, GeoPosition
from misfit_ros.review.coverage_map import CameraTotals, MapReport
from misfit_ros.review.geojson import COLOURS, build_feature
from misfit_ros.review.page_exports import format_flight_name, write_crop_scripts
from misfit_ros.review.tables import write_tracks_csv
from misfit_ros.review.track_store import TrackSample, TrackStore

gpxpy, fastkml = pytest.importorskip("gpxpy"), pytest.importorskip("fastkml")
HOSTILE_TEXT = ' =SUM(1) </script><b>red</b> & "coat", ]]> "${name}" $& $[name] \\ é\x0b.'
TIME = datetime.fromisoformat("2025-06-01T12:00:30+02:00")
PREFIX = "img-src-x-Süd_2025-06-01_1200"
TARGETS = {
    1: ("person", GeoPosition(47.0, 11.0, 9.0, "rangefinder", 1, TIME, 1.4, 90.0), None),
    2: ("not", GeoPosition(47.1, 11.1, 9.0, "terrain"), None),
    3: ("unsure", GeoPosition(-47.2, -11.2, 20.0, "terrain"), None),
    4: ("person", None, Bearing(47.0, 11.0, 5.0, 6.0, 1, TIME)),
    5: ("unsure", None, None),
}
LOCATED_NAMES = ["Person #1", "Unsure #3", "Bearing to person #4, distance unknown"]
GAP = shapely.box(179.998, 10, 180, 10.002) - shapely.box(179.999, 10.001, 179.9995, 10.0015)
CROPS = {track_id: np.random.default_rng(track_id).bytes(3000) for track_id in (1, 2, 3)}


@pytest.fixture(scope="module")
def downloads(browser, write_minimal_page, tmp_path_factory):
    """Mark TARGETS and click every export button. Return each file's bytes and the page's message, by file name."""
    directory = tmp_path_factory.mktemp("exports")
    for track_id, content in CROPS.items():
        (directory / f"{track_id}.jpg").write_bytes(content)
    write_crop_scripts(directory, directory)
    gap = build_feature(GAP, "Thermal gap 1", "4.5 ha", COLOURS["gaps"], {"layer": "gaps", "camera": "thermal"})
    map_report = MapReport([gap], {Camera.THERMAL: CameraTotals(0, 4.5, 0, 0)}, TIME)
    with closing(TrackStore()) as store:
        for index, (_, position, bearing) in TARGETS.items():
            sample = TrackSample(
                index, 1 / index, 0, 0, HOSTILE_TEXT, 0.0, 0.0, True, True, None, boxes=((0.5,) * 4,) * 2
            )
            store.add_sample(sample, index, position, bearing)
        write_minimal_page(directory / "index.html", store, len(TARGETS), map_report, '../<img src="x"> Süd')
        write_tracks_csv(directory / "hot_spots.csv", store.iter_tracks())
    files = {"hot_spots.csv": ((directory / "hot_spots.csv").read_bytes(), "")}
    with closing(browser.new_page()) as page:
        page.goto((directory / "index.html").as_uri())
        page.evaluate(
            "([verdicts, note]) => listEntries().forEach((entry, i) => setMark(entry, {verdict: verdicts[i], note}))",
            [[verdict for verdict, *_ in TARGETS.values()], HOSTILE_TEXT],
        )
        for button in page.locator("[data-export], [data-export-gaps]").all():
            with page.expect_download() as download:
                button.dispatch_event("click")
            files[download.value.suggested_filename] = download.value.path().read_bytes(), page.text_content("#message")
    return files


class ParsedHtml(HTMLParser):
    """Parses a KML description into its text and its (tag, attributes) pairs."""

    def __init__(self, html):
        super().__init__()
        self.text, self.tags = "", []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += text


def read_kml_document(content):
    return fastkml.KML.parse(io.BytesIO(content), validate=False).features[0]


def read_csv_rows(content):
    assert content.startswith(b"\xef\xbb\xbf")
    return list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"), newline="")))


def test_gpx_has_waypoints_with_time_and_bearing_as_track(downloads):
    content, message = downloads[f"{PREFIX}_people.gpx"]
    gpx = gpxpy.parse(content.decode())
    (person, unsure), (bearing,) = gpx.waypoints, gpx.tracks
    assert [person.name, unsure.name, bearing.name] == LOCATED_NAMES and "lack of a position: Unsure #5." in message
    assert (unsure.latitude, unsure.longitude, unsure.time) == (-47.2, -11.2, None)
    assert unsure.description.startswith("Not confirmed") and HOSTILE_TEXT.replace("\x0b", " ") in unsure.description
    assert person.time == TIME and "12:00:30+02:00. Moving towards 090° true at 1.4 m/s" in person.description
    assert "Bearing 005° true" in bearing.description and bearing.length_2d() == pytest.approx(1000, abs=5)


def test_kml_has_coloured_placemarks_and_escapes_notes(downloads):
    document = read_kml_document(downloads[f"{PREFIX}_people.kml"][0])
    person, unsure, bearing = document.features
    assert [placemark.name for placemark in document.features] == LOCATED_NAMES
    assert (person.times.timestamp.dt, unsure.geometry.coords[0]) == (TIME, (-11.2, -47.2))
    assert bearing.geometry.geom_type == "LineString"
    colours = {f"#{style.id}": style.styles[0].color for style in document.styles}
    assert colours[unsure.style_url.url] == "ff00beff"  # alpha, blue, green, red
    description = ParsedHtml(person.description)
    assert not description.tags and description.text.endswith(HOSTILE_TEXT.replace("\x0b", " "))
    assert "$[" not in person.description


def test_kmz_links_each_placemark_to_its_own_crop(downloads):
    content, message = downloads[f"{PREFIX}_people.kmz"]
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        assert archive.testzip() is None and archive.namelist()[0] == "doc.kml" and len(archive.namelist()) == 3
        crops = [
            [
                archive.read(attributes["src"])
                for tag, attributes in ParsedHtml(placemark.description).tags
                if tag != "br"
            ]
            for placemark in read_kml_document(archive.read("doc.kml")).features
        ]
    assert crops == [[CROPS[1]], [CROPS[3]], []] and "without a crop: Person #4." in message


def test_geojson_has_caltopo_titles_and_colours(downloads):
    content = downloads[f"{PREFIX}_people.geojson"][0]
    _, point, line = shapely.from_geojson(content).geoms
    person, unsure, bearing = (feature["properties"] for feature in json.loads(content)["features"])
    assert (point.coords[0], line.coords[0]) == ((-11.2, -47.2), (11, 47))
    assert [person["title"], unsure["title"], bearing["title"]] == LOCATED_NAMES
    assert (unsure["class"], unsure["marker-color"], unsure["verdict"]) == ("Marker", "#ffbe00", "unsure")
    assert (bearing["class"], bearing["stroke"]) == ("Shape", person["marker-color"])
    assert (person["note"], person["source"], person["speed_m_s"]) == (HOSTILE_TEXT, HOSTILE_TEXT, 1.4)


def test_csv_keeps_released_columns_and_escapes_formulas_like_hot_spots_csv(downloads):
    rows = read_csv_rows(downloads[f"{PREFIX}_people.csv"][0])
    assert ",".join(rows[0]).startswith(
        "name,latitude_deg,longitude_deg,error_m,mgrs,position_from,time,source,aircraft_latitude_deg,"
        "aircraft_longitude_deg,note,"
    )
    assert [(row["name"], row["latitude_deg"], row["course_deg"], row["bearing_deg"], row["time"]) for row in rows] == [
        ("Person #1", "47", "90", "", TIME.isoformat()),
        ("Unsure #3", "-47.2", "", "", ""),
        ("Person #4", "", "", "5", TIME.isoformat()),
        ("Unsure #5", "", "", "", ""),
    ]
    track_row = read_csv_rows(downloads["hot_spots.csv"][0])[0]
    assert rows[0]["note"] == rows[0]["source"] == track_row["source"] == f"'{HOSTILE_TEXT}"


def test_gaps_export_with_their_holes(downloads):
    (track,) = gpxpy.parse(downloads[f"{PREFIX}_gaps.gpx"][0].decode()).tracks
    shell, *holes = ([(point.longitude, point.latitude) for point in segment.points] for segment in track.segments)
    (placemark,) = read_kml_document(downloads[f"{PREFIX}_gaps.kml"][0]).features
    (feature,) = json.loads(downloads[f"{PREFIX}_gaps.geojson"][0])["features"]
    for shape in (
        shapely.Polygon(shell, holes),
        *map(shapely.geometry.shape, (placemark.geometry, feature["geometry"])),
    ):
        assert shape.equals_exact(GAP, 2e-7)
    assert track.name == placemark.name == feature["properties"]["title"] == "Thermal gap 1"
    assert feature["properties"]["fill"] == COLOURS["gaps"]


def test_manual_clue_is_on_map_and_in_every_map_format(open_page, photo_review_directory, save_download, tmp_path):
    (page := open_page((photo_review_directory / "index.html").as_uri())).click("#open-viewer")
    page.wait_for_function("document.querySelector('#viewer-title').textContent === 'Frame 1 of 2'")
    page.check("[name=mark-kind][value=clue]")
    box = page.locator("#thermal-pane canvas").bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)  # the nadir of the first photo
    page.keyboard.press("Escape")
    page.wait_for_selector(".map-dot[data-kind=clue]", state="attached")
    gpx, kmz, geojson = (save_download(page, f"[data-export={name}]", tmp_path) for name in ("gpx", "kmz", "geojson"))
    (waypoint,) = gpxpy.parse(gpx.read_text("utf-8")).waypoints
    with zipfile.ZipFile(kmz) as archive:
        (placemark,) = read_kml_document(archive.read("doc.kml")).features
    (feature,) = json.loads(geojson.read_bytes())["features"]
    assert waypoint.name == placemark.name == feature["properties"]["title"] and waypoint.name.startswith("Clue #M1")
    assert waypoint.description.startswith("Marked by the reviewer.")
    assert (feature["properties"]["marker-color"], feature["properties"]["found_by"]) == (COLOURS["clue"], "reviewer")
    points = (waypoint.longitude, waypoint.latitude), placemark.geometry.coords[0], feature["geometry"]["coordinates"]
    assert np.array(points) == pytest.approx(np.array([(11, 47)] * 3), abs=1e-5)
    assert waypoint.name.removeprefix("Clue ") in page.locator(".map-entry-label").all_text_contents()


@pytest.mark.skipif("MISFIT_SCHEMAS" not in os.environ, reason="MISFIT_SCHEMAS must hold gpx.xsd and ogckml22.xsd")
def test_gpx_and_kml_are_valid_against_official_schemas(downloads):
    schema_class = pytest.importorskip("xmlschema").XMLSchema
    gpx_schema, kml_schema = (
        schema_class(Path(os.environ["MISFIT_SCHEMAS"]) / name, allow="local") for name in ("gpx.xsd", "ogckml22.xsd")
    )
    for content in ("people", "gaps"):
        gpx_schema.validate(io.BytesIO(downloads[f"{PREFIX}_{content}.gpx"][0]))
        kml_schema.validate(io.BytesIO(downloads[f"{PREFIX}_{content}.kml"][0]))
    with zipfile.ZipFile(io.BytesIO(downloads[f"{PREFIX}_people.kmz"][0])) as archive:
        kml_schema.validate(io.BytesIO(archive.read("doc.kml")))


@pytest.mark.parametrize(
    ("title", "expected"),
    [
        ("DJI_0001_T.MP4", "DJI_0001_T-MP4_0123ab"),
        ("", "flight_0123ab"),
        ("=\u202e..\\", "flight_0123ab"),
        ("山" * 90, "山" * 48 + "_0123ab"),
    ],
)
def test_flight_name_without_start_time_is_safe_and_has_review_id(title, expected):
    assert format_flight_name(title, None, "0123abcdef") == expected
