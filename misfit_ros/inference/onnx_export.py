"""Exports a torch network to a weights file with an ONNX graph, which runs without torch."""

import copy
import io
import logging
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
import torch
from onnxruntime import quantization

from misfit_ros.frames import Array
from misfit_ros.inference.network_loader import convert_to_arrays
from misfit_ros.inference.weights import LOOKUP_TABLE_KEY, ONNX_GRAPH_KEY, Weights, get_fixed_input_size
from misfit_ros.networks.layers import Network
from misfit_ros.networks.lut_fuse import LutFuse

ONNX_OPSET, ONNX_IR_VERSION = 18, 8
"""The ONNX versions that ONNX Runtime 1.16 supports."""


def save_weights(path: Path, network: Network, calibration_inputs: Sequence[Array] = ()) -> None:
    """Export `network` and write it to `path`, quantised to int8 if there are `calibration_inputs`."""
    export_network(network, path, calibration_inputs).write_file(path)


def export_network(network: Network, path: Path, calibration_inputs: Sequence[Array] = ()) -> Weights:
    """Return the state dict and ONNX graph of `network`, plus the uint8 look-up table for LUT-Fuse.

    If there are `calibration_inputs`, the graph is quantised to int8, which halves its run time.
    """
    network = copy.deepcopy(network).cpu().to(memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]
    model = _export_onnx_model(network)
    graph = _quantise_to_int8(model, calibration_inputs) if calibration_inputs else model.SerializeToString()
    tensors = convert_to_arrays(network.state_dict()) | {ONNX_GRAPH_KEY: np.frombuffer(graph, np.uint8)}
    if isinstance(network, LutFuse):
        tensors[LOOKUP_TABLE_KEY] = (
            (255 * network.sample_table(256).detach().clamp(0, 1)).round().to(torch.uint8).numpy()
        )
    return Weights(path, network.architecture, network.config, tensors)


def _export_onnx_model(network: Network) -> Any:
    """Export `network` to an ONNX ModelProto with batch size 1.

    Height and width are dynamic multiples of `network.size_multiple_px`, unless the network has a fixed input size.
    The tracing exporter is used because the `dynamo` one takes over ten times as long to resolve these shapes.
    """
    step_px, fixed_size = network.size_multiple_px, get_fixed_input_size(network.config)
    columns, rows = fixed_size or (6 * step_px, 4 * step_px)
    examples = tuple(torch.zeros(1, channels, rows, columns) for channels in network.input_channels)
    input_names, buffer = [f"input_{index}" for index in range(len(examples))], io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            network,
            examples,
            buffer,  # type: ignore[arg-type]
            dynamo=False,
            input_names=input_names,
            dynamic_axes=None if fixed_size else {name: {2: "rows", 3: "columns"} for name in input_names},
            opset_version=ONNX_OPSET,
        )
    model = onnx.load_from_string(buffer.getvalue())
    model.ir_version = ONNX_IR_VERSION
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")  # tracing may record the example's size
    return model


def _quantise_to_int8(model: Any, calibration_inputs: Sequence[Array]) -> bytes:
    """Quantise the layers of `model` between its stems and heads to int8, and return the graph's bytes.

    Weights use 7 bits, because 8-bit weights overflow on CPUs without VNNI.
    """
    batches = ({model.graph.input[0].name: batch} for batch in calibration_inputs)
    with tempfile.TemporaryDirectory() as directory:
        float_path, int8_path = Path(directory, "float.onnx"), Path(directory, "int8.onnx")
        float_path.write_bytes(model.SerializeToString())
        handlers = logging.root.handlers[:]
        logging.disable(
            logging.WARNING
        )  # the quantiser recommends preprocessing that torch's exporter has already done
        try:
            quantization.quantize_static(
                float_path,
                int8_path,
                SimpleNamespace(get_next=lambda: next(batches, None)),
                per_channel=True,
                reduce_range=True,
                activation_type=quantization.QuantType.QUInt8,
                op_types_to_quantize=["Conv", "Add", "Relu", "Resize"],
                nodes_to_exclude=_list_stem_nodes(model.graph) + _list_output_nodes(model.graph),
            )
        finally:
            logging.disable(logging.NOTSET)
            logging.root.handlers = handlers  # the quantiser adds a root handler, which would duplicate every message
        return int8_path.read_bytes()


def _list_stem_nodes(graph: Any) -> list[str]:
    """Return the names of the convolutions of `graph` that read one channel, and of their activations.

    In int8 they need an im2col buffer, which takes as long to fill however few output channels they have.
    """
    kernel_shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    convolutions = [
        node
        for node in graph.node
        if node.op_type == "Conv"
        and kernel_shapes[node.input[1]][1] * onnx.helper.get_node_attr_value(node, "group") == 1
    ]
    outputs = {node.output[0] for node in convolutions}
    activations = [node for node in graph.node if node.op_type == "Relu" and node.input[0] in outputs]
    return [node.name for node in convolutions + activations]


def _list_output_nodes(graph: Any) -> list[str]:
    """Return the names of the last convolution on each path to an output of `graph`, and of all nodes after it."""
    tensor_names, node_names = {output.name for output in graph.output}, []
    for node in reversed(graph.node):
        if tensor_names.intersection(node.output):
            node_names.append(node.name)
            if node.op_type != "Conv":
                tensor_names.update(node.input)
    return node_names
