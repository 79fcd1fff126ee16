"""A command overwrites only its own earlier output, and keeps its output when a write fails."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from label_writers import build_voc_xml, write_image, write_text
from PIL import Image
from support import TINY_MODEL, require_backend, run_python, write_constant_model

import yolotf
from yolocheck.__main__ import main as run_checker
from yolotf import audit, evaluate, predict
from yolotf.errors import InputError

COMMANDS = {
    "predict": (predict, "--model m.keras data/a.jpg --json"),
    "audit": (audit, "--data data --json"),
    "metrics": (evaluate, "--results found.json --data data --json"),
    "detections": (evaluate, "--model m.keras --data data --detections"),
}


@pytest.fixture(autouse=True)
def create_project(tmp_path, monkeypatch):
    require_backend()
    monkeypatch.chdir(tmp_path)
    shutil.copy(TINY_MODEL, "m.keras")
    write_image(tmp_path / "data/a.jpg")
    write_text(tmp_path / "data/a.xml", build_voc_xml("a", [("ellipse", 1, 1, 30, 30)]))
    write_text(tmp_path / "data/empty.txt", "")
    record = {"image_id": "a", "category_id": 0, "bbox": [1, 1, 29, 29], "score": 1}
    write_text(tmp_path / "found.json", json.dumps([record]))


def run_command(command, *arguments):
    module, flags = COMMANDS[command]
    return module.main([*flags.split(), *arguments])


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("existing", ["data/a.jpg", "data/a.xml", "m.keras", "found.json"])
def test_another_kind_of_file_is_not_replaced(command, existing, tmp_path):
    content = (tmp_path / existing).read_bytes()
    with pytest.raises(InputError, match=f"{existing} .*not replaced"):
        run_command(command, existing)
    assert (tmp_path / existing).read_bytes() == content


def test_an_empty_file_is_replaced_unless_it_may_be_a_label(tmp_path):
    with pytest.raises(InputError, match="not replaced"):
        run_command("audit", str(write_text(tmp_path / "labels/elsewhere.txt", "")))
    run_command("audit", str(write_text(tmp_path / "made-by-mktemp", "")))


@pytest.mark.parametrize("command", COMMANDS)
def test_an_earlier_output_is_replaced_through_a_symlink(command, tmp_path):
    (tmp_path / "link.json").symlink_to("kept/real.json")
    for _ in range(2):
        run_command(command, "link.json")
        assert (tmp_path / "link.json").is_symlink()
        assert json.loads((tmp_path / "kept/real.json").read_text())
    for other in COMMANDS.keys() - {command}:
        with pytest.raises(InputError, match="not replaced"):
            run_command(other, "link.json")


def test_two_outputs_cannot_share_a_path():
    with pytest.raises(InputError, match="same file"):
        run_command("detections", "new.json", "--json", "./new.json")


@pytest.mark.parametrize(("command", "name"), [("audit", "samples"), ("metrics", "confusion")])
def test_a_plot_replaces_only_an_earlier_plot(command, name, tmp_path):
    write_image(tmp_path / f"out/{name}.png")
    for _ in range(2):
        run_command(command, "new.json", "--out", "out")
    assert Image.open(f"out/{name}.png").size == (80, 40)
    assert sorted(p.stem for p in tmp_path.glob(f"out/{name}*")) == [name, f"{name}-2"]


def test_save_needs_overwrite_to_replace_a_model(tmp_path):
    detector = yolotf.load(TINY_MODEL, "cpu")
    with pytest.raises(InputError, match="already exists"):
        detector.save("m.keras")
    detector.save("m.keras", overwrite=True)


def test_the_checker_replaces_only_its_own_report(tmp_path):
    source = "import yoloref\ndef paired_iou(a, b): return yoloref.paired_iou(a, b)\n"
    write_text(tmp_path / "adapter.py", source)
    statuses = [
        run_checker(["adapter.py", "--json", out]) for out in ("adapter.py", "r.json", "r.json")
    ]
    assert (statuses, (tmp_path / "adapter.py").read_text()) == ([2, 0, 0], source)


def test_a_closed_pipe_loses_no_detections(tmp_path):
    command = [sys.executable, "-um", "yolotf.predict", *COMMANDS["predict"][1].split(), "p.json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
    assert json.loads((tmp_path / "p.json").read_text())


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names that are not Unicode")
def test_a_latin_1_file_name_in_the_audit(tmp_path):
    name = os.fsdecode(b"data/caf\xe9.xml")
    write_text(tmp_path / name, "<annotation")
    process = run_python("-m", "yolotf.audit", "--data", "data", "--json", "a.json")
    assert process.returncode == 0, process.stderr
    assert json.loads((tmp_path / "a.json").read_text("utf-8"))["problems"][0]["file"] == name


def run_with_resource_limit(limit, size, *arguments):
    code = (
        f"import resource, runpy, sys; resource.setrlimit(resource.{limit}, ({size}, {size})); "
        "runpy.run_module(sys.argv.pop(1), run_name='__main__')"
    )
    process = run_python("-c", code, *arguments)
    assert (process.returncode, process.stderr.count("\n")) == (2, 1), process.stderr[-2000:]
    return process.stderr


def test_a_savedmodel_on_a_full_disk(tmp_path):
    if require_backend() != "tensorflow":
        pytest.skip("export needs TensorFlow")
    write_constant_model(tmp_path, [(9, 9, 0.5)])
    flags = "--model=m.cfg", "--weights=m.weights", "--format=savedmodel", "--out=out/model"
    assert "out/model: " in run_with_resource_limit("RLIMIT_FSIZE", 2000, "yolotf.export", *flags)
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA to count all memory")
def test_images_too_large_for_the_memory():
    message = run_with_resource_limit(
        "RLIMIT_DATA", 2 * 2**30, "yolotf.train", "--image-size", 8192, "--epochs", 1
    )
    assert "out of memory" in message
    assert "--image-size" in message
