from contextlib import ExitStack, closing

import pytest

pytest.importorskip("rclpy", reason="ROS 2 is neither sourced nor installed from its wheels")

from misfit_ros.demo.harness import create_unique_namespace
from misfit_ros.demo.node_process import NodeProcess
from misfit_ros.ros.environment import restrict_discovery_to_localhost
from misfit_ros.ros.session import open_ros_session
from node_client import FAST_SETTINGS, NodeClient

restrict_discovery_to_localhost()


@pytest.fixture
def ros():
    with open_ros_session():
        yield


@pytest.fixture(scope="session")
def node():
    """Start the node process that most tests share. Each test resets it with `client.restart_node`."""
    with closing(NodeProcess(create_unique_namespace(), FAST_SETTINGS)) as process:
        yield process
        assert process.stop() == 0
        assert "Traceback" not in process.log


@pytest.fixture
def client(ros, node):
    """Connect a NodeClient to the shared node. `client.has_logged(text)` searches the log since the test began."""
    log_offset = len(node.log)
    with closing(NodeClient(node.namespace, node.check_running)) as client:
        client.has_logged = lambda text: text in node.log[log_offset:]
        yield client
    print(node.log[log_offset:])  # noqa: T201 (shown when the test fails)


@pytest.fixture
def start_node(ros):
    """Provide a function that starts a separate node process and returns it with a connected NodeClient."""
    with ExitStack() as stack:

        def start_process(settings=(), *ros_arguments):
            process = NodeProcess(create_unique_namespace(), FAST_SETTINGS | dict(settings), ros_arguments)
            stack.enter_context(closing(process))
            return process, stack.enter_context(closing(NodeClient(process.namespace, process.check_running)))

        yield start_process
