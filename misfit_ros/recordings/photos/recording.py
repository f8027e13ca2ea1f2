"""The `Recording` implementation for image files."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from misfit_ros.frames import Camera, Capture, Frame, Pair
from misfit_ros.recordings.file_recording import FileRecording
from misfit_ros.recordings.filename_matching import FilePair
from misfit_ros.recordings.photos.image_file import ImageFile, read_image_metadata
from misfit_ros.recordings.positions import compute_distance_m
from misfit_ros.settings import Settings

MAX_SHARED_FIX_DISTANCE_M = 6.0
"""Distance between a pair's two positions above which the aircraft has moved, and one fix cannot describe both."""


class PhotoRecording(FileRecording):
    """A recording of image file pairs: either independent photos or consecutive frames at a fixed rate."""

    def __init__(
        self,
        file_pairs: list[FilePair],
        settings: Settings,
        rate_hz: float | None,
        metadata_sources: Mapping[Path, Path],
    ) -> None:
        """Create a recording at `rate_hz`, or, if it is None, of independent photos with timestamps 1 s apart.

        `metadata_sources` maps a high-bit-depth thermal file to the JPEG of the same capture, which has the metadata
        that conversion tools discard.
        """
        super().__init__(file_pairs, settings)
        self._metadata_sources, self.has_still_photos = metadata_sources, rate_hz is None
        self.input_paths += tuple(metadata_sources[path] for path in self.input_paths if path in metadata_sources)
        self.rate_hz = rate_hz or 1.0
        self.pair_count, self.frame_count = len(file_pairs), sum(bool(path) for pair in file_pairs for path in pair)
        self._stem_counts = Counter((visible or thermal or Path()).stem.casefold() for visible, thermal in file_pairs)

    def read_frames(self) -> Iterator[Frame]:
        return (frame for pair in self.read_pairs() for frame in (pair.visible, pair.thermal) if frame)

    def read_pairs(self) -> Iterator[Pair]:
        for index, (visible_path, thermal_path) in enumerate(self.file_pairs):
            stamp_ns = self.start_ns + round(index * 1e9 / self.rate_hz)
            thermal = self._make_frame(thermal_path, Camera.THERMAL, stamp_ns) if thermal_path else None
            visible = None
            if thermal and thermal_path and visible_path == thermal_path:
                load, capture = ImageFile(thermal_path, Camera.VISIBLE, embedded=True), Capture(thermal.capture.time)
                visible = replace(
                    thermal, camera=Camera.VISIBLE, load=load, frame_id="visible", raw_units="", capture=capture
                )
            elif visible_path:
                visible = self._make_frame(visible_path, Camera.VISIBLE, stamp_ns)
                thermal = thermal and replace(thermal, capture=_adopt_rtk_fix(thermal.capture, visible.capture))
            yield Pair(visible, thermal, stamp_ns, is_still_photo=self.has_still_photos, is_visible_only=not thermal)

    def _make_frame(self, path: Path, camera: Camera, stamp_ns: int) -> Frame:
        metadata, display_name = read_image_metadata(path), self.get_display_name(path)
        metadata_path = self._metadata_sources.get(path, path)
        capture = metadata.capture if metadata_path == path else read_image_metadata(metadata_path).capture
        is_stem_unique = self._stem_counts[path.stem.casefold()] <= 1
        output_stem = display_name.removesuffix(path.suffix * is_stem_unique).replace("/", "_")
        raw_units = metadata.raw_units * (camera is Camera.THERMAL)
        load = ImageFile(path, camera)
        return Frame(
            camera, stamp_ns, stamp_ns, load, camera.value, output_stem, display_name, capture, raw_units, metadata_path
        )


def _adopt_rtk_fix(thermal: Capture, visible: Capture) -> Capture:
    """Return `thermal` with the position and altitude of `visible`, if only that has an RTK fix, as on a DJI M30T.

    The position error covers the distance between the two, which may be motion between the exposures.
    """
    distance_m = compute_distance_m(thermal, visible) if visible.has_rtk_fix and not thermal.has_rtk_fix else None
    if distance_m is None or distance_m > MAX_SHARED_FIX_DISTANCE_M or visible.altitude_m is None:
        return thermal
    climb_m = 0 if thermal.height_m is None or visible.height_m is None else thermal.height_m - visible.height_m
    return replace(
        thermal,
        latitude_deg=visible.latitude_deg,
        longitude_deg=visible.longitude_deg,
        position_error_m=math.hypot(visible.position_error_m, distance_m / 2),
        altitude_m=visible.altitude_m + climb_m,
        altitude_datum=visible.altitude_datum,
        has_rtk_fix=True,
    )
