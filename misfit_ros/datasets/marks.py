"""Conversion of the marks saved from a review page to labelled boxes on the review's thermal frames.

A mark of version 2 names a camera, the source key of a frame and a normalised box. Each of its fields is a list of
concurrent versions with vector clocks, which review/templates/marks.js writes and merges.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from misfit_ros.datasets import review_frames
from misfit_ros.errors import RecordingError
from misfit_ros.frames import Array, Size, get_image_size

MARKS_VERSION = 2
REVIEWED_SIZE_RATIO, MIN_REVIEWED_SIDE_PX = 2.0, 24
"""Side of the square around a marked box that counts as reviewed: a multiple of the box's longer side, and a minimum.

The page's crops show about twice as much.
"""
MIN_IGNORE_TILE_PX = 4
VISIBLE_MARK_SIZE_RATIO = 3.0
"""Enlargement of a visible box that is mapped to the thermal image, which allows for the alignment's error."""
_LABEL_BY_VERDICT = {"person": "person", "not": "not", "unsure": "ignore", "clue": "ignore", "": "ignore"}
Boxes = tuple[tuple[float, ...], ...]
"""Bounding boxes, each (centre x, centre y, width, height) in thermal pixels."""
_LabelledBoxes = list[tuple[str, Array]]
"""Boxes in thermal pixels, each with the label "person", "not" or "ignore"."""


def read_marked_frames(review_directory: Path) -> Iterator[tuple[Path, Boxes, Boxes]]:
    """Yield (thermal image path, person boxes, ignore boxes) for each frame that has a usable mark.

    Only the surroundings of boxes that are marked person or not person count as background, unless the reviewer
    declared the whole frame checked. Ignore boxes cover the rest, where the detector may have missed someone.
    """
    is_version_1 = review_frames.is_version_1_review(review_directory)
    for path, size, boxes, is_checked in (_read_version_1_frames if is_version_1 else _read_frames)(review_directory):
        person_boxes, ignore_boxes, dismissed_boxes = (
            [tuple(box.tolist()) for label, box in boxes if label == selected_label]
            for selected_label in ("person", "ignore", "not")
        )
        if is_checked:
            yield path, tuple(person_boxes), tuple(ignore_boxes)
        elif reviewed_boxes := person_boxes + dismissed_boxes:
            yield path, tuple(person_boxes), (*ignore_boxes, *_cover_unreviewed_area(size, np.array(reviewed_boxes)))


def _cover_unreviewed_area(size: Size, reviewed_boxes: Array) -> Iterator[tuple[float, ...]]:
    """Yield squares that cover an image of `size`, except around N x 4 `reviewed_boxes`, by quadtree subdivision.

    Each square is 1.5 times as wide as its tile, so it still covers the tile after augmentation has rotated the image.
    """
    radii_px = np.maximum(REVIEWED_SIZE_RATIO * reviewed_boxes[:, 2:].max(axis=1), MIN_REVIEWED_SIDE_PX)[:, None] / 2
    tiles = [(-0.5, -0.5, 2.0 ** (max(size) - 1).bit_length())]
    while tiles:
        left, top, side = tiles.pop()
        centre = left + side / 2, top + side / 2
        offsets_px = np.abs(reviewed_boxes[:, :2] - centre) - radii_px
        if left >= size[0] or top >= size[1] or (offsets_px < -side / 2).all(axis=1).any():
            continue
        if np.linalg.norm(offsets_px.clip(0), axis=1).min() > side:
            yield *centre, 1.5 * side, 1.5 * side
        elif side > MIN_IGNORE_TILE_PX:
            tiles += [(x, y, side / 2) for x in (left, centre[0]) for y in (top, centre[1])]


def _read_frames(review_directory: Path) -> Iterator[tuple[Path, Size, _LabelledBoxes, bool]]:
    """Yield the path, size, labelled boxes and checked flag of each thermal image that a mark of version 2 names."""
    frames_directory, marks_by_source = review_directory / review_frames.FRAMES_DIRECTORY_NAME, defaultdict(list)
    sources = review_frames.read_list_script(frames_directory / review_frames.SOURCES_FILENAME)
    for mark in _merge_marks(review_directory, {source for keys in sources for source in keys}):
        marks_by_source[mark["source"]].append(mark)
    read_chunk = lru_cache(maxsize=1)(review_frames.read_list_script)
    for index, keys in enumerate(sources):
        if keys[1] and (marks := [mark for source in keys for mark in marks_by_source.pop(source, ())]):
            record = read_chunk(frames_directory / review_frames.get_chunk_filename(index))[
                index % review_frames.FRAMES_PER_CHUNK
            ]
            thermal = record["thermal"]
            yield frames_directory / thermal["file"], tuple(thermal["size"]), *_label_frame(record, marks)


def _label_frame(record: dict[str, Any], marks: list[dict[str, Any]]) -> tuple[_LabelledBoxes, bool]:
    """Return the labelled boxes of a frame's thermal image, and whether the reviewer checked all of that image.

    A mark in the visible image gives only an ignore box, since the person may have no thermal contrast. So does a
    detection without a mark.
    """
    boxes: _LabelledBoxes = []
    is_checked, has_unmapped_mark = False, False

    def convert_to_pixels(box: Any) -> Array:
        return np.multiply(box, record["thermal"]["size"] * 2) - (0.5, 0.5, 0, 0)

    for mark in marks:
        labels = {_LABEL_BY_VERDICT[verdict] for verdict in _list_values(mark, "verdict") if verdict}
        if mark["box"] is None:
            is_checked = all(_list_values(mark, "checked") or [False])
        elif labels and mark["camera"] == "thermal":
            scale = max(_list_values(mark, "scale"), default=None) or 1
            label = labels.pop() if len(labels) == 1 else "ignore"
            boxes.append((label, convert_to_pixels(np.multiply(mark["box"], (1, 1, scale, scale)))))
        elif labels - {"not"} and record["aligned"]:
            centre, extent = np.reshape(mark["box"], (2, 2))
            corners = centre + VISIBLE_MARK_SIZE_RATIO / 2 * extent * [(-1, -1), (1, -1), (1, 1), (-1, 1)]
            corners = cv2.perspectiveTransform(corners[None], np.array(record["homography"]))[0]
            boxes.append(("ignore", convert_to_pixels([*corners.mean(axis=0), *np.ptp(corners, axis=0)])))
        elif labels - {"not"}:
            has_unmapped_mark = True
    for detection in record["detections"].values():
        if "thermal" in detection:
            box = convert_to_pixels(detection["thermal"])
            if not any(_is_same_object(box, marked_box) for _, marked_box in boxes):
                boxes.append(("ignore", box))
    unique_boxes: _LabelledBoxes = []
    for label, box in boxes:  # two reviewers, or two runs, can mark one object with slightly different boxes
        labels = {other_label for other_label, other_box in boxes if _is_same_object(box, other_box)}
        if not any(_is_same_object(box, other_box) for other_label, other_box in unique_boxes if other_label == label):
            unique_boxes.append(("ignore" if labels >= {"person", "not"} else label, box))
    return unique_boxes, is_checked and not has_unmapped_mark


def _is_same_object(first_box: Array, second_box: Array) -> bool:
    """Return whether each box contains the other's centre."""
    return bool((np.abs(first_box[:2] - second_box[:2]) <= np.minimum(first_box[2:], second_box[2:]) / 2).all())


def _list_values(mark: dict[str, Any], field: str) -> list[Any]:
    """Return the values of the versions of a mark's `field` that no other version supersedes."""
    versions = mark["fields"].get(field, [])

    def is_superseded(clock: dict[str, int]) -> bool:
        return any(
            other["clock"] != clock and all(other["clock"].get(author, 0) >= count for author, count in clock.items())
            for other in versions
        )

    return [version["value"] for version in versions if not is_superseded(version["clock"])]


def _merge_marks(review_directory: Path, sources: set[str]) -> list[dict[str, Any]]:
    """Read all marks files, and return each mark with the versions of its fields from every file."""
    marks: dict[str, dict[str, Any]] = {}
    for path in _list_marks_files(review_directory):
        with _open_marks_file(path) as document:
            if document["version"] == 1:
                raise RecordingError(
                    f"{path} has marks of version 1, from an earlier review. Press Load marks and Save marks on this "
                    "review's page, and replace the file with the saved one"
                )
            if document["marks"] and not any(mark["source"] in sources for mark in document["marks"].values()):
                raise RecordingError(f"{path} contains the marks of another review")
            for key, mark in document["marks"].items():
                _validate_mark(mark)
                fields = marks.setdefault(key, mark | {"fields": defaultdict(list)})["fields"]
                for field, versions in mark["fields"].items():
                    fields[field] += versions
    return list(marks.values())


def _validate_mark(mark: dict[str, Any]) -> None:
    """Raise ValueError, KeyError or TypeError if a mark of version 2 is malformed."""
    if not isinstance(mark["source"], str) or mark["camera"] not in ("visible", "thermal"):
        raise ValueError(f"invalid source {mark['source']!r} or camera {mark['camera']!r}")
    if mark["box"] is not None:
        box = np.multiply(mark["box"], 1.0).reshape(4)
        if not (np.isfinite(box).all() and (box[2:] > 0).all()):
            raise ValueError(f"the box {mark['box']} has no size")
    if unknown_verdicts := set(_list_values(mark, "verdict")) - _LABEL_BY_VERDICT.keys():
        raise ValueError(f"unknown verdict {unknown_verdicts.pop()!r}")
    if not all(0 <= scale < 100 for scale in _list_values(mark, "scale")):
        raise ValueError(f"invalid scale {_list_values(mark, 'scale')}")
    for versions in mark["fields"].values():
        if not all("value" in version and min(version["clock"].values()) > 0 for version in versions):
            raise ValueError(f"invalid versions {versions}")


def _read_version_1_frames(review_directory: Path) -> Iterator[tuple[Path, Size, _LabelledBoxes, bool]]:
    """Yield the frames of a version 1 review like `_read_frames`. A track's most recent verdict is used."""
    verdicts = []
    for path in _list_marks_files(review_directory):
        with _open_marks_file(path) as document:
            if document["version"] != 1 or document["review"] != review_frames.read_review_id(review_directory):
                raise RecordingError(f"{path} contains the marks of another review")
            verdicts += [
                (float(mark["when"]), str(int(track_id)), _LABEL_BY_VERDICT[mark["verdict"]])
                for mark in document["marks"].values()
                for track_id in mark["tracks"]
                if mark["verdict"]
            ]
    labels = {track_id: label for _, track_id, label in sorted(verdicts)}
    paths = (review_directory / review_frames.FRAMES_DIRECTORY_NAME).glob("[0-9]*.json")
    for path in sorted(paths, key=lambda path: (len(path.name), path.name)):
        image_path = path.with_name(f"{path.stem}_thermal.jpg")
        if (image := cv2.imdecode(np.fromfile(image_path, np.uint8), cv2.IMREAD_GRAYSCALE)) is None:
            raise RecordingError(f"{image_path} is not a valid JPEG image")
        boxes = [(labels.get(key, "ignore"), np.array(box)) for key, box in json.loads(path.read_bytes()).items()]
        yield image_path, get_image_size(image), boxes, False


def _list_marks_files(review_directory: Path) -> list[Path]:
    if paths := sorted(review_directory.glob("*marks*.json")):
        return paths
    raise RecordingError(f"{review_directory} has no marks. Press Save marks on its page, and copy that file into it")


@contextmanager
def _open_marks_file(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the JSON document in `path`, and convert errors from malformed content to RecordingError."""
    try:
        document = json.loads(path.read_bytes())
        if int(document["version"]) > MARKS_VERSION:
            raise RecordingError(f"{path} has marks of version {document['version']}, which requires a newer release")
        yield document
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        raise RecordingError(f"{path} is not a valid marks file from the review page: {error!r}") from error
