"""Parsing a Darknet cfg. An unsupported section or key that could change the result is an error."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from yolotf.data.formats.text import read_lines
from yolotf.errors import InputError, format_suggestion

MAX_SECTIONS = 2000  # The largest YOLOv4 has about 500.
DEFAULT_CLASS_COUNT = 20

_SECTION_ALIASES = {"network": "net", "conv": "convolutional", "max": "maxpool"}
_SUPPORTED_KEYS = {
    "net": "width height letter_box",
    "convolutional": "filters size stride pad padding groups batch_normalize activation",
    "shortcut": "from activation",
    "route": "layers groups group_id",
    "maxpool": "size stride padding",
    "upsample": "stride",
    "dropout": "",
    "yolo": "anchors mask classes num scale_x_y new_coords",
}
# These keys affect only Darknet's trainer or its NMS.
_IGNORED_IN_ANY_SECTION = (
    "stopbackward onlyforward dont_update burnin_update learning_rate train_only_bn dontsave"
)
_IGNORED_KEYS = {
    "dropout": "probability dropblock dropblock_size_abs dropblock_size_rel",
    "yolo": "jitter resize random ignore_thresh truth_thresh iou_thresh iou_thresh_kind iou_loss "
    "iou_normalizer cls_normalizer obj_normalizer uc_normalizer delta_normalizer max max_delta "
    "label_smooth_eps focal_loss objectness_smooth counters_per_class show_details nms_kind "
    "beta_nms",
}
# These keys are supported only at Darknet's default value.
_DEFAULT_ONLY_KEYS = {
    "channels": "3",
    "dilation": "1",
    "scale": "1",
    "weights_type": "none",
} | dict.fromkeys(
    ("antialiasing", "binary", "xnor", "flipped", "maxpool_depth", "dontload", "dontloadscales"),
    "0",
)


@dataclass
class Section:
    """One `[kind]` section of the cfg at `path`, which starts at the line number `line`."""

    kind: str
    path: Path
    line: int
    options: dict[str, tuple[int, str]] = field(default_factory=dict)  # Line and text, by key.

    def make_error(self, cause: str, key: str = "") -> InputError:
        """Return an error that gives `cause` with the line of `key`, or else of the section."""
        line = self.options[key][0] if key in self.options else self.line
        return InputError(f"{self.path}, line {line}, [{self.kind}]: {cause}")

    def get_text(self, key: str, default: str) -> str:
        """Return the value of `key`, or `default` if it is absent."""
        return self.options[key][1] if key in self.options else default

    def get_numbers(self, key: str, parse: Callable[[str], Any] = int) -> list[Any]:
        """Return the comma-separated values of the required `key`, converted by `parse`."""
        if key not in self.options:
            raise self.make_error(f"{key} is missing")
        text = self.get_text(key, "")
        try:
            return [parse(item) for item in text.removesuffix(",").split(",")]
        except ValueError:
            expected = "integers" if parse is int else "numbers"
            raise self.make_error(f"{key} must be {expected}, got {text[:40]!r}", key) from None

    def get_integer(
        self, key: str, default: int | None, minimum: int = 1, maximum: int = 2**16
    ) -> int:
        """Return the value of `key`, within the bounds. With no `default` it is required."""
        use_default = key not in self.options and default is not None
        values: list[Any] = [default] if use_default else self.get_numbers(key)
        if len(values) != 1 or not minimum <= values[0] <= maximum:
            text = self.get_text(key, "")
            cause = f"{key} must be one integer from {minimum} to {maximum}, got {text}"
            raise self.make_error(cause, key)
        return values[0]

    def get_flag(self, key: str) -> bool:
        """Return whether `key` is present and not 0."""
        return self.get_integer(key, 0, 0) > 0


def read_cfg(path: Path) -> tuple[Section, list[Section]]:
    """Return the `[net]` section of the cfg at `path`, and the sections of its layers."""
    sections: list[Section] = []
    for line_number, line in read_lines(path):
        text = "".join(line.split("#")[0].split(";")[0].split()).casefold()
        if text.startswith("[") and text.endswith("]"):
            sections.append(
                Section(_SECTION_ALIASES.get(text[1:-1], text[1:-1]), path, line_number)
            )
            if sections[-1].kind not in _SUPPORTED_KEYS:
                raise sections[-1].make_error(
                    f"not supported; only {', '.join(_SUPPORTED_KEYS)} are"
                )
            if len(sections) > MAX_SECTIONS:
                raise InputError(f"{path}: has more than {MAX_SECTIONS} sections")
        elif text:
            key, equals, value = text.partition("=")
            if not equals or not sections:
                cause = f"expected [section] or key=value, got {line[:40]!r}"
                raise InputError(f"{path}, line {line_number}: {cause}")
            _add_option(sections[-1], line_number, key, value)
    kinds = [section.kind for section in sections]
    if kinds[:1] != ["net"] or "net" in kinds[1:] or "yolo" not in kinds:
        raise InputError(f"{path}: must have one [net], first, and at least one [yolo]")
    return sections[0], sections[1:]


def _add_option(section: Section, line_number: int, key: str, value: str) -> None:
    supported = _SUPPORTED_KEYS[section.kind].split()
    ignored = f"{_IGNORED_IN_ANY_SECTION} {_IGNORED_KEYS.get(section.kind, '')}".split()
    previous = section.get_text(key, value)
    section.options[key] = line_number, value
    if key in supported:
        if previous != value:
            raise section.make_error(f"{key} is given twice, as {previous} and {value}", key)
    elif default := _DEFAULT_ONLY_KEYS.get(key):
        if value.removesuffix(".0") != default:
            raise section.make_error(f"{key}={value} is not supported, only {default}", key)
    # The other keys of [net] are the training schedule and augmentation.
    elif section.kind != "net" and key not in ignored:
        cause = f"the key {key} is not supported{format_suggestion(key, supported)}"
        raise section.make_error(cause, key)
