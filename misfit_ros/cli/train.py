"""The `misfit train` command, which trains or fine-tunes a model."""

from pathlib import Path

import click

from misfit_ros.cli.options import (
    EXISTING_PATH,
    add_override_options,
    add_topic_options,
    create_output_option,
    require_extra,
)

RECIPE_NAMES = ("misfit", "misfit_paper", "mmnet", "lut", "hot_spots")


@click.command()
@click.argument("inputs", nargs=-1, required=True, type=EXISTING_PATH, metavar="INPUT...")
@click.option("--recipe", type=click.Choice(RECIPE_NAMES), default="misfit", show_default=True, help="Training recipe.")
@create_output_option("Output directory for the training run.")
@click.option(
    "--steps", type=click.IntRange(1), metavar="N", help="Number of training steps. Default: set by the recipe."
)
@click.option("--from", "start_from", metavar="NAME|FILE", help="Fine-tune a shipped model or a weights file.")
@click.option("--teacher", metavar="NAME|FILE", help="The model to distil lut (default: misfit) or a detector from.")
@click.option("--overwrite", is_flag=True, help="Discard an existing run in the output directory and restart.")
@add_topic_options
@add_override_options
def command(
    inputs: tuple[Path, ...],
    recipe: str,
    output: Path,
    overwrite: bool,
    visible_topic: str | None,
    thermal_topic: str | None,
    changes: dict[str, object],
    **train_options: object,
) -> None:
    """Train a model on your own recordings.

    Each INPUT is a bag, or a directory of photos. To resume an interrupted run, repeat the same command.
    """
    with require_extra("train"):
        from misfit_ros.training.recipe import TrainingJob
        from misfit_ros.training.recipes import load_recipe_class
        from misfit_ros.training.settings import TrainingSettings
        from misfit_ros.training.trainer import WEIGHTS_FILENAME, load_interrupted_settings, train_model

    changes |= {f"train.{name}": value for name, value in train_options.items() if value is not None}
    if {"model", "weights"} & changes.keys():
        raise click.UsageError("model and weights select the inference model; for training, use --recipe and --from")
    interrupted_settings = {} if overwrite else load_interrupted_settings(output, recipe)
    defaults = {
        name: interrupted_settings.get(name, value)
        for name, value in load_recipe_class(recipe).get_defaults(changes).items()
    }
    settings = TrainingSettings().apply_changes({**defaults, **changes})
    summary = train_model(TrainingJob(recipe, inputs, output, settings, visible_topic, thermal_topic), overwrite)
    if summary:
        click.echo(f"{'On held-out frames':28}{'before':>8}{'after':>8}")
        for name, after in summary.after.items():
            click.echo(f"{name:28}{summary.before[name]:8.3f}{after:8.3f}")
        click.echo(f"Wrote {output / WEIGHTS_FILENAME}. Waited for data {summary.data_wait_share:.0%} of the time.")
        click.echo(summary.verdict)
