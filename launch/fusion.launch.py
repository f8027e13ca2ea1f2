"""Launch the fusion node, optionally with rviz2 and a bag or live stream. `--show-args` lists the arguments."""

import re
from pathlib import Path
from typing import Any

import yaml
from ament_index_python import get_package_prefix, get_package_share_path
from launch import Action, LaunchContext, LaunchDescription
from launch.actions import (
    DeclareLaunchArgument,
    ExecuteProcess,
    LogInfo,
    OpaqueFunction,
    RegisterEventHandler,
    Shutdown,
)
from launch.event_handlers import OnProcessIO
from launch.events.process import ProcessExited
from launch_ros.actions import Node
from launch_ros.parameter_descriptions import ParameterValue

from misfit_ros.cli.node import READY_MESSAGE
from misfit_ros.ros.environment import get_transport_variables
from misfit_ros.ros.stream_url import VARIABLE_PREFIX, is_stream_source, resolve_stream_url

CONFIG_DIRECTORY = get_package_share_path("misfit_ros") / "config"
# An empty value leaves the setting to the parameter file or the node's default.
TEXT_ARGUMENTS = {
    "visible_topic": "The visible camera's Image or CompressedImage topic, if not camera/image.",
    "thermal_topic": "The thermal camera's, if not thermal/image.",
    "autopilot": "px4, ardupilot, mavros or psdk: read the position and attitude from that autopilot's topics.",
    "autopilot_namespace": "The namespace of that autopilot's topics, if there are several aircraft.",
    "camera_tilt_deg": "How far a fixed camera is tilted down from the airframe's forward axis.",
    "fix_topic": "The aircraft's NavSatFix topic, if not gps/fix.",
    "pose_topic": "The camera's pose or the gimbal's angles, if not camera/pose.",
    "namespace": "For the node and all its relative topics.",
    "model": "misfit, lut or mmnet.",
    "weights": "A weights file to use instead of a shipped model.",
    "device": "auto, cpu or cuda.",
    "calibration": "The calibration file to start from and to save to.",
    "preset": "A thermal camera's preset: the name of a file in config/cameras, such as boson.",
    "params_file": "Settings in YAML, or a ROS parameter file. It overrides the preset; arguments override it.",
    "bag": "A bag to replay with ros2 bag play once the node is ready.",
    "stream": "An RTSP or RTMP URL to publish on the camera topics, or env:NAME to read it from that variable.",
    "split": "The thermal half of a side-by-side stream: auto, left, right or none.",
}
BOOLEAN_ARGUMENTS = {
    "use_sim_time": "Follow /clock, which the bag then publishes.",
    "rviz": "Open rviz2 with the view, the inputs and the attention maps.",
    "loop": "Replay the bag in a loop.",
    "listen": "Accept a pushed stream at the address in stream's rtmp:// URL.",
}
ARGUMENT_SETTINGS = {
    "model": "model",
    "weights": "weights",
    "device": "device",
    "calibration": "alignment.calibration",
    "autopilot": "autopilot.name",
    "autopilot_namespace": "autopilot.namespace",
    "camera_tilt_deg": "ground.camera_tilt_deg",
}
ARGUMENT_TOPICS = {
    "visible_topic": "camera/image",
    "thermal_topic": "thermal/image",
    "fix_topic": "gps/fix",
    "pose_topic": "camera/pose",
}
PATH_ARGUMENTS = ("weights", "calibration", "params_file", "bag")
# The player's clock runs while it fills its queue, and it then sends all that is overdue in one burst. By default the
# queue holds 1,000 messages; at 1080p even 60 give a burst that loses frames.
PLAYER_OPTIONS = ("--delay", "1", "--read-ahead-queue-size", "16", "--disable-keyboard-controls")
OUTPUT_TOPIC_PATTERN = ".*/fusion/.*|/diagnostics"
STREAM_URL_VARIABLE = "MISFIT_STREAM_URL"
SPLIT_CHOICES = ("auto", "left", "right", "none")


def generate_launch_description() -> LaunchDescription:
    text_arguments = [
        DeclareLaunchArgument(name, default_value="", description=text) for name, text in TEXT_ARGUMENTS.items()
    ]
    boolean_arguments = [
        DeclareLaunchArgument(name, default_value="false", description=text, choices=["true", "false", "True", "False"])
        for name, text in BOOLEAN_ARGUMENTS.items()
    ]
    return LaunchDescription([*text_arguments, *boolean_arguments, OpaqueFunction(function=_create_actions)])


def _create_actions(context: LaunchContext) -> list[Action]:
    """Resolve the launch arguments into the actions for the node, rviz2 and the bag or stream player."""
    arguments = {name: value for name in TEXT_ARGUMENTS if (value := context.launch_configurations[name])}
    # Shells do not expand ~ after :=.
    arguments |= {name: str(Path(arguments[name]).expanduser()) for name in PATH_ARGUMENTS if name in arguments}
    enabled_flags = {name for name in BOOLEAN_ARGUMENTS if context.launch_configurations[name].lower() == "true"}
    if "bag" in arguments and not Path(arguments["bag"]).exists():
        if is_stream_source(arguments["bag"]):
            raise ValueError("bag must be an existing path; pass a URL as stream:=URL")
        raise FileNotFoundError(f"bag does not exist: {arguments['bag']}")
    environment = get_transport_variables(context.environment)
    node_options = {
        "namespace": arguments.get("namespace"),
        "remappings": [(topic, arguments[name]) for name, topic in ARGUMENT_TOPICS.items() if name in arguments],
        "additional_env": environment,
    }
    clock_parameters = {"use_sim_time": True} if "use_sim_time" in enabled_flags else {}
    settings = {
        key: ParameterValue(arguments[name], value_type=str)
        for name, key in ARGUMENT_SETTINGS.items()
        if name in arguments
    }
    if "stream" in arguments:  # both halves have one stamp, so any offset estimated from arrival times is wrong
        settings["sync.clock"] = ParameterValue("stamps", value_type=str)
    node = Node(
        package="misfit_ros",
        executable="fusion_node",
        arguments=[token for file in _list_settings_files(arguments) for token in ("--config", file)],
        parameters=[settings | clock_parameters] if settings or clock_parameters else [],
        output="screen",
        on_exit=Shutdown(reason="the fusion node exited"),
        **node_options,
    )
    actions = [node]
    if "rviz" in enabled_flags:
        rviz_config = str(CONFIG_DIRECTORY / "fusion.rviz")
        actions.append(Node(package="rviz2", executable="rviz2", arguments=["-d", rviz_config], **node_options))
    if "stream" in arguments:
        actions.append(_create_stream_player(context, arguments, enabled_flags, node_options))
    elif "split" in arguments or "listen" in enabled_flags:
        raise ValueError("split and listen require stream:=URL")
    if "bag" in arguments:
        options = [*(["--loop"] if "loop" in enabled_flags else []), *(["--clock"] if clock_parameters else [])]
        options += _build_topic_filter_options(
            Path(arguments["bag"]), context.environment.get("ROS_DISTRO"), bool(clock_parameters)
        )
        command = ["ros2", "bag", "play", arguments["bag"], *PLAYER_OPTIONS, *options]
        player = ExecuteProcess(cmd=command, additional_env=environment, output="screen", on_exit=_log_player_exit)
        start_player = OnProcessIO(
            target_action=node, on_stdout=lambda event: player if READY_MESSAGE.encode() in event.text else None
        )
        actions.insert(0, RegisterEventHandler(start_player))
    return actions


def _create_stream_player(
    context: LaunchContext, arguments: dict[str, str], enabled_flags: set[str], node_options: dict[str, Any]
) -> Node:
    """Create the action for `misfit play URL`, which is restarted if it exits.

    The URL is passed in the environment, because launch logs the command line of a process that dies.
    """
    if "bag" in arguments or enabled_flags & {"loop", "use_sim_time"}:
        raise ValueError("stream cannot be combined with bag, loop or use_sim_time")
    if (split := arguments.get("split", "auto")) not in SPLIT_CHOICES:
        raise ValueError(f"split must be one of {', '.join(SPLIT_CHOICES)}")
    listen = "listen" in enabled_flags
    url = resolve_stream_url(arguments["stream"], context.environment, listen)
    return Node(
        executable=str(Path(get_package_prefix("misfit_ros"), "bin", "misfit")),
        arguments=["play", VARIABLE_PREFIX + STREAM_URL_VARIABLE, "--split", split, *(["--listen"] if listen else [])],
        output="screen",
        respawn=True,
        respawn_delay=1.0,
        **node_options | {"additional_env": node_options["additional_env"] | {STREAM_URL_VARIABLE: url}},
    )


def _build_topic_filter_options(bag: Path, distro: str | None, publishes_clock: bool) -> list[str]:
    """Return the `ros2 bag play` options that skip the node's own outputs, which a bag recorded with -a contains.

    Humble's player cannot exclude topics, so there the remaining topics are listed. It also plays a recorded /clock in
    addition to its own, so that topic is omitted if `publishes_clock` is set.
    """
    if distro != "humble":
        return ["--exclude-regex", OUTPUT_TOPIC_PATTERN]
    if not (metadata_path := bag / "metadata.yaml").is_file():
        return []
    entries = yaml.safe_load(metadata_path.read_bytes())["rosbag2_bagfile_information"]["topics_with_message_count"]
    topics = [entry["topic_metadata"]["name"] for entry in entries]
    excluded_pattern = f"{OUTPUT_TOPIC_PATTERN}|/clock" if publishes_clock else OUTPUT_TOPIC_PATTERN
    return ["--topics", *(topic for topic in topics if not re.fullmatch(excluded_pattern, topic))]


def _log_player_exit(event: ProcessExited, context: LaunchContext) -> Action | None:
    text = f"The bag's player failed with status {event.returncode}." if event.returncode else "The bag has ended."
    return None if context.is_shutdown else LogInfo(msg=f"{text} The node keeps running; Ctrl-C stops it.")


def _list_settings_files(arguments: dict[str, str]) -> list[str]:
    """Return the paths of the camera preset and the parameter file, in increasing order of precedence."""
    presets = {path.stem: str(path) for path in sorted(CONFIG_DIRECTORY.glob("cameras/*.yaml"))}
    if "preset" in arguments and arguments["preset"] not in presets:
        raise ValueError(f"preset must be one of {', '.join(presets)}, not {arguments['preset']!r}")
    return [file for file in (presets.get(arguments.get("preset", "")), arguments.get("params_file")) if file]
