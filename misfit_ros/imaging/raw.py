"""Decoding of the uncompressed pixel formats of sensor_msgs/Image."""

import re
from dataclasses import dataclass

import cv2
import numpy as np

from misfit_ros.errors import ImageError
from misfit_ros.frames import Array
from misfit_ros.imaging.limits import check_image_size


@dataclass(frozen=True)
class PixelFormat:
    """The sample type, channel count and colour conversion of an interleaved encoding."""

    dtype: str
    channels: int = 1
    rgb_conversion_code: int | None = None
    """The `cv2.cvtColor` code that converts to RGB, or None if the pixels are already grey or RGB."""


_COLOUR_FORMATS = {
    "mono": (1, None),
    "rgb": (3, None),
    "bgr": (3, cv2.COLOR_BGR2RGB),
    "rgba": (4, cv2.COLOR_RGBA2RGB),
    "bgra": (4, cv2.COLOR_BGRA2RGB),
    # OpenCV names a Bayer pattern from its second row and column, and ROS from its first.
    "bayer_rggb": (1, cv2.COLOR_BayerBG2RGB),
    "bayer_bggr": (1, cv2.COLOR_BayerRG2RGB),
    "bayer_gbrg": (1, cv2.COLOR_BayerGR2RGB),
    "bayer_grbg": (1, cv2.COLOR_BayerGB2RGB),
}
DTYPES_BY_CV_DEPTH = {"8u": "u1", "8s": "i1", "16u": "u2", "16s": "i2", "32s": "i4", "32f": "f4", "64f": "f8"}
PIXEL_FORMATS = {
    **{
        f"{name}{bits}": PixelFormat(f"u{bits // 8}", *rest)
        for name, rest in _COLOUR_FORMATS.items()
        for bits in (8, 16)
    },
    **{
        f"{name}c{channels}": PixelFormat(dtype, *_COLOUR_FORMATS[order])
        for name, dtype in DTYPES_BY_CV_DEPTH.items()
        for channels, order in ((1, "mono"), (3, "bgr"), (4, "bgra"))
        if channels == 1 or dtype in ("u1", "u2", "f4")
    },
    **dict.fromkeys(("yuv422", "uyvy"), PixelFormat("u1", 2, cv2.COLOR_YUV2RGB_UYVY)),
    **dict.fromkeys(("yuv422_yuy2", "yuyv", "yuy2"), PixelFormat("u1", 2, cv2.COLOR_YUV2RGB_YUY2)),
}
_PLANAR_ENCODINGS = ("nv12", "nv21", "nv24", "yuv420")
# BT.601 with video levels, which OpenCV uses for every other YUV layout. The last column is the offset.
_YUV_TO_RGB = np.array([[1.164, 0, 1.596, -222.9], [1.164, -0.392, -0.813, 135.6], [1.164, 2.017, 0, -276.8]])


@dataclass(frozen=True)
class RawImage:
    """The fields of a sensor_msgs/Image, before decoding."""

    encoding: str
    """The ROS encoding, in lower case."""
    width: int
    height: int
    step: int
    is_bigendian: bool
    data: Array
    """The pixel buffer, as a flat uint8 array."""

    def decode_pixels(self) -> Array:
        """Decode to grey or RGB at the stored bit depth. Raises ImageError for a bad encoding, size or step."""
        if self.encoding not in PIXEL_FORMATS and self.encoding not in _PLANAR_ENCODINGS:
            video_codec = re.search(r"h\.?26[45]|hevc|av1|vp[89]", self.encoding)
            hint = "; have the driver decode its video, to rgb8 for example" if video_codec else ""
            raise ImageError(f"the encoding {self.encoding!r} is not supported{hint}")
        check_image_size(self.width, self.height)
        if self.encoding in _PLANAR_ENCODINGS:
            return self._decode_planar_yuv()
        pixel_format = PIXEL_FORMATS[self.encoding]
        if pixel_format.channels == 2 and self.width % 2:
            raise ImageError(f"{self.encoding} needs an even width, not {self.width}")
        return convert_to_rgb(self.read_samples(pixel_format), pixel_format)

    def read_samples(self, pixel_format: PixelFormat) -> Array:
        """Return the stored samples as H x W or H x W x C, in native byte order and without row padding."""
        dtype = np.dtype(pixel_format.dtype).newbyteorder(">" if self.is_bigendian else "<")
        rows = self._read_plane(0, self.height, self.width * pixel_format.channels * dtype.itemsize, self.step)
        values = np.require(rows.view(dtype), np.dtype(pixel_format.dtype), "A")
        return values.reshape(self.height, self.width, -1) if pixel_format.channels > 1 else values

    def _read_plane(self, offset: int, row_count: int, row_bytes: int, step: int) -> Array:
        """Return `row_count` x `row_bytes` uint8 from byte `offset`, after checking `step` and the buffer's length."""
        description = f"a {self.width}x{self.height} {self.encoding} image"
        if step < row_bytes:
            raise ImageError(f"step is {step}, but a row of {description} takes {row_bytes} bytes")
        required_bytes = offset + step * (row_count - 1) + row_bytes
        if self.data.size < required_bytes:
            raise ImageError(
                f"{description} with step {self.step} needs {required_bytes} bytes, but data has {self.data.size}"
            )
        return np.ascontiguousarray(np.ndarray((row_count, row_bytes), np.uint8, self.data, offset, (step, 1)))

    def _decode_planar_yuv(self) -> Array:
        """Decode an nv12, nv21, nv24 or yuv420 image to RGB uint8."""
        width, height = self.width, self.height
        combined_step = 3 * width if self.encoding == "nv24" else 3 * width // 2
        # Some drivers count every plane in step, to keep step x height equal to the data's length.
        step = width if self.step == combined_step and self.data.size == combined_step * height else self.step
        luma, chroma_offset = self._read_plane(0, height, width, step), step * height
        if self.encoding == "nv24":
            chroma = self._read_plane(chroma_offset, height, 2 * width, 2 * step).reshape(height, width, 2)
            return cv2.transform(np.dstack([luma, chroma]), _YUV_TO_RGB)
        if width % 2 or height % 2:
            raise ImageError(f"{self.encoding} needs an even width and height, not {width}x{height}")
        if self.encoding == "yuv420":
            chroma, code = self._read_plane(chroma_offset, height, width // 2, step // 2), cv2.COLOR_YUV2RGB_I420
        else:
            chroma = self._read_plane(chroma_offset, height // 2, width, step)
            code = cv2.COLOR_YUV2RGB_NV12 if self.encoding == "nv12" else cv2.COLOR_YUV2RGB_NV21
        return cv2.cvtColor(np.vstack([luma, chroma.reshape(-1, width)]), code)


def convert_to_rgb(samples: Array, pixel_format: PixelFormat) -> Array:
    """Convert `samples` stored in `pixel_format` to RGB. Grey and RGB samples are returned unchanged."""
    return (
        samples if pixel_format.rgb_conversion_code is None else cv2.cvtColor(samples, pixel_format.rgb_conversion_code)
    )
