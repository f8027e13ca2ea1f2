"""Data that the page needs for its downloads.

Marks exist only in the browser. For CSV and GeoJSON, the Python writers therefore format one record whose values are
placeholders, and the page substitutes each mark's values. GPX, KML and KMZ are written only by templates/formats.js.
"""

import base64
import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any

import shapely

from misfit_ros.review import geojson
from misfit_ros.review.tables import FORMULA_PATTERN, format_csv_header, format_csv_row

EXPORT_COLUMNS = (
    "name", "latitude_deg", "longitude_deg", "error_m", "mgrs", "position_from", "time", "source",
    "aircraft_latitude_deg", "aircraft_longitude_deg", "note", "speed_m_s", "course_deg", "size_m",
    "bearing_deg", "bearing_error_deg", "bearing_from_latitude_deg", "bearing_from_longitude_deg", "bearing_time",
    "verdict", "sensor", "found_by",
)  # fmt: skip
"""Columns of the page's CSV download, and properties of its GeoJSON. New columns go last, so indices are stable."""
CROP_SCRIPTS_DIRECTORY = "crop_scripts"
MAX_TITLE_LENGTH = 48
"""Characters of the title in a file name. At 4 bytes each, the name stays within a file system's 255 bytes."""


def build_export_config(flight_name: str) -> dict[str, Any]:
    """Return the page's `exportConfig`. In a record template, the quoted string "${key}" is a placeholder."""
    placeholders = {column: f"${{{column}}}" for column in EXPORT_COLUMNS}
    feature_templates = {
        shape.geom_type: json.dumps(
            geojson.build_feature(shape, "${name}", "${description}", "${colour}", placeholders)
            | {"geometry": "${geometry}"}
        )
        for shape in (shapely.Point(), shapely.LineString())
    }
    return {
        "flightName": flight_name,
        "colours": geojson.COLOURS,
        "fillOpacity": geojson.FILL_OPACITY,
        "cropScriptsDirectory": CROP_SCRIPTS_DIRECTORY,
        "csv": {
            "header": format_csv_header(EXPORT_COLUMNS),
            "record": format_csv_row(placeholders.values()),
            "formulaPattern": FORMULA_PATTERN.pattern,
        },
        "geojson": {
            "header": geojson.COLLECTION_HEADER,
            "records": feature_templates,
            "separator": geojson.FEATURE_SEPARATOR,
            "footer": geojson.COLLECTION_FOOTER,
        },
    }


def format_flight_name(title: str, start_time: datetime | None, review_id: str) -> str:
    """Return the prefix of the downloads' file names, such as "card_2025-06-01_1200".

    Every card has the same directory names, so `start_time` follows `title`, or else the start of `review_id`. Only
    letters, digits, "-" and "_" remain.
    """
    stem = re.sub(r"[^\w]+", "-", title)[:MAX_TITLE_LENGTH].strip("-_") or "flight"
    return f"{stem}_{start_time:%Y-%m-%d_%H%M}" if start_time else f"{stem}_{review_id[:6]}"


def write_crop_scripts(crops_directory: Path, output_directory: Path) -> None:
    """Write each JPEG in `crops_directory` as a script that stores its bytes in base64 on its own element.

    A page opened from file:// can load scripts, but can neither fetch an image nor read its pixels for the KMZ.
    """
    (scripts_directory := output_directory / CROP_SCRIPTS_DIRECTORY).mkdir()
    for path in crops_directory.glob("*.jpg"):
        script = b'document.currentScript.dataset.jpeg = "' + base64.b64encode(path.read_bytes()) + b'";\n'
        (scripts_directory / f"{path.stem}.js").write_bytes(script)
