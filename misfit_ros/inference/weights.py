"""Reads and writes weights and checkpoints as safetensors with a JSON header and a checksum. Loading runs no code."""

import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from misfit_ros.errors import WeightsError
from misfit_ros.frames import Array, Size
from misfit_ros.networks.constants import PAPER_IMAGE_SIZE, PAPER_UNET_DEPTH
from misfit_ros.outputs.atomic import write_atomically

FORMAT_VERSION = 3
FUSION_ARCHITECTURES = ("misfit", "misfit_paper", "mmnet", "lut")
DETECTOR_ARCHITECTURES = ("spot_pyramid", "mobilenet_fpn", "detector_ensemble", "spot_scorer")
EXPORTED_PREFIX = "exported/"
"""Key prefix of the tensors for CPU inference. All other tensors, and all in version 1, are the torch state dict."""
ONNX_GRAPH_KEY, LOOKUP_TABLE_KEY = f"{EXPORTED_PREFIX}onnx", f"{EXPORTED_PREFIX}table"


@dataclass(frozen=True, eq=False)
class Weights:
    """The contents of a weights file."""

    path: Path
    architecture: str
    config: dict[str, Any]
    """The keyword arguments of the network's constructor."""
    tensors: dict[str, Array] = field(repr=False)

    def write_file(self, path: Path) -> None:
        write_tensors(path, "weights", self.tensors, {"architecture": self.architecture, "config": self.config})


def get_fixed_input_size(config: Mapping[str, Any]) -> Size | None:
    """Return the only input size that a network with `config` accepts, or None if it accepts any.

    Only MISFIT-V at its published U-Net depth has a fixed size.
    """
    return PAPER_IMAGE_SIZE if config.get("depth") == PAPER_UNET_DEPTH else None


def get_shipped_path(name: str) -> Path:
    """Return the path of the weights file that is installed with the package under `name`."""
    return Path(__file__).parent / "shipped" / f"{name}.safetensors"


def read_weights(name_or_path: str | Path, architectures: Collection[str]) -> Weights:
    """Read and validate a shipped model, given its name, or a weights file, given its path.

    Raises WeightsError if the file is damaged or its architecture is not in `architectures`.
    """
    text = str(name_or_path)
    path = (
        get_shipped_path(text) if text.isidentifier() and get_shipped_path(text).exists() else Path(text).expanduser()
    )
    tensors, header = read_tensors(path, "weights")
    architecture = str(header.get("architecture"))
    if architecture not in architectures:
        raise WeightsError(f"{path} holds a {architecture} network; this needs one of: {', '.join(architectures)}")
    if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
        raise WeightsError(f"{path} contains values that are not finite; it is damaged or its training diverged")
    return Weights(path, architecture, header.get("config", {}), tensors)


def write_tensors(path: Path, kind: str, tensors: Mapping[str, Array], metadata: Mapping[str, Any]) -> None:
    """Write `tensors`, `metadata` and their checksum to `path` atomically. `kind` is `weights` or `checkpoint`."""
    header = {"kind": kind, "format_version": FORMAT_VERSION, **metadata}
    content = save(dict(tensors), {"misfit": json.dumps(header | {"sha256": _compute_checksum(header, tensors)})})
    with write_atomically(path, overwrite=True) as temporary_path:
        temporary_path.write_bytes(content)


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Array], dict[str, Any]]:
    """Return the tensors and JSON header in `path`, after checking its `kind`, format version and checksum."""
    try:
        with safe_open(path, "np") as file:
            header = json.loads(file.metadata()["misfit"])
            tensors = {name: file.get_tensor(name).copy() for name in file.keys()}  # noqa: SIM118
        stored_kind, version = header["kind"], int(header["format_version"])
    except OSError as error:
        raise WeightsError(f"cannot read {kind} file {path}: {error}") from error
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise WeightsError(f"{path} is damaged, or is not a {kind} file from `misfit train` ({error})") from error
    if version > FORMAT_VERSION:
        raise WeightsError(f"{path} has format version {version}; this release reads {FORMAT_VERSION}. Upgrade it.")
    if stored_kind != kind:
        raise WeightsError(f"{path} is a {stored_kind} file, not a {kind} file")
    if version == 1 and _has_zeroed_layers(tensors):
        raise WeightsError(f"{path} is damaged: whole layers are zero, as in a truncated copy. Copy it again")
    if version > 1 and header.pop("sha256", None) != _compute_checksum(header, tensors):
        raise WeightsError(f"{path} is damaged: its contents do not match their checksum. Copy it again")
    return tensors, header


def _compute_checksum(header: Mapping[str, Any], tensors: Mapping[str, Array]) -> str:
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, tensor.dtype.name, tensor.shape]).encode())
        digest.update(tensor.tobytes())
    return digest.hexdigest()


def _has_zeroed_layers(tensors: Mapping[str, Array]) -> bool:
    """Return whether more than one layer is all zeros, which detects truncation in version 1 files (no checksum).

    One layer may be zero by design, but training never leaves two.
    """
    return sum(not tensor.any() for name, tensor in tensors.items() if name.endswith(".weight")) > 1
