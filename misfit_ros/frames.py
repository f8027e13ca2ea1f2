"""Input types of the pipeline: one camera's frame, its capture metadata, and a visible-thermal pair."""

import re
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum
from pathlib import Path
from typing import Any, Literal

from numpy.typing import NDArray

Array = NDArray[Any]
Size = tuple[int, int]
"""Width and height in pixels."""
Sensor = Literal["both", "thermal", "visible"]
"""The cameras that support a detection, from the highest rank to the lowest."""
SECOND_NS = 1_000_000_000
TRANSPORT_SUFFIX = re.compile(r"/(compressed|compressedDepth|zstd|ffmpeg|foxglove)$")


def get_image_size(image: Array) -> Size:
    return image.shape[1], image.shape[0]


def stamp_to_ns(stamp: Any) -> int:
    """Convert a builtin_interfaces/Time message, from rclpy or rosbags, to nanoseconds."""
    return int(stamp.sec) * SECOND_NS + int(stamp.nanosec)


def derive_camera_info_topics(image_topics: Mapping["Camera", str]) -> dict["Camera", str]:
    """Return the `camera_info` topic in the namespace of each camera's image topic.

    The result is empty if both image topics share a namespace, because that CameraInfo could describe either camera.
    """
    info_topics = {
        camera: TRANSPORT_SUFFIX.sub("", topic).rpartition("/")[0] + "/camera_info"
        for camera, topic in image_topics.items()
    }
    return info_topics if len(set(info_topics.values())) == len(info_topics) else {}


class Camera(str, Enum):
    VISIBLE = "visible"
    THERMAL = "thermal"

    @property
    def other(self) -> "Camera":
        return Camera.THERMAL if self is Camera.VISIBLE else Camera.VISIBLE


CAMERA_INFO_TOPICS = {Camera.VISIBLE: "camera/camera_info", Camera.THERMAL: "thermal/camera_info"}


class CameraState(str, Enum):
    LIVE = "live"
    LOST = "lost"
    FROZEN = "frozen"
    BLANK = "blank"


@dataclass(frozen=True)
class Capture:
    """Time, pose and lens metadata of one image, from its file, a flight log or navigation topics. None is unknown."""

    time: datetime | None = None
    """Exposure time on the camera's clock. It has a time zone only if the file states one."""
    latitude_deg: float | None = None
    longitude_deg: float | None = None
    position_error_m: float = 0.0
    """Standard deviation of the position beyond that of a good GNSS receiver, as from rounding or a stale fix."""
    altitude_m: float | None = None
    """Aircraft altitude above `altitude_datum`."""
    height_m: float | None = None
    """Aircraft height above the take-off point."""
    yaw_deg: float | None = None
    pitch_deg: float | None = None
    roll_deg: float | None = None
    """Camera attitude, applied in this order: yaw clockwise from north, pitch up from level, roll right side down."""
    attitude_borrowed: bool = False
    """Whether yaw, pitch and roll describe the other camera of the pair."""
    focal_mm: float | None = None
    zoom: float | None = None
    """Digital zoom factor, which `focal_mm` excludes."""
    focal_length: float | None = None
    """Focal length in image widths, including the digital zoom."""
    typical_focal_length: float | None = None
    """Focal length typical of the vendor's thermal cameras, within 25%, for a file that states none."""
    range_m: float | None = None
    """Laser rangefinder distance to the ground at the image centre."""
    file_time_s: float | None = None
    """Time of the frame from the start of its video file."""
    altitude_datum: str = ""
    """`ellipsoid` (WGS 84) or `geoid` (mean sea level); empty if the source does not state it."""
    has_rtk_fix: bool = False
    """Whether the position and altitude come from an RTK fix."""
    height_error_m: float = 0.0
    """Standard deviation of `height_m` beyond that of a barometer, as when the take-off level is inferred."""
    attitude_error_deg: float = 0.0
    """Standard deviation of each angle beyond that of a good gimbal, as from a stale or interpolated attitude."""
    radial_distortion: float | None = None
    """The lens's first radial distortion coefficient (OpenCV's k1), if the file or the camera model gives it."""


@dataclass(frozen=True, eq=False)
class Frame:
    """One camera's image with its timing and metadata. It is decoded only when `load` is called."""

    camera: Camera
    stamp_ns: int
    """The driver's header stamp, unmodified."""
    arrival_ns: int
    """Time of reception or recording, on a clock that both cameras share."""
    load: Callable[[], Array] = field(repr=False)
    """Decodes to H x W x 3 RGB uint8 (visible) or H x W at the native depth (thermal), or raises ImageError."""
    frame_id: str = ""
    name: str = ""
    """File name without its suffix, for a frame from an image file; otherwise empty."""
    file: str = ""
    """Name of the image or video file that holds the frame."""
    capture: Capture = Capture()
    raw_units: str = ""
    """`counts` or `celsius` for radiometric data from a thermal file, which is white-hot regardless of the settings."""
    path: Path | None = None
    """The image file that holds the frame's metadata."""
    queued_ns: int = 0
    """Time spent in the subscription's queue before `arrival_ns`."""
    index: int = 0
    """Zero-based index of the frame in its video file or bag topic; 0 for a photo. With `file`, it identifies it."""

    @property
    def photo_filename(self) -> str:
        """Name of the frame's image file; empty for a frame from a video, bag or topic."""
        return self.file if self.name else ""


@dataclass(frozen=True, eq=False)
class MotionSample:
    """The image motion of one camera since its previous frame."""

    camera: Camera
    motion: Array | None
    """3 x 3 transform from the previous frame's pixels to this frame's; None if it could not be measured."""
    image_size: Size


MotionFuture = Future[tuple[MotionSample, ...]]


@dataclass(frozen=True, eq=False)
class Pair:
    """The input of one pipeline step. A frame is None if its camera is lost or the thermal frame has no partner."""

    visible: Frame | None
    thermal: Frame | None
    stamp_ns: int
    """Stamp of the output. It increases from one output image to the next unless `restart` is true."""
    skew_ns: int = 0
    """Thermal time minus visible time, after the offset between the cameras' clocks is removed."""
    is_time_jump: bool = False
    """Whether the stamps are discontinuous with the previous pair's, as at the start of a stream or a bag's loop."""
    is_still_photo: bool = False
    """Whether the pair is a separate photo and not a frame of a video."""
    has_output_image: bool = True
    """Whether a fused image is requested. If not, the thermal frame is only searched."""
    is_thermal_repeat: bool = False
    """Whether an earlier pair carried the same thermal frame."""
    motion_samples: MotionFuture | None = field(default=None, repr=False)
    """Receives the pair's measured image motion. The pairer sets it while it estimates a clock offset from motion."""
    is_visible_only: bool = False
    """Whether the visible frame was recorded without a thermal one, so that the absence of that is not an outage."""

    @property
    def restart(self) -> bool:
        """Whether state that assumes continuous motion, such as tracks and tone mapping, must be discarded."""
        return self.is_time_jump or self.is_still_photo

    @property
    def reference_frame(self) -> Frame:
        """The frame whose header and name the outputs take: the visible one if present, else the thermal one."""
        frame = self.visible or self.thermal
        assert frame
        return frame
