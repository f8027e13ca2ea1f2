import pytest

from misfit_ros.outputs import target_queue
from misfit_ros.outputs.target_queue import SendPeriods, TargetQueue


@pytest.fixture
def queue():
    return TargetQueue(SendPeriods(message_s=0, update_s=1, repeat_s=30, repeat_spacing_s=2))


def pop_reports(queue, now_s):
    return list(iter(lambda: queue.pop_report(now_s), None))


def test_queue_sends_thermal_then_visible_then_the_latest_update(queue, build_alert):
    queue.add_alert(build_alert(1))
    pop_reports(queue, 0)
    for alert in (build_alert(1, "updated", 11), build_alert(1, "updated", 12), build_alert(2, sensor="visible")):
        queue.add_alert(alert)
    queue.add_alert(build_alert(3))
    assert [report.label for report in pop_reports(queue, 0.5)] == ["Hot spot 3", "Visible 2"]
    assert [(report.alert.position.latitude_deg, report.is_new) for report in pop_reports(queue, 1)] == [(12, False)]


def test_first_position_and_thermal_confirmation_do_not_wait(queue, build_alert):
    for alert in (build_alert(1, sensor="visible", position=None), build_alert(1, sensor="visible"), build_alert(1)):
        queue.add_alert(alert)
        assert [(report.alert, report.is_new) for report in pop_reports(queue, 0)] == [(alert, True)]


def test_target_is_withdrawn_only_with_its_last_track(queue, build_alert):
    queue.add_alert(build_alert(1, "raised", 11))
    queue.add_alert(build_alert(2, "raised", 12, target_id=1))
    assert [report.alert.position.latitude_deg for report in pop_reports(queue, 0)] == [12]
    queue.add_alert(build_alert(2, "retracted", target_id=1))
    assert [(report.alert.position.latitude_deg, report.is_withdrawn) for report in pop_reports(queue, 1)] == [
        (11, False)
    ]
    queue.add_alert(build_alert(1, "updated", target_id=7))
    assert [(report.alert.target_id, report.is_withdrawn) for report in pop_reports(queue, 1)] == [
        (1, True),
        (7, False),
    ]


def test_target_retracted_before_it_is_sent_is_never_sent(queue, build_alert):
    queue.add_alert(build_alert(1))
    queue.add_alert(build_alert(1, "retracted"))
    assert pop_reports(queue, 0) == pop_reports(queue, 100) == []


def test_position_survives_updates_without_one(queue, build_alert):
    queue.add_alert(build_alert(1, "raised", 11))
    queue.add_alert(build_alert(1, "updated", position=None))
    queue.add_alert(build_alert(2, target_id=1, position=None))
    assert [report.alert.position.latitude_deg for report in pop_reports(queue, 0)] == [11]


def test_queue_repeats_targets_in_turn(queue, build_alert):
    queue.add_alert(build_alert(1))
    queue.add_alert(build_alert(2))
    sent = [(now_s, report.alert.target_id) for now_s in range(65) for report in pop_reports(queue, now_s)]
    assert sent == [(0, 1), (0, 2), (30, 1), (32, 2), (60, 1), (62, 2)]


def test_full_queue_drops_a_visible_target_first(queue, build_alert, monkeypatch):
    monkeypatch.setattr(target_queue, "MAX_TARGET_COUNT", 2)
    for alert in (build_alert(1), build_alert(2, sensor="visible"), build_alert(3)):
        queue.add_alert(alert)
    assert [report.alert.target_id for report in pop_reports(queue, 0)] == [1, 3]
