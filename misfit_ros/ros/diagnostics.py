"""Health reporting: counters and summaries on /diagnostics, with warnings and errors repeated in the log."""

import logging
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.node import Node

from misfit_ros.coverage import SkipReason
from misfit_ros.frames import SECOND_NS, Camera, CameraState
from misfit_ros.geolocation.navigation import NavigationBuffer
from misfit_ros.pairing import DropReason, Pairer
from misfit_ros.ros.camera_subscriber import CameraSubscriber
from misfit_ros.ros.handover import AlertHandover
from misfit_ros.ros.message_filters_pairer import MessageFiltersPairer
from misfit_ros.ros.publishers import OutputPublishers
from misfit_ros.ros.troubleshooting import explain_camera_timeout, explain_pairing_failure
from misfit_ros.ros.worker import PipelineWorker

log = logging.getLogger(__name__)
OK, WARN, ERROR = DiagnosticStatus.OK, DiagnosticStatus.WARN, DiagnosticStatus.ERROR
CAMERA_TIMEOUT_NS = 2_500_000_000
"""A camera that delivers no message for this long is reported as an error."""
RATE_WINDOW_PERIODS = 3
"""The number of diagnostic periods over which rates are averaged."""
SKIP_COUNT_KEYS = {reason: f"not_searched_{reason.name.lower()}" for reason in SkipReason}
"""The diagnostics key that counts the thermal frames skipped for each reason."""
SKIP_COUNT_KEYS[SkipReason.NOT_REQUESTED] = "not_searched_unwatched"


@dataclass(frozen=True)
class _CounterSnapshot:
    """The cumulative frame counters at one monotonic time. Rates are differences between snapshots."""

    time_ns: int
    received_counts: dict[Camera, int]
    pair_count: int
    outcome_counts: dict[str, int]


class DiagnosticsPublisher:
    """Publishes one status each for the two cameras, fusion and the alert outputs on /diagnostics."""

    PERIOD_S = 1.0

    def __init__(
        self,
        node: Node,
        subscribers: Mapping[Camera, CameraSubscriber],
        pairer: Pairer | MessageFiltersPairer,
        worker: PipelineWorker,
        publishers: OutputPublishers,
        navigation: NavigationBuffer,
        handover: AlertHandover,
    ) -> None:
        self._node, self._subscribers, self._pairer = node, subscribers, pairer
        self._worker, self._publishers, self._navigation = worker, publishers, navigation
        self._handover = handover
        self._publisher = node.create_publisher(DiagnosticArray, "/diagnostics", 10)
        self._snapshots = deque([self._snapshot_counters()], RATE_WINDOW_PERIODS + 1)
        self._previous_summaries: dict[str, tuple[bytes, str]] = {}

    def publish_diagnostics(self) -> None:
        """Publish the four statuses. Call this every PERIOD_S."""
        self._snapshots.append(self._snapshot_counters())
        statuses = [
            self._build_status(camera.value, self._summarize_camera(camera), self._collect_camera_values(camera))
            for camera in Camera
        ]
        statuses.append(self._build_status("fusion", self._summarize_fusion(), self._collect_fusion_values()))
        statuses.append(self._build_status("alerts", *self._handover.get_status()))
        message = DiagnosticArray(status=statuses)
        message.header.stamp = self._node.get_clock().now().to_msg()
        self._publisher.publish(message)

    def close(self) -> None:
        self._node.destroy_publisher(self._publisher)

    def _snapshot_counters(self) -> _CounterSnapshot:
        received_counts = {camera: subscriber.received_count for camera, subscriber in self._subscribers.items()}
        return _CounterSnapshot(
            time.monotonic_ns(), received_counts, self._worker.pair_count, self._worker.outcome_counts
        )

    def _count_recent_outcomes(self, outcome: str) -> int:
        return self._snapshots[-1].outcome_counts[outcome] - self._snapshots[0].outcome_counts[outcome]

    def _count_recent_frames(self, camera: Camera) -> int:
        return self._snapshots[-1].received_counts[camera] - self._snapshots[0].received_counts[camera]

    def _compute_rate_hz(self, count: int) -> float:
        return count * SECOND_NS / (self._snapshots[-1].time_ns - self._snapshots[0].time_ns)

    def _summarize_camera(self, camera: Camera) -> tuple[bytes, str]:
        """Return the diagnostic level and message for `camera`."""
        subscriber, result = self._subscribers[camera], self._worker.latest_result
        error = self._worker.get_image_error(camera)
        if time.monotonic_ns() - subscriber.last_arrival_ns > CAMERA_TIMEOUT_NS:
            return ERROR, explain_camera_timeout(self._node, subscriber) + (
                f". Its last image was invalid: {error}" if error else ""
            )
        if error:
            return WARN, f"bad image on {error}"
        if not subscriber.received_count:
            return OK, "starting"
        state = getattr(result, f"{camera.value}_state", CameraState.LIVE)
        return (OK, "live") if state is CameraState.LIVE else (WARN, f"{subscriber.topic} is {state.value}")

    def _summarize_fusion(self) -> tuple[bytes, str]:
        """Return the diagnostic level and message for fusion. Of several faults, the most severe is reported."""
        result = self._worker.latest_result
        if self._worker.pipeline_error:
            return ERROR, self._worker.pipeline_error
        if not self._count_recent_outcomes("fused"):
            if len(self._snapshots) <= RATE_WINDOW_PERIODS:
                return OK, "starting"
            has_recent_pairs = self._snapshots[-1].pair_count > self._snapshots[0].pair_count
            if not has_recent_pairs and all(self._count_recent_frames(camera) > 1 for camera in Camera):
                return ERROR, explain_pairing_failure(self._subscribers)
            has_bag_ended = all(
                subscriber.is_from_bag and not subscriber.publisher_infos for subscriber in self._subscribers.values()
            )
            return (WARN, "the bag has ended") if has_bag_ended else (ERROR, "no output")
        if reason := self._worker.coverage.get_snapshot().recent_miss:
            return WARN, f"some thermal frames were not searched, because {reason.value}"
        if self._pairer.warnings:
            return WARN, ". ".join(self._pairer.warnings.values())
        if result and result.mode != "fused":
            return WARN, f"the mode is {result.mode}"
        if self._count_recent_outcomes("overload") > self._count_recent_outcomes("fused") / 10:
            return WARN, "fusion cannot keep up and drops output images; try smaller images, or a lower rate"
        if result and result.alignment.state == "unconfirmed":
            return WARN, "the images do not confirm the alignment in use, so a person may show twice"
        if result and not result.alignment.locked and result.alignment.state != "off":
            return WARN, "the cameras are not aligned, so a person may show twice"
        return OK, "fusing"

    def _collect_camera_values(self, camera: Camera) -> dict[str, object]:
        subscriber, dropped_counts = self._subscribers[camera], self._pairer.dropped_counts[camera]
        return {
            "topic": subscriber.topic,
            "format": subscriber.image_format,
            "qos": "reliable" if subscriber.is_reliable else "best_effort",
            "rate_hz": self._compute_rate_hz(self._count_recent_frames(camera)),
            "stamp_age_s": subscriber.stamp_age_s,
            "lost_in_transport": subscriber.transport_loss_count,
            "received": subscriber.received_count,
            "paired": self._pairer.used_counts[camera],
            "waiting": self._pairer.count_waiting_frames(camera),
            **{f"dropped_{reason.value}": dropped_counts[reason] for reason in DropReason},
        }

    def _collect_fusion_values(self) -> dict[str, object]:
        outcomes, result = dict(self._snapshots[-1].outcome_counts), self._worker.latest_result
        coverage = self._worker.coverage.get_snapshot()
        values: dict[str, object] = {
            "rate_hz": self._compute_rate_hz(self._count_recent_outcomes("fused")),
            "pairs": self._worker.pair_count,
            "fused": outcomes.pop("fused"),
            **{f"dropped_{reason}": count for reason, count in outcomes.items()},
            "thermal_frames": coverage.thermal_frames,
            "searched": coverage.searched,
            **{key: self._worker.coverage.get_skip_count(reason) for reason, key in SKIP_COUNT_KEYS.items()},
            "clock_offset_s": self._pairer.offset_ns / SECOND_NS,
            "navigation_rejected": self._navigation.rejection_counts.total(),
            "navigation_problems": "; ".join(self._navigation.list_problems()),
            "subscribed_outputs": " ".join(self._publishers.subscribed_outputs),
        }
        if result:
            latencies_s = self._worker.latencies_s.copy()
            values |= {
                "mode": result.mode,
                "skew_s": self._worker.skew_ns / SECOND_NS,
                "alignment": result.alignment.state,
                "alignment_confidence": float(result.alignment.confidence),
                "positions": result.not_located or "given",
                "latency_median_s": np.median(latencies_s),
                "latency_max_s": max(latencies_s),
            }
        return values

    def _build_status(
        self, component: str, summary: tuple[bytes, str], values: Mapping[str, object]
    ) -> DiagnosticStatus:
        """Build the status of `component` from its (level, message) `summary`, and log a new fault or a recovery."""
        level, text = summary
        previous_level, previous_text = self._previous_summaries.get(component, (OK, ""))
        # Stamp differences in the text vary between reports, so numbers are ignored when comparing messages.
        if (
            level != OK
            and _split_non_numeric_words(text) != _split_non_numeric_words(previous_text)
            and text not in ". ".join(self._pairer.warnings.values())
        ):
            log.warning("%s", text)
        elif level == OK and previous_level != OK:
            log.info("%s: %s", component, text)
        self._previous_summaries[component] = summary
        node_name = self._node.get_fully_qualified_name()
        key_values = [
            KeyValue(key=key, value=f"{value:.3f}" if isinstance(value, float) else str(value))
            for key, value in values.items()
        ]
        return DiagnosticStatus(
            level=level, name=f"{node_name}: {component}", message=text, hardware_id=node_name, values=key_values
        )


def _split_non_numeric_words(text: str) -> list[str]:
    """Split `text` into words, omitting those that end in a digit."""
    return [word for word in text.split() if not word[-1].isdigit()]
