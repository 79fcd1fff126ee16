"""The loss of a run, from a config or from the user's function, in the form that a step calls."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from yoloref.config import Config
from yoloref.families import config_from_json
from yolotf.data.loader import Batch
from yolotf.errors import InputError
from yolotf.ops import losses
from yolotf.runtime.backend import Tensor, ops


class ConfigLoss:
    """A `runtime.step.Loss` of a known family, which the reference can verify."""

    accepts_ignore_boxes = True

    def __init__(self, config: Config, spec: Any) -> None:
        self.config = config
        self.spec = spec
        self.term_names = list(config.Terms._fields)

    def __call__(
        self, raw: list[Tensor], boxes: Tensor, labels: Tensor, regions: Any = None
    ) -> Any:
        return losses.compute_loss_and_matches(
            raw, boxes, labels, self.spec, self.config, ignore_boxes=regions
        )

    def to_json(self) -> dict[str, Any]:
        return self.config.to_json()


class FunctionLoss:
    """A `runtime.step.Loss` that calls the user's function. It reports no matches.

    Args:
        function: Takes (raw, boxes, labels, spec), and `ignore_boxes` if it has that parameter.
            Returns a tensor (B,), a scalar, or a mapping or named tuple of those.
        spec: The heads of the network.
        batch: An example batch, on which `function` is called once to find its terms.
    """

    def __init__(self, function: Any, spec: Any, batch: Batch) -> None:
        self.function = function
        self.spec = spec
        parameter = inspect.signature(function).parameters.get("ignore_boxes")
        self.accepts_ignore_boxes = parameter is not None
        self.requires_ignore_boxes = parameter and parameter.default is parameter.empty
        batch_size, height, width, _ = batch.images.shape
        raw = [ops.zeros((batch_size, *shape)) for shape in spec.grid_shapes((height, width))]
        terms = self._get_terms(
            raw, *(ops.convert_to_tensor(x) for x in batch[1:] if x is not None)
        )
        self.term_names = list(terms)
        for name, term in terms.items():
            if (shape := tuple(np.shape(term))) not in ((), (batch_size,)):
                raise InputError(f"the loss must give (B,) or one number; {name} has shape {shape}")

    def _get_terms(
        self, raw: list[Tensor], boxes: Tensor, labels: Tensor, regions: Any = None
    ) -> dict[str, Tensor]:
        if regions is None and self.requires_ignore_boxes:
            regions = ops.zeros((raw[0].shape[0], 1, 4))
        has_regions = self.accepts_ignore_boxes and regions is not None
        options = {"ignore_boxes": regions} if has_regions else {}
        result = self.function(raw, boxes, labels, self.spec, **options)
        terms = result._asdict() if hasattr(result, "_asdict") else result
        if not isinstance(terms, Mapping):
            return {"total": terms}
        return {"total": terms["total"]} if "total" in terms else dict(terms)

    def __call__(self, raw: list[Tensor], *targets: Tensor) -> Any:
        batch_size = raw[0].shape[0]
        terms = (ops.cast(term, "float32") for term in self._get_terms(raw, *targets).values())
        # A scalar is the sum over the batch.
        return [t if len(t.shape) else t * ops.ones(batch_size) / batch_size for t in terms], None

    def to_json(self) -> dict[str, Any]:
        return {"function": getattr(self.function, "__name__", type(self.function).__name__)}


def restore_loss(stored: Mapping[str, Any], requested: Any) -> Any:
    """Return the config or function of a resumed run.

    Args:
        stored: The checkpoint's result of `to_json`. A preset may have changed since it was stored.
        requested: The setting `loss`. No code is stored, so a function must be passed again.
    """
    if "function" not in stored:
        return config_from_json(stored)
    if not callable(requested):
        name = stored["function"]
        raise InputError(f"the run has a custom loss; resume it with yolotf.fit(loss={name})")
    return requested
