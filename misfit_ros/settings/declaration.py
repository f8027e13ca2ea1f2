"""Setting declarations: the single definition behind ROS parameters, YAML, `--set`, the Python API and the docs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Real
from pathlib import PurePath
from typing import Any, TypeVar

from yaml.constructor import SafeConstructor

from misfit_ros.errors import SettingsError

SettingValue = bool | int | float | str
V = TypeVar("V", bool, int, float, str)
_TYPE_DESCRIPTIONS = {bool: "true or false", int: "an integer", float: "a number", str: "a string"}


@dataclass(frozen=True)
class SettingDeclaration:
    """The default, description and constraints of one setting. The default's type is the setting's type."""

    default: SettingValue
    help: str
    choices: tuple[SettingValue, ...] = ()
    bounds: tuple[float, float] | None = None
    live: bool = False
    """Whether a running node accepts a change."""
    parse: Callable[[object], str] | None = None
    """Converts a value to the stored string, or raises ValueError. It replaces the conversion by type."""
    syntax: str = ""
    """A description of the values that `parse` accepts."""
    accepts_off: bool = False
    """Whether `off` is a special value of a string setting that has no `choices`."""

    def validate_value(self, name: str, value: object) -> SettingValue:
        """Convert `value` to the type of the setting `name`, and check its choices and bounds.

        Raises a SettingsError that states the accepted values.
        """
        if str(value).lower() == "false" and (self.accepts_off or "off" in self.choices):
            value = "off"  # YAML reads a bare `off` as false
        if isinstance(value, str) and value.lower() in self.choices:
            value = value.lower()
        try:
            value = self.parse(value) if self.parse else _convert_value(value, type(self.default))
        except (KeyError, ValueError, OverflowError):
            raise SettingsError(f"{name} takes {self.accepted_values}, not {value!r}") from None
        is_out_of_bounds = self.bounds and not self.bounds[0] <= float(value) <= self.bounds[1]
        if is_out_of_bounds or (self.choices and value not in self.choices):
            raise SettingsError(f"{name} takes {self.accepted_values}, not {value!r}")
        return value

    @property
    def accepted_values(self) -> str:
        """A description of the accepted values for messages and docs, such as `a number from 0 to 10`."""
        if self.syntax:
            return self.syntax
        if self.choices:
            return "one of " + ", ".join(map(str, self.choices))
        return _TYPE_DESCRIPTIONS[type(self.default)] + (
            f" from {self.bounds[0]:g} to {self.bounds[1]:g}" if self.bounds else ""
        )


def _convert_value(value: object, value_type: type) -> SettingValue:
    """Convert `value` to `value_type` without loss, or raise KeyError, ValueError or OverflowError.

    Strings are parsed, because `--set` supplies only strings and YAML reads 1e-4 as a string.
    """
    if value_type is bool and isinstance(value, bool | str):
        return SafeConstructor.bool_values[str(value).lower()]
    if value_type is str and isinstance(value, str | PurePath):
        return str(value)
    if value_type in (int, float) and isinstance(value, Real | str) and not isinstance(value, bool):
        number = float(value)
        if math.isfinite(number) and value_type(number) == number:
            return value_type(number)
    raise ValueError(value)


def declare_setting(default: V, help: str, **options: Any) -> V:
    """Return a dataclass field with a SettingDeclaration in its metadata. `options` are its other fields."""
    return field(default=default, metadata={"declaration": SettingDeclaration(default, help, **options)})
