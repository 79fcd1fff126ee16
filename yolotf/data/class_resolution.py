"""Choosing one class list, and one set of category ids, for the tables of all sources."""

from collections import Counter
from collections.abc import Collection, Sequence

from yolotf.data.classes import (
    IGNORE_CLASS,
    are_class_ids,
    assign_labels,
    infer_classes,
    merge_class_lists,
)
from yolotf.data.formats.annotation_table import Tables
from yolotf.data.records import SPLITS
from yolotf.errors import InputError


def refuse_ids_from_one(tables: Tables) -> None:
    """Refuse ids that count from 1: skipping the last class would leave all others misnamed."""
    for table in tables:
        problems = table.diagnostics.ids_past_end
        first_name = table.classes.names_by_id.get(0) if table.classes else None
        if problems and first_name and not any(first_name in t.boxes.names for t in tables):
            raise InputError(
                f"{problems[0]}. No box has class 0, so the ids seem to count from 1: subtract 1 "
                "from each, or list an unused class first"
            )


def resolve_classes(
    sources: list[Tables], requested: Sequence[str] | None
) -> tuple[list[str], dict[str, int | str]]:
    """Return the classes, and for each name in the tables its label or why it has none.

    The classes are the `requested` ones, or else those that each source declares or trains on.
    """
    tables = [table for source_tables in sources for table in source_tables]
    names = sorted(set().union(*(table.boxes.names for table in tables)) - {IGNORE_CLASS})
    if requested is not None:
        return list(requested), assign_labels(names, requested, "the model does not know it")
    _require_comparable_names(sources)
    has_training = any(table.split.value == "train" for table in tables)
    class_lists: list[Sequence[str]] = []
    errors: dict[str, str] = {}
    for source_tables in sources:
        declared = [table.classes for table in source_tables if table.classes]
        class_lists += declared
        if not declared:
            # A name that only val or test has is likely misspelt. A number cannot be.
            counts = Counter(
                name
                for table in source_tables
                if table.split.value == "train"
                or not has_training
                or are_class_ids(table.boxes.names)
                for name in table.boxes.names
            )
            inferred, case_errors = infer_classes(counts)
            class_lists.append(inferred)
            errors |= case_errors
    classes = merge_class_lists(class_lists)
    is_declared = any(table.classes for table in tables)
    cause = "the list of classes does not have it" if is_declared else "no training image has it"
    return classes, assign_labels(names, classes, cause) | errors


def _require_comparable_names(sources: list[Tables]) -> None:
    """Refuse to merge a source that has only class ids with one that has names."""
    files: dict[bool, str] = {}
    for tables in sources if len(sources) > 1 else ():
        if labelled := [table for table in tables if table.boxes.names]:
            has_ids = all(not t.classes and are_class_ids(t.boxes.names) for t in labelled)
            has_names = not all(are_class_ids(t.classes or t.boxes.names) for t in labelled)
            if has_ids or has_names:
                files[has_names] = labelled[0].images[0].label_file
    if len(files) == 2:
        raise InputError(
            f"{files[False]} has class ids and no names, so it cannot be merged with "
            f"{files[True]}; add a classes.txt beside it"
        )


def collect_category_ids(
    tables: Tables, splits: Collection[str], source_count: int
) -> dict[str, int | str]:
    """Return the labels' own id of each class. Where splits differ, the first requested decides."""
    ordered = [
        t for split in SPLITS[::-1] if split in splits for t in tables if t.split.value == split
    ]
    ids = {name: key for table in ordered or tables for name, key in table.category_ids.items()}
    is_consistent = len(set(ids.values())) == len(ids) and all(t.category_ids for t in ordered)
    return ids if source_count == 1 or is_consistent else {}
