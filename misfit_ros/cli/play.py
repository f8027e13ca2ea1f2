"""The `misfit play` command, which publishes a bag's messages or a live video stream."""

import os
from contextlib import closing, suppress
from pathlib import Path

import click
from click.core import ParameterSource

from misfit_ros.cli.node import ROS_CONTEXT_SETTINGS, add_ros_arguments, exit_immediately_on_signal
from misfit_ros.cli.options import show_progress, split_option
from misfit_ros.errors import explain_import_errors
from misfit_ros.ros.stream_url import is_stream_source, resolve_stream_url

BAG_OPTION_NAMES = ("loop", "speed", "clock", "wait")
STREAM_OPTION_NAMES = ("split", "listen")


@click.command("play", context_settings=ROS_CONTEXT_SETTINGS)
@click.argument("source", metavar="BAG|URL")
@click.option("--loop", is_flag=True, help="Repeat playback until Ctrl-C.")
@click.option("--rate", "speed", type=click.FloatRange(0.01, 100), default=1.0, help="Playback speed multiplier.")
@click.option("--clock", is_flag=True, help="Publish /clock, for nodes with use_sim_time.")
@click.option("--wait", is_flag=True, help="Start only when every image topic has a subscriber.")
@split_option
@click.option("--listen", is_flag=True, help="Accept a pushed stream at the address in the rtmp:// URL.")
@add_ros_arguments
def command(
    source: str,
    loop: bool,
    speed: float,
    clock: bool,
    wait: bool,
    split: str,
    listen: bool,
    ros_arguments: tuple[str, ...],
) -> None:
    """Replay a bag on its recorded topics, or publish a live RTSP or RTMP stream on the camera topics.

    URL may be env:NAME, to read it from that environment variable.
    """
    if os.path.exists(source):  # noqa: PTH110 (Path.exists raises for a long URL)
        _reject_options(STREAM_OPTION_NAMES, "a bag")
        _play_bag(Path(source), loop, speed, clock, wait, ros_arguments)
    elif is_stream_source(source):
        _reject_options(BAG_OPTION_NAMES, "a live stream")
        _play_stream(resolve_stream_url(source, os.environ, listen), split, listen, ros_arguments)
    elif ":" in source or "@" in source:  # possibly a URL that lacks its scheme
        raise click.UsageError("the source is neither an existing bag nor a URL that starts with rtsp:// or rtmp://")
    else:
        raise click.UsageError(f"Path {source!r} does not exist.")


def _reject_options(names: tuple[str, ...], source_description: str) -> None:
    """Raise a usage error if the command line has an option whose parameter is in `names`."""
    context = click.get_current_context()
    for parameter in context.command.params:
        if parameter.name in names and context.get_parameter_source(parameter.name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{parameter.opts[0]} does not apply to {source_description}")


def _play_bag(bag: Path, loop: bool, speed: float, clock: bool, wait: bool, ros_arguments: tuple[str, ...]) -> None:
    from misfit_ros.recordings.bags.reader import BagReader

    with explain_import_errors():
        from misfit_ros.ros.player import BagPlayer
        from misfit_ros.ros.session import open_ros_session

    with (
        suppress(KeyboardInterrupt),
        open_ros_session(ros_arguments),
        closing(BagPlayer(BagReader(bag), clock)) as player,
    ):
        player.wait_for_subscribers(require_image_subscribers=wait)
        while sum(1 for _ in show_progress(player.play_messages(speed), player.message_count, "message")) and loop:
            pass


def _play_stream(url: str, split: str, listen: bool, ros_arguments: tuple[str, ...]) -> None:
    exit_immediately_on_signal()
    with explain_import_errors():
        from misfit_ros.ros.session import ShutdownSignalHandler, open_ros_session
        from misfit_ros.ros.stream_player import publish_stream

    with suppress(KeyboardInterrupt):
        ShutdownSignalHandler()
        with open_ros_session(ros_arguments):
            publish_stream(url, split, listen)
    os._exit(0)  # a normal exit runs library destructors while the receiver thread may still be inside FFmpeg
