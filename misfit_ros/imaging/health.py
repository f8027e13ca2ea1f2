"""Classification of each camera's state as live, lost, frozen or blank."""

import cv2
import numpy as np

from misfit_ros.frames import SECOND_NS, Array, Camera, CameraState

SAMPLE_SIZE = (32, 24)
"""Width and height of the subsampled image on which most checks run."""
FROZEN_TIMEOUT_NS = 300_000_000
"""Time without any pixel change after which a camera may be classified as frozen."""
MAX_SHUTTER_DURATION_NS = 4 * SECOND_NS
"""Longest expected flat-field correction, during which a thermal camera repeats its last frame."""
MIN_NOISY_FRAME_COUNT = 5
"""Consecutive noisy frames after which an exact repeat suggests a fault. A video codec's repeats start gradually."""
MIN_TEMPORAL_NOISE_FRACTION = 0.3
"""Minimum fraction of pixels that sensor noise changes between consecutive frames."""
MIN_SPATIAL_NOISE_FRACTION = 0.3
"""Minimum fraction of pixels that differ from their horizontal neighbour in a real sensor's image."""
MOTION_CORRELATION_THRESHOLD = 0.95
"""Correlation between two blurred samples below which the scene is considered to have moved."""
MAX_BLACK_LEVEL, MAX_BLACK_RANGE = 20, 4
SHUTTER_CONTRAST_RATIO = 0.2
"""Ratio of current to previous thermal contrast at or below which the shutter may be closed."""


class _RepeatMonitor:
    """State for detecting repeated images from one camera: its latest image and the time since that changed."""

    def __init__(self) -> None:
        self.image: Array | None = None
        self.sample: Array = np.zeros(0)
        self.last_change_ns = self.unchanged_duration_ns = self.noisy_frame_count = 0
        self.is_repeat = False
        self.other_sample_at_change: Array | None = None
        """The other camera's subsampled image at the time when this camera's image last changed."""
        self.is_stale = False
        """Whether the other camera has observed scene motion since this camera's image last changed."""

    def add_image(self, image: Array, time_ns: int) -> None:
        """Compare `image` with the previous one, and update the repeat flag, unchanged duration and noise count."""
        sample = cv2.resize(image, SAMPLE_SIZE, interpolation=cv2.INTER_NEAREST)
        self.is_repeat = sample.tobytes() == self.sample.tobytes() and _is_identical(image, self.image)
        if not self.is_repeat:
            is_noisy = (
                sample.shape != self.sample.shape or np.mean(sample != self.sample) >= MIN_TEMPORAL_NOISE_FRACTION
            )
            self.noisy_frame_count = self.noisy_frame_count + 1 if is_noisy else 0
            self.last_change_ns, self.other_sample_at_change, self.is_stale = time_ns, None, False
        self.image, self.sample, self.unchanged_duration_ns = image, sample, time_ns - self.last_change_ns

    @property
    def is_static(self) -> bool:
        """Whether the image has been unchanged for longer than FROZEN_TIMEOUT_NS."""
        return self.unchanged_duration_ns > FROZEN_TIMEOUT_NS


class CameraHealth:
    """Stateful classifier of both cameras' health, based on image content and on comparing the two streams."""

    def __init__(self) -> None:
        self._monitors = {camera: _RepeatMonitor() for camera in Camera}
        self._thermal_contrast = 0.0

    def update_states(
        self, visible: Array | None, thermal: Array | None, stamp_ns: int, skew_ns: int = 0
    ) -> tuple[CameraState, CameraState]:
        """Record one pair of images and return the (visible, thermal) camera states.

        None means that the camera is lost. `skew_ns` is thermal time minus visible time.
        """
        if visible is not None:
            self._monitors[Camera.VISIBLE].add_image(visible, stamp_ns)
        if thermal is not None:
            self._monitors[Camera.THERMAL].add_image(thermal, stamp_ns + skew_ns)
        return self._classify_camera(Camera.VISIBLE, visible), self._classify_camera(Camera.THERMAL, thermal)

    def _classify_camera(self, camera: Camera, image: Array | None) -> CameraState:
        if image is None:
            return CameraState.LOST
        monitor, other_monitor = self._monitors[camera], self._monitors[camera.other]
        if (
            _is_black(image, monitor.sample)
            if camera is Camera.VISIBLE
            else self._is_featureless(image, monitor.sample)
        ):
            return CameraState.BLANK
        if camera is Camera.THERMAL and monitor.is_static and _is_textureless(monitor):
            return CameraState.LIVE
        is_frozen = _update_staleness(monitor, other_monitor) or (
            camera is Camera.THERMAL and _has_noise_stopped(monitor, other_monitor, image)
        )
        return CameraState.FROZEN if is_frozen else CameraState.LIVE

    def _is_featureless(self, image: Array, sample: Array) -> bool:
        """Return whether a thermal image is constant, or has dropped abruptly to pure noise as behind a shutter.

        A single warm outlier makes the result False. Updates the reference contrast for the next frame.
        """
        values = np.sort(sample[np.isfinite(sample)])
        contrast = float(values[values.size * 9 // 10]) - float(values[values.size // 10]) if values.size else 0.0
        if contrast <= SHUTTER_CONTRAST_RATIO * self._thermal_contrast:
            finite_values = image[np.isfinite(image)] if image.dtype.kind == "f" else image
            # Gaussian noise spans under 11 sigma in a frame; `contrast`, the interdecile range, is 2.6 sigma.
            if not finite_values.size or float(finite_values.max()) - float(finite_values.min()) <= 4.3 * contrast:
                return not (finite_values.size and contrast) or _is_pure_noise(image, contrast)
        self._thermal_contrast = contrast
        return False


def _is_pure_noise(image: Array, contrast: float) -> bool:
    """Return whether `image`, whose interdecile range is `contrast`, has no structure after a 5 x 5 box filter.

    The filter reduces uncorrelated noise fivefold, but preserves low-contrast terrain and people.
    """
    blurred = cv2.blur(image.astype(np.float32), (5, 5))[2:-2, 2:-2]
    return bool(blurred.size and np.ptp(blurred) <= 1.1 * contrast)


def _is_black(image: Array, sample: Array) -> bool:
    """Return whether a visible image is uniformly dark. Its subsampled copy `sample` allows an early exit."""
    if sample.max() > MAX_BLACK_LEVEL or np.ptp(sample) > MAX_BLACK_RANGE:
        return False
    return int(image.max()) - int(sample.min()) <= MAX_BLACK_RANGE


def _is_textureless(monitor: _RepeatMonitor) -> bool:
    """Return whether the latest 8-bit image is noise-free and too uniform to show motion.

    Open water that a video codec has denoised gives identical frames even when the camera or the waves move.
    """
    low, high = np.percentile(monitor.sample, (5, 95))
    return monitor.sample.dtype == np.uint8 and monitor.noisy_frame_count < MIN_NOISY_FRAME_COUNT and high - low <= 2


def _update_staleness(monitor: _RepeatMonitor, other_monitor: _RepeatMonitor) -> bool:
    """Update and return `monitor.is_stale`: whether its image repeats while the other camera observes motion.

    Repeats from both cameras at once, as in a static simulation, are not a fault.
    """
    if (
        monitor.is_static
        and other_monitor.is_static
        and not (monitor.is_stale and monitor.noisy_frame_count >= MIN_NOISY_FRAME_COUNT)
    ):
        monitor.noisy_frame_count, monitor.other_sample_at_change, monitor.is_stale = 0, None, False
    if monitor.other_sample_at_change is None:
        monitor.other_sample_at_change = other_monitor.sample
    monitor.is_stale = monitor.is_stale or (
        monitor.is_static and _has_scene_moved(monitor.other_sample_at_change, other_monitor.sample)
    )
    return monitor.is_stale


def _has_noise_stopped(monitor: _RepeatMonitor, other_monitor: _RepeatMonitor, image: Array) -> bool:
    """Return whether a previously noisy thermal stream repeats `image` while the other camera still updates.

    This is a fault even in a static scene, because an old frame could show a person who has left. An image without
    spatial noise, such as a render, counts as frozen only until MAX_SHUTTER_DURATION_NS.
    """
    if not monitor.is_static or other_monitor.is_repeat or monitor.noisy_frame_count < MIN_NOISY_FRAME_COUNT:
        return False
    return monitor.unchanged_duration_ns < MAX_SHUTTER_DURATION_NS or bool(
        np.mean(image[::8, :-1:8] != image[::8, 1::8]) > MIN_SPATIAL_NOISE_FRACTION
    )


def _has_scene_moved(previous_sample: Array, current_sample: Array) -> bool:
    """Return whether the low-frequency content of most of the image differs between two subsampled images.

    Noise, exposure changes and a single moving person do not count as motion.
    """
    if previous_sample is current_sample or previous_sample.shape != current_sample.shape:
        return False
    samples = [
        np.nan_to_num(sample.astype(np.float64), posinf=0, neginf=0) for sample in (previous_sample, current_sample)
    ]
    samples = [sample.mean(axis=2) if sample.ndim == 3 else sample for sample in samples]
    previous, current = (cv2.blur(sample, (3, 3)) for sample in samples)
    if previous.std() <= 0.5 * samples[0].std() or not current.std():  # blurring cuts pure noise to a third
        return False
    is_widespread = np.median(np.abs(current - previous - np.median(current - previous))) > 0.05 * previous.std()
    return bool(is_widespread and np.corrcoef(previous.ravel(), current.ravel())[0, 1] < MOTION_CORRELATION_THRESHOLD)


def _is_identical(image: Array, previous: Array | None) -> bool:
    if previous is None or (image.shape, image.dtype) != (previous.shape, previous.dtype):
        return False
    return image is previous or cv2.norm(image.view(np.uint8), previous.view(np.uint8), cv2.NORM_INF) == 0
