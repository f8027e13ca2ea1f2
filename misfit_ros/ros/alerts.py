"""Alert events: one for each new track, updated as its position changes, and retracted for on-screen text."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal

from std_msgs.msg import Header

from misfit_ros.frames import stamp_to_ns
from misfit_ros.hot_spots import HotSpot
from misfit_ros.pipeline import Result
from misfit_ros.ros.alert_queue import AlertQueue
from misfit_ros.views.crops import encode_alert_jpeg

log = logging.getLogger(__name__)
MAX_ALERTED_TRACKS = 10_000
_get_updated_fields = attrgetter("place", "bearing", "target_id", "sensor")


@dataclass(frozen=True)
class AlertEvent:
    """A change in one track's alert."""

    kind: Literal["raised", "updated", "retracted"]
    hot_spot: HotSpot
    """In a retraction, the hot spot of the track's previous event."""
    stamp_ns: int
    crop_jpeg: bytes = b""
    """Empty unless `kind` is "raised" and encoding succeeded."""


class AlertPublisher:
    """Derives alert events from results. Listeners get every event, and `queue` gets all but the updates.

    `queue` is None if the Alert message type is not installed.
    """

    def __init__(self, queue: AlertQueue | None) -> None:
        self._queue = queue
        self._listeners: list[Callable[[AlertEvent], None]] = []
        self._alerted_hot_spots: dict[int, HotSpot] = {}
        """The hot spot in the last event of each track that has not been retracted, by track ID."""
        self._raised_hot_spots: dict[int, HotSpot] = {}
        """The hot spot in the last "raised" event of each of those tracks."""

    def add_listener(self, listener: Callable[[AlertEvent], None]) -> None:
        """Call `listener` with every later event, on the fusion thread, with or without subscribers."""
        self._listeners.append(listener)

    def publish_alerts(self, result: Result, header: Header) -> bool:
        """Retract the alerts of tracks classified as on-screen display, and raise or update those of the others.

        A visible-only track is raised again when thermal first detects it. Returns whether any alert was raised.
        """
        stamp_ns, has_raised = stamp_to_ns(header.stamp), False
        for track_id in result.osd_track_ids:
            if raised := self._raised_hot_spots.pop(track_id, None):
                self._notify_listeners(AlertEvent("retracted", self._alerted_hot_spots.pop(track_id), stamp_ns))
                if self._queue:
                    self._queue.put(raised, b"", header, is_retraction=True)
        for hot_spot in result.hot_spots:
            raised = self._raised_hot_spots.get(hot_spot.track_id)
            if raised is None or raised.sensor == "visible" != hot_spot.sensor:
                self._raise_alert(result, hot_spot, header)
                has_raised = True
            elif _get_updated_fields(hot_spot) != _get_updated_fields(self._alerted_hot_spots[hot_spot.track_id]):
                self._alerted_hot_spots[hot_spot.track_id] = hot_spot
                self._notify_listeners(AlertEvent("updated", hot_spot, stamp_ns))
        return has_raised

    def _raise_alert(self, result: Result, hot_spot: HotSpot, header: Header) -> None:
        crop_jpeg = _encode_crop(result, hot_spot) if self._queue or self._listeners else b""
        self._raised_hot_spots[hot_spot.track_id] = self._alerted_hot_spots[hot_spot.track_id] = hot_spot
        if len(self._raised_hot_spots) > MAX_ALERTED_TRACKS:
            oldest_track_id = next(iter(self._raised_hot_spots))
            del self._raised_hot_spots[oldest_track_id], self._alerted_hot_spots[oldest_track_id]
        self._notify_listeners(AlertEvent("raised", hot_spot, stamp_to_ns(header.stamp), crop_jpeg))
        if self._queue:
            self._queue.put(hot_spot, crop_jpeg, header)

    def _notify_listeners(self, event: AlertEvent) -> None:
        for listener in self._listeners:
            try:
                listener(event)
            except Exception:
                log.exception("an alert listener failed for track %d", event.hot_spot.track_id)


def _encode_crop(result: Result, hot_spot: HotSpot) -> bytes:
    """Return the alert's JPEG crop, or no bytes if encoding fails: the track may never be detected again."""
    try:
        return encode_alert_jpeg(result, hot_spot)
    except Exception:
        log.exception("could not encode an alert's crop; publishing the alert without it")
        return b""
