"""Output of a fusion evaluation as JSON, as a text table and as a self-contained HTML page."""

import base64
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from misfit_ros.evaluation.methods import BaselineMethod
from misfit_ros.evaluation.metric_specs import METRIC_GROUPS, METRIC_SPECS
from misfit_ros.evaluation.report_files import list_reported_settings, write_json, write_page
from misfit_ros.evaluation.scoring import FusionEvaluation, ScoredPair
from misfit_ros.frames import Array
from misfit_ros.imaging.codecs import compress_image
from misfit_ros.imaging.resizing import resize_to_max_side
from misfit_ros.views import render_attention_map

FORMAT_VERSION = 1
MAX_EXAMPLE_COUNT = 6
MAX_EXAMPLE_SIDE_PX = 640
_HEADLINE_SUBJECTS = {
    "salient_percent": "People who are among the most salient things in the image, in percent of {person_count}",
    "hidden_percent": "Brightness kept of people whom only thermal sees, in percent",
    "tinted_percent": "False colour, in percent of the image",
    "qabf": "Edges kept from both cameras, by Qabf",
}


def write_fusion_report(
    evaluation: FusionEvaluation,
    scored_pairs: Iterable[ScoredPair],
    dataset_name: str,
    output_directory: Path,
    detection_conclusions: Sequence[str] = (),
) -> None:
    """Consume `scored_pairs`, and write report.json and report.html into `output_directory`.

    `scored_pairs` must iterate over `evaluation.score_pairs()`. `detection_conclusions` summarise the detection
    report in the same directory, if there is one.
    """
    example_stride = max(math.ceil(evaluation.selection.pair_count / MAX_EXAMPLE_COUNT), 1)
    examples = [
        _render_example(evaluation, scored_pair)
        for index, scored_pair in enumerate(scored_pairs)
        if index % example_stride == 0 and index < example_stride * MAX_EXAMPLE_COUNT
    ]
    summary = _build_summary(evaluation, dataset_name)
    output_directory.mkdir(exist_ok=True)
    write_json(output_directory / "report.json", summary)
    write_page(
        output_directory / "report.html",
        **summary,
        method_titles=[_format_method(evaluation, method) for method in evaluation.methods],
        tables=_build_tables(evaluation),
        detection_conclusions=detection_conclusions,
        conclusions=format_fusion_conclusions(evaluation),
        examples=examples,
    )


def format_fusion_conclusions(evaluation: FusionEvaluation) -> list[str]:
    """Return a sentence for each headline metric with every method's mean, best first, starting with salience.

    A last sentence gives the residual alignment error if a misalignment was added.
    """
    means, person_count = _compute_means_by_metric(evaluation), sum(row["people"] for row in evaluation.rows)
    sentences = (
        [] if person_count else ["Salience was not measured, because no person is labelled where both cameras see."]
    )
    for key, subject in _HEADLINE_SUBJECTS.items():
        spec, best_methods = METRIC_SPECS[key], _find_best_methods(evaluation, key, means.get(key, {}))
        entries = [
            f"{_format_method(evaluation, method)} {spec.format_value(mean)}"
            for method, mean in sorted(
                means.get(key, {}).items(), key=lambda item: item[1], reverse=not spec.lower_is_better
            )
        ]
        if entries:
            tie = f" The first {len(best_methods)} are tied." * (len(best_methods) > 1)
            sentences.append(f"{subject.format(person_count=person_count)}: {', '.join(entries)}.{tie}")
    if (error_px := evaluation.compute_median_alignment_error_px()) is not None:
        sentences.append(
            f"Of {evaluation.selection.misalign_px:g} px of misalignment, a median of {error_px:.1f} px was left."
        )
    return sentences


def format_metrics_table(evaluation: FusionEvaluation) -> str:
    """Format the mean metrics as a plain-text table with one row per metric and one column per method."""
    rows = [["", *(_format_method(evaluation, method) for method in evaluation.methods)]]
    rows += [
        [row["spec"].title, *(cell["text"] for cell in row["cells"])]
        for table in _build_tables(evaluation).values()
        for row in table
    ]
    title_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([title.ljust(title_width), *map(str.rjust, cells, widths)]) for title, *cells in rows)


def _format_method(evaluation: FusionEvaluation, method: str) -> str:
    return f"{method} (baseline)" if isinstance(evaluation.methods[method], BaselineMethod) else method


def _compute_means_by_metric(evaluation: FusionEvaluation) -> dict[str, dict[str, float]]:
    """Return the finite means, keyed by metric and then by method. A metric that has none is omitted."""
    means: dict[str, dict[str, float]] = {}
    for method, method_means in evaluation.compute_means().items():
        for key, mean in method_means.items():
            if math.isfinite(mean):
                means.setdefault(key, {})[method] = mean
    return means


def _find_best_methods(evaluation: FusionEvaluation, key: str, means: dict[str, float]) -> list[str]:
    return METRIC_SPECS[key].find_best_methods({name: evaluation.get_metric_values(name, key) for name in means}, means)


def _build_tables(evaluation: FusionEvaluation) -> dict[str, list[dict[str, Any]]]:
    """Return the rows of each group of metrics, each with its `spec` and `cells`. Unmeasured metrics are omitted."""
    means = _compute_means_by_metric(evaluation)
    return {
        group: [
            {"spec": spec, "cells": _build_cells(evaluation, key, means[key])}
            for key, spec in specs.items()
            if key in means
        ]
        for group, specs in METRIC_GROUPS.items()
    }


def _build_cells(evaluation: FusionEvaluation, key: str, means: dict[str, float]) -> list[dict[str, Any]]:
    """Return each method's `text`, `rank` ("best", "tied" or empty) and `quartiles` for the metric `key`.

    The quartiles are the five numbers of a box plot, scaled so that all methods together span 0 to 100.
    """
    best_methods = _find_best_methods(evaluation, key, means)
    values = {name: evaluation.get_metric_values(name, key) for name in means}
    quartiles = {name: np.percentile(row[np.isfinite(row)], (0, 25, 50, 75, 100)) for name, row in values.items()}
    low, high = np.min(list(quartiles.values())), np.max(list(quartiles.values()))
    texts = {name: METRIC_SPECS[key].format_value(means.get(name, math.nan)) for name in evaluation.methods}
    return [
        {
            "text": text,
            "rank": "" if name not in best_methods else "best" if text == texts[best_methods[0]] else "tied",
            "quartiles": (100 * (quartiles[name] - low) / (high - low)).round(1).tolist()
            if name in means and high > low
            else [],
        }
        for name, text in texts.items()
    ]


def _build_summary(evaluation: FusionEvaluation, dataset_name: str) -> dict[str, Any]:
    """Return the content of report.json, which also supplies variables to the HTML template."""
    selection = evaluation.selection
    return {
        "format_version": FORMAT_VERSION,
        "dataset": dataset_name,
        "source": os.path.commonpath([path.absolute() for path in selection.input_paths]),
        "pair_count": len(evaluation.rows),
        "left_out": selection.yielded_count - len(evaluation.rows),
        "misalign_px": selection.misalign_px,
        "reference": "as recorded" if evaluation.assumes_aligned_input else "as aligned",
        "locked_count": sum(row["locked"] for row in evaluation.rows),
        "alignment_error_px": evaluation.compute_median_alignment_error_px(),
        "baselines": [name for name, method in evaluation.methods.items() if isinstance(method, BaselineMethod)],
        "means": evaluation.compute_means(),
        "settings": list_reported_settings(selection.settings),
        "pairs": evaluation.rows,
    }


def _render_example(evaluation: FusionEvaluation, scored_pair: ScoredPair) -> dict[str, Any]:
    """Return a pair's name and two rows of (label, JPEG data URL): its inputs and outputs, then its attention maps."""
    visible, thermal = (
        resize_to_max_side(scored_pair.visible, MAX_EXAMPLE_SIDE_PX),
        resize_to_max_side(scored_pair.thermal, MAX_EXAMPLE_SIDE_PX),
    )
    images = [("visible", visible), ("thermal", thermal)]
    images += [
        (_format_method(evaluation, label), resize_to_max_side(output.image, MAX_EXAMPLE_SIDE_PX))
        for label, output in scored_pair.outputs.items()
        if label not in ("visible", "thermal")
    ]
    attention_maps = [
        (f"{label}: {camera} attention", render_attention_map(source, attention))
        for label, output in scored_pair.outputs.items()
        for (camera, source), attention in zip(images[:2], output.attention, strict=False)
    ]
    return {
        "name": scored_pair.name,
        "rows": [[(label, _encode_jpeg_data_url(image)) for label, image in row] for row in (images, attention_maps)],
    }


def _encode_jpeg_data_url(image: Array) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(compress_image(image, '.jpg').tobytes()).decode()}"
