"""The `misfit demo` command, which runs the node on a replayed flight and records its output."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

import click

from misfit_ros.cli.options import (
    EXISTING_PATH,
    add_settings_options,
    add_topic_options,
    overwrite_option,
    show_progress,
)

if TYPE_CHECKING:
    from misfit_ros.settings import Settings

WARMUP_DURATION_S = 1.5
"""Initial part of the synthetic flight that is omitted from the video, so that the alignment can lock first."""


@click.command("demo")
@click.option("--bag", type=EXISTING_PATH, help="Replay this bag instead of a synthetic flight.")
@click.option(
    "-o", "--output", type=click.Path(path_type=Path), default="demo.mp4", help="Output video. Default: demo.mp4."
)
@click.option("--seconds", type=click.FloatRange(0.5, 3600), default=8.0, help="Duration of the synthetic flight.")
@overwrite_option
@add_topic_options
@add_settings_options
def command(
    bag: Path | None,
    output: Path,
    seconds: float,
    overwrite: bool,
    visible_topic: str | None,
    thermal_topic: str | None,
    settings: "Settings",
) -> None:
    """Replay a flight over DDS through the node, and save a video of it."""
    from misfit_ros.errors import explain_import_errors
    from misfit_ros.outputs.atomic import write_atomically
    from misfit_ros.recordings import open_recording
    from misfit_ros.recordings.flight import Flight
    from misfit_ros.recordings.videos.writer import VideoWriter

    with explain_import_errors():
        from misfit_ros.demo.replay import replay_frames

    first_stamp_ns = 0
    if bag:
        recording = open_recording([bag], settings, visible_topic=visible_topic, thermal_topic=thermal_topic)
        frames, expected_count, rate_hz = recording.read_frames(), recording.pair_count, recording.rate_hz
    else:
        flight = Flight(duration_s=WARMUP_DURATION_S + seconds)
        rate_hz = flight.visible_hz if settings.sync.policy == "latest" else flight.thermal_hz
        frames, expected_count, first_stamp_ns = (
            flight.frames(),
            round(seconds * rate_hz),
            flight.start_ns + round(WARMUP_DURATION_S * 1e9),
        )
    written_count = 0
    with (
        write_atomically(output, overwrite, inputs=recording.input_paths if bag else ()) as temporary_path,
        VideoWriter(temporary_path, rate_hz) as video_writer,
        closing(replay_frames(frames, settings)) as panels,
    ):
        click.echo("Starting the node. The first start compiles its kernels, which takes a while.", err=True)
        for panel, stamp_ns in show_progress(
            (stamped_panel for stamped_panel in panels if stamped_panel[1] >= first_stamp_ns), expected_count
        ):
            video_writer.write(panel, stamp_ns)
            written_count += 1
    click.echo(f"Saved {written_count} fused frames to {output}")
