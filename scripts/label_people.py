"""Model-label the people in aligned visible and thermal recordings with DETR, to train the person detector.

    pip install transformers timm  # in an environment of its own
    python scripts/label_people.py VISIBLE THERMAL OUTPUT --every 10

VISIBLE and THERMAL are two videos, or two directories of images with matching names. The script writes images to
OUTPUT/thermal and Pascal VOC labels to OUTPUT/labels. DETR runs on both cameras: a high-confidence detection in either
is labelled Person, and a low-confidence one DontCare. DETR misses people who crouch in undergrowth, so --woodland
replaces it with a threshold on thermal intensity.
"""

import argparse
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from xml.etree import ElementTree

import av
import cv2
import numpy as np
import torch
from transformers import DetrForObjectDetection

MIN_PERSON_SCORE, MIN_CANDIDATE_SCORE = 0.9, 0.4
COCO_PERSON_CLASS = 1
IMAGENET_MEAN, IMAGENET_STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
MIN_THERMAL_CONTRAST = 25


def read_images(path: Path) -> Iterator[np.ndarray]:
    """Yield the RGB frames of a video file, or the images of a directory in name order."""
    if path.is_dir():
        yield from (cv2.imread(str(file))[..., ::-1] for file in sorted(path.iterdir()))
    else:
        with av.open(path) as video:
            yield from (frame.to_ndarray(format="rgb24") for frame in video.decode(video=0))


@torch.inference_mode()
def detect_people(detr: DetrForObjectDetection, rgb: np.ndarray) -> np.ndarray:
    """Run DETR on an RGB image and return its person detections as N x 5 rows of (score, left, top, right, bottom)."""
    pixels = torch.from_numpy((rgb.astype(np.float32) / 255 - IMAGENET_MEAN) / IMAGENET_STD).permute(2, 0, 1)[None]
    with torch.autocast("cpu", enabled=torch.cpu._is_avx512_bf16_supported()):  # emulated bf16 is 50x slower
        features = detr.model(pixel_values=pixels).last_hidden_state[0].float()
    scores = detr.class_labels_classifier(features).softmax(-1)[:, COCO_PERSON_CLASS].numpy()
    centres, sizes = np.hsplit(detr.bbox_predictor(features).sigmoid().numpy() * (rgb.shape[1::-1] * 2), 2)
    return np.column_stack([scores, centres - sizes / 2, centres + sizes / 2])[scores >= MIN_CANDIDATE_SCORE]


def detect_warm_blobs(thermal: np.ndarray) -> np.ndarray:
    """Detect people by thresholding `thermal`, for cold woodland that contains no other warm objects.

    Returns N x 5 rows of (score, left, top, right, bottom). Small blobs get MIN_CANDIDATE_SCORE and large ones 1.
    """
    warm_mask = cv2.morphologyEx(np.uint8(thermal > np.median(thermal) + 45), cv2.MORPH_CLOSE, np.ones((19, 19)))
    stats = cv2.connectedComponentsWithStats(warm_mask)[2][1:]
    return np.column_stack(
        [np.where(stats[:, 4] > 150, 1, MIN_CANDIDATE_SCORE), stats[:, :2] - 2, stats[:, :2] + stats[:, 2:4] + 2]
    )


def build_voc_annotation(
    thermal: np.ndarray, thermal_detections: np.ndarray, visible_detections: np.ndarray
) -> ElementTree.ElementTree:
    """Merge both cameras' detections by non-maximum suppression and build a Pascal VOC annotation.

    Confident thermal boxes take priority over visible ones. A box with a low score or low thermal contrast is labelled
    DontCare.
    """
    detections = np.vstack([thermal_detections, visible_detections])
    priorities = detections[:, 0] + 0.05 * (np.arange(len(detections)) < len(thermal_detections)) * (
        detections[:, 0] >= MIN_PERSON_SCORE
    )
    boxes = [[left, top, right - left, bottom - top] for _, left, top, right, bottom in detections.tolist()]
    root = ElementTree.Element("annotation")
    for score, *box in detections[np.ravel(cv2.dnn.NMSBoxes(boxes, priorities.tolist(), 0, 0.4)).astype(int)]:
        element = ElementTree.SubElement(root, "object")
        left, top, right, bottom = np.rint(box).clip(0).astype(int)
        has_contrast = (
            np.ptp(np.percentile(thermal[top : bottom + 1, left : right + 1], (5, 98))) >= MIN_THERMAL_CONTRAST
        )
        ElementTree.SubElement(element, "name").text = (
            "Person" if score >= MIN_PERSON_SCORE and has_contrast else "DontCare"
        )
        corners = ElementTree.SubElement(element, "bndbox")
        for side, value in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True):
            ElementTree.SubElement(corners, side).text = f"{value:.1f}"
    return ElementTree.ElementTree(root)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("visible", "thermal", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--every", type=int, default=10)
    parser.add_argument("--woodland", action="store_true")
    arguments = parser.parse_args()
    detr = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50").eval()
    for subdirectory in ("thermal", "labels"):
        (arguments.output / subdirectory).mkdir(parents=True, exist_ok=True)
    pairs = enumerate(zip(read_images(arguments.visible), read_images(arguments.thermal), strict=False))
    for index, (visible, thermal) in islice(pairs, 0, None, arguments.every):
        name = f"{arguments.thermal.stem}_{index:05}"
        # The gamma curve makes cold clothing visible to DETR.
        brightened = cv2.cvtColor(np.uint8(255 * (thermal[..., 1] / 255) ** 0.6), cv2.COLOR_GRAY2RGB)
        if arguments.woodland:
            detections = detect_warm_blobs(thermal[..., 1]), np.empty((0, 5))
        else:
            detections = detect_people(detr, brightened), detect_people(detr, visible)
        build_voc_annotation(thermal[..., 1], *detections).write(arguments.output / "labels" / f"{name}.xml")
        cv2.imwrite(str(arguments.output / "thermal" / f"{name}.png"), thermal[..., 1])


if __name__ == "__main__":
    main()
