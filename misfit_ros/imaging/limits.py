"""Image size limits, which are checked against the header before any memory is allocated."""

from misfit_ros.errors import ImageError

MAX_SIDE_PX = 16_384
MAX_PIXELS = 128_000_000
MAX_IMAGE_BYTES = 8 * MAX_PIXELS


def check_image_size(width: int, height: int) -> None:
    """Raise ImageError if the size is empty, or exceeds MAX_SIDE_PX or MAX_PIXELS."""
    if width < 1 or height < 1:
        raise ImageError(f"the image is empty: {width}x{height}")
    if max(width, height) > MAX_SIDE_PX or width * height > MAX_PIXELS:
        raise ImageError(
            f"the image is {width}x{height}; the limit is {MAX_SIDE_PX} a side and {MAX_PIXELS // 10**6} megapixels"
        )
