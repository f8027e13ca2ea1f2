"""Browser tests of the review page, run in Chromium through Playwright."""

import csv
import re
import threading
from contextlib import closing
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

from misfit_ros.cli.main import main
from misfit_ros.frames import Camera
from misfit_ros.recordings.bags.writer import write_bag
from misfit_ros.recordings.flight import Flight, Mount
from misfit_ros.review import writer
from misfit_ros.review.track_store import TrackSample, TrackStore

playwright_api = pytest.importorskip("playwright.sync_api")
FRAME_PERIOD_S = 1 / 8.7


@pytest.fixture
def csv_rows(review_directory):
    with (review_directory / "hot_spots.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def wait_for_video_time(page, time_s):
    page.wait_for_function(f"video.readyState >= 2 && !video.seeking && Math.abs(video.currentTime - {time_s}) < 0.03")


@pytest.fixture(params=["file", "server without Range requests"])
def page_url(request, review_directory):
    """Yield the review page's URL, as a file and from a loopback HTTP server that ignores Range requests."""
    if request.param == "file":
        yield (review_directory / "index.html").as_uri()
        return
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=review_directory)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/index.html"
        server.shutdown()


def test_video_seeks_to_selected_target_and_draws_its_ring(open_page, page_url, csv_rows):
    page = open_page(page_url)
    for row in csv_rows:
        page.click(f"#target-{row['target_id']}")
        page.keyboard.press("Escape")
        wait_for_video_time(page, float(row["video_s"]) + FRAME_PERIOD_S / 2)
        ring = page.locator("#ring circle").first
        assert [480 * float(ring.get_attribute(name)) for name in ("cx", "cy")] == pytest.approx(
            [float(row["x"]), float(row["y"])], abs=3
        )
    box = page.locator("#timeline").bounding_box()
    page.mouse.click(
        box["x"] + 0.75 * box["width"], box["y"] + 0.17 * box["height"]
    )  # the click lands on a track's timeline bar
    wait_for_video_time(page, 0.75 * 27 * FRAME_PERIOD_S)


@pytest.mark.parametrize("size", [(360, 640), (640, 360)])
def test_page_shows_and_marks_target_in_mobile_viewport(open_page, size):
    page = open_page(viewport=dict(zip(("width", "height"), size, strict=True)), has_touch=True, is_mobile=True)
    assert page.evaluate("document.documentElement.scrollWidth") == size[0]
    page.tap(".card")
    for selector in (".crops", "[data-verdict=not]", "#next", "#next-pending", "#close"):
        playwright_api.expect(page.locator(selector)).to_be_in_viewport(ratio=0.9)
    assert page.locator("#next").bounding_box()["height"] >= 40
    page.tap("[data-verdict=not]")
    page.tap("#close")
    playwright_api.expect(page.locator(".card").first).to_have_attribute("data-mark", "not")


def test_cards_show_sensor_and_size(open_page):
    texts = [text.replace("\xa0", " ") for text in open_page().locator(".card").all_text_contents()]
    assert len(texts) == 4 and all(re.search(r" · (thermal|both cameras) · [\d.]+ (m|px) · ", text) for text in texts)


def test_thermal_only_card_has_no_black_panel(open_page, photo_review_directory):
    page = open_page((photo_review_directory / "index.html").as_uri())
    playwright_api.expect(image := page.locator(".card img").first).to_have_js_property("naturalWidth", 320)
    pixels = cv2.imdecode(np.frombuffer(image.screenshot(), np.uint8), cv2.IMREAD_GRAYSCALE)
    assert np.mean(pixels < 10) < 0.1 and pixels[len(pixels) // 2, pixels.shape[1] // 2] > 200


def test_viewer_steps_through_video_with_linked_zoom(open_page, page_url):
    page, flight = open_page(page_url), Flight(duration_s=3, visible_hz=8.7, mount=Mount(fov_ratio=0.8))
    page.click("#open-viewer")
    for frame_index in (26, 25):
        page.keyboard.press("ArrowLeft") if frame_index == 25 else page.fill("#frame-slider", "26")
        playwright_api.expect(page.locator("#viewer-title")).to_have_text(f"Frame {frame_index + 1} of 27")
    person, canvas = flight.get_people(25 * FRAME_PERIOD_S)[0], page.locator("#visible-pane canvas")
    box = canvas.bounding_box()
    scale = min(box["width"] / 640, box["height"] / 480)
    pointer_px = box["width"] / 2 + (person.x - 319.5) * scale, box["height"] / 2 + (person.y - 239.5) * scale
    canvas.hover(position=dict(zip("xy", pointer_px, strict=True)))
    page.mouse.down()
    page.mouse.wheel(0, -600)
    page.wait_for_function("viewer.zoom > 7")
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.mouse.up()
    page.wait_for_function("!viewer.pendingDraw")
    screenshot = cv2.imdecode(np.frombuffer(page.locator("#panes").screenshot(), np.uint8), cv2.IMREAD_COLOR)
    visible, thermal = (half[100:-100, 200:-200].astype(int) for half in np.array_split(screenshot, 2, axis=1))
    for mask in ((visible[..., 2] > visible[..., 1] + 90), thermal.min(axis=2) > 0.9 * thermal.min(axis=2).max()):
        assert np.median(np.argwhere(mask), axis=0) == pytest.approx(np.divide(mask.shape, 2), abs=4 * 8 * scale)
    assert page.evaluate("Object.keys(marks)") == []  # a drag is not a click


@pytest.fixture(scope="module")
def blank_review_directory(tmp_path_factory):
    """Review a bag whose thermal camera is blank for 2 s, after which each person has a new track."""
    directory = tmp_path_factory.mktemp("blank")
    flight = Flight(duration_s=4, visible_hz=4, thermal_hz=4, mount=Mount(fov_ratio=0.8))
    frames = [
        replace(frame, load=partial(np.full, (256, 320), 30000, np.uint16))
        if frame.camera is Camera.THERMAL and 1 <= (frame.stamp_ns - flight.start_ns) / 1e9 < 3.2
        else frame
        for frame in flight.frames()
    ]
    write_bag(frames, directory / "bag")
    arguments = ["review", "--model", "lut", str(directory / "bag"), "-o", str(directory / "review")]
    drawn_numbers = set()
    with pytest.MonkeyPatch.context() as patch:
        original_render = writer.render

        def record_numbers(result, *arguments):
            drawn_numbers.update(hot_spot.track_id for hot_spot in result.hot_spots)
            return original_render(result, *arguments)

        patch.setattr(writer, "render", record_numbers)
        patch.setattr("misfit_ros.tracking.tracker.TRACK_TIMEOUT_S", 1.0)
        assert CliRunner().invoke(main, arguments, catch_exceptions=False).exit_code == 0
    return directory / "review", drawn_numbers


def test_blank_interval_is_one_warning_and_video_numbers_match_entries(open_page, blank_review_directory):
    directory, drawn_numbers = blank_review_directory
    page = open_page((directory / "index.html").as_uri())
    warnings = [text for text in page.locator("#warning-intervals li").all_text_contents() if "blank" in text]
    assert len(warnings) == 1 and "Thermal camera blank" in warnings[0]
    card_numbers = {int(text.strip("# ")) for text in page.locator(".card b").all_text_contents()}
    assert page.evaluate("membersByTrackId.size") > len(card_numbers) and drawn_numbers == card_numbers


def test_mark_touches_one_entry_of_many_and_grid_is_paged(open_page, write_minimal_page, tmp_path):
    with closing(TrackStore()) as track_store:
        for index in range(1000):
            track_store.add_sample(
                TrackSample(index, 0.5, index, 0, "</script><b>", 1, 2, True, True, None), index, None
            )
        write_minimal_page(tmp_path / "index.html", track_store, 1000)
    page = open_page((tmp_path / "index.html").as_uri())
    page.click("#next-page")
    assert page.locator(".card").count() == 120
    page.click("#target-239")
    assert page.text_content(".source") == "</script><b>"
    page.evaluate("""() => {
        window.accessedIds = new Set();
        for (const entry of listEntries()) {
            let { verdict } = entry;
            Object.defineProperty(entry, "verdict", {
                get: () => (accessedIds.add(entry.id), verdict), set: (value) => verdict = value,
            });
        }
    }""")
    page.keyboard.press("n")
    assert page.evaluate("[...accessedIds]") == [239, 240]
    assert page.evaluate("Object.values(localStorage).map((text) => text.length < 300)") == [True]
