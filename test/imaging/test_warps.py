import numpy as np
import pytest
import torch

from misfit_ros.fusion import definition
from misfit_ros.imaging.resizing import downsample_image
from misfit_ros.imaging.warps import WarpMesh


def test_warp_image_moves_impulse_to_expected_position():
    thermal = np.zeros((40, 50), np.uint16)
    thermal[12, 30] = 60000
    mesh = WarpMesh.from_function(lambda points: points / 2 - (5, 3), (120, 90), (50, 40))
    warped = mesh.warp_image(thermal, (120, 90))
    assert warped[30, 70] == 60000
    assert warped[30, 69] == warped[30, 71] == warped[29, 70] == warped[31, 70] == 30000


def test_warp_image_is_zero_outside_coverage_unless_extended():
    mesh = WarpMesh.from_function(lambda points: points - (10, 0), (40, 20), (20, 20))
    thermal = np.full((20, 20), 7, np.int32)
    assert mesh.warp_image(thermal, (40, 20))[5].tolist() == [0] * 10 + [7] * 20 + [0] * 10
    assert (mesh.warp_image(thermal, (40, 20), extend=True) == 7).all()


@pytest.mark.parametrize("size", [(97, 61), (200, 131), (641, 479)])
def test_downsample_image_matches_torch_definition(size):
    image = np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8)
    expected = definition.downsample_image(torch.from_numpy(image).permute(2, 0, 1)[None] / 255, (64, 48))
    assert np.abs(downsample_image(image, (64, 48)) - 255 * expected[0].permute(1, 2, 0).numpy()).max() < 1.01
