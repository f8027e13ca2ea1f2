"""The `Recipe` base class, which defines how one model is trained, and the types it shares with the trainer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from misfit_ros.frames import Array
from misfit_ros.inference.network_loader import NetworkT, load_network
from misfit_ros.networks.layers import Network
from misfit_ros.settings.declaration import SettingValue
from misfit_ros.training.settings import TrainingSettings


@dataclass(frozen=True)
class TrainingJob:
    """The arguments of one training run: recipe name, input paths, output directory and settings."""

    recipe: str
    inputs: tuple[Path, ...]
    output_directory: Path
    settings: TrainingSettings
    visible_topic: str | None = None
    thermal_topic: str | None = None
    checkpoint_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """Tensor shapes by name in the checkpoint being resumed, which identify its architecture. Empty for a new run."""

    def create_network(self, architecture: type[NetworkT], **config: Any) -> NetworkT:
        """Load the network named by `train.start_from` for fine-tuning, or construct `architecture(**config)`."""
        initial_weights = self.settings.train.start_from
        return load_network(initial_weights, [architecture]) if initial_weights else architecture(**config)


@dataclass(frozen=True)
class ValidationResult:
    """A network's metrics on the validation set, and a preview of its outputs."""

    metrics: dict[str, float]
    preview_image: Array
    """H x W x 3 RGB uint8 montage of validation outputs, for TensorBoard."""


def enable_cpu_autocast() -> torch.autocast:
    """Return a context manager that enables bfloat16 autocast if the CPU supports AVX-512 BF16 natively."""
    return torch.autocast("cpu", enabled=torch.cpu._is_avx512_bf16_supported())


class Recipe(nn.Module):
    """Base class that defines one model's data, losses, optimiser groups and validation.

    It holds the network and any auxiliary modules, such as discriminators. The trainer optimises every parameter that
    requires a gradient. Submodule attribute names are checkpoint keys.
    """

    defaults: ClassVar[Mapping[str, SettingValue]] = {}
    """This recipe's overrides of the declared setting defaults, keyed by dotted setting name."""
    fine_tuning_defaults: ClassVar[Mapping[str, SettingValue]] = {"train.steps": 2000, "train.learning_rate": 3e-4}
    """Overrides applied on top of `defaults` when `train.start_from` is set."""

    network: Network
    """The network that is exported to the weights file."""
    sampler: Callable[[np.random.Generator], tuple[Array, ...]]
    """Generates one training sample. It runs in data loader workers, so it must be picklable and hold no network."""
    samples_per_epoch: int

    def __init__(self, job: TrainingJob) -> None:
        super().__init__()
        self.job = job

    @classmethod
    def get_defaults(cls, overrides: Mapping[str, object]) -> dict[str, SettingValue]:
        """Return the recipe's default settings, adjusted for the settings that the user gave in `overrides`.

        `train.start_from` selects the fine-tuning defaults: fewer steps and a lower learning rate. `train.epochs` sets
        `train.steps` to 0, so that it takes precedence over the default step count.
        """
        defaults = dict(cls.defaults)
        if overrides.get("train.start_from"):
            defaults |= cls.fine_tuning_defaults
        return defaults | ({"train.steps": 0} if "train.epochs" in overrides else {})

    def forward(self, step: int, *batch: Tensor) -> dict[str, Tensor]:
        """Compute the weighted loss terms of a batch, by name. The trainer minimises their sum and logs each one."""
        raise NotImplementedError

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        """Return the optimiser's parameter groups. The gradient norm is clipped separately for each group."""
        return [{"params": list(self.network.parameters())}]

    def generate_calibration_inputs(self) -> list[Array]:
        """Generate network inputs to calibrate int8 quantisation on export. An empty list disables quantisation."""
        return []

    def validate_network(self) -> ValidationResult:
        """Evaluate `network` on the validation set. The trainer has already set eval mode and disabled gradients."""
        raise NotImplementedError

    def get_rejection_reason(self, before: dict[str, float], after: dict[str, float]) -> str:
        """Return why the fine-tuned weights should not replace the initial ones, or "" if they should.

        `before` and `after` are the validation metrics of the initial and the fine-tuned weights.
        """
        raise NotImplementedError

    def get_inconclusive_reason(self) -> str:
        """Return why the validation set cannot distinguish the fine-tuned weights from the initial ones, or ""."""
        return ""
