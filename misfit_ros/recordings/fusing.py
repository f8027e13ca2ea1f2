"""Offline processing of a whole recording, for the fuse, review, evaluate and train commands."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from misfit_ros.alignment.camera_info import parse_camera_info
from misfit_ros.errors import ImageError, RecordingError
from misfit_ros.frames import Array, Frame, Pair
from misfit_ros.pipeline import Pipeline, Preparer, Result
from misfit_ros.preprocessing.aligned_pair import AlignedPair
from misfit_ros.recordings.concurrency import map_in_threads
from misfit_ros.recordings.recording import Recording

_SETTLING_TIME_NS = 500_000_000
"""Recording time for which pre-alignment continues after the alignment locks, so that the estimate converges."""
_SAMPLE_WINDOW_NS = 1_000_000_000


def fuse_recording(
    recording: Recording,
    pipeline: Pipeline,
    *,
    every_thermal: bool = False,
    search: bool = True,
    on_unreadable: Callable[[Pair], None] | None = None,
    run_ahead: bool = False,
) -> Iterator[tuple[Pair, Result]]:
    """Run `pipeline` over `recording`, and yield (pair, result) for each output image, in order.

    Thermal frames that have no output image still go through detection, and are also yielded if `every_thermal` is set.
    `on_unreadable` is called with each pair that has no result because its images cannot be decoded.
    A worker thread decodes the next pair. With `run_ahead` it runs `pipeline` instead, which balances the two threads
    if the caller has much work for each result; the caller must then not use `pipeline` during the iteration.
    Once the iterator is exhausted, `pipeline.record` lists what was not searched. Raises RecordingError if nothing was
    yielded.
    """

    def process_pair(pair: Pair) -> tuple[Pair, Result | None]:
        return pair, pipeline.try_process_pair(pair, search=search)

    map_decoding: Callable[..., Iterator] = map if run_ahead else map_in_threads
    map_processing: Callable[..., Iterator] = map_in_threads if run_ahead else map
    is_empty, pairs = True, _open_pair_stream(recording, pipeline.preparer)
    pipeline.reset_coverage()
    for pair, result in map_processing(process_pair, map_decoding(_decode_pair, pairs)):
        if result and (result.pictured or every_thermal):
            is_empty = False
            yield pair, result
        elif on_unreadable and not result:
            on_unreadable(pair)
    pipeline.record.add_gaps(recording.gaps)
    if is_empty:
        raise _make_no_frames_error(recording)


def prepare_recording(recording: Recording, preparer: Preparer) -> Iterator[tuple[Pair, AlignedPair]]:
    """Yield (pair, its tone-mapped and aligned images) for each output image of `recording`, without fusing."""
    is_empty = True
    for item in _prepare_pairs(map_in_threads(_decode_pair, _open_pair_stream(recording, preparer)), preparer):
        is_empty = False
        yield item
    if is_empty:
        raise _make_no_frames_error(recording)


def _open_pair_stream(recording: Recording, preparer: Preparer) -> Iterator[Pair]:
    """Initialise the alignment of `preparer`, and return the recording's pairs.

    In `auto` mode the alignment is estimated in a first pass, so that it also applies to dark initial frames.
    """
    for camera, (info, topic) in recording.read_camera_infos().items():
        preparer.aligner.set_camera_info(camera, *parse_camera_info(info, topic))
    if recording.settings.alignment.mode == "auto" and recording.pair_count > 1 and len(recording.cameras) > 1:
        _prealign(recording, preparer)
    return _mark_first_as_restart(recording.read_pairs())


def _prealign(recording: Recording, preparer: Preparer) -> None:
    """Feed sampled pairs to `preparer` until _SETTLING_TIME_NS after the alignment locks, or the recording ends."""
    locked_ns = None
    for pair, aligned_pair in _prepare_pairs(
        _mark_first_as_restart(_sample_pair_windows(recording.read_pairs())), preparer
    ):
        if aligned_pair.alignment.locked:
            locked_ns = pair.stamp_ns if locked_ns is None else locked_ns
            if pair.restart or pair.stamp_ns - locked_ns >= _SETTLING_TIME_NS:
                return


def _sample_pair_windows(pairs: Iterable[Pair]) -> Iterator[Pair]:
    """Yield the two-camera pairs within 1 s windows whose spacing grows geometrically.

    This limits the cost of pre-alignment for a recording whose alignment never locks.
    """
    elapsed_ns = window_start_ns = 0
    previous_pair = None
    for pair in pairs:
        if not (pair.visible and pair.thermal):
            continue
        elapsed_ns += max(0, pair.stamp_ns - previous_pair.stamp_ns) if previous_pair else 0
        previous_pair = pair
        if elapsed_ns >= window_start_ns + _SAMPLE_WINDOW_NS:
            window_start_ns = max(window_start_ns + _SAMPLE_WINDOW_NS, elapsed_ns * 5 // 4 - _SAMPLE_WINDOW_NS)
        if elapsed_ns >= window_start_ns:
            yield pair


def _prepare_pairs(pairs: Iterable[Pair], preparer: Preparer) -> Iterator[tuple[Pair, AlignedPair]]:
    """Run `preparer` on each pair, and yield the decodable pairs that have an output image with their results."""
    for pair in pairs:
        with suppress(ImageError):  # already reported by the preparer
            if (aligned_pair := preparer.prepare_pair(pair)).pictured:
                yield pair, aligned_pair


def _mark_first_as_restart(pairs: Iterable[Pair]) -> Iterator[Pair]:
    return (pair if index else replace(pair, is_time_jump=True) for index, pair in enumerate(pairs))


def _decode_pair(pair: Pair) -> Pair:
    """Return a copy of `pair` whose frames are already decoded."""
    visible, thermal = (frame and replace(frame, load=_EagerLoader(frame)) for frame in (pair.visible, pair.thermal))
    return replace(pair, visible=visible, thermal=thermal)


class _EagerLoader:
    """A replacement for `Frame.load` that decodes on construction, and returns the image or re-raises when called."""

    def __init__(self, frame: Frame) -> None:
        self._image_or_error: Array | ImageError
        try:
            self._image_or_error = frame.load()
        except ImageError as error:
            self._image_or_error = error

    def __call__(self) -> Array:
        if isinstance(self._image_or_error, ImageError):
            raise self._image_or_error
        return self._image_or_error


def _make_no_frames_error(recording: Recording) -> RecordingError:
    return RecordingError(f"no frame could be read and paired from {recording.input_paths[0]}")
