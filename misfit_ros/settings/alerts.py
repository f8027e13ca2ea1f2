"""Settings under `alerts.`."""

from dataclasses import dataclass

from misfit_ros.outputs.endpoints import parse_cot_url, parse_mavlink_url
from misfit_ros.settings.declaration import declare_setting


@dataclass(frozen=True)
class AlertSettings:
    """Settings for the node's alert outputs outside ROS."""

    log_file: str = declare_setting(
        "",
        "The on-board JSON Lines log, or a directory for it. Empty uses ROS's log directory, and off disables it.",
        accepts_off=True,
    )
    cot_url: str = declare_setting(
        "", "Where to send targets as Cursor on Target: a udp://, tcp:// or tls:// URL with a port. Empty disables it."
    )
    mavlink_url: str = declare_setting(
        "", "Where to send targets as MAVLink status text: a udp://, tcp:// or serial:// URL. Empty disables it."
    )

    def __post_init__(self) -> None:
        parse_cot_url(self.cot_url)
        parse_mavlink_url(self.mavlink_url)
