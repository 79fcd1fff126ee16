"""The list file of keras-yolo3: on each line an image, then `x1,y1,x2,y2,class` for each box."""

import re
from pathlib import Path

from yolotf.data.formats.annotation_table import AnnotationTable
from yolotf.data.formats.context import ReadContext
from yolotf.data.formats.sniffing import IMAGE_NAME, FileSample
from yolotf.data.formats.text import MAX_TABLE_BYTES, read_lines
from yolotf.data.formats.yolo_rows import parse_corner_row

_ROW = re.compile(rf"({IMAGE_NAME})(?:\s+(.*))?", re.IGNORECASE)


def detect(sample: FileSample) -> bool:
    """Whether the file lists images, and some line has boxes after its image."""
    return sample.is_image_list and bool(re.search(r"\.[^\W\d]\w+[ \t]+[-\d.]+,", sample.text))


def read(path: Path, context: ReadContext) -> list[AnnotationTable]:
    """Return the table of one file."""
    classes = context.find_classes([path.parent, context.root])
    table = AnnotationTable(context.get_split(path), "line", classes, is_listed=True)
    image_indices: dict[str, int] = {}
    for line_number, line in read_lines(path, MAX_TABLE_BYTES):
        if not (match := _ROW.fullmatch(line)):
            table.reject_file(path, f"does not start with an image: {line[:60]!r}", line_number)
            continue
        if (name := match[1]) not in image_indices:
            image_indices[name] = context.add_image(table, name, path)
        for text in re.sub(r",\s+", ",", match[2] or "").split():
            with table.catch_errors(image_indices[name], line_number):
                table.add_box(image_indices[name], line_number, *parse_corner_row(text, classes))
    return [table]
