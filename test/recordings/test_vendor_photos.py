"""Tests of the camera, pose and lens that each vendor's photo metadata gives, on files rebuilt from its format."""

import io
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from misfit_ros.recordings import open_recording
from misfit_ros.recordings.photos.image_file import read_image_metadata
from misfit_ros.recordings.photos.xmp import parse_xmp_properties
from misfit_ros.recordings.videos.writer import VideoWriter

THERMAL_SIZE, VISIBLE_SIZE = (40, 32), (64, 48)
FOCAL_MM_TAG, ZOOM_TAG, EQUIVALENT_MM_TAG = 37386, 41988, 41989


def format_elements(properties):
    """Format `properties` as XMP elements. A dict value is a structure."""
    return "".join(
        f'<v:{name} rdf:parseType="Resource">{format_elements(value)}</v:{name}>'
        if isinstance(value, dict)
        else f"<v:{name}>{value}</v:{name}>"
        for name, value in properties.items()
    )


def build_photo(make, model, properties, size=THERMAL_SIZE, exif_tags=None, latitude_s=0.0):
    """Build a JPEG at 160 m above 10 N 20 E, moved north by `latitude_s` arcseconds."""
    exif = Image.Exif()
    exif.update({271: make, 272: model, 0x8769: {36867: "2026:01:01 12:00:00", **(exif_tags or {})}})
    exif[0x8825] = {1: "N", 2: (10.0, 0.0, latitude_s), 3: "E", 4: (20.0, 0.0, 0.0), 6: 160.0}
    xmp = f'<x:xmpmeta><rdf:Description rdf:about="">{format_elements(properties)}</rdf:Description></x:xmpmeta>'
    Image.new("L", size, 90).save(file := io.BytesIO(), "JPEG", exif=exif, xmp=xmp.encode())
    return file.getvalue()


def read_capture(data):
    return read_image_metadata(io.BytesIO(data)).capture


def write_files(directory, data_by_name):
    directory.mkdir(parents=True, exist_ok=True)
    for name, data in data_by_name.items():
        (directory / name).write_bytes(data)


def list_filename_pairs(path):
    pairs = open_recording([path]).read_pairs()
    return list(dict.fromkeys((pair.visible and pair.visible.file, pair.thermal.file) for pair in pairs))


SKYDIO = {
    "AbsoluteAltitude": 161.5,
    "CameraOrientationNED": {"Roll": 1, "Pitch": -45, "Yaw": 90},
    "CameraPositionFLU": {"X": 3, "Y": 4, "Z": 60},
    "CameraPositionNED": {"X": 4, "Y": 3, "Z": -160},
    "CameraOrientationFLU": {"Roll": 0, "Pitch": 45, "Yaw": 12},
    "VehicleOrientationNED": {"Roll": 5, "Pitch": -7, "Yaw": 80},
    "CalibratedFocalLength": {"X": 4890, "Y": 4870},
}
AUTEL = {"Yaw": "90.00", "Pitch": "30.00", "Roll": "0.00", "AboveGroundAltitude": "60500/1000"}
PARROT = {"CameraYawDegree": -20, "CameraPitchDegree": -45, "CameraRollDegree": 0, "AboveGroundAltitude": "121/2"}
TEAL = {"PlatformYaw": "900/10", "PlatformPitch": "-4/1", "PlatformRoll": "0/1", "CameraYaw": "0/1",
        "CameraPitch": "-72000/1600", "CameraRoll": "0/1", "CameraHorizontalFOV": "31534363/1000000"}  # fmt: skip
DJI = {"GimbalYawDegree": "+10.0", "GimbalPitchDegree": "-30.0", "RelativeAltitude": "+60", "AbsoluteAltitude": "+126"}
DJI_RTK = DJI | {"AltitudeType": "RtkAlt", "RtkFlag": 50, "RtkStdLat": 0.01, "AbsoluteAltitude": "+110"}
PHOTOS = [
    (("Skydio", "X2 Narrow", SKYDIO | {"CameraSource": "INFRARED"}),
     {"yaw_deg": 90, "pitch_deg": -45, "roll_deg": 1, "height_m": 60, "altitude_m": 161.5, "altitude_datum": "geoid",
      "focal_length": 9.1 / 3.84, "typical_focal_length": None}),
    (("Skydio", "VT300-L_40IR", SKYDIO | {"GPSXYAccuracy": 6.5}, THERMAL_SIZE, {ZOOM_TAG: 2.0}),
     {"focal_length": 2 * 13.6 / 7.68, "position_error_m": 6}),
    (("Skydio", "X2 Narrow", SKYDIO | {"CameraSource": "MAIN_VISIBLE"}, VISIBLE_SIZE, {EQUIVALENT_MM_TAG: 41}),
     {"focal_length": 41 / 34.615}),
    (("Autel Robotics", "XT709", AUTEL, THERMAL_SIZE, {FOCAL_MM_TAG: 13.0}),
     {"yaw_deg": 90, "pitch_deg": -60, "height_m": 60.5, "altitude_m": 160, "focal_length": 13 / 7.68}),
    (("Autel Robotics", "XT709", AUTEL | {"Pitch": "-0.5"}, VISIBLE_SIZE, {FOCAL_MM_TAG: 4.74}),
     {"pitch_deg": -90.5, "focal_length": None}),
    (("Camera", "XL715", AUTEL | {"Pitch": "-5"}), {"pitch_deg": -5, "focal_length": 9.1 / 7.68}),
    (("Autel Robotics", "XL999", AUTEL | {"Pitch": "-5"}), {"pitch_deg": None, "height_m": 60.5}),
    (("Autel Robotics", "XL999", AUTEL | {"Pitch": "-50"}), {"pitch_deg": -50}),
    (("Autel Robotics", "XT709", AUTEL | {"Pitch": 0, "Yaw": 0}), {"pitch_deg": None}),
    (("Autel Robotics", "XL709", DJI), {"pitch_deg": -30, "height_m": 60, "typical_focal_length": None}),
    (("Parrot", "AnafiUSA", PARROT, THERMAL_SIZE, {FOCAL_MM_TAG: 4.3}),
     {"yaw_deg": -20, "pitch_deg": -45, "height_m": 60.5, "altitude_datum": "geoid", "focal_length": 4.3 / 3.84}),
    (("Parrot", "AnafiAi", PARROT, VISIBLE_SIZE), {"altitude_datum": "ellipsoid", "focal_length": None}),
    (("Teledyne FLIR", "Boson 640", TEAL),
     {"yaw_deg": 90, "pitch_deg": -49, "attitude_error_deg": 2, "height_m": None, "altitude_m": 160,
      "altitude_datum": "geoid", "focal_length": 13.6 / 7.68}),
    (("Teledyne FLIR", "Boson 640", TEAL, THERMAL_SIZE, {FOCAL_MM_TAG: 13.6, ZOOM_TAG: 2.0}),
     {"focal_length": 2 * 13.6 / 7.68}),
    (("DJI", "M3T", DJI_RTK | {"ImageSource": "InfraredCamera"}),
     {"has_rtk_fix": True, "altitude_datum": "ellipsoid", "radial_distortion": -0.33, "position_error_m": 0}),
    (("DJI", "M3T", DJI_RTK | {"RtkFlag": 16, "RtkStdLon": 6.5, "ImageSource": "WideCamera"}, VISIBLE_SIZE),
     {"has_rtk_fix": False, "position_error_m": 6, "radial_distortion": None}),
    (("DJI", "M30T", DJI | {"AltitudeType": "GpsFusionAlt"}), {"has_rtk_fix": False, "altitude_datum": ""}),
    (("DJI", "H30T", {}, THERMAL_SIZE, {EQUIVALENT_MM_TAG: 52}), {"focal_length": 1.539}),
    (("DJI", "H30T", {}, VISIBLE_SIZE, {EQUIVALENT_MM_TAG: 24}), {"focal_length": 0.693}),
]  # fmt: skip


@pytest.mark.parametrize(("arguments", "expected_fields"), PHOTOS)
def test_photo_metadata_gives_expected_capture(arguments, expected_fields):
    capture = read_capture(build_photo(*arguments))
    assert (capture.latitude_deg, capture.longitude_deg) == (10, 20)
    assert {name: getattr(capture, name) for name in expected_fields} == pytest.approx(expected_fields, abs=1e-3)


def test_teal_airframe_roll_moves_a_downward_camera_sideways():
    capture = read_capture(
        build_photo("Teledyne FLIR", "Boson 640", TEAL | {"PlatformPitch": 0, "PlatformRoll": 10, "CameraPitch": -90})
    )
    assert (capture.yaw_deg, capture.pitch_deg) == pytest.approx((0, -80), abs=1e-6)


@pytest.mark.parametrize("subdirectory", ["", "DCIM/100SKYDO"])
def test_skydio_files_are_classified_by_metadata_and_paired_by_number(tmp_path, subdirectory):
    visible = build_photo("Skydio", "X2 Narrow", {"CameraSource": "MAIN_VISIBLE"}, VISIBLE_SIZE)
    thermal = build_photo("Skydio", "X2 Narrow", {"CameraSource": "INFRARED"}, VISIBLE_SIZE)
    write_files(tmp_path / subdirectory, {f"S100001{index}.JPG": (visible, thermal)[index % 2] for index in range(4)})
    for name, (width, height) in (("S1000020.MP4", VISIBLE_SIZE), ("S1000021.MP4", THERMAL_SIZE)):
        with VideoWriter(tmp_path / subdirectory / name, 2) as video:
            video.write(np.full((height, width, 3), 90, np.uint8))
    assert list_filename_pairs(tmp_path) == [
        ("S1000010.JPG", "S1000011.JPG"),
        ("S1000012.JPG", "S1000013.JPG"),
        ("S1000020.MP4", "S1000021.MP4"),
    ]


def test_photo_that_metadata_identifies_as_visible_is_never_searched_as_thermal(tmp_path):
    write_files(tmp_path, {"S1000010.JPG": build_photo("Skydio", "X2", {"CameraSource": "MAIN_VISIBLE"}, VISIBLE_SIZE)})
    assert open_recording([tmp_path]).is_visible_only
    assert open_recording([tmp_path / "S1000010.JPG"]).is_visible_only


@pytest.mark.parametrize(("subdirectory", "make"), [("", ""), ("", "Teledyne FLIR"), ("DCIM/flight", "Teledyne FLIR")])
def test_teal_photos_are_classified_by_name_or_model_and_paired(tmp_path, subdirectory, make):
    visible, thermal = build_photo(make, "Hadron 640R EO", {}, VISIBLE_SIZE), build_photo(make, "Boson 640", {})
    write_files(tmp_path / subdirectory, {"img_eo_00015.jpg": visible, "img_ir_00015.jpg": thermal})
    assert list_filename_pairs(tmp_path) == [("img_eo_00015.jpg", "img_ir_00015.jpg")]


@pytest.mark.parametrize(("latitude_s", "is_adopted"), [(0.1, True), (0.5, False)])
def test_thermal_photo_adopts_the_visible_rtk_fix_unless_the_aircraft_has_moved(tmp_path, latitude_s, is_adopted):
    visible = build_photo("DJI", "M30T", DJI_RTK, VISIBLE_SIZE, latitude_s=latitude_s)
    write_files(tmp_path, {"DJI_0001_W.JPG": visible, "DJI_0001_T.JPG": build_photo("DJI", "M30T", DJI)})
    capture = next(open_recording([tmp_path]).read_pairs()).thermal.capture
    expected = (10 + 0.1 / 3600, 110, "ellipsoid", True) if is_adopted else (10, 126, "", False)
    assert (capture.latitude_deg, capture.altitude_m, capture.altitude_datum, capture.has_rtk_fix) == expected
    assert capture.position_error_m == pytest.approx(1.54 * is_adopted, abs=0.01)


@pytest.mark.parametrize(
    "packet",
    [
        b'<v:Pose v:Yaw="12.5"/>',
        b"<v:Pose><rdf:Description v:Yaw='12.5'/></v:Pose>",
        b'<rdf:RDF xmlns:v="a" xmlns:v="a"><v:Pose>\n <v:Yaw> 12.5 </v:Yaw>\n</v:Pose><v:Truncated>1',
    ],
)
def test_xmp_structure_forms_give_the_same_properties(packet):
    assert parse_xmp_properties(packet) == {"pose/yaw": "12.5"}


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.sampled_from([arguments for arguments, _ in PHOTOS if arguments[2]]), st.data())
def test_arbitrary_xmp_values_give_a_finite_pose_in_range(arguments, data):
    make, model, properties, *other_arguments = arguments
    values = st.floats() | st.sampled_from(["1/0", "0", "", "<![x", "1e999", "</", "&#x;"]) | st.integers(-400, 400)
    changes = data.draw(st.dictionaries(st.sampled_from(list(properties)), values, min_size=1, max_size=3))
    capture = read_capture(build_photo(make, model, properties | changes, *other_arguments))
    assert all(math.isfinite(value) for value in vars(capture).values() if isinstance(value, float))
    assert capture.latitude_deg == 10 and abs(capture.yaw_deg or 0) <= 360 and abs(capture.pitch_deg or 0) <= 180
    assert 0.05 <= (capture.focal_length or 1) <= 1000 and abs(capture.height_m or 0) <= 40_000
