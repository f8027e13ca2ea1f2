"""Tests of `misfit review` on a stored version 1 alert log, which has a killed session and then a complete one."""

import csv
from pathlib import Path

import pytest
from click.testing import CliRunner

from misfit_ros.cli.main import main

LOG_PATH = Path(__file__).parents[1] / "fixtures/alert_log_1/alerts.jsonl"


def run_review(*arguments):
    return CliRunner().invoke(main, ["review", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture(scope="module")
def log_review(tmp_path_factory):
    """Review a copy of the log that has another suffix and a zero-filled end. Return the directory and the output."""
    directory = tmp_path_factory.mktemp("log")
    (directory / "flight.txt").write_bytes(LOG_PATH.read_bytes() + bytes(4096))
    return directory / "review", run_review(directory / "flight.txt", "-o", directory / "review").output


def test_review_lists_each_sessions_targets_at_their_latest_positions(log_review):
    with (log_review[0] / "hot_spots.csv").open(encoding="utf-8-sig") as file:
        columns = ("target_id", "latitude_deg", "longitude_deg", "bearing_deg", "frames", "sensor")
        rows = {row["track_id"]: tuple(row[column] for column in columns) for row in csv.DictReader(file)}
    assert rows == {
        "1": ("1", "46.4996692", "8.2506193", "", "7", "thermal"),
        "2": ("2", "46.4996839", "8.2507993", "", "7", "thermal"),
        "3": ("3", "46.4996891", "8.2508723", "", "8", "thermal"),
        "4": ("4", "46.4995619", "8.2507058", "", "8", "thermal"),
        "1001": ("1001", "46.49981", "8.25039", "", "1", "visible"),
        "1003": ("1003", "", "", "45.0", "1", "both"),
        "1004": ("1001", "46.49981", "8.25039", "", "1", "visible"),
    }


@pytest.mark.parametrize(
    "text",
    [
        "Found 6 hot spots",
        "Searched 18 of 19 thermal frames",
        "1 frame: the thermal image was blank, in session b4bb (0.2 s)",
        "2 frames: the computer could not keep up, in session 5e21 (0.4 to 0.5 s)",
        "has no coverage after 2027-01-09T19:08:15+00:00, in session b4bb",
        "no frame was processed in the last 30 s of the log, in session 5e21",
        "2 damaged lines",
    ],
)
def test_review_reports_what_was_not_searched(log_review, text):
    assert text in log_review[1]


def test_page_shows_the_logs_crops(log_review, open_page):
    page = open_page((log_review[0] / "index.html").as_uri())
    page.wait_for_function("[...document.images].filter((image) => image.naturalWidth).length >= 6")
    assert page.evaluate("listEntries().length") == 6


def test_review_rejects_other_json_lines_and_mixed_inputs(tmp_path):
    (other_path := tmp_path / "other.jsonl").write_text('{"a": 1}\n')
    assert "no alert log record" in run_review(other_path, "-o", tmp_path / "review").output
    assert "separately" in run_review(LOG_PATH, tmp_path, "-o", tmp_path / "review").output
    assert not (tmp_path / "review").exists()
