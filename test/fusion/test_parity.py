"""Tests that the CPU and CUDA backends match the torch definition run on the CPU. ROS is not required."""

from functools import cache

import cv2
import numpy as np
import pytest
import torch

from misfit_ros.errors import SettingsError
from misfit_ros.fusion import create_backend, select_device
from misfit_ros.fusion.cpu_backend import CpuBackend
from misfit_ros.fusion.emphasis import Emphasis
from misfit_ros.fusion.plan import plan_frame
from misfit_ros.fusion.torch_backend import TorchBackend
from misfit_ros.imaging.warps import WarpMesh
from misfit_ros.inference.network_loader import load_fusion_network
from misfit_ros.inference.torch_runner import can_compile
from misfit_ros.inference.weights import read_weights
from misfit_ros.settings import Settings

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
parametrize_models = pytest.mark.parametrize("model", ["misfit", "lut", "mmnet"])
parametrize_devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])


@cache
def get_backend(model, device):
    if device == "cuda":
        return TorchBackend(load_fusion_network(model), device, compiled=can_compile(device))
    return create_backend(Settings(model=model, device=device, threads=2))


def fuse_with_reference(model, *pair, **options):
    """Fuse `pair` with the torch definition of `model` on the CPU."""
    return TorchBackend(load_fusion_network(model), "cpu").fuse_pair(*pair, **options)


def make_texture(rng, size, channels):
    """Generate a random uint8 image with structure at two scales and with regions clipped to 0 and 255."""
    layers = [cv2.resize(rng.normal(0, 70, (side, side, channels)), size) for side in (6, 40)]
    return np.clip(110 + sum(layers), 0, 255).astype(np.uint8)


def make_pair(visible_size, thermal_size, span=0.8, seed=0):
    """Generate a random pair and a slightly rotated mesh in which thermal covers `span` of the visible width."""
    rng = np.random.default_rng(seed)
    scale = thermal_size[0] / (span * visible_size[0])
    similarity = scale * np.array([[0.998, 0.06], [-0.06, 0.998]])
    mesh = WarpMesh.from_function(
        lambda points: (points - np.divide(visible_size, 2)) @ similarity + np.divide(thermal_size, 2.1),
        visible_size,
        thermal_size,
    )
    silhouettes = cv2.subtract(make_texture(rng, thermal_size, 1), 150)
    silhouettes[: thermal_size[1] // 3] = silhouettes[-thermal_size[1] // 3 :] = 0
    emphasis = Emphasis(cv2.multiply(silhouettes, 3), compression=0.3, person_level=0.97)
    return make_texture(rng, visible_size, 3), make_texture(rng, thermal_size, 1), mesh, emphasis


def compute_max_difference(first, second):
    return np.abs(first.astype(int) - second).max()


@parametrize_models
@parametrize_devices
def test_backend_matches_reference_across_changing_odd_sizes(model, device):
    sizes = [((641, 479), (321, 255), 0.8), ((33, 17), (160, 120), 1.5), ((1283, 721), (640, 512), 0.5)]
    for case in [*sizes, sizes[0]]:
        actual, expected = (
            get_backend(model, device).fuse_pair(*make_pair(*case)),
            fuse_with_reference(model, *make_pair(*case)),
        )
        assert compute_max_difference(actual.image, expected.image) <= 2
        assert np.abs(actual.attention - expected.attention).max() <= 0.03


@parametrize_models
@parametrize_devices
@pytest.mark.parametrize(("visible_level", "thermal_level"), [(0, 0), (0, 255), (255, 0), (255, 255)])
def test_backend_matches_reference_on_black_and_white_images(model, device, visible_level, thermal_level):
    visible, thermal, mesh, _ = make_pair((161, 119), (81, 63), span=2)
    inputs = np.full_like(visible, visible_level), np.full_like(thermal, thermal_level), mesh
    actual = get_backend(model, device).fuse_pair(*inputs).image
    assert compute_max_difference(actual, fuse_with_reference(model, *inputs).image) <= 2
    assert compute_max_difference(actual, max(visible_level, thermal_level)) <= 8


@parametrize_models
@parametrize_devices
def test_untinted_output_is_not_overwritten_by_later_frames(model, device):
    inputs = make_pair((200, 150), (160, 120))
    first = get_backend(model, device).fuse_pair(*inputs, tint=False)
    get_backend(model, device).fuse_pair(*make_pair((200, 150), (160, 120), seed=1))
    assert compute_max_difference(first.image, fuse_with_reference(model, *inputs, tint=False).image) <= 2


@parametrize_models
def test_output_equals_visible_outside_coverage_with_feathered_edge(model):
    visible, thermal = np.full((240, 320, 3), (30, 60, 20), np.uint8), np.full((120, 160), 200, np.uint8)
    fused = get_backend(model, "cpu").fuse_pair(
        visible, thermal, WarpMesh.from_function(lambda p: p - (80, 60), (320, 240), (160, 120))
    )
    row = fused.image[120, :, 1].astype(int)
    assert (fused.image[:, :80] == visible[:, :80]).all()
    assert row[160] > 190
    assert np.abs(np.diff(row)).max() < (row[160] - row[0]) / 5


def test_cpu_output_is_independent_of_thread_count():
    inputs, weights = make_pair((333, 251), (160, 120)), read_weights("lut", ["lut"])
    assert (CpuBackend(weights, 1).fuse_pair(*inputs).image == CpuBackend(weights, 3).fuse_pair(*inputs).image).all()


@pytest.mark.parametrize("size", [(640, 480), (1920, 1080), (3840, 2160), (8000, 64), (64, 8000)])
def test_working_size_has_bounded_area(size):
    width, height = plan_frame(size, WarpMesh.from_function(np.asarray, size, size), {}).working_size
    assert 0.7 < width * height / (320 * 240) < 1.3


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA device")
def test_select_device_rejects_cuda_without_gpu():
    assert select_device("auto") == "cpu"
    with pytest.raises(SettingsError, match=r"device is cuda, but .*; set device to auto or cpu"):
        select_device("cuda")


def test_select_device_warns_once_when_gpu_is_present_without_torch(monkeypatch, caplog):
    monkeypatch.setattr("misfit_ros.inference.devices._has_gpu", lambda: True)
    monkeypatch.setattr("misfit_ros.inference.devices.find_spec", lambda name: None)
    assert [select_device("auto"), select_device("auto")] == ["cpu", "cpu"]
    assert ["pip install torch" in record.getMessage() for record in caplog.records] == [True]
