"""The latest state of each target, and the order in which a link without acknowledgements sends those states."""

import math
import threading
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from misfit_ros.outputs.alert_records import AlertRecord

MAX_TARGET_COUNT = 10_000
"""Beyond this many targets, the oldest is no longer repeated. One that has not been sent is dropped last."""


class SendPeriods(NamedTuple):
    """The minimum intervals between a link's messages, in seconds."""

    message_s: float
    update_s: float
    """Between two updates of one target."""
    repeat_s: float
    """Between two repetitions of one unchanged target."""
    repeat_spacing_s: float
    """Between any two repetitions."""


class TargetReport(NamedTuple):
    """One target's state, to be sent."""

    alert: AlertRecord
    """The record with its latest position, or else its latest bearing."""
    is_withdrawn: bool
    is_new: bool
    """Whether the receiver may not have this target yet, as opposed to an update or a repetition."""
    had_position: bool
    had_bearing: bool
    """Whether any earlier report of this target had a position, and whether any had a bearing."""

    @property
    def label(self) -> str:
        return f"{'Visible' if self.alert.sensor == 'visible' else 'Hot spot'} {self.alert.target_id}"


@dataclass(eq=False)
class _Target:
    alert: AlertRecord
    tracks: dict[int, AlertRecord] = field(default_factory=dict)
    """The latest record of each track, least recently updated first. It is empty if the target is withdrawn."""
    sent_s: float = -math.inf
    had_position: bool = False
    had_bearing: bool = False

    @property
    def status(self) -> tuple[bool, ...]:
        """The properties whose change is sent as urgently as a new target."""
        return bool(self.tracks), self.alert.sensor == "visible", bool(self.alert.position), bool(self.alert.bearing)


class TargetQueue:
    """A thread-safe priority queue with at most one entry for each target, so that an outage builds no backlog.

    The order is new thermal targets, new visible-only targets, updates, and then repetitions, which make up for
    undetected loss. Times are monotonic seconds.
    """

    def __init__(self, periods: SendPeriods) -> None:
        self._periods, self._lock = periods, threading.Lock()
        self._targets: dict[int, _Target] = {}
        self._targets_by_track: dict[int, _Target] = {}
        self._new_thermal: dict[_Target, None] = {}
        self._new_visible: dict[_Target, None] = {}
        self._updated: dict[_Target, None] = {}
        self._sent: dict[_Target, None] = {}
        """These four are insertion-ordered sets. `_sent` is in order of `sent_s`."""
        self._next_message_s = self._next_repeat_s = -math.inf

    @property
    def pending_count(self) -> int:
        """The number of targets whose latest state has not been sent."""
        return len(self._new_thermal) + len(self._new_visible) + len(self._updated)

    def add_alert(self, alert: AlertRecord) -> None:
        """Apply a track's change to its target. A target is withdrawn when its last track is retracted or leaves it."""
        alert = replace(alert, crop_jpeg="")
        with self._lock:
            previous_target = self._targets_by_track.pop(alert.track_id, None)
            if previous_target and (alert.kind == "retracted" or previous_target.alert.target_id != alert.target_id):
                self._set_track(previous_target, alert.track_id, None)
            if alert.kind != "retracted":
                target = self._targets.setdefault(alert.target_id, _Target(alert))
                self._targets_by_track[alert.track_id] = target
                self._set_track(target, alert.track_id, alert)
            if len(self._targets) > MAX_TARGET_COUNT:
                self._remove_target(next(iter(self._sent or self._new_visible or self._new_thermal)))

    def pop_report(self, now_s: float, is_final: bool = False) -> TargetReport | None:
        """Return the next report if one is due, and count it as sent. If `is_final`, updates do not wait."""
        with self._lock:
            if now_s < self._next_message_s:
                return None
            new_target = next(iter(self._new_thermal or self._new_visible), None)
            updated_targets = (
                target for target in self._updated if is_final or now_s - target.sent_s >= self._periods.update_s
            )
            target = new_target or next(updated_targets, None) or (None if is_final else self._select_repeat(now_s))
            if not target:
                return None
            self._remove_from_queues(target)
            self._sent.pop(target, None)
            self._sent[target], target.sent_s, self._next_message_s = None, now_s, now_s + self._periods.message_s
            report = TargetReport(
                target.alert, not target.tracks, bool(new_target), target.had_position, target.had_bearing
            )
            target.had_position |= bool(target.alert.position)
            target.had_bearing |= bool(target.alert.bearing)
            return report

    def requeue_targets(self, since_s: float = -math.inf) -> None:
        """Queue again, as new, every target that was sent at or after `since_s`."""
        with self._lock:
            for target in self._sent:
                if target.sent_s >= since_s:
                    self._queue_as_new(target)

    def _set_track(self, target: _Target, track_id: int, alert: AlertRecord | None) -> None:
        """Store a track's `alert` in `target`, or remove the track if that is None, and queue the target."""
        previous_status, previous_alert = target.status, target.tracks.pop(track_id, None)
        if alert and previous_alert and previous_alert.position and not alert.position:
            alert = replace(alert, position=previous_alert.position)
        if alert:
            target.tracks[track_id] = alert
        if alerts := list(reversed(target.tracks.values())):
            latest = max(alerts, key=lambda alert: 2 if alert.position else bool(alert.bearing))
            sensor = next((alert.sensor for alert in alerts if alert.sensor != "visible"), latest.sensor)
            target.alert = replace(latest, sensor=sensor, bearing=None if latest.position else latest.bearing)
        if not target.tracks and target not in self._sent:
            self._remove_target(target)
        elif target.status != previous_status:
            self._queue_as_new(target)
        elif target not in self._new_thermal and target not in self._new_visible:
            self._updated[target] = None

    def _select_repeat(self, now_s: float) -> _Target | None:
        target = next(iter(self._sent), None)
        if not target or now_s < max(self._next_repeat_s, target.sent_s + self._periods.repeat_s):
            return None
        self._next_repeat_s = now_s + self._periods.repeat_spacing_s
        return target

    def _queue_as_new(self, target: _Target) -> None:
        self._remove_from_queues(target)
        (self._new_visible if target.alert.sensor == "visible" else self._new_thermal)[target] = None

    def _remove_from_queues(self, target: _Target) -> None:
        for queue in (self._new_thermal, self._new_visible, self._updated):
            queue.pop(target, None)

    def _remove_target(self, target: _Target) -> None:
        self._remove_from_queues(target)
        self._sent.pop(target, None)
        del self._targets[target.alert.target_id]
        for track_id in target.tracks:
            del self._targets_by_track[track_id]
