"""Validation of a live stream's URL. It imports only the standard library, so that the launch file can use it."""

from collections.abc import Mapping
from urllib.parse import urlsplit

from misfit_ros.errors import RecordingError

STREAM_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps")
VARIABLE_PREFIX = "env:"
"""Prefix of a source that names an environment variable, which keeps the URL out of process lists and launch logs."""


def is_stream_source(source: str) -> bool:
    """Return whether `source` is meant as a URL or as `env:NAME`, even if it is malformed."""
    return ":/" in source or source.startswith(VARIABLE_PREFIX)


def resolve_stream_url(source: str, environment: Mapping[str, str], listen: bool = False) -> str:
    """Return the validated URL that `source` gives, directly or as `env:NAME`.

    Raises RecordingError, whose message never quotes the URL, because credentials cannot be located in a malformed one.
    """
    if source.startswith(VARIABLE_PREFIX):
        name = source.removeprefix(VARIABLE_PREFIX)
        if not (source := environment.get(name, "")):
            raise RecordingError(
                f"the environment variable {name if name.isidentifier() else 'in env:NAME'} is not set"
            )
    scheme, _, remainder = source.strip().partition("://")
    if (scheme := scheme.lower()) not in STREAM_SCHEMES:
        raise RecordingError(f"the stream URL must start with one of {', '.join(f'{s}://' for s in STREAM_SCHEMES)}")
    url = f"{scheme}://{remainder}"
    if not _has_valid_address(url):
        raise RecordingError(
            "the stream's address must have the form [USER:PASSWORD@]HOST[:PORT]/PATH; percent-encode special "
            "characters in PASSWORD and PATH: / as %2F, ? as %3F, # as %23, @ as %40, [ as %5B and a space as %20"
        )
    if listen and scheme != "rtmp":
        raise RecordingError(f"listen requires an rtmp:// URL, not {scheme}://")
    return url


def _has_valid_address(url: str) -> bool:
    """Return whether `url` has a host and a valid port, which cannot be part of a password with a delimiter in it."""
    try:
        parts = urlsplit(url)
        is_complete = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return is_complete and url.count("@") == parts.netloc.count("@") and url.isprintable() and " " not in url
