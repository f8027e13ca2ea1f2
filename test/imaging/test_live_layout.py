"""Tests of side-by-side detection while a live stream's view changes."""

import cv2
import numpy as np
import pytest
from stream_server import VIEWS, render_camera, render_view

from misfit_ros.frames import Camera
from misfit_ros.imaging.live_layout import LayoutTracker
from misfit_ros.imaging.split_screen import detect_split_screen

PERIOD_NS = 100_000_000


def split_frames(frames, split="auto"):
    """Return the camera images of each of `frames`, and assert that each is returned once, in order."""
    tracker = LayoutTracker(split)
    results = [result for index, frame in enumerate(frames) for result in tracker.split_frame(index * PERIOD_NS, frame)]
    assert [stamp_ns for stamp_ns, _ in results] == [index * PERIOD_NS for index in range(len(frames))]
    return [images for _, images in results]


def remove_colour(image):
    return cv2.merge([image[..., 1]] * 3)


@pytest.mark.parametrize(
    ("split", "views"),
    [("auto", "both thermal swapped visible both"), ("left", "thermal both visible"), ("right", "swapped thermal")],
)
def test_every_frame_goes_to_the_right_cameras_across_view_switches(split, views):
    names = [name for name in views.split() for _ in range(4)]
    for name, images in zip(names, split_frames(list(map(render_view, names)), split), strict=True):
        assert tuple(images) == VIEWS[name]
        for camera, image in images.items():
            np.testing.assert_array_equal(image, render_camera(camera))


def test_swapped_halves_are_detected_within_twenty_frames():
    results = split_frames([render_view("both")] + [render_view("swapped")] * 23)
    assert [tuple(images) for images in results[20:]] == [VIEWS["swapped"]] * 4


def test_size_change_takes_effect_at_once_and_keeps_buffered_frames():
    frames = [render_view("both"), np.zeros((360, 640, 3), np.uint8), render_view("swapped")[::2, ::2]]
    first, _, last = split_frames(frames)
    assert first[Camera.THERMAL].shape == (256, 320, 3)
    np.testing.assert_array_equal(last[Camera.THERMAL], render_camera(Camera.THERMAL)[::2, ::2])


def test_two_grey_halves_keep_the_known_side_and_are_otherwise_searched_whole(caplog):
    night_frames = [remove_colour(render_view("swapped"))] * 21
    for frames, split in (([render_view("swapped"), *night_frames], "auto"), (night_frames, "right")):
        np.testing.assert_array_equal(split_frames(frames, split)[-1][Camera.THERMAL], render_camera(Camera.THERMAL))
    assert "ambiguous" not in caplog.text
    assert {camera: image.shape for camera, image in split_frames(night_frames)[-1].items()} == {
        Camera.THERMAL: (256, 640, 3)
    }
    assert caplog.text.count("set split to left, right or none") == 1


def test_split_none_keeps_the_frame_whole():
    assert [image.shape for image in split_frames([render_view("both")], "none")[0].values()] == [(256, 640, 3)]


def test_person_on_black_water_is_never_cropped_or_split_off():
    frames = np.zeros((16, 360, 640, 3), np.uint8)
    for index, column in enumerate([150] * 4 + [314] * 4 + [500] * 4 + [2] * 4):
        frames[index, 170:200, column : column + 6] = 255
    frames[:, 20:24, 160:164] = 255
    for frame, images in zip(frames, split_frames(frames, "left"), strict=True):
        assert list(images) == [Camera.THERMAL] and images[Camera.THERMAL].sum() == frame.sum()


def test_dark_scene_does_not_shrink_the_crop():
    dark_frame = render_view("both")
    dark_frame[:100, 320:] = dark_frame[-100:, 320:] = 0
    assert split_frames([render_view("both"), dark_frame])[1][Camera.VISIBLE].shape == (256, 320, 3)


def test_crosshair_on_flat_water_is_not_a_seam():
    frame = np.full((360, 640, 3), 60, np.uint8)
    frame[150:210, 319:321] = 255
    assert detect_split_screen([frame], "auto", is_screen_recording=True) is None


def test_colours_reveal_a_seam_that_is_weaker_than_an_edge_in_the_scene():
    frame = render_view("both")
    frame[52:-52, 100:110] = 255
    frame[52:-52, 110:120] = 25
    visible_crop, thermal_crop = detect_split_screen([frame], "auto", is_screen_recording=False)
    assert (thermal_crop[1], visible_crop[1]) == (slice(0, 320), slice(320, 640))
