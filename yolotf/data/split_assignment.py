"""Assigning each annotation table to train, val or test, from the names that its source gives."""

from yolotf.data.formats.annotation_table import AnnotationTable, Tables
from yolotf.data.formats.splits import SplitName, parse_split
from yolotf.data.records import SPLITS
from yolotf.errors import InputError


def resolve_uncertain_splits(tables: Tables) -> None:
    """Decide, in place, whether a name such as `crash_test` in one source denotes a split.

    It does if another name denotes a split, and it does not if all labels are under such names.
    """
    splits = {(table.split.value, table.split.is_certain) for table in tables}
    values = {value for value, _ in splits}
    for table in (table for table in tables if not table.split.is_certain):
        own = table.split.value
        if any(value and (is_certain or value != own) for value, is_certain in splits):
            continue
        if own in ("val", "test") and values != {own}:
            raise _create_ambiguity_error(table, table.split)
        table.split = SplitName()


def apply_source_splits(sources: list[tuple[Tables, SplitName]]) -> None:
    """Give each of several sources that names no split the split that its own name suggests."""
    unsplit = [item for item in sources if not any(table.split.value for table in item[0])]
    values = {split.value for _, split in unsplit}
    if len(unsplit) == len(sources) and len(values) == 1:
        return
    for tables, split in unsplit:
        if split.value and (parse_split(split.text) or len(values - {None}) > 1):
            for table in tables:
                table.split = split
        # A project's directory often has such a word in its name, and a label file rarely.
        elif split.value in ("val", "test") and any(
            path.stem == split.text for path in tables[0].source_files
        ):
            raise _create_ambiguity_error(tables[0], split)


def _create_ambiguity_error(table: AnnotationTable, split: SplitName) -> InputError:
    label_file = table.images[0].label_file if table.images else min(table.list_files(), default="")
    return InputError(
        f"{label_file}: {split.text!r} could name a split, or be an ordinary name; rename it to "
        f"{split.value!r}, or to a name without that word"
    )


def assign_splits(tables: Tables) -> tuple[Tables, list[str]]:
    """Return the tables of one source that are train, val or test, and notes on the others."""
    values = {table.split.value for table in tables}
    # Labels that name no split, or "trainval", are all images. Training gets those left over.
    pool = "train" if "train" in values else "trainval" if "trainval" in values else None
    if pool != "train":
        held_out = {i.key for t in tables if t.split.value in ("val", "test") for i in t.images}
        tables = [_select_training(t, held_out) if t.split.value == pool else t for t in tables]
    kept = [table for table in tables if table.split.value in SPLITS]
    others = [table for table in tables if table.split.value not in SPLITS]
    used_keys = {image.key for table in kept for image in table.images} if others else set()
    format_names = {table.format_name for table in kept}
    unused = []
    for table in others:
        images = [image for image in table.images if image.key not in used_keys]
        is_separate = table.split.value is None and len(images) == len(table.images)
        if is_separate and table.boxes.names and table.format_name in format_names:
            raise InputError(
                f"{images[0].label_file} names no split, and its images are in none of the others; "
                "pass each part that counts as its own --data, or move it into a split"
            )
        unused += images
    note = f"{len(unused)} labelled images in no split are left out: see "
    return kept, [note + image.label_file for image in unused[:1]]


def _select_training(table: AnnotationTable, held_out: set[str]) -> AnnotationTable:
    indices = range(len(table.images))
    training = table.select_images(
        [i for i in indices if table.images[i].key not in held_out] if held_out else indices
    )
    training.split = SplitName("train")
    return training
