"""Builds torch networks from weights files."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeVar, cast

import torch
from torch import Tensor

from misfit_ros.errors import WeightsError
from misfit_ros.frames import Array
from misfit_ros.inference.weights import EXPORTED_PREFIX, Weights, read_weights
from misfit_ros.networks.composition import FusionNetwork
from misfit_ros.networks.detectors import FpnDetector
from misfit_ros.networks.ensemble import DetectorEnsemble
from misfit_ros.networks.layers import Network
from misfit_ros.networks.legacy import LegacyDetector, resolve_network_class
from misfit_ros.networks.lut_fuse import LutFuse
from misfit_ros.networks.misfit_v import MisfitV, PaperMisfitV
from misfit_ros.networks.mm_net import MMNet
from misfit_ros.networks.mobilenet import MobileNetDetector

NetworkT = TypeVar("NetworkT", bound=Network)
FUSION_NETWORKS: tuple[type[FusionNetwork], ...] = (MisfitV, PaperMisfitV, MMNet, LutFuse)
DETECTOR_NETWORKS: tuple[type[Network], ...] = (FpnDetector, MobileNetDetector, DetectorEnsemble, LegacyDetector)


def load_network(name_or_path: str | Path, network_classes: Iterable[type[NetworkT]]) -> NetworkT:
    """Load a shipped model or a weights file in eval mode. Its architecture must be one of `network_classes`."""
    architectures = [network_class.architecture for network_class in network_classes]
    return cast(NetworkT, build_network(read_weights(name_or_path, architectures)))


def load_fusion_network(name_or_path: str | Path) -> FusionNetwork:
    return load_network(name_or_path, FUSION_NETWORKS)


def build_network(weights: Weights) -> Network:
    """Build the float32 network that `weights` describes, on the CPU and in eval mode."""
    network_class = next(
        network_class
        for network_class in (*FUSION_NETWORKS, *DETECTOR_NETWORKS)
        if network_class.architecture == weights.architecture
    )
    state_dict = {
        name: torch.tensor(array) for name, array in weights.tensors.items() if not name.startswith(EXPORTED_PREFIX)
    }
    try:
        with torch.device("meta"):  # a corrupt config must not control how much memory is allocated
            network = resolve_network_class(network_class, **weights.config)(**weights.config)
        network.load_state_dict(state_dict, assign=True)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise WeightsError(
            f"{weights.path} does not match the {weights.architecture} architecture that it names: {error}"
        ) from error
    return network.float().eval()


def convert_to_arrays(tensors: Mapping[str, Tensor]) -> dict[str, Array]:
    """Copy each tensor to a contiguous NumPy array."""
    return {name: tensor.detach().cpu().contiguous().numpy().copy() for name, tensor in tensors.items()}
