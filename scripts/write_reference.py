#!/usr/bin/env python3
"""Rewrite the tables in docs/parameters.md, and config/fusion.yaml, from the settings' declarations."""

import json
import textwrap
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from misfit_ros.settings import Settings
from misfit_ros.training.settings import TrainingSettings

ROOT = Path(__file__).parent.parent
MARKER = "<!-- scripts/write_reference.py writes everything below. -->\n"


def generate_reference_files() -> dict[Path, str]:
    """Return the up-to-date contents of docs/parameters.md and config/fusion.yaml, keyed by path."""
    page = ROOT / "docs/parameters.md"
    introduction = page.read_text(encoding="utf-8").partition(MARKER)[0]
    return {
        page: introduction + MARKER + "".join(_generate_tables()),
        ROOT / "config/fusion.yaml": "".join(_generate_parameter_file()),
    }


def _generate_tables() -> Iterator[str]:
    """Yield the Markdown for one table per group of settings, including the training settings."""
    for group, items in groupby(TrainingSettings().get_declarations().items(), lambda item: item[0].rpartition(".")[0]):
        yield f"\n## {group or 'General'}\n\n| Name | Default | Takes | Live | Meaning |\n|---|---|---|---|---|\n"
        for name, declaration in items:
            live, description = "yes" if declaration.live else "", declaration.help.replace("|", r"\|")
            default = json.dumps(declaration.default)
            yield f"| `{name}` | `{default}` | {declaration.accepted_values} | {live} | {description} |\n"


def _generate_parameter_file() -> Iterator[str]:
    """Yield the text of a ROS parameter file that lists every setting with its description and default."""
    yield "# Every setting at its default. Keep what you change in a copy, and pass that as params_file or --config.\n"
    yield "/**:\n  ros__parameters:"
    for name, declaration in Settings().get_declarations().items():
        text = declaration.help + (
            f" Takes {declaration.accepted_values}." if declaration.choices or declaration.bounds else ""
        )
        comment = textwrap.indent(textwrap.fill(text, 110), "    # ")
        yield f"\n{comment}\n    {name}: {json.dumps(declaration.default)}\n"


if __name__ == "__main__":
    for path, text in generate_reference_files().items():
        path.write_text(text, encoding="utf-8")
