"""The detection report: metrics at the configured sensitivity, and the curve of recall against false alarms."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from misfit_ros.detection import get_score_threshold
from misfit_ros.evaluation.detections import DetectionMetrics
from misfit_ros.evaluation.report_files import list_reported_settings, write_json, write_page
from misfit_ros.settings import Settings

SENSITIVITY_STEP_COUNT, BASELINE_POINT_COUNT = 20, 40
JSON_FILE_NAME, HTML_FILE_NAME = "hot_spots.json", "hot_spots.html"


def format_detection_conclusions(report: dict[str, Any]) -> list[str]:
    """Summarise a report from `write_detection_report`: recall, false alarms and AP50, then the baseline's recall."""
    false_alarm_text = f"{report['false_alarms_a_frame']:.2f} false alarms a frame"
    prefix = f"Hot spots in {report['dataset']} ({report['frames']} image{'s' * (report['frames'] != 1)})"
    if not report["people"]:
        return [f"{prefix}: nobody is labelled in these images, and there were {false_alarm_text}."]
    return [
        f"{prefix}: found {report['found_percent']:.1f}% of {report['people']} people, with {false_alarm_text}; "
        f"AP50 {report['ap50']:.3f}.",
        f"The baseline, a top-hat filter with as many false alarms, finds {report['top_hat_found_percent']:.1f}%.",
    ]


def write_detection_report(
    metrics: DetectionMetrics,
    baseline_metrics: DetectionMetrics,
    settings: Settings,
    dataset_name: str,
    output_directory: Path,
) -> dict[str, Any]:
    """Write hot_spots.json and hot_spots.html into `output_directory`, and return the JSON's content.

    The baseline's recall is reported at the false alarm rate that `metrics` has at the sensitivity in `settings`.
    """
    sensitivity, default_values = settings.hot_spots.sensitivity, Settings().get_values()

    def compute_curve_point(sensitivity: float) -> dict[str, float]:
        recall_percent, false_alarms = metrics.compute_operating_point(threshold := get_score_threshold(sensitivity))
        values = {"threshold": threshold, "found_percent": recall_percent, "false_alarms_a_frame": false_alarms}
        return {"sensitivity": sensitivity} | {name: round(value, 3) for name, value in values.items()}

    report: dict[str, Any] = {
        "dataset": dataset_name,
        "changed_settings": {
            name: value for name, value in list_reported_settings(settings).items() if value != default_values[name]
        },
        "frames": len(metrics.frames),
        "people": metrics.person_count,
        **compute_curve_point(sensitivity),
        "ap50": round(metrics.compute_average_precision(), 3),
        "top_hat_found_percent": round(
            baseline_metrics.compute_recall_percent(compute_curve_point(sensitivity)["false_alarms_a_frame"]), 3
        ),
        "curve": [compute_curve_point(step / SENSITIVITY_STEP_COUNT) for step in range(SENSITIVITY_STEP_COUNT + 1)],
    }
    max_false_alarms = 5 * max(math.ceil(report["false_alarms_a_frame"] / 4), 1)
    report["top_hat_curve"] = _compute_baseline_curve(baseline_metrics, max_false_alarms)
    conclusions = format_detection_conclusions(report)
    output_directory.mkdir(exist_ok=True)
    write_json(output_directory / JSON_FILE_NAME, report)
    write_page(output_directory / HTML_FILE_NAME, **report, conclusions=conclusions, max_false_alarms=max_false_alarms)
    return report


def _compute_baseline_curve(metrics: DetectionMetrics, max_false_alarms_per_frame: float) -> list[dict[str, float]]:
    """Return operating points of `metrics`, from no detection to at least `max_false_alarms_per_frame` if it can.

    The thresholds are the scores at evenly spaced ranks, because the baseline's scores have no fixed scale.
    """
    scores = -np.sort(-np.concatenate([detections.scores for detections, _, _ in metrics.frames]))
    scores = scores[: metrics.person_count + math.ceil(max_false_alarms_per_frame * len(metrics.frames))]
    ranks = np.unique(np.linspace(0, len(scores) - 1, min(BASELINE_POINT_COUNT, len(scores))).round().astype(int))
    points = [(0.0, 0.0), *map(metrics.compute_operating_point, scores[ranks])]
    return [{"found_percent": round(recall, 3), "false_alarms_a_frame": round(rate, 3)} for recall, rate in points]
