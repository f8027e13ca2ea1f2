"""Tests of label loading, sample generation, target encoding and fine-tuning for the person detector."""

import json

import cv2
import numpy as np
import pytest
import torch
from click.testing import CliRunner

from misfit_ros.cli.main import main
from misfit_ros.datasets.labels import AnnotatedImage, read_labelled_images, split_train_validation
from misfit_ros.datasets.voc import read_voc_boxes, write_voc_boxes
from misfit_ros.detection.decoding import find_peaks
from misfit_ros.detection.nms import apply_nms
from misfit_ros.errors import RecordingError
from misfit_ros.networks.detectors import FpnDetector
from misfit_ros.pipeline import Pipeline
from misfit_ros.recordings.flight import Flight
from misfit_ros.settings.thermal import ThermalSettings
from misfit_ros.training.detection.comparison import DetectorComparison
from misfit_ros.training.detection.distillation import compute_distillation_losses
from misfit_ros.training.detection.hard_negatives import HardNegativeMiner
from misfit_ros.training.detection.pruning import PRUNED_WIDTH_MULTIPLIERS, prune_detector
from misfit_ros.training.detection.sample_generator import SAMPLE_SIDE_PX, SampleGenerator
from misfit_ros.training.detection.targets import build_target_maps, compute_detection_losses
from misfit_ros.training.recipe import TrainingJob
from misfit_ros.training.recipes.hot_spots import DetectorRecipe
from misfit_ros.training.settings import TrainingSettings

VOC_ANNOTATION = """<annotation>{}</annotation>""".format(
    "".join(
        f"<object><name>{name}</name><bndbox><xmin>{x}</xmin><ymin>20</ymin><xmax>{x + 10}</xmax><ymax>40</ymax>"
        "</bndbox></object>"
        for name, x in (("Person", 10), ("Car", 40), ("DontCare", 70))
    )
)


def write_labelled_dataset(directory, labels, image=None):
    """Write a dataset to `directory` with one copy of `image` per entry of `labels` (file name to content)."""
    for name in ("thermal", "labels"):
        (directory / name).mkdir(parents=True)
    for name, content in labels.items():
        (directory / "labels" / name).write_bytes(content.encode())
        cv2.imwrite(
            str(directory / "thermal" / f"{name[:-4]}.png"), np.zeros((80, 100), np.uint8) if image is None else image
        )
    return directory


def test_voc_and_yolo_labels_parse_to_same_box(tmp_path):
    directory = write_labelled_dataset(
        tmp_path, {"1.xml": VOC_ANNOTATION, "2.txt": "\ufeff0 0.15 0.375 0.1 0.25\r\n1 .5 .5 .1 .1\r\n", "10.txt": ""}
    )
    voc, yolo, empty = (image.load() for image in read_labelled_images(directory, ThermalSettings()))
    assert voc.person_boxes.tolist() == yolo.person_boxes.tolist() == [[14.5, 29.5, 10, 20]]
    assert voc.ignore_boxes.tolist() == [[74.5, 29.5, 10, 20]]
    assert empty.person_boxes.shape == (0, 4)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({}, "no labelled images"),
        ({"a.txt": "0 15 30 10 20"}, "a.txt.*fractions of the image"),
        ({"a.txt": "0 .5 .5 0 .1"}, "a.txt.*no size"),
        ({"a.xml": VOC_ANNOTATION[:60]}, "a.xml"),
    ],
)
def test_invalid_labels_raise_error_naming_file_and_cause(tmp_path, labels, message):
    with pytest.raises(RecordingError, match=message):
        read_labelled_images(write_labelled_dataset(tmp_path, labels), ThermalSettings())


def test_validation_split_takes_contiguous_blocks_or_whole_datasets():
    datasets = [list(range(300)), [300, 301], [302]]
    training, validation = split_train_validation(datasets, 0.125, "time")
    assert validation == [*range(40, 50), *range(120, 130), *range(200, 210), *range(280, 290), 301]
    assert [len(images) for images in training] == [260, 1, 1]
    assert split_train_validation(datasets, 0.125, "recording") == (datasets[:2], [302])
    with pytest.raises(RecordingError, match="two images"):
        split_train_validation([[0]], 0.125, "time")


def test_generated_boxes_contrast_with_background(tmp_path):
    image = np.full((200, 240), 50, np.uint8)
    image[20:40, 10:20] = 220
    images = read_labelled_images(write_labelled_dataset(tmp_path, {"1.xml": VOC_ANNOTATION}, image), ThermalSettings())
    generator = SampleGenerator([images], HardNegativeMiner(""), 0.12)
    has_contrast = []
    for seed in range(150):
        sample = generator.generate_sample(np.random.default_rng(seed))
        for x, y, width, height in sample.person_boxes:
            if min(x, y) > 2 and max(x, y) < SAMPLE_SIDE_PX - 2:
                centre_patch = cv2.getRectSubPix(sample.grey, (round(width / 2) + 1, round(height / 2) + 1), (x, y))
                has_contrast.append(np.abs(centre_patch - np.median(sample.grey)).max() > 15)
    assert len(has_contrast) > 150
    assert np.mean(has_contrast) > 0.97


def test_target_maps_decode_to_labels_with_near_zero_loss():
    person_boxes = np.array([(20.3, 41.9, 6, 9), (30.0, 42.0, 6, 9), (90.6, 50.2, 24, 70)])
    sample = AnnotatedImage(np.zeros((96, 128), np.uint8), person_boxes, np.empty((0, 4)))
    targets = build_target_maps(sample)
    ideal_predictions = np.concatenate([np.where(targets[:1] > 0, 9, -9), targets[3:7]]).astype(np.float32)[None]
    detections = apply_nms(find_peaks(lambda _: ideal_predictions, sample.grey), 0.5)
    assert np.hstack([detections.centres, detections.sizes])[np.argsort(detections.centres[:, 0])] == pytest.approx(
        person_boxes, abs=0.01
    )
    assert (
        sum(compute_detection_losses(torch.from_numpy(ideal_predictions), torch.from_numpy(targets)[None]).values())
        < 0.1
    )


def test_fine_tuning_on_16_bit_images_produces_weights_that_detect_people(tmp_path):
    flight = Flight()
    normalised_centres = (
        flight.map_to_thermal([(person.x, person.y) for person in flight.get_people(3)]) + 0.5
    ) / flight.thermal_size
    labels = "".join(f"0 {x} {y} 0.02 0.05\n" for x, y in normalised_centres)
    directory = write_labelled_dataset(tmp_path / "set", {"1.txt": labels, "2.txt": labels}, flight.thermal(3))
    arguments = (
        f"train {directory} --recipe hot_spots --from hot_spots --steps 3 -o {tmp_path}/run --set train.workers=0"
    )
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert json.loads((tmp_path / "run/summary.json").read_text())["after"]["people found %"] == 100
    assert "the new weights" in result.output.splitlines()[-1]
    pipeline = Pipeline.create({"hot_spots.weights": str(tmp_path / "run/weights.safetensors")})
    hot_spots = pipeline.process(None, flight.thermal(3), 0).hot_spots
    assert sorted(hot_spot.x + 0.5 for hot_spot in hot_spots[:4]) == pytest.approx(
        sorted(normalised_centres[:, 0] * 320), abs=2
    )


def write_coco_dataset(directory, image_directory_name="JPEGImages", annotation_path="Annotations/val.json", **changes):
    """Write a COCO dataset of two images, with a person, a car and a crowd in the first, and return its JSON path."""
    (directory / image_directory_name).mkdir(exist_ok=True)
    (directory / annotation_path).parent.mkdir(exist_ok=True)
    for name in ("10.png", "2.png"):
        cv2.imwrite(str(directory / image_directory_name / name), np.zeros((80, 100), np.uint8))
    document = {
        "images": [
            {"id": 7, "file_name": "set\\2.png"},
            {"id": 8, "file_name": "10.png"},
            {"id": 9, "file_name": "x.png"},
        ],
        "categories": [{"id": 1, "name": "car"}, {"id": 4, "name": "Person"}],
        "annotations": [
            {"image_id": 7, "category_id": category_id, "bbox": [x, 20, 10, 20], "iscrowd": is_crowd}
            for category_id, x, is_crowd in ((4, 10, 0), (1, 40, 0), (4, 70, 1))
        ],
    }
    (directory / annotation_path).write_text(json.dumps(document | changes))
    return directory / annotation_path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("layout", [("JPEGImages", "Annotations/val.json"), (".", "_annotations.coco.json")])
def test_coco_labels_parse_to_the_same_boxes_as_voc(tmp_path, layout, encoding, caplog):
    path = write_coco_dataset(tmp_path, *layout)
    path.write_text(path.read_text(), encoding)
    labelled, empty = (image.load() for image in read_labelled_images(tmp_path, ThermalSettings()))
    assert (labelled.person_boxes.tolist(), labelled.ignore_boxes.tolist()) == (
        [[14.5, 29.5, 10, 20]],
        [[74.5, 29.5, 10, 20]],
    )
    assert empty.person_boxes.shape == (0, 4)
    assert "skipped 1 images" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"categories": [{"id": 1, "name": "car"}]}, r"categories \(car\) is named person"),
        ({"annotations": [{"image_id": 7, "category_id": 4}]}, "has no 'bbox'"),
        ({"annotations": [{"image_id": 7, "category_id": 4, "bbox": [1, 2, 0, 4]}]}, "has no size"),
    ],
)
def test_invalid_coco_labels_raise_error_naming_file_and_cause(tmp_path, changes, message):
    write_coco_dataset(tmp_path, **changes)
    with pytest.raises(RecordingError, match=f"val.json.*{message}"):
        read_labelled_images(tmp_path, ThermalSettings())


def test_voc_boxes_survive_a_round_trip(tmp_path):
    boxes = np.array([[14.5, 29.5, 10, 20]]), np.array([[3.0, 4, 5, 7], [50, 60, 9, 9]])
    write_voc_boxes(tmp_path / "a.xml", *boxes)
    assert [part.tolist() for part in read_voc_boxes(tmp_path / "a.xml")] == [part.tolist() for part in boxes]


@pytest.mark.parametrize(
    ("person_count", "before", "after", "expected"),
    [
        (3, (3, 9), (2, 1), "inconclusive"),
        (3, (3, 9), (3, 0), "inconclusive"),
        (100, (80, 40), (82, 38), "inconclusive"),
        (100, (80, 40), (90, 40), "better"),
        (100, (80, 40), (80, 10), "better"),
        (100, (80, 40), (70, 0), "worse"),
        (100, (80, 4), (90, 40), "worse"),
    ],
)
def test_comparison_needs_a_significant_difference(person_count, before, after, expected):
    comparison = DetectorComparison(person_count, np.array([before]), np.array([after]))
    is_worse, is_inconclusive = comparison.get_rejection_reason(), comparison.get_inconclusive_reason()
    assert ("worse" if is_worse else "inconclusive" if is_inconclusive else "better") == expected


def test_pruning_channels_that_no_layer_reads_keeps_the_output():
    torch.manual_seed(0)
    teacher, image = FpnDetector(8, PRUNED_WIDTH_MULTIPLIERS).eval(), torch.rand(1, 1, 64, 64)
    for module in teacher.modules():
        if isinstance(module, torch.nn.Conv2d) and module.in_channels > 1:
            module.weight.data[:, ::2] = 0
    with torch.no_grad():
        assert torch.allclose(prune_detector(teacher, 4).eval()(image), teacher(image), atol=1e-5)


def test_distillation_loss_is_zero_only_for_the_teacher_s_own_output():
    teacher_maps, targets = torch.randn(2, 6, 8, 8, generator=torch.Generator().manual_seed(0)), torch.zeros(2, 8, 8, 8)
    assert sum(compute_distillation_losses(teacher_maps, teacher_maps, targets).values()) == 0
    assert compute_distillation_losses(teacher_maps + 0.5, teacher_maps, targets)["distilled box"] == pytest.approx(2)


def test_recipe_is_inconclusive_on_one_held_out_person(tmp_path):
    directory = write_labelled_dataset(tmp_path, {"1.xml": VOC_ANNOTATION, "2.xml": VOC_ANNOTATION})
    settings = TrainingSettings().apply_changes({"train.start_from": "hot_spots"})
    recipe = DetectorRecipe(TrainingJob("hot_spots", (directory,), tmp_path / "run", settings)).eval()
    with torch.no_grad():
        metrics = recipe.validate_network().metrics
    assert recipe.get_rejection_reason(metrics, metrics) == ""
    assert recipe.get_inconclusive_reason().startswith("there are too few held-out people (1)")
