"""The `train.*` settings, and the root settings class that adds them to the pipeline's settings."""

from dataclasses import dataclass

from misfit_ros.settings import Settings
from misfit_ros.settings.declaration import declare_setting


@dataclass(frozen=True)
class TrainSettings:
    """The `train.*` settings group: hyperparameters, the validation split and data loading."""

    steps: int = declare_setting(0, "Optimiser steps; 0 leaves the length to `train.epochs`.", bounds=(0, 10**9))
    epochs: int = declare_setting(
        20, "Passes over the training frames' pixels, when `train.steps` is 0.", bounds=(1, 10**6)
    )
    batch: int = declare_setting(4, "Samples a step, in each process.", bounds=(1, 4096))
    crop_px: int = declare_setting(192, "The side of a sample; a multiple of 32.", bounds=(64, 1024))
    learning_rate: float = declare_setting(2e-3, "The peak learning rate.", bounds=(1e-7, 1))
    seed: int = declare_setting(0, "Random seed of the initial weights and of every sample.", bounds=(0, 2**31))
    width: int = declare_setting(16, "Channels in a new network's first layers.", bounds=(4, 256))
    attention: bool = declare_setting(
        True, "Whether a new MISFIT-V generator has cross-attention, or only concatenates."
    )
    gated_input: str = declare_setting(
        "features",
        "What the attention maps of `misfit_paper` multiply: features, as in the paper, or images, as in its code.",
        choices=("features", "images"),
    )
    lambda_visible: float = declare_setting(1.0, "Weight of the visible discriminator (Eq. 2).", bounds=(0, 1e4))
    lambda_thermal: float = declare_setting(1.0, "Weight of the thermal discriminator (Eq. 2).", bounds=(0, 1e4))
    lambda_kl: float = declare_setting(10.0, "Weight of the KL term (Eq. 5).", bounds=(0, 1e4))
    lambda_l1: float = declare_setting(100.0, "Weight of the L1 term (Eq. 5).", bounds=(0, 1e4))
    strictness: float = declare_setting(
        4.0, "Scales the penalties for faintly tinted ground and for lost targets.", bounds=(0, 1e3)
    )
    start_from: str = declare_setting("", "A shipped model's name or a weights file, to fine-tune.")
    careful: bool = declare_setting(
        True, "Limit forgetting when a model is fine-tuned. Turn it off only with ample data."
    )
    teacher: str = declare_setting(
        "misfit", "The model whose gate `mmnet` and `lut` take, and from which `lut` or a detector is distilled."
    )
    split: str = declare_setting(
        "time", "Hold out the end of each recording, or whole ones.", choices=("time", "recording")
    )
    held_out: float = declare_setting(
        0.2, "The fraction of frames, or of recordings, held out for validation.", bounds=(0.01, 0.9)
    )
    cache: str = declare_setting(
        "", "The directory for decoded frames; by default inside the run's directory. Runs may share one."
    )
    workers: int = declare_setting(1, "Processes that prepare samples. A GPU needs about 8.", bounds=(0, 256))
    checkpoint_steps: int = declare_setting(500, "Steps between checkpoints and validations.", bounds=(1, 10**9))


@dataclass(frozen=True)
class TrainingSettings(Settings):
    """The pipeline's settings, which control how recordings are paired and aligned, plus the `train.*` group."""

    train: TrainSettings = TrainSettings()
