"""Ground coverage of a flight: its path, and for each camera the union of its footprints and the gaps in that union."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np
import pymap3d
import shapely

from misfit_ros.frames import SECOND_NS, Array, Camera, CameraState, Capture, Pair
from misfit_ros.geolocation import CameraProjection, GeoPosition
from misfit_ros.geolocation.attitude import compute_optical_axes
from misfit_ros.geolocation.coordinates import EnuOrigin
from misfit_ros.geolocation.pose import get_capture_time
from misfit_ros.pipeline import Result
from misfit_ros.review.gaps import MAX_GAP_WIDTH_M, SIMPLIFY_TOLERANCE_M, find_gaps
from misfit_ros.review.geojson import COLOURS, Feature, build_feature, convert_to_geodetic_parts

SAMPLE_INTERVAL_NS = SECOND_NS // 4
"""Interval at which the aircraft position and the footprints are sampled in video."""
MAX_PATH_STEP_M = 300.0
"""A longer step between positions starts a new path segment."""
MAX_SWEEP_INTERVAL_S = 120.0
"""Time between two footprints above which the aircraft may have landed, so that the ground between them is no gap."""
MAX_UNMERGED_FOOTPRINTS = 200
"""Footprint count at which the stored polygons are merged into one, to bound memory use."""
MAX_PENDING_CAPTURES = 20_000
"""Limit on the captures that wait for a camera's first projection."""
MAX_REGION_RADIUS_M = 20_000.0
"""Distance from a region's origin beyond which a new region starts. Its tangent plane is 0.1 m wrong there."""
_LAYER_PREFIXES = {Camera.THERMAL: "", Camera.VISIBLE: "visible_"}


class CameraTotals(NamedTuple):
    """One camera's areas, and the counts of its frames that are not on the map because their ground is unknown."""

    covered_ha: float
    gaps_ha: float
    unmapped_searched_count: int
    unmapped_unsearched_count: int


class MapReport(NamedTuple):
    """The finished map. `features` is empty if the recording has no positions."""

    features: list[Feature]
    totals: dict[Camera, CameraTotals]
    start_time: datetime | None
    """Capture time of the first pair that has one."""


class _CameraCoverage:
    """One camera's footprints in one region, in metres."""

    def __init__(self) -> None:
        self._footprints: dict[bool, list[Any]] = {True: [], False: []}
        """Footprint polygons, keyed by whether their frame was searched."""
        self._total_area_m2, self._footprint_count = 0.0, 0
        self._previous: tuple[Any, float] | None = None

    def add_footprint(self, footprint: Any, searched: bool, time_s: float | None) -> None:
        """Add a polygon. With `time_s`, the ground that the camera swept since its last footprint is unsearched."""
        self._total_area_m2, self._footprint_count = self._total_area_m2 + footprint.area, self._footprint_count + 1
        self._store_polygon(footprint, searched)
        if time_s is None:
            return
        if self._previous:
            previous, previous_s = self._previous
            if 0 <= time_s - previous_s < MAX_SWEEP_INTERVAL_S and 0 < previous.distance(footprint) < MAX_GAP_WIDTH_M:
                self._store_polygon(previous.union(footprint).convex_hull, searched=False)
        self._previous = footprint, time_s

    def build_layers(self, paths: list[Any]) -> tuple[Any, list[Any]]:
        """Return the covered ground and the list of gaps, given the flight's `paths`."""
        covered, unsearched = (shapely.union_all(self._footprints[searched]) for searched in (True, False))
        footprint_side_m = math.sqrt(self._total_area_m2 / max(self._footprint_count, 1))
        return covered.simplify(SIMPLIFY_TOLERANCE_M), find_gaps(covered, unsearched, paths, footprint_side_m)

    def _store_polygon(self, polygon: Any, searched: bool) -> None:
        if len(polygons := self._footprints[searched]) >= MAX_UNMERGED_FOOTPRINTS:
            polygons[:] = [shapely.union_all(polygons).simplify(SIMPLIFY_TOLERANCE_M)]
        polygons.append(polygon)


class _Region:
    """The flight path and footprints in one area, in metres east and north of `origin`."""

    def __init__(self, origin: EnuOrigin) -> None:
        self.origin, self.ecef_m = origin, pymap3d.geodetic2ecef(*origin, 0)
        self.coverages: dict[Camera, _CameraCoverage] = defaultdict(_CameraCoverage)
        self._path_points: list[tuple[float, float, float]] = []
        """Time in seconds, east and north."""

    def add_position(self, position: EnuOrigin, time_s: float) -> None:
        east, north = self.origin.convert_to_enu(*position).tolist()
        if not self._path_points or math.dist(self._path_points[-1][1:], (east, north)) > 1:
            self._path_points.append((time_s, east, north))

    def build_paths(self) -> list[Any]:
        """Return the flight path as line strings. It is sorted by time, since files may be read in another order."""
        points_m = np.array(sorted(self._path_points, key=lambda point: point[0])).reshape(-1, 3)[:, 1:]
        starts = np.flatnonzero(np.linalg.norm(np.diff(points_m, axis=0), axis=1) > MAX_PATH_STEP_M) + 1
        return [shapely.LineString([part[0], *part]) for part in np.split(points_m, starts) if len(part)]


class CoverageMap:
    """Accumulates the flight path and the footprints, with a separate tangent plane for each distant area."""

    def __init__(self) -> None:
        self._recorded_cameras: set[Camera] = set()
        """The cameras that have a frame anywhere in the recording. Only these are reported."""
        self._regions: list[_Region] = []
        self._start_time: datetime | None = None
        self._sample_stamps_ns: dict[tuple[Camera, bool], int] = {}
        self._unmapped_counts: Counter[tuple[Camera, bool]] = Counter()
        """This and `_sample_stamps_ns` are keyed by the camera and by whether the frame was searched."""
        self._last_projections: dict[Camera, CameraProjection] = {}
        self._pending_captures: dict[Camera, list[Capture]] = {camera: [] for camera in Camera}

    def add_pair(self, pair: Pair, result: Result | None = None) -> None:
        """Add the aircraft's position and each camera's footprint. `result` is None if the pair was unreadable.

        Video is subsampled to one searched and one unsearched frame of each camera per SAMPLE_INTERVAL_NS.
        """
        self._start_time = self._start_time or get_capture_time(pair)
        self._recorded_cameras.update(frame.camera for frame in (pair.visible, pair.thermal) if frame)
        if pair.restart:
            self._sample_stamps_ns.clear()
        for camera in _LAYER_PREFIXES:
            if (status := _get_search_status(camera, pair, result)) is None:
                continue
            searched, projection = status
            capture = _select_capture(camera, pair)
            if not capture or (searched and not (projection and projection.ground.is_known)):
                self._unmapped_counts[camera, searched] += 1
            last_stamp_ns = self._sample_stamps_ns.get((camera, searched), -math.inf)
            if not capture or 0 <= pair.stamp_ns - last_stamp_ns < SAMPLE_INTERVAL_NS:
                continue
            self._sample_stamps_ns[camera, searched] = pair.stamp_ns
            position, time_s = _get_position(capture), _get_time_s(pair)
            self._find_region(position).add_position(position, time_s)
            if projection:
                if self._add_footprint(camera, projection.origin, projection.compute_footprint(), searched, time_s):
                    self._last_projections[camera] = projection
                    self._add_pending_footprints(camera, projection)
            elif not searched and len(self._pending_captures[camera]) < MAX_PENDING_CAPTURES:
                self._pending_captures[camera].append(capture)
                self._add_pending_footprints(camera, self._last_projections.get(camera))
            elif not searched:
                self._unmapped_counts[camera, False] += 1

    def add_stored_footprint(
        self, camera: Camera, origin: EnuOrigin, vertices_m: Array, searched: bool, time_s: float
    ) -> None:
        """Add a logged footprint with N x 2 `vertices_m` east and north of the aircraft's position `origin`."""
        self._recorded_cameras.add(camera)
        self._find_region(origin).add_position(origin, time_s)
        self._add_footprint(camera, origin, vertices_m, searched, time_s)

    def build_report(self) -> MapReport:
        """Finish the map, and return its features: each camera's covered ground and gaps, and then the path."""
        region_paths = {region: region.build_paths() for region in self._regions}
        features: list[Feature] = []
        totals = {}
        for camera in filter(self._recorded_cameras.__contains__, _LAYER_PREFIXES):
            self._add_pending_footprints(camera, self._last_projections.get(camera.other))
            covered, gaps = [], []
            for region, paths in region_paths.items():
                region_covered, region_gaps = region.coverages[camera].build_layers(paths)
                covered.append((region_covered, region.origin))
                gaps += [(gap, region.origin) for gap in region_gaps]
            features += _iter_camera_features(camera, covered, gaps)
            totals[camera] = CameraTotals(
                sum(shape.area for shape, _ in covered) / 1e4,
                sum(shape.area for shape, _ in gaps) / 1e4,
                self._unmapped_counts[camera, True],
                self._unmapped_counts[camera, False] + len(self._pending_captures[camera]),
            )
        for region, paths in region_paths.items():
            shape = shapely.MultiLineString(paths).simplify(SIMPLIFY_TOLERANCE_M)
            for part in convert_to_geodetic_parts(shape, region.origin):
                features.append(build_feature(part, "Flight path", "", COLOURS["path"], {"layer": "path"}))
        return MapReport(features, totals, self._start_time)

    def _add_footprint(
        self, camera: Camera, origin: EnuOrigin, vertices_m: Array, searched: bool, time_s: float | None = None
    ) -> bool:
        """Add the polygon with N x 2 `vertices_m` east and north of `origin`, and return whether it has an area."""
        if len(vertices_m) < 3:
            return False
        region = self._find_region(origin)
        footprint = shapely.Polygon(region.origin.convert_to_enu(*origin.convert_to_geodetic(vertices_m).T))
        region.coverages[camera].add_footprint(footprint.buffer(0), searched, time_s)
        return True

    def _add_pending_footprints(self, camera: Camera, reference: CameraProjection | None) -> None:
        """Add an unsearched footprint for each pending capture of `camera`, estimated from any `reference`."""
        while reference and self._pending_captures[camera]:
            capture = self._pending_captures[camera].pop()
            self._add_footprint(camera, _get_position(capture), _estimate_footprint(capture, reference), searched=False)

    def _find_region(self, position: EnuOrigin) -> _Region:
        """Return the first region that contains `position`, after adding one if there is none."""
        ecef_m = pymap3d.geodetic2ecef(*position, 0)
        for region in self._regions:
            if math.dist(region.ecef_m, ecef_m) < MAX_REGION_RADIUS_M:
                return region
        self._regions.append(_Region(position))
        return self._regions[-1]


def _get_search_status(
    camera: Camera, pair: Pair, result: Result | None
) -> tuple[bool, CameraProjection | None] | None:
    """Return whether `camera`'s frame was searched, and its projection; None if no frame was due in this pair."""
    if camera is Camera.VISIBLE:
        if not pair.has_output_image:
            return None
        if not result or result.visible_state is CameraState.LOST:
            return False, None
        return result.visible_searched and result.visible_state is CameraState.LIVE, result.visible_projection
    if pair.is_thermal_repeat:
        return None
    if not result or result.thermal_state is CameraState.LOST:
        return False, None
    return result.searched and result.thermal_state is CameraState.LIVE, result.projection


def _select_capture(camera: Camera, pair: Pair) -> Capture | None:
    """Return the capture of `camera`'s frame if it has a position, else the other frame's, else None."""
    frames = (pair.thermal, pair.visible) if camera is Camera.THERMAL else (pair.visible, pair.thermal)
    return next((frame.capture for frame in frames if frame and frame.capture.latitude_deg is not None), None)


def _get_position(capture: Capture) -> EnuOrigin:
    return EnuOrigin(capture.latitude_deg or 0, capture.longitude_deg or 0)


def _get_time_s(pair: Pair) -> float:
    """Return the pair's time on the capture clock, ignoring its zone, which only some files state; else its stamp."""
    time = get_capture_time(pair)
    return (time.replace(tzinfo=None) - datetime.min).total_seconds() if time else pair.stamp_ns / SECOND_NS


def _estimate_footprint(capture: Capture, reference: CameraProjection) -> Array:
    """Return the N x 2 footprint in metres from below `capture`, with the lens and the ground of `reference`.

    The attitude and height are those of `capture` where it has them. The scale for the height is limited to a factor of
    2, because a height above take-off may differ from that above the ground.
    """
    pose = reference.pose
    if capture.yaw_deg is not None and capture.pitch_deg:
        pose = replace(
            pose, optical_axes=compute_optical_axes(capture.yaw_deg, capture.pitch_deg, capture.roll_deg or 0)
        )
    scale = capture.height_m / pose.capture.height_m if capture.height_m and pose.capture.height_m else 1
    return replace(reference, pose=pose).compute_footprint() * min(max(scale, 0.5), 2)


def _iter_camera_features(
    camera: Camera, covered: list[tuple[Any, EnuOrigin]], gaps: list[tuple[Any, EnuOrigin]]
) -> Iterator[Feature]:
    """Yield the features of one camera's (shape, origin) pairs. Each gap has a number and a position inside it."""
    prefix, name = _LAYER_PREFIXES[camera], camera.value
    for shape, origin in covered:
        for part in convert_to_geodetic_parts(shape, origin):
            properties: dict[str, Any] = {"layer": f"{prefix}covered", "camera": name}
            yield build_feature(part, f"Ground that {name} covered", "", COLOURS["covered"], properties)
    for number, (shape, origin) in enumerate(gaps, 1):
        inside_m = shapely.get_coordinates(shape.representative_point())[0]
        latitude_deg, longitude_deg = origin.convert_to_geodetic(inside_m).round(6).tolist()
        grid_reference = GeoPosition(latitude_deg, longitude_deg, 0, "").mgrs
        area = f"{shape.area / 1e4:.2f} ha" if shape.area >= 1000 else f"{shape.area:.0f} m²"
        description = (
            f"{area} that the {name} camera did not search, "
            f"around {latitude_deg:.6f}, {longitude_deg:.6f} ({grid_reference})."
        )
        properties = {"layer": f"{prefix}gaps", "camera": name, "number": number, "area_m2": round(shape.area)}
        properties |= {"latitude_deg": latitude_deg, "longitude_deg": longitude_deg}
        for part in convert_to_geodetic_parts(shape, origin):
            yield build_feature(part, f"{name.capitalize()} gap {number}", description, COLOURS["gaps"], properties)
