#!/usr/bin/env python3
"""Write initial weights for the MobileNetV4 detector, with its backbone from timm's ImageNet checkpoint.

    python scripts/import_backbone.py model.safetensors initial.safetensors
    misfit train --recipe hot_spots SETS... --from initial.safetensors --set train.careful=false -o run

`model.safetensors` is the file of that name in timm/mobilenetv4_conv_small.e2400_r224_in1k (Apache 2.0).
"""

from pathlib import Path

import click
from safetensors.torch import load_file
from torch import nn

from misfit_ros.inference.network_loader import convert_to_arrays
from misfit_ros.inference.weights import Weights
from misfit_ros.networks.mobilenet import MobileNetDetector


def list_layer_names(tensor_names: set[str]) -> list[str]:
    """Return timm's names of the convolutions and batch normalisations up to stride 16, in execution order."""
    names = ["conv_stem", "bn1"]
    names += [f"blocks.{stage}.{block}.{layer}" for stage in (0, 1) for block in (0, 1) for layer in ("conv", "bn1")]
    for block in range(6):
        for part in ("dw_start", "pw_exp", "dw_mid", "pw_proj"):
            names += [f"blocks.2.{block}.{part}.{layer}" for layer in ("conv", "bn")]
    return [name for name in names if f"{name}.weight" in tensor_names]


@click.command(help=__doc__)
@click.argument("checkpoint", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--width", default=32, show_default=True, help="Channels of the feature pyramid at stride 4.")
@click.option("--blocks", default=1, show_default=True, help="Residual blocks at each stride of the pyramid.")
def main(checkpoint: Path, output: Path, width: int, blocks: int) -> None:
    tensors, network = load_file(checkpoint), MobileNetDetector(width, blocks)
    tensors["conv_stem.weight"] = tensors["conv_stem.weight"].sum(1, keepdim=True)  # the input is grey, not RGB
    layers = [layer for layer in network.backbone.modules() if isinstance(layer, nn.Conv2d | nn.BatchNorm2d)]
    for layer, name in zip(layers, list_layer_names(set(tensors)), strict=True):
        layer.load_state_dict({key: tensors[f"{name}.{key}"] for key in layer.state_dict()})
    Weights(output, network.architecture, network.config, convert_to_arrays(network.state_dict())).write_file(output)


if __name__ == "__main__":
    main()
