"""Tests that images which contradict the warp end the lock, and that images without evidence hold it."""

import cv2
import numpy as np
import pytest


def transform_image(image, zoom=1.0, roll_deg=0.0, shift_fraction=0.0):
    """Zoom and rotate `image` about its centre, and shift it right by a fraction of its width."""
    height, width = image.shape[:2]
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), roll_deg, zoom)
    matrix[0, 2] += shift_fraction * width
    return cv2.warpAffine(image, matrix, (width, height), borderMode=cv2.BORDER_REFLECT)


def render_noise(image, mean, sigma, size=None):
    """Return Gaussian noise in the shape of `image`. With `size`, it is upsampled from that size, like smoke."""
    height, width = image.shape[:2]
    noise = np.random.default_rng(int(image.sum())).normal(mean, sigma, (size or (width, height))[::-1])
    grey = cv2.convertScaleAbs(cv2.resize(noise, (width, height), interpolation=cv2.INTER_CUBIC))
    return cv2.merge([grey] * 3) if image.ndim == 3 else grey


@pytest.fixture
def locked_harness(make_harness, worker):
    """Return a harness that is tracking at 30 Hz, and whose later searches never finish."""
    harness = make_harness(worker=worker)
    harness.align_next_pair(rate_hz=30)
    worker.run_jobs()
    assert harness.run_for(0.1, rate_hz=30)[-1].state == "tracking"
    return harness


@pytest.mark.parametrize(
    ("changes", "rate_hz"),
    [({"zoom": 4}, 30), ({"zoom": 4}, 1), ({"zoom": 1.2}, 5), ({"roll_deg": 10}, 30), ({"shift_fraction": 0.06}, 30)],
)
def test_first_contradicting_pair_ends_the_lock(locked_harness, changes, rate_hz):
    def modify_pair(visible, thermal):
        return transform_image(visible, **changes), thermal

    assert locked_harness.align_next_pair(rate_hz=rate_hz).locked
    alignments = [locked_harness.align_next_pair(modify_pair, rate_hz) for _ in range(3)]
    assert [(alignment.state, alignment.confidence) for alignment in alignments] == [("unconfirmed", 0)] * 3


def test_only_a_supporting_pair_restores_a_contradicted_lock(locked_harness):
    assert not locked_harness.align_next_pair(lambda visible, thermal: (transform_image(visible, 4), thermal)).locked
    assert locked_harness.run_for(0.3, locked_harness.darken_visible)[-1].state == "unconfirmed"
    assert locked_harness.aligner.get_held_alignment((640, 480), (320, 256)).state == "unconfirmed"
    assert locked_harness.run_for(0.3)[-1].state == "tracking"


@pytest.mark.parametrize(
    "modify_pair",
    [
        lambda visible, thermal: (render_noise(visible, 40, 12), thermal),
        lambda visible, thermal: (render_noise(visible, 170, 12, (6, 4)), thermal),
        lambda visible, thermal: (visible, render_noise(thermal, 128, 6)),
    ],
    ids=["darkness_at_high_gain", "smoke", "featureless_thermal"],
)
def test_pairs_without_structure_hold_the_lock(locked_harness, modify_pair):
    alignments = locked_harness.run_for(1, modify_pair)
    assert all(alignment.locked for alignment in alignments)
    assert alignments[-1].state == "holding"


@pytest.mark.parametrize("gap_ns", [33_000_000, 10**9])
def test_unreported_zoom_of_real_pair_ends_the_lock(make_harness, data, gap_ns):
    visible, thermal = (
        cv2.imread(str(next((data / "wisard_rock" / camera).glob("00003.*")))) for camera in ("visible", "thermal")
    )
    visible, thermal = cv2.resize(visible[..., ::-1], (960, 540), interpolation=cv2.INTER_AREA), thermal[..., 0]
    aligner = make_harness().aligner
    assert [aligner.update(visible, thermal, index * gap_ns).state for index in range(3)] == ["tracking"] * 3
    # An off-centre crop is outside the search range, so the aligner cannot reacquire the warp.
    zoomed = cv2.resize(visible[40:175, 200:440], (960, 540))
    assert aligner.update(zoomed, thermal, 3 * gap_ns).state == "unconfirmed"
