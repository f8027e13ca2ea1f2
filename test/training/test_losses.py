"""Tests of the fusion training losses."""

import math

import cv2
import numpy as np
import pytest
import torch

from misfit_ros.evaluation.metrics import compute_qabf, compute_vif
from misfit_ros.networks.lut_fuse import LutFuse
from misfit_ros.training.image_losses import compute_halo_penalty, compute_soft_qabf, compute_soft_vif
from misfit_ros.training.paper_losses import PaperLoss, compute_kl_divergence
from misfit_ros.training.recipes.lut import compute_table_losses
from misfit_ros.training.settings import TrainSettings


def test_kl_divergence_normalises_images_to_distributions():
    first, second = torch.tensor([[0.5, 0.5]]) - 1 / 255, torch.tensor([[0.25, 0.75]]) - 1 / 255
    assert compute_kl_divergence(first, second) == pytest.approx(0.5 * math.log(2) + 0.5 * math.log(2 / 3), rel=1e-4)
    assert compute_kl_divergence(first, first / 3) == pytest.approx(0, abs=1e-6)


def test_paper_loss_matches_equation_5_with_zero_discriminator_logits():
    loss = PaperLoss(TrainSettings(lambda_thermal=2), width=4)
    for parameter in loss.parameters():
        parameter.data.zero_()
    visible, thermal, fused = (
        torch.full((2, channel_count, 16, 16), level) for channel_count, level in ((3, 0.2), (1, 0.9), (3, 0.1))
    )
    terms = {name: term.item() for name, term in loss(visible, thermal, fused).items()}
    expected = {"adversarial": 3 * math.log(2), "kl": 0, "l1": 100 * (0.1 + 0.8), "discriminators": 4 * math.log(2)}
    assert terms == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("term", "trains_generator"), [("adversarial", True), ("discriminators", False)])
def test_generator_and_discriminators_get_gradients_only_from_their_own_loss(term, trains_generator):
    loss, fused = PaperLoss(TrainSettings(), width=4), torch.rand(2, 3, 16, 16, requires_grad=True)
    loss(torch.rand(2, 3, 16, 16), torch.rand(2, 1, 16, 16), fused)[term].backward()
    assert (fused.grad is not None) == trains_generator
    assert all((parameter.grad is None) == trains_generator for parameter in loss.parameters())


@pytest.mark.parametrize("visible_weight", [0.1, 0.5, 1.0])
def test_soft_qabf_and_vif_approximate_reference_metrics(visible_weight):
    rng = np.random.default_rng(0)
    visible, thermal = (cv2.resize(rng.uniform(0, 255, (24, 24)), (192, 192)).astype(np.uint8) for _ in range(2))
    images = visible, thermal, cv2.addWeighted(visible, visible_weight, thermal, 1 - visible_weight, 0)
    tensors = [torch.from_numpy(image)[None, None] / 255 for image in images]
    assert compute_soft_qabf(*tensors).item() == pytest.approx(compute_qabf(*images), abs=0.06)
    assert compute_soft_vif(*tensors).item() == pytest.approx(
        compute_vif(visible, images[2]) + compute_vif(thermal, images[2]), abs=0.1
    )


def test_halo_penalty_detects_dark_rim_absent_from_both_sources():
    visible, thermal = torch.full((1, 1, 64, 64), 0.5), torch.zeros(1, 1, 64, 64)
    thermal[..., 24:40, 24:40] = 0.4
    fused_with_halo = visible + thermal
    fused_with_halo[..., 16:48, 16:48] -= 0.1
    assert compute_halo_penalty(visible, thermal, visible + thermal) == pytest.approx(0, abs=1e-6)
    assert compute_halo_penalty(visible, thermal, fused_with_halo) > 0.05


def test_monotonicity_loss_penalises_table_that_decreases_with_thermal_intensity():
    network = LutFuse()
    assert compute_table_losses(network)["monotonicity"].item() == pytest.approx(0, abs=1e-6)
    network.table.data -= 0.5 * torch.linspace(0, 1, 17)
    assert compute_table_losses(network)["monotonicity"] > 0.05
