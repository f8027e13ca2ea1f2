"""Tests of the on-board log, which is read back with the reader that `misfit review` uses."""

import base64
import fcntl
import json
import resource
from contextlib import closing

import pytest

from misfit_ros.coverage import SearchCoverage
from misfit_ros.errors import RecordingError
from misfit_ros.outputs import alert_log
from misfit_ros.outputs.alert_log import AlertLog
from misfit_ros.outputs.alert_records import FootprintRecord, SessionRecord, encode_record
from misfit_ros.recordings.alert_log import read_alert_logs

SESSION = SessionRecord("a1b2c3d4", "/misfit_fusion", "2026-06-01T12:00:00+00:00")
RESTARTED_SESSION = SessionRecord("ffff", "/misfit_fusion", "2026-06-01T12:30:00+00:00")
CROP = base64.b64encode(bytes(range(250)) * 6).decode()


@pytest.fixture(autouse=True)
def extend_close_timeout(monkeypatch):
    """Let the log finish on a busy machine."""
    monkeypatch.setattr(alert_log, "CLOSE_TIMEOUT_S", 60)


def write_log(path, records, session=SESSION, **options):
    with closing(AlertLog(path, session, **options)) as log:
        for record in records:
            log.append(record)
    assert not log.error


def read_latitudes(*paths):
    """Return each track's latest latitude by (session, track ID)."""
    return {
        (session.session_id, track_id): track.position.latitude_deg
        for session in read_alert_logs(paths)[0]
        for track_id, track in session.tracks.items()
    }


def test_log_records_every_alert_and_update_in_order(tmp_path, build_alert):
    records = [build_alert(1, crop_jpeg=CROP), *(build_alert(1, "updated", 10 + index) for index in range(20))]
    write_log(path := tmp_path / "new/alerts.jsonl", [*records, build_alert(2), build_alert(2, "retracted")])
    header, *lines = map(json.loads, path.read_text().splitlines())
    assert (header["record"], header["version"]) == ("misfit_alert_log", 1)
    assert [line["position"]["latitude_deg"] for line in lines[:21]] == [-33.8678512, *range(10, 30)]
    assert read_latitudes(path) == {("a1b2c3d4", 1): 29}
    assert read_alert_logs([path])[0][0].tracks[1].crop_jpeg == base64.b64decode(CROP)


def test_log_syncs_file_and_directory_before_it_counts_a_record(tmp_path, build_alert, wait_until, monkeypatch):
    path, synced, fsync = tmp_path / "alerts.jsonl", [], alert_log.os.fsync

    def record_sync(descriptor):
        fsync(descriptor)
        synced.append((alert_log.os.fstat(descriptor).st_ino, path.stat().st_size))

    monkeypatch.setattr(alert_log.os, "fsync", record_sync)
    with closing(AlertLog(path, SESSION)) as log:
        log.append(build_alert(1))
        wait_until(lambda: log.written_count)
        assert (path.stat().st_ino, path.stat().st_size) in synced
        assert tmp_path.stat().st_ino in dict(synced)


@pytest.mark.parametrize("tail", [b'{"record":"alert","sess', bytes(4096), b'{"rec' + bytes(3_000_000), b"\xff\xfe["])
def test_damaged_last_line_loses_nothing_else_and_a_restart_appends(tmp_path, build_alert, tail):
    write_log(path := tmp_path / "alerts.jsonl", [build_alert(1), build_alert(1, "updated", 11)])
    path.write_bytes(path.read_bytes() + tail)
    assert read_latitudes(path) == {("a1b2c3d4", 1): 11}
    assert "damaged line" in read_alert_logs([path])[1]["not_searched"][-1]["reason"]
    write_log(path, [build_alert(1, "raised", 22, session="ffff")], RESTARTED_SESSION)
    assert read_latitudes(path) == {("a1b2c3d4", 1): 11, ("ffff", 1): 22}


@pytest.mark.parametrize("content", [b"", bytes(512), b'{"record":"mis'])
def test_log_appends_after_a_power_cut_in_its_first_line(tmp_path, build_alert, content):
    (path := tmp_path / "alerts.jsonl").write_bytes(content)
    write_log(path, [build_alert(1, "raised", 11)])
    assert read_latitudes(path) == {("a1b2c3d4", 1): 11}


def test_reader_skips_invalid_values_and_accepts_bom_and_crlf(tmp_path, build_alert):
    lines = [SESSION, build_alert(1, "raised", 11), build_alert(1, "updated", 91), build_alert(2, score="high")]
    (path := tmp_path / "alerts.jsonl").write_bytes(
        b"\xef\xbb\xbf" + b"".join(map(encode_record, lines)).replace(b"\n", b"\r\n") + b"[]\r\n\r\n"
    )
    assert read_latitudes(path) == {("a1b2c3d4", 1): 11}
    assert read_alert_logs([path])[1]["not_searched"][-1]["reason"].startswith("3 damaged lines")


def test_reader_rejects_a_later_version(tmp_path):
    (path := tmp_path / "alerts.jsonl").write_bytes(encode_record(SessionRecord("a", "", "", 2)))
    with pytest.raises(RecordingError, match="version 2"):
        read_alert_logs([path])


def test_reader_prefers_the_later_of_two_copies(tmp_path, build_alert):
    records = [build_alert(1, "raised", 11), build_alert(1, "updated", 12, stamp_ns=9)]
    write_log(old_path := tmp_path / "old.jsonl", records[:1])
    write_log(new_path := tmp_path / "new.jsonl", records)
    assert read_latitudes(new_path, old_path) == read_latitudes(old_path, new_path) == {("a1b2c3d4", 1): 12}


def test_compaction_bounds_the_size_and_keeps_each_latest_position(tmp_path, build_alert, monkeypatch):
    sizes, fsync = [], alert_log.os.fsync
    monkeypatch.setattr(
        alert_log.os, "fsync", lambda file: (fsync(file), sizes.append(alert_log.os.fstat(file).st_size))
    )
    monkeypatch.setattr(alert_log, "MAX_BATCH_RECORDS", 10)
    monkeypatch.setattr(alert_log, "MIN_COMPACTION_STEP_BYTES", 0)
    path, max_bytes = tmp_path / "alerts.jsonl", 100_000
    write_log(path, [build_alert(1, "raised", 5, session="ffff")], RESTARTED_SESSION)
    records = [build_alert(track_id, crop_jpeg=CROP, score=track_id / 100) for track_id in range(1, 31)]
    records += [
        build_alert(track_id, "updated", step + track_id / 100) for step in range(30) for track_id in range(1, 31)
    ]
    records += [build_alert(3, "updated", position=None), build_alert(4, "retracted")]
    write_log(path, records, max_bytes=max_bytes)
    assert max(sizes) <= max_bytes < len(b"".join(map(encode_record, records))) / 4
    expected = {("a1b2c3d4", track_id): 29 + track_id / 100 for track_id in range(1, 31) if track_id != 4}
    assert read_latitudes(path) == expected | {("ffff", 1): 5}
    tracks = read_alert_logs([path])[0][1].tracks
    assert tracks[30].crop_jpeg and not tracks[1].crop_jpeg
    assert [child.name for child in tmp_path.iterdir()] == [path.name]


@pytest.mark.parametrize(
    ("max_bytes", "expected_crops", "footprint_count"), [(9000, [True, False], 7), (2, [False] * 2, 0)]
)
def test_compaction_drops_old_footprints_and_then_crops(
    tmp_path, build_alert, max_bytes, expected_crops, footprint_count
):
    footprints = [FootprintRecord("a", "thermal", True, index, 1.0, 2.0, [], []) for index in range(100)]
    alerts = [build_alert(1, crop_jpeg=CROP, score=0.1), build_alert(2, crop_jpeg=CROP, sensor="visible")]
    (path := tmp_path / "alerts.jsonl").write_bytes(b"".join(map(encode_record, [SESSION, *alerts, *footprints])))
    write_log(path, [], max_bytes=max_bytes)
    session, *others = read_alert_logs([path])[0]
    assert [bool(track.crop_jpeg) for track in session.tracks.values()] == expected_crops
    stamps_ns = [footprint.stamp_ns for other in others for footprint in other.footprints]
    assert stamps_ns == list(range(100 - footprint_count, 100))


def test_blocked_disk_neither_blocks_append_nor_grows_memory(tmp_path, build_alert, monkeypatch):
    monkeypatch.setattr(alert_log, "MAX_PENDING_RECORDS", 50)
    with (path := tmp_path / "alerts.jsonl").open("wb") as file, closing(AlertLog(path, SESSION)) as log:
        fcntl.flock(file, fcntl.LOCK_EX)
        for index in range(3000):
            log.append(build_alert(index % 3, "updated", 1 + index / 100))
        assert log.pending_count <= 53
        with monkeypatch.context() as patch:
            patch.setattr(alert_log, "STALL_TIMEOUT_S", 0)
            assert "has not finished" in log.error
        fcntl.flock(file, fcntl.LOCK_UN)
    assert read_latitudes(path) == {("a1b2c3d4", index % 3): 1 + index / 100 for index in range(2997, 3000)}


def test_full_disk_is_reported_and_its_records_are_written_later(tmp_path, build_alert, wait_until, monkeypatch):
    monkeypatch.setattr(alert_log, "RETRY_PERIOD_S", 0.01)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    (path := tmp_path / "alerts.jsonl").write_bytes(
        encode_record(SESSION) + (b" " * 999 + b"\n") * 10**4
    )  # above any other open file
    with closing(AlertLog(path, SESSION)) as log:
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (10**7 + 1000, limits[1]))
            log.append(build_alert(1, "raised", 11, crop_jpeg=CROP))
            assert wait_until(lambda: log.error) == f"cannot write the alert log {path}: File too large"
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        wait_until(lambda: not log.error)
    assert [json.loads(line)["record"] for line in path.read_bytes().split()].count("alert") == 1


def test_log_refuses_a_file_with_other_content(tmp_path, build_alert, wait_until):
    (path := tmp_path / "calibration.yaml").write_text("scale: 2\n")
    with closing(AlertLog(path, SESSION)) as log:
        log.append(build_alert(1))
        assert "other content" in wait_until(lambda: log.error)
    assert path.read_text() == "scale: 2\n"


def test_coverage_report_for_the_log_does_not_repeat_an_open_outage():
    coverage = SearchCoverage()
    for stamp_ns in (0, 10**8):
        coverage.record_frame(stamp_ns)
    for second in (2, 3):
        coverage.record_missing_thermal(second * 10**9)
        assert [gap["times"] for gap in coverage.build_report()["not_searched"]] == [[(0.1, second)]]
