"""Tests of radiometric JPEG parsing, on synthetic files and on real files where available."""

import io
import struct

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from misfit_ros.errors import ImageError
from misfit_ros.frames import Camera
from misfit_ros.imaging.tone_mapping import ToneMapper
from misfit_ros.pipeline import Pipeline
from misfit_ros.recordings import open_recording
from misfit_ros.recordings.flight import Flight
from misfit_ros.recordings.fusing import fuse_recording
from misfit_ros.recordings.photos.image_file import ImageFile, read_image_metadata
from misfit_ros.recordings.vendors.flir import FlirFile

FLIGHT = Flight(thermal_size=(640, 512))
R1, B, OFFSET, R2 = 17000.0, 1430.0, -1000, 0.0125


def build_jpeg(segments, image=None, **options):
    """Encode `image` as a JPEG, and insert `segments`, each (APP marker number, payload), after the SOI marker."""
    Image.fromarray(np.zeros((8, 8), np.uint8) if image is None else image).save(
        file := io.BytesIO(), "JPEG", **options
    )
    segment_bytes = b"".join(
        bytes([0xFF, 0xE0 + app_number]) + struct.pack(">H", len(data) + 2) + data for app_number, data in segments
    )
    return file.getvalue()[:2] + segment_bytes + file.getvalue()[2:]


def split_into_chunks(data):
    return [data[start : start + 65000] for start in range(0, len(data), 65000)]


def build_flir_data(celsius, photo=None, png=True):
    """Build FLIR FFF data that encodes `celsius` as raw counts, with an optional embedded RGB `photo`."""
    counts = (R1 / (R2 * (np.exp(B / (celsius + 273.15)) - 1)) - OFFSET).round().astype("<u2")
    pixels = cv2.imencode(".png", counts.byteswap())[1].tobytes() if png else counts.tobytes()
    camera_record = bytearray(struct.pack("<H", 2).ljust(0x400, b"\0"))
    struct.pack_into("<8f", camera_record, 0x20, 1, 0, 293, 293, 293, 1, 0, 0.5)
    struct.pack_into("<3f", camera_record, 0x58, R1, B, 1)
    struct.pack_into("<if", camera_record, 0x308, OFFSET, R2)
    records = {1: struct.pack("<3H", 2, *counts.shape[::-1]).ljust(32, b"\0") + pixels, 0x20: bytes(camera_record)}
    if photo is not None:
        records[0x0E] = bytes(32) + cv2.imencode(".jpg", photo[..., ::-1])[1].tobytes()
    offsets = np.cumsum([64 + 32 * len(records), *map(len, records.values())])
    index_entries = [
        struct.pack(">2H4I12x", record_type, 0, 100, 1, offset, len(data))
        for (record_type, data), offset in zip(records.items(), offsets, strict=False)
    ]
    return (b"FFF".ljust(20, b"\0") + struct.pack(">3I", 100, 64, len(records))).ljust(64, b"\0") + b"".join(
        [*index_entries, *records.values()]
    )


def build_flir_jpeg(data):
    return build_jpeg(
        [(1, b"FLIR\0\1" + bytes([index, 9]) + part) for index, part in enumerate(split_into_chunks(data))]
    )


def fuse_and_check_detections(path, **overrides):
    """Fuse the one pair at `path`, assert a hot spot within 5 px of each person in FLIGHT, and return the result."""
    pipeline = Pipeline.create({"model": "lut", "threads": 1, **overrides})
    ((_, result),) = fuse_recording(open_recording([path], pipeline.settings), pipeline)
    expected_positions = FLIGHT.map_to_thermal([(person.x, person.y) for person in FLIGHT.get_people(3)])
    detected_positions = np.array([(hot_spot.thermal_x, hot_spot.thermal_y) for hot_spot in result.hot_spots])
    assert np.linalg.norm(expected_positions[:, None] - detected_positions, axis=2).min(axis=1).max() < 5
    return result


@pytest.mark.parametrize(("marker", "polarity"), [(3, "auto"), (4, "black_hot")])
def test_detection_uses_dji_raw_counts_instead_of_jpeg_pixels(tmp_path, marker, polarity):
    counts, random_image = (
        FLIGHT.thermal(3),
        np.random.default_rng(0).integers(256, size=(1024, 1280, 3), dtype=np.uint8),
    )
    (tmp_path / "DJI_0001_T.JPG").write_bytes(
        build_jpeg([(marker, part) for part in split_into_chunks(counts.tobytes())], random_image)
    )
    result = fuse_and_check_detections(tmp_path, **{"thermal.polarity": polarity})
    assert (result.thermal == counts).all()
    assert result.celsius is None


@pytest.mark.parametrize("png", [True, False])
def test_flir_jpeg_yields_visible_image_and_temperatures(tmp_path, png):
    celsius = FLIGHT.thermal(3) / 100 - 273.15
    (tmp_path / "IR_0001.jpg").write_bytes(build_flir_jpeg(build_flir_data(celsius, FLIGHT.visible(3), png)))
    result = fuse_and_check_detections(tmp_path)
    assert (result.mode, result.aligned) == ("fused", True)
    assert np.abs(result.celsius - celsius).max() < 0.02
    assert np.abs(result.visible - FLIGHT.visible(3).astype(int)).mean() < 3


def test_flir_jpeg_with_invalid_calibration_yields_raw_counts(tmp_path):
    data = build_flir_data(np.linspace(5, 30, 40 * 30).reshape(30, 40)).replace(struct.pack("<f", B), bytes(4))
    (path := tmp_path / "a.jpg").write_bytes(build_flir_jpeg(data))
    assert read_image_metadata(path).raw_units == "counts"
    assert (np.diff(ImageFile(path, Camera.THERMAL)().ravel().astype(int)) >= 0).all()


def test_read_image_metadata_parses_exif_and_xmp(tmp_path):
    exif = Image.Exif()
    exif[272] = "M30T"
    exif[0x8769] = {36867: "2026:05:01 10:20:30", 36881: "-07:00", 37521: "25", 37386: 9.1, 41989: 40}
    xmp = b'http://ns.adobe.com/xap/1.0/\0<a d:GimbalYawDegree="-231.5" d:LRFStatus="TooFar" d:LRFTargetDistance="9">'
    segments = [
        (1, xmp + b"<d:RelativeAltitude>+61.5</d:RelativeAltitude>"),
        *((3, part) for part in split_into_chunks(bytes(655360))),
    ]
    (path := tmp_path / "a.jpg").write_bytes(build_jpeg(segments, exif=exif))
    capture = read_image_metadata(path).capture
    assert capture.time.isoformat() == "2026-05-01T10:20:30.250000-07:00"
    assert (capture.yaw_deg, capture.height_m, capture.range_m, capture.pitch_deg) == (-231.5, 61.5, None, None)
    assert capture.focal_length == pytest.approx(9.1 / 7.68)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.booleans(), st.lists(st.tuples(st.integers(0, 1500), st.binary(min_size=1, max_size=4)), max_size=4))
def test_corrupt_flir_data_yields_finite_values_or_image_error(png, edits):
    data = bytearray(build_flir_data(np.full((6, 8), 20.0), png=png))
    for start, replacement in edits:
        data[start : start + len(replacement)] = replacement
    if file := FlirFile.from_segments([("APP1", b"FLIR\0\1\0\0" + bytes(data))]):
        try:
            thermal = file.decode_thermal()
        except ImageError:
            return
        assert thermal.size <= 48 and np.isfinite(thermal).all()


def measure_person_contrast(celsius):
    """Return the grey levels between warm ground in `celsius` and a small person who is 5 K warmer."""
    image, ground_c = celsius.copy(), np.percentile(celsius, 75)  # the top quarter may be a hot object
    image[:4, :4], image[:4, 4:8] = ground_c + 5, ground_c
    grey = ToneMapper().map_image(image, 0)
    return int(grey[0, 0]) - int(grey[0, 4])


def test_real_radiometric_files_are_tone_mapped_monotonically_and_show_a_person(data):
    pipeline, results = Pipeline.create({"model": "lut", "threads": 1, "alignment.mode": "off"}), {}
    for directory in ("camera_files", "twmm"):
        for pair, result in fuse_recording(
            open_recording([data / directory], pipeline.settings), pipeline, search=False
        ):
            levels = result.thermal_grey.ravel()[result.thermal.argsort(axis=None)].astype(int)
            assert result.thermal.itemsize > 1 and np.diff(levels).min() >= 0 and levels[-1] - levels[0] > 100, (
                pair.thermal.file
            )
            results[pair.thermal.path.name] = result
    assert len(results) == 20
    contrasts = [measure_person_contrast(result.celsius) for result in results.values() if result.celsius is not None]
    assert len(contrasts) >= 2 and min(contrasts) >= 25  # a CIELAB distance of 10, at which a person is seen
    assert results["FLIR_AX8.jpg"].celsius.max() == pytest.approx(
        25.5, abs=0.1
    )  # the value in the image's on-screen display
    assert results["FLIR_B60.jpg"].celsius[88:92, 88:92].mean() == pytest.approx((19 - 32) / 1.8, abs=0.5)


@pytest.mark.parametrize(
    ("name", "has_rtk_fix", "expected_distortion"),
    [("M3T", True, -0.33), ("M2EA", True, -0.26), ("H30T", True, -0.09), ("M4T", True, -0.12), ("M30T", False, -0.27)],
)
def test_real_dji_photos_state_fix_type_and_distortion(data, name, has_rtk_fix, expected_distortion):
    capture = read_image_metadata(data / f"camera_files/dji/{name}_IR.JPG").capture
    assert (capture.has_rtk_fix, capture.altitude_datum) == (has_rtk_fix, "ellipsoid" * has_rtk_fix)
    assert (capture.radial_distortion, capture.position_error_m) == (expected_distortion, 0)
    assert None not in (capture.height_m, capture.yaw_deg, capture.focal_length)


def test_real_xt_s_photo_with_duplicate_namespace_has_a_pose(data):
    capture = read_image_metadata(data / "camera_files/flir/DJI_XTS.jpg").capture
    assert None not in (capture.height_m, capture.yaw_deg, capture.pitch_deg)
