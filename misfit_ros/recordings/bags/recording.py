"""The `Recording` implementation for rosbags."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from misfit_ros.coverage import CoverageGap
from misfit_ros.errors import RecordingError
from misfit_ros.frames import Camera, Frame, Pair, derive_camera_info_topics
from misfit_ros.geolocation.navigation import NavigationBuffer
from misfit_ros.imaging.video_packets import TopicDecoder, get_video_format, raise_image_error
from misfit_ros.recordings.bags.bursts import correct_burst_arrivals
from misfit_ros.recordings.bags.messages import CAMERA_INFO_TYPE
from misfit_ros.recordings.bags.navigation import read_navigation
from misfit_ros.recordings.bags.reader import METADATA_FILE_NAME, BagReader
from misfit_ros.recordings.bags.topic_selection import (
    get_primary_topic,
    list_other_camera_topics,
    read_first_messages,
    select_camera_topics,
)
from misfit_ros.recordings.recording import Recording
from misfit_ros.settings import Settings

OTHER_TOPICS_REASON = "these image topics are not read; select one with --visible-topic or --thermal-topic"
MAX_QUEUE_SIZE = 1000
DECODED_VIDEO_FRAME_BYTES = 6_000_000
"""Assumed memory size of one decoded video frame, for the burst buffer's limit."""


class BagRecording(Recording):
    """The visible and thermal image topics of a bag, with capture metadata from its navigation topics."""

    def __init__(self, path: Path, settings: Settings, visible_topic: str | None, thermal_topic: str | None) -> None:
        self.bag = BagReader(path)
        super().__init__(
            (
                path,
                *self.bag.storage_paths,
                *filter(Path.exists, [self.bag.storage_paths[0].with_name(METADATA_FILE_NAME)]),
            ),
            settings,
        )
        self.topics = select_camera_topics(self.bag, visible_topic, thermal_topic)
        message_counts = {topic.name: count for topic, count in self.bag.message_counts.items()}
        self.cameras = frozenset(self.topics)
        frame_counts = [message_counts[topic] for topic in self.topics.values()]
        self.frame_count = sum(frame_counts)
        self.pair_count = frame_counts[0] if settings.sync.policy == "latest" else min(frame_counts)
        self._missing_counts: dict[Camera, int] = {}
        """Per camera, the number of messages that metadata.yaml lists but the storage files do not contain."""

    def list_frame_gaps(self) -> list[CoverageGap]:
        gaps = [
            CoverageGap(f"the bag lists {camera.value} frames that it does not hold", count, camera=camera)
            for camera, count in self._missing_counts.items()
            if count > 0
        ]
        if other_topics := list_other_camera_topics(self.bag, self.topics.values()):
            gaps.append(CoverageGap(OTHER_TOPICS_REASON, files=other_topics))
        return gaps + [CoverageGap(description) for description in self.bag.loss_reports]

    def read_frames(self) -> Iterator[Frame]:
        return (self._navigation.attach_capture(frame) for frame, _ in self._read_sized_frames())

    def read_pairs(self) -> Iterator[Pair]:
        keep_arrival_times = len(self.cameras) == 1 or self.settings.sync.clock == "arrival"
        sized_frames = self._read_sized_frames()
        frames = (frame for frame, _ in sized_frames) if keep_arrival_times else correct_burst_arrivals(sized_frames)
        navigation = self._navigation
        if self.is_visible_only:  # the queue must hold every frame until the pairer stops waiting for thermal
            sync = replace(self.settings.sync, queue_size=MAX_QUEUE_SIZE)
            pairs: Iterator[Pair] = (replace(pair, is_visible_only=True) for pair in self._pair_frames(frames, sync))
        else:
            pairs = self._pair_frames(frames)
        return map(navigation.attach_captures, pairs)

    def _read_sized_frames(self) -> Iterator[tuple[Frame, int]]:
        """Yield (frame, memory size in bytes) in arrival order, then update the counts of missing frames.

        A corrupt message yields a frame whose `load` raises ImageError. Its stamp is estimated from its arrival time
        and the latency of the camera's previous frame.
        """
        cameras_by_topic = {name: camera for camera, name in self.topics.items()}
        decoders = {camera: TopicDecoder(camera) for camera in Camera}
        latencies_ns, message_counts = dict.fromkeys(Camera, 0), dict.fromkeys(Camera, 0)
        frame_indices = {camera: itertools.count() for camera in Camera}

        def add_source(frame: Frame) -> Frame:
            return replace(frame, file=self.topics[frame.camera], index=next(frame_indices[frame.camera]))

        for message in self.bag.read_messages(cameras_by_topic):
            camera, arrival_ns, size_bytes = cameras_by_topic[message.topic.name], message.arrival_ns, len(message.data)
            try:
                frames = decoders[camera].decode_message(ros_message := message.deserialize(), arrival_ns)
                size_bytes = DECODED_VIDEO_FRAME_BYTES if get_video_format(ros_message) else size_bytes
            except RecordingError as error:
                frames = [
                    Frame(camera, arrival_ns - latencies_ns[camera], arrival_ns, partial(raise_image_error, str(error)))
                ]
            message_counts[camera] += 1
            for frame in frames:
                latencies_ns[camera] = arrival_ns - frame.stamp_ns
                yield add_source(frame), size_bytes
        flushed_frames = [frame for decoder in decoders.values() for frame in decoder.flush()]
        for frame in sorted(flushed_frames, key=lambda frame: frame.arrival_ns):
            yield add_source(frame), DECODED_VIDEO_FRAME_BYTES
        self._missing_counts = {
            camera: self.bag.get_metadata_count(name) - message_counts[camera] for camera, name in self.topics.items()
        }

    @cached_property
    def rate_hz(self) -> float:  # type: ignore[override]
        """The output image rate, from the median interval of the first 60 output images; 1.0 if unknown."""
        stamps_ns = [
            pair.stamp_ns
            for pair in itertools.islice((pair for pair in self.read_pairs() if pair.has_output_image), 60)
        ]
        period_ns = float(np.median(np.diff(stamps_ns))) if len(stamps_ns) > 1 else 0
        return 1e9 / period_ns if period_ns > 0 else 1.0

    def read_camera_infos(self) -> dict[Camera, tuple[Any, str]]:
        recorded_topics = {
            topic.name for topic, count in self.bag.message_counts.items() if count and topic.type == CAMERA_INFO_TYPE
        }
        info_topics = derive_camera_info_topics(self.topics)
        first_messages = read_first_messages(
            self.bag, [name for name in info_topics.values() if name in recorded_topics]
        )
        return {
            camera: (first_messages[name], self.topics[camera])
            for camera, name in info_topics.items()
            if name in first_messages
        }

    def get_source_name(self, pair: Pair) -> str:
        return get_primary_topic(self.topics)

    @cached_property
    def _navigation(self) -> NavigationBuffer:
        return read_navigation(self.bag, self.settings, get_primary_topic(self.topics))
