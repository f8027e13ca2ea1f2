"""Tests of the training labels from saved marks, and of the position grid for manual marks."""

import json
import shutil

import numpy as np
import pytest
from mgrs import MGRS

from misfit_ros.datasets.labels import read_labelled_images
from misfit_ros.datasets.review_frames import read_list_script
from misfit_ros.errors import RecordingError
from misfit_ros.frames import Capture
from misfit_ros.geolocation.coordinates import EnuOrigin
from misfit_ros.geolocation.estimate import estimate_target
from misfit_ros.pipeline import Pipeline
from misfit_ros.review.position_grid import GRID_COLUMNS, GRID_ROWS, build_position_grid
from misfit_ros.settings.thermal import ThermalSettings


def load_images(directory):
    return [image.load() for image in read_labelled_images(directory, ThermalSettings())]


def compute_ignore_mask(image, angle_rad=0.0):
    """Return which pixels the ignore boxes cover if their centres rotate with the image but their sides do not."""
    rotation = np.array([(np.cos(angle_rad), np.sin(angle_rad)), (-np.sin(angle_rad), np.cos(angle_rad))])
    pixels = np.stack(np.meshgrid(*map(np.arange, image.grey.shape[::-1])), 2)[::2, ::2] @ rotation
    masks = (np.abs(pixels - box[:2] @ rotation) <= box[2:] / 2 for box in image.ignore_boxes)
    return sum(mask[..., 0] & mask[..., 1] for mask in masks) > 0


def test_version_1_marks_label_only_reviewed_ground(version_1_directory):
    (image,) = load_images(version_1_directory / "review")
    assert image.person_boxes[:, :2] == pytest.approx(np.array([(80, 70)]), abs=2)
    for angle_rad in (0, np.pi / 4):
        background_px = 2 * np.argwhere(~compute_ignore_mask(image, angle_rad))[:, ::-1]
        distances_px = np.abs(background_px[:, None] - [(80, 70), (240, 180)]).max(axis=2)
        assert distances_px.min(axis=0).max() == 0 and distances_px.min(axis=1).max() < 36


def test_version_1_files_use_latest_verdict_and_reject_invalid_content(version_1_directory, tmp_path):
    directory = shutil.copytree(version_1_directory / "review", tmp_path / "review")
    saved = json.loads((directory / "marks.json").read_bytes())
    later_marks = {
        "1": {"verdict": "", "tracks": [1], "when": 1e14},
        "2": {"verdict": "person", "tracks": [2], "when": 1e14},
    }
    (directory / "marks (1).json").write_text(json.dumps(saved | {"marks": later_marks}), "utf-8-sig")
    assert len(load_images(directory)[0].person_boxes) == 2
    for text, cause in [
        (json.dumps(saved).replace('"not"', '"Person"'), "Person"),
        (json.dumps(saved | {"review": "other"}), "another review"),
        (json.dumps(saved | {"version": 3}), "newer release"),
    ]:
        (directory / "marks.json").write_text(text)
        with pytest.raises(RecordingError, match=cause):
            load_images(directory)


def test_conflicts_and_visible_marks_are_ignored_in_training(review_directory, tmp_path):
    directory = shutil.copytree(review_directory, tmp_path / "review")
    with pytest.raises(RecordingError, match="Save marks"):
        load_images(directory)
    record = read_list_script(directory / "frames" / "records_0.js")[20]
    first, second, *_ = (boxes["thermal"] for boxes in record["detections"].values() if "thermal" in boxes)

    def write_marks(name, *rows):
        marks = {
            f"{camera} {box}": {"source": record[camera]["source"], "camera": camera, "box": box}
            | {"fields": {"verdict" if box else "checked": [{"value": value, "clock": clock}]}}
            for camera, box, value, clock in rows
        }
        (directory / name).write_text(json.dumps({"version": 2, "review": "any", "marks": marks}))

    write_marks("a_marks.json", ("thermal", first, "not", {"a": 1}), ("thermal", second, "not", {"a": 1}))
    write_marks(
        "b_marks.json",
        ("thermal", first, "person", {"a": 1, "b": 1}),
        ("thermal", second, "person", {"b": 1}),
        ("visible", [0.5, 0.5, 0.02, 0.02], "person", {"b": 1}),
        ("thermal", None, True, {"b": 1}),
    )
    (image,) = load_images(directory)
    ((x, y, _, _),) = image.person_boxes
    assert (x, y) == pytest.approx((320 * first[0] - 0.5, 256 * first[1] - 0.5))
    assert image.grey[round(y), round(x)] > np.percentile(image.grey, 98)
    mask = compute_ignore_mask(image)
    assert mask[round(128 * second[1]), round(160 * second[0])] and mask[64, 80] and mask.mean() < 0.05


@pytest.fixture(scope="module")
def pipeline():
    return Pipeline.create({"model": "lut", "ground.visible_fov_deg": 60})


@pytest.mark.parametrize(("pitch_deg", "longitude_deg"), [(-90, 11.0), (-50, 12.0), (-15, 179.9999)])
def test_position_grid_agrees_with_estimator(pipeline, pitch_deg, longitude_deg):
    """The second longitude is a border between MGRS zones, and the last view includes the horizon."""
    capture = Capture(None, 47.0, longitude_deg, height_m=80, yaw_deg=10, pitch_deg=pitch_deg, roll_deg=0)
    visible = np.random.default_rng(0).integers(90, 110, (120, 160, 3), np.uint8)
    projection = pipeline.process(visible, None, 0, restart=True, search=False, capture=capture).visible_projection
    grid = build_position_grid(projection)
    located_count = 0
    for index, (east, north, inverse_depth, error_m, _, method) in list(enumerate(grid["nodes"]))[::5]:
        row, column = divmod(index, GRID_COLUMNS)
        observation = projection.create_observation(
            (160 * column / (GRID_COLUMNS - 1) - 0.5, 120 * row / (GRID_ROWS - 1) - 0.5)
        )
        estimate = estimate_target([observation], projection.compute_range_prior(observation.ray, 0))
        if not inverse_depth:
            assert not estimate.method or estimate.error_m > 150
            continue
        located_count += 1
        offset_m = np.array([east, north]) * 1000 / inverse_depth
        assert offset_m == pytest.approx(estimate.offset_m[:2], abs=0.5)
        assert 0.85 < error_m / estimate.error_m < 1.6 and grid["methods"][int(method)] == estimate.method
        prefix = MGRS().toMGRS(*EnuOrigin(47.0, longitude_deg).convert_to_geodetic(offset_m))[:-10]
        (matrix,) = (square["matrix"] for square in grid["mgrsSquares"] if square["prefix"] == prefix)
        position = MGRS().toLatLon(prefix + "".join(f"{int(value):05}" for value in np.dot(matrix, [*offset_m, 1])))
        assert EnuOrigin(47.0, longitude_deg).convert_to_enu(*position) == pytest.approx(offset_m, abs=2.5)
    assert located_count == 20 if pitch_deg < -20 else 0 < located_count < 15
