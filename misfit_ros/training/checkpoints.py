"""Training checkpoints: the complete state of a run in a safetensors file that is replaced atomically."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from misfit_ros.errors import WeightsError
from misfit_ros.inference.network_loader import convert_to_arrays
from misfit_ros.inference.weights import read_tensors, write_tensors


@dataclass(frozen=True)
class Checkpoint:
    """The state needed to resume a run: completed step count, job description, module and optimiser tensors."""

    step: int
    finished: bool
    job: dict[str, Any]
    """The recipe, input names and settings that determine the result. A job that differs cannot resume from it."""
    scaler: dict[str, Any]
    """The state dict of the mixed-precision `GradScaler`."""
    tensors: dict[str, Tensor] = field(repr=False)
    """The recipe's state dict under `recipe/<name>`, and the optimiser's state under `adam/<parameter>/<key>`."""

    @classmethod
    def from_training_state(
        cls,
        step: int,
        finished: bool,
        job: dict[str, Any],
        scaler: dict[str, Any],
        recipe: nn.Module,
        optimiser: Optimizer,
    ) -> "Checkpoint":
        tensors = {f"recipe/{name}": tensor for name, tensor in recipe.state_dict().items()}
        for name, parameter in recipe.named_parameters():
            tensors |= {f"adam/{name}/{key}": value for key, value in optimiser.state.get(parameter, {}).items()}
        return cls(step, finished, job, scaler, tensors)

    def restore_state(self, recipe: nn.Module, optimiser: Optimizer) -> None:
        """Load the stored tensors into `recipe` and `optimiser`. Raises WeightsError if they do not match `recipe`."""
        names = {parameter: name for name, parameter in recipe.named_parameters()}
        optimised_parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
        optimiser_state = {
            # Fused Adam ignores strides, so each moment must have the same memory layout as its parameter.
            index: {
                key: value if key == "step" else torch.empty_like(parameter).copy_(value)
                for key, value in self._select_tensors(f"adam/{names[parameter]}/").items()
            }
            for index, parameter in enumerate(optimised_parameters)
        }
        try:
            # Version 2 checkpoints of `lut` also hold its frozen teacher.
            state = {
                name: tensor
                for name, tensor in self._select_tensors("recipe/").items()
                if not name.startswith("teacher.")
            }
            recipe.load_state_dict(state)
        except RuntimeError as error:
            raise WeightsError(f"the checkpoint's tensors do not match this recipe: {error}") from error
        optimiser.load_state_dict(optimiser.state_dict() | {"state": optimiser_state})

    def _select_tensors(self, prefix: str) -> dict[str, Tensor]:
        """Return the tensors whose names start with `prefix`, with the prefix removed."""
        return {name.removeprefix(prefix): tensor for name, tensor in self.tensors.items() if name.startswith(prefix)}

    def save_file(self, path: Path) -> None:
        metadata = {"step": self.step, "finished": self.finished, "job": self.job, "scaler": self.scaler}
        write_tensors(path, "checkpoint", convert_to_arrays(self.tensors), metadata)

    @classmethod
    def from_file(cls, path: Path) -> "Checkpoint":
        arrays, metadata = read_tensors(path, "checkpoint")
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        try:
            step, finished = int(metadata["step"]), bool(metadata["finished"])
            return cls(step, finished, dict(metadata["job"]), dict(metadata["scaler"]), tensors)
        except (KeyError, TypeError, ValueError) as error:
            raise WeightsError(f"{path} is a damaged checkpoint ({error!r})") from error
