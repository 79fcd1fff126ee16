"""Post-training int8 quantisation of ONNX and LiteRT exports, with one choice of nodes for both."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from yoloref.validation import Array
from yolotf.exporting.converters import open_litert_converter
from yolotf.exporting.graph import ExportGraph
from yolotf.inference.runtimes import import_onnxruntime

_ONNX_INT8_OPS = ("Conv", "Relu", "Add", "Concat", "Resize", "MaxPool", "Pad")


class _Node(NamedTuple):
    inputs: Sequence[Any]  # Identifiers of tensors.
    outputs: Sequence[Any]
    is_convolution: bool
    is_depthwise: bool


def _select_int8_nodes(nodes: Sequence[_Node]) -> set[int]:
    """Return the indices of the nodes to quantise, among `nodes` in topological order.

    They lie after the first convolution and feed a later one. That leaves the prediction layers
    and the decoding in float32, where pixel coordinates and probabilities need not share a scale.
    """
    convolutions = [index for index, node in enumerate(nodes) if node.is_convolution]
    # The early layers of a depthwise network have few channels, and lose the most to rounding.
    has_depthwise = any(node.is_depthwise for node in nodes)
    last_float_index = convolutions[len(convolutions) // 4 if has_depthwise else 0]
    selected = set()
    convolution_ancestors: set[Any] = set()
    for index in reversed(range(last_float_index + 1, len(nodes))):
        if convolution_ancestors.intersection(nodes[index].outputs):
            selected.add(index)
        if index in selected or nodes[index].is_convolution:
            convolution_ancestors.update(nodes[index].inputs)
    return selected


def quantize_litert(graph: ExportGraph, path: Path, batches: Sequence[Array]) -> None:
    """Replace the float32 export of `graph` at `path`, calibrating on `batches` (1, H, W, 3)."""
    import tensorflow as tf

    float_node_names: list[str] = []  # The debugger reads this list when it quantises.
    options = tf.lite.experimental.QuantizationDebugOptions(denylisted_nodes=float_node_names)
    with open_litert_converter(graph) as converter:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([batch] for batch in batches)
        # The debugger is the only public interface that can leave chosen nodes in float32.
        debugger = tf.lite.experimental.QuantizationDebugger(
            converter=converter,
            debug_dataset=converter.representative_dataset,
            debug_options=options,
        )
        debugger.calibrated_model, names = _exclude_float_nodes(debugger.calibrated_model)
        float_node_names.extend(names)
        path.write_bytes(debugger.get_nondebug_quantized_model())


def _exclude_float_nodes(calibrated_model: bytes) -> tuple[bytes, list[str]]:
    """Return the LiteRT model without the ranges of its float32 nodes, and those nodes' names.

    The quantiser needs both. With the ranges, it rounds scores and cell coordinates to 8 bits
    even between excluded nodes. Without the names, it infers new ranges from each sigmoid.
    """
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    model = schema.ModelT.InitFromPackedBuf(calibrated_model, 0)
    tensors = model.subgraphs[0].tensors
    nodes = []
    for operator in model.subgraphs[0].operators:
        code = model.operatorCodes[operator.opcodeIndex].builtinCode
        is_depthwise = code == schema.BuiltinOperator.DEPTHWISE_CONV_2D
        is_convolution = is_depthwise or code == schema.BuiltinOperator.CONV_2D
        nodes.append(_Node(operator.inputs, operator.outputs, is_convolution, is_depthwise))
    selected = [nodes[index] for index in _select_int8_nodes(nodes)]
    int8_outputs = {index for node in selected for index in node.outputs}
    int8_tensors = int8_outputs.union(*(node.inputs for node in selected))
    for index in set(range(len(tensors))) - int8_tensors:
        tensors[index].quantization = None
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    # A node is named after its output tensor.
    names = [tensors[i].name.decode() for n in nodes for i in n.outputs if i not in int8_outputs]
    return bytes(builder.Output()), names


def quantize_onnx(graph: ExportGraph, path: Path, batches: Sequence[Array]) -> None:
    """Replace the float32 export of `graph` at `path`, calibrating on `batches` (1, H, W, 3)."""
    import_onnxruntime()
    import onnx
    from onnxruntime import quantization

    feeds = iter([{"images": batch} for batch in batches])

    class BatchReader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, Array] | None:
            return next(feeds, None)

    model = onnx.load_from_string(path.read_bytes())
    nodes = [
        _Node(
            node.input,
            node.output,
            node.op_type == "Conv",
            any(attribute.name == "group" and attribute.i > 1 for attribute in node.attribute),
        )
        for node in model.graph.node
    ]
    selected = [model.graph.node[index] for index in sorted(_select_int8_nodes(nodes))]
    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as directory:
            quantization.quantize_static(
                model,
                quantized_path := Path(directory, "int8.onnx"),
                BatchReader(),
                per_channel=True,
                reduce_range=True,  # 8-bit weights would overflow on a CPU without VNNI.
                activation_type=quantization.QuantType.QUInt8,
                nodes_to_quantize=[n.name for n in selected if n.op_type in _ONNX_INT8_OPS],
                extra_options={"CalibMovingAverage": True},  # An outlier image sets no range.
            )
            path.write_bytes(quantized_path.read_bytes())
    finally:
        logging.disable(logging.NOTSET)
