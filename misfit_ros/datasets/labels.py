"""Thermal person-detection datasets with bounding boxes in Pascal VOC, YOLO, COCO or review-marks format."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from misfit_ros.datasets.coco import list_coco_files, read_coco_labels
from misfit_ros.datasets.marks import Boxes, read_marked_frames
from misfit_ros.datasets.review_frames import is_review_directory
from misfit_ros.datasets.voc import read_voc_boxes
from misfit_ros.detection.highlights import linearize_highlights
from misfit_ros.errors import RecordingError
from misfit_ros.frames import Array, Camera, get_image_size
from misfit_ros.imaging.thermal import convert_to_grey
from misfit_ros.imaging.tone_mapping import ToneMapper
from misfit_ros.recordings.filename_matching import list_files, make_natural_sort_key
from misfit_ros.recordings.photos.image_file import IMAGE_SUFFIXES, ImageFile
from misfit_ros.settings.thermal import ThermalSettings

log = logging.getLogger(__name__)

LABEL_DIRECTORY_NAMES = ("labels", "thermal_boxes")
BLOCKS_PER_DATASET = 30
"""Approximate number of contiguous blocks in the validation split, used because adjacent frames are correlated."""
IMAGE_CACHE_SIZE = 5000


@dataclass(frozen=True, eq=False)
class AnnotatedImage:
    """A decoded, tone-mapped thermal image with its bounding boxes."""

    grey: Array
    """H x W white-hot thermal intensity, nominally 0 to 255."""
    person_boxes: Array
    """N x 4 boxes around people: centre x, centre y, width and height in pixels."""
    ignore_boxes: Array
    """M x 4 boxes, in the format of `person_boxes`, around regions that count as neither person nor background."""
    black_hot: bool = False
    """Whether augmentation inverted `grey`, so that the detector learns to classify polarity."""


@dataclass(frozen=True)
class LabelledImage:
    """A dataset entry: the path of a thermal image, its labels, and the path of its visible image if there is one."""

    thermal_path: Path
    labels: Path | tuple[Boxes, Boxes]
    """The path of a VOC or YOLO label file, or (person boxes, ignore boxes)."""
    thermal_settings: ThermalSettings
    visible_path: Path | None = None

    def load(self) -> AnnotatedImage:
        """Decode and tone-map the thermal image and parse its labels. The result is cached."""
        return _load_annotated_image(self)


def has_labels(directory: Path) -> bool:
    """Return whether `directory` has a VOC or YOLO label file in labels/ or thermal_boxes/, or a COCO file."""
    return directory.is_dir() and bool(_list_label_files(directory) or list_coco_files(directory))


def _list_label_files(directory: Path) -> list[Path]:
    files = [
        path for name in LABEL_DIRECTORY_NAMES if (directory / name).is_dir() for path in list_files(directory / name)
    ]
    return [path for path in files if path.suffix.lower() in (".xml", ".txt")]


def read_labelled_images(directory: Path, thermal_settings: ThermalSettings) -> list[LabelledImage]:
    """Return the labelled images of a dataset or review `directory`, in natural filename order.

    A dataset's images are all loaded once, so that a corrupt file raises an error before training starts.
    """
    if is_review_directory(directory):
        white_hot_settings = ThermalSettings(polarity="white_hot")
        if marked_images := [
            LabelledImage(path, (person_boxes, ignore_boxes), white_hot_settings)
            for path, person_boxes, ignore_boxes in read_marked_frames(directory)
        ]:
            return marked_images
        raise RecordingError(f"no thermal image in {directory} has a mark of a person or of not a person")
    thermal_paths = _list_images(directory / "thermal")
    label_paths = {make_natural_sort_key(path.stem): path for path in _list_label_files(directory)}
    labels: dict[Path, Path | tuple[Boxes, Boxes]] = {
        path: label_paths[key] for path in thermal_paths if (key := make_natural_sort_key(path.stem)) in label_paths
    }
    labels = labels or dict(read_coco_labels(directory))
    if not labels:
        raise RecordingError(
            f"{directory} has no labelled images. Expected thermal/ with images, and labels/ or thermal_boxes/ with "
            "a Pascal VOC .xml or YOLO .txt file of the same name for each, or annotations/ with a COCO .json file"
        )
    if unlabelled_count := sum(path not in labels for path in thermal_paths):
        log.warning(
            "skipped %d images in %s with no labels; use an empty .txt for an image without people",
            unlabelled_count,
            directory,
        )
    visible_paths = {make_natural_sort_key(path.stem): path for path in _list_images(directory / "visible")}
    labelled_images = [
        LabelledImage(path, labels[path], thermal_settings, visible_paths.get(key))
        for key, path in sorted((make_natural_sort_key(path.stem), path) for path in labels)
    ]
    for image in labelled_images:
        image.load()
    return labelled_images


def _list_images(directory: Path) -> list[Path]:
    return (
        [path for path in list_files(directory) if path.suffix.lower() in IMAGE_SUFFIXES] if directory.is_dir() else []
    )


def split_train_validation(
    datasets: Sequence[list[LabelledImage]], validation_fraction: float, split_by: str
) -> tuple[list[list[LabelledImage]], list[LabelledImage]]:
    """Split `datasets` into (training images per dataset, validation images).

    About `validation_fraction` is held out: the last datasets if `split_by` is "recording", and otherwise regularly
    spaced blocks of consecutive images within each dataset.
    """
    if split_by == "recording":
        training_count = len(datasets) - max(round(validation_fraction * len(datasets)), 1)
        training, validation = (
            list(datasets[:training_count]),
            [image for images in datasets[training_count:] for image in images],
        )
    else:
        training, validation, period = [], [], max(round(1 / validation_fraction), 2)
        for images in datasets:
            block_indices = np.arange(len(images)) // max(len(images) // BLOCKS_PER_DATASET, 1)
            validation_mask = block_indices % period == min(period // 2, max(block_indices[-1], 1))
            training.append([images[index] for index in np.flatnonzero(~validation_mask)])
            validation += [images[index] for index in np.flatnonzero(validation_mask)]
    if not (training and validation):
        raise RecordingError(
            f"a validation split needs at least two {'directories' if split_by == 'recording' else 'images'}"
        )
    return training, validation


@lru_cache(maxsize=IMAGE_CACHE_SIZE)
def _load_annotated_image(labelled_image: LabelledImage) -> AnnotatedImage:
    thermal = ImageFile(labelled_image.thermal_path, Camera.THERMAL)()
    grey = linearize_highlights(convert_to_grey(thermal, labelled_image.thermal_settings, ToneMapper(), 0), thermal)
    if isinstance(labelled_image.labels, tuple):
        person_boxes, ignore_boxes = (np.reshape(boxes, (-1, 4)) for boxes in labelled_image.labels)
        return AnnotatedImage(grey, person_boxes, ignore_boxes)
    try:
        person_boxes, ignore_boxes = (
            read_voc_boxes(labelled_image.labels)
            if labelled_image.labels.suffix.lower() == ".xml"
            else read_yolo_boxes(labelled_image.labels, grey)
        )
        if not (np.isfinite(person_boxes).all() and (person_boxes[:, 2:] > 0).all()):
            raise ValueError("a box has no size: width and height must be positive, and all values finite")
    except (OSError, ValueError, ElementTree.ParseError) as error:
        raise RecordingError(f"cannot read the labels in {labelled_image.labels}: {error}") from error
    return AnnotatedImage(grey, person_boxes, ignore_boxes)


def read_yolo_boxes(path: Path, grey: Array) -> tuple[Array, Array]:
    """Read a YOLO file's class 0 (person) boxes in pixels of `grey`; return them and an empty ignore-box array."""
    rows = [line.split() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    if any(len(row) != 5 or not all(0 <= float(value) <= 1 for value in row[1:]) for row in rows):
        raise ValueError("each line must be `class x y width height`, normalised to 0 to 1 as fractions of the image")
    table = np.array(rows, float).reshape(-1, 5)
    return table[table[:, 0] == 0, 1:] * (get_image_size(grey) * 2) - (0.5, 0.5, 0, 0), np.empty((0, 4))
