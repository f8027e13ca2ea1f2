"""Every thermal frame is searched or recorded as skipped, despite camera, transport and file faults."""

import csv
import json
import math
import subprocess
import sys
from dataclasses import replace

import av
import cv2
import numpy as np
import pytest
from click.testing import CliRunner

from misfit_ros.cli.main import main
from misfit_ros.coverage import NO_FRAMES_REASON, SearchCoverage, SkipReason
from misfit_ros.errors import ImageError
from misfit_ros.frames import Camera, Frame, Pair
from misfit_ros.pipeline import Pipeline
from misfit_ros.preprocessing.preparer import create_pair
from misfit_ros.recordings import open_recording
from misfit_ros.recordings.bags.writer import write_bag
from misfit_ros.recordings.flight import Flight
from misfit_ros.recordings.fusing import fuse_recording
from misfit_ros.views import list_warnings, radio_jpeg

VISIBLE, THERMAL = Camera
FLIGHT = Flight(duration_s=2, visible_size=(320, 240))


def run_cli(*arguments, code=0):
    result = CliRunner().invoke(main, [*map(str, arguments), "--model", "lut"], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def run_review(tmp_path, *inputs):
    """Run `misfit review`, check that the page and terminal state the coverage, and return CSV rows and coverage."""
    output, directory = run_cli("review", *inputs, "-o", tmp_path / "review"), tmp_path / "review"
    record, page = json.loads((directory / "searched.json").read_text()), (directory / "index.html").read_text()
    assert record["thermal_frames"] == record["searched"] + sum(gap["count"] for gap in record["not_searched"])
    total = f"Searched {record['searched']} of {record['thermal_frames']} thermal"
    last_lines = output[output.index(total) :]
    for text in (total, *(gap["reason"] for gap in record["not_searched"])):
        assert text in last_lines and text in page[: page.index("<video")]
    with (directory / "hot_spots.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file)), record


def render_sea(person_x=None, seed=0):
    image = np.full((256, 320), 80, np.float32)
    if person_x is not None:
        cv2.ellipse(image, (round(person_x), 128), (2, 5), 0, 0, 360, 220, -1)
    return (cv2.GaussianBlur(image, (0, 0), 0.7) + np.random.default_rng(seed).normal(0, 1, image.shape)).astype("u1")


def write_video(path, images):
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", 30)
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = 320, 256, "yuv420p"
        for image in images:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.dstack([image] * 3), format="rgb24")))
        file.mux(stream.encode(None))
    return path


def write_photos(directory, count, cameras=Camera):
    for camera in cameras:
        (directory / camera.value).mkdir(parents=True)
        for index in range(count):
            cv2.imwrite(str(directory / camera.value / f"{index}.png"), getattr(FLIGHT, camera.value)(index))
    return directory


def test_person_detected_between_visible_frames_is_listed_and_marked_in_the_next_image(tmp_path, pipeline):
    def create_frame(camera, time_s, image):
        return Frame(camera, 10**12 + round(time_s * 1e9), 10**12 + round(time_s * 1e9), image.copy)

    frames = [create_frame(VISIBLE, time_s, FLIGHT.visible(time_s)) for time_s in (0, 3, 6)]
    frames += [create_frame(THERMAL, i / 9, render_sea(60 + 2 * i if 30 < i < 40 else None, i)) for i in range(55)]
    write_bag(sorted(frames, key=lambda frame: frame.stamp_ns), tmp_path / "bag")
    rows, record = run_review(tmp_path, tmp_path / "bag")
    assert [record[key] for key in ("thermal_frames", "searched", "not_searched")] == [55, 55, []]
    assert [row["frames"] for row in rows if row["sensor"] != "visible"] == ["9"]

    results = [result for _, result in fuse_recording(open_recording([tmp_path / "bag"]), pipeline)]
    assert [result.stamp_ns - 10**12 for result in results[-2:]] == [3 * 10**9, 6 * 10**9]
    assert [spot.thermal_x for spot in results[-1].glimpses] == pytest.approx([138], abs=3)


@pytest.mark.parametrize("burst_s", [0.25, 1, 2])
@pytest.mark.parametrize("delayed_camera", Camera)
def test_bag_recorded_in_bursts_gives_the_same_pairs(tmp_path, burst_s, delayed_camera):
    flight = Flight(duration_s=6, thermal_hz=9, visible_size=(32, 24), thermal_size=(32, 24))

    def delay_frame(frame):
        due_s = math.ceil((flight.stamp_to_time_s(frame.stamp_ns) + 0.004) / burst_s) * burst_s
        return (
            replace(frame, arrival_ns=flight.start_ns + round(due_s * 1e9)) if frame.camera is delayed_camera else frame
        )

    write_bag(flight.frames(), tmp_path / "even")
    write_bag(sorted(map(delay_frame, flight.frames()), key=lambda frame: frame.arrival_ns), tmp_path / "bursts")
    even, bursts = (
        [(pair.visible.stamp_ns, pair.thermal.stamp_ns) for pair in open_recording([tmp_path / name]).read_pairs()]
        for name in ("even", "bursts")
    )
    assert bursts == even and len(even) == 54


def test_frames_repeated_by_a_codec_are_not_reported_as_frozen(tmp_path):
    y, x = np.mgrid[:256, :320]
    waves = (np.uint8(110 + 30 * np.sin(y / 9 + x / 31 + index * 0.15)) for index in range(45))
    videos = (
        write_video(tmp_path / "v.mp4", waves),
        write_video(tmp_path / "t.mp4", (render_sea(160, i) for i in range(45))),
    )
    rows, record = run_review(tmp_path, *videos)
    assert ([row["frames"] for row in rows], record["not_searched"]) == (["45"], [])
    assert "FROZEN" not in (tmp_path / "review/index.html").read_text()


def test_valid_thermal_photos_are_searched_despite_invalid_visible_photos(tmp_path):
    directory = write_photos(tmp_path / "photos", 5)
    (directory / "visible/1.png").write_bytes(b"")
    (directory / "visible/2.png").unlink()
    (directory / "thermal/3.png").write_bytes((directory / "thermal/3.png").read_bytes()[:500])
    (directory / "thermal/4.png").rename(directory / "thermal/4.heic")
    _, record = run_review(tmp_path, directory)
    assert (record["thermal_frames"], record["searched"]) == (4, 3)
    assert [(gap["count"], gap["files"]) for gap in record["not_searched"]] == [
        (1, ["3.png"]),
        (0, ["thermal/4.heic"]),
    ]
    assert (record["visible_frames"], record["visible_searched"]) == (4, 3)  # 4.png is searched without a partner


@pytest.mark.parametrize("kind", ["photo", "photos", "folder", "video", "bag"])
def test_commands_accept_thermal_only_input(tmp_path, kind):
    directory = write_photos(tmp_path / "photos", 2, [THERMAL])
    write_bag((frame for frame in FLIGHT.frames() if frame.camera is THERMAL), tmp_path / "bag")
    write_video(tmp_path / "t.mp4", (render_sea(100 + index, index) for index in range(10)))
    path, frames, people = {
        "photo": (directory / "thermal/0.png", 1, 4),
        "photos": (directory / "thermal", 2, 8),
        "folder": (directory, 2, 8),
        "video": (tmp_path / "t.mp4", 10, 1),
        "bag": (tmp_path / "bag", 18, 4),
    }[kind]
    rows, record = run_review(tmp_path, path)
    assert len(rows) == people
    assert [record[key] for key in ("thermal_frames", "searched", "not_searched")] == [frames, frames, []]
    run_cli("fuse", path, "-o", tmp_path / "fused")
    assert [cv2.imread(str(file)).shape for file in (tmp_path / "fused").iterdir()] == [(256, 320, 3)] * frames
    assert "No problems found." in run_cli("inspect", path)


def test_review_searches_visible_only_input_as_visible(tmp_path):
    directory = write_photos(tmp_path / "photos", 1, [VISIBLE])
    for path in (directory, directory / "visible", directory / "visible/0.png"):
        output = run_cli("review", path, "-o", tmp_path / "review", "--overwrite")
        assert "Searched 1 of 1 visible frames" in output and "thermal frames" not in output


def test_unaligned_thermal_keeps_its_aspect_ratio(pipeline):
    result = pipeline.process(np.zeros((360, 640, 3), np.uint8), FLIGHT.thermal(0), 0)
    corners = result.alignment.to_visible(np.array([(0, 0), (320, 256)]) - 0.5) + 0.5
    assert corners == pytest.approx(np.array([(95, 0), (545, 360)]))


def test_coverage_records_thermal_outages_with_their_times(tmp_path):
    flight = replace(FLIGHT, duration_s=5, visible_hz=10, thermal_hz=10)
    times_s = {frame: flight.stamp_to_time_s(frame.stamp_ns) for frame in flight.frames()}
    write_bag((f for f, s in times_s.items() if f.camera is VISIBLE or s < 1.05 or 2.95 < s < 3.55), tmp_path / "bag")
    (gap,) = run_review(tmp_path, tmp_path / "bag")[1]["not_searched"]
    assert gap["reason"] == NO_FRAMES_REASON
    assert np.array(gap["times"]) == pytest.approx(np.array([(1, 3), (3.5, 4.9)]), abs=0.11)


def test_coverage_counts_frames_missing_from_a_truncated_bag(tmp_path):
    write_bag(FLIGHT.frames(), tmp_path / "bag", "mcap")
    (storage,) = (tmp_path / "bag").glob("*.mcap")
    storage.write_bytes(storage.read_bytes()[: storage.stat().st_size // 2])
    _, record = run_review(tmp_path, tmp_path / "bag")
    assert 4 < record["searched"] < 12 and record["thermal_frames"] == 18
    assert any(storage.name in gap["reason"] for gap in record["not_searched"])


def test_undecodable_image_is_skipped_and_shown_in_the_banner(pipeline):
    def raise_image_error():
        raise ImageError("cut off")

    def process_index(index, failing_camera=None):
        frames = (
            Frame(
                camera,
                index,
                index,
                raise_image_error if camera is failing_camera else getattr(FLIGHT, camera.value)(index / 10).copy,
            )
            for camera in Camera
        )
        return pipeline.try_process_pair(Pair(*frames, index * 10**8))

    search_only, unreadable, after = process_index(0, VISIBLE), process_index(1, THERMAL), process_index(2)
    assert (search_only.pictured, search_only.searched, len(search_only.hot_spots)) == (False, True, 4)
    assert (unreadable.pictured, unreadable.searched, unreadable.visible_searched) == (False, False, True)
    assert (after.coverage.thermal_frames, after.coverage.recent_miss) == (3, SkipReason.UNREADABLE)
    assert "1 FRAME NOT SEARCHED: UNREADABLE" in list_warnings(after, after.settings.view)
    without_thermal = pipeline.process(FLIGHT.visible(0.3), None, 3 * 10**8)
    assert not without_thermal.searched and "ONLY THE VISIBLE IMAGE WAS SEARCHED" in list_warnings(
        without_thermal, without_thermal.settings.view
    )


def test_view_marks_a_single_detection_for_one_second(pipeline):
    marked_indices = []
    for index in range(15):
        result = pipeline.process(None, render_sea(160 if index == 1 else None, index), index * 10**8)
        bgr = cv2.imdecode(np.frombuffer(radio_jpeg(result, result.settings.view), np.uint8), cv2.IMREAD_COLOR)
        marked_indices += [index] * bool((bgr[100:156, 130:190, 0] - bgr[100:156, 130:190, 2].astype(int) > 100).any())
        assert len(result.hot_spots) == (index == 1)
    assert marked_indices in (list(range(1, 11)), list(range(1, 12)))


def test_setting_changed_during_a_pair_applies_from_the_next_pair():
    pipeline = Pipeline.create({"model": "lut", "alignment.mode": "off"})
    expected = pipeline.process(None, FLIGHT.thermal(0), 0)

    def load():
        pipeline.change({"warm_tint": False, "thermal.polarity": "black_hot", "hot_spots.sensitivity": 0})
        return FLIGHT.thermal(0)

    pipeline.reset()
    result = pipeline.process_pair(Pair(None, Frame(THERMAL, 0, 0, load), 0))
    assert np.array_equal(result.fused, expected.fused) and result.hot_spots == expected.hot_spots
    assert pipeline.process(None, FLIGHT.thermal(0), 1).thermal_grey.mean() != result.thermal_grey.mean()


def test_overwrite_never_replaces_a_file_inside_an_input_bag(tmp_path):
    write_bag(replace(FLIGHT, duration_s=0.3).frames(), bag := tmp_path / "bag")
    before = {file: file.read_bytes() for file in bag.iterdir()}
    for input_path in (bag, *before):
        for file in before:
            run_cli("fuse", input_path, "-o", tmp_path / "o.mp4", "--save-calibration", file, "--overwrite", code=1)
    assert {file: file.read_bytes() for file in bag.iterdir()} == before


def test_commands_run_without_torch(tmp_path):
    script = "import sys; sys.modules['torch'] = None; from misfit_ros.cli.main import main; main()"
    command = [sys.executable, "-c", script]
    directory = write_photos(tmp_path / "photos", 1)
    completed = subprocess.run([*command, "review", directory, "-o", tmp_path / "r"], capture_output=True, text=True)
    assert "Found 4 hot spots" in completed.stdout, completed.stderr
    refused = subprocess.run([*command, "train", directory, "-o", tmp_path / "t"], capture_output=True, text=True)
    assert "[train] extra" in refused.stderr and "Traceback" not in refused.stderr


def test_coverage_records_two_outages_separated_by_one_frame():
    record = SearchCoverage()
    for time_ms in (0, 100, 200, 300, 2300, 4300, 4400):
        record.record_frame(time_ms * 10**6)
    assert [gap["times"] for gap in record.finish()["not_searched"]] == [[(0.3, 2.3), (2.3, 4.3)]]


def test_review_counts_a_thermal_frame_once_however_many_images_reuse_it(tmp_path):
    write_bag(replace(FLIGHT, duration_s=0.6).frames(), tmp_path / "bag")
    rows, record = run_review(tmp_path, tmp_path / "bag", "--set", "sync.policy=latest")
    assert max(int(row["frames"]) for row in rows) == record["thermal_frames"]


def test_visible_frame_skipped_in_an_overload_is_recorded_with_that_reason():
    pipeline, pair = Pipeline.create({"model": "lut"}), create_pair(FLIGHT.visible(0), None, 0, 0, False)
    pipeline.process_pair(pair, search=False, skip_reason=SkipReason.OVERLOAD)
    gaps = pipeline.record.finish()["visible_not_searched"]
    assert [(gap["reason"], gap["count"]) for gap in gaps] == [(SkipReason.OVERLOAD.value, 1)]
