"""Matching of visible and thermal files by filename.

Files are never matched by sorted index, because one missing file would shift all later pairs.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from decimal import Decimal
from pathlib import Path

from misfit_ros.errors import RecordingError
from misfit_ros.frames import Camera
from misfit_ros.recordings.vendors import autel, dji, skydio
from misfit_ros.recordings.vendors.filename_info import FilenameInfo

FilePair = tuple[Path | None, Path | None]
"""(visible path, thermal path), of which one may be None. They are equal if one file contains both cameras' images."""
ThermalMatch = tuple[Path | None, Path]
"""A FilePair that has a thermal path."""

_NUMBER_PATTERN = re.compile(r"([0-9]+(?:\.[0-9]+)?)")
_VISIBLE_WORDS = {"visible", "vis", "vi", "rgb", "color", "colour", "eo", "v", "w", "z", "wide", "zoom"}
_THERMAL_WORDS = {"thermal", "ir", "tir", "lwir", "t", "thrm"}
MAX_LENS_DELAY_S = 3
"""Maximum time difference between the files that different lenses save for one capture."""


def list_files(directory: Path) -> list[Path]:
    """List the files in `directory`, excluding hidden ones such as the ._ files that macOS writes to memory cards."""
    return [path for path in directory.iterdir() if not path.name.startswith(".") and path.is_file()]


def make_natural_sort_key(name: str) -> tuple[str | Decimal, ...]:
    """Return a sort key for `name` that compares numbers by value (2 before 10), ignoring case and zero padding."""
    parts = _NUMBER_PATTERN.split(unicodedata.normalize("NFC", name).casefold())
    return tuple(Decimal(part) if index % 2 else part for index, part in enumerate(parts))


def parse_vendor_filename(path: Path) -> FilenameInfo | None:
    """Parse the stem of `path` as an Autel or DJI filename; return None if it is neither."""
    return autel.parse_filename(path.stem) or dji.parse_filename(path.stem)


def parse_sequence_number(path: Path) -> int | None:
    """Return the camera's file counter in an Autel, DJI or Skydio filename, or None if `path` has none."""
    info = parse_vendor_filename(path)
    return info.sequence_number if info and info.sequence_number >= 0 else skydio.parse_sequence_number(path.stem)


def match_files(visible_paths: Collection[Path], thermal_paths: Collection[Path]) -> list[ThermalMatch]:
    """Pair each thermal path with the visible path of a matching name, or with None, in natural sort order.

    Tries vendor sequence numbers, exact stems, natural sort keys, and then stems without camera words such as `rgb` and
    `ir`. Raises RecordingError if a match is ambiguous.
    """
    pairs = _match_by_sequence_number(visible_paths, thermal_paths)
    for key in (str, make_natural_sort_key, _make_camera_independent_key):
        matched_paths = {path for pair in pairs for path in pair}
        groups = [_group_by_stem(set(paths) - matched_paths, key) for paths in (visible_paths, thermal_paths)]
        for name in groups[0].keys() & groups[1].keys():
            candidates = sorted(groups[0][name]) + sorted(groups[1][name])
            if len(candidates) > 2:
                raise RecordingError(
                    f"ambiguous filename match among {', '.join(map(str, candidates))}; keep one file per camera"
                )
            pairs.append((candidates[0], candidates[1]))
    matched_paths = {path for pair in pairs for path in pair}
    pairs += [(None, path) for path in thermal_paths if path not in matched_paths]
    return sorted(pairs, key=lambda pair: (make_natural_sort_key((pair[0] or pair[1]).stem), pair[1].name))


def split_by_camera(paths: Collection[Path]) -> tuple[list[Path], list[Path]]:
    """Split `paths` into (visible, thermal) by vendor filename, omitting files whose name identifies neither camera."""
    cameras = {path: info.camera for path in paths if (info := parse_vendor_filename(path))}
    visible, thermal = ([path for path in cameras if cameras[path] is camera] for camera in Camera)
    return visible, thermal


def identify_camera_by_word(path: Path) -> Camera | None:
    """Return the camera that a word in the stem of `path` names, such as `rgb` or `ir`; thermal if both are named.

    Single letters, `vi`, `wide` and `zoom` are too ambiguous to identify a camera.
    """
    words = set(_tokenise_stem(path.stem)) - {"vi", "wide", "zoom"}
    if any(len(word) > 1 for word in words & _THERMAL_WORDS):
        return Camera.THERMAL
    is_visible = any(len(word) > 1 for word in words & _VISIBLE_WORDS) and not words & _THERMAL_WORDS
    return Camera.VISIBLE if is_visible else None


def identify_camera_by_directory(directory: Path) -> Camera | None:
    """Return the camera whose word is the whole name of `directory`. "Thermal drone" may hold either camera's files."""
    name = directory.name or directory.resolve().name
    return identify_camera_by_word(Path(name)) if name.isalpha() else None


def _match_by_sequence_number(visible_paths: Collection[Path], thermal_paths: Collection[Path]) -> list[ThermalMatch]:
    """Pair files with the same vendor sequence number, preferring the visible lens with the lowest rank.

    The filename timestamps of one capture may differ between lenses, so up to MAX_LENS_DELAY_S is accepted.
    """
    visible_by_number: dict[int, list[tuple[int, float, Path]]] = defaultdict(list)
    for path in visible_paths:
        if (info := parse_vendor_filename(path)) and info.camera is Camera.VISIBLE and info.sequence_number >= 0:
            visible_by_number[info.sequence_number].append((info.lens_rank, info.time_s, path))
    pairs: list[ThermalMatch] = []
    for path in sorted(thermal_paths):
        info = parse_vendor_filename(path)
        if info and (
            candidates := [
                item
                for item in visible_by_number[info.sequence_number]
                if abs(item[1] - info.time_s) <= MAX_LENS_DELAY_S
            ]
        ):
            visible_by_number[info.sequence_number].remove(min(candidates))
            pairs.append((min(candidates)[2], path))
    return pairs


def _make_camera_independent_key(stem: str) -> Hashable:
    """Return a matching key for `stem` that omits camera words, so that `rgb_01` and `ir_1` have the same key."""
    return tuple(
        make_natural_sort_key(word) for word in _tokenise_stem(stem) if word not in _VISIBLE_WORDS | _THERMAL_WORDS
    )


def _tokenise_stem(stem: str) -> list[str]:
    """Split `stem` into case-folded words and decimal numbers, discarding separators."""
    return re.findall(rf"{_NUMBER_PATTERN.pattern[1:-1]}|[^\W\d_]+", unicodedata.normalize("NFC", stem).casefold())


def _group_by_stem(paths: Collection[Path], key: Callable[[str], Hashable]) -> dict[Hashable, list[Path]]:
    groups = defaultdict(list)
    for path in paths:
        groups[key(path.stem)].append(path)
    return groups
