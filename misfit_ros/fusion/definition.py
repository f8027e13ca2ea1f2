"""The reference implementation of fusion in torch. CUDA runs it, and the CPU kernels are tested against it."""

import torch
from torch import Tensor

from misfit_ros.frames import Size
from misfit_ros.imaging.resizing import MAX_SAMPLING_STEP_PX
from misfit_ros.networks.composition import EmphasisTensors, FusionNetwork, compress_highlights


def make_working_images(
    visible: Tensor, layers: Tensor, nodes: Tensor, compression: Tensor, working_size: Size, working_thermal_size: Size
) -> list[Tensor]:
    """Downsample `visible`, compress its highlights and warp `layers` onto it, to make the network's inputs.

    `visible` is H x W x 3 uint8, `layers` is the 2 x h x w uint8 thermal image and silhouettes, and `nodes` holds the
    warp mesh's nodes. The sizes come from a `FramePlan`. Returns three tensors at `working_size`, from 0 to 1.
    """
    downsampled = downsample_image(layers[None] / 255, working_thermal_size)
    warped = _sample_bilinear(downsampled, *_interpolate_mesh(nodes, working_size), (layers.shape[2], layers.shape[1]))
    visible = downsample_image(visible.permute(2, 0, 1)[None] / 255, working_size)
    return [compress_highlights(visible, compression), *quantise_to_8_bits(warped).split(1, dim=1)]


def compose_full_image(
    network: FusionNetwork,
    visible: Tensor,
    layers: Tensor,
    nodes: Tensor,
    feather_px: Tensor,
    maps: Tensor,
    parameters: Tensor,
    tint: bool,
) -> Tensor:
    """Apply the network's `maps` to the full-resolution sources, and return the fused H x W x 3 uint8 image.

    `visible`, `layers` and `nodes` are as in `make_working_images`, and `parameters` is from `Emphasis.get_parameters`.
    Thermal coverage fades out over `feather_px` at the thermal image's left, top, right and bottom edges.
    """
    height, width = layers.shape[1:]
    x, y = _interpolate_mesh(nodes, (visible.shape[1], visible.shape[0]))
    x_coverage = torch.minimum((x + 0.5) / feather_px[0], (width - 0.5 - x) / feather_px[2])
    y_coverage = torch.minimum((y + 0.5) / feather_px[1], (height - 0.5 - y) / feather_px[3])
    warped, coverage = (
        _sample_bilinear(layers[None] / 255, x, y, (width, height)),
        torch.minimum(x_coverage, y_coverage).clamp(0, 1),
    )
    emphasis = EmphasisTensors(warped[:, 1:], *parameters.unbind())
    fused = network.compose_image(visible.permute(2, 0, 1)[None] / 255, warped[:, :1], maps, coverage, tint, emphasis)
    return (255 * fused[0] + 0.5).to(torch.uint8).permute(1, 2, 0).contiguous()


def _sample_bilinear(image: Tensor, x: Tensor, y: Tensor, size: Size) -> Tensor:
    """Sample a 1 x C x h x w `image` bilinearly at `x` and `y`, which are pixel coordinates in an image of `size`.

    `grid_sample` needs its coordinate grid in memory, whereas torch.compile fuses this into the consuming kernel.
    """
    height, width = image.shape[2:]
    left, right, x_weight = _find_neighbour_indices((x + 0.5) * (width / size[0]) - 0.5, width)
    top, bottom, y_weight = _find_neighbour_indices((y + 0.5) * (height / size[1]) - 0.5, height)
    upper, lower = (torch.lerp(image[:, :, row, left], image[:, :, row, right], x_weight) for row in (top, bottom))
    return torch.lerp(upper, lower, y_weight)


def _find_neighbour_indices(position: Tensor, length: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the index on each side of `position` along an axis of `length`, and the weight of the higher index."""
    position = position.clamp(0, length - 1)
    lower_index = position.long()
    return lower_index, (lower_index + 1).clamp(max=length - 1), position - lower_index


def downsample_image(image: Tensor, size: Size) -> Tensor:
    """Resize an N x C x H x W `image` to `size`, matching the OpenCV downsampling in `imaging.resizing`."""
    if image.shape[3] > MAX_SAMPLING_STEP_PX * size[0]:
        image = _resize_bilinear(image, (2 * size[0], 2 * size[1]))
    return _resize_bilinear(image, size)


def _resize_bilinear(image: Tensor, size: Size) -> Tensor:
    """Resize bilinearly with weights in steps of 1/256, bit-exact with OpenCV's INTER_LINEAR_EXACT.

    The networks amplify any difference between the CPU's and the GPU's inputs.
    """
    for axis, output_length in ((2, size[1]), (3, size[0])):
        input_length = image.shape[axis]
        centres = torch.arange(output_length, dtype=torch.float64, device=image.device) + 0.5
        lower_index, upper_index, exact_weight = _find_neighbour_indices(
            centres * (input_length / output_length) - 0.5, input_length
        )
        weight = ((256 * exact_weight).round() / 256).float().reshape(-1, *[1] * (3 - axis))
        lower, upper = (image.index_select(axis, index) for index in (lower_index, upper_index))
        if axis == 2:
            lower, upper = (255 * lower).round(), (255 * upper).round()
        image = lower + weight * (upper - lower)
    return (image + 0.5).floor() / 255


def quantise_to_8_bits(image: Tensor) -> Tensor:
    """Round values from 0 to 1 to the nearest multiple of 1/255, with ties rounded up as in OpenCV."""
    return (255 * image + 0.501).floor() / 255


def _interpolate_mesh(nodes: Tensor, size: Size) -> tuple[Tensor, Tensor]:
    """Interpolate mesh `nodes` into the thermal x and y coordinates of every pixel in an image of `size`.

    The outermost nodes lie on the image's edges.
    """
    (left, right, x_weight), (top, bottom, y_weight) = (
        _find_neighbour_indices(
            (torch.arange(length, device=nodes.device) + 0.5) * ((node_count - 1) / length), node_count
        )
        for length, node_count in zip(size, nodes.shape[1::-1], strict=True)
    )
    rows = (torch.lerp(plane[:, left], plane[:, right], x_weight) for plane in nodes.unbind(2))
    x, y = (torch.lerp(plane_rows[top], plane_rows[bottom], y_weight[:, None]) for plane_rows in rows)
    return x, y
