"""Tests of times, velocities and bearings in the review's table and map."""

from contextlib import closing
from datetime import datetime, timezone

import pytest

from misfit_ros.geolocation import Bearing, GeoPosition
from misfit_ros.geolocation.coordinates import EnuOrigin
from misfit_ros.review.tables import iter_target_features, serialize_track
from misfit_ros.review.track_store import TrackSample, TrackStore


def test_row_and_map_give_time_and_velocity_of_position_then_later_bearing():
    times = [datetime(2025, 6, 1, 12, minute, tzinfo=timezone.utc) for minute in (1, 2)]
    sample = TrackSample(1, 0.9, 0, 0, "", 0.0, 0.0, True, True, None, frame_time="2025-06-01T12:00:00+00:00")
    with closing(TrackStore()) as store:
        store.add_sample(sample, 1, None, Bearing(46.0, 11.0, 10.0, 6.0))
        position = GeoPosition(47.0, 11.0, 9.0, "rangefinder", 60 * 10**9, times[0], 1.42, 90.0)
        store.add_sample(sample._replace(size_m=1.66), 1, position)
        assert next(store.iter_tracks()).bearing is None
        store.add_sample(sample, 1, None, Bearing(47.001, 11.0, 90.0, 6.0, 120 * 10**9, times[1]))
        row = serialize_track(next(store.iter_tracks()))
        point, line = iter_target_features(store.iter_targets())
    assert [row[column][11:16] for column in ("frame_time", "time", "bearing_time")] == ["12:00", "12:01", "12:02"]
    assert [row[column] for column in ("speed_m_s", "course_deg", "size_m", "bearing_deg")] == [1.4, 90, 1.7, 90]
    properties, line_end = point["properties"], line["geometry"]["coordinates"][1]
    assert (properties["layer"], line["properties"]["layer"]) == ("targets", "bearings")
    assert (properties["time"], properties["speed_m_s"]) == (row["time"], 1.4)
    assert EnuOrigin(47.001, 11.0).convert_to_enu(*line_end[::-1]) == pytest.approx([1000, 0], abs=0.1)
