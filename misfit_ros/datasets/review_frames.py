"""The layout of a review's frames/ directory, which the review writes and which its page and the trainer read.

A page opened from file:// can load scripts but cannot fetch JSON, so each list is stored as JSON inside a script.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

FRAMES_DIRECTORY_NAME = "frames"
SOURCES_FILENAME = "sources.js"
"""The list of each frame's [visible, thermal] source keys. A key is null where the camera has no image."""
FRAMES_PER_CHUNK = 100
"""Number of frame records in one script, which is also the maximum number of frames in one video segment."""
_REVIEW_ID_FILENAME = "review.txt"
_SCRIPT_PREFIX = "document.currentScript.items = "


def get_chunk_filename(frame_index: int) -> str:
    return f"records_{frame_index // FRAMES_PER_CHUNK}.js"


def write_list_script(path: Path, json_items: Iterable[str]) -> None:
    """Stream items that are already serialised as JSON to a script, which stores the list on its own element."""
    with path.open("w", encoding="utf-8") as file:
        file.write(_SCRIPT_PREFIX + "[")
        file.writelines("," * bool(index) + item for index, item in enumerate(json_items))
        file.write("]\n")


def read_list_script(path: Path) -> list[Any]:
    return list(json.loads(path.read_text("utf-8").removeprefix(_SCRIPT_PREFIX)))


def write_review_id(review_directory: Path, review_id: str) -> None:
    (review_directory / FRAMES_DIRECTORY_NAME).mkdir(exist_ok=True)
    (review_directory / FRAMES_DIRECTORY_NAME / _REVIEW_ID_FILENAME).write_text(review_id)


def read_review_id(review_directory: Path) -> str:
    return (review_directory / FRAMES_DIRECTORY_NAME / _REVIEW_ID_FILENAME).read_text()


def is_review_directory(directory: Path) -> bool:
    return (directory / FRAMES_DIRECTORY_NAME / _REVIEW_ID_FILENAME).is_file()


def is_version_1_review(directory: Path) -> bool:
    """Return whether `directory` is a review whose page saves marks of version 1, which name only track IDs."""
    return is_review_directory(directory) and not (directory / FRAMES_DIRECTORY_NAME / SOURCES_FILENAME).is_file()
