"""The `lut` recipe: distils a teacher into LUT-Fuse's lookup table, its scene encoder and a coarser gate."""

from typing import Any

import torch
from torch import Tensor

from misfit_ros.networks.input_features import compute_luma
from misfit_ros.networks.lut_fuse import INTENSITY_NODE_COUNT, LutFuse
from misfit_ros.training.image_losses import GREY_LEVEL
from misfit_ros.training.objective import FusionBatch, compute_fused_luma
from misfit_ros.training.optimisers import create_muon_groups
from misfit_ros.training.recipe import TrainingJob, enable_cpu_autocast
from misfit_ros.training.recipes.fusion import (
    FusionRecipe,
    create_gated_network,
    get_mix_sample_count,
    load_teacher,
    resize_to_working_size,
)

TEACHER_WEIGHT, MONOTONICITY_WEIGHT, SMOOTHNESS_WEIGHT = 0.3, 10.0, 1.0
DEVIATION_WEIGHT = 0.02
TABLE_LR_FACTOR = 0.03
LOSS_MULTIPLIERS = {"specks": 6.0}
"""Extra factors on the shared loss weights. The small, low-resolution encoder makes more errors than a teacher."""


class LutRecipe(FusionRecipe):
    defaults = {"train.steps": 3000, "train.batch": 8, "train.learning_rate": 3e-3}  # noqa: RUF012
    network: LutFuse

    def __init__(self, job: TrainingJob) -> None:
        """Create the student. A new one's gate starts as a copy of the teacher's, if their widths are equal."""
        width = job.settings.train.width
        super().__init__(job, create_gated_network(job, LutFuse, width=width, person_gate_width=width))
        gate, teacher = self.network.gate, load_teacher(job)
        if gate is not None and not self.network.emphasises_people:
            gate.requires_grad_(False)  # a version 2 network shares its teacher's gate
        elif (
            gate
            and teacher.gate
            and teacher.config.get("person_gate_width") == width
            and not job.settings.train.start_from
        ):
            gate.load_state_dict(teacher.gate.state_dict())
        self._teachers = [teacher]
        """A list keeps the teacher out of the state dict, so that a checkpoint does not depend on its architecture."""

    def forward(self, step: int, *samples: Tensor) -> dict[str, Tensor]:
        batch = FusionBatch.from_samples(step, *samples)
        mix_count, teacher = get_mix_sample_count(len(samples[0])), self._teachers[0]
        losses, fused = self.compute_shared_losses(step, batch, mix_count)
        batch, teacher = batch.take_first(mix_count), teacher.to(fused.device)
        losses |= {name: factor * losses[name] for name, factor in LOSS_MULTIPLIERS.items()}

        with enable_cpu_autocast():
            maps = teacher(*resize_to_working_size(teacher, step, *batch[:3]))[0]
        teacher_luma = compute_fused_luma(teacher, batch, maps)[0][1:]
        # Quantisation turns a deviation of 1-2 grey levels into false edges, so penalise any deviation from the
        # brighter source. The penalty saturates, which leaves large, useful deviations almost unaffected.
        deviation = (fused - torch.maximum(compute_luma(batch.visible), batch.thermal)[1:]).abs()
        losses["departure"] = DEVIATION_WEIGHT * (deviation / (deviation + 2 * GREY_LEVEL)).mean()
        return (
            losses
            | {"teacher": TEACHER_WEIGHT * (fused - teacher_luma).abs().mean()}
            | compute_table_losses(self.network)
        )

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        table = {"params": [self.network.table], "lr": TABLE_LR_FACTOR * self.job.settings.train.learning_rate}
        gate = self.network.gate
        gate_groups = (
            create_muon_groups(gate.named_parameters(), weight_decay=0.05)
            if gate and self.network.emphasises_people
            else []
        )
        return [{"params": list(self.network.scene_encoder.parameters())}, table, *gate_groups]


def compute_table_losses(network: LutFuse) -> dict[str, Tensor]:
    """Compute the lookup table's monotonicity and smoothness regularisers.

    Monotonicity penalises outputs that decrease as either input intensity increases, or that lie outside 0 to 1.
    Smoothness penalises second differences along each of the table's four axes.
    """
    entries, table = network.sample_table(INTENSITY_NODE_COUNT), network.table
    decreases = torch.stack([(-entries.diff(dim=axis)).relu().mean() for axis in (2, 3)])
    curvatures = torch.stack([table.diff(n=2, dim=axis).square().mean() for axis in range(4)])
    range_penalty = (entries - entries.clamp(0, 1)).abs().mean()  # the exported table is uint8
    return {
        "monotonicity": MONOTONICITY_WEIGHT * (decreases.sum() + range_penalty),
        "smoothness": SMOOTHNESS_WEIGHT * curvatures.sum(),
    }


RECIPE = LutRecipe
