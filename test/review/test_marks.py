"""Browser tests of the reviewer's marks: input, undo, merging, splitting, printing and later runs."""

import csv
import json
import shutil
from contextlib import closing

import numpy as np
import pytest
from click.testing import CliRunner
from mgrs import MGRS

from misfit_ros.cli.main import main
from misfit_ros.datasets.labels import read_labelled_images
from misfit_ros.geolocation import GeoPosition
from misfit_ros.geolocation.coordinates import EnuOrigin
from misfit_ros.review.track_store import TrackSample, TrackStore
from misfit_ros.settings.thermal import ThermalSettings

expect = pytest.importorskip("playwright.sync_api").expect
NOTE = '=SUM(1) <b>red</b> & "coat", é near pine'
PHONE = {"viewport": {"width": 360, "height": 640}, "has_touch": True, "is_mobile": True}
TRACK_COUNTS = {1: 1, 2: 1, 3: 2, 4: 12}
PHOTO_PEOPLE = {"person": ("DJI_0001_T.JPG", 80), "not": ("DJI_0001_T.JPG", 240), "unsure": ("DJI_0002_T.JPG", 160)}
"""The photo and x coordinate of the person to whom the stored version 1 marks give each verdict."""


@pytest.fixture(scope="module")
def page_url(write_minimal_page, photo_review_directory, tmp_path_factory):
    """Write a page of the targets in TRACK_COUNTS. Track 100 T + N of target T is at latitude 47 + its ID / 1e5."""
    (directory := tmp_path_factory.mktemp("marks") / "crops").mkdir()
    with closing(TrackStore()) as store:
        for target_id, count in TRACK_COUNTS.items():
            for track_id in range(100 * target_id, 100 * target_id + count):
                sample = TrackSample(track_id, 1 - track_id / 1000, 0, 0, "photo", 0, 0, True, True, None)
                store.add_sample(sample, target_id, GeoPosition(47 + track_id / 1e5, 11, 9, "terrain", track_id))
                shutil.copy(photo_review_directory / "crops" / "1.jpg", directory / f"{track_id}.jpg")
        write_minimal_page(directory.parent / "index.html", store, len(TRACK_COUNTS))
    return (directory.parent / "index.html").as_uri()


def list_marks(page):
    """Return each entry's verdict and note by its ID, for the entries that have either."""
    entries = page.evaluate(
        "async () => (await storedMarksLoaded, listEntries().map((e) => [e.id, e.verdict, e.note]))"
    )
    return {entry_id: (verdict, note) for entry_id, verdict, note in entries if verdict or note}


def locate_marks(page):
    """Return the photo and x coordinate of the entry with each verdict."""
    script = "async () => (await storedMarksLoaded, listEntries().map((entry) => [entry.verdict, entry.bestTrack]))"
    tracks = {verdict: track for verdict, track in page.evaluate(script) if verdict}
    return {verdict: (track["source"], pytest.approx(track["x"], abs=2)) for verdict, track in tracks.items()}


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def load_marks(page, path):
    """Load the marks file `path`, and return the page's message."""
    page.evaluate("showMessage('')")
    page.set_input_files("#marks-file", path)
    expect(page.locator("#message")).not_to_be_empty()
    return page.text_content("#message")


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def test_note_typed_after_verdict_stays_on_entry_and_persists(open_page, page_url):
    (page := open_page(page_url)).click("#check-next")
    page.click("[data-verdict=person]")
    page.keyboard.type(NOTE)
    press_keys(page, "Enter", "u")
    page.keyboard.type("not sure")
    press_keys(page, "Enter")
    page.keyboard.type("a pine")  # without a verdict, and with the focus outside the note field
    page.reload()
    assert list_marks(page) == {1: ("person", NOTE), 2: ("unsure", "not sure"), 3: ("", "a pine")}
    assert page.text_content("#progress") == "2 left to check, 1 confirmed, 1 unsure"


def test_double_tap_and_space_dismiss_one_entry_and_undo_restores_it(open_page, page_url):
    (page := open_page(page_url, **PHONE)).tap("#check-next")
    page.tap("[data-verdict=not]")
    page.evaluate("window.clockStepMs = 150")
    page.tap("[data-verdict=not]")
    press_keys(page, "n")
    page.evaluate("window.clockStepMs = 1000")
    press_keys(page, "Space")
    assert list_marks(page) == {1: ("not", "")}
    page.tap("#detail-undo")
    assert list_marks(page) == {} and page.text_content("#detail-title").startswith("#1,")
    press_keys(page, "n", "Control+z")
    page.reload()
    assert list_marks(page) == {}


def test_merge_keeps_each_field_and_shows_conflicts(open_page, page_url, save_download, tmp_path):
    page, other_page = open_page(page_url), open_page(page_url)
    page.click("#check-next")
    press_keys(page, "p", "Enter", "p", "x", "Escape")
    other_page.click("#check-next")
    other_page.fill("#note", "beside the stream")
    press_keys(other_page, "Enter", "y", "Tab", "n")
    old_path = save_download(other_page, "#save-marks", tmp_path / "old")
    assert "conflicting marks: 1" in load_marks(page, old_path)
    assert list_marks(page) == {1: ("person", "beside the stream"), 2: ("person", "x | y")}
    expect(page.locator(".card", has_text="Conflict")).to_have_id("target-2")
    page.click("#check-next")
    expect(page.locator("#conflict")).to_contain_text("marked as Person and Not a person")
    press_keys(page, "u", "Escape")
    for each_page, path in ((page, old_path), (other_page, save_download(page, "#save-marks", tmp_path))):
        assert "conflict" not in load_marks(each_page, path)
        assert list_marks(each_page)[2] == ("unsure", "x | y")


def test_invalid_marks_file_is_rejected_with_its_cause(open_page, page_url, tmp_path):
    page, mark = open_page(page_url), {"source": "other", "camera": "thermal", "box": None, "fields": {}}
    invalid_mark = mark | {"fields": {"verdict": [{"value": "Person", "clock": {"a": 1}}]}}
    for document, cause in [
        ({"version": 2, "marks": {"key": mark}}, "another review"),
        ({"version": 2, "marks": {"key": invalid_mark}}, "invalid mark"),
        ({"version": 3, "marks": {}}, "newer release"),
        ({"version": 1, "review": "other", "marks": {}}, "--previous"),
        ([], "not a file of marks"),
    ]:
        (tmp_path / "marks.json").write_text(json.dumps(document), "utf-8-sig")
        assert cause in load_marks(page, tmp_path / "marks.json")


def test_dismissal_waits_until_every_track_was_on_screen(open_page, page_url):
    (page := open_page(page_url, **PHONE)).tap("#target-4")
    last_thumbnail = page.locator("#track-overview img").last
    expect(last_thumbnail).not_to_be_in_viewport()
    for _ in range(TRACK_COUNTS[4]):
        if page.evaluate("!listUnseenThumbnails().length"):
            break
        page.tap("[data-verdict=not]")
        assert list_marks(page) == {}
    expect(last_thumbnail).to_be_in_viewport()
    page.tap("[data-verdict=not]")
    assert list_marks(page) == {4: ("not", "")}


def test_split_and_same_person_change_the_exported_positions(open_page, page_url, save_download, tmp_path):
    def export_latitudes():
        rows = read_csv_rows(save_download(page, "[data-export=csv]", tmp_path))
        return {row["name"]: float(row["latitude_deg"]) for row in rows}

    (page := open_page(page_url)).click("#target-3")
    page.locator(".split").last.click()
    press_keys(page, "p", "Enter", "u")
    page.reload()
    assert export_latitudes() == {"Person #3": 47.003, "Unsure #3.2": 47.00301}
    page.click("#target-1")
    page.click("#same-person")
    page.click("text=Same as #3, 222 m away")
    assert export_latitudes() == {"Person #1": 47.003, "Unsure #3.2": 47.00301}  # the later position
    press_keys(page, "Control+z")
    assert export_latitudes() == {"Person #3": 47.003, "Unsure #3.2": 47.00301}


def test_browser_print_shows_current_marks(open_page, page_url):
    (page := open_page(page_url)).click("#check-next")
    press_keys(page, "p", "Escape")
    page.evaluate("window.print = () => document.title = 'printed'; 0")
    page.locator("#print").dispatch_event("click")
    expect(page).to_have_title("printed")
    page.click("#target-1")
    press_keys(page, "n", "c")
    page.keyboard.insert_text(NOTE)
    page.pdf()  # prints as the browser's menu does, here with the dialog open
    page.emulate_media(media="print")
    text = page.inner_text("body")
    assert "Clue #2" in text and "47.002000" in text and NOTE in text and "#1" not in text
    expect(page.locator("img:visible")).to_have_js_property("naturalWidth", 320)


def test_version_1_marks_load_from_file_and_from_storage(open_page, photo_review_directory, version_1_directory):
    marks_path = version_1_directory / "review" / "marks.json"
    file_page, storage_page = (open_page((photo_review_directory / "index.html").as_uri()) for _ in range(2))
    assert load_marks(file_page, marks_path) == "Loaded the marks in marks.json."
    storage_page.evaluate(
        "(text) => localStorage[`misfit-review-${JSON.parse(text).review}`] = text", marks_path.read_text()
    )
    storage_page.reload()
    for page in (file_page, storage_page):
        assert locate_marks(page) == PHOTO_PEOPLE and ("person", "red coat") in list_marks(page).values()


def test_marks_carry_over_to_run_with_other_tracks(
    open_page, photo_review_directory, version_1_directory, save_download, tmp_path
):
    directory = shutil.copytree(photo_review_directory, tmp_path / "review")
    page = open_page((directory / "index.html").as_uri())
    load_marks(page, version_1_directory / "review" / "marks.json")
    saved = json.loads(save_download(page, "#save-marks", tmp_path).read_bytes())
    card = shutil.copytree(version_1_directory / "card", tmp_path / "card" / "DCIM")
    shutil.copy(card / "DJI_0002_T.JPG", card / "DJI_0000_T.JPG")  # shifts every frame index and track ID
    arguments = ["review", "--model", "lut", str(card.parent), "-o", str(directory), "--overwrite"]
    assert "in 3 frames" in CliRunner().invoke(main, arguments, catch_exceptions=False).output
    page.reload()
    assert {verdict: x for verdict, (_, x) in locate_marks(page).items()} == {"person": 80, "not": 240, "unsure": 160}

    other_page = open_page((directory / "index.html").as_uri())
    (person_mark,) = (mark for mark in saved["marks"].values() if mark["box"][0] < 0.3)
    person_mark["box"][1] += 0.5  # where this run detects nothing
    (tmp_path / "moved.json").write_text(json.dumps(saved))
    assert load_marks(other_page, tmp_path / "moved.json") == "Loaded the marks in moved.json."
    rows = read_csv_rows(save_download(other_page, "[data-export=csv]", tmp_path))
    assert [(row["verdict"], row["note"], bool(row["mgrs"])) for row in rows] == [
        ("person", "red coat", True),
        ("unsure", "", True),
    ]


def test_tap_in_frame_gives_position_export_and_training_label(
    open_page, photo_review_directory, save_download, tmp_path
):
    directory = shutil.copytree(photo_review_directory, tmp_path / "review")
    (page := open_page((directory / "index.html").as_uri(), **PHONE)).tap("#open-viewer")
    page.tap("#next-frame")
    expect(page.locator("#viewer-title")).to_have_text("Frame 2 of 2")
    canvas = page.locator("#thermal-pane canvas")
    box = canvas.bounding_box()
    scale = min(box["width"] / 320, box["height"] / 256)
    offsets_px = {"person": (-100, 60), "clue": (90, -80)}
    for kind, (dx, dy) in offsets_px.items():
        page.check(f"[name=mark-kind][value={kind}]")
        for _ in range(2):  # a double tap makes one mark
            canvas.tap(position={"x": box["width"] / 2 + dx * scale, "y": box["height"] / 2 + dy * scale})
    page.reload()
    assert sorted(list_marks(page).values()) == [("clue", ""), ("person", "")]
    for row in read_csv_rows(save_download(page, "[data-export=csv]", tmp_path)):
        position = float(row["latitude_deg"]), float(row["longitude_deg"])
        expected_m = np.multiply(offsets_px[row["verdict"]], (1, -1)) * 60 / 379  # 60 m high, 379 px focal length
        assert EnuOrigin(47.002, 11).convert_to_enu(*position) == pytest.approx(expected_m, abs=0.4)
        assert MGRS().toLatLon(row["mgrs"]) == pytest.approx(position, abs=3e-5)
        # At 222 m from the first photo the relief's standard deviation is about 22 m, and the ray's slope is 0.31.
        assert float(row["error_m"]) == pytest.approx(np.hypot(7, 1.96 * 22 * 0.31), abs=2)
        assert (row["found_by"], row["source"]) == ("reviewer", "DJI_0002_T.JPG")

    save_download(page, "#save-marks", directory)
    (image,) = (image.load() for image in read_labelled_images(directory, ThermalSettings()))
    assert image.person_boxes == pytest.approx(np.array([(59.5, 187.5, 9.5, 9.5)]), abs=1.5)
    assert len(image.ignore_boxes) > 10
    page.tap("#open-viewer")
    page.tap("#next-frame")
    expect(page.locator("#viewer-title")).to_have_text("Frame 2 of 2")
    page.check("#frame-checked")
    save_download(page, "#save-marks", directory)
    (image,) = (image.load() for image in read_labelled_images(directory, ThermalSettings()))
    clue_and_unmarked_detection = np.array([(249.5, 47.5), (160, 120)])
    assert image.ignore_boxes[:, :2] == pytest.approx(clue_and_unmarked_detection, abs=2)
