"""DDS transport and allocator configuration, applied before a process initialises ROS.

This module does not import ROS, so both the launch file and the commands can use it.
"""

import atexit
import os
import shutil
import tempfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import IO

from misfit_ros.allocator import configure_allocator, get_allocator_variables
from misfit_ros.ros.heartbeat_profile import add_heartbeat_period

PROFILE_VARIABLES = ("FASTRTPS_DEFAULT_PROFILES_FILE", "FASTDDS_DEFAULT_PROFILES_FILE")  # Fast DDS 2, and 3
TRANSPORT_VARIABLES = ("FASTDDS_BUILTIN_TRANSPORTS", "ROS_DISCOVERY_SERVER", "ROS2_EASY_MODE")
"""Environment variables that may require a transport which this package's Fast DDS profile disables."""
XML_QOS_VARIABLE = "RMW_FASTRTPS_USE_QOS_FROM_XML"
"""Makes ROS use the profile's history memory policy, which frees each received message's buffer."""
DEFAULT_PROFILE_FILENAMES = ("DEFAULT_FASTRTPS_PROFILES.xml", "DEFAULT_FASTDDS_PROFILES.xml")
"""Profile files that Fast DDS loads automatically from the working directory."""
SHARED_MEMORY_DIRECTORY = Path("/dev/shm")
MIN_FREE_SHARED_MEMORY_BYTES = 256 * 2**20
"""The free space in /dev/shm that the profile needs for several processes. Containers default to 64 MB."""


def get_transport_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the Fast DDS profile and malloc variables to add to `environment` for fast transfer of large images.

    Variables that the user has set are not overridden. The profile is omitted if the user has configured a transport,
    or if there is too little shared memory.
    """
    variables = get_allocator_variables(environment)
    override_variables = (*PROFILE_VARIABLES, *TRANSPORT_VARIABLES)
    has_user_profile = any(map(environment.get, override_variables)) or any(
        map(os.path.exists, DEFAULT_PROFILE_FILENAMES)
    )
    if (
        has_user_profile
        or not SHARED_MEMORY_DIRECTORY.is_dir()
        or shutil.disk_usage(SHARED_MEMORY_DIRECTORY).free < MIN_FREE_SHARED_MEMORY_BYTES
    ):
        return variables
    distro = _get_distro(environment)
    is_localhost_only = distro <= "jazzy" and environment.get("ROS_LOCALHOST_ONLY") == "1"
    is_localhost_only |= distro > "humble" and environment.get("ROS_AUTOMATIC_DISCOVERY_RANGE") in ("LOCALHOST", "OFF")
    profile_path = Path(__file__).with_name("fastdds_localhost.xml" if is_localhost_only else "fastdds.xml")
    # With XML_QOS_VARIABLE set, ROS ignores the publication mode variable.
    if XML_QOS_VARIABLE not in environment and "RMW_FASTRTPS_PUBLICATION_MODE" not in environment:
        variables[XML_QOS_VARIABLE] = "1"
    return variables | dict.fromkeys(PROFILE_VARIABLES, str(profile_path))


def _get_distro(environment: Mapping[str, str]) -> str:
    return environment.get("ROS_DISTRO") or "jazzy"  # the distribution of the ROS wheels


def get_heartbeat_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variable that selects a copy of the Fast DDS profile in `environment` with a short heartbeat period.

    Nothing is returned if that profile is the user's own, or cannot be read. The copy exists until the process exits.
    """
    is_version_3 = _get_distro(environment) > "jazzy"
    variable = PROFILE_VARIABLES[is_version_3]
    path = environment.get(variable) or environment.get(PROFILE_VARIABLES[0])
    path = path or next(filter(os.path.exists, DEFAULT_PROFILE_FILENAMES), None)
    try:
        profile = Path(path).read_bytes() if path else None
        if path and profile not in [shipped.read_bytes() for shipped in Path(__file__).parent.glob("fastdds*.xml")]:
            return {}
        return {variable: _write_temporary_profile(add_heartbeat_period(profile, is_version_3=is_version_3)).name}
    except OSError:
        return {}


@cache
def _write_temporary_profile(profile: bytes) -> IO[bytes]:
    """Write `profile` to a temporary file, which the cache keeps open."""
    file = tempfile.NamedTemporaryFile(prefix="misfit_fastdds_", suffix=".xml", buffering=0)  # noqa: SIM115
    atexit.register(file.close)
    file.write(profile)
    return file


def configure_transport() -> None:
    """Apply the transport and heartbeat variables to this process and its children."""
    configure_allocator()  # glibc reads its variables only at process start
    os.environ.update(get_transport_variables(os.environ))
    os.environ.update(get_heartbeat_variables(os.environ))


def restrict_discovery_to_localhost() -> None:
    """Set the environment so that this process and its children discover DDS participants only on localhost."""
    for name in ("ROS_STATIC_PEERS", "ROS_LOCALHOST_ONLY", *TRANSPORT_VARIABLES):
        os.environ.pop(name, None)
    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
    if os.environ.get("ROS_DISTRO") == "humble":
        os.environ["ROS_LOCALHOST_ONLY"] = "1"
