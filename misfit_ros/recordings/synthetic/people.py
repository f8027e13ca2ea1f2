"""Trajectories and top-down rendering of the people in the synthetic flight."""

import math
from dataclasses import dataclass

import numpy as np

from misfit_ros.frames import Array

SMOKE_CENTRE = (640.0, 345.0)
"""(x, y) centre of the smoke plume, in ground units."""
PERSON_RADIUS_UNITS = 12
"""Bounding radius of a rendered person, limbs included, in ground units."""


@dataclass(frozen=True)
class SyntheticPerson:
    """Path and appearance of one simulated person. An `occluded` person is rendered only in the thermal image."""

    path_centre: tuple[float, float]
    heading_deg: float
    colour: tuple[int, int, int]
    temperature_c: float
    """Surface temperature of the clothing, which is well below body temperature."""
    occluded: bool = False

    def compute_position(self, time_s: float) -> Array:
        """Return (x, y) in ground units at `time_s`. The person oscillates about `path_centre` along `heading_deg`."""
        heading = math.radians(self.heading_deg)
        return np.array(self.path_centre) + 11 * math.sin(time_s / 3 + heading) * np.array(
            [math.cos(heading), math.sin(heading)]
        )


SYNTHETIC_PEOPLE = (
    SyntheticPerson((470.0, 365.0), 20, (205, 48, 40), 27.0),
    SyntheticPerson((615.0, 350.0), 160, (60, 70, 90), 26.0, occluded=True),
    SyntheticPerson((668.0, 335.0), 80, (60, 70, 90), 27.5, occluded=True),
    SyntheticPerson((545.0, 480.0), 300, (84, 100, 60), 25.5),  # camouflaged against the grass
)


def draw_person(
    image: Array,
    ground_to_image: Array,
    person: SyntheticPerson,
    time_s: float,
    pixel_value: float | tuple[int, int, int],
) -> None:
    """Alpha-blend `person` at `time_s` into `image` in place, as ellipses for the head, torso and animated legs.

    `ground_to_image` is a 3 x 3 similarity transform. `pixel_value` is an RGB colour for a three-channel image, or a
    temperature for a single-channel image.
    """
    position = person.compute_position(time_s)
    x, y, _ = ground_to_image @ (*position, 1)
    scale = math.hypot(*ground_to_image[0, :2])
    columns, rows = (
        np.arange(
            max(round(centre - PERSON_RADIUS_UNITS * scale), 0),
            min(round(centre + PERSON_RADIUS_UNITS * scale) + 1, length),
        )
        for centre, length in ((x, image.shape[1]), (y, image.shape[0]))
    )
    if not (len(columns) and len(rows)):
        return
    image_to_ground = np.linalg.inv(ground_to_image[:2, :2])
    dx, dy = (a * (columns - x) + b * (rows[:, None] - y) for a, b in image_to_ground)
    stride = 0.8 * math.sin(5 * time_s + person.heading_deg)
    ellipses = (0, -6, 1.8, 1.9), (0, -1.2, 3.2, 4), (-1.4, 4 + stride, 1.3, 3.4), (1.4, 4 - stride, 1.3, 3.4)
    signed_distance = np.max([(1 - np.hypot((dx - u) / a, (dy - v) / b)) * a for u, v, a, b in ellipses], axis=0)
    alpha = np.clip(signed_distance * scale + 0.5, 0, 1)
    patch = image[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    patch[:] = patch + (alpha[..., None] if image.ndim == 3 else alpha) * (np.array(pixel_value, float) - patch)
