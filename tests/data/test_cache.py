"""Zip files as sources, and the cache that they are extracted to."""

import os
import zipfile
from pathlib import Path

import pytest
from label_sources import CAT, CAT_ROW, DOG_ROW, encode_image, list_objects, write_source

from yolotf.data import cache, load_dataset
from yolotf.errors import InputError

FILES = {"a.jpg": encode_image(), "a.txt": CAT_ROW, "classes.txt": "cat\ndog"}


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("YOLOTF_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/unzipped"


def write_zip(path, files):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize("encoding", ["cp437", "utf-8"])
def test_names_without_the_utf8_flag_are_decoded(encoding, tmp_path):
    name = "café".encode(encoding)
    placeholder = "x" * len(name)
    rows = "image,class,xmin,ymin,xmax,ymax\ncafé.jpg,cat,10,20,50,60"
    path = write_zip(tmp_path / "a.zip", {f"{placeholder}.jpg": encode_image(), "l.csv": rows})
    path.write_bytes(path.read_bytes().replace(placeholder.encode() + b".jpg", name + b".jpg"))
    assert list_objects(load_dataset(path)) == {"train/café.jpg": [CAT]}


@pytest.mark.parametrize("manifest", ["path: {0}\ntrain: images", "train: {0}/images"])
def test_an_absolute_path_in_a_manifest_resolves_inside_the_zip(manifest, tmp_path):
    original = write_source(tmp_path / "original", "images/old.jpg", {"labels/old.txt": DOG_ROW})
    files = {"images/a.jpg": encode_image(), "labels/a.txt": CAT_ROW}
    files["data.yaml"] = manifest.format(original) + "\nnames: [cat, dog]"
    dataset = load_dataset(write_zip(tmp_path / "a.zip", files))
    assert list_objects(dataset) == {"train/a.jpg": [CAT]}


def test_a_member_cannot_leave_the_cache_entry(tmp_path, entries):
    path = write_zip(tmp_path / "a.zip", {f"../../{name}": data for name, data in FILES.items()})
    assert Path(load_dataset(path).splits["train"][0].image).parent.parent == entries


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_two_members_with_one_name_are_refused(tmp_path):
    with zipfile.ZipFile(write_zip(tmp_path / "a.zip", FILES), "a") as archive:
        archive.writestr("a.txt", DOG_ROW)
    with pytest.raises(InputError, match=r"two different files named a\.txt"):
        load_dataset(tmp_path / "a.zip")


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: (entry / "a.txt").write_text("1" + CAT_ROW[1:]),
        lambda entry: (entry / "classes.txt").unlink(),
        lambda entry: write_source(entry, "b.jpg", {"b.txt": DOG_ROW}),
    ],
    ids=["changed", "removed", "added"],
)
def test_a_damaged_entry_is_extracted_again(damage, tmp_path, entries):
    load_dataset(path := write_zip(tmp_path / "a.zip", FILES))
    damage(*entries.iterdir())
    assert list_objects(load_dataset(path)) == {"train/a.jpg": [CAT]}


def test_an_intact_entry_is_reused(tmp_path, monkeypatch):
    load_dataset(path := write_zip(tmp_path / "a.zip", FILES))
    monkeypatch.delattr(zipfile.ZipFile, "open")
    assert list_objects(load_dataset(path)) == {"train/a.jpg": [CAT]}


def test_a_new_version_of_a_zip_replaces_its_entry(tmp_path, entries):
    for version in range(3):
        load_dataset(write_zip(tmp_path / "a.zip", FILES | {"version.md": str(version)}))
    assert len(list(entries.iterdir())) == 1


@pytest.mark.skipif(os.name == "nt", reason="entries are locked with flock")
def test_the_oldest_entries_are_evicted_unless_in_use(tmp_path, entries, monkeypatch):
    in_use = cache.extract_archive(write_zip(tmp_path / "a.zip", {"data": bytes(1000)}))
    os.utime(in_use, (0, 0))
    for time, name in enumerate(["oldest", "newer"], 1):
        os.utime(write_source(entries / name, "", {"data": bytes(1000)}), (time, time))
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 3500)
    added = cache.extract_archive(write_zip(tmp_path / "b.zip", {"data": bytes(1000)}))
    assert set(entries.iterdir()) == {in_use, entries / "newer", added}
