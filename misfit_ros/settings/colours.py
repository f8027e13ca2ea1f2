"""The clothing colours that `hot_spots.colours` names, and the parsing of that setting."""

import re
import unicodedata
from typing import NamedTuple


class ColourRange(NamedTuple):
    """Inclusive HSV bounds. They overlap, because lighting shifts colours and people name them differently."""

    hue_deg: tuple[float, float]
    """The lower bound is negative for a range that spans 0 degrees."""
    saturation: tuple[float, float]
    value: tuple[float, float]


COLOUR_RANGES = {
    "red": ColourRange((-25, 16), (0.35, 1), (0.15, 1)),
    "orange": ColourRange((8, 45), (0.45, 1), (0.3, 1)),
    "yellow": ColourRange((40, 80), (0.35, 1), (0.3, 1)),
    "green": ColourRange((68, 185), (0.2, 1), (0.12, 1)),
    "blue": ColourRange((170, 255), (0.15, 1), (0.12, 1)),
    "purple": ColourRange((245, 320), (0.18, 1), (0.12, 1)),
    "pink": ColourRange((-65, 5), (0.15, 0.85), (0.4, 1)),
    "brown": ColourRange((8, 50), (0.2, 0.8), (0.12, 0.75)),
    "black": ColourRange((0, 360), (0, 0.45), (0, 0.25)),
    "grey": ColourRange((0, 360), (0, 0.18), (0.2, 0.8)),
    "white": ColourRange((0, 360), (0, 0.18), (0.7, 1)),
}
_SYNONYMS = {
    "gray": "grey", "silver": "grey", "maroon": "red", "burgundy": "red", "lime": "green", "olive": "green",
    "navy": "blue", "cyan": "blue", "teal": "blue", "turquoise": "blue", "violet": "purple", "magenta": "pink",
    "tan": "brown", "beige": "brown", "khaki": "brown",
}  # fmt: skip
_IGNORED_WORDS = ("and", "or", "light", "dark", "bright", "pale", "neon", "fluorescent", "none")


def normalise_colour_names(value: object) -> str:
    """Convert text or a list of texts to comma-separated keys of COLOUR_RANGES, or raise ValueError.

    Case, punctuation, repeats and modifiers such as `dark` are ignored, and synonyms are replaced.
    """
    items = value if isinstance(value, list | tuple) else [] if value is None else [value]
    if not all(isinstance(item, str) for item in items):
        raise ValueError(value)
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", " ".join(map(str, items))).casefold())
    names = dict.fromkeys(_SYNONYMS.get(word, word) for word in words if word not in _IGNORED_WORDS)
    if names.keys() - COLOUR_RANGES.keys() or (not names and set(words) - {"none"}):
        raise ValueError(value)
    return ", ".join(names)
