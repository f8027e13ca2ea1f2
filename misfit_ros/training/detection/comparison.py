"""Paired comparison of two detectors on the same validation frames."""

from dataclasses import dataclass

from scipy.stats import binom

from misfit_ros.frames import Array

SIGNIFICANCE_LEVEL = 0.05
MIN_PEOPLE_FOR_EQUAL_RECALL = 60
"""With this many people and no net loss, the rule of three bounds a real loss of recall at about 5%."""


@dataclass(frozen=True)
class DetectorComparison:
    """The number of people found and of false alarms in each validation frame, before and after fine-tuning."""

    person_count: int
    before: Array
    """N x 2: each frame's people found and false alarms."""
    after: Array

    def get_rejection_reason(self) -> str:
        """Return how the new detector is significantly worse, or "" if it is not."""
        found_changes, false_alarm_changes = (self.after - self.before).T
        if _is_significant_increase(-found_changes):
            return "they find fewer of your held-out people"
        if _is_significant_increase(false_alarm_changes) and self.after[:, 1].mean() > 2 * self.before[:, 1].mean() + 1:
            return "they raise far more false alarms"
        return ""

    def get_inconclusive_reason(self) -> str:
        """Return why the data do not show that the new detector is better, or "" if they do."""
        found_changes, false_alarm_changes = (self.after - self.before).T
        keeps_recall = self.person_count >= MIN_PEOPLE_FOR_EQUAL_RECALL and found_changes.sum() >= 0
        if _is_significant_increase(found_changes) or (keeps_recall and _is_significant_increase(-false_alarm_changes)):
            return ""
        (old_found, old_false_alarms), (new_found, new_false_alarms) = self.before.sum(axis=0), self.after.sum(axis=0)
        return (
            f"there are too few held-out people ({self.person_count}) for a difference this small: the new weights "
            f"find {new_found} with {new_false_alarms} false alarms, and the old {old_found} with {old_false_alarms}"
        )


def _is_significant_increase(changes: Array) -> bool:
    """Run a one-sided sign test of the summed increases in `changes` against the summed decreases."""
    increase, total = int(changes.clip(0).sum()), int(abs(changes).sum())
    return bool(binom.sf(increase - 1, total, 0.5) < SIGNIFICANCE_LEVEL)
