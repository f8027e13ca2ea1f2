"""Tests that corrupt, malicious and mismatched weights files are rejected with the cause."""

import json
import pickle
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from misfit_ros.errors import WeightsError
from misfit_ros.inference.network_loader import convert_to_arrays, load_fusion_network
from misfit_ros.inference.weights import DETECTOR_ARCHITECTURES, get_shipped_path, read_weights, write_tensors
from misfit_ros.networks.legacy import LegacyLutFuse


@pytest.mark.parametrize(
    "path", [get_shipped_path("hot_spots"), Path(__file__).parents[1] / "fixtures/version_1/spot_scorer.safetensors"]
)
def test_read_weights_rejects_file_with_zeroed_second_half(path, tmp_path):
    content = path.read_bytes()
    (tmp_path / "w").write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    with pytest.raises(WeightsError, match=r"is damaged.*Copy it again"):
        read_weights(tmp_path / "w", DETECTOR_ARCHITECTURES)


def test_read_weights_rejects_single_bit_flips(tmp_path):
    content = get_shipped_path("misfit").read_bytes()
    for offset in [*random.Random(0).sample(range(len(content)), 40), content.index(b"width") + 10]:
        (tmp_path / "w").write_bytes(content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :])
        with pytest.raises(WeightsError):
            read_weights(tmp_path / "w", ["misfit"])


def test_loader_rejects_pickle_without_executing_it(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "old.pth").write_bytes(pickle.dumps(Touch()))
    with pytest.raises(WeightsError, match="is not a weights file"):
        load_fusion_network(str(tmp_path / "old.pth"))
    assert not (tmp_path / "ran").exists()


def make_weights_writer(**overrides):
    """Return a function that writes a version 1 LUT-Fuse file with `overrides` applied to its header."""
    header = {"kind": "weights", "format_version": 1, "architecture": "lut", "config": {"width": 16}} | overrides
    return lambda path: save_file(LegacyLutFuse().state_dict(), path, {"misfit": json.dumps(header)})


def write_weights_with_nan(path):
    tensors = LegacyLutFuse().state_dict()
    tensors["table"][0, 0, 0, 0] = torch.nan
    write_tensors(path, "weights", convert_to_arrays(tensors), {"architecture": "lut", "config": {}})


@pytest.mark.parametrize(
    ("write_file", "message"),
    [
        (lambda path: None, "cannot read"),
        (Path.mkdir, "cannot read"),
        (Path.touch, "is damaged"),
        (lambda path: path.write_bytes(get_shipped_path("lut").read_bytes()[:-100]), "is damaged"),
        (lambda path: save_file({"x": torch.ones(1)}, path), "not a weights file"),
        (lambda path: path.write_bytes(get_shipped_path("hot_spots").read_bytes()), "this needs one of: misfit"),
        (make_weights_writer(format_version=4), "format version 4.*Upgrade"),
        (make_weights_writer(kind="checkpoint"), "is a checkpoint file"),
        (make_weights_writer(config={"width": 100_000}), "does not match"),
        (make_weights_writer(config={"depth": 1}), "does not match"),
        (write_weights_with_nan, "not finite"),
        (make_weights_writer(format_version=2), "do not match their checksum"),
    ],
)
def test_loader_error_names_the_cause_for_invalid_file(write_file, message, tmp_path):
    write_file(tmp_path / "w.safetensors")
    with pytest.raises(WeightsError, match=message):
        load_fusion_network(str(tmp_path / "w.safetensors"))
