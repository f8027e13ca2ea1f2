"""Detection of the visible and thermal regions in a side-by-side video."""

from collections.abc import Sequence

import cv2
import numpy as np

from misfit_ros.errors import ImageError, RecordingError
from misfit_ros.frames import Array, Camera
from misfit_ros.imaging.palettes import compute_chroma, identify_camera_by_colour, remove_palette

CropSlices = tuple[slice, slice]
"""The (rows, columns) slices of a rectangular image region."""
MAX_BLACK_LEVEL = 20
MIN_ASPECT_RATIO = 1.4
MIN_SEAM_RATIO = 4.0
"""Minimum ratio of the horizontal gradient at the centre seam to the median gradient of the other columns."""
MIN_WEAK_SEAM_RATIO = 1.8
"""Minimum ratio of that gradient to the mean gradient of the 32 nearest columns, if the halves' colours differ."""
MIN_TRACKED_SEAM_RATIO = 1.5
"""Minimum ratio of that gradient to the maximum gradient of those columns, if the preceding frames had a seam."""
MIN_SEAM_GRADIENT, MIN_EDGE_GRADIENT = 8, 4
"""Minimum difference in grey levels across a seam on average, and in a row that counts as part of it."""
MIN_SEAM_ROW_FRACTION = 0.4
"""Minimum fraction of rows in which a seam is an edge. A crosshair or a person on a flat background spans fewer."""


def detect_split_screen(
    sample_frames: Sequence[Array], thermal_side: str, is_screen_recording: bool
) -> tuple[CropSlices, CropSlices] | None:
    """Return the (visible, thermal) crops of a side-by-side video, excluding black borders.

    `sample_frames` are RGB frames from throughout the video. `thermal_side` is left, right or auto. With auto, returns
    None for a single-camera video, and raises RecordingError if the thermal half is ambiguous, unless
    `is_screen_recording`.
    """
    frames = np.stack(sample_frames)
    halves = find_half_crops(frames)
    if thermal_side == "auto":
        if not is_side_by_side(frames, halves):
            return None
        detected_side = detect_thermal_side(frames, halves)
        if not (detected_side or is_screen_recording):
            raise RecordingError(
                "the video appears to show two cameras; specify the thermal half with --split left, right or none"
            )
        thermal_side = detected_side or "left"  # DJI screen recordings have thermal on the left
    return (halves[1], halves[0]) if thermal_side == "left" else (halves[0], halves[1])


def find_half_crops(frames: Array) -> list[CropSlices]:
    """Return the [left, right] halves of the N x H x W x 3 `frames`, each without its black borders."""
    centre_column = frames.shape[2] // 2
    return [find_content_crop(frames, slice(start, start + centre_column)) for start in (0, centre_column)]


def find_content_crop(frames: Array, columns: slice) -> CropSlices:
    """Return the crop of `columns` in the N x H x W x 3 `frames` that excludes black borders.

    Borders are assumed to be symmetric, so that cold sky along one edge is not mistaken for a border.
    """
    region = frames[:, :, columns]
    row_maxima = region.reshape(*region.shape[:2], -1).max(axis=(0, 2))
    column_maxima = region.max(axis=(0, 1)).max(axis=1)
    spans = []
    for maxima, start in ((row_maxima, 0), (column_maxima, columns.start)):
        has_content = maxima > MAX_BLACK_LEVEL
        border_px = min(int(has_content.argmax()), int(has_content[::-1].argmax()), len(has_content) // 3)
        spans.append(slice(start + border_px, start + len(has_content) - border_px))
    return spans[0], spans[1]


def is_side_by_side(frames: Array, halves: list[CropSlices], was_side_by_side: bool = False) -> bool:
    """Return whether the `halves` of the N x H x W x 3 `frames` show two cameras.

    They do if a black gap or a dominant vertical edge separates them. A weaker edge suffices if one half has thermal
    colours and the other natural colours, or if `was_side_by_side` says that the preceding frames showed two cameras.
    """
    height, width = frames.shape[1:3]
    centre_column = width // 2
    if width < MIN_ASPECT_RATIO * height or centre_column < 32:
        return False
    if _has_black_gap(frames, halves):
        return True
    green = np.ascontiguousarray(frames[:, max(halves[0][0], halves[1][0], key=lambda rows: rows.start), :, 1])
    pixel_gradients = np.stack([cv2.absdiff(image[:, 2:], image[:, :-2]) for image in green])
    seam_columns = slice(centre_column - 3, centre_column + 1)
    if np.mean(pixel_gradients[..., seam_columns].max(axis=2) >= MIN_EDGE_GRADIENT) < MIN_SEAM_ROW_FRACTION:
        return False
    gradients = pixel_gradients.sum(axis=1, dtype=np.uint32) / green.shape[1]
    seam_gradient = np.median(gradients[:, seam_columns].max(axis=1))
    other_gradients = np.median(np.delete(gradients, np.s_[centre_column - 5 : centre_column + 3], axis=1), axis=0)
    if seam_gradient > max(MIN_SEAM_RATIO * np.median(other_gradients), 1.3 * other_gradients.max(), MIN_SEAM_GRADIENT):
        return True
    neighbour_gradients = other_gradients[centre_column - 21 : centre_column + 11]
    if was_side_by_side and seam_gradient > max(MIN_TRACKED_SEAM_RATIO * neighbour_gradients.max(), MIN_SEAM_GRADIENT):
        return True
    has_weak_seam = bool(seam_gradient > MIN_WEAK_SEAM_RATIO * neighbour_gradients.mean())
    return has_weak_seam and _identify_thermal_side_by_colour(frames, halves) is not None


def detect_thermal_side(frames: Array, halves: list[CropSlices]) -> str | None:
    """Return which of the `halves` of `frames` has thermal colours, left or right, or None if that is ambiguous."""
    left_score, right_score = (_score_thermal_likelihood(frames[:, rows, columns]) for rows, columns in halves)
    if left_score != right_score:
        return "left" if left_score > right_score else "right"
    return _identify_thermal_side_by_colour(frames, halves)


def _identify_thermal_side_by_colour(frames: Array, halves: list[CropSlices]) -> str | None:
    """Return left or right if that half of the middle frame has thermal colours and the other has natural colours."""
    cameras = tuple(identify_camera_by_colour(frames[len(frames) // 2][crop]) for crop in halves)
    return ("left" if cameras[0] is Camera.THERMAL else "right") if set(cameras) == set(Camera) else None


def _has_black_gap(frames: Array, halves: list[CropSlices]) -> bool:
    """Return whether either half ends before the centre column, at an edge that spans MIN_SEAM_ROW_FRACTION of it."""
    (left_rows, left_columns), (right_rows, right_columns) = halves
    centre_column = frames.shape[2] // 2
    edges = (
        (centre_column - left_columns.stop, frames[:, left_rows, left_columns.stop - 3]),
        (right_columns.start - centre_column, frames[:, right_rows, right_columns.start + 2]),
    )
    return any(
        gap_px > 2 and np.mean(pixels.max(axis=(0, 2)) > MAX_BLACK_LEVEL) >= MIN_SEAM_ROW_FRACTION
        for gap_px, pixels in edges
    )


def _score_thermal_likelihood(frames: Array) -> int:
    """Score RGB `frames` as thermal: 2 for grey or a palette, 1 for faint colours, 0 if palette inversion fails."""
    try:
        for frame in frames:
            remove_palette(np.ascontiguousarray(frame), lambda warning: None)
    except ImageError:
        return 0
    median_chroma, p90_chroma = np.median([np.percentile(compute_chroma(frame), (50, 90)) for frame in frames], axis=0)
    return 2 if p90_chroma < 8 or median_chroma > 60 else 1
