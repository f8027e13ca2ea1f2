"""Tests of `misfit train` on bags of the synthetic flight."""

import json
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from misfit_ros.cli.main import main
from misfit_ros.errors import RecordingError
from misfit_ros.frames import Camera
from misfit_ros.inference.network_loader import load_fusion_network
from misfit_ros.inference.onnx_export import save_weights
from misfit_ros.pipeline import Pipeline
from misfit_ros.recordings.bags.writer import write_bag
from misfit_ros.recordings.flight import Flight
from misfit_ros.training.cache import cache_recordings
from misfit_ros.training.frame_sets import FrameRange, split_recordings
from misfit_ros.training.recipe import TrainingJob
from misfit_ros.training.settings import TrainingSettings, TrainSettings

FLIGHT = Flight(duration_s=2, visible_size=(320, 240), thermal_size=(160, 128), visible_hz=10, thermal_hz=5)
CONFIG_DIRECTORY = Path(__file__).parents[2] / "config/training"


@pytest.fixture(scope="module")
def bag_path(tmp_path_factory):
    """Write FLIGHT to an MCAP bag and return its path."""
    path = tmp_path_factory.mktemp("train") / "flight"
    write_bag(FLIGHT.frames(), path, "mcap")
    return path


def build_arguments(bag_path, output_directory, *extra_arguments):
    """Build `misfit train` arguments for a small CPU run that shares its frame cache with the other tests."""
    small_settings = {"batch": 2, "crop_px": 64, "width": 4, "workers": 0, "cache": bag_path.parent / "cache"}
    set_options = [f"--set=train.{name}={value}" for name, value in small_settings.items()]
    return [
        "train",
        str(bag_path),
        "-o",
        str(output_directory),
        "--set=threads=1",
        "--device=cpu",
        *set_options,
        *map(str, extra_arguments),
    ]


def run_train_command(bag_path, output_directory, *extra_arguments, expected_exit_code=0):
    """Run `misfit train` in this process, assert its exit code and return its output."""
    result = CliRunner().invoke(
        main, build_arguments(bag_path, output_directory, *extra_arguments), catch_exceptions=False
    )
    assert result.exit_code == expected_exit_code, result.output
    return result.output


def read_summary(output_directory):
    return json.loads((output_directory / "summary.json").read_text())


def has_equal_weights(first, second):
    """Return whether the runs in two output directories wrote identical weight tensors."""
    first, second = (load_file(directory / "weights.safetensors") for directory in (first, second))
    return all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("recipe", ["misfit", "mmnet", "lut", "misfit_paper"])
def test_recipe_improves_held_out_metrics_and_writes_weights_that_pipeline_loads(recipe, bag_path, tmp_path):
    teacher = ["--teacher=mmnet"] if recipe == "lut" else []
    # MM-Net needs more steps to improve, since it starts with a good mix and a pretrained gate.
    steps = 240 if recipe == "mmnet" else 40
    run_train_command(
        bag_path, tmp_path, "--recipe", recipe, f"--steps={steps}", "--set=train.learning_rate=0.004", *teacher
    )
    before, after = (read_summary(tmp_path)[key] for key in ("before", "after"))
    assert after["information kept"] > before["information kept"] and after["edges kept"] > before["edges kept"]

    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert events.Scalars("held out/information kept")[-1].value == pytest.approx(after["information kept"])
    assert events.Images("held out")[-1].step == steps
    pipeline = Pipeline.create({"weights": str(tmp_path / "weights.safetensors")})
    assert pipeline.backend.architecture == recipe
    assert pipeline.process(FLIGHT.visible(0), FLIGHT.thermal(0), 0).fused.shape == (240, 320, 3)


@pytest.mark.parametrize(
    ("config", "name", "value"),
    [
        ("no_attention", "attention", False),
        ("no_kl", "lambda_kl", 0),
        ("l1_weight_1", "lambda_l1", 1),
        ("gated_images", "gated_input", "images"),
    ],
)
def test_ablation_config_overrides_one_paper_setting(config, name, value, bag_path, tmp_path):
    run_train_command(
        bag_path, tmp_path, "--recipe=misfit_paper", "--steps=1", "--config", CONFIG_DIRECTORY / f"{config}.yaml"
    )
    paper_settings = {"attention": True, "lambda_kl": 10, "lambda_l1": 100, "held_out": 0.2, "gated_input": "features"}
    actual = {key: read_summary(tmp_path)["job"][f"train.{key}"] for key in paper_settings}
    assert actual == paper_settings | {name: value}


def test_killed_run_resumes_to_identical_weights(bag_path, tmp_path):
    options = "--steps=40", "--set=train.checkpoint_steps=10"
    with subprocess.Popen(
        [sys.executable, "-m", "misfit_ros", *build_arguments(bag_path, tmp_path / "killed", *options)]
    ) as process:
        while not (tmp_path / "killed/checkpoint.safetensors").exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    assert not (tmp_path / "killed/weights.safetensors").exists()
    assert "train.steps was 40" in run_train_command(bag_path, tmp_path / "killed", "--steps=50", expected_exit_code=1)
    assert "resuming from step" in run_train_command(
        bag_path, tmp_path / "killed", "--steps=40", "--set=train.workers=1"
    )
    run_train_command(bag_path, tmp_path / "uninterrupted", "--steps=40")
    assert has_equal_weights(tmp_path / "killed", tmp_path / "uninterrupted")
    assert "holds a finished run" in run_train_command(
        bag_path, tmp_path / "uninterrupted", "--steps=40", expected_exit_code=1
    )


@pytest.mark.parametrize(("script", "skipped_count"), [("misfit", 0), ("train", 1)])
def test_entry_point_scripts_train_with_data_loader_worker(script, skipped_count, bag_path, tmp_path):
    arguments = build_arguments(bag_path, tmp_path, "--steps=2", "--set=train.workers=1")[skipped_count:]
    completed = subprocess.run(
        [sys.executable, CONFIG_DIRECTORY.parents[1] / "scripts" / script, *arguments], capture_output=True
    )
    assert (completed.returncode, read_summary(tmp_path)["steps"]) == (0, 2), completed.stderr


def test_distributed_training_averages_gradients_of_two_processes(bag_path, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [
        *launcher,
        "--nproc-per-node=2",
        "-m",
        "misfit_ros",
        *build_arguments(bag_path, tmp_path / "two", "--steps=4"),
    ]
    completed = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True)
    assert completed.stdout.count("Wrote") == 1
    run_train_command(bag_path, tmp_path / "one", "--steps=4")
    assert read_summary(tmp_path / "two")["before"] == pytest.approx(read_summary(tmp_path / "one")["before"], abs=1e-4)
    assert not has_equal_weights(tmp_path / "one", tmp_path / "two")


def test_fine_tuning_restores_hidden_heat_in_held_out_frames_and_prints_metrics(bag_path, tmp_path):
    network = load_fusion_network("misfit")
    network.gate.head.bias.data[:4] -= 4  # closes the gate to heat that only thermal sees
    save_weights(impaired_path := tmp_path / "impaired.safetensors", network)
    options = f"--from={impaired_path}", "--steps=30", "--set=train.learning_rate=0.004"
    output, summary = run_train_command(bag_path, tmp_path / "run", *options), read_summary(tmp_path / "run")
    assert summary["before"]["planted heat marked"] < 0.4 < 0.6 < summary["after"]["planted heat marked"]
    assert f"{summary['before']['edges kept']:8.3f}{summary['after']['edges kept']:8.3f}" in output
    assert "holds a lut network" in run_train_command(bag_path, tmp_path / "other", "--from=lut", expected_exit_code=1)


def test_cache_is_aligned_reused_and_excludes_frozen_and_blank_frames(tmp_path):
    def freeze_then_blank_thermal(frame):
        time_s = FLIGHT.stamp_to_time_s(frame.stamp_ns)
        if frame.camera is Camera.THERMAL and time_s > 1:
            return replace(frame, load=lambda: FLIGHT.thermal(1) * np.uint16(time_s < 1.7))
        return frame

    write_bag(map(freeze_then_blank_thermal, FLIGHT.frames()), tmp_path / "bag")
    job = TrainingJob("misfit", (tmp_path / "bag",), tmp_path / "run", TrainingSettings())
    (cached,) = cache_recordings(job)
    assert 5 <= len(cached.indices) <= 7
    assert cached.load_frame(0).shape == pytest.approx((0.72 * 256, 0.72 * 320, 4), abs=8)

    written_ns = cached.directory.stat().st_mtime_ns
    assert cache_recordings(job)[0].directory.stat().st_mtime_ns == written_ns
    shutil.rmtree(tmp_path / "bag")
    write_bag(FLIGHT.frames(), tmp_path / "bag")
    assert len(cache_recordings(job)[0].indices) == 10


def test_training_rejects_directory_with_single_photo_pair(tmp_path):
    for camera, image in (("visible", FLIGHT.visible(0)), ("thermal", FLIGHT.thermal(0))):
        (tmp_path / "photos" / camera).mkdir(parents=True)
        cv2.imwrite(str(tmp_path / "photos" / camera / "1.png"), image)
    assert "needs a recording with two usable frames" in run_train_command(
        tmp_path / "photos", tmp_path / "run", expected_exit_code=1
    )


def test_split_places_validation_frames_after_training_frames():
    recordings = [FrameRange(Path("a"), range(10)), FrameRange(Path("b"), range(1)), FrameRange(Path("c"), range(3))]
    training, validation = split_recordings(recordings, TrainSettings())
    assert [frame_range.indices for frame_range in training.ranges] == [range(8), range(1), range(2)]
    assert [frame_range.indices for frame_range in validation.ranges] == [range(8, 10), range(2, 3)]
    training, validation = split_recordings(recordings, TrainSettings(split="recording"))
    assert (training.ranges, validation.ranges) == (tuple(recordings[:2]), tuple(recordings[2:]))


def test_training_rejects_locked_or_unwritable_output_directory(bag_path, tmp_path):
    with subprocess.Popen(
        [sys.executable, "-m", "misfit_ros", *build_arguments(bag_path, tmp_path, "--steps=100000")]
    ) as process:
        while not (tmp_path / "tensorboard").exists():
            assert process.poll() is None
            time.sleep(0.01)
        try:
            assert "another run is training" in run_train_command(
                bag_path, tmp_path, "--steps=1", "--overwrite", expected_exit_code=1
            )
        finally:
            process.kill()
    (tmp_path / "full").mkdir()
    (tmp_path / "full/.lock").mkdir()
    assert run_train_command(bag_path, tmp_path / "full", expected_exit_code=1).count("\n") == 1


def test_cache_skips_unaligned_frames_and_logs_their_count(tmp_path, caplog):
    def replace_thermal_with_noise(frame):
        noise = np.random.default_rng(frame.stamp_ns).integers(0, 999, (128, 160), np.uint16)
        return replace(frame, load=noise.copy) if frame.camera is Camera.THERMAL else frame

    write_bag(map(replace_thermal_with_noise, FLIGHT.frames()), tmp_path / "bag")
    with pytest.raises(RecordingError, match="live and aligned"):
        cache_recordings(TrainingJob("misfit", (tmp_path / "bag",), tmp_path / "run", TrainingSettings()))
    assert "skipped 10 frames" in caplog.text
