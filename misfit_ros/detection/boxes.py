"""Scored bounding boxes, and their intersection areas."""

from dataclasses import dataclass

import numpy as np

from misfit_ros.frames import Array

MAX_DETECTIONS = 400


@dataclass(frozen=True, eq=False)
class Detections:
    """N scored boxes in one image's pixels, sorted by descending score."""

    centres: Array
    """N x 2: x and y."""
    sizes: Array
    """N x 2: width and height."""
    scores: Array
    """N values from 0 to 1."""

    def __getitem__(self, selection: Array) -> "Detections":
        return Detections(self.centres[selection], self.sizes[selection], self.scores[selection])

    @property
    def boxes(self) -> Array:
        """N x 4: centre x, centre y, width and height."""
        return np.hstack([self.centres, self.sizes])

    @staticmethod
    def concatenate(*parts: "Detections") -> "Detections":
        """Merge `parts`, sort by descending score, and keep the first MAX_DETECTIONS."""
        columns = zip(*((part.centres, part.sizes, part.scores) for part in parts), strict=True)
        merged = Detections(*(np.concatenate(column) for column in columns))
        return merged[np.argsort(-merged.scores, kind="stable")[:MAX_DETECTIONS]]


def compute_intersection_areas(first: Array, second: Array) -> Array:
    """Return the N x M intersection areas of N x 4 and M x 4 boxes (centre x, centre y, width, height)."""
    first, second = first[:, None], second[None]
    overlaps = (first[..., 2:] + second[..., 2:]) / 2 - np.abs(first[..., :2] - second[..., :2])
    return np.minimum(overlaps, np.minimum(first[..., 2:], second[..., 2:])).clip(0).prod(axis=2)


def compute_ious(first: Array, second: Array) -> Array:
    """Return the N x M intersection over union of N x 4 and M x 4 boxes (centre x, centre y, width, height)."""
    intersections = compute_intersection_areas(first, second)
    return intersections / (first[:, 2:].prod(axis=1)[:, None] + second[:, 2:].prod(axis=1) - intersections)
