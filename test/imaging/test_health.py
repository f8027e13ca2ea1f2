import cv2
import numpy as np
import pytest

from misfit_ros.frames import CameraState
from misfit_ros.imaging.health import CameraHealth

LIVE, LOST, FROZEN, BLANK = CameraState
RATE_HZ = 10
TEXTURE = cv2.GaussianBlur(np.random.default_rng(0).normal(0, 700, (120, 500)), (0, 0), 6)


def make_noise(index, sigma, shape=(120, 160)):
    return np.random.default_rng(index).normal(0, sigma, shape)


def make_visible(index, x_offset=0, sigma=2, gain=1.0):
    grey = gain * (128 + TEXTURE[:, x_offset : x_offset + 160])
    return (grey[..., None] + make_noise(index, sigma, (120, 160, 3))).clip(0, 255).astype(np.uint8)


def make_thermal(index, x_offset=0, sigma=5, contrast=6):
    return (29000 - contrast * TEXTURE[:, x_offset : x_offset + 160] + make_noise(index, sigma)).astype(np.uint16)


def classify_pairs(pairs):
    """Run CameraHealth over (visible, thermal) pairs at RATE_HZ, and return [visible states, thermal states]."""
    health = CameraHealth()
    states = [health.update_states(*pair, index * 10**9 // RATE_HZ) for index, pair in enumerate(pairs)]
    return [list(camera_states) for camera_states in zip(*states, strict=True)]


def get_stalled_index(index, start=10, end=30):
    """Return the index of the frame that a camera outputs if it repeats frame `start` until frame `end`."""
    return start if start < index < end else index


@pytest.mark.parametrize("speed", [0, 3])
def test_thermal_is_frozen_within_half_a_second_of_shutter_and_recovers(speed):
    visible_states, thermal_states = classify_pairs(
        (make_visible(i, speed * i), make_thermal(get_stalled_index(i), speed * get_stalled_index(i)))
        for i in range(35)
    )
    assert thermal_states == [LIVE] * 14 + [FROZEN] * 16 + [LIVE] * 5
    assert set(visible_states) == {LIVE}


def test_hung_thermal_stays_frozen_in_static_scene_and_without_visible():
    _, thermal_states = classify_pairs(
        (make_visible(i) if i < 70 else None, make_thermal(min(i, 10))) for i in range(80)
    )
    assert set(thermal_states[14:]) == {FROZEN}


def test_camera_hung_from_start_is_frozen_when_other_camera_moves():
    assert set(classify_pairs((make_visible(i, 3 * i), make_thermal(0)) for i in range(20))[1][4:]) == {FROZEN}
    visible_states, thermal_states = classify_pairs((make_visible(0), make_thermal(i, 3 * i)) for i in range(20))
    assert (set(visible_states[4:]), set(thermal_states)) == ({FROZEN}, {LIVE})


def test_repeated_visible_frame_of_static_scene_is_live():
    assert classify_pairs((make_visible(get_stalled_index(i)), make_thermal(i)) for i in range(35)) == [[LIVE] * 35] * 2


def test_noise_free_static_simulation_is_live():
    pairs = ((make_visible(0, 3 * min(i, 10), sigma=0), make_thermal(0, 3 * min(i, 10), sigma=0)) for i in range(60))
    assert classify_pairs(pairs) == [[LIVE] * 60] * 2
    assert classify_pairs((make_visible(i), make_thermal(0, sigma=0)) for i in range(20)) == [[LIVE] * 20] * 2


def test_noise_free_thermal_is_live_after_shutter_timeout():
    _, thermal_states = classify_pairs(
        (make_visible(i, 3 * min(i, 10)), make_thermal(0, 3 * min(i, 10), sigma=0) // 300) for i in range(60)
    )
    assert set(thermal_states[50:]) == {LIVE}


def test_frame_with_one_changed_pixel_is_live():
    frames = [make_thermal(0) for _ in range(20)]
    for index, frame in enumerate(frames):
        frame[1, 1] = index
    assert set(classify_pairs((make_visible(i, 3 * i), frame) for i, frame in enumerate(frames))[1]) == {LIVE}


def test_reused_thermal_frame_is_live():
    health = CameraHealth()
    for index in range(20):
        age = index % 10
        states = health.update_states(
            make_visible(index, 3 * index), make_thermal(index - age), index * 10**8, skew_ns=-age * 10**8
        )
        assert states == (LIVE, LIVE)


def test_uniform_thermal_frame_is_blank_unless_it_contains_a_target():
    sea, low_contrast = make_thermal(3, contrast=0), make_thermal(4, contrast=0)
    sea[50:52, 70:72] += 100
    low_contrast[50:56, 70:74] += 15
    for image, expected_state in ((make_thermal(2, contrast=0), BLANK), (sea, LIVE), (low_contrast, LIVE)):
        assert classify_pairs(
            [(make_visible(0), make_thermal(0)), (make_visible(1), image), (make_visible(2), make_thermal(1))]
        )[1] == [
            LIVE,
            expected_state,
            LIVE,
        ]


@pytest.mark.parametrize(
    "image", [np.zeros((9, 9), np.uint8), np.full((9, 9), 7, np.int32), np.full((9, 9), np.nan, "f4")]
)
def test_constant_thermal_frame_is_blank(image):
    assert classify_pairs([(None, image)]) == [[LOST], [BLANK]]


def test_black_visible_frame_is_blank_but_night_scene_is_live():
    single_light = np.zeros((120, 160, 3), np.uint8)
    single_light[1, 1] = 200
    images = [
        np.zeros_like(single_light),
        np.full_like(single_light, 16),
        make_visible(0, sigma=1, gain=0.03),
        single_light,
    ]
    assert classify_pairs((image, make_thermal(index)) for index, image in enumerate(images))[0] == [
        BLANK,
        BLANK,
        LIVE,
        LIVE,
    ]
