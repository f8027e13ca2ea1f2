"""The GPU fusion backend, with fallback to the CPU."""

from collections.abc import Callable
from functools import partial

import numpy as np

from misfit_ros.frames import Array, get_image_size
from misfit_ros.fusion.backend import FusionOutput
from misfit_ros.fusion.cpu_backend import CpuBackend
from misfit_ros.fusion.emphasis import Emphasis
from misfit_ros.fusion.plan import plan_frame
from misfit_ros.fusion.torch_backend import TorchBackend
from misfit_ros.imaging.warps import WarpMesh
from misfit_ros.inference.fallback_runner import FallbackRunner
from misfit_ros.inference.torch_runner import can_compile
from misfit_ros.inference.weights import Weights

MAX_GPU_PIXEL_COUNT = 4096 * 2304
"""Larger images are fused on the CPU: decoding dominates their cost, and they would take much GPU memory."""
OFFLINE_WARMUP_FRAME_COUNT = 30
"""Offline, this many frames of one size run on the CPU first, so that short recordings skip GPU compilation."""


class GpuBackend:
    """Fuses on the GPU for each input size that has passed a parity check, and on the CPU otherwise."""

    def __init__(self, weights: Weights, cpu_backend: CpuBackend, device: str, *, live: bool) -> None:
        """Wrap `cpu_backend`. If `live`, CUDA graphs are built in a background thread so that no frame blocks."""
        self.architecture, self._device = cpu_backend.architecture, device
        self._cpu_backend, self._weights = cpu_backend, weights
        warmup_call_count = 0 if live else OFFLINE_WARMUP_FRAME_COUNT
        self._runner = FallbackRunner(
            "fusion",
            partial(_run_backend, cpu_backend),
            self._build_gpu_function,
            outputs_match,
            warmup_call_count=warmup_call_count,
            background=live,
        )

    @property
    def device(self) -> str:
        return "cpu" if self._runner.has_failed else self._device

    def fuse_pair(
        self, visible: Array, thermal: Array, mesh: WarpMesh, emphasis: Emphasis | None = None, *, tint: bool = True
    ) -> FusionOutput:
        if not 160 * 120 < visible.size // 3 <= MAX_GPU_PIXEL_COUNT:  # warm-up frames must not trigger compilation
            return self._cpu_backend.fuse_pair(visible, thermal, mesh, emphasis, tint=tint)
        plan = plan_frame(get_image_size(visible), mesh, self._weights.config)
        signature = visible.shape, thermal.shape, plan.working_thermal_size, tint
        return self._runner(signature, visible, thermal, mesh, emphasis, tint)

    def _build_gpu_function(self, *_: object) -> Callable[..., FusionOutput]:
        backend = TorchBackend.from_weights(self._weights, self._device, compiled=can_compile(self._device))
        return partial(_run_backend, backend)


def outputs_match(actual: FusionOutput, reference: FusionOutput) -> bool:
    """Return whether fewer than 0.1% of the values in two fused images differ by more than 2 grey levels.

    A few outliers are allowed, because rounding can flip a thresholded decision in the network.
    """
    return bool(np.mean(np.abs(actual.image.astype(np.int16) - reference.image) > 2) < 0.001)


def _run_backend(
    backend: CpuBackend | TorchBackend,
    visible: Array,
    thermal: Array,
    mesh: WarpMesh,
    emphasis: Emphasis | None,
    tint: bool,
) -> FusionOutput:
    return backend.fuse_pair(visible, thermal, mesh, emphasis, tint=tint)
