"""Evaluation of several fusion methods on the same pairs, against the same reference images."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any, cast

import cv2
import numpy as np

from misfit_ros.errors import RecordingError, SettingsError
from misfit_ros.evaluation.methods import FusionMethod, MethodOutput, PrecomputedMethod
from misfit_ros.evaluation.metric_specs import METRIC_SPECS
from misfit_ros.evaluation.metrics import compute_fusion_metrics
from misfit_ros.evaluation.person_labels import PersonLabels
from misfit_ros.evaluation.salience import PersonScorer
from misfit_ros.evaluation.selection import NamedPair, PairSelection, compute_alignment_error_px
from misfit_ros.evaluation.visibility import compute_false_colour_percent
from misfit_ros.frames import Array, Size, get_image_size
from misfit_ros.pipeline import Pipeline, Preparer
from misfit_ros.preprocessing.aligned_pair import AlignedPair
from misfit_ros.recordings.fusing import prepare_recording

MAX_SIDE_PX = 1280
"""Larger images are downsampled to this size for scoring, since the metrics' windows are only a few pixels wide."""


@dataclass(frozen=True)
class ScoredPair:
    """The images and metrics of one evaluated pair. `outputs` and `metrics` are keyed by method name."""

    name: str
    locked: bool
    visible: Array
    thermal: Array
    """The grey thermal reference that the outputs were scored against, on the visible grid."""
    outputs: dict[str, MethodOutput]
    metrics: dict[str, dict[str, float]]
    person_count: int
    """The labelled people whom both cameras see."""


@dataclass
class FusionEvaluation:
    """Scores `methods` on each pair of `selection`. Only metrics are retained, so memory use stays nearly constant."""

    selection: PairSelection
    methods: Mapping[str, FusionMethod]
    labels: PersonLabels | None = None
    rows: list[dict[str, Any]] = field(default_factory=list)
    """One entry per scored pair, as written under "pairs" in report.json."""

    def __post_init__(self) -> None:
        has_precomputed = any(isinstance(method, PrecomputedMethod) for method in self.methods.values())
        if has_precomputed and self.selection.misalign_px:
            raise SettingsError(
                "a directory of precomputed images cannot be scored with an added misalignment "
                f"(--misalign {self.selection.misalign_px:g})"
            )
        self.assumes_aligned_input = has_precomputed or self.selection.misalign_px is not None
        """Whether the input is treated as already aligned, which makes the reference independent of the aligner."""

    def score_pairs(self) -> Iterator[ScoredPair]:
        """Score each usable pair with every method, append its metrics to `rows`, and yield it.

        Raises RecordingError if no pair can be scored.
        """
        settings = self.selection.settings
        pipeline = Pipeline(settings)  # its preparer also classifies an undeclared polarity
        unaligned_settings = settings.apply_changes({"alignment.mode": "off", "alignment.calibration": ""})
        reference_preparer = Preparer(unaligned_settings, None, pipeline.detector.is_black_hot)
        for pair, prepared in prepare_recording(self.selection, pipeline.preparer):
            named_pair = cast(NamedPair, pair)
            reference = prepared
            if self.assumes_aligned_input and prepared.usable and named_pair.unshifted_pair:
                reference = reference_preparer.prepare_pair(
                    replace(named_pair.unshifted_pair, is_time_jump=pair.is_time_jump, motion_samples=None)
                )
            scored_pair = self._score_pair(named_pair.name, prepared, reference) if prepared.usable else None
            if scored_pair:
                self.rows.append(
                    {
                        "name": scored_pair.name,
                        "locked": scored_pair.locked,
                        "people": scored_pair.person_count,
                        "figures": scored_pair.metrics,
                    }
                )
                if self.selection.misalign_px:
                    self.rows[-1]["alignment_error_px"] = compute_alignment_error_px(
                        prepared.alignment, self.selection.misalign_px
                    )
                yield scored_pair
        if not self.rows:
            raise RecordingError("no pair can be scored: every pair has a frozen or blank camera")

    def get_metric_values(self, method: str, metric: str) -> Array:
        """Return the value of `metric` for `method` in each pair, which is NaN where it is undefined."""
        return np.array([row["figures"][method][metric] for row in self.rows], float)

    def compute_median_alignment_error_px(self) -> float | None:
        """Return the median residual error of the synthetic misalignment, or None if none was added."""
        errors_px = [row["alignment_error_px"] for row in self.rows if "alignment_error_px" in row]
        return median(errors_px) if errors_px else None

    def compute_means(self) -> dict[str, dict[str, float]]:
        """Return the mean over pairs, keyed by method and then by metric. A metric with no finite value is NaN."""
        return {
            method: {metric: self._compute_mean(method, metric) for metric in METRIC_SPECS} for method in self.methods
        }

    def _compute_mean(self, method: str, metric: str) -> float:
        values = self.get_metric_values(method, metric)
        weights = np.array([row["people"] if METRIC_SPECS[metric].is_per_person else 1 for row in self.rows])
        valid_mask = np.isfinite(values) & (weights > 0)
        return float(np.average(values[valid_mask], weights=weights[valid_mask])) if valid_mask.any() else math.nan

    def _score_pair(self, name: str, prepared: AlignedPair, reference: AlignedPair) -> ScoredPair | None:
        """Score every method's output for `prepared` where both cameras overlap, or return None if they do not.

        `reference` supplies the thermal image and the alignment that the outputs are compared with.
        """
        scale = min(MAX_SIDE_PX / max(get_image_size(prepared.visible)), 1)
        width, height = (max(round(scale * length), 1) for length in get_image_size(prepared.visible))
        size = width, height
        thermal = reference.mesh.warp_image(reference.thermal_grey, size, extend=True)
        overlap = _find_inner_box(
            reference.mesh.compute_edge_distance_px(*reference.mesh.compute_remap_coordinates(size)) >= 0
        )
        if not thermal[overlap].size:
            return None
        visible = _resize_to_grey(prepared.visible, size)[overlap]
        outputs = {
            label: method.compute_output(name, prepared, len(self.rows)) for label, method in self.methods.items()
        }
        people = self.labels and self.labels.read_people(name, reference)
        scorer = PersonScorer(reference, people) if people else None
        metrics = {
            label: dict.fromkeys(METRIC_SPECS, math.nan)
            | compute_fusion_metrics(visible, thermal[overlap], _resize_to_grey(output.image, size)[overlap])
            | output.metrics
            | {"tinted_percent": compute_false_colour_percent(prepared.visible, output.image)}
            | (
                scorer.compute_metrics(output.image, output.attention[1] if output.attention else None)
                if scorer
                else {}
            )
            for label, output in outputs.items()
        }
        person_count = scorer.person_count if scorer else 0
        return ScoredPair(name, prepared.alignment.locked, prepared.visible, thermal, outputs, metrics, person_count)


def _resize_to_grey(rgb: Array, size: Size) -> Array:
    return cv2.resize(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), size, interpolation=cv2.INTER_AREA)


def _find_inner_box(coverage_mask: Array) -> tuple[slice, slice]:
    """Return the (row, column) slices of a large rectangle whose border lies inside `coverage_mask`.

    Starting from the mask's bounding box, the least covered side moves inwards until all four are fully covered.
    """
    left, top, width, height = cv2.boundingRect(coverage_mask.view(np.uint8))
    edges = [top, top + height, left, left + width]
    while (box := coverage_mask[edges[0] : edges[1], edges[2] : edges[3]]).size:
        covered_fractions = [side.mean() for side in (box[0], box[-1], box[:, 0], box[:, -1])]
        if min(covered_fractions) == 1:
            break
        worst_side = covered_fractions.index(min(covered_fractions))
        edges[worst_side] += -1 if worst_side % 2 else 1
    return slice(*edges[:2]), slice(*edges[2:])
