"""Reading of one image file: its pixels, any embedded raw thermal or visible image, and its capture metadata."""

import io
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from PIL import Image

from misfit_ros.errors import ImageError
from misfit_ros.frames import Array, Camera, Capture, Size, get_image_size
from misfit_ros.imaging.codecs import FORMATS, JPEG_MAGIC, ORIENTATION_TAG, apply_exif_orientation
from misfit_ros.imaging.encodings import convert_for_camera, decode_file
from misfit_ros.imaging.limits import MAX_IMAGE_BYTES
from misfit_ros.recordings.capture_fields import CaptureFields, build_capture
from misfit_ros.recordings.focal_length import convert_equivalent_focal_length
from misfit_ros.recordings.photos.xmp import parse_xmp_properties, read_xmp_packet
from misfit_ros.recordings.positions import make_valid_position
from misfit_ros.recordings.vendors import autel, dji, parrot, skydio, teal
from misfit_ros.recordings.vendors.flir import FlirFile
from misfit_ros.recordings.vendors.photo_tags import PhotoTags

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".pgm", ".ppm", ".webp")
EXIF_IFD_TAG, GPS_IFD_TAG = 0x8769, 0x8825
_MAKE_TAG, _MODEL_TAG, _TIME_TAG, _TIME_ZONE_TAG, _SUBSECONDS_TAG = 271, 272, 36867, 36881, 37521
_FOCAL_MM_TAG, _ZOOM_TAG, _EQUIVALENT_MM_TAG, _GPS_ERROR_TAG = 37386, 41988, 41989, 31
_VENDORS = (autel, parrot, skydio, teal)
"""Modules that recognise their vendor's photos. Any other photo is parsed as DJI's, whose properties others copy."""
_POSITION_ERROR_PROPERTIES = ("GPSXYAccuracy", "RtkStdLat", "RtkStdLon")
GOOD_RECEIVER_ERROR_M = 2.5


@dataclass(frozen=True)
class ImageMetadata:
    """An image file's metadata, read without decoding its pixels. An unreadable file has all the defaults."""

    capture: Capture = field(default_factory=Capture)
    raw_units: str = ""
    """Units of the embedded raw thermal image: "celsius", "counts", or "" if there is none."""
    is_high_bit_depth: bool = False
    """Whether the main image has a single channel of more than 8 bits."""
    has_embedded_visible: bool = False
    camera: Camera | None = None
    """The camera that took the image, if raw data or a vendor's tags identify it."""
    size: Size = (0, 0)
    """Size of the main image as stored, before its EXIF orientation."""


@dataclass(frozen=True)
class ImageFile:
    """A `Frame.load` callable that decodes an image file, and exposes `path` for access to the encoded bytes."""

    path: Path
    camera: Camera
    embedded: bool = False
    """Whether to load the visible photo embedded in a radiometric JPEG, instead of the main image."""

    def __call__(self) -> Array:
        """Decode the file for `camera`, preferring embedded raw thermal data. Raises ImageError on failure."""
        try:
            if self.path.stat().st_size > MAX_IMAGE_BYTES:
                raise ImageError(f"the file size exceeds the limit of {MAX_IMAGE_BYTES // 10**6} MB")
            data = self.path.read_bytes()
            may_have_embedded = data.startswith(JPEG_MAGIC) and (self.embedded or self.camera is Camera.THERMAL)
            embedded_image = self._extract_embedded_image(data) if may_have_embedded else None
            return (
                decode_file(data, self.camera)
                if embedded_image is None
                else convert_for_camera(embedded_image, self.camera)
            )
        except (ImageError, OSError) as error:
            raise ImageError(f"{self.path}: {getattr(error, 'strerror', error)}") from error

    def _extract_embedded_image(self, data: bytes) -> Array | None:
        """Return the DJI or FLIR raw image in JPEG `data`, or FLIR's visible photo if `embedded`; None if absent."""
        try:
            file: Any = Image.open(io.BytesIO(data), formats=["JPEG"])
        except (OSError, ValueError, Image.DecompressionBombError):
            return None  # decode_file reports the error
        flir = FlirFile.from_segments(file.applist)
        image = (
            dji.extract_raw_counts(file.applist)
            if flir is None
            else flir.decode_photo()
            if self.embedded
            else flir.decode_thermal()
        )
        return (
            None if image is None else apply_exif_orientation(image, _read_exif_tags(file)[0].get(ORIENTATION_TAG, 1))
        )


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def read_image_metadata(path: Path) -> ImageMetadata:
    """Read the EXIF, XMP and vendor metadata of the image at `path`; return empty metadata if it is unreadable."""
    with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(path, formats=FORMATS) as file:
        segments = getattr(file, "applist", ())
        flir, counts = FlirFile.from_segments(segments), dji.extract_raw_counts(segments)
        raw_size = flir.size if flir else None if counts is None else get_image_size(counts)
        exif_tags, gps_tags = _read_exif_tags(file)
        tags = _build_photo_tags(file, exif_tags, raw_size)
        vendor = next((vendor for vendor in _VENDORS if vendor.is_vendor_photo(tags)), dji)
        fields = _parse_capture_time(exif_tags) | _parse_gps_position(gps_tags)
        fields |= {name: value for name, value in vendor.parse_photo_fields(tags).items() if value is not None}
        fields |= _parse_lens_fields(exif_tags, tags, fields.get("focal_length"))
        fields["position_error_m"] = _compute_position_error_m(gps_tags, tags)
        return ImageMetadata(
            build_capture(fields),
            raw_units="celsius" if flir and flir.has_temperatures else "counts" if raw_size else "",
            is_high_bit_depth=file.mode[0] in "IF",
            has_embedded_visible=bool(flir and flir.has_photo),
            camera=Camera.THERMAL if raw_size else vendor.identify_camera(tags),
            size=file.size,
        )
    return ImageMetadata()


def _read_exif_tags(file: Image.Image) -> tuple[dict[int, Any], dict[int, Any]]:
    """Return (main and Exif IFD tags, GPS IFD tags). Both are empty if the EXIF data is absent or corrupt."""
    if file.format != "PNG" or "exif" in file.info:  # otherwise Pillow decodes the whole PNG to search for EXIF
        with suppress(Exception):  # Pillow raises many exception types on corrupt tags
            exif = file.getexif()
            return {**exif, **exif.get_ifd(EXIF_IFD_TAG)}, exif.get_ifd(GPS_IFD_TAG)
    return {}, {}


def _build_photo_tags(file: Image.Image, exif_tags: Mapping[int, Any], raw_size: Size | None) -> PhotoTags:
    """Collect the tags that vendor modules read. The make and model come from EXIF, or else from XMP."""
    xmp = parse_xmp_properties(read_xmp_packet(file))
    make, model = (
        str(exif_tags.get(tag) or xmp.get(name, "")).strip("\0 ").upper()
        for tag, name in ((_MAKE_TAG, "make"), (_MODEL_TAG, "model"))
    )
    focal_mm, zoom = (_parse_positive_float(exif_tags.get(tag)) for tag in (_FOCAL_MM_TAG, _ZOOM_TAG))
    return PhotoTags(make, model, file.size, raw_size, focal_mm, max(zoom or 1, 1), xmp)


def _parse_capture_time(tags: Mapping[int, Any]) -> CaptureFields:
    """Return the `time` field of a Capture from EXIF `tags`, or an empty dict if it is missing or invalid."""
    time, zone, fraction = (
        str(tags.get(tag, "")).strip("\0 :") for tag in (_TIME_TAG, _TIME_ZONE_TAG, _SUBSECONDS_TAG)
    )
    with suppress(ValueError):
        text = f"{time}.{fraction[:6] or 0}{zone}"
        return {"time": datetime.strptime(text, "%Y:%m:%d %H:%M:%S.%f" + "%z" * bool(zone))}
    return {}


def _parse_gps_position(gps_tags: Mapping[int, Any]) -> CaptureFields:
    """Return a Capture's latitude, longitude and altitude fields, or an empty dict if `gps_tags` has no valid fix."""
    with suppress(LookupError, ValueError, TypeError, ArithmeticError):
        latitude, longitude = (sum(float(part) / 60**i for i, part in enumerate(gps_tags[tag])) for tag in (2, 4))
        altitude_m = float(gps_tags.get(6, math.nan)) * (-1 if gps_tags.get(5) in (1, b"\x01") else 1)
        signs = {"N": 1, "S": -1}[gps_tags[1]], {"E": 1, "W": -1}[gps_tags[3]]
        if gps_tags.get(9) != "V" and (
            position := make_valid_position(signs[0] * latitude, signs[1] * longitude, altitude_m)
        ):
            return dict(vars(position))
    return {}


def _compute_position_error_m(gps_tags: Mapping[int, Any], tags: PhotoTags) -> float:
    """Return the part of the largest stated horizontal error that exceeds GOOD_RECEIVER_ERROR_M, in quadrature."""
    errors_m = [_parse_positive_float(gps_tags.get(_GPS_ERROR_TAG)), *map(tags.get_number, _POSITION_ERROR_PROPERTIES)]
    return math.sqrt(
        max(GOOD_RECEIVER_ERROR_M, *(error_m or 0 for error_m in errors_m)) ** 2 - GOOD_RECEIVER_ERROR_M**2
    )


def _parse_lens_fields(
    exif_tags: Mapping[int, Any], tags: PhotoTags, vendor_focal_length: float | None
) -> CaptureFields:
    """Return a Capture's `focal_mm`, `zoom` and `focal_length` fields, for the image after its EXIF orientation.

    `vendor_focal_length`, in image widths, takes precedence over the 35 mm equivalent in `exif_tags`.
    """
    equivalent_mm = _parse_positive_float(exif_tags.get(_EQUIVALENT_MM_TAG)) or 0
    focal_length = vendor_focal_length or convert_equivalent_focal_length(equivalent_mm * tags.zoom, tags.size)
    if tags.raw_size and tags.zoom > 1:  # the file does not state whether digital zoom applies to the raw image
        focal_length = None
    if focal_length and exif_tags.get(ORIENTATION_TAG) in (5, 6, 7, 8):
        focal_length *= tags.size[0] / tags.size[1]
    zoom = tags.zoom if _parse_positive_float(exif_tags.get(_ZOOM_TAG)) else None
    return {"focal_mm": tags.focal_mm, "zoom": zoom, "focal_length": focal_length}


def _parse_positive_float(value: Any) -> float | None:
    """Convert `value` to a float; return None if that fails or the result is outside (0, 1e5)."""
    with suppress(TypeError, ValueError, ArithmeticError):
        return float(value) if 0 < float(value) < 1e5 else None
    return None
