"""The `misfit fuse` command, which writes fused images, video or a bag from a recording."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import click

from misfit_ros.cli import options

if TYPE_CHECKING:
    from misfit_ros.recordings import Recording
    from misfit_ros.settings import Settings

log = logging.getLogger(__name__)


@click.command()
@options.add_recording_options
@options.create_output_option(
    "Output: an image directory, an .mp4, a bag (.mcap, .db3, or a directory with --storage) or one image file."
)
@options.storage_option
@click.option(
    "--format",
    "image_format",
    type=click.Choice(["png", "jpg", "tif"]),
    default="png",
    help="File format for an image directory.",
)
@click.option("--view", is_flag=True, help="Write the operator view, configured by the view.* settings.")
@click.option("--save-calibration", type=click.Path(path_type=Path), help="Also save the alignment to this file.")
@options.overwrite_option
def command(
    recording: "Recording",
    settings: "Settings",
    output: Path,
    storage: str | None,
    image_format: str,
    view: bool,
    save_calibration: Path | None,
    overwrite: bool,
) -> None:
    """Align and fuse a recording, without ROS.

    INPUT is a bag, a memory card or one of its directories, a directory that contains visible/ and thermal/, VISIBLE
    THERMAL as two images, two videos or two directories, or one camera's files.
    """
    from misfit_ros.outputs.atomic import write_atomically

    frame_counts: Counter[str] = Counter()
    with ExitStack() as exit_stack:
        protected_paths = (*recording.input_paths, output)
        temporary_calibration_path = save_calibration and exit_stack.enter_context(
            write_atomically(save_calibration, overwrite, inputs=protected_paths)
        )
        with write_atomically(
            output, overwrite, inputs=(*recording.input_paths, *filter(None, [save_calibration]))
        ) as temporary_path:
            from misfit_ros.pipeline import Pipeline  # slow import, so it follows argument validation
            from misfit_ros.recordings.fused_output import FusedFrame, write_fused_frames
            from misfit_ros.recordings.fusing import fuse_recording
            from misfit_ros.views import render

            pipeline = Pipeline(settings, has_still_photos=recording.has_still_photos)
            draws_detections = view and settings.view.rings

            def generate_fused_frames() -> Iterator[FusedFrame]:
                # Detections also give the silhouettes, and refine an automatic alignment around people.
                run_detection = draws_detections or settings.person_emphasis > 0 or settings.alignment.mode == "auto"
                results = options.show_progress(
                    fuse_recording(recording, pipeline, search=run_detection), recording.pair_count
                )
                for index, (pair, result) in enumerate(results):
                    frame_counts["frames"] += 1
                    frame_counts["single_camera"] += result.mode != "fused"
                    frame_counts["unaligned"] += result.mode == "fused" and not result.alignment.locked
                    image = render(result, settings.view) if view else result.fused
                    attention_maps = result.attention_visible, result.attention_thermal
                    yield FusedFrame(index, pair.stamp_ns, pair.reference_frame, image, *attention_maps)

            write_fused_frames(generate_fused_frames(), temporary_path, recording, storage, image_format)
        _print_summary(frame_counts, recording, output)
        options.print_inventory(recording)
        options.print_coverage(pipeline.record.finish(), draws_detections)
        if temporary_calibration_path:
            pipeline.aligner.save(temporary_calibration_path)


def _print_summary(frame_counts: Counter[str], recording: "Recording", output_path: Path) -> None:
    """Print the number of fused frames, and warn about single-camera and unaligned frames."""
    total_count = frame_counts["frames"]
    if frame_counts["single_camera"] and len(recording.cameras) > 1:
        log.warning("in %d of %d frames a camera was lost, frozen or blank", frame_counts["single_camera"], total_count)
    if frame_counts["unaligned"] and recording.settings.alignment.mode != "off":
        log.warning(
            "in %d of %d frames the alignment was not locked or not confirmed, so people may appear twice",
            *(frame_counts["unaligned"], total_count),
        )
    click.echo(f"Fused {total_count} frame{'s' * (total_count != 1)} into {output_path}")
