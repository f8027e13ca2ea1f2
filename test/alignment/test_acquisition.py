"""Tests of the first lock, without a prior warp."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from misfit_ros.frames import Camera
from misfit_ros.recordings.flight import Flight, Mount

CORNERS = np.array([(-0.5, -0.5), (639.5, -0.5), (639.5, 479.5), (-0.5, 479.5)])
BARREL_DISTORTION = [-0.3, 0.1, 0.001, -0.001, 0]


def build_camera_matrix(focal_px, size):
    return np.array([[focal_px, 0, (size[0] - 1) / 2], [0, focal_px, (size[1] - 1) / 2], [0, 0, 1]])


def set_camera_info(aligner, camera, size, focal_px, d=(), model="plumb_bob"):
    aligner.set_camera_info(camera, size, build_camera_matrix(focal_px, size).ravel(), d, model)


@pytest.mark.parametrize(
    ("mount", "visible_size", "thermal_size"),
    [
        (Mount(), (640, 480), (320, 256)),
        (Mount(fov_ratio=0.3), (1280, 720), (160, 120)),
        (Mount(fov_ratio=2), (640, 480), (640, 512)),
        (Mount(fov_ratio=1, offset=(0.2, 0), roll_deg=-10), (640, 480), (160, 120)),
        (Mount(fov_ratio=0.6, offset=(-0.2, 0.15), roll_deg=10), (640, 480), (320, 256)),
        (Mount(fov_ratio=1.3, offset=(0, -0.11)), (1920, 1080), (256, 192)),
        (Mount(fov_ratio=0.5), (481, 639), (384, 288)),
    ],
)
def test_aligner_locks_on_one_pair_for_supported_mounts(make_harness, mount, visible_size, thermal_size):
    harness = make_harness(Flight(mount=mount, visible_size=visible_size, thermal_size=thermal_size))
    alignment = harness.align_next_pair()
    assert (alignment.state, alignment.locked) == ("tracking", True)
    assert alignment.confidence >= 0.5
    assert harness.compute_error_px(alignment) < 1
    points = harness.sample_overlap_points()
    assert np.allclose(alignment.to_visible(alignment.to_thermal(points)), points, atol=0.01)


def test_aligner_locks_on_black_hot_thermal(make_harness):
    harness = make_harness()
    assert harness.compute_error_px(harness.align_next_pair(lambda visible, thermal: (visible, 255 - thermal))) < 1


@pytest.mark.parametrize(("rotate_deg", "mirror"), [(90, False), (180, False), (270, False), (0, True), (90, True)])
def test_aligner_applies_rotation_and_mirror_settings(make_harness, rotate_deg, mirror):
    def apply_mounting(image):
        """Apply the inverse of the settings, which mirror the image and then rotate it clockwise."""
        rotated = np.rot90(image, rotate_deg // 90)
        return np.ascontiguousarray(rotated[:, ::-1] if mirror else rotated)

    harness = make_harness(rotate_deg=rotate_deg, mirror=mirror)
    alignment = harness.align_next_pair(lambda visible, thermal: (visible, apply_mounting(thermal)))
    upright_positions = apply_mounting(np.dstack(np.meshgrid(np.arange(320.0), np.arange(256.0))))
    x, y = alignment.to_thermal(harness.sample_overlap_points()).round().astype(int).T
    assert alignment.locked
    assert np.abs(upright_positions[y, x] - harness.flight.map_to_thermal(harness.sample_overlap_points())).max() < 2


def test_aligner_does_not_lock_on_undeclared_mirroring(make_harness):
    assert not make_harness(Flight(mount=Mount(mirrored=True))).align_next_pair().locked


def test_aligner_does_not_lock_on_unrelated_streams(make_harness):
    harness, other_harness = make_harness(), make_harness(Flight(seed=7, mount=Mount(offset=(0.1, 0.5), roll_deg=140)))

    def replace_thermal(visible, _):
        other_harness.time_s += 0.1
        return visible, other_harness.render_pair()[1]

    alignments = harness.run_for(4, replace_thermal)
    assert {(alignment.state, alignment.confidence) for alignment in alignments} == {("searching", 0)}


@pytest.mark.parametrize("level", [0, 255, "noise"])
def test_aligner_stretches_thermal_over_visible_while_searching(make_harness, level):
    noise = np.random.default_rng(0).integers(0, 256, (256, 320), np.uint8)
    alignment = make_harness().align_next_pair(
        lambda visible, _: (visible, noise if level == "noise" else np.full_like(noise, level))
    )
    assert (alignment.state, alignment.locked, alignment.confidence) == ("searching", False, 0)
    assert np.allclose(alignment.to_thermal(CORNERS), [(-0.5, -0.5), (319.5, -0.5), (319.5, 255.5), (-0.5, 255.5)])


@pytest.mark.parametrize("size", [(1, 1), (8, 8), (32, 32), (128, 32), (640, 2), (33, 130)])
def test_aligner_returns_finite_warp_for_tiny_and_narrow_images(make_harness, size):
    both_resized = make_harness().run_for(0.3, lambda *pair: [cv2.resize(image, size) for image in pair])
    thermal = make_harness().run_for(0.3, lambda visible, thermal: (visible, cv2.resize(thermal, size)))
    assert all(np.isfinite(alignment.to_thermal(CORNERS)).all() for alignment in both_resized + thermal)


def test_off_mode_stretches_thermal_over_visible(make_harness):
    alignment = make_harness(mode="off").align_next_pair()
    assert (alignment.state, alignment.locked) == ("off", False)
    assert np.allclose(alignment.to_thermal(CORNERS[[0, 2]]), [(-0.5, -0.5), (319.5, 255.5)])


def test_off_mode_applies_rotation_setting(make_harness):
    alignment = make_harness(mode="off", rotate_deg=90).align_next_pair()
    assert np.allclose(alignment.to_thermal(CORNERS[[0, 2]]), [(-0.5, 255.5), (319.5, -0.5)])


def test_focal_lengths_extend_the_scale_search_range(make_harness):
    harness = make_harness(Flight(mount=Mount(fov_ratio=0.22, offset=(0.1, -0.1)), visible_size=(1280, 960)))
    set_camera_info(harness.aligner, Camera.VISIBLE, (1280, 960), 1000)
    set_camera_info(harness.aligner, Camera.THERMAL, (320, 256), 250 / 0.22)
    alignment = harness.align_next_pair()
    assert alignment.locked
    assert harness.compute_error_px(alignment) < 2


@pytest.mark.parametrize("camera_info_delay_s", [0, 0.3])
def test_camera_info_removes_lens_distortion(make_harness, camera_info_delay_s):
    harness, k, d = make_harness(), build_camera_matrix(300, (320, 256)), np.array(BARREL_DISTORTION)
    pixels = np.dstack(np.meshgrid(np.arange(320.0), np.arange(256.0))).reshape(-1, 1, 2)
    source_positions = cv2.undistortPoints(pixels, k, d, P=k).reshape(256, 320, 2).astype(np.float32)

    def distort_thermal(visible, thermal):
        return visible, cv2.remap(thermal, source_positions, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)

    def map_to_distorted_thermal(points):
        rays = cv2.convertPointsToHomogeneous(harness.flight.map_to_thermal(points))[:, 0] @ np.linalg.inv(k).T
        return cv2.projectPoints(rays, np.zeros(3), np.zeros(3), k, d)[0][:, 0]

    harness.run_for(camera_info_delay_s, distort_thermal)
    set_camera_info(harness.aligner, Camera.THERMAL, (320, 256), 300, BARREL_DISTORTION)
    alignment = harness.run_for(0.1 + 10 * camera_info_delay_s, distort_thermal)[-1]
    assert harness.compute_error_px(alignment, map_to_distorted_thermal) < 0.7
    assert harness.compute_error_px(replace(alignment, lenses=alignment.lenses[:1] * 2), map_to_distorted_thermal) > 2


@pytest.mark.parametrize(
    ("size", "focal_px", "d", "model", "expected_message"),
    [
        ((320, 256), 1500, (), "plumb_bob", ""),  # CameraInfo of a different lens
        ((160, 90), 200, BARREL_DISTORTION, "plumb_bob", ""),  # CameraInfo of a different sensor crop
        ((320, 256), 1, (), "plumb_bob", "does not describe"),
        ((320, 256), float("nan"), (), "plumb_bob", "finite"),
        ((320, 256), 300, [-9, 0, 0, 0, 0], "plumb_bob", "not invertible"),
        ((320, 256), 300, [0.5], "double_sphere", "not supported"),
    ],
)
def test_aligner_locks_despite_wrong_camera_info(make_harness, caplog, size, focal_px, d, model, expected_message):
    harness = make_harness()
    set_camera_info(harness.aligner, Camera.VISIBLE, (640, 480), 500)
    set_camera_info(harness.aligner, Camera.THERMAL, size, focal_px, d, model)
    assert harness.compute_error_px(harness.align_next_pair()) < 1
    assert expected_message in caplog.text


def test_uncalibrated_camera_info_is_ignored_without_warning(make_harness, caplog):
    harness = make_harness()
    harness.aligner.set_camera_info(Camera.THERMAL, (0, 0), [0] * 9, [], "")
    assert harness.compute_error_px(harness.align_next_pair()) < 1
    assert not caplog.text
