"""Parsing of the URLs to which alerts are sent. No error message repeats a URL, because it can hold a password."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from misfit_ros.errors import SettingsError

_COT_OPTIONS = {"udp": (), "tcp": (), "tls": ("cert", "key", "password", "ca", "server_name")}
_MAVLINK_OPTIONS = {"udp": ("system_id",), "tcp": ("system_id",), "serial": ("baud", "system_id")}
_SCHEME_ALIASES = {"ssl": "tls", "udp+wo": "udp", "udp+broadcast": "udp", "udpout": "udp", "tcpout": "tcp"}
"""The spellings in TAK's, PyTAK's and MAVSDK's configuration."""
_INTEGER_RANGES = {"baud": (1200, 12_000_000), "system_id": (1, 254)}
"""System 255 is the ground station, whose messages hold off an autopilot's link-loss failsafe."""


@dataclass(frozen=True)
class Endpoint:
    """A validated destination."""

    scheme: str
    address: str
    """The host, or the path of a serial device."""
    port: int = 0
    options: Mapping[str, str] = field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        return f"{self.scheme} {self.address}" + f" port {self.port}" * bool(self.port)


def parse_cot_url(url: str) -> Endpoint | None:
    """Parse the value of alerts.cot_url, which may be empty. Raises SettingsError if it is invalid."""
    usage = "udp://, tcp:// or tls:// and then HOST:PORT, with ?cert=FILE&password=TEXT&ca=FILE for tls"
    return _parse_url("alerts.cot_url", url, _COT_OPTIONS, usage)


def parse_mavlink_url(url: str) -> Endpoint | None:
    """Parse the value of alerts.mavlink_url, which may be empty. Raises SettingsError if it is invalid."""
    usage = "udp:// or tcp:// and then HOST:PORT, or serial:// and then /dev/DEVICE?baud=57600"
    return _parse_url("alerts.mavlink_url", url, _MAVLINK_OPTIONS, usage)


def _parse_url(setting: str, url: str, option_names: Mapping[str, tuple[str, ...]], usage: str) -> Endpoint | None:
    """Parse `url`, whose scheme must be a key of `option_names`. `setting` and `usage` appear in error messages."""

    def create_error(cause: str) -> SettingsError:
        return SettingsError(f"{setting} {cause}; its form is {usage}")

    if not url.strip():
        return None
    try:
        parts = urlsplit(url.strip(), allow_fragments=False)
        port = parts.port
        (parts.hostname or "").encode("idna")
    except ValueError:
        raise create_error("has an invalid host or port") from None
    if (scheme := _SCHEME_ALIASES.get(parts.scheme, parts.scheme)) not in option_names:
        raise create_error("has a missing or unsupported scheme")
    if "@" in parts.netloc:
        raise create_error("takes no user name or password before the host")
    # parse_qsl would convert a "+" in a password or path to a space.
    items = (item.partition("=") for item in parts.query.split("&") if item)
    options = {name: unquote(value) for name, _, value in items}
    if not options.keys() <= set(option_names[scheme]):
        raise create_error(f"has an unknown option ({scheme} takes {', '.join(option_names[scheme]) or 'none'})")
    for name, (min_value, max_value) in _INTEGER_RANGES.items():
        if name in options and not (options[name].isdecimal() and min_value <= int(options[name]) <= max_value):
            raise create_error(f"takes a {name} from {min_value} to {max_value}")
    if scheme == "serial":
        if parts.netloc or not parts.path.startswith("/"):
            raise create_error("needs the absolute path of a serial device")
        return Endpoint(scheme, unquote(parts.path), 0, options)
    if not (parts.hostname and port) or parts.path.strip("/"):
        raise create_error("needs a host and a port, and no path")
    if scheme == "tls" and not options.get("cert"):
        raise create_error("needs the client's certificate in the option cert")
    return Endpoint(scheme, parts.hostname, port, options)
