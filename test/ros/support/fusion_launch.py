"""The scenarios as a launch_testing test of the launch file: `launch_test test/ros/support/fusion_launch.py`."""

import sys
import unittest
from contextlib import closing
from pathlib import Path

from ament_index_python import get_package_share_path
from launch import LaunchDescription
from launch.actions import IncludeLaunchDescription
from launch.launch_description_sources import PythonLaunchDescriptionSource
from launch_testing import post_shutdown_test
from launch_testing.actions import ReadyToTest
from launch_testing.asserts import assertExitCodes

sys.path.insert(0, str(Path(__file__).parent))

from misfit_ros.demo.harness import create_unique_namespace
from misfit_ros.ros.environment import restrict_discovery_to_localhost
from misfit_ros.ros.session import open_ros_session
from node_client import NodeClient
from scenarios import SCENARIOS

NAMESPACE = create_unique_namespace()


def generate_test_description():
    restrict_discovery_to_localhost()
    source = PythonLaunchDescriptionSource(str(get_package_share_path("misfit_ros") / "launch/fusion.launch.py"))
    arguments = {"namespace": NAMESPACE, "model": "lut"}
    return LaunchDescription([IncludeLaunchDescription(source, launch_arguments=arguments.items()), ReadyToTest()])


class TestScenarios(unittest.TestCase):
    def test_scenarios(self):
        for scenario in SCENARIOS:
            with self.subTest(scenario.__name__), open_ros_session(), closing(NodeClient(NAMESPACE)) as client:
                scenario(client)


@post_shutdown_test()
class TestShutdown(unittest.TestCase):
    def test_node_exits_cleanly(self, proc_info, proc_output):
        assertExitCodes(proc_info)
        assert not any(b"Traceback" in event.text for event in proc_output)
