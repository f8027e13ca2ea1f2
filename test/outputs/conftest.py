import time

import pytest

from misfit_ros.outputs.alert_records import AlertRecord, PositionFields


@pytest.fixture
def wait_until():
    def poll_condition(condition, timeout_s=30):
        deadline_s = time.monotonic() + timeout_s
        while not (value := condition()):
            assert time.monotonic() < deadline_s, f"the condition is false after {timeout_s} s"
            time.sleep(0.005)
        return value

    return poll_condition


@pytest.fixture
def build_alert():
    """Provide a function that builds a record of a track, in the southern and western hemispheres by default."""

    def build_record(track_id, kind="raised", latitude_deg=-33.8678512, **changes):
        position = PositionFields(latitude_deg, -151.2073289, 12.31, "terrain", 5, "2026-06-01T14:03:09.000+02:00")
        values = {"session": "a1b2c3d4", "kind": kind, "stamp_ns": 5, "track_id": track_id, "target_id": track_id}
        values |= {"sensor": "thermal", "score": 0.8, "x": 10.0, "y": 20.0, "position": position}
        return AlertRecord(**values | changes)

    return build_record
