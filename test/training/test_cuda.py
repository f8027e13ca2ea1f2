"""Tests of the training code that is specific to CUDA. `misfit train --device cuda` is skipped without a GPU."""

import json
from functools import partial

import cv2
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

from misfit_ros.cli.main import main
from misfit_ros.pipeline import Pipeline
from misfit_ros.recordings.bags.writer import write_bag
from misfit_ros.recordings.flight import Flight
from misfit_ros.training import objective

FLIGHT = Flight(duration_s=2, visible_size=(320, 240), thermal_size=(160, 128), visible_hz=10, thermal_hz=5)
NEW_NETWORK_CASES = [(name, False) for name in ("misfit", "misfit_paper", "mmnet", "lut", "hot_spots")]
FINE_TUNING_CASES = [(name, True) for name in ("misfit", "mmnet", "lut", "hot_spots")]


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """Write FLIGHT as a bag in `bag`, and four of its thermal frames with YOLO labels in `labelled`."""
    directory = tmp_path_factory.mktemp("inputs")
    write_bag(FLIGHT.frames(), directory / "bag", "mcap")
    for name in ("thermal", "labels"):
        (directory / "labelled" / name).mkdir(parents=True)
    for index in range(4):
        cv2.imwrite(str(directory / f"labelled/thermal/{index}.png"), FLIGHT.thermal(index / 2))
        (directory / f"labelled/labels/{index}.txt").write_text("0 0.5 0.5 0.05 0.1")
    return directory


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
@pytest.mark.parametrize(("recipe", "is_fine_tuning"), NEW_NETWORK_CASES + FINE_TUNING_CASES)
def test_recipe_trains_one_step_on_cuda(recipe, is_fine_tuning, input_directory, tmp_path, monkeypatch):
    # At the default loss scale the first gradients may overflow float16, and the scaler would skip the only step.
    monkeypatch.setattr(torch.amp, "GradScaler", partial(torch.amp.GradScaler, init_scale=1.0))
    is_detector = recipe == "hot_spots"
    settings = {"batch": 2, "crop_px": 64, "width": 4, "workers": 1, "cache": input_directory / "cache"}
    arguments = ["train", str(input_directory / ("labelled" if is_detector else "bag")), "-o", str(tmp_path)]
    arguments += [f"--recipe={recipe}", "--device=cuda", "--steps=1", *([f"--from={recipe}"] if is_fine_tuning else [])]
    arguments += [f"--set=train.{name}={value}" for name, value in settings.items()]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output

    checkpoint = load_file(tmp_path / "checkpoint.safetensors")
    assert max(float(tensor) for name, tensor in checkpoint.items() if name.endswith("/step")) == 1  # Muon stores 0
    assert all(tensor.isfinite().all() for tensor in checkpoint.values())
    assert np.isfinite(list(json.loads((tmp_path / "summary.json").read_text())["after"].values())).all()
    weights_setting = "hot_spots.weights" if is_detector else "weights"
    pipeline = Pipeline.create({weights_setting: str(tmp_path / "weights.safetensors"), "device": "cpu"})
    assert pipeline.process(FLIGHT.visible(0), FLIGHT.thermal(0), 0).fused.shape == (240, 320, 3)


@pytest.mark.parametrize("tints", [False, True])
def test_gate_losses_over_all_pixels_match_those_over_person_pixels(tints, monkeypatch):
    """A GPU evaluates every pixel and the CPU only those of people. The losses and gradients must agree."""
    torch.manual_seed(0)
    visible = (400 * torch.rand(2, 3, 32, 32) - 70).clamp(0, 255)  # includes pure black and white
    targets = torch.rand(2, 9, 32, 32) * (torch.rand(2, 9, 32, 32) < 0.2)
    targets[:, :2] *= 60  # the required contrast and tint, in grey levels
    batch = objective.FusionBatch.from_samples(0, visible, 255 * torch.rand(2, 1, 32, 32), targets)
    maps = torch.rand(3, 3, 8, 8, requires_grad=True)

    def compute_losses_and_gradient():
        losses = objective.compute_gate_losses(batch, maps, None, strictness=4, tints=tints)
        return losses, torch.autograd.grad(sum(losses.values()), maps)

    expected = compute_losses_and_gradient()
    monkeypatch.setattr(objective, "_select_person_pixels", lambda weights: slice(None))
    torch.testing.assert_close(compute_losses_and_gradient(), expected)
