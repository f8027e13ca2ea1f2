"""Fusion backends, which run a fusion network on full-resolution image pairs on the CPU or a CUDA GPU."""

import logging

import numpy as np

from misfit_ros.fusion.backend import FusionBackend, FusionOutput
from misfit_ros.fusion.cpu_backend import CpuBackend
from misfit_ros.imaging.warps import WarpMesh
from misfit_ros.inference.devices import get_thread_count, limit_threads, report_unusable_gpu, select_device
from misfit_ros.inference.onnx_runner import ensure_onnx_graph
from misfit_ros.inference.weights import FUSION_ARCHITECTURES, read_weights
from misfit_ros.settings import Settings

__all__ = ["FusionBackend", "FusionOutput", "create_backend", "get_thread_count", "select_device"]
log = logging.getLogger(__name__)


def create_backend(settings: Settings, *, live: bool = False, defers_composition: bool = False) -> FusionBackend:
    """Create the fusion backend for the model and device in `settings`, and warm it up on a 64 x 64 pair.

    The GPU is used only if its output for that pair matches the CPU's. If `live`, CUDA graphs are built in a background
    thread so that no frame blocks on them. With `defers_composition`, the CPU composes only the part or resolution of
    an image that is read, so the caller must not reuse its visible arrays.
    """
    device, thread_count = select_device(settings.device), get_thread_count(settings)
    limit_threads(thread_count)
    weights = read_weights(settings.weights or settings.model, FUSION_ARCHITECTURES)
    backend: FusionBackend
    backend = cpu_backend = CpuBackend(ensure_onnx_graph(weights), thread_count, defers_composition=defers_composition)
    size, rng = (64, 64), np.random.default_rng(0)
    warmup_pair = rng.integers(0, 256, (*size, 3), np.uint8), rng.integers(0, 256, size, np.uint8)
    expected = cpu_backend.fuse_pair(*warmup_pair, mesh := WarpMesh.from_function(np.asarray, size, size))
    if device == "cuda":
        from misfit_ros.fusion.gpu_backend import GpuBackend, outputs_match
        from misfit_ros.fusion.torch_backend import TorchBackend

        try:  # torch.cuda.is_available only counts devices; the build may have no kernels for this GPU.
            if not outputs_match(TorchBackend.from_weights(weights, device).fuse_pair(*warmup_pair, mesh), expected):
                raise ArithmeticError("the GPU's fused image differs from the CPU's")
            backend = GpuBackend(weights, cpu_backend, device, live=live)
        except Exception as error:
            report_unusable_gpu(settings.device, f"the GPU failed the start-up parity check: {error}")
    log.info("fusing with %s on %s", backend.architecture, backend.device)
    return backend
