"""An optimiser that combines Adam with Muon (Jordan et al., 2024), selected per parameter group."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.95
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)


class MuonAdam(torch.optim.Adam):
    """Applies Muon to parameter groups that set `orthogonal`, and Adam to all others.

    Muon steps along the orthogonalised Nesterov momentum, which makes small CNNs converge faster.
    """

    def __init__(self, groups: list[dict[str, Any]], learning_rate: float) -> None:
        # With fused=None, torch uses its batched foreach kernels on a GPU; False would launch kernels per parameter.
        uses_muon = any(group.get("orthogonal") for group in groups)
        super().__init__(groups, learning_rate, fused=None if uses_muon else True)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for kernel in group["params"] if group.get("orthogonal") else ():
                self.state[kernel].setdefault("step", torch.zeros(()))  # required by Adam's load_state_dict
                momentum = self.state[kernel].setdefault("momentum", torch.zeros_like(kernel))
                momentum.lerp_(kernel.grad, 1 - MOMENTUM)
                direction = _orthogonalize_matrix(kernel.grad.lerp(momentum, MOMENTUM).flatten(1))
                kernel.mul_(1 - group["lr"] * group["weight_decay"])
                # Scale the update to match the RMS magnitude of an Adam update.
                kernel.sub_(direction.reshape(kernel.shape), alpha=group["lr"] * 0.2 * max(direction.shape) ** 0.5)
                kernel.grad = None  # Adam skips parameters without a gradient
        super().step()


def create_muon_groups(named_parameters: Iterable[tuple[str, Tensor]], weight_decay: float) -> list[dict[str, Any]]:
    """Split parameters into a Muon group (hidden-layer kernels) and an Adam group (1-D parameters and heads).

    `weight_decay` applies to the Muon group only.
    """
    muon_parameters: list[Tensor] = []
    adam_parameters: list[Tensor] = []
    for name, parameter in named_parameters:
        (muon_parameters if parameter.ndim > 1 and "head" not in name.split(".") else adam_parameters).append(parameter)
    return [{"params": muon_parameters, "weight_decay": weight_decay, "orthogonal": True}, {"params": adam_parameters}]


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Approximately orthogonalise `matrix` with four Newton-Schulz iterations, moving its singular values near 1."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalize_matrix(matrix.T).T
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(4):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix
