"""Samplers that generate fusion training samples from cached frames. Output images are C x H x W uint8."""

from dataclasses import dataclass
from itertools import islice

import cv2
import numpy as np
from numpy.random import Generator

from misfit_ros.frames import Array, Size
from misfit_ros.imaging.resizing import downsample_image
from misfit_ros.training.augmentation import crop_at_random_scale, crop_frame
from misfit_ros.training.frame_sets import FrameSet
from misfit_ros.training.gate_targets import synthesize_sample
from misfit_ros.training.person_instances import extract_instances

MAX_INSTANCE_FRAMES, MAX_INSTANCES_PER_FRAME = 200, 8
"""Limits on the frames scanned, and the people taken from each, when collecting real instances for copy-paste."""


class AugmentedSampler:
    """Generates augmented crops with pasted people, together with the gate's training targets."""

    def __init__(self, frames: FrameSet, crop_px: int) -> None:
        self._frames, self._crop_px, rng = frames, crop_px, np.random.default_rng(0)
        sampled_frames = (frames.sample_frame(rng) for _ in range(min(MAX_INSTANCE_FRAMES, len(frames))))
        self._instances = [
            instance
            for frame in sampled_frames
            for instance in islice(extract_instances(frame), MAX_INSTANCES_PER_FRAME)
        ]

    def __call__(self, rng: Generator) -> tuple[Array, ...]:
        """Generate the visible image, the thermal image and the `GateTargets` maps stacked as 9 x H x W float32."""
        visible, thermal_and_mask = crop_at_random_scale(self._frames.sample_frame(rng), self._crop_px, rng)
        visible, thermal, gate_targets = synthesize_sample(visible, thermal_and_mask, self._instances, rng)
        return *_to_channels_first(visible, thermal), np.stack(list(vars(gate_targets).values()))


@dataclass(frozen=True)
class CropSampler:
    """Generates (visible, thermal) crops without photometric augmentation, from frames resized to `frame_size`."""

    frames: FrameSet
    crop_px: int
    frame_size: Size

    def __call__(self, rng: Generator) -> tuple[Array, ...]:
        visible, thermal_and_mask = crop_frame(
            downsample_image(self.frames.sample_frame(rng), self.frame_size), self.crop_px, rng
        )
        return _to_channels_first(visible, thermal_and_mask[..., 0])


def _to_channels_first(*images: Array) -> tuple[Array, ...]:
    return tuple(np.stack(cv2.split(image)) for image in images)
