"""Diagnostic messages that give the likely cause of missing output and the setting that corrects it."""

from collections.abc import Mapping

from rclpy.node import Node
from rclpy.qos import ReliabilityPolicy

from misfit_ros.frames import Camera
from misfit_ros.imaging.video_packets import VIDEO_MESSAGE_DEFINITIONS
from misfit_ros.ros.camera_subscriber import CameraSubscriber
from misfit_ros.ros.messages import IMAGE_TOPICS, IMAGE_TYPES

MAX_LISTED_TOPICS = 8


def explain_camera_timeout(node: Node, subscriber: CameraSubscriber) -> str:
    """Return the likely reason, found from the ROS graph, why `subscriber` receives no images, and the remedy."""
    camera, topic = subscriber.camera.value, subscriber.topic
    remap_hint = f"Set {camera}_topic:=TOPIC in the launch command, or -r {IMAGE_TOPICS[subscriber.camera]}:=TOPIC"
    topic_types = {publisher.topic_type for publisher in subscriber.publisher_infos}
    if not topic_types and subscriber.received_count and subscriber.is_from_bag:
        return f"the bag has ended, or its player has stopped, after {subscriber.received_count} images on {topic}"
    if not topic_types:
        if image_topics := _list_image_topics(node):
            return (
                f"nothing publishes {topic}, the {camera} camera. Images are on {', '.join(image_topics)}. {remap_hint}"
            )
        return (
            f"nothing publishes {topic}, the {camera} camera, or any other image. "
            "Start the driver or the bag, with the same ROS_DOMAIN_ID as this node"
        )
    if not topic_types & IMAGE_TYPES.keys() and (video_types := topic_types & VIDEO_MESSAGE_DEFINITIONS.keys()):
        return f"{topic} carries video that cannot be received until {min(video_types).partition('/')[0]} is installed"
    if not topic_types & IMAGE_TYPES.keys():
        return f"{topic} carries {', '.join(sorted(topic_types))}, not Image or CompressedImage. {remap_hint}"
    if any(publisher.qos_profile.reliability != ReliabilityPolicy.RELIABLE for publisher in subscriber.publisher_infos):
        if subscriber.is_reliable:
            return f"{topic} is best-effort, which a reliable subscription cannot hear. Set topics.{camera}_qos to auto"
        return (
            f"{topic} has a best-effort publisher, but no image arrives. Check the camera; "
            "if it runs, its images are too large for best effort: make it reliable, "
            "or give it this package's Fast DDS profile"
        )
    node_names = ", ".join(sorted({publisher.node_name for publisher in subscriber.publisher_infos}))
    state = (
        f"has stopped after {subscriber.received_count} images" if subscriber.received_count else "has sent no image"
    )
    return f"{topic} {state}, though {node_names} still advertises it. Check the {camera} camera and its driver"


def explain_pairing_failure(subscribers: Mapping[Camera, CameraSubscriber]) -> str:
    """Return the error text for when both cameras deliver frames but their stamps are too far apart to pair."""
    visible, thermal = (subscribers[camera] for camera in Camera)
    return (
        f"{visible.topic} and {thermal.topic} both arrive, but no frames pair: thermal stamps are "
        f"{visible.stamp_age_s - thermal.stamp_age_s:+.2f} s from visible stamps. "
        "Set sync.policy to nearest and sync.clock to auto, or correct sync.offset_s or sync.max_skew_s"
    )


def _list_image_topics(node: Node) -> list[str]:
    """Return up to MAX_LISTED_TOPICS image topics that other nodes publish, sorted by name."""
    own_identity = node.get_name(), node.get_namespace()
    image_topics = [
        topic
        for topic, types in node.get_topic_names_and_types()
        if IMAGE_TYPES.keys() & types
        and any(
            (info.node_name, info.node_namespace) != own_identity for info in node.get_publishers_info_by_topic(topic)
        )
    ]
    return sorted(image_topics)[:MAX_LISTED_TOPICS]
