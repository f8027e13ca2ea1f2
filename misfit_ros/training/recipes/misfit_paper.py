"""The `misfit_paper` recipe: MISFIT-V as published, with a U-Net that outputs pixels and Eq. 5 as the only loss."""

import math
from typing import Any

import torch
from torch import Tensor

from misfit_ros.networks.constants import PAPER_IMAGE_SIZE, PAPER_UNET_DEPTH
from misfit_ros.networks.legacy import resolve_network_class
from misfit_ros.networks.misfit_v import PaperMisfitV
from misfit_ros.training.optimisers import create_muon_groups
from misfit_ros.training.paper_losses import PaperLoss
from misfit_ros.training.recipe import TrainingJob, enable_cpu_autocast
from misfit_ros.training.recipes.fusion import FusionRecipe, create_discriminator_group
from misfit_ros.training.samplers import CropSampler


class PaperRecipe(FusionRecipe):
    defaults = {"train.steps": 3000, "train.batch": 2, "train.crop_px": 256}  # noqa: RUF012
    validation_sample_count = 12

    def __init__(self, job: TrainingJob) -> None:
        train = job.settings.train
        config: dict[str, Any] = {"width": train.width, "attention": train.attention}
        if not job.checkpoint_shapes or "recipe/network.generator.visible.down.1.head.weight" in job.checkpoint_shapes:
            config |= {"depth": PAPER_UNET_DEPTH, "gated_input": train.gated_input}
        elif f"recipe/network.generator.encoder.levels.{PAPER_UNET_DEPTH}.0.weight" in job.checkpoint_shapes:
            config["depth"] = PAPER_UNET_DEPTH  # a version 2 checkpoint
        network = job.create_network(resolve_network_class(PaperMisfitV, **config), **config)
        # The full-depth U-Net halves the resolution 8 times, so it needs 256 px crops.
        crop_px = PAPER_IMAGE_SIZE[1] if network.config["depth"] == PAPER_UNET_DEPTH else train.crop_px
        super().__init__(job, network, crop_px)
        self.paper_loss = PaperLoss(train, train.width)
        self.sampler = CropSampler(self.training_frames, crop_px, PAPER_IMAGE_SIZE)
        self.samples_per_epoch = math.ceil(len(self.training_frames) * math.prod(PAPER_IMAGE_SIZE) / crop_px**2)

    def forward(self, step: int, *samples: Tensor) -> dict[str, Tensor]:
        visible, thermal = (sample.contiguous(memory_format=torch.channels_last) / 255 for sample in samples)
        with enable_cpu_autocast():
            losses: dict[str, Tensor] = self.paper_loss(visible, thermal, self.network(visible, thermal)[0])
        return losses

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        use_muon = self.network.config["depth"] == PAPER_UNET_DEPTH and not self.job.settings.train.start_from
        generator_groups = (
            create_muon_groups(self.network.named_parameters(), weight_decay=0.05)
            if use_muon
            else super().get_parameter_groups()
        )
        return [*generator_groups, create_discriminator_group(self.paper_loss, 2e-4)]

    def run_network(self, *images: Tensor) -> tuple[Tensor, Tensor]:
        """Run the network on validation images without downsampling, and return its output and attention maps."""
        outputs: tuple[Tensor, Tensor] = self.network(*images)
        return outputs


RECIPE = PaperRecipe
