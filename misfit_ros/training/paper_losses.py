"""The MISFIT-V paper's loss (Eq. 1-5) and its two discriminators. Images are N x C x H x W, 0 to 1."""

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from misfit_ros.networks.input_features import compute_luma
from misfit_ros.networks.layers import make_conv_block
from misfit_ros.training.settings import TrainSettings


class Discriminator(nn.Module):
    """A conditional PatchGAN discriminator for one camera.

    It outputs one logit per patch, which is high if `candidate` is the `source` image and low if it is a fused image.
    """

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            make_conv_block(2 * channels, width, stride=2),
            make_conv_block(width, 2 * width, stride=2),
            make_conv_block(2 * width, 4 * width, stride=2),
            nn.Conv2d(4 * width, 1, 3, padding=1),
        )

    def forward(self, source: Tensor, candidate: Tensor) -> Tensor:
        pair = torch.cat([source, candidate], dim=1).contiguous(memory_format=torch.channels_last)
        logits: Tensor = self.layers(2 * pair - 1).float()
        return logits

    def compute_discriminator_loss(self, source: Tensor, fused: Tensor) -> Tensor:
        """Compute the discriminator's binary cross-entropy (Eq. 1), with `source` as real and `fused` as fake."""
        real, fake = self(torch.cat([source, source]), torch.cat([source, fused.detach()])).chunk(2)
        return functional.softplus(-real).mean() + functional.softplus(fake).mean()

    def compute_generator_loss(self, source: Tensor, fused: Tensor) -> Tensor:
        """Compute the generator's non-saturating GAN loss for `fused`.

        The discriminator's parameters are detached, so one backward pass can train both it and the generator.
        """
        detached_parameters = {name: parameter.detach() for name, parameter in self.named_parameters()}
        return functional.softplus(-functional_call(self, detached_parameters, (source, fused))).mean()


class PaperLoss(nn.Module):
    """The MISFIT-V training loss, with one discriminator per camera. `width` is their base channel count."""

    def __init__(self, settings: TrainSettings, width: int) -> None:
        super().__init__()
        self.settings = settings
        self.visible, self.thermal = Discriminator(3, width), Discriminator(1, width)

    def forward(self, visible: Tensor, thermal: Tensor, fused: Tensor, weight: float = 1.0) -> dict[str, Tensor]:
        """Compute the adversarial, KL and L1 terms of Eq. 5, times `weight`, and the unscaled discriminator loss."""
        luma, lambdas = compute_luma(fused), self.settings
        adversarial = lambdas.lambda_visible * self.visible.compute_generator_loss(visible, fused)
        adversarial = adversarial + lambdas.lambda_thermal * self.thermal.compute_generator_loss(thermal, luma)  # Eq. 2
        kl = compute_kl_divergence(luma, thermal) + compute_kl_divergence(fused, visible)  # Eq. 3
        l1 = (fused - thermal).abs().mean() + (fused - visible).abs().mean()  # Eq. 4
        return {
            "adversarial": weight * adversarial,
            "kl": weight * lambdas.lambda_kl * kl,
            "l1": weight * lambdas.lambda_l1 * l1,
            "discriminators": self.visible.compute_discriminator_loss(visible, fused)
            + self.thermal.compute_discriminator_loss(thermal, luma),
        }


def compute_kl_divergence(first: Tensor, second: Tensor) -> Tensor:
    """Compute the batch mean of KL(first || second), normalising each image to a distribution over its pixels."""
    p, q = (functional.normalize(image.flatten(1) + 1 / 255, p=1) for image in (first, second))
    return (p * (p / q).log()).sum(1).mean()
