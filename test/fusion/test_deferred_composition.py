"""Tests that composing part of a fused image on demand gives the pixels of the whole image."""

from functools import partial

import cv2
import numpy as np
import pytest

from misfit_ros.fusion import create_backend
from misfit_ros.hot_spots import HotSpot
from misfit_ros.pipeline import Pipeline
from misfit_ros.recordings import open_recording
from misfit_ros.recordings.bags.writer import write_bag
from misfit_ros.recordings.flight import Flight
from misfit_ros.recordings.fusing import fuse_recording
from misfit_ros.settings import Settings
from misfit_ros.views.crops import render_crop_strip


@pytest.fixture(scope="module", params=["misfit", "lut"])
def results(request):
    """The results of one photo pair, composed at once and on demand."""
    flight = Flight(visible_size=(1600, 1200), thermal_size=(320, 256))
    settings = Settings(model=request.param, device="cpu", threads=2)
    backends = (create_backend(settings, defers_composition=is_deferred) for is_deferred in (False, True))
    pair = flight.visible(0), flight.thermal(0)
    return [Pipeline(settings, backend=backend).process(*pair, 0, restart=True) for backend in backends]


@pytest.mark.parametrize("rows", [(0, 1200), (0, 1), (333, 702), (1199, 1200)])
def test_deferred_rows_equal_those_of_the_whole_image(results, rows):
    assert np.array_equal(results[1].fusion.get_rows(*rows), results[0].fused[slice(*rows)])


@pytest.mark.parametrize("size", [(1600, 1200), (768, 576), (100, 75), (1920, 1440)])
def test_deferred_image_at_another_size_matches_the_resized_image(results, size):
    expected, actual = (result.fusion.render_at_size(size) for result in results)
    differences = cv2.absdiff(expected, actual)
    assert differences.mean() < 0.5 and np.percentile(differences, 99.9) <= 4


@pytest.mark.parametrize("y", [-500, 3.5, 600, 1198, 1700])
def test_crop_equals_a_warp_of_the_whole_image(results, y):
    hot_spot = HotSpot(1, 800, y, 790, y - 10, 810, y + 10, 0.9, None, 160, 128, (4, 4), sensor="visible")
    strip = render_crop_strip(results[1], hot_spot, 192)
    matrix = np.array([(0.5, 0, 800 - 47.75), (0, 0.5, y - 47.75)])
    expected = cv2.warpAffine(results[0].fused, matrix, (192, 192), flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP)
    is_unmarked = np.ones((192, 192), bool)
    is_unmarked[52:140, 52:140] = False
    assert cv2.absdiff(strip[:, 384:], expected)[is_unmarked].max() <= 1


def test_running_ahead_gives_the_same_results(tmp_path):
    write_bag(Flight(duration_s=0.5, visible_size=(320, 240)).frames(), tmp_path / "bag")
    fuse_bag = partial(fuse_recording, open_recording([tmp_path / "bag"]))
    expected, actual = (
        [(result.fused.tobytes(), result.hot_spots) for _, result in fuse_bag(Pipeline.create(), run_ahead=run_ahead)]
        for run_ahead in (False, True)
    )
    assert len(expected) > 3 and actual == expected
