"""The `misfit node` command, which runs the ROS 2 fusion node."""

import gc
import os
import signal
from typing import TYPE_CHECKING

import click

from misfit_ros.cli.options import add_settings_options

if TYPE_CHECKING:
    from misfit_ros.settings import Settings

READY_MESSAGE = "misfit_ros is ready for images"
"""Line printed when the node can accept images. The launch file waits for it before playing a bag."""


def _check_ros_arguments(context: click.Context, _: click.Parameter, arguments: tuple[str, ...]) -> tuple[str, ...]:
    if arguments and arguments[0] != "--ros-args":
        raise click.UsageError(f"unexpected {arguments[0]!r}; arguments for ROS come after --ros-args", context)
    return arguments


add_ros_arguments = click.argument(
    "ros_arguments", nargs=-1, type=click.UNPROCESSED, metavar="[--ros-args ...]", callback=_check_ros_arguments
)
ROS_CONTEXT_SETTINGS = {"ignore_unknown_options": True}


@click.command("node", context_settings=ROS_CONTEXT_SETTINGS)
@add_settings_options
@add_ros_arguments
def command(settings: "Settings", ros_arguments: tuple[str, ...]) -> None:
    """Run the ROS 2 node, which fuses camera/image and thermal/image."""
    from misfit_ros.errors import explain_import_errors

    exit_immediately_on_signal()
    gc.disable()
    with explain_import_errors():
        from misfit_ros.ros.node import run_node

    run_node(settings, ros_arguments, on_ready=_announce_ready)


def exit_immediately_on_signal() -> None:
    """Make SIGINT and SIGTERM exit without unwinding, because an interrupted import can abort the process."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: os._exit(0))


def _announce_ready() -> None:
    """Re-enable garbage collection, excluding the objects created at startup, and print READY_MESSAGE."""
    # A full collection would traverse every imported object, which stalls frames and slows startup and exit.
    gc.freeze()
    gc.enable()
    click.echo(READY_MESSAGE)
