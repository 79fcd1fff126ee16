"""Several devices, or accumulated batches, compute the same update as one device."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
from support import TINY_MODEL, require_backend, run_python


def start_training(data, out, *flags, **environment):
    arguments = (
        "--data",
        data,
        "--model",
        TINY_MODEL,
        "--freeze",
        0,
        "--epochs",
        2,
        "--out",
        out,
        *flags,
    )
    command = [sys.executable, "-m", "yolotf.train", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=os.environ | environment, **pipes)


def wait_for_jobs(*jobs):
    try:
        outputs = [job.communicate(timeout=300)[0] for job in jobs]
    finally:
        for job in jobs:
            job.kill()
    assert not any(job.returncode for job in jobs), outputs
    return outputs


@pytest.fixture
def assert_equals_one_device(fit, small_data, read_weights):
    if require_backend() != "tensorflow":
        pytest.skip("several devices need TensorFlow")
    from yolotf.models import storage

    def compare(run, **settings):
        initial = np.concatenate(
            [w.ravel() for w in storage.load_network(TINY_MODEL).get_weights()]
        )
        expected = read_weights(fit("expected", small_data, batch_size=8, **settings))
        assert np.linalg.norm(read_weights(run) - expected) < 1e-4 * np.linalg.norm(
            expected - initial
        )

    return compare


def test_two_logical_devices(small_data, tmp_path, assert_equals_one_device):
    flags = "--device", "cpu:0,1", "--batch-size", 8, "--accumulate", 2
    (output,) = wait_for_jobs(start_training(small_data, tmp_path / "run", *flags))
    assert "2 devices in 1 process" in output
    assert_equals_one_device(tmp_path / "run", accumulate=2)


OVERFLOW_SCRIPT = """
from pathlib import Path
import numpy as np, yolotf
from yolotf.models import storage
from yolotf.runtime.devices import choose_strategy
from yolotf.runtime.step import StepConfig, get_engine
from yolotf.training.optimizer import build_optimizer

strategy = choose_strategy("cpu:0,1")[1]

def loss(raw, boxes, labels):  # Its gradient overflows for the second image only.
    gain = 1 + 1e9 * yolotf.runtime.backend.ops.cast(labels[:, 0], "float32")
    terms = yolotf.loss(raw, boxes, labels, network.spec)
    return [gain * term for term in terms], yolotf.assign(raw, boxes, labels, network.spec)

with strategy.scope():
    network = storage.load_network(Path({model!r}))
    norms = [layer for layer in network.layers if hasattr(layer, "moving_mean")]
    plan = StepConfig(network, loss, "mixed_float16", norms, strategy=strategy)
    optimizer = build_optimizer(plan.trainable_variables, network.predictors, "mixed_float16")
batch = np.ones((2, 32, 32, 3), "uint8"), np.float32([[(2, 2, 20, 20)]] * 2), np.int32([[0], [1]])
get_engine().train_step(plan, optimizer)(*batch, 0.01)
print(all(np.isfinite(w).all() for w in network.get_weights()), optimizer.dynamic_scale.numpy())
"""


def test_an_overflow_on_the_second_device_skips_the_update():
    if require_backend() != "tensorflow":
        pytest.skip("several devices need TensorFlow")
    process = run_python("-c", OVERFLOW_SCRIPT.format(model=str(TINY_MODEL)))
    assert process.stdout.split() == ["True", "64.0"], process.stderr


def test_two_workers_on_loopback(small_data, tmp_path, assert_equals_one_device):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{s.getsockname()[1]}" for s in (a, b)]}
    configs = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(2)]
    flags = "--device", "cpu", "--batch-size", 8
    first, second = wait_for_jobs(
        *(
            start_training(small_data, tmp_path / f"run{i}", *flags, TF_CONFIG=json.dumps(config))
            for i, config in enumerate(configs)
        )
    )
    assert "best model" in first
    assert "best model" not in second
    assert not (tmp_path / "run1").exists()
    assert_equals_one_device(tmp_path / "run0")


def test_the_gradient_is_the_mean_over_accumulated_batches():
    """Adam would hide a wrong scale, so this uses SGD, with batch norm frozen."""
    require_backend()
    from yolotf.models import storage
    from yolotf.ops.losses import compute_loss_and_matches
    from yolotf.runtime.backend import keras
    from yolotf.runtime.step import StepConfig, get_engine

    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(4, 32, 32, 3), dtype="uint8")
    boxes = np.float32(rng.uniform(1, 9, (4, 1, 4)) + np.array([0, 0, 10, 10]))
    batch = images, boxes, np.zeros((4, 1), np.int32)
    results = []
    for count in 1, 2:
        network = storage.load_network(TINY_MODEL)
        norms = [layer for layer in network.layers if hasattr(layer, "moving_mean")]
        plan = StepConfig(
            network,
            lambda *a, s=network.spec: compute_loss_and_matches(*a, s),
            frozen=norms,
            accumulate=count,
        )
        (optimizer := keras.optimizers.SGD()).build(plan.trainable_variables)
        step = get_engine().train_step(plan, optimizer)
        for _ in range(2):
            for i in range(count):
                step(*(np.split(x, count)[i] for x in batch), 0.01 if i == count - 1 else None)
        step.sync_variables()
        results.append(np.concatenate([w.ravel() for w in network.get_weights()]))
    np.testing.assert_allclose(*results, atol=1e-5)
