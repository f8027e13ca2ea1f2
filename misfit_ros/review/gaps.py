"""Plane geometry of the gaps in a camera's ground coverage. All shapes are shapely geometries in metres."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import shapely

SIMPLIFY_TOLERANCE_M, MIN_GAP_AREA_M2 = 0.3, 4.0
MAX_GAP_WIDTH_M = 1000.0
"""Distance beyond which consecutive footprints, or passes shorter than that, belong to separate search areas."""
MAX_PASS_ANGLE_DEG = 25.0
"""Maximum angle between two passes that have a strip between them."""
MAX_PASS_COUNT = 1000
"""Only this many of the longest passes are compared, which bounds the time."""


def find_gaps(covered: Any, unsearched: Any, paths: Sequence[Any], footprint_side_m: float) -> list[Any]:
    """Return the polygons of ground that lies within the search area but outside `covered`, by descending area.

    The search area consists of `covered`, `unsearched`, the strips between the passes of the flight's `paths`, all that
    these enclose, and their morphological closing with radius `footprint_side_m`.
    """
    area = shapely.union_all([covered, unsearched])
    if area.is_empty:
        return []
    strips = shapely.union_all(find_strips_between_passes(paths, footprint_side_m)).intersection(area.convex_hull)
    area = area.union(strips).buffer(footprint_side_m).buffer(-footprint_side_m).union(unsearched)
    area = shapely.union_all([shapely.Polygon(part.exterior) for part in shapely.get_parts(area) if part.area])
    eroded = area.difference(covered).buffer(-2 * SIMPLIFY_TOLERANCE_M)  # an opening removes numerical slivers
    gaps = eroded.buffer(2 * SIMPLIFY_TOLERANCE_M, join_style="mitre", mitre_limit=2)
    parts = [part for part in shapely.get_parts(gaps) if part.area > MIN_GAP_AREA_M2]
    return sorted((part.simplify(SIMPLIFY_TOLERANCE_M) for part in parts), key=lambda part: -part.area)


def find_strips_between_passes(paths: Sequence[Any], footprint_side_m: float) -> list[Any]:
    """Return the quadrilaterals between each pass and the roughly parallel passes that face it.

    A pass is a segment of the line strings `paths`, after Douglas-Peucker simplification, of at least half of
    `footprint_side_m`.
    """
    lines = [shapely.get_coordinates(path.simplify(footprint_side_m / 4)) for path in paths]
    passes = np.concatenate([np.empty((0, 2, 2)), *(np.stack([line[:-1], line[1:]], axis=1) for line in lines)])
    lengths_m = np.linalg.norm(passes[:, 1] - passes[:, 0], axis=1)
    order = np.argsort(-lengths_m)[: min(np.count_nonzero(lengths_m > footprint_side_m / 2), MAX_PASS_COUNT)]
    passes, lengths_m, strips = passes[order], lengths_m[order], []
    for index, ((start, end), length_m) in enumerate(zip(passes, lengths_m, strict=True)):
        dx, dy = (end - start) / length_m
        axes = np.array([(dx, dy), (-dy, dx)])
        others = np.delete(passes - start, index, axis=0) @ axes.T  # N x 2 ends x (along, lateral)
        steps_m = others[:, 1] - others[:, 0]
        parallel_mask = np.abs(steps_m[:, 1]) < math.tan(math.radians(MAX_PASS_ANGLE_DEG)) * np.abs(steps_m[:, 0])
        others, slopes = others[parallel_mask], steps_m[parallel_mask, 1] / steps_m[parallel_mask, 0]
        spans_m = np.sort(others[..., 0].clip(0, length_m), axis=1)
        offsets_m = others[:, :1, 1] + slopes[:, None] * (spans_m - others[:, :1, 0])
        widths_m, overlaps_m = offsets_m.mean(axis=1), spans_m[:, 1] - spans_m[:, 0]
        for side in (1, -1):
            facing_mask = (side * widths_m > 0) & (side * widths_m < np.maximum(overlaps_m, MAX_GAP_WIDTH_M))
            open_span = shapely.LineString([(0, 0), (length_m, 0)])  # the part that no nearer pass faces
            for other in sorted(np.flatnonzero(facing_mask & (overlaps_m > 1)), key=lambda i: side * widths_m[i]):
                span = shapely.LineString([(along_m, 0) for along_m in spans_m[other]])
                if open_span.intersection(span).length > 1:
                    corners = np.vstack([span.coords, np.column_stack([spans_m[other], offsets_m[other]])])
                    strips.append(shapely.MultiPoint(start + corners @ axes).convex_hull)
                    if (open_span := open_span.difference(span)).length <= 1:
                        break
    return strips
