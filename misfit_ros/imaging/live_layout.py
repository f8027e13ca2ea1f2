"""Splitting of live video into camera images, while the pilot switches between views."""

import logging
from dataclasses import dataclass

import numpy as np

from misfit_ros.frames import Array, Camera
from misfit_ros.imaging.palettes import identify_camera_by_colour
from misfit_ros.imaging.split_screen import (
    CropSlices,
    detect_thermal_side,
    find_content_crop,
    find_half_crops,
    is_side_by_side,
)

log = logging.LoggerAdapter(logging.getLogger(__name__), {"is_live": True})
CONFIRMATION_FRAME_COUNT = 3
"""Consecutive frames that must disagree with the current layout before it changes."""
CROP_TOLERANCE_PX = 4
"""Distance by which content may exceed a crop without enlarging it. Compression blurs the edge of a black border."""
SIDE_CHECK_FRAME_COUNT = 20
"""Frames between checks of which half is thermal. A check costs several times more than splitting a frame."""

CameraImages = tuple[int, dict[Camera, Array]]
"""A stamp in nanoseconds, and the RGB uint8 image of each camera that is in view."""


@dataclass(frozen=True)
class _Layout:
    frame_shape: tuple[int, ...]
    cameras: tuple[Camera, ...]
    """The cameras in view, from left to right."""
    is_side_unknown: bool = False
    """Whether the frame has two halves of which neither is identified as thermal, so that it is not split."""


class LayoutTracker:
    """Follows a stream's layout (side by side, thermal only or visible only) and crops each camera's image."""

    def __init__(self, split: str = "auto") -> None:
        """`split` is the thermal half of a side-by-side view: auto, left or right. With none, no frame is split."""
        self._split = split
        self._thermal_side = split if split in ("left", "right") else None
        self._frame_count = 0
        self._layout = _Layout((), ())
        self._crops: list[CropSlices] = []
        self._mean_chromas: dict[Camera, Array] = {}
        """Each camera's mean chroma in the latest side-by-side frame."""
        self._pending_frames: list[tuple[int, Array]] = []

    def split_frame(self, stamp_ns: int, image: Array) -> list[CameraImages]:
        """Add the next H x W x 3 RGB uint8 frame, and return the frames whose layout is now decided, in order.

        Frames that disagree with the current layout are buffered until CONFIRMATION_FRAME_COUNT of them confirm a
        change, so that one odd frame changes nothing and no frame of a new view goes to the wrong camera.
        """
        decided = []
        if self._pending_frames and self._pending_frames[0][1].shape != image.shape:
            decided = self._crop_pending_frames()
        self._pending_frames.append((stamp_ns, image))
        self._frame_count += 1
        layout = self._detect_layout(image)
        is_confirmed = len(self._pending_frames) >= CONFIRMATION_FRAME_COUNT or image.shape != self._layout.frame_shape
        if layout != self._layout and is_confirmed:
            self._set_layout(layout)
        return decided + self._crop_pending_frames() if layout == self._layout else decided

    def _detect_layout(self, image: Array) -> _Layout:
        frames = image[None]
        halves = find_half_crops(frames)
        is_split = image.shape == self._layout.frame_shape and len(self._layout.cameras) == 2
        if self._split == "none" or not is_side_by_side(frames, halves, was_side_by_side=is_split):
            return _Layout(image.shape, (self._identify_camera(image),))
        is_settled = (is_split or self._layout.is_side_unknown) and len(self._pending_frames) == 1
        side = self._thermal_side
        if self._split == "auto" and not (is_settled and self._frame_count % SIDE_CHECK_FRAME_COUNT):
            side = detect_thermal_side(frames, halves) or side
        if side is None:
            return _Layout(image.shape, (Camera.THERMAL,), is_side_unknown=True)
        return _Layout(image.shape, (Camera.THERMAL, Camera.VISIBLE)[:: 1 if side == "left" else -1])

    def _identify_camera(self, image: Array) -> Camera:
        """Return the camera that a single-camera `image` shows.

        Shades of one hue may be grass or a palette. They are assigned to the camera with the nearest colour in the
        latest side-by-side frame, and without such a frame to the thermal camera, as in a video file.
        """
        if (camera := identify_camera_by_colour(image)) or not self._mean_chromas:
            return camera or Camera.THERMAL
        chroma = _compute_mean_chroma(image[find_content_crop(image[None], slice(0, image.shape[1]))])
        candidates = Camera.THERMAL, Camera.VISIBLE
        return min(candidates, key=lambda candidate: float(np.linalg.norm(chroma - self._mean_chromas[candidate])))

    def _set_layout(self, layout: _Layout) -> None:
        self._layout, self._crops = layout, []
        height, width = layout.frame_shape[:2]
        if len(layout.cameras) == 2:
            self._thermal_side = "left" if layout.cameras[0] is Camera.THERMAL else "right"
            log.info("the stream is %dx%d, side by side with thermal on the %s", width, height, self._thermal_side)
        elif layout.is_side_unknown:
            log.warning(
                "the stream appears to show two cameras, but the thermal half is ambiguous, so the whole image is "
                "published as thermal; set split to left, right or none"
            )
        else:
            log.info("the stream is %dx%d, with only the %s camera", width, height, layout.cameras[0].value)

    def _crop_pending_frames(self) -> list[CameraImages]:
        """Crop the buffered frames with the current layout, and empty the buffer.

        Within one layout, crops only grow. A dark scene therefore neither changes the image size nor hides content.
        """
        frames, self._pending_frames = self._pending_frames, []
        decided = []
        for stamp_ns, image in frames:
            if len(self._layout.cameras) == 2:
                crops = find_half_crops(image[None])
            else:
                crops = [find_content_crop(image[None], slice(0, image.shape[1]))]
            self._crops = list(map(_expand_crop, self._crops or crops, crops))
            images = {camera: image[crop] for camera, crop in zip(self._layout.cameras, self._crops, strict=True)}
            if len(images) == 2:
                self._mean_chromas = {camera: _compute_mean_chroma(half) for camera, half in images.items()}
            decided.append((stamp_ns, images))
        return decided


def _compute_mean_chroma(image: Array) -> Array:
    """Return the mean RGB colour of `image` minus its grey component, with shape (3,)."""
    colour = image[::16, ::16].mean(axis=(0, 1))
    return colour - colour.mean()


def _expand_crop(crop: CropSlices, content: CropSlices) -> CropSlices:
    """Return `crop`, with each span replaced by that of the concentric `content` if it exceeds CROP_TOLERANCE_PX."""
    rows, columns = (
        content_span if content_span.start < span.start - CROP_TOLERANCE_PX else span
        for span, content_span in zip(crop, content, strict=True)
    )
    return rows, columns
