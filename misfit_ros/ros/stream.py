"""The data path of an active node: camera subscribers, pairer, pipeline worker and output publishers."""

import time

from rclpy.node import Node

from misfit_ros.allocator import trim_heap
from misfit_ros.coverage import SkipReason
from misfit_ros.errors import SettingsError
from misfit_ros.frames import Camera, Frame, Pair
from misfit_ros.pairing import Pairer
from misfit_ros.pipeline import Pipeline
from misfit_ros.ros.camera_info_subscriber import CameraInfoSubscriber
from misfit_ros.ros.camera_subscriber import CameraSubscriber
from misfit_ros.ros.diagnostics import DiagnosticsPublisher
from misfit_ros.ros.handover import AlertHandover, create_senders
from misfit_ros.ros.message_filters_pairer import MessageFiltersPairer
from misfit_ros.ros.navigation_subscriber import NavigationSubscriber
from misfit_ros.ros.publishers import OutputPublishers
from misfit_ros.ros.session import create_steady_clock
from misfit_ros.ros.worker import PipelineWorker

PAIRER_POLL_PERIOD_S = 0.05
SUBSCRIPTION_UPDATE_PERIOD_S = 0.2
ALERT_RECOVERY_PERIOD_S = 0.25
HEAP_TRIM_PERIOD_S = 10.0


class FusionStream:
    """Owns the subscriptions, publishers, timers and worker that exist between activation and deactivation."""

    def __init__(self, node: Node, pipeline: Pipeline) -> None:
        self._node, self._pipeline = node, pipeline
        sync, alerts = pipeline.settings.sync, pipeline.settings.alerts
        senders = create_senders(alerts)  # first, so that its errors leave no subscription behind
        self._pairer = (
            MessageFiltersPairer(sync) if sync.policy == "message_filters" else Pairer(sync, every_thermal=True)
        )
        self._camera_subscribers = {camera: CameraSubscriber(node, camera, self._on_frame) for camera in Camera}
        topics = {camera: subscriber.topic for camera, subscriber in self._camera_subscribers.items()}
        if topics[Camera.VISIBLE] == topics[Camera.THERMAL]:
            raise SettingsError(
                f"both cameras are set to {topics[Camera.VISIBLE]}, but each needs a topic of its own. "
                "For an aircraft that streams one lens at a time, give its saved files to `misfit fuse`"
            )
        self._navigation_subscriber = NavigationSubscriber(node, pipeline.settings, topics[Camera.THERMAL])
        self._publishers = OutputPublishers(node, self._navigation_subscriber.navigation)
        self.worker = PipelineWorker(pipeline, self._publishers)
        self._handover = AlertHandover(alerts.log_file, senders, node.get_fully_qualified_name(), self.worker.coverage)
        self._publishers.alerts.add_listener(self._handover.handle_alert)
        self.worker.on_result = self._handover.handle_result
        self._camera_info_subscriber = CameraInfoSubscriber(node, self.worker.set_camera_info)
        self._diagnostics = DiagnosticsPublisher(
            node,
            self._camera_subscribers,
            self._pairer,
            self.worker,
            self._publishers,
            self._navigation_subscriber.navigation,
            self._handover,
        )
        clock = create_steady_clock()
        timer_callbacks = {
            PAIRER_POLL_PERIOD_S: self._poll_pairer,
            SUBSCRIPTION_UPDATE_PERIOD_S: self._update_subscriptions,
            DiagnosticsPublisher.PERIOD_S: self._diagnostics.publish_diagnostics,
            ALERT_RECOVERY_PERIOD_S: self._publishers.recover_stalled_alerts,
            HEAP_TRIM_PERIOD_S: trim_heap,
        }
        self._timers = [
            node.create_timer(period_s, callback, clock=clock) for period_s, callback in timer_callbacks.items()
        ]
        self._update_subscriptions()

    def close(self) -> None:
        for timer in self._timers:
            self._node.destroy_timer(timer)
        for subscriber in self._camera_subscribers.values():
            subscriber.close()
        for component in (
            self._navigation_subscriber,
            self._camera_info_subscriber,
            self._diagnostics,
            self.worker,
            self._handover,
            self._publishers,
        ):
            component.close()

    def _on_frame(self, frame: Frame) -> None:
        loss_count = self._camera_subscribers[Camera.THERMAL].transport_loss_count
        new_loss_count = loss_count - self.worker.coverage.get_skip_count(SkipReason.TRANSPORT)
        if new_loss_count:
            self.worker.coverage.record_dropped_frames(SkipReason.TRANSPORT, new_loss_count)
        self._submit_pairs(self._pairer.add(frame))

    def _poll_pairer(self) -> None:
        self._submit_pairs(self._pairer.poll(time.monotonic_ns()))

    def _submit_pairs(self, pairs: list[Pair]) -> None:
        for pair in pairs:
            self.worker.submit_pair(self._navigation_subscriber.navigation.attach_captures(pair))

    def _update_subscriptions(self) -> None:
        topics = self._pipeline.settings.topics
        self._camera_subscribers[Camera.VISIBLE].update_subscription(topics.visible_qos)
        self._camera_subscribers[Camera.THERMAL].update_subscription(topics.thermal_qos)
        self._navigation_subscriber.update_subscriptions()
