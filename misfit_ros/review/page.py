"""Rendering of the review's offline HTML page from its Jinja template."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from misfit_ros.datasets.review_frames import FRAMES_PER_CHUNK
from misfit_ros.review.coverage_map import MapReport
from misfit_ros.review.geojson import BEARING_LINE_LENGTH_M, build_bearing_line
from misfit_ros.review.page_exports import build_export_config, format_flight_name
from misfit_ros.review.tables import serialize_track
from misfit_ros.review.track_store import TrackSample, TrackStore, TrackSummary


def write_page(path: Path, track_store: TrackStore, map_report: MapReport | None, **context: Any) -> None:
    """Render the review page to `path`, streaming it so that the whole page is never in memory.

    `map_report` is None for a page without a map. `context` holds the other template variables; the page has no video
    if its `duration_s` is 0.
    """
    environment = Environment(
        loader=PackageLoader("misfit_ros.review"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters["duration"] = _format_duration
    map_report = map_report or MapReport([], {}, None)
    flight_name = format_flight_name(context["title"], map_report.start_time, context["review_id"])
    chunks = environment.get_template("page.html").generate(
        {"stored_frame_count": 0, "version_1_anchors": {}} | context,
        searched_counts=_describe_searched_counts(context["coverage_report"]),
        frames_per_chunk=FRAMES_PER_CHUNK,
        bearing_line_length_m=BEARING_LINE_LENGTH_M,
        track_store=track_store,
        targets=_serialize_targets(track_store),
        map_report=map_report,
        export_config=build_export_config(flight_name),
    )
    with path.open("w", encoding="utf-8") as file:
        file.writelines(chunks)


def _serialize_targets(track_store: TrackStore) -> Iterator[dict[str, Any]]:
    """Yield each target as the JSON object that the page's scripts read: its ID and its tracks."""

    def serialize_page_track(track: TrackSummary, has_siblings: bool) -> dict[str, Any]:
        sample = track.best_sample
        own_track = track._replace(position=track.own_position, bearing=track.own_bearing)
        return {
            **_serialize_with_bearing_lines(track),
            **{name: getattr(sample, name) for name in ("frame_index", "file_time_s", "size_px", "crop_panels")},
            "anchor": _build_anchor(sample),
            "trajectory": track_store.get_trajectory(sample.track_id),
            "video_numbers": track_store.list_video_numbers(sample.track_id),
            "own": _serialize_with_bearing_lines(own_track) if has_siblings else None,
        }

    for tracks in track_store.iter_targets():
        yield {"id": tracks[0].target_id, "tracks": [serialize_page_track(track, len(tracks) > 1) for track in tracks]}


def _serialize_with_bearing_lines(track: TrackSummary) -> dict[str, Any]:
    lines = build_bearing_line(track.bearing) if track.bearing else []
    return serialize_track(track) | {"bearing_lines": [list(line.coords) for line in lines]}


def _build_anchor(sample: TrackSample) -> dict[str, Any]:
    """Return the source, camera and box by which a mark on the sample's track is identified in any run."""
    camera = "visible" if sample.sensor == "visible" else "thermal"
    if not sample.source_key:
        return {"source": f"{sample.source}:{sample.stamp_ns}:{sample.track_id}", "camera": camera, "box": None}
    return {"source": sample.source_key, "camera": camera, "box": sample.boxes[camera == "thermal"]}


def _describe_searched_counts(coverage_report: dict[str, Any]) -> list[str]:
    """Return a phrase such as "5 of 6 thermal" for each camera that has frames, or for thermal if neither has."""
    counts = {
        "thermal": (coverage_report["searched"], coverage_report["thermal_frames"]),
        "visible": (coverage_report.get("visible_searched", 0), coverage_report.get("visible_frames", 0)),
    }
    phrases = [f"{searched} of {total} {camera}" for camera, (searched, total) in counts.items() if total]
    return phrases or ["0 of 0 thermal"]


def _format_duration(seconds: float) -> str:
    """Format `seconds` as M:SS.s, or as H:MM:SS.s from one hour up."""
    minutes, tenths = divmod(round(10 * seconds), 600)
    hours, minutes = divmod(minutes, 60)
    return (f"{hours}:{minutes:02}" if hours else f"{minutes}") + f":{tenths / 10:04.1f}"
