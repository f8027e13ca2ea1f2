"""Runs a person detector's network with ONNX Runtime on the CPU, or on a CUDA GPU with fallback to the CPU."""

from collections.abc import Callable
from functools import partial

import numpy as np

from misfit_ros.frames import Array
from misfit_ros.inference.fallback_runner import FallbackRunner
from misfit_ros.inference.onnx_runner import OnnxRunner, ensure_onnx_graph
from misfit_ros.inference.weights import Weights


def create_detector_runner(weights: Weights, thread_count: int, device: str, *, live: bool) -> Callable[[Array], Array]:
    """Create a function from a 1 x 1 x H x W float32 image to the detector's 1 x C x H/4 x W/4 output maps.

    `device` is `cpu` or `cuda`, and only `cuda` imports torch. If `live`, CUDA graphs are built in a background thread
    so that no frame blocks on them.
    """
    onnx_runner = OnnxRunner(ensure_onnx_graph(weights), thread_count)

    def run_on_cpu(batch: Array) -> Array:
        return onnx_runner(batch)[0]

    return create_gpu_detector_runner(weights, run_on_cpu, device, live=live) if device == "cuda" else run_on_cpu


def create_gpu_detector_runner(
    weights: Weights, cpu_runner: Callable[[Array], Array], device: str, *, live: bool
) -> Callable[[Array], Array]:
    """Wrap `cpu_runner` so that each input shape moves to torch on `device` once it has passed a parity check."""
    build_gpu_function = partial(_build_torch_detector, weights, device)
    runner = FallbackRunner("detection", cpu_runner, build_gpu_function, _score_maps_match, background=live)
    return lambda batch: runner(batch.shape, batch)


def _build_torch_detector(weights: Weights, device: str, example: Array) -> Callable[[Array], Array]:
    """Build the detector on `device`, as a function from a batch shaped like `example` to its output maps."""
    from misfit_ros.inference.network_loader import build_network
    from misfit_ros.inference.torch_runner import create_torch_runner

    network = build_network(weights).to(device)
    runner = create_torch_runner(lambda batch: (network(batch),), device, [example])
    return lambda batch: runner(batch)[0]


def _score_maps_match(gpu_maps: Array, cpu_maps: Array) -> bool:
    """Compare the scores in two N x C x H x W detector outputs, with a tolerance for the CPU's int8 quantisation."""
    scores = [1 / (1 + np.exp(-maps[0, 0].clip(-30, 30))) for maps in (gpu_maps, cpu_maps)]
    return bool(np.abs(scores[0] - scores[1]).max() < 0.3 and np.abs(gpu_maps[0, 0] - cpu_maps[0, 0]).mean() < 0.5)
