"""The first pipeline stage: decoding, camera health, tone mapping and image motion."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from misfit_ros.errors import ImageError
from misfit_ros.frames import Array, Camera, CameraState, Frame, MotionSample, Pair, Size, get_image_size
from misfit_ros.imaging.health import CameraHealth
from misfit_ros.imaging.motion import MotionEstimator
from misfit_ros.imaging.thermal import (
    convert_to_grey,
    crop_telemetry_rows,
    get_raw_data_settings,
    is_polarity_unknown,
    warn_on_settings_mismatch,
)
from misfit_ros.imaging.tone_mapping import ToneMapper
from misfit_ros.settings import Settings
from misfit_ros.settings.thermal import ThermalSettings

log = logging.getLogger(__name__)
DECODE_FAILURE_TIMEOUT_NS = 400_000_000
"""A camera whose images fail to decode for this long counts as lost, and output continues from the other camera."""
MAX_LOGGED_ERRORS = 20
MAX_CACHED_FRAMES = 32

PolarityClassifier = Callable[[Array, int], bool]
"""Takes a uint8 thermal image and its stamp in nanoseconds, and returns whether the image is black-hot."""


@dataclass(frozen=True, eq=False)
class ThermalFrame:
    """One preprocessed thermal frame. All pairs that repeat the frame share one instance."""

    image: Array
    """H x W at the native depth, without telemetry rows."""
    grey: Array
    """H x W uint8, tone-mapped and white-hot."""
    state: CameraState
    time_ns: int
    """Exposure time on the visible camera's clock."""
    motion: Array | None = None
    """3 x 3 transform from the previous thermal frame's pixels to this frame's, if it could be measured."""
    polarity_inverted: bool = False

    @property
    def is_searchable(self) -> bool:
        """Whether the detector should run. Frozen frames are included, because a static scene can appear frozen."""
        return self.state in (CameraState.LIVE, CameraState.FROZEN)


@dataclass(frozen=True, eq=False)
class PreprocessedPair:
    """The decoded images of one pair, with each camera's state and motion."""

    pair: Pair
    restart: bool
    """Whether this pair, or an undecodable one just before it, is discontinuous with the earlier pairs."""
    has_output_image: bool
    visible: Array
    """H x W x 3 RGB uint8; black if the visible camera is lost or frozen."""
    visible_state: CameraState
    visible_motion: Array | None
    thermal: ThermalFrame
    settings: Settings
    """The settings that apply to this pair in every stage."""

    @property
    def are_both_live(self) -> bool:
        return self.visible_state is CameraState.LIVE and self.thermal.state is CameraState.LIVE


class Preprocessor:
    """Decodes pairs in stream order, and keeps each camera's health, tone mapping and motion state."""

    def __init__(self, is_black_hot: PolarityClassifier | None = None) -> None:
        """Without `is_black_hot`, a thermal image of undeclared polarity is treated as white-hot."""
        self._is_black_hot = is_black_hot
        self._last_output_ns: int | None = None
        self.reset()

    def reset(self) -> None:
        """Discard all state from earlier pairs."""
        self._decode_errors: dict[Camera, str] = {}
        self._logged_errors: set[str] = set()
        self._image_sizes: dict[Camera, Size] = {}
        self._thermal_dtype = np.dtype(np.uint8)
        self._black_image = np.zeros((0, 0, 3), np.uint8)
        self._has_seen_skew = self._is_restart_pending = False
        self._reset_temporal_state()

    def get_decode_error(self, camera: Camera) -> str | None:
        """Return the error message of `camera`'s latest image, or None if that image was decoded."""
        return self._decode_errors.get(camera)

    def is_restart(self, pair: Pair) -> bool:
        """Return whether `pair` is flagged as a restart, or requests an output image older than the previous one."""
        last_ns = self._last_output_ns
        return pair.restart or (pair.has_output_image and last_ns is not None and pair.stamp_ns < last_ns)

    def process_pair(self, pair: Pair, settings: Settings) -> PreprocessedPair:
        """Decode `pair`, update camera health, tone-map the thermal image and estimate each camera's motion.

        One undecodable image does not affect the other. ImageError is raised only if neither can be searched.
        """
        if pair.thermal and pair.thermal.raw_units:
            settings = replace(settings, thermal=get_raw_data_settings(settings.thermal, pair.thermal.raw_units))
        if self.is_restart(pair):
            self._reset_temporal_state()
            self._is_restart_pending = True
        if pair.has_output_image:
            self._last_output_ns = pair.stamp_ns

        cached = self._cache.get(_get_cache_key(pair.thermal)) if pair.thermal and pair.is_thermal_repeat else None
        visible = self._decode_frame(pair.visible, pair.stamp_ns, settings.thermal)
        thermal_image = None if cached else self._decode_frame(pair.thermal, pair.stamp_ns, settings.thermal)
        lacks_thermal = thermal_image is None and not cached
        has_output_image = pair.has_output_image and not self._has_brief_failure(pair, visible is None, lacks_thermal)
        if lacks_thermal and visible is None:
            raise ImageError("; ".join(self._decode_errors.values()))

        visible_state, thermal_state = self._health.update_states(visible, thermal_image, pair.stamp_ns, pair.skew_ns)
        thermal = cached or self._create_thermal_frame(thermal_image, thermal_state, pair, settings.thermal)
        if pair.thermal:
            self._cache_thermal_frame(pair.thermal, thermal, has_output_image)
        live_visible = visible if visible_state is CameraState.LIVE else None
        motion = self._estimate_visible_motion(pair, live_visible)
        if pair.motion_samples and not pair.motion_samples.done():
            pair.motion_samples.set_result(_create_motion_samples(live_visible, motion, None if cached else thermal))
        if visible is None or visible_state is CameraState.FROZEN:
            visible = self._get_black_image()
        restart, self._is_restart_pending = self._is_restart_pending, False
        return PreprocessedPair(pair, restart, has_output_image, visible, visible_state, motion, thermal, settings)

    def _reset_temporal_state(self) -> None:
        self._health, self._tone_mapper = CameraHealth(), ToneMapper()
        self._motion_estimators = {camera: MotionEstimator() for camera in Camera}
        self._failing_since_ns: dict[Camera, int] = {}
        self._cache: dict[tuple[int, int], ThermalFrame] = {}
        self._last_output_ns = None

    def _decode_frame(self, frame: Frame | None, stamp_ns: int, settings: ThermalSettings) -> Array | None:
        """Decode `frame`. On an ImageError, record and log the message and return None."""
        if frame is None:
            return None
        try:
            image = frame.load()
            if frame.camera is Camera.THERMAL:
                image = self._ingest_thermal_image(image, settings)
        except ImageError as error:
            self._failing_since_ns.setdefault(frame.camera, stamp_ns)
            self._decode_errors[frame.camera] = str(error)
            if len(self._logged_errors) < MAX_LOGGED_ERRORS and str(error) not in self._logged_errors:
                self._logged_errors.add(str(error))
                log.warning("skipped a %s image: %s", frame.camera.value, error)
            return None
        self._failing_since_ns.pop(frame.camera, None)
        self._decode_errors.pop(frame.camera, None)
        self._image_sizes[frame.camera] = get_image_size(image)
        return image

    def _ingest_thermal_image(self, image: Array, settings: ThermalSettings) -> Array:
        """Copy `image` without its telemetry rows. A change of size or dtype resets camera health and tone mapping."""
        image = crop_telemetry_rows(image, settings).copy()  # the caller may reuse its buffer
        if (get_image_size(image), image.dtype) != (self._image_sizes.get(Camera.THERMAL), self._thermal_dtype):
            warn_on_settings_mismatch(image, settings)
            self._thermal_dtype = image.dtype
            self._health, self._tone_mapper = CameraHealth(), ToneMapper()
        return image

    def _has_brief_failure(self, pair: Pair, lacks_visible: bool, lacks_thermal: bool) -> bool:
        """Return whether a camera has failed to decode for less than DECODE_FAILURE_TIMEOUT_NS.

        Such a pair gets no output image, because one single-camera image in a fused video would flicker. A still photo
        is output even if its visible image is undecodable.
        """
        failed_frames = [pair.visible] * (lacks_visible and not pair.is_still_photo) + [pair.thermal] * lacks_thermal
        durations_ns = (pair.stamp_ns - self._failing_since_ns[frame.camera] for frame in failed_frames if frame)
        return any(duration_ns < DECODE_FAILURE_TIMEOUT_NS for duration_ns in durations_ns)

    def _create_thermal_frame(
        self, image: Array | None, state: CameraState, pair: Pair, settings: ThermalSettings
    ) -> ThermalFrame:
        """Tone-map `image` to white-hot uint8 and estimate its motion. A missing or blank image becomes black."""
        time_ns = pair.stamp_ns + pair.skew_ns
        if image is None or state is CameraState.BLANK:
            grey = np.zeros(self._get_last_size(Camera.THERMAL)[::-1], np.uint8)
            return ThermalFrame(grey.astype(self._thermal_dtype), grey, state, time_ns)
        grey = convert_to_grey(image, settings, self._tone_mapper, time_ns)
        is_inverted = bool(
            is_polarity_unknown(image, settings) and self._is_black_hot and self._is_black_hot(grey, time_ns)
        )
        if is_inverted:
            grey = ~grey
        motion = self._motion_estimators[Camera.THERMAL].estimate_motion(grey)
        return ThermalFrame(image, grey, state, time_ns, motion, is_inverted)

    def _cache_thermal_frame(self, frame: Frame, thermal: ThermalFrame, has_output_image: bool) -> None:
        """Cache `thermal` for pairs that repeat `frame`.

        Output images use thermal frames in order, so an output image evicts every frame older than its own.
        """
        key = _get_cache_key(frame)
        self._cache[key] = thermal
        while len(self._cache) > MAX_CACHED_FRAMES or (has_output_image and next(iter(self._cache)) != key):
            del self._cache[next(iter(self._cache))]

    def _estimate_visible_motion(self, pair: Pair, visible: Array | None) -> Array | None:
        """Estimate the visible image's motion, but only if skew compensation or the pairer needs it."""
        self._has_seen_skew |= bool(pair.skew_ns)
        estimator = self._motion_estimators[Camera.VISIBLE]
        if visible is None:
            return None
        if not (self._has_seen_skew or pair.motion_samples):
            estimator.reset()
            return None
        return estimator.estimate_motion(visible)

    def _get_black_image(self) -> Array:
        """Return a shared, read-only black RGB image of the visible camera's last size."""
        if get_image_size(self._black_image) != (size := self._get_last_size(Camera.VISIBLE)):
            self._black_image = np.zeros((size[1], size[0], 3), np.uint8)
            self._black_image.flags.writeable = False
        return self._black_image

    def _get_last_size(self, camera: Camera) -> Size:
        """Return the size of `camera`'s last decoded image, or the other camera's if it has had none."""
        return self._image_sizes.get(camera) or self._image_sizes[camera.other]


def _create_motion_samples(
    visible: Array | None, visible_motion: Array | None, thermal: ThermalFrame | None
) -> tuple[MotionSample, ...]:
    """Create a sample for each image that was measured. A frozen thermal frame's motion is reported as unknown."""
    samples = []
    if thermal and thermal.is_searchable:
        motion = thermal.motion if thermal.state is CameraState.LIVE else None
        samples.append(MotionSample(Camera.THERMAL, motion, get_image_size(thermal.grey)))
    if visible is not None:
        samples.append(MotionSample(Camera.VISIBLE, visible_motion, get_image_size(visible)))
    return tuple(samples)


def _get_cache_key(frame: Frame) -> tuple[int, int]:
    return frame.stamp_ns, frame.arrival_ns
