"""A ROS client that simulates both cameras and a viewer, for the demo, the benchmark and the tests."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

from rclpy.exceptions import InvalidHandle
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from sensor_msgs.msg import Image
from std_msgs.msg import Header

from misfit_ros.demo.node_process import NodeProcess
from misfit_ros.errors import MisfitError
from misfit_ros.frames import Array, Camera, Frame, Size
from misfit_ros.recordings.bags.messages import serialize_message
from misfit_ros.recordings.bags.telemetry import TelemetryEncoder
from misfit_ros.ros.messages import (
    IMAGE_TOPICS,
    OUTPUT_TOPICS,
    build_image_message,
    build_time_message,
    load_message_type,
)

DEFAULT_TIMEOUT_S = 180.0
"""Long enough for the node's first start, which JIT-compiles the kernels, on a slow or busy computer."""
QUEUE_DEPTH = 30


class NodeHarness:
    """Publishes camera images to a fusion node in `namespace` and subscribes to its outputs.

    Subscription callbacks run on a background thread. `check_process` must raise if the node's process has exited,
    which aborts any wait.
    """

    def __init__(self, namespace: str, check_process: Callable[[], None] = lambda: None) -> None:
        self.node = Node("harness", namespace=namespace, start_parameter_services=False)
        self.camera_publishers = {
            camera: self.node.create_publisher(Image, topic, QUEUE_DEPTH) for camera, topic in IMAGE_TOPICS.items()
        }
        self._check_process, self._telemetry = check_process, TelemetryEncoder()
        self._telemetry_publishers: dict[str, Any] = {}
        self._executor_error: Exception | None = None
        self._closed = False
        self._guard_condition = self.node.create_guard_condition(lambda: None)
        self._executor = SingleThreadedExecutor()
        self._executor.add_node(self.node)
        self._thread = threading.Thread(target=self._spin_executor, name="harness", daemon=True)
        self._thread.start()

    def subscribe_output(self, output: str, callback: Callable[[Any], None]) -> Any:
        """Subscribe to fusion/`output`."""
        return self.node.create_subscription(OUTPUT_TOPICS[output][0], f"fusion/{output}", callback, QUEUE_DEPTH)

    def publish_frame(self, frame: Frame, image: Array | None = None) -> None:
        """Publish `frame` on its camera's topic. Pass `image` if the frame is already decoded."""
        header = Header(stamp=build_time_message(frame.stamp_ns), frame_id=frame.frame_id)
        self.camera_publishers[frame.camera].publish(
            build_image_message(frame.load() if image is None else image, header)
        )

    def publish_telemetry(self, frame: Frame, size: Size) -> list[Any]:
        """Publish the navigation messages for `frame.capture`, and return all telemetry publishers created so far."""
        for topic, message in self._telemetry.encode_capture(frame, size):
            if topic not in self._telemetry_publishers:
                self._telemetry_publishers[topic] = self.node.create_publisher(
                    load_message_type(message.__msgtype__), topic, QUEUE_DEPTH
                )
            self._telemetry_publishers[topic].publish(bytes(serialize_message(message)))
        return list(self._telemetry_publishers.values())

    def check_health(self) -> None:
        """Raise if the node's process has exited or a subscription callback has raised."""
        self._check_process()
        if self._executor_error:
            raise self._executor_error

    def wait_until(
        self, condition: Callable[[], object], description: str, timeout_s: float = DEFAULT_TIMEOUT_S
    ) -> None:
        """Poll `condition` until it is true, or raise MisfitError naming `description` after `timeout_s`."""
        deadline = time.monotonic() + timeout_s
        while not condition():
            self.check_health()
            if time.monotonic() > deadline:
                raise MisfitError(f"timed out after {timeout_s:g} s waiting for {description}")
            time.sleep(0.01)

    def wait_for_node(self) -> None:
        """Wait until the node has subscribed to both camera topics."""
        self.wait_until(
            lambda: all(self.camera_publishers[camera].get_subscription_count() for camera in Camera), "the node"
        )

    def close(self) -> None:
        self._closed = True
        self._guard_condition.trigger()
        self._thread.join()
        self._executor.shutdown()
        self.node.destroy_node()

    def _spin_executor(self) -> None:
        try:
            while not self._closed:
                with suppress(InvalidHandle):  # another thread destroyed an entity while the executor listed it
                    self._executor.spin_once()
        except Exception as error:
            self._executor_error = error


def create_unique_namespace() -> str:
    return f"/misfit_{uuid.uuid4().hex[:8]}"


@contextmanager
def start_node_with_harness(
    settings: Mapping[str, object], ros_arguments: Sequence[str] = ()
) -> Iterator[tuple[NodeProcess, NodeHarness]]:
    """Start a node process and a harness in a unique namespace, and yield both without waiting for the node."""
    namespace = create_unique_namespace()
    with closing(NodeProcess(namespace, settings, ros_arguments)) as process:  # noqa: SIM117
        with closing(NodeHarness(namespace, process.check_running)) as harness:
            yield process, harness
