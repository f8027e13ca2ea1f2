"""The GeoJSON writer, for the review's files and the page's downloads.

Geometry follows RFC 7946: longitude first, anticlockwise exterior rings, and cuts at the antimeridian. Titles and
colours use the property names of simplestyle, with the `class` that CalTopo adds to them.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import shapely
import shapely.affinity

from misfit_ros.frames import Array
from misfit_ros.geolocation import Bearing
from misfit_ros.geolocation.coordinates import EnuOrigin

Feature = dict[str, Any]
BEARING_LINE_LENGTH_M = 1000.0
"""Length at which a bearing is drawn. It says nothing about the range."""
COLLECTION_HEADER, FEATURE_SEPARATOR, COLLECTION_FOOTER = (
    '{"type": "FeatureCollection", "features": [\n',
    ",\n",
    "\n]}\n",
)
FILL_OPACITY = 0.35
COLOURS = {
    "person": "#ff5fd2",
    "unsure": "#ffbe00",
    "clue": "#a98bff",
    "unchecked": "#2ee6e6",
    "not": "#7b858e",
    "covered": "#3f9d5f",
    "gaps": "#f0502d",
    "path": "#6aa5ff",
}
"""The colour of each verdict and kind of shape, on the page's map and in every export."""


def convert_to_geodetic_parts(shape: Any, origin: EnuOrigin) -> list[Any]:
    """Convert a shapely geometry in metres east and north of `origin` to single parts in longitude and latitude."""

    def convert_points(points_m: Array) -> Array:
        latitudes_deg, longitudes_deg = origin.convert_to_geodetic(points_m).T
        longitudes_deg = origin.longitude_deg + (longitudes_deg - origin.longitude_deg + 180) % 360 - 180
        return np.column_stack([longitudes_deg, latitudes_deg])

    parts = []
    for part in shapely.get_parts(shapely.transform(shape, convert_points)) if not shape.is_empty else ():
        if part.bounds[0] >= -180 and part.bounds[2] <= 180:
            parts.append(part)
            continue
        for shift_deg in (-360, 0, 360):
            shifted = shapely.affinity.translate(part, shift_deg)
            clipped = shapely.get_parts(shapely.clip_by_rect(shifted, -180, -90, 180, 90))
            # Clipping drops a path of zero length, which is all that a hovering aircraft has.
            parts += list(clipped) if part.length else [shifted] * (abs(shifted.bounds[0]) <= 180)
    parts = [shapely.geometry.polygon.orient(part) if part.area else part for part in parts]
    return [shapely.transform(part, lambda points: points.round(7)) for part in parts]


def build_bearing_line(bearing: Bearing) -> list[Any]:
    """Return the line from the aircraft along `bearing`, as one part in longitude and latitude, or two if it is cut."""
    azimuth_rad = np.radians(bearing.azimuth_deg)
    line = shapely.LineString([(0, 0), BEARING_LINE_LENGTH_M * np.array([np.sin(azimuth_rad), np.cos(azimuth_rad)])])
    return convert_to_geodetic_parts(line, EnuOrigin(bearing.latitude_deg, bearing.longitude_deg))


def build_feature(shape: Any, title: str, description: str, colour: str, properties: Mapping[str, Any]) -> Feature:
    """Return a styled feature for a shapely Point, LineString or Polygon in longitude and latitude."""
    style: dict[str, Any] = {"class": "Shape", "stroke": colour, "stroke-width": 2, "stroke-opacity": 1}
    if shape.geom_type == "Point":
        style = {"class": "Marker", "marker-color": colour, "marker-symbol": "point"}
    elif shape.geom_type == "Polygon":
        style |= {"fill": colour, "fill-opacity": FILL_OPACITY}
    labels = {"name": title, "title": title, "description": description}  # GIS tools label by `name`
    return {
        "type": "Feature",
        "geometry": shapely.geometry.mapping(shape),
        "properties": {**labels, **properties, **style},
    }


def write_feature_collection(path: Path, features: Iterable[Feature]) -> None:
    """Stream `features` to `path` as a FeatureCollection."""
    with path.open("w", encoding="utf-8") as file:
        file.write(COLLECTION_HEADER)
        for index, feature in enumerate(features):
            file.write(FEATURE_SEPARATOR * bool(index) + json.dumps(feature))
        file.write(COLLECTION_FOOTER)
