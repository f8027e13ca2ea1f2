"""The on-disk frame cache: each recording is decoded, paired and aligned once, and stored as one file per frame."""

import hashlib
import logging
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from tqdm import tqdm

from misfit_ros.detection import PersonDetector
from misfit_ros.detection.detector import select_detector_weights
from misfit_ros.errors import RecordingError
from misfit_ros.frames import Array, get_image_size
from misfit_ros.outputs.atomic import write_atomically
from misfit_ros.pipeline import Preparer
from misfit_ros.preprocessing.aligned_pair import AlignedPair
from misfit_ros.recordings import open_recording
from misfit_ros.recordings.fusing import prepare_recording
from misfit_ros.training.frame_sets import FrameRange
from misfit_ros.training.person_instances import segment_people
from misfit_ros.training.recipe import TrainingJob

log = logging.getLogger(__name__)
CACHE_VERSION = 3
MAX_SIDE_PX = 960
MIN_SIDE_PX = 32
MIN_INTERVAL_NS = 190_000_000
"""Minimum interval between cached frames. Frames that are closer in time are near-duplicates."""


def cache_recordings(job: TrainingJob) -> list[FrameRange]:
    """Cache each of `job.inputs` and return one range per input that covers all of its frames.

    An input that is already cached with the same files and settings is not decoded again.
    """
    cache_root = (
        Path(job.settings.train.cache).expanduser() if job.settings.train.cache else job.output_directory / "cache"
    )
    recordings = []
    for path in job.inputs:
        directory = cache_root / f"{path.resolve().stem[:64]}-{_compute_cache_key(path, job)}"
        if not directory.exists():
            with write_atomically(directory) as temporary_path:
                _write_cache(temporary_path, path, job)
        recordings.append(FrameRange(directory, range(sum(1 for _ in directory.glob("*.npy")))))
    return recordings


def _write_cache(directory: Path, path: Path, job: TrainingJob) -> None:
    """Write the usable frames of the recording at `path` to `directory`. Raises RecordingError if it has none."""
    directory.mkdir()
    frame_count = 0
    for frame_count, frame in enumerate(_iterate_frames(path, job), 1):
        np.save(directory / f"{frame_count - 1}.npy", frame)
    if not frame_count:
        raise RecordingError(f"{path} has no frame in which both cameras are live and aligned; see `misfit inspect`")
    log.info("cached %d frames of %s", frame_count, path)


def _iterate_frames(path: Path, job: TrainingJob) -> Iterator[Array]:
    """Yield a recording's frames in cache format, at least MIN_INTERVAL_NS apart.

    Frames with an unhealthy camera are skipped. So are those without an alignment lock, which a warning counts.
    """
    recording = open_recording([path], job.settings, visible_topic=job.visible_topic, thermal_topic=job.thermal_topic)
    pairs = prepare_recording(recording, Preparer(job.settings))
    last_stamp_ns, unaligned_count, detector = None, 0, PersonDetector(_select_detector(job))
    for pair, aligned_pair in tqdm(pairs, path.name, recording.pair_count, leave=False, unit="frame", disable=None):
        interval_elapsed = last_stamp_ns is None or pair.restart or pair.stamp_ns - last_stamp_ns >= MIN_INTERVAL_NS
        if aligned_pair.usable and not aligned_pair.alignment.locked and job.settings.alignment.mode != "off":
            unaligned_count += 1
        elif (
            interval_elapsed
            and aligned_pair.usable
            and min((frame := _crop_to_overlap(aligned_pair, detector)).shape[:2]) >= MIN_SIDE_PX
        ):
            last_stamp_ns = pair.stamp_ns
            yield frame
    if unaligned_count:
        log.warning(
            "skipped %d frames of %s because alignment was not locked; "
            "set alignment.mode=off if the pairs are already aligned",
            unaligned_count,
            path,
        )


def _select_detector(job: TrainingJob) -> str:
    return select_detector_weights(job.settings.hot_spots, prefer_large=False)


def _crop_to_overlap(aligned_pair: AlignedPair, detector: PersonDetector) -> Array:
    """Stack RGB, aligned thermal and the person mask as H x W x 5, cropped to the thermal camera's coverage."""
    scale = min(1, MAX_SIDE_PX / max(get_image_size(aligned_pair.visible)))
    visible = cv2.resize(aligned_pair.visible, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    thermal = aligned_pair.mesh.warp_image(aligned_pair.thermal_grey, get_image_size(visible), extend=True)
    person_mask = aligned_pair.mesh.warp_image(
        segment_people(detector.run_network, aligned_pair.thermal_grey), get_image_size(visible)
    )
    valid_mask = (
        aligned_pair.mesh.compute_edge_distance_px(
            *aligned_pair.mesh.compute_remap_coordinates(get_image_size(visible))
        )
        >= 0
    )
    rows, columns = (counts > 0.9 * counts.max() for counts in (valid_mask.sum(1), valid_mask.sum(0)))
    return np.dstack([visible, thermal, person_mask])[rows][:, columns]


def _compute_cache_key(path: Path, job: TrainingJob) -> str:
    """Hash the input's file paths, sizes and modification times, and the settings that affect its cached frames.

    Files in the run's output and cache directories are excluded, since those may lie inside the input directory.
    """
    root = path.resolve()
    files = sorted(file for file in (root, *root.rglob("*")) if file.is_file())
    output_directories = (
        job.output_directory.resolve(),
        Path(job.settings.train.cache or job.output_directory).expanduser().resolve(),
    )
    file_stats = [
        (file, file.stat().st_size, file.stat().st_mtime_ns)
        for file in files
        if not {*output_directories} & {*file.parents}
    ]
    settings, topics = job.settings, (job.visible_topic, job.thermal_topic)
    relevant_settings = settings.thermal, settings.sync, settings.alignment, _select_detector(job), topics
    return hashlib.sha256(repr((CACHE_VERSION, file_stats, relevant_settings)).encode()).hexdigest()[:12]
