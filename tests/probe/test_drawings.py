"""Applications that only draw: `record` for Python, and the drawn images for any language."""

import json

import cv2
import numpy as np
import probe_pipelines as pipelines
import pytest
from PIL import Image

from yolocheck.probe.__main__ import main
from yolocheck.probe.captions import Rectangle, Text, pair_captions
from yolocheck.probe.detections import read_detections
from yolocheck.probe.judge import judge_detections

pytestmark = pytest.mark.xdist_group("probe")

# The scripts look their boxes up by the size of the image, in place of running the model.
PREAMBLE = """
import json, pathlib, sys
ITEMS = json.loads(pathlib.Path(__file__).with_name("items.json").read_text())
"""
OPENCV_VIDEO_SCRIPT = """
import cv2
video = cv2.VideoCapture("traffic.mp4")
while True:
    frame = video.read()[1]
    items = ITEMS[str(frame.shape[1::-1])]
    frame = cv2.resize(frame, None, fx=2, fy=2) if frame.shape[1] == 1021 else frame
    for item in items:
        x, y, w, h = (int(n * (1 + (frame.shape[1] == 2042))) for n in item["bbox"])
        cv2.rectangle(frame, (x, y, w, h), (0, 0, 255), 2)
        cv2.rectangle(frame, (x, y - 20), (x + w, y), (0, 0, 255), cv2.FILLED)
        cv2.putText(frame, f"{item['category_id']}: {item['score']:.0%}", (x, y), 0, 0.5, (0, 0, 0))
    cv2.putText(frame, "FPS: 12.5", (5, 20), 0, 1, (0, 0, 0))
    cv2.imshow("result", frame)
    cv2.waitKey(1)
"""
PILLOW_SCRIPT = """
from PIL import Image, ImageDraw, ImageOps
for path in sorted(pathlib.Path(sys.argv[1]).iterdir(), reverse=True):
    image = ImageOps.exif_transpose(Image.open(path))
    draw = ImageDraw.Draw(image)
    items = ITEMS[str(image.size)]
    print("best score", max(item["score"] for item in items))
    for item in items:
        x, y, w, h = item["bbox"]
        for inset in 0, 1:
            draw.rectangle([x + inset, y + inset, x + w - inset, y + h - inset], outline="red")
        draw.text((x, y), f"{item['category_id']} {item['score']:.2f}")
    image.show()
"""


def list_kinds(probe, path):
    verdict = judge_detections(probe.manifest, read_detections(path, probe.manifest))
    return sorted(fault.kind for fault in verdict.faults)


@pytest.mark.parametrize(
    ("script", "arguments", "kinds"),
    [
        (OPENCV_VIDEO_SCRIPT, "--probe {0} {1}", []),
        (PILLOW_SCRIPT, "{1} {0}/images", ["crash"]),
    ],
    ids=["opencv", "pillow"],
)
def test_record_collects_boxes_and_captions(
    script, arguments, kinds, get_probe, correct_items, tmp_path
):
    probe = get_probe("yolov8", class_count=80)
    items = {
        str(tuple(image.size)): [item for item in correct_items if item["file_name"] == image.name]
        for image in probe.manifest.images
    }
    (tmp_path / "items.json").write_text(json.dumps(items))
    (tmp_path / "app.py").write_text(PREAMBLE + script)
    path = tmp_path / "recorded.json"
    original = cv2.rectangle
    arguments = arguments.format(probe.directory, tmp_path / "app.py").split()
    assert main(["record", "--out", str(path), *arguments]) == 0
    assert cv2.rectangle is original
    rows = np.vstack(list(read_detections(path, probe.manifest).rows.values()))
    assert sorted(rows[:, 4]) == sorted(item["category_id"] for item in correct_items)
    assert np.isfinite(rows).all()
    assert list_kinds(probe, path) == kinds


@pytest.mark.parametrize(
    ("script", "message"),
    [("import no_such_module", "no_such_module"), ("print(1)", "drew no rectangle")],
)
def test_a_script_that_never_draws_is_not_judged(script, message, get_probe, tmp_path, capsys):
    (tmp_path / "app.py").write_text(script)
    arguments = "--out", tmp_path / "a.json", "--probe", get_probe("yolov8").directory
    assert main(["record", *map(str, arguments), str(tmp_path / "app.py")]) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]


def draw_items(probe, items, directory, style):
    palette = np.random.default_rng(3).uniform(0, 255, (80, 3)).tolist()
    for name in {item["file_name"] for item in items}:
        pixels = cv2.imread(str(probe.directory / "images" / name))
        own = [item for item in items if item["file_name"] == name]
        boxes = [np.array(item["bbox"], int) for item in own]
        if style == "tinted":
            tinted = pixels.copy()
            for item, box in zip(own, boxes, strict=True):
                cv2.rectangle(tinted, box, palette[item["category_id"]], cv2.FILLED)
            pixels = cv2.addWeighted(tinted, 0.3, pixels, 0.7, 0)
        for item, (x, y, w, h) in zip(own, boxes, strict=True):
            color = (0, 0, 255) if style == "bar" else palette[item["category_id"]]
            cv2.rectangle(pixels, (x, y, w, h), color, 6 if style == "resized" else 2)
            cv2.rectangle(pixels, (x, y - 20, w if style == "bar" else 90, 20), color, cv2.FILLED)
            cv2.putText(pixels, f"label {item['score']:.2f}", (x, y - 5), 0, 0.5, (255, 255, 255))
            if style == "bar":
                cv2.putText(pixels, "LULU LU:0.940000", (x, y - 30), 0, 1, color, 2)
        if style == "resized":
            pixels = cv2.resize(pixels, None, fx=0.7, fy=0.7, interpolation=cv2.INTER_AREA)
        suffix = ".jpg" if style == "bar" else ".bmp"
        Image.fromarray(pixels[..., ::-1]).save(
            directory / f"result_{name[:-4]}{suffix}", quality=90
        )


@pytest.mark.parametrize(
    ("style", "layout", "faults"),
    [
        ("bar", "yolov8", []),
        ("resized", "yolov8", ["padding kept"]),
        ("plain", "yolov5", ["objectness as score", "blue padding"]),
        ("plain", "yolov8", ["no NMS", "channels swapped"]),
    ],
)
def test_drawn_images_are_judged(style, layout, faults, get_probe, tmp_path):
    probe = get_probe(layout)
    faults = [pipelines.FAULTS[name] for name in faults]
    options = {key: value for fault in faults for key, value in fault.options.items()}
    draw_items(probe, pipelines.detect_objects(probe, options), tmp_path, style)
    assert list_kinds(probe, tmp_path) == sorted(fault.kind for fault in faults)


def test_filled_boxes_are_refused(get_probe, correct_items, tmp_path, capsys):
    probe = get_probe("yolov8", class_count=80)
    draw_items(
        probe, [i for i in correct_items if i["file_name"] == "square.png"], tmp_path, "tinted"
    )
    assert main(["judge", str(probe.directory), str(tmp_path)]) == 2
    assert "filled" in capsys.readouterr().err


def test_an_image_that_is_drawn_twice_has_its_boxes_once():
    events = []
    for x in 0, 100, 200:
        events += [Rectangle([x, 0, x + 50, 50], False), Text(f"{x}: 0.9", [x, -9, x + 30, 0])]
    assert len(pair_captions(events)) == 3
    assert pair_captions(events * 2) == pair_captions(events)
