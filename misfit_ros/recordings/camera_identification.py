"""Identification of the camera that saved a photo or video, from its name, its metadata or its colours."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from misfit_ros.errors import ImageError, RecordingError
from misfit_ros.frames import Camera, Size
from misfit_ros.imaging.palettes import identify_camera_by_colour
from misfit_ros.recordings.filename_matching import identify_camera_by_directory, identify_camera_by_word
from misfit_ros.recordings.photos.image_file import ImageFile, ImageMetadata, is_image
from misfit_ros.recordings.vendors import skydio
from misfit_ros.recordings.vendors.photo_tags import has_thermal_aspect_ratio
from misfit_ros.recordings.videos.reader import VideoReader, is_video

MetadataReader = Callable[[Path], ImageMetadata]
MAX_THERMAL_PIXEL_COUNT = 4_000_000
"""Size above which a photo is visible unless it is 5:4. Thermal sensors have at most 1.3 megapixels."""
MAX_SMALL_SENSOR_SIDE_PX = 384
SAMPLE_COUNT = 6
"""Number of positions in a video, or in a series of photos, at which colours are examined."""


def identify_cameras_by_labels(paths: Sequence[Path], read_metadata: MetadataReader) -> dict[Path, Camera]:
    """Identify those of one directory's `paths` whose metadata, name or directory indicates their camera.

    Many vendors tag only thermal files, so an untagged file beside a tagged one of its media type is visible, unless
    it has the same stem.
    """
    cameras = {path: _identify_camera_by_metadata(path, read_metadata) for path in paths}
    thermal_keys = {(path.stem, is_video(path)) for path in paths if cameras[path] is Camera.THERMAL}
    tagged_media_types = {media_type for _, media_type in thermal_keys}
    directory_camera = identify_camera_by_directory(paths[0].parent) if paths else None
    for path in paths:
        cameras[path] = (
            Camera.THERMAL
            if (path.stem, is_video(path)) in thermal_keys
            else cameras[path] or identify_camera_by_word(path) or directory_camera
        )
        if not cameras[path] and is_video(path) in tagged_media_types:
            cameras[path] = Camera.VISIBLE
    return {path: camera for path, camera in cameras.items() if camera}


def identify_cameras_by_content(paths: Sequence[Path], read_metadata: MetadataReader) -> dict[Path, Camera]:
    """Identify the camera of each of one directory's `paths` from its size, bit depth and colours.

    An unreadable file takes the camera of the photos of its size, or else thermal, and is later reported as lost.
    """
    cameras = {path: _identify_video_camera(path) for path in paths if is_video(path)}
    photo_series: dict[tuple[str, Size, bool], list[Path]] = defaultdict(list)
    for path in filter(is_image, paths):
        metadata = read_metadata(path)
        photo_series[path.suffix.lower(), metadata.size, metadata.is_high_bit_depth].append(path)
    for (_, size, is_high_bit_depth), photo_paths in photo_series.items():
        if is_high_bit_depth:
            cameras |= dict.fromkeys(photo_paths, Camera.THERMAL)
        elif size[0] * size[1] > MAX_THERMAL_PIXEL_COUNT and not has_thermal_aspect_ratio(size):
            cameras |= dict.fromkeys(photo_paths, Camera.VISIBLE)
        else:
            cameras |= _identify_photo_cameras(photo_paths, size)
    return cameras


def is_swapped(visible_path: Path, thermal_path: Path) -> bool:
    """Return whether the colours of both files contradict their cameras, in every sampled image."""
    return all(
        set(_sample_cameras(path)) - {None} == {camera.other}
        for path, camera in ((visible_path, Camera.VISIBLE), (thermal_path, Camera.THERMAL))
    )


def _identify_camera_by_metadata(path: Path, read_metadata: MetadataReader) -> Camera | None:
    """Return the camera that a photo's metadata or a Skydio video's frame size identifies, or None."""
    if is_video(path) and skydio.parse_sequence_number(path.stem) is not None:
        with suppress(RecordingError):
            return Camera.THERMAL if has_thermal_aspect_ratio(VideoReader(path, Camera.THERMAL).size) else None
    return read_metadata(path).camera if is_image(path) else None


def _identify_video_camera(path: Path) -> Camera:
    try:
        return _select_majority(_sample_cameras(path), VideoReader(path, Camera.VISIBLE).size)
    except RecordingError:
        return Camera.THERMAL


def _identify_photo_cameras(paths: Sequence[Path], size: Size) -> dict[Path, Camera]:
    """Identify the camera of each of `paths`, which are photos of one `size` and format.

    All are decoded only if a sample shows both cameras. It has adjacent files, because two cameras' files alternate.
    """
    starts = range(0, len(paths), max(len(paths) // SAMPLE_COUNT, 2))
    cameras = {path: _sample_cameras(path)[0] for start in starts for path in paths[start : start + 2]}
    if set(cameras.values()) >= set(Camera):
        cameras |= {path: _sample_cameras(path)[0] for path in paths if path not in cameras}
    majority = _select_majority(cameras.values(), size)
    return {path: cameras.get(path) or majority for path in paths}


def _sample_cameras(path: Path) -> list[Camera | None]:
    """Return the camera that the colours of a photo, or of each sampled frame of a video, indicate; at least [None]."""
    with suppress(ImageError, RecordingError):
        if is_image(path):
            return [identify_camera_by_colour(ImageFile(path, Camera.VISIBLE)())]
        images = VideoReader(path, Camera.VISIBLE).sample_key_frames(SAMPLE_COUNT)
        return [identify_camera_by_colour(image) for image in images] or [None]
    return [None]


def _select_majority(cameras: Iterable[Camera | None], size: Size) -> Camera:
    """Return the most frequent of `cameras`. On a tie, return thermal only if `size` is typical of a thermal sensor."""
    counts = Counter(cameras)
    if counts[Camera.VISIBLE] != counts[Camera.THERMAL]:
        return max(Camera, key=counts.__getitem__)
    is_thermal_size = has_thermal_aspect_ratio(size) or max(size) <= MAX_SMALL_SENSOR_SIDE_PX
    return Camera.THERMAL if is_thermal_size else Camera.VISIBLE
