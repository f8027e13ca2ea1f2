"""Output of fused frames as image files, a video or a bag, on worker threads that overlap with fusion."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from misfit_ros.errors import OutputError
from misfit_ros.frames import Array, Frame
from misfit_ros.fusion import get_thread_count
from misfit_ros.imaging.codecs import compress_image
from misfit_ros.recordings.bags.writer import STORAGE_BY_SUFFIX, BagWriter
from misfit_ros.recordings.concurrency import map_in_threads
from misfit_ros.recordings.photos.image_file import IMAGE_SUFFIXES
from misfit_ros.recordings.photos.metadata_copy import encode_with_source_metadata
from misfit_ros.recordings.recording import Recording
from misfit_ros.recordings.videos.reader import VIDEO_SUFFIXES
from misfit_ros.recordings.videos.writer import VideoWriter

_OUTPUT_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff")


@dataclass(frozen=True, eq=False)
class FusedFrame:
    """One output image with its attention maps. `source_frame` supplies the header, filename and metadata."""

    index: int
    stamp_ns: int
    source_frame: Frame
    image: Array
    attention_visible: Array
    attention_thermal: Array


def write_fused_frames(
    fused_frames: Iterable[FusedFrame],
    path: Path,
    recording: Recording,
    storage: str | None = None,
    image_format: str = "png",
) -> None:
    """Write `fused_frames` to `path` as a bag, an MP4, a single image or a directory of images.

    The suffix of `path` selects the output type, unless `storage` names a bag storage format. `image_format` is the
    file extension used in a directory. Raises OutputError if the suffix is unsupported, or is an image suffix and
    `recording` does not have exactly one pair.
    """
    suffix, thread_count = path.suffix.lower(), get_thread_count(recording.settings)
    if suffix in (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES) and (storage or suffix not in (".mp4", *_OUTPUT_IMAGE_SUFFIXES)):
        supported_outputs = "a bag" if storage else "a directory, an .mp4, a bag, or one .png, .jpg or .tif"
        raise OutputError(f"cannot write {path.name}; name {supported_outputs}")
    if storage or suffix in (".bag", *STORAGE_BY_SUFFIX):
        with BagWriter(path, storage) as bag:
            _write_in_threads(lambda frame: _write_to_bag(bag, frame), fused_frames)
    elif suffix == ".mp4":
        with VideoWriter(path, recording.rate_hz, thread_count, has_still_photos=recording.has_still_photos) as video:
            _write_in_threads(lambda frame: video.write(frame.image, frame.stamp_ns), fused_frames)
    elif suffix in _OUTPUT_IMAGE_SUFFIXES:
        if recording.pair_count != 1:
            raise OutputError(f"{path.name} holds one image, but there are {recording.pair_count}; name a directory")
        _write_in_threads(lambda frame: _write_image_file(path, frame), fused_frames)
    else:
        path.mkdir()
        _write_in_threads(
            lambda frame: _write_image_file(
                path / f"{frame.source_frame.name or f'{frame.index:06d}'}.{image_format}", frame
            ),
            fused_frames,
            thread_count,
        )


def _write_in_threads(
    write: Callable[[FusedFrame], object], fused_frames: Iterable[FusedFrame], worker_count: int = 1
) -> None:
    """Call `write` on each frame using `worker_count` threads, and block until all calls have finished."""
    deque(map_in_threads(write, fused_frames, worker_count), maxlen=0)


def _write_to_bag(bag: BagWriter, frame: FusedFrame) -> None:
    bag.write_image("/fusion/image", frame.image, frame.source_frame)
    bag.write_image("/fusion/attention/visible", frame.attention_visible, frame.source_frame)
    bag.write_image("/fusion/attention/thermal", frame.attention_thermal, frame.source_frame)


def _write_image_file(path: Path, frame: FusedFrame) -> None:
    """Write `frame.image` to the new file `path`, copying the EXIF and XMP metadata of its source photo, if any."""
    with path.open("xb") as file:
        encoded_with_metadata = frame.source_frame.path and encode_with_source_metadata(
            frame.source_frame.path, frame.image, path.suffix
        )
        file.write(encoded_with_metadata or compress_image(frame.image, path.suffix).data)
