"""Reading of ground elevations from a GeoTIFF digital elevation model."""

import logging
import math
import warnings
from pathlib import Path

import cv2
import numpy as np

from misfit_ros.errors import SettingsError
from misfit_ros.frames import Array
from misfit_ros.geolocation.coordinates import EnuOrigin

log = logging.getLogger(__name__)
CELL_SIZE_M, TILE_SIZE_M = 4.0, 3600.0
TILE_RELOAD_DISTANCE_M = 500.0
"""Distance from the aircraft to the current tile's centre at which a new tile is read."""
_METRES_PER_UNIT = {"m": 1.0, "metre": 1.0, "meter": 1.0, "metres": 1.0, "meters": 1.0, "ft": 0.3048, "foot": 0.3048,
           "feet": 0.3048, "us survey foot": 0.3048}  # fmt: skip


class ElevationTile:
    """A square, north-up grid of elevations in metres, centred on `origin`, with cells of about CELL_SIZE_M."""

    def __init__(self, origin: EnuOrigin, elevations_m: Array) -> None:
        self.origin, self._elevations_m = origin, elevations_m

    def sample_elevations(self, east_north_m: Array) -> Array:
        """Interpolate elevations at N x M x 2 points east and north of `origin`; NaN where there is no data."""
        cells = (east_north_m * (1, -1) / CELL_SIZE_M + (len(self._elevations_m) - 1) / 2).astype(np.float32)
        return cv2.remap(self._elevations_m, cells, None, cv2.INTER_LINEAR, borderValue=(math.nan,))


class ElevationModel:
    """A GeoTIFF of elevations, of any size and projection, from which only a tile around the aircraft is read."""

    def __init__(self, path: Path) -> None:
        try:
            import rasterio
        except ModuleNotFoundError as error:
            raise SettingsError(
                'ground.terrain needs this package\'s [terrain] extra: pip install ".[terrain]"'
            ) from error
        if not path.is_file():  # GDAL would also fetch a URL
            raise SettingsError(f"ground.terrain names {path}, which is not a file")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
                self._file = file = rasterio.open(path.resolve(), driver="GTiff")
        except rasterio.errors.RasterioError as error:
            raise SettingsError(f"cannot read the terrain in {path} as a GeoTIFF: {error}") from error
        if file.count != 1 or not file.crs or file.dtypes[0] == "uint8":
            raise SettingsError(
                f"{path} is not a terrain model: it needs one band of elevations and a coordinate system"
            )
        is_metric = file.crs.is_geographic or file.crs.linear_units_factor[1] == 1
        if (unit := (file.units[0] or "m" * is_metric).lower()) not in _METRES_PER_UNIT:
            raise SettingsError(
                f"{path} does not specify whether its elevations are in metres or feet; set its band's unit"
            )
        self._metres_per_unit = _METRES_PER_UNIT[unit]
        self._path = path
        self._tile: ElevationTile | None = None

    def get_tile(self, origin: EnuOrigin) -> ElevationTile:
        """Return the cached tile, or read one centred on `origin` if that is beyond TILE_RELOAD_DISTANCE_M."""
        if self._tile is None or np.linalg.norm(self._tile.origin.convert_to_enu(*origin)) > TILE_RELOAD_DISTANCE_M:
            self._tile = ElevationTile(origin, self._read_elevations(origin))
        return self._tile

    def _read_elevations(self, origin: EnuOrigin) -> Array:
        """Reproject the area around `origin` to a latitude-longitude grid of float32 metres, with NaN for voids."""
        from rasterio import band, errors, transform, warp

        half_extent_deg = (
            np.diag(origin.convert_to_geodetic(np.array([(0, TILE_SIZE_M / 2), (TILE_SIZE_M / 2, 0)]))) - origin
        )
        half_extent_deg = (half_extent_deg + 180) % 360 - 180
        (south, west), (north, east), cell_count = (
            origin - half_extent_deg,
            origin + half_extent_deg,
            round(TILE_SIZE_M / CELL_SIZE_M),
        )
        tile = np.full((cell_count, cell_count), np.nan, np.float32)
        try:
            warp.reproject(
                band(self._file, 1), tile,
                dst_transform=transform.from_bounds(west, south, east, north, cell_count, cell_count),
                dst_crs="EPSG:4326", dst_nodata=np.nan, resampling=warp.Resampling.bilinear,
            )  # fmt: skip
        except errors.RasterioError as error:  # a corrupt file must not stop detection
            log.warning(
                "the terrain in %s is damaged around the current position, and is not used: %s", self._path, error
            )
            tile[:] = np.nan
        tile = (tile * self._file.scales[0] + self._file.offsets[0]) * self._metres_per_unit
        return np.where((tile > -500) & (tile < 9000), tile, np.nan).astype(np.float32)  # voids are often undeclared
