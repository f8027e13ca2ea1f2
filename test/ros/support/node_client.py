"""A test client that records a node's outputs and calls its services. Tests wait for conditions, not fixed delays."""

import time
from collections import defaultdict

import numpy as np
from diagnostic_msgs.msg import DiagnosticArray
from lifecycle_msgs.msg import Transition
from lifecycle_msgs.srv import ChangeState, GetState
from rcl_interfaces.srv import GetParameters, SetParametersAtomically
from rclpy.parameter import Parameter, parameter_value_to_python
from rclpy.qos import QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import Image
from std_msgs.msg import Header
from std_srvs.srv import Trigger

from misfit_ros.demo.harness import NodeHarness
from misfit_ros.frames import Camera, stamp_to_ns
from misfit_ros.imaging.encodings import decode_message
from misfit_ros.recordings.flight import Flight
from misfit_ros.ros.messages import IMAGE_TOPICS, build_image_message, build_time_message
from misfit_ros.settings import Settings
from misfit_ros.settings.files import NODE_NAME

FAST_SETTINGS = {"model": "lut", "threads": 1}
DETERMINISTIC_SETTINGS = {
    "sync.clock": "stamps",
    "sync.max_wait_s": 60,
    "sync.lost_after_s": 3600,
    "topics.max_backlog_s": 60,
    "alignment.mode": "off",
}
"""Settings that disable timeouts, so that the output depends only on stamps and not on CPU load."""
FLIGHT = Flight(visible_size=(320, 240), thermal_size=(160, 128))
FRAME_PERIOD_NS = 50_000_000


def get_stamp_ns(index):
    return FLIGHT.start_ns + index * FRAME_PERIOD_NS


def build_header(camera, stamp_ns):
    return Header(stamp=build_time_message(stamp_ns), frame_id=f"{camera.value}_frame")


def render_image(camera, index):
    return getattr(FLIGHT, camera.value)(index * FRAME_PERIOD_NS / 1e9)


def build_camera_message(camera, index, offset_ns=0):
    return build_image_message(render_image(camera, index), build_header(camera, get_stamp_ns(index) + offset_ns))


def decode_image(image):
    return decode_message(image, Camera.VISIBLE if image.encoding == "rgb8" else Camera.THERMAL)


def assert_image_matches(image, expected):
    """Assert that the `image` message matches the `expected` array.

    A small tolerance is needed because fast-math kernels round a few pixels differently in each process.
    """
    assert (decode_image(image).shape, decode_image(image).dtype) == (expected.shape, expected.dtype)
    difference = np.abs(decode_image(image) - expected.astype(int))
    assert np.mean(difference > 0) < 0.002 and difference.max() <= 8


class NodeClient(NodeHarness):
    def __init__(self, namespace, check_process=lambda: None):
        super().__init__(namespace, check_process)
        self.received = defaultdict(list)
        self.pair_index = 0
        """The index in FLIGHT of the next pair to publish."""
        self._node_name = f"{namespace}/{NODE_NAME}"
        self._diagnostic_reports = []
        self._service_clients = {}
        self._recorded_outputs = set()
        self.node.create_subscription(DiagnosticArray, "/diagnostics", self._on_diagnostics, 100)

    def restart_node(self, settings=(), outputs=("status",)):
        """Reconfigure and activate the node with FAST_SETTINGS plus `settings`, and record `outputs`."""
        for state, transition in (("active", "deactivate"), ("inactive", "cleanup")):
            if self.get_state() == state:  # the node responds only after its own startup
                assert self.change_state(transition)
        assert self.set_parameters(Settings().apply_changes(FAST_SETTINGS | dict(settings)).get_values()).successful
        assert self.change_state("configure")
        assert self.change_state("activate")
        self.record_outputs(*outputs)
        return self

    def record_outputs(self, *outputs):
        """Append the messages of `outputs` to `received`, and wait until both sides have discovered each other."""
        for output in set(outputs) - self._recorded_outputs:
            self.subscribe_output(output, self.received[output].append)
        self._recorded_outputs.update(outputs)
        self.wait_for_diagnostics(
            lambda: set(outputs) <= set(self.get_diagnostic_value("fusion", "subscribed_outputs").split())
        )
        self.wait_until(
            lambda: all(publisher.get_subscription_count() for publisher in self.camera_publishers.values()),
            "subscriptions",
        )

    def recreate_publisher(self, camera, message_type=Image, suffix="", reliable=True, topic=None):
        """Simulate a restart of the camera's driver with the given message type, topic and reliability."""
        self.destroy_publisher(camera)
        reliability = ReliabilityPolicy.RELIABLE if reliable else ReliabilityPolicy.BEST_EFFORT
        qos = QoSProfile(depth=30, reliability=reliability)
        self.camera_publishers[camera] = self.node.create_publisher(
            message_type, topic or IMAGE_TOPICS[camera] + suffix, qos
        )

    def destroy_publisher(self, camera):
        if camera in self.camera_publishers:
            self.node.destroy_publisher(self.camera_publishers.pop(camera))

    def publish_pair(self, **transforms):
        """Publish the next pair of FLIGHT and return its stamp.

        The keywords `visible` and `thermal` take a function that transforms that message, or returns None to drop it.
        """
        for camera, publisher in self.camera_publishers.items():
            if (
                message := transforms.get(camera.value, lambda unchanged: unchanged)(
                    build_camera_message(camera, self.pair_index)
                )
            ) is not None:
                publisher.publish(message)
        self.pair_index += 1
        return get_stamp_ns(self.pair_index - 1)

    def fuse_pair(self, output="status", **transforms):
        """Publish the next pair and return its message on fusion/`output`."""
        stamp_ns = self.publish_pair(**transforms)
        return self.wait_for_output(output, stamp_ns)

    def wait_for_output(self, output, stamp_ns):
        def find_matches():
            return [message for message in self.received[output] if stamp_to_ns(message.header.stamp) == stamp_ns]

        self.wait_until(find_matches, f"fusion/{output} at {stamp_ns}", 60)
        return find_matches()[-1]

    def stream_until(self, condition, description, **transforms):
        """Publish pairs at about 20 Hz until `condition` is true."""

        def publish_and_check():
            self.publish_pair(**transforms)
            time.sleep(FRAME_PERIOD_NS / 1e9 - 0.012)
            return condition()

        self.wait_until(publish_and_check, description, 60)

    def stream_until_status(self, transforms=(), **fields):
        """Publish pairs until a new status message has the given field values, and return that message."""
        start_index = len(self.received["status"])

        def find_matches():
            new_statuses = self.received["status"][start_index:]
            return [
                status for status in new_statuses if all(getattr(status, key) == value for key, value in fields.items())
            ]

        self.stream_until(find_matches, f"a status with {fields}", **dict(transforms))
        return find_matches()[0]

    def get_diagnostic_status(self, component):
        """Return the latest DiagnosticStatus of `component`: visible, thermal or fusion."""
        return self._diagnostic_reports[-1][component]

    def get_diagnostic_value(self, component, key):
        return {entry.key: entry.value for entry in self.get_diagnostic_status(component).values}[key]

    def has_diagnostic_text(self, component, text):
        return text in self.get_diagnostic_status(component).message

    def wait_for_diagnostics(self, condition=lambda: True):
        """Wait until a new diagnostic report has arrived and `condition` is true."""
        report_count = len(self._diagnostic_reports)
        self.wait_until(lambda: len(self._diagnostic_reports) > report_count and condition(), "a diagnostic report")

    def call_service(self, service_type, service, **fields):
        if service not in self._service_clients:
            self._service_clients[service] = self.node.create_client(service_type, service)
        self.wait_until(self._service_clients[service].service_is_ready, service)
        futures, start_s = [], time.monotonic()

        def has_response():
            # Fast DDS drops a response if the server has not yet discovered the client. Only a query can be repeated.
            if not futures or (service_type is GetState and time.monotonic() - start_s > 5 * len(futures)):
                futures.append(self._service_clients[service].call_async(service_type.Request(**fields)))
            return any(future.done() for future in futures)

        self.wait_until(has_response, f"a response from {service}")
        return next(future.result() for future in futures if future.done())

    def call_trigger(self, service):
        return self.call_service(Trigger, f"fusion/{service}")

    def get_state(self):
        return self.call_service(GetState, f"{NODE_NAME}/get_state").current_state.label

    def change_state(self, name):
        transition = Transition(id=getattr(Transition, f"TRANSITION_{name.upper()}"))
        return self.call_service(ChangeState, f"{NODE_NAME}/change_state", transition=transition).success

    def set_parameters(self, values):
        parameters = [Parameter(name, value=value).to_parameter_msg() for name, value in values.items()]
        return self.call_service(
            SetParametersAtomically, f"{NODE_NAME}/set_parameters_atomically", parameters=parameters
        ).result

    def get_parameter(self, name):
        return parameter_value_to_python(
            self.call_service(GetParameters, f"{NODE_NAME}/get_parameters", names=[name]).values[0]
        )

    def _on_diagnostics(self, array):
        statuses = {
            status.name.rpartition(" ")[2]: status for status in array.status if status.hardware_id == self._node_name
        }
        if statuses:
            self._diagnostic_reports.append(statuses)
