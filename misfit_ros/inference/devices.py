"""Device and thread count selection. torch takes seconds to import, so it is imported only if there is a GPU."""

import ctypes
import os
from importlib.util import find_spec

import cv2
from threadpoolctl import threadpool_limits

from misfit_ros.errors import SettingsError
from misfit_ros.imaging.encodings import warn_once
from misfit_ros.settings import Settings

DEFAULT_MAX_THREAD_COUNT = 4


def select_device(requested_device: str) -> str:
    """Resolve `requested_device` (`auto`, `cpu` or `cuda`) to `cpu` or `cuda`.

    Raises SettingsError if `cuda` is requested but unusable.
    """
    if requested_device == "cpu":
        return "cpu"
    has_gpu = _has_gpu()
    reason = _diagnose_torch_cuda() if has_gpu else "there is no NVIDIA GPU with a working driver"
    if reason and (has_gpu or requested_device == "cuda"):
        report_unusable_gpu(requested_device, reason)
    return "cpu" if reason else "cuda"


def report_unusable_gpu(requested_device: str, reason: str) -> None:
    """Raise SettingsError with `reason` if `requested_device` is `cuda`; otherwise log one warning."""
    if requested_device == "cuda":
        raise SettingsError(f"device is cuda, but {reason}; set device to auto or cpu")
    warn_once(f"using the CPU, because {reason}. Setting device to cpu silences this")


def get_thread_count(settings: Settings) -> int:
    """Return `settings.threads`, or if that is 0 the number of usable cores, up to DEFAULT_MAX_THREAD_COUNT."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return settings.threads or min(core_count, DEFAULT_MAX_THREAD_COUNT)


def limit_threads(thread_count: int) -> None:
    """Set the process-wide thread limits: `thread_count` for OpenCV, and 1 for BLAS, whose idle workers busy-wait."""
    cv2.setNumThreads(thread_count)
    threadpool_limits(1, "blas")


def _has_gpu() -> bool:
    """Return whether the NVIDIA driver initialises, without importing torch."""
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


def _diagnose_torch_cuda() -> str:
    """Return the reason why torch cannot use the installed GPU, or an empty string if it can."""
    if not find_spec("torch"):
        return "the NVIDIA GPU needs torch (pip install torch; on a Jetson, NVIDIA's own build of it)"
    import torch

    if torch.cuda.is_available():
        return ""
    return f"torch {torch.__version__} {'cannot use the GPU' if torch.version.cuda else 'was built without CUDA'}"
