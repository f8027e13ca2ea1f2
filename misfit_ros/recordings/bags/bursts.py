"""Arrival time correction for frames that a network, driver or overloaded recorder delivered in bursts."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from misfit_ros.frames import SECOND_NS, Camera, Frame

MAX_BUFFER_DURATION_NS = 5 * SECOND_NS
MAX_BUFFER_BYTES = 400_000_000
"""Memory limit of the reorder buffer.

A thermal frame delayed beyond this limit or MAX_BUFFER_DURATION_NS still goes through detection, but gets no output
image.
"""
BURST_INTERVAL_RATIO = 0.25
"""Ratio of arrival interval to stamp interval below which two consecutive frames belong to one burst."""


@dataclass
class _BufferedFrame:
    frame: Frame
    size_bytes: int
    corrected_arrival_ns: int


def correct_burst_arrivals(frames: Iterable[tuple[Frame, int]]) -> Iterator[Frame]:
    """Reorder both cameras' frames, and rewrite `arrival_ns` as if no frames had been delivered in bursts.

    `frames` yields (frame, size in bytes) in arrival order. The last frame of a burst has the least queueing delay, so
    its latency is applied to the stamps of the other frames in the burst.
    """
    buffers: dict[Camera, deque[_BufferedFrame]] = {camera: deque() for camera in Camera}
    finalized_counts = dict.fromkeys(Camera, 0)
    """Per camera, the number of buffered frames whose burst has ended, so that their arrival time is final."""
    buffered_bytes = now_ns = 0

    def pop_earliest_frame() -> Frame:
        nonlocal buffered_bytes, now_ns
        earliest = min(
            (queue for queue in buffers.values() if queue), key=lambda queue: queue[0].corrected_arrival_ns
        ).popleft()
        finalized_counts[earliest.frame.camera] = max(finalized_counts[earliest.frame.camera] - 1, 0)
        buffered_bytes, now_ns = buffered_bytes - earliest.size_bytes, max(now_ns, earliest.corrected_arrival_ns)
        return replace(earliest.frame, arrival_ns=now_ns)

    for frame, size_bytes in frames:
        queue = buffers[frame.camera]
        if queue and _is_same_burst(queue[-1].frame, frame):
            for index in range(finalized_counts[frame.camera], len(queue)):
                queue[index].corrected_arrival_ns = frame.arrival_ns - (frame.stamp_ns - queue[index].frame.stamp_ns)
        else:
            finalized_counts[frame.camera] = len(queue)
        queue.append(_BufferedFrame(frame, size_bytes, frame.arrival_ns))
        buffered_bytes += size_bytes
        while all(finalized_counts.values()) or (
            buffered_bytes > MAX_BUFFER_BYTES
            or any(
                buffer and frame.arrival_ns - buffer[0].corrected_arrival_ns > MAX_BUFFER_DURATION_NS
                for buffer in buffers.values()
            )
        ):
            yield pop_earliest_frame()
    while any(buffers.values()):
        yield pop_earliest_frame()


def _is_same_burst(previous_frame: Frame, frame: Frame) -> bool:
    stamp_interval_ns = frame.stamp_ns - previous_frame.stamp_ns
    return (
        0 < stamp_interval_ns <= SECOND_NS // 2
        and frame.arrival_ns - previous_frame.arrival_ns < BURST_INTERVAL_RATIO * stamp_interval_ns
    )
