"""The `Recording` implementation for video files, with per-frame capture metadata from their flight logs."""

import heapq
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from misfit_ros.coverage import CoverageGap
from misfit_ros.errors import RecordingError
from misfit_ros.frames import SECOND_NS, Camera, Frame, Pair
from misfit_ros.imaging.split_screen import detect_split_screen
from misfit_ros.recordings.concurrency import prefetch
from misfit_ros.recordings.file_recording import FileRecording
from misfit_ros.recordings.filename_matching import FilePair, identify_camera_by_word, parse_vendor_filename
from misfit_ros.recordings.videos.flight_log import FlightLog, find_sidecar, read_flight_log
from misfit_ros.recordings.videos.reader import VideoReader
from misfit_ros.recordings.videos.start_offset import estimate_thermal_delay_ns
from misfit_ros.settings import Settings

SPLIT_SAMPLE_COUNT = 6


class VideoRecording(FileRecording):
    """A sequence of clips, each a list of readers: [visible, thermal], or one camera's reader."""

    def __init__(self, file_pairs: list[FilePair], settings: Settings, split: str, strict: bool) -> None:
        """Open each of `file_pairs` as a clip. `split` is the thermal half of a side-by-side video.

        A file that cannot be opened raises RecordingError if `strict`, and is otherwise listed in `unreadable_reasons`.
        """
        super().__init__(file_pairs, settings)
        self.clips = [clip for pair in file_pairs if (clip := self._open_clip(pair, split, strict))]
        paths_by_camera = [{video.camera: video.path for video in clip} for clip in self.clips]
        self.file_pairs = [(paths.get(Camera.VISIBLE), paths.get(Camera.THERMAL)) for paths in paths_by_camera]
        self.input_paths += tuple(filter(None, (find_sidecar(video.path) for clip in self.clips for video in clip)))
        self.frame_count = self.pair_count = 0
        self.rate_hz = 0.0
        self._delays_ns: dict[VideoReader, int | None] = {}
        for clip in self.clips:
            visible, thermal = clip[0], clip[-1]  # the same reader in a one-camera clip
            pacing_video = (
                visible if settings.sync.policy == "latest" or visible.rate_hz <= thermal.rate_hz else thermal
            )
            self.rate_hz = max(self.rate_hz, pacing_video.rate_hz)
            self.frame_count += sum(video.frame_count for video in clip)
            self.pair_count += pacing_video.frame_count

    def list_frame_gaps(self) -> list[CoverageGap]:
        videos = {video.path: video for clip in self.clips for video in clip}  # a split screen counts as thermal
        return [gap for path, video in videos.items() for gap in video.list_gaps(self.get_display_name(path))]

    def read_frames(self) -> Iterator[Frame]:
        return (frame for _, frames, _ in self._read_clips() for frame in frames)

    def read_pairs(self) -> Iterator[Pair]:
        for clip, frames, delay_ns in self._read_clips():
            if len(clip) == 1:  # the pairer would wait for the other camera, and emit the first thermal frames twice
                pairs: Iterator[Pair] = map(_create_single_camera_pair, prefetch(frames))
            else:
                sync = replace(self.settings.sync, clock="stamps", offset_s=-delay_ns / SECOND_NS)
                pairs = self._pair_frames(frames, sync)
            for index, pair in enumerate(pairs):
                yield pair if index else replace(pair, is_time_jump=True)

    def _open_clip(self, file_pair: FilePair, split: str, strict: bool) -> list[VideoReader]:
        """Open the readable videos of `file_pair`, visible first."""
        clip: list[VideoReader] = []
        for path, camera in zip(file_pair, Camera, strict=True):
            try:
                if path:
                    clip += [VideoReader(path, camera)] if all(file_pair) else _open_unpaired_video(path, camera, split)
            except RecordingError as error:
                if strict or not path:
                    raise
                self.unreadable_reasons[path] = str(error).replace(str(path), "this file", 1)
        return clip

    def _read_clip_frames(
        self, clip: list[VideoReader], logs_by_path: dict[Path, FlightLog], start_ns: int, delay_ns: int | None
    ) -> Iterator[Frame]:
        """Yield the frames of `clip` in arrival order, with capture metadata from its flight logs.

        `delay_ns` is the result of `_get_thermal_delay_ns`. A video whose own log has no positions uses the other
        video's log at the same real time, without its focal length, and with its attitude marked as the other camera's.
        """
        delays_ns = {clip[0]: max(-(delay_ns or 0), 0), clip[-1]: max(delay_ns or 0, 0)}
        # Videos with an unknown offset may share their end instead of their start.
        unknown_offset_s = abs(clip[0].duration_s - clip[-1].duration_s) * (delay_ns is None)

        def read_video_frames(video: VideoReader, other: VideoReader) -> Iterator[Frame]:
            flight_log: FlightLog = logs_by_path[video.path]
            offset_s, time_error_s, display_name = 0.0, 0.0, self.get_display_name(video.path)
            has_own_lens = video is other or video.path != other.path
            if is_borrowed := not flight_log.has_positions and logs_by_path[other.path].has_positions:
                flight_log, has_own_lens, time_error_s = logs_by_path[other.path], False, unknown_offset_s
                offset_s = (delays_ns[video] - delays_ns[other]) / SECOND_NS
            for frame in video.read_frames(start_ns, delays_ns[video]):
                time_s = frame.capture.file_time_s or 0.0
                capture = replace(flight_log.interpolate_capture(time_s + offset_s, time_error_s), file_time_s=time_s)
                if not has_own_lens:
                    capture = replace(capture, focal_length=None, zoom=None, attitude_borrowed=is_borrowed)
                yield replace(frame, file=display_name, capture=capture)

        yield from heapq.merge(*map(read_video_frames, clip, clip[::-1]), key=lambda frame: frame.arrival_ns)

    def _get_thermal_delay_ns(self, clip: list[VideoReader], logs_by_path: dict[Path, FlightLog]) -> int | None:
        """Return the thermal video's start time minus the visible video's, from `settings.sync` or else estimated.

        Returns None if nothing determines it.
        """
        visible, thermal = clip[0], clip[-1]
        sync = self.settings.sync
        if visible.path == thermal.path:
            return 0
        if sync.offset_s or sync.clock != "auto" or not sync.offset_from_motion:
            return round(-sync.offset_s * SECOND_NS)
        if thermal not in self._delays_ns:
            logs = logs_by_path[visible.path], logs_by_path[thermal.path]
            self._delays_ns[thermal] = estimate_thermal_delay_ns(visible, thermal, *logs)
        return self._delays_ns[thermal]

    def _read_clips(self) -> Iterator[tuple[list[VideoReader], Iterator[Frame], int]]:
        """Yield (clip, frames in arrival order, thermal delay in nanoseconds) for each clip.

        A clip starts 1 s after the previous one ends, so consume each clip's frames before requesting the next clip.
        """
        next_start_ns = self.start_ns

        def record_end_time(frames: Iterator[Frame]) -> Iterator[Frame]:
            nonlocal next_start_ns
            for frame in frames:
                next_start_ns = frame.arrival_ns + SECOND_NS
                yield frame

        for clip in self.clips:
            logs_by_path = {path: read_flight_log(video) for path, video in {each.path: each for each in clip}.items()}
            delay_ns = self._get_thermal_delay_ns(clip, logs_by_path)
            frames = self._read_clip_frames(clip, logs_by_path, next_start_ns, delay_ns)
            yield clip, record_end_time(frames), delay_ns or 0


def _create_single_camera_pair(frame: Frame) -> Pair:
    if frame.camera is Camera.VISIBLE:
        return Pair(frame, None, frame.stamp_ns, is_visible_only=True)
    return Pair(None, frame, frame.stamp_ns)


def _open_unpaired_video(path: Path, camera: Camera, split: str) -> list[VideoReader]:
    """Open `path` as [visible, thermal] readers if it is a side-by-side video, and otherwise as one of `camera`."""
    video, filename_info = VideoReader(path, camera), parse_vendor_filename(path)
    has_camera_name = filename_info.camera if filename_info else identify_camera_by_word(path) is Camera.VISIBLE
    if (
        split == "none"
        or (split == "auto" and has_camera_name)
        or not (samples := video.sample_key_frames(SPLIT_SAMPLE_COUNT))
    ):
        return [video]
    try:
        crops = detect_split_screen(samples, split, is_screen_recording=bool(filename_info))
    except RecordingError as error:
        raise RecordingError(f"{path}: {error}") from error
    return (
        [VideoReader(path, *camera_and_crop) for camera_and_crop in zip(Camera, crops, strict=True)]
        if crops
        else [video]
    )
