"""The torch fusion backend, in float32. It runs on CUDA, or on the CPU as the reference for the Numba kernels."""

from collections.abc import Callable
from typing import cast

import numpy as np
import torch
from torch import Tensor

from misfit_ros.frames import Array, get_image_size
from misfit_ros.fusion.backend import FusionOutput
from misfit_ros.fusion.definition import compose_full_image, make_working_images
from misfit_ros.fusion.emphasis import Emphasis
from misfit_ros.fusion.plan import FramePlan, plan_frame
from misfit_ros.imaging.warps import WarpMesh
from misfit_ros.inference.network_loader import build_network
from misfit_ros.inference.torch_runner import TensorFunction, create_torch_runner
from misfit_ros.inference.weights import Weights
from misfit_ros.networks.composition import FusionNetwork


class TorchBackend:
    """Fuses with the torch definition. On CUDA it replays a graph that is recaptured when the input sizes change."""

    def __init__(self, network: FusionNetwork, device: str, compiled: bool = False) -> None:
        """Move `network` to `device`. If `compiled`, torch.compile fuses the two full-resolution steps on first use."""
        self.device, self.architecture = device, network.architecture
        self._network = network.to(device)
        self._make_working_images = (
            torch.compile(make_working_images, dynamic=False) if compiled else make_working_images
        )
        self._compose_full_image = torch.compile(compose_full_image, dynamic=False) if compiled else compose_full_image
        self._cached_runner: tuple[object, Callable[..., list[Array]]] | None = None

    @classmethod
    def from_weights(cls, weights: Weights, device: str, compiled: bool = False) -> "TorchBackend":
        return cls(cast(FusionNetwork, build_network(weights)), device, compiled)

    def fuse_pair(
        self, visible: Array, thermal: Array, mesh: WarpMesh, emphasis: Emphasis | None = None, *, tint: bool = True
    ) -> FusionOutput:
        plan = plan_frame(get_image_size(visible), mesh, self._network.config)
        emphasis = emphasis if emphasis and self._network.emphasises_people else Emphasis(np.zeros_like(thermal))
        nodes = mesh.upsample_nodes().nodes  # a fixed mesh shape allows graph reuse
        inputs = visible, np.stack([thermal, emphasis.silhouettes]), nodes, plan.feather_px, emphasis.get_parameters()
        signature = visible.shape, thermal.shape, plan.working_thermal_size, tint
        if self._cached_runner is None or self._cached_runner[0] != signature:
            runner = create_torch_runner(self._build_tensor_function(plan, tint), self.device, inputs)
            self._cached_runner = signature, runner
        return FusionOutput(*self._cached_runner[1](*inputs))

    def _build_tensor_function(self, plan: FramePlan, tint: bool) -> TensorFunction:
        """Build the function that returns the fused H x W x 3 uint8 image and the 2 x h x w attention maps.

        It does not refer to `self`: a reference cycle would hold the graph's GPU memory until garbage collection.
        """
        network, make_inputs, compose_output = self._network, self._make_working_images, self._compose_full_image

        def fuse_tensors(
            visible: Tensor, layers: Tensor, nodes: Tensor, feather_px: Tensor, parameters: Tensor
        ) -> tuple[Tensor, Tensor]:
            working_images = make_inputs(
                visible, layers, nodes, parameters[0], plan.working_size, plan.working_thermal_size
            )
            maps, attention = network(*working_images)
            return compose_output(network, visible, layers, nodes, feather_px, maps, parameters, tint), attention[0]

        return fuse_tensors
