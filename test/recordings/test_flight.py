"""Tests of the synthetic flight against its own ground truth."""

import cv2
import numpy as np
import pytest

from misfit_ros.frames import Camera
from misfit_ros.recordings.flight import Flight, Mount


def test_flight_frames_have_expected_rates_sizes_and_dtypes():
    frames = list(Flight(duration_s=10).frames())
    assert [frame.stamp_ns for frame in frames] == sorted(frame.stamp_ns for frame in frames)
    visible, thermal = ([frame for frame in frames if frame.camera is camera] for camera in Camera)
    assert (len(visible), len(thermal)) == (300, 87)
    assert (visible[5].load().shape, visible[5].load().dtype) == ((480, 640, 3), np.uint8)
    assert (thermal[5].load().shape, thermal[5].load().dtype) == ((256, 320), np.uint16)


@pytest.mark.parametrize("mount", [Mount(), Mount(fov_ratio=1.1, roll_deg=90), Mount(mirrored=True)])
def test_thermal_blobs_match_ground_truth_positions(mount):
    flight = Flight(mount=mount, visible_size=(800, 450))
    celsius = flight.thermal(3.4) / 100 - 273.15
    expected_positions = flight.map_to_thermal(
        [(person.x, person.y) for person in flight.get_people(3.3)], 3.3, thermal_time_s=3.4
    )
    _, _, _, centres = cv2.connectedComponentsWithStats((celsius > 21.5).astype(np.uint8))
    assert len(centres[1:]) == len(expected_positions) == 4
    assert np.linalg.norm(expected_positions[:, None] - centres[1:], axis=2).min(axis=1).max() < 1.5


def test_smoke_occludes_two_people_in_visible_image():
    flight = Flight()
    image, (red_person, *others) = flight.visible(2), flight.get_people(2)
    assert np.abs(image[round(red_person.y), round(red_person.x)] - np.array([205, 48, 40])).max() < 8
    occluded_patches = [
        image[round(p.y) - 6 : round(p.y) + 7, round(p.x) - 6 : round(p.x) + 7] for p in others if p.occluded
    ]
    assert len(occluded_patches) == 2
    assert max(patch.std() for patch in occluded_patches) < 10


def test_static_flight_frames_differ_only_by_noise():
    static, noiseless = Flight(speed=0), Flight(speed=0, noise=0)
    assert np.std(static.visible(0).astype(int) - static.visible(1)) == pytest.approx(1.5 * 2**0.5, rel=0.1)
    assert np.std(static.thermal(0).astype(int) - static.thermal(1)) == pytest.approx(5 * 2**0.5, rel=0.1)
    assert np.array_equal(noiseless.visible(0), noiseless.visible(5))
    assert np.array_equal(static.thermal(1), Flight(speed=0).thermal(1))
