"""The file that describes a YOLO data set: Ultralytics' `data.yaml`, or Darknet's `.data`."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from yolotf.data.classes import ClassList, read_class_file
from yolotf.data.formats.context import ReadContext
from yolotf.data.formats.files import is_image, split_path
from yolotf.data.formats.sniffing import MANIFEST_SUFFIXES, FileSample
from yolotf.data.formats.splits import SPLIT_WORDS, parse_split
from yolotf.data.formats.text import read_lines, read_text
from yolotf.data.formats.yolo_rows import RowOptions
from yolotf.errors import InputError

_MAX_CLASS_COUNT = 100_000
_KNOWN_KEYS = {
    *("path", "names", "nc", "task", "kpt_shape", "kpt_names", "flip_idx", "channels"),
    *("download", "roboflow", "minival", "masks_dir"),
}
_ROW_FORMATS = {"segment": "yolo-segment", "obb": "yolo-segment", "pose": "yolo-pose"}


class Manifest(NamedTuple):
    """What a manifest states."""

    path: Path
    classes: ClassList
    row_options: RowOptions
    base_directories: list[Path]  # Those that its paths are relative to, best first.
    splits: list[tuple[str, str, list[str]]]  # The key, its split, and its paths as written.
    is_from_roboflow: bool


def is_manifest(sample: FileSample) -> bool:
    """Whether the file has the key `names`, or `train` and a class count."""
    if sample.suffix not in MANIFEST_SUFFIXES:
        return False
    pattern = r"(?m)(?:^|[{,])\s*\W?(names|nc|classes|train)\W?\s*[:=]"
    keys = set(re.findall(pattern, sample.text.lower()))
    return "names" in keys or ("train" in keys and len(keys) > 1)


def read_manifest(path: Path, context: ReadContext) -> Manifest:
    """Parse the manifest `path`, and report its unknown keys to `context`."""
    settings = _read_darknet_data(path) if path.suffix == ".data" else _read_yaml(path)
    bases = [path.parent]
    if isinstance(settings.get("path"), str) and (
        base := context.files.resolve_path(settings["path"], bases)
    ):
        bases.insert(0, Path(base))
    splits = []
    for key, value in settings.items():
        if key in _KNOWN_KEYS or value in ("", "null", "~"):
            continue
        paths = value if isinstance(value, list) else [value]
        are_paths = all(isinstance(item, str) for item in paths)
        split = SPLIT_WORDS.get(key)
        if split is None and isinstance(value, str) and value.casefold() == f"{key}.txt":
            # CVAT lists each subset so. One that is not named after a split is training data.
            split = parse_split(key) or (None if re.search("val|test", key) else "train")
        if split and not are_paths:
            raise InputError(f"{path}: {key!r} must be a path or a list of paths")
        if split:
            splits.append((key, split, paths))
        elif are_paths and any(_is_data_path(item, bases, context) for item in paths):
            context.add_unknown_field(path, "", key, "the splits, as it names existing data")
        else:
            context.check_fields([(key, value)], path, "")
    classes = _read_classes(path, settings, context)
    options = _read_row_options(path, settings)
    return Manifest(path, classes, options, bases, splits, "roboflow" in settings)


def _is_data_path(name: str, bases: list[Path], context: ReadContext) -> bool:
    parts = [part for part in split_path(name) if part != ".."]
    path = parts and context.files.get_child(bases[0], *parts)
    return bool(path) and (name.endswith(".txt") or is_image(name) or Path(str(path)).is_dir())


def _read_darknet_data(path: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for line_number, line in read_lines(path):
        key, _, value = (part.strip() for part in line.partition("="))
        key = "nc" if key.casefold() == "classes" else key.casefold()
        if settings.setdefault(key, value) != value:
            raise InputError(f"{path}, line {line_number}: the key {key!r} is given twice")
    return {k: v for k, v in settings.items() if k not in ("eval", "backup", "results", "map")}


class _UniqueKeyLoader(yaml.BaseLoader):
    """Builds only strings, lists and dicts, so that a class named "no" stays a string."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        values: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key = str(self.construct_object(key_node, deep)).casefold()
            value = self.construct_object(value_node, deep)
            if key in values and values[key] != value:
                raise ValueError(
                    f"line {key_node.start_mark.line + 1}: the key {key!r} is given twice, as "
                    f"{_summarize(values[key])} and as {_summarize(value)}"
                )
            values[key] = value
        return values


def _summarize(value: Any) -> str:
    return repr(value[:60]) if isinstance(value, str) else f"a list of {len(value)}"


def _read_yaml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        settings = yaml.load(text, _UniqueKeyLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path}: broken YAML: {' '.join(str(error).split())}") from None
    except ValueError as error:
        raise InputError(f"{path}, {error}") from None
    return settings if isinstance(settings, dict) else {}


def _read_classes(path: Path, settings: dict[str, Any], context: ReadContext) -> ClassList:
    names = settings.get("names")
    count = settings.get("nc")
    if names is None:
        if not (isinstance(count, str) and count.isdecimal() and int(count) <= _MAX_CLASS_COUNT):
            raise InputError(f"{path}: has no 'names' to list the classes")
        classes = context.find_classes([path.parent]) or ClassList(
            map(str, range(int(count))), path
        )
    elif isinstance(names, str):
        if not (class_file := context.files.resolve_path(names, [path.parent])):
            raise InputError(f"{path}: the list of classes {names!r} was not found")
        classes = read_class_file(Path(class_file))
    else:
        if isinstance(names, dict):
            names = [names.get(str(index)) for index in range(len(names))]
        if not all(isinstance(name, str) for name in names):
            raise InputError(f"{path}: 'names' must list the classes, or number them 0, 1, 2, ...")
        classes = ClassList(names, path)
    if isinstance(count, str) and count != str(len(classes)):
        raise InputError(f"{path}: says {count} classes, but names {len(classes)}")
    return classes


def _read_row_options(path: Path, settings: dict[str, Any]) -> RowOptions:
    shape = settings.get("kpt_shape")
    if shape in (None, "", "null", "~"):
        task = settings.get("task")
        return RowOptions(_ROW_FORMATS.get(task) if isinstance(task, str) else None)
    if not all(isinstance(item, str) and item.isdecimal() for item in shape) or len(shape) != 2:
        raise InputError(f"{path}: expected two integers for kpt_shape, such as [17, 3]")
    return RowOptions("yolo-pose", math.prod(map(int, shape)))


def resolve_split_path(
    manifest: Manifest, key: str, name: str, context: ReadContext
) -> Path | None:
    """Return the directory or list that the path `name` under `key` refers to, if it exists.

    Roboflow writes `../valid/images` for a directory beside the manifest, which may be named `val`.
    """
    files = context.files
    parts = split_path(name)
    bases = manifest.base_directories
    literal = files.get_absolute_path(name) or files.get_child(bases[0], *parts)
    inner_parts = [part for part in parts if part not in (".", "..")]
    if literal and parts[:1] != [".."]:
        # The `path` of a copied manifest still names the original data set.
        directory = manifest.path.parent
        is_outside = not bases[0].resolve().is_relative_to(directory.resolve())
        relocated = files.get_child(directory, *parts) if is_outside and inner_parts else None
    else:
        relocated = _resolve_relocated(inner_parts, bases, context)
    if literal and relocated and not Path(literal).samefile(relocated):
        if manifest.is_from_roboflow:
            return Path(relocated)
        if context.requested_format is None:
            raise InputError(
                f"{manifest.path}: {key} is {name!r}, which could be {literal} or {relocated}; "
                "correct the path, or pass --format yolo to read it as written"
            )
    path = literal or relocated or (".." in parts and _resolve_relocated(parts, bases, context))
    return Path(path) if path else None


def _resolve_relocated(parts: list[str], bases: list[Path], context: ReadContext) -> str | None:
    """Drop leading components of a path until it exists, but not the one that names its split."""
    split_indices = [index for index, part in enumerate(parts) if parse_split(Path(part).stem)]
    spellings = [parts]
    last_start = len(parts) - 1
    if split_indices:
        last_start = split_indices[-1]
        split = SPLIT_WORDS.get(parts[last_start].casefold())
        synonyms = [word for word, meaning in SPLIT_WORDS.items() if meaning == split]
        spellings += [[*parts[:last_start], word, *parts[last_start + 1 :]] for word in synonyms]
    candidates = (
        context.files.get_child(base, *spelling[start:])
        for spelling in spellings
        for start in range(last_start + 1)
        for base in bases
    )
    return next(filter(None, candidates), None)
