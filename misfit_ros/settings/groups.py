"""The settings under `sync.`, `alignment.`, `hot_spots.`, `ground.`, `autopilot.` and `topics.`."""

from dataclasses import dataclass

from misfit_ros.settings.colours import COLOUR_RANGES, normalise_colour_names
from misfit_ros.settings.declaration import declare_setting

_QOS_CHOICES = ("auto", "reliable", "best_effort")


@dataclass(frozen=True)
class SyncSettings:
    """Settings for pairing visible and thermal frames by time."""

    policy: str = declare_setting(
        "nearest",
        "The pairing policy. nearest gives an output for each frame of the slower camera, "
        "latest for each visible frame. message_filters makes the node use the standard ROS synchroniser.",
        choices=("nearest", "latest", "message_filters"),
    )
    clock: str = declare_setting(
        "auto",
        "The time source. auto uses stamps and corrects clock offsets; stamps never corrects; arrival ignores stamps.",
        choices=("auto", "stamps", "arrival"),
    )
    offset_s: float = declare_setting(
        0.0, "Known clock offset: thermal stamp minus visible stamp for the same instant."
    )
    offset_from_motion: bool = declare_setting(
        True, "With clock auto, estimate the remaining clock offset from the motion in both cameras."
    )
    max_skew_s: float = declare_setting(
        0.1,
        "Maximum time between the frames of a pair. Very slow cameras are allowed 0.6 of a frame period.",
        bounds=(0, 10),
    )
    max_wait_s: float = declare_setting(
        0.15, "Maximum time to wait for an expected frame that would be a closer match.", bounds=(0, 60)
    )
    max_reuse_s: float = declare_setting(
        0.25, "With policy latest, the maximum time for which a thermal frame is reused.", bounds=(0, 10)
    )
    lost_after_s: float = declare_setting(
        0.35,
        "Timeout after which a camera is lost and the other continues alone; at least 2.5 frame periods.",
        bounds=(0.05, 3600),
    )
    queue_size: int = declare_setting(80, "Maximum number of unpaired frames queued for each camera.", bounds=(2, 1000))


@dataclass(frozen=True)
class AlignmentSettings:
    """Settings for registering the thermal image to the visible image."""

    mode: str = declare_setting(
        "auto",
        "auto estimates and tracks the warp; fixed uses the calibration file; off stretches thermal over visible.",
        choices=("auto", "fixed", "off"),
    )
    calibration: str = declare_setting("", "Path of the calibration file to load at start-up and to save to.")
    rotate_deg: int = declare_setting(
        0, "Clockwise rotation that gives the thermal image the visible image's orientation.", choices=(0, 90, 180, 270)
    )
    mirror: bool = declare_setting(
        False, "Whether the thermal image must be flipped horizontally, before any rotation."
    )


@dataclass(frozen=True)
class HotSpotSettings:
    """Settings for person detection."""

    sensitivity: float = declare_setting(
        0.5,
        "Detection sensitivity. Higher values give more detections and more false alarms.",
        bounds=(0, 1),
        live=True,
    )
    model: str = declare_setting(
        "auto",
        "The thermal detector. auto is large on a GPU and for a recording with still photos, and otherwise small.",
        choices=("auto", "small", "large"),
    )
    weights: str = declare_setting(
        "", "Detector weights from `misfit train --recipe hot_spots`, or hot_spots_narrow, replacing `hot_spots.model`."
    )
    visible_search: bool = declare_setting(
        True, "Search the visible image for clothing, by colours that are rare in the scene.", live=True
    )
    colours: str = declare_setting(
        "",
        "Colours that the subject wears, such as `red, orange`. The visible search favours them.",
        parse=normalise_colour_names,
        syntax="any of " + ", ".join(COLOUR_RANGES),
        live=True,
    )


@dataclass(frozen=True)
class GroundSettings:
    """Settings for geolocating detections on the ground."""

    terrain: str = declare_setting("", "Path of a GeoTIFF elevation model. It needs the `terrain` extra.")
    takeoff_elevation_m: float = declare_setting(
        0.0, "Elevation of the take-off point in the datum of ground.terrain; 0 is unknown.", bounds=(-500, 9000)
    )
    relief_m: float = declare_setting(
        25.0, "How far unmeasured ground may lie above or below take-off, at the least.", bounds=(0, 5000)
    )
    thermal_fov_deg: float = declare_setting(
        0.0,
        "Horizontal field of view of the thermal camera, if no file or topic gives it; 0 is unknown.",
        bounds=(0, 170),
    )
    visible_fov_deg: float = declare_setting(
        0.0, "Horizontal field of view of the visible camera. One camera's field of view is enough.", bounds=(0, 170)
    )
    world_frame: str = declare_setting("map", "The east-north-up tf frame of the camera's pose.")
    camera_tilt_deg: float = declare_setting(
        0.0, "Downward tilt of a fixed camera from the x axis of the airframe or of `camera/pose`.", bounds=(-90, 180)
    )


@dataclass(frozen=True)
class AutopilotSettings:
    """Settings for the source of the aircraft's position and attitude on ROS topics."""

    name: str = declare_setting(
        "auto",
        "The autopilot whose topics are read. auto recognises it in a bag; the node then reads only its own topics.",
        choices=("auto", "px4", "ardupilot", "mavros", "psdk"),
    )
    namespace: str = declare_setting(
        "", "Namespace of the autopilot's topics, such as /px4_1. It is needed only if there are several aircraft."
    )


@dataclass(frozen=True)
class TopicSettings:
    """Settings for the node's image subscriptions and work queue."""

    visible_qos: str = declare_setting(
        "auto",
        "QoS reliability of the visible subscription; auto matches the publisher.",
        choices=_QOS_CHOICES,
        live=True,
    )
    thermal_qos: str = declare_setting(
        "auto",
        "QoS reliability of the thermal subscription; auto matches the publisher.",
        choices=_QOS_CHOICES,
        live=True,
    )
    max_backlog_s: float = declare_setting(
        0.05,
        "Queueing delay after which the node fuses only the newest pair. Thermal frames are skipped, evenly, only if "
        "the backlog does not drain.",
        bounds=(0, 60),
    )
