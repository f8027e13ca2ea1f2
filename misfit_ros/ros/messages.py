"""The node's topic tables, and builders for its time, image and status messages."""

from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np
from builtin_interfaces.msg import Time
from sensor_msgs.msg import CameraInfo, CompressedImage, Image, NavSatFix
from std_msgs.msg import Header

from misfit_ros.frames import Array, Camera, Pair
from misfit_ros.imaging.encodings import get_ros_encoding
from misfit_ros.imaging.video_packets import CAMERA_MESSAGE_TYPES

if TYPE_CHECKING:
    from misfit_ros.pipeline import Result


@cache
def load_message_type(name: str) -> Any:
    """Import the message class `name`, such as `sensor_msgs/Image`, or return None if it is not installed.

    This package's own messages exist only in a colcon build.
    """
    package, *_, class_name = name.split("/")
    with suppress(ImportError, AttributeError):
        return getattr(import_module(f"{package}.msg"), class_name)
    return None


IMAGE_TOPICS = {Camera.VISIBLE: "camera/image", Camera.THERMAL: "thermal/image"}
IMAGE_TYPES = {name: message_type for name in CAMERA_MESSAGE_TYPES if (message_type := load_message_type(name))}
FusionStatus = load_message_type("misfit_ros/FusionStatus")
# The type and queue depth of each topic under fusion/. All are reliable, as rviz2 needs.
_ALL_OUTPUT_TOPICS = {
    "image": (Image, 5),
    "camera_info": (CameraInfo, 5),
    "thermal": (Image, 5),
    "attention/visible": (Image, 5),
    "attention/thermal": (Image, 5),
    "status": (FusionStatus, 100),
    "hot_spots": (load_message_type("misfit_ros/HotSpotArray"), 100),
    "detections": (load_message_type("vision_msgs/Detection2DArray"), 100),
    "alerts": (load_message_type("misfit_ros/Alert"), 200),
    "targets": (NavSatFix, 100),
    "markers": (load_message_type("visualization_msgs/MarkerArray"), 100),
    "view": (Image, 1),
    "preview/visible": (Image, 1),
    "preview/thermal": (Image, 1),
    "view/compressed": (CompressedImage, 1),
    "view/h264": (CompressedImage, 1),
    "view/ffmpeg": (load_message_type("ffmpeg_image_transport_msgs/FFMPEGPacket"), 1),
    "view/foxglove": (load_message_type("foxglove_msgs/CompressedVideo"), 1),
}
OUTPUT_TOPICS = {
    name: (message_type, depth) for name, (message_type, depth) in _ALL_OUTPUT_TOPICS.items() if message_type
}
"""The message type and queue depth of each topic under fusion/ whose message package is installed."""


def build_time_message(stamp_ns: int) -> Time:
    sec, nanosec = divmod(int(stamp_ns), 10**9)
    return Time(sec=sec, nanosec=nanosec)


def build_image_message(image: Array, header: Header) -> Image:
    """Copy `image` into an Image message with unpadded little-endian rows, the only layout that rviz2 reads."""
    pixels = np.ascontiguousarray(image, image.dtype.newbyteorder("<"))
    height, width = pixels.shape[:2]
    message = Image(header=header, height=height, width=width, encoding=get_ros_encoding(image), step=pixels[0].nbytes)
    message.data.frombytes(pixels.data.cast("B"))  # assigning to `data` would validate each byte in Python
    return message


def build_jpeg_message(jpeg: bytes, header: Header) -> CompressedImage:
    message = CompressedImage(header=header, format="rgb8; jpeg compressed bgr8")
    message.data.frombytes(jpeg)
    return message


def build_status_message(pair: Pair, result: "Result", header: Header, latency_s: float) -> Any:
    """Build the FusionStatus message for the `result` of `pair`. A missing camera's stamp is zero."""
    return FusionStatus(
        header=header,
        visible_stamp=build_time_message(pair.visible.stamp_ns if pair.visible else 0),
        thermal_stamp=build_time_message(pair.thermal.stamp_ns if pair.thermal else 0),
        skew_s=pair.skew_ns / 1e9,
        mode=result.mode,
        visible_state=result.visible_state.value,
        thermal_state=result.thermal_state.value,
        alignment_locked=bool(result.alignment.locked),
        alignment_state=result.alignment.state,
        alignment_confidence=float(result.alignment.confidence),
        homography=np.array(result.alignment.homography, np.float64).ravel(),
        latency_s=latency_s,
    )
