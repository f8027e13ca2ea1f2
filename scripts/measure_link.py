"""Measure alert and image delays over a simulated radio link, with stock subscribers on the ground.

python scripts/measure_link.py --kbit 500 --loss-percent 5

The script restarts itself in a new network namespace, and throttles only that namespace's loopback device. It needs
iproute2, a colcon build, and root or unprivileged user namespaces. Both directions share the rate, as on Wi-Fi. The
exit status is 1 unless every position arrives within 2 s and a recent image arrives each second.
"""

import multiprocessing
import os
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import rclpy
from rclpy.executors import SingleThreadedExecutor
from rclpy.qos import DurabilityPolicy, QoSProfile

from misfit_ros.cli.options import add_override_options
from misfit_ros.demo.harness import NodeHarness
from misfit_ros.demo.node_process import NodeProcess
from misfit_ros.frames import Array, Camera, Frame, Size, get_image_size, stamp_to_ns
from misfit_ros.imaging.video_packets import get_stamp_and_frame_id
from misfit_ros.recordings.flight import Flight, Mount
from misfit_ros.ros.environment import TRANSPORT_VARIABLES
from misfit_ros.ros.messages import OUTPUT_TOPICS
from misfit_ros.ros.playback_clock import PlaybackClock
from misfit_ros.ros.session import open_ros_session
from misfit_ros.settings import Settings

NAMESPACE, IN_NAMESPACE_VARIABLE = "/link", "MISFIT_LINK_NAMESPACE"
CAMERA_HZ, CLIP_DURATION_S, DRAIN_DURATION_S = 8.7, 1.7, 5.0
MAX_POSITION_DELAY_S, MAX_IMAGE_AGE_S = 2.0, 2.0
Pairs = Iterator[list[tuple[Frame, Array]]]


class Reception(NamedTuple):
    """One message that the ground received. `track_id` is None for an image, and `size_bytes` is its or the crop's."""

    received_s: float
    stamp_s: float
    size_bytes: int
    track_id: int | None


def restart_in_namespace(kbit: int, loss_percent: float) -> None:
    """Replace this process with a copy in new namespaces, whose loopback device is throttled and drops packets."""
    # A classic BPF program, because some kernels lack netem: load a random word, and drop the packet if it is small.
    drop_program = f"4,32 0 0 4294963256,53 1 0 {int(loss_percent / 100 * 2**32)},6 0 0 2,6 0 0 0"
    setup = f"""set -e
        PATH=$PATH:/usr/sbin:/sbin
        mount -t tmpfs tmpfs /dev/shm
        ip link set lo up mtu 1500 multicast on
        ip route add 224.0.0.0/4 dev lo
        tc qdisc add dev lo root tbf rate {kbit}kbit burst 16k limit 128k
        tc qdisc add dev lo clsact
        tc filter add dev lo ingress bpf direct-action bytecode '{drop_program}'
        exec "$@"
    """
    # Localhost-only discovery would fill the link with announcements to unused ports, so use multicast, as a team does.
    excluded_names = ("ROS_LOCALHOST_ONLY", "ROS_STATIC_PEERS", *TRANSPORT_VARIABLES)
    environment = {name: value for name, value in os.environ.items() if name not in excluded_names}
    environment |= {IN_NAMESPACE_VARIABLE: "1", "ROS_AUTOMATIC_DISCOVERY_RANGE": "SUBNET"}
    unshare = ["unshare", "--net", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    os.execvpe("unshare", [*unshare, "sh", "-c", setup, "sh", sys.executable, *sys.argv], environment)


def run_ground_station(view_output: str, receptions: Any, is_connected: Any) -> None:
    """Subscribe as the manual recommends, without shared memory, and put a Reception for each message."""
    os.environ["FASTDDS_BUILTIN_TRANSPORTS"] = "UDPv4"
    rclpy.init()
    node, executor = rclpy.create_node("ground", namespace=NAMESPACE), SingleThreadedExecutor()

    def record_message(message: Any, image: Any, track_id: int | None) -> None:
        receptions.put(Reception(time.time(), get_stamp_and_frame_id(message)[0] / 1e9, len(image.data), track_id))

    node.create_subscription(
        OUTPUT_TOPICS["alerts"][0],
        "fusion/alerts",
        lambda alert: record_message(alert, alert.crop, alert.hot_spot.track_id),
        QoSProfile(depth=200, durability=DurabilityPolicy.TRANSIENT_LOCAL),
    )
    node.create_subscription(
        OUTPUT_TOPICS[view_output][0], f"fusion/{view_output}", lambda image: record_message(image, image, None), 10
    )
    executor.add_node(node)
    while not all(node.count_publishers(f"fusion/{output}") for output in ("alerts", view_output)):
        executor.spin_once(0.1)
    is_connected.set()
    executor.spin()


def render_pairs(visible_size: Size) -> Pairs:
    """Return an endless flight that cuts to another scene every CLIP_DURATION_S, so that new tracks keep coming.

    The scenes are flipped in turn, which moves their people out of the tracker's gates. The mount is symmetric, so a
    flip does not change the alignment.
    """
    pairs, thermal_size = [], (visible_size[0] // 2, visible_size[0] * 2 // 5)
    for seed, axes in enumerate([(), (0,), (0, 1), (1,)]):
        flight = Flight(seed, visible_size=visible_size, thermal_size=thermal_size, mount=Mount(0.72, (0, 0), 0))
        for time_s in np.arange(0, CLIP_DURATION_S, 1 / CAMERA_HZ):
            visible, thermal = (Frame(camera, 0, 0, lambda: np.empty(0), camera.value) for camera in Camera)
            visible = replace(visible, capture=flight.get_capture(time_s))
            images = (np.flip(render(time_s), axes).copy() for render in (flight.visible, flight.thermal))
            pairs.append(list(zip((visible, thermal), images, strict=True)))
    return cycle(pairs)


def publish_pairs(harness: NodeHarness, pairs: Pairs, duration_s: float) -> None:
    """Publish `pairs` and their telemetry at CAMERA_HZ, stamped with the wall clock."""
    clock = PlaybackClock()
    for index, pair in enumerate(islice(pairs, round(duration_s * CAMERA_HZ))):
        harness.check_health()
        clock.sleep_until(round(index / CAMERA_HZ * 1e9))
        stamp_ns = time.time_ns()
        for frame, image in pair:
            frame = replace(frame, stamp_ns=stamp_ns, arrival_ns=stamp_ns)
            harness.publish_telemetry(frame, get_image_size(image))
            harness.publish_frame(frame, image)


def report_metrics(
    captured_s: dict[int, float],
    detected_s: dict[int, float],
    receptions: list[Reception],
    start_s: float,
    end_s: float,
) -> bool:
    """Print the metrics of the images from `start_s` to `end_s` and of the tracks, and return whether all limits hold.

    `captured_s` and `detected_s` give, by track ID, the stamp of its first frame and the time of its report on board.
    """

    def list_delays_s(messages: list[Reception]) -> list[float]:
        first_times_s = {message.track_id: message.received_s for message in reversed(messages)}
        return [first_times_s[track_id] - captured_s[track_id] for track_id in captured_s if track_id in first_times_s]

    def print_row(name: str, values: Any, unit: str = "s") -> None:
        summary = f"median {np.median(values):.2f} {unit}, max {max(values):.2f} {unit}" if len(values) else "none"
        click.echo(f"{name:42}{summary}")

    position_delays_s = list_delays_s(receptions)
    crops = [message for message in receptions if message.track_id is not None and message.size_bytes]
    crop_delays_s = list_delays_s(crops)
    images = [message for message in receptions if message.track_id is None and start_s <= message.received_s < end_s]
    recent_times_s = [image.received_s for image in images if image.received_s - image.stamp_s <= MAX_IMAGE_AGE_S]
    second_count = int(end_s - start_s)
    covered_count = np.count_nonzero(np.histogram(recent_times_s, start_s + np.arange(second_count + 1))[0])
    print_row("detection on board, after capture", [detected_s[key] - captured_s[key] for key in captured_s])
    print_row(f"{len(position_delays_s)} of {len(detected_s)} positions, after capture", position_delays_s)
    print_row(f"{len(crop_delays_s)} of {len(detected_s)} crops, after capture", crop_delays_s)
    print_row("crop size", [crop.size_bytes / 1000 for crop in crops], "kB")
    print_row(f"{len(images)} images, after capture", [image.received_s - image.stamp_s for image in images])
    print_row("image size", [image.size_bytes / 1000 for image in images], "kB")
    print_row("time between recent images", np.diff([start_s, *recent_times_s, end_s]))
    click.echo(f"{covered_count} of {second_count} seconds had an image at most {MAX_IMAGE_AGE_S:g} s old")
    prompt_count = sum(delay_s <= MAX_POSITION_DELAY_S for delay_s in position_delays_s)
    return prompt_count == len(detected_s) > 0 and covered_count == second_count


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--kbit", type=click.IntRange(50), default=500, help="The link's rate in kbit/s.")
@click.option("--loss-percent", type=click.FloatRange(0, 50), default=5.0, help="The IP packets that are dropped.")
@click.option("--seconds", type=click.IntRange(2, 3600), default=40, help="The duration of the measurement.")
@click.option(
    "--size",
    type=(click.IntRange(64, 4096),) * 2,
    default=(1280, 720),
    help="Visible width and height. Thermal is half as wide.",
)
@click.option(
    "--view",
    type=click.Choice([name for name in OUTPUT_TOPICS if name.startswith("view/")]),
    default="view/compressed",
    help="The topic under fusion/ that the ground watches.",
)
@click.option(
    "--checkout",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Run the node of this source directory, to compare versions.",
)
@add_override_options
def main(
    kbit: int,
    loss_percent: float,
    seconds: int,
    size: Size,
    view: str,
    checkout: Path | None,
    changes: dict[str, object],
) -> None:
    if "alerts" not in OUTPUT_TOPICS:
        raise click.ClickException("fusion/alerts needs a colcon build of misfit_ros")
    parameters = {
        name: value for name, value in Settings().apply_changes(changes).get_values().items() if name in changes
    }
    if IN_NAMESPACE_VARIABLE not in os.environ:
        restart_in_namespace(kbit, loss_percent)
    # Both processes start before this one configures its own transport, which they would inherit.
    context = multiprocessing.get_context("spawn")
    queue, is_connected = context.Queue(), context.Event()
    ground = context.Process(target=run_ground_station, args=(view, queue, is_connected), daemon=True)
    ground.start()
    os.chdir(checkout or ".")  # `python -m` imports from the working directory first
    captured_s: dict[int, float] = {}
    detected_s: dict[int, float] = {}

    def record_detections(message: Any) -> None:
        if (stamp_s := stamp_to_ns(message.header.stamp) / 1e9) < end_s:
            for hot_spot in message.hot_spots:
                captured_s.setdefault(hot_spot.track_id, stamp_s)
                detected_s.setdefault(hot_spot.track_id, time.time())

    with (
        closing(NodeProcess(NAMESPACE, parameters)) as process,
        open_ros_session(),
        closing(NodeHarness(NAMESPACE, process.check_running)) as harness,
    ):
        harness.subscribe_output("hot_spots", record_detections)
        pairs = render_pairs(size)
        harness.wait_for_node()
        harness.wait_until(is_connected.is_set, "the ground station")
        time.sleep(DRAIN_DURATION_S)  # discovery is not symmetric, and has to finish over the link too
        start_s = time.time() + 1  # the first image takes a moment
        end_s = start_s + seconds
        publish_pairs(harness, pairs, 1 + seconds + DRAIN_DURATION_S)
        receptions = [queue.get() for _ in range(queue.qsize())]
    ground.kill()
    click.echo(f"{kbit} kbit/s with {loss_percent:g}% loss for {seconds} s, watching fusion/{view}")
    sys.exit(not report_metrics(captured_s, detected_s, receptions, start_s, end_s))


if __name__ == "__main__":
    main()
