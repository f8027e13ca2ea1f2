"""A data set's person labels on the visible image, for the metrics that ask whether people stand out."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from misfit_ros.datasets.labels import has_labels, read_labelled_images, read_yolo_boxes
from misfit_ros.errors import RecordingError
from misfit_ros.frames import Array, get_image_size
from misfit_ros.preprocessing.aligned_pair import AlignedPair
from misfit_ros.recordings.filename_matching import list_files, make_natural_sort_key
from misfit_ros.settings.thermal import ThermalSettings

VISIBLE_BOX_DIRECTORY_NAME, MASK_DIRECTORY_NAME = "visible_boxes", "labels"
MIN_PERSON_AREA_PX = 30
"""A smaller region of a class mask does not count as a person."""
_CENTRE_AND_CORNERS = np.array([(0, 0), (-1, -1), (1, -1), (-1, 1), (1, 1)]) / 2


@dataclass(frozen=True)
class LabelledPeople:
    """The people in one visible image."""

    boxes: Array
    """N x 4: centre x, centre y, width and height in visible pixels."""
    mask: Array | None = None
    """H x W uint8 that is 1 on people, if the data set has class masks."""


class PersonLabels:
    """Reads labels from a data set's class masks, its visible boxes or its thermal boxes, in that preference."""

    def __init__(self, directory: Path, thermal_settings: ThermalSettings, mask_value: int | None = None) -> None:
        """If `mask_value` is given, labels/ must hold PNG class masks in which that value marks people."""
        self._mask_value = mask_value
        self._mask_paths = {} if mask_value is None else _index_files(directory / MASK_DIRECTORY_NAME, ".png")
        if mask_value is not None and not self._mask_paths:
            raise RecordingError(f"--person-class needs PNG class masks in {directory / MASK_DIRECTORY_NAME}")
        self._visible_box_paths = _index_files(directory / VISIBLE_BOX_DIRECTORY_NAME, ".txt")
        images = read_labelled_images(directory, thermal_settings) if has_labels(directory) else []
        self._thermal_images = {
            make_natural_sort_key(image.visible_path.stem): image for image in images if image.visible_path
        }

    def read_people(self, name: str, aligned: AlignedPair) -> LabelledPeople | None:
        """Return the people in the pair whose visible file has the stem `name`, or None if it has no labels.

        Thermal boxes are mapped to the visible image through the alignment of `aligned`.
        """
        if path := self._mask_paths.get(make_natural_sort_key(name)):
            return self._read_mask(path, aligned.visible)
        if (boxes := self.read_visible_boxes(name, aligned.visible)) is not None:
            return LabelledPeople(boxes)
        if (boxes := self.read_thermal_boxes(name)) is None:
            return None
        if not len(boxes):
            return LabelledPeople(boxes)
        thermal_points = boxes[:, None, :2] + boxes[:, None, 2:] * _CENTRE_AND_CORNERS
        points = aligned.alignment.to_visible(thermal_points.reshape(-1, 2)).reshape(-1, 5, 2)
        boxes = np.hstack([points[:, 0], np.ptp(points, axis=1)])
        return LabelledPeople(boxes[np.isfinite(boxes).all(axis=1)])

    def read_visible_boxes(self, name: str, visible: Array) -> Array | None:
        """Return the N x 4 person boxes in pixels of `visible` from visible_boxes/, or None if it lacks `name`."""
        if not (path := self._visible_box_paths.get(make_natural_sort_key(name))):
            return None
        try:
            return read_yolo_boxes(path, visible)[0]
        except (OSError, ValueError) as error:
            raise RecordingError(f"cannot read the labels in {path}: {error}") from error

    def read_thermal_boxes(self, name: str) -> Array | None:
        """Return the N x 4 person boxes of the pair `name` in thermal pixels without telemetry rows, or None."""
        if not (image := self._thermal_images.get(make_natural_sort_key(name))):
            return None
        return image.load().person_boxes - (0, image.thermal_settings.crop_top_rows, 0, 0)

    def _read_mask(self, path: Path, visible: Array) -> LabelledPeople:
        try:
            with Image.open(path) as image:  # unlike OpenCV, Pillow keeps the class indices of a palette image
                classes = np.asarray(image.getchannel(0) if len(image.getbands()) > 1 else image)
        except (OSError, ValueError) as error:
            raise RecordingError(f"cannot read the class mask {path}: {error}") from error
        if classes.shape != visible.shape[:2]:
            sizes = ("{}x{}".format(*get_image_size(array)) for array in (classes, visible))
            raise RecordingError("{} is {}, but its visible image is {}".format(path, *sizes))
        mask = (classes == self._mask_value).view(np.uint8)
        regions = cv2.connectedComponentsWithStats(mask)[2][1:]
        regions = regions[regions[:, cv2.CC_STAT_AREA] >= MIN_PERSON_AREA_PX]
        return LabelledPeople(np.hstack([regions[:, :2] + (regions[:, 2:4] - 1) / 2, regions[:, 2:4]]), mask)


def _index_files(directory: Path, suffix: str) -> dict[object, Path]:
    paths = list_files(directory) if directory.is_dir() else []
    return {make_natural_sort_key(path.stem): path for path in paths if path.suffix.lower() == suffix}
