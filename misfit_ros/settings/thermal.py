"""Settings under `thermal.`."""

from dataclasses import dataclass

from misfit_ros.errors import SettingsError
from misfit_ros.settings.declaration import declare_setting


@dataclass(frozen=True)
class ThermalSettings:
    """Settings that describe the thermal camera's pixel values and their tone mapping."""

    polarity: str = declare_setting(
        "auto",
        "Whether high values are hot or cold. auto estimates it for 8-bit images, and assumes white-hot otherwise.",
        choices=("auto", "white_hot", "black_hot"),
        live=True,
    )
    celsius_per_count: float = declare_setting(
        0.0, "Temperature scale: Celsius is value x this + celsius_at_zero. 0 disables temperatures.", bounds=(0, 100)
    )
    celsius_at_zero: float = declare_setting(0.0, "The temperature in Celsius of a pixel value of 0.")
    crop_top_rows: int = declare_setting(0, "Telemetry rows to remove from the top.", bounds=(0, 4096))
    crop_bottom_rows: int = declare_setting(0, "Telemetry rows to remove from the bottom.", bounds=(0, 4096))
    range: str = declare_setting(
        "auto",
        "Tone mapping above 8 bits: auto adapts to the scene, hold keeps the current mapping, "
        "fixed runs from range_min to range_max.",
        choices=("auto", "hold", "fixed"),
        live=True,
    )
    range_min: float = declare_setting(
        0.0, "Lower limit of the fixed range: Celsius if units are declared, else counts.", live=True
    )
    range_max: float = declare_setting(40.0, "Upper limit of the fixed range, in the units of range_min.", live=True)

    def __post_init__(self) -> None:
        if self.range == "fixed" and self.range_min >= self.range_max:
            raise SettingsError(
                f"thermal.range_min ({self.range_min:g}) must be below thermal.range_max ({self.range_max:g})"
            )
        if self.celsius_per_count and self.polarity == "black_hot":
            raise SettingsError(
                f"thermal.celsius_per_count ({self.celsius_per_count:g}) requires high values to be hot, "
                "but thermal.polarity is black_hot"
            )
