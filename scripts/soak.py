"""Overload the node while injecting random camera faults, and check for crashes, memory growth and uncounted frames.

python scripts/soak.py --minutes 10
"""

import array
import random
import sys
import time
from collections import Counter
from collections.abc import Callable
from statistics import median

import click
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.qos import QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import Image

from misfit_ros.demo.benchmark import generate_image_pairs
from misfit_ros.demo.harness import QUEUE_DEPTH, NodeHarness, start_node_with_harness
from misfit_ros.demo.node_process import NodeProcess
from misfit_ros.frames import SECOND_NS, Camera, stamp_to_ns
from misfit_ros.ros.environment import restrict_discovery_to_localhost
from misfit_ros.ros.messages import IMAGE_TOPICS, OUTPUT_TOPICS, FusionStatus, build_time_message
from misfit_ros.ros.playback_clock import PlaybackClock
from misfit_ros.ros.session import open_ros_session

OVERLOAD_FACTOR = 3
MAX_MEMORY_GROWTH_MB = 30
Fault = Callable[[Image], Image | None]
"""Transforms an image message before it is published. Returning None drops the message."""


def replace_fields(image: Image, **fields: object) -> Image:
    return Image(**{name: getattr(image, name) for name in Image.get_fields_and_field_types()} | fields)


def set_stamp(image: Image, stamp_ns: int) -> Image:
    image.header.stamp = build_time_message(stamp_ns)
    return image


def create_freeze_fault() -> Fault:
    """Return a fault that replaces every image's pixels with those of the first image."""
    first_data: list[array.array] = []

    def repeat_first_image(image: Image) -> Image:
        first_data[:] = first_data or [image.data]
        return replace_fields(image, data=first_data[0])

    return repeat_first_image


def create_faults() -> dict[str, Fault]:
    return {
        "none": lambda image: image,
        "no messages": lambda image: None,
        "frozen": create_freeze_fault(),
        "black": lambda image: replace_fields(image, data=array.array("B", bytes(len(image.data)))),
        "truncated": lambda image: replace_fields(image, data=image.data[:1000]),
        "h264": lambda image: replace_fields(image, encoding="h264"),
        "half height": lambda image: replace_fields(
            image, height=image.height // 2, data=image.data[: len(image.data) // 2]
        ),
        "zero stamps": lambda image: set_stamp(image, 0),
        "an hour ahead": lambda image: set_stamp(image, stamp_to_ns(image.header.stamp) + 3600 * SECOND_NS),
        "5 s behind": lambda image: set_stamp(image, stamp_to_ns(image.header.stamp) - 5 * SECOND_NS),
        "driver restart": lambda image: image,
    }


class SoakDriver:
    """Publishes synthetic camera images to a node, subscribes to all its outputs and collects its diagnostics."""

    def __init__(self, process: NodeProcess, harness: NodeHarness, size: tuple[int, int]) -> None:
        self.process, self.harness = process, harness
        self.sent_counts: Counter[Camera] = Counter()
        self.status_count = 0
        self.mode = ""
        self.reports: list[dict[str, dict[str, str]]] = []
        self._pairs = generate_image_pairs(size)
        for output in OUTPUT_TOPICS:
            harness.subscribe_output(output, self._on_status if output == "status" else lambda _: None)
        harness.node.create_subscription(DiagnosticArray, "/diagnostics", self._on_diagnostics, 10)
        harness.wait_for_node()

    def publish_pairs(
        self, duration_s: float, rate_hz: float, faulty_camera: Camera | None = None, fault: str = "none"
    ) -> None:
        """Publish image pairs at `rate_hz` for `duration_s`, applying the named `fault` to `faulty_camera`."""
        apply_fault, clock, due_ns, end_s = create_faults()[fault], PlaybackClock(), 0, time.monotonic() + duration_s
        while time.monotonic() < end_s:
            self.harness.check_health()
            clock.sleep_until(due_ns := due_ns + round(SECOND_NS / rate_hz))
            stamp_ns = time.time_ns()
            for camera, image in next(self._pairs).items():
                set_stamp(image, stamp_ns)
                if (message := apply_fault(image) if camera is faulty_camera else image) is not None:
                    self.harness.camera_publishers[camera].publish(message)
                    self.sent_counts[camera] += 1

    def restart_driver(self, camera: Camera, reliability: ReliabilityPolicy) -> None:
        """Simulate a restart of the camera's driver by recreating its publisher with `reliability`."""
        self.harness.node.destroy_publisher(self.harness.camera_publishers[camera])
        qos = QoSProfile(depth=QUEUE_DEPTH, reliability=reliability)
        self.harness.camera_publishers[camera] = self.harness.node.create_publisher(Image, IMAGE_TOPICS[camera], qos)

    def measure_capacity_hz(self) -> float:
        """Return the node's peak output rate, found by doubling the input rate until 20% of the images are dropped."""
        self.publish_pairs(5, 15)
        rate_hz, fused_hz = 15.0, [15.0]
        while fused_hz[-1] > 0.8 * rate_hz:
            rate_hz, initial_count = 2 * rate_hz, self.status_count
            self.publish_pairs(3, rate_hz)
            fused_hz.append((self.status_count - initial_count) / 3)
        return max(fused_hz[1:])

    def sum_counters(self, component: str, *prefixes: str) -> int:
        """Sum the latest diagnostic values of `component` whose keys start with one of `prefixes`."""
        return sum(int(value) for key, value in self.reports[-1][component].items() if key.startswith(prefixes))

    def _on_status(self, status: FusionStatus) -> None:
        self.status_count += 1
        self.mode = status.mode

    def _on_diagnostics(self, report: DiagnosticArray) -> None:
        node_statuses = [status for status in report.status if status.hardware_id.startswith(self.process.namespace)]
        if node_statuses:
            self.reports.append(
                {
                    status.name.split()[-1]: {entry.key: entry.value for entry in status.values}
                    for status in node_statuses
                }
            )


def run_soak(driver: SoakDriver, minutes: float, rng: random.Random) -> dict[str, bool]:
    """Inject faults for `minutes` at OVERLOAD_FACTOR times the node's capacity, and return each check's result."""
    capacity_hz = driver.measure_capacity_hz()
    memory_mb, fault_counts, initial_sent_count, started_s = (
        [],
        Counter[str](),
        driver.sent_counts.total(),
        time.monotonic(),
    )
    while time.monotonic() < started_s + 60 * minutes:
        camera, fault = rng.choice(list(Camera)), rng.choice(list(create_faults()))
        fault_counts[fault] += 1
        if fault == "driver restart":
            driver.restart_driver(camera, rng.choice([ReliabilityPolicy.RELIABLE, ReliabilityPolicy.BEST_EFFORT]))
        driver.publish_pairs(rng.uniform(0.1, 3), OVERLOAD_FACTOR * capacity_hz, camera, fault)
        driver.publish_pairs(rng.uniform(0.1, 3), OVERLOAD_FACTOR * capacity_hz)
        memory_mb.append(driver.process.read_status_field("RssAnon") * 1024 / 1e6)
    sent_hz = (driver.sent_counts.total() - initial_sent_count) / 2 / (time.monotonic() - started_s)
    driver.publish_pairs(5, capacity_hz / 2)
    report_count = len(driver.reports)
    driver.harness.wait_until(lambda: len(driver.reports) > report_count + 3, "the last diagnostics")

    quarter_length = max(len(memory_mb) // 4, 1)
    early_mb, late_mb = (
        median(memory_mb[quarter_length : 2 * quarter_length] or memory_mb),
        median(memory_mb[-quarter_length:]),
    )
    click.echo(f"Capacity {capacity_hz:.0f} Hz; sent {sent_hz:.0f} Hz, outages included. Faults: {dict(fault_counts)}")
    click.echo(f"Private memory: {early_mb:.0f} MB in the second quarter, {late_mb:.0f} MB in the last")
    click.echo(f"Peak resident memory: {driver.process.read_status_field('VmHWM') * 1024 / 1e6:.0f} MB")
    checks = {
        "memory is flat": late_mb - early_mb < MAX_MEMORY_GROWTH_MB,
        "the final mode is fused": driver.mode == "fused",
    }
    for component, values in driver.reports[-1].items():
        click.echo(f"{component}: " + ", ".join(f"{key} {value}" for key, value in values.items() if value.isdigit()))
    for camera in Camera:
        received_count, accounted_count = (
            driver.sum_counters(camera.value, *keys) for keys in (["received"], ["paired", "waiting", "dropped"])
        )
        checks[f"every {camera.value} frame received is counted"] = received_count == accounted_count
        uncounted_count = driver.sent_counts[camera] - driver.sum_counters(
            camera.value, "received", "lost_in_transport"
        )
        click.echo(
            f"{camera.value}: {driver.sent_counts[camera]} sent, {uncounted_count} neither received nor counted as lost"
        )
        # The node cannot count messages that a restarted driver publishes before DDS discovery completes.
        checks[f"{camera.value} frames are uncounted only at restarts"] = (
            uncounted_count <= fault_counts["driver restart"] * sent_hz
        )
    checks["every pair is counted"] = driver.sum_counters("fusion", "pairs") == driver.sum_counters(
        "fusion", "fused", "dropped"
    )
    coverage_counts = [
        driver.sum_counters("fusion", *keys) for keys in (["thermal_frames"], ["searched", "not_searched"])
    ]
    thermal_count = driver.sum_counters("thermal", "received", "lost_in_transport")
    checks["every thermal frame is searched or recorded as skipped"] = coverage_counts == [thermal_count, thermal_count]
    checks["no unexpected error"] = (
        not driver.sum_counters("fusion", "dropped_error") and "Traceback" not in driver.process.log
    )
    checks["the node exits with status 0"] = driver.process.stop() == 0
    return checks


@click.command(help=__doc__)
@click.option("--minutes", type=click.FloatRange(0.1), default=10.0)
@click.option("--size", type=(int, int), default=(640, 480), help="The visible image's width and height.")
@click.option("--model", default="misfit")
@click.option("--seed", default=0)
def main(minutes: float, size: tuple[int, int], model: str, seed: int) -> None:
    restrict_discovery_to_localhost()
    with open_ros_session(), start_node_with_harness({"model": model}) as (process, harness):
        checks = run_soak(SoakDriver(process, harness, size), minutes, random.Random(seed))
        log = process.log
    for name, passed in checks.items():
        click.echo(f"{'ok    ' if passed else 'FAILED'} {name}")
    if not all(checks.values()):
        sys.exit(f"End of the node's log:\n{log[-4000:]}")


if __name__ == "__main__":
    main()
