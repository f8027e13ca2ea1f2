"""Selection of the visible and thermal image topics in a bag."""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from misfit_ros.errors import ImageError, RecordingError
from misfit_ros.frames import TRANSPORT_SUFFIX, Camera
from misfit_ros.imaging.encodings import extract_pixels
from misfit_ros.imaging.palettes import MAX_GREY_CHROMA, compute_chroma, identify_camera_by_colour
from misfit_ros.imaging.video_packets import CAMERA_MESSAGE_TYPES, TopicDecoder, get_video_format
from misfit_ros.recordings.bags.reader import BagReader

_THERMAL_NAME_PATTERN = re.compile(r"therm|boson|lepton|seek|optris|iray|lwir|infrared|(?<![a-z])ir(?![a-z])")
_VISIBLE_NAME_PATTERN = re.compile(r"visible|rgb|colou?r")
_NON_CAMERA_NAME_PATTERN = re.compile(r"(^|/)fusion/|depth|disparity|infra\d")
_MAX_SAMPLED_MESSAGES, _SAMPLE_INTERVAL = 300, 30


@dataclass(frozen=True)
class _TopicCandidate:
    """An image topic that may belong to a camera, with the pixel format of its first message."""

    name: str
    is_colour: bool = False
    is_high_bit_depth: bool = False
    """Whether the image has a single channel of more than 8 bits."""

    @property
    def base_name(self) -> str:
        """The topic name without an image_transport suffix such as `/compressed`."""
        return TRANSPORT_SUFFIX.sub("", self.name)

    @property
    def has_thermal_name(self) -> bool:
        return bool(_THERMAL_NAME_PATTERN.search(self.name.lower())) and "visible" not in self.name.lower()


def list_image_topics(bag: BagReader) -> list[str]:
    """Return the sorted names of the image and video topics that have at least one message."""
    return sorted(
        {topic.name for topic, count in bag.message_counts.items() if count and topic.type in CAMERA_MESSAGE_TYPES}
    )


def list_other_camera_topics(bag: BagReader, selected_topics: Iterable[str]) -> list[str]:
    """Return the image topics that may be a camera's, other than the transports of `selected_topics`."""
    selected_base_names = {TRANSPORT_SUFFIX.sub("", name) for name in selected_topics}
    return [
        name
        for name in list_image_topics(bag)
        if (base_name := TRANSPORT_SUFFIX.sub("", name)) not in selected_base_names
        and not _NON_CAMERA_NAME_PATTERN.search(base_name.lower())
    ]


def read_first_messages(bag: BagReader, topic_names: list[str]) -> dict[str, Any]:
    """Deserialise the first valid message of each topic, and return the messages by topic name."""
    first_messages: dict[str, Any] = {}
    for message in bag.read_messages(topic_names) if topic_names else ():
        if message.topic.name not in first_messages:
            with suppress(RecordingError):
                first_messages[message.topic.name] = message.deserialize()
            if len(first_messages) == len(topic_names):
                break
    return first_messages


def select_camera_topics(
    bag: BagReader, visible_topic: str | None = None, thermal_topic: str | None = None
) -> dict[Camera, str]:
    """Return each camera's topic, inferring any that is not given from topic names and pixel formats.

    A camera that the bag lacks has no entry. Raises RecordingError if a given topic has no images, no topic matches
    either camera, or the choice is ambiguous.
    """
    topic_names = list_image_topics(bag)
    visible_topic, thermal_topic = (
        name and _resolve_topic_name(name, topic_names, bag) for name in (visible_topic, thermal_topic)
    )
    if not (visible_topic and thermal_topic):
        unassigned_topics = list_other_camera_topics(bag, filter(None, (visible_topic, thermal_topic)))
        candidates = [
            _create_candidate(name, message)
            for name, message in sorted(read_first_messages(bag, unassigned_topics).items())
        ]
        if not thermal_topic:
            grey_candidates = [
                candidate
                for candidate in candidates
                if not candidate.is_colour and not _VISIBLE_NAME_PATTERN.search(candidate.name.lower())
            ]
            matches = (
                [candidate for candidate in candidates if candidate.has_thermal_name]
                or grey_candidates
                or [candidate for candidate in candidates if _has_thermal_content(candidate, bag)]
            )
            if not matches and (visible_topic or candidates):
                return {
                    Camera.VISIBLE: visible_topic
                    or _select_unique_topic(Camera.VISIBLE, candidates, lambda each: each.is_colour, topic_names, bag)
                }
            thermal_topic = _select_unique_topic(
                Camera.THERMAL, matches, lambda candidate: candidate.is_high_bit_depth, topic_names, bag
            )
        if not visible_topic:
            matches = [
                candidate
                for candidate in candidates
                if not candidate.has_thermal_name and candidate.base_name != TRANSPORT_SUFFIX.sub("", thermal_topic)
            ]
            if not matches:
                return {Camera.THERMAL: thermal_topic}
            visible_topic = _select_unique_topic(
                Camera.VISIBLE, matches, lambda candidate: candidate.is_colour, topic_names, bag
            )
    if visible_topic == thermal_topic:
        raise RecordingError(f"{visible_topic} cannot be both cameras; fusion needs a visible and a thermal topic")
    return {Camera.VISIBLE: visible_topic, Camera.THERMAL: thermal_topic}


def get_primary_topic(topics: Mapping[Camera, str]) -> str:
    """Return the thermal topic of `topics`, or else the visible one, or else an empty string."""
    return topics.get(Camera.THERMAL) or topics.get(Camera.VISIBLE, "")


def _has_thermal_content(candidate: _TopicCandidate, bag: BagReader) -> bool:
    """Return whether most of a sample of the first frames of `candidate` are grey or in a thermal palette.

    On the node's own visible topic, or one with a name such as `rgb`, grey frames count as visible.
    """
    name = candidate.base_name.lower()
    has_visible_name = name.endswith("/camera/image") or _VISIBLE_NAME_PATTERN.search(name)
    decoder = TopicDecoder(Camera.VISIBLE)
    cameras: list[Camera | None] = []
    for index, message in enumerate(islice(bag.read_messages([candidate.name]), _MAX_SAMPLED_MESSAGES)):
        with suppress(RecordingError, ImageError):
            frames = decoder.decode_message(message.deserialize(), message.arrival_ns)
            if frames and (not cameras or index % _SAMPLE_INTERVAL == 0):
                image = frames[0].load()
                is_visible = has_visible_name and compute_chroma(image).mean() <= MAX_GREY_CHROMA
                cameras.append(Camera.VISIBLE if is_visible else identify_camera_by_colour(image))
    return cameras.count(Camera.THERMAL) > cameras.count(Camera.VISIBLE)


def _resolve_topic_name(requested_name: str, topic_names: list[str], bag: BagReader) -> str:
    """Return the recorded topic for `requested_name`, which may omit the leading slash or transport suffix."""
    for recorded_name in (*topic_names, *(name for name in topic_names if TRANSPORT_SUFFIX.search(name))):
        if requested_name.strip("/") in (recorded_name.strip("/"), TRANSPORT_SUFFIX.sub("", recorded_name).strip("/")):
            return recorded_name
    raise RecordingError(f"{bag.path} has no images on {requested_name}. {_format_topic_list(topic_names)}")


def _create_candidate(topic_name: str, message: Any) -> _TopicCandidate:
    """Classify a topic by the pixel format of `message`. Video and undecodable images count as colour."""
    if get_video_format(message):
        return _TopicCandidate(topic_name, is_colour=True)
    try:
        pixels = extract_pixels(message)
    except ImageError:
        return _TopicCandidate(topic_name, is_colour=True)
    return _TopicCandidate(
        topic_name, is_colour=pixels.ndim == 3, is_high_bit_depth=pixels.ndim == 2 and pixels.itemsize > 1
    )


def _select_unique_topic(
    camera: Camera,
    candidates: list[_TopicCandidate],
    is_preferred: Callable[[_TopicCandidate], bool],
    topic_names: list[str],
    bag: BagReader,
) -> str:
    """Select the topic for `camera` from `candidates`, or raise RecordingError unless exactly one remains.

    The node's default topic name takes priority, then `is_preferred`. Transports of one base topic count as one
    candidate.
    """
    default_suffix = "/camera/image" if camera is Camera.VISIBLE else "/thermal/image"
    for predicate in (lambda candidate: candidate.base_name.endswith(default_suffix), is_preferred):
        candidates = list(filter(predicate, candidates)) or candidates
    if len({candidate.base_name for candidate in candidates}) == 1:
        return candidates[0].name  # sorted by name, so the raw topic precedes its compressed transports
    problem = (
        f"several topics could be the {camera.value} camera"
        if candidates
        else f"no topic matches a {camera.value} camera by name or pixel format"
    )
    advice = f" Select one with --{camera.value}-topic." * bool(topic_names)
    raise RecordingError(f"in {bag.path}, {problem}. {_format_topic_list(topic_names)}{advice}")


def _format_topic_list(topic_names: list[str]) -> str:
    return f"Its image topics: {', '.join(topic_names)}." if topic_names else "It has no image topics."
