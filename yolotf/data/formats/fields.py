"""Fields beside a box's coordinates: the attributes that formats share, and unknown fields."""

import functools
import re
from collections.abc import Iterator, Mapping
from math import nan
from typing import Any, ClassVar, NamedTuple

import msgspec

from yolotf.data.formats.splits import SPLIT_WORDS
from yolotf.data.formats.text import parse_flag, parse_number


class BoxAttributes(NamedTuple):
    """What a label states about a box, apart from its class and corners."""

    difficult: bool = False
    crowd: bool = False
    ignore: bool = False  # The box is an ignore region.
    score: float | None = None
    rotation: float = 0  # Degrees, clockwise about the centre. The reader applies it.
    area: float = nan  # Square pixels.


NO_ATTRIBUTES = BoxAttributes()
# Field names, in the form that `normalize_key` returns, and the attribute that each one sets.
ATTRIBUTE_KEYS = {
    **dict.fromkeys(["difficult", "isdifficult"], "difficult"),
    **dict.fromkeys(["iscrowd", "crowd", "isgroupof"], "crowd"),
    **dict.fromkeys(["ignore", "ignored", "isignored"], "ignore"),
    **dict.fromkeys(["score", "confidence", "conf", "probability"], "score"),
}


@functools.lru_cache(1024)
def normalize_key(key: str) -> str:
    """Return a field name without case, spaces, punctuation or a unit in parentheses."""
    return re.sub(r"\(.*\)|[\W_]", "", key).casefold()


def is_attribute(key: str) -> bool:
    """Whether `parse_attributes` reads the field `key`."""
    return normalize_key(key) in ATTRIBUTE_KEYS


def parse_attributes(fields: Mapping[str, Any], rotation: Any = None) -> BoxAttributes:
    """Read the `ATTRIBUTE_KEYS` among `fields`, and a `rotation` in degrees if there is one.

    Other fields are the user's own description of an object, such as its colour.
    """
    values: dict[str, Any] = {}
    for key, value in fields.items():
        attribute = ATTRIBUTE_KEYS.get(normalize_key(key))
        if attribute is None or value in (None, "", {}):
            continue
        if attribute == "score":
            values[attribute] = parse_number(str(value), key)
        else:
            values[attribute] = values.get(attribute) or parse_flag(str(value), key)
    if rotation:
        values["rotation"] = parse_number(str(rotation), "rotation")
    return BoxAttributes(**values) if values else NO_ATTRIBUTES


class Schema(msgspec.Struct):
    """A JSON object, with the fields that a reader uses."""

    unused_fields: ClassVar[tuple[str, ...]] = ()  # Fields of the format that it does not need.
    is_geometry: ClassVar[bool] = False  # If True, any other field could change the box.


def iter_unknown_fields(value: Any, decoded: Any) -> Iterator[tuple[str, Any, bool]]:
    """Yield each field at any depth of `value` that its `Schema` form `decoded` lacks.

    An item is the key, the value, and whether the field is in a geometry object.
    """
    if isinstance(decoded, Schema):
        attributes = _get_attribute_names(type(decoded))
        for key, item in value.items():
            if key not in attributes and key not in decoded.unused_fields:
                yield key, item, decoded.is_geometry
            elif key in attributes and isinstance(item, dict | list):
                yield from iter_unknown_fields(item, getattr(decoded, attributes[key]))
    elif isinstance(decoded, dict):
        yield from iter_unknown_fields(list(value.values()), list(decoded.values()))
    elif isinstance(decoded, list) and decoded and isinstance(decoded[0], Schema):
        for pair in zip(value, decoded, strict=True):
            yield from iter_unknown_fields(*pair)


@functools.cache
def _get_attribute_names(schema: type[Schema]) -> dict[str, str]:
    return {field.encode_name: field.name for field in msgspec.structs.fields(schema)}


_SCORE_EFFECT = "whether it is ground truth"
# The words of a field name that show what the field could change. The first match decides.
_EFFECTS = (
    (None, r"count|num|total|area|colou?r|url|source|time|date|version|path|file|author"),
    ("the split", r"split|subset|fold|partition|holdout|train(ing)?|val(id(ation)?)?|test"),
    ("the classes", r"class(es|name|id)?|cls|labels?|categor(y|ies)"),
    (None, r"id|ids|uuid"),
    (_SCORE_EFFECT, r"scores?|conf(idence)?s?|prob(ability)?|pred(icted|ictions?)?"),
    (
        "the boxes",
        r"\w?box(es)?|bndbox|obb|rect(angle)?s?|poly(gon)?s?|coord(inate)?s?|[xy](min|max)"
        r"|shapes|regions|objects|annotations|detections|units?|normali[sz]ed|relative",
    ),
)
# The same, for words whose field changes nothing while it is zero or false.
_FLAG_EFFECTS = (
    ("the boxes", r"rotat(e|ed|ion)|angle|theta|offset|flip(ped)?"),
    (
        "which boxes count",
        r"ignored?|deleted|removed|rejected|excluded?|skip(ped)?|discard(ed)?|invalid|negative"
        r"|(is)?crowd|difficult",
    ),
)
_REJECTION_WORDS = ("rejected", "deleted", "discarded", "ignore", "ignored", "invalid", "skipped")


def describe_effect(key: str, value: Any, split: str | None = None) -> str | None:
    """Return what an unknown field could change, such as "the boxes", or None if nothing.

    `split` is the split that the record has without this field.
    """
    if value in (None, "", [], {}):
        return None
    if isinstance(value, str) and (named := SPLIT_WORDS.get(value.strip().casefold())):
        # "valid" and "train" are also an ordinary status and an ordinary class.
        if named == split or re.search("status|folder|supercat", key.casefold()):
            return None
        return "the split"
    if isinstance(value, str) and value.strip().casefold() in _REJECTION_WORDS:
        return "which boxes count"
    is_metadata, effect, flag_effect = _classify_key(key)
    if effect and not (effect == _SCORE_EFFECT and value in (1, "1", "1.0")):
        return effect
    if flag_effect and not all(map(is_zero, value if isinstance(value, list) else [value])):
        return flag_effect
    if is_metadata or not isinstance(value, dict | list):
        return None
    if isinstance(value, dict):
        effects = (describe_effect(*item, split) for item in value.items())
        return next(filter(None, effects), None)
    if len(value) == 4 and all(type(item) in (int, float) for item in value):
        return "the boxes"
    return describe_effect(key, value[0], split) if isinstance(value[0], dict | list) else None


@functools.lru_cache(1024)
def _classify_key(key: str) -> tuple[bool, str | None, str | None]:
    """Return whether `key` names metadata, its effect, and its effect if it is a flag."""
    words = [word.casefold() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", key)]
    effects, flag_effects = (
        [effect for effect, pattern in table if any(re.fullmatch(pattern, w) for w in words)]
        for table in (_EFFECTS, _FLAG_EFFECTS)
    )
    if effects and effects[0] is None:
        return True, None, None
    return False, next(iter(effects), None), next(iter(flag_effects), None)


def is_zero(value: Any) -> bool:
    """Whether a field's value is empty, zero or false."""
    return bool(re.fullmatch(r"-?0*[.,]?0*|false|no|none", str(value).strip().casefold()))
