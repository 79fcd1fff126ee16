"""The checker on augmentation and on mAP: ours pass, and planted faults are named."""

from types import SimpleNamespace

import numpy as np
import pytest

import yolocheck
import yoloref
from yolocheck.causes import Cause
from yolotf.data import Example
from yolotf.data.augmentation import Augmentation, Sample, augment
from yolotf.evaluation import compute_metrics
from yolotf.inference.results import Detections


def causes(**adapter):
    report = yolocheck.check(SimpleNamespace(**adapter), effort=0.6)
    return [fault.cause or fault.outcome.law.name for fault in report.faults], report


def test_our_augmentation():
    how = Augmentation(
        flip_vertical=0.5, scale=0.6, shift=0.4, mosaic=0.5, rotate=0.3, crop_on_box=0.3
    )

    def ours(image, boxes, seed):
        sample = Sample(image, boxes, np.zeros(len(boxes), int))
        return augment(sample, lambda: sample, (128, 160), how, np.random.default_rng(seed))[:2]

    assert causes(augment=ours)[1].status == 0


def flipped(move):
    return lambda image, boxes, seed: (image[:, ::-1], move(boxes, *image.shape[:2]))


def mirror(boxes, width):
    return boxes[:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (width, 0, width, 0)


def cropped(keep):
    def crop(image, boxes, seed):
        start = seed % 2 * 70
        moved = (boxes - (start, 0, start, 0)).clip(0, (image.shape[1] - start, 999) * 2)
        return image[:, start:], moved[keep(moved)]

    return crop


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (flipped(lambda b, h, w: mirror(b, w)), None),
        (cropped(lambda b: b[:, 2] > b[:, 0]), None),
        (flipped(lambda b, h, w: b), Cause.BOX_STAYS),
        (flipped(lambda b, h, w: mirror(b, w - 1)), Cause.LAST_PIXEL),
        (flipped(lambda b, h, w: mirror(b, h)), Cause.SIDES_SWAPPED),
        (flipped(lambda b, h, w: mirror(b, w)[:, [2, 1, 0, 3]]), Cause.BOX_INVERTED),
        (cropped(lambda b: b[:, 2] >= 0), Cause.BOX_KEPT),
        (cropped(lambda b: b[:, 2] - b[:, 0] > 30), Cause.BOX_LOST),
    ],
)
def test_a_planted_augmentation(function, cause):
    assert causes(augment=function)[0] == [cause] * bool(cause)


def test_an_augmentation_that_ignores_its_seed_is_not_verified():
    rng = np.random.default_rng(0)
    assert causes(augment=lambda image, b, _: (image + rng.random(), b))[1].status == 3


def ours(key):
    def average_precision(detections, truths):
        examples = [
            Example("", t[:, :4], t[:, 4].astype(int), t[:, 5] > 0, t[:, 5] < 0, np.ones(len(t)))
            for t in truths
        ]
        found = [Detections(d[:, :4], d[:, 4], [str(int(c)) for c in d[:, 5]]) for d in detections]
        return compute_metrics(examples, found, ["0", "1"])[key]

    return average_precision


@pytest.mark.parametrize(
    ("key", "protocol"),
    [
        ("AP", "COCO's 101 points at IoU 0.5 to 0.95"),
        ("VOC_AP", "VOC's all-point area at IoU 0.5"),
        ("VOC07_AP", "VOC 2007's 11 points at IoU 0.5"),
    ],
)
def test_our_metrics(key, protocol):
    report = causes(average_precision=ours(key))[1]
    assert (report.status, report.to_json()["protocol"]) == (0, protocol)


RIGHT = ours("VOC_AP")


def without_first(detections, truths):
    moved = [truths[0].copy(), *truths[1:]]
    moved[0][:1, :4] -= 9999
    return RIGHT(detections, moved)


def only_with(side):
    def function(*given):
        kept = [pair for pair in zip(*given, strict=True) if len(pair[side])]
        return RIGHT(*zip(*kept, strict=True))

    return function


def edited(detections=lambda d: d, truths=lambda t: t):
    return lambda d, t: RIGHT(list(map(detections, d)), list(map(truths, t)))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (
            lambda d, t: np.mean([RIGHT([a], [b]) for a, b in zip(d, t, strict=True) if len(b)]),
            Cause.PER_IMAGE,
        ),
        (edited(lambda d: d[d[:, 4] > 0.25]), Cause.DISPLAY_THRESHOLD),
        (without_first, Cause.ID_ZERO),
        (only_with(1), Cause.EMPTY),
        (only_with(0), Cause.EMPTY),
        (edited(truths=lambda t: t * (1, 1, 1, 1, 1, 0)), Cause.NOT_IGNORED),
        (edited(lambda d: d[yoloref.nms(d[:, :4], d[:, 4], 0.5)]), Cause.COUNTED_TWICE),
        (
            edited(lambda d: d * (1, 1, 1, 1, 1, 0), lambda t: t * (1, 1, 1, 1, 0, 1)),
            Cause.CLASSES_MIXED,
        ),
    ],
)
def test_a_planted_metric(function, cause):
    assert causes(average_precision=function)[0] == [cause]
