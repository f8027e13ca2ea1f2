"""A person detector that averages several others, whose errors differ."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from misfit_ros.networks.constants import DETECTOR_SIZE_MULTIPLE_PX
from misfit_ros.networks.detectors import FpnDetector
from misfit_ros.networks.layers import Network
from misfit_ros.networks.mobilenet import MobileNetDetector

MEMBER_CLASSES: dict[str, type[Network]] = {each.architecture: each for each in (FpnDetector, MobileNetDetector)}


class DetectorEnsemble(Network):
    """The weighted mean of its members' logits and boxes."""

    architecture = "detector_ensemble"
    input_channels = (1,)
    size_multiple_px = DETECTOR_SIZE_MULTIPLE_PX

    def __init__(self, members: Sequence[Mapping[str, Any]]) -> None:
        """Each of `members` has an `architecture`, its `config`, and a relative `weight`."""
        super().__init__(members=list(members))
        self.members = nn.ModuleList(MEMBER_CLASSES[each["architecture"]](**each["config"]) for each in members)
        weights = torch.tensor([float(each["weight"]) for each in members])
        self.member_weights = nn.Parameter((weights / weights.sum()).view(-1, 1, 1, 1, 1), requires_grad=False)

    def forward(self, grey: Tensor) -> Tensor:
        """Map images to predictions, in the format of `FpnDetector.forward`."""
        return (self.member_weights * torch.stack([member(grey) for member in self.members])).sum(dim=0)
