"""Decoding of one video file into Frames.

PyAV is used because OpenCV before version 5 ignores the colour matrix and may reduce 16-bit video to 8 bits.
"""

import logging
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import partial
from itertools import islice
from pathlib import Path

import av
from av.stream import Stream

from misfit_ros.coverage import CoverageGap
from misfit_ros.errors import ImageError, RecordingError
from misfit_ros.frames import Array, Camera, Capture, Frame
from misfit_ros.imaging.limits import check_image_size
from misfit_ros.imaging.video_frames import FULL_FRAME, convert_video_frame

log = logging.getLogger(__name__)
VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".avi", ".webm", ".ts", ".mts", ".mpg")
MAX_REORDER_S = 1.0
"""Decrease in presentation time above which a stream has restarted, as where two transport streams are joined."""
MAX_LEADING_PERIODS = 3.5
"""Delay of the first decoded frame, in frame periods, that frame reordering can cause without any loss."""
MAX_INTERLEAVE_S = 2.0
"""Difference between a KLV packet's time and the adjacent video's, above which its time stamp is not used."""


class _Timeline:
    """Converts presentation times to times from a video's first frame, which continue across a stream restart."""

    def __init__(self, origin_s: float, period_s: float) -> None:
        self.origin_s, self._period_s, self._max_time_s = origin_s, period_s, float("-inf")

    def advance_to(self, presentation_time_s: float) -> float:
        """Record the presentation time of the next video frame or packet, and return its converted time."""
        if presentation_time_s - self.origin_s < self._max_time_s - MAX_REORDER_S:
            self.origin_s = presentation_time_s - self._max_time_s - self._period_s
        self._max_time_s = max(self._max_time_s, presentation_time_s - self.origin_s)
        return presentation_time_s - self.origin_s


class VideoReader:
    """Reads one camera's frames from a video file. Each read reopens the file."""

    def __init__(self, path: Path, camera: Camera, crop: tuple[slice, slice] = FULL_FRAME) -> None:
        """Read the size, frame rate and duration of `path`. `crop` is the camera's (rows, columns) in each frame."""
        self.path, self.camera, self._crop = path, camera, crop
        self._corrupt_count = self._missing_count = 0
        self._decoded_duration_s = 0.0
        with _open_container(self.path) as container:
            try:
                stream = container.streams.video[0]
                check_image_size(stream.codec_context.width, stream.codec_context.height)
            except (ImageError, IndexError, AttributeError) as error:
                cause = error if isinstance(error, ImageError) else "the file has no decodable video stream"
                raise RecordingError(f"{path}: {cause}") from error
            self.size = stream.codec_context.width, stream.codec_context.height
            self.rate_hz = float(stream.average_rate or stream.guessed_rate or 30)
            self._start_time_s = float((stream.start_time or 0) * (stream.time_base or 0))
            self.duration_s = _read_duration_s(container)
            self.frame_count = round(self.duration_s * self.rate_hz)
            self.has_klv_stream = bool(_find_klv_streams(container))
            self.creation_time: datetime | None = None
            with suppress(ValueError):
                self.creation_time = datetime.fromisoformat(container.metadata.get("creation_time", "")[:19])

    def read_frames(self, start_ns: int, delay_ns: int = 0) -> Iterator[Frame]:
        """Yield frames stamped with `start_ns` plus their presentation time, since the frame rate may vary.

        Each frame's `arrival_ns` is its timestamp plus `delay_ns`.
        """
        timeline, period_s = None, 1 / self.rate_hz
        time_s, end_s, index, corrupt_count = -period_s, 0.0, 0, 0
        for video_frame in self._decode_frames():
            if video_frame is None:
                corrupt_count += 1
                continue
            if not timeline:
                timeline = self._create_timeline(video_frame)
                leading_count = round(((video_frame.time or 0.0) - timeline.origin_s) / period_s)
                corrupt_count = max(corrupt_count, leading_count)
            presentation_time_s = timeline.advance_to(video_frame.time or 0.0)
            time_s = presentation_time_s if presentation_time_s > time_s else time_s + period_s
            end_s = time_s + max(float((video_frame.duration or 0) * (video_frame.time_base or 0)), period_s)
            stamp_ns = start_ns + round(time_s * 1e9)
            load = partial(convert_video_frame, video_frame, self.camera, self._crop)
            capture = Capture(file_time_s=time_s)
            yield Frame(
                self.camera, stamp_ns, stamp_ns + delay_ns, load, self.camera.value, capture=capture, index=index
            )
            index += 1
        # Frames that refer to lost ones are dropped without an error, so count them from the elapsed time.
        skipped_count = max(round(end_s / period_s) - index, 0)
        missing_count = round((self.duration_s - end_s) / period_s)
        if missing_count > 1:  # containers round their duration by up to one frame
            log.warning("%s is cut off or corrupt: decoded %.1f s of %.1f s", self.path, end_s, self.duration_s)
            self._missing_count, corrupt_count = missing_count, skipped_count
        elif corrupt_count:
            corrupt_count = max(corrupt_count, skipped_count)
        self._corrupt_count, self._decoded_duration_s = corrupt_count, end_s

    def list_gaps(self, display_name: str) -> list[CoverageGap]:
        """Return the corrupt and the missing frames, which are known once `read_frames` has reached the end."""
        counts_by_problem = {
            "has damaged frames": self._corrupt_count,
            f"is cut off after {self._decoded_duration_s:.1f} s of {self.duration_s:.1f} s": self._missing_count,
        }
        return [
            CoverageGap(f"{display_name} {problem}", count, [display_name], camera=self.camera)
            for problem, count in counts_by_problem.items()
            if count
        ]

    def read_klv_payloads(self) -> Iterator[tuple[float, bytes]]:
        """Yield (`Capture.file_time_s`, payload) for each packet of the first KLV data stream, if there is one.

        Asynchronous KLV has no time stamps, and takes that of the preceding video packet.
        """
        if not self.has_klv_stream or (first_frame := next(filter(None, self._decode_frames()), None)) is None:
            return
        timeline, video_time_s = self._create_timeline(first_frame), None
        with _open_container(self.path) as container, suppress(av.FFmpegError, IndexError):
            for packet in container.demux(container.streams.video[0], _find_klv_streams(container)[0]):
                time_s = _get_presentation_time_s(packet)
                if packet.stream and packet.stream.type == "video":
                    video_time_s = video_time_s if time_s is None else timeline.advance_to(time_s)
                    continue
                time_s = None if time_s is None else time_s - timeline.origin_s
                if time_s is None or (video_time_s is not None and abs(time_s - video_time_s) > MAX_INTERLEAVE_S):
                    time_s = video_time_s
                yield time_s or 0.0, bytes(packet)

    def sample_key_frames(self, sample_count: int) -> list[Array]:
        """Return up to `sample_count` RGB key frames of equal size, evenly spaced over the video."""
        images = []
        with _open_container(self.path) as container, suppress(av.FFmpegError):
            for index in range(sample_count):
                if index:
                    container.seek(
                        round((container.start_time or 0) + index / sample_count * self.duration_s * av.time_base)
                    )
                images += [convert_video_frame(frame, Camera.VISIBLE) for frame in islice(container.decode(video=0), 1)]
        return [frame for frame in images if frame.shape == images[0].shape]

    def _create_timeline(self, first_frame: av.VideoFrame) -> _Timeline:
        """Create a timeline that starts at `first_frame`, or at the stream's start if earlier frames were undecodable.

        A flight log counts from the stream's start, so undecodable leading frames must not shift the later ones.
        """
        first_time_s = first_frame.time or 0.0
        has_lost_frames = MAX_LEADING_PERIODS / self.rate_hz < first_time_s - self._start_time_s < self.duration_s
        return _Timeline(self._start_time_s if has_lost_frames else first_time_s, 1 / self.rate_hz)

    def _decode_frames(self) -> Iterator[av.VideoFrame | None]:
        """Yield each decoded frame of the first video stream, or None for each packet that fails to decode."""
        with _open_container(self.path) as container, suppress(av.FFmpegError):
            stream = container.streams.video[0]
            stream.codec_context.thread_type = "AUTO"
            for packet in container.demux(stream):
                # A partial packet would fail the final flush, and so lose the buffered frames before it. In a transport
                # stream the flag marks lost data, which the decoder conceals.
                if packet.is_corrupt and container.format.name != "mpegts":
                    yield None
                    continue
                try:
                    yield from packet.decode()
                except av.FFmpegError:
                    log.warning("%s has corrupt frames, which were skipped", self.path)
                    yield None


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def read_subtitles(path: Path) -> Iterator[tuple[float, str]]:
    """Yield (seconds from the start of the video, text) for each subtitle of a video or subtitle file, if readable."""
    with suppress(RecordingError, av.FFmpegError), _open_container(path) as container:
        if not container.streams.subtitles:
            return
        start_s = 0.0
        for stream in container.streams.video[:1]:
            start_s = float((stream.start_time or 0) * (stream.time_base or 0))
        for packet in container.demux(container.streams.subtitles):
            data = bytes(packet)
            codec_name = getattr(packet.stream and packet.stream.codec_context, "name", "")
            if codec_name == "mov_text":  # a 16-bit length, the text, then styles
                data = data[2 : 2 + int.from_bytes(data[:2], "big")]
            if (time_s := _get_presentation_time_s(packet)) is not None:
                yield time_s - start_s, data.decode(errors="replace").replace("\\N", "\n") + "\n"


def _read_duration_s(container: av.container.InputContainer) -> float:
    """Return the duration that the file's header states for its first video stream, even if the file is truncated."""
    stream = container.streams.video[0]
    if container.format.name == "avi" and stream.frames and stream.time_base:  # FFmpeg scales the duration by file size
        return float(stream.frames * stream.time_base)
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    with suppress(ValueError):  # Matroska's own duration is that of its longest stream, which may be audio
        hours, minutes, seconds = map(float, stream.metadata.get("DURATION", "").split(":"))
        if 0 < (end_s := 3600 * hours + 60 * minutes + seconds) < 1e9:
            return end_s - float((stream.start_time or 0) * (stream.time_base or 0))
    return (container.duration or 0) / av.time_base


def _get_presentation_time_s(packet: av.Packet) -> float | None:
    return None if packet.pts is None or not packet.time_base else float(packet.pts * packet.time_base)


def _find_klv_streams(container: av.container.InputContainer) -> list[Stream]:
    return [stream for stream in container.streams.data if stream.name == "klv"]


def _open_container(path: Path) -> av.container.InputContainer:
    try:
        return av.open(f"file:{path}", "r")
    except (av.FFmpegError, UnicodeError) as error:
        raise RecordingError(f"{path} cannot be read as a video: {getattr(error, 'strerror', error)}") from error
