import numpy as np
import pytest

from misfit_ros.detection.highlights import linearize_highlights

GROUND = np.tile(np.arange(20.0, 120), (64, 1))


def render_scene(*warm_values):
    """Return a tone-mapped and a raw gradient image. The tone curve has slope 1 up to 150, and 0.1 above it."""
    thermal = GROUND.copy()
    thermal[1, 1 : 1 + len(warm_values)] = warm_values
    return np.minimum(thermal, 135 + thermal / 10).clip(0, 255).round().astype(np.uint8), thermal


@pytest.mark.parametrize(
    "encode",
    [lambda t: (7 * t + 900).astype(np.uint16), lambda t: (9000 - t).astype(np.uint16), lambda t: np.float32(t / 50)],
    ids=["counts", "black-hot", "float"],
)
def test_linearization_restores_contrast_between_person_and_boulder(encode):
    grey, thermal = render_scene(180, 250)
    assert grey[1, 1:3].tolist() == [153, 160]
    assert linearize_highlights(grey, encode(thermal)) == pytest.approx(thermal, abs=1)


def test_fire_reduces_scene_contrast_by_at_most_a_third():
    grey, thermal = render_scene(60000)
    assert linearize_highlights(grey, thermal.astype(np.uint16))[2:] == pytest.approx(GROUND[2:] * 2 / 3, abs=1)


def test_nan_pixels_keep_their_grey_level():
    grey, thermal = render_scene(250)
    grey[8:24], thermal[8:24] = 0, np.nan
    assert linearize_highlights(grey, np.float32(thermal)) == pytest.approx(np.nan_to_num(thermal), abs=1)


@pytest.mark.parametrize("thermal", [np.uint8(GROUND), np.float32(GROUND * np.nan), np.uint16(GROUND * 0)])
def test_8_bit_and_empty_images_are_unchanged(thermal):
    grey = np.uint8(GROUND)
    assert linearize_highlights(grey, thermal) is grey
