"""The architectures of older weights files, and the rule that selects one for a stored config."""

from typing import TypeVar, cast

from misfit_ros.networks.layers import Network
from misfit_ros.networks.legacy.version_1 import (
    LEGACY_UNET_DEPTH,
    LegacyDetector,
    LegacyLutFuse,
    LegacyMisfitV,
    LegacyMMNet,
    LegacyPaperMisfitV,
)
from misfit_ros.networks.legacy.version_2 import StridedPaperMisfitV, TintingLutFuse, TintingMisfitV, TintingMMNet
from misfit_ros.networks.lut_fuse import LutFuse
from misfit_ros.networks.misfit_v import MisfitV, PaperMisfitV
from misfit_ros.networks.mm_net import MMNet

__all__ = ["LegacyDetector", "resolve_network_class"]
NetworkT = TypeVar("NetworkT", bound=Network)
_OLDER_CLASSES: dict[type[Network], tuple[type[Network], type[Network]]] = {
    MisfitV: (LegacyMisfitV, TintingMisfitV),
    MMNet: (LegacyMMNet, TintingMMNet),
    LutFuse: (LegacyLutFuse, TintingLutFuse),
}


def resolve_network_class(
    network_class: type[NetworkT],
    /,
    person_gate_width: int = 0,
    gate_width: int = 0,
    depth: int = LEGACY_UNET_DEPTH,
    gated_input: str = "",
    **_: object,
) -> type[NetworkT]:
    """Return the older variant of `network_class` if the config describes one, and otherwise `network_class`.

    Pass the config as keyword arguments. Version 2 configs have no `person_gate_width` or `gated_input`, and version 1
    configs have no `gate_width` or `depth` either.
    """
    if network_class is PaperMisfitV and not gated_input:
        return cast(type[NetworkT], LegacyPaperMisfitV if depth == LEGACY_UNET_DEPTH else StridedPaperMisfitV)
    if person_gate_width or network_class not in _OLDER_CLASSES:
        return network_class
    return cast(type[NetworkT], _OLDER_CLASSES[network_class][bool(gate_width)])
