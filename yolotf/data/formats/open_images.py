"""Open Images: a CSV of normalised boxes, and another that names the classes."""

from pathlib import Path

from yolotf.data.classes import normalize_class_name
from yolotf.data.formats.annotation_table import AnnotationTable, ImageRecord
from yolotf.data.formats.context import ReadContext
from yolotf.data.formats.csv_rows import SEPARATORS, iter_records, read_pairs
from yolotf.data.formats.fields import ATTRIBUTE_KEYS, parse_attributes
from yolotf.data.formats.sniffing import FileSample
from yolotf.data.formats.text import parse_number
from yolotf.errors import InputError

_CORNER_KEYS = ("xmin", "ymin", "xmax", "ymax")
_REQUIRED_KEYS = ("imageid", "labelname", *_CORNER_KEYS)
_KNOWN_KEYS = {*_REQUIRED_KEYS, *ATTRIBUTE_KEYS, "classname"}


def detect(sample: FileSample) -> bool:
    """Whether the file has Open Images' header."""
    return sample.has_line(
        r"(?=.*Image.?ID)(?=.*Label.?Name)(?=.*X.?Min)(.*Is.?Group|.*X.?Max\W+Y.?Min)"
    )


def read(path: Path, context: ReadContext) -> list[AnnotationTable]:
    """Return the table of the images in the file that are on disk."""
    table = AnnotationTable(context.get_split(path), "line", is_normalized=True)
    image_indices: dict[str, int | None] = {}
    for line_number, row in iter_records(path, *_REQUIRED_KEYS):
        name = row["imageid"]
        if name not in image_indices:  # People download all labels, and only some of the images.
            image = context.images.locate(name, path, table.split.value)
            record = ImageRecord(image, name, str(path))
            image_indices[name] = table.add_image(record) if image else None
        if (image_index := image_indices[name]) is None:
            continue
        context.check_fields(row.items(), path, f"line {line_number}", known_keys=_KNOWN_KEYS)
        with table.catch_errors(image_index, line_number):
            corners = [parse_number(row[key], key) for key in _CORNER_KEYS]
            # An attribute of -1 is unknown.
            attributes = parse_attributes({k: v for k, v in row.items() if v[:2] != "-1"})
            label = row.get("classname") or row["labelname"]
            table.add_box(image_index, line_number, label, corners, attributes)
    _apply_display_names(table, path, context)
    if absent_count := len(image_indices) - len(table.images):
        note = f"{path}: {absent_count} of its images are not on disk, and are left out"
        table.diagnostics.notes.append(note)
    if image_indices and not table.images:
        table.reject_file(path, "missing images: none of those that it names was found")
    return [table]


def _apply_display_names(table: AnnotationTable, path: Path, context: ReadContext) -> None:
    """Replace ids such as /m/01yrx by their names in any two-column CSV that lists them."""
    label_ids = {name for name in table.boxes.names if name.startswith("/")}
    candidates = context.files.list_files(path.parent, ".csv", depth=0)
    candidates += context.files.list_files(context.root, ".csv", depth=2)
    display_names: dict[str, str] = {}
    for candidate in dict.fromkeys(candidates if label_ids else ()):
        row = FileSample(candidate).first_row
        if max(map(row.count, SEPARATORS)) > 2 or candidate in context.label_files:
            continue
        pairs = read_pairs(candidate)
        for label_id, name in pairs + [pair[::-1] for pair in pairs]:
            if label_id not in label_ids:
                continue
            if display_names.setdefault(label_id, name) != name:
                raise InputError(
                    f"{candidate}: {label_id} is both {display_names[label_id]!r} and {name!r}"
                )
            if candidate not in table.source_files:
                table.source_files.append(candidate)
    if display_names and (unnamed := sorted(label_ids - set(display_names))):
        raise InputError(
            f"{table.source_files[0]}: has no name for {unnamed[0]}, which {path} uses"
        )
    names = {key: normalize_class_name(name) for key, name in display_names.items()}
    table.boxes.names = [names.get(name, name) for name in table.boxes.names]
