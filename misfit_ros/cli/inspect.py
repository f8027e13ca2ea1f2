"""The `misfit inspect` command, which reports a recording's contents and problems."""

import json
import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from misfit_ros.cli import options

if TYPE_CHECKING:
    from misfit_ros.settings import Settings


@click.command()
@click.argument("inputs", nargs=-1, required=True, type=options.EXISTING_PATH, metavar="INPUT...")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@options.add_topic_options
@options.rate_option
@options.split_option
@options.add_settings_options
def command(
    inputs: tuple[Path, ...],
    as_json: bool,
    visible_topic: str | None,
    thermal_topic: str | None,
    rate_hz: float | None,
    split: str,
    settings: "Settings",
) -> None:
    """Report the contents and problems of a recording.

    INPUT is any input of `misfit fuse`.
    """
    from misfit_ros.recordings import open_recording
    from misfit_ros.recordings.bags.reader import BagReader
    from misfit_ros.recordings.inputs import is_bag_input
    from misfit_ros.recordings.inspection import inspect_files

    log = logging.getLogger("misfit_ros")
    click.get_current_context().call_on_close(partial(log.setLevel, log.level))
    log.setLevel(logging.ERROR)  # the report already lists the warnings
    if is_bag_input(inputs):
        from misfit_ros.recordings.bags.inspection import inspect_bag  # slow import, which only bags need

        progress = partial(options.show_progress, unit="message")
        report = inspect_bag(BagReader(inputs[0]), settings, visible_topic, thermal_topic, progress)
        lines = _format_bag_report(report)
    else:
        recording = open_recording(
            inputs, settings, visible_topic=visible_topic, thermal_topic=thermal_topic, rate_hz=rate_hz, split=split
        )
        report = inspect_files(recording, options.show_progress(recording.read_frames(), recording.frame_count))
        lines = _format_file_report(report)
    if as_json:
        click.echo(json.dumps(report, indent=2))
        return
    problems_heading = "Problems:" if report["problems"] else "No problems found."
    for line in (
        *lines,
        *_format_input_files(report),
        "",
        problems_heading,
        *(f"- {problem}" for problem in report["problems"]),
    ):
        options.print_sanitized_line(line)


def _format_file_report(report: dict[str, Any]) -> Iterator[str]:
    """Yield the text lines of an `inspect_files` report on photos or videos, excluding its problems."""
    for part in report["parts"]:
        combined_file_note = f", {part['in_one_file']} of them with both cameras in one file" * bool(
            part["in_one_file"]
        )
        yield (
            f"{part['folder']}: {part['kind']}: {part['pairs']} paired{combined_file_note}, "
            f"{part['thermal_alone']} thermal alone, {part['visible_alone']} visible alone"
        )
    for camera, camera_report in report["cameras"].items():
        yield f"{camera}: " + ", ".join(
            [f"{camera_report['frames']} frame{'s' * (camera_report['frames'] != 1)}", *camera_report["formats"]]
        )
        if camera_report["metadata"]:
            yield "  with " + ", ".join(f"{name} in {count}" for name, count in camera_report["metadata"].items())
    if len(report["cameras"]) == 1:
        yield f"Only the {next(iter(report['cameras']))} camera has frames, so it is searched alone."


def _format_input_files(report: dict[str, Any]) -> Iterator[str]:
    """Yield a line with the count and the first names for each status in the report's inventory."""
    yield ""
    for status, names in report["input_files"].items():
        examples = ", ".join(names[:3]) + ", ..." * (len(names) > 3)
        yield f"{len(names)} file{'s' * (len(names) != 1)}: {status} ({examples})"


def _format_bag_report(report: dict[str, Any]) -> Iterator[str]:
    """Yield the text lines of an `inspect_bag` report, excluding its problems."""
    file_count = len(report["files"])
    file_count_note = f", in {file_count} files" * (file_count > 1)
    yield f"{report['path']}: {report['messages']} messages over {report['duration_s']:.1f} s{file_count_note}"
    yield ""
    name_width = max((len(topic["name"]) for topic in report["topics"]), default=0)
    for topic in report["topics"]:
        yield f"{topic['name']:{name_width}}  {topic['messages']:7}  {topic['type']}"
        if "encodings" in topic:
            details = [topic["camera"], *topic["encodings"], *(f"{w}x{h}" for w, h in topic["sizes"])]
            if topic["rate_hz"]:
                details += [f"{topic['rate_hz']:g} Hz", f"{topic['gaps']} gaps"]
            if topic["stamp_age_s"] is not None:
                details.append(f"recorded {topic['stamp_age_s']:.3f} s after its stamp")
            yield f"{'':{name_width}}  {'':7}  {', '.join(filter(None, details))}"
    if pairing := report["pairing"]:
        yield ""
        yield (
            f"{pairing['pairs']} pairs; skew {1000 * pairing['mean_skew_s']:.1f} ms on average and "
            f"{1000 * pairing['max_skew_s']:.1f} ms at most; clock offset {pairing['clock_offset_s']:g} s"
        )
    for node_topic, recorded_topic in report["remap"].items():
        yield f"For the node, {node_topic} is {recorded_topic}"
