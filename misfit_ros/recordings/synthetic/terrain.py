"""Procedural generation of the synthetic flight's terrain, as a colour texture and a temperature texture."""

from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from misfit_ros.frames import Array

TERRAIN_WIDTH, TERRAIN_HEIGHT = 1120, 880
"""Terrain size in ground units (texture pixels). The visible image is 640 ground units wide."""
SUN_DIRECTION = np.array([-0.6, -0.8])
"""(x, y) unit vector that points towards the sun."""

Material = tuple[tuple[int, int, int], float]
"""(RGB colour, temperature in Celsius). The two are independent: sand is bright and warm, water bright and cold."""
GRASS: Material = (92, 122, 58), 14.0
HEATH: Material = (150, 138, 88), 12.2
SOIL: Material = (92, 72, 52), 16.5
SAND: Material = (196, 178, 138), 17.0
WATER: Material = (92, 138, 160), 8.0
ROCK: Material = (146, 142, 134), 19.0
LEAVES: tuple[Material, ...] = ((44, 84, 44), 11.0), ((64, 104, 42), 11.5), ((36, 70, 52), 10.3), ((104, 116, 44), 12.0)


@dataclass(frozen=True, eq=False)
class TerrainTextures:
    """Pixel-aligned colour and temperature textures of the terrain."""

    colour: Array
    """TERRAIN_HEIGHT x TERRAIN_WIDTH x 4 uint8: RGB and an unused channel, as OpenCV warps four channels faster."""
    celsius: Array


@lru_cache(maxsize=4)
def generate_terrain(
    seed: int, clearings: tuple[tuple[float, float], ...], smoke_centre: tuple[float, float]
) -> TerrainTextures:
    """Generate a meadow with a stream, a trail, rocks, trees, and a smoke plume at `smoke_centre`.

    No rock or tree is placed near the (x, y) points in `clearings`. The smoke affects only the colour texture.
    """
    painter = _TerrainPainter(np.random.default_rng(seed))
    painter.fill_region(HEATH, painter.generate_noise(150) - 0.3, 2.5)
    painter.fill_region(SOIL, painter.generate_noise(60) - 1.3, 3.0)
    painter.layers *= 1 + painter.generate_noise(7)[..., None] * np.array([0.045, 0.04, 0.05, 0.022], np.float32)
    stream_distance = np.abs(painter.y - 575 + 0.12 * (painter.x - TERRAIN_WIDTH / 2) - painter.generate_meander(26))
    painter.fill_region(SAND, 19 - stream_distance + 4 * painter.generate_noise(30), 0.4)
    painter.fill_region(WATER, 12 - stream_distance + 2 * painter.generate_noise(40), 0.6)
    painter.fill_region(
        SAND, 3.5 - np.abs(painter.y - 395 - 0.4 * (painter.x - TERRAIN_WIDTH / 2) - painter.generate_meander(14)), 0.6
    )

    tree_density = painter.generate_noise(170)
    positions = painter.rng.uniform((45, 45), (TERRAIN_WIDTH - 45, TERRAIN_HEIGHT - 45), (1100, 2)).astype(int)
    positions = positions[np.linalg.norm(positions[:, None] - np.array(clearings), axis=2).min(axis=1) > 42]
    positions = positions[stream_distance[positions[:, 1], positions[:, 0]] > 24]
    rock_positions = positions[:45]
    for x, y in rock_positions:
        painter.draw_dome(x, y, painter.rng.uniform(9, 15), ROCK, shadow_offset=0.3, roughness=0.06)
    for index, (x, y) in enumerate(positions):
        if (tree_density[y, x] > 0.25 or index % 9 == 0) and np.linalg.norm(rock_positions - (x, y), axis=1).min() > 34:
            painter.draw_dome(
                x, y, painter.rng.uniform(9, 21), LEAVES[index % len(LEAVES)], shadow_offset=0.65, roughness=0.17
            )

    smoke_distance = np.hypot(
        (painter.x - smoke_centre[0]) / 95, (painter.y - smoke_centre[1] + 0.3 * (painter.x - smoke_centre[0])) / 55
    )
    smoke_noise = painter.generate_noise(45)
    opacity = np.clip(1.6 * np.exp(-(smoke_distance**2)) * (1 + 0.2 * smoke_noise), 0, 1)[..., None]
    rgb = painter.layers[..., :3]
    rgb += opacity * (np.array([176, 178, 184], np.float32) + 6 * smoke_noise[..., None] - rgb)
    return TerrainTextures(cv2.convertScaleAbs(painter.layers), painter.layers[..., 3].copy())


class _TerrainPainter:
    """Draws into one four-channel array (R, G, B, Celsius), so that both cameras observe the same edges."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.layers = np.full((TERRAIN_HEIGHT, TERRAIN_WIDTH, 4), _flatten_material(GRASS), np.float32)
        self.x, self.y = (
            np.arange(TERRAIN_WIDTH, dtype=np.float32),
            np.arange(TERRAIN_HEIGHT, dtype=np.float32)[:, None],
        )
        self.detail_noise = self.generate_noise(5)

    def generate_noise(self, wavelength: float) -> Array:
        """Generate terrain-sized fractal noise with zero mean and unit variance.

        Octaves are summed from coarse to fine, starting at `wavelength` ground units.
        """
        field: Array = np.zeros((2, 2), np.float32)
        weight = 1.0
        while wavelength >= 2:
            size = round(TERRAIN_WIDTH / wavelength), round(TERRAIN_HEIGHT / wavelength)
            field = cv2.resize(field, size, interpolation=cv2.INTER_CUBIC)
            field = field + weight * self.rng.standard_normal(field.shape, np.float32)
            wavelength, weight = wavelength / 2.3, weight * 0.5
        return cv2.resize((field - field.mean()) / field.std(), (TERRAIN_WIDTH, TERRAIN_HEIGHT))

    def generate_meander(self, amplitude: float) -> Array:
        """Generate a y offset for each terrain column: two sinusoids with random phases, scaled by `amplitude`."""
        first_phase, second_phase = self.rng.uniform(0, 2 * np.pi, 2).tolist()
        return amplitude * (np.sin(self.x / 85 + first_phase) + 0.4 * np.sin(self.x / 37 + second_phase))

    def fill_region(self, material: Material, signed_distance: Array, sharpness: float) -> None:
        """Blend in `material` where `signed_distance` is positive. A higher `sharpness` gives a narrower edge."""
        alpha = np.minimum(signed_distance * sharpness + 0.5, 1)
        indices = np.nonzero(alpha > 0)
        self.layers[indices] += alpha[indices][:, None] * (_flatten_material(material) - self.layers[indices])

    def draw_dome(
        self, x: int, y: int, radius: float, material: Material, *, shadow_offset: float, roughness: float
    ) -> None:
        """Draw an irregular sunlit dome (a rock or tree crown) at (`x`, `y`), with a darker and cooler cast shadow.

        `shadow_offset` is a fraction of `radius`. `roughness` scales the noise in the outline and the shading.
        """
        extent = round(2 * radius) + 2
        region = np.s_[y - extent : y + extent + 1, x - extent : x + extent + 1]
        layers, detail_noise = self.layers[region], self.detail_noise[region]
        dy, dx = np.ogrid[-extent : extent + 1, -extent : extent + 1]
        angle = np.arctan2(dy, dx)
        lobes = sum(0.22 / k * np.sin(k * angle + self.rng.uniform(0, 7)) for k in (2, 3, 5))
        outline = radius * (1 + lobes) + 7 * roughness * detail_noise
        shade = np.clip(
            (
                outline
                - np.hypot(
                    dx + SUN_DIRECTION[0] * shadow_offset * radius, dy + SUN_DIRECTION[1] * shadow_offset * radius
                )
            )
            / 3,
            0,
            1,
        )
        layers *= 1 - shade[..., None] * (0.5, 0.46, 0.36, 0.08)
        light = 0.3 * (dx * SUN_DIRECTION[0] + dy * SUN_DIRECTION[1]) / radius + roughness * detail_noise
        surface = _flatten_material(material) * (1 + light[..., None] * (1, 1, 0.8, 0.25))
        layers += np.clip(outline - np.hypot(dx, dy), 0, 1)[..., None] * (surface - layers)


def _flatten_material(material: Material) -> Array:
    return np.array([*material[0], material[1]], np.float32)
