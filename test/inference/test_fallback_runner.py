"""Tests of the GPU parity check and the CPU fallback, with plain functions in place of networks."""

import threading

import pytest
import torch

from misfit_ros.inference.fallback_runner import FallbackRunner


def make_doubling_runner(build_gpu_function, **options):
    """Create a runner that doubles a number. The CPU function returns an int, so a float shows that the GPU ran."""
    return FallbackRunner(
        "doubling",
        lambda number: 2 * number,
        build_gpu_function,
        lambda actual, expected: actual == expected,
        **options,
    )


def raise_out_of_memory(*_):
    raise torch.OutOfMemoryError("out of memory")


def test_runner_checks_each_signature_after_warmup_calls():
    runner = make_doubling_runner(lambda _: lambda number: 2.0 * number, warmup_call_count=1)
    assert [repr(runner(signature, 3)) for signature in "aaabab"] == ["6", "6", "6.0", "6", "6.0", "6"]


@pytest.mark.parametrize(
    ("build_gpu_function", "reason"),
    [
        (raise_out_of_memory, "out of memory"),
        (lambda _: lambda n: 3.0 * n, "differs"),
        (lambda _: lambda n: 2.0 / (2 - n), "zero"),
    ],
)
def test_runner_falls_back_to_cpu_and_warns_once_on_gpu_error_or_mismatch(build_gpu_function, reason, caplog):
    runner = make_doubling_runner(build_gpu_function)
    assert [repr(runner("a", number)) for number in (1, 2, 3)] == ["2", "4", "6"]
    assert [reason in record.message for record in caplog.records if record.levelname == "WARNING"] == [True]


def test_background_runner_does_not_block_on_parity_check():
    ready = threading.Event()
    runner = make_doubling_runner(lambda _: ready.wait() and (lambda number: 2.0 * number), background=True)
    assert [repr(runner("a", number)) for number in (1, 2)] == ["2", "4"]
    parity_threads = [thread for thread in threading.enumerate() if thread.name == "gpu"]
    ready.set()
    for thread in parity_threads:
        thread.join()
    assert repr(runner("a", 3)) == "6.0"
