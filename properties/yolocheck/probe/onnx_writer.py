"""The probe's graph as an ONNX model of opset 12."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from yolocheck.probe.graph import Tensor, select_nodes
from yolocheck.probe.layouts import ModelSpec


def serialize_onnx(spec: ModelSpec, images: Tensor, outputs: list[Tensor]) -> bytes:
    """Return the ONNX file of the graph from `images` to `outputs`, with `spec`'s interface.

    The body computes in float16 if the input has that type, and otherwise in float32.
    """
    body_dtype = "float16" if spec.input_dtype == "float16" else "float32"
    nodes = []
    constants: list[Any] = []
    names = {images: spec.input_name}
    # An output needs no node of its own unless its type differs from the body's.
    pairs = list(zip(outputs, spec.outputs, strict=True))
    names |= {tensor: output.name for tensor, output in pairs if output.dtype == body_dtype}

    def add_constant(array: Any) -> str:
        constants.append(numpy_helper.from_array(array, f"probe_constant_{len(constants)}"))
        return str(constants[-1].name)

    def get_element_type(dtype: str) -> int:
        return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def describe_tensor(name: str, dtype: str, tensor: Tensor) -> Any:
        shape = [spec.batch_size, *tensor.shape]
        return helper.make_tensor_value_info(name, get_element_type(dtype), shape)

    if spec.input_dtype == "uint8":
        scale = add_constant(np.array(1 if spec.layout == "yolox" else 1 / 255, np.float32))
        nodes.append(helper.make_node("Cast", [spec.input_name], ["probe_float"], to=1))
        nodes.append(helper.make_node("Mul", ["probe_float", scale], ["probe_scaled"]))
        names[images] = "probe_scaled"
    for index, node in enumerate(select_nodes(outputs)):
        inputs = [
            names[value]
            if isinstance(value, Tensor)
            else add_constant(np.atleast_1d(value).astype(body_dtype))
            for value in node.inputs
        ]
        if node.operator == "Reshape":
            batch_size = spec.batch_size if isinstance(spec.batch_size, int) else -1
            inputs.append(add_constant(np.array([batch_size, *node.output.shape], np.int64)))
        name = names.setdefault(node.output, f"probe_tensor_{index}")
        nodes.append(helper.make_node(node.operator, inputs, [name], **node.attributes))
    for tensor, output in pairs:
        if output.dtype != body_dtype:
            element_type = get_element_type(output.dtype)
            nodes.append(helper.make_node("Cast", [names[tensor]], [output.name], to=element_type))
    graph = helper.make_graph(
        nodes,
        "probe",
        [describe_tensor(spec.input_name, spec.input_dtype, images)],
        [describe_tensor(output.name, output.dtype, tensor) for tensor, output in pairs],
        constants,
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 12)], ir_version=7)
    helper.set_model_props(model, build_metadata(spec) if spec.metadata is None else spec.metadata)
    onnx.checker.check_model(model)
    return bytes(model.SerializeToString())


def build_metadata(spec: ModelSpec) -> dict[str, str]:
    """Return the metadata that Ultralytics reads from an export."""
    metadata = {
        "task": "detect",
        "stride": 32,
        "batch": spec.batch_size,
        "imgsz": list(spec.input_size[::-1]),
        "names": {index: str(index) for index in range(spec.class_count)},
        "end2end": spec.layout == "yolo26",
    }
    return {key: str(value) for key, value in metadata.items()}
