"""Time-based matching of visible and thermal files whose filenames do not match."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from pathlib import Path

from misfit_ros.recordings.filename_matching import MAX_LENS_DELAY_S, parse_sequence_number

FileTimes = Mapping[Path, float]
"""Per file, a value in seconds that is nearly equal for matching files: photo capture time or video duration."""
MAX_TIME_DIFFERENCE_S = 1.5


def match_by_adjacent_number(visible_times: FileTimes, thermal_times: FileTimes) -> dict[Path, Path]:
    """Map thermal paths to visible paths whose sequence number differs by one, for cameras that number every file.

    Such a camera always saves the same lens first. At short capture intervals both neighbours of a file are close in
    time, so the offset (-1 or +1) that best fits the whole directory is used. Returns an empty mapping on a tie.
    """
    visible_by_number = {parse_sequence_number(path): path for path in visible_times}
    scored_matches: list[tuple[float, dict[Path, Path]]] = []
    for number_offset in (-1, 1):
        neighbours = {
            path: visible_by_number.get(number + number_offset)
            for path in thermal_times
            if (number := parse_sequence_number(path)) is not None
        }
        differences_s = {
            (path, visible_path): abs(thermal_times[path] - visible_times[visible_path])
            for path, visible_path in neighbours.items()
            if visible_path
        }
        close_pairs = [pair for pair, difference_s in differences_s.items() if difference_s <= MAX_LENS_DELAY_S]
        scored_matches.append(
            (sum(MAX_LENS_DELAY_S + 1 - differences_s[pair] for pair in close_pairs), dict(close_pairs))
        )
    (low_score, _), (high_score, matches) = sorted(scored_matches, key=lambda option: option[0])
    return matches if high_score > low_score else {}


def match_by_time(visible_times: FileTimes, thermal_times: FileTimes) -> dict[Path, Path]:
    """Map thermal paths to visible paths that are their unique mutual nearest neighbours in time."""
    thermal_to_visible, visible_to_thermal = (
        _find_unique_nearest(thermal_times, visible_times),
        _find_unique_nearest(visible_times, thermal_times),
    )
    return {
        thermal_path: visible_path
        for thermal_path, visible_path in thermal_to_visible.items()
        if visible_to_thermal.get(visible_path) == thermal_path
    }


def _find_unique_nearest(query_times: FileTimes, candidate_times: FileTimes) -> dict[Path, Path]:
    """Map each query path to the candidate nearest in time within MAX_TIME_DIFFERENCE_S, omitting ties."""
    sorted_paths = sorted(candidate_times, key=candidate_times.__getitem__)
    sorted_times, nearest = [candidate_times[path] for path in sorted_paths], {}
    for path, time_s in query_times.items():
        candidates = sorted_paths[
            bisect_left(sorted_times, time_s - MAX_TIME_DIFFERENCE_S) : bisect_right(
                sorted_times, time_s + MAX_TIME_DIFFERENCE_S
            )
        ]
        differences = sorted((abs(candidate_times[candidate] - time_s), candidate) for candidate in candidates)
        if differences and (len(differences) == 1 or differences[1][0] > differences[0][0]):
            nearest[path] = differences[0][1]
    return nearest
