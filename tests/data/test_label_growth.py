"""The work of loading labels grows linearly with the number of classes, files and boxes."""

import cProfile
import pstats
import tracemalloc

import pytest
from label_sources import CAT, build_csv, write_source

from yolotf.data import load_dataset


def write_unknown_classes(root, count):
    rows = [("a.jpg", f"unknown {i}", *CAT[1:]) for i in range(count)]
    classes = "\n".join(f"class {i}" for i in range(count))
    return write_source(root, "a.jpg", {"l.csv": build_csv(*rows), "classes.txt": classes})


def write_task_files(root, count):
    result = [{"value": {"x": 1, "y": 1, "width": 9, "height": 9, "rectanglelabels": ["cat"]}}]
    tasks = {
        f"train/{i}.json": [{"data": {"image": f"i{i}.jpg"}, "annotations": [{"result": result}]}]
        for i in range(count)
    }
    return write_source(root, "", tasks)


@pytest.mark.parametrize("write", [write_unknown_classes, write_task_files])
def test_call_count_is_linear(write, tmp_path):
    def count_calls(count):
        source = write(tmp_path / str(count), count)
        with cProfile.Profile() as profile:
            load_dataset(source, skip_bad_labels=True, open_images=False)
        return pstats.Stats(profile).total_calls

    assert count_calls(300) < 5 * count_calls(75)


def test_classes_of_a_csv_are_not_searched_for_each_row(tmp_path, monkeypatch):
    from yolotf.data.classes import ClassList

    searches = []
    monkeypatch.setattr(ClassList, "__contains__", lambda _, name: searches.append(name))
    load_dataset(write_unknown_classes(tmp_path, 100), skip_bad_labels=True)
    assert len(searches) < 5


def test_comparing_two_formats_needs_linear_memory(tmp_path):
    corners = [(x, y, x + 9, y + 9) for x in range(50) for y in range(40)]
    rows = [f"0 {(x + 4.5) / 100} {(y + 4.5) / 80} 0.09 0.1125" for x, y, *_ in reversed(corners)]
    files = {
        "l.csv": build_csv(*(("a.jpg", "cat", *box) for box in corners)),
        "a.txt": "\n".join(rows),
    }
    write_source(tmp_path, "a.jpg", files)
    tracemalloc.start()
    try:
        dataset = load_dataset(tmp_path)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(dataset.splits["train"][0].boxes) == 2000
    assert peak_bytes < 2000 * 2000 * 8  # Less than one matrix of all pairs.
