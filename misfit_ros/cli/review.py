"""The `misfit review` command, which writes an HTML review of a recording's detections."""

from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from misfit_ros.cli import options

if TYPE_CHECKING:
    from misfit_ros.recordings import Recording
    from misfit_ros.settings import Settings


def open_alert_logs(review_recording: options.CommandFunction) -> options.CommandFunction:
    """Review the inputs as the node's alert logs if they are such logs, and otherwise call `review_recording`."""

    @wraps(review_recording)
    def dispatch_inputs(*, inputs: tuple[Path, ...], output: Path, overwrite: bool, **other_options: Any) -> None:
        from misfit_ros.outputs.alert_records import has_signature
        from misfit_ros.outputs.atomic import write_atomically

        other_paths = [path for path in inputs if not (path.suffix.lower() == ".jsonl" or has_signature(path))]
        if len(other_paths) == len(inputs):
            review_recording(inputs=inputs, output=output, overwrite=overwrite, **other_options)
            return
        if other_paths:
            raise click.UsageError(f"{other_paths[0]} is not an alert log; review logs and recordings separately")
        with write_atomically(output, overwrite, inputs=inputs) as temporary_directory:
            from misfit_ros.review import OUTPUT_FILE_NAMES
            from misfit_ros.review.alert_log import write_alert_log_review

            _, target_count, unlocated_message, coverage = write_alert_log_review(inputs, temporary_directory)
        click.echo(f"Found {target_count} hot spot{'s' * (target_count != 1)} in the log")
        if unlocated_message:
            click.echo(unlocated_message)
        options.print_coverage(coverage)
        click.echo(f"Open {output / OUTPUT_FILE_NAMES['page']}")

    return dispatch_inputs


@click.command()
@open_alert_logs
@options.add_recording_options
@options.create_output_option("Output directory for the HTML page, the video and the tables.")
@options.overwrite_option
@click.option(
    "--previous",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="An earlier release's review of this flight, whose marks the page should load. Default: the output directory.",
)
def command(recording: "Recording", settings: "Settings", output: Path, overwrite: bool, previous: Path | None) -> None:
    """Write an HTML page for marking, mapping and exporting a flight's hot spots.

    INPUT is any input of `misfit fuse`, or an alert log. The review aids a searcher; it does not clear an area.
    """
    from misfit_ros.outputs.atomic import write_atomically

    with write_atomically(output, overwrite, inputs=recording.input_paths) as temporary_directory:
        from misfit_ros.fusion import create_backend, get_thread_count  # slow imports, so they follow validation
        from misfit_ros.pipeline import Pipeline
        from misfit_ros.recordings.fusing import fuse_recording
        from misfit_ros.review import OUTPUT_FILE_NAMES, write_review
        from misfit_ros.review.coverage_map import CoverageMap

        # This thread decodes and writes while the pipeline runs on another, so it needs a core.
        settings = settings.apply_changes({"threads": max(get_thread_count(settings) - 1, 1)})
        backend, coverage_map = create_backend(settings, defers_composition=True), CoverageMap()
        pipeline = Pipeline(settings, backend=backend, has_still_photos=recording.has_still_photos)
        results = fuse_recording(
            recording, pipeline, every_thermal=True, on_unreadable=coverage_map.add_pair, run_ahead=True
        )
        results = iter(options.show_progress(results, recording.pair_count))
        frame_count, target_count, unlocated_message, coverage = write_review(
            recording,
            results,
            lambda: pipeline.record.finish() | {"input_files": recording.inventory.get_report()},
            temporary_directory,
            coverage_map,
            previous or output,
        )
    click.echo(
        f"Found {target_count} hot spot{'s' * (target_count != 1)} in {frame_count} frame{'s' * (frame_count != 1)}"
    )
    if unlocated_message:
        click.echo(unlocated_message)
    options.print_inventory(recording)
    options.print_coverage(coverage)
    click.echo(f"Open {output / OUTPUT_FILE_NAMES['page']}")
