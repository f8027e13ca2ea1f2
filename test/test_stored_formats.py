"""Compatibility tests with files from released versions. Never regenerate them: a new format gets a new directory."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

from misfit_ros.cli.main import main
from misfit_ros.fusion.cpu_backend import CpuBackend
from misfit_ros.fusion.emphasis import Emphasis
from misfit_ros.fusion.torch_backend import TorchBackend
from misfit_ros.imaging.warps import WarpMesh
from misfit_ros.inference.network_loader import DETECTOR_NETWORKS, FUSION_NETWORKS, build_network, load_network
from misfit_ros.inference.onnx_runner import OnnxRunner
from misfit_ros.inference.weights import FUSION_ARCHITECTURES, read_weights
from misfit_ros.networks.legacy import LegacyDetector
from misfit_ros.pipeline import Pipeline
from misfit_ros.recordings.bags.writer import write_bag
from misfit_ros.recordings.flight import Flight
from misfit_ros.training.checkpoints import Checkpoint
from misfit_ros.training.recipe import TrainingJob
from misfit_ros.training.settings import TrainingSettings
from misfit_ros.training.trainer import train_model

VERSION_1 = Path(__file__).parent / "fixtures/version_1"
VERSION_2 = VERSION_1.with_name("version_2")


def create_pattern_pair():
    """Return a visible image, a thermal image and a mesh that come from integer arithmetic alone."""
    y, x = np.indices((64, 96))
    visible = np.dstack([40 + (x * factor + 3 * y) % 180 for factor in (2, 3, 5)]).astype(np.uint8)
    thermal = (30 + x * y // 40 + 70 * ((x // 5 + y // 5) % 7 == 0)).astype(np.uint8)
    return visible, thermal, WarpMesh.from_function(lambda points: points * 1.25 - 8, (96, 64), (96, 64))


def compute_fingerprint(network, size=(96, 64)):
    """Return the per-quadrant, per-channel means of the fused image or detector output for a fixed input."""
    y, x = torch.meshgrid(torch.arange(float(size[1])), torch.arange(float(size[0])), indexing="ij")
    visible = torch.stack([0.5 + 0.4 * torch.sin(x / period + y / 9) for period in (3, 5, 7)])[None]
    thermal = (0.4 + 0.3 * torch.cos(y / 4) * torch.sin(x / 11))[None, None]
    if isinstance(network, LegacyDetector):
        output = network(thermal)
    else:
        output = network.compose_image(visible, thermal, network(visible, thermal, thermal)[0])
    return torch.nn.functional.adaptive_avg_pool2d(output, 2).flatten().tolist()


@pytest.mark.parametrize(("name", "expected"), json.loads((VERSION_1 / "fingerprints.json").read_text()).items())
def test_version_1_weights_give_recorded_outputs_before_and_after_upgrade(name, expected, tmp_path):
    old_path, new_path = VERSION_1 / f"{name}.safetensors", tmp_path / "new.safetensors"
    assert (
        CliRunner().invoke(main, ["upgrade", str(old_path), "-o", str(new_path)], catch_exceptions=False).exit_code == 0
    )
    for path in (old_path, new_path):
        network = load_network(path, [*FUSION_NETWORKS, *DETECTOR_NETWORKS])
        assert compute_fingerprint(network) == pytest.approx(expected, abs=2e-4)

    weights, flight = read_weights(new_path, [name]), Flight(visible_size=(200, 150), thermal_size=(96, 64))
    grey = (flight.thermal(0) // 16).astype(np.uint8)
    if name == "spot_scorer":
        batch = np.float32(grey / 255)[None, None]
        assert OnnxRunner(weights)(batch)[0] == pytest.approx(network(torch.from_numpy(batch)).detach(), abs=1e-3)
    elif name == "lut":  # its random table leaves the range of the CPU's 8-bit copy, so torch is no exact reference
        expected_image = cv2.imread(str(VERSION_1 / "lut_cpu_output_7b4e842.png"))
        assert cv2.absdiff(CpuBackend(weights, 1).fuse_pair(*create_pattern_pair()).image, expected_image).max() <= 1
    else:
        frame = flight.visible(0), grey, WarpMesh.from_function(flight.map_to_thermal, (200, 150), (96, 64))
        actual, reference = CpuBackend(weights, 1).fuse_pair(*frame), TorchBackend(network, "cpu").fuse_pair(*frame)
        assert cv2.absdiff(actual.image, reference.image).max() <= 2


@pytest.mark.parametrize(("name", "expected"), json.loads((VERSION_2 / "fingerprints.json").read_text()).items())
def test_version_2_weights_give_recorded_outputs_and_ignore_person_emphasis(name, expected):
    weights = read_weights(VERSION_2 / f"{name}.safetensors", FUSION_ARCHITECTURES)
    network, flight = build_network(weights), Flight(visible_size=(200, 150), thermal_size=(96, 64))
    assert compute_fingerprint(network, (512, 256)) == pytest.approx(expected, abs=2e-4)
    grey = cv2.normalize(flight.thermal(0), None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
    frame = flight.visible(0), grey, WarpMesh.from_function(flight.map_to_thermal, (200, 150), (96, 64))
    actual = CpuBackend(weights, 1).fuse_pair(*frame, Emphasis(grey, 0.3, 1))
    assert np.abs(actual.image.astype(int) - TorchBackend(network, "cpu").fuse_pair(*frame).image).max() <= 2


def test_version_3_weights_give_recorded_outputs():
    directory = VERSION_1.with_name("version_3")
    network = load_network(directory / "misfit.safetensors", FUSION_NETWORKS)
    expected = json.loads((directory / "fingerprints.json").read_text())["misfit"]
    assert compute_fingerprint(network) == pytest.approx(expected, abs=2e-4)


def test_upgraded_version_1_weights_in_version_2_format_give_recorded_outputs():
    path = VERSION_2 / "mmnet.safetensors"
    network, expected = load_network(path, FUSION_NETWORKS), json.loads((VERSION_1 / "fingerprints.json").read_text())
    assert compute_fingerprint(network) == pytest.approx(expected["mmnet"], abs=2e-4)
    images = [torch.linspace(0, 1, channels * 32 * 48).reshape(1, channels, 32, 48) for channels in (3, 1)]
    maps = OnnxRunner(read_weights(path, ["mmnet"]))(*(image.numpy() for image in images))[0]
    assert maps == pytest.approx(network(*images)[0].detach().numpy(), abs=1e-3)


def test_version_1_detector_finds_people_without_upgrade(caplog):
    pipeline = Pipeline.create({"model": "lut", "hot_spots.weights": str(VERSION_1 / "spot_scorer.safetensors")})
    positions = [(person.x, person.y) for person in Flight().get_people(3)]
    detected = np.array(
        [
            (hot_spot.thermal_x, hot_spot.thermal_y)
            for hot_spot in pipeline.process(None, Flight().thermal(3), 0).hot_spots
        ]
    )
    assert np.linalg.norm(Flight().map_to_thermal(positions)[:, None] - detected, axis=2).min(axis=1).max() < 3
    assert "misfit upgrade" in caplog.text


@pytest.mark.parametrize("directory", [VERSION_1, VERSION_2], ids=["version_1", "version_2"])
def test_stored_checkpoint_resumes_with_weights_and_optimiser_state(directory, tmp_path):
    """Resume a checkpoint from step 2 of 3: the weights barely change, and the optimiser's step count reaches 3."""
    stored = Checkpoint.from_file(directory / "checkpoint.safetensors")
    (tmp_path / "run").mkdir()
    shutil.copy(directory / "checkpoint.safetensors", tmp_path / "run")
    write_bag(Flight(duration_s=0.6, visible_size=(160, 120), thermal_size=(80, 64)).frames(), tmp_path / "flight")
    overrides = {name: value for name, value in stored.job.items() if name.startswith("train.")}
    settings = TrainingSettings().apply_changes(overrides | {"train.workers": 0, "threads": 1, "device": "cpu"})
    train_model(TrainingJob(stored.job["recipe"], (tmp_path / "flight",), tmp_path / "run", settings))

    for name, tensor in load_file(tmp_path / "run/weights.safetensors").items():
        assert name.startswith("exported/") or torch.allclose(
            tensor, stored.tensors[f"recipe/network.{name}"], atol=0.005
        )
    resumed = Checkpoint.from_file(tmp_path / "run/checkpoint.safetensors")
    adam_names = [name.removesuffix("exp_avg") for name in stored.tensors if name.endswith("/exp_avg")]
    assert {float(resumed.tensors[f"{name}step"]) for name in adam_names} == {3}
