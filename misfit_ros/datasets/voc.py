"""Pascal VOC label files. Boxes are N x 4 arrays of centre x, centre y, width and height in pixels."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from misfit_ros.frames import Array

_CLASS_NAMES = ("Person", "DontCare")
_CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")


def read_voc_boxes(path: Path) -> tuple[Array, Array]:
    """Read the boxes of the `person` objects and of the `dontcare` objects. Letter case is ignored."""
    corners_by_class: dict[str, list[list[float]]] = {name.lower(): [] for name in _CLASS_NAMES}
    for element in ElementTree.parse(path).iter("object"):
        if (name := element.findtext("name", "").strip().lower()) in corners_by_class:
            corners_by_class[name].append([float(element.findtext(f"bndbox/{tag}", "")) for tag in _CORNER_TAGS])
    person_boxes, ignore_boxes = (
        np.hstack([corners.mean(axis=1) - 0.5, corners[:, 1] - corners[:, 0]])
        for corners in (np.reshape(rows, (-1, 2, 2)) for rows in corners_by_class.values())
    )
    return person_boxes, ignore_boxes


def write_voc_boxes(path: Path, person_boxes: Array, ignore_boxes: Array) -> None:
    """Write `person_boxes` as `Person` objects and `ignore_boxes` as `DontCare` objects."""
    root = ElementTree.Element("annotation")
    for name, boxes in zip(_CLASS_NAMES, (person_boxes, ignore_boxes), strict=True):
        for corners in np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2]) + 0.5:
            element = ElementTree.SubElement(root, "object")
            ElementTree.SubElement(element, "name").text = name
            box_element = ElementTree.SubElement(element, "bndbox")
            for tag, value in zip(_CORNER_TAGS, corners, strict=True):
                ElementTree.SubElement(box_element, tag).text = f"{value:.1f}"
    ElementTree.ElementTree(root).write(path)
