"""Read and write settings as YAML: a run's `settings.yaml`, and the file of `--config`."""

import json
import os
import typing
from pathlib import Path
from typing import Any

import yaml

from yoloref.config import Config
from yolotf.data.formats import text
from yolotf.errors import InputError, require_supported_format, summarize_error
from yolotf.models.published import is_published
from yolotf.output import write_atomically
from yolotf.training.settings import (
    SETTING_NAMES,
    Settings,
    find_architecture,
    require_known_setting,
)

FORMAT = 3  # Format 3 added `label_format`, and lists in `data`.
_MAX_FILE_BYTES = 2**20
_STORED_NAMES = [name for name in SETTING_NAMES if name not in ("config", "resume")]


def write_settings(path: Path, settings: Settings) -> None:
    """Write `settings` to `path` with absolute paths and without `out`, to be reusable anywhere."""
    values = {name: getattr(settings, name) for name in _STORED_NAMES if name != "out"}
    # Python objects are not stored. The checkpoint has the model.
    sources = settings.data if isinstance(settings.data, list) else [settings.data]
    if not all(isinstance(source, str | os.PathLike) for source in sources):
        values["data"] = None
    if not isinstance(settings.model, str):
        values["model"] = None
    if not isinstance(settings.loss, str):
        is_config = isinstance(settings.loss, Config)
        values["loss"] = json.dumps(settings.loss.to_json()) if is_config else None
    document: dict[str, Any] = {"format": FORMAT}
    for name, value in values.items():
        key = "label_format" if name == "format" else name  # The key `format` is the file's own.
        document[key] = _resolve_paths(name, value, Path())
    with write_atomically(path) as temporary_path:
        content = yaml.safe_dump(document, sort_keys=False, allow_unicode=True)
        temporary_path.write_text(content, "utf-8")


def read_settings(path: Path) -> dict[str, Any]:
    """Return the settings in the file `path`. Its paths are relative to its own directory."""
    try:
        root = yaml.compose(text.read_text(path, _MAX_FILE_BYTES), yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path}: not YAML: {summarize_error(error)}") from None
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path}: expected lines such as 'epochs: 50'")
    values: dict[str, Any] = {}
    for key, node in root.value:
        try:
            name = "_".join(_get_text(key).replace("-", " ").casefold().split())
            require_known_setting(name, [*_STORED_NAMES, "label_format"])
            if name == "format" and _get_text(node)[:1].isdigit():  # No label format starts so.
                require_supported_format(
                    text.parse_number(_get_text(node), name), FORMAT, "the file"
                )
                continue
            name = "format" if name == "label_format" else name
            if name in values:
                raise ValueError(f"{name} is given twice")
            values[name] = _parse_value(name, node)
            # Validate each value alone, to report its line. These three depend on one another.
            if name not in ("model", "weights", "freeze") and values[name] is not None:
                Settings(**{name: values[name]})
        except ValueError as error:
            raise InputError(f"{path}, line {key.start_mark.line + 1}: {error}") from None
    return {
        name: _resolve_paths(name, value, path.parent)
        for name, value in values.items()
        if value is not None
    }


def _resolve_paths(name: str, value: Any, directory: Path) -> Any:
    """Return the `value` of the setting `name`, with paths made absolute from `directory`."""
    if value is None or name not in ("data", "out", "model", "weights"):
        return value
    if isinstance(value, list):
        return [_resolve_paths(name, item, directory) for item in value]
    if name == "weights" and not (directory / value).exists():
        return value
    if name == "model" and (find_architecture(value, directory) or is_published(value)):
        return value
    return str((directory / value).resolve())


def _parse_value(name: str, node: yaml.Node) -> Any:
    """Parse by the setting's type: YAML's own typing reads 1e-3 as a string, and 010 as 8."""
    if node.tag.endswith(":null"):
        return None
    if name == "data" and isinstance(node, yaml.SequenceNode):
        paths = [_get_text(item, max_depth=0) for item in node.value]
        if any(item.tag.endswith(":null") or not item.value for item in node.value):
            raise ValueError("data has an empty list item")
        return paths
    annotation = typing.get_type_hints(Settings)[name]
    value_type = next(iter(typing.get_args(annotation)), annotation)
    if value_type is bool:
        return text.parse_flag(_get_text(node), name)
    return (
        text.parse_number(_get_text(node), name) if value_type in (int, float) else _get_text(node)
    )


def _get_text(node: yaml.Node, max_depth: int = 2) -> str:
    """Return a scalar or a nested list as the text that would follow a command-line flag."""
    if isinstance(node, yaml.ScalarNode):
        return node.value
    if not max_depth or not isinstance(node, yaml.SequenceNode) or len(node.value) > 100:
        raise ValueError("expected a word, a number or a short list")
    return " ".join(_get_text(item, max_depth - 1) for item in node.value)
