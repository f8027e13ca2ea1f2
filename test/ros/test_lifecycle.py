"""Tests of parameter changes and lifecycle transitions."""

import os
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest

from misfit_ros.frames import Camera, stamp_to_ns
from node_client import DETERMINISTIC_SETTINGS, FLIGHT, decode_image


def test_rejected_parameters_leave_settings_unchanged(client):
    client.restart_node(DETERMINISTIC_SETTINGS | {"view.rings": False}, ("image", "view"))
    rejected_changes = {
        "did you mean 'view.mode'": {"view.moed": "iron"},
        "side_by_side": {"view.mode": "irony"},
        "model can only be set at the start": {"view.mode": "iron", "model": "mmnet"},
        "sensitivity": {"view.mode": "iron", "hot_spots.sensitivity": 7},
    }
    for reason, values in rejected_changes.items():
        result = client.set_parameters(values)
        assert not result.successful and reason in result.reason
    assert (
        client.get_parameter("view.mode"),
        client.get_parameter("model"),
        client.get_parameter("hot_spots.sensitivity"),
    ) == ("fused", "lut", 0.5)
    view, image = client.fuse_pair("view"), client.wait_for_output("image", FLIGHT.start_ns)
    np.testing.assert_array_equal(decode_image(view)[120:], decode_image(image)[120:])  # below the banner

    assert client.set_parameters({"hot_spots.sensitivity": 1}).successful
    assert client.get_parameter("hot_spots.sensitivity") == 1


def test_inactive_node_unsubscribes_and_rejects_invalid_transitions(client):
    client.restart_node(DETERMINISTIC_SETTINGS)
    assert not client.change_state("configure")
    assert client.change_state("deactivate")
    client.wait_until(
        lambda: not any(each.get_subscription_count() for each in client.camera_publishers.values()),
        "the node to unsubscribe",
    )
    assert client.call_trigger("reset_alignment").message == "the node is not active"

    assert client.change_state("cleanup")
    assert client.set_parameters({"weights": "absent.safetensors"}).successful
    assert not client.change_state("configure")
    assert client.get_state() == "unconfigured" and client.has_logged("absent.safetensors")
    assert client.restart_node(DETERMINISTIC_SETTINGS).fuse_pair().mode == "fused"


def test_lifecycle_cycles_leak_no_resources(client, node):
    def measure_resources():
        assert client.fuse_pair().mode == "fused"
        subscriptions = client.node.count_subscribers("camera/image")
        descriptor_count = len(os.listdir(f"/proc/{node.popen.pid}/fd"))  # noqa: PTH208
        return (
            subscriptions,
            node.read_status_field("Threads"),
            descriptor_count,
            node.read_status_field("RssAnon") / 1024,
        )

    client.restart_node(DETERMINISTIC_SETTINGS | {"threads": 2})
    before = measure_resources()
    for _ in range(5):
        assert all(map(client.change_state, ("deactivate", "cleanup", "configure", "activate")))
    client.record_outputs()
    after = measure_resources()
    assert after[0] == 1
    assert after[1] <= before[1] + 2 and after[2] <= before[2] + 2
    assert after[3] < before[3] + 40


def test_message_filters_pairer_pairs_each_loop_identically(client):
    pytest.importorskip("message_filters", reason="ROS's message_filters is not installed")
    client.restart_node(DETERMINISTIC_SETTINGS | {"sync.policy": "message_filters", "sync.max_skew_s": 0.017})
    frames = list(replace(FLIGHT, duration_s=1).frames())
    visible_stamps, thermal_stamps = (
        [frame.stamp_ns for frame in frames if frame.camera is camera] for camera in Camera
    )
    expected = [(min(visible_stamps, key=lambda stamp: abs(stamp - thermal)), thermal) for thermal in thermal_stamps]
    statuses = client.received["status"]
    for loop in range(3):
        for frame in frames[: frames.index(next(f for f in frames if f.stamp_ns == max(expected[-1]))) + 1]:
            client.publish_frame(frame)
            expected_count = loop * len(expected) + sum(max(pair) < frame.stamp_ns for pair in expected)
            client.wait_until(
                lambda expected_count=expected_count: len(statuses) >= expected_count, f"{expected_count} outputs", 60
            )
        client.wait_until(lambda loop=loop: len(statuses) == (loop + 1) * len(expected), "the loop's last output", 60)
    assert [(stamp_to_ns(each.visible_stamp), stamp_to_ns(each.thermal_stamp)) for each in statuses] == 3 * expected


@pytest.mark.skipif(bool(find_spec("message_filters")), reason="ROS's message_filters is installed")
def test_activation_fails_when_message_filters_is_not_installed(client):
    client.restart_node()
    assert client.change_state("deactivate") and client.change_state("cleanup")
    assert client.set_parameters({"sync.policy": "message_filters"}).successful
    assert client.change_state("configure") and not client.change_state("activate")
    assert client.has_logged("that ROS package is not installed")
