"""The probe, `augment` and `average_precision` on other people's code.

Each finding is confirmed here too, with no law involved.
"""

import json
import os
import random
from types import SimpleNamespace

import numpy as np
import pytest

import yolocheck
from yolocheck.causes import Cause
from yolocheck.probe.__main__ import main as probe

os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "NO_ALBUMENTATIONS_UPDATE": "1"}
torch = pytest.importorskip("torch")


def check(**adapter):
    report = yolocheck.check(SimpleNamespace(**adapter))
    print(report)
    return (
        report.status,
        [fault.cause or fault.outcome.law.name for fault in report.faults],
        report.protocol,
    )


@pytest.mark.parametrize("layout", ["yolov8", "yolo26"])
def test_ultralytics_runs_the_probe(layout, tmp_path):
    ultralytics = pytest.importorskip("ultralytics")
    probe(["make", "--layout", layout, "--out", str(tmp_path)])
    model = ultralytics.YOLO(tmp_path / "model.onnx", task="detect")
    found = [
        {"file_name": r.path, "category_id": c, "bbox": [x, y, x2 - x, y2 - y], "score": score}
        for r in model.predict(tmp_path / "images", stream=True, verbose=False)
        for x, y, x2, y2, score, c in r.boxes.data.tolist()
    ]
    (tmp_path / "found.json").write_text(json.dumps(found))
    assert probe(["judge", str(tmp_path), str(tmp_path / "found.json")]) == 0


def albumentations(name, **options):
    library = pytest.importorskip("albumentations")

    def augment(image, boxes, seed):
        form = library.BboxParams("pascal_voc", label_fields=["labels"])
        steps = library.Compose([getattr(library, name)(p=1, **options)], form, seed=seed)
        done = steps(image=image, bboxes=boxes, labels=[0] * len(boxes))
        return done["image"], done["bboxes"]

    return augment


def torchvision(name, sanitise=True, **options):
    v2 = pytest.importorskip("torchvision.transforms.v2")
    from torchvision.tv_tensors import BoundingBoxes

    def augment(image, boxes, seed):
        torch.manual_seed(seed)
        boxes = BoundingBoxes(boxes, format="XYXY", canvas_size=image.shape[:2])
        image, boxes = getattr(v2, name)(**options)(torch.tensor(image).permute(2, 0, 1), boxes)
        if sanitise:
            boxes = v2.SanitizeBoundingBoxes(labels_getter=None)(boxes)
        return image.permute(1, 2, 0), boxes

    return augment


def keras(name, **options):
    layers = pytest.importorskip("keras").layers

    def augment(image, boxes, seed):
        layer = getattr(layers, name)(seed=seed, bounding_box_format="xyxy", **options)
        given = {"boxes": boxes[None], "labels": np.zeros((1, len(boxes)))}
        done = layer({"images": image[None].astype("float32"), "bounding_boxes": given})
        boxes, labels = (np.asarray(done["bounding_boxes"][key])[0] for key in ("boxes", "labels"))
        return np.asarray(done["images"])[0], boxes[labels >= 0]

    return augment


def ultralytics(mosaic=False, **options):
    steps = pytest.importorskip("ultralytics.data.augment")
    from ultralytics.utils.instance import Instances

    def augment(image, boxes, seed):
        def labels(_=None):
            shapes = np.zeros((0, 1000, 2), np.float32)
            instances = Instances(boxes.copy(), shapes, bbox_format="xyxy", normalized=False)
            sizes = dict.fromkeys(["resized_shape", "ori_shape"], image.shape[:2])
            return {
                "img": image.copy(),
                "cls": np.zeros((len(boxes), 1)),
                "instances": instances,
                "im_file": "",
                **sizes,
            }

        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        data = SimpleNamespace(get_image_and_label=labels, buffer=[0], cache="ram")
        data = type(
            "Data",
            (),
            {
                "__len__": lambda _: 1,
                **{k: staticmethod(v) if callable(v) else v for k, v in vars(data).items()},
            },
        )()
        first = steps.Mosaic(data, 160) if mosaic else steps.LetterBox((160, 160))
        done = labels()
        for step in first, steps.RandomPerspective(size=(160, 160), **options), steps.RandomFlip():
            done = step(done)
        done["instances"].convert_bbox("xyxy")
        return done["img"], done["instances"].bboxes

    return augment


FOLLOWS = "a_box_follows_its_object"
AUGMENTATIONS = [
    (albumentations, "HorizontalFlip", {}, []),
    (albumentations, "RandomRotate90", {}, []),
    (albumentations, "Affine", {"scale": (0.7, 1.3), "rotate": (-30, 30), "shear": (-9, 9)}, []),
    (albumentations, "RandomResizedCrop", {"size": (96, 96)}, []),
    (albumentations, "Perspective", {}, []),
    (torchvision, "RandomHorizontalFlip", {}, []),
    (torchvision, "RandomAffine", {"degrees": 30, "translate": (0.2, 0.2), "shear": 9}, []),
    (torchvision, "RandomZoomOut", {}, []),
    (torchvision, "RandomResizedCrop", {"size": 96}, []),
    (torchvision, "RandomResizedCrop", {"size": 96, "sanitise": False}, [Cause.BOX_KEPT]),
    (keras, "RandomFlip", {}, []),
    (
        keras,
        "RandomTranslation",
        {"height_factor": 0.2, "width_factor": 0.2, "fill_mode": "constant"},
        [],
    ),
    (keras, "RandomZoom", {"height_factor": 0.3, "fill_mode": "constant"}, []),
    (keras, "RandomRotation", {"factor": 0.08, "fill_mode": "constant"}, [Cause.EMPTY]),
    (keras, "RandomShear", {"x_factor": 0.3, "y_factor": 0.3, "fill_mode": "constant"}, [FOLLOWS]),
    (ultralytics, False, {"degrees": 20, "shear": 5}, []),
    (ultralytics, True, {}, []),
]


@pytest.mark.parametrize(("library", "name", "options", "faults"), AUGMENTATIONS)
def test_augmentation(library, name, options, faults):
    assert check(augment=library(name, **options))[:2] == (int(bool(faults)), faults)


def test_the_findings_by_hand():
    image, box = np.zeros((128, 128, 3), np.uint8), np.float32([[23, 23, 68, 66]])
    image[23:66, 23:68] = 255
    sheared, (moved,) = keras("RandomShear", x_factor=0.3, y_factor=0.3, fill_mode="constant")(
        image, box, 9999
    )
    rows, cols = np.nonzero(sheared[..., 0] > 127)
    assert np.abs(moved - [cols.min(), rows.min(), cols.max() + 1, rows.max() + 1]).max() > 5
    with pytest.raises(Exception, match="empty"):
        keras("RandomRotation", factor=0.1)(image, box[:0], 0)
    crop = torchvision("RandomResizedCrop", sanitise=False, size=9, scale=(0.01, 0.01))
    assert any(not (done := crop(image, box, seed))[0].any() and len(done[1]) for seed in range(9))


def torchmetrics(detections, truths):
    metric = pytest.importorskip("torchmetrics.detection").MeanAveragePrecision()
    found, true = ([torch.tensor(rows) for rows in side] for side in (detections, truths))
    metric.update(
        [{"boxes": d[:, :4], "scores": d[:, 4], "labels": d[:, 5].long()} for d in found],
        [{"boxes": t[:, :4], "labels": t[:, 4].long(), "iscrowd": t[:, 5].long()} for t in true],
    )
    return metric.compute()["map"]


def supervision(detections, truths):
    library, metrics = (
        pytest.importorskip("supervision"),
        pytest.importorskip("supervision.metrics"),
    )
    found = [
        library.Detections(d[:, :4], confidence=d[:, 4], class_id=d[:, 5].astype(int))
        for d in detections
    ]
    true = [
        library.Detections(
            t[:, :4], class_id=t[:, 4].astype(int), data={"iscrowd": t[:, 5].astype(int)}
        )
        for t in truths
    ]
    return metrics.MeanAveragePrecision().update(found, true).compute().map50_95


def ultralytics_map(detections, truths):
    metrics = pytest.importorskip("ultralytics.utils.metrics")
    from ultralytics.engine.validator import BaseValidator

    own, hits = SimpleNamespace(iouv=torch.linspace(0.5, 0.95, 10)), []
    detections = [d[np.argsort(-d[:, 4])] for d in detections]  # As its NMS gives them.
    for d, t in zip(map(torch.tensor, detections), map(torch.tensor, truths), strict=True):
        overlaps = metrics.box_iou(t[:, :4], d[:, :4])
        none = torch.zeros((len(d), 10), dtype=bool)
        hits.append(
            BaseValidator.match_predictions(own, d[:, 5], t[:, 4], overlaps) if len(t) else none
        )
    found = np.vstack(detections)
    return metrics.ap_per_class(np.vstack(hits), *found[:, 4:].T, np.vstack(truths)[:, 4])[5].mean()


@pytest.mark.parametrize(
    ("function", "limits", "area"),
    [
        (torchmetrics, (), "COCO's 101 points"),
        (supervision, (), "COCO's 101 points"),
        (ultralytics_map, ["no_ignored"], "COCO's 101 points"),
    ],
)
def test_mean_average_precision(function, limits, area):
    assert check(average_precision=function, LIMITS=limits) == (0, [], f"{area} at IoU 0.5 to 0.95")
