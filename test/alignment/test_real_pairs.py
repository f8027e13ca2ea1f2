"""Tests of the aligner on real image pairs."""

import cv2
import pytest


def read_pair(directory, visible_name, thermal_name):
    visible, thermal = (
        next(directory.glob(f"visible/{visible_name}.*")),
        next(directory.glob(f"thermal/{thermal_name}.*")),
    )
    return cv2.imread(str(visible))[..., ::-1], cv2.imread(str(thermal), cv2.IMREAD_GRAYSCALE)


@pytest.mark.parametrize(("scene", "similar_scene"), [("FLIR_01022", "FLIR_05201"), ("FLIR_04229", "FLIR_07371")])
def test_aligner_locks_on_same_scene_but_not_on_similar_scene(make_harness, data, scene, similar_scene):
    assert make_harness().aligner.update(*read_pair(data / "roadscene", scene, scene), 0).locked
    assert not make_harness().aligner.update(*read_pair(data / "roadscene", scene, similar_scene), 0).locked
