"""The base class and helpers of the fusion recipes: data, gate construction, shared losses and validation."""

import math
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from misfit_ros.errors import SettingsError
from misfit_ros.imaging.resizing import MAX_SAMPLING_STEP_PX
from misfit_ros.inference.network_loader import load_fusion_network
from misfit_ros.networks.composition import FusionNetwork, resize_to_match
from misfit_ros.networks.constants import TINT_SLOPE
from misfit_ros.networks.heat_gate import GateOutput
from misfit_ros.networks.input_features import InputFeatures, compute_input_features, compute_luma
from misfit_ros.networks.legacy import resolve_network_class
from misfit_ros.training.cache import cache_recordings
from misfit_ros.training.frame_sets import split_recordings
from misfit_ros.training.image_losses import GREY_LEVEL, compute_halo_penalty, compute_soft_qabf, compute_soft_vif
from misfit_ros.training.objective import TINT_PER_LUMA, FusionBatch, compute_gate_losses, compute_mix_losses
from misfit_ros.training.optimisers import create_muon_groups
from misfit_ros.training.recipe import Recipe, TrainingJob, ValidationResult, enable_cpu_autocast
from misfit_ros.training.samplers import AugmentedSampler

PREVIEW_SAMPLE_COUNT = 6
NOMINAL_FRAME_AREA_PX = 640 * 480
"""Frame area assumed when converting a frame count into the number of crops per epoch."""
TINT_THRESHOLD = 15 / 255
"""Minimum change in an RGB channel, on the 0 to 1 scale, at which validation counts a pixel as tinted."""
WORKING_SCALES = (0.5, 0.33, 0.5, 0.42, 0.5, 0.33, 0.42, 0.67)
"""Ratios of the network's input size to the crop size, cycled by step to simulate different camera resolutions."""
GATE_SAMPLES_PER_MIX_SAMPLE = 4
HIDDEN_TINTED_METRIC, VISIBLE_TINTED_METRIC = "planted heat marked", "plain people tinted"
FusionNetworkT = TypeVar("FusionNetworkT", bound=FusionNetwork)


class FusionRecipe(Recipe):
    """Base recipe that trains a fusion network on unlabelled recordings."""

    network: FusionNetwork
    validation_sample_count = 128

    def __init__(self, job: TrainingJob, network: FusionNetwork, crop_px: int = 0) -> None:
        """Cache and split the job's recordings. A non-zero `crop_px` overrides `train.crop_px`."""
        super().__init__(job)
        crop_px = crop_px or job.settings.train.crop_px
        if crop_px % 32:
            raise SettingsError(f"train.crop_px must be a multiple of 32, got {crop_px}")
        self.network = network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.training_frames, validation_frames = split_recordings(cache_recordings(job), job.settings.train)
        self.sampler = AugmentedSampler(self.training_frames, crop_px)
        self.validation_sampler = AugmentedSampler(validation_frames, crop_px)
        self.samples_per_epoch = math.ceil(len(self.training_frames) * NOMINAL_FRAME_AREA_PX / crop_px**2)

    def compute_shared_losses(
        self, step: int, batch: FusionBatch, mix_sample_count: int
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Compute the gate and mix losses, and return them with the fused luma.

        The gate losses use the whole batch and are omitted if the gate is frozen. The more expensive mix losses, and
        the returned luma, cover only the first `mix_sample_count` samples.
        """
        visible, thermal, silhouettes = resize_to_working_size(self.network, step, *batch[:3])
        gate, mix_slice = self.network.gate, slice(mix_sample_count + 1)
        with enable_cpu_autocast():
            if gate is None:
                maps = self.network(visible, thermal)[0]
                threshold = maps[:, 3:]
                gate_maps, passthrough = torch.cat([threshold, 0 * threshold, 0 * threshold + TINT_SLOPE], dim=1), None
            else:
                features = compute_input_features(compute_luma(visible), thermal)
                gate_output = gate(features, visible, silhouettes)
                gate_maps, passthrough = gate_output.stack_thermal_maps(), gate_output.visible_weight
                gate_output = GateOutput(*(tensor[mix_slice] for tensor in gate_output))
                features = InputFeatures(*(tensor[mix_slice] for tensor in features))
                # A visible weight of 0 trains the mix everywhere, even where the gate selects the visible image.
                mix = self.network.blend_towards_visible(
                    self.network.predict_gated_mix(gate_output, features, thermal[mix_slice]),
                    0 * gate_output.visible_weight,
                )
                maps = torch.cat([mix, gate_output.stack_thermal_maps()], dim=1)
        strictness = self.job.settings.train.strictness
        with torch.autocast(gate_maps.device.type, enabled=False):  # half precision cannot resolve a faint tint
            gate_losses = (
                compute_gate_losses(batch, gate_maps, passthrough, strictness, tints=not self.network.emphasises_people)
                if gate_maps.requires_grad
                else {}
            )
        mix_losses, fused = compute_mix_losses(self.network, batch.take_first(mix_sample_count), maps[mix_slice])
        return gate_losses | mix_losses, fused

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        """Return separate Muon and Adam groups for the gate and the mix, so their gradients are clipped separately.

        Careful fine-tuning, and a network without a gate, use a single Adam group.
        """
        train = self.job.settings.train
        if self.network.gate is None or (train.start_from and train.careful):
            return [{"params": [parameter for parameter in self.network.parameters() if parameter.requires_grad]}]
        trainable = [
            (name, parameter) for name, parameter in self.network.named_parameters() if parameter.requires_grad
        ]
        partitions = (
            [pair for pair in trainable if pair[0].startswith("gate.") == in_gate] for in_gate in (True, False)
        )
        return [
            group for partition in partitions if partition for group in create_muon_groups(partition, weight_decay=0.05)
        ]

    def validate_network(self) -> ValidationResult:
        """Compute the fusion metrics on a fixed set of augmented validation samples.

        The preview has one column per sample, and rows for the visible, thermal and fused images and attention maps.
        """
        rng = np.random.default_rng(0)
        columns = zip(*(self.validation_sampler(rng) for _ in range(self.validation_sample_count)), strict=True)
        device = next(self.network.parameters()).device
        batch = FusionBatch.from_samples(0, *(torch.from_numpy(np.stack(column)).to(device) for column in columns))
        visible, thermal, silhouettes = (image[1:] for image in batch[:3])
        fused, tint, attention = self._fuse_images(visible, thermal, silhouettes)
        fused_without_targets = self._fuse_images(visible, thermal - batch.required_contrast, silhouettes)[0]
        tinted_mask, grey_images = tint > TINT_THRESHOLD, (compute_luma(visible), thermal, compute_luma(fused))
        preserved_contrast = (
            (grey_images[2] - compute_luma(fused_without_targets)) / batch.required_contrast.clamp(min=GREY_LEVEL)
        ).clamp(0, 1)
        metrics = {
            "edges kept": compute_soft_qabf(*grey_images).mean(),
            "information kept": compute_soft_vif(*grey_images).mean(),
            "halo": 255 * compute_halo_penalty(*grey_images).mean(),
            HIDDEN_TINTED_METRIC: _compute_weighted_mean(tinted_mask, batch.hidden_weights * (batch.required_tint > 0)),
            "planted brightness kept": _compute_weighted_mean(
                preserved_contrast, batch.hidden_weights * (batch.required_tint > 0)
            ),
            VISIBLE_TINTED_METRIC: _compute_weighted_mean(
                tint > batch.required_tint + TINT_THRESHOLD, batch.visible_weights
            ),
            "other area tinted": _compute_weighted_mean(tinted_mask, batch.background_weights),
        }
        rows = [visible, thermal, fused, *resize_to_match(attention, visible).split(1, dim=1)]
        montage = torch.cat([torch.cat(list(row[:PREVIEW_SAMPLE_COUNT].expand(-1, 3, -1, -1)), 2) for row in rows], 1)
        preview_image = (255 * montage).round().byte().permute(1, 2, 0).cpu().numpy()
        return ValidationResult({name: float(value) for name, value in metrics.items()}, preview_image)

    def get_rejection_reason(self, before: dict[str, float], after: dict[str, float]) -> str:
        if after[HIDDEN_TINTED_METRIC] < before[HIDDEN_TINTED_METRIC] - 0.02:
            return "they mark less of the heat that only thermal sees"
        if after[VISIBLE_TINTED_METRIC] > before[VISIBLE_TINTED_METRIC] + 0.05:
            return "they recolour more people who are in plain view"
        gain = sum(after[name] - before[name] for name in ("edges kept", "information kept"))
        return "" if gain > 0 else "they keep no more of your held-out images' detail"

    def run_network(self, *images: Tensor) -> tuple[Tensor, Tensor]:
        """Run the network on validation images at its working size, and return its output and attention maps."""
        outputs: tuple[Tensor, Tensor] = self.network(*resize_to_working_size(self.network, 0, *images))
        return outputs

    def _fuse_images(self, visible: Tensor, thermal: Tensor, silhouettes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the fused RGB images without person emphasis, the strength of their cue, and the attention maps.

        The cue is the tint of an older network, and otherwise the thermal-only luma on the same scale.
        """
        maps, attention = self.run_network(visible, thermal, silhouettes)
        if self.network.emphasises_people:
            _, thermal_only = self.network.add_thermal_only(
                compute_luma(visible), thermal, resize_to_match(maps, visible)
            )
            return self.network.compose_image(visible, thermal, maps), TINT_PER_LUMA * thermal_only, attention
        fused, untinted = (self.network.compose_image(visible, thermal, maps, tint=tint) for tint in (True, False))
        return fused, (fused - untinted).abs().amax(1, keepdim=True), attention


def create_gated_network(job: TrainingJob, architecture: type[FusionNetworkT], **config: Any) -> FusionNetworkT:
    """Load the network to fine-tune or construct a new one, in the older form that a resumed checkpoint may have.

    Version 1 checkpoints have no gate, and version 2 checkpoints have a `TintGate`.
    """
    if job.checkpoint_shapes and "recipe/network.gate.skip.weight" not in job.checkpoint_shapes:
        gate_width = job.checkpoint_shapes.get("recipe/network.gate.head.weight", (0, 0))[1]
        del config["person_gate_width"]
        config |= {"width": job.settings.train.width, "gate_width": gate_width}
    return job.create_network(resolve_network_class(architecture, **config), **config)


def get_mix_sample_count(batch_size: int) -> int:
    """Return how many samples of a batch the mix losses use. The gate needs more samples, which cost less."""
    return max(batch_size // GATE_SAMPLES_PER_MIX_SAMPLE, 2)


def load_teacher(job: TrainingJob) -> FusionNetwork:
    """Load the frozen network that `train.teacher` names. Raises SettingsError if it has no cross-attention gate."""
    name = job.settings.train.teacher
    teacher = load_fusion_network(name).requires_grad_(False)
    if teacher.architecture == "misfit_paper" or not teacher.config.get("attention", True):
        raise SettingsError(f"train.teacher={name} has no cross-attention gate; use a misfit or mmnet model")
    return teacher.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def resize_to_working_size(network: FusionNetwork, step: int, *images: Tensor) -> list[Tensor]:
    """Downsample square image batches for `network` by the WORKING_SCALES entry for `step`, to a multiple of 16 px."""
    scale = WORKING_SCALES[step % len(WORKING_SCALES)] * network.config.get("working_scale", 1)
    side_px = 16 * max(2, round(images[0].shape[2] * scale / 16))
    factor = 2 if images[0].shape[2] > MAX_SAMPLING_STEP_PX * side_px else 1  # approximates `downsample_image`
    resized = [functional.interpolate(image, factor * side_px, mode="bilinear") for image in images]
    return resized if factor == 1 else [functional.avg_pool2d(image, factor) for image in resized]


def create_discriminator_group(discriminators: nn.Module, learning_rate: float) -> dict[str, Any]:
    """Create an Adam parameter group for `discriminators`, with the usual GAN setting of beta1 = 0.5."""
    return {"params": list(discriminators.parameters()), "lr": learning_rate, "betas": (0.5, 0.999)}


def _compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp(min=1e-6)
