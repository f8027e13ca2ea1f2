"""A synthetic search flight with known ground truth, for the demo and for tests."""

import heapq
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import cv2
import numpy as np

from misfit_ros.frames import Array, Camera, Capture, Frame, Size
from misfit_ros.geolocation.coordinates import EnuOrigin
from misfit_ros.recordings.synthetic.people import SMOKE_CENTRE, SYNTHETIC_PEOPLE, draw_person
from misfit_ros.recordings.synthetic.terrain import TERRAIN_HEIGHT, TERRAIN_WIDTH, TerrainTextures, generate_terrain

VIEW_WIDTH_UNITS = 640
"""Width of the visible image's ground footprint, in ground units (terrain texture pixels)."""
METRES_PER_UNIT, HEIGHT_M = 0.1, 60.0
ORIGIN = EnuOrigin(46.5, 8.25)
"""Geodetic position of ground coordinate (0, 0). Ground x increases eastward and y southward."""
MAX_NOISE_OFFSET = 4096
"""Number of extra samples in each noise buffer, and so the exclusive upper bound of a frame's offset into it."""


@dataclass(frozen=True)
class Mount:
    """Field of view and pose of the synthetic thermal camera, relative to the visible camera."""

    fov_ratio: float = 0.72
    """Width of the thermal ground footprint divided by the width of the visible ground footprint."""
    offset: tuple[float, float] = (0.025, -0.015)
    """(x, y) offset of the thermal image centre from the visible image centre, in visible image widths."""
    roll_deg: float = 2.0
    mirrored: bool = False


@dataclass(frozen=True)
class GroundTruthPerson:
    """The true position of one synthetic person at one time."""

    x: float
    y: float
    """(`x`, `y`) is in visible image pixels, and may be outside the image."""
    occluded: bool
    """Whether smoke hides the person from the visible camera. They still appear in the thermal image."""
    latitude_deg: float
    longitude_deg: float


@dataclass(frozen=True)
class Flight:
    """A simulated nadir visible and thermal camera pair that flies over four people.

    Rendering is deterministic: each image depends only on these fields and the requested time.
    """

    seed: int = 0
    duration_s: float = 8.0
    visible_size: Size = (640, 480)
    thermal_size: Size = (320, 256)
    visible_hz: float = 30.0
    thermal_hz: float = 8.7
    mount: Mount = Mount()
    speed: float = 1.0
    """Scale factor for all motion. At 1 the camera pans by up to 4% of the image width per second; 0 is static."""
    noise: float = 1.0
    """Scale factor for sensor noise. At 1 the standard deviations are 1.5 grey levels and 0.05 K."""
    start_ns: int = 1_700_000_000 * 10**9
    """Timestamp that corresponds to `time_s` = 0."""

    def visible(self, time_s: float) -> Array:
        """Render the visible image at `time_s`, as H x W x 3 RGB uint8."""
        ground_to_image = self._compute_ground_to_visible(time_s)
        image = cv2.cvtColor(
            _warp_texture(self._terrain.colour, ground_to_image, self.visible_size), cv2.COLOR_RGBA2RGB
        )
        for person in SYNTHETIC_PEOPLE:
            if not person.occluded:
                draw_person(image, ground_to_image, person, time_s * self.speed, person.colour)
        return cv2.add(image, _slice_noise(self._visible_noise, image.shape, time_s), dtype=cv2.CV_8U)

    def thermal(self, time_s: float) -> Array:
        """Render the thermal image at `time_s`, as H x W uint16 in centikelvin."""
        ground_to_image = self.homography @ self._compute_ground_to_visible(time_s)
        celsius = _warp_texture(self._terrain.celsius, ground_to_image, self.thermal_size)
        for person in SYNTHETIC_PEOPLE:
            draw_person(celsius, ground_to_image, person, time_s * self.speed, person.temperature_c)
        celsius = cv2.GaussianBlur(celsius, (3, 3), 0.6) + _slice_noise(self._thermal_noise, celsius.shape, time_s)
        return (100 * celsius + 27315.5).astype(np.uint16)

    @cached_property
    def homography(self) -> Array:
        """The true 3 x 3 transform from visible pixels to thermal pixels, for images captured at the same time."""
        width = self.visible_size[0]
        centre = _compute_image_centre(self.visible_size) + width * np.array(self.mount.offset)
        scale = self.thermal_size[0] / (self.mount.fov_ratio * width)
        return _build_similarity_transform(centre, self.mount.roll_deg, scale, self.thermal_size, self.mount.mirrored)

    def map_to_thermal(self, points: Array, time_s: float = 0.0, thermal_time_s: float | None = None) -> Array:
        """Map N x 2 `points` in the visible image at `time_s` to pixels of the thermal image at `thermal_time_s`.

        `thermal_time_s` defaults to `time_s`.
        """
        ground_to_visible = self._compute_ground_to_visible(time_s if thermal_time_s is None else thermal_time_s)
        matrix = self.homography @ ground_to_visible @ np.linalg.inv(self._compute_ground_to_visible(time_s))
        return np.asarray(points, float) @ matrix[:2, :2].T + matrix[:2, 2]

    def get_people(self, time_s: float) -> list[GroundTruthPerson]:
        """Return the ground truth of all four people at `time_s`, always in the same order."""
        ground_to_image = self._compute_ground_to_visible(time_s)[:2]
        positions = {person: person.compute_position(time_s * self.speed) for person in SYNTHETIC_PEOPLE}
        return [
            GroundTruthPerson(
                float(ground_to_image[0] @ (*xy, 1)),
                float(ground_to_image[1] @ (*xy, 1)),
                person.occluded,
                *_convert_to_degrees(xy),
            )
            for person, xy in positions.items()
        ]

    def get_capture(self, time_s: float) -> Capture:
        """Return the visible camera's pose and focal length at `time_s`. It points straight down at level ground."""
        centre, yaw_deg = self._compute_aircraft_pose(time_s)
        focal_length = HEIGHT_M / (VIEW_WIDTH_UNITS * METRES_PER_UNIT)
        attitude: dict[str, Any] = {"yaw_deg": yaw_deg, "pitch_deg": -90.0, "roll_deg": 0.0}
        return Capture(None, *_convert_to_degrees(centre), height_m=HEIGHT_M, focal_length=focal_length, **attitude)

    def frames(self) -> Iterator[Frame]:
        """Yield both cameras' frames in timestamp order. Each image is rendered when `Frame.load` is called."""
        visible = self._generate_frames(Camera.VISIBLE, self.visible_hz, self.visible)
        thermal = self._generate_frames(Camera.THERMAL, self.thermal_hz, self.thermal)
        return iter(heapq.merge(visible, thermal, key=lambda frame: frame.stamp_ns))

    def stamp_to_time_s(self, stamp_ns: int) -> float:
        """Convert a frame timestamp to seconds since the start of the flight."""
        return (stamp_ns - self.start_ns) / 1e9

    def _generate_frames(self, camera: Camera, rate_hz: float, render: Callable[[float], Array]) -> Iterator[Frame]:
        for index in range(math.ceil(round(self.duration_s * rate_hz, 6))):
            stamp_ns = self.start_ns + round(index / rate_hz * 1e9)
            load = partial(render, self.stamp_to_time_s(stamp_ns))
            capture = self.get_capture(self.stamp_to_time_s(stamp_ns))
            if camera is Camera.THERMAL:
                capture = replace(capture, attitude_borrowed=True, focal_length=None)
            yield Frame(camera, stamp_ns, stamp_ns, load, f"{camera.value}_optical_frame", capture=capture)

    def _compute_ground_to_visible(self, time_s: float) -> Array:
        return _build_similarity_transform(
            *self._compute_aircraft_pose(time_s), self.visible_size[0] / VIEW_WIDTH_UNITS, self.visible_size
        )

    def _compute_aircraft_pose(self, time_s: float) -> tuple[Array, float]:
        """Return the aircraft's (x, y) position in ground units and its yaw in degrees.

        The trajectory is sinusoidal, so a flight of any duration stays within the terrain.
        """
        scaled_time_s = time_s * self.speed
        centre = np.array(
            [
                TERRAIN_WIDTH / 2 - 15 + 75 * math.sin((scaled_time_s - 4) / 3),
                TERRAIN_HEIGHT / 2 + 14 * math.sin(scaled_time_s / 2.1),
            ]
        )
        return centre, 3 * math.sin(scaled_time_s / 2.7)

    @property
    def _terrain(self) -> TerrainTextures:
        return generate_terrain(self.seed, tuple(person.path_centre for person in SYNTHETIC_PEOPLE), SMOKE_CENTRE)

    @cached_property
    def _visible_noise(self) -> Array:
        return (self._generate_noise(3 * math.prod(self.visible_size)) * 1.5).round().astype(np.int8)

    @cached_property
    def _thermal_noise(self) -> Array:
        return self._generate_noise(math.prod(self.thermal_size)) * 0.05

    def _generate_noise(self, sample_count: int) -> Array:
        """Generate `sample_count` + MAX_NOISE_OFFSET Gaussian samples with standard deviation `self.noise`."""
        return (
            np.random.default_rng([self.seed, sample_count]).standard_normal(
                sample_count + MAX_NOISE_OFFSET, np.float32
            )
            * self.noise
        )


def _convert_to_degrees(ground_position: Array) -> tuple[float, float]:
    """Convert an (x, y) position in ground units to (latitude_deg, longitude_deg)."""
    latitude_deg, longitude_deg = ORIGIN.convert_to_geodetic(
        ground_position * (METRES_PER_UNIT, -METRES_PER_UNIT)
    ).tolist()
    return latitude_deg, longitude_deg


def _compute_image_centre(size: Size) -> Array:
    return (np.array(size) - 1) / 2


def _build_similarity_transform(
    centre: Array, roll_deg: float, scale: float, size: Size, mirrored: bool = False
) -> Array:
    """Build a 3 x 3 transform that rotates and scales about `centre`, and maps it to the centre of a `size` image."""
    cos, sin = math.cos(math.radians(roll_deg)), math.sin(math.radians(roll_deg))
    linear = np.diag([-scale if mirrored else scale, scale]) @ [[cos, sin], [-sin, cos]]
    return np.vstack([np.column_stack([linear, _compute_image_centre(size) - linear @ centre]), [0, 0, 1]])


def _warp_texture(texture: Array, ground_to_image: Array, size: Size) -> Array:
    return cv2.warpAffine(texture, ground_to_image[:2], size, flags=cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)


def _slice_noise(noise: Array, shape: tuple[int, ...], time_s: float) -> Array:
    """Return an array of `shape` from the 1-D `noise` buffer, at a pseudo-random offset seeded by `time_s`.

    Slicing is much cheaper than generating new noise for each frame.
    """
    start = int(np.random.default_rng(abs(round(time_s * 1e6))).integers(MAX_NOISE_OFFSET))
    return noise[start : start + math.prod(shape)].reshape(shape)
