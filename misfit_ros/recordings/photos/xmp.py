"""Extraction and parsing of an image file's XMP packet."""

from contextlib import suppress
from html.parser import HTMLParser

from PIL import Image

XMP_TAG = 700
MAX_PACKET_BYTES, MAX_DEPTH, MAX_NAME_LENGTH = 2**17, 32, 80
_XMP_SIGNATURE = b"http://ns.adobe.com/xap/1.0/\0"
_SYNTAX_PREFIXES = ("", "x", "rdf", "xml", "xmlns")


def read_xmp_packet(file: Image.Image) -> bytes:
    """Return the XMP packet of a JPEG or TIFF file, or empty bytes if it has none."""
    packets = [data.partition(b"\0")[2] for _, data in getattr(file, "applist", ()) if data.startswith(_XMP_SIGNATURE)]
    packet = packets[0] if packets else getattr(file, "tag_v2", {}).get(XMP_TAG)
    return packet.rstrip(b"\0 ") if isinstance(packet, bytes) else b""


def parse_xmp_properties(packet: bytes) -> dict[str, str]:
    """Return the properties in an XMP `packet`, whether they are written as attributes or as elements.

    A key is the lower-case name without its namespace prefix, and `structure/field` for a field of a structure.
    """
    parser = _PropertyParser()
    with suppress(AssertionError, ValueError):  # raised for a malformed declaration or character reference
        parser.feed(packet[:MAX_PACKET_BYTES].decode(errors="replace"))
    return parser.properties


class _PropertyParser(HTMLParser):
    """Collects XMP properties. An XML parser would reject the DJI XT S's packet, which declares a namespace twice."""

    def __init__(self) -> None:
        super().__init__()
        self.properties: dict[str, str] = {}
        self._open_tags: list[str] = []
        self._text = ""

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._open_tags, self._text = [*self._open_tags[-MAX_DEPTH:], tag], ""
        for name, value in attrs:
            if _is_property(name):
                self._store_property([*self._open_tags, name], value or "")

    def handle_data(self, data: str) -> None:
        self._text += data

    def handle_endtag(self, tag: str) -> None:
        # A value is stored only at its end tag, because a truncated packet may end in the middle of a number.
        if self._open_tags[-1:] == [tag]:
            self._store_property(self._open_tags, self._text)
        while tag in self._open_tags and self._open_tags.pop() != tag:
            pass
        self._text = ""

    def _store_property(self, names: list[str], value: str) -> None:
        if value := value.strip():
            self.properties["/".join(name.rpartition(":")[2] for name in names if _is_property(name))] = value


def _is_property(qualified_name: str) -> bool:
    return len(qualified_name) <= MAX_NAME_LENGTH and qualified_name.rpartition(":")[0] not in _SYNTAX_PREFIXES
