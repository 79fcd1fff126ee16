"""`probe.json`: what the judge must know of a probe's model and images."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from yolocheck.probe.candidates import Candidate, build_format_1_candidates
from yolocheck.probe.layouts import LAYOUTS

FORMAT_VERSION = 2
FILE_NAME = "probe.json"


class ProbeError(Exception):
    """The probe, an option or the detections cannot be used."""


class ProbeImage(NamedTuple):
    """A test image.

    Attributes:
        name: The file's name.
        size: Width and height in pixels, after the EXIF orientation is applied.
        orientation: The EXIF orientation.
        boxes: The corners of each colour's rectangle in the upright image; none if it is empty.
    """

    name: str
    size: tuple[int, int]
    orientation: int
    boxes: list[list[int]]

    @property
    def is_tiny(self) -> bool:
        """Whether whole pixels are too coarse to tell the candidates apart."""
        return max(self.size) < 100


@dataclass(frozen=True)
class ProbeManifest:
    """A probe's description.

    Attributes:
        layout: A key of `LAYOUTS`.
        input_size: The model's width and height in pixels.
        class_names: The names in the metadata of the model that the probe imitates, if any.
        has_normalized_boxes: Whether the output's boxes are fractions of `input_size`.
        box_resolution: The rounding error of a box's edge in the output's type, in input pixels.
        has_dynamic_size: Whether the imitated model, unlike the probe, takes any input size.
    """

    layout: str
    input_size: tuple[int, int]
    class_count: int
    images: list[ProbeImage]
    candidates: list[Candidate]
    class_names: list[str] = field(default_factory=list)
    has_normalized_boxes: bool = False
    box_resolution: float = 0.0
    has_dynamic_size: bool = False

    def save(self, directory: Path) -> None:
        """Write the manifest into `directory`."""
        fields: dict[str, Any] = {"format": FORMAT_VERSION, **vars(self)}
        fields["images"] = [image._asdict() for image in self.images]
        fields["candidates"] = [candidate._asdict() for candidate in self.candidates]
        (directory / FILE_NAME).write_text(json.dumps(fields) + "\n")

    @classmethod
    def load(cls, directory: Path) -> "ProbeManifest":
        """Read the manifest in `directory`, of any format up to `FORMAT_VERSION`."""
        try:
            fields = json.loads((directory / FILE_NAME).read_bytes())
            version = fields.pop("format")
            if version > FORMAT_VERSION:
                raise ProbeError(f"{directory} has format {version}; it needs a newer yolocheck")
            if fields["layout"] not in LAYOUTS:
                raise ProbeError(f"{directory} has the unknown layout {fields['layout']!r}")
            if version == 1:
                layout, side, class_count = (fields[key] for key in ("layout", "size", "classes"))
                images = [ProbeImage(*row) for row in fields["pictures"]]
                candidates = build_format_1_candidates(layout, side, class_count)
                return cls(layout, (side, side), class_count, images, candidates)
            fields["input_size"] = tuple(fields["input_size"])
            fields["images"] = [ProbeImage(**image) for image in fields["images"]]
            fields["candidates"] = [Candidate(**candidate) for candidate in fields["candidates"]]
            return cls(**fields)
        except (AttributeError, KeyError, OSError, TypeError, ValueError):
            raise ProbeError(f"{directory} has no {FILE_NAME} that `probe make` wrote") from None
