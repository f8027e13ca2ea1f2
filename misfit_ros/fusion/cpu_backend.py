"""The CPU fusion backend: the network runs in ONNX Runtime, and full-resolution composition in Numba kernels."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

import cv2
import numpy as np

from misfit_ros.frames import Array, get_image_size
from misfit_ros.fusion import kernels
from misfit_ros.fusion.backend import DeferredFusionOutput, FusionOutput
from misfit_ros.fusion.emphasis import Emphasis
from misfit_ros.fusion.plan import FramePlan, measure_thermal_span_px, plan_frame
from misfit_ros.fusion.sampling import pack_quads
from misfit_ros.imaging.resizing import downsample_image
from misfit_ros.imaging.warps import WarpMesh
from misfit_ros.inference.onnx_runner import OnnxRunner
from misfit_ros.inference.weights import LOOKUP_TABLE_KEY, Weights


class CpuBackend:
    """Fuses without torch, splitting the composition into one band of rows per thread."""

    device = "cpu"

    def __init__(self, weights: Weights, thread_count: int, *, defers_composition: bool = False) -> None:
        """With `defers_composition`, each output is a `DeferredFusionOutput`."""
        self.architecture, self._config = weights.architecture, weights.config
        self._defers_composition = defers_composition
        self._packed_table = (
            pack_lookup_table(weights.tensors[LOOKUP_TABLE_KEY])
            if LOOKUP_TABLE_KEY in weights.tensors
            else np.empty(0, np.uint32)
        )
        self._onnx_runner = OnnxRunner(weights, thread_count)
        self._thread_count = thread_count
        self._thread_pool = ThreadPoolExecutor(max(1, thread_count - 1), "compose")

    def fuse_pair(
        self, visible: Array, thermal: Array, mesh: WarpMesh, emphasis: Emphasis | None = None, *, tint: bool = True
    ) -> FusionOutput:
        visible, plan = _make_read_only(visible), plan_frame(get_image_size(visible), mesh, self._config)
        takes_silhouettes = self._onnx_runner.input_count == 3
        emphasis = emphasis if emphasis and takes_silhouettes else Emphasis(np.zeros_like(thermal))
        layers, parameters = [thermal, emphasis.silhouettes][: 1 + takes_silhouettes], emphasis.get_parameters()
        nodes, quads = np.ascontiguousarray(mesh.nodes.transpose(2, 0, 1)), _pack_layers(layers)
        working_nodes, working_quads = nodes, quads
        if plan.working_thermal_size != mesh.thermal_size:
            scale = np.divide(plan.working_thermal_size, mesh.thermal_size, dtype=np.float32)[:, None, None]
            working_nodes = (nodes + 0.5) * scale - 0.5
            working_quads = _pack_layers([downsample_image(layer, plan.working_thermal_size) for layer in layers])
        working_visible = _flatten_rows(_make_read_only(downsample_image(visible, plan.working_size)))
        planes, warped = kernels.make_working_images(working_visible, working_quads, working_nodes, parameters[0])
        maps, attention = self._onnx_runner(planes, *warped)
        if self.architecture == "misfit_paper":
            return FusionOutput(_blend_generated_image(visible, maps[0], mesh, plan), attention[0])

        _, top, _, height = cv2.boundingRect(emphasis.silhouettes)
        arguments = quads, nodes, plan.feather_px, maps[0], self._packed_table, parameters, (top, top + height), tint
        compose_rows = partial(self._compose_rows, arguments)
        if self._defers_composition:
            return DeferredFusionOutput(visible, attention[0], compose_rows, measure_thermal_span_px(mesh))
        return FusionOutput(compose_rows(visible, 0, len(visible)), attention[0])

    def _compose_rows(self, arguments: tuple[object, ...], visible: Array, start_row: int, stop_row: int) -> Array:
        """Return rows of the fused image. `arguments` are those of `kernels.compose_rows` from `quads` to `tint`."""
        fused = np.empty((stop_row - start_row, *visible.shape[1:]), np.uint8)
        compose_band = partial(kernels.compose_rows, _flatten_rows(_make_read_only(visible)), *arguments)
        edges = (len(fused) * band // self._thread_count for band in range(self._thread_count + 1))
        first_band, *other_bands = (
            (_flatten_rows(fused)[start:stop], start_row + start) for start, stop in pairwise(edges)
        )
        futures = [self._thread_pool.submit(compose_band, *band) for band in other_bands]
        compose_band(*first_band)
        for future in futures:
            future.result()
        return fused


def _blend_generated_image(visible: Array, generated_image: Array, mesh: WarpMesh, plan: FramePlan) -> Array:
    """Upsample the 3 x h x w output of `misfit_paper` and alpha-blend it over `visible` where thermal has coverage.

    That architecture generates the RGB image directly, so the composition kernels do not apply to it.
    """
    x, y = mesh.compute_remap_coordinates(get_image_size(visible))
    insets = x + 0.5, y + 0.5, mesh.thermal_size[0] - 0.5 - x, mesh.thermal_size[1] - 0.5 - y
    coverage = np.min([inset / feather for inset, feather in zip(insets, plan.feather_px, strict=True)], 0).clip(0, 1)
    upsampled = cv2.resize(255 * generated_image.transpose(1, 2, 0), get_image_size(visible))
    return (visible + coverage[..., None] * (upsampled - visible) + 0.5).astype(np.uint8)


def pack_lookup_table(table: Array) -> Array:
    """Pack the detail x scene x 256 x 256 uint8 table of LUT-Fuse into a flat uint32 array.

    Each word holds the four corners of one detail and scene cell, so bilinear interpolation needs one memory read.
    """
    corners = [table[:-1, :-1], table[:-1, 1:], table[1:, :-1], table[1:, 1:]]
    return np.stack(corners, axis=-1).view("<u4").reshape(-1)


def _pack_layers(layers: list[Array]) -> Array:
    """Return the `pack_quads` words of N uint8 images of one size, as N x h x w."""
    quads = np.empty((len(layers), *layers[0].shape), np.uint32)
    for layer, layer_quads in zip(layers, quads, strict=True):
        pack_quads(_make_read_only(layer), layer_quads)
    return quads


def _make_read_only(image: Array) -> Array:
    """Return a contiguous, read-only view of `image`.

    Numba recompiles a kernel for each combination of array flags, which would stall the stream.
    """
    view = np.ascontiguousarray(image).view()
    view.flags.writeable = False
    return view


def _flatten_rows(image: Array) -> Array:
    """Reshape H x W x C to H x (W * C)."""
    return image.reshape(len(image), -1)
