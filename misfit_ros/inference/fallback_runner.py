"""Runs a function on the GPU once it has passed a parity check, and falls back to the CPU on any failure."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import numpy as np

log = logging.getLogger(__name__)
T = TypeVar("T")
MAX_SIGNATURE_COUNT = 8
"""The maximum number of input signatures with a GPU function, as each holds GPU memory. Others run on the CPU."""


class FallbackRunner(Generic[T]):
    """Calls a CPU function until a GPU function has been built for the input signature and has matched its output.

    A signature is any hashable key, such as the input shapes. A GPU exception or mismatch disables all GPU use.
    """

    def __init__(
        self,
        task_name: str,
        cpu_function: Callable[..., T],
        build_gpu_function: Callable[..., Callable[..., T]],
        compare_outputs: Callable[[T, T], bool],
        *,
        warmup_call_count: int = 0,
        background: bool = False,
    ) -> None:
        """Configure the runner. `task_name` identifies it in log messages.

        `build_gpu_function` receives example inputs, and `compare_outputs` receives the GPU and CPU outputs. A
        signature's GPU function is built only after `warmup_call_count` calls, so that short jobs skip that cost. If
        `background`, it is built and checked in a separate thread.
        """
        self.has_failed = False
        self._task_name, self._cpu_function = task_name, cpu_function
        self._build_gpu_function, self._compare_outputs = build_gpu_function, compare_outputs
        self._warmup_call_count, self._background = warmup_call_count, background
        self._call_counts: Counter[Hashable] = Counter()
        self._gpu_functions: dict[Hashable, Callable[..., T] | None] = {}
        self._parity_check_lock = threading.Lock()

    def __call__(self, signature: Hashable, *inputs: Any) -> T:
        """Return the output for `inputs`, from the GPU if `signature` has passed its parity check."""
        if gpu_function := not self.has_failed and self._gpu_functions.get(signature):
            try:
                return gpu_function(*inputs)
            except Exception as error:  # such as out of memory, or a lost driver
                self._disable_gpu(error)
        output = self._cpu_function(*inputs)
        if (
            not self.has_failed
            and signature not in self._gpu_functions
            and len(self._gpu_functions) < MAX_SIGNATURE_COUNT
        ):
            self._call_counts[signature] += 1
            if self._call_counts[signature] > self._warmup_call_count:
                self._gpu_functions[signature] = None
                input_copies = tuple(value.copy() if isinstance(value, np.ndarray) else value for value in inputs)
                self._start_parity_check(signature, input_copies)
        return output

    def _start_parity_check(self, signature: Hashable, inputs: tuple[Any, ...]) -> None:
        expected = self._cpu_function(*inputs)  # recomputed, as the caller may modify the output it received
        if self._background:
            threading.Thread(
                target=self._run_parity_check, args=(signature, inputs, expected), name="gpu", daemon=True
            ).start()
        else:
            self._run_parity_check(signature, inputs, expected)

    def _run_parity_check(self, signature: Hashable, inputs: tuple[Any, ...], expected: T) -> None:
        with self._parity_check_lock:
            try:
                gpu_function = self._build_gpu_function(*inputs)
                if not self._compare_outputs(gpu_function(*inputs), expected):
                    raise ArithmeticError("the GPU's output differs from the CPU's")
                self._gpu_functions[signature] = gpu_function
                log.info("%s passed its parity check and now runs on the GPU", self._task_name)
            except Exception as error:
                self._disable_gpu(error)

    def _disable_gpu(self, error: Exception) -> None:
        if not self.has_failed:
            log.warning("%s falls back to the CPU, because the GPU failed: %s", self._task_name, error)
        self.has_failed, self._gpu_functions = True, {}
