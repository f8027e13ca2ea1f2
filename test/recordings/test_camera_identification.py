"""Tests that photos and videos with no telling name or metadata are assigned to the right camera."""

import cv2
import numpy as np
import pytest
from PIL import Image

from misfit_ros.errors import RecordingError
from misfit_ros.frames import Camera
from misfit_ros.imaging.palettes import identify_camera_by_colour
from misfit_ros.recordings import open_recording
from misfit_ros.recordings.flight import Flight
from misfit_ros.recordings.videos.writer import VideoWriter

SIZE = (480, 270)
FLIGHT = Flight(visible_size=SIZE, thermal_size=SIZE)
VISIBLE_IMAGE = FLIGHT.visible(0)
GREY_IMAGE = cv2.merge(
    [cv2.equalizeHist(cv2.normalize(FLIGHT.thermal(0), None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U))] * 3
)
DARK_IRON_LUT = cv2.resize(np.uint8([[(0, 0, 0), (20, 0, 80), (80, 0, 120)]]), (256, 1))[0]
IMAGES = {
    "colour": (VISIBLE_IMAGE, Camera.VISIBLE),
    "sea": ((GREY_IMAGE * [0.9, 0.6, 0.4] + [20, 90, 140]).astype(np.uint8), Camera.VISIBLE),
    "grey": (GREY_IMAGE, Camera.THERMAL),
    "isotherm": (np.where(GREY_IMAGE > 200, np.uint8([230, 40, 20]), GREY_IMAGE), Camera.THERMAL),
    "inferno": (cv2.applyColorMap(GREY_IMAGE, cv2.COLORMAP_INFERNO)[..., ::-1].copy(), Camera.THERMAL),
    "dark iron": (DARK_IRON_LUT[GREY_IMAGE[..., 0]], Camera.THERMAL),
    "jet": (cv2.applyColorMap(GREY_IMAGE, cv2.COLORMAP_JET)[..., ::-1].copy(), Camera.THERMAL),
}


def write_image(path, image):
    """Write `image` as a photo, or as a video of one frame, according to the suffix of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".MP4":
        with VideoWriter(path, 5) as video:
            video.write(image)
    else:
        Image.fromarray(image).save(path, quality=85)


@pytest.mark.parametrize("suffix", [".JPG", ".MP4"])
@pytest.mark.parametrize("name", IMAGES)
def test_unnamed_file_is_read_as_camera_that_its_colours_indicate(tmp_path, name, suffix):
    image, expected_camera = IMAGES[name]
    write_image(path := tmp_path / f"DCIM/100MEDIA/DJI_0001{suffix}", image)
    for input_path in (tmp_path, path):
        (pair,) = (recording := open_recording([input_path])).read_pairs()
        assert recording.cameras == {pair.reference_frame.camera} == {expected_camera}
        assert pair.is_visible_only == (expected_camera is Camera.VISIBLE)
        assert pair.reference_frame.load().ndim == (3 if expected_camera is Camera.VISIBLE else 2)


@pytest.mark.parametrize("suffix", [".JPG", ".MP4"])
def test_inputs_in_swapped_order_are_rejected(tmp_path, suffix):
    paths = [tmp_path / f"{name}{suffix}" for name in "ab"]
    for path, image in zip(paths, (VISIBLE_IMAGE, GREY_IMAGE), strict=True):
        write_image(path, image)
    assert open_recording(paths).cameras == set(Camera)
    with pytest.raises(RecordingError, match="give the visible input first"):
        open_recording(paths[::-1])


def test_alternating_photos_of_one_size_are_separated_by_camera(tmp_path):
    for index in range(24):
        write_image(tmp_path / f"IMG_{index}.JPG", (VISIBLE_IMAGE, GREY_IMAGE)[index % 2][:90, :160].copy())
    assert {frame.file: frame.camera for frame in open_recording([tmp_path]).read_frames()} == {
        f"IMG_{index}.JPG": list(Camera)[index % 2] for index in range(24)
    }


def test_grey_photo_is_visible_if_too_large_for_thermal_sensor_or_in_visible_directory(tmp_path):
    write_image(tmp_path / "snow/1.JPG", cv2.resize(GREY_IMAGE, (2720, 1530)))
    write_image(tmp_path / "rgb/1.JPG", GREY_IMAGE)
    frames = list(open_recording([tmp_path]).read_frames())
    assert [(frame.camera, frame.name) for frame in frames] == [(Camera.VISIBLE, "rgb_1"), (Camera.VISIBLE, "snow_1")]


def test_real_images_are_identified_by_colour(data):
    visible_paths = [min((data / f"wisard_{name}/visible").iterdir()) for name in ("rock", "trail", "forest")]
    thermal_paths = [*(data / "camera_files/dji").iterdir(), *(data / "flir_adas_falsecolour/thermal").iterdir()]
    for paths, camera in ((visible_paths, Camera.VISIBLE), (thermal_paths, Camera.THERMAL)):
        assert {identify_camera_by_colour(np.asarray(Image.open(path).convert("RGB"))) for path in paths} == {camera}
