"""The training loop shared by all recipes: mixed precision, distributed training, checkpoints and logging."""

import fcntl
import json
import logging
import math
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from misfit_ros.errors import OutputError, WeightsError
from misfit_ros.fusion import get_thread_count, select_device
from misfit_ros.inference.onnx_export import save_weights
from misfit_ros.outputs.atomic import write_atomically
from misfit_ros.training.checkpoints import Checkpoint
from misfit_ros.training.data_loader import create_data_loader
from misfit_ros.training.optimisers import MuonAdam
from misfit_ros.training.process_group import ProcessGroup, join_process_group
from misfit_ros.training.recipe import TrainingJob, ValidationResult
from misfit_ros.training.recipes import load_recipe_class

log = logging.getLogger(__name__)
WEIGHTS_FILENAME = "weights.safetensors"
CHECKPOINT_FILENAME = "checkpoint.safetensors"
SUMMARY_FILENAME = "summary.json"
LOCK_FILENAME = ".lock"
MIN_FREE_BYTES = 2**20
LOG_INTERVAL_STEPS = 25
MAX_GRADIENT_NORM = 1.0
SETTINGS_IGNORED_ON_RESUME = ("train.cache", "train.workers", "train.checkpoint_steps")
"""Settings that do not affect the trained weights, and so may change when a run is resumed."""


@dataclass(frozen=True)
class TrainingSummary:
    """The result of a finished run. The field names are keys of `summary.json`."""

    steps: int
    before: dict[str, float]
    """Validation metrics of the initial weights."""
    after: dict[str, float]
    """Validation metrics of the trained weights."""
    data_wait_share: float
    """Fraction of the training time spent waiting for the data loader."""
    verdict: str
    """A sentence that recommends whether to use the trained weights."""


def train_model(job: TrainingJob, overwrite: bool = False) -> TrainingSummary | None:
    """Run `job` and write its weights, checkpoint and summary to `job.output_directory`.

    An unfinished run in that directory is resumed unless `overwrite` is set. Returns None on all ranks but 0.
    """
    with (
        join_process_group(select_device(job.settings.device)) as process_group,
        _lock_directory(job.output_directory, process_group.is_main_process),
    ):
        checkpoint = process_group.broadcast_result(lambda: _load_resumable_checkpoint(job, overwrite))
        tensors = checkpoint.tensors if checkpoint else {}
        job = replace(job, checkpoint_shapes={name: tuple(tensor.shape) for name, tensor in tensors.items()})
        return Trainer(job, process_group).run_training(checkpoint)


@contextmanager
def _lock_directory(directory: Path, is_main_process: bool) -> Iterator[None]:
    """Create `directory` and hold an exclusive lock on it in the main process, to exclude concurrent runs.

    The operating system releases the lock when the process exits, even after a crash. Any OSError, including one from
    the `with` block, is raised as OutputError.
    """
    try:
        with ExitStack() as stack:
            if is_main_process:
                directory.mkdir(parents=True, exist_ok=True)
                lock_file = stack.enter_context((directory / LOCK_FILENAME).open("w"))
                try:
                    fcntl.lockf(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except (BlockingIOError, PermissionError):
                    raise OutputError(f"another run is training in {directory}; choose another --output") from None
                with tempfile.TemporaryFile(dir=directory) as probe_file:  # detect a full disk before training
                    probe_file.write(bytes(MIN_FREE_BYTES))
            yield
    except OSError as error:
        raise OutputError(f"cannot write to {error.filename or directory}: {error.strerror or error}") from error


class Trainer:
    """Builds the recipe and optimiser for a job, and runs the training loop in one process."""

    def __init__(self, job: TrainingJob, process_group: ProcessGroup) -> None:
        self.job, self.process_group, self.settings = job, process_group, job.settings.train
        torch.manual_seed(self.settings.seed)
        self.recipe = process_group.run_in_rank_order(lambda: load_recipe_class(job.recipe)(job)).to(
            process_group.device
        )
        torch.set_num_threads(job.settings.threads or max(1, get_thread_count(job.settings) - self.settings.workers))
        self.optimiser = MuonAdam(self.recipe.get_parameter_groups(), self.settings.learning_rate)
        self.base_learning_rates = [group["lr"] for group in self.optimiser.param_groups]
        self.scaler = torch.amp.GradScaler(enabled=process_group.device.type == "cuda")
        steps_per_epoch = math.ceil(self.recipe.samples_per_epoch / (self.settings.batch * process_group.world_size))
        self.total_steps = self.settings.steps or self.settings.epochs * steps_per_epoch

    def run_training(self, checkpoint: Checkpoint | None) -> TrainingSummary | None:
        """Train from `checkpoint`, or from step 0 if it is None. Only rank 0 writes outputs and returns a summary."""
        before = self._validate_network().metrics
        if checkpoint:
            log.info("resuming from step %d", checkpoint.step)
            checkpoint.restore_state(self.recipe, self.optimiser)
            self.scaler.load_state_dict(checkpoint.scaler or self.scaler.state_dict())
        data_wait_fraction = self._run_steps(range(checkpoint.step if checkpoint else 0, self.total_steps))
        if not self.process_group.is_main_process:
            return None
        after = self._validate_network().metrics
        summary = TrainingSummary(
            self.total_steps, before, after, data_wait_fraction, self._format_recommendation(before, after)
        )
        with write_atomically(self.job.output_directory / SUMMARY_FILENAME, overwrite=True) as temporary_path:
            temporary_path.write_text(json.dumps(asdict(summary) | {"job": _describe_job(self.job)}, indent=2) + "\n")
        save_weights(
            self.job.output_directory / WEIGHTS_FILENAME, self.recipe.network, self.recipe.generate_calibration_inputs()
        )
        self._save_checkpoint(self.total_steps, finished=True)
        return summary

    def _format_recommendation(self, before: dict[str, float], after: dict[str, float]) -> str:
        if not self.settings.start_from:
            return "Do not use the new weights until `misfit evaluate` shows that they beat the shipped ones."
        if reason := self.recipe.get_rejection_reason(before, after):
            return f"Do not use the new weights: {reason}."
        if reason := self.recipe.get_inconclusive_reason():
            return f"Cannot tell whether the new weights are better: {reason}. Label more, or raise train.held_out."
        return f"Use the new weights: on held-out frames they do better than {self.settings.start_from}."

    def _run_steps(self, steps: range) -> float:
        """Run the optimiser steps in `steps` and return the fraction of the time spent waiting for data."""
        model = nn.parallel.DistributedDataParallel(self.recipe) if self.process_group.world_size > 1 else self.recipe
        batches = iter(create_data_loader(self.recipe.sampler, steps, self.settings, self.process_group))
        loss_totals: Counter[str] = Counter()
        start_s, data_wait_s = time.perf_counter(), 0.0
        with ExitStack() as stack:
            if self.process_group.is_main_process:
                writer = stack.enter_context(
                    SummaryWriter(self.job.output_directory / "tensorboard", purge_step=steps.start + 1)
                )
            disable_progress = None if self.process_group.is_main_process else True
            for step in tqdm(steps, initial=steps.start, total=self.total_steps, unit="step", disable=disable_progress):
                request_s = time.perf_counter()
                batch = [tensor.to(self.process_group.device, non_blocking=True) for tensor in next(batches)]
                data_wait_s += time.perf_counter() - request_s
                loss_totals.update(self._run_step(model, step, batch))  # type: ignore[arg-type]
                if self.process_group.is_main_process:
                    self._record_progress(step + 1, loss_totals, writer)
        return data_wait_s / (time.perf_counter() - start_s)

    def _run_step(self, model: nn.Module, step: int, batch: list[Tensor]) -> dict[str, Tensor | int]:
        """Run one optimiser step. Returns the detached loss terms, plus `"steps": 1` to count them for averaging."""
        self.recipe.train()
        with torch.autocast("cuda", enabled=self.scaler.is_enabled()):
            losses = model(step, *batch)
        self.optimiser.zero_grad()
        self.scaler.scale(torch.stack(list(losses.values())).sum()).backward()
        self.scaler.unscale_(self.optimiser)
        for group, base_lr in zip(self.optimiser.param_groups, self.base_learning_rates, strict=True):
            group["lr"] = base_lr * compute_lr_factor(step, self.total_steps)
            nn.utils.clip_grad_norm_(group["params"], MAX_GRADIENT_NORM)
        self.scaler.step(self.optimiser)
        self.scaler.update()
        return {name: loss.detach() for name, loss in losses.items()} | {"steps": 1}

    def _record_progress(self, completed_steps: int, loss_totals: Counter[str], writer: SummaryWriter) -> None:
        """Log the mean losses every LOG_INTERVAL_STEPS, and save and validate every `train.checkpoint_steps`.

        `loss_totals` is cleared after logging. Raises WeightsError, before saving, if any parameter is not finite.
        """
        checkpoint_due = completed_steps % self.settings.checkpoint_steps == 0 or completed_steps == self.total_steps
        if completed_steps % LOG_INTERVAL_STEPS == 0 or checkpoint_due:
            step_count = loss_totals.pop("steps")
            for name, total in loss_totals.items():
                writer.add_scalar(f"loss/{name}", total / step_count, completed_steps)
            loss_totals.clear()
        if checkpoint_due:
            if not all(parameter.isfinite().all() for parameter in self.recipe.parameters()):
                raise WeightsError(f"training diverged by step {completed_steps}; lower train.learning_rate")
            self._save_checkpoint(completed_steps, finished=False)
            validation = self._validate_network()
            for name, value in validation.metrics.items():
                writer.add_scalar(f"held out/{name}", value, completed_steps)
            writer.add_image("held out", validation.preview_image, completed_steps, dataformats="HWC")
            writer.flush()

    def _save_checkpoint(self, step: int, finished: bool) -> None:
        state = _describe_job(self.job), self.scaler.state_dict(), self.recipe, self.optimiser
        Checkpoint.from_training_state(step, finished, *state).save_file(
            self.job.output_directory / CHECKPOINT_FILENAME
        )

    @torch.no_grad()
    def _validate_network(self) -> ValidationResult:
        return self.recipe.eval().validate_network()


def compute_lr_factor(step: int, total_steps: int) -> float:
    """Compute the learning rate multiplier: linear warm-up over the first 3% of steps, decay over the last 60%."""
    return min(1, (step + 1) / (0.03 * total_steps), (total_steps - step) / (0.6 * total_steps))


def load_interrupted_settings(output_directory: Path, recipe: str) -> dict[str, Any]:
    """Return the settings of an unfinished run of `recipe` in `output_directory`, or {} if there is none.

    They take precedence over the recipe's defaults, which may have changed since the release that started the run.
    """
    if (output_directory / CHECKPOINT_FILENAME).is_file():
        checkpoint = Checkpoint.from_file(output_directory / CHECKPOINT_FILENAME)
        if not checkpoint.finished and checkpoint.job.get("recipe") == recipe:
            return checkpoint.job
    return {}


def _describe_job(job: TrainingJob) -> dict[str, Any]:
    """Return the recipe name, input names and `train.*` settings that must match for a checkpoint to be resumed."""
    values = job.settings.get_values()
    train_settings = {
        name: value
        for name, value in values.items()
        if name.startswith("train.") and name not in SETTINGS_IGNORED_ON_RESUME
    }
    return {"recipe": job.recipe, "inputs": [path.name for path in job.inputs], **train_settings}


def _load_resumable_checkpoint(job: TrainingJob, overwrite: bool) -> Checkpoint | None:
    """Load the checkpoint to resume from, or return None if there is none or `overwrite` is set.

    Raises OutputError if the output directory holds a finished run, or an unfinished run of a different job.
    """
    if overwrite:
        return None
    checkpoint_path = job.output_directory / CHECKPOINT_FILENAME
    checkpoint = Checkpoint.from_file(checkpoint_path) if checkpoint_path.exists() else None
    if (job.output_directory / WEIGHTS_FILENAME).exists() and (checkpoint is None or checkpoint.finished):
        raise OutputError(f"{job.output_directory} holds a finished run; choose another --output or pass --overwrite")
    if checkpoint is None:
        return None
    current = _describe_job(job)
    if differences := [
        f"{name} was {stored!r}" for name, stored in checkpoint.job.items() if current.get(name, stored) != stored
    ]:
        raise OutputError(
            f"{job.output_directory} holds an unfinished run in which {', '.join(differences)}. "
            "Repeat its command to resume it, or pass --overwrite to start again."
        )
    return checkpoint
