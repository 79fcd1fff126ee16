"""Lazy imports, and the reference under threads, fork and a read-only cache."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import requires
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from support import run_python

import yoloref

FRAMEWORKS = ("tensorflow", "keras", "jax")
COMMANDS = ("train", "predict", "evaluate", "audit", "export", "benchmark", "replay")


def list_imported_packages(*arguments):
    process = run_python("-X", "importtime", *arguments)
    assert process.returncode == 0, process.stderr[-500:]
    return {line.split("|")[-1].strip().partition(".")[0] for line in process.stderr.splitlines()}


@pytest.mark.parametrize(
    "arguments",
    [
        ("-c", "import yoloref, yolotf, yolocheck; yolotf.HeadSpec; yolocheck.check"),
        *(("-m", f"yolotf.{c}", "--help") for c in COMMANDS),
        ("-m", "yolocheck", "--help"),
    ],
    ids=lambda arguments: arguments[1][:15],
)
def test_no_framework_is_loaded(arguments):
    modules = list_imported_packages(*arguments)
    assert modules & {"yolotf", "yolocheck"}
    assert not modules & set(FRAMEWORKS)


def test_the_oldest_hypothesis_allowed_has_what_the_checker_uses():
    (expected,) = (r for r in map(Requirement, requires("yoloref")) if r.name == "hypothesis")
    assert "6.131.8" not in expected.specifier


def test_threads_get_the_same_answers():
    corners = np.random.default_rng(0).random((8, 300, 2))
    sets = np.concatenate([corners, corners + 0.2], axis=-1)

    def compute_results(boxes):
        return yoloref.iou(boxes, boxes).sum(), yoloref.nms(boxes, boxes[:, 0], 0.3).tolist()

    with ThreadPoolExecutor(8) as pool:
        assert (
            list(pool.map(compute_results, [*sets] * 5))
            == [compute_results(boxes) for boxes in sets] * 5
        )


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_the_reference_works_after_fork():
    code = """
import os, yoloref
def score(): return yoloref.iou([(0, 0, 2, 2)] * 500, [(1, 1, 3, 3)] * 500).mean()
before = score()
if os.fork() == 0: os._exit(7 if score() == before else 1)
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert run_python("-c", code, timeout=120).stdout == "7\n"


@pytest.fixture
def package_copy(tmp_path):
    ignore = shutil.ignore_patterns("__pycache__")
    return Path(shutil.copytree(Path(yoloref.__file__).parent, tmp_path / "yoloref", ignore=ignore))


def compute_iou_in_copy(package_copy, **variables):
    code = (
        "import yoloref; print(yoloref.__file__, yoloref.iou([(0, 0, 2, 2)], [(0, 0, 2, 1)])[0, 0])"
    )
    environment = {k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"} | variables
    process = run_python(
        "-B",
        "-c",
        code,
        env=environment | {"PYTHONPATH": str(package_copy.parent)},
        cwd=package_copy.parent,
    )
    assert process.stdout.startswith(str(package_copy)), process.stderr
    return float(process.stdout.split()[-1])


def test_the_reference_works_with_nowhere_to_cache(package_copy):
    # A file in the way stops even root, which permissions do not.
    (blocked := package_copy / "__pycache__").touch()
    assert compute_iou_in_copy(package_copy, HOME=str(blocked), XDG_CACHE_HOME=str(blocked)) == 0.5


def test_a_change_to_a_callee_is_not_hidden_by_the_cache(package_copy):
    assert compute_iou_in_copy(package_copy) == 0.5
    callee = package_copy / "overlap.py"
    source = callee.read_text(encoding="utf-8")
    callee.write_text(source.replace("areas - intersection", "2 * (areas - intersection)"), "utf-8")
    assert compute_iou_in_copy(package_copy) == 0.25
