"""Test of geolocation consistency across overlapping photos from a real survey flight."""

import cv2
import numpy as np

from misfit_ros.geolocation.estimate import estimate_target
from misfit_ros.recordings import open_recording
from misfit_ros.recordings.fusing import fuse_recording
from misfit_ros.tracking.photo_matching import PhotoFeatures


def test_points_in_overlapping_photos_agree_within_error_radius(data, pipeline):
    recording = open_recording([data / "camera_files" / "h20t_survey"], pipeline.settings)
    results = [result for _, result in fuse_recording(recording, pipeline, every_thermal=True, search=False)]
    features = [PhotoFeatures(result.thermal_grey) for result in results]
    origin, error_ratios = results[0].projection.origin, []
    for start in range(len(results) - 2):
        pixels = [np.mgrid[20:640:120, 20:512:50].reshape(2, -1).T.astype(float)]
        for index in (start + 1, start + 2):
            motion = features[index].estimate_homography(features[index - 1])
            pixels.append(cv2.perspectiveTransform(pixels[-1][None], motion)[0])
        for point_pixels in np.stack(pixels, axis=1):
            if not ((point_pixels > 0) & (point_pixels < (640, 512))).all():
                continue
            observations, single, combined = [], [], []
            for result, pixel in zip(results[start:], point_pixels, strict=False):
                observations.append(result.projection.create_observation(pixel))
                prior = result.projection.compute_range_prior(observations[-1].ray, 1)
                for history, circles in ((observations[-1:], single), (observations, combined)):
                    estimate = estimate_target(history, prior)
                    position_m = origin.convert_to_enu(*result.projection.origin) + estimate.offset_m[:2]
                    circles.append((*position_m, estimate.error_m))
            circles = np.array(single + combined)
            distances_m = np.linalg.norm(circles[:, :2] - circles[:3, :2].mean(axis=0), axis=1)
            error_ratios.append(np.max(distances_m / circles[:, 2]))
    assert len(error_ratios) > 100 and max(error_ratios) < 1
