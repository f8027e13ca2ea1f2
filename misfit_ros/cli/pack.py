"""The `misfit pack` command, which converts a recording into a bag."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from misfit_ros.cli import options

if TYPE_CHECKING:
    from misfit_ros.recordings import Recording
    from misfit_ros.settings import Settings


@click.command()
@options.add_recording_options
@options.create_output_option("Output bag: a directory, or a single .mcap or .db3 file.")
@options.storage_option
@click.option(
    "--compress", is_flag=True, help="Write .../compressed topics: JPEG files unchanged, other images as PNG."
)
@options.overwrite_option
def command(
    recording: "Recording", settings: "Settings", output: Path, storage: str | None, compress: bool, overwrite: bool
) -> None:
    """Convert images, image directories or videos into a bag.

    INPUT is VISIBLE THERMAL, a DJI directory, or a bag from which to copy the two camera topics. The images are written
    losslessly to /camera/image and /thermal/image.
    """
    from misfit_ros.coverage import describe_gap
    from misfit_ros.frames import Camera
    from misfit_ros.outputs.atomic import write_atomically
    from misfit_ros.recordings.bags.writer import BagWriter
    from misfit_ros.recordings.packing import pack_recording

    with (
        write_atomically(output, overwrite, inputs=recording.input_paths) as temporary_path,
        BagWriter(temporary_path, storage) as writer,
    ):
        frame_counts, decode_gaps = pack_recording(
            recording, options.show_progress(recording.read_frames(), recording.frame_count), writer, compress
        )
    click.echo(
        f"Packed {frame_counts[Camera.VISIBLE]} visible and {frame_counts[Camera.THERMAL]} thermal frames into {output}"
    )
    options.print_inventory(recording)
    for gap in recording.gaps + decode_gaps:
        options.print_sanitized_line(f"Missing: {describe_gap(vars(gap))}")
