"""Runs an exported network on the CPU with ONNX Runtime."""

import logging

import onnxruntime

from misfit_ros.errors import WeightsError
from misfit_ros.frames import Array
from misfit_ros.inference.weights import ONNX_GRAPH_KEY, Weights

log = logging.getLogger(__name__)


class OnnxRunner:
    """Runs the ONNX graph in a weights file. Inputs and outputs are 1 x C x H x W float32 arrays."""

    def __init__(self, weights: Weights, thread_count: int = 1) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        options.log_severity_level = 3
        # Workers busy-wait between layers, but must release the cores to the next stage when the run ends.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        graph = weights.tensors[ONNX_GRAPH_KEY].tobytes()
        self._session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        self._input_names = [argument.name for argument in self._session.get_inputs()]

    @property
    def input_count(self) -> int:
        return len(self._input_names)

    def __call__(self, *inputs: Array) -> list[Array]:
        return list(self._session.run(None, dict(zip(self._input_names, inputs, strict=True))))


def ensure_onnx_graph(weights: Weights) -> Weights:
    """Return `weights` with an ONNX graph, exporting one if the file has format version 1.

    That export is the only case in which CPU inference needs torch.
    """
    if ONNX_GRAPH_KEY not in weights.tensors:
        log.warning(
            "%s has format version 1, so each start is slow. Convert it once: misfit upgrade %s -o NEW.safetensors",
            *(weights.path, weights.path),
        )
        return upgrade_weights(weights)
    return weights


def upgrade_weights(weights: Weights) -> Weights:
    """Convert version 1 `weights` to the current format. Raises WeightsError if torch or the exporter is missing."""
    try:
        from misfit_ros.inference.network_loader import build_network
        from misfit_ros.inference.onnx_export import export_network

        return export_network(build_network(weights), weights.path)
    except ModuleNotFoundError as error:
        raise WeightsError(
            f"{weights.path} has format version 1, and converting it needs {error.name}. On any computer, install "
            f"this package's [train] extra and run: misfit upgrade {weights.path} -o NEW.safetensors"
        ) from error
