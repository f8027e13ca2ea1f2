"""Conversion of decoded PyAV video frames to image arrays."""

import av
import numpy as np

from misfit_ros.frames import Array, Camera
from misfit_ros.imaging.encodings import convert_for_camera

FULL_FRAME = slice(None), slice(None)


def convert_video_frame(video_frame: av.VideoFrame, camera: Camera, crop: tuple[slice, slice] = FULL_FRAME) -> Array:
    """Convert `video_frame` to an image for `camera`, applying its display rotation and then `crop` (rows, columns).

    Single-channel thermal video of more than 8 bits is returned as uint16.
    """
    is_high_bit_depth = (
        camera is Camera.THERMAL
        and video_frame.format.components[0].bits > 8
        and len(video_frame.format.components) == 1
    )
    pixels = video_frame.to_ndarray(format="gray16le" if is_high_bit_depth else "rgb24")
    return convert_for_camera(np.rot90(pixels, round(video_frame.rotation / 90))[crop], camera)
