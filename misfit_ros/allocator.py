"""Configuration of glibc's allocator for processes that allocate and free an image on every frame."""

import ctypes
import os
import platform
from collections.abc import Mapping
from functools import cache

# Environment variable -> (mallopt parameter, value). Without the thresholds, glibc returns every image buffer to the
# kernel and page-faults it in again. A single arena lets all threads reuse the retained memory.
_MALLOC_OPTIONS = {
    "MALLOC_MMAP_THRESHOLD_": (-3, 64 * 2**20),  # a 20-megapixel RGB image
    "MALLOC_TRIM_THRESHOLD_": (-1, 2**30),
    "MALLOC_ARENA_MAX": (-8, 1),
}


def get_allocator_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the malloc variables that make a new process retain freed images, except those in `environment`."""
    return {name: str(value) for name, (_, value) in _MALLOC_OPTIONS.items() if name not in environment}


def configure_allocator() -> None:
    """Make this process retain freed images, except where the user has set a malloc variable. Needs glibc."""
    if platform.libc_ver()[0] == "glibc":
        for name in get_allocator_variables(os.environ):
            _load_libc().mallopt(*_MALLOC_OPTIONS[name])


def trim_heap() -> None:
    """Return free heap pages to the kernel, so that resident memory does not stay at its peak. Needs glibc."""
    if platform.libc_ver()[0] == "glibc":
        _load_libc().malloc_trim(0)


@cache
def _load_libc() -> ctypes.CDLL:
    """Load the C library once. Each CDLL instance creates a class, which is a reference cycle."""
    return ctypes.CDLL(None)
