"""Reading and writing calibration files, which store a Registration as versioned YAML."""

from pathlib import Path
from typing import Any

import numpy as np
import yaml

from misfit_ros.alignment.geometry import (
    DISPLACEMENT_NODES,
    MAX_DISPLACEMENT_GRADIENT,
    Box,
    Warp,
    compute_max_gradient,
    pixels_to_unit,
    unit_to_pixels,
)
from misfit_ros.alignment.lens import PINHOLE, Lens
from misfit_ros.alignment.result import Registration
from misfit_ros.errors import CalibrationError, OutputError
from misfit_ros.frames import Array, Size
from misfit_ros.outputs.atomic import write_atomically

FORMAT_NAME, FORMAT_VERSION = "misfit_ros calibration", 1
MAX_FILE_BYTES = 1 << 20


def write_calibration(path: Path, registration: Registration) -> None:
    """Write `registration` to `path` atomically. A non-empty file is overwritten only if it is a calibration file."""
    document: dict[str, Any] = {"format": FORMAT_NAME, "version": FORMAT_VERSION}
    sizes = registration.visible_size, registration.thermal_size
    for camera_name, size, lens in zip(("visible", "thermal"), sizes, registration.lenses, strict=True):
        document[camera_name] = {"size": list(size)}
        if lens.k:
            document[camera_name]["lens"] = {
                "size": list(lens.size),
                "k": list(lens.k),
                "d": list(lens.d),
                "model": lens.model,
            }
    document["homography"] = registration.homography.tolist()
    if registration.warp.displacement is not None:
        displacement_px = (registration.warp.displacement * sizes[0][0]).round(3)
        document["local_shift_px"] = {"x": displacement_px.real.tolist(), "y": displacement_px.imag.tolist()}
    if path.is_file() and path.stat().st_size:
        try:
            _read_document(path)
        except CalibrationError as error:
            raise CalibrationError(f"not replacing {path}: {error}") from error
    try:
        with write_atomically(path, overwrite=not path.is_dir()) as temporary_path:
            temporary_path.write_text(
                yaml.safe_dump(document, sort_keys=False, default_flow_style=None, width=1000), "utf-8"
            )
    except OutputError as error:
        raise CalibrationError(str(error)) from error


def read_calibration(path: Path) -> Registration:
    """Read and validate the calibration file at `path`. Raise CalibrationError with the reason if it is invalid."""
    try:
        return _parse_registration(_read_document(path))
    except KeyError as error:
        raise CalibrationError(f"cannot load {path}: {error} is missing") from error
    except CalibrationError as error:
        raise CalibrationError(f"cannot load {path}: {error}") from error


def _read_document(path: Path) -> dict[str, Any]:
    """Load the YAML mapping at `path`, with all scalars as strings, and check its format name and version."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES or not path.is_file():
            raise CalibrationError("it is not a calibration file")
        # BaseLoader keeps scalars as strings for float(); YAML 1.1 would read 1e-5 as a string and 010 as octal.
        with path.open("rb") as file:
            document = yaml.load(file, yaml.BaseLoader)
    except OSError as error:
        raise CalibrationError(error.strerror) from error
    except (yaml.YAMLError, RecursionError) as error:
        raise CalibrationError(f"it is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT_NAME:
        raise CalibrationError(f"it is not a calibration file, which has the line 'format: {FORMAT_NAME}'")
    if document.get("version") != str(FORMAT_VERSION):
        raise CalibrationError(
            f"its version is {document.get('version')} and this release reads version {FORMAT_VERSION}"
        )
    return document


def _parse_registration(document: dict[str, Any]) -> Registration:
    """Build a Registration from a calibration document, converting its pixel values to unit coordinates."""
    (visible_size, visible_lens), (thermal_size, thermal_lens) = (
        _parse_camera(document, name) for name in ("visible", "thermal")
    )
    homography = (
        pixels_to_unit(thermal_size) @ _parse_array(document, "homography", (3, 3)) @ unit_to_pixels(visible_size)
    )
    visible_box, displacement = Box.from_image_size(visible_size), None
    if "local_shift_px" in document:
        section = _get_section(document, "local_shift_px")
        x, y = (_parse_array(section, axis, DISPLACEMENT_NODES[::-1]) for axis in "xy")
        displacement = (x + 1j * y) / visible_size[0]
        if compute_max_gradient(displacement, visible_box.height) > 2 * MAX_DISPLACEMENT_GRADIENT:
            raise CalibrationError(f"local_shift_px has a gradient above {2 * MAX_DISPLACEMENT_GRADIENT}")
    warp = Warp(homography / (homography[2, 2] or 1), visible_box, Box.from_image_size(thermal_size), displacement)
    if not warp.is_valid():
        raise CalibrationError("its homography is degenerate or leaves no overlap between the two images")
    return Registration(warp, visible_size, thermal_size, (visible_lens, thermal_lens))


def _parse_camera(document: dict[str, Any], name: str) -> tuple[Size, Lens]:
    """Return the image size and lens in section `name` of `document`. The lens is PINHOLE if none is stored."""
    camera = _get_section(document, name)
    if "lens" not in camera:
        return _parse_size(camera), PINHOLE
    lens = _get_section(camera, "lens")
    k, d = _parse_array(lens, "k", (9,)), _parse_array(lens, "d", (len(lens["d"]),))
    return _parse_size(camera), Lens.from_camera_info(_parse_size(lens), k.tolist(), d.tolist(), str(lens["model"]))


def _get_section(parent: dict[str, Any], key: str) -> dict[str, Any]:
    """Return `parent[key]`, or raise CalibrationError if it is not a mapping."""
    if not isinstance(parent[key], dict):
        raise CalibrationError(f"{key} must be a mapping")
    return parent[key]


def _parse_size(parent: dict[str, Any]) -> Size:
    """Parse `parent["size"]` as a positive integer width and height."""
    width, height = _parse_array(parent, "size", (2,))
    if min(width, height) < 1 or width % 1 or height % 1:
        raise CalibrationError("size must be a width and a height in whole pixels")
    return int(width), int(height)


def _parse_array(parent: dict[str, Any], key: str, shape: tuple[int, ...]) -> Array:
    """Parse the nested lists in `parent[key]` as a finite float array of `shape`."""

    def parse_nested(value: Any, lengths: tuple[int, ...]) -> Any:
        if lengths and not (isinstance(value, list) and len(value) == lengths[0]):
            raise ValueError
        return [parse_nested(item, lengths[1:]) for item in value] if lengths else float(value)

    try:
        return np.asarray_chkfinite(parse_nested(parent[key], shape), float)
    except (ValueError, TypeError) as error:
        raise CalibrationError(f"{key} must be {' rows of '.join(map(str, shape))} finite numbers") from error
