"""Judging the classes and the scores of matched detections."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from yolocheck.probe.layouts import LAYOUTS
from yolocheck.probe.manifest import ProbeManifest
from yolocheck.probe.matching import SCORE_TOLERANCE
from yolocheck.probe.verdict import Fault
from yoloref.validation import Array

DOUBLE_SIGMOID = Fault("double_sigmoid", "a sigmoid is applied to scores that are probabilities")
OBJECTNESS_IGNORED = Fault("objectness_ignored", "objectness is left out of the score")
OBJECTNESS_ALONE = Fault("score", "the score is the objectness alone, without the class score")


class ScoreRule(NamedTuple):
    """The score (N,) that an application computes for each candidate, and the faults in it."""

    scores: Array
    faults: tuple[Fault, ...] = ()


def list_score_rules(manifest: ProbeManifest) -> Iterator[ScoreRule]:
    """Yield the correct rule, and then the faulty ones."""
    scores = np.array([candidate.score for candidate in manifest.candidates])
    objectness = np.array([candidate.objectness for candidate in manifest.candidates])
    class_scores = scores / objectness

    def sigmoid(values: Array) -> Array:
        return np.asarray(1 / (1 + np.exp(-values)))

    def logit(values: Array) -> Array:
        return np.asarray(np.log(values / (1 - values + 1e-5)))

    no_sigmoid = Fault("no_sigmoid", "the scores are logits: the sigmoid is missing")
    yield ScoreRule(scores)
    yield ScoreRule(sigmoid(scores), (DOUBLE_SIGMOID,))
    if not LAYOUTS[manifest.layout].has_objectness:
        yield ScoreRule(logit(scores), (no_sigmoid,))
        return
    yield ScoreRule(objectness, (OBJECTNESS_ALONE,))
    yield ScoreRule(class_scores, (OBJECTNESS_IGNORED,))
    yield ScoreRule(sigmoid(objectness) * sigmoid(class_scores), (DOUBLE_SIGMOID,))
    yield ScoreRule(sigmoid(objectness), (DOUBLE_SIGMOID, OBJECTNESS_ALONE))
    yield ScoreRule(sigmoid(class_scores), (DOUBLE_SIGMOID, OBJECTNESS_IGNORED))
    yield ScoreRule(logit(objectness) * logit(class_scores), (no_sigmoid,))
    yield ScoreRule(scores * objectness, (Fault("score", "objectness is multiplied in twice"),))
    cause = "the output is read in a layout without objectness, which is taken for a class"
    yield ScoreRule(np.maximum(objectness, class_scores), (Fault("layout", cause),))


def find_score_errors(reported: Array, expected: Array) -> Array:
    """Return which `reported` scores differ from `expected` by more than their rounding."""
    has_one_decimal = np.allclose(reported * 10, np.round(reported * 10), equal_nan=True)
    errors = reported - expected
    if has_one_decimal:  # Rounded or truncated.
        return np.asarray((errors > 0.055) | (errors < -0.1))
    return np.asarray(np.abs(errors) > SCORE_TOLERANCE * np.maximum(1, 2 * np.abs(expected) - 1))


def judge_scores(
    manifest: ProbeManifest, reported: Array, indices: Array, max_error_count: int
) -> ScoreRule:
    """Return the rule that gives the `reported` scores of the candidates `indices`.

    If every rule has more than `max_error_count` errors, return the correct scores with a fault.
    """
    rules = list(list_score_rules(manifest))
    errors = [find_score_errors(reported, rule.scores[indices]) for rule in rules]
    if errors[0].sum() <= max_error_count:
        return rules[0]
    fitting = [
        rule for rule, error in zip(rules, errors, strict=True) if error.sum() <= max_error_count
    ]
    if fitting:
        return min(fitting, key=lambda rule: np.nanmedian(np.abs(reported - rule.scores[indices])))
    expected = rules[0].scores[indices]
    worst = np.nanargmax(np.abs(reported - expected))
    cause = f"a score is {reported[worst]:.3g}, where the model gives {expected[worst]:.3g}"
    return rules[0]._replace(faults=(Fault("score", cause),))


def judge_classes(reported: Array, expected: Array, max_error_count: int) -> Fault | None:
    """Return the fault of the `reported` class indices, of which NaN is unknown, or None."""
    expected = expected[~np.isnan(reported)]
    reported = reported[~np.isnan(reported)]
    is_wrong = reported != expected
    if is_wrong.sum() <= max_error_count:
        return None
    offset = np.median(reported - expected)
    if (reported - expected != offset).sum() <= max_error_count:
        cause = f"class indices are off by {offset:+g}: they count from 0, after the box's columns"
        return Fault("class_offset", cause)
    if len(set(reported)) == 1:
        return Fault("one_class", f"every detection has the same class, {reported[0]:g}")
    first = np.argmax(is_wrong)
    cause = f"classes are wrong: a box of class {expected[first]:g} has class {reported[first]:g}"
    return Fault("classes", cause)
