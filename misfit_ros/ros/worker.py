"""The worker thread that runs the pipeline, separate from the executor thread that receives images."""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable

from sensor_msgs.msg import CameraInfo

from misfit_ros.alignment.camera_info import parse_camera_info
from misfit_ros.coverage import SkipReason
from misfit_ros.errors import MisfitError
from misfit_ros.frames import Camera, Pair
from misfit_ros.pipeline import Pipeline, Result
from misfit_ros.ros.load_shedding import Job, PairScheduler, to_detection_only_pair
from misfit_ros.ros.publishers import OutputPublishers
from misfit_ros.ros.work_queue import WorkQueue

log = logging.getLogger(__name__)


class PipelineWorker:
    """Queues frame pairs, runs the pipeline on them in a background thread and publishes the results.

    Every requested output image is counted once in `outcome_counts`, and every thermal frame once in `coverage`.
    """

    def __init__(self, pipeline: Pipeline, publishers: OutputPublishers) -> None:
        self.pipeline_lock = threading.Lock()
        """Must be held to use the pipeline from another thread."""
        self.pair_count = self.skew_ns = 0
        self.latest_result: Result | None = None
        self.latencies_s: deque[float] = deque(maxlen=100)
        self.pipeline_error = ""
        self.on_result: Callable[[Pair, Result], None] = lambda pair, result: None
        """Called on the worker's thread with each result, before it is published."""
        self.coverage = pipeline.reset_coverage()
        self._pipeline, self._publishers = pipeline, publishers
        self._outcome_counts = Counter(fused=0, bad_image=0, refused=0, error=0)
        self._scheduler = PairScheduler(pipeline.settings.topics.max_backlog_s, self.coverage)
        self._queue = WorkQueue("fusion", self._run_job, self._scheduler)

    def submit_pair(self, pair: Pair) -> None:
        if pair.has_output_image:
            self.pair_count += 1
            self.skew_ns = pair.skew_ns
        self._queue.put(pair)

    @property
    def outcome_counts(self) -> dict[str, int]:
        """The number of requested output images by outcome: fused, bad_image, refused, error or overload."""
        return {**self._outcome_counts, "overload": self._scheduler.dropped_image_count}

    def get_image_error(self, camera: Camera) -> str | None:
        """Return the decoding error of the latest image from `camera`, or None if that image was valid."""
        return self._pipeline.get_decode_error(camera)

    def set_camera_info(self, camera: Camera, info: CameraInfo, image_topic: str) -> None:
        if camera is Camera.VISIBLE:
            self._publishers.camera_info = info
        self._pipeline.aligner.set_camera_info(camera, *parse_camera_info(info, image_topic))

    def close(self) -> None:
        self._queue.close()

    def _run_job(self, job: Job) -> None:
        start_s = time.monotonic()
        self._process_pair(job.pair, job.search)
        self._scheduler.record_duration(job, time.monotonic() - start_s)

    def _process_pair(self, pair: Pair, search: bool = True) -> None:
        skip_reason = SkipReason.NOT_REQUESTED if search else SkipReason.OVERLOAD
        try:
            with self.pipeline_lock:
                result = self._pipeline.try_process_pair(pair, search=search, skip_reason=skip_reason)
        except Exception as error:
            self._handle_error(pair, error)
            return
        try:
            if result:
                self.on_result(pair, result)
        except Exception:
            log.exception("could not record a result in the alert log; publishing it anyway")
        if result and result.pictured:
            try:
                self.latencies_s.append(self._publishers.publish_result(pair, result))
            except Exception:
                self._outcome_counts["error"] += 1
                raise
            self._outcome_counts["fused"] += 1
            self.latest_result, self.pipeline_error = result, ""
            return
        self._outcome_counts["bad_image"] += pair.has_output_image
        if result:
            self._publishers.publish_detections(pair, result)

    def _handle_error(self, pair: Pair, error: Exception) -> None:
        """Log and count a pipeline exception, then retry the pair's thermal frame for detection only."""
        if is_refused := isinstance(error, MisfitError):
            self.pipeline_error = str(error)
            log.error("%s", error)
        else:
            log.error("unexpected error; please report it", exc_info=error)
        self._outcome_counts["refused" if is_refused else "error"] += pair.has_output_image
        if pair.thermal and not pair.is_thermal_repeat:
            if pair.has_output_image:
                self._process_pair(to_detection_only_pair(pair))
            else:
                self.coverage.record_dropped_frames(SkipReason.ERROR, 1)
