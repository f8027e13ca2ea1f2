"""Settings under `view.`."""

from dataclasses import dataclass

from misfit_ros.settings.declaration import declare_setting

VIEW_MODES = ("fused", "visible", "white_hot", "black_hot", "iron", "side_by_side", "attention", "alignment")


@dataclass(frozen=True)
class ViewSettings:
    """Settings for the operator's view and its JPEG and H.264 streams for a radio link."""

    mode: str = declare_setting("fused", "The image shown in the operator's view.", choices=VIEW_MODES, live=True)
    rings: bool = declare_setting(True, "Draw a ring around each hot spot.", live=True)
    glow: bool = declare_setting(
        True, "With rings, draw a magenta ring around each candidate, more strongly for a higher score.", live=True
    )
    outline: bool = declare_setting(True, "Outline the part of the image that the thermal camera covers.", live=True)
    isotherm: str = declare_setting(
        "off",
        "Colour the pixels above isotherm_level or isotherm_celsius.",
        choices=("off", "level", "celsius"),
        live=True,
    )
    isotherm_level: float = declare_setting(
        0.85, "Isotherm threshold, as a fraction of the thermal image's range.", bounds=(0, 1), live=True
    )
    isotherm_celsius: float = declare_setting(
        25.0, "Isotherm threshold in Celsius. It needs thermal.celsius_per_count.", bounds=(-100, 2000), live=True
    )
    jpeg_max_side_px: int = declare_setting(
        800, "Maximum width and height of an image on the radio link.", bounds=(160, 4096), live=True
    )
    jpeg_max_kb: int = declare_setting(
        50, "Maximum size in kilobytes of a JPEG or H.264 frame on the radio link.", bounds=(4, 4000), live=True
    )
    jpeg_max_hz: float = declare_setting(5.0, "Maximum frame rate on the radio link.", bounds=(0.1, 120), live=True)
