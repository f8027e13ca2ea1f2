"""The `misfit benchmark` command, which measures pipeline and node latency."""

import json
import re
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from misfit_ros.cli.options import add_override_options, overwrite_option
from misfit_ros.outputs.atomic import write_atomically


def _parse_sizes(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> list[tuple[int, int]]:
    """Parse the --size values (WIDTHxHEIGHT, 64 to 4096 pixels per side) into (width, height) tuples."""
    sizes = []
    for text in texts:
        match = re.fullmatch(r"(\d{2,4})[xX](\d{2,4})", text.strip())
        if not match or not all(64 <= int(side) <= 4096 for side in match.groups()):
            raise click.BadParameter(f"{text!r} is not WIDTHxHEIGHT with sides from 64 to 4096", context, option)
        sizes.append((int(match[1]), int(match[2])))
    return sizes


@click.command()
@click.option(
    "--size", "sizes", multiple=True, callback=_parse_sizes, metavar="WxH", help="Visible image size; may be repeated."
)
@click.option(
    "--frames", type=click.IntRange(2, 100_000), default=300, show_default=True, help="Number of frames to time."
)
@click.option("--topics", is_flag=True, help="Also measure the node's input-to-output latency at 30 Hz. Requires ROS.")
@click.option("--json", "json_path", type=click.Path(path_type=Path), help="Also write the metrics to this JSON file.")
@overwrite_option
@add_override_options
def command(
    sizes: list[tuple[int, int]],
    frames: int,
    topics: bool,
    json_path: Path | None,
    overwrite: bool,
    changes: dict[str, object],
) -> None:
    """Benchmark the pipeline on a synthetic flight. Run it on an idle machine."""
    from misfit_ros.errors import explain_import_errors
    from misfit_ros.evaluation.benchmark import benchmark_pipeline, describe_machine
    from misfit_ros.pipeline import Pipeline

    if topics:
        with explain_import_errors():
            from misfit_ros.demo.benchmark import measure_topics
    pipeline = Pipeline.create(changes)
    machine = describe_machine(pipeline.settings, pipeline.backend.device)
    click.echo(", ".join(f"{name} {value}" for name, value in machine.items()))
    with write_atomically(json_path, overwrite) if json_path else nullcontext() as temporary_path:
        report: dict[str, Any] = {"machine": machine, "model": pipeline.backend.architecture, "changes": changes}
        default_sizes = [(640, 480), (1920, 1080), (3840, 2160)]
        report["pipeline"] = [asdict(benchmark_pipeline(pipeline, size, frames)) for size in sizes or default_sizes]
        _print_table("Pipeline", report["pipeline"])
        if topics:
            parameters = {name: value for name, value in pipeline.settings.get_values().items() if name in changes}
            default_sizes = [(640, 480), (1280, 720), (1920, 1080)]
            report["topics"] = [
                asdict(measure_topics(parameters, size, frames / 30)) for size in sizes or default_sizes
            ]
            _print_table("Topic to topic", report["topics"])
        if temporary_path:
            temporary_path.write_text(json.dumps(report, indent=2) + "\n")


def _print_table(title: str, columns: list[dict[str, Any]]) -> None:
    """Print benchmark results with one column per image size and one row per metric or pipeline stage."""
    stage_timings = [
        {f"{stage} ms": duration_ms for stage, duration_ms in column.get("stages_ms", {}).items()} for column in columns
    ]
    columns = [column | timings for column, timings in zip(columns, stage_timings, strict=True)]
    click.echo(f"\n{title}")
    for name, first_value in columns[0].items():
        if not isinstance(first_value, dict):
            click.echo(
                f"  {name.replace('_', ' '):28}" + "".join(f"{_format_cell(column[name]):>11}" for column in columns)
            )


def _format_cell(value: float | tuple[int, int]) -> str:
    return "{}x{}".format(*value) if isinstance(value, tuple) else f"{value:.2f}".removesuffix(".00")
