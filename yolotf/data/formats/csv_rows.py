"""The rows of a CSV file as spreadsheets save it: any separator, a title, empty rows."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from yolotf.data.formats.fields import normalize_key
from yolotf.data.formats.text import MAX_TABLE_BYTES, read_text
from yolotf.errors import InputError

SEPARATORS = ",;\t|"
_MAX_HEADER_LINE = 20


class Header(NamedTuple):
    """A line that may be the header of a CSV file."""

    line_number: int  # 0 if the file has no header.
    separator: str
    titles: list[str]  # As written.
    keys: list[str]  # The titles in the form that `normalize_key` returns.


def read_csv_lines(path: Path) -> list[str]:
    """Return the file's lines with their line endings, as `csv.reader` expects them."""
    return list(io.StringIO(read_text(path, MAX_TABLE_BYTES), newline=""))


def iter_header_candidates(lines: list[str]) -> Iterator[Header]:
    """Yield each of the first lines, split at each separator."""
    for line_number, line in enumerate(lines[:_MAX_HEADER_LINE], 1):
        for separator in SEPARATORS:
            titles = [cell.strip().strip('"') for cell in line.split(separator)]
            yield Header(line_number, separator, titles, list(map(normalize_key, titles)))


def iter_rows(path: Path, lines: list[str], header: Header) -> Iterator[tuple[int, list[str]]]:
    """Yield (line number, cells) for the rows below `header`, except empty ones and its repeats."""
    start = header.line_number
    for key, count in Counter(filter(None, header.keys)).items():
        if count > 1:
            title = header.titles[header.keys.index(key)]
            raise InputError(f"{path}, line {start}: the column {title!r} is given twice")
    reader = csv.reader(
        lines[start:], delimiter=header.separator, skipinitialspace=True, strict=True
    )
    header_line = lines[start - 1] if start else None
    try:
        for cells in reader:
            if "".join(cells).strip() and lines[start + reader.line_num - 1] != header_line:
                yield start + reader.line_num, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise InputError(f"{path}, line {start + reader.line_num}: {error}") from None


def iter_records(path: Path, *required_keys: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield (line number, cells by key) for the rows below the header that has `required_keys`."""
    lines = read_csv_lines(path)
    for header in iter_header_candidates(lines):
        if set(required_keys) <= set(header.keys):
            break
    else:
        raise InputError(f"{path}: no header has all of {', '.join(required_keys)}")
    minimum_count = max(map(header.keys.index, required_keys)) + 1
    for line_number, cells in iter_rows(path, lines, header):
        if "".join(cells[len(header.keys) :]) or len(cells) < minimum_count:
            cause = f"has {len(cells)} fields, but the header has {len(header.keys)}"
            raise InputError(f"{path}, line {line_number}: {cause}")
        yield line_number, dict(zip(header.keys, cells, strict=False))


def read_pairs(path: Path) -> list[tuple[str, str]]:
    """Return the first two cells of each row of a file that has no header."""
    lines = read_csv_lines(path)
    separator = max(SEPARATORS, key=lambda mark: sum(mark in line for line in lines))
    rows = iter_rows(path, lines, Header(0, separator, [], []))
    return [(cells[0], cells[1]) for _, cells in rows if len(cells) > 1 and cells[1]]
