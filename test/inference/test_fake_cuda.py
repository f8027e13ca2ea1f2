"""Tests of CUDA inference and training that need no GPU.

Under `FakeTensorMode`, tensors have a shape, dtype and device but no data. Mixing devices, reading a value on the host
and creating a data-dependent shape all raise. `CudaFaultRecorder` adds the faults that fake tensors accept. Backward
passes cannot run this way; test/training/test_cuda.py covers them on a real GPU.
"""

import gc
import weakref
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
import torch
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import default_collate

from misfit_ros.fusion.torch_backend import TorchBackend
from misfit_ros.imaging.warps import WarpMesh
from misfit_ros.inference.detector_runner import _build_torch_detector
from misfit_ros.inference.network_loader import build_network, convert_to_arrays
from misfit_ros.inference.torch_runner import CudaGraphRunner
from misfit_ros.inference.weights import DETECTOR_ARCHITECTURES, FUSION_ARCHITECTURES, Weights, read_weights
from misfit_ros.networks.misfit_v import PaperMisfitV
from misfit_ros.training import image_losses, objective
from misfit_ros.training.frame_sets import FrameRange
from misfit_ros.training.recipe import TrainingJob
from misfit_ros.training.recipes import load_recipe_class
from misfit_ros.training.settings import TrainingSettings

VERSION_1 = Path(__file__).parents[1] / "fixtures/version_1"


class CudaFaultRecorder(TorchDispatchMode):
    """Records in `faults` each copy between the host and the GPU, and each use of a faulty CUDA kernel."""

    def __init__(self):
        super().__init__()
        self.faults = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.prim.device.default:
            return args[0].fake_device
        outputs = operation(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, kwargs, outputs)) if isinstance(leaf, torch.Tensor)]
        if len({tensor.device.type for tensor in tensors}) > 1:
            self.faults.append(f"{operation} transfers data between the host and the GPU")
        # In torch 2.11, the backward pass of this combination silently gives wrong gradients.
        is_padded_pooling = operation is torch.ops.aten.avg_pool2d.default and len(args) > 3 and any(args[3])
        if is_padded_pooling and args[0].requires_grad and suggest_memory_format(args[0]) == torch.channels_last:
            self.faults.append(f"{operation} has padding and a channels-last input of {tuple(args[0].shape)}")
        return outputs


class CpuGenerator(torch.Generator):
    """Substitutes for a CUDA random number generator, which cannot be created without a driver."""

    def __new__(cls, device):
        assert torch.device(device).type == "cuda"
        return super().__new__(cls)


@pytest.fixture
def fake_cuda(monkeypatch):
    """Return a `FakeTensorMode`, and stub out the CUDA driver calls so that `CudaGraphRunner` can capture under it.

    A capture fails the test on any recorded fault. A replay returns zeros of the captured outputs' shapes.
    """

    @contextmanager
    def capture_graph(graph, **options):
        assert not gc.isenabled(), "collecting an older graph during a capture would invalidate the capture"
        with CudaFaultRecorder() as recorder:
            yield
        assert recorder.faults == []

    def replay_graph(runner, *inputs):
        assert {output.device.type for output in runner._device_outputs} == {"cuda"}
        return [np.zeros(output.shape) for output in runner._device_outputs]

    def build_real_network(weights):
        with unset_fake_temporarily():  # torch cannot move a module whose parameters are already fake
            return build_network(weights)

    for module in ("fusion.torch_backend", "inference.network_loader"):
        monkeypatch.setattr(f"misfit_ros.{module}.build_network", build_real_network)
    monkeypatch.setattr("misfit_ros.inference.torch_runner.WARMUP_RUN_COUNT", 0)
    for name in ("Stream", "current_stream", "CUDAGraph"):
        monkeypatch.setattr(torch.cuda, name, Mock())
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "graph", capture_graph)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr(CudaGraphRunner, "__call__", replay_graph)
    return FakeTensorMode(allow_non_fake_inputs=True)


@pytest.fixture(scope="module")
def paper_weights_path(tmp_path_factory):
    """Write random weights for the published MISFIT-V, which is not shipped."""
    path, network = tmp_path_factory.mktemp("weights") / "paper.safetensors", PaperMisfitV(width=4)
    Weights(path, network.architecture, network.config, convert_to_arrays(network.state_dict())).write_file(path)
    return path


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("architecture", FUSION_ARCHITECTURES)
def test_fusion_graph_is_capturable_and_freed_with_its_backend(architecture, version, paper_weights_path, fake_cuda):
    current_source = paper_weights_path if architecture == "misfit_paper" else architecture
    source = VERSION_1 / f"{architecture}.safetensors" if version == 1 else current_source
    visible, thermal = np.zeros((1080, 1920, 3), np.uint8), np.zeros((512, 640), np.uint8)
    mesh = WarpMesh.from_function(lambda points: points / 2, (1920, 1080), (640, 512))
    with fake_cuda:
        backend = TorchBackend.from_weights(read_weights(source, [architecture]), "cuda")
        output = backend.fuse_pair(visible, thermal, mesh)
    assert output.image.shape == visible.shape
    assert len(output.attention) == 2
    assert gc.isenabled()

    runner_reference = weakref.ref(backend._cached_runner[1])
    del backend
    assert runner_reference() is None, "a reference cycle holds the graph's GPU memory"


@pytest.mark.parametrize(
    "source",
    ["hot_spots", "hot_spots_large", VERSION_1 / "spot_scorer.safetensors"],
    ids=["small", "large", "version_1"],
)
def test_detector_is_capturable_in_cuda_graph(source, fake_cuda):
    batch = np.zeros((1, 1, 512, 640), np.float32)
    with fake_cuda:
        maps = _build_torch_detector(read_weights(source, DETECTOR_ARCHITECTURES), "cuda", batch)(batch)
    assert maps.shape[2:] == (128, 160)


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    """Write two random frames, both in the fusion recipes' cache format and as labelled thermal images."""
    directory, rng = tmp_path_factory.mktemp("dataset"), np.random.default_rng(0)
    for name in ("thermal", "labels"):
        (directory / name).mkdir()
    for index in range(2):
        frame = rng.integers(0, 256, (256, 320, 5), np.uint8)
        frame[..., 4] = 0  # the person mask
        np.save(directory / f"{index}.npy", frame)
        cv2.imwrite(str(directory / f"thermal/{index}.png"), frame[..., 3])
        (directory / f"labels/{index}.txt").write_text("0 0.5 0.5 0.05 0.1")
    return directory


@pytest.fixture(scope="module")
def training_fake_mode():
    """Yield one `FakeTensorMode` for all recipes, and then remove its tensors from the losses' per-device caches."""
    caches = image_losses._build_gaussian_matrix, objective._get_constant
    for cache in caches:
        cache.cache_clear()
    yield FakeTensorMode(allow_non_fake_inputs=True)
    for cache in caches:
        cache.cache_clear()


@contextmanager
def enable_cuda_autocast():
    """Enable float16 autocast as the trainer does. `torch.autocast` would disable itself without a GPU."""
    torch.set_autocast_enabled("cuda", True)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.clear_autocast_cache()


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
@pytest.mark.parametrize("is_fine_tuning", [False, True], ids=["new", "fine_tuning"])
@pytest.mark.parametrize("recipe_name", ["misfit", "misfit_paper", "mmnet", "lut", "hot_spots"])
def test_recipe_computes_losses_on_cuda_without_host_synchronisation(
    recipe_name, is_fine_tuning, dataset_directory, paper_weights_path, training_fake_mode, monkeypatch
):
    cached_frames = [FrameRange(dataset_directory, range(2))]
    monkeypatch.setattr("misfit_ros.training.recipes.fusion.cache_recordings", lambda job: cached_frames)
    overrides = {"train.crop_px": 64, "train.width": 4}
    if is_fine_tuning:
        overrides["train.start_from"] = str(paper_weights_path) if recipe_name == "misfit_paper" else recipe_name
    job = TrainingJob(recipe_name, (dataset_directory,), dataset_directory, TrainingSettings().apply_changes(overrides))
    recipe = load_recipe_class(recipe_name)(job)
    samples = default_collate([recipe.sampler(np.random.default_rng(seed)) for seed in range(2)])

    with training_fake_mode, enable_cuda_autocast():
        monkeypatch.setattr(torch, "Generator", CpuGenerator)
        recipe.to("cuda").train()
        batch = [tensor.to("cuda") for tensor in samples]
        for step in range(2):
            with CudaFaultRecorder() as recorder:
                losses = recipe(step, *batch)
            if not recorder.faults:  # the first step may copy constants to the GPU, but the second must not
                break
        assert recorder.faults == []
        assert {(loss.device.type, loss.dtype) for loss in losses.values()} == {("cuda", torch.float32)}
        assert torch.stack(list(losses.values())).sum().requires_grad
