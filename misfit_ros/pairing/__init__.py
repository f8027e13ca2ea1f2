"""Time synchronisation of visible and thermal frames into pairs."""

from misfit_ros.pairing.pairer import DropReason, Pairer

__all__ = ["DropReason", "Pairer"]
