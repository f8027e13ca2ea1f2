"""Lossless copying of a recording's visible and thermal frames into a new bag."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from misfit_ros.coverage import CoverageGap
from misfit_ros.errors import ImageError, RecordingError
from misfit_ros.frames import Array, Camera, Frame, get_image_size
from misfit_ros.imaging.codecs import JPEG_MAGIC, compress_image, is_upright
from misfit_ros.imaging.encodings import get_ros_encoding
from misfit_ros.recordings.bags.writer import DEFAULT_IMAGE_TOPICS, BagWriter
from misfit_ros.recordings.concurrency import prefetch
from misfit_ros.recordings.photos.image_file import ImageFile
from misfit_ros.recordings.recording import Recording

log = logging.getLogger(__name__)


def pack_recording(
    recording: Recording, frames: Iterable[Frame], writer: BagWriter, compressed: bool
) -> tuple[Counter[Camera], list[CoverageGap]]:
    """Write `frames` and their capture metadata to `writer`, and return (frames written per camera, frames skipped).

    `compressed` selects CompressedImage messages. Raises RecordingError if a camera of `recording` has no decodable
    frame.
    """
    frame_counts: Counter[Camera] = Counter()
    gaps = {camera: CoverageGap(f"the {camera.value} image could not be read", camera=camera) for camera in Camera}

    def record_skipped_frame(frame: Frame) -> None:
        gap = gaps[frame.camera]
        gap.count += 1
        if frame.file not in gap.files[-1:]:
            gap.files.append(frame.file)

    for frame, image in prefetch(decode_frames(frames, record_skipped_frame)):
        writer.write_capture(frame, get_image_size(image))
        if compressed:
            writer.write_compressed_image(
                f"{DEFAULT_IMAGE_TOPICS[frame.camera]}/compressed", *_encode_lossless(frame, image), frame
            )
        else:
            writer.write_image(DEFAULT_IMAGE_TOPICS[frame.camera], image, frame)
        frame_counts[frame.camera] += 1
    for camera in sorted(recording.cameras):
        if not frame_counts[camera]:
            raise RecordingError(f"no {camera.value} frame could be read")
    return frame_counts, [gap for gap in gaps.values() if gap.count]


def decode_frames(
    frames: Iterable[Frame], on_error: Callable[[Frame], None] | None = None
) -> Iterator[tuple[Frame, Array]]:
    """Yield (frame, image) for each decodable frame, and log a warning and call `on_error` for the others."""
    for frame in frames:
        try:
            yield frame, frame.load()
        except ImageError as error:
            log.warning("skipped an undecodable frame: %s", error)
            if on_error:
                on_error(frame)


def _encode_lossless(frame: Frame, image: Array) -> tuple[str, bytes]:
    """Return the `format` and `data` fields of a lossless CompressedImage message for `image`.

    A source JPEG is copied unchanged, unless it has an EXIF rotation or `image` is embedded in it. Other images are
    encoded as PNG if their type is unsigned integer, and otherwise as TIFF.
    """
    if isinstance(frame.load, ImageFile) and not (frame.raw_units or frame.load.embedded):
        data = frame.load.path.read_bytes()
        if data.startswith(JPEG_MAGIC) and is_upright(data):
            return "jpeg", data
    codec = "png" if image.dtype.kind == "u" else "tiff"
    stored_encoding = "bgr8" if image.ndim == 3 else ""
    return f"{get_ros_encoding(image)}; {codec} compressed {stored_encoding}", compress_image(
        image, f".{codec}"
    ).tobytes()
