"""Keep the splits independent: hold out a validation split, and find images that splits share."""

import hashlib
import os
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from yolotf.data.duplicates import (
    are_consecutive_frames,
    compute_identity_keys,
    group_near_duplicates,
    hash_content,
    read_thumbnails,
    sort_by_name,
)
from yolotf.data.images import map_in_order
from yolotf.data.records import SPLITS, Array, Dataset, Example, ImageSource

_HELD_OUT_FRACTION = 0.15
_MAX_HELD_OUT_COUNT = 5000
# More near-duplicates than this fraction of train suggest a fixed camera. They are then reported,
# because leaving them out would leave little to train on.
_MAX_LEFT_OUT_FRACTION = 0.25


class SharedImage(NamedTuple):
    """An image that has a near-duplicate in an earlier split."""

    split: str
    image: ImageSource
    other_split: str
    other_image: ImageSource


class _Item(NamedTuple):
    """An image with what identifies it."""

    position: int  # In its split.
    image: ImageSource
    identity: Hashable  # Equal for identical images.
    group: int  # Equal for near-duplicates.
    thumbnail: Array


def hash_example_images(examples: Sequence[Example]) -> list[str]:
    """Return the `hash_content` of each example's image."""
    return list(map_in_order(hash_content, (example.image for example in examples)))


def find_shared_images(images: Mapping[str, Sequence[ImageSource]]) -> list[SharedImage]:
    """Return the images, given by split, that have a near-duplicate in an earlier split."""
    if sum(map(bool, images.values())) < 2:
        return []
    return list(_match_splits(_index_images(images)))


def separate_splits(
    examples: Mapping[str, Sequence[Example]],
    images: Mapping[str, Sequence[ImageSource]],
    needs_validation: bool,
    unvalidated_images: Sequence[ImageSource] = (),
) -> tuple[dict[str, list[Example]], list[Example], list[str]]:
    """Leave duplicates of validation and test images out of training, and report the rest.

    Args:
        examples: The splits that were loaded.
        images: The images of every split of the source, loaded or not.
        needs_validation: Whether to hold out part of training if there is no validation split.
        unvalidated_images: The training images of merged sources that have no validation split.
            Part of them is held out even if another source has one.

    Returns:
        The new splits, the training examples that were left out, and notes for the user.
    """
    splits = {split: list(members) for split, members in examples.items()}
    images = {**images, **{split: [e.image for e in members] for split, members in splits.items()}}
    train = splits.get("train", [])
    if sum(map(bool, images.values())) < 2 and not (needs_validation and train):
        return splits, [], []
    items = _index_images(images)
    notes: list[str] = []
    if train:
        val_identities = {item.identity for item in items["val"]}
        if needs_validation and val_identities >= {item.identity for item in items["train"]}:
            notes.append("val holds every training image, so it is not used")
            items["val"] = []
        needs_hold_out = needs_validation and not items["val"]
        for split in ("val", "test"):
            items["train"] = _remove_duplicates(items["train"], items[split], split, notes)
        held_out: list[_Item] = []
        if needs_hold_out:
            items["train"], held_out = _hold_out(items["train"], train, notes)
            splits["val"] = []
        elif needs_validation:
            items["train"], held_out = _hold_out_from(
                unvalidated_images, items["train"], train, notes
            )
        if needs_validation:
            splits["val"] += [train[item.position] for item in held_out]
        splits["train"] = [train[item.position] for item in items["train"]]
        used_positions = {item.position for item in items["train"] + held_out}
        train = [example for i, example in enumerate(train) if i not in used_positions]
    return splits, train, notes + _describe_shared_images(items)


def _index_images(images: Mapping[str, Sequence[ImageSource]]) -> dict[str, list[_Item]]:
    sources = [image for split in SPLITS for image in images.get(split, ())]
    thumbnails = read_thumbnails(sources)
    groups = group_near_duplicates(sources, thumbnails).tolist()
    rows = zip(sources, compute_identity_keys(sources), groups, thumbnails, strict=True)
    return {
        split: [_Item(position, *next(rows)) for position in range(len(images.get(split, ())))]
        for split in SPLITS
    }


def _match_splits(items: Mapping[str, Sequence[_Item]]) -> Iterator[SharedImage]:
    for other_split, split in ("train", "val"), ("train", "test"), ("val", "test"):
        by_identity = {item.identity: item for item in items[other_split]}
        by_group = {item.group: item for item in items[other_split]}
        for item in items[split]:
            if other := by_identity.get(item.identity) or by_group.get(item.group):
                yield SharedImage(split, item.image, other_split, other.image)


def _describe_shared_images(items: Mapping[str, Sequence[_Item]]) -> list[str]:
    by_splits: dict[tuple[str, str], list[SharedImage]] = {}
    for shared in _match_splits(items):
        by_splits.setdefault((shared.split, shared.other_split), []).append(shared)
    return [
        f"{len(matches)} of {len(items[split])} {split} images have a near-duplicate in "
        f"{other_split} (a copy, or a frame of the same scene), so {split} scores may overstate "
        f"the accuracy on new scenes; one is {format_image_name(matches[0].image)}"
        for (split, other_split), matches in by_splits.items()
    ]


def format_image_name(image: ImageSource) -> str:
    """Return the path of an image, for a message."""
    return "an array" if isinstance(image, np.ndarray) else str(image)


def _remove_duplicates(
    train: list[_Item], others: Sequence[_Item], split: str, notes: list[str]
) -> list[_Item]:
    """Return `train` without duplicates of the `others`, and append a note if it had any."""
    identities = {item.identity for item in others}
    groups = {item.group for item in others}
    distinct = [item for item in train if item.identity not in identities]
    if not distinct:
        notes.append(f"{split} holds every training image, so it is no test of the model")
        return train
    unrelated = [item for item in distinct if item.group not in groups]
    is_minority = len(distinct) - len(unrelated) <= max(_MAX_LEFT_OUT_FRACTION * len(distinct), 1)
    kept = unrelated if unrelated and is_minority else distinct
    if len(kept) < len(train):
        relation = "also in" if len(kept) == len(distinct) else "near-duplicates of images in"
        count = len(train) - len(kept)
        notes.append(f"{count} training images are {relation} {split}, and are not trained on")
    return kept


def _hold_out(
    train: list[_Item], examples: Sequence[Example], notes: list[str]
) -> tuple[list[_Item], list[_Item]]:
    """Return the training and the validation items. Each group stays on one side if it can."""
    distinct = list({item.identity: item for item in reversed(train)}.values())[::-1]
    target_count = _get_held_out_count(len(distinct))
    sizes = Counter(item.group for item in distinct)
    ranks = {item.group: _rank_by_name(item.image, item.position) for item in reversed(train)}
    # A sequence of frames without objects would be of no use for validation.
    labelled = {item.group for item in train if len(examples[item.position].labels)}
    candidates = [g for g in sorted(sizes, key=ranks.__getitem__) if sizes[g] == 1 or g in labelled]
    chosen: set[int] = set()
    count = 0
    for group in candidates:
        if count < target_count and count + sizes[group] <= 1.5 * target_count:
            chosen.add(group)
            count += sizes[group]
    remaining = [group for group in candidates if group not in chosen]
    if count < target_count / 2 and len(remaining) > 1:
        chosen.add(min(remaining, key=sizes.__getitem__))
    elif count < target_count / 2:
        group = max(remaining or sizes, key=sizes.__getitem__)
        frame_count = min(target_count - count, sizes[group] // 2)
        return _hold_out_last_frames(train, chosen - {group}, group, frame_count, notes)
    held_out = [item for item in train if item.group in chosen]
    grouping = ", with near-duplicates kept on one side" if len(sizes) < len(distinct) else ""
    notes.append(f"no validation split: {len(held_out)} training images are held out{grouping}")
    return [item for item in train if item.group not in chosen], held_out


def _hold_out_from(
    images: Sequence[ImageSource], train: list[_Item], examples: Sequence[Example], notes: list[str]
) -> tuple[list[_Item], list[_Item]]:
    """Apply `_hold_out` to the groups of `train` that consist only of the `images`."""

    def get_key(image: ImageSource) -> object:
        return id(image) if isinstance(image, np.ndarray) else image

    keys = set(map(get_key, images))
    other_groups = {item.group for item in train if get_key(item.image) not in keys}
    candidates = [item for item in train if item.group not in other_groups]
    if len(candidates) < 2:
        return train, []
    kept, held_out = _hold_out(candidates, examples, notes)
    notes[-1] = f"some of the data sets have {notes[-1]}"
    positions = {item.position for item in kept}
    return [i for i in train if i.group in other_groups or i.position in positions], held_out


def _hold_out_last_frames(
    train: list[_Item], chosen: set[int], group: int, count: int, notes: list[str]
) -> tuple[list[_Item], list[_Item]]:
    """Hold out the `chosen` groups, and the last `count` images of a `group` too large for it."""
    members = list({item.identity: item for item in train if item.group == group}.values())
    frames = [members[i] for i in sort_by_name([item.image for item in members])]
    start = len(frames) - count
    # The frames just before the held-out ones are nearly the same, so neither side gets them.
    pairs = np.array([(i, start) for i in range(max(start - count, 1), start)], int).reshape(-1, 2)
    is_similar = are_consecutive_frames(np.array([item.thumbnail for item in frames]), pairs)
    gap_count = int(is_similar[::-1].cumprod().sum())
    untrained = {item.identity for item in frames[start - gap_count :]}
    last = {item.identity for item in frames[start:]}
    held_out = [item for item in train if item.group in chosen or item.identity in last]
    notes.append(
        f"no validation split: {len(held_out)} training images are held out. {len(frames)} images "
        f"are near-duplicates from one video or fixed camera, so the last {count} of them by name "
        f"are among those, and the {gap_count} before are not used. Validation scores may "
        "overstate the accuracy on new scenes: give a val split from another recording"
    )
    kept = [item for item in train if item.group not in chosen and item.identity not in untrained]
    return kept, held_out


def _get_held_out_count(image_count: int) -> int:
    count = max(round(_HELD_OUT_FRACTION * image_count), 1)
    return min(count, _MAX_HELD_OUT_COUNT, image_count - 1)


def _rank_by_name(image: ImageSource, position: int) -> bytes:
    """Return a sort key that keeps an image on its side in every run, and as images are added."""
    name = Path(image).name if isinstance(image, str) else str(position)
    return hashlib.sha256(os.fsencode(name)).digest()


def separate_identical_images(dataset: Dataset) -> Dataset:
    """Split a data set that was loaded without `hold_out` by the rule of checkpoint format 1.

    Such a checkpoint does not list its examples, so resuming it must repeat the rule: only
    identical files count as duplicates.
    """
    train = dataset.splits.get("train", ())
    val = list(dataset.splits.get("val", ()))
    keys = compute_identity_keys([example.image for example in (*train, *val)])
    pairs = list(zip(train, keys, strict=False))
    val_keys = set(keys[len(train) :])
    if not val or val_keys >= {key for _, key in pairs}:
        ranks: dict[Hashable, bytes] = {}
        for position, (example, key) in enumerate(pairs):
            ranks.setdefault(key, _rank_by_name(example.image, position))
        val_keys = set(sorted(ranks, key=ranks.__getitem__)[: _get_held_out_count(len(ranks))])
        val = [example for example, key in pairs if key in val_keys]
    kept = [example for example, key in pairs if key not in val_keys]
    return replace(dataset, splits={**dataset.splits, "train": kept, "val": val})
