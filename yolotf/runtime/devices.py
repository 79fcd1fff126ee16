"""Choose the devices to run on, and warn about a GPU that the framework cannot use."""

import os
import re
import subprocess
import sys
from typing import Any, NamedTuple

from yolotf.errors import InputError, summarize_error
from yolotf.runtime.backend import keras, ops
from yolotf.runtime.environment import get_rank_and_worker_count
from yolotf.runtime.step import Strategy, get_engine


class Device(NamedTuple):
    """A CPU or one GPU."""

    name: str  # "cpu:0" or "gpu:N".
    description: str  # The hardware and the backend, for display.

    @property
    def is_gpu(self) -> bool:
        return self.name.startswith("gpu")

    def scope(self) -> Any:
        """Return a context in which variables and operations are placed on this device."""
        return keras.device(self.name)


def choose_device(requested: str = "auto", self_test: bool = True) -> Device:
    """Return the requested device, or raise `InputError` if it cannot be used.

    Args:
        requested: "cpu", "gpu", "gpu:N", or "auto" for the first GPU if there is one.
        self_test: Whether to run a convolution on a GPU. That initialises TensorFlow, whose
            devices cannot be reconfigured afterwards.
    """
    match = re.fullmatch(r"auto|cpu|(?:gpu|cuda)(?::(\d+))?", requested.casefold())
    if not match:
        raise InputError(f"the device must be auto, cpu, gpu or gpu:N, got {requested!r}")
    backend = {"jax": "JAX"}.get(keras.backend.backend(), "TensorFlow")
    cpu = Device("cpu:0", f"CPU ({os.cpu_count()} cores), {backend}")
    if match[0] == "cpu":
        return cpu
    usable_gpus = get_engine().list_gpus()
    index = int(match[1] or 0)
    if index < len(usable_gpus):
        device = Device(f"gpu:{index}", f"GPU {index} ({usable_gpus[index]}), {backend}")
        if self_test:
            _test_convolution(device)
        return device

    cause = f"{backend} sees {len(usable_gpus)} GPUs"
    if not usable_gpus and (driver_gpus := list_nvidia_gpus()):
        package = "'jax[cuda13]'" if backend == "JAX" else "'.[gpu]' in the project directory"
        remedy = f"pip install {package}"
        if sys.platform == "win32":
            remedy = f"on Windows it needs WSL2: run wsl --install, and there {remedy}"
        cause = f"this machine has a GPU ({driver_gpus[0]}) that {backend} cannot use; {remedy}"
        if match[0] == "auto":
            banner = "!" * 79
            print(f"{banner}\nWARNING: running on the CPU: {cause}\n{banner}", file=sys.stderr)
    if match[0] != "auto":
        raise InputError(f"cannot use the device {requested}: {cause}")
    return cpu


def choose_strategy(requested: str = "auto") -> tuple[Device, Strategy]:
    """Return the first training device, and the strategy that distributes each batch.

    `requested` is as for `choose_device`, or a list such as "gpu:0,1". `TF_CONFIG` adds workers.
    """
    device_list = re.fullmatch(
        r"(cpu|gpu|cuda):(\d{1,2}(?:,\d{1,2})+)", "".join(requested.casefold().split())
    )
    if not device_list and get_rank_and_worker_count()[1] == 1:
        return choose_device(requested), Strategy()
    kind, numbers = (
        device_list.groups() if device_list else choose_device(requested, False).name.split(":")
    )
    kind = kind.replace("cuda", "gpu")
    indices = [int(number) for number in numbers.split(",")]
    if len(set(indices)) < len(indices):
        raise InputError(f"the device list {requested} repeats an index")
    if kind == "gpu":
        choose_device(f"gpu:{max(indices)}", self_test=False)
    device = choose_device(f"gpu:{indices[0]}" if kind == "gpu" else "cpu", self_test=False)
    strategy = get_engine().create_strategy(kind, indices)
    # A worker sees only the devices that it uses, so they are numbered from 0.
    name = f"{kind}:0" if strategy.worker_count > 1 else device.name
    counts = f"{strategy.replica_count} devices in {strategy.worker_count} processes"
    return Device(name, f"{device.description}; {counts}"), strategy


def list_nvidia_gpus() -> list[str]:
    """Return the GPU names that the driver reports, unless `CUDA_VISIBLE_DEVICES` hides all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return []
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return result.stdout.strip().splitlines()


def _test_convolution(device: Device) -> None:
    """A framework lists a GPU even when cuDNN is missing or has the wrong version."""
    try:
        with device.scope():
            ops.convert_to_numpy(ops.conv(ops.ones((1, 8, 8, 3)), ops.ones((3, 3, 3, 8))))
    except Exception as error:
        raise InputError(
            f"{device.description} cannot run a convolution; fix its CUDA libraries, or pass "
            f"--device cpu: {summarize_error(error)}"
        ) from error
