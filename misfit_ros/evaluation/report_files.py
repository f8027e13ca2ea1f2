"""Writing of the JSON files and HTML pages of all evaluation reports."""

import json
from pathlib import Path
from typing import Any

import jinja2

from misfit_ros.settings import Settings


def list_reported_settings(settings: Settings) -> dict[str, Any]:
    """Return the values of `settings` without those under `alerts.`, whose URLs can hold a password."""
    return {name: value for name, value in settings.get_values().items() if not name.startswith("alerts.")}


def write_json(path: Path, data: Any) -> None:
    """Write `data` to `path` as JSON, with NaN and infinity replaced by null."""
    finite_data = json.loads(json.dumps(data), parse_constant=lambda _: None)
    path.write_text(json.dumps(finite_data, indent=1) + "\n", encoding="utf-8")


def write_page(path: Path, /, **variables: Any) -> None:
    """Render the template that has the name of `path` with HTML-escaped `variables`, and write it to `path`."""
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True)
    path.write_text(environment.get_template(f"{path.name}.j2").render(variables), encoding="utf-8", errors="replace")
