import json

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

from misfit_ros.cli.main import main
from misfit_ros.frames import Camera, Frame
from misfit_ros.recordings.bags.writer import BagWriter

GREY_IMAGE = np.zeros((122, 160), np.uint8)


def run_inspect(*arguments):
    result = CliRunner().invoke(main, ["inspect", *map(str, arguments)])
    assert result.exit_code == 0, result.output
    return json.loads(result.output) if "--json" in arguments else result.output


def write_test_bag(path, thermal_offset_s=0.0, missing_indices=(), as_jpeg=False):
    """Write a 5 s bag with visible frames at 30 Hz and thermal frames at 10 Hz, captured 4 ms later.

    `thermal_offset_s` is added to the thermal stamps. Thermal frames are omitted at the visible frame indices in
    `missing_indices`.
    """
    with BagWriter(path) as writer:
        for index in range(150):
            time_ns = 10**12 + round(index * 1e9 / 30)
            writer.write_image(
                "/image_raw", np.zeros((6, 8, 3), np.uint8), Frame(Camera.VISIBLE, time_ns, time_ns, None)
            )
            time_ns += 4_000_000
            frame = Frame(Camera.THERMAL, time_ns + round(thermal_offset_s * 1e9), time_ns, None)
            if index % 3 or index in missing_indices:
                continue
            if as_jpeg:
                writer.write_compressed_image(
                    "/lepton/compressed",
                    "mono16; jpeg compressed mono8",
                    cv2.imencode(".jpg", GREY_IMAGE)[1].tobytes(),
                    frame,
                )
            else:
                writer.write_image("/lepton", GREY_IMAGE[:120].astype(np.uint16), frame)
    return path


def test_inspect_reports_topics_and_no_problems_for_valid_bag(tmp_path):
    report = run_inspect(write_test_bag(tmp_path / "bag"), "--json")
    topic_fields = [
        [topic[key] for key in ("camera", "messages", "encodings", "sizes", "rate_hz", "gaps")]
        for topic in report["topics"]
    ]
    assert topic_fields == [
        ["visible", 150, ["rgb8"], [[8, 6]], 30, 0],
        ["thermal", 50, ["mono16"], [[160, 120]], 10, 0],
    ]
    assert (report["messages"], report["pairing"]["pairs"], report["pairing"]["max_skew_s"], report["problems"]) == (
        200,
        50,
        0.004,
        [],
    )
    text = run_inspect(tmp_path / "bag")
    assert "thermal, mono16, 160x120, 10 Hz" in text and "thermal/image is /lepton" in text and "No problems" in text


def test_inspect_reports_each_problem_with_its_remedy(tmp_path):
    report = run_inspect(
        write_test_bag(tmp_path / "bag", thermal_offset_s=37, missing_indices=range(61, 90), as_jpeg=True), "--json"
    )
    assert report["pairing"]["clock_offset_s"] == pytest.approx(37, abs=0.05)
    for expected_fragment in (
        "depth was lost",
        "format to png",
        "1 gap, the longest 1.00 s",
        "thermal.crop_bottom_rows",
        "sync.",
        "one camera only",
    ):
        assert expected_fragment in " ".join(report["problems"])


def test_inspect_counts_messages_in_bag_without_image_topics(data):
    report = run_inspect(data / "bags/humble_split_zstd_sqlite3", "--json")
    assert report["messages"] == 775 and "no image topics" in report["problems"][0]
    assert run_inspect(data / "bags/rolling_empty_sqlite3", "--json")["messages"] == 0
