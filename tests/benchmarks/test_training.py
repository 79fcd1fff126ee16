"""The training step, with its loss, checks and loading, against plain Keras `fit`."""

import time
from contextlib import closing

import numpy as np
import pytest

import yolotf
from yolotf.data import load_dataset
from yolotf.data.shapes import generate_shapes
from yolotf.training.settings import Settings


@pytest.mark.parametrize("contender", ["yolotf", "plain fit", "plain fit with AdamW"])
@pytest.mark.parametrize(("name", "steps"), [("yolov3-tiny", 4), ("yolov3", 1)])
def test_steps(benchmark, contender, name, steps, tmp_path):
    """Plain `fit` has its batch in memory, and the mean square of the logits as its loss."""
    from yolotf.runtime.backend import keras, ops
    from yolotf.runtime.devices import choose_strategy
    from yolotf.runtime.step import fetch_terms
    from yolotf.training.optimizer import build_optimizer
    from yolotf.training.trainer import build_trainer
    from yolotf.training.verification import ReferenceVerifier

    benchmark.group = f"{name}, {steps} steps of 8 images at 320×256"
    trainer = build_trainer(
        Settings(model=name), load_dataset(generate_shapes(64, 8, 0)), *choose_strategy("cpu")
    )
    if contender != "yolotf":
        model = keras.Model(trainer.network.inputs[0], trainer.network.outputs)
        optimizer = (
            "adamw"
            if "AdamW" in contender
            else build_optimizer(model.trainable_variables, trainer.network.predictors, "float32")
        )
        model.compile(optimizer, [lambda _, raw: ops.mean(ops.square(raw))] * len(model.outputs))
        x = (trainer.loader.load_batch(0).images / 255).astype("float32").repeat(steps, 0)
        arguments = x, [x[:, 0, 0, 0]] * len(model.outputs), 8
        benchmark.pedantic(model.fit, arguments, {"verbose": 0}, rounds=2, warmup_rounds=1)
        return
    trainer.build_step(is_frozen=False)
    verifier = ReferenceVerifier(trainer, tmp_path)
    with closing(trainer.iterate_batches()) as batches:

        def run_steps():
            for index in range(steps):
                batch, device_batch = next(batches)
                results = trainer.train_batch(index, device_batch, 1e-4)
                verifier.verify_batch(index, batch, results, fetch_terms(results))

        benchmark.pedantic(run_steps, rounds=2, warmup_rounds=1)


@pytest.mark.parametrize("contender", ["yolotf"])
def test_a_fast_device_is_kept_busy(benchmark, contender, test_data, tmp_path, monkeypatch):
    """A full run on cached BCCD, with a simulated asynchronous device at 5 ms per step."""
    from yolotf.training import trainer, verification

    benchmark.group = "a run whose step takes 5 ms"
    started = []
    ends = [0.0]
    steps = []

    class DelayedTerms:
        """The loss terms of a step. Reading them blocks until the step ends."""

        def __init__(self, terms, end):
            self.terms = terms
            self.end = end

        def __array__(self, *_, **__):
            time.sleep(max(self.end - time.monotonic(), 0))
            return self.terms

    def train_batch(self, index, batch, rate, original=trainer.Trainer.train_batch):
        if not steps:
            (result,) = original(self, index, batch, rate)
            steps.append((result._replace(terms=np.asarray(result.terms)), batch))
        started.append(max(time.monotonic(), ends[-1]))
        ends.append(started[-1] + 0.005)
        return [steps[0][0]._replace(terms=DelayedTerms(steps[0][0].terms, ends[-1]))]

    def verify_batch(
        self, index, batch, *rest, original=verification.ReferenceVerifier.verify_batch
    ):
        original(self, index, steps[0][1], *rest)  # The results belong to the first batch.

    monkeypatch.setattr(trainer.Trainer, "train_batch", train_batch)
    monkeypatch.setattr(verification.ReferenceVerifier, "verify_batch", verify_batch)
    settings = {"data": test_data / "datasets/bccd", "out": tmp_path, "minutes": 1}
    benchmark.pedantic(yolotf.fit, kwargs=settings, rounds=1)
    benchmark.extra_info["% idle"] = 100 * (1 - 0.005 * len(started) / (ends[-1] - started[0]))
