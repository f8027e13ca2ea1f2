"""Geolocation: projection of pixels to time-stamped positions with an error radius, or to bearings."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from misfit_ros.geolocation.coordinates import Bearing, GeoPosition

if TYPE_CHECKING:
    from misfit_ros.geolocation.geolocator import Geolocator, ProjectionResult
    from misfit_ros.geolocation.projection import CameraProjection
    from misfit_ros.geolocation.target_registry import TargetState

__all__ = ["Bearing", "CameraProjection", "GeoPosition", "Geolocator", "ProjectionResult", "TargetState"]
_MODULE_BY_LAZY_NAME = {
    "CameraProjection": "projection",
    "Geolocator": "geolocator",
    "ProjectionResult": "geolocator",
    "TargetState": "target_registry",
}


def __getattr__(name: str) -> Any:
    """Import `name` on first use, because its module loads numba, which the readers of recordings do not need."""
    if name not in _MODULE_BY_LAZY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_LAZY_NAME[name]}"), name)
