"""A builder of small graphs, from the few operators that every inference runtime has.

Vectors have the shape (batch, length, 1, 1), so that every linear map is a 1×1 convolution, and
no operator broadcasts: OpenCV 4.6 and NCNN support little else.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import numpy as np


class Node(NamedTuple):
    """An ONNX operator with its inputs, which are tensors or constant arrays."""

    operator: str
    inputs: tuple[Any, ...]
    output: "Tensor"
    attributes: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value in a graph. `shape` omits the batch axis; `nodes` is the whole graph so far."""

    shape: tuple[int, ...]
    nodes: list[Node] = field(default_factory=list, repr=False)
    __array_ufunc__ = None  # Makes `array @ tensor` call `__rmatmul__`.

    def apply(
        self, operator: str, *others: Any, shape: Sequence[int] = (), **attributes: Any
    ) -> "Tensor":
        """Append a node whose first input is this tensor, and return its output."""
        output = Tensor(tuple(map(int, shape)) or self.shape, self.nodes)
        self.nodes.append(Node(operator, (self, *others), output, attributes))
        return output

    def convolve(self, weights: Any, bias: Any = 0.0) -> "Tensor":
        """Convolve without padding. `weights` is (out, in) or (out, in, height, width)."""
        weights = np.asarray(weights, np.float32)
        weights = weights[:, :, None, None] if weights.ndim == 2 else weights
        bias = np.broadcast_to(np.asarray(bias, np.float32), len(weights))
        shape = (len(weights), *(np.subtract(self.shape[1:], weights.shape[2:]) + 1))
        return self.apply("Conv", weights, bias, shape=shape, kernel_shape=weights.shape[2:])

    def pool(
        self, kernel: Sequence[int], strides: Sequence[int] = (1, 1), operator: str = "MaxPool"
    ) -> "Tensor":
        """Pool without padding."""
        shape = (self.shape[0], *(np.subtract(self.shape[1:], kernel) // strides + 1))
        return self.apply(operator, shape=shape, kernel_shape=kernel, strides=strides)

    def reshape(self, *shape: int) -> "Tensor":
        """Reshape the axes after the batch."""
        return self if shape == self.shape else self.apply("Reshape", shape=shape)

    def flatten(self) -> "Tensor":
        """Return the elements as a vector."""
        return self.reshape(prod(self.shape), 1, 1)

    def transpose(self, *axes: int) -> "Tensor":
        """Permute the axes after the batch, which count from 0."""
        shape = [self.shape[axis] for axis in axes]
        return self.apply("Transpose", shape=shape, perm=[0, *(axis + 1 for axis in axes)])

    def reduce_max(self, group_count: int = 1) -> "Tensor":
        """Return the maximum of each of `group_count` consecutive groups, as a vector."""
        length = prod(self.shape) // group_count
        return self.reshape(group_count, 1, length).pool((1, length))

    def repeat(self, count: int) -> "Tensor":
        """Repeat each element of a vector `count` times."""
        return self.convolve(np.repeat(np.eye(self.shape[0]), count, axis=0))

    def relu(self) -> "Tensor":
        """Return max(x, 0)."""
        return self.apply("Relu")

    def clip(self) -> "Tensor":
        """Clip to [0, 1]."""
        return 1 - (1 - self.relu()).relu()

    def step(self, threshold: float, width: float) -> "Tensor":
        """Rise from 0 to 1 over an interval of `width` around `threshold`."""
        return ((self - threshold) * (1 / width) + 0.5).clip()

    def __getitem__(self, channels: Any) -> "Tensor":
        return self.convolve(np.atleast_2d(np.eye(self.shape[0])[channels]))

    def __rmatmul__(self, matrix: Any) -> "Tensor":
        return self.convolve(np.atleast_2d(matrix))

    def __add__(self, other: Any) -> "Tensor":
        if isinstance(other, np.ndarray):
            return self.convolve(np.eye(self.shape[0]), other)
        return self.apply("Add", other if isinstance(other, Tensor) else np.float32(other))

    def __mul__(self, other: Any) -> "Tensor":
        if isinstance(other, np.ndarray):
            return self.convolve(np.diag(other))
        return self.apply("Mul", other if isinstance(other, Tensor) else np.float32(other))

    def __sub__(self, other: Any) -> "Tensor":
        return self + other * -1

    def __rsub__(self, other: Any) -> "Tensor":
        return self * -1 + other

    def __truediv__(self, other: "Tensor") -> "Tensor":
        return self._apply_to_row("Div", other)

    def log(self) -> "Tensor":
        """Return the natural logarithm."""
        return self._apply_to_row("Log")

    def _apply_to_row(self, operator: str, *others: "Tensor") -> "Tensor":
        # OpenCV 5 pads the channels of 4-D tensors with zeros. An operator that is not finite at 0
        # would corrupt the next convolution.
        rows = [tensor.reshape(1, prod(self.shape)) for tensor in (self, *others)]
        return rows[0].apply(operator, *rows[1:]).reshape(*self.shape)


def concatenate(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Concatenate along `axis`, which counts from the first axis after the batch."""
    shape = list(tensors[0].shape)
    shape[axis] = sum(tensor.shape[axis] for tensor in tensors)
    return tensors[0].apply("Concat", *tensors[1:], shape=shape, axis=axis + 1)


def select_nodes(outputs: Sequence[Tensor]) -> list[Node]:
    """Return the nodes that `outputs` depend on, in execution order."""
    required = set(outputs)
    nodes = []
    for node in reversed(outputs[0].nodes):
        if node.output in required:
            required.update(value for value in node.inputs if isinstance(value, Tensor))
            nodes.append(node)
    return nodes[::-1]
