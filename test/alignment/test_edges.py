"""Tests of greyscale downsampling and edge fields."""

import cv2
import numpy as np
import pytest

from misfit_ros.alignment.edges import EdgePyramid, SamplingGrid
from misfit_ros.alignment.geometry import Box
from misfit_ros.alignment.kernels import downsample_to_grey
from misfit_ros.alignment.lens import PINHOLE


@pytest.mark.parametrize("factor", [1, 2, 3, 4, 5, 6, 7, 17])
@pytest.mark.parametrize("channel_count", [1, 3])
def test_downsample_to_grey_samples_symmetrically_about_block_centres(factor, channel_count):
    y, x = np.mgrid[:103, :121]
    rows = np.repeat(x + y + 30, channel_count, axis=1).astype(np.uint8)
    centres = np.arange(6) * factor + (factor - 1) / 2
    expected = centres[1:6] + centres[2:5, None] + 30
    assert np.allclose(downsample_to_grey(rows, channel_count, factor, (1, 2, 6, 5)), expected, atol=1e-3)


def test_downsample_to_grey_uses_luma_weights():
    image = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
    grey = downsample_to_grey(image.reshape(20, -1), 3, 1, (0, 0, 30, 20))
    assert np.abs(grey - cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)).max() < 1


def test_edge_field_is_invariant_to_polarity_and_cropping_and_zero_outside_image(make_harness):
    image = make_harness().flight.visible(0)
    grid = SamplingGrid.from_box(Box(0.3, 0, 0.6, 0.4), 3 / 640, 16)
    field = EdgePyramid(image, PINHOLE, grid.pitch).sample_edge_field(grid)
    assert np.abs(field[..., :100]).mean() > 0.1
    assert not field[..., 107:].any()
    assert np.allclose(EdgePyramid(255 - image, PINHOLE, grid.pitch).sample_edge_field(grid), field, atol=1e-3)
    assert np.abs(EdgePyramid(image, PINHOLE, grid.pitch, grid.box).sample_edge_field(grid) - field).mean() < 1e-3
