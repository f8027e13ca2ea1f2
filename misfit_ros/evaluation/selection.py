"""Selection of the pairs of a recording to evaluate, with an optional synthetic misalignment."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from misfit_ros.alignment import Alignment
from misfit_ros.frames import Array, Camera, Frame, Pair, Size, get_image_size
from misfit_ros.recordings import Recording

SHIFT_DIRECTION = (0.8, 0.6)
"""Unit vector (x, y) along which a synthetic misalignment shifts the thermal image."""


@dataclass(frozen=True)
class ShiftedThermalLoader:
    """Replacement for a thermal `Frame.load` that shifts the image right and down by `distance_px` visible pixels."""

    visible: Frame
    thermal: Frame
    distance_px: float

    def __call__(self) -> Array:
        image = self.thermal.load()
        dx, dy = _compute_thermal_shift(get_image_size(self.visible.load()), get_image_size(image), self.distance_px)
        return np.pad(image, ((dy, 0), (dx, 0)), mode="edge")[: image.shape[0], : image.shape[1]]


def compute_alignment_error_px(alignment: Alignment, distance_px: float) -> float:
    """Return the mean error of `alignment` in visible pixels, given a synthetic thermal shift of `distance_px`.

    The error is averaged over a 5 x 5 grid spanning the central 60% of the image's width and height.
    """
    visible_size, thermal_size = alignment.visible_size, alignment.thermal_size
    normalised_points = np.mgrid[0.2:0.81:0.15, 0.2:0.81:0.15].reshape(2, -1).T
    mapped_points = alignment.to_visible(
        normalised_points * thermal_size - 0.5 + _compute_thermal_shift(visible_size, thermal_size, distance_px)
    )
    return float(np.linalg.norm(mapped_points - (normalised_points * visible_size - 0.5), axis=1).mean())


def _compute_thermal_shift(visible_size: Size, thermal_size: Size, distance_px: float) -> Array:
    """Convert `distance_px` in visible pixels to a (dx, dy) in whole thermal pixels, which needs no interpolation."""
    return np.rint(distance_px * np.divide(thermal_size, visible_size) * SHIFT_DIRECTION).astype(int)


@dataclass(frozen=True, eq=False)
class NamedPair(Pair):
    """A selected pair with the name that identifies it in reports."""

    name: str = ""
    """Stem of the visible file, or the pair's zero-padded index in the recording."""
    unshifted_pair: Pair | None = None
    """The pair as recorded, without the synthetic misalignment."""


class PairSelection(Recording):
    """A Recording of at most `limit` evenly spaced pairs of `source`, with thermal shifted by `misalign_px` if set."""

    def __init__(self, source: Recording, limit: int | None, misalign_px: float | None) -> None:
        super().__init__(source.input_paths, source.settings)
        self.source, self.limit, self.misalign_px = source, limit, misalign_px
        self.pair_count = min(source.pair_count, limit or source.pair_count)
        self.frame_count, self.rate_hz = 2 * self.pair_count, source.rate_hz
        self.yielded_count = 0

    def read_pairs(self) -> Iterator[NamedPair]:
        spacing = max(self.source.pair_count / self.limit, 1) if self.limit else 1
        selected_count, restart = 0, False
        for index, pair in enumerate(pair for pair in self.source.read_pairs() if pair.has_output_image):
            restart |= pair.restart
            if index >= int(selected_count * spacing) and pair.visible and (thermal := pair.thermal):
                if self.misalign_px:
                    thermal = replace(thermal, load=ShiftedThermalLoader(pair.visible, thermal, self.misalign_px))
                name = pair.visible.name or f"{index:06d}"
                yield NamedPair(
                    pair.visible,
                    thermal,
                    pair.stamp_ns,
                    pair.skew_ns,
                    restart,
                    pair.is_still_photo,
                    name=name,
                    unshifted_pair=pair,
                )
                selected_count, restart = selected_count + 1, False
                self.yielded_count = selected_count
                if selected_count == self.limit:
                    return

    def read_frames(self) -> Iterator[Frame]:
        return (frame for pair in self.read_pairs() for frame in (pair.visible, pair.thermal) if frame)

    def get_source_name(self, pair: Pair) -> str:
        return self.source.get_source_name(pair)

    def read_camera_infos(self) -> dict[Camera, Any]:
        return self.source.read_camera_infos()
