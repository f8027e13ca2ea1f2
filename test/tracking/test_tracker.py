"""The tracker on constructed detections."""

import cv2
import numpy as np
import pytest

from misfit_ros.detection import Detections
from misfit_ros.tracking.tracker import TRACK_TIMEOUT_S, Tracker

STILL, PAN = np.eye(3), np.array([[1, 0, 15.0], [0, 1, 0], [0, 0, 1]])
GROUND = np.full((200, 400), 80, np.uint8)


class TrackerDriver:
    """Feeds a tracker one frame of square detections for each call, with a score threshold of 0.5."""

    def __init__(self):
        self._tracker, self._time_s = Tracker(), 0.0

    def update(self, *centres, score=0.9, motion=STILL, elapsed_s=0.1, grey=GROUND, size_px=10.0):
        count = len(centres)
        detections = Detections(np.reshape(centres, (-1, 2)) * 1.0, np.full((count, 2), size_px), np.full(count, score))
        self._time_s += elapsed_s
        self._tracker.add_camera_motion(motion)
        return self._tracker.update(detections, grey, round(self._time_s * 1e9), 0.5).reported

    def get_ids(self, *centres, **options):
        """Run `update`, and return the ids of the reported tracks in the order of `centres`."""
        tracks = sorted(self.update(*centres, **options), key=lambda track: centres.index(track.centre))
        return [track.track_id for track in tracks]


def test_occluded_track_keeps_its_id_while_the_camera_pans():
    tracker = TrackerDriver()
    assert tracker.get_ids((20, 50)) == [1]
    for _ in range(19):
        tracker.update(motion=PAN)
    assert tracker.get_ids((20, 50), (320, 50), motion=PAN) == [2, 1]
    assert tracker.get_ids((320, 50), elapsed_s=TRACK_TIMEOUT_S + 0.1) == [3]


def test_low_score_detection_continues_a_track_but_starts_none():
    tracker = TrackerDriver()
    assert tracker.get_ids((20, 50), score=0.45) == []
    assert tracker.get_ids((20, 50), score=0.55) == [1]
    assert tracker.get_ids((21, 50), (90, 50), score=0.45) == [1]
    assert [tracker.get_ids((21, 50), score=0.45, elapsed_s=2) for _ in range(5)] == [[]] * 5
    assert tracker.get_ids((21, 50), score=0.55) == [1]


def test_crossing_tracks_keep_their_ids():
    tracker = TrackerDriver()
    assert [tracker.get_ids((5 * step, 50), (102 - 5 * step, 52)) for step in range(21)] == [[1, 2]] * 21


def test_track_score_rises_above_that_of_a_single_detection():
    tracker = TrackerDriver()
    scores = [tracker.update((20, 50), score=0.6)[0].score for _ in range(20)]
    assert scores[0] == 0.6 and scores == sorted(scores) and 0.83 < scores[-1] < 0.84
    assert [track.track_id for track in tracker.update((200, 50), (20, 50), score=0.6)] == [1, 2]


def test_crosshair_is_suppressed_but_a_person_followed_by_the_camera_is_reported():
    grey = cv2.drawMarker(GROUND.copy(), (100, 50), 255, cv2.MARKER_CROSS, 12)
    cv2.ellipse(grey, (300, 50), (2, 5), 0, 0, 360, 255, -1)
    moving, hovering = TrackerDriver(), TrackerDriver()
    assert [moving.get_ids((100, 50), (300, 50), grey=grey, motion=PAN) for _ in range(8)][3:] == [[2]] * 5
    assert [hovering.get_ids((100, 50), (300, 50), grey=grey) for _ in range(8)] == [[1, 2]] * 8


def test_lying_person_who_stays_on_the_same_pixels_over_flowing_water_is_reported():
    body = np.zeros(GROUND.shape, np.float32)
    for end, level in (((93, 44), 1.0), ((107, 44), 0.8), ((95, 58), 0.9), ((105, 58), 0.95), ((100, 42), 1.0)):
        cv2.line(body, (100, 50), end, level, 2)
    grey = (GROUND + 175 * cv2.GaussianBlur(body, (0, 0), 0.8)).astype(np.uint8)
    tracker, flow = TrackerDriver(), np.array([[1, 0, 2.0], [0, 1, 0], [0, 0, 1]])
    assert [tracker.get_ids((100, 50), grey=grey, motion=flow, size_px=18.0) for _ in range(30)] == [[1]] * 30


def test_assignment_is_global_when_the_nearest_pair_is_wrong():
    tracker = TrackerDriver()
    assert tracker.get_ids((100, 50), (110, 50)) == [1, 2]
    assert tracker.get_ids((106, 50), (116, 50)) == [1, 2]


def test_walker_keeps_the_id_through_an_occlusion_beside_a_stationary_track():
    tracker = TrackerDriver()
    for step in range(10):
        tracker.update((100 + 4 * step, 50), (150, 60))
    for _ in range(8):
        tracker.update((150, 60))
    assert tracker.get_ids((172, 50), (150, 60)) == [1, 2]


def test_shrinking_boxes_do_not_pass_a_person_s_id_to_a_wheel():
    tracker = TrackerDriver()
    for _ in range(30):
        tracker.update((200, 50), size_px=160.0, elapsed_s=0.03)
    ids = [tracker.get_ids((200, 50), size_px=size_px, elapsed_s=0.03) for size_px in (90.0, 45.0, 25.0)]
    assert ids[0] == [1] and 1 not in ids[1] + ids[2]


def test_small_target_beside_a_near_person_ranks_last_until_it_separates():
    tracker, sizes = Tracker(), np.array([(60.0, 180), (12, 12), (12, 12)])
    detections = Detections(np.array([(100.0, 100), (132, 110), (200, 110)]), sizes, np.array([0.9, 0.8, 0.6]))
    tracker.update(detections[np.array([0])], GROUND, 0, 0.5)
    result = tracker.update(detections, GROUND, 10**8, 0.5)
    assert [track.centre for track in result.reported] == [(100, 100), (200, 110), (132, 110)]
    assert (result.reported[-1].score, result.unreported) == (pytest.approx(0.3), [])
    detections.centres[1, 0] += 8
    result = tracker.update(detections, GROUND, 2 * 10**8, 0.5)
    assert [(track.track_id, track.centre[0]) for track in result.reported] == [(1, 100), (2, 140), (3, 200)]


@pytest.mark.parametrize(("has_earlier_text", "expected_counts"), [(True, [0, 0, 0, 0]), (False, [1, 1, 1, 0])])
def test_text_is_not_reported_once_three_other_frames_show_it_still(has_earlier_text, expected_counts):
    tracker, grey = TrackerDriver(), GROUND.copy()
    grey[42:58, 49:52] = grey[49:52, 42:58] = 255
    for _ in range(4):
        tracker.update(motion=PAN, grey=grey if has_earlier_text else GROUND)
    assert [len(tracker.update((50, 50), motion=PAN, grey=grey, size_px=30.0)) for _ in range(4)] == expected_counts
