"""Parsing of settings from YAML files, ROS parameter files and `--set` assignments."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from misfit_ros.errors import SettingsError
from misfit_ros.settings import Settings, flatten_mapping

MAX_FILE_BYTES = 1_000_000
ROS_SECTION = "ros__parameters"
NODE_NAME = "misfit_fusion"
ROS_BUILTIN_PARAMETERS = ("use_sim_time", "qos_overrides", "start_type_description_service")
"""Parameters that every node has, and that `ros2 param dump` therefore writes."""
_GROUP_NAMES = {name.split(".")[0] for name in Settings().get_declarations() if "." in name}


class _StringYamlLoader(yaml.CBaseLoader):
    """YAML loader that keeps scalars as strings and rejects duplicate keys.

    Each setting's declaration converts its own value, so `010` is ten and `off` stays a string. Parsing uses libyaml,
    as ROS does; PyYAML's pure-Python parser rejects a tab after a value.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = set()
        for key, _ in node.value:
            if str(key.value) in keys:
                raise yaml.MarkedYAMLError(problem=f"{key.value} appears twice", problem_mark=key.start_mark)
            keys.add(str(key.value))
        mapping = super().construct_mapping(node, deep)
        return mapping.pop("<<") | mapping if isinstance(mapping.get("<<"), dict) else mapping


def load_settings(paths: Iterable[Path]) -> Settings:
    """Return the default settings overridden by the files in `paths`. Later files take precedence."""
    return Settings().apply_changes({name: value for path in paths for name, value in read_settings(path).items()})


def read_settings(path: Path) -> dict[str, object]:
    """Return the unvalidated values in a YAML or ROS parameter file, keyed by dotted name, for `apply_changes`."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise SettingsError(f"{path} is over {MAX_FILE_BYTES // 10**6} MB, so it is not a settings file")
        tree = yaml.load(data, _StringYamlLoader) or {}
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from error
    except yaml.reader.ReaderError as error:
        raise SettingsError(f"{path} is not UTF-8 text (at byte {error.position}); save it as UTF-8") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "Each YAML key must be unique, indented with spaces, and followed by a colon and an ASCII space"
        raise SettingsError(f"{path}{line}: {error.problem}. {hint}") from error
    if not isinstance(tree, dict):
        raise SettingsError(f"{path} must contain lines of `name: value`, with a space after each colon")

    sections: dict[str, dict[str, object]] = {}
    for key, value in flatten_mapping(tree):
        node, _, name = key.rpartition(f"{ROS_SECTION}.")
        section = sections.setdefault(node.rstrip(".").replace(".", "/"), {})
        if name in section:
            raise SettingsError(f"{path} sets {name} twice")
        # A section whose entries are all commented out is parsed as an empty string.
        is_empty_section = value == "" and (name.endswith(ROS_SECTION) or name in _GROUP_NAMES)
        if name.split(".")[0] not in ROS_BUILTIN_PARAMETERS and not is_empty_section:
            section[name] = value
    return {
        name: value for node in _select_node_sections(path, list(sections)) for name, value in sections[node].items()
    }


def parse_assignment(text: str) -> tuple[str, str]:
    """Split `name=value`, or the ROS form `name:=value`, into its name and value."""
    name, equals, value = text.partition("=")
    if not equals:
        raise SettingsError(f"a setting must have the form NAME=VALUE, not {text!r}")
    return name.strip().removesuffix(":"), value.strip()


def _select_node_sections(path: Path, nodes: list[str]) -> list[str]:
    """Return the node sections that apply, in order: wildcards, then the only named node or else NODE_NAME."""
    wildcards = [node for node in nodes if not node or node.endswith("*")]
    named = [node for node in nodes if node not in wildcards]
    selected = named if len(named) < 2 else [node for node in named if node.split("/")[-1] == NODE_NAME]
    if named and len(selected) != 1:
        raise SettingsError(f"{path} has parameters for {', '.join(named)}; exactly one must be named {NODE_NAME}")
    return wildcards + selected
