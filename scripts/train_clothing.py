#!/usr/bin/env python3
"""Train the visible search's clothing classifier on people drawn into images of empty ground.

python scripts/train_clothing.py IMAGE... -o clothing.safetensors

The last quarter of the images is held out, and gives the figures that are printed for each threshold.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from misfit_ros.detection.clothing_patches import normalise_patches
from misfit_ros.detection.colour_detector import THRESHOLD_EVIDENCE, ColourDetector
from misfit_ros.frames import Array, Camera
from misfit_ros.inference.onnx_export import save_weights
from misfit_ros.networks.clothing_classifier import ClothingClassifier
from misfit_ros.recordings.photos.image_file import ImageFile
from misfit_ros.training.clothing_scenes import PERSON_COUNT, render_scene

BATCH_SIZE, LEARNING_RATE = 128, 3e-3
PRIOR_EVIDENCE = 6.0
"""The evidence at which a training candidate is as likely to be a person as not."""


class Samples(NamedTuple):
    patches: Array
    evidence: Array
    person_ids: Array
    """Unique across scenes, and 0 for a candidate that is on nobody."""


def collect_samples(backgrounds: Sequence[Array], seeds: range) -> Samples:
    """Render a scene for each of `seeds`, and label the colour detector's candidates in it."""
    parts = []
    for seed in seeds:
        image, labels = render_scene(np.random.default_rng(seed), backgrounds)
        candidates = ColourDetector().find_candidates(image)
        columns, rows = candidates.centres.round().astype(int).T
        person_ids = np.where(labels[rows, columns], labels[rows, columns].astype(int) + seed * PERSON_COUNT, 0)
        parts.append((candidates.patches, candidates.evidence.astype(np.float32), person_ids))
    return Samples(*map(np.concatenate, zip(*parts, strict=True)))


def classify_patches(network: ClothingClassifier, patches: Array) -> Tensor:
    return network(torch.from_numpy(normalise_patches(patches)).permute(0, 3, 1, 2)).flatten()


def train_network(samples: Samples, step_count: int) -> ClothingClassifier:
    """Fit the log-odds that the patches add to the evidence from their colours."""
    torch.manual_seed(0)
    network, rng = ClothingClassifier(), np.random.default_rng(0)
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, LEARNING_RATE, total_steps=step_count, pct_start=0.1)
    for step in range(step_count):
        indices = rng.integers(len(samples.patches), size=BATCH_SIZE)
        patches = np.rot90(samples.patches[indices, :: 1 if step % 8 < 4 else -1], step % 4, (1, 2))
        logits = classify_patches(network, patches) + torch.from_numpy(samples.evidence[indices]) - PRIOR_EVIDENCE
        targets = torch.from_numpy(samples.person_ids[indices] > 0).float()
        optimiser.zero_grad()
        functional.binary_cross_entropy_with_logits(logits, targets).backward()
        optimiser.step()
        schedule.step()
    return network.eval()


def print_operating_points(name: str, evidence: Array, person_ids: Array, scene_count: int) -> None:
    for threshold in THRESHOLD_EVIDENCE + np.arange(-2, 2):
        detected_ids = person_ids[evidence >= threshold]
        found_fraction = np.count_nonzero(np.unique(detected_ids)) / (scene_count * PERSON_COUNT)
        false_alarm_rate = np.count_nonzero(detected_ids == 0) / scene_count
        click.echo(f"{name} at {threshold:.1f}: {found_fraction:.0%} found, {false_alarm_rate:.2f} false a scene")


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("images", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("-o", "--output", required=True, type=click.Path(dir_okay=False, path_type=Path))
@click.option("--scenes", "scene_count", type=click.IntRange(6), default=900, help="Training scenes to render.")
@click.option("--steps", "step_count", type=click.IntRange(20), default=2500, help="Optimiser steps.")
def main(images: tuple[Path, ...], output: Path, scene_count: int, step_count: int) -> None:
    if len(images) < 4:
        raise click.UsageError(f"at least 4 images are needed, so that one is held out, but {len(images)} were given")
    backgrounds = [ImageFile(path, Camera.VISIBLE)() for path in images]
    split_index = len(backgrounds) - len(backgrounds) // 4
    network = train_network(collect_samples(backgrounds[:split_index], range(scene_count)), step_count)
    save_weights(output, network)
    validation_seeds = range(scene_count, scene_count + scene_count // 6)
    patches, evidence, person_ids = collect_samples(backgrounds[split_index:], validation_seeds)
    with torch.no_grad():
        shape_evidence = classify_patches(network, patches).numpy()
    print_operating_points("colour alone", evidence, person_ids, len(validation_seeds))
    print_operating_points("with the classifier", evidence + shape_evidence, person_ids, len(validation_seeds))


if __name__ == "__main__":
    main()
