"""Tests of the fusion evaluation and of its report."""

import json
import re
import shutil

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

from misfit_ros.cli.main import main
from misfit_ros.evaluation.methods import MethodOutput, NetworkMethod
from misfit_ros.evaluation.metric_specs import METRIC_SPECS
from misfit_ros.evaluation.person_labels import LabelledPeople
from misfit_ros.evaluation.salience import PersonScorer
from misfit_ros.evaluation.scoring import FusionEvaluation
from misfit_ros.evaluation.selection import PairSelection
from misfit_ros.evaluation.visibility import compute_hidden_contrast_percent, compute_target_retention_percent
from misfit_ros.inference.weights import get_shipped_path
from misfit_ros.pipeline import Pipeline, Preparer
from misfit_ros.recordings import open_recording
from misfit_ros.recordings.flight import Flight, Mount
from misfit_ros.settings import Settings

IMAGE_SIZE = (320, 240)
ALIGNMENT_OFF = Settings().apply_changes({"alignment.mode": "off", "threads": 1})


def write_image_pairs(directory, flight):
    """Write four pairs from `flight` as PNG files, with HTML markup in their names, and return `directory`."""
    for camera in ("visible", "thermal"):
        (directory / camera).mkdir()
    for index in range(4):
        thermal = cv2.normalize(flight.thermal(index), None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
        cv2.imwrite(str(directory / f"visible/<i>{index}.png"), flight.visible(index)[..., ::-1])
        cv2.imwrite(str(directory / f"thermal/<i>{index}.png"), thermal)
    return directory


@pytest.fixture(scope="module")
def pairs_directory(tmp_path_factory):
    """Return a directory of four visible and thermal pairs that are aligned pixel for pixel."""
    flight = Flight(
        visible_size=IMAGE_SIZE, thermal_size=IMAGE_SIZE, mount=Mount(fov_ratio=1, offset=(0, 0), roll_deg=0)
    )
    return write_image_pairs(tmp_path_factory.mktemp("pairs"), flight)


def run_evaluate(*arguments):
    return CliRunner().invoke(main, ["evaluate", "--set", "threads=1", *map(str, arguments)])


def test_evaluate_compares_models_weights_files_and_directories(pairs_directory, tmp_path):
    precomputed_directory, weights = (
        str(shutil.copytree(pairs_directory / "thermal", tmp_path / "<b>$x^$")),
        str(get_shipped_path("lut")),
    )
    method_options = [
        argument for method in ("lut", weights, precomputed_directory) for argument in ("--method", method)
    ]
    result = run_evaluate(pairs_directory, "-o", tmp_path / "out", "--limit", 2, *method_options)
    assert result.exit_code == 0, result.output
    report = json.loads((tmp_path / "out/report.json").read_text(), parse_constant=pytest.fail)
    assert [pair["name"] for pair in report["pairs"]] == ["<i>0", "<i>2"]
    means = report["means"]
    assert means["lut"] == means[weights]
    assert means["lut"]["targets_percent"] > 80
    assert means["lut"]["ms_ssim_visible"] > means[precomputed_directory]["ms_ssim_visible"]
    assert [means[precomputed_directory][key] for key in ("mse_thermal", "uqi_thermal", "targets_percent")] == [
        0,
        1,
        None,
    ]
    assert f"{means['lut']['qabf']:.3f}" in result.output

    page = (tmp_path / "out/report.html").read_text()
    assert re.findall(r'(?:src|href)="([^:]*)', page) == ["data"] * (2 * (5 + 4))
    assert "&lt;b&gt;$x^$" in page
    assert re.search(
        r"only thermal sees.*: lut \d+, .*lut.safetensors \d+. The first 2 are tied", page.partition("<h2>")[0]
    )
    assert "Salience was not measured" in result.output
    assert not [name for name in report["settings"] if name.startswith("alerts.")]
    assert not re.search("<[bi]>", page)


class AlignedThermalMethod:
    """Stub fusion method that outputs the thermal image warped by the pipeline's alignment."""

    def __init__(self, extend):
        self.extend = extend

    def compute_output(self, name, prepared, seed):
        return MethodOutput(
            np.dstack([prepared.mesh.warp_image(prepared.thermal_grey, IMAGE_SIZE, extend=self.extend)] * 3)
        )


def score_first_pair(directory, mode, misalign_px):
    """Score the first pair in `directory` with AlignedThermalMethod, under the alignment mode `mode`."""
    selection = PairSelection(
        open_recording([directory], ALIGNMENT_OFF.apply_changes({"alignment.mode": mode})), 1, misalign_px
    )
    (scored_pair,) = FusionEvaluation(
        selection, {"": AlignedThermalMethod(extend=misalign_px is not None)}
    ).score_pairs()
    return scored_pair


def test_misaligned_pair_is_scored_against_unshifted_thermal(pairs_directory):
    assert score_first_pair(pairs_directory, "off", 0).metrics[""]["mse_thermal"] == 0
    shifted, realigned = score_first_pair(pairs_directory, "off", 20), score_first_pair(pairs_directory, "auto", 20)
    assert np.array_equal(shifted.thermal, cv2.imread(str(pairs_directory / "thermal/<i>0.png"), cv2.IMREAD_GRAYSCALE))
    assert np.array_equal(shifted.outputs[""].image[12:, 16:, 0], shifted.thermal[:-12, :-16])
    assert realigned.metrics[""]["mse_thermal"] < shifted.metrics[""]["mse_thermal"] / 5


def test_report_gives_residual_alignment_error(pairs_directory, tmp_path):
    for mode, min_error_px, max_error_px in (("off", 19, 21), ("auto", 0, 2)):
        run_evaluate(
            pairs_directory,
            "-o",
            tmp_path / mode,
            "--limit",
            1,
            "--method",
            "brighter",
            "--misalign",
            20,
            "--set",
            f"alignment.mode={mode}",
        )
        report = json.loads((tmp_path / mode / "report.json").read_text())
        assert min_error_px < report["alignment_error_px"] < max_error_px


def find_best_methods(metric, values):
    return METRIC_SPECS[metric].find_best_methods(values, {name: row.mean() for name, row in values.items()})


def test_methods_tie_when_difference_is_small_or_not_significant():
    base, noise = np.linspace(0.3, 0.7, 10), np.tile([0.2, -0.2], 5)
    values = {
        "worse": base - 0.05,
        "noisy": base - 0.04 + noise,
        "best": base,
        "close": base - 0.005,
        "none": base * np.nan,
    }
    assert find_best_methods("qabf", values) == ["best", "close", "noisy"]


def test_noisy_method_is_not_tied_when_a_lower_error_is_beaten():
    values = {"noisy": np.tile([428.9, 28.9], 2), "steady": np.full(4, 162.2), "best": np.full(4, 145.0)}
    assert find_best_methods("mse_visible", values) == ["best"]


def test_network_method_equals_the_whole_pipeline(pairs_directory):
    visible, thermal = (cv2.imread(str(pairs_directory / camera / "<i>3.png")) for camera in ("visible", "thermal"))
    result = Pipeline(ALIGNMENT_OFF).process(visible, thermal[..., 0], 0, restart=True)
    prepared = Preparer(ALIGNMENT_OFF).prepare(visible, thermal[..., 0], 0)
    output = NetworkMethod(ALIGNMENT_OFF).compute_output("", prepared, 0)
    assert result.hot_spots
    assert np.array_equal(output.image, result.fused)
    assert np.array_equal(output.attention[1], result.attention_thermal)


@pytest.mark.parametrize("label_kind", ["visible_boxes", "thermal_boxes", "labels"])
def test_report_leads_with_salience_pooled_over_people(tmp_path, label_kind):
    directory, rng = tmp_path / "flight <7>", np.random.default_rng(0)
    for name in ("visible", "thermal", label_kind):
        (directory / name).mkdir(parents=True)
    # All four people are warm, but only the one in the first pair shows in the visible image.
    for index, columns in enumerate([[40], [40, 80, 120]]):
        visible, thermal = rng.integers(60, 100, (120, 160, 3), np.uint8), rng.integers(40, 60, (120, 160), np.uint8)
        mask = np.zeros_like(thermal)
        for x in columns:
            body = np.s_[54:66, x - 4 : x + 4]
            thermal[body], mask[body] = 240, 2
            visible[44:76, x - 14 : x + 14] = 80
            visible[body] = 80 if index else 250
        cv2.imwrite(str(directory / f"visible/{index}.png"), visible)
        cv2.imwrite(str(directory / f"thermal/{index}.png"), thermal)
        if label_kind == "labels":
            cv2.imwrite(str(directory / f"labels/{index}.png"), mask)
        else:
            (directory / label_kind / f"{index}.txt").write_text(
                "".join(f"0 {x / 160} 0.5 0.05 0.1\n" for x in columns)
            )
    options = ["--set", "alignment.mode=off", "--method", "visible", "--method", "thermal"]
    result = run_evaluate(
        directory, "-o", tmp_path / "out", *options, *["--person-class", 2] * (label_kind == "labels")
    )
    assert result.exit_code == 0, result.output
    means = json.loads((tmp_path / "out/report.json").read_text())["means"]
    for metric in ["salient_percent"] + ["seen_percent"] * (label_kind == "labels"):
        assert (means["visible"][metric], means["thermal"][metric]) == (25, 100)
    assert means["visible"]["noise_speck_percent"] == means["visible"]["ground_tinted_percent"] == 0
    summary = (tmp_path / "out/report.html").read_text().partition("<h2>")[0]
    assert "<h1>Fused images of flight &lt;7&gt;</h1>" in summary
    assert summary.index("in percent of 4: thermal (baseline) 100, visible (baseline) 25.") < summary.index("Qabf")


@pytest.mark.parametrize(("distractor_count", "expected_percent"), [(3, 100), (4, 0)])
def test_person_is_salient_among_at_most_three_stronger_peaks(distractor_count, expected_percent):
    visible = np.full((120, 400, 3), 80, np.uint8)
    fused = visible.copy()
    fused[56:64, 46:54] = 150
    for index in range(distractor_count):
        fused[56:64, 116 + 70 * index : 124 + 70 * index] = (255, 160, 0)
    prepared = Preparer(ALIGNMENT_OFF).prepare(visible, fused[..., 0], 0)
    scorer = PersonScorer(prepared, LabelledPeople(np.array([(49.5, 59.5, 8, 8), (900, 60, 8, 8)])))
    metrics = scorer.compute_metrics(fused, fused[..., 0] - 80)
    assert scorer.person_count == 1
    assert metrics["salient_percent"] == metrics["attended_percent"] == expected_percent
    assert metrics["tinted_patch_count"] == distractor_count
    assert metrics["ground_tinted_percent"] == pytest.approx(100 * 64 * distractor_count / (120 * 400), rel=0.03)
    assert metrics["clothing_shift"] < 0.5
    assert scorer.compute_metrics(visible, np.zeros((15, 50), np.uint8))["attended_percent"] == 0


def run_trial(directory, output_directory, trial, *arguments):
    result = run_evaluate(directory, "-o", output_directory, "--trial", trial, "--limit", 1, *arguments)
    assert result.exit_code == 0, result.output
    return json.loads((output_directory / "trial.json").read_text())


def test_cold_alignment_trial_measures_the_added_warp(pairs_directory, tmp_path):
    unaligned = run_trial(pairs_directory, tmp_path / "off", "rig", "--set", "alignment.mode=off")
    aligned = run_trial(pairs_directory, tmp_path / "auto", "rig")
    assert (unaligned["within_10_px_percent"], unaligned["locked_percent"]) == (0, 0)
    assert aligned["median_error_px"] < 2 and aligned["locked_percent"] == 100


def test_label_alignment_trial_measures_distance_between_matched_people(pairs_directory, tmp_path):
    directory = shutil.copytree(pairs_directory, tmp_path / "set")
    for name, rows in {
        "visible_boxes": "0 0.2 0.5 0.1 0.1\n0 0.6 0.5 0.1 0.1",
        "thermal_boxes": "0 0.625 0.5 0.1 0.15\n0 0.225 0.5 0.1 0.15",
    }.items():
        (directory / name).mkdir()
        (directory / name / "<i>0.txt").write_text(rows)
    for trial, expected_px in (("centres", 8), ("heads", 10)):
        metrics = run_trial(directory, tmp_path / trial, trial, "--set", "alignment.mode=off")
        assert (metrics["people"], metrics["median_error_px"]) == (2, pytest.approx(expected_px, abs=0.01))


def test_visible_search_trial_counts_found_people(tmp_path):
    rng = np.random.default_rng(0)
    visible = (rng.integers(0, 25, (480, 640, 1)) + np.array([40, 90, 60])).astype(np.uint8)
    visible[234:246, 156:164] = (200, 40, 20)
    for name in ("visible", "thermal", "visible_boxes"):
        (tmp_path / "set" / name).mkdir(parents=True)
    cv2.imwrite(str(tmp_path / "set/visible/0.png"), visible)
    cv2.imwrite(str(tmp_path / "set/thermal/0.png"), rng.integers(40, 60, (120, 160), np.uint8))
    (tmp_path / "set/visible_boxes/0.txt").write_text("0 0.25 0.5 0.02 0.03\n0 0.75 0.5 0.02 0.03\n")
    metrics = run_trial(tmp_path / "set", tmp_path / "out", "visible_search")
    assert (metrics["people"], metrics["found_percent"], metrics["false_alarms_a_frame"]) == (2, 50, 0)


@pytest.mark.parametrize("thermal_weight", [0.0, 0.5, 1.0])
def test_hidden_contrast_equals_thermal_weight_of_linear_blend(thermal_weight):
    visible = np.random.default_rng(0).integers(30, 60, (200, 200, 3), np.uint8)
    prepared = Preparer(ALIGNMENT_OFF).prepare(visible, visible[..., 0], 0)

    def fuse(grey):
        return cv2.addWeighted(visible, 1 - thermal_weight, np.dstack([grey] * 3), thermal_weight, 0)

    assert compute_hidden_contrast_percent(prepared, fuse(prepared.thermal_grey), fuse) == pytest.approx(
        100 * thermal_weight, abs=1
    )


def test_unaligned_pair_is_scored_in_camera_overlap(tmp_path):
    scored_pair = score_first_pair(write_image_pairs(tmp_path, Flight(visible_size=IMAGE_SIZE)), "auto", None)
    assert scored_pair.locked
    assert np.mean(scored_pair.outputs[""].image == 0) > 0.2
    assert scored_pair.metrics[""]["mse_thermal"] == 0


@pytest.mark.parametrize(
    ("fuse", "expected_percent"),
    [
        (lambda visible, grey: np.dstack([grey] * 3), 100),
        (lambda visible, grey: visible, 0),
        (lambda visible, grey: np.maximum(visible, grey[..., None]), 50),
        (lambda visible, grey: visible // 2 + (grey.max() - 40), 0),
    ],
)
def test_target_retention_counts_only_locally_visible_targets(fuse, expected_percent):
    visible = np.full((256, 256, 3), 30, np.uint8)
    visible[:, 128:] = 220
    prepared = Preparer(ALIGNMENT_OFF).prepare(
        visible, np.random.default_rng(0).integers(40, 43, (256, 256), np.uint8), 0
    )
    fused = fuse(visible, prepared.thermal_grey)
    assert (
        compute_target_retention_percent(prepared, fused, lambda grey: fuse(visible, grey), seed=0) == expected_percent
    )


def test_target_retention_counts_targets_in_upsampled_thermal():
    thermal = np.random.default_rng(0).integers(40, 43, (64, 64), np.uint8)
    prepared = Preparer(ALIGNMENT_OFF).prepare(np.full((1024, 1024, 3), 30, np.uint8), thermal, 0)

    def fuse(grey):
        return np.dstack([cv2.resize(grey, (1024, 1024))] * 3)

    assert compute_target_retention_percent(prepared, fuse(thermal), fuse, seed=0) == 100


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("missing", "must contain exactly one image named <i>0, but contains 0"),
        ("small", "is 8x8, but its visible image is 320x240"),
        ("misaligned", "cannot be scored with an added misalignment"),
        ("unknown", "is not a directory, a weights file or one of misfit, lut, mmnet"),
    ],
)
def test_evaluate_rejects_invalid_method_without_writing_report(pairs_directory, tmp_path, fault, message):
    directory = tmp_path / "precomputed"
    if fault != "unknown":
        directory.mkdir()
    if fault == "small":
        cv2.imwrite(str(directory / "<I>000.jpg"), np.zeros((8, 8), np.uint8))
    result = run_evaluate(
        pairs_directory, "-o", tmp_path / "out", "--method", directory, "--misalign", 5 * (fault == "misaligned")
    )
    assert (result.exit_code, (tmp_path / "out").exists()) == (1, False)
    assert message in result.output
