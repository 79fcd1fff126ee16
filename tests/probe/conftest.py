"""Probes that the tests of this directory share."""

import functools

import probe_pipelines as pipelines
import pytest


@pytest.fixture(scope="session")
def get_probe(tmp_path_factory):
    """A cached `pipelines.create_probe`, without its directory argument."""

    @functools.cache
    def create(layout, input_size=pipelines.SQUARE, class_count=20, **settings):
        directory = tmp_path_factory.mktemp(layout)
        return pipelines.create_probe(directory, layout, input_size, class_count, **settings)

    return create


@pytest.fixture(scope="session")
def correct_items(get_probe):
    """The detections of a correct deployment of the 80-class yolov8 probe."""
    return pipelines.detect_objects(get_probe("yolov8", class_count=80), {})
