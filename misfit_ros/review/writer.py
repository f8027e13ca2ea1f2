"""Generation of a review directory in a single pass over the pipeline's results for a recording."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import astuple, replace
from itertools import chain
from os.path import commonpath
from pathlib import Path
from typing import Any, NamedTuple

from misfit_ros.coverage import describe_gap
from misfit_ros.datasets.review_frames import write_review_id
from misfit_ros.frames import CameraState, Pair, Size, get_image_size
from misfit_ros.hot_spots import HotSpot
from misfit_ros.pipeline import Result
from misfit_ros.recordings.recording import Recording
from misfit_ros.recordings.videos.writer import VideoWriter
from misfit_ros.review.coverage_map import CoverageMap, MapReport
from misfit_ros.review.frame_store import FrameStore, replace_surrogates
from misfit_ros.review.geojson import write_feature_collection
from misfit_ros.review.image_store import CROP_PANELS, CROPS_DIRECTORY, CropStore
from misfit_ros.review.page import write_page
from misfit_ros.review.page_exports import write_crop_scripts
from misfit_ros.review.previous_review import PreviousReview
from misfit_ros.review.tables import iter_target_features, write_aircraft_geojson, write_tracks_csv
from misfit_ros.review.track_store import TrackSample, TrackStore
from misfit_ros.views import list_warnings, render
from misfit_ros.views.operator_view import locate_in_view

OUTPUT_FILE_NAMES = {"page": "index.html", "video": "video.mp4", "table": "hot_spots.csv", "map": "map.geojson",
         "aircraft": "aircraft_positions.geojson", "record": "searched.json"}  # fmt: skip
MAX_VIDEO_SIDE_PX = 1920
MAX_LISTED_SKIP_RANGES = 20
"""Maximum number of files or time ranges that the page lists for each reason for not searching frames."""
NO_GROUND_INTERSECTION_REASON = "their distance cannot be bounded"
_SKIPPED_COUNT_PATTERN = re.compile(r"^\d+ FRAMES? (?=NOT SEARCHED)")


class ReviewSummary(NamedTuple):
    """Totals of a finished review, for the command to print."""

    frame_count: int
    target_count: int
    unlocated_message: str
    """How many targets have no ground position, and the most common reason. Empty if all have one."""
    coverage_report: dict[str, Any]
    """Content of searched.json."""


class ReviewMedia(NamedTuple):
    """What the page needs to know of the video and the stored frames. The defaults describe a review with neither."""

    frame_count: int = 0
    frame_period_s: float = 0.0
    duration_s: float = 0.0
    stored_frame_count: int = 0
    sources_digest: str = ""
    """Hash of the source keys of all stored frames."""
    version_1_anchors: Mapping[str, Any] = {}
    """`PreviousReview.anchors`."""


def write_review(
    recording: Recording,
    results: Iterable[tuple[Pair, Result]],
    finish_coverage: Callable[[], dict[str, Any]],
    output_directory: Path,
    coverage_map: CoverageMap,
    previous_directory: Path | None = None,
) -> ReviewSummary:
    """Write the video, page, tables and images of a review into the new directory `output_directory`.

    `results` yields the pairs of `recording` with their results, in order. `finish_coverage` is called after the last
    one and returns the content of searched.json. The results are added to `coverage_map`; the caller adds the pairs
    that have no result. `previous_directory` may hold an earlier review, whose version 1 marks the page should load.
    """
    previous_review = PreviousReview(previous_directory)
    with closing(TrackStore()) as track_store, FrameStore(output_directory, recording.input_paths) as frame_store:
        writer = _ReviewWriter(recording, track_store, CropStore(output_directory))
        video_path = output_directory / OUTPUT_FILE_NAMES["video"]
        with VideoWriter(video_path, recording.rate_hz, has_still_photos=recording.has_still_photos) as video:
            for frame_index, (pair, result) in enumerate(results):
                record = frame_store.add_frame(pair, result, writer.write_video_frame(video, pair, result))
                writer.record_hot_spots(frame_index, pair, result, record)
                coverage_map.add_pair(pair, result)
                if record["thermal"]:
                    previous_review.match_frame(pair, result.thermal_grey, record["thermal"]["source"])
            if not writer.frame_count:  # no pair had an output image, but the page needs a video
                video.write(render(result, recording.settings.view, MAX_VIDEO_SIDE_PX))
        frame_store.write_index()
        previous_review.write_anchors(output_directory)
        media = ReviewMedia(
            writer.frame_count,
            1 / video.rate_hz,
            video.frame_count / video.rate_hz,
            frame_store.frame_count,
            frame_store.sources_hash.hexdigest(),
            previous_review.anchors,
        )
        title = Path(commonpath([path.resolve() for path in recording.input_paths])).name
        unlocated_reason = max(writer.unlocated_reasons, key=writer.unlocated_reasons.__getitem__, default="")
        return write_summary_files(
            output_directory,
            track_store,
            coverage_map.build_report(),
            finish_coverage(),
            title,
            unlocated_reason,
            media,
        )


def write_summary_files(
    output_directory: Path,
    track_store: TrackStore,
    map_report: MapReport,
    coverage_report: dict[str, Any],
    title: str,
    unlocated_reason: str = NO_GROUND_INTERSECTION_REASON,
    media: ReviewMedia | None = None,
) -> ReviewSummary:
    """Write searched.json, the CSV table, the GeoJSON files, the review ID and the HTML page.

    Without `media`, the page has no video, frame viewer or manual marks.
    """
    media = media or ReviewMedia()
    (output_directory / OUTPUT_FILE_NAMES["record"]).write_text(json.dumps(coverage_report, indent=2) + "\n")
    write_tracks_csv(output_directory / OUTPUT_FILE_NAMES["table"], track_store.iter_tracks())
    if any(track.best_sample.aircraft_latitude_deg is not None for track in track_store.iter_tracks()):
        write_aircraft_geojson(output_directory / OUTPUT_FILE_NAMES["aircraft"], track_store.iter_tracks())
    if map_report.features:
        features = chain(map_report.features, iter_target_features(track_store.iter_targets()))
        write_feature_collection(output_directory / OUTPUT_FILE_NAMES["map"], features)
    write_crop_scripts(output_directory / CROPS_DIRECTORY, output_directory)
    review_hash = hashlib.sha256(media.sources_digest.encode())
    for track in track_store.iter_tracks():
        review_hash.update(repr((track.target_id, track.best_sample[:7])).encode())
    write_review_id(output_directory, review_id := review_hash.hexdigest()[:16])
    counts_by_located = Counter(bool(tracks[0].position) for tracks in track_store.iter_targets())
    target_count, unlocated_message = counts_by_located.total(), ""
    if counts_by_located[False]:
        unlocated_message = f"{counts_by_located[False]} of {target_count} have no position: {unlocated_reason}"
        if bearing_count := sum(bool(best.bearing and not best.position) for best, *_ in track_store.iter_targets()):
            unlocated_message += f". A bearing from the aircraft is given for {bearing_count}"
    gaps = coverage_report["not_searched"] + coverage_report.get("visible_not_searched", [])
    write_page(
        output_directory / OUTPUT_FILE_NAMES["page"],
        track_store,
        map_report,
        review_id=review_id,
        title=replace_surrogates(title),
        file_names=OUTPUT_FILE_NAMES,
        target_count=target_count,
        unlocated_message=unlocated_message,
        coverage_report=coverage_report,
        gap_descriptions=[replace_surrogates(describe_gap(gap, MAX_LISTED_SKIP_RANGES)) for gap in gaps],
        **media._asdict(),
    )
    return ReviewSummary(media.frame_count, target_count, unlocated_message, coverage_report)


class _ReviewWriter:
    """Writes the video and the crops frame by frame, and accumulates the tracks."""

    def __init__(self, recording: Recording, track_store: TrackStore, crop_store: CropStore) -> None:
        self.frame_count = 0
        self.unlocated_reasons: Counter[str] = Counter()
        self._recording, self._track_store, self._crop_store = recording, track_store, crop_store
        self._skipped_count = 0
        self._last_video_frame: tuple[float, int] | None = None
        """Video time in seconds and timestamp in nanoseconds of the last frame written."""

    def write_video_frame(self, video: VideoWriter, pair: Pair, result: Result) -> float:
        """Append the rendered view of `result` to `video`, and return the frame's video time in seconds.

        Also stores the frame's warnings and marker positions. A result without an output image writes nothing and gets
        a time at most one frame period after the last frame written.
        """
        if not result.pictured:
            last_video_s, last_stamp_ns = self._last_video_frame or (0.0, pair.stamp_ns)
            return last_video_s + min(max(pair.stamp_ns - last_stamp_ns, 0) / 1e9, 1 / video.rate_hz)
        view = self._recording.settings.view
        image = render(_number_by_target(result), view, MAX_VIDEO_SIDE_PX)
        video_s = video.write(image, pair.stamp_ns)
        self._last_video_frame, self.frame_count = (video_s, pair.stamp_ns), self.frame_count + 1
        self._track_store.record_warning(self._describe_warnings(result), video_s)
        for hot_spot in result.hot_spots + result.glimpses:
            circle = _letterbox_circle(
                locate_in_view(result, view, hot_spot), get_image_size(image), video.size or get_image_size(image)
            )
            self._track_store.add_trajectory_point(hot_spot.track_id, video_s, circle)
            self._track_store.add_video_number(hot_spot.track_id, hot_spot.target_id)
        return video_s

    def record_hot_spots(self, frame_index: int, pair: Pair, result: Result, record: dict[str, Any]) -> None:
        """Add a frame's hot spots to the track store, and save the crops of each track that has a new best sample.

        `record` is the frame's record from `FrameStore`. Tracks classified as on-screen display (OSD) text are removed.
        """
        for hot_spot in result.hot_spots:
            self.unlocated_reasons[result.not_located or NO_GROUND_INTERSECTION_REASON] += not hot_spot.place
            sample = self._build_sample(frame_index, pair, result, record, hot_spot)
            is_repeat = pair.is_thermal_repeat and hot_spot.sensor != "visible"
            if self._track_store.add_sample(
                sample, hot_spot.target_id, hot_spot.place, hot_spot.bearing, is_repeat=is_repeat
            ):
                self._crop_store.save_crops(result, hot_spot, sample.crop_panels)
        for track_id in result.osd_track_ids:
            self._track_store.remove_track(track_id)
            self._crop_store.delete_crops(track_id)

    def _describe_warnings(self, result: Result) -> str:
        """Return the banner of `result` without its running count of skipped frames, so that it is constant.

        That line is kept only if frames were skipped since the last image and no other line says so.
        """
        has_unexplained_skip = (
            result.coverage.skipped_count > self._skipped_count and result.thermal_state is CameraState.LIVE
        )
        self._skipped_count = result.coverage.skipped_count
        return ", ".join(
            _SKIPPED_COUNT_PATTERN.sub("FRAMES ", line)
            for line in list_warnings(result, self._recording.settings.view)
            if has_unexplained_skip or not _SKIPPED_COUNT_PATTERN.match(line)
        )

    def _build_sample(
        self, frame_index: int, pair: Pair, result: Result, record: dict[str, Any], hot_spot: HotSpot
    ) -> TrackSample:
        camera = "visible" if hot_spot.sensor == "visible" else "thermal"
        boxes, position = record["detections"][hot_spot.track_id], self._recording.position_of(pair)
        image, (x, y, width, height) = record[camera], boxes[camera]
        return TrackSample(
            hot_spot.track_id,
            hot_spot.score,
            record["video_s"],
            pair.reference_frame.stamp_ns,
            image["name"],
            hot_spot.x,
            hot_spot.y,
            "visible" in boxes,
            result.aligned,
            hot_spot.temperature_c,
            *(astuple(position) if position else ()),
        )._replace(
            frame_time=record["time"],
            file_time_s=image["file_time_s"],
            frame_index=frame_index,
            boxes=(boxes.get("visible"), boxes.get("thermal")),
            is_clear_of_border=max(abs(x - 0.5) + width, abs(y - 0.5) + height) < 0.5,
            size_m=hot_spot.size_m,
            sensor=hot_spot.sensor,
            source_key=image["source"],
            size_px=round(max(width * image["size"][0], height * image["size"][1])),
            crop_panels=CROP_PANELS if len(boxes) == 2 else (camera,),
        )


def _number_by_target(result: Result) -> Result:
    """Return `result` with each hot spot's `target_id` as its `track_id`, which is the number that a view draws."""
    if all(hot_spot.track_id == hot_spot.target_id for hot_spot in result.hot_spots + result.glimpses):
        return result
    hot_spots, glimpses = (
        tuple(replace(hot_spot, track_id=hot_spot.target_id) for hot_spot in group)
        for group in (result.hot_spots, result.glimpses)
    )
    return replace(result, hot_spots=hot_spots, glimpses=glimpses)


def _letterbox_circle(
    circle: tuple[float, float, float], view_size: Size, video_size: Size
) -> tuple[float, float, float]:
    """Map a circle (x, y, radius) from a view to the video frame in which that view is letterboxed.

    The input is in units of the view's height, and the output in units of the video's height.
    """
    scale = min(video_size[0] / view_size[0], video_size[1] / view_size[1]) / video_size[1]
    left, top = (
        (video_px / video_size[1] - scale * view_px) / 2
        for video_px, view_px in zip(video_size, view_size, strict=True)
    )
    x, y, radius = (scale * view_size[1] * value for value in circle)
    return left + x, top + y, radius
