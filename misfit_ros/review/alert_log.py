"""Generation of a review directory from the node's alert logs, which hold crops but neither video nor full frames."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np

from misfit_ros.errors import ImageError
from misfit_ros.frames import SECOND_NS, Array, Camera
from misfit_ros.geolocation.coordinates import EnuOrigin
from misfit_ros.imaging.codecs import decompress_image, swap_red_and_blue
from misfit_ros.recordings.alert_log import LoggedSession, LoggedTrack, read_alert_logs
from misfit_ros.review.coverage_map import CoverageMap
from misfit_ros.review.frame_store import replace_surrogates
from misfit_ros.review.image_store import CROP_JPEG_QUALITY, CROP_SIDE_PX, CROPS_DIRECTORY, write_jpeg
from misfit_ros.review.track_store import TrackSample, TrackStore
from misfit_ros.review.writer import ReviewSummary, write_summary_files


def write_alert_log_review(paths: Sequence[Path], output_directory: Path) -> ReviewSummary:
    """Write the page, tables and crops for the logs `paths` into the new directory `output_directory`.

    The first session keeps the IDs that its alerts had. Those of each later one are offset by a further multiple of a
    power of ten, so that the final digits still match: 12 becomes 1012.
    """
    sessions, coverage_report = read_alert_logs(paths)
    (crops_directory := output_directory / CROPS_DIRECTORY).mkdir(parents=True)
    latest_alerts = [track.latest for session in sessions for track in session.tracks.values()]
    id_step = 10 ** len(str(max([999, *(max(alert.track_id, alert.target_id) for alert in latest_alerts)])))
    with closing(TrackStore()) as track_store:
        for index, session in enumerate(session for session in sessions if session.tracks):
            id_offset, first_stamp_ns = index * id_step, _get_first_stamp_ns(session)
            # The store keeps the position that is added last for each target.
            for track in sorted(session.tracks.values(), key=lambda track: track.position_index):
                for stamp_ns in (track.first_stamp_ns, track.latest.stamp_ns):
                    sample = _build_sample(track, id_offset, max(stamp_ns - first_stamp_ns, 0) / SECOND_NS)
                    track_store.add_sample(sample, track.latest.target_id + id_offset, track.position, track.bearing)
                track_store.set_frame_count(sample.track_id, track.latest.frame_count)
                write_jpeg(crops_directory / f"{sample.track_id}.jpg", _render_crop(track.crop_jpeg), CROP_JPEG_QUALITY)
        map_report = _build_coverage_map(sessions).build_report()._replace(start_time=sessions[0].start_time)
        return write_summary_files(
            output_directory,
            track_store,
            map_report,
            coverage_report,
            paths[0].stem,
            unlocated_reason="the node did not locate them",
        )


def _get_first_stamp_ns(session: LoggedSession) -> int:
    if session.coverage and session.coverage.first_stamp_ns is not None:
        return session.coverage.first_stamp_ns
    return min(track.first_stamp_ns for track in session.tracks.values())


def _build_sample(track: LoggedTrack, id_offset: int, time_s: float) -> TrackSample:
    """Build the sample of the track's crop. `time_s` counts from the first frame of its session."""
    best, source = track.best, replace_surrogates(track.path.name)
    crop_panels = ("visible",) * best.in_visible_view + ("thermal",) * (best.sensor != "visible")
    return TrackSample(
        best.track_id + id_offset, track.max_score, time_s, best.stamp_ns, source, best.x, best.y,
        best.in_visible_view, best.aligned, best.temperature_c, size_m=track.latest.size_m, sensor=track.sensor,
        crop_panels=crop_panels * bool(track.crop_jpeg),
    )  # fmt: skip


def _render_crop(jpeg: bytes) -> Array:
    """Return an alert's crop at the review's crop size, or a placeholder if it is missing or corrupt."""
    try:
        image = swap_red_and_blue(decompress_image(jpeg))
    except ImageError:
        placeholder = np.full((CROP_SIDE_PX, 2 * CROP_SIDE_PX), 40, np.uint8)
        return cv2.putText(
            placeholder, "No crop in the log", (100, 175), cv2.FONT_HERSHEY_SIMPLEX, 1.5, (200,), 2, cv2.LINE_AA
        )
    panel_count = 1 + (image.shape[1] > image.shape[0])
    return cv2.resize(image, (panel_count * CROP_SIDE_PX, CROP_SIDE_PX), interpolation=cv2.INTER_CUBIC)


def _build_coverage_map(sessions: Sequence[LoggedSession]) -> CoverageMap:
    coverage_map = CoverageMap()
    for session in sessions:
        for footprint in session.footprints:
            coverage_map.add_stored_footprint(
                Camera(footprint.camera),
                EnuOrigin(footprint.latitude_deg, footprint.longitude_deg),
                np.column_stack([footprint.east_m, footprint.north_m]),
                footprint.searched,
                footprint.stamp_ns / SECOND_NS,
            )
    return coverage_map
