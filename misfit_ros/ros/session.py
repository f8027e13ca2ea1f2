"""rclpy initialisation, shutdown and signal handling."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import rclpy
from rclpy.clock import Clock, ClockType
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.signals import SignalHandlerOptions

from misfit_ros.errors import MisfitError
from misfit_ros.redaction import redact_urls
from misfit_ros.ros.environment import configure_transport


@contextmanager
def open_ros_session(arguments: Sequence[str] = ()) -> Iterator[None]:
    """Initialise rclpy with the command-line `arguments` for the duration of the context.

    rclpy's signal handlers are not installed, because they would shut ROS down while other threads still publish.
    """
    configure_transport()
    try:
        rclpy.init(args=["misfit", *arguments], signal_handler_options=SignalHandlerOptions.NO)
    except RuntimeError as error:
        raise MisfitError(f"ROS did not start: {redact_urls(str(error))}") from None
    try:
        yield
    finally:
        rclpy.shutdown()


def create_steady_clock() -> Clock:
    """Create a monotonic clock, for timers that must fire while simulated time on /clock is paused."""
    return Clock(clock_type=ClockType.STEADY_TIME)


class ShutdownSignalHandler:
    """Handles SIGINT and SIGTERM for a clean shutdown.

    During startup, the first signal raises KeyboardInterrupt. Afterwards, a signal ends `spin_until_signal` between
    callbacks.
    """

    def __init__(self) -> None:
        self._signal_received = self._is_spinning = False
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, self._on_signal)

    def spin_until_signal(self, node: Node) -> None:
        self._is_spinning = True
        # Python runs signal handlers only when the executor's wait returns, so wake it periodically.
        node.create_timer(0.25, lambda: None, clock=create_steady_clock())
        executor = SingleThreadedExecutor()
        executor.add_node(node)
        while not self._signal_received:
            executor.spin_once()
        executor.shutdown()

    def _on_signal(self, *_: object) -> None:
        is_first_signal, self._signal_received = not self._signal_received, True  # ros2 launch sends a second SIGINT
        if is_first_signal and not self._is_spinning:
            raise KeyboardInterrupt
