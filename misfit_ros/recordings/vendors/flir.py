"""Parsing of FLIR radiometric JPEGs: raw counts, temperature calibration constants and the embedded visible photo."""

import math
import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import cv2
import numpy as np

from misfit_ros.errors import ImageError
from misfit_ros.frames import Array, Size
from misfit_ros.imaging.bit_depth import compute_roughness
from misfit_ros.imaging.codecs import decompress_image

_RAW_RECORD, _PHOTO_RECORD, _CAMERA_RECORD = 0x01, 0x0E, 0x20
"""FLIR FFF record types: raw thermal image, embedded visible photo and camera calibration."""
_HEADER_BYTES, MAX_RECORD_COUNT = 32, 256
_PNG_MAGIC = b"\x89PNG"
_ZERO_CELSIUS_K = 273.15


class _PlanckCurve(NamedTuple):
    """FLIR's Planck calibration constants, which relate the raw sensor signal to black-body temperature."""

    r1: float
    b: float
    f: float
    o: float
    r2: float

    def convert_to_signal(self, kelvin: float) -> float:
        return self.r1 / (self.r2 * (math.exp(self.b / kelvin) - self.f)) - self.o

    def convert_to_celsius(self, signal: Array) -> Array:
        max_signal = self.r1 / self.r2 / max(1.001 - self.f, 1e-3)  # above this, the logarithm becomes negative
        return self.b / np.log(self.r1 / self.r2 / (signal + self.o).clip(1, max_signal) + self.f) - _ZERO_CELSIUS_K


class FlirFile:
    """The FFF records of a FLIR radiometric JPEG. `size` is the (width, height) of the raw thermal image."""

    def __init__(self, records: dict[int, bytes]) -> None:
        self._records = records
        self._radiometry = _parse_radiometry(records.get(_CAMERA_RECORD, b""))
        self.has_temperatures, self.has_photo = self._radiometry is not None, _PHOTO_RECORD in records
        self.size: Size = struct.unpack_from(_detect_byte_order(records[_RAW_RECORD]) + "2H", records[_RAW_RECORD], 2)

    @classmethod
    def from_segments(cls, segments: Sequence[tuple[str, bytes]]) -> "FlirFile | None":
        """Parse a JPEG's APP `segments`; return None if they contain no FLIR raw image."""
        data = b"".join(data[8:] for name, data in segments if name == "APP1" and data.startswith(b"FLIR\0"))
        records: dict[int, bytes] = {}
        with suppress(struct.error):
            byte_order = ">" if struct.unpack_from(">I", data, 20)[0] < 1000 else "<"  # the format version is about 100
            index_offset, record_count = struct.unpack_from(byte_order + "2I", data, 24)
            for index in range(min(record_count, MAX_RECORD_COUNT)):
                record_type, *_, offset, length = struct.unpack_from(
                    byte_order + "2H4I", data, index_offset + _HEADER_BYTES * index
                )
                if (
                    record_type in (_RAW_RECORD, _PHOTO_RECORD, _CAMERA_RECORD)
                    and record_type not in records
                    and offset + _HEADER_BYTES < len(data)
                ):
                    records[record_type] = data[offset : offset + max(length, _HEADER_BYTES)]
        return cls(records) if _RAW_RECORD in records else None

    def decode_thermal(self) -> Array:
        """Decode the raw thermal image as float32 Celsius if `has_temperatures`, and otherwise as uint16 counts."""
        record, (width, height) = self._records[_RAW_RECORD], self.size
        data = record[_HEADER_BYTES:]
        if data.startswith(_PNG_MAGIC):
            counts = decompress_image(data)
            if counts.dtype != np.uint16 or counts.ndim != 2:
                raise ImageError("the FLIR raw image is not single-channel uint16")
            counts = min(counts.byteswap(), counts, key=compute_roughness)  # most models swap the bytes
        elif len(data) == 2 * width * height > 0:
            counts = np.frombuffer(data, _detect_byte_order(record) + "u2").reshape(height, width).astype(np.uint16)
        else:
            raise ImageError(f"the {width}x{height} FLIR raw image is corrupt: it has {len(data)} bytes")
        if self._radiometry is None:
            return counts
        planck, gain, background_signal = self._radiometry
        return planck.convert_to_celsius((counts - background_signal) / gain).astype(np.float32)

    def decode_photo(self) -> Array:
        """Decode the embedded visible photo as H x W x 3 RGB uint8."""
        data = self._records.get(_PHOTO_RECORD, b"")[_HEADER_BYTES:]
        image = decompress_image(data)
        if image.dtype != np.uint8 or image.ndim != 3:
            raise ImageError("the embedded visible photo is not 8-bit colour")
        if data.startswith(_PNG_MAGIC):  # an embedded PNG stores Y, Cb and Cr channels
            return cv2.cvtColor(np.ascontiguousarray(image[..., [2, 0, 1]]), cv2.COLOR_YCrCb2RGB)
        return cv2.cvtColor(image, cv2.COLOR_BGR2RGB)


def _detect_byte_order(record: bytes) -> str:
    """Return the `struct` byte-order prefix of `record`, inferred from the small 16-bit integer at its start."""
    return "<" if record[:1] > record[1:2] else ">"


def _parse_radiometry(record: bytes) -> tuple[_PlanckCurve, float, float] | None:
    """Parse a camera calibration `record` into (Planck curve, gain, background signal).

    Raw counts equal gain * object signal + background signal, where the background comes from reflections, the
    atmosphere and the window. Returns None if the constants are missing or physically implausible.
    """
    byte_order = _detect_byte_order(record)
    with suppress(struct.error, ArithmeticError, ValueError):
        emissivity, distance_m, reflected_k, air_k, window_k, window_transmission, _, humidity = struct.unpack_from(
            byte_order + "8f", record, 0x20
        )
        planck = _PlanckCurve(
            *struct.unpack_from(byte_order + "3f", record, 0x58), *struct.unpack_from(byte_order + "if", record, 0x308)
        )
        alpha1, alpha2, beta1, beta2, mix_weight = struct.unpack_from(byte_order + "5f", record, 0x70)
        saturation_humidity = math.exp(np.polyval([6.8455e-7, -2.7816e-4, 6.939e-2, 1.5587], air_k - _ZERO_CELSIUS_K))
        sqrt_distance, sqrt_water_vapour = (
            math.sqrt(distance_m),
            math.sqrt(saturation_humidity * (humidity / 100 if humidity > 2 else humidity)),
        )
        air_transmission = mix_weight * math.exp(-sqrt_distance * (alpha1 + beta1 * sqrt_water_vapour)) + (
            1 - mix_weight
        ) * math.exp(-sqrt_distance * (alpha2 + beta2 * sqrt_water_vapour))
        ambient_signal = air_transmission * (1 - emissivity) * planck.convert_to_signal(reflected_k) + (
            1 - air_transmission
        ) * planck.convert_to_signal(air_k)
        background_signal = window_transmission * ambient_signal + (1 - window_transmission) * planck.convert_to_signal(
            window_k
        )
        is_plausible = (
            0.1
            <= min(emissivity, air_transmission, window_transmission)
            <= max(emissivity, air_transmission, window_transmission)
            <= 1.001
            and 0 < planck.f < 3
        )
        if (
            is_plausible
            and 1000 < planck.b < 5000
            and 10 < planck.r1 / planck.r2 < 1e9
            and abs(background_signal) < 1e6
        ):
            return (
                (planck, emissivity * air_transmission * window_transmission, background_signal)
                if 0 < planck.convert_to_signal(300) < 2**16
                else None
            )
    return None
