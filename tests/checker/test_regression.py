"""`--record` and `--against`."""

import json

import pytest
from mutants.modern_dialects import adapter_of
from support import ROOT, build_preset_spec

import yolocheck
from yolocheck import regression
from yolocheck.__main__ import main
from yolocheck.adapter import load_adapter
from yoloref import PRESETS

LOSS = """
import dataclasses, yoloref
config = dataclasses.replace(yoloref.PRESETS["yolov8"], dfl_weight={})
def compute_loss(raw, boxes, labels, spec):
    return yoloref.loss(raw, boxes, labels, spec, config)._asdict()
"""
ADAPTER = """
import yoloref
SPECS = [yoloref.AnchorFreeSpec((16, 32), 2, bins=4)]
IMAGE_SIZES = [(96, 128)]
def loss(raw, boxes, labels, spec):
    {}
"""
CALL = "return compute_loss(raw, boxes, labels, spec)"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # Restores the entries that adapters add, too.


def write_adapter(path, dfl_weight=1.5, body=CALL):
    path.write_text(LOSS.format(dfl_weight) + ADAPTER.format(body))


def test_a_changed_term_is_named(tmp_path, capsys):
    for name, dfl_weight in ("old", 1.5), ("same", 1.5), ("new", 1.6):
        write_adapter(tmp_path / f"{name}.py", dfl_weight)
    assert main(["old.py", "--record", "record"]) == 0
    assert main(["same.py", "--against", "record"]) == 0
    assert "0 of 31 cases differ" in capsys.readouterr().out
    assert main(["new.py", "--against", "record", "--json", "report.json"]) == 1
    cases = json.loads((tmp_path / "report.json").read_text())["cases"]
    first_words = {line.split()[0] for case in cases for line in case["differences"]}
    assert first_words == {"dfl", "total", "raising"}


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_record_opens(version, tmp_path):
    record = ROOT / f"tests/fixtures/records/format_{version}.npz"
    for dfl_weight, status in (1.5, 0), (1.6, 1):
        write_adapter(tmp_path / f"a{status}.py", dfl_weight)
        assert main([f"a{status}.py", "--against", str(record)]) == status


def test_a_record_tells_rules_apart_that_differ_only_for_long_boxes():
    adapter, other = (
        load_adapter(adapter_of(build_preset_spec(name), PRESETS[name], IMAGE_SIZES=[(64, 640)]))
        for name in ("yolo11", "yolo11-8.4.190")
    )
    differing, _ = regression.compare(other, regression.record(adapter))
    assert any("box gradient differs" in line for case in differing for line in case["differences"])


def test_record_does_not_replace_another_kind_of_file(tmp_path):
    write_adapter(tmp_path / "a.py")
    source = (tmp_path / "a.py").read_text()
    assert main(["a.py", "--record", "a.py"]) == 2
    assert (tmp_path / "a.py").read_text() == source


def test_against_imports_each_checkouts_own_module(tmp_path):
    for name, dfl_weight in ("old", 1.5), ("new", 3.0):
        (tmp_path / name).mkdir()
        (tmp_path / name / "project_loss.py").write_text(LOSS.format(dfl_weight))
        body = f"from project_loss import compute_loss; {CALL}"  # Imported at the first call.
        (tmp_path / name / "adapter.py").write_text(ADAPTER.format(body))
    assert main(["new/adapter.py", "--against", "old/adapter.py"]) == 1


def test_against_refuses_two_checkouts_that_import_one_file(tmp_path, capsys):
    (tmp_path / "shared_loss.py").write_text(LOSS.format(1.5))  # In the working directory.
    for name in "old", "new":
        (tmp_path / name).mkdir()
        source = "from shared_loss import compute_loss" + ADAPTER.format(CALL)
        (tmp_path / name / "adapter.py").write_text(source)
    assert main(["new/adapter.py", "--against", "old/adapter.py"]) == 2
    assert "shared_loss.py, so it was compared with itself" in capsys.readouterr().err


def test_two_adapters_in_one_process_import_their_own_modules(tmp_path):
    for name, factor in ("right", 1), ("wrong", 0.5):
        (tmp_path / name).mkdir()
        (tmp_path / name / "project_iou.py").write_text(
            f"import yoloref\ndef iou(a, b): return {factor} * yoloref.iou(a, b)"
        )
        (tmp_path / name / "adapter.py").write_text("from project_iou import iou")
    names = "right", "wrong", "right"
    assert [yolocheck.check(f"{name}/adapter.py", effort=0.1).status for name in names] == [0, 1, 0]


@pytest.mark.parametrize(
    "body",
    ["raise RuntimeError('broken')", "return float('nan')", f"assert len(boxes) == 1; {CALL}"],
)
def test_record_keeps_a_record_with_fewer_failures(body, tmp_path, capsys):
    write_adapter(tmp_path / "good.py")
    write_adapter(tmp_path / "bad.py", body=body)
    assert main(["good.py", "--record", "record"]) == 0
    content = (tmp_path / "record").read_bytes()
    assert main(["bad.py", "--record", "record"]) == 2
    assert "the loss fails on" in capsys.readouterr().err
    assert (tmp_path / "record").read_bytes() == content


def test_a_loss_that_always_fails_is_not_recorded(tmp_path):
    write_adapter(tmp_path / "bad.py", body="return float('inf')")
    assert main(["bad.py", "--record", "record"]) == 2
    assert not (tmp_path / "record").exists()
