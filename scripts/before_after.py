"""Render the README's before-and-after image from the synthetic flight.

Usage: python scripts/before_after.py docs/before-after.jpg
"""

from pathlib import Path

import click
import cv2

from misfit_ros.outputs.atomic import write_atomically
from misfit_ros.pipeline import Pipeline
from misfit_ros.recordings.flight import Flight
from misfit_ros.views.palettes import apply_palette
from misfit_ros.views.text import draw_caption

FRAME_COUNT = 30


@click.command()
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path))
def main(output: Path) -> None:
    flight, pipeline = Flight(), Pipeline.create()
    for index in range(FRAME_COUNT):
        time_s = index / flight.thermal_hz
        result = pipeline.process(flight.visible(time_s), flight.thermal(time_s), round(time_s * 1e9))

    height = result.visible.shape[0]
    width = round(height * flight.thermal_size[0] / flight.thermal_size[1])
    images_by_caption = {
        "visible camera": result.visible.copy(),
        "thermal camera, not calibrated": apply_palette(cv2.resize(result.thermal_grey, (width, height)), "white_hot"),
        "fusion/image": result.fused.copy(),
    }
    for caption, image in images_by_caption.items():
        draw_caption(image, caption)
    row = cv2.hconcat(
        [cv2.copyMakeBorder(image, 0, 0, 3, 3, cv2.BORDER_CONSTANT) for image in images_by_caption.values()]
    )
    with write_atomically(output, overwrite=True) as temporary_path:
        temporary_path.write_bytes(
            cv2.imencode(output.suffix, row[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 86])[1].tobytes()
        )


if __name__ == "__main__":
    main()
