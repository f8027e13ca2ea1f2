"""Click options and console output shared by the commands.

The option decorators pass constructed objects, such as `Settings` and `Recording`, to the command function.
"""

import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from misfit_ros.recordings import Recording

CommandFunction = Callable[..., Any]
T = TypeVar("T")

EXISTING_PATH = click.Path(exists=True, path_type=Path)

overwrite_option = click.option("--overwrite", is_flag=True, help="Replace the output if it exists.")
rate_option = click.option(
    "--rate",
    "rate_hz",
    type=click.FloatRange(0.01, 1000),
    metavar="HZ",
    help="Treat image files as consecutive frames at this rate. Default: independent photos, stamped 1 s apart.",
)
split_option = click.option(
    "--split",
    type=click.Choice(["auto", "left", "right", "none"]),
    default="auto",
    help="Side of a side-by-side video that contains the thermal image. Default: detect it automatically.",
)
storage_option = click.option(
    "--storage", type=click.Choice(["sqlite3", "mcap"]), help="Bag storage format. Default: sqlite3; mcap is smaller."
)


def create_output_option(help_text: str) -> Callable[[CommandFunction], CommandFunction]:
    """Create the required -o/--output option, which passes `output: Path` to the command."""
    return click.option("-o", "--output", required=True, type=click.Path(path_type=Path), help=help_text)


def add_topic_options(command: CommandFunction) -> CommandFunction:
    """Add --visible-topic and --thermal-topic, which pass `visible_topic` and `thermal_topic` (None if omitted)."""
    for camera in ("thermal", "visible"):
        help_text = f"{camera.capitalize()} image topic in the bag. Default: detect it automatically."
        command = click.option(f"--{camera}-topic", metavar="TOPIC", help=help_text)(command)
    return command


def add_override_options(command: CommandFunction) -> CommandFunction:
    """Add --config, --set, --model, --weights and --device, merged into the command's `changes` argument.

    `changes` maps dotted setting names to unvalidated values. Later files override earlier files, and the other options
    override all files.
    """

    @click.option(
        "--config", "config_paths", multiple=True, type=EXISTING_PATH, help="YAML settings file; may be repeated."
    )
    @click.option(
        "--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Override one setting; may be repeated."
    )
    @click.option("--model", metavar="NAME", help="Fusion model: misfit (the default), lut or mmnet.")
    @click.option("--weights", metavar="FILE", help="A weights file to use instead of a shipped model.")
    @click.option("--device", metavar="NAME", help="Inference device: auto (the default), cpu or cuda.")
    @wraps(command)
    def invoke_with_changes(*, config_paths: tuple[Path, ...], assignments: tuple[str, ...], **options: Any) -> Any:
        from misfit_ros.settings.files import parse_assignment, read_settings

        changes: dict[str, object] = {}
        for path in config_paths:
            changes |= read_settings(path)
        changes.update(map(parse_assignment, assignments))
        for name in ("model", "weights", "device"):
            if (value := options.pop(name)) is not None:
                changes[name] = value
        return command(changes=changes, **options)

    return invoke_with_changes


def add_settings_options(command: CommandFunction) -> CommandFunction:
    """Add the options of `add_override_options`, and pass the validated `settings: Settings` to the command."""

    @add_override_options
    @wraps(command)
    def invoke_with_settings(*, changes: dict[str, object], **options: Any) -> Any:
        from misfit_ros.settings import Settings

        return command(settings=Settings().apply_changes(changes), **options)

    return invoke_with_settings


def add_recording_options(command: CommandFunction) -> CommandFunction:
    """Add INPUT and the recording and settings options, and pass the opened `recording` and its `settings`."""

    @click.argument("inputs", nargs=-1, required=True, type=EXISTING_PATH, metavar="INPUT...")
    @add_topic_options
    @rate_option
    @split_option
    @add_settings_options
    @wraps(command)
    def invoke_with_recording(*, inputs: tuple[Path, ...], **options: Any) -> Any:
        from misfit_ros.allocator import configure_allocator
        from misfit_ros.recordings import open_recording

        configure_allocator()
        recording_options = {name: options.pop(name) for name in ("visible_topic", "thermal_topic", "rate_hz", "split")}
        return command(recording=open_recording(inputs, options["settings"], **recording_options), **options)

    return invoke_with_recording


@contextmanager
def require_extra(extra_name: str) -> Iterator[None]:
    """Convert a ModuleNotFoundError in the block into a CLI error that says how to install `extra_name`."""
    try:
        yield
    except ModuleNotFoundError as error:
        advice = f'install this package\'s [{extra_name}] extra: pip install ".[{extra_name}]" in its source directory'
        raise click.ClickException(f"this command requires the module {error.name}; {advice}") from error


def show_progress(items: Iterable[T], total: int | None = None, unit: str = "frame") -> Iterable[T]:
    """Wrap `items` in a progress bar, which is displayed only if stderr is a terminal."""
    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())  # the default lock starts a multiprocessing resource tracker
    return tqdm(items, total=total, unit=unit, disable=None, leave=False)


def print_sanitized_line(line: str) -> None:
    """Print `line` with control characters and surrogates replaced by `?`.

    This prevents names from a recording from injecting terminal escape sequences.
    """
    click.echo(re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", "?", line))


def print_inventory(recording: "Recording") -> None:
    """Print how many of the files under the input of `recording` are read, and how many are not."""
    read_count, gap_count, other_count = recording.inventory.count_entries()
    line = f"Read {read_count} of {read_count + gap_count + other_count} input files"
    other_note = f"; {other_count} hidden, duplicate or sidecar file{'s' * (other_count != 1)} (see `misfit inspect`)"
    click.echo(line + other_note * bool(other_count))


def print_coverage(coverage: dict[str, Any], detection_enabled: bool = True) -> None:
    """Print the searched frame count and the gaps of each camera, from the result of `SearchCoverage.finish`.

    If `detection_enabled` is false, the count is omitted and gaps are labelled as missing.
    """
    from misfit_ros.coverage import SkipReason, describe_gap

    if detection_enabled and (coverage["thermal_frames"] or not coverage["visible_frames"]):
        click.echo(f"Searched {coverage['searched']} of {coverage['thermal_frames']} thermal frames")
    if detection_enabled and coverage["visible_frames"]:
        click.echo(f"Searched {coverage['visible_searched']} of {coverage['visible_frames']} visible frames")
    for gap in coverage["not_searched"] + coverage["visible_not_searched"]:
        if gap["reason"] != SkipReason.NOT_REQUESTED.value:
            print_sanitized_line(f"{'Not searched' if detection_enabled else 'Missing'}: {describe_gap(gap)}")
