"""The crop file of each track's best sample."""

from pathlib import Path

import cv2
import numpy as np

from misfit_ros.frames import Array
from misfit_ros.hot_spots import HotSpot
from misfit_ros.pipeline import Result
from misfit_ros.views.crops import render_crop_strip

CROPS_DIRECTORY = "crops"
CROP_SIDE_PX, CROP_JPEG_QUALITY = 320, 88
CROP_PANELS = ("visible", "thermal", "fused")
"""The images of `render_crop_strip`, from left to right."""


class CropStore:
    """Writes and deletes the files in a review's crops/ directory."""

    def __init__(self, output_directory: Path) -> None:
        self._directory = output_directory / CROPS_DIRECTORY
        self._directory.mkdir(parents=True)

    def save_crops(self, result: Result, hot_spot: HotSpot, panels: tuple[str, ...]) -> None:
        """Write the crops of `hot_spot` that `panels` names, side by side."""
        crops = dict(zip(CROP_PANELS, np.hsplit(render_crop_strip(result, hot_spot, CROP_SIDE_PX), 3), strict=True))
        strip = np.hstack([crops[panel] for panel in panels])
        write_jpeg(self._directory / f"{hot_spot.track_id}.jpg", strip, CROP_JPEG_QUALITY)

    def delete_crops(self, track_id: int) -> None:
        (self._directory / f"{track_id}.jpg").unlink(missing_ok=True)


def write_jpeg(path: Path, image: Array, quality: int) -> None:
    """Write a grey or RGB uint8 `image` as a JPEG file."""
    image = cv2.cvtColor(image, cv2.COLOR_RGB2BGR) if image.ndim == 3 else image
    path.write_bytes(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes())
