"""CSV with one box on each row: under named columns, or in the order of keras-retinanet."""

import re
from pathlib import Path

from yolotf.data.classes import ClassList, normalize_class_name, parse_class_id, resolve_class
from yolotf.data.formats.annotation_table import AnnotationTable
from yolotf.data.formats.context import ReadContext
from yolotf.data.formats.csv_columns import (
    LAYOUT_NAMES,
    LAYOUTS,
    Columns,
    Row,
    check_other_columns,
    map_columns,
    parse_corners,
)
from yolotf.data.formats.csv_rows import (
    SEPARATORS,
    Header,
    iter_header_candidates,
    iter_rows,
    read_csv_lines,
    read_pairs,
)
from yolotf.data.formats.fields import ATTRIBUTE_KEYS, parse_attributes
from yolotf.data.formats.files import is_image
from yolotf.data.formats.sniffing import IMAGE_NAME, FileSample
from yolotf.data.formats.splits import SplitName, parse_split
from yolotf.data.formats.text import parse_number
from yolotf.errors import InputError

_RETINANET_KEYS = ["image", *LAYOUTS[0], "class"]


def detect(sample: FileSample) -> bool:
    """Whether the file has a column of box coordinates, or rows of an image and numbers."""
    for header in iter_header_candidates(sample.lines):
        columns = map_columns(header.keys)
        if len(header.keys) > 3 and ("xmin" in columns or "x_center" in columns):
            return True
        # A split whose boxes are in an unsupported layout must not be left out.
        has_boxes = "bbox" in header.keys or {"x", "y"} <= set(header.keys)
        if has_boxes and "image" in columns and parse_split(sample.path.stem):
            return True
    return sample.has_line(rf"\"?{IMAGE_NAME}\"? *[,;\t|] *\"?[-\d.,;]")


def read(path: Path, context: ReadContext) -> list[AnnotationTable]:
    """Return a table for each split in the file."""
    lines = read_csv_lines(path)
    classes = _read_retinanet_classes(path, context)
    header = _detect_retinanet(lines, has_classes=bool(classes)) or _find_header(path, lines)
    columns = map_columns(header.keys)
    layout = next(layout for layout in LAYOUTS if set(layout) <= set(columns))
    padding = [""] * len(header.keys)
    rows = [Row(n, cells + padding[len(cells) :]) for n, cells in iter_rows(path, lines, header)]
    check_other_columns(path, header, columns, rows, context)
    labels = {row.cells[columns["class"][0]] for row in rows} - {""}
    are_names = all(parse_class_id(label) is None for label in labels)
    classes = classes or context.find_classes([path.parent], labels_use_names=are_names)
    class_key = header.keys[columns["class"][0]]
    are_ids = bool(classes and _are_class_ids(labels, class_key, classes, path))
    attribute_columns = {key: i for i, key in enumerate(header.keys) if key in ATTRIBUTE_KEYS}

    file_split = context.get_split(path)
    tables: dict[SplitName, AnnotationTable] = {}
    image_indices: dict[tuple[SplitName, str], int] = {}
    for line_number, cells in rows:
        row = {role: cells[indices[0]] for role, indices in columns.items()}
        split = SplitName(parse_split(row["split"])) if "split" in row else file_split
        if split not in tables:
            tables[split] = AnnotationTable(split, "line", classes, box_layout=LAYOUT_NAMES[layout])
        table = tables[split]
        key = split, row["image"]
        try:
            if "".join(cells[len(header.keys) :]):
                raise ValueError(f"has {len(cells)} fields, but the header has {len(header.keys)}")
            if "split" in row and split.value is None:
                raise ValueError(f"the split {row['split']!r} is not train, val or test")
            if not row["image"]:
                raise ValueError("the image is missing")
            if key not in image_indices:
                image_indices[key] = context.add_image(table, row["image"], path, _parse_size(row))
            if len({_parse_size(row), table.images[image_indices[key]].size} - {None}) > 1:
                raise ValueError("its width and height differ from those in the image's first row")
            if row["class"] or any(row[role] for role in layout):  # Otherwise it is background.
                name = (
                    resolve_class(row["class"], classes) if are_ids else _parse_name(row["class"])
                )
                attributes = parse_attributes({k: cells[i] for k, i in attribute_columns.items()})
                corners = parse_corners(row, layout)
                table.add_box(image_indices[key], line_number, name, corners, attributes)
        except ValueError as error:
            if key in image_indices:
                table.reject_record(image_indices[key], line_number, error)
            else:
                table.reject_file(path, error, line_number)
    return list(tables.values()) or [AnnotationTable(file_split, "line")]


def _find_header(path: Path, lines: list[str]) -> Header:
    best: Columns = {}
    for header in iter_header_candidates(lines):
        columns = map_columns(header.keys)
        if "x3" in header.keys and columns:
            raise InputError(f"{path}: has an x3 column; give boxes by two corners, not four")
        if any({"image", "class", *layout} <= set(columns) for layout in LAYOUTS):
            return header
        best = max(best, columns, key=len)
    missing = [role for role in ("image", "class", *LAYOUTS[0]) if role not in best]
    raise InputError(
        f"{path}: no column is named {', '.join(missing)}. The header needs image, class, and "
        + " or ".join(f"({', '.join(layout)})" for layout in LAYOUTS)
    )


def _detect_retinanet(lines: list[str], has_classes: bool) -> Header | None:
    """Return the implied header if the rows are `image,x1,y1,x2,y2,class`."""
    for separator in SEPARATORS:
        rows = [[cell.strip('" \r\n') for cell in line.split(separator)] for line in lines[:200]]
        rows = [row for row in rows if "".join(row)]
        if rows and len(rows[0]) >= 6 and is_image(rows[0][0]):
            # Without a class list, five numbers could be in any order.
            has_names = any(re.search(r"[^\d.,-]", "".join(row[5:6])) for row in rows)
            header = Header(0, separator, _RETINANET_KEYS, _RETINANET_KEYS)
            return header if has_names or has_classes else None
    return None


def _read_retinanet_classes(path: Path, context: ReadContext) -> ClassList | None:
    """Read the (name, id) rows of a `classes.csv` beside `path`, with the columns in any order."""
    class_file = context.files.get_child(path.parent, "classes.csv")
    if class_file is None or Path(class_file) in context.label_files:
        return None
    rows = read_pairs(Path(class_file))
    pairs = [(int(class_id), name) for name, class_id in rows if class_id.isdecimal()]
    pairs = pairs or [(int(class_id), name) for class_id, name in rows if class_id.isdecimal()]
    return ClassList.from_pairs(pairs, class_file) if pairs else None


def _are_class_ids(labels: set[str], class_key: str, classes: ClassList, path: Path) -> bool:
    """Whether the numbers among `labels` are ids in `classes`, and not names."""
    if class_key.endswith(("id", "name")):
        return class_key.endswith("id") or not labels <= set(classes)
    if not set(map(normalize_class_name, labels)) <= set(classes):
        return True
    by_id = {label: classes.names_by_id.get(parse_class_id(label)) for label in labels}  # type: ignore[arg-type]
    differing = sorted(label for label, name in by_id.items() if name != label)
    if differing and None not in by_id.values():
        raise InputError(
            f"{path}: the class {differing[0]} could be that name in {classes.source}, or the id "
            f"of {by_id[differing[0]]!r}; name the column class_name or class_id"
        )
    return False


def _parse_name(label: str) -> str:
    """Return a class name as written, except for the `.0` that pandas appends to an integer."""
    return re.sub(r"^(\d+)\.0$", r"\1", label)


def _parse_size(row: dict[str, str]) -> tuple[float, float] | None:
    if not (row.get("image_height") and row.get("image_width")):
        return None
    return parse_number(row["image_height"], "height"), parse_number(row["image_width"], "width")
