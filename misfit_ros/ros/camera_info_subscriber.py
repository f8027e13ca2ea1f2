"""Subscriptions to the two cameras' optional CameraInfo topics."""

from collections.abc import Callable
from functools import partial

from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import CameraInfo
from std_msgs.msg import Header

from misfit_ros.frames import CAMERA_INFO_TOPICS, Camera, derive_camera_info_topics
from misfit_ros.ros.messages import IMAGE_TOPICS


class CameraInfoSubscriber:
    """Calls `on_change(camera, info, image_topic)` for each camera's first CameraInfo and whenever it changes."""

    def __init__(self, node: Node, on_change: Callable[[Camera, CameraInfo, str], None]) -> None:
        self._node, self._on_change = node, on_change
        self._latest_infos: dict[Camera, CameraInfo] = {}
        qos = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)  # compatible with every publisher
        self._subscriptions = [
            node.create_subscription(CameraInfo, topic, partial(self._on_camera_info, camera), qos)
            for camera, topic in _resolve_info_topics(node).items()
        ]

    def close(self) -> None:
        for subscription in self._subscriptions:
            self._node.destroy_subscription(subscription)

    def _on_camera_info(self, camera: Camera, info: CameraInfo) -> None:
        info.header = Header()
        if info != self._latest_infos.get(camera):
            self._latest_infos[camera] = info
            self._on_change(camera, info, self._node.resolve_topic_name(IMAGE_TOPICS[camera]))


def _resolve_info_topics(node: Node) -> dict[Camera, str]:
    """Return each camera's CameraInfo topic.

    That is `camera_info` in the image topic's namespace, unless the default CameraInfo topic is remapped or both image
    topics share a namespace.
    """
    sibling_topics = derive_camera_info_topics(
        {camera: node.resolve_topic_name(name) for camera, name in IMAGE_TOPICS.items()}
    )
    remapped_topics = {
        name
        for name in CAMERA_INFO_TOPICS.values()
        if node.resolve_topic_name(name) != node.resolve_topic_name(name, only_expand=True)
    }
    return {
        camera: name if name in remapped_topics else sibling_topics.get(camera, name)
        for camera, name in CAMERA_INFO_TOPICS.items()
    }
