"""Monte Carlo test of the error radius on simulated flights with hills, walkers, clock offsets and lens distortion.

The simulator has its own camera model and noise, and imports no constant from the code under test. To run other
seeds, and print the figures: `python test/geolocation/test_simulation.py FIRST_SEED FLIGHT_COUNT`.
"""

import math
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from misfit_ros.alignment import Aligner
from misfit_ros.frames import Camera, Capture, Frame, Pair
from misfit_ros.geolocation import Geolocator
from misfit_ros.settings import Settings

HOME, METRES_PER_DEGREE = np.array([47.0, 11.0]), np.array([111_171, 76_056])
SIZE, FOCAL_PX = np.array([640, 512]), 760.0
UNALIGNED = Aligner(Settings().alignment).get_held_alignment((640, 512), (640, 512))
GRID_RAYS = np.array([(x, y, 1) / np.linalg.norm((x, y, 1)) for x in (-0.3, 0, 0.3) for y in (-0.25, 0, 0.25)])
GNSS_SIGMA_M, GNSS_JITTER_M, BAROMETER_SIGMA_M, LASER_SIGMA_M, DEM_SIGMA_M = 2.0, 0.3, 1.5, 1.0, 2.5
HEADING_SIGMA_DEG, TILT_SIGMA_DEG, ANGLE_JITTER_DEG, PIXEL_SIGMA_PX, FOCAL_SIGMA = 2.5, 0.8, 0.15, 1.5, 0.02
MAX_CLOCK_OFFSET_S, K1_RANGE, WALKER_FRACTION, WALKING_SPEEDS_M_S = 0.5, (-0.36, 0.05), 0.35, (0.6, 1.8)
HILLS = [(45, 900, 0.3, 0.0), (30, 520, 1.9, 1.0), (10, 230, 4.0, 2.0)]
"""Amplitude and wavelength in metres, and direction and phase in radians. The steepest gradient is about 0.8."""
APPROACH_S, PASS_INTERVAL_S = 5, 60


class Scenario(NamedTuple):
    has_hills: bool
    has_laser: bool = False
    has_terrain_model: bool = False
    has_image_motion: bool = False


SCENARIOS = {
    "level": Scenario(False),
    "level, laser": Scenario(False, has_laser=True),
    "hills": Scenario(True),
    "hills, image motion": Scenario(True, has_image_motion=True),
    "hills, laser": Scenario(True, has_laser=True),
    "hills, terrain model": Scenario(True, has_terrain_model=True),
}


def compute_elevation_m(east_m, north_m, has_hills=True):
    return 600 + has_hills * sum(
        amplitude * np.sin(2 * np.pi * (east_m * np.cos(angle) + north_m * np.sin(angle)) / wavelength + phase)
        for amplitude, wavelength, angle, phase in HILLS
    )


def write_terrain_model(path):
    """Write the hills as a GeoTIFF with 30 m cells, and with errors that vary over about 150 m."""
    rasterio = pytest.importorskip("rasterio")
    east_m, north_m = np.meshgrid(axis_m := np.arange(-2985, 3000, 30.0), -axis_m)
    errors_m = 2 * DEM_SIGMA_M * np.sin(east_m / 47) * np.sin(north_m / 53)
    crs = f"+proj=aeqd +lat_0={HOME[0]} +lon_0={HOME[1]} +datum=WGS84"
    grid = rasterio.transform.from_origin(-3000, 3000, 30, 30)
    with rasterio.open(path, "w", "GTiff", 200, 200, 1, crs, grid, "float32") as file:
        file.write(compute_elevation_m(east_m, north_m) + errors_m, 1)
    return str(path)


def compute_camera_axes(yaw_deg, pitch_deg):
    """Return the camera's right, down and forward axes as rows, in east-north-up."""
    return Rotation.from_euler("ZX", [-yaw_deg, pitch_deg], degrees=True).apply([(1, 0, 0), (0, 0, -1), (0, 1, 0)])


def cast_rays(camera_m, directions, has_hills):
    """Return the distance along each of N x 3 unit `directions` to the ground; NaN beyond 1,000 m."""
    points_m = camera_m + (ranges_m := np.arange(0, 1000, 4.0))[:, None] * directions[:, None]
    clearances_m = points_m[..., 2] - compute_elevation_m(points_m[..., 0], points_m[..., 1], has_hills)
    rows, indices = np.arange(len(directions)), (clearances_m < 0).argmax(axis=1)
    above_m, below_m = clearances_m[rows, indices - 1], clearances_m[rows, indices]
    return np.where(indices > 0, ranges_m[indices] - 4 * below_m / (below_m - above_m), np.nan)


def project_points(offsets_m, axes, k1):
    """Return the pixels of ... x 3 `offsets_m` from the camera; NaN outside the lens's field."""
    camera_points_m = offsets_m @ axes.T
    tangents = camera_points_m[..., :2] / camera_points_m[..., 2:]
    squared_radii = np.square(tangents).sum(axis=-1, keepdims=True)
    return np.where(squared_radii < 0.45, FOCAL_PX * tangents * (1 + k1 * squared_radii) + (SIZE - 1) / 2, np.nan)


def compute_image_motion(camera_m, step_m, axes, k1, has_hills):
    """Return the similarity transform that best fits the ground's motion in the image during the last `step_m`."""
    directions = GRID_RAYS @ axes
    offsets_m = cast_rays(camera_m, directions, has_hills)[:, None] * directions
    before, after = (project_points(offsets_m + shift_m, axes, k1) @ (1, 1j) for shift_m in (step_m, 0))
    if (valid_mask := np.isfinite(before + after)).sum() < 4:
        return None
    scale, shift = np.polyfit(before[valid_mask], after[valid_mask], 1)
    return np.array([[scale.real, -scale.imag, shift.real], [scale.imag, scale.real, shift.imag], [0, 0, 1]])


def simulate_flight(rng, scenario, terrain_path):
    """Fly one or two straight passes over a person, and return each pass's (miss_m, error_m); NaN for a bearing."""
    has_hills, person_m = scenario.has_hills, rng.uniform(-600, 600, 2)
    takeoff_m = compute_elevation_m(*person_m + rng.normal(0, 250, 2), has_hills)
    ground = {"terrain": terrain_path, "takeoff_elevation_m": takeoff_m} if scenario.has_terrain_model else {}
    geolocator = Geolocator(Settings().apply_changes({"ground": ground}))
    gnss_bias_m, barometer_bias_m = rng.normal(0, GNSS_SIGMA_M, 2), rng.normal(0, BAROMETER_SIGMA_M)
    angle_biases_deg = rng.normal(0, [HEADING_SIGMA_DEG, TILT_SIGMA_DEG, TILT_SIGMA_DEG])
    clock_offset_s, k1 = rng.uniform(-MAX_CLOCK_OFFSET_S, MAX_CLOCK_OFFSET_S), rng.uniform(*K1_RANGE)
    focal_length = FOCAL_PX / SIZE[0] * rng.normal(1, FOCAL_SIGMA)
    walking_speed_m_s = rng.uniform(*WALKING_SPEEDS_M_S) * (rng.random() < WALKER_FRACTION)
    course_rad, results = rng.uniform(0, 2 * np.pi), []
    for track_id in range(1, rng.integers(2, 4)):
        yaw_deg, pitch_deg = rng.uniform(0, 360), rng.choice([-90, -60, -45, -30])
        axes, frame_count = compute_camera_axes(yaw_deg, pitch_deg), rng.choice([1, 3, 6, 10])
        velocity_m_s = compute_camera_axes(yaw_deg, 0)[2] * rng.choice([0, 4, 7, 10], p=[0.1, 0.3, 0.3, 0.3])
        # Aim so that the person is at a random point of the image in the middle of the pass.
        sight_line = np.append(rng.uniform(-0.8, 0.8, 2) * SIZE / 2 / FOCAL_PX * (1, 0.7), 1) @ axes
        target_m = np.append(person_m, compute_elevation_m(*person_m, has_hills))
        midpoint_m, result = target_m + sight_line * rng.uniform(50, 120) / sight_line[2], None
        for time_s in range(-APPROACH_S * scenario.has_image_motion, frame_count):  # one frame each second
            camera_m = midpoint_m + velocity_m_s * (time_s - frame_count // 2)
            fix_m = (camera_m + velocity_m_s * clock_offset_s)[:2] + rng.normal(gnss_bias_m, GNSS_JITTER_M)
            height_m = camera_m[2] - takeoff_m + rng.normal(barometer_bias_m, GNSS_JITTER_M)
            angles_deg = rng.normal(angle_biases_deg + np.array([yaw_deg, pitch_deg, 0]), ANGLE_JITTER_DEG)
            range_m = cast_rays(camera_m, axes[2:], has_hills)[0] if scenario.has_laser else math.nan
            capture = Capture(
                None, *HOME + fix_m[::-1] / METRES_PER_DEGREE, 0.0, takeoff_m + height_m, height_m, *angles_deg,
                focal_length=focal_length, range_m=rng.normal(range_m, LASER_SIGMA_M) if range_m > 0 else None,
            )  # fmt: skip
            stamp_ns = (track_id * PASS_INTERVAL_S + time_s) * 10**9
            pair = Pair(None, Frame(Camera.THERMAL, stamp_ns, stamp_ns, None, capture=capture), stamp_ns)
            projection = geolocator.compute_projection(pair, UNALIGNED, {}).projection
            if scenario.has_image_motion:
                geolocator.measure_ground(projection, compute_image_motion(camera_m, velocity_m_s, axes, k1, has_hills))
            if time_s < 0:
                continue
            course_rad += rng.normal(0, 0.15)
            walking_velocity_m_s = walking_speed_m_s * np.array([np.sin(course_rad), np.cos(course_rad)])
            person_m = person_m + walking_velocity_m_s
            offset_m = np.append(person_m, compute_elevation_m(*person_m, has_hills)) - camera_m
            pixel = rng.normal(project_points(offset_m, axes, k1), PIXEL_SIGMA_PX)
            distance_m = np.linalg.norm(offset_m)
            is_hidden = has_hills and not cast_rays(camera_m, offset_m[None] / distance_m, True)[0] > distance_m - 2
            if is_hidden or not ((pixel > 0) & (pixel < SIZE)).all():
                continue
            geolocator.update_targets(projection, {track_id: tuple(pixel)}, stamp_ns, is_photo=False)
            result = (math.nan, math.nan)
            if position := geolocator.get_target(track_id).position:
                position_m = (([position.latitude_deg, position.longitude_deg] - HOME) * METRES_PER_DEGREE)[::-1]
                result = math.dist(position_m, person_m), position.error_m
        results += [result] if result else []
        person_m = person_m + 0.7 * PASS_INTERVAL_S * walking_velocity_m_s
    return results


def simulate_scenario(name, seeds, directory):
    """Return the N x 2 (miss_m, error_m) of all passes of one flight for each of `seeds`."""
    scenario = SCENARIOS[name]
    terrain_path = write_terrain_model(directory / "hills.tif") if scenario.has_terrain_model else ""
    flights = (simulate_flight(np.random.default_rng(seed), scenario, terrain_path) for seed in seeds)
    return np.array([result for results in flights for result in results])


def compute_metrics(results):
    """Summarise (miss_m, error_m) rows. `excess` is the factor by which every radius could shrink and hold 95%."""
    misses_m, radii_m = results[np.isfinite(results[:, 0])].T
    return {
        "count": len(results),
        "coverage": np.mean(misses_m <= radii_m),
        "bearing_fraction": 1 - len(misses_m) / len(results),
        "excess": 1 / np.quantile(misses_m / radii_m, 0.95),
        "median_miss_m": np.median(misses_m),
        "median_radius_m": np.median(radii_m),
    }


@pytest.mark.parametrize("terrain", ["level", "hills"])
def test_error_radius_holds_93_percent_and_is_not_inflated_on_level_ground(terrain, tmp_path):
    names = [name for name in SCENARIOS if name.startswith(terrain)]
    results = [
        simulate_scenario(name, range(25 * index, 25 * index + 25), tmp_path) for index, name in enumerate(names)
    ]
    metrics = compute_metrics(np.concatenate(results))
    assert metrics["coverage"] >= 0.93 and metrics["bearing_fraction"] < 0.1
    assert terrain == "hills" or metrics["excess"] <= 2


if __name__ == "__main__":
    first_seed, flight_count = map(int, sys.argv[1:3])
    with tempfile.TemporaryDirectory() as temporary:
        for scenario_name in sys.argv[3:] or SCENARIOS:
            rows = simulate_scenario(scenario_name, range(first_seed, first_seed + flight_count), Path(temporary))
            values = ", ".join(f"{key} {value:.3g}" for key, value in compute_metrics(rows).items())
            sys.stdout.write(f"{scenario_name}: {values}\n")
            sys.stdout.flush()
