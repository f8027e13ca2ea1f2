"""Selection and reading of a bag's navigation topics."""

from misfit_ros.errors import RecordingError, SettingsError
from misfit_ros.geolocation.autopilots import (
    AUTOPILOTS,
    Aircraft,
    count_shared_components,
    find_aircraft,
    is_in_namespace,
    select_aircraft,
)
from misfit_ros.geolocation.autopilots.inputs import NavigationInput
from misfit_ros.geolocation.autopilots.standard import FIX_TOPIC, FIX_TYPE, STANDARD, is_target_fix
from misfit_ros.geolocation.navigation import TF_TOPICS, TF_TYPE, NavigationBuffer
from misfit_ros.recordings.bags.autopilot_messages import NavigationDeserializer
from misfit_ros.recordings.bags.reader import BagReader
from misfit_ros.recordings.bags.topic_selection import read_first_messages
from misfit_ros.settings import Settings
from misfit_ros.settings.groups import AutopilotSettings

_OTHER_POSITION_KEYWORDS = "home", "base", "origin", "goal", "setpoint", "waypoint", "target"
"""Substrings that mark a NavSatFix topic as the position of something other than the aircraft."""


def read_navigation(bag: BagReader, settings: Settings, camera_topic: str = "") -> NavigationBuffer:
    """Load the navigation messages of the aircraft that carries `camera_topic` into a buffer.

    The buffer is empty if the bag has no position topic, or has those of several aircraft. Its `list_problems` gives
    the reason for every message that is rejected.
    """
    navigation = NavigationBuffer(settings)
    try:
        inputs = _select_inputs(bag, settings.autopilot, camera_topic, navigation)
    except SettingsError as error:
        navigation.report_problem(str(error))
        return navigation
    deserializer = NavigationDeserializer()
    for message in bag.read_messages(inputs) if inputs else ():
        name, navigation_input = message.topic.name, inputs[message.topic.name]
        try:
            ros_message = deserializer.deserialize(message)
        except RecordingError as error:
            navigation.reject_message(name, str(error))
            continue
        if navigation_input:
            navigation.add_message(name, navigation_input, ros_message, message.arrival_ns)
        elif message.topic.type == TF_TYPE:
            navigation.add_transforms(name, ros_message, message.arrival_ns)
    return navigation


def _select_inputs(
    bag: BagReader, settings: AutopilotSettings, camera_topic: str, navigation: NavigationBuffer
) -> dict[str, NavigationInput | None]:
    """Return the input for each topic to read, which is None for tf. The result is empty without a position topic.

    The node's own topics take precedence over an autopilot's, and those over any other NavSatFix topic.
    """
    counts = {(topic.name, topic.type): count for topic, count in bag.message_counts.items() if count}
    autopilots = [AUTOPILOTS[settings.name]] if settings.name in AUTOPILOTS else list(AUTOPILOTS.values())
    aircraft = select_aircraft(find_aircraft(counts, autopilots), settings.namespace, camera_topic)
    if not aircraft and settings.name in AUTOPILOTS:
        navigation.report_problem(f"the bag has no {settings.name} topics in {settings.namespace or 'any namespace'}")
    own_candidates = [
        each for each in find_aircraft(counts, [STANDARD]) if not _is_other_position(each.namespace, camera_topic)
    ]
    selection: dict[str, tuple[str, NavigationInput]] = {}
    if aircraft:
        for role, topics in aircraft.topics.items():
            selection[role] = max(topics, key=counts.__getitem__)[0], aircraft.autopilot.inputs[role]
    for role, navigation_input in STANDARD.inputs.items():
        if name := _select_own_topic(own_candidates, role, settings.namespace, camera_topic, aircraft):
            selection[role] = name, navigation_input
    if FIX_TOPIC not in selection:
        names = [
            name
            for (name, message_type), _ in sorted(counts.items(), key=lambda item: -item[1])
            if message_type == FIX_TYPE
        ]
        if not (names := _rank_fix_topics(bag, names, settings.namespace, camera_topic)):
            return {}
        if len(names) > 1:
            navigation.report_problem(f"{names[0]} is taken as the aircraft's position, and not {', '.join(names[1:])}")
        selection[FIX_TOPIC] = names[0], STANDARD.inputs[FIX_TOPIC]
    inputs: dict[str, NavigationInput | None] = dict(selection.values())
    for suffix in TF_TOPICS:
        names = [name for name, message_type in counts if message_type == TF_TYPE and f"/{name}".endswith(suffix)]
        if names:
            inputs[max(names, key=lambda name: (count_shared_components(name, camera_topic), -len(name)))] = None
    return inputs


def _select_own_topic(
    candidates: list[Aircraft], role: str, namespace: str, camera_topic: str, aircraft: Aircraft | None
) -> str | None:
    """Return the name under which the bag records the node's own topic `role`, or None.

    If the autopilot's `aircraft` is known, only a topic in a namespace above the camera or the autopilot is accepted.
    """
    candidates = [each for each in candidates if role in each.topics]
    names = camera_topic, aircraft.namespace if aircraft else namespace
    ancestors = [each for each in candidates if any(is_in_namespace(name, each.namespace) for name in names)]
    selected = None if aircraft else select_aircraft(candidates, namespace, camera_topic)
    selected = selected or select_aircraft(ancestors, "", camera_topic)
    return selected.topics[role][0][0] if selected else None


def _rank_fix_topics(bag: BagReader, names: list[str], namespace: str, camera_topic: str) -> list[str]:
    """Return those NavSatFix topics in `names` that may be the aircraft's and are nearest to `camera_topic`."""
    names = [name for name in names if is_in_namespace(name, namespace) and not _is_other_position(name, camera_topic)]
    first_messages = read_first_messages(bag, names)
    names = [name for name in names if name not in first_messages or not is_target_fix(first_messages[name])]
    max_shared_count = max((count_shared_components(name, camera_topic) for name in names), default=0)
    return [name for name in names if count_shared_components(name, camera_topic) == max_shared_count]


def _is_other_position(name: str, camera_topic: str) -> bool:
    """Return whether `name`, apart from the namespace that it shares with the camera, denotes another position."""
    components = name.strip("/").split("/")[count_shared_components(name, camera_topic) :]
    return any(keyword in "/".join(components).lower() for keyword in _OTHER_POSITION_KEYWORDS)
