"""An adapter that gives message_filters' ApproximateTimeSynchronizer the interface of `Pairer`."""

from collections import Counter
from types import SimpleNamespace

from std_msgs.msg import Header

from misfit_ros.errors import SettingsError
from misfit_ros.frames import Camera, Frame, Pair
from misfit_ros.pairing import DropReason
from misfit_ros.pairing.frame_buffer import MAX_REORDER_NS
from misfit_ros.ros.messages import build_time_message
from misfit_ros.settings.groups import SyncSettings


class MessageFiltersPairer:
    """Pairs frames by their unmodified stamps, and requests an output image only when both cameras have a frame.

    A thermal frame with no immediate match is emitted at once for detection only. The synchroniser is recreated when
    time jumps backward, because it would otherwise stall.
    """

    offset_ns = 0
    _restart_pending: bool

    def __init__(self, settings: SyncSettings) -> None:
        self.warnings: dict[str, str] = {}
        self.received_counts: Counter[Camera] = Counter()
        self.used_counts: Counter[Camera] = Counter()
        self._settings = settings
        self._matched_pairs: list[Pair] = []
        self._current_frame: Frame | None = None
        self._reset_synchronizer()

    @property
    def dropped_counts(self) -> dict[Camera, Counter[DropReason]]:
        unused_counts = {
            camera: self.received_counts[camera] - self.used_counts[camera] - self.count_waiting_frames(camera)
            for camera in Camera
        }
        return {camera: Counter({DropReason.NO_PARTNER: count}) for camera, count in unused_counts.items()}

    def count_waiting_frames(self, camera: Camera) -> int:
        return len(self._synchronizer.queues[list(Camera).index(camera)])

    def add(self, frame: Frame) -> list[Pair]:
        if frame.stamp_ns < self._latest_stamps_ns.get(frame.camera, 0) - MAX_REORDER_NS:
            self._reset_synchronizer()
        self._latest_stamps_ns[frame.camera] = frame.stamp_ns
        self.received_counts[frame.camera] += 1
        self._current_frame = frame
        header = Header(stamp=build_time_message(max(frame.stamp_ns, 0)))
        self._input_filters[frame.camera].signalMessage(SimpleNamespace(header=header, frame=frame))
        pairs = self.poll(frame.arrival_ns)
        if frame.camera is Camera.THERMAL and not any(pair.thermal is frame for pair in pairs):
            restart, self._restart_pending = self._restart_pending, False
            pairs.append(Pair(None, frame, frame.stamp_ns, is_time_jump=restart, has_output_image=False))
        return pairs

    def poll(self, now_ns: int) -> list[Pair]:
        pairs, self._matched_pairs = self._matched_pairs, []
        return pairs

    def _reset_synchronizer(self) -> None:
        try:
            from message_filters import ApproximateTimeSynchronizer, SimpleFilter
        except ImportError as error:
            raise SettingsError("sync.policy is message_filters, but that ROS package is not installed") from error
        self._input_filters = {camera: SimpleFilter() for camera in Camera}
        self._synchronizer = ApproximateTimeSynchronizer(
            list(self._input_filters.values()), self._settings.queue_size, self._settings.max_skew_s
        )
        self._synchronizer.registerCallback(self._on_match)
        self._latest_stamps_ns: dict[Camera, int] = {}
        self._last_output_stamp_ns: int | None = None
        self._restart_pending = True

    def _on_match(self, visible: SimpleNamespace, thermal: SimpleNamespace) -> None:
        """Queue a pair that the synchroniser has matched.

        Its greedy matching can select an older visible frame than before. The output stamp is kept strictly increasing,
        so that the pipeline does not treat that as a time jump.
        """
        self.used_counts.update(list(Camera))
        restart, self._restart_pending = self._restart_pending, False
        self._last_output_stamp_ns = max(
            visible.frame.stamp_ns, 0 if self._last_output_stamp_ns is None else self._last_output_stamp_ns + 1
        )
        skew_ns = thermal.frame.stamp_ns - visible.frame.stamp_ns
        self._matched_pairs.append(
            Pair(
                visible.frame,
                thermal.frame,
                self._last_output_stamp_ns,
                skew_ns,
                restart,
                is_thermal_repeat=thermal.frame is not self._current_frame,
            )
        )
