"""Class names: normalising them, reading lists of them, and mapping them to labels."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from yolotf.data.formats.text import read_text
from yolotf.errors import InputError, format_suggestion

IGNORE_CLASS = "__ignore__"  # LabelMe's name for an ignore region, which all readers use.
BACKGROUND_CLASS = "_background_"  # LabelMe's name for a region that holds no object.
_MAX_SUGGESTION_COUNT = 20  # Each "did you mean" compares a name with every class.

# Darknet's coco.names spells six of COCO's classes as PASCAL VOC does.
_COCO_SPELLINGS = {
    "aeroplane": "airplane",
    "diningtable": "dining table",
    "motorbike": "motorcycle",
    "pottedplant": "potted plant",
    "sofa": "couch",
    "tvmonitor": "tv",
}
_COMMENT_OR_HEADING = re.compile(
    r"(#+|//|[;%]+|--)\s*[^\W\d].*|\[\w+\]|.*\w\w:|.*\s#\s.*|classes|class[ _]?names?", re.I
)
_NUMBERED_LINES = (
    re.compile(r"(?P<index>\d{1,9})[.)]?[\s:,;]+(?P<name>\S.*)"),
    re.compile(r"(?P<name>.*[^\s:,;])[\s:,;]+(?P<index>\d{1,9})"),
)


def normalize_class_name(name: str) -> str:
    """Collapse whitespace and compose accents, so that names that look equal are equal."""
    return unicodedata.normalize("NFC", " ".join(name.split()))


class ClassList(list[str]):
    """The distinct class names that a file declares.

    names: the names, in the order of their ids.
    source: the file, for messages.
    ids: the number by which labels refer to each name; by default its index.
    """

    def __init__(
        self, names: Iterable[str], source: Path | str, ids: Iterable[int] | None = None
    ) -> None:
        super().__init__(map(normalize_class_name, names))
        if not self:
            raise InputError(f"{source}: lists no class")
        if repeated := [name for name, count in Counter(self).items() if count > 1]:
            raise InputError(f"{source}: the class {repeated[0]!r} is listed twice")
        self.source = source
        self.companions: list[Path | str] = []  # Other files that list the same classes.
        self.names_by_id = dict(zip(range(len(self)) if ids is None else ids, self, strict=True))

    @classmethod
    def from_pairs(cls, pairs: Iterable[tuple[int, str]], source: Path | str) -> "ClassList":
        """Build the list from (id, name) pairs in any order. The ids may have gaps."""
        names: dict[int, str] = {}
        for class_id, name in pairs:
            if names.setdefault(class_id, name) != name:
                raise InputError(
                    f"{source}: class {class_id} is given twice, as {names[class_id]!r} and as "
                    f"{name!r}"
                )
        ids = sorted(names)
        return cls([names[class_id] for class_id in ids], source, ids)


def read_class_file(path: Path) -> ClassList:
    """Read a text file with one class name on each line, optionally with its index."""
    names: list[str] = []
    for line_number, line in enumerate(map(str.strip, read_text(path).splitlines()), 1):
        if _COMMENT_OR_HEADING.fullmatch(line):
            raise InputError(
                f"{path}, line {line_number}: {line[:60]!r} could be a comment or heading, or "
                f"class {len(names)}; delete the line, or rename the class"
            )
        if line:
            names.append(line)
    if len(names) == 1 and "," in names[0]:
        raise InputError(f"{path}: expected one class on each line, got {names[0][:60]!r}")
    if names[:1] == [str(len(names) - 1)] and not any(map(str.isdecimal, names[1:])) and names[1:]:
        raise InputError(
            f"{path}: {names[0]!r} could be the class count, or class 0; delete the line, or "
            "rename the class"
        )
    for pattern in _NUMBERED_LINES:
        matches = [match for match in map(pattern.fullmatch, names) if match]
        pairs = [(int(match["index"]), match["name"]) for match in matches]
        # In "level 0" and "level 1", the number is part of the name.
        if len({name for _, name in pairs}) == len(names) > 1:
            indices = sorted(index for index, _ in pairs)
            if indices == list(range(len(names))):
                return ClassList.from_pairs(pairs, path)
            if indices == list(range(1, len(names) + 1)):
                raise InputError(
                    f"{path}: numbers its classes from 1, so the id 1 could be {names[0]!r} or "
                    f"{names[1]!r}; number them from 0, with an unused class 0 if the labels count "
                    "from 1"
                )
    return ClassList(names, path)


class ClassIdPastEnd(ValueError):
    """A class id that equals the number of classes, as happens when ids count from 1."""


def parse_class_id(text: str) -> int | None:
    """Return the integer in a field such as `3` or `3.0`, or None if it holds anything else."""
    return int(float(text)) if re.fullmatch(r"-?\d{1,9}(\.0*)?", text) else None


def resolve_class(text: str, classes: ClassList | None) -> str:
    """Return the class name that a field means. An integer is an id in `classes`, if given."""
    class_id = parse_class_id(text)
    if class_id is None:
        return normalize_class_name(text)
    if classes is None:
        if class_id < 0:
            raise ValueError(f"unknown class {class_id}")
        return str(class_id)
    if class_id not in classes.names_by_id:
        error = ClassIdPastEnd if class_id == len(classes) else ValueError
        raise error(
            f"unknown class {class_id}: none of the {len(classes)} classes in {classes.source} "
            "has that id"
        )
    return classes.names_by_id[class_id]


def are_class_ids(names: Iterable[str]) -> bool:
    """Whether all names are bare numbers, as when labels come without a class list."""
    return all(name.isdecimal() or name == IGNORE_CLASS for name in set(names))


def build_class_lookup[T](values: Mapping[str, T]) -> Callable[[str], T | None]:
    """Return a function that gets a class name's item of `values`, or None.

    It prefers the exact name, and else accepts the only key that differs from it in letter case or
    in VOC's spelling of a COCO class.
    """
    counts = Counter(map(_fold_name, values))
    folded = {_fold_name(key): item for key, item in values.items() if counts[_fold_name(key)] == 1}
    return lambda name: values.get(name, folded.get(_fold_name(name)))


def _fold_name(name: str) -> str:
    return _COCO_SPELLINGS.get(name.casefold(), name.casefold())


def infer_classes(counts: Counter[str]) -> tuple[list[str], dict[str, str]]:
    """Derive a sorted class list from the box count of each name.

    Returns the list, and an error message for each name that differs from a more frequent one in
    letter case alone.
    """
    spellings = {name.casefold(): name for name, _ in reversed(counts.most_common())}
    errors = {
        name: f"the class {name!r} differs from {spellings[name.casefold()]!r} only in case; list "
        "one or both in a classes.txt beside the labels to say whether they are the same"
        for name in counts
        if spellings[name.casefold()] != name
    }
    names = sorted(spellings.values(), key=lambda name: (len(name) * name.isdecimal(), name))
    return names, errors


def merge_class_lists(class_lists: Iterable[Sequence[str]]) -> list[str]:
    """Concatenate class lists, leaving out each name that an earlier list has in any spelling."""
    merged: list[str] = []
    for names in dict.fromkeys(map(tuple, class_lists)):
        get_known = build_class_lookup({name: name for name in merged})
        listed = set(names)  # Two spellings in one list are two classes.
        for name in names:
            known = get_known(name)
            if name != IGNORE_CLASS and (known is None or (known != name and known in listed)):
                merged.append(name)
    return merged


def assign_labels(
    names: Iterable[str], classes: Sequence[str], unknown_cause: str
) -> dict[str, int | str]:
    """Map each name to its index in `classes`, or to an error message that has `unknown_cause`."""
    get_label = build_class_lookup({name: index for index, name in enumerate(classes)})
    labels: dict[str, int | str] = {}
    unknown_count = 0
    for name in names:
        if (label := get_label(name)) is not None:
            labels[name] = label
            continue
        unknown_count += 1
        suggestion = (
            format_suggestion(name, classes) if unknown_count <= _MAX_SUGGESTION_COUNT else ""
        )
        labels[name] = f"unknown class {name!r}: {unknown_cause}{suggestion}"
    return labels
