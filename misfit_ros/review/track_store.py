"""Per-track aggregates of a flight, stored in a temporary SQLite database so that memory use stays constant."""

import pickle
import sqlite3
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple, get_args

from misfit_ros.frames import Sensor
from misfit_ros.geolocation import Bearing, GeoPosition

MIN_QUALITY_GAIN = 0.03
"""Gain in `crop_quality` needed to replace a track's best sample, since each replacement rewrites its image files."""
TRAJECTORY_INTERVAL_S = 0.19
"""Minimum video time between two stored points of a track's trajectory."""
MAX_WARNING_GAP_S = 1.0
"""Two frames with the same warning are in one interval if they are at most this far apart in the video."""


class TrackSample(NamedTuple):
    """One hot spot in one frame. Fields that share a name with a CSV column are exported to that column."""

    track_id: int
    score: float
    video_s: float
    """Time of the frame in the review video."""
    stamp_ns: int
    """Timestamp that the camera gave the frame."""
    source: str
    """Name of the photo, video or topic that the frame came from."""
    x: float
    y: float
    in_visible_view: bool
    aligned: bool
    temperature_c: float | None
    aircraft_latitude_deg: float | None = None
    aircraft_longitude_deg: float | None = None
    aircraft_altitude_m: float | None = None
    frame_time: str = ""
    """Capture time in ISO 8601, or empty if unknown."""
    file_time_s: float | None = None
    """Time of the frame within its source video file, if it came from one."""
    frame_index: int = 0
    """Index among all processed frames, used in the names of the frame's image files."""
    boxes: tuple[Sequence[float] | None, ...] = ()
    """Visible and thermal boxes as normalised (centre x, centre y, width, height); None outside a camera's view."""
    is_clear_of_border: bool = True
    """Whether the box centre is more than one box size from every border of the detecting camera's image."""
    size_m: float | None = None
    sensor: Sensor = "thermal"
    source_key: str = ""
    """Identifies the detecting camera's frame in any run. Empty if the review stores no frames."""
    size_px: int | None = None
    """Longer side of the box in the detecting camera's pixels."""
    crop_panels: tuple[str, ...] = ()
    """Names of the images in the sample's crop file, from left to right."""

    @property
    def crop_quality(self) -> float:
        """Ranking score for the sample's crops. An aligned view in both cameras outweighs any detection score."""
        has_both_views = self.in_visible_view and self.aligned and self.sensor != "visible"
        return self.score + has_both_views + 0.2 * self.is_clear_of_border


class TrackSummary(NamedTuple):
    """Aggregate of one track's samples. Fields that share a name with a CSV column are exported to that column."""

    score: float
    """Maximum detection score over the track's frames."""
    frames: int
    first_s: float
    last_s: float
    best_sample: TrackSample
    target_id: int
    position: GeoPosition | None
    """Latest ground position of the track's target, or None if it was never geolocated."""
    bearing: Bearing | None = None
    """Latest bearing to the track's target, unless a position is more recent."""
    size_m: float | None = None
    """The track's size in the latest frame in which its range was measured and it was clear of the image border."""
    sensor: Sensor = "thermal"
    """The highest-ranking sensor among the track's samples."""
    own_position: GeoPosition | None = None
    own_bearing: Bearing | None = None
    """`position` and `bearing` as of this track's last sample, which apply if the reviewer splits the target."""


class WarningInterval(NamedTuple):
    """An interval of the review video during which consecutive frames showed the same banner warning."""

    warning: str
    first_s: float
    last_s: float


class TrackStore:
    """Temporary database of tracks, target positions, on-screen trajectories and warning intervals."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.executescript("""
            CREATE TABLE tracks (
                id INTEGER PRIMARY KEY, target_id, max_score, frame_count, first_s, last_s,
                crop_quality, best_sample, size_m, sensor_rank, own_position, own_bearing
            );
            CREATE TABLE video_numbers (track_id, number, PRIMARY KEY (track_id, number)) WITHOUT ROWID;
            CREATE TABLE positions (target_id INTEGER PRIMARY KEY, position, bearing);
            CREATE TABLE trajectories (track_id, video_s, x, y, radius, PRIMARY KEY (track_id, video_s)) WITHOUT ROWID;
            CREATE TABLE warning_intervals (warning, first_s, last_s);
            CREATE INDEX by_warning ON warning_intervals (warning, first_s);
        """)
        self._execute, self._previous_warning = self._database.execute, ""

    def close(self) -> None:
        self._database.close()

    def add_sample(
        self,
        sample: TrackSample,
        target_id: int,
        position: GeoPosition | None,
        bearing: Bearing | None = None,
        *,
        is_repeat: bool = False,
    ) -> bool:
        """Update the sample's track and its target's position, and return whether `sample` is the track's new best.

        `is_repeat` marks a sample from a thermal frame that has already been counted.
        """
        values = sample._asdict() | {
            "target_id": target_id,
            "crop_quality": sample.crop_quality,
            "is_repeat": is_repeat,
            "sensor_rank": get_args(Sensor).index(sample.sensor),
            "position": position and pickle.dumps(position),
            "bearing": None if position else bearing and pickle.dumps(bearing),
        }
        self._execute(
            """INSERT INTO tracks VALUES (
                :track_id, :target_id, :score, 1, :video_s, :video_s, -1, 0, :size_m,
                :sensor_rank, :position, :bearing
            )
            ON CONFLICT (id) DO UPDATE SET target_id = :target_id, max_score = max(max_score, :score),
            frame_count = frame_count + 1 - :is_repeat, last_s = :video_s,
            sensor_rank = min(sensor_rank, :sensor_rank), own_position = coalesce(:position, own_position),
            own_bearing = CASE WHEN :position IS NULL THEN coalesce(:bearing, own_bearing) END,
            size_m = CASE WHEN :is_clear_of_border THEN coalesce(:size_m, size_m) ELSE coalesce(size_m, :size_m) END""",
            values,
        )
        if position:
            self._execute("REPLACE INTO positions VALUES (?, ?, NULL)", [target_id, values["position"]])
        elif bearing:
            self._execute(
                """INSERT INTO positions VALUES (?, NULL, ?)
                ON CONFLICT (target_id) DO UPDATE SET bearing = excluded.bearing""",
                [target_id, values["bearing"]],
            )
        cursor = self._execute(
            f"""UPDATE tracks SET crop_quality = :crop_quality, best_sample = :sample
            WHERE id = :track_id AND crop_quality + {MIN_QUALITY_GAIN} < :crop_quality""",
            values | {"sample": pickle.dumps(sample)},
        )
        return bool(cursor.rowcount)

    def add_trajectory_point(self, track_id: int, video_s: float, circle: tuple[float, float, float]) -> None:
        """Store a track's (x, y, radius) in the video at `video_s`, at most once per TRAJECTORY_INTERVAL_S."""
        (last_s,) = self._execute("SELECT max(video_s) FROM trajectories WHERE track_id = ?", [track_id]).fetchone()
        if last_s is None or video_s - last_s >= TRAJECTORY_INTERVAL_S:
            self._execute("INSERT INTO trajectories VALUES (?, ?, ?, ?, ?)", [track_id, video_s, *circle])

    def get_trajectory(self, track_id: int) -> list[list[float]]:
        """Return a track's [video_s, x, y, radius] rows in time order, with lengths in units of the video height."""
        rows = self._execute(
            "SELECT video_s, x, y, radius FROM trajectories WHERE track_id = ? ORDER BY video_s", [track_id]
        )
        return [[round(value, 3) for value in row] for row in rows]

    def set_frame_count(self, track_id: int, frame_count: int) -> None:
        """Set the frame count of a track whose samples are not all available, as in a compacted alert log."""
        self._execute("UPDATE tracks SET frame_count = ? WHERE id = ?", [frame_count, track_id])

    def add_video_number(self, track_id: int, number: int) -> None:
        """Store a number with which the video labels the track. It changes if the track moves to another target."""
        self._execute("INSERT OR IGNORE INTO video_numbers VALUES (?, ?)", [track_id, number])

    def list_video_numbers(self, track_id: int) -> list[int]:
        return [row[0] for row in self._execute("SELECT number FROM video_numbers WHERE track_id = ?", [track_id])]

    def remove_track(self, track_id: int) -> None:
        self._execute("DELETE FROM tracks WHERE id = ?", [track_id])

    def record_warning(self, warning: str, video_s: float) -> None:
        """Record a video frame's warning text, extending the last interval with that text if it has just ended.

        Call this for every frame in order, with an empty `warning` for a frame that has none.
        """
        last_interval = self._execute(
            "SELECT rowid, last_s FROM warning_intervals WHERE warning = ? ORDER BY first_s DESC LIMIT 1", [warning]
        ).fetchone()
        if last_interval and (warning == self._previous_warning or video_s - last_interval[1] <= MAX_WARNING_GAP_S):
            self._execute("UPDATE warning_intervals SET last_s = ? WHERE rowid = ?", [video_s, last_interval[0]])
        elif warning:
            self._execute("INSERT INTO warning_intervals VALUES (?, ?, ?)", [warning, video_s, video_s])
        self._previous_warning = warning

    def iter_tracks(self) -> Iterator[TrackSummary]:
        """Iterate over all tracks by sensor (both, thermal, visible), and then by descending score."""
        return self._query_tracks("sensor_rank, max_score DESC, id")

    def iter_targets(self) -> Iterator[list[TrackSummary]]:
        """Iterate over targets in the order of their best tracks, each as its tracks by descending crop quality."""
        tracks = self._query_tracks(
            "min(2 * sensor_rank - max_score) OVER (PARTITION BY target_id), target_id, crop_quality DESC"
        )
        return (list(group) for _, group in groupby(tracks, lambda track: track.target_id))

    def iter_warning_intervals(self) -> Iterator[WarningInterval]:
        return map(WarningInterval._make, self._execute("SELECT * FROM warning_intervals ORDER BY rowid"))

    def _query_tracks(self, order_by: str) -> Iterator[TrackSummary]:
        for row in self._execute(
            f"""SELECT max_score, frame_count, first_s, last_s, target_id, size_m, sensor_rank,
            best_sample, position, bearing, own_position, own_bearing
            FROM tracks LEFT JOIN positions USING (target_id) ORDER BY {order_by}"""
        ):
            score, frame_count, first_s, last_s, target_id, size_m, sensor_rank, *blobs = row
            sample, position, bearing, own_position, own_bearing = (blob and pickle.loads(blob) for blob in blobs)
            yield TrackSummary(
                score, frame_count, first_s, last_s, sample, target_id, position, bearing, size_m,
                get_args(Sensor)[sensor_rank], own_position, own_bearing,
            )  # fmt: skip
