"""Copying of a source photo's EXIF and XMP metadata to its fused image, as mapping tools require."""

import io
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image, PngImagePlugin

from misfit_ros.frames import Array
from misfit_ros.recordings.photos.image_file import EXIF_IFD_TAG, GPS_IFD_TAG
from misfit_ros.recordings.photos.xmp import XMP_TAG, read_xmp_packet

_CAMERA_AND_TIME_TAGS = (271, 272, 306)
"""EXIF tags Make, Model and DateTime."""
_EXCLUDED_TAGS = (37500, 40962, 40963, 40965)
"""EXIF tags that are invalid in a copy: MakerNote (it holds file offsets), the pixel dimensions and an IFD pointer."""


def encode_with_source_metadata(source_path: Path, image: Array, suffix: str) -> bytes | None:
    """Encode RGB `image` in the format of `suffix`, with the EXIF and XMP metadata of the file at `source_path`.

    Returns None if the source has no readable EXIF tags to copy.
    """
    with suppress(Exception), Image.open(source_path) as file:  # Pillow raises many exception types on corrupt tags
        if file.format == "PNG" and "exif" not in file.info:
            return None
        source_exif, exif = file.getexif(), Image.Exif()
        exif.update({tag: source_exif[tag] for tag in _CAMERA_AND_TIME_TAGS if tag in source_exif})
        for ifd_tag in (EXIF_IFD_TAG, GPS_IFD_TAG):
            if tags := {tag: value for tag, value in source_exif.get_ifd(ifd_tag).items() if tag not in _EXCLUDED_TAGS}:
                exif[ifd_tag] = tags
        return _encode_with_metadata(image, suffix, exif, read_xmp_packet(file)) if len(exif) else None
    return None


def _encode_with_metadata(image: Array, suffix: str, exif: Image.Exif, xmp: bytes) -> bytes:
    image_format, png_info = Image.registered_extensions()[suffix.lower()], PngImagePlugin.PngInfo()
    if xmp:
        png_info.add_itxt("XML:com.adobe.xmp", xmp.decode(errors="replace"))
    if xmp and image_format == "TIFF":
        exif[XMP_TAG] = xmp
    options: dict[str, Any] = {"PNG": {"compress_level": 1, "pnginfo": png_info}, "JPEG": {"quality": 95, "xmp": xmp}}
    Image.fromarray(image).save(
        file := io.BytesIO(), image_format, exif=exif.tobytes(), **options.get(image_format, {})
    )
    return file.getvalue()
