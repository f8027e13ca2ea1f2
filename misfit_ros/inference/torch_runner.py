"""Runs tensor functions on NumPy arrays: as a replayed CUDA graph on the GPU, or directly on the CPU."""

import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from misfit_ros.frames import Array

TensorFunction = Callable[..., tuple[Tensor, ...]]
WARMUP_RUN_COUNT = 3
_CAPTURE_LOCK = threading.Lock()


def can_compile(device: str) -> bool:
    """Return whether torch.compile can target `device`: CUDA with compute capability 7.0 or higher, and Triton.

    NVIDIA's torch build for the Jetson does not include Triton.
    """
    return device == "cuda" and find_spec("triton") is not None and torch.cuda.get_device_capability() >= (7, 0)


def create_torch_runner(function: TensorFunction, device: str, examples: Sequence[Array]) -> Callable[..., list[Array]]:
    """Wrap a tensor `function` so that it takes and returns NumPy arrays. Inputs must be shaped like `examples`.

    On CUDA the function is captured in a graph; on the CPU it is called directly.
    """

    @torch.no_grad()
    def run_on_cpu(*inputs: Array) -> list[Array]:
        return [output.numpy() for output in function(*(torch.from_numpy(array.copy()) for array in inputs))]

    return run_on_cpu if device == "cpu" else CudaGraphRunner(function, examples)


class CudaGraphRunner:
    """Captures a function in a CUDA graph and replays it, so that a frame costs one launch instead of hundreds."""

    def __init__(self, function: TensorFunction, examples: Sequence[Array]) -> None:
        self._function = function  # keeps alive the weights that the graph reads
        # cuDNN uses TF32 by default, and its rounding error is enough to flip the network's thresholded decisions.
        with _CAPTURE_LOCK, torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            self._pinned_inputs = [torch.from_numpy(example.copy()).pin_memory() for example in examples]
            self._device_inputs = [pinned.cuda() for pinned in self._pinned_inputs]
            warmup_stream = torch.cuda.Stream()
            warmup_stream.wait_stream(torch.cuda.current_stream())
            # cuDNN and cuBLAS allocate and select algorithms on first use, which cannot be captured.
            with torch.cuda.stream(warmup_stream):
                for _ in range(WARMUP_RUN_COUNT):
                    function(*self._device_inputs)
            torch.cuda.current_stream().wait_stream(warmup_stream)
            self._graph = torch.cuda.CUDAGraph()
            # The thread_local mode lets other threads keep using CUDA during the capture.
            with _pause_garbage_collection(), torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
                self._device_outputs = function(*self._device_inputs)

    def __call__(self, *inputs: Array) -> list[Array]:
        for array, pinned, device_input in zip(inputs, self._pinned_inputs, self._device_inputs, strict=True):
            np.copyto(pinned.numpy(), array)
            device_input.copy_(pinned, non_blocking=True)
        self._graph.replay()
        # Each output gets its own pinned block, which torch reuses once the caller releases the array.
        outputs = [output.to("cpu", non_blocking=True) for output in self._device_outputs]
        torch.cuda.current_stream().synchronize()
        return [output.numpy() for output in outputs]


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Disable the cyclic garbage collector, because destroying any CUDA graph during a capture invalidates it.

    Since version 2.9, torch no longer collects garbage before a capture.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
