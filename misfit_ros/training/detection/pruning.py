"""Structured channel pruning, which initialises a narrow detector from a wider, trained one."""

import torch
from torch import Tensor, nn

from misfit_ros.networks.detectors import FpnDetector

PRUNED_WIDTH_MULTIPLIERS = 1, 3, 4, 6
"""The finest strides lose the most channels, because their convolutions take most of the run time."""


def prune_detector(teacher: FpnDetector, width: int) -> FpnDetector:
    """Return a detector of `width` and PRUNED_WIDTH_MULTIPLIERS with the most important channels of `teacher`.

    The width of `teacher` must be at least `width`.

    A channel's importance is the norm of the normalised kernels that read it. Layers that residual or lateral
    connections join share one feature space, and so keep the same channels.
    """
    student, spaces = FpnDetector(width, PRUNED_WIDTH_MULTIPLIERS), _get_feature_spaces(teacher)
    importance: dict[str, Tensor] = {}
    for convolution, (input_space, _) in spaces.items():
        kernel = teacher.get_submodule(convolution).get_parameter("weight").detach()
        channel_norms = (kernel / kernel.flatten(1).norm(dim=1)[:, None, None, None]).square().sum(dim=(0, 2, 3))
        importance[input_space] = importance.get(input_space, torch.zeros(())) + channel_norms / channel_norms.mean()

    def select_channels(space: str, count: int) -> Tensor:
        return importance[space].topk(count).indices.sort().values if space in importance else torch.arange(count)

    teacher_state, state = teacher.state_dict(), student.state_dict()
    for convolution, (input_space, output_space) in spaces.items():
        output_count, input_count = state[f"{convolution}.weight"].shape[:2]
        outputs, inputs = select_channels(output_space, output_count), select_channels(input_space, input_count)
        block = convolution.removesuffix(".0")
        for name, tensor in teacher_state.items():
            if name.startswith(f"{block}.") and tensor.ndim:
                state[name] = tensor[outputs][:, inputs] if tensor.ndim > 1 else tensor[outputs]
    student.load_state_dict(state)
    return student


def _get_feature_spaces(network: FpnDetector) -> dict[str, tuple[str, str]]:
    """Map each convolution's name to labels of the feature spaces that it reads and writes."""
    transitions = {
        "fine.0.0": "stride 4",
        "fine.2.0": "stride 8",
        "middle.0.0": "stride 16",
        "coarse.0.0": "stride 32",
        "coarse.3.0": "stride 16",
        "merge.1.0": "stride 8",
        "decide.1.0": "head input",
        "head": "output",
    }
    spaces, current = {}, "image"
    for name, module in network.named_modules():
        if isinstance(module, nn.Conv2d):
            spaces[name] = current, (current := transitions.get(name, current))
    return spaces
