"""Tests of the detection metrics and of the detection report of `misfit evaluate`."""

import json
import re

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

from misfit_ros.cli.main import main
from misfit_ros.datasets.labels import AnnotatedImage
from misfit_ros.detection import Detections
from misfit_ros.evaluation.detections import DetectionMetrics
from misfit_ros.recordings.flight import Flight


def test_detection_metrics_match_detections_to_people_one_to_one():
    person_boxes, ignore_boxes = (
        np.array([(20, 20, 10, 10), (28, 20, 10, 10), (90, 20, 10, 10.0)]),
        np.array([(60, 60, 9, 9.0)]),
    )
    centres = np.array([(24, 20), (60, 60), (50, 20), (19, 20.0)])
    metrics = DetectionMetrics()
    metrics.add_frame(
        Detections(centres, np.full((4, 2), 10.0), np.array([0.9, 0.8, 0.7, 0.6])),
        AnnotatedImage(None, person_boxes, ignore_boxes),
    )
    assert metrics.compute_operating_point(0.85) == pytest.approx((100 / 3, 0))
    assert metrics.compute_operating_point(0.65) == pytest.approx((100 / 3, 1))
    assert metrics.compute_operating_point(0.5) == pytest.approx((200 / 3, 1))
    # Only the third of the detections that are not ignored reaches an IoU of 0.5.
    assert metrics.compute_average_precision() == pytest.approx(1 / 3 * 1 / 3)


def test_evaluate_reports_recall_curve_for_labelled_directory(tmp_path):
    flight = Flight()
    for name in ("thermal", "labels"):
        (tmp_path / "set" / name).mkdir(parents=True)
    normalised_centres = (
        flight.map_to_thermal([(person.x, person.y) for person in flight.get_people(3)]) + 0.5
    ) / flight.thermal_size
    cv2.imwrite(str(tmp_path / "set/thermal/1.png"), flight.thermal(3))
    (tmp_path / "set/labels/1.txt").write_text(
        "".join(f"0 {x} {y} 0.02 0.05\n" for x, y in [*normalised_centres[:3], (0.02, 0.03)])
    )
    result = CliRunner().invoke(main, f"evaluate {tmp_path}/set -o {tmp_path}/out --model lut", catch_exceptions=False)
    assert "found 75.0% of 4 people, with 1.00 false alarms a frame" in result.output
    curve = json.loads((tmp_path / "out/hot_spots.json").read_text())["curve"]
    for key in ("found_percent", "false_alarms_a_frame"):
        assert [point[key] for point in curve] == sorted(point[key] for point in curve)
    page = (tmp_path / "out/hot_spots.html").read_text()
    assert "<h1>People found in set</h1>" in page and "<code>model=lut</code>" in page
    for name in ("detector", "baseline"):
        points = np.array(re.findall(r"([\d.]+),([\d.]+)", re.search(f'id="{name}".*', page)[0]), float)
        assert points[:, 1].min() == 250 - 2.4 * 75
    command = f"evaluate {tmp_path}/set -o {tmp_path}/large --thermal-variant double_size"
    assert "set as double_size (1 image): found 75.0% of 4 people" in CliRunner().invoke(main, command).output
    ((tmp_path / "set").rename(tmp_path / "nobody") / "labels/1.txt").write_text("")
    result = CliRunner().invoke(main, f"evaluate {tmp_path}/nobody -o {tmp_path}/empty --hot-spots")
    assert "nobody is labelled in these images, and there were 4.00 false alarms" in result.output
