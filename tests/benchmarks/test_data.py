"""Indexing a COCO file the size of train2017, and making augmented batches on one core."""

import json
import os
import shutil
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from support import run_python

from yolotf.data import load_dataset
from yolotf.data.augmentation import Augmentation
from yolotf.data.loader import Loader

IMAGES, BOXES = 118_000, 860_000
LOADERS = {
    "yolotf": "from yolotf.data import load_dataset as load; load(path, open_images=False)",
    "pycocotools": "from pycocotools.coco import COCO; COCO(path)",
}


@pytest.fixture(scope="module")
def coco_file(tmp_path_factory):
    rng = np.random.default_rng(0)
    boxes = rng.uniform(1, 240, (BOXES, 4)).round(2).tolist()
    owners, labels = (
        rng.integers(IMAGES, size=BOXES).tolist(),
        rng.integers(80, size=BOXES).tolist(),
    )
    file = {
        "images": [
            {"id": i, "file_name": f"{i:012}.jpg", "width": 640, "height": 480}
            for i in range(IMAGES)
        ],
        "categories": [{"id": i, "name": f"class {i}"} for i in range(80)],
        "annotations": [
            {
                "id": i,
                "image_id": owner,
                "category_id": label,
                "bbox": box,
                "area": round(box[2] * box[3], 2),
                "iscrowd": 0,
                "segmentation": [],
            }
            for i, (owner, label, box) in enumerate(zip(owners, labels, boxes, strict=True))
        ],
    }
    path = tmp_path_factory.mktemp("coco") / "instances_train.json"
    path.write_text(json.dumps(file))
    return path


@pytest.mark.parametrize("contender", LOADERS)
def test_coco_index(benchmark, coco_file, contender):
    """A whole process each, imports included, so that its peak memory is its own."""
    benchmark.group = f"COCO index, {coco_file.stat().st_size / 1e6:.0f} MB"
    peak = "print(*[x for x in open('/proc/self/status') if 'VmHWM' in x])"
    done = benchmark.pedantic(
        run_python, ("-c", f"path = {str(coco_file)!r}; {LOADERS[contender]}; {peak}"), rounds=3
    )
    benchmark.extra_info["MiB"] = int(done.stdout.split()[-2]) / 1024


def ultralytics_batches(dataset, folder, mosaic):
    os.environ |= {"YOLO_OFFLINE": "1", "YOLO_CONFIG_DIR": str(folder)}
    ultralytics = pytest.importorskip("ultralytics")
    ultralytics.settings.update({"sync": False})
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_yolo_dataset

    import yoloref

    for kind in "images", "labels":
        (folder / kind).mkdir()
    for example in dataset.splits["train"]:
        shutil.copy(example.image, folder / "images")
        rows = np.column_stack(
            [example.labels, yoloref.convert(example.boxes, "xyxy", "rel_cxcywh", example.size)]
        )
        np.savetxt(folder / "labels" / f"{Path(example.image).stem}.txt", rows, "%g")
    settings = get_cfg(overrides={"imgsz": 320, "cache": "ram", "mosaic": mosaic, "scale": 0.3})
    names = dict(enumerate(dataset.classes))
    data = build_yolo_dataset(
        settings, str(folder / "images"), 8, {"names": names, "nc": len(names), "channels": 3}
    )
    return lambda step: data.collate_fn([data[(8 * step + i) % len(data)] for i in range(8)])


@pytest.mark.parametrize("contender", ["yolotf", "ultralytics"])
@pytest.mark.parametrize("mosaic", [0.0, 1.0])
def test_augmented_batches(benchmark, contender, mosaic, test_data, tmp_path):
    """BCCD from memory: 8 images of 320×320, zoomed, moved, flipped and recoloured."""
    import cv2

    benchmark.group = f"augmented batch, mosaic {mosaic:g}"
    dataset = load_dataset(test_data / "datasets/bccd", ["train"])
    if contender == "yolotf":
        batch = Loader(
            dataset.splits["train"], (320, 320), 8, Augmentation(mosaic=mosaic)
        ).load_batch
    else:
        batch = ultralytics_batches(dataset, tmp_path, mosaic)
    cv2.setNumThreads(1)
    steps = count()
    benchmark.pedantic(lambda: batch(next(steps)), rounds=100, warmup_rounds=30)
