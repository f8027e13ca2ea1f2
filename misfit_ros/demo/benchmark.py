"""A topic-to-topic benchmark of rate, loss and latency, with the node in another process on the same cores."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count, cycle, islice

import numpy as np
from sensor_msgs.msg import Image
from std_msgs.msg import Header

from misfit_ros.demo.harness import DEFAULT_TIMEOUT_S, NodeHarness, start_node_with_harness
from misfit_ros.errors import MisfitError
from misfit_ros.frames import Camera, Size, stamp_to_ns
from misfit_ros.recordings.flight import Flight
from misfit_ros.ros.environment import restrict_discovery_to_localhost
from misfit_ros.ros.messages import OUTPUT_TOPICS, build_image_message, build_time_message
from misfit_ros.ros.playback_clock import PlaybackClock
from misfit_ros.ros.session import open_ros_session

THERMAL_SIZE = (640, 512)
RENDERED_FRAME_COUNT = 20
WARMUP_DURATION_S = 3.0
"""The time between the first output image and the start of measurement, for the alignment to lock."""


@dataclass(frozen=True)
class TopicMetrics:
    """The result of one benchmark run. Field names are keys of the JSON report."""

    visible_size: Size
    thermal_size: Size
    sent_hz: float
    rate_hz: float
    loss_percent: float
    latency_mean_ms: float
    """The time from the start of publishing a pair's later image to the reception of its fusion/image."""
    latency_p50_ms: float
    latency_p95_ms: float
    latency_max_ms: float
    searched_hz: float
    """The number of thermal frames searched each second. It is 0 without this package's message types."""
    max_consecutive_skips: int
    """The largest number of consecutive thermal frames that were not searched."""
    first_picture_s: float
    """The time from starting the node's process to the first output image, with the cameras already publishing."""
    peak_memory_mb: float
    """The node's peak resident memory, including the shared memory pages that it accessed."""


def measure_topics(
    settings: Mapping[str, object], visible_size: Size, duration_s: float = 10.0, rate_hz: float = 30.0
) -> TopicMetrics:
    """Start a node with `settings`, publish both cameras at `rate_hz` and measure its output for `duration_s`.

    Initialises and shuts down rclpy. Raises MisfitError if no fused image is received.
    """
    restrict_discovery_to_localhost()
    pairs = generate_image_pairs(visible_size, rate_hz)
    receive_times_s: dict[int, float] = {}
    is_searched: dict[int, bool] = {}
    with open_ros_session():
        started_s = time.perf_counter()
        with start_node_with_harness(settings) as (process, harness):
            harness.subscribe_output(
                "image", lambda image: receive_times_s.update({stamp_to_ns(image.header.stamp): time.perf_counter()})
            )
            if "hot_spots" in OUTPUT_TOPICS:
                harness.subscribe_output(
                    "hot_spots",
                    lambda message: is_searched.update({stamp_to_ns(message.header.stamp): message.searched}),
                )
            publications = _publish_pairs(harness, pairs, rate_hz)
            for _ in islice(publications, round(DEFAULT_TIMEOUT_S * rate_hz)):
                if receive_times_s:
                    break
            list(islice(publications, round(WARMUP_DURATION_S * rate_hz)))
            publish_times_s = dict(islice(publications, max(round(duration_s * rate_hz), 2)))
            list(
                islice(publications, round(2 * rate_hz))
            )  # two more seconds, so that late outputs do not count as lost
            peak_kib, log = process.read_status_field("VmHWM"), process.log
    latencies_ms = [
        1000 * (receive_times_s[stamp_ns] - publish_time_s)
        for stamp_ns, publish_time_s in publish_times_s.items()
        if stamp_ns in receive_times_s
    ]
    if not latencies_ms:
        raise MisfitError(f"no fused image was received. Node log:\n{log}")
    sent_hz = (len(publish_times_s) - 1) / (max(publish_times_s.values()) - min(publish_times_s.values()))
    searched_indices = [index for index, stamp_ns in enumerate(publish_times_s) if is_searched.get(stamp_ns)]
    return TopicMetrics(
        visible_size=visible_size,
        thermal_size=THERMAL_SIZE,
        sent_hz=sent_hz,
        rate_hz=sent_hz * len(latencies_ms) / len(publish_times_s),
        loss_percent=100 * (1 - len(latencies_ms) / len(publish_times_s)),
        latency_mean_ms=float(np.mean(latencies_ms)),
        latency_p50_ms=float(np.median(latencies_ms)),
        latency_p95_ms=float(np.percentile(latencies_ms, 95)),
        latency_max_ms=max(latencies_ms),
        searched_hz=sent_hz * len(searched_indices) / len(publish_times_s),
        max_consecutive_skips=int(np.diff([-1, *searched_indices, len(publish_times_s)]).max()) - 1,
        first_picture_s=min(receive_times_s.values()) - started_s,
        peak_memory_mb=peak_kib * 1024 / 1e6,
    )


def generate_image_pairs(visible_size: Size, rate_hz: float = 30.0) -> Iterator[dict[Camera, Image]]:
    """Return an endless iterator of image message pairs that plays a short synthetic flight forward and backward.

    The frames are rendered in advance, so that rendering takes no CPU time from the node.
    """
    flight = Flight(visible_size=visible_size, thermal_size=THERMAL_SIZE)
    renderers = {Camera.THERMAL: flight.thermal, Camera.VISIBLE: flight.visible}  # the larger image is sent last
    pairs = [
        {
            camera: build_image_message(renderers[camera](index / rate_hz), Header(frame_id=camera.value))
            for camera in renderers
        }
        for index in range(RENDERED_FRAME_COUNT)
    ]
    return cycle(pairs + pairs[-2:0:-1])


def _publish_pairs(
    harness: NodeHarness, pairs: Iterator[dict[Camera, Image]], rate_hz: float
) -> Iterator[tuple[int, float]]:
    """Publish `pairs` at `rate_hz`, yielding each pair's stamp and the `perf_counter` time of its later image."""
    clock = PlaybackClock()
    for due_ns, pair in zip(count(0, round(1e9 / rate_hz)), pairs):
        harness.check_health()
        clock.sleep_until(due_ns)
        stamp_ns = time.time_ns()
        for camera, message in pair.items():
            message.header.stamp = build_time_message(stamp_ns)
            publish_time_s = time.perf_counter()
            harness.camera_publishers[camera].publish(message)
        yield stamp_ns, publish_time_s
