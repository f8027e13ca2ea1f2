"""Latency benchmark of the pipeline on the synthetic flight, end to end and per stage."""

import os
import platform
import re
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnxruntime

from misfit_ros.frames import Array, Size, get_image_size
from misfit_ros.fusion import get_thread_count
from misfit_ros.pipeline import Pipeline, Result
from misfit_ros.recordings.flight import Flight
from misfit_ros.settings import Settings
from misfit_ros.views import render

THERMAL_SIZE = (640, 512)
FRAME_PERIOD_NS = 33_333_333
UNIQUE_FRAME_COUNT, WARMUP_FRAME_COUNT = 20, 40
STAGE_METHODS = {
    "preprocessing": "preprocess_pair",
    "alignment": "align_pair",
    "projection": "compute_projection",
    "visible search": "search_visible",
    "detection": "detect_people",
    "tracking": "update_tracks",
    "local alignment": "refine_alignment",
    "sensor association": "associate_sensors",
    "geolocation": "geolocate_tracks",
    "fusion": "fuse_images",
    "result": "create_result",
}
"""The `Pipeline` method that runs each stage, by the stage's name in the report."""


@dataclass(frozen=True)
class PipelineTimings:
    """Benchmark results for one image size. The field names are keys of the JSON that `misfit benchmark` writes."""

    visible_size: Size
    thermal_size: Size
    frames: int
    locked_percent: float
    mean_ms: float
    """Mean latency of `Pipeline.process`, from input arrays to output arrays in host memory."""
    p95_ms: float
    max_ms: float
    blend_multiple: float
    """`mean_ms` as a multiple of the time of a plain warp and blend, which carries over between machines."""
    stages_ms: dict[str, float]
    """Mean latency of each stage. All but `view`, which is rendered only on request, add up to `mean_ms`."""


def describe_machine(settings: Settings, device: str) -> dict[str, object]:
    """Return the CPU model, core and thread counts, compute device and runtime versions, for a benchmark report."""
    cpu_match = (
        re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) if platform.system() == "Linux" else None
    )
    return {
        "cpu": cpu_match[1] if cpu_match else platform.machine(),
        "cores": os.cpu_count(),
        "threads": get_thread_count(settings),
        "device": import_module("torch").cuda.get_device_name() if device == "cuda" else "cpu",
        "python": platform.python_version(),
        "onnxruntime": onnxruntime.__version__,
    }


def benchmark_pipeline(pipeline: Pipeline, visible_size: Size, frame_count: int) -> PipelineTimings:
    """Time `pipeline` on `frame_count` synthetic frames from a panning camera with 16-bit thermal, after a warm-up.

    UNIQUE_FRAME_COUNT frames are played forwards and backwards in a loop, which bounds memory use.
    """
    flight = Flight(visible_size=visible_size, thermal_size=THERMAL_SIZE)
    image_pairs = [(flight.visible(index / 30), flight.thermal(index / 30)) for index in range(UNIQUE_FRAME_COUNT)]
    image_pairs += image_pairs[-2:0:-1]
    stage_totals_ms = dict.fromkeys([*STAGE_METHODS, "view"], 0.0)
    total_ms, locked = [], []
    pipeline.reset()
    pipeline.warm_up()

    def process_frame(index: int) -> Result:
        return pipeline.process(*image_pairs[index % len(image_pairs)], index * FRAME_PERIOD_NS)

    for index in range(WARMUP_FRAME_COUNT):
        process_frame(index)
    with _time_stages(pipeline, stage_totals_ms):
        for index in range(WARMUP_FRAME_COUNT, WARMUP_FRAME_COUNT + frame_count):
            start_s = time.perf_counter()
            result = process_frame(index)
            total_ms.append(1000 * (time.perf_counter() - start_s))
            locked.append(result.alignment.locked)
    stages_ms = {stage: stage_ms / frame_count for stage, stage_ms in stage_totals_ms.items()}
    for view_index in range(1, UNIQUE_FRAME_COUNT + 1):
        result = process_frame(index + view_index)
        start_s = time.perf_counter()
        render(result, pipeline.settings.view)
        stages_ms["view"] += 1000 * (time.perf_counter() - start_s) / UNIQUE_FRAME_COUNT
    return PipelineTimings(
        visible_size,
        THERMAL_SIZE,
        frame_count,
        locked_percent=100 * float(np.mean(locked)),
        mean_ms=float(np.mean(total_ms)),
        p95_ms=float(np.percentile(total_ms, 95)),
        max_ms=max(total_ms),
        blend_multiple=float(np.mean(total_ms)) / _time_plain_blend_ms(image_pairs[0][0]),
        stages_ms=stages_ms,
    )


def _time_plain_blend_ms(visible: Array) -> float:
    """Return the median time to warp an 8-bit thermal image, colour it and blend it with `visible`, on one thread.

    The output buffers are reused, so that the allocator does not count.
    """
    size, thread_count = get_image_size(visible), cv2.getNumThreads()
    thermal = cv2.resize(visible[..., 0], THERMAL_SIZE)
    warped, coloured, blended = np.empty_like(visible[..., 0]), np.empty_like(visible), np.empty_like(visible)
    palette = cv2.applyColorMap(np.arange(256, dtype=np.uint8)[:, None], cv2.COLORMAP_INFERNO)
    homography = np.diag([*np.divide(size, THERMAL_SIZE), 1])

    def blend_images() -> None:
        cv2.warpPerspective(thermal, homography, size, warped)
        cv2.applyColorMap(warped, palette, coloured)
        cv2.addWeighted(visible, 0.5, coloured, 0.5, 0, blended)

    cv2.setNumThreads(1)
    try:
        return 1000 * float(np.median(timeit.repeat(blend_images, number=1, repeat=UNIQUE_FRAME_COUNT)))
    finally:
        cv2.setNumThreads(thread_count)


@contextmanager
def _time_stages(pipeline: Pipeline, totals_ms: dict[str, float]) -> Iterator[None]:
    """Add the duration of every call of a method in STAGE_METHODS to its stage in `totals_ms`, within the block."""

    def call_timed(stage: str, method: Callable[..., Any], *arguments: object, **keywords: object) -> Any:
        start_s = time.perf_counter()
        output = method(*arguments, **keywords)
        totals_ms[stage] += 1000 * (time.perf_counter() - start_s)
        return output

    for stage, name in STAGE_METHODS.items():
        setattr(pipeline, name, partial(call_timed, stage, getattr(pipeline, name)))
    try:
        yield
    finally:
        for name in STAGE_METHODS.values():
            delattr(pipeline, name)
