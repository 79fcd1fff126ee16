"""The forms in which `judge` reads detections, and two real applications that write them."""

import json
import math
import shutil
import subprocess

import numpy as np
import probe_pipelines as pipelines
import pytest
from PIL import Image
from support import ROOT

from yolocheck.probe.__main__ import main
from yolocheck.probe.class_names import ClassNames

pytestmark = pytest.mark.xdist_group("probe")


@pytest.fixture
def probe(get_probe):
    return get_probe("yolov8", class_count=80)


def run_judge(probe, path, *options):
    return main(["judge", str(probe.directory), str(path), *map(str, options)])


def test_a_table_as_a_spreadsheet_saves_it(probe, correct_items, tmp_path):
    lines = ["My boxes", "", "File Name;Class;Score;X;Y;W;H"]
    for item in correct_items:
        numbers = ";".join(f"{n:.2f}".replace(".", ",") for n in (item["score"], *item["bbox"]))
        lines.append(f"C:\\probe\\{item['file_name'].upper()};{item['category_id']};{numbers}")
    (tmp_path / "a.csv").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert run_judge(probe, tmp_path / "a.csv", "--json", tmp_path / "verdict.json") == 0
    assert json.loads((tmp_path / "verdict.json").read_text())["verdict"] == "verified"
    assert np.asarray(Image.open(probe.directory / "judged.png")).std() > 10


@pytest.mark.parametrize(("factor", "status"), [(1, 0), (100, 0), (0.5, 1)])
def test_class_names_and_other_keys_are_read(factor, status, probe, correct_items, tmp_path):
    (tmp_path / "names.txt").write_text("".join(f"Kind {n}x\n" for n in range(80)))
    items = [
        {
            "image": item["file_name"],
            "label": f"kind_{item['category_id']}X",
            "confidence": item["score"] * factor,
            "bbox": item["bbox"],
        }
        for item in correct_items
    ]
    (tmp_path / "a.json").write_text(json.dumps(items))
    assert run_judge(probe, tmp_path / "a.json", "--names", tmp_path / "names.txt") == status


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("person 94%", (0, 0.94)),
        ("hot dog: 0.91", (52, 0.91)),
        ("#3 tvmonitor (0.80)", (62, 0.8)),
        ("bicycle0.5", (1, 0.5)),
        ("17: 0.93", (17, 0.93)),
        ("Class 5, score 87.5 %", (5, 0.875)),
        ("car nan", (2, math.inf)),
        ("helmet 7", (math.nan, math.nan)),
    ],
)
def test_a_caption_gives_class_and_score(caption, expected, probe):
    np.testing.assert_allclose(ClassNames(probe.manifest).parse_caption(caption), expected)


ITEM = '"file_name": "odd.png", "category_id": 0, "bbox": [1, 2, 3, 4]'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f'[{{{ITEM.replace("odd", "cat")}, "score": 1}}]', "item 1: 'cat.png' is none"),
        (f'[{{{ITEM.replace(", 4", "")}, "score": 1}}]', "expected [x, y, w, h]"),
        (f'[{{{ITEM}, "certainty": 7}}]', "expected file_name, category_id, score"),
        (f'[{{{ITEM}, "score": null}}]', "expected a number for score"),
        (f'[{{{ITEM}, "score": 0.9, "conf": 7}}]', "both 'score' and 'conf'"),
        (f'[{{{ITEM}, "score": 7, "score": 0.9}}]', "repeated"),
        ("file,class,x,y,w,h,score\nodd.png,helmet,1,2,3,4,1", "line 2: expected a class index"),
        ("file,class,x,y,w,h,score\nodd.png,0,1,2,3,4,", "expected a number for score"),
        ("file,class,x,y,w,h,certainty\nodd.png,0,1,2,3,4,7", "expected JSON, or a header"),
    ],
)
def test_unusable_detections_are_refused(text, message, probe, tmp_path, capsys):
    (tmp_path / "a").write_text(text)
    assert run_judge(probe, tmp_path / "a") == 2
    assert message in capsys.readouterr().err


def test_our_own_predict_is_verified(probe, tmp_path):
    from yolotf.inference.detector import Detector
    from yolotf.inference.engines import Engine
    from yolotf.inference.prediction import predict_sources
    from yolotf.models.storage import ModelMetadata

    def forward(images):
        tables = [probe.run(x.transpose(0, 3, 1, 2) / 255)[0][0].T for x in images[:, None]]
        boxes = [pipelines.convert_from_center_size(table[:, :4]) for table in tables]
        return boxes, np.array(tables)[..., 4:]

    card = ModelMetadata(list(map(str, range(80))), pipelines.SQUARE[0], range(80))
    detector = Detector(Engine(forward, "", 32, False, pipelines.SQUARE), card)
    paths = sorted((probe.directory / "images").iterdir())
    list(predict_sources(detector, paths, None, tmp_path / "ours.json", tmp_path / "labels"))
    assert run_judge(probe, tmp_path / "ours.json") == 0
    assert run_judge(probe, tmp_path / "labels") == 0


def test_the_javascript_example_is_verified(probe, tmp_path):
    if not shutil.which("npm"):
        pytest.skip("needs Node.js")
    shutil.copy(ROOT / "examples/probe.mjs", tmp_path)
    install = (
        "npm install --ignore-scripts --no-audit --no-fund --prefix . onnxruntime-web@1 sharp@0.35"
    )
    subprocess.run(install.split(), cwd=tmp_path, check=True, capture_output=True)
    command = "node", "probe.mjs", probe.directory / "model.onnx", probe.directory / "images"
    (tmp_path / "a.json").write_bytes(subprocess.check_output(command, cwd=tmp_path))
    assert run_judge(probe, tmp_path / "a.json") == 0
