"""COCO annotation files, each of which labels many images."""

import json
import logging
from collections import defaultdict
from pathlib import Path, PurePosixPath

import numpy as np

from misfit_ros.datasets.marks import Boxes
from misfit_ros.errors import RecordingError
from misfit_ros.recordings.filename_matching import list_files

log = logging.getLogger(__name__)
ANNOTATION_DIRECTORY_NAMES = ("annotations", "labels")
IMAGE_DIRECTORY_NAMES = ("thermal", "jpegimages", "images")
PERSON_CATEGORY_NAMES = ("person", "people", "human", "pedestrian")


def list_coco_files(directory: Path) -> list[Path]:
    """Return the .json files in `directory`'s annotations/ and labels/, and its own that are named like COCO files."""
    nested = [
        path for child in _list_subdirectories(directory, ANNOTATION_DIRECTORY_NAMES) for path in list_files(child)
    ]
    own = [path for path in list_files(directory) if any(word in path.name.lower() for word in ("coco", "annotation"))]
    return [path for path in (*nested, *own) if path.suffix.lower() == ".json"]


def read_coco_labels(directory: Path) -> dict[Path, tuple[Boxes, Boxes]]:
    """Return the person boxes and ignore boxes of each image that a COCO file of `directory` lists and that exists.

    Boxes are (centre x, centre y, width, height) in pixels. Crowd and `DontCare` annotations become ignore boxes.
    """
    image_directories = [*_list_subdirectories(directory, IMAGE_DIRECTORY_NAMES), directory]
    labels, missing_count = {}, 0
    for path in list_coco_files(directory):
        try:
            labels_by_name = _parse_coco_file(path)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            cause = f"an entry has no {error}" if isinstance(error, KeyError) else error
            raise RecordingError(f"cannot read the COCO labels in {path}: {cause}") from error
        for name, boxes in labels_by_name.items():
            candidates = (parent / relative for relative in (name, name.name) for parent in image_directories)
            if image_path := next((candidate for candidate in candidates if candidate.is_file()), None):
                labels[image_path] = boxes
            else:
                missing_count += 1
    if missing_count:
        log.warning("skipped %d images that the COCO labels list but %s does not hold", missing_count, directory)
    return labels


def _parse_coco_file(path: Path) -> dict[PurePosixPath, tuple[Boxes, Boxes]]:
    """Parse one COCO file into the person boxes and ignore boxes of each image, keyed by its `file_name`."""
    document = json.loads(path.read_bytes())
    categories = {category["id"]: category["name"].strip().lower() for category in document["categories"]}
    if not set(categories.values()) & set(PERSON_CATEGORY_NAMES):
        raise ValueError(f"none of its categories ({', '.join(categories.values())}) is named person")
    boxes = defaultdict(list)
    for annotation in document["annotations"]:
        if (category := categories[annotation["category_id"]]) in (*PERSON_CATEGORY_NAMES, "dontcare"):
            left, top, width, height = map(float, annotation["bbox"])
            if not (np.isfinite([left, top, width, height]).all() and min(width, height) > 0):
                raise ValueError(f"the box {annotation['bbox']} has no size")
            is_ignored = category == "dontcare" or bool(annotation.get("iscrowd"))
            boxes[annotation["image_id"], is_ignored].append(
                (left + width / 2 - 0.5, top + height / 2 - 0.5, width, height)
            )
    return {
        PurePosixPath(image["file_name"].replace("\\", "/")): (
            tuple(boxes[image["id"], False]),
            tuple(boxes[image["id"], True]),
        )
        for image in document["images"]
    }


def _list_subdirectories(directory: Path, names: tuple[str, ...]) -> list[Path]:
    """Return the subdirectories of `directory` that have one of the lower-case `names`, ignoring letter case."""
    return [
        path for name in names for path in sorted(directory.iterdir()) if path.name.lower() == name and path.is_dir()
    ]
