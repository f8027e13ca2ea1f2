"""The mapping between `Settings` and a node's ROS parameters."""

import logging
from collections.abc import Callable, Iterable

from rcl_interfaces.msg import FloatingPointRange, IntegerRange, ParameterDescriptor, SetParametersResult
from rclpy.node import Node
from rclpy.parameter import Parameter

from misfit_ros.errors import SettingsError
from misfit_ros.settings import Settings
from misfit_ros.settings.declaration import SettingDeclaration
from misfit_ros.settings.files import ROS_BUILTIN_PARAMETERS

log = logging.getLogger(__name__)


class ParameterHandler:
    """Declares every setting as a ROS parameter, validates changes and keeps `settings` up to date.

    The node must allow undeclared parameters, so that misspelt names reach the validation and are reported.
    """

    def __init__(self, node: Node, defaults: Settings) -> None:
        self.on_change: Callable[[dict[str, object]], None] | None = None
        """Called with each parameter change before it is accepted. Raising SettingsError rejects the change."""
        declarations, overrides = (
            defaults.get_declarations(),
            _extract_setting_values(node._parameter_overrides.values()),
        )
        self.settings = defaults.apply_changes(
            {name: value for name, value in overrides.items() if name in declarations}
        )
        for name in overrides.keys() - declarations.keys():
            try:
                defaults.apply_changes({name: overrides[name]})
            except SettingsError as error:
                log.warning("ignoring %s", error)  # a file under /** may serve other nodes too
        for name, value in self.settings.get_values().items():
            node.declare_parameter(name, value, _build_descriptor(declarations[name]), ignore_override=True)
        node.add_on_set_parameters_callback(self._on_set_parameters)

    def _on_set_parameters(self, parameters: list[Parameter]) -> SetParametersResult:
        changes = _extract_setting_values(parameters)
        try:
            settings = self.settings.apply_changes(changes)
            if self.on_change:
                self.on_change(changes)
        except SettingsError as error:
            return SetParametersResult(successful=False, reason=str(error))
        self.settings = settings
        return SetParametersResult(successful=True)


def _extract_setting_values(parameters: Iterable[Parameter]) -> dict[str, object]:
    """Return `parameters` as a mapping from name to value, without ROS's built-in parameters."""
    return {
        parameter.name: parameter.value
        for parameter in parameters
        if parameter.name.partition(".")[0] not in ROS_BUILTIN_PARAMETERS
    }


def _build_descriptor(declaration: SettingDeclaration) -> ParameterDescriptor:
    constraints = [f"One of {', '.join(map(str, declaration.choices))}."] if declaration.choices else []
    constraints += [] if declaration.live else ["Fixed while the node is configured."]
    # With static typing, ROS would reject the integer 1 for a float parameter.
    descriptor = ParameterDescriptor(
        description=declaration.help, additional_constraints=" ".join(constraints), dynamic_typing=True
    )
    if declaration.bounds:
        min_value, max_value = declaration.bounds
        if isinstance(declaration.default, float):
            descriptor.floating_point_range = [
                FloatingPointRange(from_value=float(min_value), to_value=float(max_value))
            ]
        else:
            descriptor.integer_range = [IntegerRange(from_value=int(min_value), to_value=int(max_value))]
    return descriptor
