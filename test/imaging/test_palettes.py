import cv2
import numpy as np
import pytest

from misfit_ros.errors import ImageError
from misfit_ros.frames import Camera
from misfit_ros.imaging.encodings import decode_file
from misfit_ros.imaging.palettes import remove_palette
from misfit_ros.recordings.flight import Flight
from misfit_ros.recordings.photos.image_file import ImageFile

INTENSITY = cv2.normalize(Flight(thermal_size=(640, 512)).thermal(3), None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
PALETTES = {
    "hot iron": [(15, 15, 15), (40, 120, 120), (215, 225, 25), (235, 130, 10), (225, 10, 10)],
    "arctic": [(10, 10, 150), (15, 100, 235), (60, 225, 225), (95, 100, 100), (230, 110, 10), (235, 225, 120)],
    "red heat": [(0, 0, 0), (170, 20, 30), (235, 120, 10), (245, 220, 40), (255, 255, 255)],
    "green": [(0, 10, 0), (20, 160, 30), (200, 255, 200)],
    "tint": [(0, 0, 0), (70, 70, 70), (140, 140, 140), (200, 200, 200), (230, 150, 150), (180, 60, 60)],
    "isotherm": [*((level,) * 3 for level in range(0, 190, 10)), *np.linspace((200, 0, 0), (255, 130, 0), 7)],
}


def compute_rank_correlation(first, second):
    """Return Spearman's rank correlation between every fifth pixel of two images."""
    return np.corrcoef(*(image.ravel()[::5].argsort().argsort() for image in (first, second)))[0, 1]


@pytest.mark.parametrize("name", PALETTES)
def test_decode_recovers_intensity_order_from_compressed_palette_image(name):
    knots = np.array(PALETTES[name], float)
    bgr = np.dstack([np.interp(INTENSITY, np.linspace(0, 255, len(knots)), channel) for channel in knots.T[::-1]])
    decoded = decode_file(
        cv2.imencode(".jpg", bgr.astype(np.uint8), [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes(), Camera.THERMAL
    )
    assert compute_rank_correlation(decoded, INTENSITY) > 0.95
    assert np.median(decoded[INTENSITY > 220]) > np.percentile(decoded[INTENSITY < 150], 99.9)


def test_remove_palette_rejects_random_colours():
    patches = np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8)
    with pytest.raises(ImageError, match="no known thermal palette"):
        remove_palette(cv2.resize(patches, (640, 480), interpolation=cv2.INTER_NEAREST), print)


def test_decoded_real_palettes_correlate_with_embedded_raw_data(data):
    for path in [*(data / "camera_files").glob("dji/*"), *(data / "camera_files").glob("flir/DJI*")]:
        raw, decoded = ImageFile(path, Camera.THERMAL)(), decode_file(path.read_bytes(), Camera.THERMAL)
        assert (
            compute_rank_correlation(cv2.resize(decoded, raw.shape[::-1], interpolation=cv2.INTER_AREA), raw) > 0.9
        ), path
