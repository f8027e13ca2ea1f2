import os
import re
import time
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import rclpy
import yaml
from rclpy.executors import SingleThreadedExecutor
from sensor_msgs.msg import Image
from std_msgs.msg import Header

from misfit_ros.allocator import trim_heap
from misfit_ros.demo.harness import create_unique_namespace
from misfit_ros.ros import environment
from misfit_ros.ros.environment import (
    PROFILE_VARIABLES,
    XML_QOS_VARIABLE,
    get_heartbeat_variables,
    get_transport_variables,
)
from misfit_ros.ros.messages import OUTPUT_TOPICS, build_image_message


@pytest.fixture(autouse=True)
def disable_shared_memory_minimum(monkeypatch):
    monkeypatch.setattr(environment, "MIN_FREE_SHARED_MEMORY_BYTES", 0)


def list_transport_types(variables):
    profile = ElementTree.parse(get_transport_variables(variables)[PROFILE_VARIABLES[0]])
    return [element.text for element in profile.iterfind(".//{*}transport_descriptor/{*}type")]


@pytest.mark.parametrize(
    ("distro", "expected_shm_only"), [("humble", [True, False]), ("jazzy", [True, True]), ("kilted", [False, True])]
)
def test_profile_omits_udp_only_if_distro_supports_localhost_variable(distro, expected_shm_only):
    assert list_transport_types({"ROS_DISTRO": distro}) == ["SHM", "UDPv4"]
    variables = {"ROS_LOCALHOST_ONLY": "1"}, {"ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST"}
    assert [list_transport_types({"ROS_DISTRO": distro} | each) == ["SHM"] for each in variables] == expected_shm_only


@pytest.mark.parametrize("variable", [*PROFILE_VARIABLES, "FASTDDS_BUILTIN_TRANSPORTS"])
def test_transport_variables_preserve_user_settings(variable):
    added = get_transport_variables({variable: "mine.xml", "MALLOC_TRIM_THRESHOLD_": "1"})
    assert added == {"MALLOC_MMAP_THRESHOLD_": "67108864", "MALLOC_ARENA_MAX": "1"}


@pytest.mark.parametrize("has_profile", [True, False])
@pytest.mark.parametrize(
    ("distro", "variable", "tag"),
    [("humble", PROFILE_VARIABLES[0], "heartbeatPeriod"), ("kilted", PROFILE_VARIABLES[1], "heartbeat_period")],
)
def test_heartbeat_period_is_added_to_a_copy_of_the_shipped_profile(has_profile, distro, variable, tag):
    variables = {"ROS_DISTRO": distro} | (get_transport_variables({"ROS_DISTRO": distro}) if has_profile else {})
    copy = ElementTree.parse(get_heartbeat_variables(variables)[variable])
    periods = copy.iterfind(f".//*[@is_default_profile='true']/{{*}}times/{{*}}{tag}/{{*}}nanosec")
    assert [period.text for period in periods] == ["100000000"]
    assert (copy.find(".//{*}transport_descriptor") is not None) == has_profile


@pytest.mark.parametrize("text", ["<dds><profiles/></dds>", "<dds", None])
def test_users_own_profile_is_not_replaced(tmp_path, text):
    if text:
        (tmp_path / "mine.xml").write_text(text)
    assert get_heartbeat_variables({PROFILE_VARIABLES[0]: str(tmp_path / "mine.xml")}) == {}


def test_profile_qos_is_enabled_unless_user_selects_a_publication_mode():
    assert get_transport_variables({})[XML_QOS_VARIABLE] == "1"
    assert XML_QOS_VARIABLE not in get_transport_variables({"RMW_FASTRTPS_PUBLICATION_MODE": "ASYNCHRONOUS"})
    assert XML_QOS_VARIABLE not in get_transport_variables({XML_QOS_VARIABLE: "0"})


def test_subscription_frees_its_buffers_after_a_backlog(ros):
    """With ROS's default memory policy, the 20 queued images would keep 120 MB allocated."""

    def measure_memory_after_backlog_mb(image_count):
        for _ in range(image_count):
            publisher.publish(image)
        expected_count, deadline_s = len(widths) + image_count, time.monotonic() + 30
        while len(widths) < expected_count and time.monotonic() < deadline_s:
            rclpy.spin_once(node, executor=executor, timeout_sec=1)
        trim_heap()
        return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024

    if os.environ.get(XML_QOS_VARIABLE) != "1" or rclpy.get_rmw_implementation_identifier() != "rmw_fastrtps_cpp":
        pytest.skip("this package's Fast DDS profile is not in use")
    node = rclpy.create_node("backlog", namespace=create_unique_namespace())
    executor, widths = SingleThreadedExecutor(), []
    node.create_subscription(Image, "image", lambda message: widths.append(message.width), 30)
    publisher = node.create_publisher(Image, "image", 1)
    image = build_image_message(np.ones((1080, 1920, 3), np.uint8), Header())
    initial_mb = measure_memory_after_backlog_mb(2)
    assert measure_memory_after_backlog_mb(20) - initial_mb < 30
    assert widths == [1920] * 22
    executor.shutdown()
    node.destroy_node()


def test_profile_is_omitted_when_shared_memory_is_too_small(monkeypatch):
    monkeypatch.setattr(environment, "MIN_FREE_SHARED_MEMORY_BYTES", 2**60)
    assert not get_transport_variables({}).keys() & set(PROFILE_VARIABLES)


def test_rviz_config_displays_view_previews_and_attention_maps():
    layout = yaml.safe_load((Path(__file__).parents[2] / "config/fusion.rviz").read_text())
    displayed_topics = {display["Topic"]["Value"] for display in layout["Visualization Manager"]["Displays"]}
    assert displayed_topics == {
        f"fusion/{name}" for name in OUTPUT_TOPICS if name == "view" or name.startswith(("attention", "preview"))
    }
    state = bytes.fromhex(layout["Window Geometry"]["QMainWindow State"])
    assert all(each["Name"].encode("utf-16-be") in state for each in layout["Visualization Manager"]["Displays"])
