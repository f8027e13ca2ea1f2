"""The `misfit upgrade` command, which adds an ONNX graph to an older weights file."""

from pathlib import Path

import click

from misfit_ros.cli.options import EXISTING_PATH, create_output_option, overwrite_option


@click.command()
@click.argument("weights", type=EXISTING_PATH)
@create_output_option("Output weights file.")
@overwrite_option
def command(weights: Path, output: Path, overwrite: bool) -> None:
    """Convert an older weights file, so that it runs without torch.

    The conversion itself requires the train extra. WEIGHTS is not modified.
    """
    from misfit_ros.inference.onnx_runner import upgrade_weights
    from misfit_ros.inference.weights import DETECTOR_ARCHITECTURES, FUSION_ARCHITECTURES, ONNX_GRAPH_KEY, read_weights
    from misfit_ros.outputs.atomic import write_atomically

    with write_atomically(output, overwrite, inputs=[weights]) as temporary_path:
        stored_weights = read_weights(weights.absolute(), FUSION_ARCHITECTURES + DETECTOR_ARCHITECTURES)
        (stored_weights if ONNX_GRAPH_KEY in stored_weights.tensors else upgrade_weights(stored_weights)).write_file(
            temporary_path
        )
    click.echo(f"Wrote {output}")
