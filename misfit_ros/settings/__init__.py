"""All settings, as nested frozen dataclasses whose fields are addressed by dotted name, such as `sync.policy`."""

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from functools import reduce
from typing import Any, TypeVar

from misfit_ros.errors import SettingsError
from misfit_ros.settings.alerts import AlertSettings
from misfit_ros.settings.declaration import SettingDeclaration, SettingValue, declare_setting
from misfit_ros.settings.groups import (
    AlignmentSettings,
    AutopilotSettings,
    GroundSettings,
    HotSpotSettings,
    SyncSettings,
    TopicSettings,
)
from misfit_ros.settings.thermal import ThermalSettings
from misfit_ros.settings.view import ViewSettings

G = TypeVar("G", bound="SettingsGroup")


@dataclass(frozen=True)
class SettingsGroup:
    """Base class for a tree of settings, with access to its leaves by dotted name."""

    def get_declarations(self) -> dict[str, SettingDeclaration]:
        """Return the declaration of every setting, keyed by dotted name."""
        return dict(_iter_declarations(self, ""))

    def get_values(self) -> dict[str, SettingValue]:
        """Return the current value of every setting, keyed by dotted name."""
        return {name: reduce(getattr, name.split("."), self) for name in self.get_declarations()}  # type: ignore[misc]

    def apply_changes(self: G, changes: Mapping[str, object]) -> G:
        """Return a copy with `changes` applied. Keys are dotted names or nested mappings.

        Raises SettingsError for an unknown name or an invalid value.
        """
        declarations, validated = self.get_declarations(), {}
        for name, value in flatten_mapping(changes):
            if name not in declarations:
                raise SettingsError(f"unknown setting {name!r}{_format_suggestion(name, list(declarations))}")
            validated[name] = declarations[name].validate_value(name, value)
        return _replace_values(self, validated, "")


@dataclass(frozen=True)
class Settings(SettingsGroup):
    """The root of the settings tree that the pipeline, the node and the commands share."""

    model: str = declare_setting("misfit", "The shipped fusion model to use.", choices=("misfit", "lut", "mmnet"))
    weights: str = declare_setting(
        "", "Path of a fusion weights file that overrides model. The file specifies its architecture."
    )
    device: str = declare_setting(
        "auto",
        "The inference device. auto uses CUDA after it passes a parity check against the CPU.",
        choices=("auto", "cpu", "cuda"),
    )
    threads: int = declare_setting(0, "Maximum number of CPU threads; 0 uses one per core, up to 4.", bounds=(0, 256))
    person_emphasis: float = declare_setting(
        1.0,
        "How strongly people are brightened and highlights dimmed. At 0, people in plain view keep their true pixels.",
        bounds=(0, 1),
        live=True,
    )
    warm_tint: bool = declare_setting(
        True, "Tint heat orange where the visible image is too bright for it to show otherwise.", live=True
    )
    thermal: ThermalSettings = ThermalSettings()
    sync: SyncSettings = SyncSettings()
    alignment: AlignmentSettings = AlignmentSettings()
    hot_spots: HotSpotSettings = HotSpotSettings()
    ground: GroundSettings = GroundSettings()
    autopilot: AutopilotSettings = AutopilotSettings()
    view: ViewSettings = ViewSettings()
    alerts: AlertSettings = AlertSettings()
    topics: TopicSettings = TopicSettings()


def flatten_mapping(tree: Mapping[Any, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield (dotted name, value) for each leaf of the nested mappings in `tree`."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten_mapping(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _format_suggestion(name: str, valid_names: list[str]) -> str:
    """Return a `; did you mean ...?` suffix for the unknown setting `name`, or an empty string if none is similar."""
    component_matches = [candidate for candidate in valid_names if name.lower() in candidate.split(".")]
    matches = component_matches or difflib.get_close_matches(name.lower(), valid_names, n=1)
    return f"; did you mean {' or '.join(map(repr, matches))}?" if matches else ""


def _iter_declarations(group: Any, prefix: str) -> Iterator[tuple[str, SettingDeclaration]]:
    """Yield (dotted name, declaration) for each setting in the dataclass `group`, recursively."""
    for field in fields(group):
        if "declaration" in field.metadata:
            yield prefix + field.name, field.metadata["declaration"]
        else:
            yield from _iter_declarations(getattr(group, field.name), f"{prefix}{field.name}.")


def _replace_values(group: Any, values: Mapping[str, SettingValue], prefix: str) -> Any:
    """Return a copy of the dataclass `group` with `values`, keyed by dotted name, substituted recursively.

    Each group is rebuilt only once, so that its `__post_init__` validates all new values together.
    """
    field_values = {}
    for field in fields(group):
        name, current = prefix + field.name, getattr(group, field.name)
        field_values[field.name] = (
            values.get(name, current)
            if "declaration" in field.metadata
            else _replace_values(current, values, f"{name}.")
        )
    return replace(group, **field_values)
