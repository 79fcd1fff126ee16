"""Measure a model, or a file of detections, against labelled images."""

from yolotf.evaluation.evaluate import evaluate_results, evaluate_run
from yolotf.evaluation.metrics import compute_metrics

__all__ = ["compute_metrics", "evaluate_results", "evaluate_run"]
