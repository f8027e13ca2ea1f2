"""Replay of recorded frames through a node process, with the outputs assembled into demo panels."""

import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from queue import SimpleQueue

import numpy as np
from sensor_msgs.msg import Image

from misfit_ros import views
from misfit_ros.demo.harness import start_node_with_harness
from misfit_ros.errors import MisfitError
from misfit_ros.frames import Array, Camera, Frame, Pair, stamp_to_ns
from misfit_ros.imaging.encodings import decode_message
from misfit_ros.preprocessing.preprocessor import Preprocessor
from misfit_ros.recordings.packing import decode_frames
from misfit_ros.ros.environment import restrict_discovery_to_localhost
from misfit_ros.ros.playback_clock import PlaybackClock
from misfit_ros.ros.session import open_ros_session
from misfit_ros.settings import Settings

PANEL_OUTPUTS = {"view": Camera.VISIBLE, "attention/visible": Camera.THERMAL, "attention/thermal": Camera.THERMAL}
"""The outputs in a panel, each with the camera whose decoder it needs: visible for RGB, thermal for one channel."""
INPUT_BUFFER_LENGTH = 45
IDLE_TIMEOUT_S = 1.0
FIRST_OUTPUT_TIMEOUT_S = 20.0


def replay_frames(frames: Iterable[Frame], settings: Settings) -> Generator[tuple[Array, int], None, None]:
    """Publish `frames` in real time to a new node, and yield an RGB panel and its stamp for each output.

    A panel shows both inputs, the operator's view and both attention maps.
    """
    restrict_discovery_to_localhost()
    assembler, clock = _PanelAssembler(settings), PlaybackClock()
    with open_ros_session(), start_node_with_harness(settings.get_values()) as (process, harness):
        for output in PANEL_OUTPUTS:
            harness.subscribe_output(output, partial(assembler.add_output, output))
        harness.wait_for_node()
        time.sleep(0.3)  # discovery is not symmetric: let the node discover the output subscriptions
        for frame, image in decode_frames(frames):
            harness.check_health()
            frame = replace(frame, stamp_ns=frame.stamp_ns or frame.arrival_ns)  # outputs are keyed by stamp
            assembler.sent_frames[frame.camera].append((frame, image))
            clock.sleep_until(frame.arrival_ns)
            harness.publish_frame(frame, image)
            yield from assembler.drain_panels()
        try:
            harness.wait_until(assembler.is_idle, "a fused image", FIRST_OUTPUT_TIMEOUT_S)
        except MisfitError as error:
            raise MisfitError(f"{error}. Node log:\n{process.log.strip()}") from error
        yield from assembler.drain_panels()


class _PanelAssembler:
    """Groups the node's output messages by stamp, and combines each complete group with its inputs into a panel."""

    def __init__(self, settings: Settings) -> None:
        self.sent_frames: dict[Camera, deque[tuple[Frame, Array]]] = {
            camera: deque(maxlen=INPUT_BUFFER_LENGTH) for camera in Camera
        }
        self._settings = settings
        self._preprocessor = Preprocessor()
        self._partial_outputs: dict[int, dict[str, Array]] = {}
        self._complete_outputs: SimpleQueue[tuple[int, Mapping[str, Array]]] = SimpleQueue()
        self._last_output_s: float | None = None

    def add_output(self, output: str, message: Image) -> None:
        stamp_ns = stamp_to_ns(message.header.stamp)
        outputs = self._partial_outputs.setdefault(stamp_ns, {})
        outputs[output] = decode_message(message, PANEL_OUTPUTS[output])
        if len(outputs) == len(PANEL_OUTPUTS):
            self._complete_outputs.put((stamp_ns, self._partial_outputs.pop(stamp_ns)))
            # Older groups will never be complete, because the node skipped their views.
            self._partial_outputs = {key: group for key, group in self._partial_outputs.items() if key > stamp_ns}
            self._last_output_s = time.monotonic()

    def is_idle(self) -> bool:
        """Return whether at least one output has arrived, and none in the last IDLE_TIMEOUT_S."""
        return self._last_output_s is not None and time.monotonic() - self._last_output_s > IDLE_TIMEOUT_S

    def drain_panels(self) -> Iterator[tuple[Array, int]]:
        while not self._complete_outputs.empty():
            stamp_ns, outputs = self._complete_outputs.get()
            fused, attention_visible, attention_thermal = (outputs[output] for output in PANEL_OUTPUTS)
            yield (
                views.render_panel(
                    *self._find_input_images(stamp_ns, fused), fused, attention_visible, attention_thermal
                ),
                stamp_ns,
            )

    def _find_input_images(self, stamp_ns: int, fused: Array) -> tuple[Array, Array]:
        """Return the visible image at `stamp_ns` and the thermal image sent closest to it; black if missing."""
        visible, thermal_frames = np.zeros_like(fused), self.sent_frames[Camera.THERMAL]
        arrival_ns = thermal_frames[-1][0].arrival_ns if thermal_frames else 0
        for frame, image in self.sent_frames[Camera.VISIBLE]:
            if frame.stamp_ns == stamp_ns:
                visible, arrival_ns = image, frame.arrival_ns
        if not thermal_frames:
            return visible, np.zeros(fused.shape[:2], np.uint8)
        frame, _ = min(thermal_frames, key=lambda entry: abs(entry[0].arrival_ns - arrival_ns))
        return visible, self._preprocessor.process_pair(Pair(None, frame, stamp_ns), self._settings).thermal.grey
