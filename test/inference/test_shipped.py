"""Tests of the fused images that the shipped weights produce."""

from contextlib import contextmanager
from dataclasses import replace

import cv2
import numpy as np
import pytest

from misfit_ros.evaluation.metrics import compute_qabf
from misfit_ros.evaluation.visibility import compute_hidden_contrast_percent
from misfit_ros.pipeline import Pipeline
from misfit_ros.recordings.flight import Flight, Mount

MIN_COLOUR_DIFFERENCE = 12  # Euclidean distance in CIELAB
MAX_DARKENING_LEVELS = 4
SMOKE_RADIUS_PX = 95
FLIGHT = Flight(thermal_size=(640, 480), mount=Mount(fov_ratio=1, offset=(0, 0), roll_deg=0), speed=0)


@pytest.fixture(scope="module", params=["misfit", "lut", "mmnet"])
def pipeline(request):
    return Pipeline.create({"model": request.param, "alignment.mode": "off", "threads": 1})


@pytest.fixture(scope="module")
def scene():
    return FLIGHT.visible(0), cv2.normalize(FLIGHT.thermal(0), None, 20, 230, cv2.NORM_MINMAX, cv2.CV_8U)


def fuse_first_frame(pipeline, visible, thermal):
    pipeline.reset()
    return pipeline.process(visible, thermal, 0).fused


def convert_to_lab(rgb):
    return cv2.cvtColor(rgb.astype(np.float32) / 255, cv2.COLOR_RGB2Lab)


def convert_to_grey(rgb):
    return cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)


@contextmanager
def override_setting(pipeline, name, value):
    original = pipeline.settings.get_values()[name]
    pipeline.change({name: value})
    try:
        yield
    finally:
        pipeline.change({name: original})


def get_person_window(person, radius_px=6):
    x, y = round(person.x), round(person.y)
    return np.s_[y - radius_px : y + radius_px + 1, x - radius_px : x + radius_px + 1]


def test_people_are_the_brightest_and_most_attended_parts_and_colours_are_kept(pipeline, scene):
    pipeline.reset()
    result, people = pipeline.process(*scene, 0), FLIGHT.get_people(0)
    brightness, attention = result.fused.max(axis=2), cv2.resize(result.attention_thermal, (640, 480))
    ground_mask = np.ones((480, 640), bool)
    for person in people:
        ground_mask[get_person_window(person, 20)] = False
    for person in people:  # in plain view, in camouflage and under smoke
        assert brightness[get_person_window(person)].max() > np.percentile(brightness[ground_mask], 99.9)
        assert attention[get_person_window(person)].max() > attention[ground_mask].max()
    chroma_shift = np.linalg.norm((convert_to_lab(result.fused) - convert_to_lab(scene[0]))[..., 1:], axis=2)
    assert np.mean(chroma_shift[ground_mask] > 10) < 0.001
    red, green, blue = result.fused[round(people[0].y), round(people[0].x)].astype(int)  # this person wears red
    assert red > max(green, blue) + 60


def test_emphasis_follows_the_thermal_shape_without_a_box_or_halo(pipeline, scene):
    pipeline.reset()
    emphasised = pipeline.process(*scene, 0).fused.astype(int)
    pipeline.reset()
    increase = (emphasised - pipeline.process(*scene, 0, search=False).fused).max(axis=2)
    for person in FLIGHT.get_people(0):
        window = get_person_window(person, 24)
        body_mask = (scene[1][window] > np.median(scene[1][window]) + 15).view(np.uint8)
        assert np.percentile(increase[window][cv2.dilate(body_mask, np.ones((3, 3))) == 0], 99.5) <= 12


def test_zero_emphasis_keeps_the_pixels_of_a_person_in_plain_view(pipeline, scene, request):
    if pipeline.backend.architecture == "lut":
        request.applymarker(
            pytest.mark.xfail(reason="its coarse gate brightens small people in plain view", strict=True)
        )
    with override_setting(pipeline, "person_emphasis", 0):
        difference = np.abs(fuse_first_frame(pipeline, *scene).astype(int) - scene[0])
    assert np.median(difference) <= 2
    assert difference[get_person_window(FLIGHT.get_people(0)[0], 2)].mean() < 12


def test_fusion_preserves_thermal_only_contrast_in_dim_scene(pipeline, scene):
    pipeline.reset()
    shaded = pipeline.preparer.prepare(scene[0] // 2, scene[1] // 2, 0)

    def fuse_with_thermal(thermal):
        return pipeline.fuse_images(replace(shaded, thermal_grey=thermal)).image

    assert compute_hidden_contrast_percent(shaded, fuse_with_thermal(shaded.thermal_grey), fuse_with_thermal) >= 90


@pytest.mark.parametrize("visible_level", [0, 120, 255])
def test_fusion_preserves_three_pixel_target_at_1080p(pipeline, visible_level):
    visible, thermal = np.full((1080, 1920, 3), visible_level, np.uint8), np.full((1080, 1920), 60, np.uint8)
    thermal[500:503, 901:904] = 140
    colours = convert_to_lab(fuse_first_frame(pipeline, visible, thermal))
    assert np.linalg.norm(colours[501, 902] - colours[501, 930]) > MIN_COLOUR_DIFFERENCE


def test_grey_input_gives_grey_output_without_warm_tint(pipeline, scene):
    with override_setting(pipeline, "warm_tint", False):
        fused = fuse_first_frame(pipeline, cv2.cvtColor(convert_to_grey(scene[0]), cv2.COLOR_GRAY2RGB), scene[1])
    assert np.ptp(fused, axis=2).max() == 0


@pytest.mark.parametrize("visible_level", [60, 120, 180])
def test_fusion_without_emphasis_keeps_sky_white_and_adds_no_dark_halo(pipeline, visible_level):
    visible, thermal = np.full((480, 640, 3), visible_level, np.uint8), np.full((480, 640), 40, np.uint8)
    visible[:160], thermal[:160], thermal[280:400, 300:340] = 255, 0, 200
    with override_setting(pipeline, "person_emphasis", 0):
        fused = convert_to_grey(fuse_first_frame(pipeline, visible, thermal))
    assert fused[:140].min() >= 245
    assert fused[200:].min() >= visible_level - MAX_DARKENING_LEVELS


def test_fusion_does_not_amplify_temporal_noise(pipeline, scene):
    rng = np.random.default_rng(0)

    def add_noise(image):
        return np.clip(image + rng.normal(0, 3, image.shape).round(), 0, 255).astype(np.uint8)

    frames = [(add_noise(scene[0]), add_noise(scene[1])) for _ in range(2)]
    (visible, thermal), (next_visible, next_thermal) = frames
    first, second = (convert_to_grey(fuse_first_frame(pipeline, *frame)).astype(float) for frame in frames)
    input_noise = (
        np.std(convert_to_grey(visible) - convert_to_grey(next_visible).astype(float)),
        np.std(thermal - next_thermal.astype(float)),
    )
    assert np.std(first - second) <= max(input_noise)
    assert np.abs(first - second).max() < 30


def test_fusion_beats_per_pixel_maximum_in_qabf_on_roadscene(pipeline, data):
    scores = []
    for path in sorted((data / "roadscene/visible").iterdir())[::9]:
        visible = cv2.cvtColor(cv2.imread(str(path)), cv2.COLOR_BGR2RGB)
        sources = (
            convert_to_grey(visible),
            cv2.imread(str(data / "roadscene/thermal" / path.name), cv2.IMREAD_GRAYSCALE),
        )
        fused_images = convert_to_grey(fuse_first_frame(pipeline, visible, sources[1])), np.maximum(*sources)
        scores.append([compute_qabf(*sources, fused_image) for fused_image in fused_images])
    network_score, maximum_score = np.mean(scores, axis=0)
    assert network_score > maximum_score
