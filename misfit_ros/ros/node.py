"""The lifecycle node. Configuring loads the pipeline, and activating creates the subscriptions and publishers."""

import gc
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from lifecycle_msgs.srv import ChangeState
from rclpy.lifecycle import LifecycleNode, LifecycleState, TransitionCallbackReturn
from rclpy.logging import get_logging_directory
from std_srvs.srv import Trigger

from misfit_ros.errors import MisfitError
from misfit_ros.pipeline import Pipeline
from misfit_ros.ros.log_handler import RosLogHandler
from misfit_ros.ros.messages import FusionStatus
from misfit_ros.ros.parameters import ParameterHandler
from misfit_ros.ros.session import ShutdownSignalHandler, open_ros_session
from misfit_ros.ros.stream import FusionStream
from misfit_ros.settings import Settings
from misfit_ros.settings.files import NODE_NAME

log = logging.getLogger(__name__)


def run_node(defaults: Settings, ros_arguments: Sequence[str], on_ready: Callable[[], None]) -> None:
    """Start the node and run it until Ctrl-C or SIGTERM."""
    with suppress(KeyboardInterrupt):
        signal_handler = ShutdownSignalHandler()
        with open_ros_session(ros_arguments), closing(FusionNode(defaults)) as node:
            node.start()
            on_ready()
            signal_handler.spin_until_signal(node)


class FusionNode(LifecycleNode):
    """The lifecycle node that owns the parameters, the pipeline, the services and, while active, the topics."""

    def __init__(self, defaults: Settings) -> None:
        """Create the unconfigured node. ROS parameter overrides take precedence over `defaults`."""
        super().__init__(NODE_NAME, allow_undeclared_parameters=True)
        logging.getLogger("misfit_ros").handlers = [RosLogHandler(self.get_logger())]
        self._parameter_handler = ParameterHandler(self, defaults)
        self._alignment_executor = ThreadPoolExecutor(1, "alignment")
        self._pipeline: Pipeline | None = None
        self._stream: FusionStream | None = None
        self._is_starting = True
        self._startup_error: Exception | None = None
        self.create_service(Trigger, "fusion/save_calibration", partial(self._handle_trigger, self._save_calibration))
        self.create_service(Trigger, "fusion/reset_alignment", partial(self._handle_trigger, self._reset_alignment))
        change_state_service = next(service for service in self.services if service.srv_type is ChangeState)
        change_state_service.callback = partial(_handle_change_state, change_state_service.callback)
        if FusionStatus is None:
            log.warning("fusion/status, hot_spots and alerts are off: their messages exist only in a colcon build")

    def start(self) -> None:
        """Configure and activate the node, and raise the exception of a transition that fails."""
        for trigger_transition in (self.trigger_configure, self.trigger_activate):
            trigger_transition()
            if self._startup_error:
                raise self._startup_error
        self._is_starting = False

    def on_configure(self, state: LifecycleState) -> TransitionCallbackReturn:
        return self._run_transition(self._load_pipeline)

    def on_activate(self, state: LifecycleState) -> TransitionCallbackReturn:
        return self._run_transition(self._open_stream)

    def on_deactivate(self, state: LifecycleState) -> TransitionCallbackReturn:
        return self._run_transition(self._close_stream)

    def on_cleanup(self, state: LifecycleState) -> TransitionCallbackReturn:
        return self._run_transition(self._unload_pipeline)

    on_shutdown = on_error = on_cleanup

    def close(self) -> None:
        self._close_stream()
        self._alignment_executor.shutdown(cancel_futures=True)
        self.destroy_node()

    def _run_transition(self, action: Callable[[], None]) -> TransitionCallbackReturn:
        """Run a lifecycle transition's `action`, and report any exception, which rclpy would discard silently."""
        try:
            action()
        except Exception as error:
            if self._is_starting:
                self._startup_error = error
            else:
                log.error("%s", error, exc_info=not isinstance(error, MisfitError))
            return TransitionCallbackReturn.FAILURE
        return TransitionCallbackReturn.SUCCESS

    def _load_pipeline(self) -> None:
        self._pipeline = Pipeline(self._parameter_handler.settings, self._alignment_executor)
        self._pipeline.warm_up()
        self._parameter_handler.on_change = self._pipeline.change

    def _unload_pipeline(self) -> None:
        self._close_stream()
        self._pipeline = self._parameter_handler.on_change = None
        # Callbacks keep the model and its threads in reference cycles, which startup may have frozen.
        gc.unfreeze()
        gc.collect()
        gc.freeze()

    def _open_stream(self) -> None:
        assert self._pipeline
        self._stream = FusionStream(self, self._pipeline)

    def _close_stream(self) -> None:
        if self._stream:
            self._stream.close()
        self._stream = None

    def _handle_trigger(
        self, action: Callable[[Pipeline], str], request: Trigger.Request, response: Trigger.Response
    ) -> Trigger.Response:
        """Serve a Trigger request by running `action`, which returns the response text, under the pipeline lock."""
        if not (self._stream and self._pipeline):
            return Trigger.Response(success=False, message="the node is not active")
        try:
            with self._stream.worker.pipeline_lock:
                response.message, response.success = action(self._pipeline), True
        except MisfitError as error:
            response.message = str(error)
        log.info("%s", response.message)
        return response

    def _save_calibration(self, pipeline: Pipeline) -> str:
        # The default path lets an alignment found in flight be saved when alignment.calibration is empty.
        default_path = get_logging_directory().parent / time.strftime("misfit_calibration_%Y%m%d_%H%M%S.yaml")
        path = Path(pipeline.settings.alignment.calibration or default_path).expanduser().absolute()
        pipeline.aligner.save(path)
        return f"saved the calibration to {path}"

    def _reset_alignment(self, pipeline: Pipeline) -> str:
        pipeline.aligner.reset(keep_calibration=False)
        return "reset the alignment"


def _handle_change_state(
    rclpy_callback: Any, request: ChangeState.Request, response: ChangeState.Response
) -> ChangeState.Response:
    """Call rclpy's ChangeState handler, and return a failure response if the transition is invalid.

    Without this wrapper, an invalid transition such as a second configure terminates the process.
    """
    try:
        return rclpy_callback(request, response)
    except RuntimeError:
        log.warning("refused lifecycle transition %d, which is invalid in the current state", request.transition.id)
        return ChangeState.Response(success=False)
