"""Reading label files as text, JSON or XML, and parsing the numbers and flags in them."""

import codecs
import json
import re
from collections import Counter
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from yolotf.errors import InputError

MAX_TABLE_BYTES = 2 * 2**30  # A file for a whole split. COCO's train2017 has 0.45 GiB.
MAX_LABEL_BYTES = 32 * 2**20  # A file for one image, or a class list.


def read_bytes(path: Path, limit: int = MAX_LABEL_BYTES) -> bytes:
    """Return a file's content, or raise `InputError` if it is larger than `limit` bytes."""
    try:
        if path.stat().st_size > limit:
            raise InputError(f"{path}: larger than the limit of {limit // 2**20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def read_text(path: Path, limit: int = MAX_LABEL_BYTES) -> str:
    """Return the text of a UTF-8 file of at most `limit` bytes, without its byte order mark."""
    try:
        text = read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 at byte {error.start}; save it as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{path}: holds NUL bytes, as UTF-16 does; save it as UTF-8")
    return text


def read_lines(path: Path, limit: int = MAX_LABEL_BYTES) -> list[tuple[int, str]]:
    """Return (line number, stripped text) for each line that is neither empty nor a # comment."""
    lines = enumerate(map(str.strip, read_text(path, limit).splitlines()), 1)
    return [(line_number, line) for line_number, line in lines if line and line[0] != "#"]


def read_json(path: Path) -> Any:
    """Return the value in a JSON file, refusing repeated keys."""
    return parse_json(read_text(path, MAX_TABLE_BYTES), path)


def read_json_lines(path: Path) -> list[tuple[int, Any]]:
    """Return (line number, value) for each line of a JSON Lines file that is not empty."""
    lines = enumerate(re.split(r"\r\n?|\n", read_text(path, MAX_TABLE_BYTES)), 1)
    return [
        (line_number, parse_json(line, f"{path}, line {line_number}"))
        for line_number, line in lines
        if line.strip()
    ]


def parse_json(text: str, location: Path | str) -> Any:
    """Return the value in `text`. `location` is the file and record that an error names."""
    try:
        return _JSON_DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{location}: invalid JSON: {error}") from None


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} is given twice in one object")
    return fields


_JSON_DECODER = json.JSONDecoder(object_pairs_hook=_build_object)


def read_xml(path: Path, limit: int = MAX_LABEL_BYTES) -> ElementTree.Element:
    """Return the root element, with all tags in lower case and without namespaces."""
    data = read_bytes(path, limit)
    try:
        # Expat loads no external entity and limits the expansion of internal ones.
        root = ElementTree.fromstring(data.removeprefix(codecs.BOM_UTF8).lstrip())
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        read_text(path, limit)  # Raises a clearer error if the encoding is the cause.
        raise InputError(f"{path}: broken XML: {error}") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].casefold()
    return root


def parse_number(text: str | None, name: str) -> float:
    """Parse a number with a decimal point or comma. `name` is the field that an error names."""
    if text is None or not text.strip():
        raise ValueError(f"{name} is missing")
    if "," in text and re.fullmatch(r"\s*[1-9]\d{0,2},\d{3}\s*", text):
        raise ValueError(f"{name} {text.strip()!r} could be a decimal or thousands; use no comma")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise ValueError(f"{name} {text.strip()[:40]!r} is not a number") from None


def parse_flag(text: str | None, name: str) -> bool:
    """Parse 1 or 0, true or false, yes or no. `name` is the field that an error names."""
    word = (text or "").strip().casefold()
    if re.fullmatch(r"1([.,]0*)?|true|yes", word):
        return True
    if re.fullmatch(r"|0([.,]0*)?|false|no|unspecified", word):
        return False
    raise ValueError(f"{name} {text!r} is neither 0 nor 1")
