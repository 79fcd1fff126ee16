"""The probe's graph as a LiteRT flatbuffer, written without TensorFlow."""

from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from yolocheck.probe.graph import Node, Tensor, select_nodes
from yolocheck.probe.heads import MAX_LOGIT
from yolocheck.probe.layouts import LAYOUTS, ModelSpec, OutputSpec

# For each ONNX operator: LiteRT's operator, and the name of its options table.
_OPERATORS = {
    "Add": ("ADD", "AddOptions"),
    "Mul": ("MUL", "MulOptions"),
    "Div": ("DIV", "DivOptions"),
    "Relu": ("RELU", None),
    "Log": ("LOG", None),
    "Sqrt": ("SQRT", None),
    "MatMul": ("BATCH_MATMUL", "BatchMatMulOptions"),
    "Concat": ("CONCATENATION", "ConcatenationOptions"),
    "Reshape": ("RESHAPE", None),
    "Transpose": ("TRANSPOSE", None),
    "Conv": ("CONV_2D", "Conv2DOptions"),
    "MaxPool": ("MAX_POOL_2D", "Pool2DOptions"),
    "AveragePool": ("AVERAGE_POOL_2D", "Pool2DOptions"),
    "Quantize": ("QUANTIZE", None),
    "Dequantize": ("DEQUANTIZE", None),
}


class _Writer:
    """Collects the tensors, buffers and operators of one subgraph."""

    def __init__(self) -> None:
        self.tensors: list[Any] = []
        self.buffers: list[Any] = [schema.BufferT()]
        self.operators: list[Any] = []
        self.operator_names: list[str] = []

    def add_tensor(self, shape: Any, dtype: str = "float32") -> int:
        tensor = schema.TensorT()
        tensor.shape = list(map(int, shape))
        tensor.type = getattr(schema.TensorType, dtype.upper())
        tensor.name = f"probe_tensor_{len(self.tensors)}"
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def add_constant(self, values: Any, dtype: str = "float32") -> int:
        array = np.ascontiguousarray(values, dtype)
        index = self.add_tensor(array.shape, dtype)
        self.tensors[index].buffer = len(self.buffers)
        self.buffers.append(schema.BufferT())
        self.buffers[-1].data = array.ravel().view(np.uint8)
        return index

    def add_operator(self, name: str, inputs: list[int], shape: Any, **options: Any) -> int:
        if name not in self.operator_names:
            self.operator_names.append(name)
        operator = schema.OperatorT()
        operator.opcodeIndex = self.operator_names.index(name)
        operator.inputs = inputs
        operator.outputs = [self.add_tensor(shape)]
        if table := _OPERATORS[name][1]:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, table)
            operator.builtinOptions = getattr(schema, f"{table}T")(**options)
        self.operators.append(operator)
        return int(operator.outputs[0])

    def add_transpose(self, index: int, axes: list[int]) -> int:
        shape = [self.tensors[index].shape[axis] for axis in axes]
        return self.add_operator("Transpose", [index, self.add_constant(axes, "int32")], shape)

    def add_node(self, node: Node, inputs: list[int], batch_size: int) -> int:
        """Translate `node`, whose tensor inputs have the indices `inputs`."""
        shape = [batch_size, *node.output.shape]
        constants = [value for value in node.inputs if not isinstance(value, Tensor)]
        if node.operator == "Transpose":
            return self.add_transpose(inputs[0], node.attributes["perm"])
        if node.operator == "Reshape":
            return self.add_operator("Reshape", [*inputs, self.add_constant(shape, "int32")], shape)
        if "kernel_shape" not in node.attributes:
            inputs = inputs + [self.add_constant(value) for value in constants]
            return self.add_operator(node.operator, inputs, shape, **node.attributes)
        # LiteRT convolves and pools with the channels last.
        inputs = [self.add_transpose(inputs[0], [0, 2, 3, 1])]
        stride_y, stride_x = node.attributes.get("strides", (1, 1))
        options = {"padding": schema.Padding.VALID, "strideH": stride_y, "strideW": stride_x}
        if node.operator == "Conv":
            weights, bias = constants
            inputs += [self.add_constant(weights.transpose(0, 2, 3, 1)), self.add_constant(bias)]
        else:
            options["filterHeight"], options["filterWidth"] = node.attributes["kernel_shape"]
        result_shape = [shape[axis] for axis in (0, 2, 3, 1)]
        result = self.add_operator(node.operator, inputs, result_shape, **options)
        return self.add_transpose(result, [0, 3, 1, 2])

    def quantize_tensor(self, index: int, dtype: str, low: float, high: float) -> None:
        scale = (high - low) / 255
        parameters = schema.QuantizationParametersT()
        parameters.scale = [scale]
        parameters.zeroPoint = [round(np.iinfo(dtype).min - low / scale)]
        self.tensors[index].type = getattr(schema.TensorType, dtype.upper())
        self.tensors[index].quantization = parameters


def _get_value_range(spec: ModelSpec, output: OutputSpec) -> tuple[float, float]:
    if output.has_logits or output.content == "boxes":
        return -MAX_LOGIT, MAX_LOGIT / 2
    # Sizes above four anchors have codes above 1.
    return 0, 1.5 if LAYOUTS[spec.layout].box_coding == "anchor" else 1


def serialize_litert(spec: ModelSpec, images: Tensor, outputs: list[Tensor]) -> bytes:
    """Return the LiteRT file of the graph from `images` to `outputs`, with `spec`'s interface.

    An integer input or output is quantised; the body always computes in float32.
    """
    writer = _Writer()
    batch_size = int(spec.batch_size)
    input_shape = [batch_size, *images.shape]
    input_index = writer.add_tensor(input_shape)
    writer.tensors[input_index].name = spec.input_name
    indices = {images: input_index}
    if spec.input_dtype != "float32":
        writer.quantize_tensor(input_index, spec.input_dtype, 0, 1)
        indices[images] = writer.add_operator("Dequantize", [input_index], input_shape)
    for node in select_nodes(outputs):
        inputs = [indices[value] for value in node.inputs if isinstance(value, Tensor)]
        indices[node.output] = writer.add_node(node, inputs, batch_size)
    output_indices = []
    for tensor, output in zip(outputs, spec.outputs, strict=True):
        index = indices[tensor]
        if output.dtype != "float32":
            index = writer.add_operator("Quantize", [index], [batch_size, *tensor.shape])
            writer.quantize_tensor(index, output.dtype, *_get_value_range(spec, output))
        writer.tensors[index].name = output.name
        output_indices.append(index)
    subgraph = schema.SubGraphT(writer.tensors, [input_index], output_indices, writer.operators)
    model = schema.ModelT(version=3, subgraphs=[subgraph], buffers=writer.buffers)
    codes = [getattr(schema.BuiltinOperator, _OPERATORS[name][0]) for name in writer.operator_names]
    model.operatorCodes = [
        schema.OperatorCodeT(deprecatedBuiltinCode=min(code, 127), builtinCode=code)
        for code in codes
    ]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())
