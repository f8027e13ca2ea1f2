"""Tests of the start offset between two videos whose first seconds of motion do not reveal it."""

from datetime import datetime, timedelta

import av
import cv2
import numpy as np
import pytest

from misfit_ros.recordings import open_recording

RATE_HZ = 5
GROUND = cv2.normalize(
    cv2.GaussianBlur(np.random.default_rng(0).random((400, 400)), (0, 0), 2), None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U
)
PATH_PX = cv2.GaussianBlur(np.random.default_rng(1).normal(0, 40, (1000, 2)), (1, 0), sigmaX=0, sigmaY=4) + 200
"""The camera's position at each frame time."""


def write_video(path, start_s, end_s, hover_until_s):
    """Write the view from `start_s` to `end_s` of a flight that hovers until `hover_until_s` and then wanders."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", RATE_HZ, {"preset": "ultrafast", "threads": "1"})
        stream.codec_context.width, stream.codec_context.height = 80, 64
        for index in range(round(start_s * RATE_HZ), round(end_s * RATE_HZ)):
            image = cv2.getRectSubPix(GROUND, (80, 64), tuple(PATH_PX[max(index, hover_until_s * RATE_HZ)]))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "gray")))
        container.mux(stream.encode())


def measure_delay_s(directory):
    """Return how much later than the visible video the thermal video starts, according to the pairs."""
    pairs = (pair for pair in open_recording([directory]).read_pairs() if pair.visible and pair.thermal)
    return (pair := next(pairs)).visible.capture.file_time_s - pair.thermal.capture.file_time_s


@pytest.mark.parametrize(
    ("visible_start_s", "thermal_start_s", "end_s", "hover_until_s"), [(0, 18, 40, 0), (14, 0, 36, 0), (0, 3, 85, 65)]
)
def test_motion_reveals_large_offset_or_one_after_long_hover(
    tmp_path, visible_start_s, thermal_start_s, end_s, hover_until_s
):
    write_video(tmp_path / "visible.mp4", visible_start_s, end_s, hover_until_s)
    write_video(tmp_path / "thermal.mp4", thermal_start_s, end_s + 1, hover_until_s)
    assert measure_delay_s(tmp_path) == pytest.approx(thermal_start_s - visible_start_s, abs=0.05)


@pytest.mark.parametrize("delay_s", [2.4, -0.6])
def test_clocks_in_flight_logs_give_offset_of_hovering_videos(tmp_path, delay_s):
    for lens, start_s in (("V", 1), ("T", 1 + delay_s)):
        write_video(tmp_path / f"DJI_0001_{lens}.MP4", 0, 4, 100)
        times = (datetime(2025, 6, 1) + timedelta(seconds=start_s + 0.013 + index) for index in range(4))
        (tmp_path / f"dji_0001_{lens.lower()}.srt").write_text(
            "".join(
                f"{index + 1}\n00:00:0{index},000 --> 00:00:0{index + 1},000\n{time.isoformat(' ', 'milliseconds')}\n"
                "[latitude: 47.1] [longitude: 11.2] [rel_alt: 60.0]\n\n"
                for index, time in enumerate(times)
            )
        )
    assert measure_delay_s(tmp_path) == pytest.approx(delay_s, abs=0.05)
