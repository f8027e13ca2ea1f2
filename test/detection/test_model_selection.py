"""The choice between the shipped detectors, and the ensemble that the large one is."""

import cv2
import numpy as np
import pytest
import torch
from click.testing import CliRunner

from misfit_ros.cli.main import main
from misfit_ros.detection import detector
from misfit_ros.inference.network_loader import DETECTOR_NETWORKS, load_network
from misfit_ros.inference.onnx_export import save_weights
from misfit_ros.networks.detectors import FpnDetector
from misfit_ros.networks.ensemble import DetectorEnsemble
from misfit_ros.pipeline import Pipeline
from misfit_ros.recordings.flight import Flight
from misfit_ros.settings.groups import HotSpotSettings


@pytest.mark.parametrize(
    ("settings", "prefer_large", "expected"),
    [
        (HotSpotSettings(), False, "hot_spots"),
        (HotSpotSettings(), True, "hot_spots_large"),
        (HotSpotSettings(model="small"), True, "hot_spots"),
        (HotSpotSettings(model="large"), False, "hot_spots_large"),
        (HotSpotSettings(model="large", weights="mine.safetensors"), True, "mine.safetensors"),
    ],
)
def test_weights_override_the_model_which_overrides_the_automatic_choice(settings, prefer_large, expected):
    assert detector.select_detector_weights(settings, prefer_large=prefer_large) == expected


@pytest.mark.parametrize("command", ["fuse", "review"])
@pytest.mark.parametrize(("options", "expected"), [([], "hot_spots_large"), (["--rate", "5"], "hot_spots")])
def test_commands_use_the_large_detector_only_for_still_photos(command, options, expected, tmp_path, monkeypatch):
    (directory := tmp_path / "thermal").mkdir()
    cv2.imwrite(str(directory / "1.png"), Flight(thermal_size=(64, 48)).thermal(0))
    names, read_weights = [], detector.read_weights
    monkeypatch.setattr(detector, "read_weights", lambda name, kinds: names.append(name) or read_weights(name, kinds))
    result = CliRunner().invoke(
        main, [command, str(directory), "-o", str(tmp_path / "output"), "--device", "cpu", *options]
    )
    assert (result.exit_code, names) == (0, [expected])


@pytest.mark.parametrize("name", ["hot_spots", "hot_spots_large", "hot_spots_narrow"])
def test_each_shipped_detector_finds_every_generated_person_and_nothing_else(name):
    flight = Flight(seed=5, thermal_size=(640, 512))
    hot_spots = (
        Pipeline.create({"model": "lut", "hot_spots.weights": name}).process(None, flight.thermal(0), 0).hot_spots
    )
    positions = flight.map_to_thermal([(person.x, person.y) for person in flight.get_people(0)])
    distances_px = np.linalg.norm(positions[:, None] - [(spot.thermal_x, spot.thermal_y) for spot in hot_spots], axis=2)
    assert distances_px.shape == (4, 4) and distances_px.min(axis=1).max() < 6


def test_stored_ensemble_gives_the_weighted_mean_of_its_members(tmp_path):
    torch.manual_seed(0)
    members = [{"architecture": FpnDetector.architecture, "config": {"width": 4}, "weight": each} for each in (1, 3)]
    ensemble, batch = DetectorEnsemble(members).eval(), torch.rand(1, 1, 64, 96)
    save_weights(path := tmp_path / "ensemble.safetensors", ensemble, [batch.numpy()])
    with torch.no_grad():
        expected = 0.25 * ensemble.members[0](batch) + 0.75 * ensemble.members[1](batch)
        assert load_network(path, DETECTOR_NETWORKS)(batch).numpy() == pytest.approx(expected.numpy(), abs=1e-5)
    assert detector.PersonDetector(str(path)).run_network(batch.numpy()) == pytest.approx(expected.numpy(), abs=0.01)
