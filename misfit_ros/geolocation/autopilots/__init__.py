"""The supported autopilots, one module each, and the recognition of their topics by name and type."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile

from misfit_ros.errors import SettingsError
from misfit_ros.geolocation.autopilots.ardupilot import ARDUPILOT
from misfit_ros.geolocation.autopilots.inputs import Autopilot, NavigationInput
from misfit_ros.geolocation.autopilots.mavros import MAVROS
from misfit_ros.geolocation.autopilots.psdk import PSDK
from misfit_ros.geolocation.autopilots.px4 import PX4
from misfit_ros.geolocation.autopilots.standard import FIX_TOPIC

AUTOPILOTS = {autopilot.name: autopilot for autopilot in (MAVROS, PX4, ARDUPILOT, PSDK)}
Topic = tuple[str, str]
"""A topic's absolute name and message type."""


@dataclass
class Aircraft:
    """The topics that one autopilot publishes in one namespace."""

    autopilot: Autopilot
    namespace: str
    topics: dict[str, list[Topic]] = field(default_factory=dict)
    """The topics of each role. There are several if PX4's translation node republishes other message versions."""


def find_aircraft(topics: Iterable[Topic], autopilots: Iterable[Autopilot]) -> list[Aircraft]:
    """Group the `topics` that belong to one of `autopilots` by autopilot and namespace."""
    topics = sorted(topics)
    aircraft: dict[tuple[str, str], Aircraft] = {}
    for autopilot in autopilots:
        for role, navigation_input in autopilot.inputs.items():
            pattern = f"(?P<namespace>{autopilot.namespace_pattern})/{navigation_input.name_pattern}"
            for name, message_type in topics:
                if message_type in navigation_input.message_types and (
                    match := re.fullmatch(pattern, "/" + name.lstrip("/"))
                ):
                    key = autopilot.name, match["namespace"]
                    aircraft.setdefault(key, Aircraft(autopilot, key[1]))
                    aircraft[key].topics.setdefault(role, []).append((name, message_type))
    return list(aircraft.values())


def select_aircraft(candidates: Iterable[Aircraft], namespace: str, camera_topic: str) -> Aircraft | None:
    """Return the candidate that carries the camera, or None if no candidate is at or below `namespace`.

    Without a `namespace`, those nearest to `camera_topic` are preferred. Raises SettingsError if that leaves two
    namespaces with the same autopilot, because the position of another aircraft would be wrong.
    """
    candidates = [each for each in candidates if is_in_namespace(each.namespace, namespace)]
    if namespace:
        candidates = [each for each in candidates if each.namespace.strip("/") == namespace.strip("/")] or candidates
    if not candidates:
        return None
    ranks = [(count_shared_components(each.namespace, camera_topic), FIX_TOPIC in each.topics) for each in candidates]
    candidates = [each for each, rank in zip(candidates, ranks, strict=True) if rank == max(ranks)]
    if len({each.autopilot.name for each in candidates}) < len(candidates):
        namespaces = ", ".join(sorted({each.namespace or "/" for each in candidates}))
        raise SettingsError(f"several aircraft could carry the camera; set autopilot.namespace to one of {namespaces}")
    return max(candidates, key=lambda each: len(each.topics))


def find_input(role: str, topic: Topic) -> NavigationInput | None:
    """Return the autopilot's input that `topic` is, if it has `role`, as when `gps/fix` is remapped to it."""
    matches = [each for each in find_aircraft([topic], AUTOPILOTS.values()) if role in each.topics]
    return matches[0].autopilot.inputs[role] if matches else None


def is_in_namespace(name: str, namespace: str) -> bool:
    """Return whether `name` is `namespace` or lies below it. Leading and trailing slashes are ignored."""
    return not namespace.strip("/") or f"{name.strip('/')}/".startswith(f"{namespace.strip('/')}/")


def count_shared_components(name: str, other_name: str) -> int:
    """Count the leading namespace components that two ROS names have in common."""
    components = zip(name.strip("/").split("/"), other_name.strip("/").split("/"), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], components)))
