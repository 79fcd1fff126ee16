"""Elementwise losses of logits t against target probabilities y. Gradients are automatic."""

from yolotf.runtime.backend import Tensor, ops


def sigmoid_residual(t: Tensor, y: Tensor) -> Tensor:
    """σ(t) − y, in a form that avoids cancellation when both are near 1."""
    return (1 - y) * ops.sigmoid(t) - y * ops.sigmoid(-t)


def bce(t: Tensor, y: Tensor) -> Tensor:
    """The binary cross-entropy of σ(t) against y."""
    return (1 - y) * ops.softplus(t) + y * ops.softplus(-t)


def squared_error(t: Tensor, y: Tensor) -> Tensor:
    """(σ(t) − y)²."""
    return ops.square(sigmoid_residual(t, y))


def focal_bce(t: Tensor, y: Tensor, gamma: float) -> Tensor:
    """The focal loss, |σ(t) − y|^gamma · BCE."""
    # The lower bound keeps the gradient of the power finite where the residual underflows.
    return ops.power(ops.maximum(ops.abs(sigmoid_residual(t, y)), 1e-30), gamma) * bce(t, y)


LOSS_FUNCTIONS = {"bce": bce, "bce_mean": bce, "squared": squared_error}
