"""The `misfit inspect` report for photos and videos: frame counts, formats, metadata and problems."""

from collections.abc import Iterable
from typing import Any

from misfit_ros.coverage import describe_gap
from misfit_ros.errors import ImageError
from misfit_ros.frames import Camera, Frame, get_image_size
from misfit_ros.recordings.file_recording import ConcatenatedRecording, FileRecording
from misfit_ros.recordings.recording import Recording
from misfit_ros.recordings.videos.recording import VideoRecording

MAX_PROBLEM_COUNT = 20
METADATA_FIELDS = {"time": "time", "position": "latitude_deg", "height": "height_m", "gimbal angles": "pitch_deg",
                   "focal length": "focal_length", "range": "range_m", "altitude": "altitude_m"}  # fmt: skip
"""Maps each metadata label in the report to the `Capture` field whose presence it counts."""


def inspect_files(recording: Recording, frames: Iterable[Frame]) -> dict[str, Any]:
    """Decode each of `frames`, and return a JSON-serialisable report on the parts, cameras and problems found."""
    cameras: dict[Camera, dict[str, Any]] = {}
    problems: list[str] = []
    for frame in frames:
        stats = cameras.setdefault(frame.camera, {"frames": 0, "unreadable": 0, "formats": [], "metadata": {}})
        stats["frames"] += 1
        for name, field in METADATA_FIELDS.items():
            if getattr(frame.capture, field) is not None:
                stats["metadata"][name] = stats["metadata"].get(name, 0) + 1
        try:
            image = frame.load()
        except ImageError as error:
            stats["unreadable"] += 1
            problems += [str(error)] * (len(problems) < MAX_PROBLEM_COUNT)
            continue
        if (
            image_format := "{}x{} {}".format(
                *get_image_size(image), f"raw {frame.raw_units}" if frame.raw_units else image.dtype
            )
        ) not in stats["formats"]:
            stats["formats"].append(image_format)
    parts = recording.parts if isinstance(recording, ConcatenatedRecording) else [recording]
    return {
        "parts": [_summarise_part(part) for part in parts if isinstance(part, FileRecording)],
        "cameras": {camera.value: cameras[camera] for camera in Camera if camera in cameras},
        "input_files": recording.inventory.get_report(),
        "problems": problems + [describe_gap(vars(gap)) for gap in recording.gaps],
    }


def _summarise_part(part: FileRecording) -> dict[str, Any]:
    """Count the paired, single-file and single-camera inputs in one directory's photos or videos."""
    file_pairs = part.file_pairs
    return {
        "folder": str(next((thermal for _, thermal in file_pairs if thermal), part.input_paths[0]).parent),
        "kind": "videos" if isinstance(part, VideoRecording) else "photos",
        "pairs": sum(map(all, file_pairs)),
        "in_one_file": sum(visible == thermal for visible, thermal in file_pairs),
        "thermal_alone": sum(not visible for visible, _ in file_pairs),
        "visible_alone": sum(not thermal for _, thermal in file_pairs),
    }
