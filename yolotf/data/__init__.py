"""Labelled images: reading, validating, augmenting and batching them. No framework is imported."""

from yolotf.data.dataset_loading import Source, load_dataset
from yolotf.data.formats.registry import FORMAT_NAMES
from yolotf.data.records import Dataset, Example, Problem

__all__ = ["FORMAT_NAMES", "Dataset", "Example", "Problem", "Source", "load_dataset"]
