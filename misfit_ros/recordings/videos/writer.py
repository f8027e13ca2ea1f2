"""Encoding of browser-compatible H.264 MP4 video."""

from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from types import TracebackType

import av
import cv2

from misfit_ros.frames import Array, Size, get_image_size
from misfit_ros.imaging.resizing import letterbox_image

_MAX_GAP_S = 2.0
MAX_SIDE_PX = 3840
"""Maximum video width or height. Browsers cannot play more, and encoding 48 megapixels needs gigabytes of memory."""
MAX_REPEATED_FRAMES = 20
"""Maximum number of duplicate frames used to fill a timestamp gap.

A longer gap extends one frame's duration instead, which keeps photos among videos cheap to encode.
"""
_BT601, _LIMITED_RANGE = 6, 1
"""FFmpeg codes of the output colour matrix and range. Without these tags, players guess from the frame size."""


class VideoWriter:
    """A context manager that writes a constant-rate MP4, encoded on worker threads.

    Pass a temporary `path` from `write_atomically`, so that a failure leaves no partial output.
    """

    def __init__(self, path: Path, rate_hz: float, thread_count: int = 0, *, has_still_photos: bool = False) -> None:
        """`has_still_photos` selects an encoder preset that takes a third of the time, since prediction cannot help."""
        rate = Fraction(min(max(rate_hz, 0.01), 1000)).limit_denominator(1001)
        self.rate_hz = float(rate)
        self.frame_count = 0
        self._container = av.open(f"file:{path}", "w", format="mp4", options={"movflags": "+faststart"})
        options = {"preset": "ultrafast" if has_still_photos else "superfast", "crf": "18"}
        self._stream = self._container.add_stream("libx264", rate, options=options)
        codec = self._stream.codec_context
        codec.pix_fmt, codec.colorspace, codec.color_range = "yuv420p", _BT601, _LIMITED_RANGE
        codec.gop_size = max(1, round(2 * rate))  # a key frame every 2 s, for fast seeking
        codec.thread_type, codec.thread_count = "FRAME", thread_count
        self._converter = av.video.reformatter.VideoReformatter()
        self.size: Size | None = None
        self._previous_frame: av.VideoFrame | None = None
        self._previous_stamp_ns: int | None = None
        self._lag_frames = 0.0
        """Number of frame periods by which the video time lags behind the input timestamps."""

    def __enter__(self) -> "VideoWriter":
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        try:
            if error is None:
                if not self.frame_count:
                    raise OSError("cannot write a video with no frames")
                self._container.mux(self._stream.encode(None))
                self._container.close()
        except av.FFmpegError as failure:
            error = failure
        finally:
            with suppress(av.FFmpegError):
                self._container.close()
        if isinstance(error, av.FFmpegError):
            raise OSError(error.errno, error.strerror) from error

    def write(self, image: Array, stamp_ns: int | None = None) -> float:
        """Append an RGB image, and return its presentation time in the video, in seconds.

        No image is dropped. With `stamp_ns`, the previous image is held through a timestamp gap for at most 2 s. An
        image whose size differs from the first image's is letterboxed.
        """
        if self.size is None:
            scale = min(1, MAX_SIDE_PX / max(get_image_size(image)))
            self.size = max(round(scale * image.shape[1]), 1), max(round(scale * len(image)), 1)
            codec = self._stream.codec_context
            codec.width, codec.height = (side + side % 2 for side in self.size)
        if self._previous_frame is not None and stamp_ns is not None and self._previous_stamp_ns is not None:
            gap_s = min(max((stamp_ns - self._previous_stamp_ns) / 1e9, 0), max(_MAX_GAP_S, 1 / self.rate_hz))
            self._lag_frames = max(self._lag_frames + gap_s * self.rate_hz - 1, -1)
            if self._lag_frames > MAX_REPEATED_FRAMES:
                self.frame_count += int(self._lag_frames)
                self._lag_frames %= 1
            while self._lag_frames > 0.75:
                self._encode_frame(self._previous_frame)
                self._lag_frames -= 1
        video_frame = av.VideoFrame.from_ndarray(_pad_to_even_size(letterbox_image(image, self.size)), format="rgb24")
        self._previous_frame = self._converter.reformat(
            video_frame, format="yuv420p", dst_colorspace="ITU601", dst_color_range="MPEG"
        )
        self._previous_stamp_ns = stamp_ns
        self._encode_frame(self._previous_frame)
        return (self.frame_count - 1) / self.rate_hz

    def _encode_frame(self, video_frame: av.VideoFrame) -> None:
        video_frame.pts = self.frame_count
        self._container.mux(self._stream.encode(video_frame))
        self.frame_count += 1


def _pad_to_even_size(image: Array) -> Array:
    """Pad `image` to an even width and height by edge replication, as 4:2:0 chroma subsampling requires."""
    width, height = get_image_size(image)
    return (
        cv2.copyMakeBorder(image, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE) if (width | height) % 2 else image
    )
