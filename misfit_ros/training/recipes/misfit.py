"""The `misfit` recipe: trains the default MISFIT-V generator with the shared losses and two discriminators."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from misfit_ros.networks.input_features import compute_luma
from misfit_ros.networks.misfit_v import MisfitV
from misfit_ros.training.objective import FusionBatch
from misfit_ros.training.paper_losses import PaperLoss
from misfit_ros.training.recipe import TrainingJob
from misfit_ros.training.recipes.fusion import (
    FusionRecipe,
    create_discriminator_group,
    create_gated_network,
    get_mix_sample_count,
)

PAPER_LOSS_WEIGHT = 2e-4
"""Weight of the paper's loss (Eq. 5). It is flat between the two sources, so it serves only as a regulariser."""
DISCRIMINATOR_SIDE_PX = 64


class MisfitRecipe(FusionRecipe):
    defaults = {"train.steps": 12000, "train.batch": 12, "train.learning_rate": 3e-3}  # noqa: RUF012

    def __init__(self, job: TrainingJob) -> None:
        train = job.settings.train
        network = create_gated_network(job, MisfitV, person_gate_width=train.width, attention=train.attention)
        super().__init__(job, network)
        self.paper_loss = PaperLoss(train, width=8)

    def forward(self, step: int, *samples: Tensor) -> dict[str, Tensor]:
        batch, mix_count = FusionBatch.from_samples(step, *samples), get_mix_sample_count(len(samples[0]))
        losses, fused = self.compute_shared_losses(step, batch, mix_count)
        images = batch.visible[1 : mix_count + 1], batch.thermal[1 : mix_count + 1], fused
        visible, thermal, luma = (
            functional.avg_pool2d(image, fused.shape[2] // DISCRIMINATOR_SIDE_PX) for image in images
        )
        return losses | self.paper_loss(
            visible, thermal, (visible + luma - compute_luma(visible)).clamp(0, 1), PAPER_LOSS_WEIGHT
        )

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        return [*super().get_parameter_groups(), create_discriminator_group(self.paper_loss, 2e-4)]


RECIPE = MisfitRecipe
