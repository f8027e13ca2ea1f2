"""The node's output publishers. Except for alerts, a message is built only if its topic has a subscriber."""

import copy
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from rclpy.node import Node
from rclpy.publisher import Publisher
from rclpy.qos import DurabilityPolicy, QoSProfile
from sensor_msgs.msg import CameraInfo
from std_msgs.msg import Header

from misfit_ros import views
from misfit_ros.frames import Pair, get_image_size
from misfit_ros.geolocation import GeoPosition
from misfit_ros.geolocation.navigation import NavigationBuffer
from misfit_ros.imaging.resizing import resize_to_max_side
from misfit_ros.pipeline import Result
from misfit_ros.ros.alert_queue import AlertQueue
from misfit_ros.ros.alerts import MAX_ALERTED_TRACKS, AlertPublisher
from misfit_ros.ros.detection_messages import (
    build_detections_message,
    build_hot_spots_message,
    build_markers_message,
    build_target_message,
)
from misfit_ros.ros.link import Link
from misfit_ros.ros.messages import (
    OUTPUT_TOPICS,
    build_image_message,
    build_status_message,
    build_time_message,
)
from misfit_ros.ros.video_messages import VIDEO_MESSAGE_BUILDERS
from misfit_ros.ros.view_streams import H264Stream, JpegStream, ViewStream
from misfit_ros.ros.work_queue import WorkQueue

POSITION_PERIOD_S = 1.0
PREVIEW_MAX_SIDE_PX = 480
VIEW_OUTPUTS = [name for name in OUTPUT_TOPICS if name.startswith(("view", "preview"))]


class OutputPublishers:
    """Publishes pipeline results on the topics under fusion/.

    Views are rendered and published on a separate thread, so that they delay neither fusion nor alerts.
    """

    def __init__(self, node: Node, navigation: NavigationBuffer) -> None:
        self.camera_info: CameraInfo | None = None
        """The visible camera's latest CameraInfo, which also describes the fused image."""
        self._node, self._navigation = node, navigation
        self._publishers = {name: self._create_publisher(name) for name in OUTPUT_TOPICS}
        self._link = Link()
        alert_queue = AlertQueue(self._link, self._publishers["alerts"]) if "alerts" in self._publishers else None
        self._alert_queue, self.alerts = alert_queue, AlertPublisher(alert_queue)
        self._view_streams: list[ViewStream] = [
            JpegStream(node, self._link, self._publishers["view/compressed"], alert_queue)
        ]
        self._view_streams += [
            H264Stream(node, self._link, self._publishers[name], alert_queue, build_message)
            for name, build_message in VIDEO_MESSAGE_BUILDERS.items()
            if name in self._publishers
        ]
        self._link.start(alert_queue.publish_queued if alert_queue else lambda: False)
        newest_view: deque[tuple[Result, Header]] = deque(maxlen=1)
        self._view_queue = WorkQueue("views", self._publish_views, newest_view)
        self._visible_frame_id: str | None = None
        self._has_viewers = False
        self._next_positions_s = 0.0
        self._pending_positions: dict[int, GeoPosition | None] = {}
        """Positions to publish on fusion/targets and fusion/markers, by target ID. None retracts the target."""
        self._target_ids: dict[int, int] = {}
        """The latest target ID of each geolocated track that has not been retracted."""

    def publish_result(self, pair: Pair, result: Result) -> float:
        """Publish every output of a fused pair and return the latency in seconds.

        The latency runs from the arrival of the pair's later image to the publication of fusion/image.
        """
        header = self._build_header(pair)
        self._publish_alerts(result, header)
        self._publish_if_subscribed("image", lambda: build_image_message(result.fused, header))
        arrival_ns = max(frame.arrival_ns for frame in (pair.visible, pair.thermal) if frame)
        latency_s = (time.monotonic_ns() - arrival_ns) / 1e9
        self._publish_if_subscribed("camera_info", lambda: self._build_camera_info(result, header))
        self._publish_tracks(result, header)
        self._publish_if_subscribed("attention/visible", lambda: build_image_message(result.attention_visible, header))
        self._publish_if_subscribed("attention/thermal", lambda: build_image_message(result.attention_thermal, header))
        self._publish_if_subscribed("thermal", lambda: build_image_message(result.aligned_thermal, header))
        self._publish_if_subscribed("status", lambda: build_status_message(pair, result, header, latency_s))
        had_viewers, self._has_viewers = self._has_viewers, any(map(self._has_subscribers, VIEW_OUTPUTS))
        if self._has_viewers or had_viewers:  # one more call lets an H.264 stream see that its last subscriber left
            self._view_queue.put((result, header))
        return latency_s

    def publish_detections(self, pair: Pair, result: Result) -> None:
        """Publish the outputs that need no fused image: alerts, hot spots, detections, targets and markers."""
        header = self._build_header(pair)
        self._publish_alerts(result, header)
        self._publish_tracks(result, header)

    @property
    def subscribed_outputs(self) -> list[str]:
        return [name for name in self._publishers if self._has_subscribers(name)]

    def close(self) -> None:
        self._view_queue.close()
        self._link.close()
        for publisher in self._publishers.values():
            self._node.destroy_publisher(publisher)

    def recover_stalled_alerts(self) -> None:
        """Recreate the alert publisher if its history blocks a slow link. Call this from an executor timer."""
        if self._alert_queue and self._alert_queue.detect_stalled_history():
            stalled_publisher, self._publishers["alerts"] = self._publishers["alerts"], self._create_publisher("alerts")
            self._alert_queue.replace_publisher(self._publishers["alerts"])
            self._node.destroy_publisher(stalled_publisher)

    def _create_publisher(self, name: str) -> Publisher:
        message_type, depth = OUTPUT_TOPICS[name]
        return self._node.create_publisher(message_type, f"fusion/{name}", _build_qos_profile(name, depth))

    def _has_subscribers(self, name: str) -> bool:
        return name in self._publishers and self._publishers[name].get_subscription_count() > 0

    def _publish_if_subscribed(self, name: str, build_message: Callable[[], Any]) -> None:
        if self._has_subscribers(name):
            self._publishers[name].publish(build_message())

    def _build_header(self, pair: Pair) -> Header:
        """Return the output header, which is the visible image's.

        Without a visible image, the output stays on the visible grid, so it keeps the last visible `frame_id` and takes
        the pair's stamp.
        """
        if pair.visible:
            self._visible_frame_id = pair.visible.frame_id
            return Header(stamp=build_time_message(pair.visible.stamp_ns), frame_id=pair.visible.frame_id)
        assert pair.thermal
        frame_id = pair.thermal.frame_id if self._visible_frame_id is None else self._visible_frame_id
        return Header(stamp=build_time_message(pair.stamp_ns), frame_id=frame_id)

    def _build_camera_info(self, result: Result, header: Header) -> CameraInfo:
        width, height = get_image_size(result.fused)
        info = copy.copy(self.camera_info) or CameraInfo(width=width, height=height)  # a zero K means uncalibrated
        info.header = header
        return info

    def _publish_alerts(self, result: Result, header: Header) -> None:
        """Publish alerts and queue target positions. This runs first, so that no other output's error can lose them."""
        for track_id in result.osd_track_ids:
            self._release_target(self._target_ids.pop(track_id, None))
        for hot_spot in result.hot_spots:
            if hot_spot.place:
                previous_target_id = self._target_ids.get(hot_spot.track_id)
                self._target_ids[hot_spot.track_id] = hot_spot.target_id
                if previous_target_id != hot_spot.target_id:
                    self._release_target(previous_target_id)
                self._pending_positions[hot_spot.target_id] = hot_spot.place
        while len(self._target_ids) > MAX_ALERTED_TRACKS:
            del self._target_ids[next(iter(self._target_ids))]
        if self.alerts.publish_alerts(result, header):
            self._next_positions_s = 0.0

    def _release_target(self, target_id: int | None) -> None:
        """Queue the immediate retraction of a target that a track has left, unless another track belongs to it."""
        if target_id is not None and target_id not in self._target_ids.values():
            self._pending_positions[target_id], self._next_positions_s = None, 0.0

    def _publish_tracks(self, result: Result, header: Header) -> None:
        """Publish hot spots and detections, and the queued target positions if they are due."""
        self._publish_if_subscribed("hot_spots", lambda: build_hot_spots_message(result, header))
        if result.searched:  # that type cannot tell an empty frame from one that was not searched
            self._publish_if_subscribed("detections", lambda: build_detections_message(result, header))
        if self._pending_positions and time.monotonic() >= self._next_positions_s:
            self._publish_positions(Header(stamp=header.stamp, frame_id=result.settings.ground.world_frame))

    def _publish_positions(self, header: Header) -> None:
        """Publish the queued positions as targets and markers. After an exception they stay queued."""
        positions, self._next_positions_s = self._pending_positions, time.monotonic() + POSITION_PERIOD_S
        for target_id, position in positions.items() if self._has_subscribers("targets") else ():
            self._publishers["targets"].publish(build_target_message(target_id, position, header))
        if origin := self._navigation.world_origin:
            self._publish_if_subscribed("markers", lambda: build_markers_message(positions, origin, header))
        self._pending_positions = {}

    def _publish_views(self, item: tuple[Result, Header]) -> None:
        result, header = item
        view_settings = result.settings.view
        self._publish_if_subscribed("view", lambda: build_image_message(views.render(result, view_settings), header))
        self._publish_if_subscribed(
            "preview/visible",
            lambda: build_image_message(resize_to_max_side(result.visible, PREVIEW_MAX_SIDE_PX), header),
        )
        self._publish_if_subscribed(
            "preview/thermal",
            lambda: build_image_message(resize_to_max_side(result.thermal_grey, PREVIEW_MAX_SIDE_PX), header),
        )
        for stream in self._view_streams:
            stream.publish_view(result, header)


def _build_qos_profile(name: str, depth: int) -> QoSProfile:
    """Return the QoS of output `name`. Alerts are transient-local, so late or reconnecting subscribers get them."""
    durability = DurabilityPolicy.TRANSIENT_LOCAL if name == "alerts" else DurabilityPolicy.VOLATILE
    return QoSProfile(depth=depth, durability=durability)
