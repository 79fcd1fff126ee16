"""Near-duplicates stay on one side of a held-out split, and are reported across given splits."""

import time

import numpy as np
import pytest
from PIL import Image

from yolotf.data import Dataset, Example, load_dataset
from yolotf.data.duplicates import group_near_duplicates, select_distinct_images
from yolotf.data.splitting import separate_identical_images


def make_scene(seed, shift=0):
    """Return a 96×64 view of a random texture, panned by `shift` pixels."""
    texture = np.random.default_rng(seed).integers(0, 256, (6, 24, 3), np.uint8)
    panorama = Image.fromarray(texture).resize((256, 64), Image.Resampling.BICUBIC)
    return panorama.crop((shift, 0, shift + 96, 64))


def save_example(path, image):
    image.save(path)
    return Example(str(path), [(2, 2, 20, 20)], [0])


def save_scenes(directory, seeds):
    return [save_example(directory / f"scene{seed}.png", make_scene(seed)) for seed in seeds]


def save_video(directory, seed, frame_count):
    return [
        save_example(directory / f"video{seed}_{index}.jpg", make_scene(seed, index))
        for index in range(frame_count)
    ]


def load_splits(**splits):
    return load_dataset(Dataset(["a"], splits), ("train", "val"), hold_out=True)


def get_paths(examples):
    return {example.image for example in examples}


@pytest.mark.parametrize("video_count", [2, 3, 10])
def test_videos_are_held_out_whole(video_count, tmp_path):
    videos = [save_video(tmp_path, seed, 12) for seed in range(video_count)]
    splits = load_splits(train=[frame for video in videos for frame in video]).splits
    held_out = get_paths(splits["val"])
    assert {len(held_out & get_paths(video)) for video in videos} == {0, 12}
    assert len(splits["train"]) == 12 * video_count - len(held_out) >= len(held_out)


def test_resized_and_reencoded_copies_stay_with_their_originals(tmp_path):
    originals = save_scenes(tmp_path, range(40))
    copies = [
        save_example(tmp_path / f"{seed * 7 % 40}.jpg", make_scene(seed).resize((60, 40)))
        for seed in range(40)
    ]
    held_out = get_paths(load_splits(train=originals + copies).splits["val"])
    assert len(held_out) == 12
    assert [e.image in held_out for e in originals] == [e.image in held_out for e in copies]


def test_a_single_video_is_split_in_time_with_a_gap(tmp_path):
    frames = save_video(tmp_path, 0, 40)
    dataset = load_splits(train=frames[::-1])
    assert get_paths(dataset.splits["val"]) == get_paths(frames[34:])
    train_count = len(dataset.splits["train"])
    assert 28 <= train_count < 34
    assert get_paths(dataset.splits["train"]) == get_paths(frames[:train_count])
    assert get_paths(dataset.duplicates) == get_paths(frames[train_count:34])
    assert "one video or fixed camera" in dataset.notes[0]


def test_distinct_images_are_held_out_as_by_checkpoint_format_1(tmp_path):
    examples = save_scenes(tmp_path, range(30))
    expected = separate_identical_images(load_dataset(Dataset(["a"], {"train": examples})))
    assert get_paths(load_splits(train=examples).splits["val"]) == get_paths(expected.splits["val"])


def test_near_duplicates_across_given_splits(tmp_path):
    train, val, test = (save_scenes(tmp_path, range(i, i + 8)) for i in (0, 10, 20))
    train.append(save_example(tmp_path / "a.jpg", make_scene(10).resize((48, 32))))
    train.append(save_example(tmp_path / "b.jpg", make_scene(20, 1)))
    test.append(save_example(tmp_path / "c.jpg", make_scene(11)))
    dataset = load_splits(train=train, val=val, test=test)
    assert get_paths(dataset.splits["train"]) == get_paths(train[:8])
    assert "1 training images are near-duplicates of images in val" in dataset.notes[0]
    assert "1 training images are near-duplicates of images in test" in dataset.notes[1]
    assert "1 of 9 test images have a near-duplicate in val" in dataset.notes[2]


def test_interleaved_frames_are_reported_and_still_trained_on(tmp_path):
    frames = save_video(tmp_path, 0, 20)
    dataset = load_splits(train=frames[::2], val=frames[1::2])
    assert len(dataset.splits["train"]) == 10
    assert "10 of 10 val images have a near-duplicate in train" in dataset.notes[0]


def test_grouping_takes_linear_time_and_finds_copies_among_many():
    def measure_seconds(count):
        rng = np.random.default_rng(0)
        originals = rng.integers(20, 236, (count, 8, 8)).repeat(4, 1).repeat(4, 2)
        copies = originals + rng.integers(-20, 21, originals.shape)
        thumbnails = np.concatenate([originals, copies]).astype(np.uint8)
        start = time.process_time()
        groups = group_near_duplicates(list(thumbnails), thumbnails)
        assert (groups[:count] == groups[count:]).all()
        assert len(set(groups)) == count
        return time.process_time() - start

    measure_seconds(10)
    assert measure_seconds(4000) < 16 * measure_seconds(500)


@pytest.mark.parametrize(("name", "duplicate_count"), [("bccd", 1), ("raccoon", 7)])
def test_real_images_that_only_look_alike_are_not_grouped(name, duplicate_count, test_data):
    paths = sorted((test_data / "datasets" / name).rglob("*.jpg"))
    assert len(paths) - len(set(group_near_duplicates(paths))) == duplicate_count


def test_sample_images_show_different_scenes(tmp_path):
    videos = [save_video(tmp_path, seed, 6) for seed in range(3)]
    selected = set(select_distinct_images([e.image for video in videos for e in video], 3))
    assert [len(selected & get_paths(video)) for video in videos] == [1, 1, 1]


def test_fast_motion_does_not_split_a_video_but_a_cut_does():
    shifts = [*range(15), *range(19, 34)]
    frames = [np.asarray(make_scene(seed, shift)) for seed in (0, 1) for shift in shifts]
    assert group_near_duplicates(frames).tolist() == [0] * 30 + [1] * 30


@pytest.mark.parametrize("has_own_training", [True, False])
def test_a_merged_data_set_without_validation_is_held_out_from(has_own_training, tmp_path):
    first = {"val": save_scenes(tmp_path, range(4))}
    if has_own_training:
        first["train"] = save_scenes(tmp_path, range(10, 30))
    second = {"train": save_scenes(tmp_path, range(30, 50))}
    splits = load_dataset([Dataset(["a"], first), Dataset(["b"], second)], hold_out=True).splits
    labels = [example.labels[0] for example in splits["val"]]
    assert labels == [0] * 4 + [1] * 3 * has_own_training
    assert len(splits["train"]) == (37 if has_own_training else 20)
