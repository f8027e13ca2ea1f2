import logging
from pathlib import Path

import cv2
import numpy as np
import pytest

from misfit_ros.errors import ImageError
from misfit_ros.imaging.thermal import (
    convert_to_celsius,
    convert_to_grey,
    crop_telemetry_rows,
    warn_on_settings_mismatch,
)
from misfit_ros.imaging.tone_mapping import ToneMapper
from misfit_ros.settings.files import load_settings
from misfit_ros.settings.thermal import ThermalSettings

PRESETS = Path(__file__).parents[2] / "config/cameras"
FRAME_NS = 33_333_333
TERRAIN = cv2.GaussianBlur(np.random.default_rng(0).normal(size=(256, 320)), (0, 0), 6)
TERRAIN /= TERRAIN.std()
PERSON, SURROUNDINGS, BACKGROUND = np.s_[200:204, 250:253], np.s_[190:214, 240:263], np.s_[140:, :200]


def make_scene(seed=0, terrain_sigma_k=2.0, person_k=8.0):
    """Return a uint16 image in centikelvin: terrain, a person `person_k` warmer, and 0.05 K of noise."""
    kelvin = 288 + terrain_sigma_k * TERRAIN + np.random.default_rng(seed).normal(0, 0.05, TERRAIN.shape)
    kelvin[PERSON] += person_k
    return (100 * kelvin).astype(np.uint16)


def tone_map_sequence(*images):
    """Pass `images` through one ToneMapper at 30 Hz, and return the results as float arrays."""
    mapper = ToneMapper()
    return [mapper.map_image(image, index * FRAME_NS).astype(float) for index, image in enumerate(images)]


def measure_person_contrast(grey):
    """Return the person's mean grey level minus the median of their surroundings."""
    return grey[PERSON].mean() - np.median(grey[SURROUNDINGS])


def test_mapper_stretches_terrain_and_leaves_headroom_for_hot_objects():
    (grey,) = tone_map_sequence(make_scene())
    low, high = np.percentile(grey, (2, 98))
    assert low < 25
    assert 140 < high < 200
    levels = [tone_map_sequence(make_scene(person_k=kelvin))[0][PERSON].mean() for kelvin in (4, 8, 12, 20)]
    assert np.all(np.diff(levels) > 5)


def test_mapper_does_not_flicker_on_static_scene():
    means = [grey.mean() for grey in tone_map_sequence(*map(make_scene, range(30)))]
    assert np.abs(np.diff(means)).max() < 0.1


@pytest.mark.parametrize("fraction", [0.001, 0.03, 0.2, 0.45])
def test_mapper_preserves_background_and_person_contrast_near_fire(fraction):
    fire_scene = make_scene()
    fire = fire_scene.reshape(-1)[: int(fraction * fire_scene.size)]
    fire[:] = np.random.default_rng(1).uniform(45000, 65535, fire.size)
    before, *during, after = tone_map_sequence(make_scene(), *[fire_scene] * 30, make_scene())
    for grey in (*during, after):
        assert np.abs(grey - before)[BACKGROUND].mean() < 8
    (settled,) = tone_map_sequence(fire_scene)
    assert settled[BACKGROUND].std() > 0.7 * before[BACKGROUND].std()
    assert measure_person_contrast(settled) > 0.7 * measure_person_contrast(before) > 50
    assert settled.reshape(-1)[: fire.size].min() > settled[PERSON].max()


@pytest.mark.parametrize("fraction", [0.55, 0.7, 0.8, 0.9])
def test_mapper_preserves_person_contrast_when_fire_dominates_frame(fraction):
    fire_scene, columns = np.roll(make_scene(), 52, axis=1), int(fraction * 320)
    fire_scene[:, :columns] = (52000 + 4000 * TERRAIN[:, :columns]).clip(0, 65535)
    assert measure_person_contrast(np.roll(tone_map_sequence(fire_scene)[0], -52, axis=1)) > 45


@pytest.mark.parametrize("fraction", [0.3, 0.7])
@pytest.mark.parametrize("offset_k", [-40, 25])
def test_mapper_preserves_person_contrast_in_bimodal_scene(fraction, offset_k):
    image = make_scene().astype(np.int32)
    image[: int(fraction * 256)] += 100 * offset_k
    assert measure_person_contrast(tone_map_sequence(image.astype(np.uint16))[0]) > 30


def test_mapper_ignores_stuck_pixels():
    with_stuck_pixels = make_scene()
    with_stuck_pixels[0, 0], with_stuck_pixels[10, 10] = 0, 65535
    assert np.abs(tone_map_sequence(with_stuck_pixels)[0] - tone_map_sequence(make_scene())[0])[11:].max() <= 1


@pytest.mark.parametrize("terrain_sigma_k", [0, 0.05])
def test_mapper_limits_noise_gain_on_uniform_scene(terrain_sigma_k):
    first, second = tone_map_sequence(make_scene(1, terrain_sigma_k, 2), make_scene(2, terrain_sigma_k, 2))
    assert (first - second).std() / np.sqrt(2) < 2
    assert measure_person_contrast(first) > 40


def test_mapper_shows_single_object_in_noise_free_image():
    image = np.full(TERRAIN.shape, 28815, np.uint16)
    image[PERSON] = 31000
    assert measure_person_contrast(tone_map_sequence(image)[0]) > 150


def test_mapper_follows_large_step_immediately_and_small_step_slowly():
    before, stepped = tone_map_sequence(make_scene(), make_scene() + 3000)
    assert np.median(np.abs(stepped - before)) <= 31
    assert measure_person_contrast(stepped) > 15
    greys = tone_map_sequence(make_scene(), *[make_scene() + 50] * 200)
    assert greys[1].mean() - greys[0].mean() > 5
    assert greys[-1].mean() == pytest.approx(greys[0].mean(), abs=1)


@pytest.mark.parametrize(
    "convert",
    [
        lambda counts: (counts / 100 - 273.15).astype(np.float32),
        lambda counts: (counts / 100).astype(np.float32),
        lambda counts: (counts - 29000.0).astype(np.int16),
        lambda counts: counts.astype(np.int32) * 10,
        lambda counts: counts - 22000,
    ],
)
def test_mapper_is_invariant_to_units_and_dtype(convert):
    assert np.abs(tone_map_sequence(convert(make_scene()))[0] - tone_map_sequence(make_scene())[0]).max() <= 1


def test_mapper_renders_nan_black_and_ignores_non_finite_pixels():
    clean = make_scene().astype(np.float32)
    with_non_finite = clean.copy()
    with_non_finite[::2, :100], with_non_finite[1, :3] = np.nan, (np.inf, -np.inf, 3e38)
    (grey,) = tone_map_sequence(with_non_finite)
    assert not grey[::2, :100].any()
    assert np.abs(grey - tone_map_sequence(clean)[0])[:, 100:].mean() < 6
    assert not tone_map_sequence(np.full((4, 4), np.nan, np.float32))[0].any()


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (2, 2)])
def test_mapper_accepts_tiny_images(shape):
    assert tone_map_sequence(*[np.full(shape, 65535, np.uint16)] * 2)[1].shape == shape


def test_fixed_range_is_linear_in_counts_or_celsius():
    image = np.array([[27315, 28315, 28715, 29315, 60000]], np.uint16)
    counts = ThermalSettings(range="fixed", range_min=28315, range_max=29315)
    celsius = ThermalSettings(
        range="fixed", range_min=10, range_max=20, celsius_per_count=0.01, celsius_at_zero=-273.15
    )
    for settings in (counts, celsius):
        assert convert_to_grey(image, settings, ToneMapper(), 0).tolist() == [[0, 0, 102, 255, 255]]


def test_hold_range_keeps_previous_tone_curve():
    mapper, hold = ToneMapper(), ThermalSettings(range="hold")
    before = convert_to_grey(make_scene(), ThermalSettings(), mapper, 0)
    assert convert_to_grey(make_scene() + 3000, hold, mapper, 10**10).min() > 230
    assert np.array_equal(convert_to_grey(make_scene(), hold, mapper, 2 * 10**10), before)


@pytest.mark.parametrize(
    "image", [make_scene(), make_scene().astype(np.float32), (make_scene() // 8 - 3500).astype(np.uint8)]
)
def test_convert_to_grey_inverts_black_hot_input(image):
    inverted = 255 - image if image.dtype == np.uint8 else 60000 - image
    grey = convert_to_grey(inverted, ThermalSettings(polarity="black_hot"), ToneMapper(), 0)
    assert cv2.norm(grey, convert_to_grey(image, ThermalSettings(), ToneMapper(), 0), cv2.NORM_INF) <= 1


def test_telemetry_rows_are_reported_and_cropped(caplog):
    image = np.full((122, 160), 30000, np.uint16)
    image[120:] = 58744
    settings = load_settings([PRESETS / "lepton_telemetry.yaml"]).thermal
    with caplog.at_level(logging.WARNING):
        warn_on_settings_mismatch(crop_telemetry_rows(image, settings), settings)
        assert not caplog.records
        warn_on_settings_mismatch(image, ThermalSettings())
    assert "2 rows are probably telemetry" in caplog.text
    assert np.array_equal(crop_telemetry_rows(image, settings), image[:120])
    with pytest.raises(ImageError, match="remove all 2 rows"):
        crop_telemetry_rows(image[:2], settings)


COUNTS_AT_30_CELSIUS = {
    **dict.fromkeys(("boson_radiometric", "lepton", "lepton_telemetry", "gazebo"), 30315),
    "optris": 1300,
    "seek_fixed_point": 4480,
    "topdon": 19402,
    "celsius": 30,
}


@pytest.mark.parametrize("preset", sorted(PRESETS.iterdir()), ids=lambda path: path.stem)
def test_presets_give_temperatures_only_where_units_are_known(preset):
    settings = load_settings([preset]).thermal
    celsius = convert_to_celsius(np.array([[COUNTS_AT_30_CELSIUS.get(preset.stem, 1)]], np.uint16), settings)
    assert celsius == (pytest.approx(30, abs=0.01) if preset.stem in COUNTS_AT_30_CELSIUS else None)
    assert convert_to_celsius(np.array([[118]], np.uint8), settings) is None


def read_thermal_images(directory):
    return [cv2.imread(str(path), cv2.IMREAD_UNCHANGED) for path in sorted((directory / "thermal").iterdir())]


def test_mapper_uses_output_range_without_clipping_on_real_frames(data):
    for image in read_thermal_images(data / "flir_adas_16bit") + read_thermal_images(data / "flirpy_radiometric"):
        (grey,) = tone_map_sequence(image)
        assert np.ptp(np.percentile(grey, (2, 98))) > 120
        assert np.mean(grey == 255) < 0.002
    means = [grey.mean() for grey in tone_map_sequence(*read_thermal_images(data / "fieldscale_14bit_video"))]
    assert np.abs(np.diff(means)).max() < 0.5
