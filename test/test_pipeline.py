"""The pipeline's Python interface on the generated flight."""

import re
from pathlib import Path

import cv2
import numpy as np
import pytest

from misfit_ros.errors import ImageError, SettingsError
from misfit_ros.frames import CameraState
from misfit_ros.fusion import create_backend
from misfit_ros.pipeline import Pipeline, Preparer
from misfit_ros.recordings.flight import Flight
from misfit_ros.settings import Settings

FLIGHT = Flight(speed=3)
VISIBLE, THERMAL = FLIGHT.visible(0), FLIGHT.thermal(0)
SETTINGS = Settings().apply_changes({"threads": 1, "device": "cpu", "alignment.mode": "off"})
UNFILTERED = {"person_emphasis": 0}
"""Settings under which a fused image does not depend on earlier frames' silhouettes and headroom."""
CENTIKELVIN = {"thermal.celsius_per_count": 0.01, "thermal.celsius_at_zero": -273.15}


@pytest.fixture(scope="module")
def create_pipeline():
    backend = create_backend(SETTINGS)
    return lambda changes=None: Pipeline(SETTINGS.apply_changes(changes or {}), backend=backend)


def process_flight(pipeline, indices, visible=FLIGHT.visible, thermal=FLIGHT.thermal):
    return [pipeline.process(visible(index / 10), thermal(index / 10), index * 10**8) for index in indices]


def measure_person_contrasts(result, time_s):
    """Return the brightness contrast in the fused image of each person who is hidden from the visible camera."""
    luma = cv2.cvtColor(result.fused, cv2.COLOR_RGB2GRAY).astype(float)
    hidden_people = [person for person in FLIGHT.get_people(time_s) if person.occluded or result.mode == "thermal_only"]
    thermal_points = FLIGHT.map_to_thermal([(person.x, person.y) for person in hidden_people])
    positions = result.alignment.to_visible(thermal_points).round().astype(int)[:, ::-1].tolist()
    visible_positions = [
        (y, x) for y, x in positions if y in range(15, 465) and x in range(15, 625) and result.aligned_thermal[y, x]
    ]
    return [
        luma[y - 2 : y + 3, x - 2 : x + 3].max() - np.median(luma[y - 15 : y + 16, x - 15 : x + 16])
        for y, x in visible_positions
    ]


def test_result_holds_aligned_images_attention_and_hot_spots(create_pipeline):
    result = process_flight(create_pipeline({"alignment.mode": "auto", **CENTIKELVIN}), range(12))[-1]
    assert (result.mode, result.alignment.locked) == ("fused", True)
    assert (result.fused.shape, result.fused.dtype) == (VISIBLE.shape, np.uint8)
    assert (result.aligned_thermal.shape, result.aligned_thermal.dtype) == (VISIBLE.shape[:2], np.uint16)
    assert result.attention_visible.dtype == result.attention_thermal.dtype == np.uint8
    assert result.attention_thermal[0, 0] == 0 < result.attention_thermal.mean()  # the corner has no thermal
    assert np.allclose(result.celsius, FLIGHT.thermal(1.1) / 100 - 273.15, atol=1e-3)
    assert min(measure_person_contrasts(result, 1.1)) > 25
    best = result.hot_spots[0]
    assert min(np.hypot(best.x - person.x, best.y - person.y) for person in FLIGHT.get_people(1.1)) < 5
    assert 15 < best.temperature_c < 40


def test_hot_spots_have_no_temperature_without_units(create_pipeline):
    result = create_pipeline().process(VISIBLE, THERMAL, 0)
    assert result.celsius is None
    assert {spot.temperature_c for spot in result.hot_spots} == {None}


def test_result_is_unchanged_by_later_frames_and_buffer_reuse(create_pipeline):
    pipeline, buffer = create_pipeline(), cv2.normalize(THERMAL, None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
    expected = create_pipeline().process(VISIBLE, buffer.copy(), 0)
    result = pipeline.process(VISIBLE, buffer, 0)
    assert np.array_equal(result.thermal_grey, buffer)
    buffer[:] = buffer[::-1]
    pipeline.process(VISIBLE[::-1], buffer, 10**8)
    assert np.array_equal(result.fused, expected.fused)
    assert result.hot_spots == expected.hot_spots


@pytest.mark.parametrize("reset_method", ["reset", "restart", "earlier stamp"])
def test_pipeline_repeats_its_output_after_a_reset_or_restart(create_pipeline, reset_method):
    pipeline = create_pipeline()
    first = pipeline.process(VISIBLE, THERMAL, 0)
    pipeline.process(VISIBLE, THERMAL + 300, 10**9)
    if reset_method == "reset":
        pipeline.reset()
    replayed = pipeline.process(
        VISIBLE, THERMAL, 0 if reset_method == "earlier stamp" else 10**9, restart=reset_method == "restart"
    )
    assert np.array_equal(replayed.fused, first.fused)


@pytest.mark.parametrize(
    ("fault", "state"), [(None, "lost"), (FLIGHT.thermal(0.9), "frozen"), (np.full_like(THERMAL, 29000), "blank")]
)
def test_fusion_excludes_lost_frozen_or_blank_thermal_frames(create_pipeline, fault, state):
    pipeline = create_pipeline({"alignment.mode": "auto"})
    before = process_flight(pipeline, range(10))[-1]
    for result in process_flight(pipeline, range(10, 16), thermal=lambda _: fault)[3:]:
        assert (result.mode, result.thermal_state) == ("visible_only", state)
        assert result.searched == any(spot.sensor != "visible" for spot in result.hot_spots) == (state == "frozen")
        assert np.array_equal(result.fused, FLIGHT.visible(result.stamp_ns / 1e9))
        assert not result.attention_thermal.any()
        assert not result.aligned_thermal.any()
    (after,) = process_flight(pipeline, [16])
    assert (after.mode, after.alignment.locked) == ("fused", True)
    assert after.thermal_grey.mean() == pytest.approx(before.thermal_grey.mean(), abs=20)


@pytest.mark.parametrize(
    ("fault", "state"), [(None, "lost"), (FLIGHT.visible(0.9), "frozen"), (np.zeros_like(VISIBLE), "blank")]
)
def test_fusion_shows_people_without_the_visible_camera(create_pipeline, fault, state):
    pipeline = create_pipeline({"alignment.mode": "auto"})
    process_flight(pipeline, range(10))
    result = process_flight(pipeline, range(10, 16), visible=lambda _: fault)[-1]
    assert (result.mode, result.visible_state, result.alignment.locked) == ("thermal_only", state, True)
    assert result.fused.shape == VISIBLE.shape
    assert min(measure_person_contrasts(result, 1.5)) > 25
    assert result.hot_spots


def test_pipeline_starts_with_a_single_camera(create_pipeline):
    assert create_pipeline().process(None, THERMAL, 0).fused.shape == (*THERMAL.shape, 3)
    assert np.array_equal(create_pipeline().process(VISIBLE, None, 0).fused, VISIBLE)


def test_pipeline_fuses_a_dark_visible_frame(create_pipeline):
    result = create_pipeline().process(VISIBLE // 24, THERMAL, 0)
    assert (result.mode, result.visible_state) == ("fused", CameraState.LIVE)


def test_pipeline_accepts_size_and_depth_changes_mid_stream(create_pipeline):
    pipeline = create_pipeline(UNFILTERED)
    pipeline.process(VISIBLE, THERMAL, 0)
    celsius = (cv2.resize(THERMAL, (160, 120)) / 100 - 273.15).astype(np.float32)
    for index, (visible, thermal) in enumerate([(VISIBLE[:201, :333], celsius), (VISIBLE, THERMAL[:99])], 1):
        result = pipeline.process(visible, thermal, index * 10**8)
        assert np.array_equal(result.fused, create_pipeline(UNFILTERED).process(visible, thermal, 0).fused)


def test_change_applies_live_settings_atomically(create_pipeline):
    pipeline = create_pipeline()
    emphasised = pipeline.process(VISIBLE, THERMAL, 0)
    with pytest.raises(SettingsError, match="model can only be set at the start"):
        pipeline.change({"person_emphasis": 0, "model": "lut"})
    assert pipeline.settings == SETTINGS
    pipeline.change({"person_emphasis": 0, "model": "misfit"})
    plain = pipeline.process(VISIBLE, THERMAL, 1).fused
    assert np.array_equal(plain, create_pipeline(UNFILTERED).process(VISIBLE, THERMAL, 0).fused)
    assert not np.array_equal(plain, emphasised.fused)


@pytest.mark.parametrize(
    ("visible", "thermal"),
    [
        (np.asfortranarray(VISIBLE), THERMAL[..., None]),
        (VISIBLE[..., ::-1].copy()[..., ::-1], THERMAL.astype(">u2")),
        (VISIBLE.astype(np.uint16) * 257, THERMAL.astype(np.int64)),
        (np.frombuffer(VISIBLE.tobytes(), np.uint8).reshape(VISIBLE.shape), THERMAL.astype(np.float64)),
    ],
)
def test_preparer_accepts_any_memory_layout_and_dtype(visible, thermal):
    prepared, expected = (Preparer(SETTINGS).prepare(*pair, 0) for pair in ((visible, thermal), (VISIBLE, THERMAL)))
    assert np.array_equal(prepared.visible, VISIBLE)
    assert cv2.norm(prepared.thermal_grey, expected.thermal_grey, cv2.NORM_INF) <= 1


@pytest.mark.parametrize(
    ("visible", "thermal", "message"),
    [
        (VISIBLE / 255, THERMAL, "visible must be RGB uint8 from 0 to 255, not float64"),
        (VISIBLE.transpose(2, 0, 1), THERMAL, "not (3, 480, 640)"),
        (VISIBLE, THERMAL.ravel(), "thermal must have the shape"),
        (VISIBLE, THERMAL > 0, "thermal must be one channel of integers or floats"),
        (VISIBLE, THERMAL[:0], "empty"),
        ("photo.jpg", THERMAL, "visible must be a numpy array"),
        (THERMAL, VISIBLE, "swapped"),
        (None, None, "both None"),
    ],
)
def test_pipeline_rejects_invalid_arrays_and_continues(create_pipeline, visible, thermal, message):
    pipeline = create_pipeline()
    with pytest.raises(ImageError, match=re.escape(message)):
        pipeline.process(visible, thermal, 0)
    assert pipeline.process(VISIBLE, THERMAL, 1).mode == "fused"


def test_python_examples_in_the_docs_run(capsys):
    page = (Path(__file__).parents[1] / "docs/python.md").read_text(encoding="utf-8")
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    first, *spots, pairs, last = capsys.readouterr().out.splitlines()
    assert (first, pairs, last) == ("fused (480, 640, 3) True", "9", "True (480, 640)")
    assert spots


def test_tracks_continue_across_frames_that_are_not_searched():
    thermal, pipeline = Flight(thermal_size=(640, 512)).thermal(0), Pipeline.create({"model": "lut"})
    results = [
        pipeline.process(None, thermal[:, 16 * index :][:, :560], index * 10**8, search=index in (0, 5))
        for index in range(6)
    ]
    first_ids, last_ids = ({hot_spot.track_id for hot_spot in results[index].hot_spots} for index in (0, 5))
    assert first_ids and first_ids <= last_ids
