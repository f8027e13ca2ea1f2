"""Publication of a live video stream on the two camera topics."""

from contextlib import closing

import cv2
from rclpy.node import Node
from sensor_msgs.msg import Image
from std_msgs.msg import Header

from misfit_ros.imaging.live_layout import LayoutTracker
from misfit_ros.imaging.live_stream import LiveStream
from misfit_ros.ros.messages import IMAGE_TOPICS, build_image_message, build_time_message

QUEUE_DEPTH = 10


def publish_stream(url: str, split: str, listen: bool) -> None:
    """Publish the cameras in the stream at `url` as rgb8 images with equal stamps, until KeyboardInterrupt.

    `split` is the argument of `LayoutTracker`, and `listen` that of `LiveStream`. The node decodes the thermal palette.
    """
    cv2.setNumThreads(1)  # leaves the other cores to the fusion node
    node, layout_tracker = Node("misfit_stream", start_parameter_services=False), LayoutTracker(split)
    try:
        publishers = {
            camera: node.create_publisher(Image, topic, QUEUE_DEPTH) for camera, topic in IMAGE_TOPICS.items()
        }
        with closing(LiveStream(url, listen)) as stream:
            for frame in stream.read_frames():
                for stamp_ns, images in layout_tracker.split_frame(*frame):
                    for camera, image in images.items():
                        header = Header(stamp=build_time_message(stamp_ns), frame_id=camera.value)
                        publishers[camera].publish(build_image_message(image, header))
    finally:
        node.destroy_node()
