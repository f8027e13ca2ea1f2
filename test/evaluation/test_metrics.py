"""Tests of the fusion quality metrics against analytically known values."""

import math

import cv2
import numpy as np
import pytest

from misfit_ros.evaluation import metrics

NOISE, OTHER_NOISE = np.random.default_rng(0).integers(0, 256, (2, 256, 256), np.uint8)
TEXTURE = 2 * cv2.normalize(cv2.GaussianBlur(NOISE, (0, 0), 1.5), None, 10, 110, cv2.NORM_MINMAX)
FLAT = np.full_like(NOISE, 200)
RAMP = np.tile(np.arange(256, dtype=np.uint8), (256, 1))


def test_mse_and_psnr_match_known_values():
    assert metrics.compute_mse(FLAT, FLAT + 10) == metrics.compute_mse(FLAT + 10, FLAT) == pytest.approx(100)
    assert metrics.compute_psnr(FLAT, FLAT + 10) == pytest.approx(28.1308, abs=1e-4)
    assert metrics.compute_psnr(FLAT, FLAT) == pytest.approx(96.2956, abs=1e-4)


def test_uqi_matches_its_definition():
    assert metrics.compute_uqi(TEXTURE, TEXTURE) == metrics.compute_uqi(FLAT, FLAT) == 1
    # Halving the image gives a luminance term of 0.8 and a contrast term of 0.8.
    assert metrics.compute_uqi(TEXTURE, TEXTURE // 2) == pytest.approx(0.8 * 0.8)
    assert metrics.compute_uqi(FLAT, FLAT // 2) == pytest.approx(0.8)
    assert metrics.compute_uqi(NOISE, OTHER_NOISE) == pytest.approx(0, abs=0.01)
    x, y = NOISE[:8, :8], TEXTURE[:8, :8]
    (var_x, covariance), (_, var_y) = np.cov(x.ravel(), y.ravel())
    expected = 4 * covariance * x.mean() * y.mean() / (var_x + var_y) / (x.mean() ** 2 + y.mean() ** 2)
    assert metrics.compute_uqi(x, y) == pytest.approx(expected)


def test_ms_ssim_matches_known_values():
    assert metrics.compute_ms_ssim(TEXTURE, TEXTURE) == pytest.approx(1)
    # For constant images, MS-SSIM reduces to the coarsest scale's luminance term raised to that scale's weight.
    assert metrics.compute_ms_ssim(FLAT, FLAT // 2) == pytest.approx(0.8**0.1333, abs=1e-3)
    assert metrics.compute_ms_ssim(NOISE, OTHER_NOISE) < 0.2


def test_entropy_and_mutual_information_match_known_values():
    assert [metrics.compute_entropy(image) for image in (FLAT, RAMP // 64, RAMP)] == pytest.approx([0, 2, 8])
    assert metrics.compute_mutual_information(RAMP, 255 - RAMP) == pytest.approx(8)
    assert metrics.compute_mutual_information(RAMP, RAMP.T.copy()) == pytest.approx(0)
    assert metrics.compute_normalised_mutual_information(RAMP, RAMP // 64) == pytest.approx(2 * 2 / (8 + 2))


def test_vif_rises_with_contrast_and_is_not_symmetric():
    assert metrics.compute_vif(TEXTURE, TEXTURE) == pytest.approx(1, abs=1e-3)
    assert metrics.compute_vif(TEXTURE, FLAT) == pytest.approx(0, abs=1e-3)
    assert metrics.compute_vif(TEXTURE, TEXTURE // 2) < 0.8 < 1.2 < metrics.compute_vif(TEXTURE // 2, TEXTURE)


def test_qabf_matches_known_values():
    expected_maximum = 0.9994 / (1 + math.exp(-7.5)) * 0.9879 / (1 + math.exp(-4.4))
    assert metrics.compute_qabf(TEXTURE, TEXTURE, TEXTURE) == pytest.approx(expected_maximum, abs=1e-5)
    expected_at_half_strength = 0.9994 / 2 * 0.9879 / (1 + math.exp(-4.4))
    assert metrics.compute_qabf(TEXTURE, 0 * FLAT, TEXTURE // 2) == pytest.approx(expected_at_half_strength, abs=1e-4)
    assert metrics.compute_qabf(TEXTURE, NOISE, 0 * FLAT) < 0.001


def test_undefined_metrics_are_nan():
    small_image_metrics = metrics.compute_fusion_metrics(*[TEXTURE[:7, :7]] * 3)
    assert {name.split("_")[0] for name, value in small_image_metrics.items() if math.isnan(value)} == {
        "uqi",
        "ms",
        "vif",
    }
    assert math.isnan(metrics.compute_qabf(*[0 * FLAT] * 3))
