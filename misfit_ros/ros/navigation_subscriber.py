"""Subscriptions to the optional position, attitude and range topics that geolocation uses."""

import logging
import re
import time
from functools import partial
from typing import Any

from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rclpy.serialization import deserialize_message

from misfit_ros.errors import SettingsError
from misfit_ros.frames import SECOND_NS
from misfit_ros.geolocation.autopilots import AUTOPILOTS, Aircraft, Topic, find_aircraft, find_input, select_aircraft
from misfit_ros.geolocation.autopilots.inputs import NavigationInput
from misfit_ros.geolocation.autopilots.standard import FIX_TOPIC, STANDARD
from misfit_ros.geolocation.navigation import TF_TOPICS, TF_TYPE, NavigationBuffer
from misfit_ros.ros.messages import load_message_type
from misfit_ros.settings import Settings

log = logging.getLogger(__name__)
HISTORY_DURATION_NS = 20 * SECOND_NS
QUEUE_DEPTH = 100
DISCOVERY_TIMEOUT_NS = 5 * SECOND_NS
"""Time after which the absence of a position topic is reported."""
_Selection = dict[str, tuple[Topic, NavigationInput | None]]
"""The topic and its input for each role. The input is None for tf."""


class NavigationSubscriber:
    """Stores the last HISTORY_DURATION_NS of navigation messages in the `navigation` buffer.

    An autopilot's topics are used only if `autopilot.name` selects it, because the network may carry other aircraft.
    """

    def __init__(self, node: Node, settings: Settings, camera_topic: str) -> None:
        self.navigation = NavigationBuffer(settings, HISTORY_DURATION_NS)
        self._node, self._settings, self._camera_topic = node, settings.autopilot, camera_topic
        self._own_topic_names = {role: node.resolve_topic_name(role) for role in (*STANDARD.inputs, *TF_TOPICS)}
        self._subscriptions: dict[Topic, Any] = {}
        self._discovery_deadline_ns = time.monotonic_ns() + DISCOVERY_TIMEOUT_NS

    def update_subscriptions(self) -> None:
        """Subscribe to the published topic that suits each role best, and unsubscribe from any that it replaces."""
        selection = self._select_own_topics()
        if self._settings.name in AUTOPILOTS:
            selection = self._select_autopilot_topics() | selection
        if FIX_TOPIC not in selection and time.monotonic_ns() > self._discovery_deadline_ns:
            self._discovery_deadline_ns = time.monotonic_ns() + DISCOVERY_TIMEOUT_NS
            self._report_missing_fix()
        inputs = dict(selection.values())
        for topic in self._subscriptions.keys() - inputs.keys():
            self._node.destroy_subscription(self._subscriptions.pop(topic))
        for topic in inputs.keys() - self._subscriptions.keys():
            self._subscribe(topic, inputs[topic])

    def close(self) -> None:
        for subscription in self._subscriptions.values():
            self._node.destroy_subscription(subscription)

    def _select_own_topics(self) -> _Selection:
        """Return the node's own navigation topics that have, or have had, a publisher of an accepted type."""
        selection: _Selection = {}
        for role, name in self._own_topic_names.items():
            navigation_input = STANDARD.inputs.get(role)
            accepted_types = navigation_input.message_types if navigation_input else (TF_TYPE,)
            published_types = [message_type for each, message_type in self._subscriptions if each == name] or [
                info.topic_type for info in self._node.get_publishers_info_by_topic(name)
            ]
            for message_type in published_types:
                if message_type not in accepted_types:
                    self.navigation.report_problem(
                        f"{name} is not used, because it is {message_type}, not {' or '.join(accepted_types)}. "
                        "For an autopilot's own messages, set autopilot.name instead of remapping them"
                    )
                elif self._check_message_type(topic := (name, message_type)):
                    selection[role] = topic, find_input(role, topic) or navigation_input
        return selection

    def _select_autopilot_topics(self) -> _Selection:
        try:
            aircraft = select_aircraft(
                self._find_aircraft([self._settings.name]), self._settings.namespace, self._camera_topic
            )
        except SettingsError as error:
            self.navigation.report_problem(str(error))
            return {}
        selection: _Selection = {}
        if not aircraft:
            return selection
        for role, topics in aircraft.topics.items():
            matching_topics = [topic for topic in topics if _get_topic_version(topic) == _get_installed_version(topic)]
            if self._check_message_type(topic := (matching_topics or topics)[0]):
                selection[role] = topic, aircraft.autopilot.inputs[role]
        return selection

    def _find_aircraft(self, autopilot_names: list[str]) -> list[Aircraft]:
        """Return the aircraft with the named autopilots, from the topics that have, or have had, a publisher."""
        autopilots = [AUTOPILOTS[name] for name in autopilot_names]
        message_types = {name for each in autopilots for item in each.inputs.values() for name in item.message_types}
        topics = [
            (name, message_type)
            for name, topic_types in self._node.get_topic_names_and_types()
            for message_type in message_types.intersection(topic_types)
            if (name, message_type) in self._subscriptions or self._node.count_publishers(name)
        ]
        return find_aircraft(topics, autopilots)

    def _check_message_type(self, topic: Topic) -> bool:
        """Return whether the message type of `topic` is installed in the right version, and report it if not."""
        name, package = topic[0], topic[1].partition("/")[0]
        if not load_message_type(topic[1]):
            problem = f"{name} cannot be read until {package} is installed and sourced, with {topic[1]}"
        elif package == "px4_msgs" and _get_topic_version(topic) != _get_installed_version(topic):
            problem = (
                f"{name} has message version {_get_topic_version(topic)}, but px4_msgs has version "
                f"{_get_installed_version(topic)}. Build the px4_msgs branch that matches the firmware"
            )
        else:
            return True
        self.navigation.report_problem(problem)
        return False

    def _report_missing_fix(self) -> None:
        """Report that the selected autopilot has no position topic, or that one could be selected."""
        name, namespace = self._settings.name, self._settings.namespace
        all_aircraft = [each for each in self._find_aircraft(list(AUTOPILOTS)) if FIX_TOPIC in each.topics]
        if name in AUTOPILOTS:
            self.navigation.report_problem(
                f"no usable {name} position topic was found in {namespace or 'any namespace'}"
            )
        for aircraft in (each for each in all_aircraft if each.autopilot.name != name):
            self.navigation.report_problem(
                f"{aircraft.topics[FIX_TOPIC][0][0]} is not used. "
                f"If that aircraft carries the camera, set autopilot.name to {aircraft.autopilot.name}"
            )

    def _subscribe(self, topic: Topic, navigation_input: NavigationInput | None) -> None:
        """Subscribe with a QoS that all of the topic's publishers offer.

        Autopilots publish best effort. /tf_static and PX4's home position are sent once, so they need transient-local
        durability.
        """
        name, message_type = topic[0], load_message_type(topic[1])
        profiles = [info.qos_profile for info in self._node.get_publishers_info_by_topic(name)]
        qos = QoSProfile(depth=QUEUE_DEPTH, reliability=ReliabilityPolicy.BEST_EFFORT)
        if name == self._own_topic_names["/tf_static"]:
            qos = QoSProfile(depth=QUEUE_DEPTH, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        elif profiles and all(each.durability == DurabilityPolicy.TRANSIENT_LOCAL for each in profiles):
            qos.durability = DurabilityPolicy.TRANSIENT_LOCAL
            if all(each.reliability == ReliabilityPolicy.RELIABLE for each in profiles):
                qos.reliability = ReliabilityPolicy.RELIABLE
        callback = partial(self._on_message, name, message_type, navigation_input)
        self._subscriptions[topic] = self._node.create_subscription(message_type, name, callback, qos, raw=True)
        log.info("reading navigation from %s", name)

    def _on_message(self, name: str, message_type: Any, navigation_input: NavigationInput | None, data: bytes) -> None:
        """Deserialise and buffer a message. In the executor, a mismatched definition would terminate the node."""
        try:
            message = deserialize_message(data, message_type)
        except RuntimeError:
            self.navigation.reject_message(name, "it does not match the installed message definition")
            return
        if navigation_input:
            self.navigation.add_message(name, navigation_input, message, time.monotonic_ns())
        else:
            is_static = name == self._own_topic_names["/tf_static"]
            self.navigation.add_transforms(TF_TOPICS[is_static], message, time.monotonic_ns())


def _get_topic_version(topic: Topic) -> int:
    """Return the message version in the name of a PX4 topic, which is 0 if it has no suffix."""
    match = re.search(r"_v(\d+)$", topic[0])
    return int(match[1]) if match else 0


def _get_installed_version(topic: Topic) -> int:
    return int(getattr(load_message_type(topic[1]), "MESSAGE_VERSION", 0))
