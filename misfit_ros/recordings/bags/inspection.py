"""The `misfit inspect` report for a bag: topics, pairing statistics and problems with their remedies."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from misfit_ros.coverage import describe_gap
from misfit_ros.errors import ImageError, RecordingError
from misfit_ros.frames import Camera, Pair
from misfit_ros.pairing import Pairer
from misfit_ros.preprocessing.preprocessor import Preprocessor
from misfit_ros.recordings.bags.messages import BagMessage
from misfit_ros.recordings.bags.navigation import read_navigation
from misfit_ros.recordings.bags.reader import BagReader
from misfit_ros.recordings.bags.topic_inspector import ImageTopicInspector
from misfit_ros.recordings.bags.topic_selection import get_primary_topic, list_image_topics, select_camera_topics
from misfit_ros.recordings.bags.writer import DEFAULT_IMAGE_TOPICS
from misfit_ros.recordings.inputs import create_bag_inventory
from misfit_ros.settings import Settings


@dataclass
class _PairStatistics:
    """Accumulates pair counts and stamp skew for the inspection report."""

    settings: Settings
    preprocessor: Preprocessor = field(default_factory=Preprocessor)
    complete_count: int = 0
    single_camera_count: int = 0
    total_skew_ns: int = 0
    max_skew_ns: int = 0

    def add_pairs(self, pairs: Iterable[Pair]) -> None:
        for pair in pairs:
            if pair.visible and pair.thermal:
                if pair.motion_samples:  # preprocessing reports image motion to the clock offset estimator
                    with suppress(ImageError):
                        self.preprocessor.process_pair(pair, self.settings)
                self.complete_count += 1
                self.total_skew_ns += abs(pair.skew_ns)
                self.max_skew_ns = max(self.max_skew_ns, abs(pair.skew_ns))
            else:
                self.single_camera_count += 1

    def get_metrics(self, pairer: Pairer) -> dict[str, Any]:
        """Return the report's `pairing` section, with the clock offset and drop counts of `pairer`."""
        return {
            "pairs": self.complete_count,
            "with_one_camera": self.single_camera_count,
            "mean_skew_s": round(self.total_skew_ns / max(self.complete_count, 1) / 1e9, 4),
            "max_skew_s": round(self.max_skew_ns / 1e9, 4),
            "clock_offset_s": round(pairer.offset_ns / 1e9, 4),
            "dropped": {
                camera.value: {reason.value: count for reason, count in pairer.dropped_counts[camera].items()}
                for camera in Camera
            },
        }


def inspect_bag(
    bag: BagReader,
    settings: Settings,
    visible_topic: str | None = None,
    thermal_topic: str | None = None,
    show_progress: Callable[[Iterable[BagMessage], int], Iterable[BagMessage]] = lambda messages, total: messages,
) -> dict[str, Any]:
    """Read a whole bag and return a JSON-serialisable report of its topics, pairing and problems.

    Counts are those of the messages actually read, not those in metadata.yaml. `show_progress` wraps the message
    iterator and receives the expected total.
    """
    problems: list[str] = []
    cameras_by_topic: dict[str, Camera] = {}
    try:
        cameras_by_topic = {
            name: camera for camera, name in select_camera_topics(bag, visible_topic, thermal_topic).items()
        }
    except RecordingError as error:
        if visible_topic or thermal_topic:
            raise
        problems.append(str(error))
    inspectors = {
        name: ImageTopicInspector(name, cameras_by_topic.get(name), settings.thermal) for name in list_image_topics(bag)
    }
    pairer, statistics = Pairer(settings.sync), _PairStatistics(settings)
    message_counts = Counter(dict.fromkeys(bag.message_counts, 0))
    first_arrival_ns, last_arrival_ns = 2**63, 0
    for message in show_progress(bag.read_messages(), sum(bag.message_counts.values())):
        message_counts[message.topic] += 1
        first_arrival_ns, last_arrival_ns = (
            min(first_arrival_ns, message.arrival_ns),
            max(last_arrival_ns, message.arrival_ns),
        )
        if inspector := inspectors.get(message.topic.name):
            try:
                ros_message = message.deserialize()
            except RecordingError as error:
                inspector.record_problem(str(error))
                continue
            for frame in inspector.add_message(ros_message, message.arrival_ns):
                statistics.add_pairs(pairer.add(frame) if inspector.camera else ())
    for frame in (
        frame for inspector in inspectors.values() if inspector.camera for frame in inspector.decoder.flush()
    ):
        statistics.add_pairs(pairer.add(frame))
    statistics.add_pairs(pairer.flush())
    problems += [problem for inspector in inspectors.values() for problem in inspector.list_problems()]
    camera_topic = get_primary_topic({camera: name for name, camera in cameras_by_topic.items()})
    problems += read_navigation(bag, settings, camera_topic).list_problems()
    if statistics.single_camera_count and len(cameras_by_topic) > 1:
        problems.append(
            f"{statistics.single_camera_count} outputs would have one camera only, because the other timed out"
        )
    inventory = create_bag_inventory(bag)
    problems += [describe_gap(vars(gap)) for gap in inventory.list_gaps()]
    return {
        "path": str(bag.path),
        "files": [path.name for path in bag.storage_paths],
        "messages": message_counts.total(),
        "duration_s": round(max(0, last_arrival_ns - first_arrival_ns) / 1e9, 3),
        "topics": [
            {"name": topic.name, "type": topic.type, "messages": message_counts[topic]}
            | (inspectors[topic.name].get_metrics() if topic.name in inspectors else {})
            for topic in sorted(message_counts, key=lambda topic: topic.name)
        ],
        "pairing": statistics.get_metrics(pairer) if len(cameras_by_topic) > 1 else None,
        "remap": {
            DEFAULT_IMAGE_TOPICS[camera].lstrip("/"): name
            for name, camera in cameras_by_topic.items()
            if name != DEFAULT_IMAGE_TOPICS[camera]
        },
        "input_files": inventory.get_report(),
        "problems": [*bag.loss_reports, *problems, *pairer.warnings.values()],
    }
