#!/usr/bin/env python3
"""Combine trained detectors into one ensemble, which costs the sum of their run times.

python scripts/combine_detectors.py LABELLED_DIRECTORY -o large.safetensors --member a/weights.safetensors 1 ...

The images in LABELLED_DIRECTORY calibrate the 8-bit quantisation. With one member, only its score is offset.
"""

from pathlib import Path

import click
import numpy as np

from misfit_ros.datasets.labels import read_labelled_images
from misfit_ros.inference.network_loader import load_network
from misfit_ros.inference.onnx_export import save_weights
from misfit_ros.networks.ensemble import MEMBER_CLASSES, DetectorEnsemble
from misfit_ros.settings import Settings
from misfit_ros.training.detection.sample_generator import SampleGenerator

CALIBRATION_SAMPLE_COUNT, OUTPUT_CHANNEL_COUNT = 100, 6


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("-o", "--output", required=True, type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--member", "members", type=(str, float), multiple=True, required=True, help="A weights file and its weight."
)
@click.option("--score-offset", default=0.0, help="Added to the score's logit. More gives more false alarms.")
def main(directory: Path, output: Path, members: tuple[tuple[str, float], ...], score_offset: float) -> None:
    networks = [load_network(name, MEMBER_CLASSES.values()) for name, _ in members]
    configs = [
        {"architecture": network.architecture, "config": network.config, "weight": weight}
        for network, (_, weight) in zip(networks, members, strict=True)
    ]
    ensemble = DetectorEnsemble(configs)
    for member, network in zip(ensemble.members, networks, strict=True):
        member.load_state_dict(network.state_dict())
        member.head.bias.data.view(OUTPUT_CHANNEL_COUNT, -1)[0] += score_offset
    generator = SampleGenerator([read_labelled_images(directory, Settings().thermal)], None, synthetic_fraction=0.3)
    samples = (generator.generate_sample(np.random.default_rng(seed)) for seed in range(CALIBRATION_SAMPLE_COUNT))
    combined = ensemble if len(members) > 1 else ensemble.members[0]
    save_weights(output, combined, [sample.grey[None, None] / np.float32(255) for sample in samples])


if __name__ == "__main__":
    main()
