"""The split that a file name, directory name or field stands for."""

import re
from typing import NamedTuple

SPLIT_WORDS = {
    **dict.fromkeys(["train", "training", "trn"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval", "evaluation"], "val"),
    **dict.fromkeys(["test", "testing", "tst", "testdev"], "test"),
    "trainval": "trainval",
}
# Words that say what kind of file or directory it is, and nothing about its subject.
_GENERIC_WORD = (
    "(?:sets?|data|images?|imgs?|split|list|labels?|annotations?|annos?|instances|bbox|boxes"
    "|coco|voc|yolo|obj|gt)"
)
_SPLIT_NAME = re.compile(rf"{_GENERIC_WORD}*({'|'.join(SPLIT_WORDS)}){_GENERIC_WORD}*")


class SplitName(NamedTuple):
    """The split of some labels, and the evidence for it."""

    value: str | None = None  # "train", "val", "test", "trainval", or None if nothing names one.
    text: str = ""  # The name that it was taken from.
    is_certain: bool = True  # False for `pets_test`, which needs a counterpart like `pets_train`.


def parse_split(name: str) -> str | None:
    """Return the split if all of `name` denotes one, as `TestSet` and `instances_val2017` do."""
    match = _SPLIT_NAME.fullmatch(re.sub(r"[\W\d_]", "", name.casefold()))
    return SPLIT_WORDS[match[1]] if match else None


def find_split(name: str) -> SplitName:
    """Return the split that `name` denotes or, as an uncertain one, that of its last split word."""
    if split := parse_split(name):
        return SplitName(split, name)
    joined = re.sub(r"(test|train)[-_ ](dev|val)(?![a-z])", r"\1\2", name)
    for word in reversed(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", joined)):
        if split := parse_split(word):
            return SplitName(split, name, is_certain=False)
    is_held_out = re.search(r"h[eo]ld[-_ ]?out", name, re.IGNORECASE)
    return SplitName("test", name, is_certain=False) if is_held_out else SplitName()
