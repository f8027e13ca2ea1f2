"""The interface that all fusion backends implement, and its output type."""

from collections.abc import Callable
from functools import cached_property
from typing import Protocol

from misfit_ros.frames import Array, Size, get_image_size
from misfit_ros.fusion.emphasis import Emphasis
from misfit_ros.imaging.resizing import resize_image
from misfit_ros.imaging.warps import WarpMesh

RowComposer = Callable[[Array, int, int], Array]
"""Takes the visible image at any resolution, a start row and a stop row, and returns those rows of the fused image."""


class FusionOutput:
    """The fused image and the attention maps for one visible and thermal pair."""

    def __init__(self, image: Array, attention: Array) -> None:
        self._image, self.attention = image, attention
        """The visible and thermal attention maps: 2 x h x w, 0 to 1, covering the visible image's field of view."""

    @property
    def image(self) -> Array:
        """The fused image: H x W x 3 RGB uint8, the same size as the visible image."""
        return self._image

    def get_rows(self, start_row: int, stop_row: int) -> Array:
        """Return `image[start_row:stop_row]`, for rows that lie inside the image."""
        return self.image[start_row:stop_row]

    def render_at_size(self, size: Size) -> Array:
        """Return the fused image at `size`, as a new array."""
        return resize_image(self.image, size)


class DeferredFusionOutput(FusionOutput):
    """A `FusionOutput` that composes only the rows or the resolution that are read. `visible` must stay unchanged."""

    def __init__(self, visible: Array, attention: Array, compose_rows: RowComposer, min_width_px: float) -> None:
        """Composing below `min_width_px` would skip thermal pixels, so a narrower image is resized from `image`."""
        self.attention, self._visible = attention, visible
        self._compose_rows, self._min_width_px = compose_rows, min_width_px

    @cached_property
    def image(self) -> Array:
        return self.get_rows(0, len(self._visible))

    def get_rows(self, start_row: int, stop_row: int) -> Array:
        return self._compose_rows(self._visible, start_row, stop_row)

    def render_at_size(self, size: Size) -> Array:
        if not self._min_width_px <= size[0] <= self._visible.shape[1]:
            return super().render_at_size(size)
        is_full_size = size == get_image_size(self._visible)
        return self._compose_rows(self._visible if is_full_size else resize_image(self._visible, size), 0, size[1])


class FusionBackend(Protocol):
    """Runs one fusion network on full-resolution image pairs."""

    architecture: str

    @property
    def device(self) -> str:
        """The device in use: `cpu` or `cuda`."""

    def fuse_pair(
        self, visible: Array, thermal: Array, mesh: WarpMesh, emphasis: Emphasis | None = None, *, tint: bool = True
    ) -> FusionOutput:
        """Fuse an H x W x 3 RGB uint8 image with an h x w uint8 thermal image.

        `mesh` maps visible pixels to thermal pixels. Without `emphasis`, nobody is brightened and highlights are not
        compressed. `tint` enables the orange tint on heat that luma cannot show.
        """
