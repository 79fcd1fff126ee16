"""A loss that differs from the reference stops a run, and a correct one never does."""

import re

import numpy as np
import pytest
from support import require_backend, run_python

import yolotf
from yoloref import HeadSpec
from yolotf import replay
from yolotf.errors import CheckFailed
from yolotf.training.recipe import LOSS

SPEC = HeadSpec([(10, 10), (12, 12)], [[0, 1]], [8], 1, scale_x_y=2)
RAW = [np.random.default_rng(0).standard_normal((1, 16, 16, 2, 6), np.float32)]


def inject_fault(monkeypatch, change_terms):
    require_backend()
    from yolotf.ops import losses

    def faulty_loss(*arguments, original=losses.compute_loss_and_matches, **options):
        terms, matches = original(*arguments, **options)
        return change_terms(terms), matches

    monkeypatch.setattr(losses, "compute_loss_and_matches", faulty_loss)


def halve_iou_gradient(terms):
    from yolotf.runtime.backend import ops

    return terms._replace(iou=(terms.iou + ops.stop_gradient(terms.iou)) / 2)


def evaluate_boxes(boxes, ignore_boxes=None):
    require_backend()
    from yolotf.training.comparison import evaluate_case
    from yolotf.training.objective import ConfigLoss

    labels = np.zeros((1, len(boxes)), np.int32)
    return evaluate_case(ConfigLoss(LOSS, SPEC), RAW, np.float32([boxes]), labels, ignore_boxes)


@pytest.mark.parametrize(
    ("change_terms", "cause"),
    [
        (lambda t: t._replace(cls=t.cls * 1.002), "the cls term is .* where the reference has"),
        (halve_iou_gradient, r"the box gradient at raw\[\d\]"),
        (lambda t: t._replace(noobj=t.noobj * np.nan), "the noobj term is nan"),
    ],
    ids=["weight", "gradient", "not finite"],
)
def test_an_injected_fault_fails_the_first_check(
    change_terms, cause, fit, tmp_path, monkeypatch, capsys
):
    inject_fault(monkeypatch, change_terms)
    with pytest.raises(CheckFailed, match=f"stopped at step 1: {cause}.*, on image \\d"):
        fit()
    path = str(tmp_path / "run/failure.npz")
    assert replay.main([path]) == 1
    monkeypatch.undo()
    assert replay.main([path]) == 0
    assert capsys.readouterr().out.endswith("recomputed: the loss equals the reference\n")


def test_a_loss_that_is_not_zero_for_a_perfect_prediction_fails(fit, monkeypatch):
    inject_fault(monkeypatch, lambda terms: terms._replace(obj=terms.obj + 0.5))
    monkeypatch.setattr("yolotf.training.comparison.compare_with_reference", lambda case: None)
    with pytest.raises(CheckFailed, match=r"obj term is 0\.5\d* for a perfect prediction, not 0"):
        fit()


def test_a_late_fault_keeps_the_last_checkpoint(
    fit, before_each_batch, read_state, tmp_path, monkeypatch
):
    def shift_boxes(trainer, index, batch, learning_rate):
        return batch._replace(boxes=batch.boxes + np.float32(0.3 * (index >= 5)))

    before_each_batch(shift_boxes)
    monkeypatch.setattr("yolotf.training.verification.TIME_FRACTION", np.inf)
    with pytest.raises(CheckFailed, match=r"stopped at step 6: (the iou term|slot .* not matched)"):
        fit(epochs=5)
    assert read_state(tmp_path / "run").step == 4
    assert yolotf.load(tmp_path / "run", "cpu").classes


def test_a_loss_that_drops_the_ignore_regions_fails_and_replays(tmp_path):
    regions = np.float32([[(40, 40, 100, 100)]])
    case = evaluate_boxes([(11, 10, 20, 21)])._replace(ignore_boxes=regions)
    from yolotf.training.comparison import replay_case, write_case

    write_case(tmp_path / "failure.npz", case)
    stored, recomputed = replay_case(tmp_path / "failure.npz")
    assert "the noobj term" in stored.description
    assert recomputed is None


def test_a_rounding_tie_is_excused_without_hiding_another_fault():
    def compare_boxes(backend_boxes, reference_boxes):
        case = evaluate_boxes(backend_boxes)._replace(boxes=np.float32([reference_boxes]))
        from yolotf.training.comparison import compare_with_reference

        return compare_with_reference(case)

    # Rounding can put a box's centre on either side of a cell border.
    on_border = 11, 10, 21, 21
    near_border = 11, 10, 21 - 4e-6, 21
    other = 90, 91, 101, 103
    assert compare_boxes([on_border, other], [near_border, other]) is None
    mismatch = compare_boxes([on_border, np.add(other, 0.2)], [near_border, other])
    assert "iou term" in mismatch.description


@pytest.mark.soak
def test_5000_verified_steps_have_no_false_alarm_and_no_memory_growth(test_data, tmp_path):
    script = f"""
import yolotf
from yolotf.training import progress, verification
verification.TIME_FRACTION = float("inf")
progress.ProgressReporter.report_validation = lambda *_: print(open("/proc/self/status").read())
yolotf.fit({str(test_data / "datasets/bccd")!r}, out="run", image_size=96, batch_size=2, epochs=50)
"""
    process = run_python("-c", script, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert int(re.search(r"checked: (\d+) of the steps", process.stdout)[1]) >= 5000
    peaks = [int(line.split()[1]) for line in process.stdout.splitlines() if "VmHWM" in line]
    print(f"peak memory at each validation, in KiB: {peaks}")
    assert peaks[-1] < 1.03 * peaks[2]
