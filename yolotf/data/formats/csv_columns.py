"""The role of each column in a CSV of boxes, and checks of the columns that are not read."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from yolotf.data.classes import parse_class_id
from yolotf.data.formats.box_layouts import CXCYWH, XYWH, XYXY
from yolotf.data.formats.context import ReadContext
from yolotf.data.formats.csv_rows import Header
from yolotf.data.formats.fields import ATTRIBUTE_KEYS
from yolotf.data.formats.geometry import convert_cxcywh, convert_xywh
from yolotf.data.formats.splits import parse_split
from yolotf.data.formats.text import parse_number
from yolotf.errors import InputError

# The header keys of each role, in order of preference.
_ROLE_KEYS = {
    "image": "imagepath filepath filename file imagename imagefile imgfname image img path imageid",
    "class": "classname classlabel labelname categoryname class label category name classid"
    " labelid categoryid",
    "xmin": "xmin x1 left xtl bbxxtl bboxx",
    "ymin": "ymin y1 top ytl bbxytl bboxy",
    "xmax": "xmax x2 right xbr bbxxbr",
    "ymax": "ymax y2 bottom ybr bbxybr",
    "x_center": "xcenter xcentre centerx cx",
    "y_center": "ycenter ycentre centery cy",
    "box_width": "boxwidth bboxwidth bboxw w",
    "box_height": "boxheight bboxheight bboxh h",
    "image_width": "imagewidth imgwidth imgw",
    "image_height": "imageheight imgheight imgh",
    "width": "width",
    "height": "height",
    "split": "split set subset",
}
LAYOUTS = (
    ("xmin", "ymin", "xmax", "ymax"),
    ("xmin", "ymin", "box_width", "box_height"),
    ("x_center", "y_center", "box_width", "box_height"),
)
LAYOUT_NAMES = dict(zip(LAYOUTS, (XYXY, XYWH, CXCYWH), strict=True))
# If such a column varies within an image, the rows are several labellings of it.
_VERSION_KEY = re.compile(
    r"(frame|page|slice|annotator|labell?er|rater|rad|worker|user)(id|index)?"
)
_TOLERANCE = 2  # Pixels, between two layouts of one box.

Columns = dict[str, list[int]]  # The indices of the columns of each role. The first is read.


class Row(NamedTuple):
    line_number: int
    cells: list[str]


def map_columns(keys: list[str]) -> Columns:
    """Return the columns of each role that the header `keys` have."""
    columns = {
        role: indices
        for role, role_keys in _ROLE_KEYS.items()
        if (indices := [keys.index(key) for key in role_keys.split() if key in keys])
    }
    # Beside two corners or the box's own size, width and height are the image's.
    for side in "width", "height":
        if "xmax" in columns and side[0] in keys:
            columns.setdefault(side, [keys.index(side[0])])
        if side in columns:
            prefix = "image" if {"xmax", f"box_{side}"} & set(columns) else "box"
            columns.setdefault(f"{prefix}_{side}", columns[side])
    return columns


def parse_corners(row: dict[str, str], layout: tuple[str, ...]) -> tuple[float, ...]:
    """Return x1, y1, x2, y2 from a row's cells by role, in one of `LAYOUTS`."""
    values = [parse_number(row[role], role) for role in layout]
    if layout[2] == "xmax":
        return tuple(values)
    return convert_cxcywh(*values) if layout[0] == "x_center" else convert_xywh(*values)


def check_other_columns(
    path: Path, header: Header, columns: Columns, rows: list[Row], context: ReadContext
) -> None:
    """Report to `context` each column that could change, or contradicts, those that are read."""
    known = {index for indices in columns.values() for index in indices}
    image_column = columns["image"][0]
    for index, (title, key) in enumerate(zip(header.titles, header.keys, strict=True)):
        if index in known or key in ATTRIBUTE_KEYS:
            continue
        if _VERSION_KEY.fullmatch(key) and not _determines(rows, image_column, index):
            context.add_unknown_field(
                path, "", title, "which boxes count, as it varies in an image"
            )
        # Beside "bus" and "car", the value "train" is not a split.
        splits = [parse_split(value) for value in {cells[index] for _, cells in rows} - {""}]
        has_other_words = set(splits) == {"train", None} and splits.count(None) > 1
        for line_number, cells in rows:
            split = parse_split(cells[columns["split"][0]]) if "split" in columns else None
            fields = [(title, cells[index])]
            context.check_fields(
                fields, path, f"line {line_number}", "train" if has_other_words else split
            )
    for role in "image", "class", "split", *LAYOUTS[0]:
        first, *others = columns.get(role, [0])
        for other in (other for other in others if not _agree(role, rows, first, other)):
            effect = f"the {role}, which is read from {header.titles[first]!r}"
            context.add_unknown_field(path, "", header.titles[other], effect)
    _check_layouts(path, header, columns, rows, context)


def _determines(rows: list[Row], first: int, second: int) -> bool:
    """Whether rows that are equal in the column `first` are equal in the column `second`."""
    pairs = {(cells[first], cells[second]) for _, cells in rows if cells[first] and cells[second]}
    return len(pairs) == len(dict(pairs))


def _agree(role: str, rows: list[Row], first: int, second: int) -> bool:
    """Whether two columns of the same role say the same."""
    if role == "image":  # A file name, its directory and its id may all be given.
        return _determines(rows, first, second)
    if role == "class" and any(
        all(parse_class_id(cells[column] or "0") is not None for _, cells in rows)
        for column in (first, second)
    ):
        return _determines(rows, first, second) and _determines(rows, second, first)
    return all(cells[second] in ("", cells[first]) for _, cells in rows)


def _check_layouts(
    path: Path, header: Header, columns: Columns, rows: list[Row], context: ReadContext
) -> None:
    """Refuse a unit that is not pixels, and report a second layout that gives other boxes."""
    layout, *others = (layout for layout in LAYOUTS if set(layout) <= set(columns))
    for title in (header.titles[columns[role][0]] for role in layout):
        if re.search(r"%|\((?!\s*(px|pix))", title, re.IGNORECASE):
            raise InputError(f"{path}: expected pixels in the column {title!r}; convert its unit")
    for other in others:
        if columns[other[2]] == columns.get("image_width"):
            continue
        for line_number, cells in rows:
            row = {role: cells[indices[0]] for role, indices in columns.items()}
            with suppress(ValueError):  # The reader reports a cell that is not a number.
                expected = parse_corners(row, layout)
                corners = parse_corners(row, other)
                is_normalized = max(parse_number(row[role], role) for role in other[2:]) <= 1
                differences = (abs(a - b) for a, b in zip(corners, expected, strict=True))
                if not is_normalized and max(differences) > _TOLERANCE:
                    title = header.titles[columns[other[2]][0]]
                    context.add_unknown_field(path, f"line {line_number}", title, "the boxes")
