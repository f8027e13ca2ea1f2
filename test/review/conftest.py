"""Fixtures for the tests of `misfit review`."""

import shutil
from collections import defaultdict
from pathlib import Path

import pytest
from click.testing import CliRunner

from misfit_ros.cli.main import main
from misfit_ros.recordings.bags.writer import write_bag
from misfit_ros.recordings.flight import Flight, Mount
from misfit_ros.review.page import write_page
from misfit_ros.review.writer import OUTPUT_FILE_NAMES

INPUT_CLOCK_SCRIPT = """{
    let nowMs = 0;
    performance.now = () => nowMs;
    const advanceClock = () => nowMs += window.clockStepMs ?? 1000;
    for (const name of ["pointerdown", "keydown"]) addEventListener(name, advanceClock, true);
}"""


@pytest.fixture(scope="session")
def review_directory(tmp_path_factory):
    """Run `misfit review` on a synthetic 27-frame bag with four people, and return the output directory."""
    directory = tmp_path_factory.mktemp("flight")
    write_bag(Flight(duration_s=3, visible_hz=8.7, mount=Mount(fov_ratio=0.8)).frames(), directory / "bag")
    radiometric_options = "--set", "thermal.celsius_per_count=0.01", "--set", "thermal.celsius_at_zero=-273.15"
    arguments = [
        "review",
        "--model",
        "lut",
        str(directory / "bag"),
        "-o",
        str(directory / "review"),
        *radiometric_options,
    ]
    assert "Found 4 hot spots in 27 frames" in CliRunner().invoke(main, arguments, catch_exceptions=False).output
    return directory / "review"


@pytest.fixture(scope="session")
def version_1_directory():
    """Return the stored card of two thermal photos, its version 1 review, and the marks saved from that review."""
    return Path(__file__).parent / "fixtures" / "version_1"


@pytest.fixture(scope="session")
def photo_review_directory(version_1_directory, tmp_path_factory):
    """Review the stored card again, replacing a copy of its version 1 review, and return the output directory."""
    directory = shutil.copytree(version_1_directory / "review", tmp_path_factory.mktemp("photos") / "review")
    arguments = ["review", "--model", "lut", str(version_1_directory / "card"), "-o", str(directory), "--overwrite"]
    assert "Found 3 hot spots in 2 frames" in CliRunner().invoke(main, arguments, catch_exceptions=False).output
    return directory


@pytest.fixture(scope="session")
def save_download():
    """Return a function that clicks a button of the export menu, and returns the path of the downloaded file."""

    def click_and_save(page, selector, directory):
        with page.expect_download() as download:
            page.locator(selector).dispatch_event("click")
        download.value.save_as(path := directory / download.value.suggested_filename)
        return path

    return click_and_save


@pytest.fixture(scope="session")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    offline_flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=offline_flags)


@pytest.fixture(scope="session")
def idle_pages():
    """Return the pages that tests have finished with, by their context's options. A new context takes about 1 s."""
    return defaultdict(list)


@pytest.fixture
def open_page(browser, idle_pages, request):
    """Return a function that opens the review page in a browser context of its own, which has no stored marks.

    The page's clock advances by `clockStepMs` (1 s unless a test sets it) at each input, so that its guards against
    double taps do not depend on the machine's load. The test fails at teardown if a page raised a script error or
    requested a URL outside its own directory.
    """
    opened_pages, errors = [], []

    def open_in_idle_page(page_url=None, **options):
        page_url = page_url or (request.getfixturevalue("review_directory") / "index.html").as_uri()
        if pool := idle_pages[repr(options)]:
            page = pool.pop()
        else:
            (page := browser.new_context(**options).new_page()).add_init_script(INPUT_CLOCK_SCRIPT)
        allowed_prefixes = ("blob:", "data:", page_url.rpartition("/")[0])
        listeners = {
            "pageerror": lambda error: errors.append(error),
            "request": lambda request: request.url.startswith(allowed_prefixes) or errors.append(request.url),
        }
        for event_name, listener in listeners.items():
            page.on(event_name, listener)
        opened_pages.append((page, pool, listeners))
        page.goto(page_url)
        return page

    yield open_in_idle_page
    for page, pool, listeners in opened_pages:
        page.evaluate("localStorage.clear()")
        page.emulate_media(media="null")
        for event_name, listener in listeners.items():
            page.remove_listener(event_name, listener)
        pool.append(page)
    assert errors == []


@pytest.fixture(scope="session")
def write_minimal_page():
    """Return a function that writes only the HTML page of a TrackStore, with no video or images."""

    def write_to_path(path, track_store, target_count, map_report=None, title=""):
        counts = {
            "target_count": target_count,
            "frame_count": target_count,
            "duration_s": target_count,
            "frame_period_s": 1,
        }
        empty_context = {
            "coverage_report": {"searched": 0, "thermal_frames": 0},
            "gap_descriptions": [],
            "unlocated_message": "",
        }
        write_page(
            path,
            track_store,
            map_report,
            review_id="minimal",
            title=title,
            file_names=OUTPUT_FILE_NAMES,
            **counts,
            **empty_context,
        )

    return write_to_path
