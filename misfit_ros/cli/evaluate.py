"""The `misfit evaluate` command, which measures fusion quality and detection accuracy."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from misfit_ros.cli import options

if TYPE_CHECKING:
    from misfit_ros.evaluation.person_labels import PersonLabels
    from misfit_ros.evaluation.selection import PairSelection
    from misfit_ros.recordings import Recording
    from misfit_ros.settings import Settings


@click.command()
@options.add_recording_options
@options.create_output_option("Output directory for report.json and report.html.")
@click.option(
    "--method",
    "methods",
    multiple=True,
    metavar="NAME|FILE|DIRECTORY",
    help="Method to evaluate: a shipped model, a weights file, a directory of fused images, or one of the baselines "
    "visible, thermal, blend and brighter; may be repeated.",
)
@click.option(
    "--misalign",
    "misalign_px",
    type=click.IntRange(0, 1000),
    metavar="PX",
    help="For pre-aligned pairs: shift thermal by PX visible pixels, and evaluate against the unshifted image.",
)
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Evaluate at most N evenly spaced pairs.")
@click.option("--hot-spots", "detection_only", is_flag=True, help="Evaluate only detection, on a labelled directory.")
@click.option(
    "--thermal-variant",
    type=click.Choice(["black_hot", "16_bit", "double_size", "half_size"]),
    help="Evaluate only detection, on thermal images converted as if from another camera.",
)
@click.option(
    "--person-class",
    type=click.IntRange(0, 255),
    metavar="VALUE",
    help="Read people from PNG class masks in labels/, where they have this value.",
)
@click.option(
    "--trial",
    type=click.Choice(["drift", "rig", "centres", "heads", "visible_search"]),
    help="Run only this trial: alignment after a random warp (drift, rig), alignment at labelled people (centres, "
    "heads), or the search of visible images alone.",
)
@options.overwrite_option
def command(
    recording: "Recording",
    settings: "Settings",
    output: Path,
    methods: tuple[str, ...],
    misalign_px: int | None,
    limit: int | None,
    detection_only: bool,
    thermal_variant: str | None,
    person_class: int | None,
    trial: str | None,
    overwrite: bool,
) -> None:
    """Evaluate fused images and hot spot detection, and write a report.

    INPUT is any input of `misfit fuse`. Without --method, the model in the settings is evaluated. Detection and the
    salience of people are also evaluated if INPUT is a directory with VOC, YOLO or COCO labels.
    """
    from misfit_ros.datasets.labels import has_labels
    from misfit_ros.evaluation.person_labels import PersonLabels
    from misfit_ros.evaluation.selection import PairSelection
    from misfit_ros.outputs.atomic import write_atomically

    detection_only |= bool(thermal_variant)
    if trial and (detection_only or methods or misalign_px is not None):
        raise click.UsageError("--trial cannot be combined with --method, --misalign, --hot-spots or --thermal-variant")
    if recording.is_visible_only:
        raise click.ClickException("INPUT has no thermal images, and every evaluation needs them")
    detection_only |= recording.is_thermal_only and not trial
    input_path, lines = Path(click.get_current_context().params["inputs"][0]), []
    dataset_name = input_path.resolve().name + (f" as {thermal_variant}" if thermal_variant else "")
    protected_paths = (*recording.input_paths, *filter(Path.exists, map(Path, methods)))
    with write_atomically(output, overwrite, inputs=protected_paths) as temporary_directory:
        if detection_only or (has_labels(input_path) and not trial):
            lines += _evaluate_detection(
                input_path, settings, limit, thermal_variant, dataset_name, temporary_directory
            )
        if detection_only:
            file_name = "hot_spots.html"
        else:
            selection = PairSelection(recording, limit, misalign_px)
            labels = PersonLabels(input_path, settings.thermal, person_class)
            if trial:
                file_name = "trial.json"
                lines += _run_trial(trial, selection, labels, dataset_name, temporary_directory / file_name)
            else:
                file_name = "report.html"
                lines += _evaluate_fusion(selection, labels, methods, dataset_name, temporary_directory, lines)
    click.echo("\n".join([*lines, f"Wrote {output / file_name}"]))


def _evaluate_fusion(
    selection: "PairSelection",
    labels: "PersonLabels",
    methods: tuple[str, ...],
    dataset_name: str,
    output_directory: Path,
    detection_conclusions: list[str],
) -> list[str]:
    """Evaluate the fusion `methods`, write the report to `output_directory` and return the lines to print."""
    with options.require_extra("report"):
        from misfit_ros.evaluation.fusion_report import (
            format_fusion_conclusions,
            format_metrics_table,
            write_fusion_report,
        )
        from misfit_ros.evaluation.methods import create_methods
        from misfit_ros.evaluation.scoring import FusionEvaluation

    evaluation = FusionEvaluation(selection, create_methods(methods, selection.settings), labels)
    scored_pairs = options.show_progress(evaluation.score_pairs(), selection.pair_count, "pair")
    write_fusion_report(evaluation, scored_pairs, dataset_name, output_directory, detection_conclusions)
    return [
        *format_fusion_conclusions(evaluation),
        format_metrics_table(evaluation),
        f"Scored {len(evaluation.rows)} pairs of {dataset_name}",
    ]


def _evaluate_detection(
    dataset_directory: Path,
    settings: "Settings",
    max_image_count: int | None,
    thermal_variant: str | None,
    dataset_name: str,
    output_directory: Path,
) -> list[str]:
    """Evaluate the detector, write the report to `output_directory` and return the lines to print.

    At most `max_image_count` evenly spaced images are used.
    """
    from misfit_ros.datasets.labels import read_labelled_images
    from misfit_ros.evaluation.detection_report import format_detection_conclusions, write_detection_report
    from misfit_ros.evaluation.detections import evaluate_detector

    images = read_labelled_images(dataset_directory, settings.thermal)
    image_count = min(max_image_count or len(images), len(images))
    selected_images = [images[index * len(images) // image_count] for index in range(image_count)]
    metrics = evaluate_detector(options.show_progress(selected_images, image_count), settings, thermal_variant)
    return format_detection_conclusions(write_detection_report(*metrics, settings, dataset_name, output_directory))


def _run_trial(
    trial: str, selection: "PairSelection", labels: "PersonLabels", dataset_name: str, path: Path
) -> list[str]:
    """Run `trial`, write its metrics to the JSON file `path` and return the lines to print."""
    from misfit_ros.evaluation.report_files import write_json
    from misfit_ros.evaluation.trials import TRIALS

    metrics = TRIALS[trial](selection, labels)
    path.parent.mkdir(exist_ok=True)
    write_json(path, {"dataset": dataset_name, "trial": trial, **metrics})
    rows = [f"  {name.replace('_', ' '):32}{round(value, 2):>8g}" for name, value in metrics.items()]
    return [f"The {trial} trial on {dataset_name}", *rows]
