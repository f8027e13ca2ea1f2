"""Titles, descriptions and tie margins of the fusion metrics, and the rule that decides ties between methods."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from misfit_ros.frames import Array


@dataclass(frozen=True)
class MetricSpec:
    """How one metric is presented in the report and compared between methods."""

    title: str
    description: str
    tie_margin: float
    """A mean difference between two methods up to this value is a tie, however small its standard error."""
    decimals: int = 3
    lower_is_better: bool = False
    is_per_person: bool = False
    """Whether the mean over pairs weights each pair by its number of labelled people."""

    def format_value(self, value: float) -> str:
        return f"{value:.{self.decimals}f}" if math.isfinite(value) else "n/a"

    def find_best_methods(self, values_by_method: Mapping[str, Array], means: Mapping[str, float]) -> list[str]:
        """Return the method with the best of `means` and those tied with it, best first, given the per-pair values.

        A method is beaten if its mean differs from the best by more than both `tie_margin` and twice the standard
        error of the paired differences. A method with a mean no better than a beaten one's is never tied, however
        noisy its values are. The list is empty if fewer than two methods have a finite mean.
        """
        names = sorted(
            (name for name in means if math.isfinite(means[name])),
            key=means.__getitem__,
            reverse=not self.lower_is_better,
        )
        if len(names) < 2:
            return []
        gaps = {name: abs(means[name] - means[names[0]]) for name in names}
        for name in names:
            differences = values_by_method[name] - values_by_method[names[0]]
            differences = differences[np.isfinite(differences)]
            standard_error = differences.std(ddof=1) / len(differences) ** 0.5 if len(differences) > 1 else 0
            if gaps[name] > max(self.tie_margin, 2 * standard_error):
                return [tied_name for tied_name in names if gaps[tied_name] < gaps[name]]
        return names


LABELLED_PERSON_METRICS = {
    "salient_percent": MetricSpec(
        "People who are salient (%)",
        "At most three other places in the image differ as much from their surroundings as the person does.",
        2, 0, is_per_person=True,
    ),
    "attended_percent": MetricSpec(
        "People at peaks of attention (%)", "The same test on the thermal attention map.", 2, 0, is_per_person=True
    ),
    "seen_percent": MetricSpec(
        "People seen (%)", "Their mean colour differs visibly from their surroundings'.", 2, 0, is_per_person=True
    ),
}  # fmt: skip
SYNTHETIC_PERSON_METRICS = {
    "hidden_percent": MetricSpec(
        "Hidden people's brightness kept (%)",
        "Warm figures are drawn into thermal alone, in shade. This much of their brightness reaches the image.",
        5, 0,
    ),
    "hidden_worst_percent": MetricSpec("The same for the worst tenth (%)", "The 10th percentile in each pair.", 5, 0),
    "hidden_attended_percent": MetricSpec(
        "Hidden people attended (%)", "Those figures on which thermal attention is in its top tenth.", 2, 0
    ),
    "targets_percent": MetricSpec(
        "Small targets seen (%)", "The fraction of warm specks, drawn into thermal, that change the image.", 2, 1
    ),
}  # fmt: skip
CLUTTER_METRICS = {
    "tinted_percent": MetricSpec(
        "False colour (% of the image)",
        "The area whose colour differs plainly from the visible camera's. It competes with people for the eye.",
        0.3, 1, True,
    ),
    "ground_tinted_percent": MetricSpec(
        "Ground tinted (%)", "The same away from labelled people, where both cameras see.", 0.1, 2, True
    ),
    "tinted_patch_count": MetricSpec("Tinted patches a frame", "Strongly recoloured patches there.", 0.5, 1, True),
    "clothing_shift": MetricSpec(
        "Colour shift on clothing", "The CIELAB chroma change on labelled people.", 1, 1, True, is_per_person=True
    ),
    "noise_speck_percent": MetricSpec(
        "Noise specks (%)", "The pixels that thermal noise of 3 levels changes visibly.", 0.01, 3, True
    ),
}  # fmt: skip
DETAIL_METRICS = {
    "qabf": MetricSpec("Qabf", "The fraction of both cameras' edges that the image keeps.", 0.01),
    "vif": MetricSpec("VIF", "How much of what an eye could see in each source survives, summed over both.", 0.02),
    "mi": MetricSpec("MI (bits)", "How well the image's grey levels predict those of the two sources.", 0.1),
    "en": MetricSpec("EN (bits)", "How widely the image's grey levels are spread. Noise raises it too.", 0.05),
}
SIMILARITY_METRICS = {
    f"{key}_{camera}": MetricSpec(
        f"{title}, {camera}", f"{description} the {camera} image.", tie_margin, decimals, key == "mse"
    )
    for key, title, description, tie_margin, decimals in (
        ("mse", "MSE", "The mean squared difference from", 10, 1),
        ("psnr", "PSNR (dB)", "Closeness, on a logarithmic scale, to", 0.3, 2),
        ("uqi", "UQI", "Agreement in local brightness, contrast and pattern with", 0.01, 3),
        ("ms_ssim", "MS-SSIM", "Agreement in structure, at five scales, with", 0.01, 3),
        ("nmi", "NMI", "The fraction of information held in common with", 0.01, 3),
    )
    for camera in ("visible", "thermal")
}
METRIC_GROUPS = {
    "Labelled people": LABELLED_PERSON_METRICS,
    "Synthetic people": SYNTHETIC_PERSON_METRICS,
    "False colour and noise": CLUTTER_METRICS,
    "Detail": DETAIL_METRICS,
    "Likeness to each source": SIMILARITY_METRICS,
}
METRIC_SPECS = {key: spec for specs in METRIC_GROUPS.values() for key, spec in specs.items()}
