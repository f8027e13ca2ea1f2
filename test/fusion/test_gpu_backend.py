"""Tests that the shipped networks move to the GPU. Without a GPU, torch on the CPU substitutes for CUDA."""

import numpy as np
import pytest
import torch

from misfit_ros.detection.multiscale import detect_multiscale
from misfit_ros.fusion.cpu_backend import CpuBackend
from misfit_ros.fusion.gpu_backend import OFFLINE_WARMUP_FRAME_COUNT, GpuBackend, outputs_match
from misfit_ros.inference.detector_runner import create_detector_runner, create_gpu_detector_runner
from misfit_ros.inference.weights import DETECTOR_ARCHITECTURES, read_weights
from misfit_ros.recordings.flight import Flight

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def test_shipped_networks_pass_parity_checks_and_match_cpu_outputs(pipeline, caplog):
    flight, weights = Flight(visible_size=(320, 240)), read_weights("misfit", ["misfit"])
    prepared = pipeline.preparer.prepare(flight.visible(3), flight.thermal(3), 0)
    frame, cpu_backend = (prepared.visible, prepared.thermal_grey, prepared.mesh), CpuBackend(weights, 1)
    backend = GpuBackend(weights, cpu_backend, DEVICE, live=False)
    detector_weights = read_weights("hot_spots", DETECTOR_ARCHITECTURES)
    cpu_runner = create_detector_runner(detector_weights, 1, "cpu", live=False)
    run_detector = create_gpu_detector_runner(detector_weights, cpu_runner, DEVICE, live=False)
    with caplog.at_level("INFO", "misfit_ros"):
        *_, fused = (backend.fuse_pair(*frame) for _ in range(OFFLINE_WARMUP_FRAME_COUNT + 2))
        cpu_detections, gpu_detections = (
            detect_multiscale(run_detector, prepared.thermal_grey, 0.5, 0.6) for _ in range(2)
        )
    assert "fusion passed" in caplog.text and "detection passed" in caplog.text and "failed" not in caplog.text
    assert outputs_match(fused, cpu_backend.fuse_pair(*frame))
    assert len(cpu_detections.centres) == 4
    assert np.sort(gpu_detections.centres, 0) == pytest.approx(np.sort(cpu_detections.centres, 0), abs=0.5)
