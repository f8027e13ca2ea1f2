"""Removal of credentials from URLs in logs, diagnostics and error messages. Imports only the standard library."""

import re

MASK = "***"
# A URL extends to the next whitespace after the line's last "@", because an unescaped password can contain spaces.
_URL = re.compile(r"(?<=[A-Za-z0-9]://)(?:(?:(?!\s\S*://).)*@)?\S*")
_PARTS = re.compile(
    r"(?P<user_info>[^/?#]*@)?(?P<host>(?:[\w.-]*|\[[0-9A-Fa-f:.]+\])(?::\d{1,5})?)(?P<path>[/?#][^@]*)?"
)
_CLOSING_PUNCTUATION = re.compile(r"""['")]?[.,:;]?$""")


def redact_urls(text: str) -> str:
    """Mask the user information, path and query of every URL in `text`, and keep each scheme, host and port.

    The path is masked because it holds an RTMP stream key. If an unescaped character makes the host ambiguous, the
    host is masked too. For example, `rtsp://pilot:secret@camera:554/live` becomes `rtsp://***@camera:554/***`.
    """
    return _URL.sub(lambda match: _redact_address(match[0]), text)


def _redact_address(address: str) -> str:
    """Mask the part of a URL that follows "://", and keep any punctuation that ends the enclosing phrase."""
    stripped_address = _CLOSING_PUNCTUATION.sub("", address, count=1)
    punctuation = address[len(stripped_address) :]
    if not (parts := _PARTS.fullmatch(stripped_address)):
        return MASK + punctuation
    user_info, path = f"{MASK}@" if parts["user_info"] else "", f"/{MASK}" if parts["path"] else ""
    return user_info + parts["host"] + path + punctuation
