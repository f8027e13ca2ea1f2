"""Tests of alert delivery over DDS, and of the view streams that share the link with the alerts."""

import math
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from rclpy.qos import DurabilityPolicy, QoSProfile
from sensor_msgs.msg import NavSatStatus

from misfit_ros import views
from misfit_ros.demo.harness import NodeHarness, create_unique_namespace
from misfit_ros.frames import Camera
from misfit_ros.geolocation import GeoPosition
from misfit_ros.geolocation.coordinates import EnuOrigin
from misfit_ros.imaging.video_packets import TopicDecoder
from misfit_ros.pipeline import Pipeline
from misfit_ros.preprocessing.preparer import create_pair
from misfit_ros.ros import alert_queue, alerts, link, publishers, view_streams
from misfit_ros.ros.messages import OUTPUT_TOPICS, build_image_message
from misfit_ros.ros.publishers import OutputPublishers
from node_client import DETERMINISTIC_SETTINGS, FAST_SETTINGS, get_stamp_ns, render_image

POSITION = GeoPosition(46.5, 8.25, 5.0, "level ground")


class PublisherHarness(NodeHarness):
    """Runs the node's output publishers in the test's process, on results with chosen tracks."""

    def __init__(self, pair, result):
        super().__init__(create_unique_namespace())
        self.publishers = OutputPublishers(self.node, SimpleNamespace(world_origin=EnuOrigin(46.5, 8.25)))
        self.link = self.publishers._link
        self._pair, self._result = pair, result

    def record_output(self, output, qos=1000):
        """Subscribe to fusion/`output`, and return the list that receives its messages."""
        messages = []
        self.node.create_subscription(OUTPUT_TOPICS[output][0], f"fusion/{output}", messages.append, qos)
        self.wait_until(lambda: output in self.publishers.subscribed_outputs, f"the subscription to {output}", 30)
        return messages

    def publish_tracks(self, *track_ids, target_id=None, hot_spot_fields=(), **result_fields):
        """Publish a result that reports `track_ids`. Each is its own target unless `target_id` is given."""
        template = replace(self._result.hot_spots[0], **{"place": POSITION, **dict(hot_spot_fields)})
        hot_spots = tuple(
            replace(template, track_id=track_id, target_id=target_id or track_id) for track_id in track_ids
        )
        self.publishers.publish_result(self._pair, replace(self._result, hot_spots=hot_spots, **result_fields))

    def wait_for_messages(self, messages, count):
        def count_first_messages():
            return sum(not getattr(message, "crop_update", False) for message in messages)

        self.wait_until(lambda: count_first_messages() >= count, f"{count} messages", 30)

    def close(self):
        self.publishers.close()
        super().close()


@pytest.fixture(scope="module")
def processed_pair():
    pair = create_pair(*(render_image(camera, 0) for camera in Camera), get_stamp_ns(0), 0, False)
    return pair, Pipeline.create(FAST_SETTINGS | DETERMINISTIC_SETTINGS).process_pair(pair)


@pytest.fixture
def harness(ros, processed_pair):
    with closing(PublisherHarness(*processed_pair)) as harness:
        yield harness


def list_track_ids(messages):
    """Return the track of each alert, without the repeats that carry a crop after slow acknowledgements."""
    return [message.hot_spot.track_id for message in messages if not message.crop_update]


def test_node_searches_without_subscribers_and_delivers_the_alerts_later(client, processed_pair):
    client.restart_node(DETERMINISTIC_SETTINGS, outputs=())
    client.publish_pair()
    client.wait_for_diagnostics(lambda: client.get_diagnostic_value("fusion", "thermal_frames") == "1")
    assert client.get_diagnostic_value("fusion", "subscribed_outputs") == ""
    assert client.get_diagnostic_value("fusion", "searched") == "1"

    messages, expected_ids = [], [hot_spot.track_id for hot_spot in processed_pair[1].hot_spots]
    client.subscribe_output("alerts", messages.append)
    client.wait_until(lambda: len(messages) >= len(expected_ids), "the stored alerts", 30)
    assert list_track_ids(messages) == expected_ids != []


@pytest.mark.parametrize("durability", [DurabilityPolicy.VOLATILE, DurabilityPolicy.TRANSIENT_LOCAL])
def test_late_subscriber_receives_more_alerts_than_the_dds_history_holds(harness, monkeypatch, durability):
    monkeypatch.setattr(alert_queue, "STORED_ALERT_PERIOD_S", 0)
    monkeypatch.setattr(alerts, "encode_alert_jpeg", lambda *_: b"")
    track_ids = list(range(1, OUTPUT_TOPICS["alerts"][1] + 11))
    harness.publish_tracks(*track_ids)
    messages = harness.record_output("alerts", QoSProfile(depth=300, durability=durability))
    harness.wait_for_messages(messages, len(track_ids))
    assert list_track_ids(messages) == track_ids


def test_new_alert_is_published_ahead_of_stored_alerts(harness):
    harness.publish_tracks(1, 2)
    with harness.link.lock:  # keeps the link thread from publishing the stored alerts first
        messages = harness.record_output("alerts")
        harness.publish_tracks(2, 3)
    harness.wait_for_messages(messages, 3)
    assert list_track_ids(messages) == [3, 1, 2]


def test_weakest_and_then_oldest_stored_alert_is_discarded_with_warning_at_the_limit(harness, monkeypatch, caplog):
    monkeypatch.setattr(alert_queue, "MAX_QUEUED_ALERTS", 2)
    harness.publish_tracks(1, 2, 3)
    harness.publish_tracks(4, hot_spot_fields={"sensor": "visible"})
    messages = harness.record_output("alerts")
    harness.wait_for_messages(messages, 2)
    assert list_track_ids(messages) == [2, 3]
    assert "discarding the weakest of 2 alerts" in caplog.text


def inject_one_failure(monkeypatch, module, function_name):
    """Make the next call of `function_name` in `module` raise RuntimeError."""
    function = getattr(module, function_name)

    def raise_error(*_, **__):
        monkeypatch.setattr(module, function_name, function)
        raise RuntimeError("injected failure")

    monkeypatch.setattr(module, function_name, raise_error)


def test_alert_is_published_without_crop_if_encoding_fails(harness, monkeypatch):
    messages = harness.record_output("alerts")
    inject_one_failure(monkeypatch, alerts, "encode_alert_jpeg")
    harness.publish_tracks(1, 2)
    harness.wait_for_messages(messages, 2)
    assert [(message.hot_spot.track_id, bool(message.crop.data)) for message in messages] == [(1, False), (2, True)]


def test_alert_that_fails_to_build_is_retried_and_does_not_block_others(harness, monkeypatch):
    messages = harness.record_output("alerts")
    monkeypatch.setattr(alert_queue, "RETRY_PERIOD_S", 1)
    inject_one_failure(monkeypatch, alert_queue, "build_alert_message")
    harness.publish_tracks(1, 2)
    harness.wait_for_messages(messages, 2)
    assert list_track_ids(messages) == [2, 1]


def test_alert_that_fails_to_publish_is_retried_without_another_detection(harness, monkeypatch, caplog):
    monkeypatch.setattr(alert_queue, "RETRY_PERIOD_S", 0.1)
    messages = harness.record_output("alerts")
    inject_one_failure(monkeypatch, harness.publishers._publishers["alerts"], "publish")
    harness.publish_tracks(1)
    assert "injected failure" in caplog.text
    harness.wait_for_messages(messages, 1)
    assert list_track_ids(messages) == [1]


@pytest.mark.parametrize(
    ("output", "builder_name"), [("image", "build_image_message"), ("hot_spots", "build_hot_spots_message")]
)
def test_failure_of_another_output_loses_neither_alert_nor_target(harness, monkeypatch, output, builder_name):
    messages, fixes, _ = map(harness.record_output, ("alerts", "targets", output))
    inject_one_failure(monkeypatch, publishers, builder_name)
    with pytest.raises(RuntimeError, match="injected failure"):
        harness.publish_tracks(1)
    harness.publish_tracks()
    harness.wait_until(lambda: messages and fixes, "the alert and the target", 30)
    assert (list_track_ids(messages), [fix.header.frame_id for fix in fixes]) == ([1], ["target_1"])


def list_alert_events(messages):
    return [(message.hot_spot.track_id, "retracted" if message.retracted else "raised") for message in messages]


def test_osd_track_is_retracted_once_and_alerts_again_when_reported_again(harness):
    messages = harness.record_output("alerts")
    harness.publish_tracks(1, 2)
    for _ in range(2):  # a repeated thermal frame repeats its result
        harness.publish_tracks(2, osd_track_ids=(1, 7))
    harness.publish_tracks(1, 2)
    harness.wait_for_messages(messages, 4)
    assert list_alert_events(messages) == [(1, "raised"), (2, "raised"), (1, "retracted"), (1, "raised")]
    assert (messages[2].mgrs, len(messages[2].crop.data)) == (messages[0].mgrs, 0)


def test_late_subscriber_receives_only_the_last_state_of_a_retracted_track(harness):
    harness.publish_tracks(1, 2)
    harness.publish_tracks(osd_track_ids=(1, 2))
    harness.publish_tracks(2)
    messages = harness.record_output("alerts")
    harness.wait_for_messages(messages, 2)
    assert list_alert_events(messages) == [(1, "retracted"), (2, "raised")]


def test_target_and_markers_are_retracted_with_their_last_track(harness):
    fixes, marker_arrays = map(harness.record_output, ("targets", "markers"))
    harness.publish_tracks(1, 2, target_id=1)
    harness.publish_tracks(3, osd_track_ids=(1,))
    harness.publish_tracks(osd_track_ids=(2,))
    harness.publish_tracks(1)
    harness.wait_until(lambda: len(fixes) >= 4 and len(marker_arrays) >= 4, "four updates", 30)

    expected = [(1, False), (3, False), (1, True), (1, False)]
    assert [
        (fix.header.frame_id, fix.status.status == NavSatStatus.STATUS_NO_FIX, math.isnan(fix.latitude))
        for fix in fixes
    ] == [(f"target_{target_id}", is_retracted, is_retracted) for target_id, is_retracted in expected]
    assert [
        (marker.ns, marker.id, marker.action == marker.DELETE) for array in marker_arrays for marker in array.markers
    ] == [(namespace, *update) for update in expected for namespace in ("error", "number")]


def test_node_retracts_alerts_on_text_over_moving_ground(client):
    texture = cv2.GaussianBlur(np.random.default_rng(0).standard_normal((512, 800), np.float32), (0, 0), 5)
    terrain = (80 + 8 * texture / texture.std()).astype(np.uint8)

    def draw_text(message):
        image = np.ascontiguousarray(terrain[:, 5 * client.pair_index :][:, :640])
        cv2.drawMarker(image, (320, 256), 255, cv2.MARKER_CROSS, 20, 2)
        for text, position in (("1x", (12, 24)), ("N", (310, 24)), ("21.4C", (340, 244)), ("H 60.2m", (12, 500))):
            cv2.putText(image, text, position, cv2.FONT_HERSHEY_SIMPLEX, 0.55, 255, 2, cv2.LINE_AA)
        return build_image_message(image, message.header)

    client.restart_node(DETERMINISTIC_SETTINGS, ("alerts", "hot_spots"))
    first, *_, last = (client.fuse_pair("hot_spots", thermal=draw_text) for _ in range(8))
    track_ids, messages = [hot_spot.track_id for hot_spot in first.hot_spots], client.received["alerts"]
    assert track_ids and not last.hot_spots
    client.wait_until(
        lambda: 2 * sum(alert.retracted for alert in messages) == len(messages) > 0, "the retractions", 30
    )
    assert set(list_alert_events(messages)) >= {(track_id, "retracted") for track_id in track_ids}


def test_listener_gets_every_event_without_subscribers_even_after_a_failing_listener(harness, caplog):
    events, moved = [], replace(POSITION, latitude_deg=46.6)
    harness.publishers.alerts.add_listener(lambda event: 1 / 0)
    harness.publishers.alerts.add_listener(events.append)
    for position in (POSITION, POSITION, moved):
        harness.publish_tracks(1, hot_spot_fields={"place": position})
    harness.publish_tracks(osd_track_ids=(1,))
    assert [(event.kind, event.hot_spot.place, event.crop_jpeg[:2], event.stamp_ns) for event in events] == [
        ("raised", POSITION, b"\xff\xd8", get_stamp_ns(0)),
        ("updated", moved, b"", get_stamp_ns(0)),
        ("retracted", moved, b"", get_stamp_ns(0)),
    ]
    assert "an alert listener failed for track 1" in caplog.text


def test_visible_track_alerts_again_once_when_thermal_detects_it(harness):
    messages = harness.record_output("alerts")
    for sensor in ("visible", "visible", "both", "visible", "thermal"):
        harness.publish_tracks(1, hot_spot_fields={"sensor": sensor})
    harness.publish_tracks(2, hot_spot_fields={"sensor": "thermal"})
    harness.wait_for_messages(messages, 3)
    assert [(message.hot_spot.track_id, message.hot_spot.sensor, message.crop_update) for message in messages] == [
        (1, "visible", False),
        (1, "both", False),
        (2, "thermal", False),
    ]


@contextmanager
def start_suspended_subscriber(harness, *outputs):
    """Yield the process of a second subscriber to `outputs`, suspended so that it acknowledges nothing."""
    script = Path(__file__).parent / "support/ground_station.py"
    process = subprocess.Popen([sys.executable, script, harness.node.get_namespace(), *outputs])
    try:
        topic_publishers = [harness.publishers._publishers[output] for output in outputs]
        harness.wait_until(lambda: all(each.get_subscription_count() == 2 for each in topic_publishers), "discovery")
        process.send_signal(signal.SIGSTOP)
        yield process
    finally:
        process.kill()
        process.wait()


def test_history_that_a_new_subscriber_does_not_acknowledge_is_published_again(harness, monkeypatch):
    monkeypatch.setattr(alert_queue, "HISTORY_TIMEOUT_S", 0)
    monkeypatch.setattr(alert_queue, "STORED_ALERT_PERIOD_S", 0)
    monkeypatch.setattr(alerts, "encode_alert_jpeg", lambda *_: b"")
    messages = harness.record_output("alerts", QoSProfile(depth=200, durability=DurabilityPolicy.TRANSIENT_LOCAL))
    track_ids, old_publisher = list(range(1, 38)), harness.publishers._publishers["alerts"]
    harness.publishers.recover_stalled_alerts()
    harness.publish_tracks(*track_ids)
    harness.wait_for_messages(messages, len(track_ids))
    harness.publishers.recover_stalled_alerts()
    assert harness.publishers._publishers["alerts"] is old_publisher

    with start_suspended_subscriber(harness, "alerts"):
        harness.publish_tracks(osd_track_ids=(1,))
        harness.wait_for_messages(messages, len(track_ids) + 1)
        messages.clear()
        for _ in range(2):
            harness.publishers.recover_stalled_alerts()
        harness.wait_for_messages(messages, 3)
    assert harness.publishers._publishers["alerts"] is not old_publisher
    assert list_alert_events(messages[:3]) == [(1, "retracted"), (2, "raised"), (3, "raised")]


def test_stalled_link_gets_strong_positions_then_weak_ones_then_crops_and_smaller_images(harness, monkeypatch):
    """The subscribers in this process show what is published."""
    crop = cv2.imencode(".jpg", np.random.default_rng(0).integers(0, 256, (96, 128), np.uint8), [1, 85])[1].tobytes()
    assert 8_000 < len(crop) <= 12_000
    monkeypatch.setattr(alerts, "encode_alert_jpeg", lambda *_: crop)
    messages, images = map(harness.record_output, ("alerts", "view/compressed"))
    with start_suspended_subscriber(harness, "alerts", "view/compressed") as ground:
        started_s = time.monotonic()
        harness.wait_until(lambda: harness.publish_tracks() or len(images) >= 2, "two images", 30)
        assert time.monotonic() - started_s > 2 * link.MAX_QUEUEING_DELAY_S  # not the 0.2 s of view.jpeg_max_hz
        assert len(images[1].data) <= link.MIN_WINDOW_BYTES < len(images[0].data) <= view_streams.INITIAL_IMAGE_BYTES

        weak_ids, strong_id = list(range(1, 25)), 99
        with harness.link.lock:
            harness.publish_tracks(*weak_ids, hot_spot_fields={"sensor": "visible", "score": 0.3})
            harness.publish_tracks(strong_id, hot_spot_fields={"score": 0.9})
        harness.wait_until(lambda: strong_id in list_track_ids(messages), "the strong alert", 30)
        ground.send_signal(signal.SIGCONT)
        harness.wait_until(lambda: len(messages) >= 26, "the positions and a crop", 30)
    positions, first_crop = messages[:25], messages[25]
    assert list_track_ids(positions).index(strong_id) <= link.INITIAL_WINDOW_BYTES / 2 / alert_queue.POSITION_BYTES
    assert sorted(list_track_ids(positions)) == [*weak_ids, strong_id]
    assert {(each.hot_spot.latitude_deg, len(each.crop.data), each.crop_update) for each in positions} == {
        (46.5, 0, False)
    }
    assert (first_crop.hot_spot.track_id, first_crop.crop_update, first_crop.mgrs) == (strong_id, True, POSITION.mgrs)
    assert len(first_crop.crop.data) <= link.MIN_WINDOW_BYTES
    assert cv2.imdecode(np.frombuffer(first_crop.crop.data, np.uint8), cv2.IMREAD_GRAYSCALE).mean() == pytest.approx(
        127, abs=5
    )


@pytest.mark.parametrize("output", ["view/h264", "view/ffmpeg", "view/foxglove"])
def test_h264_is_encoded_only_for_subscribers_and_each_starts_at_a_key_frame(
    harness, processed_pair, monkeypatch, output
):
    if output not in OUTPUT_TOPICS:
        pytest.skip(f"the message package of fusion/{output} is not installed")
    monkeypatch.setattr(view_streams, "KEY_FRAME_PERIOD_S", 3600)
    result = processed_pair[1]
    settings = result.settings.apply_changes({"view.jpeg_max_hz": 120})
    expected = cv2.cvtColor(views.render(replace(result, hot_spots=()), settings.view), cv2.COLOR_RGB2GRAY)
    stream = next(
        each for each in harness.publishers._view_streams if each._channel.publisher.topic == f"fusion/{output}"
    )
    previews = harness.record_output("preview/thermal")
    harness.wait_until(lambda: harness.publish_tracks() or len(previews) >= 2, "two previews", 30)
    assert stream._encoder._context is None

    for subscriber_count in (1, 2):
        packets = harness.record_output(output)
        harness.wait_until(lambda n=subscriber_count: stream._channel.publisher.get_subscription_count() == n, output)
        harness.wait_until(lambda p=packets: harness.publish_tracks(settings=settings) or len(p) >= 4, "packets", 30)
        decoder = TopicDecoder(Camera.VISIBLE)
        frames = [frame for packet in packets[:4] for frame in decoder.decode_message(packet, 0)] + decoder.flush()
        assert {frame.stamp_ns for frame in frames} == {get_stamp_ns(0)}
        assert cv2.PSNR(cv2.cvtColor(frames[-1].load(), cv2.COLOR_RGB2GRAY), expected) > 32
        assert len(packets[3].data) < max(len(packet.data) for packet in packets[:2]) / 2  # a delta frame
        if output == "view/ffmpeg":
            assert {(each.encoding, each.width, each.height) for each in packets} == {("libx264", 320, 240)}
            has_sps = [b"\x00\x00\x01\x67" in bytes(each.data) for each in packets[:4]]
            assert [each.flags for each in packets[:4]] == has_sps and any(has_sps) and not all(has_sps)
